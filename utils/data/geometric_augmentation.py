"""Geometric augmentation. It only samples matrices, which then transform both pixels and labels."""

import numpy as np
from numpy.random import Generator

from ..config import Recipe
from ..geometry import HORIZONTAL_FLIP, BoolArray, FloatArray, make_jitter_transforms, transform_to_crop
from ..schemes import KeypointScheme

WIDE_JITTER_FACTOR = 2.5
MIN_NEGATIVE_DEGREES = 80  # a face that is rotated further is a negative
NEGATIVE_ZOOMS = (0.15, 0.45)  # a crop of this fraction of the default size shows only a part of the face


def sample_flip_mask(face_count: int, recipe: Recipe, rng: Generator) -> BoolArray:
    return (rng.random(face_count) < 0.5) & recipe.mirror


def sample_crop_transforms(
    crop_to_image: FloatArray, is_flipped: BoolArray, recipe: Recipe, rng: Generator
) -> FloatArray:
    """Return the (N, 3, 3) transforms with a random rotation, zoom and shift, and flipped where `is_flipped`."""
    uniform_samples = rng.uniform(-1, 1, (4, len(crop_to_image)))
    if recipe.wide_jitter:
        uniform_samples[:, rng.random(len(crop_to_image)) < recipe.wide_jitter] *= WIDE_JITTER_FACTOR
    width, height = recipe.get_crop_size()
    zooms = np.exp(recipe.zoom * uniform_samples[1])
    jitter_transforms = make_jitter_transforms(
        recipe.rotate * uniform_samples[0], zooms, recipe.shift * uniform_samples[2:].T, width / height
    )
    jitter_transforms[is_flipped] @= HORIZONTAL_FLIP
    return crop_to_image @ jitter_transforms


def sample_negative_transforms(crop_to_image: FloatArray, rng: Generator) -> FloatArray:
    """Return crop transforms of negatives: half rotated by MIN_NEGATIVE_DEGREES or more, half with NEGATIVE_ZOOMS."""
    crop_count = len(crop_to_image)
    is_partial_face = rng.random(crop_count) < 0.5
    degrees = 180 + np.where(is_partial_face, 180, 180 - MIN_NEGATIVE_DEGREES) * rng.uniform(-1, 1, crop_count)
    zooms = np.where(is_partial_face, rng.uniform(*NEGATIVE_ZOOMS, crop_count), 1)
    shifts = (1.2 - zooms[:, None]) * rng.uniform(-0.5, 0.5, (crop_count, 2))
    return crop_to_image @ make_jitter_transforms(degrees, zooms, shifts)


def transform_keypoints(
    crop_to_image: FloatArray, is_flipped: BoolArray, points_px: FloatArray, scheme: KeypointScheme
) -> FloatArray:
    """Return labels as fractions of their crops. In a flipped crop, left and right points are swapped."""
    points = transform_to_crop(crop_to_image, points_px)
    return np.where(is_flipped[:, None, None], points[:, scheme.flip_indices], points)
