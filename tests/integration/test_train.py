import errno
import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import load_file

from utils.runs.onnx_backend import OnnxBackend
from utils.runs.run import read_run
from utils.training import checkpoint
from utils.training.progress import TrainingProgress

SMALL_RUN_ARGUMENTS = "kaggle --pretrained false --size 48 --start-size 32 --coarsest 8 --epochs 2 --seed 0"
# The flags of the cartoon_model fixture.
CARTOON_FLAGS = ["--pretrained=false", "--size=64", "--start-size=48", "--epochs=4"]
TIMEOUT_SECONDS = 300


def read_weight_bytes(directory):
    return (Path(directory) / "weights.safetensors").read_bytes()


def predict_points(run_script, sample, model_directory):
    run_script("predict.py", sample / "ibug/test.xml", "--model", model_directory)
    return pd.read_csv("predictions.csv").loc[:, "x0":].to_numpy()


def test_training_halves_mean_shape_error_and_logs_every_epoch_and_step(cartoon_model):
    run = read_run(cartoon_model)
    epochs = pd.read_csv(cartoon_model / "epochs.csv")
    assert run.result["mae_px"] < run.result["mean_shape_mae_px"] / 2
    assert run.baseline_warning is None
    assert {"train_loss", "val_loss", "mae_px", "nme", "mnd", "mean_shape_mae_px"} < set(epochs)
    assert len(epochs) == 4
    assert len(pd.read_csv(cartoon_model / "steps.csv")) == epochs["step"].iloc[-1] == 4 * 23


@pytest.mark.parametrize(
    "arguments",
    [
        "part3 --pretrained false --size 64 --antialias",
        "part3-resnet50 --pretrained false --size 32",
        "kaggle-large --pretrained false --size 64 --start-size 0 --backbone mobilenetv3_large_100 --batch 64",
        "kaggle-gpu --pretrained false --size 32 --start-size 0 --backbone test_vit",
        "part3 --pretrained false --size 48 --backbone test_vit",
        "part4 --pretrained false --size 48 --start-size 32",
        "emtcnn --size 32",
        "emtcnn-plain --size 32",
    ],
)
def test_recipe_trains_stores_its_graph_and_writes_submission(run_script, get_trained_run, sample, arguments):
    directory = get_trained_run(f"{arguments} --epochs 1")
    run_script("predict.py", sample / "ibug/test.xml", "--model", directory)
    run_script("submit.py")
    assert len(pd.read_csv("submission.csv")) == 40 * 136
    assert (directory / "network.onnx").exists()


def test_finetune_starts_from_shipped_default_with_head_for_different_scheme(run_script, sample, root):
    run_script("train.py", "finetune", "--data", sample / "lfw", "--epochs=1", "--size=64", "--lr=1e-6", "--out=run")
    weights = load_file("run/weights.safetensors")
    shipped_weights = load_file(root / "weights/default/weights.safetensors")
    assert len(weights["points.weight"]) == 4 * 10  # a score, two offsets and an error for each of LFW's points
    assert torch.allclose(weights["mix.2.weight"], shipped_weights["mix.2.weight"].float(), atol=1e-4)


def test_default_directory_name_contains_overrides_and_finished_run_needs_no_data(run_script, sample):
    command = ["train.py", "part1", "--epochs", 1, "--lr", 0.01, "--antialias"]
    run_script(*command, "--data", sample)
    assert [path.name for path in Path("runs").iterdir()] == ["part1-epochs1-lr0.01-antialias"]
    assert "already finished" in run_script(*command).out


def test_default_seed_is_random_stored_printed_and_reproduces_run(run_script, sample):
    command = ["train.py", "part1", "--size=16", "--epochs=1", "--data", sample, "--out"]
    stdout = run_script(*command, "first").out
    run_script(*command, "second")
    seed = read_run(Path("first")).recipe.seed
    assert f"The seed is {seed}." in stdout
    assert read_weight_bytes("second") != read_weight_bytes("first")
    run_script(*command, "repeated", "--seed", seed)
    assert read_weight_bytes("repeated") == read_weight_bytes("first")


def test_train_and_predict_warn_if_run_is_no_better_than_mean_shape(run_script, sample):
    command = ["train.py", "realtime", "--width=2", "--size=32", "--int8=false", "--epochs=1", "--lr=1e-9"]
    assert "no better than the mean shape" in run_script(*command, "--data", sample, "--out", "run").err
    assert "no better than the mean shape" in run_script("predict.py", sample / "ibug/test.xml", "--model", "run").err


def test_out_rejects_mismatched_recipe_settings_data_and_nonempty_directory(run_failing_script, sample, cartoon_model):
    shutil.copytree(cartoon_model, "run")
    command = ["train.py", "kaggle", *CARTOON_FLAGS, "--out", "run"]
    stored_lr = read_run(cartoon_model).recipe.lr
    assert f"--lr {stored_lr}" in run_failing_script(*command, "--lr", 0.1, "--data", sample)
    assert "different data" in run_failing_script(*command, "--data", sample / "lfw")
    assert "not part3" in run_failing_script("train.py", "part3", "--data", sample, "--out", "run")
    assert read_weight_bytes("run") == read_weight_bytes(cartoon_model)
    Path("nonempty").mkdir()
    Path("nonempty/thesis.txt").touch()
    assert "is not empty and contains no run" in run_failing_script(
        "train.py", "part1", "--data", sample, "--out", "nonempty"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("forest --lr 0.1", "not a setting of this recipe"),
        ("kaggle --kernel 3", "not a setting of this recipe"),
        ("kaggle --minutes 1 --epochs 1", "Exactly one of --minutes and --epochs"),
        ("kaggle --minutes 0", "greater than 0"),
        ("kaggle --lr -1", "out of range"),
        ("kaggle --backbone nonexistent", "nonexistent"),
        ("kaggle --backbone hrnet_w18_small --pretrained false --size 96 --size-step 16", "add --start-size 0"),
        ("kaggle --loss huber", "mse, l1, smooth_l1, wing"),
        ("part2 --channels many", "--channels many"),
        ("kaggle --device cuda:99", "cuda:99"),
        (
            "kaggle-large --backbone swin_tiny_patch4_window7_224 --pretrained false --size 64 --start-size 32",
            "swin_tiny",
        ),
        ("forest --compare", "Omit it"),
        ("part1 --lr 1e30 --epochs 1", "NaN"),
        ("part1 --network NoseNet", "FILE.py:NAME"),
        ("part1 --network absent.py:NoseNet", "absent.py: no such file"),
        ("part1 --loss torch.nn:L1Loss --x-weight 0.9", "--x-weight does not apply"),
    ],
)
def test_invalid_setting_is_reported_and_creates_no_run(run_failing_script, sample, arguments, message):
    assert re.search(message, run_failing_script("train.py", *arguments.split(), "--data", sample))
    assert not list(Path().rglob("settings.json"))


def test_datasets_are_concatenated_only_if_schemes_match(run_script, run_failing_script, sample):
    message = run_failing_script("train.py", "part2", "--data", sample / "ibug", sample / "imm")
    assert "differ in their number of points" in message
    assert "on 384 faces" in run_script("train.py", "part1", "--epochs", 1, "--data", sample, sample / "imm").out


def test_face_recipe_uses_face_boxes_on_imm(run_script, sample):
    run_script("train.py", "emtcnn", "--size", 32, "--epochs", 1, "--data", sample / "imm", "--out", "run")
    assert np.ptp(read_run(Path("run")).mean_shape, axis=0).min() > 0.6


def test_whole_image_recipe_rejects_face_crops(run_failing_script, sample):
    assert "reads whole images" in run_failing_script("train.py", "part2", "--data", sample / "ibug")


def test_failed_download_of_imagenet_weights_is_an_error(run_failing_script, sample, monkeypatch):
    def create_model_offline(name, pretrained, create_model=timm.create_model, **options):
        if pretrained:
            raise ConnectionError("no route")
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    assert "--pretrained false" in run_failing_script("train.py", "kaggle", "--data", sample)


def test_out_of_memory_names_setting_to_reduce(run_failing_script, sample, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(TrainingProgress, "record_step", raise_out_of_memory)
    assert "Reduce --batch" in run_failing_script("train.py", "part1", "--data", sample)


def test_training_continues_if_checkpoint_writes_fail(run_script, sample, get_trained_run, monkeypatch):
    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    expected_directory = get_trained_run("part1 --epochs 1")
    monkeypatch.setattr(checkpoint, "MAX_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint.CheckpointFiles, "write", raise_io_error)
    stdout = run_script("train.py", "part1", "--epochs=1", "--seed=0", "--data", sample, "--out", "run").out
    assert "failed (Input/output error)" in stdout
    assert read_weight_bytes("run") == read_weight_bytes(expected_directory)


def test_repeatedly_crashing_run_resumes_to_identical_weights(run_script, sample, get_trained_run, monkeypatch):
    expected_directory = get_trained_run(SMALL_RUN_ARGUMENTS)
    record_step = TrainingProgress.record_step
    step_results = []

    def record_step_then_raise(progress):
        step_results.append(record_step(progress))
        if len(step_results) % 13 == 0:
            raise SystemError

    command = ["train.py", *SMALL_RUN_ARGUMENTS.split(), "--data", sample, "--out", "run"]
    monkeypatch.setattr(checkpoint.Checkpointer, "is_save_due", lambda _: True)
    monkeypatch.setattr(TrainingProgress, "record_step", record_step_then_raise)
    for _ in range(3):
        with pytest.raises(SystemError):
            run_script(*command)
    assert "Resuming" in run_script(*command).out
    assert read_weight_bytes("run") == read_weight_bytes(expected_directory)
    assert Path("run/steps.csv").read_text() == (expected_directory / "steps.csv").read_text()


def test_lock_excludes_second_process_and_run_resumes_after_sigint(
    start_script, run_script, run_failing_script, sample
):
    command = ["train.py", "part1", "--minutes", 0.1, "--data", sample, "--out", "run"]
    process = start_script(*command)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not Path("run/epochs.csv").exists():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)  # so that it cannot finish while the second writer starts
    try:
        assert "locked by another training process" in run_failing_script(*command)
    finally:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
    assert "Repeat the same command" in process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert "has not finished" in run_failing_script("predict.py", sample / "ibug/test.xml", "--model", "run")
    first_epoch = pd.read_csv("run/epochs.csv").iloc[0]
    assert "Resuming" in run_script(*command).out
    epochs = pd.read_csv("run/epochs.csv")
    assert epochs.iloc[0].equals(first_epoch)
    assert epochs["seconds"].is_monotonic_increasing


def test_two_processes_shard_each_epoch_and_only_main_process_writes(start_script, sample):
    torchrun_arguments = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous_arguments = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    process = start_script(
        "train.py",
        *SMALL_RUN_ARGUMENTS.split(),
        "--data",
        sample,
        "--out",
        "run",
        interpreter_arguments=torchrun_arguments + rendezvous_arguments,
    )
    output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == 0, output
    assert output.count("Result on") == 1
    assert "deprecated" not in output
    assert len(pd.read_csv("run/steps.csv")) == 2 * 12  # 360 faces, 32 per step
    result = read_run(Path("run")).result
    assert result["mae_px"] < result["mean_shape_mae_px"]


def test_exported_onnx_and_inference_only_export_match_run_predictions(run_script, sample, cartoon_model):
    command = ["train.py", "kaggle", *CARTOON_FLAGS, "--out", cartoon_model, "--export"]
    run_script(*command, "exported")
    shutil.copytree("exported", "with-onnx")
    run_script(*command, "with-onnx/model.onnx")
    assert b"site-packages" not in Path("with-onnx/model.onnx").read_bytes()
    assert OnnxBackend(Path("with-onnx/model.onnx"))(np.zeros((3, 64, 64, 3), np.uint8)).shape == (3, 68, 2)
    expected_points = predict_points(run_script, sample, cartoon_model)
    assert abs(predict_points(run_script, sample, "exported") - expected_points).max() < 0.005
    assert abs(predict_points(run_script, sample, "with-onnx") - expected_points).max() < 0.005


def test_int8_model_is_small_and_approximates_fp32_predictions(run_script, sample, get_trained_run):
    shutil.copytree(get_trained_run("realtime --epochs 3 --size 96"), "run")
    assert Path("run/model.onnx").stat().st_size < Path("run/weights.safetensors").stat().st_size / 3
    int8_points = predict_points(run_script, sample, "run")
    Path("run/model.onnx").unlink()
    assert abs(int8_points - predict_points(run_script, sample, "run")).mean() < 0.003


def test_start_from_loads_weights_and_rejects_mismatched_options(run_script, run_failing_script, sample, cartoon_model):
    command = ["train.py", "kaggle", "--pretrained=false", "--size=64", "--start-size=0", "--epochs=1"]
    command += ["--start-from", cartoon_model, "--data", sample, "--lr=1e-5"]
    assert "a different network" in run_failing_script(*command, "--width=32")
    run_script(*command, "--out", "continued")
    initial_head_weights = load_file(cartoon_model / "weights.safetensors")["points.weight"]
    trained_head_weights = load_file("continued/weights.safetensors")["points.weight"]
    assert 0 < (trained_head_weights - initial_head_weights).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--seeds 2", "--seeds applies to --compare"), ("--compare --seeds 0", "expected an integer of at least 1")],
)
def test_invalid_seed_count_is_a_usage_error(start_script, arguments, message):
    process = start_script("train.py", "part1", *arguments.split())
    assert message in process.communicate()[0]
    assert process.returncode == 2
