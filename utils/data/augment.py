"""Augmentation of a whole batch on the device: one warp, one color matrix, then the table AUGMENTATIONS.

To add one, write a function like `add_blur`, list it in the table, and add a Recipe setting named as the table's key.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

from ..config import Recipe
from ..geometry import FloatArray, make_scale_shift, make_similarities, make_unit_to_pixel
from ..images.cropping import LUMA_WEIGHTS, PADDING_VALUE, ImageArray, Size
from ..runs.device import Hardware

BLUR_SIGMAS = (0.004, 0.02)  # the range of the standard deviation, as fractions of the crop's width


def add_shadow(images: Tensor, rng: Generator, hardware: Hardware) -> Tensor:
    """Darken a random half-plane of each of the `images`, with a sigmoid transition."""
    count, _, height, width = images.shape
    x, y = (torch.linspace(-1, 1, size, device=images.device) for size in (width, height))
    x_slope, y_slope, offset = hardware.floats(rng.normal(0, [8, 5, 2], (count, 1, 1, 1, 3))).unbind(-1)
    strengths = hardware.floats(rng.uniform(0.3, 0.9, (count, 1, 1, 1)))
    return images - (images + 0.5) * (strengths * (x_slope * x + offset + y_slope * y[:, None]).sigmoid())


def erase_rectangle(images: Tensor, rng: Generator, hardware: Hardware) -> Tensor:
    """Fill a rectangle with one color or, for a textured occluder, with a different image flipped vertically."""
    count, channel_count, height, width = images.shape
    centers = rng.uniform(0.15, 0.85, (2, count, 1))
    half_sizes = rng.uniform(0.06, 0.22, (2, count, 1))
    in_x, in_y = (
        hardware.floats(abs(np.linspace(0, 1, size) - centers[axis]) < half_sizes[axis]).bool()
        for axis, size in enumerate((width, height))
    )
    colors = hardware.floats(rng.uniform(-0.5, 0.5, (count, channel_count, 1, 1)))
    fills = images.roll(1, 0).flip(2).lerp_(colors, hardware.floats(rng.random((count, 1, 1, 1)) < 0.5))
    return torch.where(in_y[:, None, :, None] & in_x[:, None, None, :], fills, images)


def paste_occluder(images: Tensor, rng: Generator, hardware: Hardware) -> Tensor:
    """Paste an irregular, enlarged and rotated patch of a different image, to simulate occlusion by a hand or hair."""
    count, channel_count, height, width = images.shape

    def make_grid(matrices: FloatArray) -> Tensor:
        return affine_grid(hardware.floats(matrices[:, :2]), list(images.shape), align_corners=False)

    def sample_similarities(scales: FloatArray, shift_sigma: float) -> FloatArray:
        factors = scales * np.exp(2j * np.pi * rng.random(count))
        return make_similarities(factors, rng.normal(0, shift_sigma, (count, 2)) @ [1, 1j])

    source_grid = make_grid(sample_similarities(rng.uniform(0.3, 1, count), 0.6))
    patches = grid_sample(images.roll(1, 0), source_grid, padding_mode="reflection", align_corners=False)
    color_shifts = rng.normal(0, 0.06, (count, 1, 1, 1)) + rng.normal(0, 0.03, (count, channel_count, 1, 1))
    patches = patches + hardware.floats(color_shifts)
    # The mask is an ellipse, sized from a finger to half of the face, whose edge is displaced by smooth noise.
    placements = sample_similarities(np.ones(count), 0.38)
    ellipses = placements @ make_scale_shift(rng.uniform([0.3, 0.07], [1, 0.55], (count, 2)), 0)
    noise = interpolate(hardware.floats(rng.normal(0, 0.2, (count, 1, 9, 9))), (height, width), mode="bilinear")
    distances = make_grid(np.linalg.inv(ellipses)).square().sum(-1).sqrt()[:, None] + noise
    return images.lerp(patches.clamp(-0.5, 0.5), (25 * (1 - distances)).sigmoid())


def add_salt_and_pepper(images: Tensor, rng: Generator, hardware: Hardware) -> Tensor:
    """Set 1% of the pixels to white and 1% to black."""
    draws = hardware.floats(rng.random((len(images), 1, *images.shape[2:]), np.float32) - 0.5)
    return torch.where(draws.abs() < 0.01, draws.sign() / 2, images)


def add_blur(images: Tensor, rng: Generator, hardware: Hardware) -> Tensor:
    from torchvision.transforms.v2.functional import gaussian_blur  # the import takes a second

    sigma_px = images.shape[3] * rng.uniform(*BLUR_SIGMAS)
    return gaussian_blur(images, 2 * int(2 * sigma_px + 1) + 1, sigma_px)


# Each function changes all of its (N, C, H, W) images, whose values range from -0.5 to 0.5, and does not move the
# points. The recipe's setting with the same name as the key is the fraction of the faces that it is applied to.
AUGMENTATIONS: dict[str, Callable[[Tensor, Generator, Hardware], Tensor]] = {
    "shade": add_shadow,
    "occlude": erase_rectangle,
    "paste": paste_occluder,
    "blur": add_blur,
    "speckle": add_salt_and_pepper,
}


def augment_images(warped: Tensor, recipe: Recipe, rng: Generator, hardware: Hardware) -> Tensor:
    """Convert the output of warp_crops to a network's input, with the recipe's photometric augmentations."""
    images = jitter_colors(warped, recipe, rng, hardware)
    for name, augmentation in AUGMENTATIONS.items():
        probability = getattr(recipe, name)
        if probability and len(selected := np.flatnonzero(rng.random(len(images)) < probability)):
            indices = hardware.to_device(torch.from_numpy(selected))
            images.index_copy_(0, indices, augmentation(images.index_select(0, indices), rng, hardware))
    return images.contiguous(memory_format=hardware.memory_format)


def warp_crops(
    stored_crops: Tensor, crop_to_stored: FloatArray, size: Size, hardware: Hardware, flow: Tensor | None = None
) -> Tensor:
    """Sample (N, H, W, 3) uint8 crops to (N, 3, height, width) floats, from 0 to 255 minus PADDING_VALUE.

    `flow` is a coarse (N, h, w, 2) map of the offset from each pixel to its source, as fractions of the crop.
    """
    # grid_sample's coordinates range from -1 to 1 across the stored crop, and it pads with zero.
    crop_to_grid = make_scale_shift([2, 2], -1) @ crop_to_stored
    pixel_to_grid = hardware.floats(crop_to_grid @ np.linalg.inv(make_unit_to_pixel(size)))
    x = torch.arange(size[0], device=hardware.device)
    y = torch.arange(size[1], device=hardware.device)
    x_step, y_step, origin = pixel_to_grid[:, None, None, :2].unbind(-1)
    grid = (origin + x[:, None] * x_step) + y[:, None, None] * y_step
    if flow is not None:
        grid_flow = torch.einsum("nij,nhwj->nihw", hardware.floats(crop_to_grid[:, :2, :2]), flow)
        grid += interpolate(grid_flow, size[::-1], mode="bilinear", align_corners=True).permute(0, 2, 3, 1)
    padding = "zeros" if flow is None else "reflection"  # the network could infer the flow from the padding's edge
    return grid_sample(subtract_padding(stored_crops, hardware), grid, padding_mode=padding, align_corners=False)


def subtract_padding(crops: Tensor, hardware: Hardware) -> Tensor:
    """Convert (N, H, W, 3) uint8 crops to (N, 3, H, W) floats in which the padding is 0."""
    return crops.permute(0, 3, 1, 2).to(torch.float32, memory_format=hardware.memory_format).sub_(PADDING_VALUE)  # type: ignore[call-overload]


def jitter_colors(warped: Tensor, recipe: Recipe, rng: Generator, hardware: Hardware) -> Tensor:
    """Apply `recipe`'s brightness, contrast, saturation and tint jitter to `warped`. Return values in [-0.5, 0.5]."""

    def sample_factors(max_change: float, channel_count: int = 1) -> FloatArray:
        return 1 + max_change * rng.uniform(-1, 1, (len(warped), channel_count, 1))

    saturation = sample_factors(recipe.saturation)
    contrast = sample_factors(recipe.contrast)
    gains = sample_factors(recipe.brightness) * sample_factors(recipe.tint, 3)
    matrices = contrast * gains * (saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS) / 255
    matrices = np.array([LUMA_WEIGHTS]) @ matrices if recipe.grey else matrices
    offsets = PADDING_VALUE * matrices.sum(-1, keepdims=True) - contrast / 2
    colors = torch.baddbmm(hardware.floats(offsets), hardware.floats(matrices), warped.flatten(2))
    return colors.clamp_(-0.5, 0.5).unflatten(2, warped.shape[2:])


def to_image_array(images: Tensor) -> ImageArray:
    """Convert (N, C, H, W) `images` from -0.5 to 0.5 to (N, H, W, 3) uint8."""
    return ((images + 0.5) * 255).round().byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1).cpu().contiguous().numpy()
