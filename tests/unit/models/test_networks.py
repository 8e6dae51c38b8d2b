from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from models.cascade import create_pnet, create_rnet
from models.emtcnn import CoordConv
from models.plain import make_pooling
from utils.recipes import RECIPES
from utils.runs.networks import build_network
from utils.runs.run import Run
from utils.schemes import IBUG


def build_recipe_network(recipe_name, **settings):
    return build_network(
        Run(Path(), recipe_name, RECIPES[recipe_name].with_overrides(**settings), "", np.full((68, 2), 0.5), IBUG)
    )


def count_parameters(*networks):
    return sum(weight.numel() for network in networks for weight in network.parameters())


@pytest.mark.parametrize(
    ("recipe_name", "allowed_layer_counts", "allowed_sizes"),
    [("part1", (3, 4), [(80, 60)]), ("part2", (5, 6), [(160, 120), (240, 180)])],
)
@pytest.mark.parametrize("extra_layer", [False, True])
def test_imm_networks_meet_the_course_specification(recipe_name, allowed_layer_counts, allowed_sizes, extra_layer):
    recipe = RECIPES[recipe_name]
    network = build_recipe_network(recipe_name, extra_layer=extra_layer)
    convolutions = [layer for layer in network if isinstance(layer, nn.Conv2d)]
    assert len(convolutions) - extra_layer in allowed_layer_counts
    assert all(12 <= layer.out_channels <= 32 and layer.kernel_size[0] in (3, 5, 7) for layer in convolutions)
    layer_types = [type(layer).__name__ for layer in network]
    assert layer_types == ["Conv2d", "ReLU", "MaxPool2d"] * len(convolutions) + [
        "Flatten",
        "Linear",
        "ReLU",
        "PointsLayer",
    ]
    assert recipe.get_crop_size() in allowed_sizes
    assert (recipe.grey, recipe.loss, recipe.optimizer, recipe.mirror_average) == (True, "mse", "adam", False)
    assert (RECIPES["part1"].lr, RECIPES["part1"].epochs) == (1e-3, 25)


def test_part_3_is_a_grayscale_resnet_18_with_136_outputs():
    network = build_recipe_network("part3")
    expected_count = 11_689_512 - 2 * 64 * 49 - (1000 - 136) * 513  # torchvision's count, with both layers replaced
    assert count_parameters(network) == expected_count
    assert network(torch.zeros(2, 1, 224, 224)).shape == (2, 68, 2)


@pytest.mark.parametrize(("recipe_name", "expected_count"), [("emtcnn", 6_083_186), ("emtcnn-plain", 6_029_938)])
def test_emtcnn_has_the_papers_parameter_count(recipe_name, expected_count):
    assert count_parameters(create_pnet()) == pytest.approx(6_632, rel=0.05)
    assert count_parameters(create_rnet()) == pytest.approx(100_178, rel=0.05)
    assert count_parameters(create_pnet(), create_rnet(), build_recipe_network(recipe_name)) == pytest.approx(
        expected_count, rel=0.05
    )


def test_coordconv_equals_a_convolution_over_appended_coordinates():
    layer = CoordConv(nn.Conv2d(4, 5, 3, padding=2, dilation=2, bias=False))
    features = torch.randn(2, 4, 6, 9)
    y, x = torch.tensor(np.mgrid[-1:1:6j, -1:1:9j]).float()
    features_with_coordinates = torch.cat([features, torch.stack([x, y]).expand(2, -1, -1, -1)], dim=1)
    kernels = torch.cat([layer.of_features.weight, layer.of_coordinates.weight], dim=1)
    assert torch.allclose(
        layer(features), nn.functional.conv2d(features_with_coordinates, kernels, padding=2, dilation=2), atol=1e-5
    )


def test_antialiased_pooling_changes_less_under_a_shift_of_one_pixel():
    image = torch.rand(1, 1, 61, 61, generator=torch.Generator().manual_seed(0))

    def measure_shift_difference(antialias):
        pool = make_pooling(1, antialias)
        return (pool(image) - pool(image.roll(1, 3))).std()

    assert measure_shift_difference(antialias=True) < measure_shift_difference(antialias=False) / 2


@pytest.mark.parametrize("recipe_name", ["part3", "kaggle", "realtime", "emtcnn"])
def test_points_are_fp32_under_bf16(recipe_name):
    with torch.autocast("cpu", torch.bfloat16):
        points = build_recipe_network(recipe_name, size=64)(
            torch.rand(2, 1 if RECIPES[recipe_name].grey else 3, 64, 64)
        )
    assert points.dtype == torch.float32
    assert not torch.equal(points, points.bfloat16().float())
