"""The adapter that lets any nn.Module be trained and exported as a landmark network."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import UserError
from ..runs.run import Run

PROBE_BATCH_SIZE = 3
PROBE_AMPLITUDE = 1e4  # scales the probe images so that some logits become negative for any biases
MIN_HEATMAP_WEIGHT = 1e-12


class UserNetwork(nn.Module):
    """Convert the output of `user_module` to (N, P, 2) points or (N, P, h, w) logits."""

    def __init__(self, user_module: nn.Module, point_count: int) -> None:
        super().__init__()
        self.user_module = user_module
        self.point_count = point_count
        self.has_heatmap_weights = False  # True for non-negative heat maps, as after a sigmoid; False for logits

    def compute_raw_outputs(self, images: Tensor) -> Any:
        with _ViewAsReshape():
            return self.user_module(images)

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.compute_raw_outputs(images).float()
        if outputs.ndim < 4:
            return outputs.reshape(-1, self.point_count, 2)
        return outputs.clamp(min=MIN_HEATMAP_WEIGHT).log() if self.has_heatmap_weights else outputs


class _ViewAsReshape(TorchFunctionMode):
    """Make x.view() work on channels-last tensors, on which convolutions and pooling are faster."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (Tensor.view, Tensor.reshape) or kwargs or isinstance(args[1], torch.dtype):
            return function(*args, **kwargs or {})
        tensor, *shape = args
        shape = list(shape[0]) if isinstance(shape[0], tuple | list) else shape
        if torch.jit.is_tracing() and shape and tensor.ndim and shape[0] == len(tensor):
            shape[0] = tensor.size(0)  # an exported graph would store len(x) as a constant batch size
        return tensor.reshape(shape)


def build_user_network(definition: Any, run: Run) -> UserNetwork:
    """Instantiate or copy `definition`, and check its output for the run's input shape."""
    user_module = deepcopy(_instantiate_network(definition, run.recipe.network))
    network = UserNetwork(user_module, run.scheme.count).to("cpu").eval()
    images = torch.randn(PROBE_BATCH_SIZE, *run.recipe.get_input_shape(), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        try:
            outputs = network.compute_raw_outputs(images)
        except Exception as error:
            error.add_note(
                f"{run.name} passes images of shape {tuple(images.shape)}, as (N, C, H, W), to {run.recipe.network}. "
                "The setting `size` is W, and `grey` selects one channel instead of three."
            )
            raise
        _check_output_shape(outputs, run)
        if not torch.allclose(outputs, network.compute_raw_outputs(images), atol=1e-5, equal_nan=True):
            raise UserError(
                f"{run.recipe.network} returns random outputs in eval mode. "
                "Create nn.Dropout in __init__, or call F.dropout(x, p, training=self.training)."
            )
        if outputs.ndim == 4:
            extreme_outputs = network.compute_raw_outputs(PROBE_AMPLITUDE * images)
            network.has_heatmap_weights = bool(extreme_outputs.min() >= 0)
    return network


def _instantiate_network(definition: Any, label: str) -> nn.Module:
    if isinstance(definition, nn.Module):
        module = definition
    else:
        try:
            inspect.signature(definition).bind()
        except TypeError as error:
            raise UserError(
                f"{label} must be callable without arguments ({error}). Add default values to its parameters."
            ) from None
        module = definition()
    if not isinstance(module, nn.Module):
        raise UserError(f"{label} must return an nn.Module, got {type(module).__name__}.")
    if not list(module.parameters()):
        raise UserError(f"{label} has no parameters. Assign its layers to attributes of self in __init__.")
    return module


def _check_output_shape(outputs: object, run: Run) -> None:
    batch_size = PROBE_BATCH_SIZE
    point_count = run.scheme.count
    if isinstance(outputs, Tensor):
        shape = tuple(outputs.shape)
        is_heatmap = outputs.ndim == 4 and shape[:2] == (batch_size, point_count)
        if is_heatmap or shape in ((batch_size, 2 * point_count), (batch_size, point_count, 2)):
            return
    output_description = f"the shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs).__name__
    raise UserError(
        f"{run.recipe.network} must return a tensor of shape ({batch_size}, {2 * point_count}), "
        f"({batch_size}, {point_count}, 2) or, for heat maps, ({batch_size}, {point_count}, h, w) for images of shape "
        f"{(batch_size, *run.recipe.get_input_shape())}, but it returned {output_description}. Change its last layer."
    )


def get_user_module(network: nn.Module) -> nn.Module:
    """Return the module inside a UserNetwork, and any other network unchanged."""
    return network.user_module if isinstance(network, UserNetwork) else network
