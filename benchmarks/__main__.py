"""Print the tables of docs/performance.md. Runs are stored in --work, so only the first invocation takes hours."""

import argparse
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from benchmarks.bench import Bench, print_table

# The table NAME is computed by the function measure_NAME(bench) of its module. Modules are imported on demand, so a
# table requires only its own peer libraries.
MODULE_TABLES = {
    "accuracy": ["accuracy"],
    "ablations": ["choices", "course", "emtcnn", "forest"],
    "detection": ["detectors", "whole_images", "box_scales"],
    "hard_photos": ["hard_photos"],
    "hard_faces": ["wflw", "profiles", "closed_eyes", "confidence"],
    "searching": ["searching"],
    "speed": ["training", "landmarks", "morph"],
    "commands": ["commands"],
    "library": ["library", "batch", "video", "pose"],
    "memory": ["memory"],
    "grading": ["grading", "grading_quick"],
    "labels": ["label_checks", "mirror_pairs"],
    "finetune": ["finetune"],
}
TABLE_MODULES = {table: module for module, tables in MODULE_TABLES.items() for table in tables}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains the data sets")
    parser.add_argument("--work", type=Path, default=Path("data/benchmarks"), help="default: %(default)s")
    parser.add_argument(
        "--tables",
        nargs="+",
        choices=TABLE_MODULES,
        help="default: all, or only `commands` with --baseline, --rows or --quick",
    )
    group = parser.add_argument_group("options of the table `commands`")
    group.add_argument("--baseline", type=Path, metavar="DIR", help="a second checkout, to measure for comparison")
    group.add_argument("--rows", nargs="+", default=[], metavar="SUBSTRING", help="select the rows by title")
    group.add_argument(
        "--quick",
        action="store_true",
        help="select only the main rows of predict.py and grade.py, and `train.py --help`",
    )
    group.add_argument(
        "--repeat-seconds",
        type=float,
        default=10,
        metavar="SECONDS",
        help="repeat a row, up to 5 times, until SECONDS have elapsed, and report its minimum time (default: 10)",
    )
    args = parser.parse_args()
    if args.baseline and not (args.baseline / "predict.py").is_file():
        parser.error(f"--baseline must be a checkout of facepoints, but {args.baseline} has no predict.py.")
    has_commands_option = args.baseline or args.rows or args.quick
    args.tables = args.tables or (["commands"] if has_commands_option else list(TABLE_MODULES))
    return args


def main(args: argparse.Namespace) -> None:
    args.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(args.data.resolve(), args.work.resolve())
    commands_options = {
        "baseline_directory": args.baseline and args.baseline.resolve(),
        "title_substrings": args.rows,
        "is_quick": args.quick,
        "repeat_seconds": args.repeat_seconds,
    }
    for table_name in args.tables:
        with redirect_stdout(sys.stderr):  # Only the tables go to stdout.
            module = import_module(f"benchmarks.{TABLE_MODULES[table_name]}")
            options = commands_options if table_name == "commands" else {}
            rows = getattr(module, f"measure_{table_name}")(bench, **options)
        print_table(rows)


if __name__ == "__main__":
    main(parse_args())
