"""`make gpu-check`: check a device against the CPU, and measure its speed. It needs no data, and prints tables."""

import argparse
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from benchmarks import tutorial
from benchmarks.bench import ROOT, Rows, print_table
from benchmarks.steps import (
    Workload,
    count_step_cost,
    create_workload,
    measure_faces_per_second,
    measure_gpu_seconds_per_face,
    suppress_output,
)
from utils.cli import run_script
from utils.data.batches import BatchSpec
from utils.data.loading import read_detector_set, read_training_set
from utils.formats.labels import read_labels
from utils.inference.detector import ONE_STAGE
from utils.recipes import GPU_VARIANTS, RECIPES
from utils.runs.device import CPU, Hardware, select_hardware
from utils.training.detector.scene_task import SceneTask
from utils.training.loop import Task
from utils.training.progress import TrainingProgress
from utils.training.resolve_config import resolve_config
from utils.training.runner import complete_run

# 16-bit rounding errors are within these tolerances, and an incorrect kernel far exceeds them.
MIN_GRADIENT_COSINE = 0.9
MAX_RELATIVE_LOSS_ERROR = 0.05
MAX_RELATIVE_MAE_ERROR = 0.25
TIMING_SECONDS = 4
NETWORK_RECIPES = [
    recipe_name
    for recipe_name, recipe in RECIPES.items()
    if recipe.trainer == "loop" and recipe_name not in GPU_VARIANTS
]


def main(args: argparse.Namespace) -> None:
    hardware = select_hardware(args.device)
    torch.backends.cudnn.benchmark = True
    print(f"{hardware}; torch {torch.__version__}; Python {platform.python_version()}; {platform.platform()}\n")
    with tempfile.TemporaryDirectory() as directory:
        sample_directory = Path(directory)
        subprocess.run(
            [sys.executable, ROOT / "data_prep.py", "sample", "--out", sample_directory], check=True, stdout=DEVNULL
        )
        check_tables = [
            check_step_against_cpu(sample_directory, hardware),
            check_resume_across_devices(sample_directory, args.device),
        ]
        for table in check_tables:
            print_table(table)
        print_table(measure_speeds(sample_directory, hardware))
        print_table(count_step_costs(sample_directory))
    if any(row[-1] == "NO" for table in check_tables for row in table):
        sys.exit("error: this device's results differ from the CPU's. Train with --device cpu, and report the tables.")


def create_sample_workload(recipe_name: str, sample_directory: Path, hardware: Hardware, **overrides: int) -> Workload:
    recipe = RECIPES[recipe_name]
    cache = read_training_set([sample_directory / ("imm" if recipe.whole_image else "ibug")], recipe)
    return create_workload(recipe_name, cache, hardware, **overrides)


def create_network_and_task(recipe_name: str, sample_directory: Path, hardware: Hardware) -> tuple[nn.Module, Task]:
    if recipe_name != "detector":
        return create_sample_workload(recipe_name, sample_directory, hardware)
    task = SceneTask(
        read_detector_set([sample_directory], RECIPES[recipe_name]),
        (ONE_STAGE,),
        sample_directory,
        RECIPES[recipe_name],
        hardware,
    )
    return task.create_model(pretrained=False), task


def check_step_against_cpu(sample_directory: Path, hardware: Hardware) -> Rows:
    """Compare one step of each recipe, from the same weights and faces, on `hardware` and on the CPU in fp32."""
    rows = [["against the CPU in fp32", "difference of the losses", "cosine of the gradients", "agrees"]]
    for recipe_name in [*NETWORK_RECIPES, "detector"]:
        torch.manual_seed(0)
        network, cpu_task = create_network_and_task(recipe_name, sample_directory, CPU)
        _, device_task = create_network_and_task(recipe_name, sample_directory, hardware)
        expected_loss, expected_gradient = compute_loss_and_gradient(deepcopy(network), cpu_task)
        loss, gradient = compute_loss_and_gradient(network, device_task)
        relative_loss_error = abs(loss / expected_loss - 1)
        gradient_cosine = torch.cosine_similarity(gradient, expected_gradient, 0).item()
        is_within_tolerance = relative_loss_error < MAX_RELATIVE_LOSS_ERROR and gradient_cosine > MIN_GRADIENT_COSINE
        rows.append(
            [
                f"`{recipe_name}`",
                f"{relative_loss_error:.2%}",
                f"{gradient_cosine:.3f}",
                "yes" if is_within_tolerance else "NO",
            ]
        )
    return rows


def compute_loss_and_gradient(network: nn.Module, task: Task) -> tuple[float, torch.Tensor]:
    images, targets = task.batches[BatchSpec(np.arange(8), np.random.default_rng(0), 1)]
    with task.hardware.autocast():
        outputs = task.hardware.move_model(network)(images)
    loss = task.compute_loss(outputs, targets)
    task.hardware.create_grad_scaler().scale(loss).backward()
    gradients = [parameter.grad.flatten() for parameter in network.parameters() if parameter.grad is not None]
    return loss.item(), torch.cat(gradients).cpu().double()


def check_resume_across_devices(sample_directory: Path, device: str) -> Rows:
    """Compare a run that is interrupted twice, and changes device each time, with one that stays on the CPU."""
    overrides = {"pretrained": False, "size": 48, "start_size": 0, "epochs": 6, "seed": 0}
    config = resolve_config("kaggle-cpu", overrides, [sample_directory], sample_directory / "run", "cpu")
    record_step = TrainingProgress.record_step

    def record_step_then_interrupt(progress: TrainingProgress) -> None:
        record_step(progress)
        if progress.epoch in (2, 4):
            signal.raise_signal(signal.SIGINT)

    with suppress_output():
        expected_mae = complete_run(config).result["mae_px"]
        shutil.rmtree(config.directory)
        for stage_device in (device, "cpu"):
            with patch.object(TrainingProgress, "record_step", record_step_then_interrupt), suppress(KeyboardInterrupt):
                complete_run(replace(config, device=stage_device))
        resumed_mae = complete_run(replace(config, device=device)).result["mae_px"]
    is_within_tolerance = abs(resumed_mae / expected_mae - 1) < MAX_RELATIVE_MAE_ERROR
    return [
        ["resuming", "MAE on the CPU only", "MAE after device, CPU, device", "agrees"],
        ["`kaggle-cpu` at 48 px", f"{expected_mae:.2f}", f"{resumed_mae:.2f}", "yes" if is_within_tolerance else "NO"],
    ]


def measure_speeds(sample_directory: Path, hardware: Hardware) -> Rows:
    tutorial_faces_per_second = tutorial.measure_images_per_second(
        read_labels(sample_directory / "ibug/train.xml"), hardware.device
    )
    rows = [["training", "faces per second", "speedup over the tutorial", "peak GB", "GPU utilization"]]
    rows.append(["the course tutorial's loop", f"{tutorial_faces_per_second:.0f}", "1.0", "", ""])
    is_cuda = hardware.device.type == "cuda"
    for recipe_name, size in [
        ("part3", 224),
        ("kaggle-cpu", RECIPES["kaggle-cpu"].size),
        ("kaggle-gpu", 128),
        ("kaggle-gpu", 256),
        ("realtime", 96),
    ]:
        workload = create_sample_workload(recipe_name, sample_directory, hardware, size=size)
        if is_cuda:
            torch.cuda.reset_peak_memory_stats()
        faces_per_second = measure_faces_per_second(workload, TIMING_SECONDS)
        if is_cuda:
            memory_cell = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}"
            utilization_cell = f"{faces_per_second * measure_gpu_seconds_per_face(workload):.0%}"
        else:
            step_cost = count_step_cost(
                create_sample_workload(recipe_name, sample_directory, replace(CPU, dtype=hardware.dtype), size=size)
            )
            memory_cell = f"{step_cost.peak_gb:.1f} (counted)"
            utilization_cell = "needs CUDA"
        rows.append(
            [
                f"`{recipe_name}` at {size} px",
                f"{faces_per_second:.0f}",
                f"{faces_per_second / tutorial_faces_per_second:.1f}",
                memory_cell,
                utilization_cell,
            ]
        )
    return rows


def count_step_costs(sample_directory: Path) -> Rows:
    rows = [["one step in fp16, counted", "operations", "GFLOP", "GFLOP per operation", "peak GB"]]
    for recipe_name in ("kaggle-cpu", "kaggle-gpu"):
        for size in (RECIPES[recipe_name].start_size, RECIPES[recipe_name].size):
            step_cost = count_step_cost(
                create_sample_workload(recipe_name, sample_directory, replace(CPU, dtype=torch.float16), size=size)
            )
            cells = [
                f"{step_cost.gflop:.0f}",
                f"{step_cost.gflop / step_cost.operation_count:.2f}",
                f"{step_cost.peak_gb:.1f}",
            ]
            rows.append([f"`{recipe_name}` at {size} px", str(step_cost.operation_count), *cells])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument(
        "--device", default="auto", help="the device to check; accepts the same values as train.py --device"
    )
    run_script(main, parser.parse_args())
