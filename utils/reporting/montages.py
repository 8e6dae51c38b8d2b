"""The report's raster figures: tiles that show keypoints, maps or filters, and montages of tiles."""

import io
from collections.abc import Sequence

import cv2
import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ..geometry import FloatArray, make_unit_to_pixel, transform_points
from ..images.cropping import ImageArray
from ..images.drawing import draw_dots, make_montage

GREEN = (40, 230, 70)
RED = (255, 30, 30)
WHITE = (255, 255, 255)
TILE_WIDTH_PX = 400
FILTER_WIDTH_PX = 70
TITLE_FONT_SIZE = 28
BACKGROUND_WEIGHT = 0.3  # blend weight of the crop under a map
PREDICTION_RADIUS_PX = 3.9
OUTLINE_RADIUS_PX = 4.8  # radius of a prediction's white outline
LABEL_RADIUS_PX = 3.5
LARGE_LABEL_RADIUS_PX = 6.2  # used when predictions are drawn too, so that they cannot occlude the labels
MAX_SPARSE_POINT_COUNT = 20  # up to this count, markers are drawn at twice the size


def draw_keypoints(
    crop: ImageArray, labels: FloatArray | None = None, predictions: FloatArray | None = None
) -> ImageArray:
    """Return `crop` as a tile, with (P, 2) `labels` in green and `predictions` in red, as fractions of the crop."""
    size = (TILE_WIDTH_PX, round(TILE_WIDTH_PX * crop.shape[0] / crop.shape[1]))
    tile = np.asarray(cv2.resize(crop, size, interpolation=cv2.INTER_CUBIC), np.uint8)
    layers = [
        (labels, GREEN, LABEL_RADIUS_PX if predictions is None else LARGE_LABEL_RADIUS_PX),
        (predictions, WHITE, OUTLINE_RADIUS_PX),
        (predictions, RED, PREDICTION_RADIUS_PX),
    ]
    for points, color, radius in layers:
        if points is not None:
            visible_points = points[(abs(points - 0.5) < 1).all(1)]  # also drops NaN
            scale = 2 if len(points) <= MAX_SPARSE_POINT_COUNT else size[1] / size[0]  # a 4:3 image has a small face
            draw_dots(tile, transform_points(make_unit_to_pixel(size), visible_points), color, scale * radius)
    return tile


def draw_map(values: NDArray, background: ImageArray | None = None, colormap: str = "inferno") -> ImageArray:
    """Return the 2-D `values` as a tile, normalized to their own range and blended over `background`."""
    width = TILE_WIDTH_PX // 2 if background is None else TILE_WIDTH_PX
    size = (width, max(1, round(width * values.shape[0] / values.shape[1])))
    normalized_values = (values - values.min()) / (np.ptp(values) or 1)
    interpolation = cv2.INTER_NEAREST if background is None else cv2.INTER_LINEAR
    resized_values = cv2.resize(normalized_values, size, interpolation=interpolation)
    tile = matplotlib.colormaps[colormap](resized_values, bytes=True)[..., :3]
    if background is not None:
        tile = (1 - BACKGROUND_WEIGHT) * tile + BACKGROUND_WEIGHT * cv2.resize(background, size)
    return np.asarray(tile, np.uint8)


def draw_filters(filters: NDArray) -> list[ImageArray]:
    """Return a tile for each of the (N, C, k, k) `filters`, scaled separately, with zero as mid-gray."""
    filters = filters[:, :3] if filters.shape[1] >= 3 else filters[:, :1].repeat(3, axis=1)
    normalized_filters = filters / (abs(filters).max((1, 2, 3), keepdims=True) + 1e-12)
    tiles = (127.5 + 127.5 * normalized_filters).astype(np.uint8).transpose(0, 2, 3, 1)
    scale_factor = max(1, FILTER_WIDTH_PX // filters.shape[-1])
    return list(tiles.repeat(scale_factor, axis=1).repeat(scale_factor, axis=2))


def encode_montage(
    tiles: Sequence[ImageArray], titles: Sequence[str] = (), column_count: int = 4, image_format: str = "jpeg"
) -> bytes:
    """Arrange tiles of equal size in rows. Each of `titles` is drawn in the corner of its tile."""
    if titles:
        tiles = list(map(_draw_title, tiles, titles))
    buffer = io.BytesIO()
    Image.fromarray(make_montage(tiles, column_count)).save(buffer, image_format, quality=88, subsampling=0)
    return buffer.getvalue()


def _draw_title(tile: ImageArray, title: str) -> ImageArray:
    image = Image.fromarray(tile)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, draw.textlength(title, font_size=TITLE_FONT_SIZE) + 12, TITLE_FONT_SIZE + 8), "white")
    draw.text((4, 1), title, "black", font_size=TITLE_FONT_SIZE)
    return np.asarray(image)
