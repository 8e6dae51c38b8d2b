import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from utils.formats.labels import read_labels
from utils.formats.predictions import read_predictions
from utils.geometry import compute_iou
from utils.images.video import open_video_writer, read_frames
from utils.inference.boxes import predict_annotations
from utils.inference.detector import Detector
from utils.inference.ensemble import load_ensemble
from utils.inference.photos import load_finder
from utils.runs.run import SHIPPED_DIRECTORY, read_run

PUPILS = np.array([[204, 101], [247, 104]])  # the astronaut's pupils, located by inspecting the image


def get_eye_centers(points):
    return np.stack([points[..., 36:42, :].mean(-2), points[..., 42:48, :].mean(-2)], -2)


def test_validation_mae_equals_submission_mae(run_script, sample):
    labels_path = sample / "ibug/test_labels.xml"
    run_script("data_prep.py", "ibug", sample / "ibug/train.xml", "--val", labels_path)
    run_script("train.py", "emtcnn", "--size", 32, "--epochs", 2, "--mirror-average")
    assert "Model: runs/emtcnn" in run_script("predict.py", sample / "ibug/test.xml").out
    run_script("submit.py")
    mae_px = abs(pd.read_csv("submission.csv")["Predicted"] - read_labels(labels_path).points.ravel()).mean()
    assert mae_px == pytest.approx(read_run(next(Path("runs").iterdir())).result["mae_px"], abs=0.05)


def test_default_model_is_only_user_run_or_else_shipped_model(
    run_script, run_failing_script, sample, cartoon_model, get_trained_run
):
    command = ["predict.py", sample / "ibug/test.xml"]
    shutil.copytree(get_trained_run("part1 --epochs 1"), "runs/nose")
    assert "shipped weights 'default'" in run_script(*command).out
    shutil.copytree(cartoon_model, "runs/a")
    assert "Model: runs/a" in run_script(*command).out
    shutil.copytree(cartoon_model, "runs/b")
    assert "runs/a\n  runs/b" in run_failing_script(*command)


def test_several_models_are_averaged_unless_their_schemes_differ(
    run_script, run_failing_script, sample, cartoon_model, get_trained_run
):
    def predict_points(*models):
        run_script("predict.py", sample / "ibug/test.xml", "--model", *models)
        return read_predictions(Path("predictions.csv")).points

    copied_model = shutil.copytree(SHIPPED_DIRECTORY / "realtime", "other")
    assert predict_points(cartoon_model, copied_model) == pytest.approx(
        (predict_points(cartoon_model) + predict_points(copied_model)) / 2, abs=1e-4
    )
    assert "different keypoint schemes" in run_failing_script(
        "predict.py", sample / "ibug/test.xml", "--model", "realtime", get_trained_run("part1 --epochs 1")
    )


def test_ensemble_of_the_shipped_models_is_the_mean_of_its_members(astronaut):
    boxes = [[178, 78, 92, 92], [130, 30, 190, 190], [0, 0, 512, 512], [380, 100, 90, 90]]
    member_points = [load_finder(name)(astronaut, boxes) for name in ("default", "realtime")]
    assert load_finder("default", "realtime")(astronaut, boxes) == pytest.approx(
        np.mean(member_points, axis=0), abs=1e-4
    )


def test_prediction_is_independent_of_other_boxes(run_script, astronaut):
    astronaut.resize((2048, 2048)).save("me.jpg")
    box = [712, 312, 400, 400]
    other_boxes = [[0, 0, 2048, 2048], [800, 400, 100, 100]] + [[600, 200, 700, 700]] * 30
    points = []
    for boxes in ([box], [box, *other_boxes]):
        write_boxes("boxes.xml", [("me.jpg", box) for box in boxes])
        run_script("predict.py", "boxes.xml", "--model", "realtime")
        points.append(read_predictions(Path("predictions.csv")).points[0])
    assert points[0] == pytest.approx(points[1], abs=1e-3)  # fp32 rounding depends on the batch


def test_user_run_never_calls_the_detector_on_a_box(run_script, astronaut, monkeypatch):
    astronaut.save("me.png")
    write_boxes("boxes.xml", [("me.png", box) for box in ([0, 0, 512, 512], [380, 100, 90, 90])])
    shutil.copytree(SHIPPED_DIRECTORY / "realtime", "runs/mine")
    monkeypatch.setattr(Detector, "detect", detect := Mock(side_effect=AssertionError))
    run_script("predict.py", "boxes.xml")
    assert pd.read_csv("predictions.csv")["confidence"][1] < 0.5
    assert not detect.called


def test_calibration_file_adds_confidence_without_changing_points(get_trained_run, sample, root):
    run_directory = shutil.copytree(get_trained_run("emtcnn --size 32 --epochs 1"), Path("run"))
    labels = read_labels(sample / "ibug/test_labels.xml")
    uncalibrated_predictions = predict_annotations(load_ensemble(run_directory), labels)
    shutil.copy(root / "tests/released/confidence.json", run_directory)
    calibrated_predictions = predict_annotations(load_ensemble(run_directory), labels)
    assert uncalibrated_predictions.confidences is None
    assert calibrated_predictions.confidences.shape == (len(labels),)
    assert np.array_equal(calibrated_predictions.points, uncalibrated_predictions.points)


def test_shipped_model_is_reported_for_any_path(run_script, astronaut):
    astronaut.save("me.png")
    Path("link").symlink_to(SHIPPED_DIRECTORY / "realtime")
    for path in ("link", os.path.relpath(SHIPPED_DIRECTORY / "default/../realtime")):
        assert "'realtime', not a model of your own" in run_script("predict.py", "me.png", "--model", path).out


def test_rows_keep_xml_order_when_an_image_is_repeated(run_script, sample, cartoon_model):
    labels = read_labels(sample / "ibug/test_labels.xml")[np.array([0, 1, 0])]
    image_elements = [
        f"<image file='{labels.directory / image_name}'>"
        f"<box left='{x}' top='{y}' width='{w}' height='{h}' ignore='1'/></image>"
        for image_name, (x, y, w, h) in zip(labels.files, labels.boxes, strict=True)
    ]
    Path("boxes.xml").write_text(f"<dataset><images>{''.join(image_elements)}</images></dataset>")
    run_script("predict.py", "boxes.xml", "--model", cartoon_model, "--draw", "drawn")
    assert list(pd.read_csv("predictions.csv"))[:5] == ["file", "left", "top", "width", "height"]
    assert abs(read_predictions(Path("predictions.csv")).points - labels.points).mean((1, 2)).max() < 5
    assert len(list(Path("drawn").glob("*.jpg"))) == 2


def test_part_1_uses_whole_image_as_box(run_script, sample, get_trained_run):
    run_script("predict.py", sample / "imm/images/33-1f.jpg", "--model", get_trained_run("part1 --epochs 1"))
    assert pd.read_csv("predictions.csv").loc[0, "left":"height"].tolist() == [0, 0, 320, 240]
    run_script("predict.py", sample / "ibug/test.xml", "--model", get_trained_run("part1 --epochs 1"))
    assert not pd.read_csv("predictions.csv")[["left", "top"]].to_numpy().any()


def test_directory_input_handles_exif_grayscale_and_hidden_files(run_script, astronaut):
    Path("my photos").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    astronaut.rotate(90).save("my photos/a rotated é.JPG", exif=exif)
    astronaut.convert("L").save("my photos/b.png")
    Image.new("RGB", (9, 9)).save("my photos/c.png")
    for name in (".DS_Store", "._b.png", "list.txt"):
        Path("my photos", name).write_bytes(b"\0\1")
    result = run_script("predict.py", "my photos", "--out", "points.json", "--draw", "my photos")
    assert result.err.strip() == "my photos/c.png: no face found."
    faces = json.loads(Path("points.json").read_text())
    assert [face["file"] for face in faces] == ["my photos/a rotated é.JPG", "my photos/b.png"]
    assert abs(get_eye_centers(np.array([face["points"] for face in faces])) - PUPILS).max() < 3
    assert (
        "2 faces" in run_script("predict.py", "my photos", "--draw", "my photos").out
    )  # the drawings are skipped as inputs


def test_group_close_up_and_rotated_faces_are_found(astronaut):
    find = load_finder("realtime")
    group_image = Image.new("RGB", (900, 500), "white")
    for x, size in ((0, 512), (520, 256)):
        group_image.paste(astronaut.resize((size, size)), (x, 0))
    assert abs(get_eye_centers(find(np.asarray(group_image))) - [PUPILS, PUPILS / 2 + [520, 0]]).max() < 4
    close_up = astronaut.crop((175, 65, 275, 180)).resize((1000, 1150))
    assert abs(get_eye_centers(find(np.asarray(close_up)))[0] / 10 + [175, 65] - PUPILS).max() < 4
    ((left_eye, right_eye),) = get_eye_centers(find(np.asarray(astronaut.rotate(-28, center=(225, 120)))))
    assert np.degrees(np.arctan2(*(right_eye - left_eye)[::-1])) == pytest.approx(28 + 4, abs=4)


def test_points_are_independent_of_box_convention(run_script, astronaut):
    astronaut.save("me.png")
    points_per_box = []
    for box in ("178,78,92,92", "160,45,125,145", "185,90,75,75"):
        run_script("predict.py", "me.png", "--box", box)
        points_per_box.append(read_predictions(Path("predictions.csv")).points)
    assert np.ptp(points_per_box, axis=0).mean() < 0.3


def test_model_labelled_xml_is_accepted_as_training_data(run_script, astronaut, sample):
    astronaut.save("a.jpg")
    run_script("predict.py", "a.jpg", "--model", "realtime", "--out", "labels/more.xml")
    assert abs(get_eye_centers(read_labels(Path("labels/more.xml")).points) - PUPILS).max() < 4
    result = run_script("data_prep.py", "ibug", "labels/more.xml", "--val", sample / "ibug/test_labels.xml")
    assert "1 faces to train on" in result.out


def test_corrupt_images_are_listed_and_output_is_unchanged(run_script, run_failing_script, astronaut):
    astronaut.save("a.jpg")
    Path("b.jpg").write_bytes(Path("a.jpg").read_bytes()[:3000])
    Path("c.jpg").write_text("<html>")
    run_script("predict.py", "a.jpg", "--model", "realtime")
    previous_output = Path("predictions.csv").read_text()
    message = run_failing_script("predict.py", "a.jpg", "b.jpg", "c.jpg", "--model", "realtime")
    assert "b.jpg" in message
    assert "c.jpg" in message
    assert Path("predictions.csv").read_text() == previous_output
    assert "cannot be used" not in run_failing_script(
        "predict.py", "a.jpg", "--model", "realtime", "--detector", "nonesuch"
    )
    assert "--min-face -5" in run_failing_script("predict.py", "a.jpg", "--min-face", -5)
    assert "would be lost" in run_failing_script("predict.py", "a.jpg", "--out", "a.jpg")


def test_video_face_is_tracked_until_it_leaves_the_frame(run_script, astronaut):
    with open_video_writer(Path("clip.mp4")) as write_frame:
        for frame_index in range(30):
            write_frame(
                frame_index / 25,
                np.roll(astronaut, 4 * frame_index, axis=1)[:301] if frame_index < 24 else np.asarray(astronaut)[211:],
            )
    run_script("predict.py", "clip.mp4", "--model", "realtime", "--draw", "drawn")
    assert pd.read_csv("predictions.csv")["frame"].tolist() == list(range(24))
    assert not pd.read_csv("predictions.csv")["track"].any()
    expected = PUPILS + np.arange(24)[:, None, None] * [4, 0]
    assert abs(get_eye_centers(read_predictions(Path("predictions.csv")).points) - expected).max() < 4
    assert [
        round(25 * timestamp_seconds) for timestamp_seconds, _ in read_frames(Path("drawn/clip_points.mp4"))
    ] == list(range(30))


def write_boxes(xml_path, entries):
    image_elements = [
        f"<image file='{image_name}'><box left='{x}' top='{y}' width='{w}' height='{h}'/></image>"
        for image_name, (x, y, w, h) in entries
    ]
    Path(xml_path).write_text(f"<dataset><images>{''.join(image_elements)}</images></dataset>")


def test_xml_box_convention_does_not_affect_points_and_boxes_are_preserved(run_script, astronaut):
    astronaut.save("me.png")
    boxes = [[178, 78, 92, 92], [130, 30, 190, 190], [198, 95, 54, 54], [0, 0, 512, 512], [380, 100, 90, 90]]
    write_boxes("boxes.xml", [("me.png", box) for box in boxes])
    result = run_script("predict.py", "boxes.xml")
    table = pd.read_csv("predictions.csv")
    assert table.loc[:, "left":"height"].to_numpy().tolist() == boxes
    assert list(table)[5:8] == ["face", "confidence", "x0"]
    assert (table["confidence"] > 0.5).tolist() == [True, True, True, True, False]  # the last box has no face
    assert "me.png: face 4" in result.err
    assert abs(get_eye_centers(read_predictions(Path("predictions.csv")).points[:4]) - PUPILS).max() < 3
    run_script("predict.py", "boxes.xml", "--out", "labels.xml")
    assert len(read_labels(Path("labels.xml"))) == 4  # the low-confidence face is marked `ignore`


@pytest.mark.parametrize("box_scale", [0.6, 1.3, 1.6])
def test_scaled_boxes_have_similar_error_to_original_boxes(run_script, sample, cartoon_model, box_scale):
    labels = read_labels(sample / "ibug/test_labels.xml")
    maes_px = []
    for size_increase in (0, box_scale - 1):
        boxes = labels.boxes + size_increase * labels.boxes[:, [2, 3, 2, 3]] * [-0.5, -0.5, 1, 1]
        write_boxes("boxes.xml", zip(labels.files, boxes, strict=True))
        run_script("predict.py", "boxes.xml", "--images", labels.directory, "--model", cartoon_model)
        maes_px.append(abs(read_predictions(Path("predictions.csv")).points - labels.points).mean())
    assert maes_px[1] < 1.3 * maes_px[0]


def test_points_of_exif_rotated_image_are_in_coordinate_frame_of_box(run_script, astronaut):
    exif = Image.Exif()
    exif[0x0112] = 6
    astronaut.rotate(90).save("me.jpg", exif=exif)
    for box, expected_eyes in (([178, 78, 92, 92], PUPILS), ([78, 242, 92, 92], [0, 511] + PUPILS[:, ::-1] * [1, -1])):
        write_boxes("boxes.xml", [("me.jpg", box)])
        run_script("predict.py", "boxes.xml", "--model", "realtime")
        predictions = read_predictions(Path("predictions.csv"))
        assert predictions.boxes.tolist() == [box]
        assert abs(get_eye_centers(predictions.points) - expected_eyes).max() < 3


def test_labelled_xml_prints_warning_and_mae(run_script, sample, cartoon_model):
    labels_path = sample / "ibug/test_labels.xml"
    result = run_script("predict.py", labels_path, "--model", cartoon_model)
    mae_px = abs(read_predictions(Path("predictions.csv")).points - read_labels(labels_path).points).mean()
    assert f"40 labelled faces: MAE {mae_px:.3f} px" in result.out
    assert "not Kaggle's test file" in result.err


def test_detected_face_is_kept_despite_inaccurate_points(run_script, cartoon_model, astronaut):
    astronaut.save("me.png")
    run_script("predict.py", "me.png", "--model", cartoon_model)  # trained only on synthetic faces
    (box,) = read_predictions(Path("predictions.csv")).boxes
    assert compute_iou(box, np.array([175, 70, 100, 100])) > 0.5


def test_coco_and_pts_points_match_json_points(run_script, astronaut):
    astronaut.save("me.png")
    for output_arguments in (["me.json"], ["me.coco.json"], ["labels", "--format", "pts"]):
        run_script("predict.py", "me.png", "--model", "realtime", "--out", *output_arguments)
    (face,) = json.loads(Path("me.json").read_text())
    assert (len(face["pose"]), len(face["expected_error"])) == (3, 68)
    coco_keypoints = json.loads(Path("me.coco.json").read_text())["annotations"][0]["keypoints"]
    assert np.reshape(coco_keypoints, (68, 3))[:, :2] == pytest.approx(np.array(face["points"]), abs=0.01)
    pts_points = np.loadtxt("labels/me.pts", skiprows=3, max_rows=68)
    assert pts_points - 1 == pytest.approx(np.array(face["points"]), abs=0.01)


def test_invalid_arguments_are_rejected_and_no_file_is_changed(run_failing_script, sample, astronaut):
    astronaut.save("me.jpg")
    Path("me_points.jpg").write_text("mine")
    assert "me_points.jpg" in run_failing_script("predict.py", "me.jpg", "--model", "realtime", "--draw", ".")
    assert Path("me_points.jpg").read_text() == "mine"
    assert "--draw" in run_failing_script("predict.py", "me.jpg", "--out", "new.jpg")
    assert "--box is for images" in run_failing_script("predict.py", sample / "ibug/test.xml", "--box", "1,1,50,50")
    write_boxes("boxes.xml", [("me.jpg", [0.3, 0.1, 0.2, 0.2])])
    assert "me.jpg: the box 0.3,0.1,0.2,0.2 is smaller than a pixel" in run_failing_script("predict.py", "boxes.xml")
    assert not Path("predictions.csv").exists()


def test_untrained_or_nan_ensemble_member_is_named_in_error(run_failing_script, sample, cartoon_model, get_trained_run):
    command = ["predict.py", sample / "ibug/test.xml", "--model", cartoon_model]
    untrained_run = get_trained_run("emtcnn --size 32 --epochs 1 --lr 1e-12 --optimizer adam")
    assert f"{untrained_run} is untrained" in run_failing_script(*command, untrained_run)
    weights_path = shutil.copytree(cartoon_model, Path("nan_weights")) / "weights.safetensors"
    save_file(
        {name: value * np.nan if value.ndim == 4 else value for name, value in load_file(weights_path).items()},
        weights_path,
    )
    assert "nan_weights predicts NaN" in run_failing_script(*command, "nan_weights")


def test_video_display_rotation_is_applied(astronaut):
    with av.open("phone.mp4", "w") as container:
        stream = container.add_stream("libx264", width=512, height=512)
        if not hasattr(stream, "set_display_rotation"):
            pytest.skip("this PyAV cannot write a rotation")
        stream.set_display_rotation(-90)
        container.mux(stream.encode(av.VideoFrame.from_image(astronaut.rotate(90))) + stream.encode())
    assert abs(next(read_frames(Path("phone.mp4")))[1] - np.asarray(astronaut, float)).mean() < 8
