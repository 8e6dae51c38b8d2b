"""The registry of label formats, and `read_labels`, which detects the format of a file or a directory."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..annotations import Annotations
from ..errors import UserError, format_list
from ..geometry import make_square_boxes
from ..images.reading import read_whole_image_boxes
from ..io.files import MAX_JSON_SIZE_MB, check_file_size, list_files_recursively
from . import asf, coco, cvat, deeplabcut, dlib_xml, keypoint_csv, labelme, lfw, pts, wflw, yolo
from .csv_parsing import MAX_CSV_SIZE_MB
from .image_paths import MAX_LISTED_FILES
from .records import LabelSource

SIGNATURE_BYTES = 65_536  # number of leading bytes that detect_format reads


class LabelFormat(NamedTuple):
    name: str
    file_pattern: str  # a glob for the lower-case file name
    signature: str  # a regular expression that matches in the first SIGNATURE_BYTES of the file
    reader: Callable[[LabelSource], Annotations]
    max_size_mb: int  # size limit per file
    precedence: int  # in a directory with several formats, the format with the lowest value is read
    is_multi_file: bool = False  # a data set consists of multiple files of this format


def _read_dlib_source(source: LabelSource) -> Annotations:
    return dlib_xml.read_dlib_xml(source.paths[0], source.image_directory, source.keep_ignored)


def _read_lfw_source(source: LabelSource) -> Annotations:
    return lfw.read_lfw(source.paths[0], source.image_directory)


DLIB_XML = LabelFormat("dlib XML", "*.xml", dlib_xml.SIGNATURE, _read_dlib_source, dlib_xml.MAX_SIZE_MB, 1)
# detect_format returns the first format whose file_pattern and signature match.
FORMATS = [
    LabelFormat("LabelMe JSON", "*.json", labelme.SIGNATURE, labelme.read_labelme, MAX_JSON_SIZE_MB, 0, True),
    LabelFormat(".pts", "*.pts", "", pts.read_pts, pts.MAX_SIZE_MB, 0, True),
    LabelFormat(".asf", "*.asf", "", asf.read_asf, asf.MAX_SIZE_MB, 0, True),
    LabelFormat("COCO keypoints", "*.json", coco.SIGNATURE, coco.read_coco, MAX_JSON_SIZE_MB, 1),
    LabelFormat("CVAT XML", "*.xml", cvat.SIGNATURE, cvat.read_cvat, cvat.MAX_SIZE_MB, 1),
    DLIB_XML,
    LabelFormat("YOLO pose", "*.txt", yolo.SIGNATURE, yolo.read_yolo, yolo.MAX_SIZE_MB, 3, True),
    LabelFormat("YOLO pose", "*.y*ml", "kpt_shape", yolo.read_yolo_directory, yolo.MAX_SIZE_MB, 4),
    LabelFormat("WFLW list", "*.txt", wflw.SIGNATURE, wflw.read_wflw, wflw.MAX_SIZE_MB, 2),
    LabelFormat("LFW list", "*.txt", lfw.SIGNATURE, _read_lfw_source, lfw.MAX_SIZE_MB, 2),
    LabelFormat("DeepLabCut CSV", "*.csv", deeplabcut.SIGNATURE, deeplabcut.read_deeplabcut, MAX_CSV_SIZE_MB, 3, True),
    LabelFormat("keypoint CSV", "*.[ct]sv", keypoint_csv.SIGNATURE, keypoint_csv.read_keypoint_csv, MAX_CSV_SIZE_MB, 5),
]
FORMAT_NAMES = ", ".join(dict.fromkeys(label_format.name for label_format in FORMATS))


def read_labels(path: Path, image_directory: Path | None = None, keep_ignored: bool = False) -> Annotations:
    """Return the faces of a label file or directory. `image_directory` is the base of the image paths.

    Faces that are flagged as ignored, or have no point, are omitted unless `keep_ignored`. A missing box is computed
    from the points, and marked in `is_box_from_points`.
    """
    if not path.is_dir():
        return read_label_files([path], image_directory, keep_ignored)
    label_format, paths = _select_label_files(path)
    return _read_source(label_format, LabelSource(paths, path, image_directory, keep_ignored))


def read_label_files(
    paths: Sequence[Path], image_directory: Path | None = None, keep_ignored: bool = False
) -> Annotations:
    """Like `read_labels`, for one file, or for files of one multi-file format in one directory, in the given order."""
    size_limits_mb = [candidate.max_size_mb for candidate in _get_candidate_formats(paths[0]) or FORMATS]
    check_file_size(paths[0], max(size_limits_mb))
    label_format = detect_format(paths[0])
    if not label_format:
        cause = "unknown label format" if paths[0].stat().st_size else "the file is empty"
        raise UserError(f"{paths[0]}: {cause}. The supported formats are: {FORMAT_NAMES}.")
    return _read_source(label_format, LabelSource(paths, paths[0].parent, image_directory, keep_ignored))


def has_label_suffix(path: Path) -> bool:
    return bool(_get_candidate_formats(path))


def detect_format(path: Path) -> LabelFormat | None:
    with path.open("rb") as stream:
        header_bytes = stream.read(SIGNATURE_BYTES)
    # Signatures are ASCII. Dropping non-ASCII and NUL bytes lets them match in any encoding, also after a BOM.
    text = header_bytes.decode("ascii", "ignore").replace("\0", "").replace("\r", "\n")
    return next((candidate for candidate in _get_candidate_formats(path) if re.search(candidate.signature, text)), None)


def _get_candidate_formats(path: Path) -> list[LabelFormat]:
    return [label_format for label_format in FORMATS if fnmatch(path.name.lower(), label_format.file_pattern)]


def _select_label_files(directory: Path) -> tuple[LabelFormat, list[Path]]:
    """Return the format and the paths of the label files in `directory` and its subdirectories."""
    paths = list(filter(has_label_suffix, list_files_recursively(directory)))
    formats_by_path = {
        path: label_format for path in filter(Path.is_file, paths) if (label_format := detect_format(path))
    }
    if not formats_by_path:
        raise UserError(f"{directory}: this directory has no label files. The supported formats are: {FORMAT_NAMES}.")
    selected_format = min(formats_by_path.values(), key=lambda label_format: label_format.precedence)
    candidate_paths = [
        path for path in formats_by_path if formats_by_path[path].precedence == selected_format.precedence
    ]
    if conflicting_paths := [path for path in candidate_paths if formats_by_path[path] != selected_format]:
        raise UserError(
            f"{directory} contains both {selected_format.name} ({candidate_paths[0].name}) and "
            f"{formats_by_path[conflicting_paths[0]].name} ({conflicting_paths[0].name}). "
            "Keep one label format in it, or pass one file."
        )
    if not selected_format.is_multi_file:
        if len(candidate_paths) > 1:
            raise UserError(
                f"{directory} contains several label files. Pass one:{format_list(candidate_paths, MAX_LISTED_FILES)}"
            )
        return selected_format, candidate_paths
    # A corrupt file has no signature. It is passed to the reader, which reports it or skips it as unrelated.
    matching_paths = [path for path in paths if fnmatch(path.name.lower(), selected_format.file_pattern)]
    return selected_format, [
        path for path in matching_paths if formats_by_path.get(path, selected_format) == selected_format
    ]


def _read_source(label_format: LabelFormat, source: LabelSource) -> Annotations:
    for path in source.paths:
        check_file_size(path, label_format.max_size_mb)
    faces = label_format.reader(source)
    is_labelled = np.isfinite(faces.points).any((1, 2))
    if not is_labelled.any():
        raise UserError(f"{source.paths[0]}: every point is missing. Pass labels with keypoints.")
    return _fill_missing_boxes(faces if source.keep_ignored else faces[is_labelled])


def _fill_missing_boxes(faces: Annotations) -> Annotations:
    """Replace a missing box by the bounding square of the points, or by the full image if the points coincide."""
    is_box_missing = np.isnan(faces.boxes.sum(1)) | (faces.boxes[:, 2:].min(1) <= 0)
    if not is_box_missing.any():
        return faces
    top_left = np.fmin.reduce(faces.points, axis=1)
    bottom_right = np.fmax.reduce(faces.points, axis=1)
    square_boxes = make_square_boxes((top_left + bottom_right) / 2, (bottom_right - top_left).max(1))
    boxes = np.where(is_box_missing[:, None], square_boxes, faces.boxes)
    degenerate_indices = np.flatnonzero(is_box_missing & ~(boxes[:, 2] > 0))
    if len(degenerate_indices):
        boxes[degenerate_indices] = read_whole_image_boxes(
            [faces.directory / faces.files[index] for index in degenerate_indices]
        )
    return replace(faces, boxes=boxes, is_box_from_points=is_box_missing)
