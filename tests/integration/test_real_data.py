"""Tests on the real data sets, which are in the directory $FACEPOINTS_DATA."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from utils.data.split import split_by_group
from utils.formats.asf import read_imm
from utils.formats.labels import read_labels
from utils.formats.lfw import read_lfw
from utils.geometry import compute_iou
from utils.image_groups import group_by_name
from utils.inference.photos import load_finder
from utils.inference.pipeline import predict_images
from utils.labels.validation import find_label_errors
from utils.metrics import compute_mean_shape
from utils.schemes import IBUG, SCHEMES


@pytest.fixture
def ibug_directory(real_data):
    return real_data / "ibug_300W_large_face_landmark_dataset"


def test_default_split_of_ibug_keeps_each_source_image_in_one_split(ibug_directory):
    faces = read_labels(ibug_directory / "labels_ibug_300W_train.xml")
    is_validation = split_by_group(faces, group_by_name(faces.files))

    def get_source_image(image_name):
        directory = image_name.split("/")[0]
        stem = Path(image_name).stem.replace("_mirror", "")
        if directory == "lfpw":
            return Path(image_name).parent, stem
        return directory, stem[:9] if directory == "ibug" else stem.split("_")[0]

    validation_images = set(map(get_source_image, faces[is_validation].files))
    training_images = set(map(get_source_image, faces[~is_validation].files))
    assert not validation_images & training_images
    assert 0.08 < is_validation.mean() < 0.12


def test_label_checks_keep_the_correct_faces_of_ibug_in_near_profile(ibug_directory):
    assert find_label_errors(read_labels(ibug_directory / "labels_ibug_300W_train.xml"), IBUG) == {}


def test_label_checks_keep_the_dark_profiles_of_merl_rav(run_script, real_data):
    labels_directory = real_data / "merl_rav"
    stderr = run_script(
        "data_prep.py", "points", labels_directory / "train.json", "--val", labels_directory / "val.json"
    ).err
    assert "image01928.jpg: point 26" in stderr
    assert "a different image" not in stderr


def test_mean_shape_of_each_scheme_is_symmetric(ibug_directory, real_data):
    for faces in (
        read_labels(ibug_directory / "bench_val.xml"),
        read_imm(real_data / "imm_face_db"),
        read_lfw(real_data / "lfw/lfw_ffd_ann.txt"),
    ):
        shape = compute_mean_shape(faces.boxes, faces.points)
        shape = (shape - shape.mean(0)) / np.ptp(shape[:, 0])
        assert abs(shape[SCHEMES[len(shape)].flip_indices] * [-1, 1] - shape).max() < 0.04


@pytest.mark.parametrize("model", ["default", "realtime"])
def test_shipped_weights_reproduce_their_recorded_mae(run_script, ibug_directory, root, model):
    run_script("predict.py", ibug_directory / "bench_val.xml", "--model", model)
    assert (pd.read_csv("predictions.csv")["confidence"] < 0.5).mean() < 0.02
    run_script("submit.py")
    run_script("grade.py", "submission.csv", "--labels", ibug_directory / "bench_val.xml")
    recorded_mae = pd.read_json(root / "weights" / model / "result.json", typ="series")["mae_px"]
    assert pd.read_csv("grades.csv")["mae"][0] == pytest.approx(recorded_mae, abs=0.02)


def test_kaggles_test_xml_yields_137088_rows(run_script, ibug_directory):
    run_script("predict.py", ibug_directory / "labels_ibug_300W_test_parsed.xml", "--model", "realtime")
    run_script("submit.py")
    assert pd.read_csv("submission.csv")["Id"].tolist() == list(range(137_088))


def test_every_imm_image_has_exactly_one_face(run_script, real_data):
    run_script("predict.py", real_data / "imm_face_db", "--model", "realtime")
    assert pd.read_csv("predictions.csv")["file"].value_counts().tolist() == [1] * 240


def test_recall_on_ibug_validation_faces_is_at_least_99_percent(ibug_directory):
    faces = read_labels(ibug_directory / "bench_val.xml")
    paths = np.array([(faces.directory / image_name).as_posix() for image_name in faces.files])
    detections = predict_images(load_finder("realtime"), list(faces.group_indices_by_image()))
    is_match = (compute_iou(faces.boxes[:, None], detections.boxes) >= 0.3) & (
        paths[:, None] == np.array(detections.files)
    )
    assert is_match.any(1).mean() >= 0.99


def test_yaw_has_the_correct_sign_on_imm_profile_views(real_data):
    finder = load_finder("realtime")
    for view_number, expected_sign in (("3", -1), ("4", 1)):
        yaws = [finder.faces(path)[0].pose.yaw for path in real_data.glob(f"imm_face_db/*-{view_number}?.jpg")]
        assert (np.sign(yaws) == expected_sign).sum() >= 38
