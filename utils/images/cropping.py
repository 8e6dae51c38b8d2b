"""Decoded images, and crops of them.

An `ImageArray` is a plain array. A `ScaledImage` is such an array together with its position in the original image.
Paths, Pillow images and tensors are converted to a ScaledImage where they enter the program.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from ..geometry import FloatArray, get_crop_sizes, make_resize_transform, make_scale_shift, transform_points

ImageArray = NDArray[np.uint8]  # (H, W, 3) RGB, or a batch of them
Size = tuple[int, int]  # width, height

PADDING_VALUE = 128  # the value of crop pixels outside the image
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # RGB weights of the grayscale conversion
BILINEAR_FOOTPRINT_PX = 1.5  # the approximate width that one bilinear sample averages
SMALL_CROP_PX = 64
HALF_SCALE_TRANSFORM = make_resize_transform([0.5, 0.5])


@dataclass(frozen=True)
class ScaledImage:
    """A whole image, an image decoded at a reduced size, or a stored crop. All are cropped in the same way."""

    pixels: ImageArray
    image_to_pixels: FloatArray = field(default_factory=np.eye(3).copy)  # from the original image's coordinates
    original_size: Size | None = None

    @property
    def image_size(self) -> Size:
        return self.original_size or (self.pixels.shape[1], self.pixels.shape[0])

    @cached_property
    def next_level(self) -> "ScaledImage":
        """The next level of a mipmap. OpenCV halves even sizes many times faster than it resizes by other factors."""
        height, width = (length // 2 for length in self.pixels.shape[:2])
        pixels = resize_image(self.pixels[: 2 * height, : 2 * width], (width, height))
        return ScaledImage(pixels, HALF_SCALE_TRANSFORM @ self.image_to_pixels, self.image_size)

    def get_mipmap_level(self, min_scale: float) -> "ScaledImage":
        """Return the smallest level that has at least `min_scale` pixels per pixel of the original image."""
        level = self
        while level.image_to_pixels[0, 0] >= 2 * min_scale and min(level.pixels.shape[:2]) > 1:
            level = level.next_level
        return level

    def extract_region(self, box: FloatArray, margin_px: float) -> "ScaledImage":
        """Return a view of the pixels inside `box` of the original image, with `margin_px` on each side."""
        corners = np.array([box[:2] - margin_px, box[:2] + box[2:] + margin_px])
        last_pixel = np.subtract(self.pixels.shape[1::-1], 1)
        (left, top), (right, bottom) = transform_points(self.image_to_pixels, corners).clip(0, last_pixel).astype(int)
        image_to_pixels = self.image_to_pixels - [[0, 0, left], [0, 0, top], [0, 0, 0]]
        return ScaledImage(self.pixels[top : bottom + 1, left : right + 1], image_to_pixels, self.image_size)


def select_mipmap_levels(
    images: Sequence[ScaledImage], crop_to_image: FloatArray, width: int, sample_count: int
) -> list[ScaledImage]:
    """Return each image's level at which a crop of `width` needs `sample_count` samples per pixel and axis."""
    min_scales = sample_count * BILINEAR_FOOTPRINT_PX / 2 * width / get_crop_sizes(crop_to_image)[:, 0]
    return list(map(ScaledImage.get_mipmap_level, images, min_scales.tolist()))


def extract_crops(
    images: Sequence[ScaledImage], crop_to_image: FloatArray, size: Size, replicate_border: bool = False
) -> ImageArray:
    """Return (N, height, width, 3) anti-aliased crops, one from each of `images`."""
    crop_to_pixels = np.array([image.image_to_pixels for image in images]) @ crop_to_image
    # A crop that is downscaled by more than the bilinear footprint is supersampled: up to 4 x 4 for SMALL_CROP_PX.
    # For a wider crop, images are decoded near its scale, and 2 x 2 is enough.
    max_sample_count = 4 if size[0] <= SMALL_CROP_PX else 2
    downscale_factors = (get_crop_sizes(crop_to_pixels) / size).max(1)
    sample_counts = np.ceil(downscale_factors / BILINEAR_FOOTPRINT_PX).astype(int)
    sampled_sizes = sample_counts.clip(1, max_sample_count)[:, None] * size
    matrices = (crop_to_pixels @ make_scale_shift(1 / sampled_sizes, 0.5 / sampled_sizes))[:, :2]
    crops = np.empty((len(images), size[1], size[0], 3), np.uint8)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    border_mode = cv2.BORDER_REPLICATE if replicate_border else cv2.BORDER_CONSTANT
    for crop, image, matrix, sampled_size in zip(crops, images, matrices, sampled_sizes.tolist(), strict=True):
        supersampled_crop = cv2.warpAffine(
            image.pixels, matrix, sampled_size, None, flags, border_mode, (PADDING_VALUE,) * 3
        )
        cv2.resize(supersampled_crop, size, crop, interpolation=cv2.INTER_AREA)
    return crops


def resize_image(pixels: NDArray, size: Size) -> ImageArray:
    return np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
