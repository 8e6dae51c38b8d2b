"""For each data set: its label reader, its split, and the region that is stored around a face."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..annotations import Annotations, concatenate_annotations
from ..errors import UserError
from ..formats.asf import read_imm
from ..formats.dlib_xml import read_dlib_xml
from ..formats.labels import read_labels
from ..formats.lfw import read_lfw
from ..formats.wider import read_wider
from ..geometry import BoolArray
from ..image_groups import group_by_name
from ..io.files import find_file
from .crops import FACE_CROP, PADDED_IMAGE_CROP, SMALL_FACE_CROP, WHOLE_IMAGE_CROP
from .download import URLS, download_archive
from .prepare import PrepareConfig, prepare_cache, write_cache
from .sample import write_ibug_sample, write_imm_sample, write_lfw_sample, write_wider_sample
from .split import concatenate_splits, split_by_person

# Minimum image counts for custom points. With fewer validation images, the validation error is too noisy.
MIN_IMAGE_COUNT = 5
MIN_VALIDATION_IMAGE_COUNT = 5


class LabelPaths(NamedTuple):
    training: Path
    validation: Path | None = None
    image_directory: Path | None = None  # the base of relative image paths

    def read_splits(self, reader: Callable[[Path, Path | None], Annotations]) -> tuple[Annotations, BoolArray | None]:
        """Return all faces, and their validation mask if there is a validation file."""
        training_faces = reader(self.training, self.image_directory)
        if self.validation is None:
            return training_faces, None
        return concatenate_splits(training_faces, reader(self.validation, self.image_directory))


def download_ibug(cache_directory: Path, url: str | None) -> Path:
    """Return the path of the training XML."""
    download_directory = download_archive([url] if url else URLS["ibug"], cache_directory / "download")
    labels_path = find_file(download_directory, "labels_ibug_300W_train.xml")
    print(f"The images are in {labels_path.parent}. Copy Kaggle's test XML into that directory.")
    return labels_path


def download_imm(cache_directory: Path, url: str | None) -> Path:
    return download_archive([url] if url else URLS["imm"], cache_directory / "download")


def prepare_ibug(cache_directory: Path, paths: LabelPaths, keep_all: bool) -> None:
    if paths.training.is_dir() or paths.training.suffix.lower() in (".json", ".txt", ".pts", ".csv", ".yaml"):
        raise UserError(f"{paths.training} is not an XML file. For labels in other formats, use `data_prep.py points`.")
    faces, is_validation = paths.read_splits(partial(read_dlib_xml, require_all_points=True))
    config = PrepareConfig(
        paths.training, cache_directory, FACE_CROP, is_validation, refit_boxes=True, keep_all=keep_all
    )
    prepare_cache(faces, config)


def prepare_points(cache_directory: Path, paths: LabelPaths, keep_all: bool) -> None:
    faces, is_validation = paths.read_splits(read_labels)
    image_count = len(np.unique(group_by_name(faces.files)))
    if image_count < MIN_IMAGE_COUNT:
        raise UserError(
            f"{paths.training}: at least {MIN_IMAGE_COUNT} labelled images are required, got {image_count} "
            "(the copies of an image count as one). Label more images; about 30 are recommended."
        )
    config = PrepareConfig(
        paths.training,
        cache_directory,
        FACE_CROP,
        is_validation,
        MIN_VALIDATION_IMAGE_COUNT,
        refit_boxes=True,
        keep_all=keep_all,
    )
    prepare_cache(faces, config)


def prepare_lfw(cache_directory: Path, paths: LabelPaths, keep_all: bool = False) -> None:
    faces, is_validation = paths.read_splits(read_lfw)
    prepare_cache(
        faces, PrepareConfig(paths.training, cache_directory, SMALL_FACE_CROP, is_validation, keep_all=keep_all)
    )


def prepare_imm(cache_directory: Path, imm_directory: Path, keep_all: bool = False) -> None:
    faces = read_imm(imm_directory)
    is_validation = split_by_person(faces)
    prepare_cache(
        faces, PrepareConfig(imm_directory, cache_directory, WHOLE_IMAGE_CROP, is_validation, keep_all=keep_all)
    )


def prepare_wider(cache_directory: Path, wider_directory: Path) -> None:
    training_faces = read_wider(find_file(wider_directory, "wider_face_train_bbx_gt.txt"))
    validation_faces = read_wider(find_file(wider_directory, "wider_face_val_bbx_gt.txt"))
    faces = concatenate_annotations([training_faces, validation_faces])
    is_validation = np.arange(len(faces)) >= len(training_faces)
    write_cache(cache_directory, faces, is_validation, PADDED_IMAGE_CROP)


def prepare_sample(cache_directory: Path) -> None:
    labels_path = write_ibug_sample(cache_directory / "ibug")
    prepare_cache(read_labels(labels_path), PrepareConfig(labels_path, cache_directory / "ibug", SMALL_FACE_CROP))
    prepare_imm(cache_directory / "imm", write_imm_sample(cache_directory / "imm"))
    prepare_wider(cache_directory / "wider", write_wider_sample(cache_directory / "wider"))
    prepare_lfw(cache_directory / "lfw", LabelPaths(write_lfw_sample(cache_directory / "lfw")))
