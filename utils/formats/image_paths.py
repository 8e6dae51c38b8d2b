"""Map between the image names in label files and the image files on disk."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from ..annotations import Annotations
from ..errors import UserError, format_list
from ..images.decoders import open_image
from ..images.reading import IMAGE_SUFFIXES, read_image_sizes
from ..io.files import list_files_recursively

type ImageSize = tuple[int, int]  # width, height

MAX_LISTED_FILES = 10


def is_absolute_name(image_name: str) -> bool:
    """Return True if `image_name` is an absolute path on any operating system."""
    return image_name.startswith("/") or (":" in image_name and PureWindowsPath(image_name).is_absolute())


def has_image_suffix(image_name: str) -> bool:
    return PurePath(image_name).suffix.lower() in IMAGE_SUFFIXES


def _is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (before Python 3.14, Path.is_file raises if the name is too long)


def resolve_image_names(image_names: Sequence[str], directory: Path, image_directory: Path | None) -> list[str]:
    """Return `image_names` relative to `image_directory`, or else to `directory`, with forward slashes.

    A path from a different machine is reduced to a subpath that exists: C:/me/faces/a/1.jpg may become a/1.jpg.
    """
    image_names = [image_name.replace("\\", "/") for image_name in image_names]
    base_directory = image_directory or directory
    unique_names = set(image_names)
    absolute_names = set(filter(is_absolute_name, unique_names))
    if not image_directory:
        unresolved_names = {image_name for image_name in absolute_names if not _is_file(image_name)}
    elif any(_is_file(base_directory / image_name) for image_name in unique_names - absolute_names):
        unresolved_names = absolute_names
    else:  # The paths start in an ancestor of image_directory, or in a renamed directory.
        unresolved_names = unique_names
    resolved_names = {
        image_name: _find_existing_subpath(image_name, base_directory) if image_name in unresolved_names else image_name
        for image_name in unique_names
    }
    name_counts = Counter(resolved_names.values())  # a/1.jpg and b/1.jpg must not both become 1.jpg
    return [
        resolved_names[image_name] if name_counts[resolved_names[image_name]] == 1 else image_name
        for image_name in image_names
    ]


def _find_existing_subpath(image_name: str, directory: Path) -> str:
    """Return the longest trailing subpath of `image_name` that exists in `directory`, or else `image_name`."""
    parts = PurePosixPath(image_name).parts
    subpaths = ("/".join(parts[start:]) for start in range(1, len(parts)))
    return next((subpath for subpath in subpaths if _is_file(directory / subpath)), image_name)


class ImageIndex:
    """A recursive index of the images in a directory, for formats that identify an image by its stem."""

    def __init__(self, directory: Path) -> None:
        self.names_by_stem_path: dict[PurePath, str] = {}  # the key is the relative path without its suffix
        self.names_by_stem: dict[str, set[str]] = defaultdict(set)
        self.names_by_directory: dict[str, set[str]] = defaultdict(set)
        for path in list_files_recursively(directory):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                relative_path = path.relative_to(directory)
                self.names_by_stem_path[relative_path.with_suffix("")] = relative_path.as_posix()
        for stem_path, image_name in self.names_by_stem_path.items():
            self.names_by_stem[stem_path.name].add(image_name)
            for directory_name in stem_path.parent.parts:
                self.names_by_directory[directory_name].add(image_name)

    def find_image(self, stem_path: PurePath, directory_names: Iterable[str], is_unique_stem: bool) -> str | None:
        """Return the image at `stem_path`, or else the only one with that stem, or else None.

        If the stem is not unique, like a frame number across clips, the image must be in each of `directory_names`
        that contains any image. So clip1/annot/001 matches clip1/imgs/001.jpg, and never clip2/imgs/001.jpg.
        """
        if stem_path in self.names_by_stem_path:
            return self.names_by_stem_path[stem_path]
        candidate_names = self.names_by_stem.get(stem_path.name, set())
        if len(candidate_names) > 1 or not is_unique_stem:
            directory_contents = [
                self.names_by_directory[name] for name in directory_names if name in self.names_by_directory
            ]
            candidate_names = set.intersection(*sorted([candidate_names, *directory_contents], key=len))
        if len(candidate_names) > 1:
            return self.names_by_stem_path.get(PurePath(stem_path.name))
        return next(iter(candidate_names), None)


def match_label_files(
    label_paths: Sequence[Path], label_directory: Path, image_directory: Path, has_face_suffixes: bool = False
) -> list[str]:
    """Return the image name for each of `label_paths`, relative to `image_directory`.

    With `has_face_suffixes`, NAME_2.pts belongs to the image NAME if there is no image NAME_2.
    """
    image_index = ImageIndex(image_directory)
    stem_counts = Counter(label_path.stem for label_path in set(label_paths))
    label_directory_names = {
        name for label_path in label_paths for name in label_path.relative_to(label_directory).parent.parts
    }

    def find_image(label_path: Path) -> str | None:
        stem_path = label_path.relative_to(label_directory).with_suffix("")
        directory_names = {"images" if name == "labels" else name for name in label_path.parent.parts}
        is_unique_stem = stem_counts[label_path.stem] == 1
        image_name = image_index.find_image(stem_path, directory_names, is_unique_stem)
        image_stem = label_path.stem.rpartition("_")[0]
        if not image_name and has_face_suffixes and image_stem and label_path.stem not in image_index.names_by_stem:
            image_name = image_index.find_image(stem_path.with_name(image_stem), directory_names, is_unique_stem)
        if image_name and (label_path.stem.isdecimal() or not is_unique_stem):  # a frame must match within its own clip
            clip_names = label_directory_names.intersection(PurePosixPath(image_name).parent.parts)
            return image_name if clip_names <= directory_names.union(label_path.parent.parts) else None
        return image_name

    image_names = list(map(find_image, label_paths))
    if unmatched_paths := [
        label_path for label_path, image_name in zip(label_paths, image_names, strict=True) if not image_name
    ]:
        raise UserError(
            f"{image_directory}: there is no image, or more than one, with the name of these label files:"
            f"{format_list(unmatched_paths, MAX_LISTED_FILES)}\n"
            "Move each image to the directory of its label file, or pass the image directory with --images."
        )
    return list(filter(None, image_names))


def search_image_names(image_names: Sequence[str], directory: Path) -> list[str]:
    """Return `image_names` relative to `directory`. A name may lack its suffix or subdirectory.

    A name without a unique match is returned unchanged.
    """
    posix_names = [image_name.replace("\\", "/") for image_name in image_names]
    stem_paths = {
        name: PurePosixPath(name).with_suffix("") if has_image_suffix(name) else PurePosixPath(name)
        for name in set(posix_names)
        if not _is_file(directory / name)
    }
    if not stem_paths:
        return posix_names
    image_index = ImageIndex(directory)
    stem_counts = Counter(path.name for path in stem_paths.values())
    matched_names = {
        name: image_index.find_image(PurePath(path), path.parent.parts, stem_counts[path.name] == 1)
        for name, path in stem_paths.items()
    }
    resolved_names = {name: matched_names.get(name) or name for name in set(posix_names)}
    name_counts = Counter(resolved_names.values())  # two names must not resolve to the same image
    return [resolved_names[name] if name_counts[resolved_names[name]] == 1 else name for name in posix_names]


def parse_image_size(width: Any, height: Any) -> ImageSize | None:
    """Return a declared image size, or None if it is absent or a placeholder such as 0."""
    with suppress(TypeError, ValueError, OverflowError):
        size = (round(float(width)), round(float(height)))
        if min(size) > 1:
            return size
    return None


def find_resized_images(directory: Path, declared_sizes: Mapping[str, ImageSize]) -> dict[str, ImageSize]:
    """Return the actual size of each image that mismatches `declared_sizes` both before and after EXIF rotation."""

    def has_stored_size_mismatch(image_name: str) -> bool:
        # An image that cannot be opened is reported when the pixels are decoded.
        with suppress(UserError), open_image(directory / image_name) as image:
            return image.size != declared_sizes[image_name]
        return False

    image_names = list(filter(has_stored_size_mismatch, declared_sizes))
    actual_sizes = read_image_sizes([directory / image_name for image_name in image_names])
    return {
        image_name: actual_size
        for image_name, actual_size in zip(image_names, actual_sizes, strict=True)
        if tuple(actual_size) != declared_sizes[image_name]
    }


def check_image_sizes(directory: Path, declared_sizes: Mapping[str, ImageSize]) -> None:
    """Reject images that mismatch `declared_sizes`. Labels are not rescaled, since the image may be cropped."""
    mismatch_lines = [
        "{}: labelled at {}x{}, now {}x{}".format(image_name, *declared_sizes[image_name], *actual_size)
        for image_name, actual_size in find_resized_images(directory, declared_sizes).items()
    ]
    if mismatch_lines:
        raise UserError(
            f"{directory}: the size of these images differs from the size in their labels:"
            f"{format_list(mismatch_lines, MAX_LISTED_FILES)}\nThey were resized, cropped or rotated after labelling. "
            "Pass the originals with --images, or undo the change. If the points are valid, fix the declared size."
        )


def make_relative_name(path: PurePath, directory: PurePath) -> str:
    """Return `path` relative to `directory`, both absolute. If their Windows drives differ, return `path`."""
    with suppress(ValueError):
        return path.relative_to(directory, walk_up=True).as_posix()
    return path.as_posix()


def get_relative_image_names(faces: Annotations, directory: Path) -> list[str]:
    """Return the image name of each of `faces`, relative to `directory`."""
    directory = directory.resolve()
    relative_names = {
        image_name: make_relative_name((faces.directory / image_name).resolve(), directory)
        for image_name in set(faces.files)
    }
    return [relative_names[image_name] for image_name in faces.files]


def strip_common_directory(paths: Sequence[PurePath]) -> list[PurePath]:
    """Return absolute `paths` relative to their common directory. If drives differ, each maps to a directory."""
    parent_directories = {path.parent for path in paths}
    for directory in paths[0].parents if paths else ():
        if all(parent.is_relative_to(directory) for parent in parent_directories):
            return [path.relative_to(directory) for path in paths]
    return [PurePath(re.sub(r"\W+", "_", path.drive).strip("_"), *path.parts[1:]) for path in paths]


def map_paths_into_directory(directory: Path, paths: Iterable[Path]) -> dict[Path, Path]:
    """Return a path in `directory` for each of `paths`, which keeps the subdirectories that distinguish them."""
    paths = list(paths)
    relative_paths = strip_common_directory([Path(os.path.normpath(path.absolute())) for path in paths])
    return {path: directory / relative_path for path, relative_path in zip(paths, relative_paths, strict=True)}
