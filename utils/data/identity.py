"""Hashes that identify data by its content, independent of paths and modification times.

Runs store these hashes, so the hashed bytes must never change.
"""

import hashlib
from dataclasses import astuple
from itertools import batched, chain
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..geometry import BoolArray
from ..parallel import map_parallel
from ..schemes import KeypointScheme
from .crops import CropConfig

FILES_PER_TASK = 64  # dispatching a task to a thread takes as long as hashing one image

ATTRIBUTE_KEYS = {  # the optional fields of Annotations that a cache stores and hashes, with their keys in its table
    "is_model_labelled": "model_labelled",
    "person_ids": "person",
    "pose_classes": "pose",
    "is_invalid": "invalid",
    "is_box_from_points": "box_from_points",
}


def get_stored_attributes(faces: Annotations) -> dict[str, np.ndarray]:
    return {key: values for name, key in ATTRIBUTE_KEYS.items() if (values := getattr(faces, name)) is not None}


def compute_hash(*values: object) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(_serialize_value(value))
    return digest.hexdigest()[:16]


def hash_content(faces: Annotations, crop_config: CropConfig) -> str:
    """Hash `crop_config`, the labels of `faces` and the content of their image files."""
    indices_by_path = faces.group_indices_by_image()
    path_batches = batched(indices_by_path, FILES_PER_TASK, strict=False)
    checksums = chain.from_iterable(map_parallel(lambda paths: list(map(_compute_checksum, paths)), path_batches))
    image_records = list(zip(checksums, indices_by_path.values(), strict=True))
    attributes = get_stored_attributes(faces).values()
    return compute_hash(crop_config, faces.boxes, faces.points, *attributes, image_records)


def hash_labels(faces: Annotations, is_validation: BoolArray, crop_config: CropConfig) -> str:
    """Hash the labels and the split without the images. Runs that were started on format 1 have this identity."""
    return compute_hash(crop_config, faces.boxes, faces.points, is_validation, *get_stored_attributes(faces).values())


def _serialize_value(value: object) -> bytes:
    if isinstance(value, np.ndarray):
        return np.where(np.isnan(value), np.nan, value).astype("<f8").tobytes()  # NaN has several bit patterns
    if isinstance(value, CropConfig):
        return "Layout(size={}, span={}, drop={}, square={}, whole_photo={})".format(*astuple(value)).encode()
    if isinstance(value, KeypointScheme):
        template = (
            "Scheme(count={!r}, mirror_pairs={!r}, parts={!r}, eyes={!r}, nose_tip={!r}, names={!r}, name={!r}, "
            "is_face={!r}, can_mirror={!r})"
        )
        return template.format(*astuple(value)).encode()
    return repr(value).encode()


def _compute_checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # decoding reports all unreadable images in one error
        return ""
