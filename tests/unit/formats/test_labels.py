"""The registry, the rules that all label formats share, COCO and .pts."""

import json
import shutil
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from PIL import Image

from utils.annotations import Annotations
from utils.errors import UserError
from utils.formats.coco import write_coco
from utils.formats.dlib_xml import write_labels
from utils.formats.image_paths import make_relative_name, strip_common_directory
from utils.formats.labels import read_labels
from utils.formats.predictions import write_predictions
from utils.formats.pts import write_pts
from utils.schemes import KeypointScheme

POINT_NAMES = ("left eye", "right eye", "nose")
POINTS = np.array([[[10.25, 20.5], [50, 21], [30, 40.75]], [[110, 25], [np.nan, np.nan], [130, 45]]])
BOXES = np.array([[5.0, 10, 50, 40], [100, 15, 50, 40]])


@pytest.fixture
def faces():
    """Two faces of one image. The second has a missing point."""
    write_image("photos/café & 猫.png")
    return Annotations(["photos/café & 猫.png"] * 2, BOXES, POINTS, point_names=POINT_NAMES)


def write_image(path, size=(200, 100), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path, **options)


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def write_xml(*faces, box_top=0):
    images = []
    for index, face in enumerate(faces):
        parts = "".join(f"<part name='{name}' x='{x}' y='{y}'/>" for name, (x, y) in face.items())
        images.append(
            f"<image file='{index}.jpg'><box top='{box_top}' left='0' width='9' height='9'>{parts}</box></image>"
        )
    return write_text("labels.xml", f"<dataset><images>{''.join(images)}</images></dataset>")


def write_coco_with_names(path, faces):
    write_coco(path, faces, KeypointScheme(3, names=POINT_NAMES))


def write_coco_annotations(annotations, categories=(), **image_fields):
    content = {
        "images": [{"id": 7, "file_name": "a.jpg", **image_fields}],
        "categories": [
            {"id": index, "name": name, "keypoints": names} for index, (name, names) in enumerate(categories)
        ],
        "annotations": [{"image_id": 7, "category_id": 0} | annotation for annotation in annotations],
    }
    return write_text("coco.json", json.dumps(content))


def list_pts_names():
    return sorted(path.name for path in Path("out").glob("*.pts"))


@pytest.mark.parametrize(
    "file_name", ["a.pts", "a.asf", "wflw.txt", "coco.json", "a.json", "a.xml", "cvat.xml", "a.csv", "a.txt"]
)
@pytest.mark.parametrize("as_directory", [False, True])
def test_every_format_yields_the_same_points(file_name, as_directory):
    write_image("set/a.jpg")
    points = np.random.default_rng(0).uniform(5, 95, (98, 2)).round(2)
    coco_content = {
        "images": [{"id": 7, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 7, "keypoints": [value for x, y in points for value in (x, y, 1)]}],
    }
    shapes = [{"label": f"{index:02}", "points": [point]} for index, point in enumerate(points.tolist())]
    cvat_points = "".join(f"<points label='{index}' points='{x},{y}'/>" for index, (x, y) in enumerate(points))
    contents_by_file = {
        "a.pts": "version: 1\nn_points:  98\n{\n" + "".join(f"{x + 1} {y + 1}\n" for x, y in points) + "}",
        "a.asf": "98\n" + "".join(f"0 0 {x / 200} {y / 100} 0 0 0\n" for x, y in points) + "a.jpg",
        "wflw.txt": " ".join(map(str, points.ravel())) + " 5 5 95 95 0 0 1 0 0 0 a.jpg",
        "coco.json": json.dumps(coco_content),
        "a.json": json.dumps({"imagePath": "C:\\old\\b.jpg", "shapes": shapes[::-1]}),
        "a.xml": write_xml(dict(enumerate(points))).read_text().replace("0.jpg", "a.jpg"),
        "cvat.xml": f"<annotations><image name='a.jpg'><skeleton>{cvat_points}</skeleton></image></annotations>",
        "a.csv": ",".join(["a.jpg", *map(str, points.ravel())]),
        "a.txt": "0 .5 .5 .9 .9 " + " ".join(f"{x / 200} {y / 100} 2" for x, y in points),
    }
    path = write_text(f"set/{file_name}", contents_by_file[file_name])
    write_text("set/README.txt", "Labels, version 2.")
    loaded_faces = read_labels(path.parent if as_directory else path)
    assert loaded_faces.files == ["a.jpg"]
    assert loaded_faces.point_names == ()
    assert loaded_faces.points[0] == pytest.approx(points, abs=0.001)


@pytest.mark.parametrize(
    ("output_name", "writer", "tolerance_px"),
    [
        ("out/labels.json", write_coco_with_names, 0.001),
        ("out/labels.xml", write_labels, 0.5),
        ("photos", write_pts, 0.001),
    ],
)
def test_written_labels_round_trip(faces, output_name, writer, tolerance_px):
    writer(Path(output_name), faces)
    loaded_faces = read_labels(Path(output_name))
    assert {path.resolve() for path in loaded_faces.group_indices_by_image()} == {Path(faces.files[0]).resolve()}
    assert loaded_faces.points == pytest.approx(POINTS, abs=tolerance_px, nan_ok=True)
    assert loaded_faces.point_names == (() if writer is write_pts else POINT_NAMES)


@pytest.mark.parametrize(("file_name", "writer"), [("out.json", write_coco_with_names), ("out.xml", write_labels)])
def test_ignored_face_is_omitted_unless_keep_ignored(faces, file_name, writer):
    writer(Path(file_name), replace(faces, is_ignored=np.array([False, True])))
    assert len(read_labels(Path(file_name))) == 1
    assert len(read_labels(Path(file_name), keep_ignored=True)) == 2


def test_points_are_matched_by_name_and_absent_or_placeholder_points_are_nan():
    loaded_faces = read_labels(write_xml({"b": (1, 2), "a": (3, 4)}, {"a": (5, 6), "b": (-1, -1)}, {"b": (-1, 8)}))
    assert loaded_faces.point_names == ("a", "b")
    assert np.nan_to_num(loaded_faces.points).tolist() == [[[3, 4], [1, 2]], [[5, 6], [0, 0]], [[0, 0], [-1, 8]]]


@pytest.mark.parametrize(
    ("points", "box_top", "expected_mask"),
    [
        ([(0, 0), (0, 7), (5, 6)], 3, [True, False, False]),
        ([(0, 0), (0, 0), (5, 6)], 0, [True, True, False]),
        ([(0, 0), (0, 7), (5, 6)], 0, [False, False, False]),  # a valid point at the image origin
        ([(0, 0), (0, 0), (0, 0)], 3, [False, False, False]),  # the label validation reports this face
    ],
)
def test_origin_placeholder_is_read_as_nan(points, box_top, expected_mask):
    loaded_faces = read_labels(write_xml(dict(enumerate(points)), box_top=box_top))
    assert np.isnan(loaded_faces.points[0, :, 0]).tolist() == expected_mask


def test_missing_box_is_the_bounding_square_of_the_points(faces):
    write_pts(Path("photos"), faces)
    assert read_labels(Path("photos")).boxes[1].tolist() == [110.5, 25.5, 20, 20]


@pytest.mark.parametrize(
    ("name_lists", "message"),
    [
        ([range(68)] * 3 + [range(5)] * 2, r"labels.xml, line 1: 3.jpg has 5 points, expected 68"),
        ([["nose"], ["nose"], ["noes"]], r"2.jpg has a point `noes`, which almost no other face has"),
        ([["nose", "chin"], ["thumb", "wrist"]] * 2, r"1.jpg \(`thumb`, ...\) share no name"),
        ([range(1001)], "1,001 points exceed the limit of 1,000"),
    ],
)
def test_inconsistent_point_names_are_rejected(name_lists, message):
    with pytest.raises(UserError, match=message):
        read_labels(write_xml(*(dict.fromkeys(names, (1, 1)) for names in name_lists)))


@pytest.mark.parametrize("path_prefix", ["C:\\Users\\me\\", "/home/me/", "../old/"])
@pytest.mark.parametrize("image_directory", ["here", "here/photos"])
def test_paths_from_a_different_machine_are_resolved_in_the_image_directory(faces, path_prefix, image_directory):
    path = Path("labels.xml")
    write_labels(path, faces)
    path.write_bytes(path.read_bytes().replace(b'file="', f'file="{path_prefix}'.encode()))
    shutil.move("photos", "here/photos")
    assert list(read_labels(path, Path(image_directory)).group_indices_by_image()) == [Path("here", faces.files[0])]


@pytest.mark.parametrize(
    ("directory", "expected"), [("D:/out", "../photos/a.jpg"), ("C:/out", "D:/photos/a.jpg"), ("d:/", "photos/a.jpg")]
)
def test_make_relative_name_keeps_a_path_on_a_different_drive_absolute(directory, expected):
    assert make_relative_name(PureWindowsPath("D:/photos/a.jpg"), PureWindowsPath(directory)) == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["C:/me/x/a.jpg", "C:/me/y/a.jpg"], ["x/a.jpg", "y/a.jpg"]),
        (["C:/me/a.jpg", "D:/me/a.jpg", "//host/share/a.jpg"], ["C/me/a.jpg", "D/me/a.jpg", "host_share/a.jpg"]),
    ],
)
def test_strip_common_directory_separates_drives(names, expected):
    assert [path.as_posix() for path in strip_common_directory(list(map(PureWindowsPath, names)))] == expected


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("a.json", '{"images": [], "annotations": [{"id": 4, "image_id": 9, "keypoints": [1, 1, 2]}]}', "annotation 4"),
        ("a.json", '{"shapes": [{"label": "a", "points": "x"}]}', "invalid LabelMe shape"),
        ("a.txt", "1 " * 200 + "a.jpg", "line 1: a row of WFLW"),
        ("a.pts", "n_points: 2\n{\n1 2\n3,5 4\n}", "line 4"),
        ("a.pts", "n_points: 2\n{\n1 2\n}", "declares 2 points and contains 1"),
    ],
)
def test_corrupt_file_is_reported_with_the_location(file_name, text, message):
    write_image("a.jpg")
    with pytest.raises(UserError, match=message):
        read_labels(write_text(file_name, text))


@pytest.mark.parametrize(
    ("file_name", "text"),
    [("a.json", "[1]"), ("a.csv", "x,y"), ("a.txt", "to do: 3"), ("a.mat", "x"), ("a.xml", "<annotation/>")],
)
@pytest.mark.parametrize("as_directory", [False, True])
def test_unknown_format_error_lists_the_supported_formats(file_name, text, as_directory):
    path = write_text(file_name, text)
    with pytest.raises(UserError, match=r"supported formats are: LabelMe.*COCO.*CVAT.*dlib.*YOLO.*DeepLabCut"):
        read_labels(Path() if as_directory else path)


@pytest.mark.parametrize(
    ("file_name", "text", "limit_mb"),
    [
        ("a.csv", "a.jpg,10,20\n", 100),
        ("a.csv", "scorer,a,a\nbodyparts,nose,nose\n", 100),
        ("a.xml", "<annotations>", 200),
        ("a.txt", "0 .5 .5 .5 .5 .5 .5 2\n", 1),
    ],
)
def test_file_exceeding_the_format_size_limit_is_rejected(file_name, text, limit_mb):
    with write_text(file_name, text).open("ab") as stream:
        stream.truncate((limit_mb + 1) * 1_000_000)
    with pytest.raises(UserError, match=f"over the limit of {limit_mb} MB"):
        read_labels(Path(file_name))


def test_directory_with_two_label_files_is_rejected():
    shutil.copy(write_xml({"nose": (1, 1)}), "more.xml")
    with pytest.raises(UserError, match=r"Pass one:\s+labels.xml\s+more.xml"):
        read_labels(Path())


# COCO


@pytest.mark.parametrize("name_lists", [(["eye", "nose"], ["jaw", "chin"]), (["1", "2"], ["1", "2"]), ([], [])])
def test_coco_categories_without_the_same_names_are_rejected(name_lists):
    annotations = [{"category_id": index, "keypoints": [1, 2, 2, 3, 4, 2]} for index in (0, 1, 0, 1)]
    with pytest.raises(UserError, match="categories `inner`, `outer`"):
        read_labels(write_coco_annotations(annotations, zip(("inner", "outer"), name_lists, strict=True)))


def test_coco_categories_with_the_same_names_are_matched_by_name():
    annotations = [{"category_id": index, "keypoints": [1, 2, 2, 3, 4, 2]} for index in (0, 1)]
    categories = [("cat", ["eye", "nose"]), ("dog", ["nose", "eye"]), ("unused", ["tail"])]
    loaded_faces = read_labels(write_coco_annotations(annotations, categories))
    assert loaded_faces.points.tolist() == [[[1, 2], [3, 4]], [[3, 4], [1, 2]]]


def test_coco_wholebody_yields_the_valid_faces():
    person_annotation = {
        "keypoints": [9, 9, 2],
        "bbox": [0, 0, 99, 99],
        "face_kpts": [1, 2, 1, 3, 4, 1],
        "face_box": [1, 2, 5, 6],
    }
    annotations = [person_annotation | {"face_valid": is_valid} for is_valid in (False, True)]
    loaded_faces = read_labels(write_coco_annotations(annotations, [("person", ["hip"])]))
    assert loaded_faces.points.tolist() == [[[1, 2], [3, 4]]]
    assert loaded_faces.boxes.tolist() == [[1, 2, 5, 6]]
    assert loaded_faces.point_names == ()


@pytest.mark.parametrize(("width", "height"), [(212, 106), (100, 200)])
def test_coco_image_size_mismatch_is_rejected(width, height):
    write_image("a.jpg")
    with pytest.raises(UserError, match=f"a.jpg: labelled at {width}x{height}, now 200x100"):
        read_labels(write_coco_annotations([{"keypoints": [1, 2, 2]}], width=width, height=height))


@pytest.mark.parametrize(("width", "height"), [(200, 100), (100, 200), (0, 0), (None, None)])
def test_declared_size_may_be_before_or_after_exif_rotation_or_unknown(width, height):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image("a.jpg", exif=exif)
    path = write_coco_annotations([{"keypoints": [1, 2, 2]}], width=width, height=height)
    assert read_labels(path).points.tolist() == [[[1, 2]]]


# .pts


@pytest.mark.parametrize(
    ("label_pattern", "image_pattern"),
    [
        ("{clip}/annot/{frame}.pts", "{clip}/imgs/{frame}.jpg"),
        ("{clip}/annot/{frame}_1.pts", "{clip}/{frame}.jpg"),
        ("annot/{clip}/{frame}.pts", "imgs/{clip}/{frame}.jpg"),
        ("{clip}/{frame}.pts", "{clip}/frames/large/{frame}.png"),
    ],
)
def test_pts_with_duplicate_stems_match_the_image_of_their_clip(label_pattern, image_pattern):
    frame_keys = [{"clip": clip, "frame": frame} for clip in "ab" for frame in ("001", "002")]
    for key in frame_keys:
        write_text(label_pattern.format(**key), "n_points: 2\n{\n5 5\n9 9\n}")
        write_image(image_pattern.format(**key))
    assert read_labels(Path()).files == [image_pattern.format(**key) for key in frame_keys]
    Path(image_pattern.format(**frame_keys[0])).unlink()
    with pytest.raises(UserError, match=label_pattern.format(**frame_keys[0])):
        read_labels(Path())


def test_pts_point_count_mismatch_is_rejected(faces):
    write_pts(Path("photos"), faces)
    write_text("photos/café & 猫_3.pts", "n_points: 1\n{\n1 1\n}")
    with pytest.raises(UserError, match=r"_3.pts: .* has 1 points, expected 3"):
        read_labels(Path("photos"))


@pytest.mark.parametrize(
    ("old_count", "new_count", "expected"),
    [(2, 1, ["a.pts"]), (1, 2, ["a_1.pts", "a_2.pts"]), (3, 2, ["a_1.pts", "a_2.pts"]), (2, 0, [])],
)
def test_write_pts_deletes_the_stale_files_of_an_image(old_count, new_count, expected):
    for face_count in (old_count, new_count):
        faces = Annotations(["a.jpg"] * face_count, BOXES[[0] * face_count], POINTS[[0] * face_count])
        write_predictions(Path("out"), faces, format_name="pts", image_paths=[Path("a.jpg")])
    assert list_pts_names() == expected


def test_write_pts_keeps_the_files_of_other_images():
    for name in ("a_2.jpg", "b.jpg", "a.jpg"):
        write_image(name)
        write_pts(Path("out"), Annotations([name], BOXES[:1], POINTS[:1]))
    assert list_pts_names() == ["a.pts", "a_2.pts", "b.pts"]


def test_write_pts_does_not_delete_an_edited_file():
    faces = Annotations(["a.jpg"] * 2, BOXES, POINTS)
    write_pts(Path("out"), faces)
    write_text("out/a_2.pts", "edited")
    with pytest.raises(UserError, match=r"a_2\.pts"):
        write_pts(Path("out"), faces.drop_faces([1]))
    assert list_pts_names() == ["a_1.pts", "a_2.pts"]


@pytest.mark.parametrize("frame", ["001", "002"])
def test_pts_of_a_clip_without_images_does_not_match_a_different_clip(frame):
    for name in ("a/annot/001.pts", f"b/annot/{frame}.pts"):
        write_text(name, "n_points: 2\n{\n5 5\n9 9\n}")
    write_image("a/imgs/001.jpg")
    write_image("a/imgs/002.jpg")
    with pytest.raises(UserError, match=f"b/annot/{frame}.pts"):
        read_labels(Path())


def test_coco_categories_with_one_name_and_different_points_are_rejected():
    annotations = [{"category_id": index, "keypoints": [1, 2, 2, 3, 4, 2]} for index in (0, 1)]
    categories = [("face", ["eye", "nose"]), ("face", ["eye", "chin"])]
    with pytest.raises(UserError, match=r"categories `face`, `face` do not declare the same point names"):
        read_labels(write_coco_annotations(annotations, categories))


@pytest.mark.parametrize(
    ("point_names", "expected_message"),
    [([], "has 7 keypoint values, expected a multiple of 3"), (["eye", "nose"], "has 7 keypoint values, expected 6")],
)
def test_coco_keypoints_of_the_wrong_length_are_rejected(point_names, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_labels(write_coco_annotations([{"keypoints": [1, 2, 2, 3, 4, 2, 5]}], [("face", point_names)]))
