"""The training Dataset. It is indexed by a whole batch at a time, which it returns augmented and on the device."""

import tempfile
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from ..config import MAX_SPAN, Recipe
from ..geometry import FloatArray, IndexArray, get_crop_sizes
from ..images.cropping import ImageArray, Size, resize_image
from ..parallel import map_parallel
from ..procrustes import fit_shape, to_complex
from ..runs.device import Hardware
from .augment import augment_images, warp_crops
from .backgrounds import extract_background_crops
from .cache import Cache
from .eye_augmentation import close_eyes
from .geometric_augmentation import (
    sample_crop_transforms,
    sample_flip_mask,
    sample_negative_transforms,
    transform_keypoints,
)
from .pose_augmentation import augment_head_pose

OVERSAMPLING = 1.2  # stored pixels per input pixel; bilinear sampling would skip pixels at a much larger ratio
BACKGROUND_FRACTION = 0.6  # the fraction of the negatives that are background crops, if the data includes backgrounds
MAX_GPU_MEMORY_FRACTION = 0.25


class BatchSpec(NamedTuple):
    indices: IndexArray  # indices into the training faces
    rng: Generator
    progress: float  # the used fraction of the budget


class FaceBatches(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, cache: Cache, recipe: Recipe, hardware: Hardware) -> None:
        self.recipe = recipe
        self.hardware = hardware
        self.scheme = cache.scheme
        is_training = ~cache.is_validation
        self.points_px = cache.faces.points[is_training]
        self.stored_to_image = cache.crop_transforms[is_training]
        self.crop_to_image = recipe.get_crop_transforms(cache.faces.boxes[is_training])
        if recipe.align:
            mean_shape = cache.get_training_shapes(recipe).mean(0)
            aligned_to_image = fit_shape(to_complex(mean_shape), to_complex(self.points_px)).matrices
            is_invertible = np.isfinite(aligned_to_image).all((1, 2), keepdims=True) & (self.scheme.count > 2)
            self.aligned_to_image = np.where(is_invertible, aligned_to_image, self.crop_to_image)

        used_crop_indices, self.crop_indices = np.unique(cache.crop_indices[is_training], return_inverse=True)
        stored_size_ratio = np.median(get_crop_sizes(self.stored_to_image) / get_crop_sizes(self.crop_to_image), axis=0)
        required_size = OVERSAMPLING * stored_size_ratio * recipe.get_crop_size()
        width, height = np.minimum(required_size, cache.crops[0].shape[1::-1]).round().astype(int).tolist()
        crops = [cache.crops[index] for index in used_crop_indices]
        if cache.backgrounds and recipe.negatives:
            crops += extract_background_crops(cache.backgrounds, MAX_SPAN, (width, height))
        self.background_indices = np.arange(len(used_crop_indices), len(crops))
        self.crops = _move_crops_if_memory_allows(_resize_crops_to_memmap(crops, (width, height)), hardware.device)

    def __len__(self) -> int:
        return len(self.crop_to_image)

    def __getitem__(self, spec: BatchSpec) -> tuple[Tensor, Tensor]:
        """Return (N, C, H, W) images from -0.5 to 0.5, and their (N, P, 2) points as fractions of the crop.

        All points of a negative, which is a crop without a usable face, are NaN.
        """
        indices, rng, progress = spec
        recipe = self.recipe
        hardware = self.hardware
        crop_to_image = self.crop_to_image[indices]
        if len(selected_indices := _sample_indices(len(indices), recipe.align, rng)):
            crop_to_image[selected_indices] = self.aligned_to_image[indices[selected_indices]]
        is_flipped = sample_flip_mask(len(indices), recipe, rng) & self.scheme.can_mirror
        crop_to_image = sample_crop_transforms(crop_to_image, is_flipped, recipe, rng)
        points = transform_keypoints(crop_to_image, is_flipped, self.points_px[indices], self.scheme)

        crop_indices = self.crop_indices[indices]
        if len(selected_indices := _sample_indices(len(indices), recipe.negatives, rng)):
            points[selected_indices] = np.nan
            is_background = rng.random(len(selected_indices)) < BACKGROUND_FRACTION * bool(len(self.background_indices))
            crop_indices[selected_indices[is_background]] = rng.choice(self.background_indices, is_background.sum())
            jittered_indices = selected_indices[~is_background]
            crop_to_image[jittered_indices] = sample_negative_transforms(crop_to_image[jittered_indices], rng)

        crop_to_stored = np.linalg.inv(self.stored_to_image[indices]) @ crop_to_image
        images, targets = self._warp_crops(crop_indices, crop_to_stored, points, recipe.get_crop_size(progress), rng)
        if len(selected_indices := _sample_indices(len(indices), recipe.close_eyes, rng)):
            selection = hardware.to_device(torch.from_numpy(selected_indices))
            images[selection], targets[selection] = close_eyes(images[selection], targets[selection], rng, hardware)
        return augment_images(images, recipe, rng, hardware), targets

    def _warp_crops(
        self, crop_indices: IndexArray, crop_to_stored: FloatArray, points: FloatArray, size: Size, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the sampled crops and their points on the device, with the recipe's head pose augmentation."""
        hardware = self.hardware
        index_tensor = torch.from_numpy(crop_indices)
        if self.crops.is_cuda:
            index_tensor = hardware.to_device(index_tensor)
        stored_crops = hardware.to_device(self.crops.index_select(0, index_tensor))
        images = warp_crops(stored_crops, crop_to_stored, size, hardware)
        targets = hardware.floats(points)
        selected_indices = _sample_indices(len(points), self.recipe.profile, rng)
        selected_indices = selected_indices[np.isfinite(points[selected_indices]).all((1, 2))]
        if len(selected_indices):
            selection = hardware.to_device(torch.from_numpy(selected_indices))
            flow, targets[selection] = augment_head_pose(points[selected_indices], rng, hardware)
            images[selection] = warp_crops(
                stored_crops[selection], crop_to_stored[selected_indices], size, hardware, flow
            )
        return images, targets


def _sample_indices(index_count: int, probability: float, rng: Generator) -> IndexArray:
    """Select each of `index_count` indices with `probability`. At 0, no random number is consumed."""
    return np.flatnonzero(rng.random(index_count) < probability) if probability else np.arange(0)


def _resize_crops_to_memmap(crops: list[ImageArray], size: Size) -> Tensor:
    """Return all crops at `size`, mapped from an unnamed temporary file, so that they need not fit in memory."""
    with tempfile.TemporaryFile() as file:
        for crop in map_parallel(lambda crop: resize_image(crop, size), crops):
            file.write(crop.data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.uint8, "r+", shape=(len(crops), size[1], size[0], 3)))


def _move_crops_if_memory_allows(crops: Tensor, device: torch.device) -> Tensor:
    """Return `crops` on a CUDA `device` if they need under MAX_GPU_MEMORY_FRACTION of its free memory."""
    if device.type != "cuda":
        return crops
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return crops.to(device) if crops.nbytes < MAX_GPU_MEMORY_FRACTION * free_bytes else crops
