"""Conversion of any bit depth, value range, channel layout and HDR transfer function to standard 8-bit RGB."""

import cv2
import numpy as np
from PIL import Image

from ..errors import UserError
from ..geometry import FloatArray
from .cropping import ImageArray

MAX_OVERSHOOT_FRACTION = 0.25  # resizing and sharpening move float values outside their range by up to this fraction
MAX_UNIT_RANGE_VALUE = 16  # floats whose maximum is at most this value are assumed to range from 0 to 1
STRIP_ROW_COUNT = 128  # rows converted at a time, to avoid a float copy of the whole image
GRAY_CARD_NITS = 26  # luminance of a gray card in HDR
GRAY_CARD_FRACTION = 0.18  # its luminance relative to white, on a standard display
DISPLAY_GAMMA = 2.4
BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


def convert_to_rgb(values: np.ndarray, source_name: object) -> ImageArray:
    """Return (H, W, 3) from (H, W) or (H, W, C) gray, gray and alpha, RGB or RGBA. Errors cite `source_name`."""
    values = np.atleast_3d(values)
    if values.shape[2] == 3:
        return _convert_to_uint8(values, source_name)
    if values.shape[2] == 1:
        return _convert_to_uint8(values, source_name).repeat(3, axis=2)
    color = _convert_to_uint8(values[..., :-1], source_name)
    alpha = _convert_to_uint8(values[..., -1:], source_name)  # separately, since alpha has its own range
    return np.array(convert_mode_to_rgb(Image.fromarray(np.dstack([color, alpha])), source_name))


def convert_mode_to_rgb(image: Image.Image, source_name: object) -> Image.Image:
    """Return `image` in the mode RGB, composited on white. An RGB image is returned unchanged."""
    if image.mode.startswith(("I", "F")):  # more than 8 bits, which convert() would clip
        image = Image.fromarray(_convert_to_uint8(np.asarray(image), source_name))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    foreground = image if image.mode == "RGBA" else image.convert("RGBA")
    composite = Image.new("RGB", image.size, "white")
    composite.paste(foreground, mask=foreground)
    return composite


def _convert_to_uint8(values: np.ndarray, source_name: object) -> ImageArray:
    if values.dtype == np.uint8:
        return values
    scale = 255 / _infer_white_level(values, source_name)
    pixels = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), STRIP_ROW_COUNT):
        strip = slice(top, top + STRIP_ROW_COUNT)
        pixels[strip] = (values[strip].astype(np.float32) * scale).round().clip(0, 255)
    return pixels


def _infer_white_level(values: np.ndarray, source_name: object) -> int:
    """Infer the range from the maximum, since the dtype does not determine it: cameras store 10 to 14 bits in 16."""
    min_value = float(values.min())
    max_value = float(values.max())
    if not np.isfinite([min_value, max_value]).all() or min_value < -MAX_OVERSHOOT_FRACTION * max_value:
        raise UserError(
            f"{source_name}: its values range from {min_value:g} to {max_value:g}, "
            "so the black and white levels are unknown. "
            "Pass values from 0 to 1 or from 0 to 255, without mean and standard deviation normalization."
        )
    is_float = values.dtype.kind == "f"
    if values.dtype == bool or (is_float and max_value <= MAX_UNIT_RANGE_VALUE):
        return 1
    if is_float:
        max_value /= 1 + MAX_OVERSHOOT_FRACTION
    bit_count = int(max_value).bit_length()
    bit_depth = max(8, bit_count + bit_count % 2)  # bit depths are even
    return 2**bit_depth - 1


def _convert_pq_to_nits(signal: FloatArray) -> FloatArray:
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
    return 10_000 * ratio ** (1 / 0.1593017578125)


def _convert_hlg_to_nits(signal: FloatArray) -> FloatArray:
    shadows = signal**2 / 3
    highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return 1000 * np.where(signal <= 0.5, shadows, highlights) ** 1.2


TRANSFER_FUNCTIONS = {16: _convert_pq_to_nits, 18: _convert_hlg_to_nits}  # ITU-R BT.2100 curves, by FFmpeg's color_trc


def apply_tone_mapping(pixels: ImageArray, color_trc: int) -> ImageArray:
    """Convert an HDR frame to standard brightness and color primaries. Other frames are returned unchanged."""
    if color_trc not in TRANSFER_FUNCTIONS:
        return pixels
    nits = TRANSFER_FUNCTIONS[color_trc](np.linspace(0, 1, 256))
    luminance = np.tanh(nits * GRAY_CARD_FRACTION / GRAY_CARD_NITS)  # tanh compresses the highlights
    lookup_table = (255 * luminance ** (1 / DISPLAY_GAMMA)).round().astype(np.uint8)
    # Converting the primaries after the gamma is an approximation. It is close for skin, and needs no float frame.
    return np.asarray(cv2.transform(cv2.LUT(pixels, lookup_table), BT2020_TO_BT709), np.uint8)
