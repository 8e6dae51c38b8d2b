"""The time and memory of every command, start-up included, optionally compared with a baseline checkout."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import Bench, CommandError, ResourceUsage, Rows
from benchmarks.command_inputs import CommandInputs

MAX_REPEAT_COUNT = 5


class Command(NamedTuple):
    title: str
    command_line: str  # An argument `$name` is replaced with the path CommandInputs.name.
    is_quick: bool = False  # selected by --quick
    is_second_call: bool = False  # measured after an identical call, whose caches it may read


COMMANDS = [
    Command("`train.py --help`", "train.py --help", is_quick=True),
    Command("`data_prep.py sample`", "data_prep.py sample"),
    Command("`data_prep.py imm`", "data_prep.py imm $imm_directory"),
    Command("`data_prep.py ibug`, 563 faces", "data_prep.py ibug $small_xml"),
    Command("`data_prep.py ibug`, 5,630 faces", "data_prep.py ibug $large_xml"),
    Command("`data_prep.py lfw`, 479 faces", "data_prep.py lfw $small_lfw_labels"),
    Command("`data_prep.py lfw`, 3,163 faces", "data_prep.py lfw $large_lfw_labels"),
    Command("`data_prep.py wider`, 1,320 images", "data_prep.py wider $wider_directory"),
    Command("`train.py part1 --epochs 10`", "train.py part1 --epochs 10 --data $imm_cache"),
    Command(
        "`train.py kaggle --epochs 1 --size 64`, 563 faces", "train.py kaggle --epochs 1 --size 64 --data $small_cache"
    ),
    Command(
        "`train.py kaggle --epochs 1 --size 64`, 5,630 faces",
        "train.py kaggle --epochs 1 --size 64 --data $large_cache",
    ),
    Command("`train.py forest`, 479 faces", "train.py forest --data $small_lfw_cache"),
    Command("`train.py forest`, 3,163 faces", "train.py forest --data $large_lfw_cache"),
    Command("`train.py detector --epochs 1`, 1,320 images", "train.py detector --epochs 1 --data $wider_cache"),
    Command("`predict.py`, one image", "predict.py $image_path --model default", is_quick=True),
    Command("`predict.py`, Kaggle's 1,008 boxes", "predict.py $test_xml --model default"),
    Command("`predict.py --draw`, 48 megapixels", "predict.py $large_image_path --model default --draw drawn"),
    Command("`predict.py --model realtime`, one image", "predict.py $image_path --model realtime"),
    Command("`predict.py --model realtime`, 563 boxes", "predict.py $small_xml --model realtime"),
    Command("`predict.py --model realtime`, 5,630 boxes", "predict.py $large_xml --model realtime", is_quick=True),
    Command("`predict.py --model realtime`, 10 minutes of 640×480 video", "predict.py $video_path --model realtime"),
    Command("`predict.py --model forest`, one image", "predict.py $image_path --model $forest_run"),
    Command("`predict.py --model forest`, 563 boxes", "predict.py $small_xml --model $forest_run"),
    Command("`predict.py --model forest`, 5,630 boxes", "predict.py $large_xml --model $forest_run", is_quick=True),
    Command("`submit.py`, 137,088 rows", "submit.py $test_predictions"),
    Command("`grade.py`, one submission", "grade.py $submission_path --labels $grading_xml", is_quick=True),
    Command(
        "`grade.py`, one submission, second call with the same labels",
        "grade.py $submission_path --labels $grading_xml",
        is_quick=True,
        is_second_call=True,
    ),
    Command("`grade.py`, 200 submissions", "grade.py $submission_directory --labels $grading_xml"),
    Command("`report.py`, part 1", "report.py $part1_run"),
    Command("`report.py --test`, three parts", "report.py $part1_run $part2_run $part3_run --test $test_xml"),
    Command("`morph.py video`, 3 images", "morph.py video $short_morph_directory --model realtime --out morph.mp4"),
    Command("`morph.py video`, 30 images", "morph.py video $long_morph_directory --model realtime --out morph.mp4"),
    Command("`morph.py average`, 563 labelled faces", "morph.py average $small_xml --out average.jpg"),
]


def measure_commands(
    bench: Bench,
    baseline_directory: Path | None = None,
    title_substrings: Sequence[str] = (),
    is_quick: bool = False,
    repeat_seconds: float = 0,
) -> Rows:
    """Measure the commands whose title contains one of `title_substrings`, in this checkout and the baseline."""
    commands = _select_commands(title_substrings, is_quick)
    shared_directory = bench.work_directory / "command-inputs"
    checkout_inputs = [CommandInputs(bench, shared_directory)]
    header = ["command", "seconds", "CPU seconds", "peak MB"]
    if baseline_directory:
        baseline_bench = replace(
            bench,
            work_directory=bench.work_directory / "baselines" / baseline_directory.name,
            checkout_directory=baseline_directory,
        )
        baseline_bench.work_directory.mkdir(parents=True, exist_ok=True)
        checkout_inputs.append(CommandInputs(baseline_bench, shared_directory))
        header += [f"{baseline_directory.name}: {column}" for column in header[1:]] + ["time ratio", "CPU time ratio"]

    rows = [header]
    for command in commands:
        try:
            cells = _format_usages(_measure_checkouts_interleaved(command, checkout_inputs, repeat_seconds))
        except CommandError as error:  # Continue, so that the results of the other commands are not lost.
            print(error)
            cells = ["failed"] + [""] * (len(header) - 2)
        rows.append([command.title, *cells])
        print(*rows[-1], sep=" | ", flush=True)
    return rows


def _select_commands(title_substrings: Sequence[str], is_quick: bool) -> list[Command]:
    commands = [command for command in COMMANDS if command.is_quick or not is_quick]
    titles = {command: command.title.replace("`", "") for command in commands}
    for substring in title_substrings:
        if not any(substring in title for title in titles.values()):
            raise SystemExit("\n  ".join([f"--rows {substring!r} matches none of these titles:", *titles.values()]))
    return [
        command for command in commands if any(substring in titles[command] for substring in title_substrings or [""])
    ]


def _measure_checkouts_interleaved(
    command: Command, checkout_inputs: list[CommandInputs], repeat_seconds: float
) -> list[ResourceUsage]:
    """Return each checkout's fastest run. The checkouts alternate, so that a change in load affects them equally."""
    arguments = [inputs.resolve_arguments(command.command_line) for inputs in checkout_inputs]
    usages: list[list[ResourceUsage]] = [[] for _ in checkout_inputs]
    checkout_indices = list(range(len(checkout_inputs)))
    deadline = time.monotonic() + repeat_seconds
    for _ in range(MAX_REPEAT_COUNT):
        for index in checkout_indices:
            usages[index].append(
                _measure_command(checkout_inputs[index].bench, arguments[index], command.is_second_call)
            )
        if time.monotonic() > deadline:
            break
        checkout_indices.reverse()
    return [min(checkout_usages, key=lambda usage: usage.seconds) for checkout_usages in usages]


def _measure_command(bench: Bench, arguments: list[str], is_second_call: bool) -> ResourceUsage:
    """Run `arguments` in an empty directory, so that there is no earlier output to resume or reuse."""
    with tempfile.TemporaryDirectory(dir=bench.work_directory) as directory:
        isolated_bench = replace(bench, work_directory=Path(directory))
        if is_second_call:
            isolated_bench.run_script(*arguments)
        return isolated_bench.run_script(*arguments)


def _format_usages(usages: list[ResourceUsage]) -> list[str]:
    """Return three cells for each checkout, then the ratios of this checkout's times to the baseline's."""
    cells = []
    for usage in usages:
        cells += [f"{usage.seconds:.2f}", f"{usage.cpu_seconds:.2f}", f"{usage.peak_mb:,.0f}"]
    current_usage, *baseline_usages = usages
    for baseline_usage in baseline_usages:
        cells += [
            f"{current_usage.seconds / baseline_usage.seconds:.2f}",
            f"{current_usage.cpu_seconds / baseline_usage.cpu_seconds:.2f}",
        ]
    return cells
