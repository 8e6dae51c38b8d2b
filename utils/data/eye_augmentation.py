"""Synthetic blinks. Few labelled eyes are closed, so the skin of the upper lid is stretched down over the eye."""

import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import grid_sample

from ..runs.device import Hardware

EYE_POINTS = slice(36, 48)  # iBUG: for each eye the left corner, two upper points, the right corner, two lower points
LID_HEIGHT = 0.3  # the height of the stretched skin, in eye widths
MIN_CLOSURE = 0.6  # the upper lid's displacement, as a fraction of the eye's opening
MAX_CLOSURE = 1.1  # values above 1 are clipped, so that 20% of the eyes close completely
OPEN_EYE_PROBABILITY = 0.1  # the probability that an eye stays open


def close_eyes(images: Tensor, points: Tensor, rng: Generator, hardware: Hardware) -> tuple[Tensor, Tensor]:
    """Return square (N, C, H, W) `images` and their (N, 68, 2) `points` with the upper lids lowered."""
    face_count, _, image_size, _ = images.shape
    face_closures = rng.uniform(MIN_CLOSURE, MAX_CLOSURE, (face_count, 1)).clip(max=1)
    is_closed = rng.random((face_count, 2)) > OPEN_EYE_PROBABILITY
    eye_closures = hardware.floats(face_closures * is_closed)[..., None, None]
    eye_points = points[:, EYE_POINTS].unflatten(1, (2, 6))
    upper_points = eye_points[:, :, 1:3]
    lower_points = eye_points[:, :, 4:].flip(2)

    # In an eye's own frame, the corners are (0, 0) and (1, 0), and each lid is a parabola through them.
    origin = eye_points[:, :, :1]
    x_axis = eye_points[:, :, 3:4] - origin
    y_axis = torch.stack([-x_axis[..., 1], x_axis[..., 0]], -1)

    def project_points(positions: Tensor, direction: Tensor) -> Tensor:
        return ((positions - origin) * direction).sum(-1, keepdim=True) / x_axis.square().sum(-1, keepdim=True)

    pixel_centers = (torch.arange(image_size, device=images.device) + 0.5) / image_size
    grid = torch.stack(torch.meshgrid(pixel_centers, pixel_centers, indexing="xy"), -1).flatten(0, 1)
    eye_x = project_points(grid, x_axis)
    parabola = (4.5 * eye_x * (1 - eye_x)).clamp(min=0)  # 1 at a third of the width, where the lid points are
    upper_lid = parabola * project_points(upper_points, y_axis).mean(2, keepdim=True)
    lower_lid = parabola * project_points(lower_points, y_axis).mean(2, keepdim=True)
    lid_shift = eye_closures * (lower_lid - upper_lid).clamp(min=0)
    skin_fraction = (project_points(grid, y_axis) - upper_lid + LID_HEIGHT) / (LID_HEIGHT + lid_shift)
    is_stretched = (skin_fraction > 0) & (skin_fraction < 1)
    shifts = (lid_shift * skin_fraction * is_stretched * y_axis).nan_to_num(0, 0, 0).sum(1)
    source_grid = (2 * (grid - shifts) - 1).unflatten(1, (image_size, image_size))

    is_labelled = eye_points.isfinite().flatten(2).all(2)[..., None, None]
    new_upper_points = torch.where(
        is_labelled, upper_points + eye_closures * (lower_points - upper_points), upper_points
    )
    new_eye_points = torch.cat([origin, new_upper_points, eye_points[:, :, 3:]], 2).flatten(1, 2)
    new_points = points.slice_scatter(new_eye_points, 1, EYE_POINTS.start, EYE_POINTS.stop)
    return grid_sample(images, source_grid, align_corners=False), new_points
