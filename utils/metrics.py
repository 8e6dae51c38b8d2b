"""Error metrics of (N, P, 2) points in the pixels of the original images. Each metric gives one value per face.

A missing label is NaN, and is excluded from every mean.
"""

import numpy as np
from numpy.typing import NDArray

from .geometry import FloatArray, denormalize_points, get_box_sizes, normalize_points
from .schemes import KeypointScheme


def compute_nanmean(values: NDArray, axis: int | None = -1, keepdims: bool = False) -> NDArray:
    """Return np.nanmean(values), without its warning for a slice that is all NaN."""
    with np.errstate(invalid="ignore"):
        finite_counts = np.count_nonzero(np.isfinite(values), axis, keepdims=keepdims)
        return np.nansum(values, axis).reshape(np.shape(finite_counts)) / finite_counts


def _average_labelled_points(errors: FloatArray, targets: FloatArray) -> FloatArray:
    """Average over the labelled points. Unlike compute_nanmean, this propagates a NaN prediction."""
    return errors.mean(-1, where=~np.isnan(targets[..., 0]))


def compute_mae(predictions: FloatArray, targets: FloatArray) -> FloatArray:
    """Return Kaggle's metric: the mean absolute error of the coordinates, in pixels."""
    return _average_labelled_points(abs(predictions - targets).mean(-1), targets)


def compute_interocular_distances(points_px: FloatArray, boxes: FloatArray, scheme: KeypointScheme) -> FloatArray:
    """Return the distance that normalizes the NME. For a scheme without eyes, it is the size of the box."""
    box_sizes = get_box_sizes(boxes)
    if scheme.eyes is None:
        return box_sizes
    left_centers, right_centers = (points_px[:, list(eye)].mean(1) for eye in scheme.eyes)
    distances = np.linalg.norm(left_centers - right_centers, axis=-1)
    has_both_eyes = distances > 0
    # A face with an unlabelled eye gets the median ratio of distance to box size.
    median_ratio = np.median((distances / box_sizes)[has_both_eyes]) if has_both_eyes.any() else 1
    return np.where(has_both_eyes, distances, median_ratio * box_sizes)


def compute_point_errors(predictions: FloatArray, targets: FloatArray, interocular_px: FloatArray) -> FloatArray:
    """Return the (N, P) distance of each point from its label, in percent of `interocular_px`."""
    return 100 * np.linalg.norm(predictions - targets, axis=-1) / interocular_px[:, None]


def compute_nme(predictions: FloatArray, targets: FloatArray, interocular_px: FloatArray) -> FloatArray:
    """Return the normalized mean error, in percent of `interocular_px`."""
    return _average_labelled_points(compute_point_errors(predictions, targets, interocular_px), targets)


def compute_mnd(predictions: FloatArray, targets: FloatArray, boxes: FloatArray) -> FloatArray:
    """Return the EMTCNN paper's metric: the mean of |dx| / box width + |dy| / box height, in percent."""
    return 100 * _average_labelled_points((abs(predictions - targets) / boxes[:, None, 2:]).sum(-1), targets)


def compute_mean_shape(boxes: FloatArray, points_px: FloatArray) -> FloatArray:
    """Return the (P, 2) mean position of each point, as a fraction of the box."""
    return np.nanmean(normalize_points(boxes, points_px), axis=0)


def predict_mean_shape(mean_shape: FloatArray, boxes: FloatArray) -> FloatArray:
    """Return the baseline prediction, which is independent of the image: `mean_shape` scaled to each box."""
    return denormalize_points(boxes, mean_shape)
