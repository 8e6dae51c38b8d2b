"""LabelMe and CVAT, which store shapes that must be grouped into faces."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from utils.errors import UserError
from utils.formats.labels import read_labels

POINT_NAMES = ("left eye", "right eye", "nose", "mouth left", "mouth right")
UNIT_SHAPE = np.array([[0.1, 0.2], [0.9, 0.2], [0.5, 0.5], [0.3, 0.8], [0.7, 0.8]])
LARGE_BOX = [10, 10, 200, 200]
SMALL_BOX = [215, 30, 40, 40]  # its center is nearer to the large face's right eye than the large box's center is


def get_points(box):
    return UNIT_SHAPE * box[2:] + box[:2]


def make_shape(label, vertices, shape_type="point", group_id=None):
    return {"label": label, "points": np.array(vertices).tolist(), "shape_type": shape_type, "group_id": group_id}


def make_point_shapes(box, group_id=None):
    return [
        make_shape(name, [point], "point", group_id) for name, point in zip(POINT_NAMES, get_points(box), strict=True)
    ]


def make_rectangle(box, label="face", group_id=None, shape_type="rectangle"):
    return make_shape(label, [np.add(box[:2], box[2:]), box[:2]], shape_type, group_id)


def write_labelme(shapes, stem="a", **fields):
    Image.new("RGB", (300, 250)).save(f"{stem}.png")
    content = {"shapes": shapes, "imagePath": f"{stem}.png", "imageWidth": 300, "imageHeight": 250} | fields
    Path(f"{stem}.json").write_text(json.dumps(content))


def write_cvat(*image_contents):
    images = [
        f'<image name="{index}.png" width="300" height="250">{text}</image>'
        for index, text in enumerate(image_contents)
    ]
    Path("annotations.xml").write_text(f"<annotations><version>1.1</version>{''.join(images)}</annotations>")
    return Path("annotations.xml")


def format_skeleton(label="face", point_names=POINT_NAMES, outside_name=""):
    points = [
        f'<points label="{name}" outside="{int(name == outside_name)}" occluded="1" points="{x},{y}"/>'
        for name, (x, y) in zip(point_names, get_points(LARGE_BOX), strict=True)
    ]
    return f'<skeleton label="{label}">{"".join(points)}</skeleton>'


def assert_points_match_boxes(faces, *boxes):
    assert faces.point_names == POINT_NAMES
    assert faces.points == pytest.approx(np.array([get_points(box) for box in boxes]))


@pytest.mark.parametrize("point_ids", [(None, None), (1, 2), (1, None)])
@pytest.mark.parametrize("rectangle_ids", [(None, None), (1, 2)])
@pytest.mark.parametrize("small_box", [SMALL_BOX, [140, 80, 30, 30], [150, 30, 100, 100]])
def test_labelme_points_are_grouped_by_id_or_enclosing_rectangle(small_box, rectangle_ids, point_ids):
    boxes = [LARGE_BOX, small_box]
    shapes = [make_rectangle(box, "face", group_id) for box, group_id in zip(boxes, rectangle_ids, strict=True)]
    for box, group_id in zip(boxes, point_ids, strict=True):
        shapes += make_point_shapes(box, group_id)
    write_labelme(shapes)
    Path("a.png.json").write_text('{"photoTakenTime": 0}')
    assert_points_match_boxes(read_labels(Path()), *boxes)


@pytest.mark.parametrize("group_id", [None, 1])
@pytest.mark.parametrize("label", ["mouth", "face"])
def test_labelme_nested_rectangle_is_not_a_face(label, group_id):
    rectangles = [make_rectangle(LARGE_BOX, "face", group_id), make_rectangle([60, 150, 100, 70], label, group_id)]
    write_labelme(rectangles + make_point_shapes(LARGE_BOX, group_id))
    faces = read_labels(Path())
    assert_points_match_boxes(faces, LARGE_BOX)
    assert faces.boxes.tolist() == [LARGE_BOX]


@pytest.mark.parametrize("boxes", [[LARGE_BOX], [LARGE_BOX, SMALL_BOX]])
def test_labelme_rectangle_enclosing_face_rectangles_is_ignored(boxes):
    shapes = [shape for box in boxes for shape in (make_rectangle(box), *make_point_shapes(box))]
    write_labelme([make_rectangle([0, 0, 290, 240], "people"), *shapes])
    faces = read_labels(Path())
    assert_points_match_boxes(faces, *boxes)
    assert faces.boxes.tolist() == boxes


def test_labelme_point_outside_a_tight_rectangle_is_assigned_to_the_nearest_rectangle():
    rectangles = [make_rectangle([40, 10, 140, 200]), make_rectangle(SMALL_BOX)]
    write_labelme(rectangles + make_point_shapes(LARGE_BOX) + make_point_shapes(SMALL_BOX))
    assert_points_match_boxes(read_labels(Path()), LARGE_BOX, SMALL_BOX)


@pytest.mark.parametrize("group_id", [None, 1])
def test_labelme_second_face_without_a_rectangle_is_read(group_id):
    write_labelme(
        [
            make_rectangle(LARGE_BOX, "face", group_id),
            *make_point_shapes(LARGE_BOX, group_id),
            *make_point_shapes(SMALL_BOX),
        ]
    )
    assert_points_match_boxes(read_labels(Path()), LARGE_BOX, SMALL_BOX)


def test_labelme_point_without_a_group_id_is_assigned_to_the_group_without_its_label():
    shapes = make_point_shapes(LARGE_BOX, 1) + make_point_shapes(SMALL_BOX, 2)
    shapes[1]["group_id"] = None
    write_labelme(shapes)
    assert_points_match_boxes(read_labels(Path()), LARGE_BOX, SMALL_BOX)


@pytest.mark.parametrize("has_rectangles", [False, True])
def test_labelme_ambiguous_point_assignment_is_rejected(has_rectangles):
    boxes = [LARGE_BOX, [170, 35, 30, 30]]  # both boxes contain both right eyes
    rectangles = list(map(make_rectangle, boxes)) if has_rectangles else []
    write_labelme(rectangles + make_point_shapes(boxes[0]) + make_point_shapes(boxes[1]))
    with pytest.raises(UserError, match=r"a\.json: two points of one face are named `\w+ eye`"):
        read_labels(Path())


@pytest.mark.parametrize("shape_type", ["oriented_rectangle", "mask"])
def test_labelme_region_is_a_box_and_circle_is_its_center(shape_type):
    shapes = make_point_shapes(LARGE_BOX)
    shapes[0] = make_shape("left eye", [[30, 50], [38, 50]], "circle")
    write_labelme([*shapes, make_rectangle(LARGE_BOX, shape_type=shape_type)])
    faces = read_labels(Path())
    assert_points_match_boxes(faces, LARGE_BOX)
    assert faces.boxes.tolist() == [LARGE_BOX]


def test_labelme_polygon_in_a_dataset_with_points_is_ignored_with_a_warning(capsys):
    write_labelme([*make_point_shapes(LARGE_BOX), make_shape("lips", get_points(SMALL_BOX), "polygon")])
    assert_points_match_boxes(read_labels(Path()), LARGE_BOX)
    assert "ignored: lips" in capsys.readouterr().err


@pytest.mark.parametrize("shape_type", ["polygon", "linestrip"])
def test_labelme_vertices_are_keypoints_if_their_count_is_constant(shape_type):
    write_labelme([make_shape("lips", get_points(LARGE_BOX), shape_type)])
    assert read_labels(Path()).points[0] == pytest.approx(get_points(LARGE_BOX))
    write_labelme([make_shape("lips", get_points(LARGE_BOX)[:4], shape_type)], "b")
    with pytest.raises(UserError, match=r"b\.json: `lips` has 4 vertices, expected 5"):
        read_labels(Path())


@pytest.mark.parametrize("is_resized", [False, True])
def test_labelme_embedded_image_replaces_an_absent_or_resized_file(is_resized):
    write_labelme(make_point_shapes(LARGE_BOX), "b")
    Image.new("RGB", (300, 250), "red").save("a.png")
    image_content = Path("a.png").read_bytes()
    write_labelme(make_point_shapes(LARGE_BOX), imageData=base64.b64encode(image_content).decode())
    Path("a.png").unlink()
    if is_resized:
        Image.new("RGB", (30, 25)).save("a.png")
    initial_paths = set(Path().iterdir())
    faces = read_labels(Path())
    assert faces.files == ["a.png", "b.png"]
    assert [path.read_bytes() for path in faces.group_indices_by_image()] == [image_content, Path("b.png").read_bytes()]
    assert set(Path().iterdir()) == initial_paths


def test_labelme_resized_image_is_rejected():
    write_labelme(make_point_shapes(LARGE_BOX), imageWidth=600, imageHeight=500)
    with pytest.raises(UserError, match=r"a\.png: labelled at 600x500, now 300x250"):
        read_labels(Path())


def test_labelme_empty_file_in_a_directory_is_reported():
    write_labelme(make_point_shapes(LARGE_BOX))
    Path("b.json").touch()
    with pytest.raises(UserError, match=r"b\.json"):
        read_labels(Path())


def test_cvat_skeletons_are_faces_and_outside_points_are_missing():
    Path("images").mkdir()
    Image.new("RGB", (300, 250)).save("images/0.png")
    faces = read_labels(write_cvat(format_skeleton() + format_skeleton(outside_name="nose"), ""))
    expected_points = np.array([get_points(LARGE_BOX)] * 2)
    expected_points[1, 2] = np.nan
    assert faces.files == ["images/0.png"] * 2
    assert faces.point_names == POINT_NAMES
    assert faces.points == pytest.approx(expected_points, nan_ok=True)


def test_cvat_point_lists_with_one_label_are_separate_faces():
    path = write_cvat('<points label="face" points="1,2;3,4"/><points label="face" points="5,6;7,8"/>')
    assert read_labels(path).points.tolist() == [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]


def test_cvat_named_points_are_grouped_by_enclosing_box():
    shape_elements = '<box label="face" xtl="10" ytl="10" xbr="210" ybr="210"/>'
    shape_elements += '<box label="face" xtl="215" ytl="30" xbr="255" ybr="70"/>'
    for box in (LARGE_BOX, SMALL_BOX):
        points = zip(POINT_NAMES, get_points(box), strict=True)
        shape_elements += "".join(f'<points label="{name}" points="{x},{y}"/>' for name, (x, y) in points)
    faces = read_labels(write_cvat(shape_elements))
    assert_points_match_boxes(faces, LARGE_BOX, SMALL_BOX)
    assert faces.boxes.tolist() == [LARGE_BOX, SMALL_BOX]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_skeleton("face", "12345") + format_skeleton("hand", "12345"), "categories `face`, `hand`"),
        ('<points label="face" points="1,2;3"/>', "line 1: in 0.png, the <points> has points='1,2;3'"),
        ('<points label="a" points="1,2;3,4"/><points label="a" points="1,2"/>', "`a` has 1 vertices, expected 2"),
        ('<box label="face" xtl="1" ytl="1" xbr="9" ybr="9"/>', "no <image> has <points> or a <skeleton>"),
    ],
)
def test_cvat_invalid_content_is_reported(content, message):
    with pytest.raises(UserError, match=message):
        read_labels(write_cvat(content))


@pytest.mark.parametrize("has_face_rectangle", [False, True])
def test_labelme_rectangles_around_the_eyes_are_not_faces(has_face_rectangle):
    eye_boxes = [[20, 40, 20, 20], [180, 40, 20, 20]]
    shapes = [make_rectangle(box, "eye", group_id) for group_id, box in enumerate(eye_boxes)]
    write_labelme(shapes + make_point_shapes(LARGE_BOX) + [make_rectangle(LARGE_BOX)] * has_face_rectangle)
    faces = read_labels(Path())
    assert_points_match_boxes(faces, LARGE_BOX)
    assert faces.boxes[0] == pytest.approx(LARGE_BOX if has_face_rectangle else [30.5, 30.5, 160, 160])


def test_cvat_skeleton_is_assigned_the_ungrouped_box_that_contains_it():
    box_element = '<box label="face" xtl="10" ytl="10" xbr="210" ybr="210"/>'
    assert read_labels(write_cvat(box_element + format_skeleton(outside_name="nose"))).boxes.tolist() == [LARGE_BOX]


@pytest.mark.parametrize("group_id", [None, 1])
@pytest.mark.parametrize("point_count", [3, 5])
@pytest.mark.parametrize("has_face_rectangle", [False, True])
def test_labelme_rectangle_around_both_eyes_is_not_the_box(has_face_rectangle, point_count, group_id):
    rectangles = [make_rectangle([20, 35, 180, 30], "eyes", group_id)] + [
        make_rectangle(LARGE_BOX)
    ] * has_face_rectangle
    write_labelme(rectangles + make_point_shapes(LARGE_BOX, group_id)[:point_count])
    faces = read_labels(Path())
    assert faces.points == pytest.approx(get_points(LARGE_BOX)[None, :point_count])
    assert faces.boxes[0, 2:].tolist() == ([200, 200] if has_face_rectangle else [160, 160])


def test_labelme_rectangle_labelled_face_is_preferred_to_a_smaller_rectangle():
    write_labelme(
        [make_rectangle([20, 35, 180, 30], "eyes"), make_rectangle(LARGE_BOX), *make_point_shapes(LARGE_BOX)[:2]]
    )
    assert read_labels(Path()).boxes.tolist() == [LARGE_BOX]


def test_labelme_occluded_faces_with_their_own_rectangles_are_not_merged():
    boxes = [LARGE_BOX, SMALL_BOX, [215, 130, 40, 40]]
    points = make_point_shapes(boxes[0]) + make_point_shapes(boxes[1])[:2] + make_point_shapes(boxes[2])[2:]
    write_labelme([*map(make_rectangle, boxes), *points])
    faces = read_labels(Path())
    assert np.isfinite(faces.points[..., 0]).sum(1).tolist() == [5, 2, 3]
    assert faces.boxes.tolist() == boxes
