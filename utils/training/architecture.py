"""The architecture table of any nn.Module, recorded during one forward pass.

It records torch's function calls, not modules, so `F.relu(x)` and `nn.ReLU()(x)` have the same entry.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MAX_ROW_COUNT = 26  # a deeper network gets one row per block
MAX_LISTED_LAYER_COUNT = 4  # a block's description lists at most this many layers
OMITTED_FUNCTIONS = {
    "float", "to", "type_as", "contiguous", "clone", "detach", "permute", "transpose", "getitem", "pad",
}  # fmt: skip
DISPLAY_NAMES = {
    "relu": "ReLU", "leaky_relu": "leaky ReLU", "cat": "concatenate", "mul": "multiply", "interpolate": "resize",
    "view": "reshape", "reshape_as": "reshape", "unflatten": "reshape", "adaptive_avg_pool2d": "average pool",
}  # fmt: skip


@dataclass(frozen=True)
class Operation:
    module_name: str  # the innermost executing module; empty for the network's own forward()
    description: str
    output: Tensor
    parameter_count: int
    is_layer: bool  # True if the operation has a weight matrix or kernel; a layer starts a row


class OperationRecorder(TorchFunctionMode):
    """Records each torch call whose arguments depend on `images`."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.module_names = [""]
        self.operations: list[Operation] = []
        self.activations = {id(images): images}  # a reference to each tensor prevents the reuse of its id

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        inputs = _list_tensors([*args, *kwargs.values()])
        outputs = _list_tensors([result])
        if not outputs or not any(id(tensor) in self.activations for tensor in inputs):
            return result
        self.activations |= {id(tensor): tensor for tensor in outputs}
        parameters = [tensor for tensor in inputs if isinstance(tensor, nn.Parameter)]
        is_layer = any(parameter.ndim > 1 for parameter in parameters)
        if description := _describe_call(function.__name__.strip("_"), args, kwargs, is_layer):
            output = outputs[0].clone() if is_layer else outputs[0]  # an in-place ReLU may follow
            parameter_count = sum(parameter.numel() for parameter in parameters)
            self.operations.append(Operation(self.module_names[-1], description, output, parameter_count, is_layer))
        return result


def record_operations(network: nn.Module, images: Tensor) -> tuple[Tensor, list[Operation]]:
    """Return network(images) and the operations that computed it, in execution order."""
    recorder = OperationRecorder(images)
    names_by_module = {module: name for name, module in network.named_modules()}

    def push_module_name(module: nn.Module, *_: object) -> None:
        recorder.module_names.append(names_by_module[module])

    def pop_module_name(*_: object) -> None:
        recorder.module_names.pop()

    hook_handles = [module.register_forward_pre_hook(push_module_name) for module in names_by_module]
    hook_handles += [module.register_forward_hook(pop_module_name) for module in names_by_module]
    try:
        with recorder:
            return network(images), recorder.operations
    finally:
        for hook_handle in hook_handles:
            hook_handle.remove()


def make_architecture_rows(operations: list[Operation]) -> list[list[str]]:
    """Return (name, operations, output shape, parameter count) for each layer with the operations that follow it."""
    layers: list[list[Operation]] = []
    for operation in operations:
        if operation.is_layer or not layers:
            layers.append([])
        layers[-1].append(operation)
    rows = [_make_layer_row(layer) for layer in layers]
    depth = max((operation.module_name.count(".") for operation in operations), default=0)
    while len(rows) > MAX_ROW_COUNT and depth:
        rows = _make_block_rows(layers, depth)
        depth -= 1
    return rows


def get_properties(operations: list[Operation]) -> dict[str, str]:
    """Return the architecture properties that the report compares between two networks. A value may be empty."""
    descriptions = [operation.description for operation in operations]
    description_text = "\n".join(descriptions)
    convolutions = re.findall(r"^conv (\d+×\d+), \d+ → (\d+)", description_text, re.MULTILINE)
    linear_widths = re.findall(r"^fully connected, \d+ → (\d+)", description_text, re.MULTILINE)
    properties = {
        "convolutions": str(len(convolutions)),
        "kernel size": ", ".join(dict.fromkeys(kernel_size for kernel_size, _ in convolutions)),
        "channels": ", ".join(dict.fromkeys(channel_count for _, channel_count in convolutions)),
        "fully connected layers": str(len(linear_widths)),
        "hidden units": ", ".join(linear_widths[:-1]) or "none",
    }
    if re.search(r"^fixed .* stride", description_text, re.MULTILINE):
        properties["anti-aliased pooling"] = ""
    excluded_prefixes = ("conv ", "fully connected", "fixed ", "reshape", "flatten")
    return properties | {
        description: "" for description in descriptions if not description.startswith(excluded_prefixes)
    }


def format_shape(batch: Tensor) -> str:
    return " × ".join(map(str, batch.shape[1:]))


def _make_layer_row(operations: list[Operation]) -> list[str]:
    descriptions = [description for description, _ in groupby(operation.description for operation in operations)]
    parameter_count = sum(operation.parameter_count for operation in operations)
    name = operations[0].module_name
    output_shape = format_shape(operations[-1].output)
    return [name, "; ".join(descriptions), output_shape, f"{parameter_count:,}" if parameter_count else ""]


def _make_block_rows(layers: list[list[Operation]], depth: int) -> list[list[str]]:
    """Merge consecutive layers whose module names agree in their first `depth` components."""
    blocks = groupby(layers, lambda layer: ".".join(layer[0].module_name.split(".")[:depth]))
    return [_make_block_row(name, list(block)) for name, block in blocks]


def _make_block_row(name: str, layers: list[list[Operation]]) -> list[str]:
    row = _make_layer_row([operation for layer in layers for operation in layer])
    if len(layers) == 1:
        return row
    if len(layers) > MAX_LISTED_LAYER_COUNT:
        description = f"{len(layers)} layers"
    else:
        description = "; ".join(layer[0].description for layer in layers)
    if other_operations := dict.fromkeys(operation.description for layer in layers for operation in layer[1:]):
        description += f" (with {', '.join(other_operations)})"
    return [name, description, *row[2:]]


def _list_tensors(values: list[Any]) -> list[Tensor]:
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in items if isinstance(item, Tensor)]


def _describe_call(function_name: str, args: tuple, kwargs: dict[str, Any], is_layer: bool) -> str:
    """Return the table's description of a call to `function_name`, or an empty string if the table omits it."""

    def get_argument(index: int, keyword: str, default: Any = None) -> Any:
        value = args[index] if index < len(args) else kwargs.get(keyword, default)
        return value[0] if isinstance(value, list | tuple) and len(set(value)) == 1 else value

    if function_name == "conv2d":
        out_channels, _, height, width = get_argument(1, "weight").shape
        in_channels = get_argument(0, "input").shape[-3]
        options = {"stride": get_argument(3, "stride", 1), "dilation": get_argument(5, "dilation", 1)}
        suffix = "".join(f", {option} {value}" for option, value in options.items() if value != 1)
        if not is_layer:
            return f"fixed {height}×{width} filter{suffix}"
        return f"conv {height}×{width}, {in_channels} → {out_channels}{suffix}"
    if function_name == "conv_transpose2d":
        in_channels, channels_per_group, height, width = get_argument(1, "weight").shape
        out_channels = channels_per_group * get_argument(6, "groups", 1)
        stride = get_argument(3, "stride", 1)
        suffix = "" if stride == 1 else f", stride {stride}"
        return f"transposed conv {height}×{width}, {in_channels} → {out_channels}{suffix}"
    if function_name == "linear":
        out_features, in_features = get_argument(1, "weight").shape
        return f"fully connected, {in_features} → {out_features}"
    if function_name in ("max_pool2d", "avg_pool2d"):
        kernel_size = get_argument(1, "kernel_size")
        stride = get_argument(2, "stride") or kernel_size
        suffix = "" if stride == kernel_size else f", stride {stride}"
        kernel_text = (
            f"{kernel_size}×{kernel_size}" if isinstance(kernel_size, int) else "×".join(map(str, kernel_size))
        )
        return f"{'max' if function_name == 'max_pool2d' else 'average'} pool {kernel_text}{suffix}"
    if function_name.startswith("dropout"):
        probability = get_argument(1, "p", 0.5)
        return f"dropout {probability:g}" if probability else ""
    return (
        "" if function_name in OMITTED_FUNCTIONS else DISPLAY_NAMES.get(function_name, function_name.replace("_", " "))
    )
