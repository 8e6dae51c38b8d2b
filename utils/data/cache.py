"""The cache: uint8 crops in one memory-mapped array, and a table with a row for each face."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from ..annotations import Annotations, concatenate_annotations
from ..config import Recipe
from ..errors import UserError, warn
from ..formats.scheme_file import read_scheme
from ..geometry import BoolArray, FloatArray, IndexArray, make_unit_to_pixel, transform_to_crop
from ..image_groups import link_copies, merge_groups
from ..images.cropping import ImageArray, ScaledImage
from ..io.files import (
    get_lock_path,
    make_temporary_path,
    read_json,
    remove_stale_temporary_files,
    write_atomically,
    write_json,
)
from ..io.outputs import check_writable, is_overwrite_allowed, is_unmodified_output
from ..labels.duplicates import merge_duplicate_groups
from ..labels.thumbnails import IMAGE_THUMBNAIL_SIZE, extract_face_thumbnails, get_aligned_transforms
from ..metrics import compute_interocular_distances, compute_mean_shape
from ..procrustes import get_reference_shape
from ..runs.migrations import upgrade_cache
from ..schemes import KeypointScheme
from .crops import Crops
from .identity import ATTRIBUTE_KEYS, get_stored_attributes

FORMAT = 2
CROPS_FILE = "crops.npy"
TABLE_FILE = "table.npz"
METADATA_FILE = "cache.json"  # written last, so that it marks the cache as complete
SCHEME_FILE = "scheme.toml"
THUMBNAIL_BATCH_SIZE = 256


@dataclass(frozen=True)
class Cache:
    identity: str  # a hash of the labels, the images, the split and the scheme; "A+B" for concatenated caches
    scheme: KeypointScheme
    faces: Annotations
    is_validation: BoolArray
    crops: list[ImageArray]  # (H, W, 3) slices of the memory map; a mirrored copy shares the crop of its original
    crop_indices: IndexArray
    crop_transforms: FloatArray  # (N, 3, 3) transforms from each face's crop to its own image
    interocular_px: FloatArray
    image_groups: IndexArray  # the faces of one image and of its copies have the same value
    image_thumbnails: ImageArray  # one thumbnail per crop
    released_identity: str = ""  # the space-separated identities of earlier releases; "+" between concatenated caches
    before_nose_only: "Cache | None" = None  # the cache with all points, if recipe.nose_only is set
    backgrounds: "Cache | None" = None  # whole images with face boxes, for crops without a face

    def has_identity(self, identity: str) -> bool:
        """Return True if a run that was started on data with this `identity` may resume on this cache."""
        stored_parts = identity.split("+")
        current_parts = self.identity.split("+")
        if len(stored_parts) != len(current_parts):
            return False
        identity_parts = zip(stored_parts, current_parts, self.released_identity.split("+"), strict=True)
        return all(stored == current or stored in released.split() for stored, current, released in identity_parts)

    def __getitem__(self, selection: BoolArray | IndexArray) -> Self:
        field_names = ("faces", "is_validation", "crop_indices", "crop_transforms", "interocular_px", "image_groups")
        return replace(self, **{name: getattr(self, name)[selection] for name in field_names})

    @cached_property
    def mean_shape(self) -> FloatArray:
        """The mean points of the training faces, as fractions of the box."""
        return compute_mean_shape(self.faces.boxes[~self.is_validation], self.faces.points[~self.is_validation])

    def find_distinct_faces(self, indices: IndexArray) -> IndexArray:
        """Return the indices into `indices` of one face per crop, which excludes mirrored copies."""
        return np.unique(self.crop_indices[indices], return_index=True)[1]

    def get_training_shapes(self, recipe: Recipe) -> FloatArray:
        """Return the (N, P, 2) training points as fractions of the recipe's crop. The mean replaces a missing point."""
        faces = self.faces[~self.is_validation]
        shapes = transform_to_crop(recipe.get_crop_transforms(faces.boxes), faces.points)
        return np.where(np.isnan(shapes), np.nanmean(shapes, axis=0), shapes)

    def get_images(self, indices: IndexArray) -> list[ScaledImage]:
        crops = [self.crops[crop_index] for crop_index in self.crop_indices[indices]]
        crop_to_pixels = make_unit_to_pixel([crop.shape[1::-1] for crop in crops])
        return list(map(ScaledImage, crops, crop_to_pixels @ np.linalg.inv(self.crop_transforms[indices])))


def concatenate_caches(caches: list[Cache]) -> Cache:
    crop_offsets = np.cumsum([0] + [len(cache.crops) for cache in caches])
    group_offsets = np.cumsum([0] + [cache.image_groups.max() + 1 for cache in caches])
    crop_indices = [cache.crop_indices + offset for cache, offset in zip(caches, crop_offsets, strict=False)]
    image_groups = [cache.image_groups + offset for cache, offset in zip(caches, group_offsets, strict=False)]
    return Cache(
        identity="+".join(cache.identity for cache in caches),
        released_identity="+".join(cache.released_identity for cache in caches),
        scheme=caches[0].scheme,
        faces=concatenate_annotations([cache.faces for cache in caches]),
        is_validation=np.concatenate([cache.is_validation for cache in caches]),
        crops=[crop for cache in caches for crop in cache.crops],
        crop_indices=np.concatenate(crop_indices),
        crop_transforms=np.concatenate([cache.crop_transforms for cache in caches]),
        interocular_px=np.concatenate([cache.interocular_px for cache in caches]),
        image_groups=np.concatenate(image_groups),
        image_thumbnails=np.concatenate([cache.image_thumbnails for cache in caches]),
    )


def link_duplicates(cache: Cache) -> Cache:
    """Merge the image groups of concatenated caches that contain copies of one image."""
    indices = cache.find_distinct_faces(np.arange(len(cache.faces)))
    face_thumbnails = None
    if cache.scheme.is_face:
        transforms = get_aligned_transforms(cache.faces, get_reference_shape(cache.faces, cache.scheme))
        index_batches = np.array_split(indices, 1 + len(indices) // THUMBNAIL_BATCH_SIZE)
        face_thumbnails = np.concatenate(
            [extract_face_thumbnails(cache.get_images(batch), transforms[batch]) for batch in index_batches]
        )
    image_thumbnails = cache.image_thumbnails[cache.crop_indices[indices]]
    groups = merge_groups(cache.image_groups, link_copies(cache.faces.files))
    return replace(cache, image_groups=merge_duplicate_groups(groups, indices, image_thumbnails, face_thumbnails))


def read_cache(directory: Path, dataset: str = "ibug") -> Cache:
    """Read the cache in `directory`, or in its subdirectory `dataset`, as in the sample."""
    if not (directory / METADATA_FILE).exists() and (directory / dataset / METADATA_FILE).exists():
        directory /= dataset
    if not (metadata := read_metadata(directory)):
        raise UserError(
            f"{directory}: this directory has no complete prepared data. "
            f"Run `python data_prep.py {dataset} ...` first, or pass its output directory with --data."
        )
    if metadata["format"] > FORMAT:
        raise UserError(
            f"{directory} has format {metadata['format']}, and this version of facepoints reads formats up to "
            f"{FORMAT}. Update facepoints, or run data_prep.py again."
        )
    with np.load(directory / TABLE_FILE) as archive:
        table = dict(archive)
    crops = list(np.asarray(np.load(directory / CROPS_FILE, mmap_mode="r")))
    if read_metadata(directory) != metadata:
        raise UserError(f"data_prep.py is rewriting {directory}. Wait for it to finish, then repeat this command.")
    upgrade_cache(metadata, table, directory, IMAGE_THUMBNAIL_SIZE)

    scheme = KeypointScheme.from_dict(metadata["scheme"])
    if scheme.count and read_scheme_edits(directory) and read_scheme(directory / SCHEME_FILE, scheme) != scheme:
        raise UserError(f"{directory / SCHEME_FILE} was edited. Repeat the data_prep.py command to apply the changes.")
    attributes = {name: table[key] for name, key in ATTRIBUTE_KEYS.items() if key in table}
    faces = Annotations(table["files"].tolist(), table["boxes"], table["points"], **attributes)
    return Cache(
        identity=metadata["identity"],
        released_identity=metadata.get("released_identity", ""),
        scheme=scheme,
        faces=faces,
        is_validation=table["validates"],
        crops=crops,
        crop_indices=table["crop_of"],
        crop_transforms=table["views"],
        interocular_px=compute_interocular_distances(faces.points, faces.boxes, scheme),
        image_groups=table["photos"],
        image_thumbnails=table["fingerprints"],
    )


def read_metadata(directory: Path) -> dict[str, Any]:
    """Return the content of METADATA_FILE, or an empty dictionary unless the cache is complete."""
    with suppress(UserError, OSError, ValueError, EOFError):
        metadata = read_json(directory / METADATA_FILE)
        np.load(directory / CROPS_FILE, mmap_mode="r")
        if _is_metadata(metadata) and zipfile.is_zipfile(directory / TABLE_FILE):
            return metadata
    return {}


def _is_metadata(value: object) -> bool:
    return isinstance(value, dict) and {"format", "identity"} <= value.keys()


def read_scheme_edits(directory: Path) -> bytes | None:
    """Return the content of SCHEME_FILE if the user has edited it."""
    path = directory / SCHEME_FILE
    return path.read_bytes() if path.exists() and not is_unmodified_output(path) else None


def check_cache_directory(directory: Path) -> None:
    """Raise a UserError if `directory` is not writable, or if a user file would be replaced without --overwrite."""
    check_writable(directory)
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(directory / TABLE_FILE) as table:
        if "crop_of.npy" in table.namelist():
            return
    with suppress(OSError, ValueError):
        if _is_metadata(json.loads((directory / METADATA_FILE).read_bytes())):
            return
    for path in (directory / METADATA_FILE, directory / TABLE_FILE, directory / CROPS_FILE):
        if path.exists() and path.stat().st_size and not is_overwrite_allowed():
            raise UserError(f"{path} was not written by facepoints. Pass a different --out, or pass --overwrite.")


@contextmanager
def lock_cache(directory: Path) -> Iterator[Path]:
    """Acquire the write lock of `directory`, blocking until it is free. Yield a temporary path for the crops."""
    lock = FileLock(get_lock_path(directory, "data"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        warn(f"Waiting for {directory}, which is locked by another data_prep.py process.")
        lock.acquire()
    temporary_path = make_temporary_path(directory / CROPS_FILE)
    try:
        check_cache_directory(directory)
        directory.mkdir(parents=True, exist_ok=True)
        remove_stale_temporary_files(directory.absolute())
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)
        lock.release()


def save_cache(
    directory: Path,
    crops: Crops,
    faces: Annotations,
    is_validation: BoolArray,
    image_groups: IndexArray,
    metadata: dict[str, Any],
) -> None:
    table: dict[str, Any] = {
        "files": faces.files,
        "boxes": faces.boxes,
        "points": faces.points,
        "validates": is_validation,
        "photos": image_groups,
        "crop_of": crops.crop_indices,
        "views": crops.crop_transforms,
        "fingerprints": crops.image_thumbnails,
    }
    table |= get_stored_attributes(faces)
    with write_atomically(directory / TABLE_FILE) as temporary_path:
        np.savez(temporary_path, **table)
        (directory / METADATA_FILE).unlink(missing_ok=True)  # the cache is incomplete until both files are replaced
    crops.path.replace(directory / CROPS_FILE)
    write_json(directory / METADATA_FILE, {"format": FORMAT} | metadata, indent=None)
