"""A face's confidence: the probability that a crop contains a face and that its points are within FAILURE_ERROR."""

from ..annotations import Annotations
from ..geometry import BoolArray, FloatArray

FAILURE_ERROR = 0.1  # the mean point error at which a face has failed, as a fraction of the interocular distance
LOW_CONFIDENCE_THRESHOLD = 0.5
# A face's actual error is modelled as log-logistic around its expected error. This shape parameter corresponds to a
# standard deviation of 0.3 in the logarithm.
LOG_LOGISTIC_SHAPE = 6


def compute_confidences(expected_errors: FloatArray, interocular_distances: FloatArray) -> FloatArray:
    """Return (N,) confidences from (N, P) `expected_errors` and (N,) distances in the same unit."""
    error_ratios = expected_errors.mean(1) / (FAILURE_ERROR * interocular_distances)
    return 1 / (1 + error_ratios**LOG_LOGISTIC_SHAPE)


def is_low_confidence(faces: Annotations) -> BoolArray:
    """Return an (N,) mask, which is all False if `faces.confidences` is None."""
    return faces.get_mask(None if faces.confidences is None else faces.confidences < LOW_CONFIDENCE_THRESHOLD)
