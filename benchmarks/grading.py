"""Grading time and flagged files for STUDENT_COUNT synthetic submissions of the size of Kaggle's test set."""

import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.bench import Bench, Rows
from utils.formats.dlib_xml import write_labels
from utils.formats.labels import read_labels
from utils.formats.submission import KAGGLE_ROW_COUNT, write_submission
from utils.geometry import FloatArray, get_box_sizes
from utils.grading.integrity import compare_points
from utils.grading.shipped_models import MODEL_NAMES
from utils.schemes import IBUG

STUDENT_COUNT = 200
SEED_COUNT = 20
TRAINING_ARGUMENTS = "kaggle-cpu --epochs 1 --size 64 --mirror-average false"
LABEL_NOISE_SIGMA = 0.008  # standard deviation, as a fraction of the box size
MODEL_SIGMA_RANGE = (0.012, 0.06)  # range of standard deviations, as fractions of the box size


def measure_grading(bench: Bench) -> Rows:
    """Include SEED_COUNT real training runs among the students. The first call trains them."""
    run_predictions = [_predict_points_with_seed(bench, seed) for seed in range(SEED_COUNT)]
    labels_path = bench.ibug_directory / "bench_val.xml"
    targets = read_labels(labels_path).points
    min_distance_ratio = min(compare_points(*pair, targets).distance_ratio for pair in combinations(run_predictions, 2))
    points_by_name = {f"seed-{seed}": points for seed, points in enumerate(run_predictions)}
    points_by_name |= _make_copies(run_predictions, np.random.default_rng(0))
    problems, _ = _grade_class(bench, points_by_name, labels_path)
    return [
        *measure_grading_quick(bench, run_predictions),
        ["copies of those runs that are flagged", _format_match_count(problems, "copy", "near copy")],
        ["smallest distance between two of those runs, divided by the smaller error", f"{min_distance_ratio:.2f}"],
    ]


def measure_grading_quick(bench: Bench, run_predictions: list[FloatArray] | None = None) -> Rows:
    rng = np.random.default_rng(0)
    validation_faces = read_labels(bench.ibug_directory / "bench_val.xml")
    indices = np.arange(KAGGLE_ROW_COUNT // (2 * IBUG.count)) % len(validation_faces)  # Some faces are repeated.
    faces = validation_faces[indices]
    labels_path = bench.work_directory / "class-labels.xml"
    write_labels(labels_path, faces)
    box_sizes = get_box_sizes(faces.boxes)[:, None, None]
    true_points = rng.normal(faces.points, LABEL_NOISE_SIGMA * box_sizes)

    def simulate_model() -> FloatArray:
        """Return simulated predictions. Each group of 4 adjacent points shares one error, to model correlation."""
        errors = rng.normal(size=(len(faces), 17, 2)).repeat(4, axis=1)
        return true_points + rng.uniform(*MODEL_SIGMA_RANGE) * box_sizes * errors

    source_predictions = [simulate_model() for _ in range(5)]
    points_by_name = {f"source-{index}": points for index, points in enumerate(source_predictions)}
    points_by_name |= _make_copies(source_predictions, rng)
    points_by_name |= {f"leak-{sigma_px}": rng.normal(faces.points, sigma_px) for sigma_px in (0, 0.5, 1.5)}
    points_by_name["leak-partial"] = np.concatenate([faces.points[:100], simulate_model()[100:]])
    shipped_predictions = {name: bench.predict_validation_split(name)[indices] for name in MODEL_NAMES}
    for name, points in shipped_predictions.items():
        points_by_name |= {f"shipped-{name}-{sigma_px}": rng.normal(points, sigma_px) for sigma_px in (0, 1)}
    points_by_name["shipped-average"] = np.mean(list(shipped_predictions.values()), axis=0)
    points_by_name |= {f"seed-{seed}": points[indices] for seed, points in enumerate(run_predictions or [])}
    points_by_name |= {f"student-{index}": simulate_model() for index in range(STUDENT_COUNT - len(points_by_name))}

    problems, grading_seconds = _grade_class(bench, points_by_name, labels_path)
    rows = [
        [f"A class of {len(points_by_name)}, {faces.points.size:,} rows each", "result"],
        ["time to grade it", f"{grading_seconds:.1f} s"],
        ["copies that are flagged", _format_match_count(problems, "copy", "near copy")],
        ["leaks that are flagged", _format_match_count(problems, "leak", "too good")],
        ["outputs of the shipped models that are flagged", _format_match_count(problems, "shipped", "shipped model")],
        ["other synthetic students that are flagged", _format_match_count(problems, "student", ".")],
    ]
    if run_predictions:
        rows.append(
            [
                f"runs of `{TRAINING_ARGUMENTS}`, one seed each, that are flagged",
                _format_match_count(problems, "seed", "."),
            ]
        )
    return rows


def _predict_points_with_seed(bench: Bench, seed: int) -> FloatArray:
    path = bench.work_directory / "seeds" / f"{seed}.npy"
    if not path.exists():
        run = bench.get_trained_run(f"{TRAINING_ARGUMENTS} --seed {seed}")
        path.parent.mkdir(exist_ok=True)
        np.save(path, bench.predict_validation_split(run.directory))
    return np.asarray(np.load(path))


def _make_copies(source_predictions: list[FloatArray], rng: np.random.Generator) -> dict[str, FloatArray]:
    return {
        "copy-rounded": source_predictions[0].round(),
        "copy-shifted": source_predictions[1] + 1.5,
        "copy-scaled": source_predictions[2] * 1.001,
        "copy-noise-0.5": rng.normal(source_predictions[3], 0.5),
        "copy-noise-3": rng.normal(source_predictions[4], 3),  # This noise level shows the detection limit.
    }


def _grade_class(bench: Bench, points_by_name: dict[str, FloatArray], labels_path: Path) -> tuple[pd.Series, float]:
    """Return the `problem` of each file by name, and the seconds that grade.py took."""
    submission_directory = bench.work_directory / "synthetic-class"
    for name, points in points_by_name.items():
        write_submission(submission_directory / f"{name}.csv", points)
    try:
        resource_usage = bench.run_script(
            "grade.py", submission_directory, "--labels", labels_path, "--out", "synthetic-grades.csv"
        )
    finally:
        shutil.rmtree(submission_directory)
    grades = pd.read_csv(bench.work_directory / "synthetic-grades.csv", index_col="file", dtype={"problem": str})
    return grades["problem"].fillna("").rename(lambda file_name: Path(file_name).stem), resource_usage.seconds


def _format_match_count(problems: pd.Series, name_prefix: str, pattern: str) -> str:
    selected_problems = problems[problems.index.str.startswith(name_prefix)]
    return f"{selected_problems.str.contains(pattern).sum()} of {len(selected_problems)}"
