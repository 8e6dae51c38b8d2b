"""The training loop of every network."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..config import Recipe
from ..runs.device import Hardware
from . import distributed
from .checkpoint import Checkpointer
from .logger import Logger
from .optim import create_optimizer, get_lr_factor, set_learning_rate
from .progress import TrainingProgress, TrainingState, sample_batches


class Task(Protocol):
    """The data, the loss and the validation of a training. For landmarks this is FaceTask, in landmarks.py."""

    recipe: Recipe
    hardware: Hardware
    finalization_seconds: float  # the estimated duration of the work after the loop; validate() may update it

    @property
    def batches(self) -> Any:
        """A torch Dataset with a length, which maps a BatchSpec to (images, targets)."""

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...
    def validate(self, model: nn.Module, progress: TrainingProgress) -> dict[str, float]: ...


def train_network(
    model: nn.Module, task: Task, checkpointer: Checkpointer, start_time: float | None = None
) -> TrainingState:
    """Train `model` in place until the budget is exhausted, starting from the last checkpoint if there is one.

    The time since `start_time`, a value of time.monotonic(), counts toward --minutes.
    """
    recipe = task.recipe
    hardware = task.hardware
    hardware.move_model(model).train()
    optimizer = create_optimizer(model, recipe)
    scaler = hardware.create_grad_scaler()
    state = checkpointer.restore(model, optimizer, scaler)
    parallel_model = distributed.wrap_data_parallel(model)
    progress = TrainingProgress(recipe, state, len(task.batches))
    if start_time is not None and not checkpointer.is_resuming:
        state.startup_seconds = progress.start_time - start_time
    # Without its own generator, the loader would advance the restored global one, which dropout uses.
    loader = DataLoader(task.batches, sampler=sample_batches(progress), batch_size=None, generator=torch.Generator())

    with Logger(checkpointer.directory, recipe, state) as logger, checkpointer, defer_interrupts() as is_interrupted:
        for images, targets in loader:
            set_learning_rate(optimizer, recipe.lr * get_lr_factor(recipe, progress.fraction))
            with hardware.autocast():
                outputs = parallel_model(images)
            loss = task.compute_loss(outputs, targets)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

            progress.record_step()
            logger.log_step(loss, progress.fraction)
            if progress.is_validation_due:
                logger.log_validation(task.validate(model.eval(), progress), progress.epoch)
                state.finalization_seconds = task.finalization_seconds
                model.train()
            should_stop = is_interrupted() and not state.is_complete
            if state.is_complete or should_stop or checkpointer.is_save_due():
                logger.flush()  # raises if a loss is not finite, so that diverged weights are never saved
                checkpointer.save(model, optimizer, scaler, state)
            if should_stop:
                raise KeyboardInterrupt
    return state


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], bool]]:
    """Record SIGINT and SIGTERM instead of raising. Yield a function that returns whether one was received."""
    received_signals: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()  # only it can install signal handlers
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda signum, _: received_signals.append(signum))
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if is_main_thread
    }
    try:
        yield lambda: distributed.broadcast(bool(received_signals))
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
