"""A run's predictions on faces without labels: the test set and the author's own photos."""

from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import warn
from ..geometry import FloatArray, get_crop_transforms, make_square_boxes, transform_to_crop
from ..images.cropping import ImageArray, extract_crops
from ..images.reading import read_image
from ..inference.boxes import predict_annotations
from ..inference.photos import Finder, load_finder
from .montages import TILE_WIDTH_PX, draw_keypoints, encode_montage
from .page import Block, Figure
from .records import RunRecord

TEST_FACE_COUNT = 5
MAX_PHOTO_FACE_COUNT = 24  # in total, divided among the photos
TILES_PER_FIGURE = 8  # so that a figure fits on a printed page
CROP_SPAN = 1.35  # crop size divided by the extent of the points
THUMBNAIL_MEGAPIXELS = 0.2
TILE_SIZE = (TILE_WIDTH_PX, TILE_WIDTH_PX)


@dataclass(frozen=True)
class UnlabelledInputs:
    test_faces: Annotations | None = None
    boxes_by_photo: dict[Path, list[list[float]]] = field(default_factory=dict)  # an empty list enables detection


def make_prediction_blocks(record: RunRecord, inputs: UnlabelledInputs) -> list[Block]:
    test_block = Block("test", "Predictions on the test set")
    photo_block = Block("photos", "Own photos")
    if record.run.recipe.whole_image or not (inputs.test_faces or inputs.boxes_by_photo):
        return [test_block, photo_block]
    try:
        finder = load_finder(record.run.directory)
    except Exception as error:  # loading a weights-only run executes its network's source, which may raise anything
        warn(f"{record.run.directory} cannot be loaded, so --test and --photos are omitted for it: {error}")
        return [test_block, photo_block]
    if inputs.test_faces:
        test_block.figures.append(_make_test_figure(finder, inputs.test_faces))
    if inputs.boxes_by_photo:
        photo_block.figures += _make_photo_figures(finder, inputs.boxes_by_photo)
    return [test_block, photo_block]


def _make_test_figure(finder: Finder, test_faces: Annotations) -> Figure:
    indices = np.random.default_rng(0).permutation(len(test_faces))[:TEST_FACE_COUNT]
    faces = test_faces[indices]
    predictions = predict_annotations(finder.model, faces).points
    tiles = [
        _draw_face_tiles(faces.directory / image_name, points[None], box[2:].max())[0]
        for image_name, points, box in zip(faces.files, predictions, faces.boxes, strict=True)
    ]
    caption = f"{len(faces)} of the {len(test_faces):,} test faces, sampled at random."
    return Figure("test.jpg", encode_montage(tiles, column_count=TEST_FACE_COUNT), caption)


def _make_photo_figures(finder: Finder, boxes_by_photo: dict[Path, list[list[float]]]) -> list[Figure]:
    """A photo without a detected face is shown too: the course requires failure cases."""
    max_face_count = max(1, MAX_PHOTO_FACE_COUNT // len(boxes_by_photo))
    entries: list[tuple[ImageArray, str, str]] = []  # tile, title, text for the caption
    for photo_number, (path, boxes) in enumerate(boxes_by_photo.items(), 1):
        points = finder(path, boxes or None)
        detection_status = "detected" if len(points) else "no face detected"
        details = "box given" if boxes else detection_status
        if len(points) > max_face_count:
            details += f", {max_face_count} of {len(points)} faces"
        min_box_width = min((width for _, _, width, _ in boxes), default=0)
        tiles = _draw_face_tiles(path, points[:max_face_count], min_box_width) or [_draw_whole_image(path)]
        entries += [(tile, str(photo_number), f"{photo_number}: {path.name} ({details})") for tile in tiles]
    figures = []
    for figure_number, batch in enumerate(batched(entries, TILES_PER_FIGURE, strict=False), 1):
        images, titles, caption_parts = zip(*batch, strict=True)
        caption = f"{'; '.join(dict.fromkeys(caption_parts))}."
        figures.append(Figure(f"photos-{figure_number}.jpg", encode_montage(images, titles), caption))
    return figures


def _draw_face_tiles(path: Path, points_px: FloatArray, min_extent_px: float) -> list[ImageArray]:
    """Return a tile for each face of the (N, P, 2) `points_px`. A face's extent is at least `min_extent_px`."""
    if not len(points_px):
        return []
    image = read_image(path)
    centers = (points_px.min(1) + points_px.max(1)) / 2
    extents = np.ptp(points_px, axis=1).max(1).clip(min_extent_px)
    sizes = np.where(extents > 0, CROP_SPAN * extents, max(image.image_size))  # one point has no extent
    crop_to_image = get_crop_transforms(make_square_boxes(centers, sizes))
    crops = extract_crops([image] * len(points_px), crop_to_image, TILE_SIZE)
    points = transform_to_crop(crop_to_image, points_px)
    return [draw_keypoints(crop, predictions=face_points) for crop, face_points in zip(crops, points, strict=True)]


def _draw_whole_image(path: Path) -> ImageArray:
    image = read_image(path, target_megapixels=THUMBNAIL_MEGAPIXELS)
    size = np.array([image.image_size], float)
    crop_to_image = get_crop_transforms(make_square_boxes((size - 1) / 2, size.max(1)))
    return np.asarray(extract_crops([image], crop_to_image, TILE_SIZE)[0])
