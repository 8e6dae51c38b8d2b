"""Atomic writes, reads with a size limit, and directory listings."""

import hashlib
import json
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import UserError

SYSTEM_DIRECTORIES = {"__MACOSX", "lost+found", "System Volume Information", "$RECYCLE.BIN"}
TEMPORARY_PREFIX = ".draft-"
TEMPORARY_NAME_PATTERN = re.compile(re.escape(TEMPORARY_PREFIX) + r"(?P<pid>\d{1,7})-[0-9a-f]{8}(\.[^.]*)?")
RETRY_DELAYS_SECONDS = (1, 3, 9)
WINDOWS_ENCODINGS = ["utf_16", "cp1252"]  # as Excel, Notepad and PowerShell save text
MAX_JSON_SIZE_MB = 50
SORT_KEY_DIGIT_COUNT = 30


def make_temporary_path(path: Path) -> Path:
    """Return a unique hidden path in the directory of `path`. It keeps the suffix, by which writers select a format."""
    return path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}-{secrets.token_hex(4)}{path.suffix}")


@cache  # Run once per directory, since a command may write thousands of files into one
def remove_stale_temporary_files(directory: Path) -> None:
    """Remove the temporary files and subdirectories that terminated processes left in `directory`."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        match = TEMPORARY_NAME_PATTERN.fullmatch(path.name)
        if match and not _is_process_running(int(match["pid"])):
            with suppress(OSError):  # a different process may be removing it concurrently
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()


def _is_process_running(pid: int) -> bool:
    import psutil  # os.kill(pid, 0) is not a query on Windows

    return bool(psutil.pid_exists(pid))


def is_device(path: Path) -> bool:
    """Return True if `path` is a device or a pipe, such as /dev/stdout, which is written to and never replaced."""
    if not path.exists() or path.is_dir():
        return False
    return not path.is_file() or str(path.parent) in ("/dev", "/dev/fd")  # /dev/stdout may be redirected to a file


@contextmanager
def write_atomically(path: Path, suffix: str | None = None) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds. Nested calls share one temporary file.

    Use this inside run and cache directories. For a user-specified path, use outputs.open_output.
    """
    if is_device(path) or TEMPORARY_NAME_PATTERN.fullmatch(path.name):
        yield path
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_temporary_files(path.parent.absolute())
    temporary_path = make_temporary_path(path if suffix is None else path.with_suffix(suffix))
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:  # messages name `path`, not the temporary path
        if error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    except UserError as error:
        error.args = (str(error).replace(str(temporary_path), str(path)),)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def get_lock_path(directory: Path, purpose: str) -> Path:
    """Return the path for a FileLock on `directory`. It is on the local disk, since Drive may not support locks."""
    digest = hashlib.sha256(bytes(directory.resolve())).hexdigest()[:16]
    return Path(tempfile.gettempdir(), f"facepoints-{digest}-{purpose}.lock")


def retry_on_os_error(function: Callable[[], object]) -> None:
    """Call `function`, and retry on OSError after each of RETRY_DELAYS_SECONDS: Drive has transient I/O errors."""
    for delay_seconds in RETRY_DELAYS_SECONDS:
        try:
            function()
            return
        except OSError:
            time.sleep(delay_seconds)
    function()


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    text = json.dumps(content, indent=indent, ensure_ascii=False) + "\n"
    write_bytes(path, text.encode(errors="backslashreplace"))  # a file name need not be valid UTF-8


def check_file_size(path: Path, limit_mb: int) -> None:
    """Raise a UserError unless `path` is a file of at most `limit_mb` megabytes."""
    if not path.is_file():
        reason = "this is a directory, not a file" if path.is_dir() else "no such file"
        raise UserError(f"{path}: {reason}. Check the path.")
    size_mb = path.stat().st_size / 1e6
    if size_mb > limit_mb:
        raise UserError(
            f"{path}: {size_mb:,.0f} MB is over the limit of {limit_mb} MB for this file type. Use a smaller file."
        )


def decode_text(content: bytes, path: Path) -> str:
    """Return `content` decoded from UTF-8 or one of WINDOWS_ENCODINGS. `path` is for the error message."""
    # UTF-8 is tried first, since detection can mistake a short UTF-8 text for Windows-1252.
    with suppress(UnicodeDecodeError):
        return content.decode("utf-8-sig")
    import charset_normalizer

    charset_match = charset_normalizer.from_bytes(content, cp_isolation=WINDOWS_ENCODINGS).best()
    if charset_match is None:
        raise UserError(f"{path}: this is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return str(charset_match)


def read_text(path: Path, limit_mb: int) -> str:
    """Return the decoded content of `path`, with every line ending converted to LF."""
    check_file_size(path, limit_mb)
    return decode_text(path.read_bytes(), path).replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, MAX_JSON_SIZE_MB))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}: this JSON file is corrupt ({error.msg}). Restore it from a copy."
        ) from None


def find_file(directory: Path, name: str) -> Path:
    """Return the first file named `name` in `directory` or its subdirectories."""
    matching_paths = sorted(directory.rglob(name))
    if not matching_paths:
        raise UserError(
            f"{directory}: there is no {name} in this directory tree. Pass the complete, extracted data set."
        )
    return matching_paths[0]


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda match: match[0].zfill(SORT_KEY_DIGIT_COUNT), name)


def is_hidden(path: Path) -> bool:
    """Return True if a component of the relative `path` starts with a dot or is in SYSTEM_DIRECTORIES."""
    return any(part.startswith(".") or part in SYSTEM_DIRECTORIES for part in path.parts)


def list_files_recursively(directory: Path) -> list[Path]:
    """Return the sorted paths of non-hidden files under `directory`. Each directory symlink is followed once."""
    paths = []
    visited_roots = {directory.resolve()}
    for parent, directory_names, file_names in os.walk(directory, onerror=_raise_listing_error, followlinks=True):
        paths += [Path(parent, name) for name in file_names if not is_hidden(Path(name))]
        for name in sorted(directory_names):
            subdirectory = Path(parent, name)
            if is_hidden(Path(name)):
                directory_names.remove(name)
            elif subdirectory.is_symlink():
                target_directory = subdirectory.resolve()
                if any(
                    target_directory.is_relative_to(root) or root.is_relative_to(target_directory)
                    for root in visited_roots
                ):
                    directory_names.remove(name)
                else:
                    visited_roots.add(target_directory)
    return sorted(paths)


def _raise_listing_error(error: OSError) -> None:
    raise UserError(
        f"{error.filename}: this directory cannot be read ({error.strerror}). Change its permissions, or move it."
    )
