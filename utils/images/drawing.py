"""Draw keypoints and their outlines on images, and build montages."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike

from ..annotations import Annotations
from ..geometry import FloatArray
from ..io.outputs import write_output
from ..parallel import WORKER_COUNT, map_parallel
from ..schemes import KeypointScheme
from .cropping import ImageArray
from .reading import encode_image, read_image, read_image_sizes

RED = (255, 40, 40)
WHITE = (255, 255, 255)
FRACTION_BITS = 4  # OpenCV draws at subpixel positions from fixed-point coordinates
DOT_RADIUS_FRACTION = 1 / 110  # dot radius divided by the face size
MAX_PARALLEL_PIXELS = 50e6  # larger images are drawn one at a time, to bound the memory


def draw_dots(canvas: ImageArray, points_px: FloatArray, color: tuple[int, int, int], radius: float) -> None:
    fixed_point_radius = round(radius * 2**FRACTION_BITS)
    for x, y in _convert_to_fixed_point(points_px).tolist():
        cv2.circle(canvas, (x, y), fixed_point_radius, color, cv2.FILLED, cv2.LINE_AA, FRACTION_BITS)


def draw_points(canvas: ImageArray, faces_px: FloatArray, scheme: KeypointScheme) -> None:
    """Draw (N, P, 2) points on `canvas` in place, with dots and lines in proportion to each face's size."""
    for points_px in faces_px:
        face_size_px = np.ptp(points_px, axis=0).max() or len(canvas)  # a single point has no extent
        radius = max(1.0, face_size_px * DOT_RADIUS_FRACTION)
        line_width = max(1, round(radius / 2))
        outlines = [_convert_to_fixed_point(points_px[list(outline)]) for outline in scheme.outlines]
        cv2.polylines(canvas, outlines, False, WHITE, line_width, cv2.LINE_AA, FRACTION_BITS)
        draw_dots(canvas, points_px, RED, radius)


def _convert_to_fixed_point(points_px: FloatArray) -> np.ndarray:
    return np.round(points_px * 2**FRACTION_BITS).astype(np.int32)


def make_montage(tiles: Sequence[ArrayLike], column_count: int, padding_px: int = 8) -> ImageArray:
    """Return RGB `tiles` of one size in a grid on white, with `padding_px` between them."""
    height, width = np.asarray(tiles[0]).shape[:2]
    row_stride = height + padding_px
    column_stride = width + padding_px
    row_count = math.ceil(len(tiles) / column_count)
    montage_height = row_count * row_stride - padding_px
    montage_width = column_count * column_stride - padding_px
    montage = np.full((montage_height, montage_width, 3), 255, np.uint8)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        top = row * row_stride
        left = column * column_stride
        montage[top : top + height, left : left + width] = np.asarray(tile)
    return montage


def get_drawing_paths(source_paths: Iterable[Path], directory: Path, suffix: str) -> dict[Path, Path]:
    """Map each source to NAME_points.jpg in `directory`, and further sources of that NAME to NAME_points2.jpg, etc."""
    stem_counts: Counter[str] = Counter()
    drawing_paths = {}
    for source_path in dict.fromkeys(source_paths):
        stem = source_path.stem.lower()  # the file system may be case-insensitive
        stem_counts[stem] += 1
        sequence_number = stem_counts[stem] if stem_counts[stem] > 1 else ""
        drawing_paths[source_path] = directory / f"{source_path.stem}_points{sequence_number}{suffix}"
    return drawing_paths


def write_drawings(faces: Annotations, scheme: KeypointScheme, drawing_paths: dict[Path, Path]) -> None:
    """Write each image of `faces`, with their points drawn on it, to its entry in `drawing_paths`."""
    indices_by_image = faces.group_indices_by_image()

    def write_drawing(image_path: Path) -> None:
        pixels = read_image(image_path).pixels.copy()
        draw_points(pixels, faces.points[indices_by_image[image_path]], scheme)
        drawing_path = drawing_paths[image_path]
        write_output(drawing_path, encode_image(pixels, drawing_path.suffix))

    max_pixel_count = max(map(math.prod, read_image_sizes(indices_by_image)), default=0)
    worker_count = 1 if max_pixel_count > MAX_PARALLEL_PIXELS else WORKER_COUNT
    list(map_parallel(write_drawing, indices_by_image, worker_count))
