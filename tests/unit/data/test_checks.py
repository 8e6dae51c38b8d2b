from dataclasses import replace

import numpy as np
import pytest

from utils.formats.labels import read_labels
from utils.labels.scheme_inference import infer_scheme
from utils.labels.thumbnails import read_face_thumbnails
from utils.labels.validation import (
    MISMATCH_CAUSE,
    OUTSIDE_CAUSE,
    check_geometry,
    check_images,
    find_label_errors,
    has_too_many_errors,
    remove_false_positives,
)
from utils.procrustes import KNOWN_SHAPES, get_reference_shape
from utils.schemes import IBUG

FIVE_POINT_INDICES = [36, 45, 30, 48, 54]


@pytest.fixture(scope="module")
def faces(sample):
    return read_labels(sample / "ibug/train.xml")[np.arange(40)]


def copy_and_assign(points, index, value):
    points = points.copy()
    points[index] = value
    return points


@pytest.fixture
def detections(monkeypatch):
    """The list of (68, 2) points that the shipped model returns for every image."""
    points = []
    monkeypatch.setattr("utils.labels.face_boxes.load_face_finder", lambda: lambda _: np.reshape(points, (-1, 68, 2)))
    return points


@pytest.mark.parametrize("point_indices", [slice(None), FIVE_POINT_INDICES], ids=["68", "5"])
@pytest.mark.parametrize(
    ("corrupt_points", "cause"),
    [
        (lambda points: np.nan * points, "no point"),
        (lambda points: 0 * points, "zeros"),
        (lambda points: points / 400, "normalized"),
        (lambda points: 0 * points + 90, "same position"),
        (lambda points: points[:, ::-1], "x and y are swapped"),
        (lambda points: points[IBUG.flip_indices], "left and right are swapped"),
        (lambda points: copy_and_assign(points, (30, 0), 10 * points[30, 0]), "a digit"),
        (lambda points: copy_and_assign(points, (48, 1), points[48, 1] // 10), "mistyped"),
        (lambda points: 2 * points, "a different image or scale"),
    ],
)
def test_find_label_errors_reports_only_the_corrupted_faces(faces, point_indices, corrupt_points, cause):
    points = faces.points.copy()
    for index in (4, 21):
        points[index] = corrupt_points(points[index])
    points[::3, :5] = np.nan
    corrupted_faces = replace(faces, points=points[:, point_indices])
    errors = find_label_errors(corrupted_faces, infer_scheme(corrupted_faces))
    assert list(errors) == [4, 21]
    assert all(cause in message for message in errors.values())
    assert not has_too_many_errors(errors, corrupted_faces)


def test_find_label_errors_reports_swapped_eyes(faces):
    eye_indices = np.arange(36, 48)
    points = copy_and_assign(faces.points, (9, eye_indices), faces.points[9, IBUG.flip_indices[eye_indices]])
    errors = find_label_errors(replace(faces, points=points), IBUG)
    assert errors == {9: "left and right are swapped for some of the points"}


def test_swap_in_every_face_is_an_error_and_not_a_custom_scheme(faces):
    swapped_faces = replace(faces, points=faces.points[:, IBUG.flip_indices])
    assert (
        list(find_label_errors(swapped_faces, infer_scheme(swapped_faces)).values())
        == ["left and right are swapped"] * 40
    )


@pytest.mark.parametrize("face_count", [1, 2, 40])
@pytest.mark.parametrize("point_indices", [slice(None), FIVE_POINT_INDICES, [36, 45], [30]], ids=["68", "5", "2", "1"])
def test_find_label_errors_accepts_correct_labels(faces, face_count, point_indices):
    face_subset = replace(faces, points=faces.points[:, point_indices])[np.arange(face_count)]
    assert find_label_errors(face_subset, infer_scheme(face_subset)) == {}


@pytest.mark.parametrize(
    ("shift_radii", "error_indices", "borderline_indices"), [(0.5, [], []), (0.75, [], [7]), (1, [7], [])]
)
def test_check_geometry_keeps_a_borderline_outlier(faces, shift_radii, error_indices, borderline_indices):
    """With 40 faces, a residual of 0.68 radii has the score 1, and one of 0.82 is an error."""
    radius = np.sqrt(faces.points[7].var(0).sum())
    points = copy_and_assign(faces.points, (7, 8, 1), faces.points[7, 8, 1] + shift_radii * radius)
    errors, is_borderline = check_geometry(replace(faces, points=points), IBUG)
    assert list(errors) == error_indices
    assert np.flatnonzero(is_borderline).tolist() == borderline_indices


def test_check_images_reports_swapped_images_and_out_of_bounds_points(faces, detections):
    image_names = copy_and_assign(np.array(faces.files), [2, 30], [faces.files[30], faces.files[2]])
    swapped_faces = replace(faces, files=image_names.tolist())
    image_sizes = copy_and_assign(np.full((40, 2), 999), 5, 20)
    thumbnails = read_face_thumbnails(swapped_faces, get_reference_shape(swapped_faces, IBUG))
    errors = check_images(swapped_faces, IBUG, thumbnails, image_sizes)
    assert errors == {2: MISMATCH_CAUSE, 5: OUTSIDE_CAUSE, 30: MISMATCH_CAUSE}


@pytest.mark.parametrize(("shift_fraction", "is_removed"), [(0, True), (0.25, False)])
def test_remove_false_positives_requires_a_detection_at_the_labels(faces, detections, shift_fraction, is_removed):
    detections.append(faces.points[3] + shift_fraction * faces.boxes[3, 2])
    errors = remove_false_positives({3: MISMATCH_CAUSE}, faces, KNOWN_SHAPES[IBUG.name])
    assert (not errors) == is_removed


def test_remove_false_positives_accepts_a_profile_unless_it_is_outside_the_image(faces, detections):
    profile_faces = replace(faces, points=copy_and_assign(faces.points, ([3, 4], slice(0, 60, 2)), np.nan))
    errors = {3: MISMATCH_CAUSE, 4: OUTSIDE_CAUSE, 5: MISMATCH_CAUSE}
    assert list(remove_false_positives(errors, profile_faces, KNOWN_SHAPES[IBUG.name])) == [4, 5]


def test_box_that_is_clipped_at_the_image_border_is_valid(faces):
    points = faces.points.copy()
    border_x = np.quantile(points[0, :, 0], 0.25)
    top_left = points[0].min(0)
    clipped_box = [*top_left, border_x - top_left[0], np.ptp(points[0, :, 1])]
    points[0, points[0, :, 0] > border_x] = np.nan
    boxes = copy_and_assign(faces.boxes, 0, clipped_box)
    assert find_label_errors(replace(faces, points=points, boxes=boxes), IBUG) == {}
