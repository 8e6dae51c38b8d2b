"""The training task of the one-stage network: all the faces in a crop of a whole image."""

from dataclasses import replace

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import Dataset

from ...data.augment import augment_images, subtract_padding
from ...data.backgrounds import list_scenes, to_square_boxes
from ...data.batches import BatchSpec
from ...geometry import (
    BoolArray,
    FloatArray,
    IndexArray,
    get_box_centers,
    get_crop_sizes,
    make_square_boxes,
    transform_to_crop,
)
from ...images.cropping import ImageArray, extract_crops, select_mipmap_levels
from ...inference.one_stage import ANCHOR_PX, MAX_INPUT_FACE_PX, MIN_INPUT_FACE_PX, STRIDE, get_cell_centers
from .stage_task import SAMPLES_PER_FACE, StageTask

# Faces smaller than MIN_INPUT_FACE_PX are trained too, so that a coarse pass can trigger a finer one.
MIN_TRAINED_PX = 0.5 * MIN_INPUT_FACE_PX
MAX_TRAINED_PX = 1.1 * MAX_INPUT_FACE_PX
MIN_PORTRAIT_PX = 0.7 * MIN_INPUT_FACE_PX
MAX_FACES_PER_IMAGE = 25
FACE_WINDOW_PROBABILITY = 0.6  # the other windows have random positions
PORTRAIT_PROBABILITY = 0.5
PORTRAIT_SPAN = 1.7  # the width of the pasted region, in face widths
OCCLUSION_PROBABILITY = 0.5  # the probability that a portrait is partly occluded
POSITIVE_RADIUS = 0.2  # cells within this fraction of a face's size from its center are positive
IGNORED_RADIUS = 1.8  # other cells within this multiple of the positive radius are ignored
IGNORED_LABEL = -1
BOX_LOSS_WEIGHT = 0.5
MIN_WEIGHTED_SCALE = 0.6  # lower bound of the face-to-anchor scale, which limits the weight of small faces
MIN_POSITIVE_RADIUS_PX = 0.6 * STRIDE  # so that the smallest face has a positive cell
MAX_UPSCALE_FACTOR = 2  # a face is upscaled further only to reach MIN_UPSCALED_PX
MIN_UPSCALED_PX = 16
MAX_WINDOW_SHIFT = 0.45  # the window's offset from the face's center, as a fraction of the window size
RANDOM_CENTER_RANGE = (0.1, 0.75)  # as fractions of the image's width
MIN_RANDOM_WINDOW_FRACTION = 0.12  # the window size divided by the image's width
PORTRAIT_MARGIN_PX = 4  # between a portrait's center and the edge of the crop
# The ellipses of the blend mask and of the occluder, as fractions of the pasted region.
PORTRAIT_AXIS_RANGE = (0.7, 1)
OCCLUDER_CENTER_RANGE = (0.15, 0.85)
OCCLUDER_AXIS_RANGE = (0.1, 0.6)


class SceneTask(StageTask):
    def create_batches(self, mask: BoolArray) -> "SceneBatches":
        return SceneBatches(self, mask)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The focal loss (Lin et al., 2017), which down-weights easy cells, plus L1 on the boxes."""
        logits = outputs[..., 0]
        labels = targets[..., 0]
        scales = targets[..., 3].exp()
        is_positive = (labels == 1).float()
        weights = is_positive / scales.clamp(min=MIN_WEIGHTED_SCALE)  # a large face has more positive cells
        cross_entropy = binary_cross_entropy_with_logits(logits, is_positive, reduction="none")
        focal_losses = (is_positive - logits.sigmoid()).square() * cross_entropy
        absolute_errors = (outputs - targets).abs()
        box_losses = absolute_errors[..., 1:3].sum(-1) / scales + absolute_errors[..., 3]
        losses = focal_losses * (weights + (labels == 0)) + BOX_LOSS_WEIGHT * weights * box_losses
        return losses.sum() / weights.sum().clamp(min=1)


class SceneBatches(Dataset[tuple[Tensor, Tensor]]):
    """Crops of whole images. Portraits have no background of their own, so they are pasted into these crops."""

    def __init__(self, task: StageTask, mask: BoolArray) -> None:
        self.task = task
        self.size = task.stage.size
        self.recipe = replace(task.recipe, occlude=0, paste=0)  # these would cover small faces completely
        self.scenes = list_scenes(task.cache, mask)
        self.portrait_indices = np.flatnonzero(mask & task.cache.faces.get_mask(task.cache.faces.is_portrait))
        self.face_counts = np.array([min(len(scene.boxes), MAX_FACES_PER_IMAGE) for scene in self.scenes])
        self.square_boxes = np.array(
            [np.resize(to_square_boxes(scene.boxes), (MAX_FACES_PER_IMAGE, 4)) for scene in self.scenes]
        )
        self.is_valid = np.array([np.resize(scene.is_valid, MAX_FACES_PER_IMAGE) for scene in self.scenes])

    def __len__(self) -> int:
        return SAMPLES_PER_FACE * int(self.face_counts.sum())

    def __getitem__(self, spec: BatchSpec) -> tuple[Tensor, Tensor]:
        rng = spec.rng
        size = self.size
        hardware = self.task.hardware
        indices = rng.integers(len(self.scenes), size=len(spec.indices))
        crop_to_image = self.task.jitter_windows(self._sample_windows(indices, rng), rng)
        images = [self.scenes[index].image for index in indices]
        images = select_mipmap_levels(images, crop_to_image, size, sample_count=1)
        crops = extract_crops(images, crop_to_image, (size, size))
        centers = size * transform_to_crop(crop_to_image, get_box_centers(self.square_boxes[indices])) - 0.5
        face_sizes = size * self.square_boxes[indices, :, 2] / get_crop_sizes(crop_to_image)[:, :1]
        faces = np.dstack([centers, face_sizes, self.is_valid[indices]])
        faces = np.hstack([faces, faces[:, :1]])  # the last entry is for a portrait
        portrait_probability = PORTRAIT_PROBABILITY if len(self.portrait_indices) else 0
        for index in np.flatnonzero(rng.random(len(indices)) < portrait_probability):
            x, y, face_px = self._paste_portrait(crops[index], rng)
            distances = np.hypot(*(faces[index, :, :2] - [x, y]).T)
            faces[index, :, 3] *= distances > face_px * PORTRAIT_SPAN / 2  # an occluded face is not valid
            faces[index, -1] = x, y, face_px, True
        inputs = subtract_padding(hardware.to_device(torch.from_numpy(crops)), hardware)
        targets = hardware.floats(compute_cell_targets(faces, size // STRIDE))
        return augment_images(inputs, self.recipe, rng, hardware), targets

    def _sample_windows(self, indices: IndexArray, rng: Generator) -> FloatArray:
        """Return a square window for each scene in `indices`: around a face at a trained size, or at random."""
        window_count = len(indices)
        face_boxes = self.square_boxes[indices, rng.integers(self.face_counts[indices])]
        max_input_px = np.clip(MAX_UPSCALE_FACTOR * face_boxes[:, 2], MIN_UPSCALED_PX, MAX_INPUT_FACE_PX)
        sizes = face_boxes[:, 2] * self.size / _sample_log_uniform(rng, MIN_TRAINED_PX, max_input_px)
        shifts = rng.uniform(-MAX_WINDOW_SHIFT, MAX_WINDOW_SHIFT, (window_count, 2))
        centers = get_box_centers(face_boxes) + sizes[:, None] * shifts
        image_widths = np.array([self.scenes[index].image.image_size[0] for index in indices])
        random_centers = image_widths[:, None] * rng.uniform(*RANDOM_CENTER_RANGE, (window_count, 2))
        random_sizes = _sample_log_uniform(rng, MIN_RANDOM_WINDOW_FRACTION * image_widths, image_widths)
        random_windows = make_square_boxes(random_centers, random_sizes)
        is_on_face = rng.random((window_count, 1)) < FACE_WINDOW_PROBABILITY
        return np.where(is_on_face, make_square_boxes(centers, sizes), random_windows)

    def _paste_portrait(self, crop: ImageArray, rng: Generator) -> tuple[float, float, float]:
        """Blend a portrait into `crop`, and return its face's x, y and size. A hole in its mask simulates occlusion."""
        cache = self.task.cache
        index = rng.choice(self.portrait_indices, 1)
        face_px = float(_sample_log_uniform(rng, MIN_PORTRAIT_PX, MAX_INPUT_FACE_PX))
        width = round(face_px * PORTRAIT_SPAN)
        left, top = rng.integers(PORTRAIT_MARGIN_PX, self.size - PORTRAIT_MARGIN_PX, 2) - width // 2
        square_box = to_square_boxes(cache.faces.boxes[index])
        window = make_square_boxes(get_box_centers(square_box), PORTRAIT_SPAN * square_box[:, 2])
        portrait = extract_crops(cache.get_images(index), self.task.jitter_windows(window, rng), (width, width))[0]
        mask = np.zeros((width, width), np.float32)
        axes = width * rng.uniform(*PORTRAIT_AXIS_RANGE, 2)
        cv2.ellipse(mask, ((width / 2, width / 2), axes.tolist(), 0), 1, cv2.FILLED)
        if rng.random() < OCCLUSION_PROBABILITY:
            center = width * rng.uniform(*OCCLUDER_CENTER_RANGE, 2)
            axes = width * rng.uniform(*OCCLUDER_AXIS_RANGE, 2)
            cv2.ellipse(mask, (center.tolist(), axes.tolist(), 180 * rng.random()), 0, cv2.FILLED)
        translation = np.array([[1.0, 0, left], [0, 1, top]])
        portrait_layer = cv2.warpAffine(portrait, translation, crop.shape[:2])
        weights = cv2.warpAffine(cv2.blur(mask, (2, 2)), translation, crop.shape[:2])
        crop[:] = cv2.blendLinear(portrait_layer, crop, weights, 1 - weights)
        return left + (width - 1) / 2, top + (width - 1) / 2, face_px


def _sample_log_uniform(rng: Generator, low: float | FloatArray, high: float | FloatArray) -> FloatArray:
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def compute_cell_targets(faces: FloatArray, cell_count: int) -> FloatArray:
    """Convert (N, F, 4) faces, as x, y, size and validity, to (N, cell_count, cell_count, 4) targets.

    The label is 1 near a face's center, IGNORED_LABEL elsewhere on a face and 0 otherwise. The other three values
    are the shift and the log scale from the cell's anchor to the nearest face.
    """
    centers = get_cell_centers(np.arange(cell_count))
    x, y, sizes, _ = np.moveaxis(faces, -1, 0)[:, :, None, None]
    radii = np.maximum(POSITIVE_RADIUS * sizes, MIN_POSITIVE_RADIUS_PX)
    distances = np.maximum(abs(x - centers[:, None]), abs(y - centers[:, None, None])) / radii
    image_indices = np.arange(len(faces))[:, None, None]
    nearest_faces = faces[image_indices, distances.argmin(-1)]
    x, y, sizes, is_valid = np.moveaxis(nearest_faces, -1, 0)
    min_distances = distances.min(-1)
    is_positive = (is_valid > 0) & (sizes > MIN_TRAINED_PX) & (sizes < MAX_TRAINED_PX) & (min_distances < 1)
    is_on_face = (min_distances < IGNORED_RADIUS) & (sizes < 2 * MAX_INPUT_FACE_PX)  # a larger face is background
    labels = np.select([is_positive, is_on_face], [1, IGNORED_LABEL], 0)
    x_shifts = (x - centers) / ANCHOR_PX
    y_shifts = (y - centers[:, None]) / ANCHOR_PX
    return np.stack([labels, x_shifts, y_shifts, np.log(sizes / ANCHOR_PX)], -1)
