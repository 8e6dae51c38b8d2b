"""Select a device, and the precision and memory format for it."""

import os
import re
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ..errors import UserError

# GTX 16xx GPUs, and others with the same chip, such as the T1000, compute NaN in fp16.
BROKEN_FP16_PATTERN = re.compile(r"GTX|MX\d|\bT\d{3,4}\b")
INITIAL_LOSS_SCALE = 1024


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype

    def __str__(self) -> str:
        device_name = (
            torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type.upper()
        )
        return f"{device_name} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def memory_format(self) -> torch.memory_format:
        """Channels-last is the faster layout, but on MPS it gives incorrect results (pytorch#175189 and others)."""
        return torch.contiguous_format if self.device.type == "mps" else torch.channels_last

    @property
    def gpu_memory_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else 0

    def autocast(self) -> torch.autocast:
        is_enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_enabled else None, is_enabled)

    def create_grad_scaler(self) -> torch.GradScaler:
        """In fp16 small gradients would underflow, so the loss is scaled. In other precisions this is a no-op."""
        return torch.GradScaler(self.device.type, INITIAL_LOSS_SCALE, enabled=self.dtype == torch.float16)

    def move_model(self, network: nn.Module) -> nn.Module:
        return network.to(self.device, memory_format=self.memory_format)  # type: ignore[call-overload]

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy `tensor` to the device. On CUDA the copy is asynchronous, from pinned memory."""
        if self.device.type == "cuda" and not tensor.is_cuda:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def floats(self, values: ArrayLike) -> Tensor:
        """Return `values` as an fp32 tensor on the device."""
        return self.to_device(torch.as_tensor(values, dtype=torch.float32))


CPU = Hardware(torch.device("cpu"), torch.float32)


def select_hardware(device: str = "auto") -> Hardware:
    """Return `device` with its fastest reliable dtype. `device` is auto, cpu, cuda, cuda:N or mps."""
    if device == "auto":
        device = os.environ.get("FACEPOINTS_DEVICE") or _get_fastest_device()
    if re.fullmatch(r"cuda(:\d+)?", device) and torch.cuda.is_available():
        return _select_cuda(int(device.partition(":")[2] or os.environ.get("LOCAL_RANK", "0")))
    if device == "mps" and torch.backends.mps.is_available():
        return Hardware(torch.device("mps"), torch.float32)
    if device != "cpu":
        raise UserError(
            f"--device or FACEPOINTS_DEVICE is {device!r}, but torch finds no such device. In Colab, choose a GPU "
            "under Runtime, Change runtime type."
        )
    capabilities = torch.cpu.get_capabilities()
    has_bf16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return Hardware(CPU.device, torch.bfloat16) if has_bf16 else CPU


def _get_fastest_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _select_cuda(gpu_index: int) -> Hardware:
    gpu_count = torch.cuda.device_count()
    if gpu_index >= gpu_count:
        raise UserError(
            f"cuda:{gpu_index} does not exist. Use a GPU index below {gpu_count}, and at most {gpu_count} processes."
        )
    device = torch.device("cuda", gpu_index)
    gpu_name = torch.cuda.get_device_name(gpu_index)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:  # a build of torch may lack kernels for an older GPU, such as the T4's sm_75
        raise UserError(
            f"torch {torch.__version__} cannot compute on the {gpu_name} ({str(error).splitlines()[0]}). "
            "Install a build for this GPU from pytorch.org, or use the CPU: set FACEPOINTS_DEVICE=cpu."
        ) from None
    if torch.cuda.is_bf16_supported(including_emulation=False):  # a T4 only emulates it, slowly
        return Hardware(device, torch.bfloat16)
    return Hardware(device, torch.float32 if BROKEN_FP16_PATTERN.search(gpu_name) else torch.float16)
