"""The losses, the schedule, an optimizer step and the decoding of points, against independent reference values."""

import math

import numpy as np
import pytest
import torch
from scipy.ndimage import center_of_mass
from scipy.special import softmax
from scipy.stats import entropy, multivariate_normal
from torch.nn import functional

from models.dense_head import DenseHead
from utils.data.cache import read_cache
from utils.recipes import RECIPES
from utils.runs.networks import to_points
from utils.training.evaluation import compute_metrics
from utils.training.losses import LOSSES, compute_heatmap_loss, compute_landmark_loss, exclude_missing_points
from utils.training.optim import create_optimizer, get_lr_factor, set_learning_rate

KAGGLE = RECIPES["kaggle"]


def compute_paper_wing_loss(outputs, targets, w=10, epsilon=2):
    """Compute the wing loss in pixels of a 256 px crop, as in Feng et al."""
    errors_px = 256 * (outputs - targets).abs().flatten()
    costs = [w * math.log(1 + x / epsilon) if x < w else x - (w - w * math.log(1 + w / epsilon)) for x in errors_px]
    return np.mean(costs) / 256


REFERENCE_LOSSES = {
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "smooth_l1": lambda outputs, targets: functional.smooth_l1_loss(outputs, targets, beta=0.01),
    "wing": compute_paper_wing_loss,
}


@pytest.fixture
def outputs_and_targets():
    targets, noise = torch.rand(2, 4, 9, 2, generator=torch.Generator().manual_seed(0))
    return targets + 0.1 * (noise - 0.5), targets


@pytest.mark.parametrize("name", REFERENCE_LOSSES)
def test_loss_matches_reference_implementation(name, outputs_and_targets):
    loss = compute_landmark_loss(*outputs_and_targets, KAGGLE.with_overrides(loss=name))
    expected_loss = REFERENCE_LOSSES[name](*outputs_and_targets)
    assert loss.item() == pytest.approx(float(expected_loss), rel=1e-4)


def test_loss_registered_in_losses_is_used(outputs_and_targets, monkeypatch):
    monkeypatch.setitem(LOSSES, "fourth", lambda errors: errors**4)
    expected_loss = ((outputs_and_targets[0] - outputs_and_targets[1]) ** 4).mean().item()
    assert compute_landmark_loss(*outputs_and_targets, KAGGLE.with_overrides(loss="fourth")).item() == pytest.approx(
        expected_loss
    )


def test_missing_points_get_no_gradient_and_x_weight_applies_to_labelled_points():
    outputs = torch.zeros(1, 2, 2, requires_grad=True)
    targets = torch.tensor([[[0.1, 0.3], [math.nan, math.nan]]])
    loss = compute_landmark_loss(outputs, targets, KAGGLE.with_overrides(loss="l1", x_weight=0.8))
    loss.backward()
    assert loss.item() == pytest.approx(0.8 * 0.1 + 0.2 * 0.3)
    assert outputs.grad.flatten().tolist() == pytest.approx([-0.8, -0.2, 0, 0])


def test_user_loss_receives_only_labelled_points():
    outputs = torch.zeros(2, 2, 2)
    targets = torch.tensor([[[0.1, 0.3], [math.nan, math.nan]], [[0.2, 0.2], [0.6, 0.4]]])
    loss = compute_landmark_loss(outputs, targets, KAGGLE, exclude_missing_points(torch.nn.L1Loss()))
    assert loss.item() == pytest.approx((0.1 + 0.3 + 0.2 + 0.2 + 0.6 + 0.4) / 6)


def test_constant_offset_gives_expected_mnd_and_mse(sample):
    cache = read_cache(sample)
    indices = np.arange(5)
    faces = cache.faces[indices]
    metrics = compute_metrics(cache, indices, faces.points + [0.03, -0.04] * faces.boxes[:, None, 2:])
    assert metrics["mnd"] == pytest.approx(3 + 4)
    assert metrics["mse"] == pytest.approx((0.03**2 + 0.04**2) / 2)


def test_heatmap_loss_is_the_divergence_from_a_gaussian_at_the_label():
    logits = np.random.default_rng(0).normal(size=(6, 9))
    label = np.array([0.3, 0.6])
    cell_centers = np.stack(np.meshgrid(np.arange(9), np.arange(6)), -1) + 0.5
    expected_loss = entropy(multivariate_normal(label * [9, 6]).pdf(cell_centers).ravel(), softmax(logits).ravel())
    actual_loss = compute_heatmap_loss(torch.tensor(logits)[None, None], torch.tensor(label).float()[None, None])
    assert actual_loss.item() == pytest.approx(expected_loss, rel=1e-4)


def test_heat_map_point_is_its_center_of_mass():
    logits = 3 * np.random.default_rng(0).normal(size=(6, 9))
    row, column = center_of_mass(softmax(logits))
    assert to_points(torch.tensor(logits)[None, None])[0, 0].tolist() == pytest.approx(
        [(column + 0.5) / 9, (row + 0.5) / 6]
    )


def test_dense_head_point_is_highest_scoring_cell_plus_its_offset():
    maps = torch.zeros(1, 3, 4, 8)
    maps[0, :, 1, 5] = torch.tensor([100, 0.25, -0.5])  # the score, and the offsets in cells
    head = DenseHead(torch.nn.Identity(), [3], 3, torch.tensor([[0.5, 0.5]]), error_head=False)
    head.laterals[0] = head.mix = head.points = torch.nn.Identity()
    head.backbone.forward = lambda _: [maps]
    assert head(torch.zeros(1))[0, 0].tolist() == pytest.approx([5.75 / 8, 1 / 4])


def test_learning_rate_warms_up_holds_and_decays_to_zero():
    recipe = KAGGLE.with_overrides(warmup=0.1, hold=0.5)
    progress = np.linspace(0, 1, 41)
    expected_factors = np.interp(progress, [0, 0.098, 0.5, 1], [0.02, 1, 1, 0])
    assert [get_lr_factor(recipe, fraction) for fraction in progress] == pytest.approx(expected_factors)
    assert {get_lr_factor(RECIPES["part3-resnet50"], fraction) for fraction in progress} == {1}


@pytest.mark.parametrize(("optimizer", "beta2"), [("adam", 0.999), ("adamw", 0.95)])
def test_optimizer_steps_match_the_published_update_for_a_kernel_and_for_the_last_layer(optimizer, beta2):
    model = torch.nn.ModuleDict({"kernel": torch.nn.Conv2d(4, 4, 3), "points": torch.nn.Linear(4, 2)})
    torch_optimizer = create_optimizer(
        model, KAGGLE.with_overrides(optimizer=optimizer, weight_decay=0.1, head_lr_scale=3.0)
    )
    set_learning_rate(torch_optimizer, 0.01)
    for layer, lr in ((model["kernel"], 0.01), (model["points"], 0.03)):
        weight = layer.weight.detach().numpy().copy()
        first_moment = 0
        second_moment = 0
        for step, gradient in enumerate(np.random.default_rng(0).normal(size=(3, *weight.shape)), 1):
            layer.weight.grad = torch.tensor(gradient).float()
            torch_optimizer.step()
            torch_optimizer.zero_grad()
            if optimizer == "adam":
                gradient = gradient + 0.1 * weight
            else:
                weight = weight * (1 - lr * 0.1)
            first_moment = 0.9 * first_moment + 0.1 * gradient
            second_moment = beta2 * second_moment + (1 - beta2) * gradient**2
            weight = weight - lr * first_moment / (1 - 0.9**step) / np.sqrt(second_moment / (1 - beta2**step))
        assert layer.weight.detach().numpy() == pytest.approx(weight, abs=1e-5)
