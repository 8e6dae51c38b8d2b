"""An image pyramid packed on one canvas, so that P-Net processes every scale in one call."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from ..geometry import (
    BoolArray,
    FloatArray,
    get_box_centers,
    make_resize_transform,
    make_scale_shift,
    make_square_boxes,
    transform_points,
)
from ..images.cropping import PADDING_VALUE, ImageArray, ScaledImage, Size
from ..runs.onnx_backend import OnnxBackend

SCALE_FACTOR = 0.709  # each level has half the area of the previous one
FIRST_LEVEL_RATIO = 1.1  # the first level's face size / min_face_px: P-Net also detects slightly smaller faces
MAX_UPSCALE_FACTOR = 2
WINDOW_PX = 12
STRIDE = 2
MARGIN_PX = 4  # the padding around each level, so that a window can extend past the edge of the image
CANVAS_WIDTH_RATIO = 1.22  # the canvas width / the first level's width, so that the next two fit in one row


@dataclass(frozen=True)
class Pyramid:
    canvas: ImageArray
    level_indices: np.ndarray  # the level of each pixel of the canvas; -1 between levels
    canvas_to_image: FloatArray  # (levels, 3, 3)

    def get_windows(self, rows: np.ndarray, columns: np.ndarray) -> tuple[FloatArray, BoolArray]:
        """Return the box in the image of each cell of P-Net's map, and whether the cell is centered on a level."""
        levels = self.level_indices[STRIDE * rows + WINDOW_PX // 2, STRIDE * columns + WINDOW_PX // 2]
        canvas_to_image = self.canvas_to_image[levels]
        centers = transform_points(canvas_to_image, STRIDE * np.array([columns, rows]).T[:, None] + (WINDOW_PX - 1) / 2)
        return make_square_boxes(centers[:, 0], WINDOW_PX * canvas_to_image[:, 0, 0]), levels >= 0


def propose_boxes_with_pnet(
    pnet: OnnxBackend, image: ScaledImage, min_face_px: float, min_logit: float, span: float
) -> tuple[FloatArray, FloatArray]:
    """Return the boxes whose logit exceeds `min_logit`, and P-Net's outputs. A window is `span` boxes wide."""
    pyramid = build_pyramid(image, FIRST_LEVEL_RATIO * min_face_px * span)
    outputs = pnet(pyramid.canvas[None])[0]
    rows, columns = np.nonzero(outputs[..., 0] > min_logit)
    windows, is_on_level = pyramid.get_windows(rows, columns)
    square_boxes = make_square_boxes(get_box_centers(windows), windows[:, 2] / span)
    return square_boxes[is_on_level], outputs[rows, columns][is_on_level]


def build_pyramid(image: ScaledImage, min_window_px: float) -> Pyramid:
    image = image.get_mipmap_level(WINDOW_PX / min_window_px)
    scale = min(MAX_UPSCALE_FACTOR, WINDOW_PX / (min_window_px * image.image_to_pixels[0, 0]))
    regions, level_indices, canvas_to_pixels = _pack_levels(image.pixels.shape[1::-1], scale)
    canvas = np.full((*level_indices.shape, 3), PADDING_VALUE, np.uint8)
    pixels = image.pixels
    for region in regions:
        # No step shrinks by more than half, so bilinear sampling skips no pixel.
        canvas[region] = cv2.resize(pixels, level_indices[region].shape[::-1], interpolation=cv2.INTER_LINEAR)
        pixels = canvas[region]
    return Pyramid(canvas, level_indices, np.linalg.inv(image.image_to_pixels) @ canvas_to_pixels)


@lru_cache(maxsize=8)  # the frames of a video, and the images of one camera, have the same size
def _pack_levels(image_size: Size, scale: float) -> tuple[list[tuple[slice, slice]], np.ndarray, FloatArray]:
    """Return each level's region of the canvas, the level of each pixel, and the transforms from canvas to pixels."""
    first_size = np.multiply(image_size, scale)
    level_sizes = [np.maximum(1, first_size.round()).astype(int)]
    while level_sizes[-1].min() * SCALE_FACTOR >= WINDOW_PX / 2:
        level_sizes.append(np.round(first_size * SCALE_FACTOR ** len(level_sizes)).astype(int))

    canvas_width = max(WINDOW_PX, int(CANVAS_WIDTH_RATIO * level_sizes[0][0])) + 4 * MARGIN_PX
    level_origins = []
    regions = []
    x = y = MARGIN_PX
    bottom = 0
    for width, height in level_sizes:
        if x + width + MARGIN_PX > canvas_width:
            x = MARGIN_PX
            y = bottom
        level_origins.append((x, y))
        regions.append(np.s_[y : y + height, x : x + width])
        x += width + MARGIN_PX
        bottom = max(bottom, y + height + MARGIN_PX)

    level_indices = np.full((max(bottom, WINDOW_PX + MARGIN_PX), canvas_width), -1, np.int8)
    for level, region in enumerate(regions):
        level_indices[region] = level
    pixels_to_canvas = make_scale_shift(1, level_origins) @ make_resize_transform(np.divide(level_sizes, image_size))
    return regions, level_indices, np.linalg.inv(pixels_to_canvas)
