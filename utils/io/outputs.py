"""Output files at user-specified paths, written without overwriting the user's own files.

A manifest in each output directory lists the checksum and the name of every file that facepoints wrote there. A file
is replaced only if the manifest lists that pair, or with --overwrite.

    check_outputs([output_path], input_paths)  # before the computation, so that an invalid path fails early
    ...
    with open_output(output_path) as temporary_path:
        write_rows(temporary_path, header, rows)
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import UserError
from .files import is_device, write_atomically

MANIFEST_FILE = ".facepoints-written"  # in the format of sha256sum: checksum, two spaces, file name

_is_overwrite_allowed = False  # process-wide, since worker threads write outputs too


@contextmanager
def allow_overwrite(is_allowed: bool = True) -> Iterator[None]:
    """Enable --overwrite in the block if `is_allowed`. Inputs, directories and read-only files stay protected."""
    global _is_overwrite_allowed
    was_allowed = _is_overwrite_allowed
    _is_overwrite_allowed = is_allowed
    try:
        yield
    finally:
        _is_overwrite_allowed = was_allowed


def is_overwrite_allowed() -> bool:
    return _is_overwrite_allowed


def check_outputs(paths: Iterable[Path], inputs: Iterable[Path] = ()) -> None:
    """Raise a UserError if one of `paths` is not writable, is one of `inputs`, or may not be replaced."""
    paths = [path for path in paths if not is_device(path)]
    for directory in {_resolve_symlink(path).parent for path in paths}:
        check_writable(directory)
    existing_paths = [path for path in paths if path.exists()]
    if not existing_paths:
        return
    input_ids = {_get_file_id(path) for path in inputs if path.exists()}
    for path in existing_paths:
        if _get_file_id(path) in input_ids:
            raise UserError(f"{path} is an input of this command, and would be lost. Choose another output.")
        _check_replaceable(path)


def check_writable(directory: Path) -> None:
    """Raise a UserError if `directory` can be neither created nor written to. This does not create it."""
    existing_ancestor = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not existing_ancestor.is_dir():
        raise UserError(
            f"{existing_ancestor} is not a directory, so nothing can be written into it. Choose another output."
        )
    try:
        tempfile.TemporaryFile(dir=existing_ancestor).close()  # os.access does not detect a read-only Drive
    except OSError as error:
        raise UserError(f"{directory} is not writable ({error.strerror}). Choose another output.") from None


@contextmanager
def open_output(path: Path) -> Iterator[Path]:
    """Like write_atomically, but check that `path` may be replaced, and add it to the manifest.

    If `path` is a symbolic link, its target is written and the link is preserved.
    """
    if is_device(path):
        yield path
        return
    target_path = _resolve_symlink(path)
    with write_atomically(target_path, path.suffix) as temporary_path:
        yield temporary_path
        checksum = _compute_checksum(temporary_path)
        is_unchanged = target_path.is_file() and _compute_checksum(target_path) == checksum
        if target_path.exists() and not is_unchanged:
            _check_replaceable(path)  # Check again: the user may have edited the file during the computation.
        # Append before the rename, so that neither SIGKILL nor a concurrent process leaves an output unlisted.
        if not (is_unchanged and _is_in_manifest(target_path, checksum)):
            with target_path.with_name(MANIFEST_FILE).open("ab") as manifest_stream:
                manifest_stream.write(_format_manifest_line(target_path, checksum))


def write_output(path: Path, content: bytes) -> None:
    with open_output(path) as temporary_path:
        temporary_path.write_bytes(content)


def is_unmodified_output(path: Path) -> bool:
    """Return True if the manifest lists the name of `path` with its current checksum."""
    target_path = _resolve_symlink(path)
    return target_path.is_file() and _is_in_manifest(target_path, _compute_checksum(target_path))


def _check_replaceable(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a directory. Pass the name of a file to write.")
    if not os.access(path, os.W_OK):
        raise UserError(f"{path} is read-only. Choose another output, or change its permissions.")
    if _is_overwrite_allowed or path.stat().st_size == 0 or is_unmodified_output(path):
        return
    if _is_in_manifest(_resolve_symlink(path), checksum=""):
        reason = "was changed since facepoints wrote it"
    else:
        reason = "is not listed as an output of facepoints"
    raise UserError(f"{path} {reason}, and would be lost. Choose another output, or pass --overwrite to replace it.")


def _is_in_manifest(path: Path, checksum: str) -> bool:
    """Return True if the manifest lists `path` with `checksum`. An empty `checksum` matches any."""
    manifest_path = path.with_name(MANIFEST_FILE)
    return manifest_path.is_file() and _format_manifest_line(path, checksum) in manifest_path.read_bytes()


def _format_manifest_line(path: Path, checksum: str) -> bytes:
    return os.fsencode(f"{checksum}  {path.name}\n")


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _resolve_symlink(path: Path) -> Path:
    return path.resolve() if path.is_symlink() else path


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return an identifier that all names of one file share: links, and case variants on a case-insensitive disk."""
    stat_result = path.stat()
    return stat_result.st_dev, stat_result.st_ino
