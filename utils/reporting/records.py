"""Finished runs, with the stored files that the report reads. Only the figures of a corrupt file are omitted."""

import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
from numpy.typing import NDArray

from ..errors import UserError, warn
from ..runs.run import (
    EPOCHS_FILE,
    EXAMPLES_FILE,
    SETTINGS_FILE,
    STEPS_FILE,
    Run,
    is_run_directory,
    read_finished_run,
    read_run,
)
from ..schemes import IBUG, IMM
from ..training.examples import NETWORK_SUMMARY_FILE, read_arrays

MIN_SECONDS_SHOWN_AS_MINUTES = 120


@dataclass(frozen=True, eq=False)
class RunRecord:
    name: str  # unique among the report's runs
    run: Run

    @property
    def part(self) -> int:
        """The part of the course that this run belongs to, or 0."""
        recipe = self.run.recipe
        if self.run.is_shipped or self.run.is_forest or recipe.dataset not in ("imm", "ibug"):
            return 0
        if recipe.nose_only:
            return 1
        return {IMM: 2, IBUG: 4 if self.run.name == "part4" else 3}.get(self.run.scheme, 0)

    @property
    def is_external(self) -> bool:
        """Return True if the user's own loop trained the model, so that the recipe does not describe the training."""
        return self.run.recipe.trainer == "external"

    @property
    def validation_set_key(self) -> tuple[int, int, str] | None:
        """A key that is equal for runs with comparable errors, or None if the run has no held-out score."""
        if self.run.is_detector or self.run.recipe.all_data:
            return None
        result = self.run.result
        return self.run.scheme.count, result["val_faces"], f"{result['mean_shape_mae_px']:.4g}"

    @cached_property
    def examples(self) -> dict[str, NDArray]:
        examples = read_arrays(self.run.directory / EXAMPLES_FILE)
        if not (examples or self.run.is_shipped):
            _warn_incomplete_file(self.run.directory / EXAMPLES_FILE)
        return examples

    @cached_property
    def network_summary(self) -> dict[str, NDArray]:
        path = self.run.directory / NETWORK_SUMMARY_FILE
        if self.run.is_forest or self.run.is_detector:
            return {}
        return read_arrays(path) or self._summarize_from_source()

    @cached_property
    def logs(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return read_logs(self.run.directory, is_optional=self.is_external or self.run.is_forest or self.run.is_shipped)

    def _summarize_from_source(self) -> dict[str, NDArray]:
        from ..runs.networks import load_network
        from ..training.network_summary import summarize_network

        try:
            return summarize_network(self.run, load_network(self.run))
        except Exception as error:  # the network's source may have been edited in any way
            warn(f"{self.run.directory} has no {NETWORK_SUMMARY_FILE}, so its architecture is omitted: {error}")
            return {}


def _warn_incomplete_file(path: Path) -> None:
    warn(f"{path} is missing or truncated, so its figures are omitted. Repeat the training command to restore it.")


def read_logs(directory: Path, is_optional: bool = False) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the tables of EPOCHS_FILE and STEPS_FILE. The table of an incomplete file is empty."""
    logs = {file_name: _read_log(directory / file_name) for file_name in (EPOCHS_FILE, STEPS_FILE)}
    last_steps = {file_name: log["step"].max() for file_name, log in logs.items() if "step" in log}
    for file_name, last_step in last_steps.items():
        if last_step < max(last_steps.values()):  # truncated at the end of a line
            logs[file_name] = pd.DataFrame()
    for file_name, log in logs.items():
        if log.empty and not is_optional:
            _warn_incomplete_file(directory / file_name)
    return logs[EPOCHS_FILE], logs[STEPS_FILE]


def _read_log(path: Path) -> pd.DataFrame:
    try:
        content = path.read_bytes()
        log = pd.read_csv(io.BytesIO(content), dtype=float)
    except (OSError, ValueError):
        return pd.DataFrame()
    return log if content.endswith(b"\n") and len(log) else pd.DataFrame()


def read_runs(directories: list[Path], skip_unfinished: bool = False) -> dict[Path, Run]:
    """Return the runs by resolved path. A directory of runs, such as runs/, is expanded to its finished runs."""
    runs: dict[Path, Run] = {}
    for directory in directories:
        is_run = is_run_directory(directory)
        subdirectories = [] if is_run else sorted(path.parent for path in directory.glob(f"*/{SETTINGS_FILE}"))
        is_optional = bool(subdirectories) or (is_run and skip_unfinished)
        for path in subdirectories or [directory]:
            if is_optional and not read_run(path).is_finished:
                warn(f"{path} has not finished, and is omitted.")
            else:
                runs.setdefault(path.resolve(), read_finished_run(path))
    if not runs:
        raise UserError(f"{directories[0]} has no finished run. Repeat the training command to resume one.")
    return runs


def make_records(runs: dict[Path, Run]) -> dict[Path, RunRecord]:
    """Name each run by its directory's name, or by its path if those names are not unique."""
    has_unique_names = len({path.name for path in runs}) == len(runs)
    return {path: RunRecord(path.name if has_unique_names else str(run.directory), run) for path, run in runs.items()}


def format_duration(run: Run) -> str:
    seconds = run.result.get("seconds")
    if seconds is None:
        return ""
    return f"{seconds:.0f} s" if seconds < MIN_SECONDS_SHOWN_AS_MINUTES else f"{seconds / 60:.0f} min"
