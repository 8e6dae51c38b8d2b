"""Affine transforms and boxes. Every function takes a batch.

A *crop transform* (`crop_to_image`) is a 3x3 matrix from the unit square of a crop to the pixel coordinates of the
original image, where pixel centers are at integers. The same matrix samples the pixels and maps predictions to the
image, and its inverse maps labels into the crop. A *box* is (left, top, width, height), and its *size* is the square
root of its area.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.floating]
BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]

HORIZONTAL_FLIP = np.array([[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]])  # mirrors the unit square
UNIT_BOX = np.array([0.5, 0.5, 1, 1])  # the box whose crop transform is the identity
TO_COMPLEX = np.array([1, 1j])  # points @ TO_COMPLEX is x + iy


def transform_points(matrices: FloatArray, points: FloatArray) -> FloatArray:
    """Apply (..., 3, 3) matrices to (..., P, 2) points."""
    return points @ matrices[..., :2, :2].swapaxes(-1, -2) + matrices[..., None, :2, 2]


def transform_to_crop(crop_to_image: FloatArray, points_px: FloatArray) -> FloatArray:
    """Return `points_px` in normalized crop coordinates."""
    return transform_points(np.linalg.inv(crop_to_image), points_px)


def make_scale_shift(scales: ArrayLike, shifts: ArrayLike) -> FloatArray:
    """Return (..., 3, 3) matrices that multiply by (..., 2) `scales` and then add (..., 2) `shifts`."""
    elements = np.zeros((*np.broadcast(scales, shifts).shape[:-1], 9))
    elements[..., 0:5:4] = scales  # the diagonal
    elements[..., 2:6:3] = shifts  # the last column
    elements[..., 8] = 1
    return elements.reshape(*elements.shape[:-1], 3, 3)


def make_unit_to_pixel(size: ArrayLike) -> FloatArray:
    """Return the transform from the unit square to the pixel coordinates of an image of `size` (width, height)."""
    return make_scale_shift(size, -0.5)


def make_resize_transform(scales: ArrayLike) -> FloatArray:
    """Return the transform from an image's pixel coordinates to those of a copy resized by (..., 2) `scales`."""
    return make_scale_shift(scales, np.multiply(scales, 0.5) - 0.5)


def get_box_sizes(boxes: FloatArray) -> FloatArray:
    return np.sqrt(boxes[..., 2] * boxes[..., 3])


def get_box_centers(boxes: FloatArray) -> FloatArray:
    return boxes[..., :2] + (boxes[..., 2:] - 1) / 2


def get_crop_transforms(boxes: FloatArray, span: float = 1, y_offset: float = 0, square: bool = False) -> FloatArray:
    """Return the transforms of crops `span` boxes wide, centered `y_offset` box heights below each box's center."""
    sizes = span * (get_box_sizes(boxes)[..., None] if square else boxes[..., 2:])
    centers = get_box_centers(boxes) + boxes[..., 2:] * np.array([0, y_offset])
    return make_scale_shift(sizes, centers - sizes / 2)


def make_square_boxes(centers: FloatArray, sizes: FloatArray) -> FloatArray:
    """Return (..., 4) boxes from (..., 2) `centers` and (...) `sizes`."""
    sizes = sizes[..., None]
    return np.concatenate([centers - (sizes - 1) / 2, sizes, sizes], -1)


def compute_iou(first_boxes: FloatArray, second_boxes: FloatArray, divide_by_min_area: bool = False) -> FloatArray:
    """Return the broadcast IoU of boxes. With `divide_by_min_area`, the smaller area replaces the union."""
    top_left = np.maximum(first_boxes[..., :2], second_boxes[..., :2])
    bottom_right = np.minimum(
        first_boxes[..., :2] + first_boxes[..., 2:], second_boxes[..., :2] + second_boxes[..., 2:]
    )
    intersection = (bottom_right - top_left).clip(0).prod(-1)
    first_area = first_boxes[..., 2:].prod(-1)
    second_area = second_boxes[..., 2:].prod(-1)
    union = first_area + second_area - intersection
    return intersection / (np.minimum(first_area, second_area) if divide_by_min_area else union)


def get_crop_sizes(crop_to_image: FloatArray) -> FloatArray:
    """Return the (..., 2) width and height of each crop, in pixels of the image."""
    return np.hypot(crop_to_image[..., 0, :2], crop_to_image[..., 1, :2])


def normalize_points(boxes: FloatArray, points_px: FloatArray) -> FloatArray:
    """Return `points_px` as fractions of `boxes`, so that x = left + fraction * width."""
    return transform_to_crop(make_scale_shift(boxes[..., 2:], boxes[..., :2]), points_px)


def denormalize_points(boxes: FloatArray, normalized_points: FloatArray) -> FloatArray:
    """Invert normalize_points."""
    return transform_points(make_scale_shift(boxes[..., 2:], boxes[..., :2]), normalized_points)


def make_similarities(factors: NDArray, shifts: NDArray) -> FloatArray:
    """Return the matrices of z -> factor * z + shift. A complex factor is a scale and a rotation."""
    matrices = np.zeros((*np.broadcast(factors, shifts).shape, 3, 3))
    for column, value in enumerate((factors, 1j * factors, shifts)):  # the images of both axes and of the origin
        matrices[..., 0, column] = value.real
        matrices[..., 1, column] = value.imag
    matrices[..., 2, 2] = 1
    return matrices


def make_jitter_transforms(degrees: FloatArray, zooms: FloatArray, shifts: FloatArray, aspect: float = 1) -> FloatArray:
    """Rotate, zoom and shift the unit square about its center. `aspect` is the crop's width / height."""
    to_isotropic = make_scale_shift([aspect, 1], [-aspect / 2, -0.5])  # a rotation needs equal units on both axes
    similarities = make_similarities(zooms * np.exp(1j * np.radians(degrees)), shifts @ [aspect, 1j])
    return np.linalg.inv(to_isotropic) @ similarities @ to_isotropic


def estimate_similarity(source: FloatArray, target: FloatArray) -> FloatArray:
    """Return the least-squares rotation, scale and shift from (..., P, 2) `source` points to `target` points."""
    source_z = source @ TO_COMPLEX
    target_z = target @ TO_COMPLEX
    point_count = source_z.shape[-1]
    source_mean = source_z.sum(-1) / point_count  # mean() takes three times as long
    target_mean = target_z.sum(-1) / point_count
    centered_source = source_z - source_mean[..., None]
    factors = np.vecdot(centered_source, target_z) / np.vecdot(centered_source, centered_source)
    return make_similarities(factors, target_mean - factors * source_mean)


def estimate_rotation(shape: FloatArray, points: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the (..., 2, 3) rotations and (...) scales that project a (P, 3) `shape` orthographically to `points`."""
    camera_matrices = (np.linalg.pinv(shape - shape.mean(0)) @ points).swapaxes(-1, -2)
    # The SVD gives the nearest rotation to each camera matrix.
    left_vectors, singular_values, right_vectors = np.linalg.svd(camera_matrices, full_matrices=False)
    return left_vectors @ right_vectors, singular_values.mean(-1)
