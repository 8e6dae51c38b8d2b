"""Images, decoded to 8-bit RGB in the orientation in which a viewer displays them."""

import io
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from ..annotations import Annotations
from ..errors import UserError, format_list
from ..geometry import FloatArray, make_resize_transform
from ..io.files import write_bytes
from ..parallel import map_parallel
from .cropping import ImageArray, ScaledImage, Size
from .decoders import ImageSource, decode_deep_color, get_source_name, has_deep_color, open_image
from .orientation import EXIF_ORIENTATIONS, UPRIGHT_TAG
from .pixel_values import convert_mode_to_rgb

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".bmp", ".gif", ".tif", ".tiff", ".tga", ".webp",
    ".heic", ".heif", ".hif", ".avif", ".pgm", ".ppm", ".pbm", ".pnm",
}  # fmt: skip
ANIMATED_SUFFIXES = {".gif", ".png", ".apng", ".webp", ".avif"}  # in other formats, a second frame is a preview
REDUCTION_THRESHOLD_PIXELS = 4e6  # a larger image is reduced after decoding too, so that a batch fits in memory
DEFAULT_FRAME_DURATION_MS = 100  # browsers' default for a frame that declares no duration
ENCODING_QUALITY = 92


def read_image(source: ImageSource, min_scale: float = 1, target_megapixels: float = math.inf) -> ScaledImage:
    """Decode a path, bytes or a binary file. It may be downscaled to `min_scale` or to `target_megapixels`.

    The pixels may be read-only, which saves a copy. Copy them before drawing.
    """
    source_name = get_source_name(source)
    with open_image(source) as image:
        stored_size = image.size
        scale = min(min_scale, math.sqrt(1e6 * target_megapixels / math.prod(stored_size)))
        # A JPEG can be decoded at 1/2, 1/4 or 1/8 of its size.
        reduced_decoding = image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        decoded_scale = np.divide(reduced_decoding[1][2:], stored_size) if reduced_decoding else np.ones(2)
        rgb_image = (
            decode_deep_color(image, source_name) if has_deep_color(image) else convert_mode_to_rgb(image, source_name)
        )
        reduction_factor = int(decoded_scale[0] / scale)
        if reduction_factor > 1 and math.prod(rgb_image.size) > REDUCTION_THRESHOLD_PIXELS:
            rgb_image = rgb_image.reduce(reduction_factor)
            decoded_scale /= reduction_factor
        stored_image = ScaledImage(np.asarray(rgb_image), make_resize_transform(decoded_scale), stored_size)
        # Not ImageOps.exif_transpose, which fails if any other EXIF tag is malformed.
        orientation = EXIF_ORIENTATIONS[_get_orientation_tag(image)]
        image.close()  # release Pillow's copy of the pixels before the oriented one is allocated
    return orientation.orient_image(stored_image)


def convert_pil_image(image: Image.Image) -> ScaledImage:
    """Return a Pillow image as a viewer displays it. `image` is not modified."""
    pixels = np.array(convert_mode_to_rgb(image, "The image"))
    orientation = EXIF_ORIENTATIONS[_get_orientation_tag(image)]
    return ScaledImage(orientation.orient_pixels(pixels))


def _get_orientation_tag(image: Image.Image) -> int:
    """Return the key in EXIF_ORIENTATIONS that remains to be applied. Pillow's TIFF decoder applies it itself."""
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return int(tag) if tag in EXIF_ORIENTATIONS and image.format != "TIFF" else UPRIGHT_TAG


def read_image_sizes(paths: Collection[Path]) -> list[Size]:
    """Return the displayed size of each image, from its header."""

    def read_size(path: Path) -> Size:
        with open_image(path) as image:
            return EXIF_ORIENTATIONS[_get_orientation_tag(image)].get_displayed_size(image.size)

    return list(map_image_paths(read_size, paths))


def read_whole_image_boxes(paths: Collection[Path]) -> FloatArray:
    return np.array([(0, 0, *size) for size in read_image_sizes(paths)], float)


def read_exif_orientations(paths: Collection[Path]) -> list[int]:
    """Return for each image the key in EXIF_ORIENTATIONS that read_image applies."""

    def read_tag(path: Path) -> int:
        with open_image(path) as image:
            return _get_orientation_tag(image)

    return list(map_image_paths(read_tag, paths))


def read_exif_transforms(faces: Annotations) -> FloatArray:
    """Return the (N, 3, 3) transforms from each face's stored image to its displayed image."""
    transforms = np.tile(np.eye(3), (len(faces), 1, 1))
    indices_by_path = faces.group_indices_by_image()
    # PNGs and mirrored copies (most of iBUG) are not camera files. Pillow would decode a whole PNG to read the tag.
    paths = [path for path in indices_by_path if not path.name.endswith((".png", "_mirror.jpg")) and path.is_file()]
    try:
        all_tags = read_exif_orientations(paths)
    except UserError:  # decoding reports all unreadable images in one error
        return transforms
    tags_by_path = {path: tag for path, tag in zip(paths, all_tags, strict=True) if tag != UPRIGHT_TAG}
    for (path, tag), size in zip(tags_by_path.items(), read_image_sizes(tags_by_path), strict=True):
        orientation = EXIF_ORIENTATIONS[tag]
        transforms[indices_by_path[path]] = orientation.get_transform(orientation.get_displayed_size(size))
    return transforms


def read_exif_times(path: Path) -> list[str]:
    """Return EXIF's DateTimeOriginal and DateTimeDigitized, where present. Plain DateTime is that of the last edit."""
    with open_image(path) as image:
        exif = image.getexif().get_ifd(ExifTags.IFD.Exif)
    return [str(exif[tag]) for tag in (ExifTags.Base.DateTimeOriginal, ExifTags.Base.DateTimeDigitized) if tag in exif]


def is_animated(path: Path) -> bool:
    if path.suffix.lower() in ANIMATED_SUFFIXES:
        with suppress(UserError), open_image(path) as image:  # map_image_paths reports a corrupt file later
            return bool(getattr(image, "is_animated", False))
    return False


def read_animation(path: Path) -> Iterator[tuple[float, ImageArray]]:
    """Yield each frame's time in seconds, and its RGB pixels."""
    with open_image(path) as image:
        timestamp_seconds = 0.0
        for frame in ImageSequence.Iterator(image):
            yield timestamp_seconds, convert_pil_image(frame).pixels
            timestamp_seconds += (frame.info.get("duration") or DEFAULT_FRAME_DURATION_MS) / 1000


def encode_image(pixels: ImageArray, suffix: str) -> bytes:
    """Return the content of an image file in the format that `suffix` names."""
    image_format = Image.registered_extensions()[suffix.lower()]
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, quality=ENCODING_QUALITY, compress_level=1)
    return buffer.getvalue()


def write_image(path: Path, pixels: ImageArray) -> None:
    write_bytes(path, encode_image(pixels, path.suffix))


def map_image_paths[Result](function: Callable[[Path], Result], paths: Collection[Path]) -> Iterator[Result]:
    """Yield function(path) in order, computed on all cores. One UserError lists every path that fails."""

    def call_and_catch(path: Path) -> Result | UserError:
        try:
            return function(path)
        except UserError as error:
            return error

    error_messages = []
    sorted_paths = sorted(paths, key=Path.is_file)  # missing files first, so that no result precedes their error
    for result in map_parallel(call_and_catch, sorted_paths):
        if isinstance(result, UserError):
            error_messages.append(str(result))
        elif not error_messages:
            yield result
    if error_messages:
        raise UserError(
            f"{len(error_messages)} of {len(paths)} images cannot be used:{format_list(sorted(error_messages))}"
        )


def map_images[Result](
    faces: Annotations,
    scales: FloatArray,
    function: Callable[[ScaledImage, list[int]], Result],
    check_boxes: bool = True,
) -> Iterator[Result]:
    """Yield function(image, face_indices) for each image, decoded at the largest of its faces' `scales`."""
    indices_by_image = faces.group_indices_by_image()
    if indices_by_image and not any(map(Path.is_file, indices_by_image)):
        raise UserError(
            f"{next(iter(indices_by_image))}: no such file, and none of the {len(indices_by_image)} listed images "
            "exists. Pass the directory that their paths are relative to with --images DIRECTORY."
        )

    def read_and_call(path: Path) -> Result:
        face_indices = indices_by_image[path]
        image = read_image(path, min(1.0, float(scales[face_indices].max())))
        if check_boxes:
            check_boxes_intersect_image(path, image.image_size, faces.boxes[face_indices])
        return function(image, face_indices)

    return map_image_paths(read_and_call, indices_by_image)


def check_boxes_intersect_image(path: Path, image_size: Size, boxes: FloatArray) -> None:
    top_left = boxes[:, :2]
    bottom_right = top_left + boxes[:, 2:]
    is_outside = ((top_left >= image_size) | (bottom_right <= 0)).any(1)
    if is_outside.any():
        box_text = ",".join(f"{value:g}" for value in boxes[is_outside][0])
        raise UserError(
            f"{path}: the box {box_text} is entirely outside this {image_size[0]}x{image_size[1]} image. Fix the box."
        )
