"""The members of .zip and .gz files, read in memory and within size limits. Nothing is extracted to disk."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from ..errors import UserError
from .files import is_hidden

MAX_FILE_BYTES = 100e6
MAX_NESTED_ZIP_BYTES = 500e6
MAX_COMPRESSION_RATIO = 50  # numbers as text compress by a factor of 3 to 10
MAX_ZIP_DEPTH = 3  # nesting levels: the class archive, a student's zip, and the zipped submission
MAX_MEMBER_COUNT = 100_000
ENCRYPTED_FLAG = 0x1
CORRUPTION_ERRORS = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, ValueError, NotImplementedError)

type PathFilter = Callable[[Path], bool]


@dataclass(frozen=True)
class ArchiveMember:
    path: Path  # as if each zip were a directory: class.zip/ann.zip/submission.csv
    content: bytes | None = None  # None if the filter rejected the file, or if it has an `error`
    error: str | None = None


def list_archive_members(path: Path, path_filter: PathFilter) -> Iterator[ArchiveMember]:
    """Yield the file at `path`, or each file inside it if it is a zip. `path_filter` selects those with content."""
    if not path.is_file():
        return iter([ArchiveMember(path, error="no such file. Check the path.")])
    budget_bytes = max(MAX_FILE_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size)
    return _read_file(path, lambda: path.open("rb"), path_filter, budget_bytes, depth=0)


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _read_file(
    path: Path, open_stream: Callable[[], IO[bytes]], path_filter: PathFilter, budget_bytes: float, depth: int
) -> Iterator[ArchiveMember]:
    """Yield the members of `path`. `budget_bytes` limits the decompressed size; `depth` counts enclosing zips."""
    if not (is_zip(path) or path_filter(path)):
        yield ArchiveMember(path)
        return
    try:
        with open_stream() as stream:
            if is_zip(path):
                # A zip is read from its end, and seeking is slow in a nested zip.
                limit_bytes = min(budget_bytes, MAX_NESTED_ZIP_BYTES)
                seekable_stream = io.BytesIO(_read_limited(stream, limit_bytes)) if depth else stream
                yield from _read_zip(path, seekable_stream, path_filter, budget_bytes, depth + 1)
            else:
                is_gzip = path.suffix.lower() == ".gz"
                decompressed_stream = gzip.GzipFile(fileobj=stream, mode="rb") if is_gzip else stream
                yield ArchiveMember(path, _read_limited(decompressed_stream, min(budget_bytes, MAX_FILE_BYTES)))
    except UserError as error:
        yield ArchiveMember(path, error=str(error))
    except CORRUPTION_ERRORS:
        yield ArchiveMember(path, error="this archive is corrupt or truncated. Create or download it again.")
    except OSError as error:
        yield ArchiveMember(
            path, error=f"the file cannot be read ({error.strerror}). Check the file and its permissions."
        )


def _read_zip(
    path: Path, stream: IO[bytes], path_filter: PathFilter, budget_bytes: float, depth: int
) -> Iterator[ArchiveMember]:
    if depth > MAX_ZIP_DEPTH:
        raise UserError(f"this zip is inside {MAX_ZIP_DEPTH} other zips, which is the limit. Remove the nested zips.")
    with zipfile.ZipFile(stream) as archive:
        if len(archive.infolist()) > MAX_MEMBER_COUNT:
            raise UserError(
                f"this zip has more than {MAX_MEMBER_COUNT:,} members, which is the limit. Remove the data set from it."
            )
        entries = [
            (Path(zip_info.filename.replace("\\", "/").lstrip("/")), zip_info) for zip_info in archive.infolist()
        ]
        entries = [
            (member_path, zip_info)
            for member_path, zip_info in entries
            if not zip_info.is_dir() and not is_hidden(member_path)
        ]
        if not entries:
            raise UserError("this zip is empty. Add the submission to it.")
        total_compressed_bytes = sum(zip_info.compress_size + 1 for _, zip_info in entries)
        for member_path, zip_info in entries:
            # The budget is split by compressed size, so that one student's file cannot exhaust the others' budget.
            member_budget_bytes = budget_bytes * (zip_info.compress_size + 1) / total_compressed_bytes
            open_stream = partial(_open_member, archive, zip_info)
            yield from _read_file(path / member_path, open_stream, path_filter, member_budget_bytes, depth)


def _open_member(archive: zipfile.ZipFile, zip_info: zipfile.ZipInfo) -> IO[bytes]:
    if zip_info.flag_bits & ENCRYPTED_FLAG:
        raise UserError("the file is encrypted. Create the zip without a password.")
    # zipfile can limit the decompressed size only for these two methods.
    if zip_info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UserError("the compression method is not supported. Create the zip with Deflate, the default.")
    return archive.open(zip_info)


def _read_limited(stream: IO[bytes] | gzip.GzipFile, limit_bytes: float) -> bytes:
    content = stream.read(int(limit_bytes) + 1)
    if len(content) > limit_bytes:
        raise UserError(
            f"the file is too large: the limits are {MAX_FILE_BYTES / 1e6:.0f} MB for a file, "
            f"{MAX_NESTED_ZIP_BYTES / 1e6:.0f} MB for a nested zip, and {MAX_COMPRESSION_RATIO} times the compressed "
            "size. Submit the CSV alone."
        )
    return content
