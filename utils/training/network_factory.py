"""Build the landmark network of a run, from models/ or from the user's code, with its initial or trained weights."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..config import format_flags
from ..data.cache import Cache
from ..errors import UserError, get_first_line
from ..geometry import IndexArray
from ..inference.landmarker import Landmarker
from ..recipes import RECIPES
from ..runs.device import Hardware
from ..runs.networks import TorchBackend, build_network, load_network, load_weights
from ..runs.output_digest import compute_output_digest, is_digest_changed
from ..runs.run import GRAPH_FILE, WEIGHTS_FILE, Run, read_finished_run
from .graph import check_exportable
from .losses import LOSSES
from .user_code import UserCode
from .user_network import build_user_network, get_user_module

HEAD_KEY = "points.weight"  # every built-in network's last layer is named `points`
MATCHING_FACE_COUNT = 16  # training faces used to match the points of two schemes


def build_untrained_network(run: Run, user_code: UserCode, pretrained: bool = False) -> nn.Module:
    torch.manual_seed(run.recipe.seed)
    if run.recipe.has_user_network:
        return build_user_network(user_code.network, run)
    return build_network(run, pretrained)


def build_initial_network(run: Run, user_code: UserCode, dataset: Cache, hardware: Hardware) -> nn.Module:
    """Return the network with its initial weights: random, ImageNet's or those of --start-from."""
    if not run.recipe.start_from:
        return build_untrained_network(run, user_code, pretrained=True)
    source_run = read_finished_run(Path(run.recipe.start_from))
    if source_run.is_shipped and not (run.scheme.is_face or run.recipe.has_user_network):
        print("These points are not facial keypoints, so training starts from ImageNet weights, not shipped weights.")
        return build_untrained_network(run, user_code, pretrained=True)
    network = build_untrained_network(run, user_code)
    if run.recipe.has_user_network:
        load_weights(get_user_module(network), source_run.directory / WEIGHTS_FILE)
    else:
        _transfer_weights(network, run, source_run, dataset, hardware)
    return network


def load_trained_network(run: Run, user_code: UserCode) -> nn.Module | None:
    """Return the trained network of `run`, or None if its source is missing or edited and GRAPH_FILE must be used."""
    if not run.recipe.has_user_network:
        try:
            return load_network(run)
        except UserError:
            if (run.directory / GRAPH_FILE).exists():
                return None
            raise
    if user_code.network is None:
        return None
    network = build_untrained_network(run, user_code)
    output_digest = compute_output_digest(network, run.recipe.get_input_shape())
    if is_digest_changed(run.output_digest, output_digest):
        return None
    load_weights(get_user_module(network), run.directory / WEIGHTS_FILE)
    return network


def _transfer_weights(network: nn.Module, run: Run, source_run: Run, dataset: Cache, hardware: Hardware) -> None:
    """Load the weights of `source_run` into `network`, with a new last layer if the keypoint scheme differs."""
    has_same_options = source_run.recipe.options | {"error_head": True} == run.recipe.options | {"error_head": True}
    if not (has_same_options and (source_run.directory / WEIGHTS_FILE).exists()):
        raise UserError(
            f"{source_run.directory} has a different network. "
            "Start from a landmark network, and do not override its options."
        )
    source_network = load_network(source_run)
    initial_weights = network.state_dict()
    weights = source_network.state_dict()
    if hasattr(network, "mean_shape"):  # a dense head: the last layer has convolution filters for each point
        head_weights = weights[HEAD_KEY]
        if source_run.scheme != run.scheme:  # each point is initialized with the filters of the nearest source point
            landmarker = Landmarker(source_run, TorchBackend(source_network, source_run.recipe.grey, hardware))
            filters_by_point = head_weights.unflatten(0, (-1, source_run.scheme.count))
            head_weights = filters_by_point[:, _find_nearest_points(landmarker, dataset)].flatten(0, 1)
        initial_head_weights = initial_weights[HEAD_KEY]  # the filters of a new error head keep their initial values
        weights[HEAD_KEY] = torch.cat(
            [head_weights[: len(initial_head_weights)].cpu(), initial_head_weights[len(head_weights) :]]
        )
    elif source_run.scheme != run.scheme:
        weights |= {name: tensor for name, tensor in initial_weights.items() if name.startswith("points.")}
    if any(weights[name].shape != tensor.shape for name, tensor in initial_weights.items()):
        raise UserError(
            f"{source_run.directory} has a different input shape. "
            f"Pass --size {source_run.recipe.size} --grey {str(source_run.recipe.grey).lower()}."
        )
    network.load_state_dict(weights)


def _find_nearest_points(landmarker: Landmarker, dataset: Cache) -> IndexArray:
    """Return, for each labelled point, the index of the landmarker's point that is nearest on average."""
    indices = np.flatnonzero(~dataset.is_validation)[:MATCHING_FACE_COUNT]
    faces = dataset.faces[indices]
    predictions = landmarker.predict(dataset.get_images(indices), faces.boxes)
    distances = np.linalg.norm(faces.points[:, :, None] - predictions[:, None], axis=-1)  # (N, labelled, predicted)
    return np.nansum(distances / faces.boxes[:, 2, None, None], axis=0).argmin(1)


def check_network(run: Run, user_code: UserCode) -> None:
    """Raise before training if the loss is unknown, or if the network fails at an input size or at export."""
    recipe = run.recipe
    if not recipe.has_user_loss and recipe.loss not in LOSSES:
        raise UserError(f"--loss must be one of {', '.join(LOSSES)}, or FILE.py:NAME, got {recipe.loss!r}.")
    try:
        network = _build_and_test_network(run, user_code)
    except Exception as error:
        if not recipe.has_builtin_network:
            raise  # an error in the user's code keeps its traceback
        default_recipe = RECIPES[run.name]
        _build_and_test_network(replace(run, recipe=default_recipe), user_code)  # raises unless a flag is the cause
        overrides = recipe.diff_settings(default_recipe)
        flags = format_flags({name: overrides[name] for name in overrides if name not in ("minutes", "epochs", "seed")})
        reason = get_first_line(error).rstrip(".")
        hint = " If it accepts only some input sizes, add --start-size 0." if recipe.start_size else ""
        raise UserError(f"The network does not work with {flags}: {reason}.{hint}") from None
    if recipe.has_user_network:
        check_exportable(network, recipe)


@torch.no_grad()
def _build_and_test_network(run: Run, user_code: UserCode) -> nn.Module:
    """Return the untrained network, after a forward pass at each input size of the training."""
    network = build_untrained_network(run, user_code).eval()
    for shape in {run.recipe.get_input_shape(percent / 100) for percent in range(101)}:
        network(torch.zeros(2, *shape))
    return network
