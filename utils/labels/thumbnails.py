"""Small grayscale versions of faces and of whole images, for the label checks and the duplicate detection."""

from typing import NamedTuple

import cv2
import numpy as np

from ..annotations import Annotations
from ..geometry import FloatArray, get_crop_sizes, get_crop_transforms, make_scale_shift, make_unit_to_pixel
from ..images.cropping import ImageArray, ScaledImage, extract_crops
from ..images.reading import map_images
from ..procrustes import ComplexArray, fit_shape, to_complex

FACE_THUMBNAIL_SIZE = 48
FACE_SAMPLED_SIZE = 2 * FACE_THUMBNAIL_SIZE
FACE_SPAN_RADII = 4.4
FACE_SPAN_BOXES = 1.5  # the span for a face with fewer than two points, which has no radius
IMAGE_THUMBNAIL_SIZE = 32
IMAGE_SAMPLED_SIZE = 12 * IMAGE_THUMBNAIL_SIZE
SAMPLES_TO_UNIT = np.linalg.inv(make_unit_to_pixel((IMAGE_SAMPLED_SIZE,) * 2))


class FaceThumbnails(NamedTuple):
    pixels: ImageArray  # (N, FACE_THUMBNAIL_SIZE, FACE_THUMBNAIL_SIZE)
    crop_transforms: FloatArray


def get_aligned_transforms(faces: Annotations, reference_shape: ComplexArray) -> FloatArray:
    """Return the crop transforms of thumbnails in which each face is aligned to the standardized `reference_shape`."""
    crop_to_reference = make_scale_shift([FACE_SPAN_RADII] * 2, -FACE_SPAN_RADII / 2)
    reference_to_image = fit_shape(reference_shape, to_complex(faces.points)).matrices
    aligned_transforms = reference_to_image @ crop_to_reference
    box_transforms = get_crop_transforms(faces.boxes, FACE_SPAN_BOXES, square=True)
    return np.where(np.isnan(aligned_transforms[:, :1, :1]), box_transforms, aligned_transforms)


def extract_face_thumbnails(images: list[ScaledImage], crop_transforms: FloatArray) -> ImageArray:
    crops = extract_crops(images, crop_transforms, (FACE_SAMPLED_SIZE,) * 2)
    gray_crops = [cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY) for crop in crops]
    return np.array([cv2.resize(crop, (FACE_THUMBNAIL_SIZE,) * 2) for crop in gray_crops])


def read_face_thumbnails(faces: Annotations, reference_shape: ComplexArray) -> FaceThumbnails:
    crop_transforms = get_aligned_transforms(faces, reference_shape)
    pixels = np.zeros((len(faces), FACE_THUMBNAIL_SIZE, FACE_THUMBNAIL_SIZE), np.uint8)

    def store_thumbnails(image: ScaledImage, indices: list[int]) -> None:
        pixels[indices] = extract_face_thumbnails([image] * len(indices), crop_transforms[indices])

    scales = FACE_SAMPLED_SIZE / get_crop_sizes(crop_transforms)[:, 0]
    list(map_images(faces, scales, store_thumbnails, check_boxes=False))
    return FaceThumbnails(pixels, crop_transforms)


def make_image_thumbnail(image: ScaledImage) -> ImageArray:
    gray_image = cv2.cvtColor(image.pixels, cv2.COLOR_RGB2GRAY)
    size = (IMAGE_SAMPLED_SIZE,) * 2
    # cv2.resize alone would include the padding in the last row and column of a JPEG decoded at a reduced size.
    matrix = image.image_to_pixels @ make_unit_to_pixel(image.image_size) @ SAMPLES_TO_UNIT
    warp_flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    resampled_image = cv2.warpAffine(gray_image, matrix[:2], size, None, warp_flags, cv2.BORDER_REPLICATE)
    return np.asarray(cv2.resize(resampled_image, (IMAGE_THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA), np.uint8)
