"""The example faces and per-face measurements that a run stores, so that its report needs no data set.

A missing label, and any measurement that depends on it, is NaN.
"""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from ..config import Recipe
from ..data.cache import Cache
from ..geometry import FloatArray, IndexArray, get_box_sizes, get_crop_sizes, get_crop_transforms, transform_to_crop
from ..images.cropping import ImageArray, extract_crops
from ..io.files import write_atomically
from ..metrics import compute_nanmean, compute_point_errors, predict_mean_shape
from ..procrustes import fit_shape, to_complex

NETWORK_SUMMARY_FILE = "network_summary.npz"
INITIAL_FILTERS_FILE = "initial_filters.npz"
EXAMPLE_WIDTH_PX = 256
# The example faces are the BEST_FACE_COUNT best, followed by the worst in order of decreasing NME.
BEST_FACE_COUNT = 2
MAX_WORST_FACE_COUNT = 12
WORST_FACE_INDEX = BEST_FACE_COUNT
MAP_FACE_COUNT = 2 * BEST_FACE_COUNT  # heat maps are stored for this many faces, half best and half worst


def read_arrays(path: Path) -> dict[str, NDArray]:
    """Return the arrays of an .npz file, or an empty dict if the file is missing, truncated or corrupt."""
    try:
        with path.open("rb") as file:
            return dict(np.load(file))
    except (OSError, EOFError, ValueError, BadZipFile):
        return {}


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, **arrays)


def write_examples(
    path: Path, recipe: Recipe, cache: Cache, points_px: FloatArray, samples: tuple[ImageArray, FloatArray]
) -> None:
    """`points_px` are the predictions for all validation faces. `samples` are crops and labels from the loader."""
    indices = np.flatnonzero(cache.is_validation)
    targets = cache.faces.points[indices]
    boxes = cache.faces.boxes[indices]
    interocular_px = np.where(cache.interocular_px[indices] > 0, cache.interocular_px[indices], np.nan)
    errors = compute_point_errors(points_px, targets, interocular_px)
    baseline_errors = compute_point_errors(predict_mean_shape(cache.mean_shape, boxes), targets, interocular_px)
    nmes = compute_nanmean(errors)

    selected_indices = _select_example_faces(nmes, cache.find_distinct_faces(indices))  # without the mirror images
    crop_to_image = recipe.get_crop_transforms(boxes[selected_indices])
    crop_width, crop_height = recipe.get_crop_size()
    example_size = (EXAMPLE_WIDTH_PX, EXAMPLE_WIDTH_PX * crop_height // crop_width)
    arrays: dict[str, Any] = {
        "sample_pixels": samples[0],
        "sample_points": samples[1],
        "errors": errors.astype(np.float32),
        "mean_shape_errors": baseline_errors.astype(np.float32),
        "files": np.array(cache.faces.files)[indices[selected_indices]],
        "pixels": extract_crops(cache.get_images(indices[selected_indices]), crop_to_image, example_size),
        "truth": transform_to_crop(crop_to_image, targets[selected_indices]),
        "predicted": transform_to_crop(crop_to_image, points_px[selected_indices]),
        "nme": nmes[selected_indices],
    }
    arrays |= measure_size_and_pose(cache.before_nose_only or cache, indices)
    write_arrays(path, arrays)


def _select_example_faces(nmes: FloatArray, candidate_indices: IndexArray) -> IndexArray:
    """Return the best and the worst of `candidate_indices` by `nmes`, repeated if there are too few."""
    scored_indices = candidate_indices[np.isfinite(nmes[candidate_indices])]
    ranked_indices = scored_indices[np.argsort(nmes[scored_indices])] if len(scored_indices) else candidate_indices
    worst_count = np.clip(len(ranked_indices), BEST_FACE_COUNT, MAX_WORST_FACE_COUNT)
    return ranked_indices.take([*range(BEST_FACE_COUNT), *range(-1, -1 - worst_count, -1)], mode="wrap")


def measure_size_and_pose(cache: Cache, indices: IndexArray) -> dict[str, FloatArray]:
    """Return each face's width in pixels, nose offset (a yaw proxy) in percent of the width, and roll in degrees."""
    points = cache.faces.points[indices]
    boxes = cache.faces.boxes[indices]
    scheme = cache.scheme
    shape_px = cache.mean_shape * boxes[0, 2:]
    shape_width = np.nanmax(shape_px[:, 0]) - np.nanmin(shape_px[:, 0])
    unit_shape = (shape_px - np.nanmean(shape_px, axis=0)) / (shape_width or 1) + 0.5
    crop_to_image = fit_shape(to_complex(unit_shape), to_complex(points)).matrices
    is_fitted = np.isfinite(crop_to_image).all((1, 2))
    crop_to_image[~is_fitted] = get_crop_transforms(boxes[~is_fitted])

    aligned_x = np.where(np.isnan(points), unit_shape, transform_to_crop(crop_to_image, points))[..., 0]
    center_x = (np.nanmin(aligned_x, axis=1) + np.nanmax(aligned_x, axis=1)) / 2
    nose_x = aligned_x[:, list(scheme.nose_tip)].mean(1) if scheme.nose_tip and scheme.count > 2 else np.nan
    roll_degrees = np.degrees(np.arctan2(crop_to_image[:, 1, 0], crop_to_image[:, 0, 0]))
    fallback_sizes = np.nan if shape_width else get_box_sizes(boxes)  # a single point has no width
    return {  # these keys are part of the stored format
        "val_size": np.where(is_fitted, get_crop_sizes(crop_to_image)[:, 0], fallback_sizes),
        "val_turn": np.where(is_fitted, 100 * abs(nose_x - center_x), np.nan),
        "val_tilt": np.where(is_fitted, abs(roll_degrees), np.nan),
    }
