"""The eight orientations (right-angle rotations and flips) in which an image or a video frame can be stored."""

from typing import NamedTuple

import cv2
import numpy as np

from ..geometry import FloatArray, make_scale_shift
from .cropping import ImageArray, ScaledImage, Size

FLIP_CODES = {(True, False): 1, (False, True): 0, (True, True): -1}  # cv2.flip's flipCode, by (flip_x, flip_y)


class Orientation(NamedTuple):
    """The operations, in this order, that convert the stored pixels to the displayed ones."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def get_displayed_size(self, stored_size: Size) -> Size:
        width, height = stored_size
        return (height, width) if self.transpose else stored_size

    def get_transform(self, stored_size: Size) -> FloatArray:
        """Return the (3, 3) matrix from stored to displayed coordinates."""
        is_flipped = np.array([self.flip_x, self.flip_y])
        last_pixel = np.subtract(self.get_displayed_size(stored_size), 1)
        flip_transform = make_scale_shift(np.where(is_flipped, -1, 1), is_flipped * last_pixel)
        return flip_transform[:, [1, 0, 2]] if self.transpose else flip_transform

    def orient_pixels(self, pixels: ImageArray) -> ImageArray:
        """Return the displayed pixels. `pixels` is not modified."""
        if self.transpose:
            pixels = np.asarray(cv2.transpose(pixels), np.uint8)
        if self.flip_x or self.flip_y:
            destination = pixels if self.transpose else None  # reuse the transposed copy
            pixels = np.asarray(cv2.flip(pixels, FLIP_CODES[self.flip_x, self.flip_y], destination), np.uint8)
        return pixels

    def orient_image(self, image: ScaledImage) -> ScaledImage:
        """Return the displayed image. `image` is not modified."""
        if self == Orientation():
            return image
        height, width = image.pixels.shape[:2]
        displayed_to_stored = np.linalg.inv(self.get_transform(image.image_size))
        image_to_pixels = self.get_transform((width, height)) @ image.image_to_pixels @ displayed_to_stored
        return ScaledImage(self.orient_pixels(image.pixels), image_to_pixels, self.get_displayed_size(image.image_size))


UPRIGHT_TAG = 1
EXIF_ORIENTATIONS = {  # keyed by the value of EXIF's Orientation tag
    UPRIGHT_TAG: Orientation(),
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_x=True),
    7: Orientation(transpose=True, flip_x=True, flip_y=True),
    8: Orientation(transpose=True, flip_y=True),
}
RIGHT_ANGLE_ROTATIONS = [EXIF_ORIENTATIONS[tag] for tag in (6, 3, 8)]  # 90, 180 and 270 degrees clockwise
