"""ASF, the format of the IMM database: NN-Vs.asf beside NN-Vs.jpg, with points normalized by the image size."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..geometry import FloatArray
from ..images.reading import read_image_sizes, read_whole_image_boxes
from ..io.files import list_files_recursively, read_text, write_bytes
from .image_paths import has_image_suffix, match_label_files
from .records import AnnotationRecord, LabelSource, build_annotations, check_point_counts, make_index_names

MAX_SIZE_MB = 1
MIN_COLUMN_COUNT = 7
MIN_NORMALIZED_COORDINATE = -1  # a coordinate outside this range is assumed to be in pixels
MAX_NORMALIZED_COORDINATE = 2


def read_asf(source: LabelSource) -> Annotations:
    image_directory = source.image_directory or source.directory
    image_names = match_label_files(source.paths, source.directory, image_directory, has_face_suffixes=True)
    image_sizes = read_image_sizes([image_directory / image_name for image_name in image_names])
    records = []
    for path, image_name, image_size in zip(source.paths, image_names, image_sizes, strict=True):
        points = read_asf_points(path) * image_size
        records.append(AnnotationRecord(str(path), image_name, make_index_names(len(points)), points))
    check_point_counts(records, "Fix or remove this file.")
    return build_annotations(records, image_directory)


def read_imm(directory: Path) -> Annotations:
    """Return the labelled faces in `directory` and its subdirectories, with person IDs and full-image boxes."""
    remedy = "Pass the unpacked IMM directory, or no directory to download it."
    if not directory.is_dir():
        raise UserError(f"{directory}: no such directory. {remedy}")
    asf_paths = [path for path in list_files_recursively(directory) if path.suffix.lower() == ".asf"]
    if not asf_paths:
        raise UserError(f"{directory}: this directory has no .asf files. {remedy}")
    faces = read_asf(LabelSource(asf_paths, directory))
    boxes = read_whole_image_boxes([directory / image_name for image_name in faces.files])
    return replace(faces, boxes=boxes, person_ids=np.array([_parse_person_id(path) for path in asf_paths]))


def read_asf_points(path: Path) -> FloatArray:
    """Return the (P, 2) points, normalized by the image size."""
    lines = [line.partition("#")[0].split() for line in read_text(path, MAX_SIZE_MB).splitlines()]
    rows = [(line_number, fields) for line_number, fields in enumerate(lines, 1) if fields]
    count_text = rows[0][1][0] if rows else ""
    if not re.fullmatch(r"0*[1-9]\d{0,8}", count_text):
        raise UserError(f"{path}: an ASF file must start with its point count, got {count_text[:40]!r}. Replace it.")
    point_count = int(count_text)
    points: list[tuple[float, float]] = []
    for line_number, fields in rows[1:]:
        if has_image_suffix(fields[-1]) or (len(points) == point_count and len(fields) < MIN_COLUMN_COUNT):
            break
        points.append(_parse_point(f"{path}, line {line_number}", fields))
    if len(points) != point_count:
        raise UserError(
            f"{path}: the file declares {point_count} points and contains {len(points)}. Copy the file again."
        )
    return np.array(points)


def write_asf(path: Path, normalized_points: FloatArray, image_name: str) -> None:
    rows = [f"0\t0\t{x:.8f}\t{y:.8f}\t{index}\t{index}\t{index}" for index, (x, y) in enumerate(normalized_points)]
    lines = ["# number of model points", str(len(rows)), "# model points", *rows, "# host image", image_name, ""]
    write_bytes(path, "\n".join(lines).encode())


def _parse_point(location: str, fields: list[str]) -> tuple[float, float]:
    with suppress(ValueError):
        x, y = map(float, fields[2:4])
        if len(fields) >= MIN_COLUMN_COUNT and all(
            MIN_NORMALIZED_COORDINATE < value < MAX_NORMALIZED_COORDINATE for value in (x, y)
        ):
            return x, y
    raise UserError(
        f"{location}: a point must have 7 or 10 columns, with normalized x and y in columns 3 and 4. Fix this line."
    )


def _parse_person_id(path: Path) -> int:
    if not (match := re.match(r"\d+", path.name)):
        raise UserError(f"{path}: the name must start with the person ID, as in 07-1m.asf. Rename it.")
    return int(match[0])
