"""Expand the command line's inputs into a list of images and label files, with directories in chronological order."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError, format_list, warn
from ..formats.labels import has_label_suffix
from ..images.reading import read_exif_times
from ..inference.inputs import VIDEO_SUFFIXES, list_input_files
from ..io.files import get_natural_sort_key, read_json
from ..io.outputs import is_unmodified_output

MAX_SIDECAR_STEM_LENGTH = 46  # Google Takeout truncates longer names
EDIT_SUFFIX_PATTERN = (
    r"-(edited|effects|bearbeitet|modifié|editado|ha editado|modificato|bewerkt|edytowane|redigerad|編集済み)$"
)
DATE_PATTERN = r"(?<!\d)((?:19|20)\d\d)-?(\d\d)-?(\d\d)(?:\D{0,4}(\d\d)[.:-]?(\d\d)[.:-]?(\d\d)|(?!\d))"


class MorphInput(NamedTuple):
    path: Path
    face_number: int | None = None  # the 2 of party.jpg:2; 1 is the largest face


def list_morph_inputs(arguments: list[Path], output_path: Path, sort_by_time: bool) -> list[MorphInput]:
    """Return files in the order of `arguments`, with each directory replaced by its images.

    Arguments such as party.jpg:2 for an image in one of the directories select its faces, at its position there.
    """
    parsed_inputs = list(map(_parse_argument, arguments))
    face_numbers_by_image: dict[Path, list[int | None]] = {}
    for path, face_number in parsed_inputs:
        if face_number:
            face_numbers_by_image.setdefault(path.resolve(), []).append(face_number)
    images_by_directory = {path: _list_images(path, output_path) for path, _ in parsed_inputs if path.is_dir()}
    directory_image_paths = {image.resolve() for images in images_by_directory.values() for image in images}
    inputs = []
    for path, face_number in parsed_inputs:
        is_selection_only = face_number and path.resolve() in directory_image_paths
        is_macos_metadata = path.name.startswith("._")
        if path in images_by_directory:
            images = sort_by_capture_time(images_by_directory[path]) if sort_by_time else images_by_directory[path]
            for image in images:
                inputs += [MorphInput(image, number) for number in face_numbers_by_image.get(image.resolve(), [None])]
        elif path.suffix.lower() in VIDEO_SUFFIXES:
            raise UserError(f"{path}: a video cannot be morphed. Save some of its frames as images, and pass those.")
        elif not is_selection_only and not is_macos_metadata:
            inputs.append(MorphInput(path, face_number))
    if not inputs:
        raise UserError(f"{arguments[0]}: it contains no images. Check the path.")
    return inputs


def _parse_argument(argument: Path) -> MorphInput:
    match = None if argument.exists() else re.fullmatch(r"(.+):(\d+)", str(argument))
    path = Path(match[1]) if match else argument
    if not path.exists():
        raise UserError(f"{path}: no such file or directory. Check the path.")
    if not match:
        return MorphInput(path)
    if int(match[2]) == 0 or path.is_dir() or has_label_suffix(path):
        raise UserError(f"{argument}: expected IMAGE:N with a face number N >= 1, as in party.jpg:2.")
    return MorphInput(path, int(match[2]))


def _list_images(directory: Path, output_path: Path) -> list[Path]:
    """Return the images in `directory`, recursively, except earlier outputs of morph.py and predict.py."""

    def is_generated(path: Path) -> bool:
        has_output_name = path.resolve() == output_path.resolve() or path.stem.endswith(("_faces", "_points"))
        return has_output_name and is_unmodified_output(path)

    return [path for path in list_input_files([directory], include_videos=False) if not is_generated(path)]


def sort_by_capture_time(paths: list[Path]) -> list[Path]:
    """Return `paths` sorted by capture time. Those without one are sorted last, by name."""
    capture_times = {path: read_capture_time(path) for path in paths}
    undated_paths = [path for path in paths if capture_times[path] == math.inf]
    if 0 < len(undated_paths) < len(paths):
        warn(f"These images have no capture time, so they are sorted last:{format_list(undated_paths, max_count=10)}")
    return sorted(paths, key=lambda path: (capture_times[path], get_natural_sort_key(path.as_posix().lower())))


def read_capture_time(path: Path) -> float:
    """Return a Unix timestamp from the EXIF data, a Google Takeout sidecar file or the name; infinity if unknown."""
    for text in read_exif_times(path):
        with suppress(ValueError):
            return datetime.strptime(text[:19], "%Y:%m:%d %H:%M:%S").replace(tzinfo=UTC).timestamp()
    for sidecar_name in _generate_sidecar_names(path):
        with suppress(UserError, OSError, KeyError, TypeError, ValueError):
            return float(read_json(path.with_name(sidecar_name))["photoTakenTime"]["timestamp"])
    if match := re.search(DATE_PATTERN, path.stem):  # WhatsApp images and screenshots have no EXIF time
        with suppress(ValueError):
            return datetime.strptime("".join(match.groups("00")), "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
    return math.inf


def _generate_sidecar_names(path: Path) -> Iterator[str]:
    """Yield NAME.jpg.supplemental-metadata.json, truncated at every length down to NAME.json.

    An edited copy shares the sidecar of its original. The sidecar of a duplicate NAME(1).jpg is NAME.jpg(1).json.
    """
    match = re.search(r"\(\d+\)$", path.stem)
    counter = match[0] if match else ""
    base_stem = path.stem.removesuffix(counter)
    candidates = [(path.stem, ""), (base_stem, counter), (re.sub(EDIT_SUFFIX_PATTERN, "", base_stem), counter)]
    for stem, suffix in dict.fromkeys(candidates):
        full_name = f"{stem}{path.suffix}.supplemental-metadata"
        min_length = min(len(stem), MAX_SIDECAR_STEM_LENGTH)
        for length in range(len(full_name), min_length - 1, -1):
            yield f"{full_name[:length]}{suffix}.json"
