from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from utils.data.cache import read_cache
from utils.recipes import RECIPES
from utils.schemes import KeypointScheme
from utils.training.examples import read_arrays, write_examples

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compute_examples(cache, predictions):
    samples = np.zeros((1, 8, 8, 3), np.uint8), cache.faces.points[:1]
    write_examples(Path("examples.npz"), RECIPES["part3"], cache, predictions, samples)
    return read_arrays(Path("examples.npz"))


def test_examples_are_ranked_by_nme_despite_missing_labels(sample):
    cache = read_cache(sample)
    indices = np.flatnonzero(cache.is_validation)
    face_count = len(indices)
    points = cache.faces.points.copy()
    interocular_px = cache.interocular_px.copy()
    offsets_px = interocular_px[indices] * np.arange(face_count) / 100  # NME 0, 1, 2, ...
    predictions = points[indices] + offsets_px[:, None, None] * [1, 0]
    points[indices[-1]] = 0
    interocular_px[indices[-1]] = 0
    points[indices[-2], :17] = np.nan
    incomplete_cache = replace(cache, faces=replace(cache.faces, points=points), interocular_px=interocular_px)

    examples = compute_examples(incomplete_cache, predictions)
    assert examples["nme"] == pytest.approx([0, 1, *range(face_count - 2, face_count - 14, -1)], abs=1e-6)
    assert np.isnan(examples["val_tilt"]).tolist() == [False] * (face_count - 1) + [True]
    expected_roll = compute_examples(cache, predictions)["val_tilt"][-2]
    assert examples["val_tilt"][-2] == pytest.approx(expected_roll, abs=3)


def test_single_point_has_a_size_but_no_pose(sample):
    cache = read_cache(sample)
    cache = replace(cache, scheme=KeypointScheme(1), faces=replace(cache.faces, points=cache.faces.points[:, 30:31]))
    examples = compute_examples(cache, cache.faces.points[cache.is_validation] + 1)
    assert examples["val_size"] == pytest.approx(cache.faces.boxes[cache.is_validation, 2])
    assert np.isnan([examples["val_turn"], examples["val_tilt"]]).all()


def test_read_arrays_returns_empty_dict_for_a_truncated_file():
    path = Path("arrays.npz")
    np.savez(path, values=np.arange(50))
    content = path.read_bytes()
    assert read_arrays(path)["values"].sum() == 1225
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        assert read_arrays(path) == {}
