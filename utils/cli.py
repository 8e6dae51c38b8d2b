"""The shared flags and error handling of the scripts, and the `facepoints` command of the installed package."""

import argparse
import io
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from .errors import UserError, explain_missing_extra

SCRIPT_NAMES = ("data_prep", "train", "predict", "submit", "grade", "report", "morph")
USAGE_ERROR_STATUS = 2  # the exit status of argparse for invalid arguments
INTERRUPTED_STATUS = 130  # the shell convention: 128 + SIGINT


def add_overwrite_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overwrite", action="store_true", help="also replace output files that were edited or that are your own"
    )


def run_script(main: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    """Call main(args) under `args.overwrite`, and convert user errors to a message and a non-zero exit status."""
    from .io.outputs import allow_overwrite  # not imported for --help

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not represent a file name
    # Scripts process one image on each core, so OpenCV threads would oversubscribe. OpenCV reads this on import.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    try:
        with explain_missing_extra(), allow_overwrite(getattr(args, "overwrite", False)):
            main(args)
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {location}{error.strerror or error}. Check the path, its permissions and the free space.")
    except MemoryError:
        sys.exit("error: out of memory. Close other programs, or use a smaller input, --batch or --size.")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)


def main() -> None:
    """Run `facepoints train ...` as `python train.py ...`."""
    command, *arguments = sys.argv[1:] or ["--help"]
    script_name = command.replace("-", "_")
    if script_name not in SCRIPT_NAMES:
        print(f"usage: facepoints {{{','.join(SCRIPT_NAMES)}}} ...\nEach command has its own --help.")
        sys.exit(0 if command in ("--help", "-h") else USAGE_ERROR_STATUS)
    script_path = Path(__file__).parents[1] / f"{script_name}.py"
    sys.path.insert(0, str(script_path.parent))
    sys.argv = [str(script_path), *arguments]
    runpy.run_path(str(script_path), run_name="__main__")
