"""WFLW's list. A row is 98 points, a rectangle as left top right bottom, six attributes, and an image name."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..io.files import read_text
from ..schemes import WFLW
from .records import AnnotationRecord, LabelSource, build_annotations, make_index_names

SIGNATURE = r"(?m)^[ \t]*+([-+.\deE]++[ \t]++){40}"  # a line that starts with 40 numbers
MAX_SIZE_MB = 100
COORDINATE_COUNT = 2 * WFLW.count
ATTRIBUTE_COUNT = 6
VALUE_COUNT = COORDINATE_COUNT + 4 + ATTRIBUTE_COUNT
POINT_NAMES = make_index_names(WFLW.count)


def read_wflw(source: LabelSource) -> Annotations:
    [path] = source.paths
    records = [
        _parse_record(f"{path}, line {line_number}", line)
        for line_number, line in enumerate(map(str.strip, read_text(path, MAX_SIZE_MB).splitlines()), 1)
        if line and not line.startswith("#")
    ]
    # In the published layout, WFLW_images is in the list's directory, its parent or its grandparent.
    candidate_directories = [directory / "WFLW_images" for directory in path.absolute().parents[:3]]
    directory = next(filter(Path.is_dir, candidate_directories), path.parent)
    return build_annotations(records, directory, source.image_directory)


def _parse_record(location: str, line: str) -> AnnotationRecord:
    *fields, image_name = line.split(maxsplit=VALUE_COUNT)
    with suppress(ValueError):
        values = np.array(fields, float).reshape(VALUE_COUNT)
        if set(values[-ATTRIBUTE_COUNT:]) <= {0, 1}:
            points = values[:COORDINATE_COUNT].reshape(-1, 2)
            left, top, right, bottom = values[COORDINATE_COUNT:-ATTRIBUTE_COUNT]
            return AnnotationRecord(location, image_name, POINT_NAMES, points, (left, top, right - left, bottom - top))
    raise UserError(
        f"{location}: a row of WFLW's list must have 98 points, a rectangle, six attributes of 0 or 1, "
        "and an image name. Fix or remove this line."
    )
