"""Rows and numbers of a label CSV, which may have no header or several header rows."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..geometry import FloatArray
from ..io.files import decode_text
from ..io.tables import DECIMAL_COMMA_TRANSLATION, has_decimal_commas
from .image_paths import has_image_suffix

MAX_CSV_SIZE_MB = 100
DELIMITER_SAMPLE_LENGTH = 65_536  # number of leading characters used to detect the delimiter
MIN_COLUMN_COUNT = 2  # the x and y columns; the header of the image name column may be empty
SUMMARY_ROW_LABELS = {"total", "totals", "sum", "average"}  # labels of a spreadsheet's summary row
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "none", "null"}
NUMBER_PATTERN = re.compile(r"[-+]?(\d++[.,]?\d*+|[.,]\d++)(e[-+]?\d+)?", re.IGNORECASE)


class CsvRow(NamedTuple):
    location: str
    cells: list[str]


class CsvFile(NamedTuple):
    rows: list[CsvRow]  # all rows have the same cell count
    has_decimal_commas: bool

    def parse_numbers(self, rows: Sequence[CsvRow], columns: Sequence[int]) -> FloatArray:
        """Return the (rows, columns) values, with NaN for an empty cell."""
        translation = DECIMAL_COMMA_TRANSLATION if self.has_decimal_commas else None
        values = np.empty((len(rows), len(columns)))
        for row_index, row in enumerate(rows):
            cells = [row.cells[column] for column in columns]
            number_texts = [cell.translate(translation) for cell in cells] if translation else cells
            try:
                values[row_index] = list(map(float, number_texts))
            except ValueError:
                values[row_index] = [
                    _parse_cell(row, column, text) for column, text in zip(columns, number_texts, strict=True)
                ]
        return values


def _parse_cell(row: CsvRow, column: int, text: str) -> float:
    try:
        return np.nan if text.lower() in MISSING_VALUES else float(text)
    except ValueError:
        raise UserError(
            f"{row.location}, column {column + 1}: expected a coordinate, got {row.cells[column][:40]!r}. "
            "Write a decimal number, or leave the cell empty for a missing point."
        ) from None


def read_csv_file(path: Path) -> CsvFile:
    """Return the table without title rows, a final summary row, and empty rows and columns."""
    text = decode_text(path.read_bytes(), path)
    delimiter = _detect_delimiter(text[:DELIMITER_SAMPLE_LENGTH])
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows: list[CsvRow] = []
    try:
        for raw_cells in reader:
            cells = list(map(str.strip, raw_cells))
            nonempty_cell_count = len(cells) - cells.count("")
            is_title = not rows and nonempty_cell_count < MIN_COLUMN_COUNT
            is_comment = nonempty_cell_count == 1 and cells[0].startswith("# ")
            if nonempty_cell_count and not is_title and not is_comment:
                rows.append(CsvRow(f"{path}, line {reader.line_num}", cells))
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: invalid CSV ({error}). Fix this line.") from None
    if rows and _has_summary_row(rows):
        rows.pop()
    if not rows:
        raise UserError(f"{path}: there is no row with a file name and coordinates. Export the labels again.")
    return CsvFile(_drop_empty_columns(rows), has_decimal_commas(text, delimiter))


def _has_summary_row(rows: list[CsvRow]) -> bool:
    """Return True if the only text in the last row is in SUMMARY_ROW_LABELS, as its first cell or as its image name."""
    cells = {column: cell.lower() for column, cell in enumerate(rows[-1].cells) if cell.lower() not in MISSING_VALUES}
    text_columns = [column for column, cell in cells.items() if not NUMBER_PATTERN.fullmatch(cell)]
    if len(text_columns) != 1:
        return False
    [label_column] = text_columns
    previous_cells = rows[-2].cells if len(rows) > 1 else []
    is_image_column = label_column < len(previous_cells) and has_image_suffix(previous_cells[label_column])
    return cells[label_column] in SUMMARY_ROW_LABELS and (label_column == min(cells) or is_image_column)


def _detect_delimiter(sample: str) -> str:
    delimiter = max("\t;", key=sample.count)
    non_decimal_comma_count = len(re.findall(r"(?<!\d),|,(?!\d)", sample))
    # A cell has at most one decimal comma, so the delimiter is at least half as frequent as the commas.
    return delimiter if sample.count(delimiter) > max(non_decimal_comma_count, sample.count(",") / 2) else ","


def _drop_empty_columns(rows: list[CsvRow]) -> list[CsvRow]:
    """Drop the columns that are empty in every row, except adjacent interior columns, which may be a missing point."""
    nonempty_columns = sorted({column for row in rows for column, cell in enumerate(row.cells) if cell})
    column_count = nonempty_columns[-1] + 1
    spacer_columns = {
        left_column + 1 for left_column, right_column in pairwise(nonempty_columns) if right_column - left_column == 2
    }
    selected_columns = [column for column in range(nonempty_columns[0], column_count) if column not in spacer_columns]
    for row in rows:
        if len(row.cells) < column_count:
            raise UserError(
                f"{row.location}: this row has {len(row.cells)} cells, expected {column_count}. "
                "Every row must have the same columns, with empty cells for a missing point."
            )
        row.cells[:] = [row.cells[column] for column in selected_columns]
    return rows
