"""Procrustes analysis of labels: shapes with translation, scale and rotation removed.

A point is the complex number x + iy, so that one multiplication both rotates and scales it. A missing point is NaN.
The *radius* of a shape is the root mean square distance of its points from their centroid: about a third of the
width of a face.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .annotations import Annotations
from .geometry import TO_COMPLEX, FloatArray, make_similarities
from .metrics import compute_nanmean
from .schemes import KeypointScheme

ComplexArray = NDArray[np.complexfloating]

ROBUST_ITERATIONS = 6
ROBUST_RESIDUAL_RADII = 0.1  # above this residual, a point's weight in a robust fit is proportional to 1 / residual
MEAN_SHAPE_ITERATIONS = 5
MEAN_SHAPE_SAMPLE_SIZE = 1000
EPSILON = 1e-9
# By scheme name: the mean upright face of each public data set, as fractions of the box of dlib's detector.
KNOWN_SHAPES: dict[str, ComplexArray] = {
    name: np.array(points) @ TO_COMPLEX
    for name, points in json.loads(Path(__file__).with_name("known_shapes.json").read_text()).items()
}


class Similarities(NamedTuple):
    """For each face, the transform z -> factor * z + shift."""

    factors: ComplexArray  # (N, 1); NaN for a face with fewer than two distinct points
    shifts: ComplexArray

    @property
    def matrices(self) -> FloatArray:
        return make_similarities(self.factors[:, 0], self.shifts[:, 0])

    @property
    def scales(self) -> FloatArray:
        return abs(self.factors[:, 0])

    @property
    def angles(self) -> FloatArray:
        return np.angle(self.factors[:, 0])

    @property
    def mean_direction(self) -> complex:
        """The circular mean of `angles`. Its magnitude is 1 if they are all equal, and 0 if they are uniform."""
        return complex(np.nan_to_num(compute_nanmean(np.exp(1j * self.angles))))

    def apply(self, points: ComplexArray | complex) -> ComplexArray:
        return self.factors * points + self.shifts

    def apply_inverse(self, points: ComplexArray) -> ComplexArray:
        with np.errstate(invalid="ignore"):
            return (points - self.shifts) / self.factors


def to_complex(points: FloatArray) -> ComplexArray:
    return points[..., 0] + 1j * points[..., 1]


def to_xy(points: ComplexArray) -> FloatArray:
    return np.stack([points.real, points.imag], -1)


def compute_radii(points: ComplexArray) -> FloatArray:
    """Return the (..., 1) radii of (..., P) shapes."""
    offsets = points - compute_nanmean(points, keepdims=True)
    return np.sqrt(compute_nanmean(abs(offsets) ** 2, keepdims=True))


def standardize_shapes(points: ComplexArray) -> ComplexArray:
    """Return (..., P) shapes with centroid 0 and radius 1."""
    with np.errstate(invalid="ignore"):
        return (points - compute_nanmean(points, keepdims=True)) / compute_radii(points)


def fit_shape(shape: ComplexArray, points: ComplexArray, robust: bool = False) -> Similarities:
    """Fit a (P,) `shape` to (N, P) `points` by least squares. With `robust`, outliers are down-weighted.

    Unlike geometry.estimate_similarity, which is faster, this accepts missing points.
    """
    is_labelled = np.isfinite(points) & np.isfinite(shape)
    shape = np.nan_to_num(shape)
    points = np.where(is_labelled, points, 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        similarities = _fit_weighted_similarities(shape, points, is_labelled.astype(float))
        for _ in range(ROBUST_ITERATIONS - 1 if robust else 0):
            min_residuals = ROBUST_RESIDUAL_RADII * abs(similarities.factors) * compute_radii(shape)
            residuals = np.maximum(abs(similarities.apply(shape) - points), min_residuals)
            similarities = _fit_weighted_similarities(shape, points, is_labelled / residuals)
    return similarities


def _fit_weighted_similarities(shape: ComplexArray, points: ComplexArray, weights: FloatArray) -> Similarities:
    weights = weights / weights.sum(-1, keepdims=True)
    shape_means = (weights * shape).sum(-1, keepdims=True)
    point_means = (weights * points).sum(-1, keepdims=True)
    centered_shape = shape - shape_means
    variances = (weights * abs(centered_shape) ** 2).sum(-1, keepdims=True)
    factors = (weights * (points - point_means) * centered_shape.conj()).sum(-1, keepdims=True) / variances
    is_invertible = (variances > EPSILON) & (abs(factors) > EPSILON)
    factors[~is_invertible] = np.nan
    return Similarities(factors, point_means - factors * shape_means)


def align_to_shape(shape: ComplexArray, points: ComplexArray, robust: bool = False) -> ComplexArray:
    """Return (N, P) `points` in the coordinates of `shape`."""
    return fit_shape(shape, points, robust).apply_inverse(points)


def compute_procrustes_distances(shape: ComplexArray, points: ComplexArray) -> FloatArray:
    """Return the (N,) residuals of the fit of `shape`, in radii: 0 for the same shape, 1 for an unrelated one."""
    residuals = abs(fit_shape(shape, points).apply(shape) - points)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.sqrt(compute_nanmean(residuals**2)) / compute_radii(points)[:, 0]


def compute_median_shape(points: ComplexArray) -> ComplexArray:
    """Return the (P,) median of (N, P) `points`, with NaN for a point that no face has."""
    coordinates = to_xy(np.where(np.isfinite(points), points, complex(np.nan, np.nan)))
    medians = np.ma.median(np.ma.masked_invalid(coordinates), axis=0)
    return to_complex(medians.filled(np.nan))


def estimate_typical_shape(points: ComplexArray) -> ComplexArray:
    """Return the standardized median of the aligned faces (generalized Procrustes), at their mean rotation."""
    sample_step = 1 + len(points) // MEAN_SHAPE_SAMPLE_SIZE
    points = standardize_shapes(points[::sample_step])
    points = points[np.isfinite(points).any(1)]
    if not len(points):
        return np.zeros(points.shape[1], complex)
    labelled_counts = np.isfinite(points).sum(1)
    shape = points[labelled_counts.argmax()]
    for _ in range(MEAN_SHAPE_ITERATIONS):
        shape = standardize_shapes(compute_median_shape(align_to_shape(shape, points)))
    mean_angle = np.angle(fit_shape(shape, points).mean_direction)
    return shape * np.exp(1j * mean_angle)


def get_reference_shape(faces: Annotations, scheme: KeypointScheme) -> ComplexArray:
    """Return the standardized expected shape of `faces`. It is exactly symmetric if `scheme` has mirror pairs."""
    if scheme.name in KNOWN_SHAPES:
        return standardize_shapes(KNOWN_SHAPES[scheme.name])
    shape = estimate_typical_shape(to_complex(faces.points))
    if not scheme.mirror_pairs:
        return shape
    mirrored_shape = -shape[None, scheme.flip_indices].conj()
    angle = np.nan_to_num(fit_shape(shape, mirrored_shape).angles)
    upright_shape = shape * np.exp(0.5j * angle)  # half of the rotation to the mirror image
    return (upright_shape - upright_shape[scheme.flip_indices].conj()) / 2
