"""Face profiling (after Zhu et al., 2016): warp a face as if the head had a larger yaw or pitch.

iBUG has almost no profiles. Its points and the depths of a mean head form a 3-D surface, which can be rotated.
"""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ..geometry import FloatArray, estimate_rotation
from ..runs.device import Hardware
from ..runs.run import load_mean_shape_3d
from ..schemes import IBUG

GRID_SIZE = 48  # the width and height of a flow field, in cells
JAW_COUNT = 17  # the number of jaw points, which are first in iBUG's order
BROW_INDICES = np.r_[17:27]
RIGID_INDICES = np.r_[17:55]  # brows, nose, eyes and upper lip; the jaw line and the lower lip are not rigid
CHEEK_PAIRS = ([1, 2, 3, 4, 15, 14, 13, 12], [40, 31, 31, 48, 47, 35, 35, 54])  # a cheek point lies between each pair
CHEEK_OFFSET = np.array([0, 0, -0.13])  # the offset from a pair's midpoint, in the frame of the mean head
FOREHEAD_OFFSET = np.array([0, -0.45, 0.12])  # the offset from each brow point
PITCH_PROBABILITY = 0.25
# For yaw and for pitch: the range of the added rotation, and the limit of the resulting angle.
MIN_ADDED_DEGREES = np.array([15, 10])
MAX_ADDED_DEGREES = np.array([55, 30])
MAX_TOTAL_DEGREES = np.array([80, 45])


def augment_head_pose(points: FloatArray, rng: Generator, hardware: Hardware) -> tuple[Tensor, Tensor]:
    """Return an (N, GRID_SIZE, GRID_SIZE, 2) flow for augment.warp_crops, and the (N, 68, 2) warped `points`."""
    surfaces, depth_axes = _build_surfaces(points)
    axis_indices = (rng.random(len(points)) < PITCH_PROBABILITY).astype(int)  # 0 moves points along x, and 1 along y
    sines = np.choose(axis_indices, depth_axes.T[:2])
    remaining_degrees = MAX_TOTAL_DEGREES[axis_indices] - np.degrees(np.arcsin(abs(sines)))
    angles = np.radians(
        remaining_degrees.clip(0, rng.uniform(MIN_ADDED_DEGREES[axis_indices], MAX_ADDED_DEGREES[axis_indices]))
    )

    # The angle only increases, since the image does not show the far side of the head. _rotate_surfaces moves the
    # nose to the right, so the other three directions are transposed or mirrored before it, and restored after it.
    is_pitch = axis_indices[:, None, None] == 1
    signs = np.where(sines < 0, 1, -1)[:, None, None]
    knots = np.where(is_pitch, surfaces[..., [1, 0]], surfaces[..., :2])
    knots[..., :1] = 0.5 + signs * (knots[..., :1] - 0.5)
    displacements = (np.cos(angles) - 1)[:, None] * knots[..., 0] - np.sin(angles)[:, None] * surfaces[..., 2]
    shifts, point_shifts = _rotate_surfaces(hardware.floats(knots), hardware.floats(displacements))

    shifts = torch.where(hardware.floats(signs) < 0, shifts.flip(2), shifts)
    shifts = torch.where(hardware.floats(is_pitch) > 0, shifts.mT, shifts)
    directions = hardware.floats(signs * np.eye(2)[axis_indices, None])  # (N, 1, 2)
    return shifts[..., None] * directions[:, None], hardware.floats(points) + point_shifts[..., None] * directions


def _build_surfaces(points: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return (N, K, 3) knots (the 68 points, then cheeks and forehead), and the head's (N, 3) depth axes."""
    rotations, scales = estimate_rotation(load_mean_shape_3d()[RIGID_INDICES], points[:, RIGID_INDICES])
    rotations = np.concatenate([rotations, np.cross(rotations[:, :1], rotations[:, 1:])], 1)
    head_to_crop = scales[:, None, None] * rotations
    surfaces = np.dstack([points, head_to_crop[:, 2] @ load_mean_shape_3d().T])
    midpoints = (surfaces[:, CHEEK_PAIRS[0]] + surfaces[:, CHEEK_PAIRS[1]]) / 2
    cheek_points = midpoints + (head_to_crop @ CHEEK_OFFSET)[:, None]
    forehead_points = surfaces[:, BROW_INDICES] + (head_to_crop @ FOREHEAD_OFFSET)[:, None]
    return np.concatenate([surfaces, cheek_points, forehead_points], 1), rotations[..., 2]


def _rotate_surfaces(knots: Tensor, displacements: Tensor) -> tuple[Tensor, Tensor]:
    """Move (N, K, 2) `knots` along x. Return each grid cell's x offset to its source, and each point's x shift."""
    face_count, knot_count = displacements.shape
    displacements = displacements - displacements[:, : IBUG.count].mean(1, keepdim=True)
    # Radial basis functions interpolate the displacements of the knots.
    kernel = 1 - (knots[:, :, None] - knots[:, None]).norm(dim=-1)
    regularized_kernel = kernel + 1e-3 * torch.eye(knot_count, device=knots.device)
    weights = torch.linalg.solve_ex(regularized_kernel, displacements[..., None]).result
    grid_coordinates = torch.linspace(0, 1, GRID_SIZE, device=knots.device)
    knot_x, knot_y = knots[:, None, None].unbind(-1)
    grid_kernel = 1 - torch.hypot(grid_coordinates[:, None] - knot_x, grid_coordinates[:, None, None] - knot_y)
    new_x = grid_coordinates + (grid_kernel.flatten(1, 2) @ weights).view(face_count, GRID_SIZE, GRID_SIZE)

    # Along a row, a cell that moves left of an earlier one is occluded, as the far cheek is by the nose.
    visible_x = new_x.cummax(2).values
    target_x = grid_coordinates.expand_as(visible_x).contiguous()
    upper_indices = torch.searchsorted(visible_x, target_x).clamp(1, GRID_SIZE - 1)
    lower_x = visible_x.gather(2, upper_indices - 1)
    cell_widths = visible_x.gather(2, upper_indices) - lower_x
    interpolation_weights = ((grid_coordinates - lower_x) / (cell_widths + 1e-9)).clamp(0, 1)
    source_x = (upper_indices - 1 + interpolation_weights) / (GRID_SIZE - 1)
    shifts = source_x - (lower_x + interpolation_weights * cell_widths)

    # iBUG's jaw line is the silhouette, so an occluded jaw point moves out to the occluding edge.
    point_shifts = (kernel @ weights)[:, : IBUG.count, 0]
    jaw_x = knots[:, :JAW_COUNT, 0]
    columns, rows = (knots[:, :JAW_COUNT] * (GRID_SIZE - 1)).long().clamp(0, GRID_SIZE - 1).unbind(-1)
    edge_shifts = visible_x.flatten(1).gather(1, rows * GRID_SIZE + columns) - jaw_x
    jaw_shifts = point_shifts[:, :JAW_COUNT]
    jaw_shifts = torch.where(jaw_x > 0, jaw_shifts.maximum(edge_shifts), jaw_shifts)
    return shifts, torch.cat([jaw_shifts, point_shifts[:, JAW_COUNT:]], 1)
