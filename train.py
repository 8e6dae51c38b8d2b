"""Step 2. Train a recipe on prepared data. Repeat the command to resume an interrupted run."""

import argparse
import re
from pathlib import Path

from utils.cli import add_overwrite_flag, run_script
from utils.errors import warn
from utils.recipes import RECIPES
from utils.training.flags import add_setting_flags, get_overrides


def main(args: argparse.Namespace) -> None:
    from utils.runs.export import check_export_path, export_run
    from utils.training import distributed
    from utils.training.ablations import list_ablations, run_ablations
    from utils.training.resolve_config import load_dataset, resolve_config
    from utils.training.runner import import_trainer, open_run, update_finished_run

    distributed.init_process_group()
    config = resolve_config(args.recipe, get_overrides(args), args.data, args.out, args.device)
    ablations = list_ablations(config.recipe) if args.compare else []
    if args.export:
        check_export_path(args.export, config.directory)

    dataset = load_dataset(config)
    with open_run(config, dataset, is_export=bool(args.export)) as run:
        if run.is_finished or dataset is None:
            run = update_finished_run(run, dataset, config)
        else:
            train_run, evaluate_run = import_trainer(run.recipe)
            metadata = train_run(run, dataset, config)  # for example, train_landmarks() calls train_network()
            evaluate_run(run, dataset, config, metadata)
    if distributed.is_main_process:
        print(run.summary)
        if run.baseline_warning:
            warn(run.baseline_warning)

    if ablations:
        run_ablations(run, dataset, config, ablations, args.seeds)
    if args.export and distributed.is_main_process:
        export_run(run, args.export)


def parse_seed_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, got {text!r}")
    return int(text)


def parse_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"expected auto, cpu, cuda, cuda:N or mps, got {text!r}")
    return text


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, usage="%(prog)s RECIPE [--SETTING VALUE ...]", allow_abbrev=False
    )
    parser.add_argument("recipe", choices=RECIPES, metavar="RECIPE", help=", ".join(RECIPES))
    parser.add_argument(
        "--network", metavar="FILE.py:NAME", help="your own nn.Module class, or a function that returns one"
    )
    parser.add_argument(
        "--data", type=Path, nargs="+", action="extend", metavar="DIR", help="default: the recipe's data set, in data/"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/RECIPE, followed by the overrides")
    parser.add_argument(
        "--device", type=parse_device, default="auto", help="cpu, cuda, cuda:N or mps; default: the fastest"
    )
    parser.add_argument("--compare", action="store_true", help="after training, run the course's ablations")
    parser.add_argument(
        "--seeds",
        type=parse_seed_count,
        metavar="N",
        help="seeds for each ablation; default: 3 if a run takes under 30 s, else 1",
    )
    parser.add_argument(
        "--export", type=Path, metavar="PATH", help="after training, write PATH.onnx or an inference-only export"
    )
    add_overwrite_flag(parser)
    add_setting_flags(parser)
    args = parser.parse_args()
    if args.seeds and not args.compare:
        parser.error("--seeds applies to --compare. Add --compare, or set one run's seed with --seed.")
    return args


if __name__ == "__main__":
    run_script(main, parse_args())
