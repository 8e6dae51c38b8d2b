"""WIDER FACE's *_bbx_gt.txt: a file name, a face count, and then x y w h and six flags for each face."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..io.files import read_text

MAX_SIZE_MB = 100
IMAGE_LINE_PATTERN = re.compile(r".*\.[A-Za-z]\w+")
NUMBER_LINE_PATTERN = re.compile(r"\d+|(-?\d+(\.\d+)?\s+){9}\d+")
INVALID_FLAG_COLUMN = 7


class ImageEntry(NamedTuple):
    line_number: int
    image_name: str
    rows: list[list[float]]  # the face count, and then one row per face


def read_wider(path: Path) -> Annotations:
    """Return the boxes with a positive area. This also skips the row of zeros that follows a count of 0."""
    image_names = []
    rows = []
    for entry in _read_entries(path):
        declared_counts = [row[0] for row in entry.rows if len(row) == 1]
        box_rows = [row for row in entry.rows if len(row) > 1]
        has_placeholder_row = declared_counts == [0] and len(box_rows) == 1
        if declared_counts != [len(box_rows)] and not has_placeholder_row:
            raise UserError(
                f"{path}, line {entry.line_number}: the face count of {entry.image_name} differs from "
                f"its {len(box_rows)} boxes. Fix this entry."
            )
        valid_rows = [row for row in box_rows if min(row[2:4]) > 0]
        image_names += [entry.image_name] * len(valid_rows)
        rows += valid_rows
    if not rows:
        raise UserError(f"{path}: the file lists no face. Pass WIDER FACE's original file.")
    table = np.array(rows)
    image_directory = path.parent.parent / ("WIDER_val" if "_val_" in path.name else "WIDER_train") / "images"
    is_invalid = table[:, INVALID_FLAG_COLUMN] != 0
    return Annotations(
        image_names, table[:, :4], np.zeros((len(image_names), 0, 2)), image_directory, is_invalid=is_invalid
    )


def _read_entries(path: Path) -> list[ImageEntry]:
    entries: list[ImageEntry] = []
    for line_number, line in enumerate(read_text(path, MAX_SIZE_MB).splitlines(), 1):
        text = line.partition("#")[0].strip()
        if IMAGE_LINE_PATTERN.fullmatch(text):
            entries.append(ImageEntry(line_number, text.replace("\\", "/"), []))
        elif entries and NUMBER_LINE_PATTERN.fullmatch(text):
            entries[-1].rows.append([float(field) for field in text.split()])
        elif text:
            raise UserError(
                f"{path}, line {line_number}: expected an image name, a face count or ten numbers, got {text[:40]!r}. "
                "Fix this line."
            )
    return entries
