"""Training from Python: facepoints.train_model() and facepoints.save_run()."""

import io
import os
from collections.abc import Iterable
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import nn

from ..config import SUPPORTED_SETTINGS, Recipe
from ..data.cache import Cache
from ..data.loading import read_training_set
from ..errors import UserError, warn
from ..inference.landmarker import Landmarker
from ..io.outputs import check_writable
from ..metrics import compute_mae
from ..recipes import get_recipe
from ..runs.device import CPU
from ..runs.networks import TorchBackend, load_weights, write_weights
from ..runs.run import WEIGHTS_FILE, Run
from .landmarks import finalize_network
from .logger import write_logs
from .network_factory import check_network
from .network_summary import count_parameters
from .progress import TrainingState
from .resolve_config import find_unused_directory, get_base_directory, resolve_config
from .runner import complete_run, list_file_names, lock_directory
from .user_code import extract_user_code
from .user_network import UserNetwork, build_user_network

type PathLike = str | os.PathLike[str]

DECODING_TEST_FACE_COUNT = 16


def train_model(
    recipe: str,
    *,
    network: Any = None,
    loss: Any = None,
    data: PathLike | Iterable[PathLike] | None = None,
    out: PathLike | None = None,
    device: str | torch.device = "auto",
    verbose: bool = True,
    **settings: Any,
) -> Run:
    """Train as `python train.py RECIPE` does, and return the finished run. `settings` are its flags: epochs=20.

    `network` is an nn.Module, or a class or function that returns one. An instance receives the trained weights.
    `loss` is a name from LOSSES, or a callable loss(prediction, target) on (N, P, 2) fractions of the crop.
    """
    get_recipe(recipe)
    overrides = {name: value for name, value in (("network", network), ("loss", loss)) if value is not None}
    for name, value in settings.items():
        overrides[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    with torch.random.fork_rng(), ExitStack() as stack:
        if not verbose:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        config = resolve_config(recipe, overrides, _convert_to_paths(data), Path(out) if out else None, str(device))
        run = complete_run(config)
        print(run.summary)
    if isinstance(network, nn.Module):
        load_weights(network, run.directory / WEIGHTS_FILE)
    if run.baseline_warning:
        warn(run.baseline_warning)
    return run


def save_run(
    model: nn.Module,
    recipe: str,
    *,
    train_losses: Iterable[SupportsFloat] = (),
    val_losses: Iterable[SupportsFloat] = (),
    data: PathLike | Iterable[PathLike] | None = None,
    out: PathLike | None = None,
    device: str | torch.device = "auto",
    **settings: Any,
) -> Run:
    """Validate a `model` from a custom training loop, and write it as a new run for predict.py and report.py.

    `recipe` and `settings` must specify the model's input crop, as for FaceDataset. Other settings, such as
    lr=1e-3, are only recorded for the report. `val_losses` has one value for each epoch, and `train_losses` one for
    each epoch or each step. For steps without `val_losses`, also pass `epochs`.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"model must be a trained nn.Module instance, got {type(model).__name__}.")
    train_values = _convert_to_floats(train_losses)
    val_values = _convert_to_floats(val_losses)
    user_code, network_override = extract_user_code({"network": model})
    default_epoch_count = len(val_values or train_values)
    run_recipe, recorded_settings = _make_external_recipe(recipe, network_override | settings, default_epoch_count)
    state = _make_training_state(train_values, val_values, run_recipe.epochs or default_epoch_count)
    dataset = read_training_set(_convert_to_paths(data) or [Path("data", run_recipe.dataset)], run_recipe)
    directory = Path(out) if out else find_unused_directory(get_base_directory(recipe, network_override))
    mean_shape = dataset.get_training_shapes(run_recipe).mean(0)
    run = Run(
        directory, recipe, run_recipe, dataset.identity, mean_shape, dataset.scheme, other_settings=recorded_settings
    )

    with torch.random.fork_rng(), lock_directory(directory):
        if list_file_names(directory):
            raise UserError(f"{directory} is not empty. Pass a different `out`, or omit it to use runs/.")
        check_writable(directory)
        check_network(run, user_code)
        network = build_user_network(model, run)
        _select_heatmap_decoding(network, run, dataset)
        run.write_settings()
        write_weights(network.user_module, directory / WEIGHTS_FILE)
        write_logs(directory, state)
        finalize_network(run, network, dataset, str(device), {"parameters": count_parameters(network)})
    if run.baseline_warning:
        warn(f"{run.baseline_warning} The model must map FaceDataset's images to fractions of the crop.")
    return run


def _make_external_recipe(
    recipe_name: str, overrides: dict[str, Any], epoch_count: int
) -> tuple[Recipe, dict[str, Any]]:
    """Return the recipe, and the overrides that describe the user's loop and have no effect here."""
    effective_names = {"network", *SUPPORTED_SETTINGS["external"]}
    effective_overrides = {key: value for key, value in overrides.items() if key in effective_names}
    recipe = replace(get_recipe(recipe_name), mirror_average=False, int8=False).with_overrides(**effective_overrides)
    recipe = replace(recipe, trainer="external", minutes=0.0, epochs=effective_overrides.get("epochs", epoch_count))
    recorded_settings = {key: _format_setting(value) for key, value in overrides.items() if key not in effective_names}
    return recipe.without_augmentation(), recorded_settings


def _format_setting(value: Any) -> float | str:
    """Return a numeric `value` unchanged, the class name of a torch object, and otherwise its name or text."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return type(value).__name__
    return str(getattr(value, "__name__", value))


def _make_training_state(train_losses: list[float], val_losses: list[float], recipe_epochs: int) -> TrainingState:
    epoch_count = len(val_losses) or min(len(train_losses), recipe_epochs)
    if train_losses and len(train_losses) < epoch_count:
        raise UserError(
            f"train_losses must have one value for each epoch or each step, but it has {len(train_losses)} values "
            f"and val_losses has {len(val_losses)}."
        )
    epoch_rows: list[dict[str, float]] = [{"epoch": epoch} for epoch in range(1, epoch_count + 1)]
    has_step_losses = len(train_losses) > epoch_count
    losses_by_epoch = np.array_split(train_losses, epoch_count) if train_losses else []
    step = 0
    for row, losses in zip(epoch_rows, losses_by_epoch, strict=False):
        step += len(losses)
        if has_step_losses:
            row["step"] = step
        row["train_loss"] = float(losses.mean())
    for row, loss in zip(epoch_rows, val_losses, strict=False):
        row["val_loss"] = loss
    return TrainingState(losses=train_losses if has_step_losses else [], epochs=epoch_rows)


def _select_heatmap_decoding(network: UserNetwork, run: Run, dataset: Cache) -> None:
    """Set `network.has_heatmap_weights` to the decoding with the lower MAE: a user's loop may train either one."""
    indices = np.flatnonzero(~dataset.is_validation)[:DECODING_TEST_FACE_COUNT]
    faces = dataset.faces[indices]
    mae_by_decoding = {}
    for has_weights in (False, True):
        candidate_network = build_user_network(network.user_module, run)
        candidate_network.has_heatmap_weights = has_weights
        landmarker = Landmarker(run, TorchBackend(candidate_network, run.recipe.grey, CPU))
        predictions = landmarker.predict(dataset.get_images(indices), faces.boxes)
        mae_by_decoding[has_weights] = compute_mae(predictions, faces.points).mean()
    network.has_heatmap_weights = bool(mae_by_decoding[True] < mae_by_decoding[False])


def _convert_to_floats(values: Iterable[SupportsFloat]) -> list[float]:
    return [float(value.detach() if isinstance(value, torch.Tensor) else value) for value in values]


def _convert_to_paths(data: PathLike | Iterable[PathLike] | None) -> list[Path]:
    return [Path(data)] if isinstance(data, str | os.PathLike) else [Path(path) for path in data or ()]
