"""The sample: synthetic faces, written in the formats of the real data sets."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..formats.asf import write_asf
from ..formats.dlib_xml import write_labels
from ..geometry import normalize_points
from ..images.reading import write_image
from ..io.outputs import open_output, write_output
from .synthetic import convert_to_imm, draw_face, make_background

IMM_IMAGE_SIZE = (320, 240)
WIDER_IMAGE_SIZE = (512, 320)
LFW_POINT_INDICES = [36, 39, 48, 54, 57, 51, 42, 45, 31, 35]  # indices into iBUG's 68 points


def write_ibug_sample(directory: Path) -> Path:
    """Write train.xml, test.xml (boxes only, like Kaggle's) and test_labels.xml. Return the path of train.xml."""
    training_path = directory / "train.xml"
    if not training_path.exists():
        rng = np.random.default_rng(68)
        test_faces = _write_portraits(directory, "test", 40, rng)
        _write_file(write_labels, directory / "test_labels.xml", test_faces)
        _write_file(write_labels, directory / "test.xml", replace(test_faces, points=test_faces.points[:, :0]))
        _write_file(write_labels, training_path, _write_portraits(directory, "train", 400, rng))
    return training_path


def write_imm_sample(directory: Path) -> Path:
    """Write 6 images of each of 40 persons, with their ASF files. Return their directory."""
    stems = [
        f"{person_id:02}-{view_number}{'mf'[person_id % 2]}"
        for person_id in range(1, 41)
        for view_number in range(1, 7)
    ]
    image_directory = directory / "images"
    if (image_directory / f"{stems[-1]}.asf").exists():
        return image_directory
    rng = np.random.default_rng(58)
    for stem in stems:
        image = make_background(rng, IMM_IMAGE_SIZE)
        points = draw_face(rng, image, rng.normal((160, 125), (18, 10)), rng.uniform(90, 115))
        normalized_points = normalize_points(np.array([0, 0, *IMM_IMAGE_SIZE]), convert_to_imm(points))
        _write_file(write_image, image_directory / f"{stem}.jpg", image)
        _write_file(write_asf, image_directory / f"{stem}.asf", normalized_points, f"{stem}.jpg")
    return image_directory


def write_lfw_sample(directory: Path) -> Path:
    """Write lfw_ffd_ann.txt, with ten points and a pose class for each face. Return its path."""
    labels_path = directory / "lfw_ffd_ann.txt"
    if labels_path.exists():
        return labels_path
    faces = _write_portraits(directory, "face", 100, np.random.default_rng(10))
    lines = ["# image_name box pose count points"]
    for image_name, box, points in zip(faces.files, faces.boxes, faces.points, strict=True):
        nose_offset_px = points[30, 0] - points[[2, 14], 0].mean()
        pose_class = np.clip(round(12 * nose_offset_px / box[2]), -2, 2)
        coordinates = (points[LFW_POINT_INDICES] - box[:2]).ravel()
        row_values = (*box, pose_class, len(LFW_POINT_INDICES), *coordinates)
        lines.append(" ".join([image_name, *(f"{value:g}" for value in row_values)]))
    write_output(labels_path, "\n".join([*lines, ""]).encode())
    return labels_path


def write_wider_sample(directory: Path) -> Path:
    """Write images of one to three faces, with their boxes. Return `directory`."""
    rng = np.random.default_rng(0)
    for split, image_count in (("train", 32), ("val", 8)):
        labels_path = directory / f"wider_face_split/wider_face_{split}_bbx_gt.txt"
        if labels_path.exists():
            continue
        lines = []
        for index in range(image_count):
            image = make_background(rng, WIDER_IMAGE_SIZE)
            centers_x = rng.permutation([90, 256, 422])[: 1 + index % 3]
            lines += [f"{index:02}.jpg", str(len(centers_x))]
            for center_x in centers_x:
                center = np.array([center_x, rng.uniform(90, 220)])
                width_px = rng.uniform(40, 110)
                draw_face(rng, image, center, width_px)
                box = (*(center - width_px * np.array([0.5, 0.6])), width_px, 1.15 * width_px)
                lines.append(" ".join(f"{value:.0f}" for value in box) + " 0 0 0 0 0 0")
            _write_file(write_image, directory / f"WIDER_{split}/images/{index:02}.jpg", image)
        write_output(labels_path, "\n".join([*lines, ""]).encode())
    return directory


def _write_portraits(directory: Path, prefix: str, image_count: int, rng: np.random.Generator) -> Annotations:
    """Write `image_count` images of one face each, and return their labels."""
    image_names = [f"images/{prefix}{index:03}.jpg" for index in range(image_count)]
    boxes = []
    shapes = []
    for image_name in image_names:
        width_px = rng.uniform(80, 180)
        image_size = np.round(width_px * rng.uniform(1.7, 2.3, 2)).astype(int)
        center = image_size / 2 + width_px * rng.uniform(-0.25, 0.25, 2)
        image = make_background(rng, (image_size[0], image_size[1]))
        shapes.append(draw_face(rng, image, center, width_px))
        _write_file(write_image, directory / image_name, image)
        box_size = width_px * rng.uniform(0.88, 1.08)  # the box is tight and slightly shifted, like a detector's box
        top_left = center - box_size / 2 + box_size * rng.uniform(-0.07, 0.07, 2)
        boxes.append(np.round([*top_left, box_size, box_size]))
    return Annotations(image_names, np.array(boxes), np.array(shapes), directory)


def _write_file(writer: Callable[..., None], path: Path, *args: object) -> None:
    """Call writer(path, *args), or raise a UserError if that would replace a user's file."""
    with open_output(path) as temporary_path:
        writer(temporary_path, *args)
