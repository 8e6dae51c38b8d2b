import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from utils.annotations import Annotations
from utils.data.cache import read_cache
from utils.errors import UserError
from utils.formats.dlib_xml import write_labels
from utils.formats.labels import read_labels
from utils.formats.pts import write_pts
from utils.geometry import compute_iou
from utils.labels.scheme_inference import infer_scheme
from utils.metrics import compute_interocular_distances, compute_mae, compute_mean_shape, compute_nme
from utils.procrustes import KNOWN_SHAPES, to_xy
from utils.schemes import IBUG, IMM, LFW, SCHEMES, WFLW, KeypointScheme

SYMMETRIC_SHAPE = np.array([-50j, 30 - 10j, 60j, -30 - 10j, 0])
ASYMMETRIC_SHAPE = np.array([-30 + 60j, -30 - 50j, 50 - 35j, -30 - 10j, -10 + 60j])


@pytest.fixture(scope="module")
def faces(sample):
    return read_labels(sample / "ibug/train.xml")[np.arange(30)]


def make_noisy_labels(shape, max_degrees=15, object_count=30):
    """Return labels of `shape` with a random rotation, shift and noise."""
    rng = np.random.default_rng(0)
    rotations = np.exp(1j * np.radians(rng.uniform(-max_degrees, max_degrees, (object_count, 1))))
    points = (
        to_xy(shape * rotations)
        + rng.uniform(90, 150, (object_count, 1, 2))
        + rng.normal(0, 1, (object_count, len(shape), 2))
    )
    image_names = [f"objects/{index}.png" for index in range(object_count)]
    return Annotations(image_names, np.tile([0.0, 0, 240, 240], (object_count, 1)), points)


def write_objects(shape, object_count=12):
    labels = make_noisy_labels(shape, object_count=object_count)
    rng = np.random.default_rng(1)
    Path("objects").mkdir()
    for image_name, points in zip(labels.files, labels.points, strict=True):
        image = np.full((240, 240, 3), rng.integers(0, 90, 3), np.uint8)
        Image.fromarray(cv2.fillPoly(image, [points[:4].round().astype(np.int32)], (250, 200, 40))).save(image_name)
    write_pts(Path("objects"), labels)


@pytest.mark.parametrize("scheme", [IBUG, IMM, LFW, WFLW], ids=lambda scheme: scheme.name)
def test_known_scheme_is_recognized_and_mirror_pairs_of_shuffled_points_are_inferred(scheme):
    labels = make_noisy_labels(300 * KNOWN_SHAPES[scheme.name])
    permutation = np.random.default_rng(0).permutation(scheme.count)
    shuffled_scheme = infer_scheme(replace(labels, points=labels.points[:, permutation]))
    assert infer_scheme(labels) == scheme
    assert shuffled_scheme.name == "own"
    assert permutation[shuffled_scheme.flip_indices].tolist() == scheme.flip_indices[permutation].tolist()


def test_ten_custom_points_do_not_match_the_lfw_scheme(faces):
    scheme = infer_scheme(replace(faces, points=faces.points[:, [0, 8, 16, 19, 24, 30, 36, 45, 48, 54]]))
    assert (scheme.name, scheme.mirror_pairs) == ("own", ((0, 2), (3, 4), (6, 7), (8, 9)))


@pytest.mark.parametrize(
    ("shape", "max_degrees", "expected_pairs"),
    [
        (SYMMETRIC_SHAPE, 15, ((1, 3),)),
        (SYMMETRIC_SHAPE, 180, ((1, 3),)),
        (1j * SYMMETRIC_SHAPE, 15, None),
        (ASYMMETRIC_SHAPE, 15, None),
        (ASYMMETRIC_SHAPE, 180, None),
    ],
    ids=["upright", "any rotation", "horizontal axis", "asymmetric", "asymmetric, any rotation"],
)
def test_only_horizontally_symmetric_shapes_have_mirror_pairs(shape, max_degrees, expected_pairs):
    scheme = infer_scheme(make_noisy_labels(shape, max_degrees))
    assert (scheme.mirror_pairs if scheme.can_mirror else None) == expected_pairs


@pytest.mark.parametrize(
    "scheme", [*SCHEMES.values(), KeypointScheme(2, names=("é", "b"), is_face=False, can_mirror=False)]
)
def test_scheme_is_unchanged_by_a_json_round_trip(scheme):
    assert {KeypointScheme.from_dict(json.loads(json.dumps(scheme.to_dict())))} == {scheme}


def test_metrics_ignore_missing_labels_but_not_missing_predictions():
    targets = np.array([[[0, 0], [10, 0], [np.nan, np.nan]], [[np.nan, np.nan], [20, 0], [10, 10]]])
    boxes = np.array([[0, 0, 20, 20], [0, 0, 40, 40.0]])
    predictions = np.nan_to_num(targets, nan=999) + [3, 4]
    interocular_px = compute_interocular_distances(targets, boxes, KeypointScheme(3, eyes=((0,), (1,))))
    assert compute_mae(predictions, targets).tolist() == [3.5, 3.5]
    assert compute_nme(predictions, targets, interocular_px).tolist() == [50, 25]
    assert compute_mean_shape(boxes, targets).tolist() == [[0, 0], [0.5, 0], [0.25, 0.25]]
    assert np.isnan(compute_mae(predictions * np.nan, targets)).all()


def test_five_points_without_boxes_are_recognized_as_a_face_and_assigned_its_box(run_script, astronaut):
    points = np.array([[195, 101], [254, 104], [224, 127], [201, 139], [245, 142.0]])
    crop_origins = np.random.default_rng(0).integers(0, [130, 40], (6, 2))
    for index, (left, top) in enumerate(crop_origins.tolist()):
        astronaut.crop((left, top, left + 240, top + 240)).save(f"{index}.png")
    write_pts(
        Path(), Annotations([f"{index}.png" for index in range(6)], np.ones((6, 4)), points - crop_origins[:, None])
    )
    Path("val").mkdir()
    astronaut.rotate(8, center=(224, 127)).point(lambda value: 255 * (value / 255) ** 3).save("val/a.png")
    rotated_points = to_xy(((points - [224, 127]) @ [1, 1j]) * np.exp(-1j * np.radians(8))) + [224, 127]
    write_pts(Path("val"), Annotations(["val/a.png"], np.ones((1, 4)), rotated_points[None]))
    run_script("data_prep.py", "points", ".")
    cache = read_cache(Path("data/points"))
    assert (cache.scheme.is_face, cache.scheme.mirror_pairs, cache.scheme.nose_tip) == (True, ((0, 1), (3, 4)), (2,))
    dlib_box = np.array([179, 83, 87, 87]) - [*crop_origins[0], 0, 0]
    assert compute_iou(cache.faces.boxes[0], dlib_box) > 0.65


def test_scheme_file_overrides_the_inferred_scheme_of_non_face_objects(run_script, run_failing_script):
    write_objects(SYMMETRIC_SHAPE)
    assert "not on human faces, with 1 mirror pair" in run_script("data_prep.py", "points", "objects").out
    first_cache = read_cache(Path("data/points"))
    scheme_text = Path("data/points/scheme.toml").read_text()
    assert Image.open("data/points/scheme.png").width > 1000
    assert first_cache.is_validation.sum() == 2
    assert (first_cache.faces.boxes == [0, 0, 240, 240]).all()  # the boxes that predict.py will use

    edited_text = scheme_text.replace("names = []", 'names = ["top", "right", "tail", "left", "cross"]')
    Path("data/points/scheme.toml").write_text(
        edited_text.replace("[[1], [3]]", "[[0], [2]]") + "edge = [[0, 1, 2, 3, 0]]"
    )
    with pytest.raises(UserError, match="was edited"):
        read_cache(Path("data/points"))
    run_script("data_prep.py", "points", "objects")
    cache = read_cache(Path("data/points"))
    assert (cache.scheme.names[2], cache.scheme.outlines) == ("tail", [(0, 1, 2, 3, 0)])
    assert cache.interocular_px == pytest.approx(110, abs=6)
    assert not cache.has_identity(first_cache.identity)

    Path("data/points/scheme.toml").write_text(scheme_text.replace("[[1, 3]]", "[[1, 5]]"))
    assert "`mirror_pairs` must be pairs of points from 0 to 4" in run_failing_script(
        "data_prep.py", "points", "objects"
    )


def test_missing_points_are_stored_as_nan(run_script, faces):
    points = faces.points.copy()
    points[::3, :5] = -1
    write_labels(Path("labels.xml"), replace(faces, points=points))
    run_script("data_prep.py", "points", "labels.xml")
    cache = read_cache(Path("data/points"))
    assert (cache.scheme, cache.is_validation.sum()) == (IBUG, 5)
    assert np.array_equal(np.isnan(cache.faces.points), points == -1)


def test_too_few_images_and_a_never_labelled_point_are_rejected(run_failing_script, faces):
    write_labels(Path("labels.xml"), faces[np.arange(3)])
    assert "labels.xml: at least 5 labelled images are required, got 3" in run_failing_script(
        "data_prep.py", "points", "labels.xml"
    )
    points = faces.points.copy()
    points[:, 8] = -1
    write_labels(Path("labels.xml"), replace(faces, points=points))
    assert "labels.xml: point 8 is labelled in no training image" in run_failing_script(
        "data_prep.py", "points", "labels.xml"
    )
