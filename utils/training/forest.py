"""Train a forest. Trees are fitted in parallel, and each is saved when it is complete, so training can resume."""

import math
import shutil
import time
import zlib
from collections.abc import Iterator
from itertools import count

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from tqdm import tqdm

from ..data.cache import Cache
from ..data.geometric_augmentation import sample_crop_transforms, transform_keypoints
from ..errors import UserError
from ..geometry import FloatArray, make_unit_to_pixel, transform_points
from ..images.cropping import ImageArray, extract_crops
from ..inference.landmarker import Landmarker
from ..io.files import retry_on_os_error, write_bytes
from ..parallel import get_core_count, map_parallel
from ..runs.forest_backend import COVARIANCE_KEY, POSE_FOREST_NAME, forests, load_forest
from ..runs.run import FOREST_FILE, Run
from . import distributed
from .evaluation import Metadata, validate_run, write_result
from .resolve_config import TrainingConfig

WORKER_COUNT = min(get_core_count(), 4)  # each worker allocates 1 GB of integral images
POSE_PATCHES_PER_IMAGE = 60  # pose trees are shallow
TIMED_POSE_ROUND_COUNT = 5  # with a time budget, the pose trees are distributed over this many rounds
CROP_SIZES = range(48, 161)  # the offsets of a test must fit in 16 bits
EXAMPLE_COUNT = 8
SECONDS_SUFFIX = "/seconds"  # the suffix of the key under which a tree's file stores its training time


class TreeTrainer:
    def __init__(self, run: Run, cache: Cache) -> None:
        self.run = run
        self.cache = cache
        self.options = run.recipe.options
        self.directory = run.directory / "trees"
        self.training_indices = np.flatnonzero(~cache.is_validation)
        pose_classes = cache.faces.pose_classes
        self.is_conditional = self.options["poses"] and self.options["pose_trees"] and pose_classes is not None
        if pose_classes is None:
            pose_classes = np.zeros(len(cache.faces), int)
        self.poses = pose_classes + forests.POSE_COUNT // 2  # zero-based pose indices

    def iterate_rounds(self) -> Iterator[list[str]]:
        """Yield tree names in rounds of one point tree per pose, so that training can stop after any round."""
        round_count = self.run.recipe.epochs
        pose_tree_count = self.options["pose_trees"] if self.is_conditional else 0
        pose_names = [f"{POSE_FOREST_NAME}.{index:03}" for index in range(pose_tree_count)]
        pose_trees_per_round = math.ceil(pose_tree_count / (round_count or TIMED_POSE_ROUND_COUNT))
        poses = range(forests.POSE_COUNT if self.is_conditional else 1)
        for round_index in range(round_count) if round_count else count():
            point_names = [f"points{pose}.{round_index:03}" for pose in poses]
            start_index = pose_trees_per_round * round_index
            yield pose_names[start_index : start_index + pose_trees_per_round] + point_names

    def sample_faces(
        self, pose: int | None, max_count: int, rng: np.random.Generator
    ) -> tuple[ImageArray, FloatArray, NDArray]:
        """Return the crops, points and poses of up to `max_count` random faces of `pose`, or of any if it has none.

        A flipped face has the opposite pose.
        """
        recipe = self.run.recipe
        cache = self.cache
        indices = np.tile(self.training_indices, 2 if recipe.mirror and cache.scheme.can_mirror else 1)
        is_flipped = np.arange(len(indices)) >= len(self.training_indices)
        poses = np.where(is_flipped, forests.POSE_COUNT - 1 - self.poses[indices], self.poses[indices])
        candidate_indices = np.flatnonzero(poses == pose) if pose in poses else np.arange(len(indices))
        selected_indices = rng.permutation(candidate_indices)[:max_count]
        indices = indices[selected_indices]
        is_flipped = is_flipped[selected_indices]
        box_transforms = recipe.get_crop_transforms(cache.faces.boxes[indices])
        transforms = sample_crop_transforms(box_transforms, is_flipped, recipe, rng)
        points = transform_keypoints(transforms, is_flipped, cache.faces.points[indices], cache.scheme)
        crops = extract_crops(cache.get_images(indices), transforms, recipe.get_crop_size())
        return crops, points, poses[selected_indices]

    def train_tree(self, tree_name: str) -> None:
        start_time = time.monotonic()
        recipe = self.run.recipe
        options = self.options
        rng = np.random.default_rng([recipe.seed, zlib.crc32(tree_name.encode())])
        forest_name = tree_name.partition(".")[0]
        is_pose_tree = forest_name == POSE_FOREST_NAME
        pose = int(forest_name[-1]) if self.is_conditional and not is_pose_tree else None
        crops, points, poses = self.sample_faces(pose, options["images"], rng)
        patch_count = POSE_PATCHES_PER_IMAGE if is_pose_tree else options["patches"]
        patches = forests.Patches(crops, self.run.mean_shape, recipe.span, patch_count, options["lzm"], rng)
        if is_pose_tree:
            tree = forests.fit_pose_tree(patches, poses, options["tests"])
        else:
            points_px = transform_points(make_unit_to_pixel(recipe.get_crop_size()), points)
            tree = forests.fit_point_tree(patches, points_px, options["depth"], options["tests"])
        arrays = {f"{tree_name}/{key}": array for key, array in tree.items()}
        elapsed_seconds = time.monotonic() - start_time
        arrays[tree_name + SECONDS_SUFFIX] = np.array([elapsed_seconds / WORKER_COUNT])
        retry_on_os_error(lambda: write_bytes(self.directory / tree_name, safetensors.numpy.save(arrays)))

    def read_trees(self) -> dict[str, NDArray]:
        """Return the arrays of the saved trees. A truncated file is deleted, so that its tree is trained again."""
        arrays: dict[str, NDArray] = {}
        for path in sorted(self.directory.glob("[!.]*")):
            try:
                arrays |= safetensors.numpy.load_file(path)
            except safetensors.SafetensorError:
                path.unlink()
        return arrays

    def compute_pose_confusion(self, forest: forests.Forest) -> list[list[int]]:
        """Return the confusion matrix of the validation faces, with a row for each labelled pose."""
        recipe = self.run.recipe
        indices = np.flatnonzero(self.cache.is_validation)
        transforms = recipe.get_crop_transforms(self.cache.faces.boxes[indices])
        crops = extract_crops(self.cache.get_images(indices), transforms, recipe.get_crop_size())
        predictions = [probabilities.argmax() for probabilities, _ in map_parallel(forest.compute_votes, crops)]
        confusion_matrix = np.zeros((forests.POSE_COUNT, forests.POSE_COUNT), int)
        np.add.at(confusion_matrix, (self.poses[indices], predictions), 1)
        return list(confusion_matrix.tolist())


def train_forest(run: Run, cache: Cache, config: TrainingConfig) -> Metadata:
    distributed.require_single_process("the forest")
    recipe = run.recipe
    if recipe.size not in CROP_SIZES:
        raise UserError(f"--size must be from {CROP_SIZES[0]} to {CROP_SIZES[-1]} for a forest, got {recipe.size}.")
    for name in ("images", "patches", "tests"):
        if not recipe.options[name]:
            raise UserError(f"--{name} must be at least 1, got {recipe.options[name]}.")
    if np.isnan(cache.faces.points).any():
        raise UserError("A forest requires every point of every face, and --data has missing points. Train a network.")
    trainer = TreeTrainer(run, cache)
    print(f"Training {run.name} on {len(trainer.training_indices):,} faces into {run.directory}.")
    previous_seconds = sum(array[0] for key, array in trainer.read_trees().items() if key.endswith(SECONDS_SUFFIX))
    start_time = time.monotonic() - previous_seconds

    def iterate_missing_trees() -> Iterator[str]:
        for round_index, tree_names in enumerate(trainer.iterate_rounds()):
            if round_index and recipe.minutes and time.monotonic() - start_time > 60 * recipe.minutes:
                return
            yield from (name for name in tree_names if not (trainer.directory / name).exists())

    missing_tree_count = len(list(iterate_missing_trees())) if recipe.epochs else None
    results = map_parallel(trainer.train_tree, iterate_missing_trees(), WORKER_COUNT)
    list(tqdm(results, total=missing_tree_count, unit="tree", leave=False))

    arrays = {key: array for key, array in trainer.read_trees().items() if not key.endswith(SECONDS_SUFFIX)}
    shapes = cache.get_training_shapes(recipe)
    arrays[COVARIANCE_KEY] = np.cov(shapes.reshape(len(shapes), -1), rowvar=False, bias=True)
    retry_on_os_error(lambda: write_bytes(run.directory / FOREST_FILE, safetensors.numpy.save(arrays)))
    tree_count = sum(key.endswith("/child") for key in arrays)
    return {"hardware": "CPU", "seconds": round(time.monotonic() - start_time, 1), "trees": tree_count}


def evaluate_forest(run: Run, cache: Cache, config: TrainingConfig, metadata: Metadata) -> None:
    trainer = TreeTrainer(run, cache)
    backend = load_forest(run)
    if trainer.is_conditional:
        metadata = metadata | {"pose_confusion": trainer.compute_pose_confusion(backend.forest)}
    samples = trainer.sample_faces(None, EXAMPLE_COUNT, np.random.default_rng(0))[:2]
    write_result(run, metadata | validate_run(Landmarker(run, backend), cache, samples))
    shutil.rmtree(trainer.directory, ignore_errors=True)
