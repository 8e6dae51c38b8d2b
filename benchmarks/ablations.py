"""Ablations: the effect of one setting of a recipe at a time."""

import numpy as np

from benchmarks.bench import Bench, Rows
from utils.config import format_flags
from utils.geometry import FloatArray
from utils.reporting.comparison import describe_significance, list_variants
from utils.reporting.records import RunRecord
from utils.runs.run import EXAMPLES_FILE

COURSE_SEED_COUNTS = {"part1": 3, "part2": 1}  # for each ablation
BASE_SEED_COUNT = 3  # for the unchanged recipe
KAGGLE_BASE_RUN = "kaggle-cpu --minutes 3"
KAGGLE_ABLATIONS = {
    "none": "",
    "second seed": "--seed 1",
    "third seed": "--seed 2",
    "no progressive resizing": "--start-size 0",
    "all stages of ResNet-18": "--coarsest 32",
    "trainable first layer": "--freeze-stem false",
    "MSE loss": "--loss mse",
    "no ImageNet weights": "--pretrained false",
}
EMTCNN_BASE_RUN = "emtcnn --epochs 3"
EMTCNN_ABLATIONS = (  # Each entry is: layers, loss weights of x and y, flags
    ("plain", "6:4", "--dilation 1 --coordconv false"),
    ("dilation only", "6:4", "--coordconv false"),
    ("CoordConv only", "6:4", "--dilation 1"),
    *(("both", f"{tenths}:{10 - tenths}", f"--x-weight {tenths / 10}") for tenths in range(5, 10)),
)
LFW_RUNS = ("forest", "forest --lzm false", "forest --poses false", "kaggle-cpu --epochs 2 --size 128")
ERROR_THRESHOLDS = (10, 15, 20)  # Thresholds are in percent of the interocular distance.


def measure_choices(bench: Bench) -> Rows:
    """Change one setting of kaggle-cpu at a time, at a fixed training time."""
    rows = [[f"change to `{KAGGLE_BASE_RUN}`, one core", "faces seen", "MAE"]]
    for description, flags in KAGGLE_ABLATIONS.items():
        result = bench.get_trained_run(f"{KAGGLE_BASE_RUN} {flags}", core_count=1).result
        title = f"{description} (`{flags}`)" if flags else description
        rows.append([title, f"{result['faces_seen']:,}", f"{result['mae_px']:.2f}"])
    return rows


def measure_course(bench: Bench) -> Rows:
    """Return the validation MSE of each ablation of `--compare`, for parts 1 and 2."""
    rows = [["recipe", "change", "seeds", "median MSE", "range", "difference", "significance"]]
    for recipe_name, seed_count in COURSE_SEED_COUNTS.items():
        run = bench.get_trained_run(f"{recipe_name} --compare --seeds {seed_count}", "imm")
        errors_by_change = {
            format_flags(variant.settings): [record.run.result["mse"] for record in variant.records]
            for variant in list_variants([RunRecord(recipe_name, run)])
        }
        base_runs = [bench.get_trained_run(f"{recipe_name} --seed {seed}", "imm") for seed in range(BASE_SEED_COUNT)]
        base_errors = errors_by_change[""] = [base_run.result["mse"] for base_run in base_runs]
        for change, errors in errors_by_change.items():
            error_range = f"{min(errors):.6f} to {max(errors):.6f}" if len(errors) > 1 else ""
            row = [f"`{recipe_name}`", change or "none", str(len(errors)), f"{np.median(errors):.6f}", error_range]
            difference = f"{np.median(errors) / np.median(base_errors) - 1:+.0%}"
            rows.append([*row, difference, describe_significance(base_errors, errors)] if change else [*row, "", ""])
    return rows


def measure_emtcnn(bench: Bench) -> Rows:
    """Repeat the EMTCNN paper's ablations of the layers and of the loss weights of x and y."""
    rows = [["layers", "x:y", "NME", "MND"]]
    for layers, loss_weights, flags in EMTCNN_ABLATIONS:
        result = bench.get_trained_run(f"{EMTCNN_BASE_RUN} {flags}").result
        rows.append([layers, loss_weights, f"{result['nme']:.2f}", f"{result['mnd']:.2f}"])
    return rows


def measure_forest(bench: Bench) -> Rows:
    """Return the fraction of LFW's validation points within each of ERROR_THRESHOLDS."""

    def format_fractions(errors: FloatArray) -> list[str]:
        return [f"{(errors <= threshold).mean():.1%}" for threshold in ERROR_THRESHOLDS]

    rows = [["model", "CPU minutes", *(f"within {threshold / 100:.2f}" for threshold in ERROR_THRESHOLDS)]]
    for arguments in LFW_RUNS:
        run = bench.get_trained_run(arguments, "lfw", core_count=1)
        examples = np.load(run.directory / EXAMPLES_FILE)
        rows.append([f"`{arguments}`", f"{run.result['seconds'] / 60:.1f}", *format_fractions(examples["errors"])])
    rows.append(["mean shape", "", *format_fractions(examples["mean_shape_errors"])])
    return rows
