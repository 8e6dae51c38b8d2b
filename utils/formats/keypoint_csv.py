"""A CSV with one row per face: an image name and x, y pairs in pixels, as Udacity and MUCT publish them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..geometry import FloatArray
from .csv_parsing import MISSING_VALUES, NUMBER_PATTERN, CsvFile, CsvRow, read_csv_file
from .image_paths import has_image_suffix, parse_image_size, search_image_names
from .records import (
    MISSING_COORDINATE,
    NO_BOX,
    AnnotationRecord,
    LabelSource,
    build_annotations,
    make_index_names,
    normalize_point_name,
)

SIGNATURE = r'\d["\s]{0,9}[,;\t]["\s]{0,9}-?\d'  # two numbers in adjacent cells

# Header names are compared in lower case, without separators and without a prefix such as "bbox_".
IMAGE_HEADER_PATTERN = re.compile(r"(image|img|file|photo)?(file|name|filename|path|id)?")
SIZE_BOX_HEADERS = [("left", "top", "width", "height"), ("x", "y", "width", "height"), ("x", "y", "w", "h")]
CORNER_BOX_HEADERS = [("xmin", "ymin", "xmax", "ymax"), ("left", "top", "right", "bottom"), ("x1", "y1", "x2", "y2")]
IMAGE_SIZE_HEADERS = [("imagewidth", "imageheight"), ("imgwidth", "imgheight"), ("width", "height")]
POINT_HEADER_PATTERNS = [  # nose_x, nose (x), nose_x_px, x_nose, x07
    re.compile(
        r"(?P<name>.+?)[_ .-]?[(\[]?(?P<field>x|y|v|vis|visible|visibility)[)\]]?([_ ]\(?(px|pixels)\)?)?",
        re.IGNORECASE,
    ),
    re.compile(r"(?P<field>x|y|visibility|visible|vis|v)[_ .-]?(?P<name>.+)", re.IGNORECASE),
]
# MUCT lists mirrored faces, and omits their images.
MUCT_MIRRORED_NAME_PATTERN = re.compile(r"ir\d{3}[a-z]{2}-[a-z]{2}")
MAX_LEADING_COLUMN_COUNT = 2  # columns before the image name, in a file without a header
MIN_MEDIAN_COORDINATE_PX = 2  # a smaller median indicates normalized coordinates
MAX_NEGATIVE_FRACTION = 0.25  # a larger fraction of negative coordinates indicates a non-top-left origin


class ColumnIndices(NamedTuple):
    """The column indices of each field of a face."""

    image_name: int
    point_names: tuple[str, ...]
    coordinates: list[int]  # x and y of each point
    visibilities: dict[int, int]  # maps a point index to its visibility column
    box: list[int]  # the 4 box columns, or []
    has_box_corners: bool  # the box is left, top, right, bottom
    image_size: list[int]  # the width and height columns, or []


def read_keypoint_csv(source: LabelSource) -> Annotations:
    [path] = source.paths
    table = read_csv_file(path)
    header = table.rows[0].cells if _is_header(table.rows[0].cells) else []
    rows = table.rows[1:] if header else table.rows
    if not rows:
        raise UserError(f"{path}: the file has a header and no faces. Export the labels again.")
    columns = _identify_columns(path, header, rows[0].cells)
    points = _parse_points(path, table, rows, columns)
    boxes = table.parse_numbers(rows, columns.box) if columns.box else np.tile(NO_BOX, (len(rows), 1))
    if columns.has_box_corners:
        boxes[:, 2:] -= boxes[:, :2]

    if unnamed_row := next((row for row in rows if not row.cells[columns.image_name]), None):
        raise UserError(
            f"{unnamed_row.location}, column {columns.image_name + 1}: the image name is empty. Fix this line."
        )
    directory = source.image_directory or source.directory
    image_names = search_image_names([row.cells[columns.image_name] for row in rows], directory)
    records = []
    for row, image_name, face_points, box in zip(rows, image_names, points, boxes.tolist(), strict=True):
        image_size = (
            parse_image_size(*(row.cells[column] for column in columns.image_size)) if columns.image_size else None
        )
        if not MUCT_MIRRORED_NAME_PATTERN.fullmatch(image_name):
            records.append(
                AnnotationRecord(row.location, image_name, columns.point_names, face_points, box, image_size)
            )
    return build_annotations(records, directory)


def _is_header(cells: list[str]) -> bool:
    """Return True if `cells[1:]` are mostly non-numeric, or are consecutive column indices as pandas writes them."""
    if any(map(has_image_suffix, cells)):
        return False
    numbers = [float(cell.replace(",", ".")) for cell in cells[1:] if NUMBER_PATTERN.fullmatch(cell)]
    text_cell_count = sum(cell.lower() not in MISSING_VALUES for cell in cells[1:]) - len(numbers)
    is_range = any(numbers == list(range(start, start + len(numbers))) for start in (0, 1))
    return text_cell_count > len(numbers) or is_range


def _identify_columns(path: Path, header: list[str], first_row: list[str]) -> ColumnIndices:
    header_keys = [re.sub(r"^(face_?)?b?box|^face(?=_[xywh])|[\W_]", "", name.lower()) for name in header]
    image_column = _find_image_column(header_keys, first_row)
    unassigned_columns = {key: column for column, key in enumerate(header_keys) if column != image_column}

    def pop_columns(header_groups: Sequence[tuple[str, ...]]) -> list[int]:
        header_names = next((group for group in header_groups if unassigned_columns.keys() >= set(group)), ())
        return [unassigned_columns.pop(name) for name in header_names]

    # x1, y1, x2, y2 are points if the numbering continues, or if there are no other points.
    has_numbered_points = not {"x0", "x3"}.isdisjoint(header_keys) or len(_group_point_columns(header)) <= 2
    box_columns = pop_columns(SIZE_BOX_HEADERS)
    corner_columns = (
        [] if box_columns else pop_columns(CORNER_BOX_HEADERS[:-1] if has_numbered_points else CORNER_BOX_HEADERS)
    )
    image_size_columns = pop_columns(IMAGE_SIZE_HEADERS)
    used_columns = {image_column, *box_columns, *corner_columns, *image_size_columns}

    point_header = ["" if column in used_columns else name for column, name in enumerate(header)]
    columns_by_point = _group_point_columns(point_header)
    if columns_by_point:
        _check_unpaired_columns(path, header, columns_by_point, used_columns)
        coordinate_columns = [point_columns[axis] for point_columns in columns_by_point.values() for axis in "xy"]
    else:
        coordinate_columns = [
            column for column in range(image_column + 1, len(first_row)) if column not in used_columns
        ]
        if header:  # among numbered columns, a named one such as `age` is not a coordinate
            coordinate_columns = [
                column for column in coordinate_columns if NUMBER_PATTERN.fullmatch(header[column])
            ] or coordinate_columns
    if not coordinate_columns or len(coordinate_columns) % 2:
        raise UserError(
            f"{path}: expected x, y pairs after the image name in column {image_column + 1}, "
            f"got {len(coordinate_columns)} columns. Remove the other columns, "
            "or add a header with names such as nose_x and nose_y."
        )
    if not header and image_column > MAX_LEADING_COLUMN_COUNT:
        raise UserError(
            f"{path}: there is no header, and {image_column} columns precede the image name. Write one row per face, "
            "with the image name and then x, y pairs, or add a header with names such as nose_x and nose_y."
        )
    point_names = tuple(map(normalize_point_name, columns_by_point)) or make_index_names(len(coordinate_columns) // 2)
    visibility_columns = {
        index: point_columns["v"]
        for index, point_columns in enumerate(columns_by_point.values())
        if "v" in point_columns
    }
    return ColumnIndices(
        image_column,
        point_names,
        coordinate_columns,
        visibility_columns,
        box_columns or corner_columns,
        bool(corner_columns),
        image_size_columns,
    )


def _find_image_column(header_keys: list[str], first_row: list[str]) -> int:
    """Return the image name column. Prefer an image suffix, then a header such as `name`, then non-numeric text."""
    header_columns = [column for column, key in enumerate(header_keys) if key and IMAGE_HEADER_PATTERN.fullmatch(key)]
    candidate_columns = [
        *(column for column, cell in enumerate(first_row) if has_image_suffix(cell)),
        *sorted(header_columns, key=lambda column: header_keys[column] == "id"),
        *(column for column, cell in enumerate(first_row[:2]) if cell and not NUMBER_PATTERN.fullmatch(cell)),
    ]
    return candidate_columns[0] if candidate_columns else 0


def _group_point_columns(header: list[str]) -> dict[str, dict[str, int]]:
    """Return the columns "x", "y" and optionally "v" of each point name, in the order of `header`."""
    columns_by_name: dict[str, dict[str, int]] = defaultdict(dict)
    for column, column_name in enumerate(header):
        for pattern in POINT_HEADER_PATTERNS:
            if match := pattern.fullmatch(column_name):
                columns_by_name[match["name"]].setdefault(match["field"][0].lower(), column)
    return {
        name: point_columns for name, point_columns in columns_by_name.items() if point_columns.keys() >= {"x", "y"}
    }


def _check_unpaired_columns(
    path: Path, header: list[str], columns_by_point: dict[str, dict[str, int]], used_columns: set[int]
) -> None:
    """Reject an x or y column without its counterpart, since its point would be dropped."""
    used_columns = used_columns | {
        column for point_columns in columns_by_point.values() for column in point_columns.values()
    }
    for column, column_name in enumerate(header):
        if column not in used_columns and re.search(r"^[xy][\d_ .-]|[\d_ .-][xy]$", column_name, re.IGNORECASE):
            raise UserError(
                f"{path}, column {column + 1}: `{column_name}` is duplicated, or has no matching x or y column. "
                "Each point needs one x and one y column."
            )


def _parse_points(path: Path, table: CsvFile, rows: list[CsvRow], columns: ColumnIndices) -> FloatArray:
    points = table.parse_numbers(rows, columns.coordinates).reshape(len(rows), -1, 2)
    visibilities = table.parse_numbers(rows, list(columns.visibilities.values()))
    for point_index, is_invisible in zip(columns.visibilities, visibilities.T == 0, strict=True):
        points[is_invisible, point_index] = np.nan
    valid_coordinates = points[np.isfinite(points) & (points != 0) & (points != MISSING_COORDINATE)]
    if valid_coordinates.size and np.median(abs(valid_coordinates)) < MIN_MEDIAN_COORDINATE_PX:
        raise UserError(
            f"{path}: the coordinates are normalized, and labels must be in pixels. "
            "To use the output of predict.py as labels, write it with --out FILE.coco.json."
        )
    if valid_coordinates.size and np.mean(valid_coordinates < 0) > MAX_NEGATIVE_FRACTION:
        raise UserError(
            f"{path}: {np.mean(valid_coordinates < 0):.0%} of the coordinates are negative, "
            "and 0,0 must be the top left pixel. For MUCT, pass muct76-opencv.csv."
        )
    return points
