"""The final validation, with backends that ignore their input."""

import numpy as np
import pytest

from utils.data.loading import read_training_set
from utils.inference.landmarker import Landmarker
from utils.metrics import compute_mae
from utils.recipes import RECIPES
from utils.runs.migrations import upgrade_result
from utils.runs.run import Run
from utils.training.evaluation import validate_run
from utils.training.landmarks import sample_training_crops


@pytest.mark.parametrize(("shape_scale", "uses_alignment"), [(1, True), (0.7, False)])
def test_alignment_is_disabled_for_a_network_that_shrinks_the_shape(sample, tmp_path, shape_scale, uses_alignment):
    recipe = RECIPES["part3"].with_overrides(size=32)
    cache = read_training_set([sample], recipe)
    mean_shape = cache.get_training_shapes(recipe).mean(0)
    shape = mean_shape.mean(0) + shape_scale * (mean_shape - mean_shape.mean(0))

    def predict_constant_shape(crops):
        return np.tile(shape, (len(crops), 1, 1))

    run = Run(tmp_path, "part3", recipe, "", mean_shape, cache.scheme)
    result = validate_run(Landmarker(run, predict_constant_shape), cache, sample_training_crops(cache, recipe, 4))

    indices = np.flatnonzero(cache.is_validation)
    points = Landmarker(run, predict_constant_shape, uses_alignment=False).predict(
        cache.get_images(indices), cache.faces.boxes[indices]
    )
    assert result["uses_alignment"] == uses_alignment
    assert result["mae_px"] == pytest.approx(compute_mae(points, cache.faces.points[indices]).mean(), rel=1e-4)


@pytest.mark.parametrize(("nme", "uses_alignment"), [(4.2, True), (25.0, False)])
def test_upgrade_result_enables_alignment_only_below_max_alignable_nme(nme, uses_alignment):
    assert upgrade_result({"nme": nme})["uses_alignment"] == uses_alignment
