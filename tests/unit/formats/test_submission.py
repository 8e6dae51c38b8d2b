import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from utils.errors import UserError
from utils.formats.submission import parse_submission, read_submission
from utils.io.tables import read_rows, read_table


@given(
    values=st.lists(st.integers(-(10**7), 10**7).map(lambda number: number / 1000), min_size=1, max_size=9),
    delimiter_and_decimal=st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ".")]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    change_case=st.sampled_from([str, str.upper]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    line_terminator=st.sampled_from(["\n", "\r\n", "\r", "\n\n", "\n{}\n"]),
    title=st.sampled_from(["", "Results, final\n\n"]),
)
def test_spreadsheet_dialects_parse_to_equal_values(
    values, delimiter_and_decimal, quoting, change_case, encoding, line_terminator, title
):
    delimiter, decimal = delimiter_and_decimal
    table = pd.DataFrame({"Id": range(len(values)), "Predicted": values})[::-1].rename(columns=change_case)
    text = title + table.to_csv(index=False, sep=delimiter, decimal=decimal, quoting=quoting, lineterminator="\n")
    Path("a.csv").write_text(text.replace("\n", line_terminator.format(delimiter)), encoding, newline="")
    assert read_submission(Path("a.csv"), len(values)) == pytest.approx(values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sep=;\nId;Predicted\n0;12,5\n1;1.300\n", "line 4: predicted is '1.300'"),
        ("Id,Predicted\n0,12,5\n1,13,5\n", "more fields than the header"),
        ("Id,Predicted\n0,1\n1,inf\n", "line 3: predicted is 'inf'"),
        ("Id,Predicted\n0,1\n1,\n", "line 3: predicted is empty"),
        ("Id,Predicted,ID\n0,1,0\n1,2,1\n", "'id' twice"),
        (",Id,Predicted\n0,0,1\n1,1,2\n", "extra index column"),
        ("Id,Predicted\n0,1\n", "it has 1 rows, and the labels have 2"),
        ("Id,Predicted\n1,1\n2,2\n", "start from 1"),
        ("Id,Predicted\n1,1\n1,2\n", "Id 0 is missing, and a different Id is duplicated"),
        ("Id,Predicted\n0.0,1\n1.0,2\n", "7.0 and 007 are not 7"),
        ("", "empty"),
    ],
)
def test_invalid_submission_error_reports_cause(text, message):
    Path("a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_submission(Path("a.csv"), 2)


@pytest.mark.parametrize("prefix", ["image_0001_keypoints_01", "Image_1_keypoint_1"])
def test_ids_in_course_format_raise_specific_error(prefix):
    Path("a.csv").write_text(f"Id,Predicted\n{prefix}_x,1\n{prefix}_y,2\n")
    with pytest.raises(UserError, match=r"image_N_keypoints_N_x.*from 0 to 1\.$"):
        read_submission(Path("a.csv"), 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_read_rows_and_read_table_decode_text_and_skip_titles(encoding):
    Path("a.csv").write_text('Name\nFall 2026, A\n\nName;Email\n"Núñez, José";j@uni.edu\n;\nZoë;NA\n', encoding)
    expected_rows = {5: ["Núñez, José", "j@uni.edu"], 7: ["Zoë", "NA"]}
    assert read_rows(Path("a.csv"), 1, ["name", "email"]) == {4: ["Name", "Email"]} | expected_rows
    assert read_table(Path("a.csv"), 1, str, ["name", "email"]).T.to_dict("list") == expected_rows


@pytest.mark.parametrize(
    "rows",
    [
        "0,1.5\n1,2.25\n",
        '"1","2.25"\r\n"0","1.5e0"\r\n\r\n',
        "0, 1.5\n1 ,2.25",
        "00,1.5\n1,2.25\n",
        "0.0,1.5\n1.0,2.25\n",
        "0,1,5\n1,2,25\n",
        "0,1.5\n1,2,25\n",
        "0,1.5\n1,\n",
        "0,1.5\n1,NA\n",
        "0,1.5\n,2.25\n",
        "0\n1\n",
        "0,1.5\n",
    ],
)
def test_numpy_and_pandas_parsers_return_equal_values_or_errors(rows):
    def parse_rows(use_pandas):
        try:
            content = f"Id,Predicted\n{rows}".encode()
            return parse_submission(content, Path("a.csv"), np.array([b"0", b"1"]), use_pandas).tolist()
        except UserError as error:
            return str(error)

    assert parse_rows(use_pandas=True) == parse_rows(use_pandas=False)
    assert parse_rows(use_pandas=True) == [1.5, 2.25] or parse_rows(use_pandas=True).startswith("a.csv")
