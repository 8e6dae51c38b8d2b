"""The labels that submissions are scored against, the scores, and the diagnosis of common mistakes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..annotations import Annotations
from ..formats.submission import IdArray
from ..geometry import BoolArray, FloatArray, IndexArray, denormalize_points, make_square_boxes, normalize_points
from ..metrics import compute_interocular_distances, compute_nme
from ..schemes import KeypointScheme

MAX_BASELINE_MAE_RATIO = 0.999  # less than 1, so that a rounded copy of the mean shape fails outperforms_baseline
MAX_NORMALIZED_VALUE = 2.5  # the largest plausible normalized coordinate, in box sizes
MAX_CORRECTED_ERROR_RATIO = 0.5  # a diagnosis is accepted if its correction reduces the MAE to this fraction
MAX_CORRECTED_BASELINE_RATIO = 1.5  # a fitted correction must also reach this multiple of baseline_mae
MIN_CROP_FIT_GAIN = 1.1  # the minimum MAE after adding the box's origin, divided by that after the crop fit


class Scores(NamedTuple):
    """The scores of one submission. An undefined score is NaN."""

    mae: float
    nme: float
    public: float
    private: float

    @property
    def final(self) -> float:
        """The MAE that determines the rank."""
        return self.mae if np.isnan(self.private) else self.private


@dataclass(frozen=True)
class GroundTruth:
    ids: IdArray
    points: FloatArray  # (N, P, 2), NaN where nothing is scored; (rows, 1, 1) for a solution of an unknown scheme
    scheme: KeypointScheme | None = None
    faces: Annotations | None = None  # the images and the boxes, which a solution file does not contain
    usage_masks: dict[str, BoolArray] = field(default_factory=dict)  # the rows of "public" and of "private"
    baseline_mae: float = np.nan  # the final score of the mean shape; NaN without boxes
    # The cache of ShippedModels.predict_points: the points by model name and face index.
    shipped_predictions: dict[tuple[str, int], FloatArray] = field(default_factory=dict)

    @cached_property
    def labelled_indices(self) -> IndexArray:
        return find_labelled_faces(self.points)

    @cached_property
    def labelled_points(self) -> FloatArray:
        return mask_partial_points(self.points[self.labelled_indices])

    @cached_property
    def interocular_px(self) -> FloatArray:
        """The interocular distance of each labelled face."""
        assert self.scheme
        boxes = self.faces.boxes[self.labelled_indices] if self.faces else make_enclosing_boxes(self.labelled_points)
        return compute_interocular_distances(self.labelled_points, boxes, self.scheme)

    def compute_face_nmes(self, points: FloatArray) -> FloatArray:
        """Return the NME of each labelled face."""
        return compute_nme(points[self.labelled_indices], self.labelled_points, self.interocular_px)

    def compute_mae(self, points: FloatArray, usage: str | None = None) -> float:
        """Return Kaggle's score over all rows, or over those whose `usage` is "public" or "private"."""
        mask = self.usage_masks.get(usage) if usage else ~np.isnan(self.points.ravel())
        if mask is None or not mask.any():
            return np.nan
        return float(abs(points - self.points).ravel()[mask].mean())

    def compute_scores(self, points: FloatArray) -> Scores:
        with np.errstate(over="ignore"):
            nme = float(self.compute_face_nmes(points).mean()) if self.scheme else np.nan
            public_mae, private_mae = (self.compute_mae(points, usage) for usage in ("public", "private"))
            return Scores(self.compute_mae(points), nme, public_mae, private_mae)

    def outperforms_baseline(self, scores: Scores | None) -> bool | None:
        """Return whether `scores.final` beats `baseline_mae`, or None if either is unavailable."""
        if scores is None or np.isnan(self.baseline_mae):
            return None
        return scores.final < MAX_BASELINE_MAE_RATIO * self.baseline_mae


def find_labelled_faces(points: FloatArray) -> IndexArray:
    return np.flatnonzero(np.any(np.isfinite(points).all(axis=2), axis=1))


def mask_partial_points(points: FloatArray) -> FloatArray:
    """Set both coordinates to NaN where either is NaN. A solution may ignore a point's x and score its y."""
    return np.where(np.isnan(points).any(2, keepdims=True), np.nan, points)


def make_enclosing_boxes(points: FloatArray) -> FloatArray:
    top_left = np.nanmin(points, axis=1)
    bottom_right = np.nanmax(points, axis=1)
    return make_square_boxes((top_left + bottom_right) / 2, (bottom_right - top_left).mean(1).clip(1))


def diagnose_submission_error(points: FloatArray, ground_truth: GroundTruth) -> str | None:
    """Return an error message if a common mistake explains the high error of `points`."""
    if np.percentile(abs(points), 99) < MAX_NORMALIZED_VALUE < np.nanmedian(ground_truth.points):
        return "the values are still normalized. Convert them to pixels: x = left + value * width."
    max_corrected_mae = MAX_CORRECTED_ERROR_RATIO * ground_truth.compute_mae(points)
    if ground_truth.compute_mae(points[..., ::-1]) < max_corrected_mae:
        return "x and y are swapped. Even Ids are x, odd Ids are y."
    if not ground_truth.faces:
        return None

    boxes = ground_truth.faces.boxes
    shifted_mae = ground_truth.compute_mae(points + boxes[:, None, :2])
    slopes, intercepts = _fit_crop_scale(points, normalize_points(boxes, ground_truth.points))
    rescaled_mae = ground_truth.compute_mae(denormalize_points(boxes, slopes * points + intercepts))
    max_rescaled_mae = MAX_CORRECTED_BASELINE_RATIO * ground_truth.baseline_mae
    if (slopes > 0).all() and rescaled_mae < min(max_corrected_mae, max_rescaled_mae, shifted_mae / MIN_CROP_FIT_GAIN):
        width, height = 1 / slopes
        return (
            f"the values are pixels of a resized crop, of about {width:.0f} x {height:.0f} px. Scale them back to "
            "the box: x = left + value / crop_width * width, and likewise for y."
        )
    if shifted_mae < max_corrected_mae:
        return "the values are relative to the box's corner. Add its left and top."
    return None


def _fit_crop_scale(crop_points: FloatArray, normalized_points: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the (2,) slopes and intercepts of the per-axis regression of `normalized_points` on `crop_points`."""
    is_labelled = np.isfinite(normalized_points).all(2)
    design_matrices = np.stack([crop_points[is_labelled].T, np.ones((2, is_labelled.sum()))], axis=-1)
    coefficients = np.linalg.pinv(design_matrices) @ normalized_points[is_labelled].T[..., None]
    return coefficients[:, 0, 0], coefficients[:, 1, 0]
