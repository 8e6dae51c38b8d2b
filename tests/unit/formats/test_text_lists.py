from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from utils.errors import UserError
from utils.formats.asf import read_asf_points, read_imm
from utils.formats.lfw import read_lfw
from utils.formats.wider import read_wider

TEXT_STYLES = st.tuples(
    st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from([" ", "\t", " \t "]), st.sampled_from(["utf-8", "utf-8-sig"])
)


def write_lines(path, lines, text_style=("\n", " ", "utf-8")):
    """Write `lines` to `path`, with each | replaced by the field separator of `text_style`."""
    newline, separator, encoding = text_style
    Path(path).write_text(newline.join(line.replace("|", separator) for line in lines), encoding, newline="")
    return Path(path)


@given(TEXT_STYLES, st.sampled_from(["", "|0.00|0.00|0.00"]))
def test_read_asf_points_accepts_any_text_style(text_style, extra_columns):
    rows = [f"0|4|0.25|0.5|0|0|1{extra_columns}", "", f"0|4|0.75|0.125|1|0|1{extra_columns}|"]
    lines = ["# AAM", "", "2", "#", *rows, "# host", "01-1m.bmp"]
    assert read_asf_points(write_lines("a.asf", lines, text_style)).tolist() == [[0.25, 0.5], [0.75, 0.125]]


def test_read_imm_scales_points_to_pixels_and_skips_macos_metadata():
    write_lines("07-1m.asf", ["1", "0|4|0.25|0.5|0|0|1", "07-1m.bmp"])
    Path("._07-1m.asf").write_bytes(b"\0\5\26\7")
    Image.new("L", (40, 30)).save("07-1m.BMP")
    faces = read_imm(Path())
    assert faces.points.tolist() == [[[10, 15]]]
    assert faces.boxes.tolist() == [[0, 0, 40, 30]]
    assert faces.person_ids.tolist() == [7]


@given(TEXT_STYLES)
def test_read_lfw_accepts_any_text_style(text_style):
    row = "A B/a_0001.jpg|58|68|134|130|-2|10|" + "|".join(map(str, range(20))) + "|"
    faces = read_lfw(write_lines("ann.txt", ["# v1.0", "left_eye_left_y|left_eye_right_x", row], text_style))
    assert faces.files == ["A B/a_0001.jpg"]
    assert faces.boxes.tolist() == [[58, 68, 134, 130]]
    assert faces.pose_classes.tolist() == [-2]
    assert np.array_equal(faces.points[0], np.arange(20).reshape(10, 2) + [58, 68])


@given(TEXT_STYLES)
def test_read_wider_accepts_any_text_style_and_skips_empty_boxes(text_style):
    flag_columns = "|0|0|0|1|0|0|"
    empty_entry = ["0--P/a.jpg", "0", "0|0|0|0|0|0|0|0|0|0"]
    lines = [*empty_entry, "# a comment", "0--P/b.jpg", "2", f"1|2|0|4{flag_columns}", f"5|6|7|8{flag_columns}"]
    faces = read_wider(write_lines("gt.txt", lines, text_style))
    assert faces.files == ["0--P/b.jpg"]
    assert faces.boxes.tolist() == [[5, 6, 7, 8]]
    assert faces.is_invalid.tolist() == [True]


@pytest.mark.parametrize(
    ("reader", "lines", "message"),
    [
        (read_asf_points, ["2", "0|4|0.2|0.5|0|0|1", "a.jpg"], "declares 2 points and contains 1"),
        (read_asf_points, ["1", "0|4|0.2|0.5|0|0|1", "0|4|0.2|0.5|0|0|1"], "declares 1 points and contains 2"),
        (read_asf_points, ["1", "0|4|120|88|0|0|1"], "line 2"),
        (read_lfw, ["#", "a.jpg|1|2|3|4|0|10|5|6"], "line 2"),
        (read_wider, ["a.jpg", "2", "1|2|3|4|0|0|0|0|0|0"], "line 1: the face count of a.jpg"),
        (read_wider, ["a.jpg", "1", "1|2|x"], "line 3"),
    ],
)
def test_readers_report_the_location_of_an_error(reader, lines, message):
    with pytest.raises(UserError, match=message):
        reader(write_lines("list.txt", lines))
