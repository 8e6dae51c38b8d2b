import csv
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from utils.annotations import Annotations
from utils.formats.dlib_xml import read_boxes
from utils.formats.predictions import write_predictions
from utils.geometry import transform_points, transform_to_crop
from utils.grading.kaggle import describe_test_set_mismatch, is_ibug_training_set
from utils.io.outputs import write_output
from utils.recipes import RECIPES

POSITIONS = st.floats(-3000, 9000)
SIZES = st.floats(1, 6000)
BOX_LISTS = st.lists(st.tuples(POSITIONS, POSITIONS, SIZES, SIZES), min_size=1, max_size=3)
IMAGE_NAMES = ["=0.jpg", "=1.jpg", "=2.jpg"]


def read_submitted_values():
    header, *rows = csv.reader(Path("submission.csv").read_text().splitlines())
    assert header == ["Id", "Predicted"]
    assert [row[0] for row in rows] == [str(index) for index in range(len(rows))]
    return np.array([float(row[1]) for row in rows])


def write_random_predictions(image_names=IMAGE_NAMES, point_count=68):
    """Write predictions.csv, and return its points in pixels."""
    boxes = np.array([[10.0 * index, -5, 100, 120] for index in range(len(image_names))])
    points_px = boxes[:, None, :2] + np.random.default_rng(0).uniform(0, 100, (len(image_names), point_count, 2))
    write_predictions(Path("predictions.csv"), Annotations(image_names, boxes, points_px))
    return points_px


@pytest.fixture
def install_kaggle_stub(monkeypatch):
    """Return a function that installs a stub of Kaggle's client, which records its arguments and prints `output`."""

    def install_stub(output):
        source = f"import sys\nopen('arguments', 'w').write(repr(sys.argv[1:]))\nprint({output!r})"
        Path("kaggle").write_text(f"#!{sys.executable}\n{source}")
        Path("kaggle").chmod(0o755)
        monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)

    return install_stub


@given(BOX_LISTS, st.sampled_from(["kaggle", "part2"]))
def test_labels_round_trip_through_crop_predictions_and_submission(run_script, boxes, recipe_name):
    boxes = np.array(boxes)
    labels = boxes[:, None, :2] + boxes[:, None, 2:] * np.random.default_rng(0).uniform(-0.3, 1.3, (len(boxes), 68, 2))
    crop_to_image = RECIPES[recipe_name].get_crop_transforms(boxes)
    network_output = transform_to_crop(crop_to_image, labels).astype(np.float32)
    points_px = transform_points(crop_to_image, network_output)
    write_predictions(Path("predictions.csv"), Annotations(["a.jpg"] * len(boxes), boxes, points_px))
    run_script("submit.py")
    assert read_submitted_values() == pytest.approx(labels.ravel(), abs=0.01)


@pytest.mark.parametrize("box_sizes", [[200, 200, 6], [40, 40, 40], [30]])
def test_small_off_center_boxes_are_accepted(run_script, box_sizes):
    boxes = np.array([[380.0, 380, size, size] for size in box_sizes])
    points_px = np.random.default_rng(0).uniform(200, 400, (len(boxes), 68, 2))
    write_predictions(Path("predictions.csv"), Annotations(IMAGE_NAMES[: len(boxes)], boxes, points_px))
    run_script("submit.py")
    assert read_submitted_values() == pytest.approx(points_px.ravel(), abs=0.001)


@pytest.mark.parametrize("max_value_px", [24, 224, 2000])
def test_predictions_in_pixels_are_rejected(run_failing_script, max_value_px):
    write_random_predictions()
    table = pd.read_csv("predictions.csv")
    table.loc[:, "x0":] = np.random.default_rng(0).uniform(0, max_value_px, (3, 136))
    table.to_csv("predictions.csv", index=False)
    assert "must be box-normalized, not in pixels" in run_failing_script("submit.py")


@pytest.mark.parametrize("face_count", [3, 1008])
def test_row_count_mismatch_is_reported(run_script, face_count):
    write_random_predictions(["a.jpg"] * face_count)
    assert ("not the 137,088" in run_script("submit.py")[0]) == (face_count != 1008)


@pytest.mark.parametrize("face_count", [1, 1008])
def test_subset_of_training_xml_is_not_uploaded(run_failing_script, install_kaggle_stub, face_count):
    install_kaggle_stub("Successfully submitted")
    write_random_predictions([f"/content/data/helen/trainset/{index}_1_mirror.jpg" for index in range(face_count)])
    assert "not uploaded, since it contains training faces" in run_failing_script("submit.py", "--kaggle", "cs194")
    assert not Path("arguments").exists()


def test_real_image_names_are_classified_as_training_or_test(real_data):
    directory = real_data / "ibug_300W_large_face_landmark_dataset"
    training_image_names = read_boxes(directory / "labels_ibug_300W_train.xml").files
    test_image_names = read_boxes(directory / "labels_ibug_300W_test_parsed.xml").files
    assert {is_ibug_training_set([image_name]) for image_name in training_image_names} == {True}
    assert {is_ibug_training_set([image_name]) for image_name in test_image_names} == {False}
    assert describe_test_set_mismatch(test_image_names) is None
    assert "training faces" in describe_test_set_mismatch(training_image_names[:1008])


def test_formula_in_image_name_is_escaped():
    write_random_predictions()
    assert pd.read_csv("predictions.csv")["file"][0] == "./=0.jpg"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_predictions_sorted_and_saved_by_excel_produce_identical_submission(run_script, encoding):
    points_px = write_random_predictions(["josé.jpg", "zoë.jpg"])
    table = pd.read_csv("predictions.csv")[::-1].rename(columns=str.upper)
    table.to_csv("excel.csv", sep=";", decimal=",", encoding=encoding)
    run_script("submit.py", "excel.csv")
    assert read_submitted_values() == pytest.approx(points_px.ravel(), abs=0.001)


@pytest.mark.parametrize(
    ("corrupt_table", "message"),
    [
        (lambda table: table.drop(1), "face 1 is missing"),
        (lambda table: table.assign(y5=[0.5, np.nan, 0.5]), "line 3: y5 is empty or NaN"),
        (lambda table: table.assign(x0=[0.5, 0.5, 230]), "line 4 (./=2.jpg): points lie far outside"),
        (lambda table: table.assign(width=[100, 0, 100]), "line 3 (./=1.jpg): the box has no area"),
        (lambda table: table.loc[:, :"y57"], "58 points per face"),
        (lambda table: table[:0], "no rows"),
    ],
)
def test_invalid_predictions_leave_previous_submission_unchanged(run_failing_script, corrupt_table, message):
    write_random_predictions()
    corrupt_table(pd.read_csv("predictions.csv")).to_csv("predictions.csv", index=False)
    write_output(Path("submission.csv"), b"previous")
    assert message in run_failing_script("submit.py")
    assert Path("submission.csv").read_text() == "previous"


def test_full_disk_reports_error_and_preserves_previous_submission(start_script):
    resource = pytest.importorskip("resource", reason="Windows has no file size limit to simulate a full disk")
    write_random_predictions()
    write_output(Path("submission.csv"), b"previous")
    process = start_script("submit.py", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)))
    assert process.communicate(timeout=120)[0].startswith("error: submission.csv: File too large")
    assert not list(Path().glob(".draft*"))
    assert Path("submission.csv").read_text() == "previous"


def test_upload_passes_message_as_one_argument(run_script, install_kaggle_stub):
    install_kaggle_stub("Successfully submitted")
    write_random_predictions()
    run_script("submit.py", "--kaggle", "cs194", "--message", "a; $(b)")
    expected_arguments = [
        "competitions",
        "submit",
        "cs194",
        "-f",
        str(Path("submission.csv").resolve()),
        "-m",
        "a; $(b)",
    ]
    assert Path("arguments").read_text() == repr(expected_arguments)


def test_rejected_upload_is_an_error_although_client_exits_with_0(run_failing_script, install_kaggle_stub):
    install_kaggle_stub("403: accept the rules first\nCould not submit to competition")
    write_random_predictions()
    message = run_failing_script("submit.py", "--kaggle", "cs194")
    assert "was not uploaded" in message
    assert "403: accept the rules first\n  Could not submit" in message
    assert len(read_submitted_values()) == 3 * 136
