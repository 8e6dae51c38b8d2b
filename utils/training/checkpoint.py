"""The state to resume from, in two checksummed files that are overwritten alternately.

They are overwritten in place, because Google Drive may retain every replaced file in its trash.
An interrupted write corrupts only the older of the two.
"""

import json
import os
import struct
import time
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import GradScaler, Tensor, nn
from torch.optim import Optimizer

from ..errors import warn
from ..runs.migrations import upgrade_checkpoint
from . import distributed
from .progress import TrainingState

HEADER = struct.Struct("<IQQ")  # the CRC-32 of the remaining bytes, the sequence number, the JSON length
CHECKSUM_BYTES = 4
MIN_SAVE_INTERVAL_SECONDS = 3  # the interval doubles from the minimum to the maximum
MAX_SAVE_INTERVAL_SECONDS = 40


class Checkpoint(NamedTuple):
    metadata: dict[str, Any]  # the fields of TrainingState, and "scaler"
    tensors: dict[str, Tensor]

    @property
    def state(self) -> TrainingState:
        return TrainingState(**{name: value for name, value in self.metadata.items() if name != "scaler"})


class CheckpointFiles:
    def __init__(self, directory: Path) -> None:
        self.paths = [directory / "state-0.bin", directory / "state-1.bin"]
        self.sequence_number = 0  # identifies the newest valid checkpoint

    def write(self, checkpoint: Checkpoint) -> None:
        metadata_json = json.dumps(checkpoint.metadata).encode()
        tensor_bytes = safetensors.torch.save({key: tensor.contiguous() for key, tensor in checkpoint.tensors.items()})
        sequence_number = self.sequence_number + 1
        header_fields = HEADER.pack(0, sequence_number, len(metadata_json))[CHECKSUM_BYTES:]
        checksum = zlib.crc32(tensor_bytes, zlib.crc32(header_fields + metadata_json))
        path = self.paths[sequence_number % 2]
        with path.open("r+b" if path.exists() else "wb") as file:
            file.writelines([HEADER.pack(checksum, sequence_number, len(metadata_json)), metadata_json, tensor_bytes])
            file.truncate()
            os.fsync(file.fileno())
        self.sequence_number = sequence_number

    def read(self) -> Checkpoint | None:
        """Return the newest valid checkpoint, if there is one."""
        contents = [path.read_bytes() for path in self.paths if path.exists()]
        content = max(filter(_has_valid_checksum, contents), key=_get_sequence_number, default=None)
        if content is None:
            return None
        _, self.sequence_number, json_length = HEADER.unpack_from(content)
        json_end = HEADER.size + json_length
        tensors = upgrade_checkpoint(safetensors.torch.load(content[json_end:]))
        return Checkpoint(json.loads(content[HEADER.size : json_end]), tensors)


def _has_valid_checksum(content: bytes) -> bool:
    return len(content) > HEADER.size and HEADER.unpack_from(content)[0] == zlib.crc32(content[CHECKSUM_BYTES:])


def _get_sequence_number(content: bytes) -> int:
    return HEADER.unpack_from(content)[1]


class Checkpointer:
    """Checkpoints are written by a thread while training continues. Exiting the context waits for the last one."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.files = CheckpointFiles(directory)
        self.checkpoint = distributed.broadcast(self.files.read() if distributed.is_main_process else None)
        self.is_resuming = self.checkpoint is not None
        self.state = self.checkpoint.state if self.checkpoint else TrainingState()
        self.executor = ThreadPoolExecutor(1)
        self.pending_write: Future[None] | None = None
        if not self.is_resuming and any(path.exists() for path in self.files.paths):
            warn(f"The checkpoints in {directory} are corrupt, so training starts again from step 0.")

    def restore(self, model: nn.Module, optimizer: Optimizer, scaler: GradScaler) -> TrainingState:
        if self.checkpoint is None:
            return self.state
        metadata, tensors = self.checkpoint
        self.checkpoint = None  # frees the tensors after this call
        model.load_state_dict({name: tensors[f"network/{name}"] for name in model.state_dict()})
        _restore_optimizer(optimizer, tensors)
        if metadata.get("scaler"):  # empty unless the checkpoint was saved in fp16
            scaler.load_state_dict(metadata["scaler"])
        for key, module in _get_rng_modules(model).items():
            if key in tensors:
                module.set_rng_state(tensors[key])
        print(f"Resuming {self.directory} at step {len(self.state.losses):,}, after {self.state.seconds:.0f} s.")
        return self.state

    def is_save_due(self) -> bool:
        interval_seconds = max(MIN_SAVE_INTERVAL_SECONDS, self.last_save_time - self.start_time)
        interval_seconds = min(interval_seconds, MAX_SAVE_INTERVAL_SECONDS)
        is_writer_idle = self.pending_write is None or self.pending_write.done()
        return distributed.broadcast(is_writer_idle and time.monotonic() - self.last_save_time > interval_seconds)

    def save(self, model: nn.Module, optimizer: Optimizer, scaler: GradScaler, state: TrainingState) -> None:
        """If `state.is_complete`, omit the optimizer state and write both files, as a backup of the weights."""
        self.last_save_time = time.monotonic()
        if not distributed.is_main_process:
            return
        tensors = {f"network/{name}": tensor for name, tensor in model.state_dict().items()}
        if not state.is_complete:
            tensors |= {key: module.get_rng_state() for key, module in _get_rng_modules(model).items()}
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in moments.items()}
        metadata = asdict(state) | {"scaler": scaler.state_dict()}
        # Copies from a GPU are asynchronous. The writer thread waits for them, so training is not blocked.
        cpu_tensors = {key: tensor.to("cpu", copy=True, non_blocking=tensor.is_cuda) for key, tensor in tensors.items()}
        copy_event = torch.cuda.current_stream().record_event() if next(model.parameters()).is_cuda else None
        self._wait_for_write()
        self.pending_write = self.executor.submit(self._write_checkpoint, Checkpoint(metadata, cpu_tensors), copy_event)

    def _write_checkpoint(self, checkpoint: Checkpoint, copy_event: Any) -> None:
        if copy_event is not None:
            copy_event.synchronize()
        try:
            for _ in range(2 if checkpoint.metadata["is_complete"] else 1):
                self.files.write(checkpoint)
        except OSError as error:
            print(f"\nSaving to {self.directory} failed ({error.strerror}). The previous checkpoint is unchanged.")

    def _wait_for_write(self) -> None:
        if self.pending_write is not None:
            self.pending_write.result()

    def __enter__(self) -> None:
        self.start_time = time.monotonic()
        self.last_save_time = self.start_time

    def __exit__(self, *_: object) -> None:
        self._wait_for_write()
        self.executor.shutdown()


def _restore_optimizer(optimizer: Optimizer, tensors: dict[str, Tensor]) -> None:
    state_dict = optimizer.state_dict()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for key, tensor in tensors.items():
        if key.startswith("optimizer/"):
            _, index, name = key.split("/")
            parameter = parameters[int(index)]
            # Fused Adam requires a parameter and its moments to have the same strides.
            restored_tensor = (
                torch.empty_like(parameter).copy_(tensor) if tensor.shape == parameter.shape else tensor.clone()
            )
            state_dict["state"].setdefault(int(index), {})[name] = restored_tensor
    optimizer.load_state_dict(state_dict)


def _get_rng_modules(model: nn.Module) -> dict[str, Any]:
    """Return the torch modules whose get_rng_state() belongs in a checkpoint of `model`, by key."""
    device = next(model.parameters()).device
    return {f"random/{device.type}": torch.get_device_module(device)} | {"random/cpu": torch}
