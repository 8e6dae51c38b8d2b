from pathlib import Path

import pytest

from utils.errors import UserError
from utils.io.tables import parse_numeric_columns, parse_table


@pytest.mark.parametrize(
    "row", ["img_1,2.jpg;10.5", "img_1,2;10.5", "img_1,2.jpg;10,5", 'a.jpg;"10,5"\r\n', "a.jpg;1,05E+01\n"]
)
def test_decimal_separator_is_detected_from_numbers_only(row):
    path = Path("table.csv")
    table = parse_table(f"file;x\n{row}", path)
    assert parse_numeric_columns(path, table, ["x"]).tolist() == [[10.5]]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("file,x,x\na,1,2\n", "'x' twice"), ("Title\n\nfile,x\na,1\nb,2,3\n", "in line 5")],
)
def test_malformed_table_error_names_column_or_line(text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_table(text, Path("table.csv"), column_names=["file", "x"])
