"""The final validation of a landmark model, with the mean shape as baseline, and the result files of its run."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..data.cache import Cache
from ..errors import get_first_line, warn
from ..geometry import FloatArray, IndexArray, get_box_sizes
from ..images.cropping import ImageArray
from ..inference.landmarker import Landmarker
from ..io.files import retry_on_os_error, write_json
from ..metrics import compute_mae, compute_mnd, compute_nme, predict_mean_shape
from ..runs.run import EXAMPLES_FILE, RESULT_FILE, Run
from .examples import write_examples

type Metadata = dict[str, Any]  # training metadata, such as the duration, stored in result.json

VALIDATION_BATCH_SIZE = 128
ALIGNMENT_SAMPLE_COUNT = 48
MAX_ALIGNMENT_ERROR_RATIO = 1.05


def validate_run(landmarker: Landmarker, cache: Cache, samples: tuple[ImageArray, FloatArray]) -> dict[str, Any]:
    """Return the metrics on all validation faces, and write the examples for the report."""
    run = landmarker.run
    indices = np.flatnonzero(cache.is_validation)
    if landmarker.uses_alignment and alignment_increases_error(landmarker, cache, indices):
        landmarker = landmarker.without_alignment()
    index_batches = np.array_split(indices, 1 + len(indices) // VALIDATION_BATCH_SIZE)
    estimates = [
        landmarker.estimate_points(
            cache.get_images(batch_indices), run.recipe.get_crop_transforms(cache.faces.boxes[batch_indices])
        )
        for batch_indices in index_batches
    ]
    points_px = np.concatenate([estimate.points for estimate in estimates])
    examples_path = run.directory / EXAMPLES_FILE
    write_optional_file(EXAMPLES_FILE, lambda: write_examples(examples_path, run.recipe, cache, points_px, samples))
    face_counts = {"train_faces": int((~cache.is_validation).sum()), "val_faces": len(indices)}
    result: dict[str, Any] = face_counts | compute_metrics(cache, indices, points_px)
    result["uses_alignment"] = landmarker.uses_alignment
    if landmarker.has_error_head:
        expected_errors_px = np.vstack(
            [estimate.expected_errors for estimate in estimates if estimate.expected_errors is not None]
        )
        result["error_scale"] = compute_error_scale(
            cache, indices, points_px, expected_errors_px / landmarker.error_scale
        )
    return result | ({"trained_on_val_faces": True} if run.recipe.all_data else {})


def alignment_increases_error(landmarker: Landmarker, cache: Cache, indices: IndexArray) -> bool:
    """Return True if alignment multiplies the MND on a sample of `indices` by more than MAX_ALIGNMENT_ERROR_RATIO.

    An undertrained network shrinks the shape, so crops that are aligned to its points diverge from the face.
    """
    sample_indices = indices[:: math.ceil(len(indices) / ALIGNMENT_SAMPLE_COUNT)]
    boxes = cache.faces.boxes[sample_indices]
    images = cache.get_images(sample_indices)
    targets = cache.faces.points[sample_indices]
    aligned_error = compute_mnd(landmarker.predict(images, boxes), targets, boxes).mean()
    unaligned_error = compute_mnd(landmarker.without_alignment().predict(images, boxes), targets, boxes).mean()
    return bool(aligned_error > MAX_ALIGNMENT_ERROR_RATIO * unaligned_error)


def compute_error_scale(
    cache: Cache, indices: IndexArray, points_px: FloatArray, expected_errors_px: FloatArray
) -> float:
    """Return the mean error of `points_px` divided by that of `expected_errors_px`, both normalized by box size.

    The error head is fitted to the training errors, which are lower than the validation errors.
    """
    actual_errors_px = np.linalg.norm(points_px - cache.faces.points[indices], axis=-1)
    weights = np.isfinite(actual_errors_px) / get_box_sizes(cache.faces.boxes[indices])[:, None]
    return round(float(np.nansum(weights * actual_errors_px) / (weights * expected_errors_px).sum()), 3)


def write_result(run: Run, result: dict[str, Any]) -> None:
    """Write RESULT_FILE. It marks `run` as finished, so call this function last."""
    retry_on_os_error(lambda: write_json(run.directory / RESULT_FILE, result))


def write_optional_file(file_name: str, write: Callable[[], object]) -> None:
    """Warn about any exception from `write`, so that an auxiliary file cannot prevent a trained run from finishing."""
    try:
        retry_on_os_error(write)
    except Exception as error:
        warn(f"The run will be finished without {file_name}: {get_first_line(error)}")


def compute_metrics(cache: Cache, indices: IndexArray, predictions_px: FloatArray) -> dict[str, float]:
    """Return the mean metrics of `predictions_px`, and with the prefix mean_shape_, those of the mean shape."""
    targets = cache.faces.points[indices]
    boxes = cache.faces.boxes[indices]
    metrics = {}
    for prefix, points in (("", predictions_px), ("mean_shape_", predict_mean_shape(cache.mean_shape, boxes))):
        metrics[f"{prefix}mae_px"] = compute_mae(points, targets).mean()
        metrics[f"{prefix}nme"] = compute_nme(points, targets, cache.interocular_px[indices]).mean()
        metrics[f"{prefix}mnd"] = compute_mnd(points, targets, boxes).mean()
        squared_errors = np.square((points - targets) / boxes[:, None, 2:])
        metrics[f"{prefix}mse"] = squared_errors.mean(where=~np.isnan(targets))
    return {name: float(f"{value:.6g}") for name, value in metrics.items()}
