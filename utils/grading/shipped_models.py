"""Comparison of submissions with the output of the shipped models, which are not a student's own work."""

from __future__ import annotations

import io
from contextlib import redirect_stderr, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..errors import UserError
from ..geometry import FloatArray, IndexArray, get_box_sizes
from .ground_truth import GroundTruth
from .integrity import compare_points, compute_face_maes
from .submissions import Submission

if TYPE_CHECKING:
    from ..inference.ensemble import Ensemble

WEIGHTS_DIRECTORY = Path(__file__).parents[2] / "weights"
MODEL_NAMES = ("realtime", "default")  # in order of increasing latency
# Threshold on Comparison.distance_ratio. On iBUG, the ratio is 0.6 to 0.7 for an independent model, and half of that
# for its average with a shipped model.
SHIPPED_DISTANCE_RATIO = 0.42
# A sequential test, since each face requires a forward pass: a comparison ends at the first sample size at which the
# ratio is further from the threshold than the margin. Each margin is about two standard errors.
MARGINS_BY_SAMPLE_SIZE = {4: 0.2, 8: 0.14, 16: 0.1, 32: 0.0}
MAX_SAMPLE_SIZE = max(MARGINS_BY_SAMPLE_SIZE)
ESTIMATE_SAMPLE_SIZE = 16


class ShippedModels:
    """Runs the shipped models on a fixed random sample of the labelled faces, lazily and with caching."""

    def __init__(self, ground_truth: GroundTruth) -> None:
        self.ground_truth = ground_truth
        self.face_indices = _sample_faces(ground_truth)
        self._models: dict[str, Ensemble] = {}

    def flag_shipped_output(self, submission: Submission) -> None:
        for model_name in MODEL_NAMES:
            for sample_size, margin in MARGINS_BY_SAMPLE_SIZE.items():
                indices = self.face_indices[:sample_size]
                comparison = compare_points(
                    submission.get_points()[indices],
                    self.predict_points(model_name, indices),
                    self.ground_truth.points[indices],
                )
                if abs(comparison.distance_ratio - SHIPPED_DISTANCE_RATIO) > margin:
                    break
            if comparison.distance_ratio < SHIPPED_DISTANCE_RATIO:
                submission.is_shipped_output = True
                submission.flags.append(
                    f"matches the shipped model {model_name}, or an average with it, on {len(indices)} faces: "
                    f"{comparison.describe()}."
                )
                return

    def estimate_mae(self, model_name: str) -> float:
        """Scale the model's error on a sample, in box sizes, to the mean box size of all labelled faces."""
        assert self.ground_truth.faces
        indices = self.face_indices[:ESTIMATE_SAMPLE_SIZE]
        box_sizes = get_box_sizes(self.ground_truth.faces.boxes)
        face_maes = compute_face_maes(self.predict_points(model_name, indices) - self.ground_truth.points[indices])
        return float(np.mean(face_maes / box_sizes[indices]) * box_sizes[self.ground_truth.labelled_indices].mean())

    def predict_points(self, model_name: str, face_indices: IndexArray) -> FloatArray:
        """Return the points that predict.py outputs for `face_indices` with the shipped model `model_name`."""
        cache = self.ground_truth.shipped_predictions
        if uncached_indices := [index for index in face_indices.tolist() if (model_name, index) not in cache]:
            from ..inference.boxes import predict_annotations
            from ..inference.ensemble import load_ensemble

            assert self.ground_truth.faces
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # suppress inference messages
                if model_name not in self._models:
                    self._models[model_name] = load_ensemble(WEIGHTS_DIRECTORY / model_name)
                predictions = predict_annotations(
                    self._models[model_name], self.ground_truth.faces[np.array(uncached_indices)]
                )
            cache |= {
                (model_name, index): points for index, points in zip(uncached_indices, predictions.points, strict=True)
            }
        return np.array([cache[model_name, index] for index in face_indices.tolist()])


def _sample_faces(ground_truth: GroundTruth) -> IndexArray:
    faces = ground_truth.faces
    assert faces
    shuffled_indices = np.random.default_rng(0).permutation(ground_truth.labelled_indices)
    available_indices = (index for index in shuffled_indices if (faces.directory / faces.files[index]).is_file())
    indices = np.fromiter(islice(available_indices, MAX_SAMPLE_SIZE), np.intp)
    if not len(indices):
        raise UserError(f"{faces.directory / faces.files[0]} does not exist. Pass the image directory with --images.")
    return indices
