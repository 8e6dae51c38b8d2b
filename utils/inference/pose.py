"""Head pose, and the aligned crop that face recognition models expect. Both are computed from only the points."""

from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..geometry import FloatArray, estimate_rotation, estimate_similarity, transform_points
from ..runs.run import load_mean_shape_3d
from ..schemes import IBUG, KeypointScheme

# ArcFace's positions of the eyes, the nose tip and the corners of the mouth, as fractions of the crop.
ARCFACE_POINTS = (
    np.array([[38.29, 51.70], [73.53, 51.50], [56.03, 71.74], [41.55, 92.37], [70.73, 92.20]]) + 0.5
) / 112
# Exponent and epsilon of the inverse distance weighting that interpolates depths.
INVERSE_DISTANCE_POWER = 4
DISTANCE_EPSILON = 1e-3


class Pose(NamedTuple):
    """Head rotation angles in degrees. All are 0 for an upright frontal face."""

    yaw: float  # positive if the nose points to the right of the image
    pitch: float  # positive if the nose points up
    roll: float  # positive if the head is rotated clockwise in the image


def has_alignment_landmarks(scheme: KeypointScheme) -> bool:
    """Return True if the scheme defines both eyes, the nose tip and the mouth."""
    has_both_eyes = len(scheme.parts.get("eyes", ())) == 2
    return scheme.is_face and has_both_eyes and "mouth" in scheme.parts and bool(scheme.nose_tip)


class HeadPoseEstimator:
    """Fits a rigid 3-D shape: a scheme's mean shape, with depths interpolated from iBUG's mean head."""

    def __init__(self, scheme: KeypointScheme, mean_shape: FloatArray) -> None:
        if not has_alignment_landmarks(scheme):
            raise UserError(
                f"Pose and aligned crops require both eyes, the nose tip and the mouth, which the scheme {scheme.name} "
                f"({scheme.count} points) does not define. Use a model such as 'default'."
            )
        self.five_point_weights = _compute_five_point_weights(scheme, mean_shape)
        reference_shape = load_mean_shape_3d()
        reference_points = _compute_five_point_weights(IBUG, reference_shape) @ reference_shape[:, :2]
        to_reference = estimate_similarity(self.five_point_weights @ mean_shape, reference_points)
        shape = transform_points(to_reference, mean_shape)
        distances = np.linalg.norm(shape[:, None] - reference_shape[:, :2], axis=-1)
        weights = 1 / (distances + DISTANCE_EPSILON) ** INVERSE_DISTANCE_POWER
        depths = weights @ reference_shape[:, 2] / weights.sum(1)
        # The jaw line is not rigid: it is the silhouette, which moves across the cheek as the yaw changes.
        self.rigid_indices = np.setdiff1d(np.arange(scheme.count), sum(scheme.parts.get("jaw", ()), ()))
        self.shape = np.column_stack([shape, depths])[self.rigid_indices]

    def estimate_poses(self, points_px: FloatArray) -> FloatArray:
        """Return the (N, 3) yaw, pitch and roll of (N, P, 2) points, as Pose defines them."""
        right_axis, down_axis = estimate_rotation(self.shape, points_px[:, self.rigid_indices])[0].transpose(1, 2, 0)
        forward_axis = np.cross(right_axis, down_axis, axis=0)
        # The rotation is pitch, then yaw, then roll, so rotating an image changes only the roll.
        yaw = np.arcsin(forward_axis[0].clip(-1, 1))
        pitch = -np.arctan2(forward_axis[1], forward_axis[2])
        roll = np.arctan2(down_axis[0], right_axis[0])
        return np.degrees([yaw, pitch, roll]).T

    def get_arcface_transform(self, points_px: FloatArray) -> FloatArray:
        return np.linalg.inv(estimate_similarity(self.five_point_weights @ points_px, ARCFACE_POINTS))


def _compute_five_point_weights(scheme: KeypointScheme, mean_shape: FloatArray) -> FloatArray:
    """Return the (5, P) matrix that maps a face's points to the five of ARCFACE_POINTS."""
    eyes = sorted((list(set(eye)) for eye in scheme.parts["eyes"]), key=lambda eye: mean_shape[eye, 0].mean())
    mouth = sorted(sum(scheme.parts["mouth"], ()), key=lambda index: mean_shape[index, 0])
    weights = np.zeros((5, scheme.count))
    for row, indices in zip(weights, [*eyes, list(scheme.nose_tip), mouth[:1], mouth[-1:]], strict=True):
        row[indices] = 1 / len(indices)
    return weights
