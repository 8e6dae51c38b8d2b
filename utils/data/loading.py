"""Load the caches in --data as one data set, adapted to a recipe."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..config import Recipe
from ..errors import UserError
from ..geometry import BoolArray, make_square_boxes
from ..metrics import compute_interocular_distances
from ..procrustes import compute_procrustes_distances, get_reference_shape
from ..schemes import BOXES, IBUG, NOSE, KeypointScheme
from .cache import Cache, concatenate_caches, link_duplicates, read_cache
from .split import get_leak_free_mask, split_into_folds

MAX_PROCRUSTES_DISTANCE = 0.3  # the limit between the reference shapes of two caches with the same scheme
DLIB_BOX_Y_OFFSET = -0.1  # the offset of a dlib box's center from the center of IMM's points, in box sizes
FOREHEAD_HEIGHT = 0.28  # the forehead's height, as a fraction of the height of a face's points


def read_training_set(directories: list[Path], recipe: Recipe) -> Cache:
    """Concatenate the caches in `directories`. With `recipe.negatives`, a last cache of boxes provides backgrounds."""
    caches = [read_cache(directory, recipe.dataset) for directory in directories]
    if len(caches) > 1 and caches[-1].scheme == BOXES and recipe.negatives:
        cache = read_training_set(directories[:-1], recipe)
        identity = f"{cache.identity}+{caches[-1].identity}"
        return replace(
            cache, identity=identity, released_identity=f"{cache.released_identity}+", backgrounds=caches[-1]
        )
    scheme = caches[0].scheme
    caches = [_match_point_names(cache, scheme) for cache in caches]
    _check_same_scheme(caches, directories)
    if (recipe.profile or recipe.close_eyes) and scheme != IBUG:
        raise UserError(
            f"--profile and --close-eyes require iBUG's 68 points, and {directories[0]} has a different scheme. "
            "Set both to 0."
        )
    caches = [_adapt_boxes(cache, recipe, directory) for cache, directory in zip(caches, directories, strict=True)]
    cache = concatenate_caches(caches)
    cache = _apply_split(link_duplicates(cache) if len(caches) > 1 else cache, recipe)
    return _select_nose_tip(cache, directories[0]) if recipe.nose_only else cache


def read_detector_set(directories: list[Path], recipe: Recipe) -> Cache:
    caches = [read_cache(directory, recipe.dataset) for directory in directories]
    if {cache.scheme for cache in caches} - {IBUG} != {BOXES}:
        raise UserError("The detector needs WIDER's cache in --data, and optionally caches with iBUG's 68 points.")
    return _apply_split(concatenate_caches([_convert_points_to_boxes(cache) for cache in caches]), recipe)


def _match_point_names(cache: Cache, scheme: KeypointScheme) -> Cache:
    """Return `cache` in the point order of `scheme`, if `scheme.names` contains all of its point names."""
    point_names = cache.scheme.names
    if not point_names or point_names == scheme.names or not set(point_names) <= set(scheme.names):
        return cache
    reordered_faces = replace(cache.faces, point_names=point_names).reorder_points(scheme.names)
    faces = replace(reordered_faces, point_names=())
    interocular_px = compute_interocular_distances(faces.points, faces.boxes, scheme)
    return replace(cache, scheme=scheme, faces=faces, interocular_px=interocular_px)


def _check_same_scheme(caches: list[Cache], directories: list[Path]) -> None:
    scheme = caches[0].scheme
    if len({cache.scheme.count for cache in caches}) > 1:
        cache_sources = zip(directories, caches, strict=True)
        point_counts_text = ", ".join(f"{directory} has {cache.scheme.count}" for directory, cache in cache_sources)
        raise UserError(f"The data sets differ in their number of points: {point_counts_text}. Use a single scheme.")
    if scheme == BOXES:
        raise UserError(f"{directories[0]}: these faces have no points. Only the detector trains without points.")
    for cache, directory in zip(caches[1:], directories[1:], strict=True):
        # The normalizing distance and the outlines may differ: those of the first cache are used.
        is_same_scheme = replace(cache.scheme, eyes=scheme.eyes, parts=scheme.parts) == scheme
        expected_shape = get_reference_shape(caches[0].faces, scheme)
        shape = get_reference_shape(cache.faces, cache.scheme)
        if not is_same_scheme or compute_procrustes_distances(expected_shape, shape[None])[0] > MAX_PROCRUSTES_DISTANCE:
            raise UserError(
                f"{directories[0]} and {directory} have the same number of points, but different schemes. "
                "Compare their scheme.png and scheme.toml, and combine only data sets with the same scheme."
            )


def _adapt_boxes(cache: Cache, recipe: Recipe, directory: Path) -> Cache:
    """Unless `recipe.whole_image` is set, replace IMM's whole-image boxes by dlib-style boxes around the points."""
    has_whole_images = cache.faces.person_ids is not None
    if recipe.whole_image == has_whole_images:
        return cache
    if recipe.whole_image:
        raise UserError(f"{directory} has face crops, and this recipe reads whole images. Pass IMM's cache as --data.")
    top_left = cache.faces.points.min(1)
    bottom_right = cache.faces.points.max(1)
    box_sizes = (bottom_right - top_left).mean(1)
    centers = (top_left + bottom_right) / 2 + np.outer(box_sizes, [0, DLIB_BOX_Y_OFFSET])
    return replace(cache, faces=replace(cache.faces, boxes=make_square_boxes(centers, box_sizes)))


def _apply_split(cache: Cache, recipe: Recipe) -> Cache:
    if recipe.fold and recipe.all_data:
        raise UserError("--fold holds out images for validation, and --all-data holds out none. Pass only one.")
    cache = replace(cache, is_validation=_get_validation_mask(cache, recipe.fold))
    if recipe.all_data:  # the validation faces appear twice: for training and for scoring
        indices = np.concatenate([np.arange(len(cache.faces)), np.flatnonzero(cache.is_validation)])
        return replace(cache[indices], is_validation=np.arange(len(indices)) >= len(cache.faces))
    cache = cache[get_leak_free_mask(cache.image_groups, cache.is_validation)]
    if cache.is_validation.all():
        raise UserError(
            "Every training image is a validation image of a different --data directory. Remove one directory."
        )
    return cache


def _get_validation_mask(cache: Cache, fold: str) -> BoolArray:
    """Exclude model-labelled faces, whose error is optimistic, from validation unless it would then be empty."""
    is_eligible = ~cache.faces.get_mask(cache.faces.is_model_labelled)
    if not (is_eligible & cache.is_validation).any():
        is_eligible[:] = True
    is_validation = cache.is_validation & is_eligible
    if fold:
        eligible_cache = cache[is_eligible]
        person_ids = eligible_cache.faces.person_ids
        groups = person_ids if person_ids is not None and person_ids.all() else eligible_cache.image_groups
        is_validation[is_eligible] = split_into_folds(groups, fold)
    return is_validation


def _select_nose_tip(cache: Cache, directory: Path) -> Cache:
    if not cache.scheme.nose_tip:
        raise UserError(f"{directory}: this recipe learns the nose tip, and these points have none. Change --data.")
    nose_tips = cache.faces.points[:, list(cache.scheme.nose_tip)].mean(1, keepdims=True)
    is_labelled = np.isfinite(nose_tips).all((1, 2))
    cache = cache[is_labelled]
    faces = replace(cache.faces, points=nose_tips[is_labelled])
    return replace(cache, scheme=NOSE, faces=faces, before_nose_only=cache)


def _convert_points_to_boxes(cache: Cache) -> Cache:
    """Replace the points of each face in `cache` by a WIDER-style box, from chin to hairline."""
    faces = cache.faces
    if cache.scheme.count:
        top_left = np.nanmin(faces.points, 1)
        bottom_right = np.nanmax(faces.points, 1)
        top_left[:, 1] -= FOREHEAD_HEIGHT * (bottom_right - top_left)[:, 1]
        faces = replace(faces, boxes=np.hstack([top_left, bottom_right - top_left]))
    is_portrait = np.full(len(faces), cache.scheme != BOXES)
    return replace(cache, scheme=BOXES, faces=replace(faces, points=faces.points[:, :0], is_portrait=is_portrait))
