"""The trainer of landmark networks: their Task for the training loop, and the files of a finished run."""

import math
import time
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from ..config import Recipe
from ..data.augment import to_image_array
from ..data.batches import BatchSpec, FaceBatches
from ..data.cache import Cache
from ..errors import UserError
from ..geometry import BoolArray, FloatArray, transform_points, transform_to_crop
from ..images.cropping import ImageArray, Size, extract_crops
from ..inference.landmarker import Landmarker, load_landmarker
from ..io.files import retry_on_os_error
from ..runs.device import CPU, Hardware, select_hardware
from ..runs.export import export_onnx
from ..runs.networks import TorchBackend, to_points, write_weights
from ..runs.onnx_backend import ONNX_FILE
from ..runs.run import GRAPH_FILE, WEIGHTS_FILE, Run
from . import distributed
from .checkpoint import Checkpointer
from .evaluation import (
    ALIGNMENT_SAMPLE_COUNT,
    Metadata,
    compute_metrics,
    validate_run,
    write_optional_file,
    write_result,
)
from .examples import INITIAL_FILTERS_FILE, NETWORK_SUMMARY_FILE
from .graph import write_graph
from .loop import train_network
from .losses import PointLoss, compute_landmark_loss, exclude_missing_points
from .network_factory import build_initial_network, build_untrained_network, load_trained_network
from .network_summary import count_parameters, write_initial_filters, write_network_summary
from .progress import TrainingProgress
from .resolve_config import TrainingConfig
from .user_network import get_user_module

# A validation during training uses a subset of each split, within these sizes. The final one uses all faces.
MIN_SUBSET_SIZE = 16
MAX_SUBSET_SIZE = 128
# The subset size divided by the faces processed in --minutes, so that validation takes about 5% of a short budget.
SUBSET_FRACTION = 1 / 64
RECROPS_PER_FACE = 0.4  # measured for briefly trained networks on iBUG
WRITE_SECONDS = 4  # the estimated time to write a run's files after the loop and to exit
EXPORT_SECONDS = 12  # the estimated duration of --onnx or --int8
REPORT_SAMPLE_COUNT = 8
CALIBRATION_SAMPLE_COUNT = 128  # for --int8


def train_landmarks(run: Run, dataset: Cache, config: TrainingConfig) -> Metadata:
    recipe = run.recipe
    hardware = select_hardware(config.device)
    torch.backends.cudnn.benchmark = True
    face_count = (~dataset.is_validation).sum()
    print(f"Training {run.name} on {face_count:,} faces into {run.directory}, on {hardware}.")
    checkpointer = Checkpointer(run.directory)
    if checkpointer.is_resuming:
        network = build_untrained_network(run, config.user_code)
    else:
        network = build_initial_network(run, config.user_code, dataset, hardware)
        if distributed.is_main_process:
            write_optional_file(INITIAL_FILTERS_FILE, lambda: write_initial_filters(run, network))

    task = FaceTask(recipe, dataset, hardware, config.user_code.loss)
    try:
        state = train_network(network, task, checkpointer, config.start_time)
    except RuntimeError as error:
        if "out of memory" not in str(error) and "allocate memory" not in str(error):  # the GPU and CPU messages
            raise
        raise UserError(
            f"{hardware} ran out of memory. Reduce --batch (now {recipe.batch}) or --size (now {recipe.size})."
        ) from None

    if distributed.is_main_process:
        retry_on_os_error(lambda: write_weights(get_user_module(network), run.directory / WEIGHTS_FILE))
        for name in (ONNX_FILE, GRAPH_FILE):
            (run.directory / name).unlink(missing_ok=True)  # a graph of earlier weights is stale
    return {
        "hardware": str(hardware),
        "seconds": round(state.seconds, 1),
        "faces_seen": state.faces,
        "parameters": count_parameters(network),
    }


class FaceSubset:
    """Distinct faces at evenly spaced quantiles of the box width, since large faces dominate the MAE."""

    def __init__(self, cache: Cache, recipe: Recipe, mask: BoolArray, max_count: int) -> None:
        indices = np.flatnonzero(mask)
        indices = indices[cache.find_distinct_faces(indices)]
        sorted_indices = indices[np.argsort(cache.faces.boxes[indices, 2], kind="stable")]
        face_count = min(max_count, len(indices))
        ranks = (np.arange(face_count) + 0.5) * len(indices) / face_count
        self.indices = sorted_indices[ranks.astype(int)]
        self.crop_to_image = recipe.get_crop_transforms(cache.faces.boxes[self.indices])
        images = cache.get_images(self.indices)
        self.get_crops = lru_cache(maxsize=1)(partial(extract_crops, images, self.crop_to_image))  # get_crops(size)


class FaceTask:
    """The batches, the loss and the validation for train_network()."""

    def __init__(self, recipe: Recipe, cache: Cache, hardware: Hardware, user_loss: PointLoss | None = None) -> None:
        self.recipe = recipe
        self.cache = cache
        self.hardware = hardware
        if isinstance(user_loss, nn.Module):
            user_loss.to(hardware.device)
        has_missing_points = recipe.negatives > 0 or np.isnan(cache.faces.points).any()
        self.user_loss = exclude_missing_points(user_loss) if user_loss and has_missing_points else user_loss
        self.subsets: tuple[FaceSubset, FaceSubset] | None = None  # (validation subset, training subset)
        self.finalization_seconds = 0.0

    @cached_property
    def batches(self) -> FaceBatches:
        return FaceBatches(self.cache, self.recipe, self.hardware)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return compute_landmark_loss(outputs, targets, self.recipe, self.user_loss)

    @torch.no_grad()
    def validate(self, model: nn.Module, progress: TrainingProgress) -> dict[str, float]:
        """Evaluate a subset of the validation faces and one of the training faces, without augmentation."""
        self.subsets = self.subsets or self._select_subsets(progress)
        val_subset, train_subset = self.subsets
        size = self.recipe.get_crop_size(progress.fraction)
        backend = TorchBackend(model, self.recipe.grey, _get_validation_hardware(self.recipe, self.hardware))
        val_outputs = backend.compute_outputs(val_subset.get_crops(size))
        val_targets = transform_to_crop(val_subset.crop_to_image, self.cache.faces.points[val_subset.indices])
        val_loss = self.compute_loss(val_outputs, self.hardware.floats(val_targets)).item()
        val_points_px = transform_points(val_subset.crop_to_image, to_points(val_outputs).cpu().numpy())

        train_crops = train_subset.get_crops(size)
        start_time = time.monotonic()  # after the first pass, in which cuDNN selects its algorithms
        train_points_px = transform_points(train_subset.crop_to_image, backend(train_crops)[..., :2])
        seconds_per_crop = (time.monotonic() - start_time) / len(train_crops)
        subset_crop_count = len(val_points_px) + len(train_points_px)
        self.finalization_seconds = self._estimate_finalization_seconds(seconds_per_crop, size, subset_crop_count)

        train_metrics = compute_metrics(self.cache, train_subset.indices, train_points_px)
        val_metrics = compute_metrics(self.cache, val_subset.indices, val_points_px)
        return {"val_loss": val_loss, "train_mae_px": train_metrics["mae_px"], **val_metrics}

    def _select_subsets(self, progress: TrainingProgress) -> tuple[FaceSubset, FaceSubset]:
        max_count = MAX_SUBSET_SIZE
        if self.recipe.minutes:
            expected_face_count = progress.state.faces / progress.fraction
            max_count = int(np.clip(SUBSET_FRACTION * expected_face_count, MIN_SUBSET_SIZE, MAX_SUBSET_SIZE))
        val_subset = FaceSubset(self.cache, self.recipe, self.cache.is_validation, max_count)
        return val_subset, FaceSubset(self.cache, self.recipe, ~self.cache.is_validation, len(val_subset.indices))

    def _estimate_finalization_seconds(self, seconds_per_crop: float, size: Size, subset_crop_count: int) -> float:
        """Return the duration of the last validate(), the final validation and the writing of the run."""
        recipe = self.recipe
        val_count = int(self.cache.is_validation.sum())
        final_face_count = val_count + 2 * min(val_count, ALIGNMENT_SAMPLE_COUNT)
        final_crop_count = final_face_count * (RECROPS_PER_FACE + (2 if recipe.mirror_average else 1))
        crop_count = subset_crop_count + final_crop_count
        area_ratio = math.prod(recipe.get_crop_size()) / math.prod(size)
        export_seconds = EXPORT_SECONDS if recipe.onnx or recipe.int8 else 0
        return crop_count * seconds_per_crop * area_ratio + WRITE_SECONDS + export_seconds


def _get_validation_hardware(recipe: Recipe, hardware: Hardware) -> Hardware:
    """Return `hardware`, in fp32 for a user's network, whose decoding under autocast differs from its graph's."""
    return hardware if recipe.has_builtin_network else replace(hardware, dtype=torch.float32)


def evaluate_landmarks(run: Run, dataset: Cache, config: TrainingConfig, metadata: Metadata) -> None:
    if distributed.is_main_process:
        network = load_trained_network(run, config.user_code)
        finalize_network(run, network, dataset, config.device, metadata)


def finalize_network(run: Run, network: nn.Module | None, dataset: Cache, device: str, metadata: Metadata) -> None:
    """Export, validate and summarize the trained `network`, which is None if only the run's graph is available."""
    recipe = run.recipe
    if network is not None:
        write_run_graph = partial(write_graph, network, recipe, run.directory / GRAPH_FILE)
        if recipe.has_user_network:  # its run cannot predict without the graph
            retry_on_os_error(write_run_graph)
        else:
            write_optional_file(GRAPH_FILE, write_run_graph)
    if recipe.onnx or recipe.int8:
        crops = sample_training_crops(dataset, recipe, CALIBRATION_SAMPLE_COUNT)[0] if recipe.int8 else None
        write_optional_file(ONNX_FILE, lambda: export_onnx(run, run.directory / ONNX_FILE, crops))

    if network is None or (run.directory / ONNX_FILE).exists():
        landmarker = load_landmarker(run, "cpu")
    else:
        hardware = _get_validation_hardware(recipe, select_hardware(device))
        landmarker = Landmarker(run, TorchBackend(deepcopy(network), recipe.grey, hardware))
    samples = sample_training_crops(dataset, recipe, REPORT_SAMPLE_COUNT)
    metrics = validate_run(landmarker, dataset, samples)
    if network is not None:
        write_optional_file(NETWORK_SUMMARY_FILE, lambda: write_network_summary(run, network))
    write_result(run, metadata | metrics)


def sample_training_crops(dataset: Cache, recipe: Recipe, crop_count: int) -> tuple[ImageArray, FloatArray]:
    """Return `crop_count` augmented training crops, and their points as fractions of the crop."""
    rng = np.random.default_rng(recipe.seed)
    subset = dataset[rng.choice(np.flatnonzero(~dataset.is_validation), crop_count)]
    batches = FaceBatches(subset, replace(recipe, negatives=0.0, align=0.0), CPU)
    images, points = batches[BatchSpec(np.arange(crop_count), rng, progress=1)]
    return to_image_array(images), points.numpy()
