"""The progress bar, the printed validation metrics, and the CSV logs of a run."""

import csv
import io
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from tqdm import tqdm

from ..config import Recipe
from ..errors import DivergenceError
from ..io.files import retry_on_os_error
from ..runs.run import EPOCHS_FILE, STEPS_FILE
from . import distributed
from .checkpoint import CheckpointFiles
from .progress import TrainingState

LOSS_READ_INTERVAL_SECONDS = 2  # reading a loss from a GPU synchronizes with it
BAR_FORMAT = "{percentage:3.0f}%|{bar}| {remaining} remaining{postfix}"
METRIC_FORMATS = {
    "train_loss": "train loss {:.6f}",
    "val_loss": "val loss {:.6f}",
    "mae_px": "MAE {:.2f} px",
    "nme": "NME {:.2f}",
    "mean_shape_mae_px": "(mean shape: {:.2f} px)",
}


class Logger:
    def __init__(self, directory: Path, recipe: Recipe, state: TrainingState) -> None:
        self.directory = directory
        self.recipe = recipe
        self.state = state
        self.pending_losses: list[Tensor] = []
        self.last_read_time = time.monotonic()
        self.progress_bar: tqdm | None = None

    def log_step(self, loss: Tensor, progress: float) -> None:
        self.pending_losses.append(loss.detach())
        if not distributed.broadcast(time.monotonic() - self.last_read_time > LOSS_READ_INTERVAL_SECONDS):
            return
        self._read_losses()
        progress = min(progress, 1)
        if self.progress_bar is None:
            is_hidden = not distributed.is_main_process
            self.progress_bar = tqdm(total=1, initial=progress, bar_format=BAR_FORMAT, leave=False, disable=is_hidden)
        self.progress_bar.n = progress
        self.progress_bar.set_postfix_str(f"step {len(self.state.losses):,}, loss {self.state.losses[-1]:.5f}")

    def log_validation(self, metrics: dict[str, float], epoch: float) -> None:
        self._read_losses()
        state = self.state
        last_validated_step = int(state.epochs[-1]["step"]) if state.epochs else 0
        losses = state.losses[last_validated_step:]
        row = {"epoch": round(epoch, 2), "step": len(state.losses), "seconds": round(state.seconds, 1)}
        row |= {"train_loss": sum(losses) / len(losses), **metrics}
        state.epochs.append(row)
        metrics_text = "  ".join(template.format(row[name]) for name, template in METRIC_FORMATS.items() if name in row)
        if self.recipe.all_data:
            metrics_text = metrics_text.replace("val loss", "loss on training faces")
        tqdm.write(f"epoch {row['epoch']:>5g}  {row['seconds']:>5.0f} s  {metrics_text}")
        with suppress(OSError):
            _write_log(self.directory / EPOCHS_FILE, state.epochs)

    def flush(self) -> None:
        self._read_losses()
        with suppress(OSError):  # each log is rewritten in full, so a failed write is not permanent
            write_logs(self.directory, self.state)

    def _read_losses(self) -> None:
        losses = torch.stack(self.pending_losses).tolist() if self.pending_losses else []
        if not distributed.broadcast(all(map(math.isfinite, losses))):  # all processes stop, or none
            raise DivergenceError(
                f"The loss is NaN or infinite near step {len(self.state.losses) + 1} (--lr={self.recipe.lr:g}). "
                f"No checkpoint was saved to {self.directory} after that step. Reduce --lr."
            )
        self.state.losses += [float(f"{loss:.5g}") for loss in losses]
        self.pending_losses = []
        self.last_read_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self.progress_bar is not None:
            self.progress_bar.close()
        if not error_type:
            retry_on_os_error(lambda: write_logs(self.directory, self.state))


def write_logs(directory: Path, state: TrainingState) -> None:
    for file_name, rows in _get_log_rows(state).items():
        _write_log(directory / file_name, rows)


def restore_logs(directory: Path) -> None:
    """Rewrite each missing, empty or truncated log of a finished training from its final checkpoint."""
    checkpoint = CheckpointFiles(directory).read()
    if checkpoint is None or not checkpoint.state.is_complete:
        return
    for file_name, rows in _get_log_rows(checkpoint.state).items():
        path = directory / file_name
        stored_content = path.read_bytes().rstrip(b"\0") if path.exists() else b""
        expected_content = _format_csv(rows)
        if stored_content != expected_content and expected_content.startswith(stored_content):
            _write_log(path, rows)
            print(f"Restored {path}.")


def _get_log_rows(state: TrainingState) -> dict[str, list[dict[str, float]]]:
    step_rows = [{"step": step, "train_loss": loss} for step, loss in enumerate(state.losses, 1)]
    return {EPOCHS_FILE: state.epochs, STEPS_FILE: step_rows}


def _format_csv(rows: list[dict[str, float]]) -> bytes:
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[-1] | rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().encode()


def _write_log(path: Path, rows: list[dict[str, float]]) -> None:
    """Write in place, for the reason given in checkpoint.py."""
    if rows and distributed.is_main_process:
        path.write_bytes(_format_csv(rows))
