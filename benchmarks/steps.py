"""Measure steps of the real training loop: their time, their operations and their memory."""

import io
import tempfile
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from utils.data.cache import Cache
from utils.recipes import RECIPES
from utils.runs.device import Hardware
from utils.runs.run import Run
from utils.training import checkpoint, logger, loop
from utils.training.landmarks import FaceTask
from utils.training.network_factory import build_untrained_network
from utils.training.user_code import extract_user_code

PROFILER_WARMUP_STEPS = 3


class Workload(NamedTuple):
    network: nn.Module
    task: FaceTask


def create_workload(recipe_name: str, cache: Cache, hardware: Hardware, **overrides: Any) -> Workload:
    """Return the workload of `recipe_name` with random weights, a fixed input size and a budget of 10**6 epochs."""
    user_code, overrides = extract_user_code(overrides)
    recipe = RECIPES[recipe_name].with_overrides(epochs=10**6, start_size=0, start_from="", **overrides)
    if "pretrained" in recipe.options:  # Unlike --pretrained false, this keeps the stem frozen, as in a real run.
        recipe = replace(recipe, options=recipe.options | {"pretrained": False})
    run = Run(Path(), recipe_name, recipe, "", cache.get_training_shapes(recipe).mean(0), cache.scheme)
    return Workload(build_untrained_network(run, user_code), FaceTask(recipe, cache, hardware, user_code.loss))


@contextmanager
def suppress_output() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def run_steps(workload: Workload, should_continue: Callable[[int], bool]) -> None:
    """Train without validation while should_continue(step_count) is true."""

    def load_batches(batches: Any, sampler: Any, **_: Any) -> Iterator[Any]:
        for step, spec in enumerate(sampler):
            if not should_continue(step):
                raise KeyboardInterrupt
            yield batches[spec]

    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(loop, "DataLoader", load_batches),
        patch.object(workload.task, "validate"),
        patch.object(logger.Logger, "log_validation"),
        suppress_output(),
        suppress(KeyboardInterrupt),
    ):
        loop.train_network(workload.network, workload.task, checkpoint.Checkpointer(Path(directory)))


def measure_faces_per_second(workload: Workload, duration_seconds: float) -> float:
    """Measure for `duration_seconds`, after a warmup of a third of that, in which cuDNN selects its algorithms."""
    timestamps: list[tuple[int, float]] = []  # (step, time) at the first step, after the warmup and at the end

    def should_continue(step: int) -> bool:
        interval_seconds = (0, duration_seconds / 3, duration_seconds)[len(timestamps)]
        if step and (not timestamps or time.perf_counter() - timestamps[-1][1] > interval_seconds):
            _synchronize_device(workload.task.hardware)
            timestamps.append((step, time.perf_counter()))
        return len(timestamps) < 3

    run_steps(workload, should_continue)
    (first_step, start_time), (last_step, end_time) = timestamps[1:]
    return workload.task.recipe.batch * (last_step - first_step) / (end_time - start_time)


def measure_gpu_seconds_per_face(workload: Workload, step_count: int = 10) -> float:
    """Return the CUDA kernel time per face. Multiplied by the faces per second, it is the GPU's utilization."""
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    last_step = PROFILER_WARMUP_STEPS + step_count

    def should_continue(step: int) -> bool:
        if step == PROFILER_WARMUP_STEPS:
            _synchronize_device(workload.task.hardware)
            profiler.start()
        elif step == last_step:
            _synchronize_device(workload.task.hardware)
            profiler.stop()
        return step < last_step

    run_steps(workload, should_continue)
    microseconds = sum(event.self_device_time_total for event in profiler.key_averages())
    return float(microseconds / 1e6 / (step_count * workload.task.recipe.batch))


def _synchronize_device(hardware: Hardware) -> None:
    if hardware.device.type != "cpu":
        torch.accelerator.synchronize(hardware.device)


class OperationRecorder(TorchDispatchMode):
    """Count the operations that torch dispatches, including views, and track the memory of their results."""

    def __init__(self) -> None:
        super().__init__()
        self.operation_counts: Counter[str] = Counter()
        self.bytes_by_storage: dict[int, int] = {}
        self.peak_bytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.namespace != "prim":  # "prim" operations are metadata queries of the fake tensors.
            self.operation_counts[str(function)] += 1
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self.bytes_by_storage:
                self.bytes_by_storage[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.bytes_by_storage.pop, id(storage))
                self.peak_bytes = max(self.peak_bytes, sum(self.bytes_by_storage.values()))
        return result


def _replace_tensors(network: nn.Module, convert_tensor: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """Replace Module._apply, which cannot swap fake tensors."""
    for layer in network.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(convert_tensor(parameter.detach()), parameter.requires_grad))
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, convert_tensor(buffer.detach()))
    return network


@contextmanager
def use_fake_tensors() -> Iterator[None]:
    """Fake tensors have a shape, a dtype and a device, but no values. Reading one on the host raises an error."""
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        patch.object(nn.Module, "_apply", _replace_tensors),
        patch.object(logger, "LOSS_READ_INTERVAL_SECONDS", torch.inf),
        patch.multiple(checkpoint, MIN_SAVE_INTERVAL_SECONDS=torch.inf, MAX_SAVE_INTERVAL_SECONDS=torch.inf),
    ):
        yield


class StepCost(NamedTuple):
    operation_count: int
    gflop: float
    peak_gb: float


def count_step_cost(workload: Workload) -> StepCost:
    """Count the second step, from fetching the batch to the optimizer's update, without computing it."""
    recorder = OperationRecorder()
    flop_counter = FlopCounterMode(display=False)
    operation_totals = []
    flop_totals = []

    def should_continue(step: int) -> bool:
        operation_totals.append(recorder.operation_counts.total())
        flop_totals.append(flop_counter.get_total_flops())
        return step < 2

    len(workload.task.batches)  # Build the batches before tensors become fake.
    with use_fake_tensors(), flop_counter, recorder:
        run_steps(workload, should_continue)
    operation_count = operation_totals[2] - operation_totals[1]
    return StepCost(operation_count, (flop_totals[2] - flop_totals[1]) / 1e9, recorder.peak_bytes / 1e9)
