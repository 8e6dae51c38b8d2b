"""YOLO pose: labels/NAME.txt for each images/NAME.jpg. A row is a class, and a normalized box and points."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..geometry import FloatArray
from ..images.reading import read_image_sizes
from ..io.files import list_files_recursively, read_text
from .image_paths import match_label_files
from .records import AnnotationRecord, LabelSource, build_annotations, check_categories, make_index_names

MAX_SIZE_MB = 1  # per file
# The first line that is not a comment has an integer and at least four more numbers.
SIGNATURE = r"(?m)\A(?:\s|#.*+)*+\d++(?:\.0*+)?(?:[ \t]++[-+.,\deE]++){4,}+[ \t]*+\r?$"
PREFIX_COLUMN_COUNT = 5  # the class, and the box's center x, center y, width and height
MIN_NORMALIZED_COORDINATE = -1  # a coordinate outside this range is assumed to be in pixels
MAX_NORMALIZED_COORDINATE = 2
CONFIG_SEARCH_DEPTH = 4  # number of a label file's ancestor directories that are searched for data.yaml


class LabelRow(NamedTuple):
    path: Path
    location: str
    class_id: int
    values: FloatArray


def read_yolo(source: LabelSource) -> Annotations:
    rows = [row for path in source.paths for row in _read_rows(path)]
    if not rows:
        raise UserError(
            f"{source.directory}: there are no YOLO label files with points. Pass the data set's directory."
        )
    config = _read_config(rows[0].path)
    point_count, values_per_point = _get_keypoint_shape(config, rows)
    class_ids = sorted({row.class_id for row in rows})
    point_names_by_class = {class_id: _get_point_names(config, class_id, point_count) for class_id in class_ids}
    class_names = [str(_get_class_entry(config, "names", class_id) or class_id) for class_id in class_ids]
    check_categories(source.directory, list(zip(class_names, point_names_by_class.values(), strict=True)))

    image_directory = source.image_directory or _find_dataset_directory(source.directory)
    label_paths = list(dict.fromkeys(row.path for row in rows))
    image_names = match_label_files(label_paths, source.directory, image_directory)
    image_sizes = read_image_sizes([image_directory / image_name for image_name in image_names])
    image_indices = {label_path: index for index, label_path in enumerate(label_paths)}
    records = []
    for row in rows:
        box, points = _parse_row(row, point_count, values_per_point)
        image_name = image_names[image_indices[row.path]]
        image_size = image_sizes[image_indices[row.path]]
        box_px = (box * np.tile(image_size, 2)).tolist()
        point_names = point_names_by_class[row.class_id]
        records.append(AnnotationRecord(row.location, image_name, point_names, points * image_size, box_px))
    return build_annotations(records, image_directory)


def read_yolo_directory(source: LabelSource) -> Annotations:
    """Read the data set in the directory of a data.yaml."""
    paths = [path for path in list_files_recursively(source.directory) if path.suffix.lower() == ".txt"]
    return read_yolo(source._replace(paths=paths))


def _read_rows(path: Path) -> list[LabelRow]:
    """Return the rows of a label file, or [] for an unrelated text file, such as a README or an image list."""
    is_in_labels_directory = "labels" in (path.parent.name, path.parent.parent.name)
    if path.name == "classes.txt" or (not is_in_labels_directory and path.stat().st_size > MAX_SIZE_MB * 1e6):
        return []
    text = read_text(path, MAX_SIZE_MB)
    if not is_in_labels_directory and not re.search(SIGNATURE, text):
        return []
    rows = []
    for line_number, line in enumerate(text.splitlines(), 1):
        if fields := line.partition("#")[0].split():
            location = f"{path}, line {line_number}"
            try:
                rows.append(LabelRow(path, location, int(float(fields[0])), np.array(fields, float)))
            except (ValueError, OverflowError) as error:
                raise UserError(f"{location}: a YOLO row contains only numbers ({error}). Fix this line.") from None
    return rows


def _read_config(label_path: Path) -> dict[str, Any]:
    """Return the content of the nearest YAML file that declares kpt_shape, or {} if there is none."""
    import yaml

    for directory in label_path.absolute().parents[:CONFIG_SEARCH_DEPTH]:
        for path in sorted(directory.glob("[!.]*.y*ml")):
            if path.stat().st_size > MAX_SIZE_MB * 1e6 or b"kpt_shape" not in path.read_bytes():
                continue
            try:
                config = yaml.safe_load(read_text(path, MAX_SIZE_MB))
            except yaml.YAMLError as error:
                raise UserError(f"{path}: invalid YAML: {error}. Fix this file.") from None
            match config:
                case {"kpt_shape": [int(point_count), 2 | 3]} if point_count > 0:
                    return dict(config)
            raise UserError(f"{path}: kpt_shape must be [point count, 2 or 3], as in `kpt_shape: [5, 3]`. Fix it.")
    return {}


def _get_keypoint_shape(config: dict[str, Any], rows: Sequence[LabelRow]) -> tuple[int, int]:
    """Return the point count and the values per point: from `config`, or else inferred from `rows`."""
    if config:
        return config["kpt_shape"][0], int(config["kpt_shape"][1])
    value_count = len(rows[0].values) - PREFIX_COLUMN_COUNT
    if value_count <= 0:
        raise UserError(f"{rows[0].location}: this row has a box and no keypoints. Export the labels as YOLO pose.")
    if value_count % 3 == 0 and all(np.isin(row.values[PREFIX_COLUMN_COUNT + 2 :: 3], (0, 1, 2)).all() for row in rows):
        return value_count // 3, 3
    raise UserError(
        f"{rows[0].location}: the rows have no visibility flags, so they could be keypoints or polygons. "
        "Add a data.yaml to the data set's directory with `kpt_shape: [POINT_COUNT, VALUES_PER_POINT]`."
    )


def _get_class_entry(config: dict[str, Any], key: str, class_id: int) -> Any:
    """Return config[key][class_id] or None. The entries may be a list or a mapping."""
    entries = config.get(key)
    if isinstance(entries, list):
        entries = dict(enumerate(entries))
    return entries.get(class_id) if isinstance(entries, dict) else None


def _get_point_names(config: dict[str, Any], class_id: int, point_count: int) -> tuple[str, ...]:
    point_names = _get_class_entry(config, "kpt_names", class_id)
    is_valid = (
        isinstance(point_names, list)
        and len(point_names) == point_count
        and all(isinstance(name, str) for name in point_names)
    )
    return tuple(point_names) if is_valid else make_index_names(point_count)


def _find_dataset_directory(directory: Path) -> Path:
    """Return the directory that contains images/, if `directory` is its labels/ or labels/SUBSET/."""
    for candidate_directory in (directory.absolute(), directory.absolute().parent):
        if candidate_directory.name == "labels" and (candidate_directory.parent / "images").is_dir():
            return candidate_directory.parent
    return directory


def _parse_row(row: LabelRow, point_count: int, values_per_point: int) -> tuple[FloatArray, FloatArray]:
    """Return the box and the (P, 2) points, normalized by the image size."""
    expected_length = PREFIX_COLUMN_COUNT + point_count * values_per_point
    if len(row.values) != expected_length:
        raise UserError(
            f"{row.location}: expected {expected_length} values (a class, a box and {point_count} points of "
            f"{values_per_point} values), got {len(row.values)}. Fix this line, or kpt_shape in data.yaml."
        )
    box_center, box_size = row.values[1:PREFIX_COLUMN_COUNT].reshape(2, 2)
    keypoints = row.values[PREFIX_COLUMN_COUNT:].reshape(point_count, values_per_point)
    is_missing = keypoints[:, 2] <= 0 if values_per_point == 3 else (keypoints < 0).any(1)  # as Ultralytics reads them
    points = np.where(is_missing[:, None], np.nan, keypoints[:, :2])
    box = np.concatenate([box_center - box_size / 2, box_size])
    coordinates = np.concatenate([box, points.ravel()])
    if ((coordinates < MIN_NORMALIZED_COORDINATE) | (coordinates > MAX_NORMALIZED_COORDINATE)).any():
        raise UserError(
            f"{row.location}: YOLO coordinates must be normalized, got {np.nanmax(abs(coordinates)):g}. "
            "Divide x by the image's width and y by its height."
        )
    return box, points
