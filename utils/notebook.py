"""Support for colab.ipynb: running the scripts from a cell, and archives on Drive that persist across runtimes."""

import codecs
import os
import signal
import sys
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

from .io.files import retry_on_os_error, write_atomically

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
COMPLETION_MARKER = ".complete"  # the last member of an archive


class ScriptError(RuntimeError):
    """A script exited with a non-zero status."""


def call_script(script_name: str, *args: object) -> None:
    """Like `!python NAME ...`, but a failure stops "Run all", and the stop button sends SIGINT to the script."""
    command = [sys.executable, "-u", str(PROJECT_DIRECTORY / script_name), *map(str, args)]
    environment = os.environ | {"TQDM_DISABLE": "", "TQDM_MININTERVAL": "1"}  # tqdm disables bars on a pipe
    with Popen(command, stdout=PIPE, stderr=STDOUT, bufsize=0, env=environment) as process:
        assert process.stdout is not None
        chunks = iter(partial(process.stdout.read, 4096), b"")  # A progress bar has no newline, so read chunks.
        try:
            for text in codecs.iterdecode(chunks, "utf-8", "replace"):
                print(text, end="", flush=True)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            print(process.stdout.read().decode(errors="replace"))
            raise
    if process.returncode:
        raise ScriptError(f"{script_name} exited with status {process.returncode}. See its output above.")


def write_archive(archive_path: Path, directory: Path, file_names: Iterable[str] | None = None) -> None:
    """Store files of `directory`, by default its top-level ones, in one tar file: Drive is slow with many files."""
    if file_names is None:
        file_names = [path.name for path in directory.iterdir() if path.is_file()]
    member_names = sorted(set(file_names) - {COMPLETION_MARKER})

    def write_tar() -> None:
        with (
            write_atomically(archive_path) as temporary_path,
            tarfile.open(temporary_path, "w", dereference=True) as tar,
        ):
            for name in member_names:
                tar.add(directory / name, name)
            tar.addfile(tarfile.TarInfo(COMPLETION_MARKER))

    retry_on_os_error(write_tar)


def restore_archive(archive_path: Path, directory: Path) -> bool:
    """Extract an archive of write_archive unless COMPLETION_MARKER exists. Return False if missing or truncated."""

    def extract_tar() -> None:
        with tarfile.open(archive_path) as tar:
            tar.extractall(directory, filter="data")

    if archive_path.exists() and not (directory / COMPLETION_MARKER).exists():
        with suppress(tarfile.TarError):
            retry_on_os_error(extract_tar)
    return (directory / COMPLETION_MARKER).exists()
