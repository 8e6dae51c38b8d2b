"""Kaggle's CSVs: a submission is Id,Predicted and a solution is Id,Predicted,Usage.

For faces of 68 points, Id = face * 136 + point * 2 + (0 for x, 1 for y). Values are in pixels.
"""

import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..geometry import BoolArray, FloatArray
from ..io.files import check_file_size
from ..io.tables import decode_text, parse_numeric_columns, parse_table, read_table, write_rows

KAGGLE_ROW_COUNT = 137_088
MAX_FILE_SIZE_MB = 100
DECIMAL_PLACES = 4
PUBLIC = "Public"
PRIVATE = "Private"
IGNORED = "Ignored"
STANDARD_HEADER_PATTERN = re.compile(rb'(\xef\xbb\xbf)?"?id"?,"?predicted"?\r?\n\S', re.IGNORECASE)
COURSE_ID_PATTERN = re.compile(r"image_?\d+_keypoints?_?\d+_[xy]", re.IGNORECASE)  # the course's Id format

IdArray = NDArray[np.bytes_]  # Kaggle compares Ids as text


class NotASubmissionError(UserError):
    """The CSV's header is not Id,Predicted, so the file is not intended as a submission."""


class Solution(NamedTuple):
    ids: IdArray
    values: FloatArray  # NaN where the row is ignored
    usages: NDArray[np.str_] | None


def make_sequential_ids(row_count: int) -> IdArray:
    return np.arange(row_count).astype(f"S{len(str(row_count))}")


def write_submission(path: Path, points_px: FloatArray) -> None:
    write_rows(path, ["Id", "Predicted"], enumerate(points_px.ravel().astype(float).round(DECIMAL_PLACES).tolist()))


def write_solution(path: Path, points_px: FloatArray, is_public: BoolArray) -> None:
    """Write (N, P, 2) `points_px` with the (N,) mask `is_public`. NaN is written as 0: Kaggle requires a number."""
    usages = np.where(np.isnan(points_px), IGNORED, np.where(is_public, PUBLIC, PRIVATE)[:, None, None])
    values = np.nan_to_num(points_px).ravel().round(DECIMAL_PLACES)
    rows = zip(range(len(values)), values.tolist(), usages.ravel().tolist(), strict=True)
    write_rows(path, ["Id", "Predicted", "Usage"], rows)


def read_submission(path: Path, row_count: int) -> FloatArray:
    """Return the values in the order of their Ids, which must be 0 to row_count - 1."""
    check_file_size(path, MAX_FILE_SIZE_MB)
    return parse_submission(path.read_bytes(), path, make_sequential_ids(row_count))


def parse_submission(content: bytes, path: Path, expected_ids: IdArray, use_pandas: bool = False) -> FloatArray:
    """Return the values in the order of `expected_ids`, each of which must occur once.

    pandas parses up to four times as fast as NumPy, but its import takes as long as parsing several files with NumPy.
    """
    id_dtype = f"S{expected_ids.itemsize + 30}"  # Truncation to this width cannot make an invalid Id valid.
    ids, values = _parse_standard_csv(content, id_dtype, use_pandas) or _parse_spreadsheet_csv(content, path, id_dtype)
    if len(values) != len(expected_ids):
        raise UserError(
            f"{path}: it has {len(values):,} rows, and the labels have {len(expected_ids):,}. "
            "Predict every face of the XML."
        )
    if np.array_equal(ids, expected_ids):
        return values
    ids = np.strings.strip(ids)
    id_order = np.argsort(ids)
    expected_order = np.argsort(expected_ids)
    if not np.array_equal(ids[id_order], expected_ids[expected_order]):
        raise UserError(f"{path}: {_describe_id_error(ids, expected_ids)}")
    return values[id_order[np.argsort(expected_order)]]


def _parse_standard_csv(content: bytes, id_dtype: str, use_pandas: bool) -> tuple[IdArray, FloatArray] | None:
    """Return the Ids and values of `content`, or None unless it is a comma-separated file with finite values."""
    if not STANDARD_HEADER_PATTERN.match(content):
        return None
    stream = io.BytesIO(content)
    try:
        if use_pandas:
            import pandas as pd

            table = pd.read_csv(stream, header=None, skiprows=1, dtype={0: id_dtype, 1: float}, encoding="latin-1")
            ids, values = (np.asarray(column) for _, column in table.items())
        else:
            dtype = [("id", id_dtype), ("value", float)]
            ids, values = np.loadtxt(
                stream, dtype, delimiter=",", skiprows=1, unpack=True, ndmin=1, encoding="latin-1", quotechar='"'
            )
    except ValueError:
        return None
    return (np.asarray(ids, id_dtype), values.copy()) if np.isfinite(values).all() else None


def _parse_spreadsheet_csv(content: bytes, path: Path, id_dtype: str) -> tuple[IdArray, FloatArray]:
    table = parse_table(decode_text(content, path), path, str, ["id", "predicted"])
    column_names = list(table.columns)
    if column_names[1:] == ["id", "predicted"]:
        raise UserError(f"{path}: it has an extra index column before Id. Write it with to_csv(..., index=False).")
    if sorted(column_names) != ["id", "predicted"]:
        raise NotASubmissionError(f"{path}: the header is {','.join(column_names)[:60]!r}. It must be Id,Predicted.")
    ids = np.array([text.encode() for text in table["id"].fillna("")], id_dtype)
    return ids, parse_numeric_columns(path, table, ["predicted"])[:, 0]


def _describe_id_error(ids: IdArray, expected_ids: IdArray) -> str:
    missing_ids = expected_ids[~np.isin(expected_ids, ids)]
    unknown_ids = ids[~np.isin(ids, expected_ids)]
    missing_id = missing_ids[0].decode()
    if not len(unknown_ids):
        return f"Id {missing_id} is missing, and a different Id is duplicated. Write each Id once."
    unknown_id = unknown_ids[0].decode(errors="replace")
    if missing_ids.tolist() == [b"0"] and unknown_id == str(len(ids)):
        return "the Ids start from 1. They must start from 0."
    if COURSE_ID_PATTERN.fullmatch(unknown_id) and missing_id.isdecimal():
        return (
            f"the Ids have the format image_N_keypoints_N_x, as in {unknown_id!r}. The course uses that format "
            f"only to specify the row order. Keep the order, and number the Ids from 0 to {len(ids) - 1}."
        )
    is_number = re.fullmatch(r"[\d.e+]+", unknown_id)
    hint = ", so 7.0 and 007 are not 7." if is_number else ". Copy them from the sample submission."
    return f"Id {missing_id} is missing, and {unknown_id!r} is not in the labels. Kaggle compares Ids as text{hint}"


def read_solution(path: Path) -> Solution:
    """Return the rows sorted by Id if all Ids are integers, and otherwise in the order of the file."""
    table = read_table(path, MAX_FILE_SIZE_MB, str, ["id", "predicted", "usage"])
    remaining_columns = [name for name in table if name not in ("id", "usage")]  # e.g. Expected or Target
    value_columns = ["predicted"] if "predicted" in table else remaining_columns
    if "id" not in table or len(value_columns) != 1 or table.empty:
        raise UserError(f"{path}: there are no rows of Id,Predicted,Usage. Pass Kaggle's solution file, or an XML.")
    table = table.assign(id=table["id"].str.strip())
    is_invalid_id = table["id"].isna() | table["id"].duplicated()
    if is_invalid_id.any():
        raise UserError(f"{path}, line {is_invalid_id.idxmax()}: the Id is empty or duplicated. Write each Id once.")
    if table["id"].str.fullmatch(r"\d{1,15}").all():
        table = table.sort_values("id", key=lambda ids: ids.astype(np.int64))

    usages = None
    is_scored = np.ones(len(table), bool)
    if "usage" in table:
        usage_column = table["usage"].str.strip().str.capitalize().str.removesuffix("test")  # as in PublicTest
        is_invalid_usage = ~usage_column.isin([PUBLIC, PRIVATE, IGNORED])
        if is_invalid_usage.any():
            line_number = is_invalid_usage.idxmax()
            actual_usage = table["usage"].fillna("")[line_number]
            raise UserError(
                f"{path}, line {line_number}: Usage must be Public, Private or Ignored, got {actual_usage!r}."
            )
        usages = usage_column.to_numpy(str)
        is_scored = usages != IGNORED
    if not is_scored.any():
        raise UserError(f"{path}: every row is Ignored, so nothing can be scored. Mark some as Public or Private.")
    values = np.full(len(table), np.nan)
    values[is_scored] = parse_numeric_columns(path, table[is_scored], value_columns)[:, 0]
    return Solution(np.strings.encode(table["id"].to_numpy(str)), values, usages)
