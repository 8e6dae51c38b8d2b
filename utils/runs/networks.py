"""Build, save and load the network of a run, and wrap it to take uint8 crops."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import UserError, get_first_line
from ..geometry import FloatArray
from ..images.cropping import LUMA_WEIGHTS, ImageArray
from ..io.files import write_bytes
from ..recipes import RECIPES
from .device import Hardware
from .model_zoo import import_models
from .output_digest import compute_output_digest, is_digest_changed
from .run import WEIGHTS_FILE, Run

CPU_BATCH_SIZE = 16
GPU_BATCH_SIZE = 128


def create_network(
    network_name: str, arguments: tuple[Any, ...], options: dict[str, Any], pretrained: bool
) -> nn.Module:
    """Return an untrained network. It has ImageNet weights if `pretrained` and options["pretrained"] are true."""
    network_class = import_models().get_network_class(network_name)
    if not (pretrained and options.get("pretrained")):
        return network_class(*arguments, **options | ({"pretrained": False} if "pretrained" in options else {}))
    try:
        return network_class(*arguments, **options)
    except Exception as error:
        create_network(network_name, arguments, options, pretrained=False)  # raises if the download is not the cause
        raise UserError(
            f"Downloading the backbone's ImageNet weights from huggingface.co failed: {get_first_line(error)}\n"
            "Check the connection and try again, or start from random weights with --pretrained false."
        ) from None


def build_network(run: Run, pretrained: bool = False) -> nn.Module:
    network_name = run.recipe.network
    # A run is untrusted input, so its settings alone must not select a module outside of models/ to import.
    is_registered = network_name in import_models().NETWORKS or any(
        recipe.network == network_name for recipe in RECIPES.values()
    )
    if not (is_registered or network_name.startswith("models.")):
        raise UserError(
            f"{run.directory} has the network {network_name}, which is not in NETWORKS, in RECIPES or in models/."
        )
    arguments = (run.recipe.get_input_shape(), torch.tensor(run.mean_shape).float())
    return create_network(network_name, arguments, run.recipe.options, pretrained)


def load_network(run: Run) -> nn.Module:
    """Return the trained network, or raise UserError if its code is missing or computes a different function."""
    remedy = "Restore that code, or train again."
    try:
        network = build_network(run)
        should_check_digest = bool(run.output_digest) and not run.is_shipped
        digest = (
            compute_output_digest(network, run.recipe.get_input_shape()) if should_check_digest else run.output_digest
        )
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The code of {run.directory}'s network, {run.recipe.network}, fails: {get_first_line(error)}\n{remedy}"
        ) from None
    if is_digest_changed(run.output_digest, digest):
        raise UserError(f"{run.directory} was trained with a different version of the network's code. {remedy}")
    return load_weights(network, run.directory / WEIGHTS_FILE).eval()


def to_points(outputs: Tensor) -> Tensor:
    """Return `outputs` as (N, P, 2) points. For (N, P, H, W) logits, a point is the weighted mean of its heat map."""
    if outputs.ndim == 3:
        return outputs[..., :2].float()  # a third value is the log of the expected error
    heatmaps = outputs.float().flatten(2).softmax(2).reshape(outputs.shape)
    y, x = ((torch.arange(cell_count, device=heatmaps.device) + 0.5) / cell_count for cell_count in heatmaps.shape[2:])
    return torch.stack([(heatmaps.sum(2) * x).sum(-1), (heatmaps.sum(3) * y).sum(-1)], dim=-1)


def decode_outputs(outputs: Tensor) -> Tensor:
    """Like to_points(), but keep the third value of a network with an error head."""
    return outputs.float() if outputs.ndim == 3 else to_points(outputs)


def serialize_weights(network: nn.Module, half: bool = False) -> bytes:
    """With `half`, store the kernels and matrices in fp16."""
    tensors = {}
    for name, tensor in network.state_dict().items():
        dtype = torch.float16 if half and tensor.ndim > 1 else tensor.dtype
        tensors[name] = tensor.to("cpu", dtype, copy=True).contiguous()  # safetensors rejects tied weights
    return safetensors.torch.save(tensors)


def write_weights(network: nn.Module, path: Path) -> None:
    write_bytes(path, serialize_weights(network))


def load_weights(network: nn.Module, path: Path) -> nn.Module:
    try:
        network.load_state_dict(safetensors.torch.load(path.read_bytes()))
    except (safetensors.SafetensorError, RuntimeError):
        raise UserError(
            f"{path}: these weights do not match the network. Revert any edit of its code, or copy the run again."
        ) from None
    return network


class PreprocessedModel(nn.Module):
    """A network with the course's preprocessing: (N, H, W, 3) uint8 RGB, optionally to gray, then / 255 - 0.5."""

    luma: Tensor

    def __init__(self, network: nn.Module, grey: bool, decode_points: bool = True) -> None:
        super().__init__()
        self.network = network
        self.grey = grey
        self.decode_points = decode_points
        self.register_buffer("luma", torch.tensor(LUMA_WEIGHTS))

    def preprocess(self, crops: Tensor) -> Tensor:
        images = crops.float() / 255 - 0.5
        if self.grey:
            images = (images * self.luma).sum(-1, keepdim=True)
        return images.permute(0, 3, 1, 2)

    def forward(self, crops: Tensor) -> Tensor:
        outputs = self.network(self.preprocess(crops))
        return decode_outputs(outputs) if self.decode_points else outputs


class TorchBackend:
    """Map crops to points, for a Landmarker."""

    def __init__(self, network: nn.Module, grey: bool, hardware: Hardware) -> None:
        self.model = PreprocessedModel(network, grey)
        self.hardware = hardware
        hardware.move_model(self.model)

    def __call__(self, crops: ImageArray) -> FloatArray:
        return np.asarray(decode_outputs(self.compute_outputs(crops)).cpu(), float)

    @torch.no_grad()
    def compute_outputs(self, crops: ImageArray) -> Tensor:
        network = self.model.network.eval()
        hardware = self.hardware
        outputs = []
        for batch in torch.from_numpy(crops).split(CPU_BATCH_SIZE if hardware.device.type == "cpu" else GPU_BATCH_SIZE):
            images = self.model.preprocess(hardware.to_device(batch))
            with hardware.autocast():
                outputs.append(network(images.contiguous(memory_format=hardware.memory_format)))
        return torch.cat(outputs)
