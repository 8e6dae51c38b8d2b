"""`import facepoints`, as a notebook uses it."""

import io
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from skimage.transform import estimate_transform, warp

import facepoints
from utils.inference.pose import HeadPoseEstimator
from utils.runs.run import load_mean_shape_3d
from utils.schemes import IBUG

PUPILS = np.array([[204, 101], [247, 104]])  # the astronaut's pupils, located by inspecting the image


def get_eye_centers(points):
    return np.stack([points[36:42].mean(0), points[42:48].mean(0)])


@pytest.fixture(scope="module")
def find():
    return facepoints.load_finder("realtime")


@pytest.fixture(scope="module")
def default_finder():
    return facepoints.load_finder("default")


def test_import_is_lazy_and_does_not_conflict_with_user_utils_and_models(root, get_trained_run, astronaut):
    forest_run = get_trained_run("forest --epochs 2 --pose-trees 2 --images 40")
    # Training wrote a cache of compiled code under the name `models.forest`.
    astronaut.save("me.png")
    for name in ("utils.py", "models.py"):
        Path(name).write_text("raise SystemExit('a user module was imported')")
    program = f"""
import sys
sys.path.append({str(root)!r})
import facepoints
assert not {{"numpy", "torch"}} & set(sys.modules)
assert facepoints.load_finder({str(forest_run)!r})("me.png").shape == (1, 10, 2)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def encode_png(rgb):
    Image.fromarray(rgb).save(stream := io.BytesIO(), "png")
    return stream.getvalue()


IMAGE_CONVERTERS = {
    "bytes": lambda rgb: encode_png(rgb),
    "file object": lambda rgb: io.BytesIO(encode_png(rgb)),
    "Pillow": lambda rgb: Image.fromarray(rgb),
    "Pillow, palette": lambda rgb: Image.fromarray(rgb).quantize(),
    "grayscale": lambda rgb: np.asarray(Image.fromarray(rgb).convert("L")),
    "grayscale, one channel first": lambda rgb: np.asarray(Image.fromarray(rgb).convert("L"))[None],
    "RGBA": lambda rgb: np.asarray(Image.fromarray(rgb).convert("RGBA")),
    "16 bits": lambda rgb: rgb.astype(np.uint16) * 257,
    "int64": lambda rgb: rgb.astype(int),
    "floats from 0 to 1": lambda rgb: rgb / 255,
    "floats from 0 to 255": lambda rgb: rgb.astype(np.float32),
    "BGR with reversed channels": lambda rgb: rgb[..., ::-1].copy()[..., ::-1],
    "Fortran order": np.asfortranarray,
    "tensor": lambda rgb: torch.tensor(rgb).permute(2, 0, 1),
    "batch of one, with gradient": lambda rgb: torch.tensor(rgb / 255, requires_grad=True).permute(2, 0, 1)[None],
    "bf16 tensor": lambda rgb: torch.tensor(rgb / 255).bfloat16(),
}


@pytest.mark.parametrize("kind", IMAGE_CONVERTERS)
def test_every_image_type_matches_points_from_path(find, astronaut, kind):
    astronaut.save("me.png")
    assert np.linalg.norm(find(IMAGE_CONVERTERS[kind](np.asarray(astronaut))) - find("me.png"), axis=-1).mean() < 1


@pytest.mark.parametrize(
    ("image", "boxes", "cause"),
    [
        (None, None, "None"),
        (["a.jpg", "b.jpg"], None, "at a time"),
        (np.zeros((2, 3, 64, 64)), None, "batch of 2"),
        (np.zeros((64, 64, 7)), None, r"\(64, 64, 7\)"),
        (np.full((64, 64), np.nan), None, "nan"),
        (np.linspace(-2, 2, 4096).reshape(64, 64), None, "-2"),
        ("nonesuch.jpg", None, "no such file"),
        (np.zeros((64, 64)), [1, 2, 3], "boxes must be"),
        (np.zeros((64, 64)), [0.1, 0.1, 0.5, 0.5], "smaller than a pixel"),
        (np.zeros((64, 64)), [100, 0, 20, 20], "outside"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(find, image, boxes, cause):
    with pytest.raises(facepoints.UserError, match=cause):
        find(image, boxes)


def test_finder_returns_one_face_per_box_and_empty_array_without_faces(find, astronaut):
    for points in find(astronaut, boxes=[[178, 78, 92, 92], [0, 0, 512, 512]]):
        assert abs(get_eye_centers(points) - PUPILS).max() < 3
    assert find(astronaut, boxes=[]).shape == find(np.zeros((1, 1))).shape == (0, 68, 2)


@pytest.mark.parametrize(("yaw", "pitch", "roll"), [(0, 0, 0), (35, 0, 0), (-20, 15, 40), (10, -25, -170)])
def test_estimate_poses_recovers_applied_rotation(yaw, pitch, roll):
    shape = load_mean_shape_3d()
    rotated_shape = Rotation.from_euler("xyz", [-pitch, -yaw, roll], degrees=True).apply(shape)
    if not roll:
        chin_to_nose = rotated_shape[30] - rotated_shape[8]
        assert np.sign(chin_to_nose[0].round(2)) == np.sign(yaw)
    poses = HeadPoseEstimator(IBUG, shape[:, :2]).estimate_poses(80 * rotated_shape[None, :, :2] + 200)
    assert poses[0] == pytest.approx((yaw, pitch, roll), abs=0.5)


@pytest.mark.parametrize("degrees", [25, 90, 135, 180, 250])
def test_eye_centers_and_roll_follow_image_rotation(default_finder, astronaut, degrees):
    [upright_face] = default_finder.faces(astronaut)
    [face] = default_finder.faces(astronaut.rotate(-degrees, Image.Resampling.BICUBIC))
    rotation = np.exp(1j * np.radians(degrees))
    assert abs((get_eye_centers(face.points) - 255.5) @ [1, 1j] - rotation * ((PUPILS - 255.5) @ [1, 1j])).max() < 3
    assert abs((face.pose.roll - upright_face.pose.roll - degrees + 180) % 360 - 180) < 3
    assert (abs(face.points[30] - face.box[:2] - face.box[2:] / 2) < face.box[2:] / 4).all()


def test_aligned_crop_matches_arcface_alignment(find, astronaut):
    pixels = np.array(astronaut)
    (face,) = find.faces(pixels)
    pixels[:] = 0  # as a webcam loop reuses its buffer
    alignment_points = np.vstack([get_eye_centers(face.points), face.points[[30, 48, 54]]])
    arcface_points = [
        [38.2946, 51.6963],
        [73.5318, 51.5014],
        [56.0252, 71.7366],
        [41.5493, 92.3655],
        [70.7299, 92.2041],
    ]
    similarity = estimate_transform("similarity", alignment_points, np.array(arcface_points))
    expected = 255 * warp(np.asarray(astronaut), similarity.inverse, output_shape=(112, 112))
    assert abs(face.aligned(112) - expected).mean() < 1.5


def test_small_face_is_found_in_large_image(find, astronaut):
    image = Image.new("RGB", (3000, 2000), "grey")
    image.paste(astronaut.resize((256, 256)), (2000, 700))
    (points,) = find(image)
    assert abs(get_eye_centers(points) - (PUPILS / 2 + [2000, 700])).max() < 2


def test_confidence_is_low_without_face_and_occlusion_increases_expected_error(default_finder, astronaut):
    face, rocket_prediction, background_prediction = default_finder.faces(
        astronaut, [[178, 78, 92, 92], [380, 100, 90, 90], [330, 20, 30, 30]]
    )
    assert face.confidence > 0.9
    assert rocket_prediction.confidence < 0.1
    assert background_prediction.confidence < 0.1
    occluded_image = np.array(astronaut)
    occluded_image[118:200, 160:290] = occluded_image[400:482, 50:180]
    expected_errors = default_finder.faces(occluded_image, [face.box])[0].expected_error
    assert expected_errors[48:].mean() > 1.5 * max(expected_errors[36:48].mean(), face.expected_error[48:].mean())


@pytest.mark.parametrize("has_same_appearance", [True, False])
def test_crossing_faces_keep_their_track_ids(find, astronaut, has_same_appearance):
    front_face = astronaut.crop((150, 30, 300, 200))
    rear_face = (
        front_face if has_same_appearance else front_face.convert("L").transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    )
    tracker = facepoints.Tracker(find)
    nose_x_by_frame = []
    for offset_px in range(0, 320, 8):
        frame = Image.new("RGB", (480, 180), "grey")
        frame.paste(rear_face, (320 - offset_px, 0))
        frame.paste(front_face, (offset_px, 6))
        nose_x_by_frame.append({face.track: face.points[30, 0] for face in tracker(frame)})
    assert {track_id for nose_x_by_track in nose_x_by_frame for track_id in nose_x_by_track} == {0, 1}
    assert min(map(len, nose_x_by_frame)) == 1  # one face was occluded
    assert (
        sorted(nose_x_by_frame[0], key=nose_x_by_frame[0].get)
        == sorted(nose_x_by_frame[-1], key=nose_x_by_frame[-1].get)[::-1]
    )


@pytest.mark.parametrize("model", ["default", "realtime"])
def test_upside_down_faces_are_not_fitted_upright(real_data, model):
    find = facepoints.load_finder(model)
    for path in sorted(real_data.glob("imm_face_db/2?-1?.jpg")):
        (face,) = find.faces(Image.open(path).rotate(-179, Image.Resampling.BILINEAR, expand=True))
        assert abs(face.pose.roll) > 160, path


def test_tracked_face_is_dropped_in_the_first_frame_without_it(find, astronaut):
    for faceless_frame in (
        Image.new("RGB", astronaut.size, "grey"),
        astronaut.crop((0, 256, 512, 512)).resize(astronaut.size),
    ):
        tracker = facepoints.Tracker(find)
        assert [len(tracker(frame)) for frame in [astronaut] * 3 + [faceless_frame]] == [1, 1, 1, 0]


def test_library_prints_nothing_and_changes_no_global_setting(root, astronaut):
    astronaut.save("me.png")
    program = f"""
import sys
import cv2
from PIL import Image
sys.path.append({str(root)!r})
settings = (cv2.getNumThreads(), Image.MAX_IMAGE_PIXELS)
import facepoints
assert len(facepoints.load_finder().predict_batch(["me.png", Image.new("RGB", (9, 9))])) == 2
assert settings == (cv2.getNumThreads(), Image.MAX_IMAGE_PIXELS)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_finder_without_a_name_ignores_the_working_directory(root, default_finder, astronaut):
    for name in ("runs/mine", "default", "detector"):
        shutil.copytree(root / "weights/realtime", name)
    assert np.array_equal(facepoints.load_finder()(astronaut), default_finder(astronaut))


@pytest.fixture(scope="module")
def group_image(astronaut):
    """Return an image with one large face and four of about 36 px, in 640 x 480."""
    image = Image.new("RGB", (640, 480), "white")
    head_crop = astronaut.crop((125, 20, 325, 220))
    image.paste(head_crop.resize((400, 400)))
    for index in range(4):
        image.paste(head_crop.resize((80, 80), Image.Resampling.LANCZOS), (500, 20 + 110 * index))
    return image


@pytest.mark.parametrize("model", ["default", "realtime"])
def test_small_faces_are_detected_alongside_large_face(group_image, model):
    assert len(facepoints.load_finder(model)(group_image)) == 5


def test_max_faces_selects_largest_faces(find, group_image):
    limited_finder = facepoints.load_finder("realtime", max_faces=2)
    assert limited_finder(group_image) == pytest.approx(find(group_image)[:2])
    assert len(facepoints.Tracker(limited_finder)(group_image)) == 2


@pytest.mark.parametrize("options", [{"max_faces": 0}, {"max_faces": 1.5}, {"device": "cuda:99"}, {"device": "tpu"}])
def test_invalid_option_is_an_error(options):
    with pytest.raises(facepoints.UserError, match=r"max_faces|device|GPU"):
        facepoints.load_finder("realtime", **options)


def test_predict_batch_preserves_image_order(find, astronaut, group_image):
    images = [group_image, np.zeros((64, 64)), astronaut]
    results = find.predict_batch(images)
    assert list(map(len, results)) == [5, 0, 1]
    assert np.array_equal(results[2][0].points, find(astronaut)[0])
    with pytest.raises(facepoints.UserError, match="list of images"):
        find.predict_batch(np.asarray(astronaut))


def test_face_round_trips_through_pickle_and_json(find, astronaut):
    (face,) = find.faces(astronaut)
    restored_face = pickle.loads(pickle.dumps(face))
    assert np.array_equal(restored_face.aligned(), face.aligned())
    attributes = json.loads(json.dumps(restored_face.to_dict()))
    assert attributes["points"] == face.points.tolist()
    assert attributes["pose"]["yaw"] == face.pose.yaw


def test_regions_match_ibug_index_ranges(find, astronaut):
    (face,) = find.faces(astronaut)
    expected = {"jaw": (0, 17), "left_brow": (17, 22), "right_brow": (22, 27), "nose": (27, 36)}
    expected |= {"left_eye": (36, 42), "right_eye": (42, 48), "mouth": (48, 68)}
    assert {name: points.tolist() for name, points in face.regions.items()} == {
        name: face.points[start:end].tolist() for name, (start, end) in expected.items()
    }


def test_openness_is_height_divided_by_width_at_any_rotation(find, astronaut):
    (face,) = find.faces(astronaut)
    face.points[36:42] = [[0, 0], [10, -6], [20, -6], [30, 0], [20, 3], [10, 3]]
    face.points[42:48] = [[50, 0], [60, 2], [70, 2], [80, 0], [70, 2], [60, 2]]
    face.points[48:68] *= [1, 5]
    face.points[60:68] = [[0, 50], [10, 48], [20, 48], [30, 48], [40, 50], [30, 56], [20, 56], [10, 56]]
    face.points = face.points @ Rotation.from_euler("z", 100, degrees=True).as_matrix()[:2, :2]
    assert face.eye_openness == pytest.approx((0.3, 0))
    assert face.mouth_openness == pytest.approx(0.2)


def test_draw_faces_draws_points_on_a_copy(find, astronaut):
    pixels = np.array(astronaut)
    faces = find.faces(pixels)
    drawing = facepoints.draw_faces(pixels, faces)
    x, y = faces[0].points[30].round().astype(int)
    assert drawing[y, x, 0] > 2 * int(drawing[y, x, 1])
    assert np.array_equal(drawing[250:], pixels[250:])
    assert np.array_equal(pixels, astronaut)
