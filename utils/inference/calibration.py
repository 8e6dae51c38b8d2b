"""The confidence of a run that has a confidence.json instead of an error head.

The file holds a regression of each point's log error on three features: the residual against a PCA shape model, the
disagreement with a pass over the mirrored crop, and the logit of the O-Net that it was fitted with.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..geometry import FloatArray, estimate_similarity, get_crop_sizes, transform_points
from ..io.files import read_json
from ..runs.onnx_backend import OnnxBackend
from ..runs.run import SHIPPED_DIRECTORY
from .confidence import FAILURE_ERROR

CALIBRATION_FILE = "confidence.json"
ONET_PATH = SHIPPED_DIRECTORY / "calibration_onet.onnx"
MAX_LOGIT = 8
MIN_RELATIVE_ERROR = 0.002  # added before each logarithm
PROBIT_SCALE = 1.7  # sigmoid(1.7 x) is within 0.01 of the normal distribution function


@dataclass(frozen=True)
class Calibration:
    mean: FloatArray  # (P, 2) mean of the shape model
    components: FloatArray  # (K, 2P) principal components of the shape model
    weights: FloatArray  # (5,) regression weights of the features
    biases: FloatArray  # (P,) regression intercepts
    spread: FloatArray  # the standard deviation of log(actual error / expected error) of a face
    least_logit: FloatArray  # the O-Net logit at which the probability of a face is 0.5

    @cached_property
    def onet(self) -> OnnxBackend:
        return OnnxBackend(ONET_PATH)

    def estimate_errors(
        self, points_px: FloatArray, disagreements_px: FloatArray, interocular_px: FloatArray, logits: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the (N, P) expected errors in pixels, and the (N,) confidences."""
        distances = np.stack([self._compute_residuals(points_px), disagreements_px], -1) / interocular_px[:, None, None]
        point_features = np.log(distances + MIN_RELATIVE_ERROR)
        face_features = np.column_stack([np.log(distances.mean(1) + MIN_RELATIVE_ERROR), logits.clip(0, MAX_LOGIT)])
        point_terms = point_features @ self.weights[:2]
        face_terms = face_features @ self.weights[2:]
        errors = np.exp(point_terms + face_terms[:, None] + self.biases)
        success_probabilities = _compute_sigmoid(PROBIT_SCALE * np.log(FAILURE_ERROR / errors.mean(1)) / self.spread)
        return errors * interocular_px[:, None], _compute_sigmoid(logits - self.least_logit) * success_probabilities

    def _compute_residuals(self, points_px: FloatArray) -> FloatArray:
        """Return the (N, P) distance in pixels of each point from the nearest shape of the shape model."""
        image_to_model = estimate_similarity(points_px, self.mean)
        offsets = (transform_points(image_to_model, points_px) - self.mean).reshape(len(points_px), -1)
        residuals = offsets - offsets @ self.components.T @ self.components
        return np.hypot(residuals[:, ::2], residuals[:, 1::2]) / get_crop_sizes(image_to_model)[:, :1]


def _compute_sigmoid(logits: FloatArray) -> FloatArray:
    return (1 + np.tanh(logits / 2)) / 2  # this form cannot overflow; the inference-only install has no SciPy


def read_calibration(run_directory: Path) -> Calibration | None:
    path = run_directory / CALIBRATION_FILE
    if not path.is_file():
        return None
    try:
        return Calibration(**{name: np.array(value, float) for name, value in read_json(path).items()})
    except (AttributeError, TypeError, ValueError):
        raise UserError(
            f"{path}: invalid calibration. Restore it, or delete it to predict without confidence."
        ) from None
