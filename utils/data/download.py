"""Download and extract a data set. An interrupted download resumes."""

import hashlib
import shutil
import ssl
import tarfile
import zipfile
import zlib
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import certifi
from filelock import FileLock
from tqdm import tqdm

from ..errors import UserError, format_list
from ..io.files import get_lock_path, make_temporary_path, remove_stale_temporary_files

URLS = {
    "ibug": [
        "https://people.eecs.berkeley.edu/~zhecao/ibug_300W_large_face_landmark_dataset.zip",
        "http://dlib.net/files/data/ibug_300W_large_face_landmark_dataset.tar.gz",
    ],
    "imm": [
        "https://web.archive.org/web/20210305094647/http://www2.imm.dtu.dk/~aam/datasets/imm_face_db.tar.gz",
        "http://www.imm.dtu.dk/~aam/datasets/imm_face_db.tar.gz",
    ],
}
TIMEOUT_SECONDS = 60


def download_archive(urls: list[str], directory: Path) -> Path:
    """Download the first available archive of `urls`, and extract it into `directory`, which is created atomically."""
    error_messages = []
    with FileLock(get_lock_path(directory, "download")):
        for url in urls:
            if directory.is_dir():
                break
            url_hash = hashlib.sha256(url.encode()).hexdigest()[:8]
            archive_path = directory.with_name(f"{directory.name}-{url_hash}.part")
            try:
                _fetch_file(url, archive_path)
                _extract_archive(archive_path, directory)
            except (OSError, HTTPException, ValueError) as error:
                error_messages.append(f"{url}: {error}")
    if not directory.is_dir():
        raise UserError(
            f"The download into {directory.parent} failed:{format_list(error_messages)}\n"
            "Run the same command to resume it, or download the data manually and pass its path."
        )
    return directory


def _fetch_file(url: str, path: Path) -> None:
    """Append to `path` the remaining bytes of `url`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    byte_offset = path.stat().st_size if path.exists() else 0
    try:
        request = Request(url, headers={"Range": f"bytes={byte_offset}-"} if byte_offset else {})
        response = urlopen(request, timeout=TIMEOUT_SECONDS, context=_create_ssl_context())
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # the file is already complete
            return
        raise
    with response:
        if response.headers.get_content_type() == "text/html":
            raise ValueError("the response is a web page (Content-Type text/html), not an archive")
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            byte_offset = 0
        total_size = byte_offset + int(response.headers.get("Content-Length", 0))
        with (
            path.open("ab" if byte_offset else "wb") as file,
            tqdm.wrapattr(
                file, "write", initial=byte_offset, total=total_size, desc="Downloading", disable=None
            ) as writer,
        ):
            shutil.copyfileobj(response, writer)
    if path.stat().st_size < total_size:
        raise ConnectionError(f"the connection closed after {path.stat().st_size:,} of {total_size:,} bytes")


def _create_ssl_context() -> ssl.SSLContext:
    """Trust the system's certificates, which a proxy may need, and certifi's: python.org's macOS build has none."""
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return context


def _extract_archive(archive_path: Path, directory: Path) -> None:
    remove_stale_temporary_files(directory.parent.absolute())
    temporary_path = make_temporary_path(directory)
    print(f"Extracting into {directory}")
    try:
        if zipfile.is_zipfile(archive_path):
            shutil.unpack_archive(archive_path, temporary_path, "zip")  # skips members outside the directory
        else:
            shutil.unpack_archive(archive_path, temporary_path, "tar", filter="data")  # raises for such members
        temporary_path.rename(directory)
    except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError):
        archive_path.unlink()
        raise ValueError("the response is not a valid archive, and may be a web page") from None
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
    archive_path.unlink()
