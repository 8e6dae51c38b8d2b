"""The life cycle of a run directory: lock it, and create its run, resume it, or update it if it is finished."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from ..config import POST_TRAINING_SETTINGS, Recipe
from ..data.cache import Cache
from ..errors import UserError, warn
from ..io.files import get_lock_path, is_hidden
from ..io.outputs import check_writable
from ..runs.export import export_onnx
from ..runs.onnx_backend import ONNX_FILE, OnnxBackend
from ..runs.run import EPOCHS_FILE, EXAMPLES_FILE, GRAPH_FILE, RESULT_FILE, SETTINGS_FILE, STEPS_FILE, Run
from . import distributed
from .evaluation import Metadata
from .examples import INITIAL_FILTERS_FILE, NETWORK_SUMMARY_FILE, read_arrays
from .resolve_config import TrainingConfig, find_conflict, load_dataset, read_stored_run

type TrainFunction = Callable[[Run, Cache, TrainingConfig], Metadata]  # starts or resumes, and writes the model
type EvaluateFunction = Callable[[Run, Cache, TrainingConfig, Metadata], None]  # validates, and writes result.json

FILES_BEFORE_FIRST_CHECKPOINT = {SETTINGS_FILE, EPOCHS_FILE, STEPS_FILE, INITIAL_FILTERS_FILE}


def import_trainer(recipe: Recipe) -> tuple[TrainFunction, EvaluateFunction]:
    """Import only the trainer of `recipe`, since a forest needs no torch and a network no numba."""
    if recipe.trainer == "forest":
        from .forest import evaluate_forest, train_forest

        return train_forest, evaluate_forest
    if recipe.trainer == "cascade":
        from .detector.trainer import evaluate_detector, train_detector

        return train_detector, evaluate_detector
    from .landmarks import evaluate_landmarks, train_landmarks

    return train_landmarks, evaluate_landmarks


def complete_run(config: TrainingConfig, dataset: Cache | None = None) -> Run:
    """Execute the stages of train.py, and return the finished run."""
    dataset = dataset or load_dataset(config)
    with open_run(config, dataset) as run:
        if run.is_finished or dataset is None:
            return update_finished_run(run, dataset, config)
        train_run, evaluate_run = import_trainer(run.recipe)
        metadata = train_run(run, dataset, config)
        evaluate_run(run, dataset, config, metadata)
    return run


@contextmanager
def open_run(config: TrainingConfig, dataset: Cache | None, is_export: bool = False) -> Iterator[Run]:
    """Lock the directory, and yield its run: finished, resumed or new. Only a finished run may have no `dataset`."""
    directory = config.directory
    with lock_directory(directory):
        stored_run = read_stored_run(directory)
        if stored_run:
            _check_stored_run(stored_run, config, dataset, is_export)
        if stored_run and distributed.broadcast(stored_run.is_finished):
            yield stored_run
            return

        assert dataset is not None
        _check_user_code(config)
        check_writable(directory)
        run = _resume_run(stored_run, config) if stored_run else _create_run(config, dataset)
        print(f"The seed is {run.recipe.seed}.")
        if distributed.is_main_process:
            if not stored_run or (run.recipe, run.device) != (stored_run.recipe, stored_run.device):
                run.write_settings()
            (directory / RESULT_FILE).unlink(missing_ok=True)  # Drive may have synchronized it without the weights
        try:
            yield run
        except KeyboardInterrupt:
            warn(f"\nInterrupted. Repeat the same command to resume {directory} from its last checkpoint.")
            raise
        except Exception:
            # Delete a run that failed before its first checkpoint, so that its directory can be used again.
            file_names = list_file_names(directory)
            if distributed.is_main_process and file_names <= FILES_BEFORE_FIRST_CHECKPOINT:
                for name in file_names:
                    (directory / name).unlink()
            raise


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    lock = FileLock(get_lock_path(directory, f"train{distributed.RANK}"), blocking=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except Timeout:
            raise UserError(
                f"{directory} is locked by another training process. Wait, or use a different --out."
            ) from None
        yield


def list_file_names(directory: Path) -> set[str]:
    return {path.name for path in directory.glob("*") if not is_hidden(path.relative_to(directory))}


def _create_run(config: TrainingConfig, dataset: Cache) -> Run:
    if distributed.broadcast(bool(list_file_names(config.directory))):
        raise UserError(
            f"{config.directory} is not empty and contains no run. Use a new or empty directory with --out."
        )
    mean_shape = dataset.get_training_shapes(config.recipe).mean(0)
    device = _get_device_type(config)
    run = Run(config.directory, config.recipe_name, config.recipe, dataset.identity, mean_shape, dataset.scheme, device)
    if run.recipe.trainer != "loop":
        return run
    from .code_hashes import add_code_hashes
    from .network_factory import check_network

    check_network(run, config.user_code)
    return add_code_hashes(run, config.user_code)


def _resume_run(run: Run, config: TrainingConfig) -> Run:
    device = _get_device_type(config)
    is_cpu_fallback = run.device in ("cuda", "mps") and device == "cpu" and config.device == "auto"
    if (run.directory / RESULT_FILE).exists():
        warn(f"{run.directory} has truncated or missing files. It resumes from its last checkpoint, if there is one.")
    elif run.recipe.minutes and is_cpu_fallback:
        raise UserError(
            f"{run.directory} was training on {run.device}, which is unavailable. On a CPU, --minutes "
            f"{run.recipe.minutes:g} allows few steps. Repeat the command with a GPU, or add --device cpu to continue."
        )
    return replace(run, recipe=config.recipe, device=device)


def _check_stored_run(run: Run, config: TrainingConfig, dataset: Cache | None, is_export: bool) -> None:
    """Raise if `run` conflicts with `config`. Edits of the code do not affect exporting or updating a finished run."""
    changed_setting_names = POST_TRAINING_SETTINGS & run.recipe.diff_settings(config.recipe).keys()
    is_update = run.is_finished and (is_export or changed_setting_names)
    if conflict := find_conflict(run, config, dataset, check_code=not is_update):
        raise UserError(
            f"{run.directory} was trained with {conflict}. Use a different directory with --out, "
            "or omit --out to start a new run in runs/."
        )


def _check_user_code(config: TrainingConfig) -> None:
    recipe = config.recipe
    if config.user_code.missing_files:
        raise UserError(f"{config.user_code.missing_files[0]}: no such file. Check the path.")
    if recipe.trainer == "external":
        raise UserError(f"{config.directory} was written by save_run() and is incomplete. Call save_run() again.")
    if recipe.has_user_network and config.user_code.network is None:
        raise UserError(f"Training {config.directory} requires the code of {recipe.network}. Pass it with --network.")
    if recipe.has_user_loss and config.user_code.loss is None:
        raise UserError(f"Training {config.directory} requires the code of {recipe.loss}. Pass it with --loss.")


def _get_device_type(config: TrainingConfig) -> str:
    if config.recipe.trainer == "forest":
        return "cpu"
    from ..runs.device import select_hardware

    return select_hardware(config.device).device.type


def update_finished_run(stored_run: Run, dataset: Cache | None, config: TrainingConfig) -> Run:
    """Apply new POST_TRAINING_SETTINGS, and restore the files that are truncated or missing."""
    run = replace(stored_run, recipe=config.recipe)
    if not distributed.is_main_process:
        return run
    print(f"{run.directory} is already finished.")
    # A detector has checkpoints and logs in the subdirectory of each stage. A forest has none.
    for directory in [run.directory, *run.directory.iterdir()]:
        if any(directory.glob("state-?.bin")):
            from .logger import restore_logs

            restore_logs(directory)

    changed_setting_names = set(run.recipe.diff_settings(stored_run.recipe))
    corrupt_file_names = _find_corrupt_files(run)
    needs_export = bool(changed_setting_names & {"onnx", "int8"}) or ONNX_FILE in corrupt_file_names
    needs_validation = bool(changed_setting_names - {"onnx"}) or (needs_export and run.recipe.int8)
    if needs_validation and dataset is None:
        raise UserError(
            f"{run.directory} must be validated again, and {config.data_paths[0]} is missing. Pass its --data."
        )
    if needs_export:
        (run.directory / ONNX_FILE).unlink(missing_ok=True)
    if dataset and (changed_setting_names or corrupt_file_names):
        _, evaluate_run = import_trainer(run.recipe)
        evaluate_run(run, dataset, config, run.result)
    elif needs_export and run.recipe.onnx:
        export_onnx(run, run.directory / ONNX_FILE)
    if changed_setting_names:
        run.write_settings()  # written last, so that the same command repeats an update that was interrupted
    if corrupt_file_names and (remaining_file_names := _find_corrupt_files(run)):
        warn(
            f"{', '.join(remaining_file_names)} of {run.directory} could not be restored without its data and its code."
        )
    return run


def _find_corrupt_files(run: Run) -> list[str]:
    """Return the names of the unreadable evaluation files of `run`, and EXAMPLES_FILE also if it is missing."""
    if run.is_detector:
        return []
    corrupt_file_names = [] if read_arrays(run.directory / EXAMPLES_FILE) else [EXAMPLES_FILE]
    summary_path = run.directory / NETWORK_SUMMARY_FILE
    if summary_path.exists() and not read_arrays(summary_path):
        corrupt_file_names.append(NETWORK_SUMMARY_FILE)
    for name in (ONNX_FILE, GRAPH_FILE):
        try:
            if (run.directory / name).exists():
                OnnxBackend(run.directory / name)
        except UserError:
            corrupt_file_names.append(name)
    return corrupt_file_names
