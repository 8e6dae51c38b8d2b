"""Align faces of any keypoint scheme to one position, size and roll in a square crop."""

from dataclasses import replace

import numpy as np

from ..annotations import Annotations
from ..errors import UserError, format_list
from ..geometry import (
    FloatArray,
    estimate_similarity,
    get_box_centers,
    get_box_sizes,
    make_unit_to_pixel,
    transform_points,
    transform_to_crop,
)
from ..procrustes import fit_shape, to_complex, to_xy
from ..schemes import Indices, KeypointScheme

EYE_POSITIONS = np.array([[0.385, 0.43], [0.615, 0.43]])  # target eye centers, as fractions of the crop
# Box size and maximum shape extent for a scheme without eye outlines, as fractions of the crop's width:
BOX_FRACTION = 0.5
MAX_SHAPE_FRACTION = 0.8
MIN_EXTENT_PX = 2  # points that are closer together determine no scale or rotation


def align_faces(faces: Annotations, scheme: KeypointScheme, size: int) -> tuple[FloatArray, FloatArray]:
    """Return the (N, 3, 3) crop transforms, and the (N, P, 2) points in pixels of crops that are `size` wide."""
    if len(scheme.parts.get("eyes", ())) == 2 and "mouth" in scheme.parts:
        crop_transforms = estimate_similarity(EYE_POSITIONS, _compute_eye_centers(faces.points, scheme))
    else:
        median_shape = _compute_median_shape(faces)
        median_shape -= (median_shape.min(0) + median_shape.max(0)) / 2
        scale = min(BOX_FRACTION, MAX_SHAPE_FRACTION / float(np.ptp(median_shape)))
        crop_transforms = estimate_similarity(0.5 + scale * median_shape, faces.points)
    normalized_points = transform_to_crop(crop_transforms, faces.points)
    return crop_transforms, transform_points(make_unit_to_pixel([size, size]), normalized_points)


def fill_missing_points(faces: Annotations) -> Annotations:
    """Estimate each missing point by fitting the median shape to the face's other points."""
    extents = (np.nanmax(faces.points, 1) - np.nanmin(faces.points, 1)).max(1)
    if image_names := faces[~(extents >= MIN_EXTENT_PX)].files:
        raise UserError(
            f"A morph requires points that span at least {MIN_EXTENT_PX} px on each face. "
            f"Add points to the faces in these images:{format_list(image_names, max_count=10)}"
        )
    is_labelled = ~np.isnan(faces.points[..., 0])
    is_labelled_anywhere = is_labelled.any(0)
    if not is_labelled_anywhere.all():
        raise UserError(f"Point {is_labelled_anywhere.argmin()} is missing on every face. Label it, or add faces.")
    median_shape = to_complex(_compute_median_shape(faces))
    estimates = to_xy(fit_shape(median_shape, to_complex(faces.points)).apply(median_shape))
    return replace(faces, points=np.where(is_labelled[..., None], faces.points, estimates))


def _compute_eye_centers(points: FloatArray, scheme: KeypointScheme) -> FloatArray:
    """Return the (N, 2, 2) eye centers, starting with the one on the left of an upright image."""

    def compute_center(outline: Indices) -> FloatArray:
        return points[:, sorted(set(outline))].mean(1)

    # Schemes differ in which eye comes first. The sign of the cross product determines that at any roll.
    first_eye, second_eye = map(compute_center, scheme.parts["eyes"])
    eye_axis = second_eye - first_eye
    mouth_offset = compute_center(scheme.parts["mouth"][0]) - first_eye
    cross_products = eye_axis[:, 0] * mouth_offset[:, 1] - eye_axis[:, 1] * mouth_offset[:, 0]
    return np.stack([first_eye, second_eye] if np.median(cross_products) > 0 else [second_eye, first_eye], axis=1)


def _compute_median_shape(faces: Annotations) -> FloatArray:
    """Return the (P, 2) median offsets from the box center, in box sizes."""
    offsets = faces.points - get_box_centers(faces.boxes)[:, None]
    return np.nanmedian(offsets / get_box_sizes(faces.boxes)[:, None, None], 0)
