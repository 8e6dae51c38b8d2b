"""Distributed training under torchrun. Without torchrun there is one process, and this module imports no torch."""

import atexit
import io
import os
import sys
from typing import Any

from ..errors import UserError

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
RANK = int(os.environ.get("RANK", 0)) if WORLD_SIZE > 1 else 0
is_main_process = RANK == 0  # only the main process prints, and writes to the run directory


def init_process_group() -> None:
    if WORLD_SIZE > 1:
        import torch

        torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(torch.distributed.destroy_process_group)
        if not is_main_process:
            sys.stdout = io.StringIO()


def require_single_process(model_name: str) -> None:
    if WORLD_SIZE > 1:
        raise UserError(
            f"Only landmark networks support distributed training. Start {model_name} with python, not torchrun."
        )


def broadcast[Value](value: Value) -> Value:
    """Return the main process's `value` in every process. It is sent via the CPU, without a GPU sync."""
    values = [value]
    if WORLD_SIZE > 1:
        import torch

        torch.distributed.broadcast_object_list(values, device=torch.device("cpu"))
    return values[0]


def wrap_data_parallel(model: Any) -> Any:
    """Wrap `model` to average its gradients across processes, so every process skips a step that overflows."""
    if WORLD_SIZE == 1:
        return model
    from torch.nn.parallel import DistributedDataParallel

    return DistributedDataParallel(model, static_graph=True)  # a static graph may have unused layers
