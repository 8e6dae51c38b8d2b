"""CSV tables, including Excel's variants: Windows encodings, semicolons with decimal commas, and title rows."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import UserError
from ..geometry import FloatArray
from .files import check_file_size, decode_text, write_atomically

if TYPE_CHECKING:  # importing pandas takes 0.2 s, so only the functions that parse with it import it
    import pandas as pd

DELIMITERS = ",;\t"
MAX_TITLE_LINES = 50  # number of leading lines searched for the header
MAX_SNIFFED_CHARACTERS = 1_000
# A cell that is a number with a decimal comma, unlike img_1,2.jpg.
DECIMAL_COMMA_PATTERN = re.compile(
    r'(?<![^;\t\r\n])[ "]*+[-+]?\d*+,\d++(e[-+]?\d++)?[ "]*+(?![^;\t\r\n])', re.IGNORECASE
)
# With decimal commas, 1.300 may mean 1300. Swapping "," and "." makes it an error, not 1.3.
DECIMAL_COMMA_TRANSLATION = str.maketrans(",.", ".,")
FORMULA_PREFIXES = ("=", "+", "-", "@")


def normalize_column_name(name: str) -> str:
    return " ".join(name.strip().strip('"').lower().split())


def find_header(text: str, column_names: Collection[str] = ()) -> tuple[int, str]:
    """Return the index of the header line, and its delimiter.

    The header is the first line that contains the most `column_names`, so preceding title rows are skipped.
    """
    match_counts_by_line = {}
    lines = list(islice(io.StringIO(text, newline=""), MAX_TITLE_LINES))
    for line_index, line in enumerate(lines):
        cell_names = {normalize_column_name(cell) for cell in re.split(f"[{DELIMITERS}]", line)} - {""}
        if cell_names and not line.startswith("sep="):  # Excel's delimiter hint
            match_counts_by_line[line_index] = len(cell_names.intersection(column_names))
    header_index = max(match_counts_by_line, key=match_counts_by_line.__getitem__, default=0)
    header_line = lines[header_index] if lines else ""
    try:
        return header_index, csv.Sniffer().sniff(header_line[:MAX_SNIFFED_CHARACTERS], DELIMITERS).delimiter
    except csv.Error:  # the header has a single column
        return header_index, ","


def has_decimal_commas(text: str, delimiter: str) -> bool:
    return delimiter != "," and "," in text and DECIMAL_COMMA_PATTERN.search(text) is not None


def read_rows(path: Path, limit_mb: int, column_names: Collection[str] = ()) -> dict[int, list[str]]:
    """Return the stripped cells of the header and of each later row that is not empty, by line number."""
    check_file_size(path, limit_mb)
    text = decode_text(path.read_bytes(), path)
    header_index, delimiter = find_header(text, column_names)
    lines = islice(io.StringIO(text, newline=""), header_index, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    try:
        for cells in reader:
            rows[header_index + reader.line_num] = [cell.strip() for cell in cells]
    except csv.Error as error:
        raise UserError(
            f"{path}, line {header_index + reader.line_num}: {error}. Fix the quotes in or before this line."
        ) from None
    return {line_number: cells for line_number, cells in rows.items() if any(cells)}


def read_table(
    path: Path, limit_mb: int, dtype: type[str] | None = None, column_names: Collection[str] = ()
) -> pd.DataFrame:
    check_file_size(path, limit_mb)
    return parse_table(decode_text(path.read_bytes(), path), path, dtype, column_names)


def parse_table(
    text: str, path: Path, dtype: type[str] | None = None, column_names: Collection[str] = ()
) -> pd.DataFrame:
    """Return a table with lower-case column names and no empty rows, whose index is the line number.

    With dtype=str every cell is a string. `column_names` are expected lower-case names, which locate the header.
    """
    import pandas as pd

    header_index, delimiter = find_header(text, column_names)
    body = "".join(islice(io.StringIO(text, newline=""), header_index, None))
    decimal = "," if has_decimal_commas(body, delimiter) else "."
    read_options: dict[str, Any] = {
        "sep": delimiter,
        "decimal": decimal,
        "skip_blank_lines": False,
        "low_memory": False,
    }
    if dtype is str:
        read_options |= {"dtype": str, "keep_default_na": False, "na_values": [""]}  # "NA" and "Nan" are valid text
    try:
        # Blank lines replace the title rows, so that pandas reports the line numbers of the file.
        content = io.BytesIO(b"\n" * header_index + body.encode())
        table = pd.read_csv(content, skiprows=header_index, skipinitialspace=True, **read_options)
    except pd.errors.EmptyDataError:
        raise UserError(f"{path}: the file is empty. Write it again.") from None
    except pd.errors.ParserError as error:
        raise UserError(
            f"{path}: the rows have different field counts ({str(error).strip()}). Fix that line."
        ) from None
    if not table.index.equals(pd.RangeIndex(len(table))):  # pandas made the extra first field the index
        raise UserError(
            f"{path}: the rows have more fields than the header. Remove the index column or the decimal commas."
        )
    table.columns = table.columns.map(normalize_column_name)
    header_names = table.columns.str.removesuffix(".1")  # pandas renames a repeated x to x.1
    if header_names.has_duplicates:
        duplicate_name = header_names[header_names.duplicated()][0]
        raise UserError(f"{path}: the header has {duplicate_name!r} twice. Remove one.")
    table.index += header_index + 2  # convert to 1-based line numbers
    table.attrs["decimal"] = decimal
    is_empty = table.isna()
    is_padding_column = is_empty.all() & table.columns.str.startswith("unnamed:")
    return table.loc[~is_empty.all(axis=1), ~is_padding_column]


def parse_numeric_columns(path: Path, table: pd.DataFrame, columns: list[str]) -> FloatArray:
    """Return the (rows, columns) values, or raise a UserError for the first cell that is not a finite number."""
    import pandas as pd

    if missing_columns := [name for name in columns if name not in table]:
        raise UserError(f"{path}: the column {missing_columns[0]} is missing. Add it to the header.")
    translation = DECIMAL_COMMA_TRANSLATION if table.attrs["decimal"] == "," else {}

    def parse_column(column: pd.Series) -> FloatArray:
        if column.dtype.kind not in "iuf":
            column = pd.to_numeric(column.astype(str).str.translate(translation), errors="coerce")
        return column.to_numpy(float)

    values = np.stack([parse_column(table[name]) for name in columns], axis=1)
    if not np.isfinite(values).all():
        row_index, column_index = np.argwhere(~np.isfinite(values))[0]
        cell = table[columns[column_index]].iloc[row_index]
        value_description = "empty or NaN" if pd.isna(cell) else repr(str(cell)[:40])
        location = f"{path}, line {table.index[row_index]}"
        raise UserError(f"{location}: {columns[column_index]} is {value_description}. It must be a finite number.")
    return values


def escape_formula_path(file_name: str) -> str:
    """Return an equivalent path that a spreadsheet does not evaluate as a formula."""
    return f"./{file_name}" if file_name.lstrip().startswith(FORMULA_PREFIXES) else file_name


def escape_formula_text(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text


def write_rows(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a UTF-8 CSV. None is an empty cell."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
