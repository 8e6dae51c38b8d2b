"""Open an image with the decoder for its format, within the size limits, and without changing Pillow's settings."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from ..errors import UserError
from ..io.files import check_file_size
from .pixel_values import convert_to_rgb

type ImageSource = Path | bytes | bytearray | memoryview | IO[bytes]

MAX_FILE_SIZE_MB = 500
MAX_MEGAPIXELS = 250
MAX_SIDE_PX = 32_000
JPEG_SIGNATURE = b"\xff\xd8\xff"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
JPEG_FRAME_MARKERS = {0xFFC0, 0xFFC1, 0xFFC2}  # baseline, extended and progressive
DEEP_COLOR_RAW_MODES = ("RGB;16", "RGBA;16", "LA;16", "'RGB', 65535")  # in the arguments of Pillow's decoders


def get_source_name(source: ImageSource) -> str:
    """Return the name of `source` for error messages."""
    return str(source if isinstance(source, Path) else getattr(source, "name", "The image data"))


@contextmanager
def open_image(source: ImageSource) -> Iterator[ImageFile]:
    """Yield the image with only its header read. A decoding error inside the block becomes a UserError."""
    source_name = get_source_name(source)
    try:
        with _open_binary_file(source) as file:
            image = _read_header(file, source_name)
            if image.width * image.height > MAX_MEGAPIXELS * 1e6 or max(image.size) > MAX_SIDE_PX:
                raise UserError(
                    f"{source_name}: {image.width}x{image.height} pixels is over the limit of "
                    f"{MAX_MEGAPIXELS} megapixels and {MAX_SIDE_PX:,} pixels per side. Downscale the image."
                )
            yield image
    except Image.DecompressionBombError:
        limit_megapixels = 2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6
        raise UserError(
            f"{source_name}: the image is over the limit of {limit_megapixels:.0f} megapixels for its format. "
            f"Downscale it, or convert it to JPEG or PNG, which have a limit of {MAX_MEGAPIXELS} megapixels."
        ) from None
    except PermissionError:
        raise UserError(f"{source_name}: permission denied. Make the file readable.") from None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error) as error:
        raise UserError(f"{source_name}: the image is truncated or corrupt ({error}). Copy it again.") from None


def _open_binary_file(source: ImageSource) -> IO[bytes]:
    if isinstance(source, Path):
        check_file_size(source, MAX_FILE_SIZE_MB)
        return source.open("rb")
    source_name = get_source_name(source)
    max_byte_count = MAX_FILE_SIZE_MB * 10**6
    if isinstance(source, io.TextIOBase):
        raise UserError(f'{source_name}: the file is open in text mode. Open it with mode="rb".')
    if not isinstance(source, bytes | bytearray | memoryview):
        with suppress(AttributeError, io.UnsupportedOperation):  # a pipe or an HTTP response cannot seek
            source.seek(0)  # as Pillow does
        source = source.read(max_byte_count + 1)
    if len(source) > max_byte_count:
        raise UserError(f"{source_name}: the file is over the limit of {MAX_FILE_SIZE_MB} MB. Use a smaller file.")
    return io.BytesIO(source)


def _read_header(file: IO[bytes], source_name: str) -> ImageFile:
    """Open JPEG, PNG and HEIC by their classes: Image.open has a global pixel limit, which phone photos can exceed."""
    signature = file.read(8)
    file.seek(0)
    if signature.startswith(JPEG_SIGNATURE):
        return _UnlimitedJpegFile(file)
    if signature == PNG_SIGNATURE:
        return PngImageFile(file)
    with suppress(UnidentifiedImageError):
        return Image.open(file)
    if signature.endswith(b"ftyp"):
        from pillow_heif import HeifImageFile

        file.seek(0)
        return HeifImageFile(file)
    if signature.startswith(TIFF_SIGNATURES):
        raise UserError(
            f"{source_name}: this TIFF is corrupt, or has an unsupported sample format such as floating-point color. "
            "Save it with 8 or 16 bits per channel."
        )
    raise UserError(f"{source_name}: this is not an image in a supported format. Convert it to JPEG, or remove it.")


class _UnlimitedJpegFile(JpegImageFile):
    """Pillow's JPEG parser enforces Image.MAX_IMAGE_PIXELS, so it parses a large image's header with a size of 1x1."""

    def _open(self) -> None:
        file = self.fp
        assert file is not None
        size_offset, width, height = _find_jpeg_size(file)
        file.seek(0)
        if Image.MAX_IMAGE_PIXELS is None or width * height <= Image.MAX_IMAGE_PIXELS:
            super()._open()
            return
        self.fp = io.BytesIO(file.read())
        struct.pack_into(">HH", self.fp.getbuffer(), size_offset, 1, 1)
        super()._open()
        self.fp = file
        self._size = (width, height)
        if self.tile[0].extents:  # before Pillow 13, the tile repeats the size
            self.tile = [self.tile[0]._replace(extents=(0, 0, width, height))]


def _find_jpeg_size(file: IO[bytes]) -> tuple[int, int, int]:
    """Return the file offset of the size in the frame header, the width and the height; zeros if there is none."""
    offset = 2  # after the start-of-image marker
    with suppress(struct.error):
        while True:
            file.seek(offset)
            marker, segment_length, height, width = struct.unpack(">HHxHH", file.read(9))
            if marker in JPEG_FRAME_MARKERS:
                return offset + 5, width, height
            if not 0xFF00 < marker < 0xFFFF:  # padding, which Pillow skips
                break
            offset += 2 + segment_length
    return 0, 0, 0


def has_deep_color(image: ImageFile) -> bool:
    """Return True for 16-bit color. Pillow decodes only the upper 8 bits, so 12-bit data is nearly black."""
    decoder_arguments = " ".join(str(tile.args) for tile in image.tile)
    return any(raw_mode in decoder_arguments for raw_mode in DEEP_COLOR_RAW_MODES)


def decode_deep_color(image: ImageFile, source_name: str) -> Image.Image:
    """Decode an unloaded `image` of 16-bit color with OpenCV, and return it as 8-bit RGB."""
    assert image.fp is not None
    image.fp.seek(0)
    values = cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("OpenCV cannot decode it")
    values = np.atleast_3d(values)
    values[..., :3] = values[..., :3][..., ::-1]  # BGR to RGB
    return Image.fromarray(convert_to_rgb(values, source_name))
