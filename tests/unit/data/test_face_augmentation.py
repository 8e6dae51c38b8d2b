"""The augmentations that move points: head pose and closed eyes."""

import numpy as np
import pytest
import torch

from utils.data.augment import warp_crops
from utils.data.eye_augmentation import MIN_CLOSURE, close_eyes
from utils.data.pose_augmentation import JAW_COUNT, MAX_TOTAL_DEGREES, RIGID_INDICES, augment_head_pose
from utils.geometry import estimate_rotation
from utils.runs.device import CPU
from utils.runs.run import load_mean_shape_3d

MEAN_SHAPE_3D = load_mean_shape_3d()
UPPER_LID_INDICES = [37, 38, 43, 44]
LOWER_LID_INDICES = [41, 40, 47, 46]


def project_head(yaw):
    """Return the mean head's points in a crop. For a positive yaw, its nose points to the right."""
    x, y, z = MEAN_SHAPE_3D.T
    return 0.5 + 0.3 * np.column_stack([x * np.cos(np.radians(yaw)) - z * np.sin(np.radians(yaw)), y - 0.3])


@pytest.mark.parametrize("yaw", [-40, -10, 10, 40])
def test_augment_head_pose_matches_projection_at_larger_yaw(yaw):
    flows, rotated_points = augment_head_pose(np.array([project_head(yaw)] * 20), np.random.default_rng(0), CPU)
    yawed_shapes = rotated_points[flows[..., 0].flatten(1).any(1)].numpy()
    assert 10 < len(yawed_shapes) < 20
    for points in yawed_shapes:
        new_yaw = np.degrees(
            np.arcsin(-estimate_rotation(MEAN_SHAPE_3D[RIGID_INDICES], points[RIGID_INDICES])[0][0, 2])
        )
        assert abs(yaw) + 14 < new_yaw * np.sign(yaw) < MAX_TOTAL_DEGREES[0] + 1
        differences = (points - project_head(new_yaw))[JAW_COUNT:]
        assert abs(differences - differences.mean(0)).max() < 0.01  # the displacements are slightly smoothed


@pytest.mark.parametrize(("yaw", "point_index"), [(20, 37), (-20, 44)])
def test_marker_on_unoccluded_eye_matches_label(yaw, point_index, compute_spot_centroid):
    y, x = (np.indices((200, 200)) + 0.5) / 200 - project_head(yaw)[point_index][::-1, None, None]
    crops = torch.tensor(128 + 100 * np.exp(-(x**2 + y**2) / 2e-4)).byte()[None, ..., None].expand(16, -1, -1, 3)
    flows, rotated_points = augment_head_pose(np.array([project_head(yaw)] * 16), np.random.default_rng(0), CPU)
    images = warp_crops(crops, np.array([np.eye(3)] * 16), (200, 200), CPU, flows)
    for image, points in zip(images, rotated_points.numpy(), strict=True):
        assert compute_spot_centroid(image[0].numpy()) == pytest.approx(200 * points[point_index] - 0.5, abs=1)


def test_visible_height_of_a_closed_eye_matches_its_labels():
    points = torch.full((32, 68, 2), 0.9)
    eye_points = torch.tensor([[0, 0], [1, -0.5], [2, -0.5], [3, 0], [2, 0.5], [1, 0.5]]) / 10
    points[:, 36:48] = torch.cat([eye_points + torch.tensor([0.1, 0.5]), eye_points + torch.tensor([0.6, 0.5])])
    images = torch.zeros(32, 1, 200, 200)
    images[..., 90:110, :] = 1  # the eyeballs, between the lids' y of 0.45 and 0.55
    closed_images, closed_points = close_eyes(images, points, np.random.default_rng(0), CPU)

    openings_px = 200 * (closed_points[:, LOWER_LID_INDICES] - closed_points[:, UPPER_LID_INDICES])[..., 1]
    assert closed_images[:, 0, :, [40, 60, 140, 160]].sum(1) == pytest.approx(openings_px, abs=1.5)
    assert (openings_px <= 20 * (1 - MIN_CLOSURE)).float().mean() > 0.8
    unchanged_indices = np.setdiff1d(np.arange(68), UPPER_LID_INDICES)
    assert torch.equal(closed_points[:, unchanged_indices], points[:, unchanged_indices])


def test_eye_without_labels_is_not_closed():
    points = torch.tensor(project_head(0)).float()[None]
    points[:, [36, 42]] = torch.nan
    images = torch.rand(1, 3, 64, 64)
    closed_images, closed_points = close_eyes(images, points, np.random.default_rng(0), CPU)
    assert torch.allclose(closed_images, images, atol=1e-4)
    assert torch.allclose(closed_points, points, equal_nan=True)


@pytest.mark.parametrize("flag", ["--profile", "--close-eyes"])
def test_non_ibug_scheme_is_rejected(run_failing_script, sample, flag):
    assert "require iBUG's 68 points" in run_failing_script("train.py", "kaggle", "--data", sample / "lfw", flag, 0.2)
