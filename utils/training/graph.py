"""Store a trained network as an ONNX graph, so that its run predicts after the source is edited or deleted."""

import tempfile
import warnings
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..config import Recipe
from ..errors import UserError, get_first_line
from ..images.cropping import Size
from ..io.files import write_atomically
from ..runs.networks import PreprocessedModel
from ..runs.onnx_backend import OnnxBackend
from ..runs.onnx_export import write_onnx
from ..runs.run import GRAPH_FILE

MAX_EXPORT_ERROR = 1e-3  # as a fraction of the crop, or of the largest absolute output if that exceeds 1


def write_graph(network: nn.Module, recipe: Recipe, path: Path) -> None:
    """Export `network` to `path` by tracing, which is 20× faster than write_onnx() but supports fewer operators."""
    model = PreprocessedModel(deepcopy(network), recipe.grey).to("cpu").eval()
    try:
        _write_traced_graph(model, recipe.get_crop_size(), path)
    except Exception:
        if recipe.has_builtin_network:  # its graph is optional, so the slow export is skipped
            raise
        write_onnx(model, recipe.get_crop_size(), path)


def check_exportable(network: nn.Module, recipe: Recipe) -> None:
    with tempfile.TemporaryDirectory() as directory:
        try:
            write_graph(network, recipe, Path(directory, GRAPH_FILE))
        except Exception as error:
            raise UserError(
                f"{recipe.network} cannot be exported to ONNX, in which a run stores its network: "
                f"{get_first_line(error.__cause__ or error)}\n"
                "Use only torch operations in forward(), and no branch that depends on a tensor's values."
            ) from None


@torch.no_grad()
def _write_traced_graph(model: PreprocessedModel, size: Size, path: Path) -> None:
    width, height = size
    crops = np.random.default_rng(0).integers(0, 256, (3, height, width, 3), np.uint8)
    with write_atomically(path) as temporary_path, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.from_numpy(crops[:2]),),
            temporary_path,
            input_names=["crops"],
            output_names=["points"],
            dynamic_axes={"crops": {0: "faces"}, "points": {0: "faces"}},
            dynamo=False,
        )
        expected_outputs = model(torch.from_numpy(crops)).numpy()
        max_abs_error = abs(OnnxBackend(temporary_path)(crops) - expected_outputs).max()
        if not max_abs_error < MAX_EXPORT_ERROR * max(1, abs(expected_outputs).max()):
            raise UserError(f"ONNX Runtime and torch differ by {max_abs_error:.1e} of the crop.")
