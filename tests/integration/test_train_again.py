"""train.py on an existing run: released, corrupt, edited, from a different device, or with new settings."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import models
from models import plain
from utils.data.augment import AUGMENTATIONS
from utils.recipes import RECIPES, Recipe
from utils.runs.device import Hardware, select_hardware
from utils.runs.run import read_run
from utils.training import evaluation
from utils.training.losses import LOSSES
from utils.training.progress import TrainingProgress

# Trained on the sample's IMM faces: adam-* and whitened-* by version 0.1.0, and format2-* by version 0.2.0.
RELEASED_RUNS = Path(__file__).parents[1] / "released/runs"
PLAIN_ARGUMENTS = "part1 --channels 4,4 --hidden 8 --size 16 --epochs 2"
RELEASED_ARGUMENTS = {
    "adam": PLAIN_ARGUMENTS,
    "whitened": "realtime --width 4 --size 32 --start-size 0 --epochs 4 --int8 false",
    "format2-plain": PLAIN_ARGUMENTS,
    "format2-tiny": "realtime --width 2 --size 32 --start-size 0 --epochs 4 --int8 false",
}
SMALL_DENSE_ARGUMENTS = "kaggle --pretrained false --size 32 --start-size 0 --coarsest 8 --width 8"
NETWORK_SOURCE = """
from torch import nn

from models.points_layer import PointsLayer


class Mine(nn.Sequential):
    def __init__(self, input_shape, mean_shape, width):
        super().__init__(nn.Conv2d(input_shape[0], width, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten())
        self.points = PointsLayer(16 * width, mean_shape)
"""


@pytest.fixture
def run_training(run_script, sample):
    return lambda arguments: run_script("train.py", *arguments.split(), "--data", sample / "imm")


@pytest.fixture
def run_failing_training(run_failing_script, sample):
    return lambda arguments: run_failing_script("train.py", *arguments.split(), "--data", sample / "imm")


@pytest.fixture
def predict_points(run_script, sample):
    def predict_test_points(model_directory):
        run_script("predict.py", sample / "ibug/test.xml", "--model", model_directory)
        return pd.read_csv("predictions.csv").loc[:, "x0":].to_numpy()

    return predict_test_points


def read_step_losses(directory):
    return pd.read_csv(Path(directory, "steps.csv"))["train_loss"]


def truncate_file(path, byte_count):
    Path(path).write_bytes(Path(path).read_bytes()[:byte_count])


@pytest.mark.parametrize("run_name", RELEASED_ARGUMENTS)
def test_released_run_resumes_with_its_original_command(run_training, run_failing_training, run_name):
    shutil.copytree(RELEASED_RUNS / f"{run_name}-stopped", "run")
    command = f"{RELEASED_ARGUMENTS[run_name]} --out run"
    stored_losses = read_step_losses("run")[:-1]
    expected_run = read_run(RELEASED_RUNS / f"{run_name}-finished")
    assert "different settings" in run_failing_training(f"{command} --lr 0.5")
    assert "Resuming" in run_training(command).out
    assert read_step_losses("run")[: len(stored_losses)].equals(stored_losses)
    assert len(read_step_losses("run")) == len(read_step_losses(expected_run.directory))
    assert read_run(Path("run")).result["mae_px"] == pytest.approx(expected_run.result["mae_px"], rel=0.03)
    assert "already finished" in run_training(command).out


@pytest.mark.parametrize("run_name", RELEASED_ARGUMENTS)
def test_released_run_reproduces_its_validation_error(run_training, run_name):
    shutil.copytree(RELEASED_RUNS / f"{run_name}-finished", "run")
    expected_mae = read_run(Path("run")).result["mae_px"]
    Path("run/result.json").write_text(json.dumps(read_run(Path("run")).result | {"mae_px": 0}))
    run_training(f"{RELEASED_ARGUMENTS[run_name]} --out run")  # validates again, to restore examples.npz
    tolerance_px = 0.01 if select_hardware("cpu").dtype == torch.float32 else 0.05  # the runs were validated in fp32
    assert read_run(Path("run")).result["mae_px"] == pytest.approx(expected_mae, abs=tolerance_px)


def test_released_run_keeps_its_settings_and_accepts_mirror_averaging(run_training):
    shutil.copytree(RELEASED_RUNS / "whitened-finished", "runs/realtime-epochs4-size32-start_size0-width4")
    (directory,) = Path("runs").iterdir()
    expected_settings = json.loads((directory / "settings.json").read_text())["recipe"] | {"mirror_average": True}
    assert "already finished" in run_training(f"{RELEASED_ARGUMENTS['whitened']} --mirror-average").out
    settings = json.loads((directory / "settings.json").read_text())
    assert expected_settings.items() <= (settings["recipe"] | settings["other_settings"]).items()


def test_released_run_rejects_edited_network(run_failing_script, sample, monkeypatch):
    monkeypatch.setattr(plain.nn, "ReLU", torch.nn.GELU)
    model_directory = RELEASED_RUNS / "format2-plain-finished"
    assert "a different version" in run_failing_script(
        "predict.py", sample / "ibug/test.xml", "--model", model_directory
    )


def test_run_predicts_from_its_graph_after_builtin_network_is_edited(run_training, predict_points, monkeypatch):
    run_training(f"{PLAIN_ARGUMENTS} --out run")
    expected_points = predict_points("run")
    monkeypatch.setattr(plain.nn, "ReLU", torch.nn.GELU)
    assert predict_points("run") == pytest.approx(expected_points, abs=2e-3)


def test_stored_settings_take_precedence_over_recipe(run_training):
    run_training(f"{PLAIN_ARGUMENTS} --lr 0.02 --out run")
    stdout = run_training("part1 --out run").out
    assert "already finished" in stdout
    assert "--lr 0.02" in stdout


def test_edited_recipe_starts_new_run_and_keeps_finished_one(run_training, monkeypatch):
    run_training(PLAIN_ARGUMENTS)
    monkeypatch.setitem(RECIPES, "part1", RECIPES["part1"].with_overrides(lr=0.02))
    run_training(PLAIN_ARGUMENTS)
    assert [read_run(path).recipe.lr for path in sorted(Path("runs").iterdir())] == [0.001, 0.02]


def test_finished_run_accepts_int8_and_mirror_averaging_without_training(run_script, sample):
    command = ["train.py", "realtime", "--width=4", "--size=32", "--start-size=0", "--epochs=1", "--data", sample]
    run_script(*command, "--int8", "false")
    (directory,) = Path("runs").iterdir()
    weights_mtime_ns = (directory / "weights.safetensors").stat().st_mtime_ns
    mae_values = {read_run(directory).result["mae_px"]}
    for flag in ("--int8", "--mirror-average"):
        assert "Training" not in run_script(*command, flag).out
        mae_values.add(read_run(directory).result["mae_px"])
    assert b"QuantizeLinear" in (directory / "model.onnx").read_bytes()
    assert len(mae_values) == 3
    assert (directory / "weights.safetensors").stat().st_mtime_ns == weights_mtime_ns
    assert list(Path("runs").iterdir()) == [directory]


@pytest.mark.parametrize(
    ("file_name", "byte_count"), [("weights.safetensors", 0), ("weights.safetensors", 999), ("result.json", 99)]
)
def test_truncated_weights_or_result_are_restored(run_training, run_failing_script, sample, file_name, byte_count):
    run_training(f"{PLAIN_ARGUMENTS} --out run")
    expected_weights = Path("run/weights.safetensors").read_bytes()
    expected_mae = read_run(Path("run")).result["mae_px"]
    truncate_file(f"run/{file_name}", byte_count)
    assert "Repeat its train.py command" in run_failing_script("predict.py", sample / "ibug/test.xml", "--model", "run")
    assert "Resuming" in run_training(f"{PLAIN_ARGUMENTS} --out run").out
    assert Path("run/weights.safetensors").read_bytes() == expected_weights
    assert read_run(Path("run")).result["mae_px"] == expected_mae


@pytest.mark.parametrize("byte_count", [0, 150])
def test_truncated_report_files_are_restored(run_training, byte_count):
    run_training(f"{PLAIN_ARGUMENTS} --out run")
    file_names = ["examples.npz", "network_summary.npz", "network.onnx", "epochs.csv", "steps.csv"]
    expected_contents = {file_name: Path("run", file_name).read_bytes() for file_name in file_names}
    for file_name in file_names:
        truncate_file(f"run/{file_name}", byte_count)
    assert "Training" not in run_training(f"{PLAIN_ARGUMENTS} --out run").out
    assert [
        file_name for file_name in file_names if Path("run", file_name).read_bytes() != expected_contents[file_name]
    ] == []


def test_failure_to_write_examples_still_finishes_run(run_training, monkeypatch):
    monkeypatch.setattr(evaluation, "write_examples", lambda *_: 1 / 0)
    assert "finished without examples.npz" in run_training(f"{PLAIN_ARGUMENTS} --out run").err
    assert read_run(Path("run")).is_finished


@pytest.fixture
def write_network(monkeypatch):
    """Register a network in NETWORKS and RECIPES, as docs/extending.md describes."""
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(Path.cwd())])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(models.NETWORKS, "mine", "models.mine.Mine")
    monkeypatch.setitem(RECIPES, "mine", Recipe("mine", {"width": 4}, epochs=1, size=16, blur=0.5))

    def write_source(source):
        Path("mine.py").write_text(source)
        sys.modules.pop("models.mine", None)

    return write_source


def test_out_rejects_edited_code_but_ignores_comments(run_training, run_failing_training, write_network, monkeypatch):
    write_network(NETWORK_SOURCE)
    run_training("mine --out run")
    write_network(NETWORK_SOURCE.replace("width):", 'width):\n        """Mine."""  # a comment'))
    assert "already finished" in run_training("mine --out run").out
    for old_source, new_source in (("ReLU", "GELU"), ("nn.Flatten()", "nn.Flatten(), nn.Dropout(0.1)")):
        write_network(NETWORK_SOURCE.replace(old_source, new_source))
        assert "a different version of the network" in run_failing_training("mine --out run")
    write_network(NETWORK_SOURCE)
    with monkeypatch.context() as patch:
        patch.setitem(AUGMENTATIONS, "blur", lambda images, *_: -images)
        assert "a different version of the augmentation" in run_failing_training("mine --out run")
    monkeypatch.setitem(LOSSES, "mse", torch.abs)
    assert "a different version of the loss" in run_failing_training("mine --out run")


def test_registered_network_predicts_after_its_source_is_deleted(run_training, write_network, predict_points):
    write_network(NETWORK_SOURCE)
    run_training("mine --out run")
    expected_points = predict_points("run")
    write_network("")
    assert predict_points("run") == pytest.approx(expected_points)


def test_error_in_registered_network_shows_traceback_and_creates_no_run(run_training, write_network):
    write_network(NETWORK_SOURCE.replace("16 * width", "15 * width"))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        run_training("mine --width 8 --out run")
    write_network(NETWORK_SOURCE)
    assert "Result on" in run_training("mine --out run").out


def test_settings_file_cannot_select_module_to_import(run_failing_script, sample, monkeypatch):
    shutil.copytree(RELEASED_RUNS / "adam-finished", "run")
    Path("run/extra.py").write_text("open('imported', 'w').close()")
    Path("run/settings.json").write_text(Path("run/settings.json").read_text().replace('"plain"', '"run.extra.Net"'))
    monkeypatch.syspath_prepend(Path.cwd())
    assert "not in NETWORKS" in run_failing_script("predict.py", sample / "ibug/test.xml", "--model", "run")
    assert not Path("imported").exists()


def test_default_directory_differs_for_different_data_but_not_for_copied_data(run_script, sample):
    command = ["train.py", *SMALL_DENSE_ARGUMENTS.split(), "--epochs", 1, "--data"]
    shutil.copytree(sample / "lfw", "copy")
    run_script(*command, sample / "imm")
    run_script(*command, sample / "lfw")
    assert "-on-lfw is already finished" in run_script(*command, "copy").out
    assert len(list(Path("runs").iterdir())) == 2
    shutil.rmtree(min(Path("runs").iterdir()))
    assert "-on-lfw is already finished" in run_script(*command, "copy").out


def test_read_run_moves_unknown_setting_to_other_settings():
    shutil.copytree(RELEASED_RUNS / "format2-plain-finished", "run")
    settings_path = Path("run/settings.json")
    settings_path.write_text(settings_path.read_text().replace('"blur":', '"noise": 0.3, "blur":'))
    assert read_run(Path("run")).other_settings == {"noise": 0.3}


def test_kaggle_keeps_stored_variant_and_timed_gpu_run_rejects_cpu_fallback(
    run_training, run_failing_training, monkeypatch
):
    command = f"{SMALL_DENSE_ARGUMENTS} --batch 8 --minutes 0.03 --out run"
    with monkeypatch.context() as patch:
        patch.setattr(Hardware, "gpu_memory_bytes", 15e9)
        patch.setattr(TrainingProgress, "record_step", lambda _: signal.raise_signal(signal.SIGINT))
        patch.setattr(sys, "exit", lambda _: None)
        assert "`kaggle` is the recipe kaggle-gpu" in run_training(f"{command} --device cpu").out
    settings_path = Path("run/settings.json")
    settings_path.write_text(settings_path.read_text().replace('"device": "cpu"', '"device": "cuda"'))
    assert "add --device cpu" in run_failing_training(command)
    assert "Training kaggle-gpu" in run_training(f"{command} --device cpu").out


def test_lr_and_weight_decay_affect_every_trainable_kernel(run_script, sample):
    def train_kernels(*flags):
        directory = f"run{flags}"
        run_script(
            "train.py",
            *SMALL_DENSE_ARGUMENTS.split(),
            "--epochs=1",
            "--seed=0",
            "--data",
            sample / "lfw",
            *flags,
            "--out",
            directory,
        )
        return {name: value for name, value in load_file(f"{directory}/weights.safetensors").items() if value.ndim > 1}

    default_kernels = train_kernels()
    for kernels in (train_kernels("--lr", 1e-4), train_kernels("--weight-decay", 5)):
        assert not any(torch.allclose(kernels[name], default_kernels[name], rtol=0.01) for name in default_kernels)
