"""A torch Dataset of faces for custom training loops, and a function that plots a batch."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..annotations import Annotations
from ..config import Recipe
from ..errors import UserError
from ..formats.dlib_xml import read_boxes
from ..geometry import FloatArray, get_box_sizes, transform_points
from ..images.cropping import ImageArray, ScaledImage, extract_crops
from ..images.reading import map_images, read_whole_image_boxes
from ..recipes import get_recipe
from ..runs.device import CPU
from ..schemes import IBUG
from .augment import AUGMENTATIONS, augment_images, subtract_padding, to_image_array
from .batches import BatchSpec, FaceBatches
from .loading import read_training_set

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SPLITS = ("train", "val", "test")
MIN_DECODED_BOX_PX = 192  # the resolution at which predict.py decodes a face
TILE_INCHES = 1.8


class FaceDataset(Dataset[tuple[Tensor, Tensor]]):
    """Each item is a (C, H, W) image from -0.5 to 0.5, and its (P, 2) points as fractions of that image.

    For the splits "train" and "val", `directory` is a cache from data_prep.py. For "test" it is a dlib XML of boxes,
    whose paths are relative to `images`, and all points are NaN. Only training faces are augmented, unless `augment`
    is False. `settings` override the crop and the augmentation of `recipe`, as train.py's flags do.
    """

    def __init__(
        self,
        directory: str | Path,
        split: str = "train",
        augment: bool = True,
        recipe: str = "kaggle",
        images: str | Path | None = None,
        **settings: Any,
    ) -> None:
        path = Path(directory)
        if split not in SPLITS:
            raise UserError(f'split must be "train", "val" or "test", got {split!r}.')
        if path.exists() and path.is_file() != (split == "test"):
            expected_description = (
                "the test XML, since a cache has no test faces" if split == "test" else "a data_prep.py cache"
            )
            raise UserError(f"With split={split!r}, the path must be {expected_description}, got {path}.")
        self.is_augmented = split == "train" and augment
        self.recipe = get_recipe(recipe).with_overrides(**{"negatives": 0.0} | settings)
        if not self.is_augmented:
            self.recipe = self.recipe.without_augmentation().with_overrides(**dict.fromkeys(AUGMENTATIONS, 0.0))

        self.batches: FaceBatches | _TestBatches
        if split == "test":
            self.scheme = IBUG
            self.faces = _read_test_faces(path, Path(images) if images else None, self.recipe)
            self.batches = _TestBatches(self.faces, self.recipe)
            return
        cache = read_training_set([path], self.recipe)
        if split == "val":  # FaceBatches uses the faces that are not marked for validation
            cache = replace(cache, is_validation=~cache.is_validation)
        self.scheme = cache.scheme
        self.faces = cache.faces[~cache.is_validation]
        self.batches = FaceBatches(cache, self.recipe, CPU)

    def __len__(self) -> int:
        return len(self.faces)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[Tensor, Tensor]]:
        """A DataLoader calls this, so that a whole batch is augmented at once."""
        rng = np.random.default_rng(int(torch.randint(2**62, ())))  # seeded by torch.manual_seed, per worker
        images, points = self.batches[BatchSpec(np.array(indices), rng, progress=1)]
        images = images.clone(memory_format=torch.contiguous_format)  # x.view() fails after channels-last input
        return list(zip(images, points, strict=True))

    def to_pixels(self, points: Tensor) -> FloatArray:
        """Convert (N, P, 2) or (N, 2P) `points` of all faces, in order, to (N, P, 2) pixels of their images."""
        if self.is_augmented:
            raise UserError("to_pixels() needs crops without augmentation. Create the dataset with augment=False.")
        if len(points) != len(self):
            raise UserError(f"points must have a row for each of the {len(self)} faces, got {len(points)}.")
        normalized_points = points.detach().cpu().double().reshape(len(self), -1, 2).numpy()
        return transform_points(self.recipe.get_crop_transforms(self.faces.boxes), normalized_points)


class _TestBatches:
    def __init__(self, faces: Annotations, recipe: Recipe) -> None:
        self.recipe = recipe
        crop_transforms = recipe.get_crop_transforms(faces.boxes)
        width, height = recipe.get_crop_size()
        self.crops: ImageArray = np.empty((len(faces), height, width, 3), np.uint8)

        def store_crops(image: ScaledImage, indices: list[int]) -> None:
            self.crops[indices] = extract_crops([image] * len(indices), crop_transforms[indices], (width, height))

        scales = max(MIN_DECODED_BOX_PX, width) / get_box_sizes(faces.boxes)
        list(map_images(faces, scales, store_crops))

    def __getitem__(self, spec: BatchSpec) -> tuple[Tensor, Tensor]:
        crops = subtract_padding(torch.from_numpy(self.crops[spec.indices]), CPU)
        points = torch.full((len(crops), IBUG.count, 2), torch.nan)
        return augment_images(crops, self.recipe, spec.rng, CPU), points


def _read_test_faces(path: Path, image_directory: Path | None, recipe: Recipe) -> Annotations:
    faces = read_boxes(path, image_directory)
    if recipe.whole_image:
        return replace(
            faces, boxes=read_whole_image_boxes([faces.directory / image_name for image_name in faces.files])
        )
    return faces


def show_batch(images: Tensor, points: Tensor, predicted: Tensor | None = None, columns: int = 8) -> "Figure":
    """Draw (N, C, H, W) images with their `points` in green and `predicted` in red, and return pyplot's figure."""
    from matplotlib import pyplot

    image_arrays = to_image_array(images.detach().float().clamp(-0.5, 0.5))
    column_count = min(columns, len(images))
    row_count = math.ceil(len(images) / column_count)
    figure_size = (TILE_INCHES * column_count, TILE_INCHES * row_count)
    figure, axes_grid = pyplot.subplots(row_count, column_count, figsize=figure_size, squeeze=False, layout="tight")
    for axes in axes_grid.flat:
        axes.set_axis_off()
    for index, axes in enumerate(axes_grid.flat[: len(images)]):
        axes.imshow(image_arrays[index], extent=(0, 1, 1, 0), aspect=image_arrays.shape[1] / image_arrays.shape[2])
        axes.autoscale(False)
        for point_set, color in ((points, "lime"), (predicted, "red")):
            if point_set is not None:
                axes.scatter(*point_set[index].detach().float().cpu().reshape(-1, 2).T, s=4, c=color)
    return figure
