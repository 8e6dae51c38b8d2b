"""The single pass over the images: write a crop around each face to disk, and keep thumbnails for label validation."""

import posixpath
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from tqdm import tqdm

from ..annotations import Annotations
from ..config import CENTER_Y_OFFSET, MAX_SPAN
from ..geometry import BoolArray, FloatArray, IndexArray, get_crop_sizes, get_crop_transforms, make_scale_shift
from ..images.cropping import ImageArray, ScaledImage, Size, extract_crops
from ..images.reading import map_images, read_image_sizes
from ..labels.thumbnails import extract_face_thumbnails, get_aligned_transforms, make_image_thumbnail
from ..procrustes import get_reference_shape
from ..schemes import KeypointScheme

MIRROR_AFFIX = re.compile(r"_mirror$|(?<![^/])flipped_(?!.*/)")  # iBUG's X_mirror and imglab's flipped_X
MIRROR_TOLERANCE_PX = 1


@dataclass(frozen=True)
class CropConfig:
    """The region that is stored around each box; see geometry.get_crop_transforms."""

    size: Size
    span: float = MAX_SPAN
    y_offset: float = CENTER_Y_OFFSET
    square: bool = True
    per_image: bool = False  # one crop for all faces of an image: the image, padded to a square


FACE_CROP = CropConfig((320, 320))
SMALL_FACE_CROP = CropConfig((192, 192))
WHOLE_IMAGE_CROP = CropConfig((320, 240), span=1, y_offset=0, square=False)
PADDED_IMAGE_CROP = CropConfig((512, 512), per_image=True)


class SharedCrop(NamedTuple):
    """A reference from one face to the crop of a different face, its *owner*."""

    owner_index: int
    owner_to_image: FloatArray  # the transform from pixels of the owner's image to pixels of this face's image


@dataclass(frozen=True)
class Crops:
    path: Path

    # One row per face.
    crop_indices: IndexArray
    crop_transforms: FloatArray  # transforms from the crop to the face's image, with a flip for a mirrored copy

    # One row per crop.
    owner_indices: IndexArray  # the index of the face that the crop was extracted for
    image_sizes: FloatArray
    image_thumbnails: ImageArray
    face_thumbnails: ImageArray
    thumbnail_transforms: FloatArray

    def select_faces(self, mask: BoolArray) -> Self:
        return replace(self, crop_indices=self.crop_indices[mask], crop_transforms=self.crop_transforms[mask])


def write_crops(path: Path, faces: Annotations, scheme: KeypointScheme, config: CropConfig) -> Crops:
    """Stream the crops of `faces` into the .npy file at `path`, grouped by image."""
    if config.per_image:
        transforms, shared_crops = _get_per_image_crops(faces)
    else:
        transforms = get_crop_transforms(faces.boxes, config.span, config.y_offset, config.square)
        shared_crops = _find_mirrored_copies(faces, scheme)
    owner_indices = np.setdiff1d(np.arange(len(faces)), list(shared_crops))
    thumbnail_transforms = get_aligned_transforms(faces, get_reference_shape(faces, scheme))

    def crop_image(image: ScaledImage, subset_indices: list[int]) -> tuple[ImageArray, list[tuple]]:
        indices = owner_indices[subset_indices]
        images = [image] * len(indices)
        image_thumbnail = make_image_thumbnail(image)
        face_thumbnails = extract_face_thumbnails(images, thumbnail_transforms[indices])
        records = [
            (index, image.image_size, image_thumbnail, face_thumbnail)
            for index, face_thumbnail in zip(indices, face_thumbnails, strict=True)
        ]
        return extract_crops(images, transforms[indices], config.size), records

    all_records = []
    scales = (config.size / get_crop_sizes(transforms[owner_indices])).max(1)
    npy_header = {"descr": "|u1", "fortran_order": False, "shape": (len(owner_indices), *config.size[::-1], 3)}
    with (
        path.open("wb") as file,
        tqdm(total=len(owner_indices), desc="Cropping", unit="face", disable=None) as progress_bar,
    ):
        np.lib.format.write_array_header_1_0(file, npy_header)
        for crops, records in map_images(faces[owner_indices], scales, crop_image, check_boxes=False):
            file.write(crops.data)
            all_records += records
            progress_bar.update(len(crops))

    written_indices, image_sizes, image_thumbnails, face_thumbnails = map(np.array, zip(*all_records, strict=True))
    crop_indices = np.zeros(len(faces), np.intp)
    crop_indices[written_indices] = np.arange(len(written_indices))
    for index, (owner_index, owner_to_image) in shared_crops.items():
        crop_indices[index] = crop_indices[owner_index]
        transforms[index] = owner_to_image @ transforms[owner_index]
    return Crops(
        path,
        crop_indices,
        transforms,
        written_indices,
        image_sizes,
        image_thumbnails,
        face_thumbnails,
        thumbnail_transforms[written_indices],
    )


def _get_per_image_crops(faces: Annotations) -> tuple[FloatArray, dict[int, SharedCrop]]:
    """Return the crop transforms of the padded images. The first face of each image is the owner."""
    boxes = np.zeros_like(faces.boxes)
    shared_crops: dict[int, SharedCrop] = {}
    indices_by_path = faces.group_indices_by_image()
    for image_size, indices in zip(read_image_sizes(indices_by_path), indices_by_path.values(), strict=True):
        boxes[indices, 2:] = max(image_size)
        shared_crops |= dict.fromkeys(indices[1:], SharedCrop(indices[0], np.eye(3)))
    return get_crop_transforms(boxes), shared_crops


def _find_mirrored_copies(faces: Annotations, scheme: KeypointScheme) -> dict[int, SharedCrop]:
    """Find the faces that are mirrored copies by both file name and labels. Their images are not decoded."""
    indices_by_stem = defaultdict(list)
    for index, image_name in enumerate(faces.files):
        indices_by_stem[posixpath.splitext(image_name)[0]].append(index)
    mirrored_points = faces.points[:, scheme.flip_indices] * [-1, 1]

    shared_crops = {}
    for stem, indices in indices_by_stem.items():
        original_stem = MIRROR_AFFIX.sub("", stem, count=1)
        is_copy = original_stem != stem and not MIRROR_AFFIX.search(original_stem)
        if not (is_copy and (faces.directory / faces.files[indices[0]]).is_file()):
            continue
        for index, original_index in product(indices, indices_by_stem.get(original_stem, [])):
            shifts = faces.points[index] - mirrored_points[original_index]
            shifts = shifts[np.isfinite(shifts[:, 0])]
            if not len(shifts):
                continue
            shift = [statistics.median(shifts[:, 0].tolist()), 0]  # several times faster than np.median
            if abs(shifts - shift).max() <= MIRROR_TOLERANCE_PX:
                shared_crops[index] = SharedCrop(original_index, make_scale_shift([-1, 1], shift))
    return shared_crops
