from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models.tiny import TinyNet
from utils.recipes import RECIPES
from utils.runs.run import EXAMPLES_FILE, Run
from utils.schemes import KeypointScheme
from utils.training.architecture import make_architecture_rows, record_operations
from utils.training.examples import INITIAL_FILTERS_FILE, NETWORK_SUMMARY_FILE, read_arrays
from utils.training.network_summary import write_initial_filters, write_network_summary


class TutorialNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv2 = nn.Conv2d(4, 6, 3, stride=2)  # registered before the layer that runs first
        self.conv1 = nn.Conv2d(1, 4, 5)
        self.fc = nn.Linear(6 * 13 * 18, 2)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x), inplace=True), (2, 2))
        x = torch.tanh(self.conv2(x))
        return self.fc(F.dropout(x.view(x.size(0), -1), 0.25, self.training))


@pytest.fixture
def run():
    example_images = np.full((4, 60, 80, 3), 255, np.uint8)
    np.savez(EXAMPLES_FILE, pixels=example_images, truth=np.full((4, 1, 2), [20.5 / 80, 10.5 / 60]))
    return Run(Path(), "part1", RECIPES["part1"], "", np.full((1, 2), 0.5), KeypointScheme(1))


def compute_summary(run, network):
    write_network_summary(run, network)
    return read_arrays(Path(NETWORK_SUMMARY_FILE))


def test_architecture_includes_functional_layers(run):
    assert compute_summary(run, TutorialNet())["architecture"].tolist() == [
        ["input", "", "1 × 60 × 80", ""],
        ["conv1", "conv 5×5, 1 → 4; ReLU; max pool 2×2", "4 × 28 × 38", "104"],
        ["conv2", "conv 3×3, 4 → 6, stride 2; tanh; reshape; dropout 0.25", "1404", "222"],
        ["fc", "fully connected, 1404 → 2", "2", "2,810"],
        ["total", "", "", "3,136"],
    ]


def test_properties_list_layer_counts_sizes_and_operations(run):
    assert dict(compute_summary(run, TutorialNet())["properties"].tolist()) == {
        "convolutions": "2", "kernel size": "5×5, 3×3", "channels": "4, 6", "fully connected layers": "1",
        "hidden units": "none", "ReLU": "", "max pool 2×2": "", "tanh": "", "dropout 0.25": "",
    }  # fmt: skip


def test_deep_network_has_one_row_per_block():
    blocks = [nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.Conv2d(2, 2, 3, padding=1)) for _ in range(20)]
    _, operations = record_operations(nn.Sequential(*blocks), torch.zeros(1, 2, 4, 4))
    description = "conv 1×1, 2 → 2; conv 3×3, 2 → 2 (with ReLU)"
    assert make_architecture_rows(operations) == [[str(index), description, "2 × 4 × 4", "44"] for index in range(20)]


def test_summary_contains_initial_filters_trained_filters_and_feature_maps(run):
    network = TutorialNet()
    nn.init.constant_(network.conv1.weight, 1)
    nn.init.zeros_(network.conv1.bias)
    write_initial_filters(run, network)
    nn.init.constant_(network.conv1.weight, -2)
    summary = compute_summary(run, network)
    assert np.unique(summary["initial_filters"]).tolist() == [1]
    assert np.unique(summary["filters"]).tolist() == [-2]
    assert summary["feature_maps_1"] == pytest.approx(np.full((4, 56, 76), 25 * -2 * 0.5), rel=1e-4)


def test_filters_are_from_input_convolution_if_a_later_one_has_fewer_input_channels(run):
    rgb_run = replace(run, recipe=RECIPES["realtime"].with_overrides(width=2, grey=False))
    network = TinyNet(rgb_run.recipe.get_input_shape(), torch.full((1, 2), 0.5), width=2)
    write_initial_filters(rgb_run, network)
    assert read_arrays(Path(INITIAL_FILTERS_FILE))["filters"].shape == (2, 3, 3, 3)


def test_filters_are_from_convolution_with_fewest_input_channels_if_none_matches_input(run):
    write_initial_filters(run, nn.ModuleList([nn.Conv2d(8, 4, 3), nn.Conv2d(1 + 2, 6, 5)]))  # as with CoordConv
    assert read_arrays(Path(INITIAL_FILTERS_FILE))["filters"].shape == (6, 3, 5, 5)


def test_heatmaps_sum_to_one_and_targets_peak_at_the_label(run):
    summary = compute_summary(run, nn.Conv2d(1, 1, 1))
    assert summary["heatmaps"].sum((1, 2)) == pytest.approx(np.ones(4), rel=1e-4)
    assert np.unravel_index(summary["target_heatmaps"][0].argmax(), (60, 80)) == (10, 20)


def test_summary_without_examples_or_convolutions_has_only_the_architecture(run):
    Path(EXAMPLES_FILE).write_bytes(b"")
    assert list(compute_summary(run, nn.Sequential(nn.Flatten(), nn.Linear(4800, 2)))) == ["architecture", "properties"]
