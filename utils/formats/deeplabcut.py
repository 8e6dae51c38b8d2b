"""DeepLabCut's labeled-data/VIDEO/CollectedData_SCORER.csv: header rows, and then one row per image."""

from collections import defaultdict
from itertools import takewhile
from pathlib import Path, PurePosixPath

from ..annotations import Annotations
from ..errors import UserError
from .csv_parsing import read_csv_file
from .records import AnnotationRecord, LabelSource, build_annotations, normalize_point_name

SIGNATURE = r'(?im)^[ ",;]{0,9}bodyparts\b'
HEADER_NAMES = ("scorer", "individuals", "bodyparts", "coords")
SCENE_INDIVIDUAL = "single"  # in a multi-animal project, the individual for points that belong to no animal


def read_deeplabcut(source: LabelSource) -> Annotations:
    # A project also contains the model's predictions and merged copies of the labels, in the same format.
    labels_paths = [path for path in source.paths if path.name.startswith("CollectedData")] or source.paths
    labels_paths = [path for path in labels_paths if path.parent.parent.name == "labeled-data"] or labels_paths
    records = [record for path in labels_paths for record in _read_records(path, source)]
    return build_annotations(records, source.directory, source.image_directory)


def _read_records(path: Path, source: LabelSource) -> list[AnnotationRecord]:
    table = read_csv_file(path)
    header_rows = list(takewhile(lambda row: row.cells[0].lower() in HEADER_NAMES, table.rows))
    headers_by_name = {row.cells[0].lower(): row.cells for row in header_rows}
    rows = table.rows[len(header_rows) :]
    columns_by_individual = _identify_columns(path, headers_by_name)
    path_column_count = next(column for column, axis in enumerate(headers_by_name["coords"]) if axis in ("x", "y"))
    image_names = [_resolve_image_name(path, row.cells[:path_column_count], source) for row in rows]

    records = []
    for point_columns in columns_by_individual:
        coordinate_columns = [columns_by_axis[axis] for columns_by_axis in point_columns.values() for axis in "xy"]
        point_names = tuple(point_columns)
        points = table.parse_numbers(rows, coordinate_columns).reshape(len(rows), len(point_names), 2)
        records += [
            AnnotationRecord(row.location, image_name, point_names, face_points)
            for row, image_name, face_points in zip(rows, image_names, points, strict=True)
        ]
    return records


def _identify_columns(path: Path, headers_by_name: dict[str, list[str]]) -> list[dict[str, dict[str, int]]]:
    """Return, for each individual, the columns "x" and "y" of each body part."""
    header_error = UserError(
        f"{path}: expected the header rows `bodyparts` and `coords`, with one x and one y for each body part. "
        "Export the labels from DeepLabCut again."
    )
    if not headers_by_name.keys() >= {"bodyparts", "coords"}:
        raise header_error
    columns_by_individual: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for column, axis in enumerate(headers_by_name["coords"]):
        individual = headers_by_name["individuals"][column] if "individuals" in headers_by_name else ""
        if axis in ("x", "y") and individual != SCENE_INDIVIDUAL:
            columns_by_axis = columns_by_individual[individual][
                normalize_point_name(headers_by_name["bodyparts"][column])
            ]
            if columns_by_axis.setdefault(axis, column) != column:
                raise header_error
    if not columns_by_individual or any(
        len(columns_by_axis) != 2
        for body_parts in columns_by_individual.values()
        for columns_by_axis in body_parts.values()
    ):
        raise header_error
    return list(columns_by_individual.values())


def _resolve_image_name(labels_path: Path, path_cells: list[str], source: LabelSource) -> str:
    """Return the image name from the 1 or 3 project-relative `path_cells`. Prefer a sibling of `labels_path`."""
    image_name = "/".join(path_cells).replace("\\", "/")
    sibling_path = labels_path.parent / PurePosixPath(image_name).name
    if not source.image_directory and sibling_path.is_file():
        return sibling_path.relative_to(source.directory).as_posix()
    return image_name
