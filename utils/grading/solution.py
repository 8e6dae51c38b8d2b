"""Reading and validation of the ground truth, from labelled faces or from Kaggle's solution file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import UserError, warn
from ..formats.dlib_xml import read_boxes
from ..formats.labels import read_labels
from ..formats.submission import MAX_FILE_SIZE_MB, PRIVATE, PUBLIC, make_sequential_ids, parse_submission, read_solution
from ..geometry import FloatArray, IndexArray, get_box_centers, get_box_sizes, normalize_points
from ..io.files import check_file_size, read_json
from ..io.tables import decode_text, find_header, normalize_column_name
from ..labels.scheme_inference import infer_scheme, match_known_scheme
from ..labels.validation import find_label_errors, format_label_errors, has_too_many_errors
from ..metrics import compute_mean_shape, predict_mean_shape
from ..schemes import IBUG, IMM, LFW, WFLW, KeypointScheme
from .ground_truth import GroundTruth, find_labelled_faces, make_enclosing_boxes, mask_partial_points
from .kaggle import BASELINE_FILE, SAMPLE_FILE, TEST_FILE
from .shipped_models import WEIGHTS_DIRECTORY

MAX_CENTER_DISTANCE = 0.7  # the limit, in box sizes, on the 75th percentile of point-to-box-center distances
MAX_MEAN_SHAPE_DEVIATION = 0.01  # a sample submission is a mean shape if its faces vary by less, in box sizes


def read_ground_truth(
    labels_path: Path, test_path: Path | None, image_directory: Path | None, train_path: Path | None
) -> GroundTruth:
    stored_shape = None
    if is_solution_file(labels_path):
        ground_truth = _read_solution(labels_path, test_path, image_directory)
        competition_directories = [labels_path.parent, (test_path or labels_path).parent]
        stored_shape = None if train_path else _read_stored_mean_shape(competition_directories, ground_truth)
    elif test_path:
        raise UserError(f"{labels_path} has its own boxes. Omit --test, which is for a solution file.")
    else:
        ground_truth = _read_labelled_faces(labels_path, image_directory)
    if not (faces := ground_truth.faces):
        warn(f"{labels_path} has no boxes, which the mean shape and the shipped models require. Pass them with --test.")
        return ground_truth
    mean_shape = load_mean_shape(faces, train_path) if stored_shape is None else stored_shape
    baseline_scores = ground_truth.compute_scores(predict_mean_shape(mean_shape, faces.boxes))
    return replace(ground_truth, baseline_mae=baseline_scores.final)


def is_solution_file(path: Path) -> bool:
    """Return True for a CSV with an Id and a value in each row. A CSV of labels has a column for each coordinate."""
    if path.suffix.lower() != ".csv":
        return False
    check_file_size(path, MAX_FILE_SIZE_MB)
    text = decode_text(path.read_bytes(), path)
    header_index, delimiter = find_header(text, ["id", "predicted", "usage"])
    header_line = "".join(text.splitlines()[header_index : header_index + 1])
    column_names = {normalize_column_name(name) for name in header_line.split(delimiter)}
    return len(column_names - {"", "id", "usage"}) <= 1 or "predicted" in column_names


def find_invalid_faces(faces: Annotations, scheme: KeypointScheme, path: Path, action: str) -> IndexArray:
    """Return the indices of invalid faces, and warn with `action`. Raise UserError if has_too_many_errors."""
    labelled_indices = find_labelled_faces(faces.points)
    labelled_faces = faces[labelled_indices]
    errors = find_label_errors(labelled_faces, scheme)
    summary = f"{path}: {len(errors):,} of {len(labelled_indices):,} faces have invalid labels"
    details = format_label_errors(errors, labelled_faces)
    if has_too_many_errors(errors, labelled_faces):
        raise UserError(f"{summary}:{details}\nThe scores would be meaningless. Correct the labels.")
    if errors:
        warn(f"{summary}, and {action}:{details}")
    return labelled_indices[list(errors)]


def load_mean_shape(faces: Annotations, train_path: Path | None) -> FloatArray:
    """Return the (P, 2) mean shape of `train_path`. Without it, use iBUG's if the scheme matches, else `faces`."""
    if train_path:
        train_faces = read_labels(train_path)
        if train_faces.points.shape[1] != faces.points.shape[1]:
            raise UserError(
                f"{train_path} has {train_faces.points.shape[1]} points per face, and the labels have "
                f"{faces.points.shape[1]}. Pass training labels of the same scheme with --train."
            )
        faces = train_faces.reorder_points(faces.point_names)
        faces = faces.drop_faces(
            find_invalid_faces(faces, infer_scheme(faces), train_path, "are not in the mean shape")
        )
    elif faces.points.shape[1] == IBUG.count and match_known_scheme(faces) == IBUG:
        return np.array(read_json(WEIGHTS_DIRECTORY / "mean_shape.json"))
    else:
        warn("The mean shape is computed from --labels. To compute it from the training faces, add --train.")
    return np.nan_to_num(compute_mean_shape(faces.boxes, faces.points), nan=0.5)


def _read_labelled_faces(path: Path, image_directory: Path | None) -> GroundTruth:
    faces = read_labels(path, image_directory, keep_ignored=True)
    scheme = infer_scheme(faces)
    points = faces.points.copy()
    points[find_invalid_faces(faces, scheme, path, "are not scored")] = np.nan
    return GroundTruth(make_sequential_ids(points.size), points, scheme, replace(faces, points=points))


def _read_solution(path: Path, test_path: Path | None, image_directory: Path | None) -> GroundTruth:
    ids, values, usages = read_solution(path)
    usage_masks = {} if usages is None else {usage.lower(): usages == usage for usage in (PUBLIC, PRIVATE)}
    boxes_path = test_path or path.with_name(TEST_FILE)
    has_boxes = test_path or boxes_path.exists()
    faces_with_boxes = _attach_points(read_boxes(boxes_path, image_directory), values) if has_boxes else None
    if test_path and not faces_with_boxes:
        raise UserError(f"{test_path}: its boxes do not match the points in {path}. Pass its competition's XML.")
    faces = faces_with_boxes or _reshape_to_known_scheme(values)
    if not faces:
        return GroundTruth(ids, values.reshape(-1, 1, 1), usage_masks=usage_masks)
    scheme = infer_scheme(faces)
    find_invalid_faces(faces, scheme, path, "are still scored, as on Kaggle")
    return GroundTruth(ids, values.reshape(-1, scheme.count, 2), scheme, faces_with_boxes, usage_masks)


def _read_stored_mean_shape(directories: list[Path], ground_truth: GroundTruth) -> FloatArray | None:
    """Return the mean shape of the baseline or the sample submission in `directories`, or None."""
    if not (faces := ground_truth.faces):
        return None
    paths = [directory / name for name in (BASELINE_FILE, SAMPLE_FILE) for directory in directories]
    for path in filter(Path.is_file, paths):
        points = parse_submission(path.read_bytes(), path, ground_truth.ids).reshape(faces.points.shape)
        normalized_points = normalize_points(faces.boxes, points)
        if np.ptp(normalized_points, axis=0).max() < MAX_MEAN_SHAPE_DEVIATION:  # a third-party sample may be all zeros
            return normalized_points.mean(0)
    return None


def _attach_points(faces: Annotations, values: FloatArray) -> Annotations | None:
    """Return `faces` with `values` as their points, or None if the values do not lie in those boxes."""
    if len(values) % (2 * len(faces)):
        return None
    points = mask_partial_points(values.reshape(len(faces), -1, 2))
    distances = abs(points - get_box_centers(faces.boxes)[:, None]).max(2) / get_box_sizes(faces.boxes)[:, None]
    return replace(faces, points=points) if np.nanpercentile(distances, 75) < MAX_CENTER_DISTANCE else None


def _reshape_to_known_scheme(values: FloatArray) -> Annotations | None:
    """Return `values` as faces of a known scheme, or None. The row count is ambiguous: 34 x 58 = 29 x 68 points."""
    for scheme in (IBUG, IMM, WFLW, LFW):
        if len(values) % (2 * scheme.count) == 0:
            points = mask_partial_points(values.reshape(-1, scheme.count, 2))
            labelled_indices = find_labelled_faces(points)
            face_names = [f"face {index}" for index in labelled_indices]
            faces = Annotations(face_names, make_enclosing_boxes(points[labelled_indices]), points[labelled_indices])
            if len(faces) and match_known_scheme(faces):
                return faces
    return None
