import shutil
from pathlib import Path

import numpy as np
import pytest

from models.forest.trees import compute_integral_images, find_leaves, get_patch_origins, grow_tree
from models.forest.voting import VOTE_MAP_SIZE, Forest
from models.forest.zernike import MOMENTS, compute_moments, make_kernel
from utils.formats.lfw import read_lfw
from utils.formats.predictions import read_predictions
from utils.runs.run import read_run
from utils.training.forest import TreeTrainer

RADIAL_POLYNOMIALS = {
    (1, 1): lambda r: r,
    (2, 2): lambda r: r**2,
    (3, 1): lambda r: 3 * r**3 - 2 * r,
    (3, 3): lambda r: r**3,
    (4, 2): lambda r: 4 * r**4 - 3 * r**2,
    (4, 4): lambda r: r**4,
}
SMALL_FOREST_ARGS = "forest --epochs 2 --pose-trees 2 --images 40 --seed 0"


@pytest.mark.parametrize("size", [5, 7])
def test_kernels_equal_the_closed_form_polynomials(size):
    assert list(RADIAL_POLYNOMIALS) == MOMENTS
    y, x = (2 * np.indices((size, size)) + 1 - size) / (size * 2**0.5)
    for (n, m), radial_polynomial in RADIAL_POLYNOMIALS.items():
        assert make_kernel(n, m, size) == pytest.approx(
            radial_polynomial(np.hypot(x, y)) * np.exp(-1j * m * np.arctan2(y, x))
        )


def test_moment_magnitudes_are_invariant_to_rotation():
    gray = np.random.default_rng(0).uniform(0, 255, (30, 30)).astype(np.float32)
    for original_moment, rotated_moment in zip(
        compute_moments(gray), compute_moments(np.rot90(gray).copy()), strict=True
    ):
        assert np.hypot(*rotated_moment) == pytest.approx(np.rot90(np.hypot(*original_moment)), abs=0.01)


def test_rectangle_sums_are_exact_although_the_integral_image_overflows():
    image = np.random.default_rng(0).integers(200, 256, (130, 130, 2), np.uint8)
    integral_image = compute_integral_images([image])[0]
    diagonal_sums = integral_image[[115, 100], [120, 105]].sum(0, np.uint16)
    antidiagonal_sums = integral_image[[100, 115], [120, 105]].sum(0, np.uint16)
    rectangle_sums = diagonal_sums - antidiagonal_sums
    assert rectangle_sums.tolist() == image[100:115, 105:120].sum((0, 1)).tolist()


def test_tree_separates_opposite_gradients():
    rng = np.random.default_rng(0)
    gradient = np.tile(np.arange(20) * 8, (20, 1))[..., None]
    integrals = compute_integral_images(
        [
            ((gradient if index % 2 else gradient[:, ::-1]) + rng.integers(0, 60, gradient.shape)).astype(np.uint8)
            for index in range(100)
        ]
    )
    origins = get_patch_origins(integrals, np.arange(100), np.zeros(2, int))
    tree = grow_tree(integrals, origins, np.eye(2, dtype=np.float32)[np.arange(100) % 2], 1, 16, rng)
    leaf_indices = find_leaves(integrals.ravel(), origins, *tree)
    assert {*leaf_indices[::2]} | {*leaf_indices[1::2]} == {1, 2}
    assert len({*leaf_indices[::2]}) == len({*leaf_indices[1::2]}) == 1


def test_shape_filter_selects_the_consistent_peak_and_infers_a_point_without_votes(monkeypatch):
    mean_shape = np.column_stack([np.linspace(0.3, 0.7, 10), np.full(10, 0.5)])
    expected = mean_shape + np.array([0, 0.05])
    forest = Forest([], [], mean_shape, np.kron(np.ones((10, 10)), 0.03**2 * np.eye(2)), True)  # translation only

    def make_gaussian_maps(points):
        y, x = (np.indices((VOTE_MAP_SIZE, VOTE_MAP_SIZE)) + 0.5) / VOTE_MAP_SIZE
        return np.stack([np.exp(-((x - a) ** 2 + (y - b) ** 2) / (2 * 0.012**2)) for a, b in points])

    vote_maps = make_gaussian_maps(expected)
    vote_maps[0] += 1.5 * make_gaussian_maps(mean_shape - [0, 0.03])[0]
    vote_maps[1] = 0
    monkeypatch.setattr(forest, "compute_votes", lambda _: (None, vote_maps))
    assert forest.predict_points(None) == pytest.approx(expected, abs=0.003)


def test_forest_trains_predicts_and_appears_in_the_report(run_script, get_trained_run, sample):
    directory = get_trained_run(SMALL_FOREST_ARGS)
    result = read_run(directory).result
    face = read_lfw(sample / "lfw/lfw_ffd_ann.txt")[np.arange(1)]
    assert result["nme"] < result["mean_shape_nme"] / 2
    run_script(
        "predict.py", face.directory / face.files[0], "--box", ",".join(map(str, face.boxes[0])), "--model", directory
    )
    assert abs(read_predictions(Path("predictions.csv")).points - face.points).mean() < 0.04 * face.boxes[0, 2]
    run_script("report.py", directory)
    page = Path("report/index.html").read_text()
    assert all(
        title in page for title in ("Success against tolerance", "Head pose", "Local Zernike Moments", "Vote maps")
    )


def test_resumed_forest_trains_only_missing_trees_and_equals_an_uninterrupted_one(
    run_script, get_trained_run, sample, monkeypatch
):
    expected_directory = get_trained_run(SMALL_FOREST_ARGS)
    trained_tree_names = []
    train_tree = TreeTrainer.train_tree
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        run_script("train.py", *SMALL_FOREST_ARGS.split(), "--data", sample, "--out", "run")
    for name in ("result.json", "forest.safetensors", "trees/points3.001"):
        Path("run", name).unlink()
    Path("run/trees/pose.000").write_bytes(Path("run/trees/pose.000").read_bytes()[:999])
    monkeypatch.setattr(
        TreeTrainer, "train_tree", lambda self, name: trained_tree_names.append(name) or train_tree(self, name)
    )
    run_script("train.py", *SMALL_FOREST_ARGS.split(), "--data", sample, "--out", "run")
    assert sorted(trained_tree_names) == ["points3.001", "pose.000"]
    assert Path("run/forest.safetensors").read_bytes() == (expected_directory / "forest.safetensors").read_bytes()
