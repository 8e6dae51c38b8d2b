"""One or more landmark models, whose predictions are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..geometry import FloatArray
from ..images.cropping import ScaledImage
from ..runs.run import SHIPPED_DIRECTORY, Run, read_finished_run
from .confidence import LOW_CONFIDENCE_THRESHOLD
from .landmarker import Landmarker, LandmarkEstimate, PredictionMode, load_landmarker
from .pose import HeadPoseEstimator, has_alignment_landmarks


@dataclass(frozen=True, eq=False)
class Prediction:
    """One face. It has no reference to the image, so the image can be freed."""

    points: FloatArray  # (P, 2) in pixels
    box: FloatArray
    expected_error: FloatArray | None = None  # (P,) in pixels
    confidence: float | None = None
    track_id: int | None = None

    @property
    def is_confident(self) -> bool:
        return self.confidence is not None and self.confidence >= LOW_CONFIDENCE_THRESHOLD


class Ensemble:
    def __init__(self, members: list[Landmarker]) -> None:
        self.members = members
        self.first_member = members[0]
        runs = [member.run for member in members]
        if len(runs) > 1:
            _check_runs_compatible(runs)
        self.scheme = runs[0].scheme
        self.whole_image = runs[0].recipe.whole_image
        self.uses_detector = self.scheme.is_face and not self.whole_image  # otherwise the whole image is the box
        self.has_confidence = all(member.has_error_head or member.calibration for member in members)
        self.is_shipped = all(run.is_shipped for run in runs)
        self.is_realtime = all(run.recipe.is_realtime for run in runs)
        self.uses_alignment = self.first_member.uses_alignment
        # The resolution at which a box is decoded.
        self.box_px = max(max(member.crop_policy.min_box_px, member.run.recipe.size) for member in members)

    @cached_property
    def pose_estimator(self) -> HeadPoseEstimator:
        return HeadPoseEstimator(self.scheme, self.first_member.run.mean_shape)

    def split_members(self) -> list["Ensemble"]:
        """Return a single-member Ensemble for each member."""
        return [self] if len(self.members) == 1 else [Ensemble([member]) for member in self.members]

    def predict_boxes(self, images: Sequence[ScaledImage], boxes: FloatArray, mode: PredictionMode) -> list[Prediction]:
        """Return a prediction for each of `boxes`. `images` has one image for each box."""
        if not len(boxes):
            return []
        estimates = [
            member.estimate_points(images, member.run.recipe.get_crop_transforms(boxes), mode)
            for member in self.members
        ]
        return average_predictions([_to_predictions(estimate, boxes) for estimate in estimates])

    def predict_near_points(self, image: ScaledImage, points_px: FloatArray) -> list[Prediction]:
        """Return a prediction for each face that is expected near (N, P, 2) `points_px`."""
        images = [image] * len(points_px)
        estimates = [
            member.estimate_points(images, member.align_crops(points_px), PredictionMode.DETECTED)
            for member in self.members
        ]
        boxes = self.first_member.fit_boxes(estimates[0].points).round()
        return average_predictions([_to_predictions(estimate, boxes) for estimate in estimates])

    def to_annotations(self, image_names: list[str], predictions: Sequence[Prediction]) -> Annotations:
        """Return `predictions` as Annotations, with the attributes that this model provides."""
        point_count = self.scheme.count
        points = np.array([prediction.points for prediction in predictions]).reshape(-1, point_count, 2)
        boxes = np.array([prediction.box for prediction in predictions]).reshape(-1, 4)
        poses = self.pose_estimator.estimate_poses(points) if has_alignment_landmarks(self.scheme) else None
        if not self.has_confidence:
            return Annotations(image_names, boxes, points, poses=poses)
        confidences = np.array([prediction.confidence for prediction in predictions], float)
        expected_errors = np.array([prediction.expected_error for prediction in predictions]).reshape(-1, point_count)
        return Annotations(
            image_names, boxes, points, poses=poses, confidences=confidences, expected_errors=expected_errors
        )


def _to_predictions(estimate: LandmarkEstimate, boxes: FloatArray) -> list[Prediction]:
    if estimate.expected_errors is None or estimate.confidences is None:
        return list(map(Prediction, estimate.points, boxes))
    return list(map(Prediction, estimate.points, boxes, estimate.expected_errors, estimate.confidences.tolist()))


def average_predictions(predictions_by_member: list[list[Prediction]]) -> list[Prediction]:
    """Return the mean prediction for each face. It has a confidence only if every member has one."""
    if len(predictions_by_member) == 1:
        return predictions_by_member[0]
    mean_predictions = []
    for predictions in zip(*predictions_by_member, strict=True):
        mean_prediction = Prediction(
            np.mean([prediction.points for prediction in predictions], axis=0), predictions[0].box
        )
        if all(prediction.confidence is not None for prediction in predictions):
            expected_errors = np.array([prediction.expected_error for prediction in predictions]).mean(0)
            confidence = np.array([prediction.confidence for prediction in predictions]).mean().item()
            mean_prediction = replace(mean_prediction, expected_error=expected_errors, confidence=confidence)
        mean_predictions.append(mean_prediction)
    return mean_predictions


def _check_runs_compatible(runs: list[Run]) -> None:
    if len({(run.scheme, run.recipe.whole_image) for run in runs}) > 1:
        scheme_descriptions = ", ".join(
            f"{run.directory} has {run.scheme.count} {run.scheme.name} points" for run in runs
        )
        raise UserError(f"Models of different keypoint schemes cannot be averaged: {scheme_descriptions}. Omit one.")
    for run in runs:
        if run.is_untrained:
            mae_px = run.result["mae_px"]
            baseline_mae_px = run.result["mean_shape_mae_px"]
            raise UserError(
                f"{run.directory} is untrained: its validation MAE is {mae_px:.1f} px, and the mean shape's is "
                f"{baseline_mae_px:.1f}. It would degrade the average. Omit it, or train it for longer."
            )


def load_ensemble(*model_names: str | Path, device: str = "auto") -> Ensemble:
    """Load run directories or shipped weights by name. Without a name, load the shipped `default`."""
    runs = [read_finished_run(Path(name)) for name in model_names or [SHIPPED_DIRECTORY / "default"]]
    return Ensemble([load_landmarker(run, device) for run in runs])
