"""Infer the keypoint scheme of labels: a known scheme if they have its shape, and otherwise a custom one."""

import numpy as np

from ..annotations import Annotations
from ..geometry import FloatArray, IndexArray
from ..procrustes import (
    KNOWN_SHAPES,
    ComplexArray,
    align_to_shape,
    estimate_typical_shape,
    fit_shape,
    standardize_shapes,
    to_complex,
)
from ..schemes import IBUG, SCHEMES, KeypointScheme

# Each point of a known scheme is within SHAPE_TOLERANCE_RADII + SMALL_SET_MARGIN_RADII / sqrt(face_count).
SHAPE_TOLERANCE_RADII = 0.4
SMALL_SET_MARGIN_RADII = 0.6
MAX_NOSE_TIP_DISTANCE = 0.06  # the distance from iBUG's mean nose tip, in box sizes
MAX_MIDLINE_OFFSET = 0.08  # the x offset of the centroid of symmetric points on a face, in box sizes
MIN_UPRIGHT_CONCENTRATION = 0.6  # the magnitude of the mean direction of objects that have an upright orientation
MAX_AXIS_DEGREES = 20  # the angle between the axis of symmetry of upright objects and the vertical
AXIS_STEP_DEGREES = 2
# A mirrored point is within SYMMETRY_TOLERANCE_RADII of its partner, plus a margin for the noise of the mean shape.
SYMMETRY_TOLERANCE_RADII = 0.15
SYMMETRY_MARGIN_STANDARD_ERRORS = 7
MAX_SYMMETRY_MARGIN_RADII = 0.3


def infer_scheme(faces: Annotations) -> KeypointScheme:
    """Infer the scheme without the images. For a custom scheme, `is_face` is therefore False."""
    return match_known_scheme(faces) or infer_custom_scheme(faces)


def match_known_scheme(faces: Annotations) -> KeypointScheme | None:
    """Return the known scheme whose shape `faces` have, or None.

    Labels also match if left and right, or x and y, are swapped in every face, so that the checks report them.
    """
    scheme = SCHEMES.get(faces.points.shape[1])
    if scheme is None or scheme.name not in KNOWN_SHAPES:
        return None
    known_shape = standardize_shapes(KNOWN_SHAPES[scheme.name])
    shape = estimate_typical_shape(to_complex(faces.points))
    tolerance = SHAPE_TOLERANCE_RADII + SMALL_SET_MARGIN_RADII / np.sqrt(len(faces))
    aligned_shapes = align_to_shape(known_shape, np.array([shape, shape.conj()]))
    distances = abs(aligned_shapes - known_shape)[:, np.isfinite(shape)]
    is_match = distances.shape[1] > scheme.count / 2 and (distances < tolerance).all(1).any()
    return scheme if is_match else None


def infer_custom_scheme(faces: Annotations, mean_shape: ComplexArray | None = None) -> KeypointScheme:
    """Infer a scheme from `faces`. `mean_shape` is in fractions of a face box, or None for non-face objects."""
    points = to_complex(faces.points)
    shape = estimate_typical_shape(points)
    flip_indices = _infer_flip_indices(shape, points, mean_shape)
    partner_indices = [] if flip_indices is None else flip_indices.tolist()
    mirror_pairs = tuple(
        (index, partner_index) for index, partner_index in enumerate(partner_indices) if index < partner_index
    )
    widest_pair = max(mirror_pairs, key=lambda pair: abs(shape[pair[0]] - shape[pair[1]]), default=None)
    return KeypointScheme(
        len(shape),
        mirror_pairs,
        eyes=((widest_pair[0],), (widest_pair[1],)) if widest_pair else None,
        nose_tip=() if mean_shape is None else _find_nose_tip(mean_shape),
        names=faces.point_names,
        is_face=mean_shape is not None,
        can_mirror=flip_indices is not None,
    )


def _find_nose_tip(mean_shape: ComplexArray) -> tuple[int, ...]:
    nose_tip = KNOWN_SHAPES[IBUG.name][IBUG.nose_tip]
    distances = np.nan_to_num(abs(mean_shape - nose_tip), nan=np.inf)
    return (int(distances.argmin()),) if distances.min() < MAX_NOSE_TIP_DISTANCE else ()


def _infer_flip_indices(
    shape: ComplexArray, points: ComplexArray, mean_shape: ComplexArray | None
) -> IndexArray | None:
    """Return the index of each point's mirror partner, or None if `shape` is not symmetric."""
    if mean_shape is None:
        if len(shape) <= 2:  # any two points are symmetric
            return None
    elif not abs(mean_shape.real.mean() - 0.5) < MAX_MIDLINE_OFFSET:  # the points are on one side of the face
        return None
    elif len(shape) == 1:
        return np.arange(1)
    else:
        shape = shape * np.exp(1j * fit_shape(shape, mean_shape[None]).angles)
    if np.isnan(shape).any() or not shape.any():
        return None

    # For an object with an upright orientation, only a near-vertical axis of symmetry is valid.
    similarities = fit_shape(shape, points)
    has_upright_orientation = mean_shape is not None or abs(similarities.mean_direction) > MIN_UPRIGHT_CONCENTRATION
    max_degrees = MAX_AXIS_DEGREES if has_upright_orientation else 90
    angles = np.radians(sorted(range(-max_degrees, max_degrees + 1, AXIS_STEP_DEGREES), key=abs))
    matches = [_match_mirrored_points(shape * np.exp(1j * angle)) for angle in angles]
    partner_indices, distances = min(matches, key=lambda match: (match[1] ** 2).sum())

    deviations = np.ma.masked_invalid(abs(similarities.apply_inverse(points) - shape))
    standard_errors = np.ma.median(deviations, axis=0).filled(0) / np.sqrt(len(points))
    margins = SYMMETRY_MARGIN_STANDARD_ERRORS * np.maximum(standard_errors, standard_errors[partner_indices])
    tolerances = SYMMETRY_TOLERANCE_RADII + margins.clip(max=MAX_SYMMETRY_MARGIN_RADII)
    is_mutual = (partner_indices[partner_indices] == np.arange(len(shape))).all()
    return partner_indices if is_mutual and (distances < tolerances).all() else None


def _match_mirrored_points(shape: ComplexArray) -> tuple[IndexArray, FloatArray]:
    """Match the points one to one with those of the horizontal mirror image. Return the partners and distances."""
    from scipy.optimize import linear_sum_assignment

    distances = abs(shape[:, None] + shape.conj())
    indices, partner_indices = linear_sum_assignment(distances**2)
    return partner_indices, distances[indices, partner_indices]
