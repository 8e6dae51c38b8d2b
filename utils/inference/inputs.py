"""Expand the paths on the command line to XML files, images and videos."""

from enum import Enum, auto
from pathlib import Path

from ..errors import UserError, warn
from ..images.reading import IMAGE_SUFFIXES, is_animated
from ..io.files import list_files_recursively
from ..io.outputs import is_unmodified_output

VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".ogv", ".3gp", ".3g2",
    ".mts", ".m2ts", ".ts",
}  # fmt: skip
UNSUPPORTED_SUFFIXES = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".jxl", ".psd"}


class InputKind(Enum):
    XML = auto()
    IMAGE = auto()
    VIDEO = auto()


def get_input_kind(path: Path) -> InputKind:
    if path.suffix.lower() == ".xml":
        return InputKind.XML
    return InputKind.VIDEO if path.suffix.lower() in VIDEO_SUFFIXES or is_animated(path) else InputKind.IMAGE


def list_input_files(
    inputs: list[Path], include_videos: bool = True, drawing_directory: Path | None = None
) -> list[Path]:
    """Replace each directory by the images and videos in its tree, sorted. Skip outputs in `drawing_directory`."""
    file_paths = []
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path}: no such file or directory. Check the path.")
        if path.is_dir():
            file_paths += _list_directory(path, include_videos, drawing_directory)
        elif not path.name.startswith("._"):  # a macOS metadata file, which a pattern such as *.jpg may match
            file_paths.append(path)
    if inputs and not file_paths:
        raise UserError(f"{inputs[0]}: this is a macOS metadata file, not an image. Use the name without `._`.")
    return file_paths


def _list_directory(directory: Path, include_videos: bool, drawing_directory: Path | None) -> list[Path]:
    def is_drawing(path: Path) -> bool:
        if not drawing_directory or "_points" not in path.stem:
            return False
        return path.parent.resolve() == drawing_directory.resolve() and is_unmodified_output(path)

    all_paths = list_files_recursively(directory)
    suffixes = IMAGE_SUFFIXES | (VIDEO_SUFFIXES if include_videos else set())
    input_paths = [path for path in all_paths if path.suffix.lower() in suffixes and not is_drawing(path)]
    stems = {path.with_suffix("") for path in input_paths}  # cameras save a JPEG beside each raw file
    unsupported_paths = [path for path in all_paths if path.suffix.lower() in UNSUPPORTED_SUFFIXES]
    if skipped_paths := [path for path in unsupported_paths if path.with_suffix("") not in stems]:
        warn(
            f"{skipped_paths[0]}: this format cannot be read, so {len(skipped_paths)} such files are skipped. "
            "Save them as JPEG."
        )
    if not input_paths:
        expected_kinds = "images or videos" if include_videos else "images"
        raise UserError(f"{directory}: this directory has no {expected_kinds}. Check the path.")
    return input_paths
