"""Export a network to ONNX, check it against torch, and optionally quantize it."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import torch

from ..errors import UserError
from ..images.cropping import ImageArray, Size
from ..io.files import write_atomically
from .networks import PreprocessedModel
from .onnx_backend import OnnxBackend

MAX_ABS_ERROR = 1e-3  # the tolerance between ONNX Runtime and torch, as a fraction of the crop
QUANTIZED_OPERATORS = ("Conv", "Relu", "MaxPool", "Add")
NORMALIZING_OPERATORS = ("Cast", "Div", "Sub", "Mul", "Transpose", "QuantizeLinear")


def write_onnx(
    model: PreprocessedModel,
    crop_size: Size,
    path: Path,
    dynamic_size: bool = False,
    calibration_crops: ImageArray | None = None,
) -> None:
    """Export `model` with a dynamic batch size. With `calibration_crops`, also quantize the graph to int8."""
    crops = np.random.default_rng(0).integers(0, 256, (3, crop_size[1], crop_size[0], 3), np.uint8)
    dynamic_axes = {0: "faces", 1: "height", 2: "width"} if dynamic_size else {0: "faces"}
    crops = np.tile(crops, (1, 3, 4, 1)) if dynamic_size else crops  # the exporter treats a size of 1 as a constant
    model = deepcopy(model).to("cpu", memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    with write_atomically(path) as temporary_path, _suppress_warnings(), torch.no_grad():
        program = torch.onnx.export(
            model, (torch.from_numpy(crops[:2]),), input_names=["crops"], dynamic_shapes=[dynamic_axes], verbose=False
        )
        assert program is not None
        for node in program.model.graph:
            node.metadata_props.clear()  # stack traces, which contain the paths of the exporting machine
        program.save(temporary_path, external_data=False)
        max_abs_error = abs(OnnxBackend(temporary_path)(crops) - model(torch.from_numpy(crops)).numpy()).max()
        if not max_abs_error < MAX_ABS_ERROR:
            raise UserError(f"{path} was not written: ONNX Runtime and torch differ by {max_abs_error:.1e}. Use torch.")
        if calibration_crops is not None:
            _quantize_graph(temporary_path, calibration_crops)


def copy_onnx(source_path: Path, path: Path, calibration_crops: ImageArray | None = None) -> None:
    """Copy a graph that was checked when it was exported, and quantize it as write_onnx() does."""
    OnnxBackend(source_path)  # raises if the file is truncated
    with write_atomically(path) as temporary_path, _suppress_warnings():
        shutil.copyfile(source_path, temporary_path)
        if calibration_crops is not None:
            _quantize_graph(temporary_path, calibration_crops)


def remove_error_output(path: Path) -> None:
    """Rewrite a graph whose output is (N, P, 3), with the log error last, so that its output is (N, P, 2)."""
    model = onnx.load(path)
    (output,) = model.graph.output
    slice_arguments = {"points_start": 0, "points_end": 2, "points_axis": 2}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array([value]), name) for name, value in slice_arguments.items()
    )
    producer = next(node for node in model.graph.node if output.name in node.output)
    producer.output[0] = "points_and_errors"
    model.graph.node.append(onnx.helper.make_node("Slice", ["points_and_errors", *slice_arguments], [output.name]))
    output.type.tensor_type.shape.dim[2].dim_value = 2
    onnx.save(model, path)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The exporter and the quantizer log warnings that do not apply to these networks."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _quantize_graph(path: Path, calibration_crops: ImageArray) -> None:
    """Quantize an ONNX file to 8 bits, with the ranges of `calibration_crops`. The last layer stays in fp32."""
    from onnxruntime import quantization

    nodes = onnx.load(path).graph.node
    convolution_indices = [index for index, node in enumerate(nodes) if node.op_type == "Conv"]
    if len(convolution_indices) < 2:
        raise UserError(f"--int8 requires at least 2 convolutions, got {len(convolution_indices)}. Use --onnx.")
    body_nodes = nodes[convolution_indices[0] : convolution_indices[-1]]
    calibration_inputs = iter([{"crops": calibration_crops}])
    quantization.quantize_static(
        path,
        path,
        SimpleNamespace(get_next=lambda: next(calibration_inputs, None)),
        nodes_to_quantize=[node.name for node in body_nodes if node.op_type in QUANTIZED_OPERATORS],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,  # with 7-bit weights, sums cannot overflow on CPUs that have only AVX2
    )
    if calibration_crops.min() == 0 and calibration_crops.max() == 255:
        _bypass_input_quantization(path)


def _bypass_input_quantization(path: Path) -> None:
    """Feed the uint8 crops to the first convolution, if the graph only normalizes them and quantizes them again.

    Calibrated on the full range, that round trip is the identity, and it takes 8% of a small network's time.
    """
    model = onnx.load(path)
    graph = model.graph
    scalar_names = {tensor.name for tensor in graph.initializer if not tensor.dims}
    node_chain: list[onnx.NodeProto] = []
    tensor_name = "crops"
    while not node_chain or node_chain[-1].op_type != "QuantizeLinear":
        consumers = [node for node in graph.node if tensor_name in node.input and node.op_type != "Shape"]
        if len(consumers) != 1 or consumers[0].op_type not in NORMALIZING_OPERATORS:
            return
        if not set(consumers[0].input) - {tensor_name} <= scalar_names:
            return
        node_chain.append(consumers[0])
        tensor_name = consumers[0].output[0]
    for node in node_chain:
        graph.node.remove(node)
    graph.node.insert(0, onnx.helper.make_node("Transpose", ["crops"], [tensor_name], perm=[0, 3, 1, 2]))
    onnx.save(model, path)
