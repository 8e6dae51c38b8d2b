"""Resolve the arguments of a training run to a TrainingConfig: its recipe, its data and its directory.

The default directory is runs/RECIPE-OVERRIDES. If that contains a different run, the name gets the suffix -on-DATA for
different data, and otherwise -2, -3 and so on.
"""

import re
import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config import POST_TRAINING_SETTINGS, Recipe, format_flags
from ..data.cache import Cache
from ..data.loading import read_detector_set, read_training_set
from ..errors import UserError
from ..recipes import GPU_VARIANTS, RECIPES
from ..runs.model_zoo import import_models
from ..runs.run import (
    RUNS_DIRECTORY,
    SETTINGS_FILE,
    Run,
    is_run_directory,
    make_directory_name,
    read_finished_run,
    read_run,
)
from . import distributed
from .user_code import UserCode, extract_user_code

MAX_RANDOM_SEED = 999_999
MIN_GPU_MEMORY_BYTES = 7e9  # the GPU memory that a batch of kaggle-gpu requires
MAX_LR_WITHOUT_BATCH_NORM = 3e-4  # at a ResNet's lr, a ViT or ConvNeXt loses its pretrained features
MIN_BACKBONE_SIZE_STEP = 32  # HRNet, for example, accepts only multiples of 32
DATA_CONFLICT = "different data"


@dataclass(frozen=True)
class TrainingConfig:
    recipe_name: str  # a key of RECIPES
    recipe: Recipe
    data_paths: list[Path]
    directory: Path
    device: str
    user_code: UserCode
    start_time: float  # the time.monotonic() from which --minutes is measured


def resolve_config(
    recipe_name: str,
    overrides: dict[str, Any],
    data_paths: list[Path] | None = None,
    output_directory: Path | None = None,
    device: str = "auto",
) -> TrainingConfig:
    """Without `output_directory`, select the run that matches these arguments and the current code, or a new one."""
    start_time = time.monotonic()
    user_code, overrides = extract_user_code(overrides)
    data_paths = data_paths or [Path("data", RECIPES[recipe_name].dataset)]
    directory = output_directory or get_base_directory(recipe_name, overrides)
    config = TrainingConfig(recipe_name, RECIPES[recipe_name], data_paths, directory, device, user_code, start_time)
    if output_directory is None:
        directory = distributed.broadcast(_select_directory(config, overrides))

    # The precedence of settings: the recipe, then the stored run, then the flags.
    if stored_run := read_stored_run(directory):
        if stored_run.name not in _list_variant_names(recipe_name):
            raise UserError(
                f"{directory} contains a run of {stored_run.name}, not {recipe_name}. Use a different --out."
            )
        recipe_name = stored_run.name
        recipe = stored_run.recipe
        if stored_settings := _get_unrequested_settings(stored_run, overrides):
            print(f"Using the stored settings of {directory}: {format_flags(stored_settings)}.")
    else:
        recipe_name = _select_variant(recipe_name, device)
        recipe = _get_default_recipe(recipe_name, overrides)
        if not recipe.seed:  # with one default seed, two students would submit identical predictions
            seed = distributed.broadcast(1 + secrets.randbelow(MAX_RANDOM_SEED))
            recipe = replace(recipe, seed=seed)
    return replace(config, recipe_name=recipe_name, recipe=recipe.with_overrides(**overrides), directory=directory)


def read_stored_run(directory: Path) -> Run | None:
    return distributed.broadcast(read_run(directory) if is_run_directory(directory) else None)


def load_dataset(config: TrainingConfig) -> Cache | None:
    """Read `config.data_paths`, or return None if they are missing and the run is finished."""
    is_finished = is_run_directory(config.directory) and read_run(config.directory).is_finished
    if is_finished and not all(path.exists() for path in config.data_paths):
        return None
    read_dataset = read_detector_set if config.recipe.trainer == "cascade" else read_training_set
    return read_dataset(config.data_paths, config.recipe)


def find_conflict(run: Run, config: TrainingConfig, dataset: Cache | None, check_code: bool = True) -> str | None:
    """Describe how the stored `run` differs from what `config` would train, or return None if it does not."""
    differences = run.recipe.diff_settings(config.recipe)
    conflicting_settings = {name: value for name, value in differences.items() if name not in POST_TRAINING_SETTINGS}
    if conflicting_settings:
        return f"different settings ({format_flags(conflicting_settings)})"
    if dataset and not dataset.has_identity(run.data):
        return DATA_CONFLICT
    if check_code and (run.output_digest or run.code_hashes):
        from .code_hashes import find_edited_component

        if component := find_edited_component(run, config.user_code):
            return f"a different version of the {component}"
    return None


def _list_variant_names(recipe_name: str) -> list[str]:
    """Return the recipe names that a run of `recipe_name` may have stored."""
    if recipe_name in GPU_VARIANTS:
        return [recipe_name, f"{recipe_name}-cpu", GPU_VARIANTS[recipe_name]]
    return [recipe_name]


def _select_variant(recipe_name: str, device: str) -> str:
    """Return the CPU or GPU variant of `recipe_name` for `device`, or `recipe_name` if it has no variants."""
    if recipe_name not in GPU_VARIANTS:
        return recipe_name
    from ..runs.device import select_hardware

    hardware = select_hardware(device)
    variant = GPU_VARIANTS[recipe_name] if hardware.gpu_memory_bytes >= MIN_GPU_MEMORY_BYTES else f"{recipe_name}-cpu"
    print(f"On {hardware}, `{recipe_name}` is the recipe {variant}.")
    return variant


def _get_default_recipe(recipe_name: str, overrides: dict[str, Any], stored_run: Run | None = None) -> Recipe:
    """Return the recipe that `overrides` apply to. A `stored_run` already has the network of its --start-from."""
    recipe = RECIPES[recipe_name]
    if overrides.keys() & {"backbone", "pretrained", "network"}:  # these replace the recipe's initial weights
        recipe = replace(recipe, start_from="")
    if start_from := overrides.get("start_from", recipe.start_from):
        source_run = stored_run or read_finished_run(Path(start_from))
        return _copy_network_settings(recipe, source_run.recipe)
    if "backbone" in overrides:
        return _adapt_to_backbone(recipe, overrides["backbone"])
    return recipe


def _copy_network_settings(recipe: Recipe, source_recipe: Recipe) -> Recipe:
    """Return `recipe` with the architecture of `source_recipe`, which the weights of --start-from require."""
    if source_recipe.network != recipe.network:
        recipe = replace(recipe, size=source_recipe.size, start_size=0, grey=source_recipe.grey)
    if source_recipe.has_dense_head:
        return replace(recipe, network=source_recipe.network, options=source_recipe.options | {"error_head": True})
    return replace(recipe, network=source_recipe.network, options=source_recipe.options, negatives=0.0)


def _adapt_to_backbone(recipe: Recipe, backbone: str) -> Recipe:
    """Return `recipe`, which is tuned for ResNets, with an lr, start_size and size_step that `backbone` supports."""
    backbones = import_models(".backbones")
    # check_network() rejects an unknown `backbone`.
    if backbone.startswith("resnet") or not backbones.timm.is_model(backbone):
        return recipe
    return replace(
        recipe,
        lr=recipe.lr if backbones.has_batch_norm(backbone) else min(recipe.lr, MAX_LR_WITHOUT_BATCH_NORM),
        start_size=0 if backbones.has_fixed_input_size(backbone) else recipe.start_size,
        size_step=max(MIN_BACKBONE_SIZE_STEP, recipe.size_step),
    )


def _get_unrequested_settings(run: Run, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the stored settings that a new run with `overrides` would not have."""
    if run.recipe.trainer == "external":
        return {}
    requested_recipe = _get_default_recipe(run.name, overrides, run).with_overrides(**overrides)
    differences = run.recipe.diff_settings(requested_recipe)
    ignored_names = {"seed", *POST_TRAINING_SETTINGS, *overrides}
    return {name: value for name, value in differences.items() if name not in ignored_names}


def get_base_directory(name: str, overrides: dict[str, Any]) -> Path:
    """Return runs/NAME-OVERRIDES, with the overrides that differ from the recipe on a CPU or on a GPU."""
    changed_settings = {"network": overrides["network"]} if "network" in overrides else {}
    for recipe in (RECIPES[name], RECIPES[GPU_VARIANTS.get(name, name)]):
        # The other overrides are --network, options of the network of --start-from, or errors that are reported later.
        known_overrides = {key: value for key, value in overrides.items() if key in recipe.settings}
        changed_settings |= recipe.with_overrides(**known_overrides).diff_settings(recipe)
        changed_settings |= {key: value for key, value in overrides.items() if key not in known_overrides}
    implied_names = {"weight_decay", "x_weight"} - overrides.keys()  # --optimizer and --loss set these
    changed_settings = {
        key: value for key, value in changed_settings.items() if key not in implied_names | POST_TRAINING_SETTINGS
    }
    return RUNS_DIRECTORY / make_directory_name(name, changed_settings)


def find_unused_directory(base_directory: Path) -> Path:
    """Return the first of NAME, NAME-2, NAME-3... that contains no run."""
    directory = base_directory
    sequence_number = 1
    while is_run_directory(directory):
        sequence_number += 1
        directory = base_directory.with_name(f"{base_directory.name}-{sequence_number}")
    return directory


def _select_directory(config: TrainingConfig, overrides: dict[str, Any]) -> Path:
    """Return the newest matching run named `config.directory`, with or without a suffix, or else an unused name."""
    base_directory = config.directory
    name_pattern = re.compile(re.escape(base_directory.name) + r"(-on-.+|-\d+)?")
    settings_paths = base_directory.parent.glob(f"*/{SETTINGS_FILE}")
    base_conflict = None
    for path in sorted(settings_paths, key=lambda path: path.stat().st_mtime, reverse=True):
        if name_pattern.fullmatch(path.parent.name):
            conflict = _find_candidate_conflict(read_run(path.parent), config, overrides)
            if conflict is None:
                return path.parent
            if path.parent == base_directory:
                base_conflict = conflict
    if base_conflict is None:
        return base_directory

    directory_name = base_directory.name
    if base_conflict == DATA_CONFLICT:
        data_names = "-".join(path.resolve().name for path in config.data_paths)
        directory_name = make_directory_name(f"{directory_name}-on-{data_names}", {})
    directory = find_unused_directory(base_directory.with_name(directory_name))
    print(f"{base_directory} was trained with {base_conflict}, and is unchanged. The new run is {directory}.")
    return directory


def _find_candidate_conflict(run: Run, config: TrainingConfig, overrides: dict[str, Any]) -> str | None:
    """Like find_conflict(), for a `config` to which `overrides` have not been applied."""
    if run.name not in _list_variant_names(config.recipe_name) or run.recipe.trainer != config.recipe.trainer:
        return "a different recipe"
    if not overrides.keys() <= {"network", *run.recipe.settings}:
        return "a different network"
    # A run without hashes has an earlier format, so its recipe differs by version and not by the user's edit.
    if run.is_finished and run.code_hashes and (settings := _get_unrequested_settings(run, overrides)):
        return f"different settings ({format_flags(settings)})"
    config = replace(config, recipe=run.recipe.with_overrides(**overrides), directory=run.directory)
    return find_conflict(run, config, load_dataset(config))
