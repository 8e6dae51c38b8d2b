"""Outlier points: each point is predicted from the other points of its face, by a Gaussian model of the shapes."""

from collections import defaultdict

import numpy as np

from ..geometry import FloatArray
from ..procrustes import ComplexArray, align_to_shape

MIN_POINT_COUNT = 3  # two points fit any shape
FOLD_COUNT = 4
MAX_INLIER_MEDIANS = 3.5  # a face whose largest residual is above this many medians is not used to fit the model
# The residual with a score of 1 is RESIDUAL_LIMIT_RADII + SMALL_SET_MARGIN_RADII / sqrt(face_count), or
# RESIDUAL_LIMIT_MEDIANS times the point's median residual if that is larger.
RESIDUAL_LIMIT_RADII = 0.6
SMALL_SET_MARGIN_RADII = 0.5
RESIDUAL_LIMIT_MEDIANS = 9
NEIGHBOR_RESIDUAL_RATIO = 0.8  # an outlier raises its neighbors' residuals too, by less than this fraction of its own
SMOOTH_PRIOR_RADII = 0.1  # the prior standard deviation of a deformation that nearby points share
POINT_PRIOR_RADII = 0.03  # the prior standard deviation of each point's independent noise


def compute_outlier_scores(reference_shape: ComplexArray, points: ComplexArray) -> FloatArray:
    """Return the (N, P) residuals divided by their limits. The neighbors of an outlier get a score of 0."""
    if len(reference_shape) < MIN_POINT_COUNT:
        return np.zeros(points.shape)
    deviations = align_to_shape(reference_shape, points, robust=True) - reference_shape
    prior_residuals = _compute_residuals(deviations, _estimate_covariance(reference_shape, deviations[:0]))
    max_residuals = np.fmax.reduce(prior_residuals, axis=1)
    is_inlier = max_residuals < MAX_INLIER_MEDIANS * compute_finite_median(max_residuals)

    residuals = np.full(points.shape, np.nan)
    for fold in range(min(FOLD_COUNT, len(points))):  # cross-validation: no face is scored by a model fitted to it
        is_held_out = np.arange(len(points)) % FOLD_COUNT == fold
        covariance = _estimate_covariance(reference_shape, deviations[is_inlier & ~is_held_out])
        residuals[is_held_out] = _compute_residuals(deviations[is_held_out], covariance)

    min_limit = RESIDUAL_LIMIT_RADII + SMALL_SET_MARGIN_RADII / np.sqrt(len(points))
    limits = [max(min_limit, RESIDUAL_LIMIT_MEDIANS * compute_finite_median(column)) for column in residuals.T]
    residuals = np.nan_to_num(residuals)
    scores = residuals / limits
    max_outlier_residuals = np.where(scores > 1, residuals, 0).max(1, keepdims=True)
    return np.where(residuals > NEIGHBOR_RESIDUAL_RATIO * max_outlier_residuals, scores, 0)


def _estimate_covariance(reference_shape: ComplexArray, deviations: ComplexArray) -> FloatArray:
    """Return the (2P, 2P) covariance of all x and then all y: that of `deviations`, plus priors."""
    reference_shape = np.nan_to_num(reference_shape)
    samples = np.nan_to_num(np.hstack([deviations.real, deviations.imag]))
    kernel = np.exp(-(abs(reference_shape[:, None] - reference_shape) ** 2))
    smooth_covariance = SMOOTH_PRIOR_RADII**2 * kernel / np.sqrt(1 + len(samples))
    prior_covariance = smooth_covariance + POINT_PRIOR_RADII**2 * np.eye(len(reference_shape))
    ones = np.ones_like(reference_shape)
    # Scale, rotation and translation are unconstrained.
    similarity_basis = np.array([reference_shape, 1j * reference_shape, ones, 1j * ones])
    similarity_basis = np.hstack([similarity_basis.real, similarity_basis.imag])
    sample_covariance = samples.T @ samples / max(len(samples), 1)
    return sample_covariance + np.kron(np.eye(2), prior_covariance) + similarity_basis.T @ similarity_basis


def _compute_residuals(deviations: ComplexArray, covariance: FloatArray) -> FloatArray:
    """Return the (N, P) distance of each point from its conditional mean, given the other labelled coordinates."""
    samples = np.hstack([deviations.real, deviations.imag])
    indices_by_mask = defaultdict(list)
    for index, is_labelled in enumerate(np.isfinite(samples)):
        indices_by_mask[is_labelled.tobytes()].append(index)

    residuals = np.full(samples.shape, np.nan)
    for indices in indices_by_mask.values():
        column_indices = np.flatnonzero(np.isfinite(samples[indices[0]]))
        if len(column_indices) >= 2 * MIN_POINT_COUNT:
            precision = np.linalg.inv(covariance[np.ix_(column_indices, column_indices)])
            block_indices = np.ix_(indices, column_indices)
            residuals[block_indices] = samples[block_indices] @ precision / precision.diagonal()
    return np.hypot(*np.hsplit(residuals, 2))


def compute_finite_median(values: FloatArray) -> float:
    """Return the median of the finite `values`, or 0 if there are none."""
    finite_values = values[np.isfinite(values)]
    return float(np.median(finite_values)) if len(finite_values) else 0
