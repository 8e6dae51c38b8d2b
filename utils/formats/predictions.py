"""The output of predict.py: a CSV of box-normalized points, or pixel coordinates as JSON or in a label format."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..annotations import Annotations
from ..errors import UserError
from ..geometry import BoolArray, FloatArray, denormalize_points, normalize_points
from ..io.files import write_json
from ..io.outputs import open_output
from ..io.tables import escape_formula_path, parse_numeric_columns, read_table, write_rows
from ..schemes import KeypointScheme
from .coco import write_coco
from .csv_parsing import SUMMARY_ROW_LABELS
from .dlib_xml import write_labels
from .pts import write_pts

if TYPE_CHECKING:
    import pandas as pd

FORMATS_BY_SUFFIX = {".coco.json": "coco", ".json": "json", ".xml": "xml", ".pts": "pts"}
BOX_COLUMNS = ["left", "top", "width", "height"]
# Maps each optional output column to its field of Annotations.
CSV_COLUMNS = {"frame": "frame_indices", "track": "track_ids", "confidence": "confidences"}
JSON_COLUMNS = CSV_COLUMNS | {"pose": "poses", "expected_error": "expected_errors"}
MAX_FILE_SIZE_MB = 500
# Limits on a point's distance from the box center, in box sizes. A small, off-center box yields single-digit
# distances. Pixel coordinates that are misread as normalized yield distances of tens to thousands.
MAX_MEDIAN_CENTER_DISTANCE = 10
MAX_CENTER_DISTANCE = 100


def get_output_format(path: Path) -> str:
    name = path.name.lower()
    return next((format_name for suffix, format_name in FORMATS_BY_SUFFIX.items() if name.endswith(suffix)), "csv")


def write_predictions(
    path: Path,
    faces: Annotations,
    scheme: KeypointScheme | None = None,
    format_name: str | None = None,
    image_paths: Iterable[Path] = (),
) -> None:
    """Write `faces` to `path`. Stale .pts files of `image_paths` are deleted, even for an image without a face."""
    format_name = format_name or get_output_format(path)
    if format_name == "pts":
        write_pts(path, faces, image_paths)
        return
    with open_output(path) as temporary_path:
        match format_name:
            case "coco":
                write_coco(temporary_path, faces, scheme or KeypointScheme(faces.points.shape[1]))
            case "xml":
                write_labels(temporary_path, faces)
            case "json":
                _write_json(temporary_path, faces)
            case _:
                _write_csv(temporary_path, faces)


def _get_coordinate_columns(point_count: int) -> list[str]:
    return [f"{axis}{index}" for index in range(point_count) for axis in "xy"]


def _select_columns(faces: Annotations, fields_by_column: dict[str, str]) -> dict[str, list]:
    """Return the values of each column whose field is set in `faces`."""
    attributes = faces.get_attributes()
    return {
        column: _round_values(attributes[field], 3) for column, field in fields_by_column.items() if field in attributes
    }


def _round_values(values: NDArray, decimal_count: int) -> list:
    """Return nested lists of Python numbers, with None for NaN. A rounded float32 would still print 17 digits."""
    if values.dtype.kind != "f":
        return values.tolist()
    rounded_values = values.astype(float).round(decimal_count)
    return np.where(np.isnan(values), np.array(None), rounded_values).tolist()


def _write_csv(path: Path, faces: Annotations) -> None:
    coordinate_columns = _get_coordinate_columns(faces.points.shape[1])
    normalized_points = normalize_points(faces.boxes, faces.points).reshape(len(faces), len(coordinate_columns))
    coordinates = _round_values(normalized_points, 8)
    has_integer_boxes = not (faces.boxes % 1).any()
    boxes = faces.boxes.astype(int).tolist() if has_integer_boxes else faces.boxes.tolist()
    # The face index lets submit.py detect a row that was deleted or moved in a spreadsheet.
    columns = {"face": list(range(len(faces)))} | _select_columns(faces, CSV_COLUMNS)
    rows = (
        [
            escape_formula_path(image_name),
            *boxes[index],
            *(values[index] for values in columns.values()),
            *coordinates[index],
        ]
        for index, image_name in enumerate(faces.files)
    )
    write_rows(path, ["file", *BOX_COLUMNS, *columns, *coordinate_columns], rows)


def _write_json(path: Path, faces: Annotations) -> None:
    columns = _select_columns(faces, JSON_COLUMNS) | {
        "box": faces.boxes.tolist(),
        "points": _round_values(faces.points, 3),
    }
    records = [
        {"file": image_name} | {name: values[index] for name, values in columns.items()}
        for index, image_name in enumerate(faces.files)
    ]
    write_json(path, records, indent=None)


def read_predictions(path: Path) -> Annotations:
    """Return the faces of a predictions CSV in their original order, with their points in pixels."""
    table = read_table(path, MAX_FILE_SIZE_MB, column_names=["file", *BOX_COLUMNS])
    if "file" not in table or "x0" not in table or table.empty:
        raise UserError(
            f"{path}: there are no rows of file,left,top,width,height,x0,y0,... Pass the CSV from predict.py."
        )
    if len(table) > 1 and str(table["file"].iloc[-1]).lower() in SUMMARY_ROW_LABELS:
        table = table.iloc[:-1]
    if "face" in table:
        table = _sort_by_face_index(path, table)
    point_count = sum(bool(re.fullmatch(r"x\d+", name)) for name in table.columns)
    boxes = parse_numeric_columns(path, table, BOX_COLUMNS)
    coordinates = parse_numeric_columns(path, table, _get_coordinate_columns(point_count))
    normalized_points = coordinates.reshape(-1, point_count, 2)
    _check_rows(path, table, boxes, normalized_points)
    return Annotations(table["file"].astype(str).tolist(), boxes, denormalize_points(boxes, normalized_points))


def _sort_by_face_index(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    face_indices = parse_numeric_columns(path, table, ["face"])[:, 0]
    missing_indices = np.setdiff1d(np.arange(len(face_indices)), face_indices)
    if len(missing_indices):
        raise UserError(
            f"{path}: the row of face {missing_indices[0]} is missing, which would shift all later Ids. "
            "Run predict.py again."
        )
    return table.iloc[np.argsort(face_indices)]


def _check_rows(path: Path, table: pd.DataFrame, boxes: FloatArray, normalized_points: FloatArray) -> None:
    center_distances = abs(normalized_points - 0.5).max((1, 2))
    max_distance = (
        MAX_MEDIAN_CENTER_DISTANCE if np.median(center_distances) > MAX_MEDIAN_CENTER_DISTANCE else MAX_CENTER_DISTANCE
    )

    def reject_rows(is_invalid: BoolArray, message: str) -> None:
        if is_invalid.any():
            row_index = is_invalid.argmax()
            raise UserError(f"{path}, line {table.index[row_index]} ({table['file'].iloc[row_index]}): {message}")

    reject_rows((boxes[:, 2:] <= 0).any(1), "the box has no area. Fix this row.")
    reject_rows(
        center_distances > max_distance,
        "points lie far outside the box. They must be box-normalized, not in pixels. Run predict.py again.",
    )
