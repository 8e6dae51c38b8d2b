"""Synthetic faces whose labels are exact, because each face is drawn from its points."""

import cv2
import numpy as np
from numpy.typing import ArrayLike

from ..geometry import FloatArray, make_jitter_transforms, make_scale_shift, transform_points
from ..images.cropping import ImageArray, Size
from ..schemes import IBUG

SUBPIXEL_BITS = 4  # OpenCV draws with fixed-point coordinates
CIRCLE_DEGREES = np.arange(0, 360, 15)


def _make_arc(center: tuple[float, float], radii: tuple[float, float], degrees: ArrayLike) -> FloatArray:
    angles = np.radians(degrees)
    return np.stack([np.cos(angles), np.sin(angles)], -1) * radii + center


def _sample_frontal_shape(rng: np.random.Generator) -> FloatArray:
    """Return the 68 points of a frontal face, about one unit wide and centered at the origin."""
    eye_x = rng.uniform(0.18, 0.24)
    eye_radii = (rng.uniform(0.07, 0.1), rng.uniform(0.02, 0.055))
    brow_y = rng.uniform(-0.31, -0.24)
    nose_y = rng.uniform(0.02, 0.1)
    mouth_y = rng.uniform(0.23, 0.3)
    mouth_half_width = rng.uniform(0.13, 0.22)
    mouth_opening = rng.uniform(0.003, 0.055)
    lips = np.concatenate([
        _make_arc((0, mouth_y), (mouth_half_width, mouth_opening + 0.035), np.arange(180, 540, 30)),
        _make_arc((0, mouth_y), (mouth_half_width - 0.03, mouth_opening), np.arange(180, 540, 45)),
    ])  # fmt: skip
    lips[:, 1] -= rng.uniform(-0.6, 1.4) * lips[:, 0] ** 2  # mouth curvature
    jaw = _make_arc((0, -0.15), (rng.uniform(0.43, 0.53), rng.uniform(0.62, 0.72)), np.linspace(180, 0, 17))
    brows = [_make_arc((x, brow_y + 0.03), (0.14, 0.06), np.linspace(205, 335, 5)) for x in (-eye_x, eye_x)]
    nose_bridge = np.stack([np.zeros(4), np.linspace(-0.16, nose_y, 4)], -1)
    nostrils = _make_arc((0, nose_y + 0.03), (rng.uniform(0.07, 0.12), 0.04), np.linspace(160, 20, 5))
    eyes = [_make_arc((x, -0.15), eye_radii, [180, 245, 295, 0, 65, 115]) for x in (-eye_x, eye_x)]
    return np.concatenate([jaw, *brows, nose_bridge, nostrils, *eyes, lips])


def _apply_head_pose(shape: FloatArray, yaw: float, pitch: float) -> FloatArray:
    """Shift each point of `shape` in proportion to its depth, to approximate a small `yaw` and `pitch` in radians."""
    depths = 0.4 * np.sqrt(np.maximum(0, 1 - (shape[:, 0] / 0.45) ** 2))
    depths[:17] *= 0.4  # the jaw
    depths[27:31] += np.linspace(0, 0.14, 4)  # the bridge of the nose
    return shape + depths[:, None] * [yaw, pitch]


def make_background(rng: np.random.Generator, size: Size) -> ImageArray:
    colors = rng.integers(40, 255, (3, 4, 3), np.uint8)
    return np.asarray(cv2.resize(colors, size, interpolation=cv2.INTER_CUBIC), np.uint8)


def draw_face(rng: np.random.Generator, image: ImageArray, center: FloatArray, width_px: float) -> FloatArray:
    """Draw a random face into `image`, and return its 68 points."""
    roll_transform = make_jitter_transforms(np.array(rng.uniform(-18, 18)), np.array(1.0), np.zeros(2))
    shape_to_image = (
        make_scale_shift(width_px, center - width_px / 2) @ roll_transform @ make_scale_shift(1, [0.5, 0.5])
    )
    shape = _apply_head_pose(_sample_frontal_shape(rng), rng.uniform(-0.35, 0.35), rng.uniform(-0.12, 0.12))

    def sample_color(max_value: int = 255) -> list[float]:
        return rng.uniform(0, max_value, 3).tolist()

    def draw_outline(outline: FloatArray, color: list[float], line_width: float = 0) -> None:
        """Draw `outline` as a polyline, or as a filled polygon if `line_width` is 0."""
        vertices = [np.round(2**SUBPIXEL_BITS * transform_points(shape_to_image, outline)).astype(np.int32)]
        if line_width:
            thickness = max(1, round(line_width * width_px))
            cv2.polylines(image, vertices, False, color, thickness, cv2.LINE_AA, shift=SUBPIXEL_BITS)
        else:
            cv2.fillPoly(image, vertices, color, cv2.LINE_AA, shift=SUBPIXEL_BITS)

    half_width = shape[16, 0]
    skin_color = rng.uniform(0.4, 1) * np.array([255, 205, 170])
    shadow_color = (0.55 * skin_color).tolist()
    hair_color = sample_color(110)
    iris_color = sample_color(130)
    draw_outline(_make_arc((0, 1.05), (0.8, 0.5), CIRCLE_DEGREES), sample_color())  # the shoulders
    draw_outline(_make_arc((0, -0.22), (half_width + 0.09, rng.uniform(0.5, 0.65)), CIRCLE_DEGREES), hair_color)
    forehead = _make_arc((0, shape[0, 1]), (half_width, 0.42), np.linspace(0, -180, 13))
    draw_outline(np.concatenate([shape[:17], forehead]), skin_color.tolist())

    styles_by_part = {
        "jaw": (shadow_color, 0.012),
        "nose": (shadow_color, 0.016),
        "brows": (hair_color, rng.uniform(0.02, 0.04)),
    }
    for part, (color, line_width) in styles_by_part.items():
        for outline in IBUG.parts[part]:
            draw_outline(shape[list(outline)], color, line_width)
    for outline in IBUG.parts["eyes"]:
        eye = shape[list(outline)]
        iris_radii = (0.03, float(np.ptp(eye[:, 1])) / 2)
        draw_outline(eye, [250, 250, 250])
        draw_outline(_make_arc(tuple(eye[:-1].mean(0)), iris_radii, CIRCLE_DEGREES), iris_color)
        draw_outline(eye, hair_color, 0.008)
    outer_lips, inner_lips = IBUG.parts["mouth"]
    draw_outline(shape[list(outer_lips)], [rng.uniform(150, 220), 60, 75])
    draw_outline(shape[list(inner_lips)], [50, 15, 20])
    return transform_points(shape_to_image, shape)


def convert_to_imm(points: FloatArray) -> FloatArray:
    """Return IMM's 58 points, interpolated along the outlines of iBUG's 68 `points`."""

    def resample_outline(indices: list[int], point_count: int) -> FloatArray:
        positions = np.linspace(0, len(indices) - 1, point_count)
        return np.stack([np.interp(positions, np.arange(len(indices)), values) for values in points[indices].T], -1)

    jaw = resample_outline(list(range(2, 15)), 13)
    eyes = [
        resample_outline(outline_indices, 9)[:8]
        for outline_indices in ([45, 44, 43, 42, 47, 46, 45], [36, 37, 38, 39, 40, 41, 36])
    ]
    brows = points[[22, 23, 24, 25, 26, 21, 20, 19, 18, 17]]
    mouth = points[[48, 50, 51, 52, 54, 56, 57, 58]]
    nose_offset = (points[35] - points[31]) / 4
    nose = [points[[27, 28, 29]] - nose_offset, points[31:36], points[[29, 28, 27]] + nose_offset]
    return np.concatenate([jaw, *eyes, brows, mouth, *nose])
