"""The two figures that data_prep.py draws: the keypoint scheme, and the faces with label errors."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..annotations import Annotations
from ..errors import UserError
from ..geometry import FloatArray, get_crop_sizes, get_crop_transforms, make_square_boxes, transform_to_crop
from ..images.cropping import ImageArray, ScaledImage, extract_crops
from ..images.drawing import make_montage
from ..images.reading import encode_image, read_image
from ..io.outputs import write_output
from ..procrustes import compute_procrustes_distances, get_reference_shape, to_complex, to_xy
from ..schemes import KeypointScheme
from .validation import LabelErrors

PAIR_COLORS = ("#ff8c1a", "#2196f3")  # orange and blue, so that swapped sides are visible
UNPAIRED_COLOR = "#1db954"
PAIR_LINE_COLOR = "#c8c8c8"
MAX_NAMED_POINT_COUNT = 20
LEGEND_HEIGHT = 80
MAX_TILE_COUNT = 48
COLUMN_COUNT = 6
TILE_SIZE = 240
CAPTION_HEIGHT = 60
CAPTION_FILE_NAME_LENGTH = 36
CAPTION_LINE_LENGTH = 42


def describe_scheme(scheme: KeypointScheme) -> str:
    points_text = _format_count(scheme.count, "point")
    if scheme.name != "own":
        return f"{scheme.name}'s {points_text}"
    pairs_text = _format_count(len(scheme.mirror_pairs), "mirror pair")
    symmetry_text = pairs_text if scheme.can_mirror else "no mirror symmetry, so images are not flipped"
    return f"{points_text} of your own, {'on' if scheme.is_face else 'not on'} human faces, with {symmetry_text}"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def draw_scheme(path: Path, faces: Annotations, scheme: KeypointScheme) -> None:
    """Draw the most typical face with its numbered points, beside the reference shape with its mirror pairs."""
    is_dense = scheme.count > MAX_NAMED_POINT_COUNT
    panel_size = 900 if is_dense else 560
    font = ImageFont.load_default(13 if is_dense else 16)
    reference_shape = get_reference_shape(faces, scheme)
    distances = np.nan_to_num(compute_procrustes_distances(reference_shape, to_complex(faces.points)))
    is_incomplete = np.isnan(faces.points).any((1, 2))
    ranked_indices = np.argsort(distances + is_incomplete)
    face = faces[ranked_indices[:1]]
    crop, crop_to_image = _crop_face(face, panel_size, span=1.15)
    figure = Image.new("RGB", (2 * panel_size, panel_size + LEGEND_HEIGHT), "white")
    figure.paste(crop)
    draw = ImageDraw.Draw(figure)
    index_texts = [str(index) for index in range(scheme.count)]
    _draw_points(draw, panel_size * transform_to_crop(crop_to_image, face.points[0]), scheme, 4, index_texts, font)

    shape = np.nan_to_num(to_xy(reference_shape))
    center = (shape.min(0) + shape.max(0)) / 2
    extent = np.ptp(shape, axis=0).max() or 1
    shape = (shape - center) / extent
    shape = panel_size * (0.75 * shape + [1.5, 0.5])  # centered in the right half
    for pair in scheme.mirror_pairs:
        draw.line(shape[list(pair)].ravel().tolist(), PAIR_LINE_COLOR)
    for outline in scheme.outlines:
        draw.line(shape[list(outline)].ravel().tolist(), "black")
    if scheme.eyes:
        draw.line([tuple(shape[list(eye)].mean(0)) for eye in scheme.eyes], "red", 3)
    name_texts = [f"{index} {name}" for index, name in enumerate(scheme.names)]
    _draw_points(draw, shape, scheme, 4, index_texts if is_dense or not name_texts else name_texts, font)

    legend = (
        f"{describe_scheme(scheme)}.\nGray lines join mirror pairs, orange to blue; green points are unpaired. "
        f"NME is in percent of {'the red line' if scheme.eyes else 'the box size'}."
    )
    draw.multiline_text((12, panel_size + 14), legend, "black", ImageFont.load_default(17), spacing=10)
    write_output(path, encode_image(np.asarray(figure), path.suffix))


def draw_label_errors(path: Path, faces: Annotations, scheme: KeypointScheme, errors: LabelErrors) -> None:
    indices = sorted(errors)[:MAX_TILE_COUNT]
    tiles = [_draw_error_tile(faces[np.array([index])], scheme, errors[index]) for index in indices]
    write_output(path, encode_image(make_montage(tiles, min(COLUMN_COUNT, len(tiles))), path.suffix))


def _draw_error_tile(face: Annotations, scheme: KeypointScheme, cause: str) -> ImageArray:
    tile, crop_to_image = _crop_face(face, TILE_SIZE, span=1.3)
    draw = ImageDraw.Draw(tile)
    box_corners_px = face.boxes[0, :2] + [[0, 0], face.boxes[0, 2:]]
    box_corners = TILE_SIZE * transform_to_crop(crop_to_image, box_corners_px)
    draw.rectangle(box_corners.ravel().tolist(), outline="yellow")
    points = TILE_SIZE * transform_to_crop(crop_to_image, face.points[0])
    _draw_points(draw, points.clip(3, TILE_SIZE - 3), scheme, 2)  # a point outside the tile is drawn at its edge

    tile = ImageOps.expand(tile, (0, 0, 0, CAPTION_HEIGHT), "white")
    file_name = face.files[0][-CAPTION_FILE_NAME_LENGTH:]
    caption = "\n".join([file_name, *textwrap.wrap(cause, CAPTION_LINE_LENGTH, max_lines=3)])
    ImageDraw.Draw(tile).multiline_text((0, TILE_SIZE + 2), caption, "black", font_size=12, spacing=2)
    return np.asarray(tile)


def _crop_face(face: Annotations, size: int, span: float) -> tuple[Image.Image, FloatArray]:
    """Return a crop around the box and the points within one box size of it, and its crop transform."""
    top_left = face.boxes[0, :2]
    box_size = face.boxes[0, 2:]
    points = face.points[0].clip(top_left - box_size, top_left + 2 * box_size)
    points = np.vstack([points, top_left, top_left + box_size])
    min_xy = np.nanmin(points, 0)
    max_xy = np.nanmax(points, 0)
    square_box = make_square_boxes((min_xy + max_xy) / 2, (max_xy - min_xy).max())
    crop_to_image = get_crop_transforms(square_box, span)
    try:
        image = read_image(face.directory / face.files[0], min(1, size / get_crop_sizes(crop_to_image)[0]))
    except UserError:  # draw the labels on a blank image
        image = ScaledImage(np.zeros((1, 1, 3), np.uint8))
    [crop] = extract_crops([image], crop_to_image[None], (size, size))
    return Image.fromarray(crop), crop_to_image


def _draw_points(
    draw: ImageDraw.ImageDraw,
    points: FloatArray,
    scheme: KeypointScheme,
    radius: int,
    point_texts: Sequence[str] = (),
    font: ImageFont.FreeTypeFont | ImageFont.ImageFont | None = None,
) -> None:
    colors_by_index = {
        index: color for pair in scheme.mirror_pairs for index, color in zip(pair, PAIR_COLORS, strict=True)
    }
    for index, (x, y) in enumerate(points.tolist()):
        if np.isfinite(x):
            draw.circle((x, y), radius, colors_by_index.get(index, UNPAIRED_COLOR))
            if point_texts:
                draw.text((x, y - radius), point_texts[index], "black", font, "md", stroke_width=2, stroke_fill="white")
