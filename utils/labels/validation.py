"""The label checks. Each face is compared with the other faces of its file, so they apply to any scheme.

Points are complex numbers and shape distances are in radii, as in procrustes.py.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ..annotations import Annotations
from ..errors import format_list
from ..geometry import BoolArray, FloatArray, IndexArray, compute_iou, get_box_centers, get_box_sizes
from ..metrics import compute_nanmean
from ..procrustes import (
    ComplexArray,
    align_to_shape,
    compute_procrustes_distances,
    compute_radii,
    fit_shape,
    get_reference_shape,
    to_complex,
    to_xy,
)
from ..schemes import KeypointScheme
from .appearance import find_mismatches
from .face_boxes import is_confirmed_by_model
from .outliers import compute_finite_median, compute_outlier_scores
from .thumbnails import FaceThumbnails

LabelErrors = dict[int, str]  # the cause, by face index

MAX_ERROR_FRACTION = 0.2  # if a larger fraction of the faces has errors, the whole file is rejected
MAX_LISTED_ERRORS = 1000
MAX_LISTED_POINTS = 4

MAX_NORMALIZED_MAGNITUDE = 6  # if all points are within this distance of the origin, they are normalized
MAX_SINGLE_POINT_MAGNITUDE = 1.5  # the same limit for a face with one point
MIN_RADIUS_PX = 1e-6

# Procrustes distances of a reflected face.
MIN_REFERENCE_DISTANCE = 0.5  # the distance from the reference shape
MAX_REFLECTION_DISTANCE = 0.6  # the distance from the reflected reference shape
MAX_DISTANCE_RATIO = 0.5  # the second distance divided by the first
MAX_COLLINEAR_DISTANCE = 0.3  # a shape within this distance of its reflection is collinear

MIN_REVERSED_ANGLE = np.radians(135)
MAX_UPRIGHT_ANGLE = np.radians(46)
MIN_UPRIGHT_CONCENTRATION = 0.5  # below this magnitude of the mean direction, the objects have no upright orientation

MIN_PAIR_WIDTH = 0.6  # yaw alone can reverse the order of a narrower mirror pair
CROSSED_WIDTH_TOLERANCE = 0.5  # a pair is crossed if its width divided by its reference width is this close to -1
MAX_CROSSED_DEVIATION = 4  # a point with a larger deviation is reported as an outlier

# A face may deviate from the median by a fixed limit or by a number of median absolute deviations, whichever is larger.
MAX_BOX_OFFSET = 0.4  # in box sizes
MAX_BOX_OFFSET_MADS = 6
MAX_BOX_LOG_SCALE = np.log(1.7)
MAX_BOX_SCALE_MADS = 8
MAX_CENTER_OFFSET = 0.9  # the offset from the center of the box, in its width or height
MIN_CLIPPED_BOX_IOU = 0.4  # the IoU between a clipped box and the bounding box of the labelled points

MAX_OUTLIER_SCORE = 1.2  # the highest score in iBUG is 1.17, for a correct face in near profile
MAX_OUTSIDE_FRACTION = 0.7  # the fraction of a face's labelled points that may be outside the image
MIN_FRONTAL_FRACTION = 0.75  # the labelled fraction of the points; a profile has about 60%, and a variable appearance

BOX_MISMATCH_CAUSE = "the points do not fit their box; they may belong to a different image or scale"
OUTSIDE_CAUSE = "the points lie outside the image; they may belong to a different image or scale"
MISMATCH_CAUSE = "the points do not match the image content; they may belong to a different image or scale"


class FaceShapes(NamedTuple):
    """The argument of every function in CHECKS."""

    points: ComplexArray  # (N, P)
    boxes: FloatArray
    reference: ComplexArray  # (P,)
    scheme: KeypointScheme

    def select_faces(self, indices: IndexArray) -> Self:
        return self._replace(points=self.points[indices], boxes=self.boxes[indices])


def is_unlabelled(shapes: FaceShapes) -> BoolArray:
    return np.isnan(shapes.points).all(1)


def is_all_zeros(shapes: FaceShapes) -> BoolArray:
    return np.nanmax(abs(shapes.points), axis=1) == 0


def has_normalized_coordinates(shapes: FaceShapes) -> BoolArray:
    has_one_point = np.isfinite(shapes.points).sum(1) == 1
    limits = np.where(has_one_point, MAX_SINGLE_POINT_MAGNITUDE, MAX_NORMALIZED_MAGNITUDE)
    return np.nanmax(abs(shapes.points), axis=1) < limits


def is_collapsed(shapes: FaceShapes) -> BoolArray:
    has_multiple_points = np.isfinite(shapes.points).sum(1) > 1
    return has_multiple_points & (compute_radii(shapes.points)[:, 0] < MIN_RADIUS_PX)


def has_swapped_axes(shapes: FaceShapes) -> BoolArray:
    """Return the mask of the reflected or misaligned faces that are upright and aligned with x and y swapped."""
    rolls, swapped_rolls = _compute_rolls(shapes)
    is_invalid = has_swapped_sides(shapes) | _is_misaligned_with_box(shapes, shapes.points)
    is_swap_upright = swapped_rolls < np.minimum(rolls, MAX_UPRIGHT_ANGLE)
    return is_invalid & is_swap_upright & ~_is_misaligned_with_box(shapes, _swap_axes(shapes.points))


def has_swapped_sides(shapes: FaceShapes) -> BoolArray:
    points, _, reference, scheme = shapes
    reflected_shape = reference.conj()
    if compute_procrustes_distances(reflected_shape, reference[None])[0] < MAX_COLLINEAR_DISTANCE:
        rolls, _ = _compute_rolls(shapes)  # the reflection of a line is its rotation by 180 degrees
        return (rolls > MIN_REVERSED_ANGLE) & bool(scheme.mirror_pairs)
    distances = compute_procrustes_distances(reference, points)
    reflection_distances = compute_procrustes_distances(reflected_shape, points)
    limits = np.minimum(MAX_REFLECTION_DISTANCE, MAX_DISTANCE_RATIO * distances)
    is_reflected = (distances > MIN_REFERENCE_DISTANCE) & (reflection_distances < limits)
    return is_reflected & (scheme.can_mirror or scheme.is_face)  # an asymmetric object is valid in both directions


def has_crossed_pair(shapes: FaceShapes) -> BoolArray:
    """Return the mask of the faces with a reversed mirror pair wider than MIN_PAIR_WIDTH, such as swapped eyes."""
    points, _, reference, scheme = shapes
    wide_pairs = [pair for pair in scheme.mirror_pairs if abs(reference[pair[0]] - reference[pair[1]]) > MIN_PAIR_WIDTH]
    if not scheme.is_face or len(wide_pairs) < 2:  # on other objects, pairs such as hands can cross
        return np.zeros(len(points), bool)
    left_indices, right_indices = np.transpose(wide_pairs)
    aligned_points = align_to_shape(reference, points, robust=True)
    pair_vectors = aligned_points[:, left_indices] - aligned_points[:, right_indices]
    relative_widths = (pair_vectors / (reference[left_indices] - reference[right_indices])).real
    is_crossed = (abs(relative_widths + 1) < CROSSED_WIDTH_TOLERANCE).any(1)
    max_deviations = abs(np.nan_to_num(aligned_points - reference)).max(1)
    return is_crossed & (max_deviations < MAX_CROSSED_DEVIATION)


# Each function returns the mask of the faces that fail. These faces are not passed to the later functions.
CHECKS: dict[str, Callable[[FaceShapes], BoolArray]] = {
    "no point is labelled": is_unlabelled,
    "all points are zeros (0,0)": is_all_zeros,
    "the points are normalized, not in pixels": has_normalized_coordinates,
    "all points have the same position": is_collapsed,
    "x and y are swapped": has_swapped_axes,
    "left and right are swapped": has_swapped_sides,
    "left and right are swapped for some of the points": has_crossed_pair,
}


def find_label_errors(faces: Annotations, scheme: KeypointScheme) -> LabelErrors:
    """Return the most likely cause for each face whose labels are invalid. This does not read the images."""
    errors, _ = check_geometry(faces, scheme)
    return dict(sorted(errors.items()))


def check_geometry(faces: Annotations, scheme: KeypointScheme) -> tuple[LabelErrors, BoolArray]:
    """Return the label errors, and the mask of the *borderline* faces: valid, but with an outlier score above 1."""
    shapes = FaceShapes(to_complex(faces.points), faces.boxes, get_reference_shape(faces, scheme), scheme)
    errors = LabelErrors()
    is_borderline = np.zeros(len(faces), bool)
    indices = np.arange(len(faces))
    for cause, check in CHECKS.items():
        is_invalid = check(shapes.select_faces(indices))
        errors |= dict.fromkeys(indices[is_invalid].tolist(), cause)
        indices = indices[~is_invalid]
        if not len(indices):
            return errors, is_borderline

    shapes = shapes.select_faces(indices)
    errors |= dict.fromkeys(indices[_is_misaligned_with_box(shapes, shapes.points)].tolist(), BOX_MISMATCH_CAUSE)
    scores = compute_outlier_scores(shapes.reference, shapes.points)
    for index, is_outlier in zip(indices.tolist(), scores > MAX_OUTLIER_SCORE, strict=True):
        if is_outlier.any():  # this replaces BOX_MISMATCH_CAUSE, which an outlier can also trigger
            errors[index] = _describe_outliers(faces.points[index], is_outlier, scheme)
    is_borderline[indices] = scores.max(1) > 1
    is_borderline[list(errors)] = False
    return errors, is_borderline


def check_images(
    faces: Annotations, scheme: KeypointScheme, thumbnails: FaceThumbnails, image_sizes: FloatArray
) -> LabelErrors:
    """Return the errors of the checks that compare the points with the image."""
    is_point_outside = ((faces.points < -1) | (faces.points > image_sizes[:, None])).any(-1)
    labelled_counts = np.isfinite(faces.points[..., 0]).sum(1)
    is_outside = is_point_outside.sum(1) > MAX_OUTSIDE_FRACTION * labelled_counts
    indices = np.flatnonzero(is_outside | find_mismatches(faces, scheme, thumbnails))
    return {index: OUTSIDE_CAUSE if is_outside[index] else MISMATCH_CAUSE for index in indices.tolist()}


def remove_false_positives(errors: LabelErrors, faces: Annotations, mean_shape: ComplexArray | None) -> LabelErrors:
    """Return `errors` without the mismatches of human faces that are profiles, or that the shipped model confirms."""
    if mean_shape is None or has_too_many_errors(errors, faces):
        return errors
    indices = np.array([index for index, cause in errors.items() if cause == MISMATCH_CAUSE], np.intp)
    is_valid = np.isfinite(faces.points[indices, :, 0]).mean(1) < MIN_FRONTAL_FRACTION
    is_valid[~is_valid] = is_confirmed_by_model(faces[indices[~is_valid]], mean_shape)
    return {index: cause for index, cause in errors.items() if index not in indices[is_valid]}


def has_too_many_errors(errors: LabelErrors, faces: Annotations) -> bool:
    return len(errors) > MAX_ERROR_FRACTION * len(faces)


def format_label_errors(errors: LabelErrors, faces: Annotations) -> str:
    """Return an indented line for each error, to append to a message."""
    face_counts = Counter(faces.files)
    face_numbers = Counter[str]()
    lines = []
    for index, image_name in enumerate(faces.files):
        face_numbers[image_name] += 1
        if index in errors:
            location = f"{image_name} (face {face_numbers[image_name]})" if face_counts[image_name] > 1 else image_name
            lines.append(f"{location}: {errors[index]}")
    return format_list(lines, MAX_LISTED_ERRORS)


def _describe_outliers(points: FloatArray, is_outlier: BoolArray, scheme: KeypointScheme) -> str:
    point_names = [scheme.get_point_name(index) for index in np.flatnonzero(is_outlier).tolist()]
    if len(point_names) == 1:
        x, y = points[is_outlier][0]
        return f"point {point_names[0]} at {x:g},{y:g} is an outlier; a digit may be mistyped"
    ellipsis = ", ..." if len(point_names) > MAX_LISTED_POINTS else ""
    return f"points {', '.join(point_names[:MAX_LISTED_POINTS])}{ellipsis} are mistyped or swapped"


def _swap_axes(points: ComplexArray) -> ComplexArray:
    return 1j * points.conj()


def _compute_rolls(shapes: FaceShapes) -> list[FloatArray]:
    """Return the absolute roll angles as labelled and with x and y swapped; NaN without an upright orientation."""
    candidate_fits = [fit_shape(shapes.reference, points) for points in (shapes.points, _swap_axes(shapes.points))]
    has_upright_orientation = any(
        abs(similarities.mean_direction) > MIN_UPRIGHT_CONCENTRATION for similarities in candidate_fits
    )
    return [np.where(has_upright_orientation, abs(similarities.angles), np.nan) for similarities in candidate_fits]


def _is_misaligned_with_box(shapes: FaceShapes, points: ComplexArray) -> BoolArray:
    """Return the mask of the faces whose `points` have an atypical position in their box, compared with `shapes`."""
    offsets, log_scales = _compute_box_offsets_and_scales(shapes, shapes.points)
    median_offset = np.median(offsets.real) + 1j * np.median(offsets.imag)
    median_log_scale = compute_finite_median(log_scales)
    max_shift = max(MAX_BOX_OFFSET, MAX_BOX_OFFSET_MADS * compute_finite_median(abs(offsets - median_offset)))
    max_log_zoom = max(
        MAX_BOX_LOG_SCALE, MAX_BOX_SCALE_MADS * compute_finite_median(abs(log_scales - median_log_scale))
    )

    offsets, log_scales = _compute_box_offsets_and_scales(shapes, points)
    shifts = abs(offsets - median_offset)
    # A centered box of a different size is valid: refit_face_boxes replaces it.
    is_rescaled = (abs(log_scales - median_log_scale) > max_log_zoom) & (shifts > max_shift / 2)
    offsets_px = to_xy(offsets * get_box_sizes(shapes.boxes))
    center_offsets = (abs(offsets_px) / shapes.boxes[:, 2:]).max(1)
    is_misaligned = (shifts > max_shift) | is_rescaled | (center_offsets > MAX_CENTER_OFFSET)
    return is_misaligned & ~_is_clipped(shapes.boxes, points)


def _compute_box_offsets_and_scales(shapes: FaceShapes, points: ComplexArray) -> tuple[ComplexArray, FloatArray]:
    """Return each face's offset from the center of its box and its log scale, both relative to the box size."""
    similarities = fit_shape(shapes.reference, points)
    centers = np.where(np.isnan(similarities.shifts[:, 0]), compute_nanmean(points), similarities.shifts[:, 0])
    offsets_px = centers - to_complex(get_box_centers(shapes.boxes))
    box_sizes = get_box_sizes(shapes.boxes)
    return offsets_px / box_sizes, np.log(similarities.scales / box_sizes)


def _is_clipped(boxes: FloatArray, points: ComplexArray) -> BoolArray:
    """Return the mask of the faces with missing points and a box around the labelled ones, as at the image's border."""
    coordinates = to_xy(points)
    top_left = np.fmin.reduce(coordinates, axis=1)
    bounding_boxes = np.hstack([top_left, np.fmax.reduce(coordinates, axis=1) - top_left])
    return np.isnan(points).any(1) & (compute_iou(bounding_boxes, boxes) > MIN_CLIPPED_BOX_IOU)
