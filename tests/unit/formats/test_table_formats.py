"""The keypoint CSV, DeepLabCut's CSV and YOLO pose."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from utils.errors import UserError
from utils.formats.labels import read_labels
from utils.formats.predictions import read_predictions

POINTS = [[[10.5, 20], [30, 40]]]
YOLO_ROW = "0 0.5 0.5 0.5 0.2 0.25 0.5 2 0.75 0.25 1 0.1 0.1 0"


def write_image(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (200, 100)).save(path)


def write_text(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding)
    return Path(path)


def write_yolo_dataset(row=YOLO_ROW, config="kpt_shape: [3, 3]"):
    for subset in ("train", "val"):
        write_image(f"set/images/{subset}/a.jpg")
        write_text(f"set/labels/{subset}/a.txt", row + "\n")
    write_image("set/preview/train/a.jpg")
    write_text("set/labels/train/background.txt", "")
    write_text("set/labels/classes.txt", "face\n")
    write_text("set/train.txt", "./images/train/a.jpg\n")
    if config:
        write_text("set/data.yaml", config)


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        (",0,1,2,3\na.jpg,10.5,20,30,40", ()),
        ("a.jpg,10.5,20,30,40", ()),
        (",,0.0,1.0,,2.0,3.0\n,a.jpg,10.5,20,,30,40\n,Total,10.5,20,,30,40", ()),
        ("a,10.5,20,30,40", ()),
        ("file,age,gender,0,1,2,3\na.jpg,33,1,10.5,20,30,40", ()),
        ("file,eye (y),eye (x),nose (y),nose (x)\na.jpg,20,10.5,40,30", ("eye", "nose")),
        ("file,eye_x_px,eye_y_px,nose_x_px,nose_y_px,age,sex\na.jpg,10.5,20,30,40,33,1", ("eye", "nose")),
        ("name,tag,x00,y00,x01,y01\na,0000,10.5,20,30,40", ()),
        (",file,x0,x1,y0,y1\n0,a.jpg,10.5,30,20,40", ()),
        ("Eye_Y,Eye_X,Nose_Y,Nose_X,index,category,image\n20,10.5,40,30,5,cat,a.jpg", ("Eye", "Nose")),
        ("image_name,part_0_x,part_0_y,part_1_x,part_1_y\nC:\\me\\a.jpg,10.5,20,30,40", ("part_0", "part_1")),
        ("file,x1,y1,x2,y2\na.jpg,10.5,20,30,40", ("1", "2")),
        ("sep=;\nMy labels;;\n\nfile;x0;y0;x1;y1;\na.jpg;10,5;20;30;40;\n;;;;;", ()),
        ('"file"\t"a"\t"b"\t"c"\t"d"\n"a.jpg"\t10.5\t20\t30\t40', ()),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_csv_columns_are_identified(text, expected_names, encoding):
    write_image("images/a.jpg")
    faces = read_labels(write_text("labels.csv", text, encoding))
    assert faces.files == ["images/a.jpg"]
    assert faces.points.tolist() == POINTS
    assert faces.point_names == expected_names


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("left,top,width,height", "5,6,50,60"),
        ("bbox_x,bbox_y,bbox_w,bbox_h", "5,6,50,60"),
        ("xmin,ymin,xmax,ymax", "5,6,55,66"),
        ("x1,y1,x2,y2", "5,6,55,66"),
    ],
)
def test_csv_box_columns_are_not_points(header, values):
    faces = read_labels(
        write_text("labels.csv", f"file,{header},eye_x,eye_y,nose_x,nose_y\na.jpg,{values},10.5,20,30,40")
    )
    assert faces.points.tolist() == POINTS
    assert faces.boxes.tolist() == [[5, 6, 50, 60]]


@pytest.mark.parametrize("cells", [",,1", "0,0,1", "-1,-1,1", "NaN,NA,1", "7,8,0"])
def test_csv_missing_point_is_read_as_nan(cells):
    faces = read_labels(write_text("labels.csv", f"file,x0,y0,x1,y1,x2,y2,v2\na.jpg,10.5,20,30,40,{cells}"))
    assert np.array_equal(faces.points[0], [*POINTS[0], [np.nan, np.nan]], equal_nan=True)


@pytest.mark.parametrize(
    ("text", "expected_files"),
    [
        ("file,build,x0,y0,x1,y1\na.jpg,slim,10,20,30,40\nb.jpg,average,10,20,30,40", ["a.jpg", "b.jpg"]),
        ("build,file,x0,y0,x1,y1\nslim,a,10,20,30,40\naverage,b,10,20,30,40", ["a", "b"]),
        ("file,build,x0,y0,x1,y1\n001,slim,10,20,30,40\n002,average,10,20,30,40", ["001", "002"]),
        ("file,build,x0,y0,x1,y1\na.jpg,average,10,20,30,40\nAverage,,10,20,30,40", ["a.jpg"]),
        (",file,x0,y0,x1,y1\n0,a.jpg,10,20,30,40\n1,Total,10,20,30,40", ["a.jpg"]),
    ],
)
def test_csv_summary_row_is_distinguished_from_an_attribute_value(text, expected_files):
    assert read_labels(write_text("labels.csv", text)).files == expected_files


@pytest.mark.parametrize("coordinate", ["10.5", "10,5"])
def test_csv_comma_in_an_image_name_is_not_a_decimal_separator(coordinate):
    faces = read_labels(write_text("labels.csv", f"img_1,2.jpg;{coordinate};20;30;40"))
    assert faces.files == ["img_1,2.jpg"]
    assert faces.points.tolist() == POINTS


def test_csv_skips_mucts_mirrored_faces_which_have_no_image():
    write_image("i000qa-fn.jpg")
    path = write_text("muct.csv", "name,tag,x00,y00,x01,y01\ni000qa-fn,0,10,20,30,40\nir000qa-fn,0,10,20,30,40")
    assert read_labels(path).files == ["i000qa-fn.jpg"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,10,20,30", "expected x, y pairs"),
        ("a.jpg,10,20,30,40\nb.jpg,10,20", "line 2: this row has 3 cells, expected 5"),
        ("a.jpg,10,20,3o,40", "line 1, column 4: expected a coordinate, got '3o'"),
        ("a.jpg;10,5;20;1.300;40", "column 4: expected a coordinate, got '1.300'"),
        ("file,x0,y0,x1,z1\na.jpg,10,20,30,40", "column 4: `x1`"),
        ("file,left,top,width,height,face,x0,y0\na.jpg,5,6,50,60,0,0.3,0.4", "coordinates are normalized"),
        ("a.jpg,-40,20,-30,-40", "75% of the coordinates are negative"),
        ("file,width,height,x0,y0\na.jpg,400,200,30,40", "labelled at 400x200, now 200x100"),
    ],
)
def test_csv_invalid_content_is_reported(text, message):
    write_image("a.jpg")
    with pytest.raises(UserError, match=message):
        read_labels(write_text("labels.csv", text))


@pytest.mark.parametrize("separator", ["/", "\\", ","])
def test_deeplabcut_project_merges_the_labels_of_all_videos(separator):
    padding = ",," if separator == "," else ""
    header = f"scorer{padding},me,me,me,me\nbodyparts{padding},eye,eye,nose,nose\ncoords{padding},x,y,x,y\n"
    for video, values in [("one", "10.5,20,30,40"), ("two", ",,50,60")]:
        write_image(f"labeled-data/{video}/img0.png")
        image_name = separator.join(["labeled-data", video, "img0.png"])
        write_text(f"labeled-data/{video}/CollectedData_me.csv", f"{header}{image_name},{values}\n")
        write_text(f"labeled-data/{video}/machinelabels.csv", f"{header}{image_name},1,2,3,4\n")
    faces = read_labels(Path())
    assert faces.files == ["labeled-data/one/img0.png", "labeled-data/two/img0.png"]
    assert faces.point_names == ("eye", "nose")
    assert np.nan_to_num(faces.points).tolist() == [*POINTS, [[0, 0], [50, 60]]]
    single_video_faces = read_labels(Path("labeled-data/two/CollectedData_me.csv"))
    assert list(single_video_faces.group_indices_by_image()) == [Path("labeled-data/two/img0.png")]


def test_deeplabcut_individuals_are_separate_faces():
    write_image("a.png")
    lines = ["scorer" + ",me" * 6, "individuals,a,a,b,b,single,single", "bodyparts,nose,nose,nose,nose,door,door"]
    path = write_text("labels.csv", "\n".join([*lines, "coords,x,y,x,y,x,y", "a.png,11,12,13,14,15,16"]))
    assert read_labels(path).points.tolist() == [[[11, 12]], [[13, 14]]]


@pytest.mark.parametrize("config", ["kpt_shape: [3, 3]", ""])
@pytest.mark.parametrize("directory", ["set", "set/labels"])
def test_yolo_normalized_coordinates_are_converted_to_pixels(directory, config):
    write_yolo_dataset(config=config)
    faces = read_labels(Path(directory))
    assert [path.resolve() for path in faces.group_indices_by_image()] == sorted(Path.cwd().glob("set/images/*/a.jpg"))
    assert np.nan_to_num(faces.points).tolist() == [[[50, 50], [150, 25], [0, 0]]] * 2
    assert faces.boxes == pytest.approx(np.array([[50, 40, 100, 20]] * 2))


def test_yolo_config_declares_two_values_per_point_and_the_names():
    write_yolo_dataset("0 0.5 0.5 0.5 0.2 0.25 0.5 1 0.25 0.5 1", "kpt_shape: [3, 2]\nkpt_names:\n  0: [a, b, c]")
    faces = read_labels(Path("set/data.yaml"))
    assert faces.points[0].tolist() == [[50, 50], [200, 25], [100, 100]]
    assert faces.point_names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("row", "config", "message"),
    [
        (YOLO_ROW, "kpt_shape: [4, 3]", r"a\.txt, line 1: expected 17 values"),
        (YOLO_ROW, "kpt_shape: 3", "kpt_shape must be"),
        ("0 0.5 0.5 0.5 0.2", "", "a box and no keypoints"),
        ("0 0.5 0.5 0.5 0.2 0.1 0.1 0.2 0.2", "", "Add a data.yaml"),
        ("0 50 50 40 20 25 50 2", "", "must be normalized, got 50"),
        (f"{YOLO_ROW}\n0 0,5", "", "line 2: a YOLO row contains only numbers"),
        (f"{YOLO_ROW}\n1{YOLO_ROW[1:]}", "kpt_shape: [3, 3]\nnames: [face, hand]", "categories `face`, `hand`"),
        (f"{YOLO_ROW}\n1{YOLO_ROW[1:]}", "kpt_shape: [3, 3]\nnames: [face, face]", "categories `face`, `face`"),
    ],
)
def test_yolo_invalid_content_is_reported(row, config, message):
    write_yolo_dataset(row, config)
    with pytest.raises(UserError, match=message):
        read_labels(Path("set"))


def test_csv_with_one_row_per_point_is_rejected():
    with pytest.raises(UserError, match="3 columns precede the image name"):
        read_labels(write_text("labels.csv", "eye,10,20,a.jpg,200,100\nnose,30,40,a.jpg,200,100\n"))


def test_read_predictions_drops_the_summary_row():
    rows = [f"{index}.jpg,0,0,10,10,{index},0.5,0.5" for index in range(3)]
    text = "\n".join(["file,left,top,width,height,face,x0,y0", *rows, "Total,0,0,30,30,3,1.5,1.5"])
    assert read_predictions(write_text("predictions.csv", text)).files == ["0.jpg", "1.jpg", "2.jpg"]
