"""A new Kaggle competition from labelled faces: the files for the students, and the solution for the staff."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..formats.dlib_xml import write_labels
from ..formats.labels import read_labels
from ..formats.submission import write_solution, write_submission
from ..geometry import BoolArray
from ..io.outputs import check_outputs, open_output
from ..labels.duplicates import find_image_groups
from ..labels.exif import apply_exif_orientation
from ..labels.scheme_inference import infer_scheme
from ..metrics import predict_mean_shape
from .kaggle import BASELINE_FILE, COMPETITION_IMAGE_PREFIX, SAMPLE_FILE, SOLUTION_FILE, TEST_FILE
from .solution import find_invalid_faces, load_mean_shape


def write_competition(
    directory: Path, labels_path: Path, image_directory: Path | None, train_path: Path | None, public_fraction: float
) -> None:
    faces = read_labels(labels_path, image_directory)
    faces = faces.drop_faces(find_invalid_faces(faces, infer_scheme(faces), labels_path, "are excluded"))
    # New names hide the images' source, and allow submit.py to detect the competition.
    names_by_source_path = {
        path: f"{COMPETITION_IMAGE_PREFIX}{sequence_number:04}{path.suffix}"
        for sequence_number, path in enumerate(faces.group_indices_by_image(), 1)
    }
    output_names = [TEST_FILE, SOLUTION_FILE, SAMPLE_FILE, BASELINE_FILE, *names_by_source_path.values()]
    check_outputs(
        [directory / name for name in output_names], [labels_path, train_path or labels_path, *names_by_source_path]
    )
    faces = apply_exif_orientation(faces)  # students cannot know which labels ignore the EXIF orientation
    faces = replace(faces, boxes=faces.boxes.round())  # the XML stores integer boxes
    baseline_points = predict_mean_shape(load_mean_shape(faces, train_path), faces.boxes)
    is_public = sample_public_mask(faces, public_fraction)

    for source_path, name in names_by_source_path.items():
        with open_output(directory / name) as temporary_path:
            shutil.copyfile(source_path, temporary_path)
    image_names = [names_by_source_path[faces.directory / image_name] for image_name in faces.files]
    with open_output(directory / TEST_FILE) as temporary_path:
        write_labels(temporary_path, Annotations(image_names, faces.boxes, faces.points[:, :0], directory))
    for name in (SAMPLE_FILE, BASELINE_FILE):
        with open_output(directory / name) as temporary_path:
            write_submission(temporary_path, baseline_points)
    with open_output(directory / SOLUTION_FILE) as temporary_path:
        write_solution(temporary_path, faces.points, is_public)
    print(
        f"Wrote {directory}: {is_public.sum():,} public and {(~is_public).sum():,} private faces.\n"
        f"Distribute {TEST_FILE}, images/ and {SAMPLE_FILE}. {SOLUTION_FILE} contains the labels: upload it to Kaggle "
        f"only, and keep {BASELINE_FILE} and {TEST_FILE} in its directory for grading."
    )


def sample_public_mask(faces: Annotations, fraction: float) -> BoolArray:
    """Select `fraction` of `faces` by image group, so that a public score cannot leak a private mirrored copy."""
    _, group_indices, group_sizes = np.unique(find_image_groups(faces), return_inverse=True, return_counts=True)
    if len(group_sizes) < 2:
        raise UserError(f"{faces.directory}: all faces are in one image. A public/private split requires at least 2.")
    # The seed is a hash of the labels, so the split is reproducible, but not by students.
    seed = int.from_bytes(hashlib.sha256(faces.points.tobytes()).digest())
    group_order = np.random.default_rng(seed).permutation(len(group_sizes))
    cumulative_sizes = group_sizes[group_order].cumsum()[:-1]
    public_group_count = 1 + abs(cumulative_sizes - fraction * len(faces)).argmin()
    return np.isin(group_indices, group_order[:public_group_count])
