"""Convert every supported kind of image argument to a ScaledImage."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ..errors import UserError
from ..images.cropping import ScaledImage
from ..images.pixel_values import convert_to_rgb
from ..images.reading import convert_pil_image, read_image

type ImageLike = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | ArrayLike | ScaledImage

MAX_MEGAPIXELS = 4  # the resolution at which a larger image file is decoded
CHANNEL_COUNTS = (1, 2, 3, 4)  # gray or RGB, each with or without alpha


def to_scaled_image(image: Any, max_megapixels: float = MAX_MEGAPIXELS) -> ScaledImage:
    """Convert an ImageLike. The result may share its pixels with an array that is passed in."""
    if isinstance(image, ScaledImage):
        return image
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image).expanduser(), target_megapixels=max_megapixels)
    if isinstance(image, bytes | bytearray | memoryview) or hasattr(image, "read"):
        return read_image(image, target_megapixels=max_megapixels)
    if isinstance(image, Image.Image):
        return convert_pil_image(image)
    if image is None:
        raise UserError(
            "The image is None, which OpenCV returns when it cannot read a file or frame. Check its source."
        )
    if hasattr(image, "detach"):  # a tensor; isinstance would import torch
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image  # numpy has no bf16
    if not hasattr(image, "__array__"):
        raise UserError(
            f"Expected one image at a time (a path, bytes, a file, a Pillow image, an array or a tensor), got a "
            f"{type(image).__name__}. For several images, use find.predict_batch(images)."
        )
    pixels = convert_to_rgb(_to_channels_last(np.asarray(image)), "The image")
    if pixels.strides[2] < 0:  # OpenCV's frame[..., ::-1], which numpy would copy byte by byte
        return ScaledImage(np.asarray(cv2.cvtColor(pixels[..., ::-1], cv2.COLOR_BGR2RGB), np.uint8))
    return ScaledImage(np.ascontiguousarray(pixels))


def _to_channels_last(array: np.ndarray) -> np.ndarray:
    original_shape = array.shape
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 4:
        raise UserError(
            f"An array of shape {original_shape} is a batch of {len(array)} images. Use find.predict_batch(images)."
        )
    if array.size and array.dtype.kind in "biuf":
        if array.ndim == 2 or (array.ndim == 3 and array.shape[2] in CHANNEL_COUNTS):
            return array
        if array.ndim == 3 and array.shape[0] in CHANNEL_COUNTS:
            return array.transpose(1, 2, 0)
    raise UserError(
        f"An image must be a numeric array of shape (H, W), (H, W, C) or (C, H, W) with 1 to 4 channels, "
        f"got shape {original_shape} and dtype {array.dtype}."
    )
