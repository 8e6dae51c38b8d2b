"""A run directory: the settings, the model and the results of one training. docs/training.md lists its files."""

import re
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ..config import Recipe
from ..errors import UserError, format_list
from ..geometry import FloatArray
from ..io.files import read_json, write_json
from ..schemes import IBUG, KeypointScheme
from .migrations import RUN_FORMAT_VERSION, upgrade_result, upgrade_settings

SETTINGS_FILE = "settings.json"
RESULT_FILE = "result.json"
WEIGHTS_FILE = "weights.safetensors"
GRAPH_FILE = "network.onnx"  # the trained network as a graph that does not require its source code
FOREST_FILE = "forest.safetensors"
EPOCHS_FILE = "epochs.csv"
STEPS_FILE = "steps.csv"
EXAMPLES_FILE = "examples.npz"
ABLATIONS_DIRECTORY = "compare"
RUNS_DIRECTORY = Path("runs")
SHIPPED_DIRECTORY = Path(__file__).resolve().parents[2] / "weights"
MEAN_SHAPE_3D_PATH = SHIPPED_DIRECTORY / "mean_shape_3d.json"

# An untrained network outputs nearly the mean shape, so its MAE can be slightly below the mean shape's by chance.
UNTRAINED_MAE_RATIO = 0.9


@cache
def load_mean_shape_3d() -> FloatArray:
    """Return iBUG's (68, 3) points on a mean head, with x to the right, y down and z away from the camera."""
    return np.array(read_json(MEAN_SHAPE_3D_PATH))


@dataclass(frozen=True)
class Run:
    directory: Path
    name: str  # the name of the recipe
    recipe: Recipe
    data: str  # the identity of the cache that it trains on
    mean_shape: FloatArray  # (P, 2) fractions of the crop
    scheme: KeypointScheme
    device: str = ""  # the device type of its last training step
    output_digest: list[float] = field(default_factory=list)  # see output_digest.py
    code_hashes: dict[str, str] = field(default_factory=dict)  # see training/code_hashes.py
    other_settings: dict[str, Any] = field(default_factory=dict)  # recorded by save_run(), or unknown to Recipe

    @property
    def is_detector(self) -> bool:
        return self.recipe.trainer == "cascade"

    @property
    def is_forest(self) -> bool:
        return self.recipe.trainer == "forest"

    @property
    def is_shipped(self) -> bool:
        """True if `directory` is one of the shipped models, by any relative path or symbolic link."""
        return self.directory.is_dir() and any(map(self.directory.samefile, SHIPPED_DIRECTORY.iterdir()))

    @property
    def is_finished(self) -> bool:
        """RESULT_FILE is written last, but Drive syncs files in any order, so the model files are checked too."""
        model_paths = list(self.directory.glob("*/model.onnx" if self.is_detector else "[!.]*.safetensors"))
        model_paths = model_paths or list(self.directory.glob("model.onnx"))
        if self.recipe.has_user_network:
            model_paths.append(self.directory / GRAPH_FILE)
        return bool(model_paths) and all(map(is_file_complete, [self.directory / RESULT_FILE, *model_paths]))

    @property
    def result(self) -> dict[str, Any]:
        return upgrade_result(read_json(self.directory / RESULT_FILE))

    @property
    def is_untrained(self) -> bool:
        """True if the validation MAE is not clearly below that of the mean shape."""
        result = self.result
        if "mean_shape_mae_px" not in result:
            return False
        return not result["mae_px"] < UNTRAINED_MAE_RATIO * result["mean_shape_mae_px"]

    @property
    def baseline_warning(self) -> str | None:
        if not self.is_untrained:
            return None
        return (
            "Warning: {directory} is no better than the mean shape, which ignores the image, or is barely better: "
            "validation MAE {mae_px:.2f} px against {mean_shape_mae_px:.2f} px. "
            "On Kaggle, that error scores no credit. Train longer, or change --lr or the network."
        ).format(**self.result, directory=self.directory)

    @property
    def description(self) -> str:
        if self.is_shipped:
            return f"the shipped weights '{self.directory.resolve().name}', not a model of your own"
        return f"{self.directory} ({self.name})"

    @property
    def summary(self) -> str:
        if self.is_detector:
            count_template = "{found} of {val_faces} faces found, with {false_detections} false detections"
            return f"Result on the validation images: {count_template.format(**self.result)}"
        split_description = (
            "training faces (--all-data), so NOT held out" if self.recipe.all_data else "validation faces"
        )
        return (
            "Result on {val_faces:,} {faces}, where the mean shape's MAE is {mean_shape_mae_px:.2f} px: "
            "MAE {mae_px:.3f} px  NME {nme:.3f}  MND {mnd:.3f}  MSE {mse:.6f}"
        ).format(**self.result, faces=split_description)

    def __repr__(self) -> str:
        return f"<Run {self.description}>"

    def write_settings(self) -> None:
        settings = {
            "format": RUN_FORMAT_VERSION,
            "name": self.name,
            "recipe": asdict(self.recipe),
            "other_settings": self.other_settings,
            "data": self.data,
            "device": self.device,
            "scheme": self.scheme.to_dict(),
            "mean_shape": self.mean_shape.tolist(),
            "output_digest": self.output_digest,
            "code_hashes": self.code_hashes,
        }
        write_json(self.directory / SETTINGS_FILE, settings)


def is_file_complete(path: Path) -> bool:
    """Return False if `path` is missing or empty, or is a truncated .safetensors or .json file."""
    try:
        if path.suffix == ".safetensors":
            safe_open(path, "numpy")
        if path.suffix == ".json":
            read_json(path)
        return path.stat().st_size > 0
    except (OSError, SafetensorError, UserError):
        return False


def is_run_directory(directory: Path) -> bool:
    return (directory / SETTINGS_FILE).is_file()


def read_run(directory: Path) -> Run:
    if not is_run_directory(directory):
        shipped_names = ", ".join(sorted(path.name for path in SHIPPED_DIRECTORY.iterdir() if is_run_directory(path)))
        raise UserError(
            f"{directory} is not a run directory. Pass a directory that train.py wrote, or one of: {shipped_names}."
        )
    settings_path = directory / SETTINGS_FILE
    try:
        settings = upgrade_settings(read_json(settings_path), directory)
        unknown_names = settings["recipe"].keys() - {setting.name for setting in fields(Recipe)}
        unknown_settings = {name: settings["recipe"].pop(name) for name in sorted(unknown_names)}
        return Run(
            directory,
            settings["name"],
            Recipe(**settings["recipe"]),
            settings["data"],
            np.reshape(settings["mean_shape"], (-1, 2)),
            KeypointScheme.from_dict(settings["scheme"]),
            settings["device"],
            settings["output_digest"],
            settings["code_hashes"],
            settings["other_settings"] | unknown_settings,
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{settings_path} does not contain the settings of a run ({error}). Restore the file."
        ) from None


def read_finished_run(name_or_path: Path) -> Run:
    """Return the run in the directory `name_or_path`, or else the shipped model with that name."""
    is_shipped_name = not is_run_directory(name_or_path) and is_run_directory(SHIPPED_DIRECTORY / name_or_path)
    run = read_run(SHIPPED_DIRECTORY / name_or_path if is_shipped_name else name_or_path)
    if not run.is_finished:
        has_result = (run.directory / RESULT_FILE).exists()
        status_description = "has truncated or missing files" if has_result else "has not finished"
        raise UserError(f"{name_or_path}: this run {status_description}. Repeat its train.py command to resume it.")
    return run


def find_default_model() -> Path:
    """Return the user's only 68-point run. The shipped model is the default only if there is no such run."""
    runs = [read_run(path.parent) for path in sorted(RUNS_DIRECTORY.glob(f"*/{SETTINGS_FILE}"))]
    directories = [run.directory for run in runs if run.scheme.count == IBUG.count]
    if len(directories) > 1:
        raise UserError(
            "There are several 68-point runs. Choose one, or several to average, with --model:"
            + format_list(directories)
        )
    return directories[0] if directories else SHIPPED_DIRECTORY / "default"


def make_directory_name(recipe_name: str, overrides: dict[str, Any]) -> str:
    """Return a name such as part1, part1-lr0.01, part1-antialias or part1-NoseNet."""
    parts = [recipe_name]
    for setting, value in overrides.items():
        if isinstance(value, bool):
            parts.append(setting if value else f"no_{setting}")
        elif setting in ("network", "loss") and ":" in value:
            parts.append(value.rpartition(":")[2])
        elif value or setting not in ("minutes", "epochs"):
            parts.append(setting + (f"{value:g}" if isinstance(value, float) else str(value)))
    return re.sub(r"[^\w.,-]", "_", "-".join(parts))
