"""The training task of a stage that classifies windows: P-Net, R-Net or O-Net."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import Dataset

from ...config import Recipe
from ...data.augment import augment_images, subtract_padding, to_image_array
from ...data.backgrounds import to_square_boxes
from ...data.batches import BatchSpec
from ...data.cache import Cache
from ...data.geometric_augmentation import sample_crop_transforms, sample_flip_mask
from ...geometry import (
    BoolArray,
    FloatArray,
    compute_iou,
    get_box_centers,
    get_box_sizes,
    get_crop_sizes,
    get_crop_transforms,
    make_square_boxes,
    transform_to_crop,
)
from ...images.cropping import ImageArray, extract_crops
from ...inference.detector import ONET, Stage
from ...runs.device import Hardware
from ...runs.networks import create_network
from ..progress import TrainingProgress
from .mining import mine_negatives

# Thresholds of a window's IoU with its face: to train the box regression, and to be a positive.
MIN_REGRESSION_IOU = 0.4
MIN_POSITIVE_IOU = 0.65
NEGATIVE_LABEL = -1  # the IoU target of a window without a face
MIN_TRAINED_FACE_PX = 18
VALIDATION_WINDOW_COUNT = 512
CALIBRATION_WINDOW_COUNT = 256  # for int8 quantization
SAMPLES_PER_FACE = 16  # per epoch
JITTER_SIGMAS = (0.08, 0.08, 0.13)  # the standard deviations of a window's x, y and log scale
FACE_JITTER_FACTORS = (0.8, 0.8, 1.8)  # 0.8 yields mostly positives, and 1.8 mostly partial overlaps
NEGATIVE_JITTER_FACTOR = 0.7
HARD_NEGATIVE_EXPONENT = 2.5  # skews the sampling towards the hardest negatives
# An eye or a mouth of a large face is a typical false positive, and WIDER's faces are too small to contain one.
FACE_PART_PROBABILITY = 0.08
FACE_PART_JITTER_RANGE = ([-0.4, -0.4, -2], [0.4, 0.5, -0.8])


def _compute_sampling_weights(cache: Cache) -> FloatArray:
    """Return a weight per face: lower below ONET.size, and one third of the total for all portraits."""
    faces = cache.faces
    crop_px = np.array([len(crop) for crop in cache.crops])[cache.crop_indices]
    stored_px = get_box_sizes(faces.boxes) * crop_px / get_crop_sizes(cache.crop_transforms)[:, 0]
    is_portrait = faces.get_mask(faces.is_portrait)
    is_used = ~is_portrait & ~faces.get_mask(faces.is_invalid) & (stored_px >= MIN_TRAINED_FACE_PX)
    weights = np.minimum(stored_px, ONET.size) * is_used
    portrait_weight = weights.sum() / 2 / max(1, is_portrait.sum())
    return np.where(is_portrait, portrait_weight, weights)


class StageTask:
    """Trains the last of `stages`. The earlier stages are loaded from `directory`."""

    finalization_seconds = 0.0

    def __init__(
        self, cache: Cache, stages: tuple[Stage, ...], directory: Path, recipe: Recipe, hardware: Hardware
    ) -> None:
        self.cache = cache
        self.stages = stages
        self.stage = stages[-1]
        self.directory = directory
        self.recipe = recipe
        self.hardware = hardware

    def create_batches(self, mask: BoolArray) -> Any:
        return WindowBatches(self, mask)

    @cached_property
    def batches(self) -> Any:
        return self.create_batches(~self.cache.is_validation)

    @cached_property
    def validation_batch(self) -> Any:
        spec = BatchSpec(np.arange(VALIDATION_WINDOW_COUNT), np.random.default_rng(0), 1)
        return self.create_batches(self.cache.is_validation)[spec]

    def sample_calibration_crops(self) -> ImageArray:
        spec = BatchSpec(np.arange(CALIBRATION_WINDOW_COUNT), np.random.default_rng(0), 1)
        images, _ = self.batches[spec]
        return to_image_array(images)

    def create_model(self, pretrained: bool) -> nn.Module:
        options = {name: self.recipe.options[name] for name in ("pretrained", "freeze_stem") if self.stage is ONET}
        return create_network(self.stage.name, (), options, pretrained)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Positives and negatives train the score. Positives and partial overlaps train the box regression."""
        outputs = outputs[:, 0, 0]
        ious = targets[:, 0]
        is_positive = ious >= MIN_POSITIVE_IOU
        weights = (is_positive | (ious == NEGATIVE_LABEL)).float()
        score_loss = binary_cross_entropy_with_logits(outputs[:, 0], is_positive.float(), weights)
        box_errors = (outputs[:, 1:] - targets[:, 1:]).abs().sum(1)
        box_loss = ((ious > MIN_REGRESSION_IOU) * box_errors).mean()
        return score_loss + box_loss

    @torch.no_grad()
    def validate(self, model: nn.Module, progress: TrainingProgress) -> dict[str, float]:
        images, targets = self.validation_batch
        with self.hardware.autocast():
            outputs = model(images)
        return {"val_loss": self.compute_loss(outputs, targets).item()}

    def jitter_windows(self, windows: FloatArray, rng: Generator) -> FloatArray:
        """Return the crop transforms of (N, 4) `windows`, randomly rotated and flipped."""
        is_flipped = sample_flip_mask(len(windows), self.recipe, rng)
        return sample_crop_transforms(get_crop_transforms(windows, self.stage.span), is_flipped, self.recipe, rng)


class WindowBatches(Dataset[tuple[Tensor, Tensor]]):
    """Half of a batch is windows on or near faces, and half is windows without a face."""

    def __init__(self, task: StageTask, mask: BoolArray) -> None:
        self.task = task
        weights = mask * _compute_sampling_weights(task.cache)
        self.face_indices = np.flatnonzero(weights)
        self.probabilities = weights[self.face_indices] / weights.sum()
        self.negative_indices, self.negative_boxes = mine_negatives(task.cache, mask, task.stages, task.directory)

    def __len__(self) -> int:
        return SAMPLES_PER_FACE * len(self.face_indices)

    def __getitem__(self, spec: BatchSpec) -> tuple[Tensor, Tensor]:
        """Return images and (N, 4) targets: each window's IoU with its face, and the shift and log scale to it."""
        task = self.task
        rng = spec.rng
        face_count = len(spec.indices) // 2
        face_indices = rng.choice(self.face_indices, face_count, p=self.probabilities)
        quantiles = rng.random(face_count) ** HARD_NEGATIVE_EXPONENT
        ranks = (len(self.negative_indices) * quantiles).astype(int)
        indices = np.concatenate([face_indices, self.negative_indices[ranks]])
        square_boxes = np.concatenate(
            [to_square_boxes(task.cache.faces.boxes[face_indices]), self.negative_boxes[ranks]]
        )

        is_face = np.arange(2 * face_count) < face_count
        jitter_factors = np.where(is_face, rng.choice(FACE_JITTER_FACTORS, 2 * face_count), NEGATIVE_JITTER_FACTOR)
        jitter = rng.normal(size=(2 * face_count, 3)) * np.outer(jitter_factors, JITTER_SIGMAS)
        is_face_part = is_face & (rng.random(2 * face_count) < FACE_PART_PROBABILITY)
        jitter[is_face_part] = rng.uniform(*FACE_PART_JITTER_RANGE, (is_face_part.sum(), 3))
        centers = get_box_centers(square_boxes)
        windows = make_square_boxes(
            centers + jitter[:, :2] * square_boxes[:, 2:], square_boxes[:, 2] * np.exp(jitter[:, 2])
        )
        crop_to_image = task.jitter_windows(windows, rng)
        shifts = transform_to_crop(crop_to_image, centers[:, None])[:, 0] - 0.5
        ious = np.where(is_face & ~is_face_part, compute_iou(windows, square_boxes), NEGATIVE_LABEL)

        crops = extract_crops(task.cache.get_images(indices), crop_to_image, (task.stage.size,) * 2)
        images = subtract_padding(task.hardware.to_device(torch.from_numpy(crops)), task.hardware)
        targets = task.hardware.floats(np.column_stack([ious, shifts, -jitter[:, 2]]))
        return augment_images(images, task.recipe, rng, task.hardware), targets
