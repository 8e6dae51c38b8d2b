"""--compare: the course's ablations. Each repeats a run with one setting changed, in a subdirectory of that run."""

import io
import time
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from ..config import Recipe
from ..data.cache import Cache
from ..errors import DivergenceError, UserError
from ..runs.run import ABLATIONS_DIRECTORY, Run, make_directory_name
from . import distributed
from .resolve_config import TrainingConfig
from .runner import complete_run

LR_FACTORS = (0.1, 10)
KERNEL_SIZES = (3, 5, 7)
SHORT_RUN_SECONDS = 30
SHORT_RUN_SEED_COUNT = 3


def list_ablations(recipe: Recipe) -> list[dict[str, Any]]:
    """Return the overrides of each ablation."""
    if recipe.trainer != "loop":
        raise UserError("--compare varies the settings of a landmark network, and this recipe has none. Omit it.")
    ablations: list[dict[str, Any]] = [{"lr": float(f"{recipe.lr * factor:g}")} for factor in LR_FACTORS]
    if "kernel" in recipe.options:
        ablations += [{"kernel": size} for size in KERNEL_SIZES if size != recipe.options["kernel"]]
    boolean_options = [name for name in ("extra_layer", "antialias") if name in recipe.options]
    return ablations + [{name: not recipe.options[name]} for name in boolean_options]


def run_ablations(
    run: Run, dataset: Cache | None, config: TrainingConfig, ablations: list[dict[str, Any]], seed_count: int | None
) -> None:
    is_short_run = distributed.broadcast(distributed.is_main_process and run.result["seconds"] < SHORT_RUN_SECONDS)
    seed_count = seed_count or (SHORT_RUN_SEED_COUNT if is_short_run else 1)
    seeds = range(run.recipe.seed, run.recipe.seed + seed_count)
    run_overrides = [overrides | {"seed": seed} for overrides in [{}, *ablations] for seed in seeds]
    for overrides in run_overrides[1:]:  # run_overrides[0] is `run` itself
        run_name = make_directory_name(run.name, overrides)
        directory = run.directory / ABLATIONS_DIRECTORY / run_name
        recipe = run.recipe.with_overrides(**overrides)
        ablation_config = replace(config, recipe=recipe, directory=directory, start_time=time.monotonic())
        try:
            with redirect_stdout(io.StringIO()):
                ablation_run = complete_run(ablation_config, dataset)
        except DivergenceError:
            print(f"{run_name:<36} diverged, and is skipped")
            continue
        if distributed.is_main_process:
            print(f"{run_name:<36} MSE {ablation_run.result['mse']:.6f}  MAE {ablation_run.result['mae_px']:.2f} px")
