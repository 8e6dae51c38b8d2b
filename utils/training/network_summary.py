"""The layer table, filters and feature maps of a network, stored in its run so that the report needs no source."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..geometry import FloatArray
from ..images.cropping import resize_image
from ..runs.networks import PreprocessedModel
from ..runs.run import EXAMPLES_FILE, Run
from .architecture import Operation, format_shape, get_properties, make_architecture_rows, record_operations
from .examples import (
    INITIAL_FILTERS_FILE,
    MAP_FACE_COUNT,
    NETWORK_SUMMARY_FILE,
    WORST_FACE_INDEX,
    read_arrays,
    write_arrays,
)
from .losses import HEATMAP_SIGMA
from .user_network import get_user_module

FEATURE_MAP_COUNT = 8  # per layer
SINGLE_HEATMAP_COUNT = 4


def write_initial_filters(run: Run, network: nn.Module) -> None:
    """Store the first convolution's weights. Call this before the run's first step, and not on resuming."""
    if convolution := _find_first_convolution(run, network):
        write_arrays(run.directory / INITIAL_FILTERS_FILE, {"filters": _convert_to_array(convolution.weight)})


def write_network_summary(run: Run, network: nn.Module) -> None:
    """Store the summary of the trained `network`. Call this after write_examples, whose faces it uses."""
    write_arrays(run.directory / NETWORK_SUMMARY_FILE, summarize_network(run, network))


@torch.no_grad()
def summarize_network(run: Run, network: nn.Module) -> dict[str, NDArray]:
    """Return the arrays of NETWORK_SUMMARY_FILE. Without stored examples, there are no feature maps or heat maps."""
    examples = read_arrays(run.directory / EXAMPLES_FILE)
    example_images = examples.get("pixels", np.zeros((1, 8, 8, 3), np.uint8))[:MAP_FACE_COUNT]
    crops = np.stack([resize_image(image, run.recipe.get_crop_size()) for image in example_images])
    images = PreprocessedModel(network, run.recipe.grey).preprocess(torch.from_numpy(crops))
    # contiguous() would leave one channel with channels-last strides, on which a later x.view() fails.
    images = images.clone(memory_format=torch.contiguous_format).to(next(network.parameters()).device)
    outputs, operations = record_operations(get_user_module(network.eval()), images)
    if getattr(network, "has_heatmap_weights", False):
        outputs = network(images)  # UserNetwork converts the weights to logits, which is not part of the architecture

    rows = [
        ["input", "", format_shape(images), ""],
        *make_architecture_rows(operations),
        ["total", "", "", f"{count_parameters(network):,}"],
    ]
    properties = list(get_properties(operations).items())
    summary = {"architecture": np.array(rows), "properties": np.array(properties)}
    summary |= _summarize_filters(run, network)
    if examples:
        summary |= _select_feature_maps(operations)
        if outputs.ndim == 4:
            summary |= _summarize_heatmaps(outputs, examples["truth"][:MAP_FACE_COUNT])
        elif compute_votes := getattr(network, "compute_votes", None):
            summary["score_maps"] = _convert_to_array(compute_votes(images)[0].sum(-1))
    return summary


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def _find_first_convolution(run: Run, network: nn.Module) -> nn.Conv2d | None:
    """Return the first convolution whose in_channels matches the input: modules may be registered in any order.

    If none matches, as with CoordConv's two extra channels, return the one with the fewest input channels.
    """
    in_channels, _, _ = run.recipe.get_input_shape()
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    for convolution in convolutions:
        if convolution.in_channels == in_channels:
            return convolution
    return min(convolutions, key=lambda layer: layer.in_channels, default=None)


def _summarize_filters(run: Run, network: nn.Module) -> dict[str, NDArray]:
    convolution = _find_first_convolution(run, network)
    if convolution is None:
        return {}
    summary = {
        "filters": _convert_to_array(convolution.weight),
        "is_frozen": np.array(not convolution.weight.requires_grad),
    }
    initial_filters = read_arrays(run.directory / INITIAL_FILTERS_FILE).get("filters")
    if initial_filters is not None and initial_filters.shape == convolution.weight.shape:
        summary["initial_filters"] = initial_filters
    return summary


def _select_feature_maps(operations: list[Operation]) -> dict[str, NDArray]:
    """Return up to FEATURE_MAP_COUNT channels of the first and the middle convolution, for the first face."""
    convolutions = [operation for operation in operations if operation.description.startswith("conv ")]
    layer_indices = sorted({0, len(convolutions) // 2}) if convolutions else []
    return {
        f"feature_maps_{index + 1}": _convert_to_array(convolutions[index].output[0, :FEATURE_MAP_COUNT])
        for index in layer_indices
    }


def _summarize_heatmaps(logits: Tensor, targets: FloatArray) -> dict[str, NDArray]:
    """Reduce (N, P, H, W) `logits` and (N, P, 2) `targets`, in fractions of the crop, to heatmaps for the report.

    These are the sums over all points for each face, and up to SINGLE_HEATMAP_COUNT heatmaps of single points.
    """
    probabilities = logits.float().flatten(2).softmax(2)
    heatmaps = _convert_to_array(probabilities).reshape(logits.shape)
    point_count, height, width = heatmaps.shape[1:]
    cell_centers = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1) + 0.5
    target_cells = targets * [width, height]
    distances = np.linalg.norm(cell_centers - target_cells[:, :, None, None], axis=-1)
    gaussians = np.exp(-0.5 * (distances / HEATMAP_SIGMA) ** 2)
    point_indices = np.unique(np.linspace(0, point_count, SINGLE_HEATMAP_COUNT, endpoint=False).astype(int))
    return {
        "heatmaps": heatmaps.sum(1),
        "target_heatmaps": np.nansum(gaussians, axis=1).astype(np.float32),
        "heatmap_sigma": np.array(HEATMAP_SIGMA),
        "single_heatmaps": heatmaps[WORST_FACE_INDEX, point_indices],
        "single_heatmap_points": point_indices,
    }


def _convert_to_array(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().cpu().numpy()
