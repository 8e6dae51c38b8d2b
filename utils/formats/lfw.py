"""Dantone's lfw_ffd_ann.txt. A row is an image name, a box, a pose, the point count 10, and box-relative points."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..io.files import read_text
from ..schemes import LFW
from .image_paths import resolve_image_names

SIGNATURE = r"\.[A-Za-z]\w{0,4}([ \t]++[-+.\deE]++){6}"  # a file name followed by numbers
MAX_SIZE_MB = 100
POSES = ("left profile", "left", "front", "right", "right profile")  # the pose classes -2 to 2
POSE_COLUMN = 4
POINT_COUNT_COLUMN = 5
VALUE_COUNT = POINT_COUNT_COLUMN + 1 + 2 * LFW.count


def read_lfw(path: Path, image_directory: Path | None = None) -> Annotations:
    """Return the faces in `path`. `image_directory` is the base of the image paths, by default `path.parent`."""
    image_names = []
    rows = []
    for line_number, line in enumerate(read_text(path, MAX_SIZE_MB).splitlines(), 1):
        text = line.partition("#")[0].strip()
        if re.search(r"\d", text):  # one of the publisher's header lines has no #
            image_name, *fields = text.rsplit(maxsplit=VALUE_COUNT)
            image_names.append(image_name)
            rows.append(_parse_values(f"{path}, line {line_number}", fields))
    if not rows:
        raise UserError(f"{path}: the file lists no face. Pass LFW's lfw_ffd_ann.txt.")
    table = np.array(rows)
    boxes = table[:, :4]
    points = boxes[:, None, :2] + table[:, POINT_COUNT_COLUMN + 1 :].reshape(-1, LFW.count, 2)
    image_names = resolve_image_names(image_names, path.parent, image_directory)
    return Annotations(
        image_names, boxes, points, image_directory or path.parent, pose_classes=table[:, POSE_COLUMN].astype(int)
    )


def _parse_values(location: str, fields: list[str]) -> list[float]:
    with suppress(ValueError):
        values = list(map(float, fields))
        is_complete = len(values) == VALUE_COUNT and np.isfinite(values).all()
        if is_complete and values[POINT_COUNT_COLUMN] == LFW.count and values[POSE_COLUMN] in range(-2, 3):
            if min(values[2:4]) <= 0:
                raise UserError(f"{location}: the box has no area. Fix or remove this line.")
            return values
    raise UserError(
        f"{location}: a row of LFW's list must have an image name, a box of 4 numbers, a pose from -2 to 2, "
        "the point count 10 and 20 coordinates. Fix or remove this line."
    )
