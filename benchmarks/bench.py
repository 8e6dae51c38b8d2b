"""Locate the data sets, run the product's commands, and measure their time and memory."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from utils.formats.labels import read_labels
from utils.formats.submission import read_submission
from utils.geometry import FloatArray
from utils.metrics import compute_interocular_distances, compute_mae, compute_nme
from utils.runs.run import RESULT_FILE, Run, read_run
from utils.schemes import IBUG

ROOT = Path(__file__).resolve().parent.parent

# A process inherits the peak resident set size of its parent, so each command runs under this minimal parent process.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
exit_status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
seconds = time.perf_counter() - start_time
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(exit_status)
"""

type Rows = list[list[str]]  # The first row is the header.


class CommandError(Exception):
    """A script exited with a non-zero status."""


class ResourceUsage(NamedTuple):
    seconds: float  # wall time
    cpu_seconds: float  # user time + system time
    peak_mb: float


@dataclass(frozen=True)
class Bench:
    data_directory: Path  # contains the data sets, in their original layouts
    work_directory: Path  # stores caches, runs and dlib's models between invocations
    checkout_directory: Path = ROOT  # contains the scripts to run
    _prepared_datasets: set[str] = field(default_factory=set, init=False, compare=False)

    @property
    def ibug_directory(self) -> Path:
        return self.data_directory / "ibug_300W_large_face_landmark_dataset"

    def run_script(self, script: str, *args: object, core_count: int | None = None) -> ResourceUsage:
        """Run `script` in a subprocess, in `work_directory`, on `core_count` cores (default: all)."""
        core_ids = sorted(os.sched_getaffinity(0))[:core_count]
        command = [sys.executable, str(self.checkout_directory / script), *map(str, args)]
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}  # A baseline checkout may not set it.
        if script == "grade.py":  # grade.py caches the labels, so each work_directory needs a separate cache.
            environment["XDG_CACHE_HOME"] = str(self.work_directory / "cache")
        process = subprocess.run(
            [sys.executable, "-S", "-c", MEASUREMENT_SCRIPT, *command],
            cwd=self.work_directory,
            env=environment,
            stdout=subprocess.PIPE,
            preexec_fn=lambda: os.sched_setaffinity(0, core_ids),
        )
        if process.returncode:
            raise CommandError(f"Exit status {process.returncode}: {' '.join(command)}")
        return ResourceUsage(*map(float, process.stdout.split()))

    def prepare_dataset(self, dataset_name: str) -> Path:
        """Run data_prep.py, at most once per `dataset_name`, and return the cache directory."""
        lfw_directory = self.data_directory / "lfw"
        arguments_by_dataset: dict[str, list[object]] = {
            "ibug": [self.ibug_directory / "bench_train.xml", "--val", self.ibug_directory / "bench_val.xml"],
            "imm": [self.data_directory / "imm_face_db"],
            "wider": [self.data_directory / "wider_face"],
            "lfw": [lfw_directory / "lfw_ffd_ann.txt", "--val", lfw_directory / "lfw_ffd_ann_val.txt"],
        }
        if dataset_name not in self._prepared_datasets:
            self.run_script("data_prep.py", dataset_name, *arguments_by_dataset[dataset_name])
            self._prepared_datasets.add(dataset_name)
        return self.work_directory / "data" / dataset_name

    def get_trained_run(self, arguments: str, dataset: str | Path = "ibug", core_count: int | None = None) -> Run:
        """Run train.py with `arguments` unless that run is finished. `dataset` is a name or a cache directory.

        With core_count=1, --minutes counts CPU time.
        """
        run_name = "_".join([Path(dataset).name, *arguments.replace("--", "").split()])
        run_directory = self.work_directory / "runs" / run_name
        if not (run_directory / RESULT_FILE).exists():
            cache_directory = dataset if isinstance(dataset, Path) else self.prepare_dataset(dataset)
            train_arguments = ["--seed=0", *arguments.split(), "--data", cache_directory, "--out", run_directory]
            if core_count == 1:
                train_script = self.checkout_directory / "train.py"
                self.run_script("benchmarks/cpu_clock.py", train_script, *train_arguments, core_count=1)
            else:
                self.run_script("train.py", *train_arguments, core_count=core_count)
        return read_run(run_directory)

    def predict_validation_split(self, model: Path | str) -> FloatArray:
        """Return the (N, 68, 2) points that predict.py and submit.py write for iBUG's validation split."""
        labels_path = self.ibug_directory / "bench_val.xml"
        self.run_script("predict.py", labels_path, "--model", model)
        self.run_script("submit.py")
        targets = read_labels(labels_path).points
        return read_submission(self.work_directory / "submission.csv", targets.size).reshape(targets.shape)

    def format_validation_metrics(self, points: FloatArray) -> list[str]:
        """Return the MAE and the NME of `points` on iBUG's validation split, as table cells."""
        ground_truth = read_labels(self.ibug_directory / "bench_val.xml")
        interocular_px = compute_interocular_distances(ground_truth.points, ground_truth.boxes, IBUG)
        mae_px = compute_mae(points, ground_truth.points).mean()
        nme = compute_nme(points, ground_truth.points, interocular_px).mean()
        return [f"{mae_px:.2f}", f"{nme:.2f}"]


@contextmanager
def limit_to_one_core() -> Iterator[None]:
    """Restrict the calling thread, and the threads that it starts, to one core."""
    import torch

    core_ids = os.sched_getaffinity(0)
    thread_count = torch.get_num_threads()
    os.sched_setaffinity(0, [min(core_ids)])
    torch.set_num_threads(1)
    try:
        yield
    finally:
        os.sched_setaffinity(0, core_ids)
        torch.set_num_threads(thread_count)


def measure_min_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the minimum wall time of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def print_table(table: Rows) -> None:
    """Print `table` as Markdown."""
    header, *rows = table
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
