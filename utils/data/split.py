"""Training and validation splits. All faces of an image group (see image_groups.py) are in the same split."""

import hashlib
import re

import numpy as np

from ..annotations import Annotations, concatenate_annotations
from ..errors import UserError, warn
from ..geometry import BoolArray, IndexArray
from ..image_groups import IBUG_PATH, get_source_path, group_by_name

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_FRACTION = 0.2
LAST_TRAINING_PERSON = 32  # the course's split of IMM: higher person IDs are for validation


def split_by_group(faces: Annotations, groups: IndexArray, min_group_count: int = 1) -> BoolArray:
    """Return the validation mask: VALIDATION_FRACTION of the `groups`, but at least `min_group_count`.

    That minimum is capped at MAX_VALIDATION_FRACTION. Hashes of the file names select the groups, so the split is the
    same on every machine.
    """
    if all(map(IBUG_PATH.search, faces.files)):  # make iBUG's split independent of how its images are encoded
        groups = group_by_name(faces.files)
    path_hashes = [hashlib.sha256(get_source_path(image_name).encode()).digest() for image_name in faces.files]
    sorted_pairs = sorted(zip(path_hashes, groups.tolist(), strict=True))
    shuffled_groups = list(dict.fromkeys(group for _, group in sorted_pairs))
    min_group_count = min(min_group_count, round(MAX_VALIDATION_FRACTION * len(shuffled_groups)))
    group_count = max(1, min_group_count, round(VALIDATION_FRACTION * len(shuffled_groups)))
    return np.isin(groups, shuffled_groups[:group_count])


def split_by_person(faces: Annotations) -> BoolArray:
    assert faces.person_ids is not None
    is_validation = faces.person_ids > LAST_TRAINING_PERSON
    if is_validation.all() or not is_validation.any():
        raise UserError(
            f"{faces.directory}: the {'training' if is_validation.all() else 'validation'} split is empty. "
            f"IMM's persons up to {LAST_TRAINING_PERSON} are for training, and the others for validation. "
            "Pass the complete data set."
        )
    return is_validation


def concatenate_splits(training_faces: Annotations, validation_faces: Annotations) -> tuple[Annotations, BoolArray]:
    """Return all faces and their validation mask, without the training faces of validation images."""
    validation_faces = validation_faces.reorder_points(training_faces.point_names)
    if training_faces.points.shape[1] != validation_faces.points.shape[1]:
        raise UserError(
            f"--val has {validation_faces.points.shape[1]} points per face and the training labels have "
            f"{training_faces.points.shape[1]}. Pass label files with the same keypoint scheme."
        )
    if training_faces.point_names and validation_faces.point_names not in ((), training_faces.point_names):
        unknown_name = min(set(validation_faces.point_names) - set(training_faces.point_names))
        raise UserError(
            f"--val has a point {unknown_name}, and the training labels do not. Use the same names in both."
        )
    faces = concatenate_annotations([training_faces, validation_faces])
    is_validation = np.arange(len(faces)) >= len(training_faces)
    directory = faces.directory.resolve()
    source_paths = np.array([get_source_path((directory / image_name).as_posix()) for image_name in faces.files])
    keep_mask = get_leak_free_mask(source_paths, is_validation)
    return faces[keep_mask], is_validation[keep_mask]


def get_leak_free_mask(groups: np.ndarray, is_validation: BoolArray) -> BoolArray:
    """Return a mask that excludes the training faces whose group also has a validation face."""
    is_leak = ~is_validation & np.isin(groups, groups[is_validation])
    if is_leak.any():
        warn(f"Excluded {is_leak.sum():,} faces from training: their images, or copies of them, are in validation.")
    return ~is_leak


def split_into_folds(groups: IndexArray, fold: str) -> BoolArray:
    """Return the validation mask of `fold`, which is "K/N". Each group is in the mask for exactly one K."""
    match = re.fullmatch(r" *(\d{1,6}) */ *(\d{1,6}) *", fold)
    fold_number, fold_count = map(int, match.groups()) if match else (0, 0)
    if not 1 <= fold_number <= fold_count or fold_count < 2:
        raise UserError(f"--fold {fold} is invalid. Pass K/N with N at least 2 and K from 1 to N, such as 2/5.")
    distinct_groups = list(dict.fromkeys(groups.tolist()))  # in the order of the faces, independent of file names
    if fold_count > len(distinct_groups):
        raise UserError(f"--fold {fold}: the data has only {len(distinct_groups)} images or persons. Reduce N.")
    shuffled_groups = np.random.RandomState(0).permutation(distinct_groups)  # stable across NumPy versions
    return np.isin(groups, shuffled_groups[fold_number - 1 :: fold_count])


def format_split_sizes(is_validation: BoolArray) -> str:
    return f"{(~is_validation).sum():,} faces to train on and {is_validation.sum():,} to validate"
