import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from utils.annotations import Annotations
from utils.errors import UserError
from utils.formats.dlib_xml import read_boxes, read_dlib_xml, write_labels

POINTS = [(1.5 * index, 100 - index) for index in range(12)]
BOX_ATTRIBUTES = "top='-4' left='3' width='20' height='30'"
ENCODINGS = [
    ("utf-8", "UTF-8"),
    ("utf-8-sig", "UTF-8"),
    ("utf-16", "UTF-16"),
    ("latin-1", "ISO-8859-1"),
    ("cp1252", "windows-1252"),
]
SPECIAL_NAMES = ["Tom & Jerry.jpg", "R&D;&.jpg", "Ann's.jpg", "the Joneses' 'dog' & co.jpg", 'a "b".jpg', "café 猫.jpg"]


def format_image(
    image_name="a.jpg",
    box_attributes=BOX_ATTRIBUTES,
    point_names=None,
    points=POINTS,
    size_attributes="",
):
    coordinates = [(name, *points[int(name)]) for name in point_names or range(len(points))]
    parts = "".join(f"<part name='{name}' x='{x}' y='{y}'/>\n" for name, x, y in coordinates)
    box_element = f"<box {box_attributes}><label>face</label>\n{parts}</box>"
    return f"<image file='{image_name}'{size_attributes}>\n{box_element}</image>\n"


def write_xml(*images, encoding="utf-8", prolog="", newline="\n"):
    path = Path("labels.xml")
    path.write_text(f"{prolog}<dataset><images>\n{''.join(images)}</images></dataset>", encoding, newline=newline)
    return path


def make_face(image_name):
    return Annotations([image_name], np.array([[1.0, 2, 30, 40]]), np.array([[[30, 40.75]]]), point_names=("nose",))


@given(
    st.permutations(range(12)),
    st.sampled_from(["{}", "{:02}"]),
    st.sampled_from(ENCODINGS),
    st.sampled_from(["\n", "\r\n"]),
)
def test_read_dlib_xml_ignores_part_order_padding_encoding_and_newlines(part_order, name_format, encodings, newline):
    encoding, declared_encoding = encodings
    image_element = format_image("sub\\café 1.jpg", point_names=[name_format.format(index) for index in part_order])
    prolog = f"<?xml version='1.0' encoding='{declared_encoding}'?>\n<?xml-stylesheet type='text/xsl' href='x.xsl'?>\n"
    faces = read_dlib_xml(
        write_xml(image_element, "<image file='empty.jpg'/>", encoding=encoding, prolog=prolog, newline=newline)
    )
    assert faces.files == ["sub/café 1.jpg"]
    assert faces.boxes.tolist() == [[3, -4, 20, 30]]
    assert np.array_equal(faces.points, [POINTS])


def test_ignored_box_is_read_as_a_box_but_not_as_a_label():
    path = write_xml(format_image(), format_image("b.jpg", "top='0' left='0' width='9' height='9' ignore='1'"))
    assert read_boxes(path).files == ["a.jpg", "b.jpg"]
    assert read_dlib_xml(path).files == ["a.jpg"]


@pytest.mark.parametrize("size_attributes", ["", " width='640' height='480'"])
@pytest.mark.parametrize("image_name", SPECIAL_NAMES)
def test_readers_accept_names_as_imglab_writes_them(image_name, size_attributes):
    path = write_xml(
        format_image(image_name, size_attributes=size_attributes),
        prolog="<?xml version='1.0' encoding='ISO-8859-1'?>\n",
    )
    assert read_boxes(path).files == read_dlib_xml(path).files == [image_name]


def test_read_dlib_xml_accepts_unescaped_part_names_and_labels():
    image_element = (
        format_image(points=POINTS[:2]).replace("name='0'", "name='cupid's bow'").replace("face", "Tom & Ann's")
    )
    assert read_dlib_xml(write_xml(image_element)).point_names == ("cupid's bow", "1")


def test_escaped_name_is_unescaped_unless_the_file_has_that_literal_name():
    Path("b &amp; c.jpg").touch()
    path = write_xml(format_image("a &amp; b&#39;s.jpg"), format_image("b &amp; c.jpg"))
    assert read_boxes(path).files == ["a & b's.jpg", "b &amp; c.jpg"]


@pytest.mark.parametrize("image_name", SPECIAL_NAMES)
def test_write_labels_stores_the_literal_name_since_dlib_does_not_unescape(image_name):
    path = Path("out.xml")
    write_labels(path, make_face(image_name))
    assert re.search(r"""<image file=(["'])(.*?)\1>""", path.read_text("utf-8"))[2] == image_name
    assert read_dlib_xml(path).files == [image_name]


@pytest.mark.parametrize("image_name", ["a>b.jpg", "a<b.jpg", "a'b\".jpg"])
def test_write_labels_rejects_a_name_that_dlib_cannot_parse(image_name):
    with pytest.raises(UserError, match=r"out\.xml: dlib's XML cannot store the name"):
        write_labels(Path("out.xml"), make_face(image_name))
    assert not Path("out.xml").exists()


def test_write_labels_rounds_coordinates_to_integers():
    write_labels(Path("out.xml"), make_face("a.jpg"))
    assert 'name="nose" x="30" y="41"' in Path("out.xml").read_text()


@pytest.mark.parametrize("reader", [read_boxes, read_dlib_xml])
def test_readers_reject_image_size_mismatch(reader):
    Image.new("RGB", (320, 240)).save("a.jpg")
    with pytest.raises(UserError, match=r"a\.jpg: labelled at 640x480, now 320x240"):
        reader(write_xml(format_image(size_attributes=" width='640' height='480'")))


@pytest.mark.parametrize(
    ("image_element", "message"),
    [
        (format_image("b.jpg", points=POINTS[:11]), r"labels.xml, line 33: b.jpg has 11 points, expected 12"),
        (format_image("b.jpg", "top='0' left='0' width='0' height='9'"), r"line 33: the box in b.jpg has no area"),
        (
            format_image("b.jpg", "top='0' left='nan' width='5' height='9'"),
            r"line 33: in b.jpg, the <box> has left='nan'",
        ),
        (format_image("b.jpg", point_names=[0, *range(11)]), "two points are named `0`"),
        (
            format_image("b.jpg", point_names=range(1, 13), points=[*POINTS, (0, 0)]),
            "a point `12`, which almost no other",
        ),
        ("<image", "not well-formed"),
    ],
)
def test_read_dlib_xml_reports_an_invalid_entry(image_element, message):
    with pytest.raises(UserError, match=message):
        read_dlib_xml(write_xml(format_image(), format_image(), image_element), require_all_points=True)


def test_read_boxes_rejects_a_web_page():
    Path("labels.xml").write_text("<html><body>Sign in</body></html>")
    with pytest.raises(UserError, match="web page"):
        read_boxes(Path("labels.xml"))


def test_read_boxes_rejects_entity_declarations():
    with pytest.raises(UserError, match="entities"):
        read_boxes(write_xml(format_image("&name;.jpg"), prolog="<!DOCTYPE dataset [<!ENTITY name 'a'>]>"))


def test_read_boxes_rejects_a_file_exceeding_the_size_limit():
    with Path("labels.xml").open("wb") as stream:
        stream.truncate(600_000_000)
    with pytest.raises(UserError, match="over the limit of 500 MB"):
        read_boxes(Path("labels.xml"))
