"""A cache of the most recent ground truth.

Reading and validating labels and running the shipped models take several times as long as scoring a file, and users
score many files against the same labels. The cache is one file, which only its owner can read.
"""

import hashlib
import io
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..io.files import list_files_recursively, write_bytes
from .ground_truth import GroundTruth
from .kaggle import BASELINE_FILE, SAMPLE_FILE, TEST_FILE
from .shipped_models import WEIGHTS_DIRECTORY

SOURCE_DIRECTORY = Path(__file__).parents[1]


class CacheEntry(NamedTuple):
    ground_truth: GroundTruth
    warnings: str  # the captured stderr of read_ground_truth
    image_digest: bytes


@contextmanager
def open_ground_truth(
    labels_path: Path, test_path: Path | None, image_directory: Path | None, train_path: Path | None
) -> Iterator[GroundTruth]:
    """Yield solution.read_ground_truth(...), from the cache if no label, image, weight or source file has changed.

    On exit, cache it with the predictions that the with block has added to `shipped_predictions`.
    """
    arguments = (labels_path, test_path, image_directory, train_path)
    environment = repr((arguments, Path.cwd(), sys.version, np.__version__))
    cache_key = _hash_file_metadata(_list_dependencies(labels_path, test_path, train_path), environment)
    cached_entry = _read_cache_entry(cache_key)
    if cached_entry:
        sys.stderr.write(cached_entry.warnings)
    entry = cached_entry or _create_cache_entry(*arguments)
    prediction_count = len(entry.ground_truth.shipped_predictions)
    yield entry.ground_truth
    if not cached_entry or len(entry.ground_truth.shipped_predictions) > prediction_count:
        with suppress(OSError):  # the home directory may be read-only
            get_cache_path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_bytes(get_cache_path(), cache_key + pickle.dumps(entry))


def get_cache_path() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home, "facepoints-grading", "ground_truth.pickle")


def _create_cache_entry(
    labels_path: Path, test_path: Path | None, image_directory: Path | None, train_path: Path | None
) -> CacheEntry:
    from .solution import read_ground_truth  # imports OpenCV and every label reader

    stderr = io.StringIO()
    try:
        with redirect_stderr(stderr):
            ground_truth = read_ground_truth(labels_path, test_path, image_directory, train_path)
    finally:  # The warnings may explain an error that read_ground_truth raises.
        sys.stderr.write(stderr.getvalue())
    return CacheEntry(ground_truth, stderr.getvalue(), _hash_images(ground_truth))


def _read_cache_entry(key: bytes) -> CacheEntry | None:
    with suppress(OSError, EOFError, pickle.UnpicklingError), get_cache_path().open("rb") as stream:
        if stream.read(len(key)) == key:
            entry = pickle.load(stream)
            return entry if entry.image_digest == _hash_images(entry.ground_truth) else None
    return None


def _list_dependencies(labels_path: Path, test_path: Path | None, train_path: Path | None) -> list[Path]:
    paths = [*SOURCE_DIRECTORY.rglob("*.py"), *list_files_recursively(WEIGHTS_DIRECTORY)]
    for path in filter(None, (labels_path, test_path, train_path)):
        if path.is_dir():
            paths += list_files_recursively(path)
        elif path.suffix.lower() in (".yaml", ".yml"):  # YOLO's labels are in subdirectories of path.parent
            paths += list_files_recursively(path.parent)
        else:
            paths += [path, *(path.parent / name for name in (TEST_FILE, BASELINE_FILE, SAMPLE_FILE))]
    return paths


def _hash_images(ground_truth: GroundTruth) -> bytes:
    return _hash_file_metadata(list(ground_truth.faces.group_indices_by_image()) if ground_truth.faces else [])


def _hash_file_metadata(paths: list[Path], prefix: str = "") -> bytes:
    """Return a digest that changes when one of `paths` is created, written, replaced or deleted."""
    digest = hashlib.sha256(prefix.encode())
    for path in paths:
        with suppress(OSError):
            stat_result = path.stat()
            digest.update(
                repr((str(path), stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns)).encode()
            )
    return digest.digest()
