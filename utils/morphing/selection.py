"""Select one face in each image, and draw the selection for images with several faces."""

import math
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ..annotations import Annotations
from ..errors import UserError, warn
from ..geometry import FloatArray
from ..images.cropping import ImageArray
from ..images.drawing import make_montage
from ..images.reading import encode_image, read_image
from ..inference.confidence import is_low_confidence
from ..io.outputs import write_output
from .inputs import MorphInput

TILE_SIZE_PX = 480
MAX_MONTAGE_WIDTH_PX = 6000
TEXT_MARGIN_PX = 4
SELECTED_COLOR = "lime"
DEFAULT_COLOR = "white"


def select_faces(inputs: list[MorphInput], faces: Annotations) -> dict[MorphInput, int]:
    """Return an index into `faces` for each input: its `face_number`, or else its largest confident face."""
    indices_by_image = faces.group_indices_by_image()
    is_confident = ~is_low_confidence(faces)
    selection = {}
    for morph_input in dict.fromkeys(inputs):
        path, face_number = morph_input
        indices = indices_by_image.get(path, [])
        confident_indices = [index for index in indices if is_confident[index]]
        if face_number:
            if face_number > len(indices):
                raise UserError(f"{path}:{face_number} selects face {face_number}, and this image has {len(indices)}.")
            selection[morph_input] = indices[face_number - 1]
        elif confident_indices:
            index = confident_indices[0]
            selection[morph_input] = index
            if len(indices) > 1:
                left, top = faces.boxes[index, :2]
                selected_number = indices.index(index) + 1
                warn(f"{path}: {len(indices)} faces; selected {path}:{selected_number}, at x={left:.0f}, y={top:.0f}.")
        elif indices:
            warn(f"{path}: skipped, because its points have low confidence. To include it, pass {path}:1.")
    return selection


def write_selection_montage(output_path: Path, faces: Annotations, selected_indices: set[int]) -> None:
    """Draw each image that has several faces, with their numbers. Write nothing if there is no such image."""
    multi_face_images = {path: indices for path, indices in faces.group_indices_by_image().items() if len(indices) > 1}
    if not multi_face_images:
        return
    column_count = math.ceil(math.sqrt(len(multi_face_images)))
    tile_size = min(TILE_SIZE_PX, MAX_MONTAGE_WIDTH_PX // column_count)
    tiles = [
        _draw_tile(path, faces.boxes[indices], [index in selected_indices for index in indices], tile_size)
        for path, indices in multi_face_images.items()
    ]
    write_output(output_path, encode_image(make_montage(tiles, column_count), output_path.suffix))
    example_path = next(iter(multi_face_images))
    warn(
        f"{output_path} shows the selected faces in green. "
        f"To select a different face, pass its number, as in {example_path}:2."
    )


def _draw_tile(path: Path, boxes: FloatArray, selection_mask: list[bool], tile_size: int) -> ImageArray:
    image = read_image(path, target_megapixels=2 * tile_size**2 / 1e6)
    tile = ImageOps.pad(Image.fromarray(image.pixels), (tile_size, tile_size), color="white", centering=(0, 0))
    scale = tile_size / max(image.image_size)
    box_corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) * scale
    draw = ImageDraw.Draw(tile)
    font_size = tile_size // 24
    draw_text = partial(draw.text, font_size=font_size, stroke_width=2, stroke_fill="black")
    for face_number, (box, is_selected) in enumerate(zip(box_corners.tolist(), selection_mask, strict=True), 1):
        color = SELECTED_COLOR if is_selected else DEFAULT_COLOR
        draw.rectangle(box, outline=color, width=3 if is_selected else 1)
        text_left = max(box[0], 0) + TEXT_MARGIN_PX
        text_top = max(box[1] - font_size - TEXT_MARGIN_PX, 0)
        draw_text((text_left, text_top), str(face_number), color)
    caption_position = (TEXT_MARGIN_PX, image.image_size[1] * scale - TEXT_MARGIN_PX)
    draw_text(caption_position, path.name.encode(errors="replace").decode(), DEFAULT_COLOR, anchor="ld")
    return np.asarray(tile)
