"""Fixtures for all tests. Each test runs in its own temporary working directory."""

import io
import os
import runpy
import subprocess
import sys
import threading
import zipfile
from contextlib import redirect_stderr, redirect_stdout
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # This must be set before any test imports onnxruntime.
os.environ["FACEPOINTS_DEVICE"] = "cpu"  # CPU results are reproducible. `make gpu-check` tests a GPU.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


class ScriptResult(NamedTuple):
    out: str  # stdout and stderr, named as in pytest's capsys
    err: str
    error: str | int | None  # the argument of sys.exit


def run_script_in_process(script, *args):
    """Run a script in this process, so that torch is imported once for all tests."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    error = None
    argv = [str(ROOT / script), *map(str, args)]
    with patch.object(sys, "argv", argv), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except SystemExit as system_exit:
            error = system_exit.code
    return ScriptResult(stdout.getvalue(), stderr.getvalue(), error)


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def run_script():
    """run_script(script, *args) asserts success, and returns the ScriptResult."""

    def run_and_assert_success(*command):
        result = run_script_in_process(*command)
        assert not result.error, result
        return result

    return run_and_assert_success


@pytest.fixture(scope="session")
def run_failing_script():
    """run_failing_script(script, *args) asserts a user error, and returns its message."""

    def run_and_assert_error(*command):
        result = run_script_in_process(*command)
        assert isinstance(result.error, str), result
        return result.error

    return run_and_assert_error


@pytest.fixture(scope="session")
def start_script():
    """start_script(script, *args) returns a subprocess. `interpreter_arguments` precede the script's path."""

    def start_process(script, *args, interpreter_arguments=(), **options):
        command = [sys.executable, *interpreter_arguments, str(ROOT / script), *map(str, args)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)

    return start_process


@pytest.fixture(scope="session")
def sample(tmp_path_factory, run_script):
    """The directory of the synthetic sample data set."""
    directory = tmp_path_factory.mktemp("sample")
    run_script("data_prep.py", "sample", "--out", directory)
    return directory


@pytest.fixture(scope="session")
def get_trained_run(tmp_path_factory, run_script, sample):
    """get_trained_run("recipe --setting value") returns the directory of that run on the sample, trained once."""
    runs_directory = tmp_path_factory.mktemp("runs")

    def train_run_if_missing(arguments):
        run_directory = runs_directory / "-".join(arguments.replace("--", "").split())
        if not run_directory.exists():
            run_script("train.py", "--seed=0", *arguments.split(), "--data", sample, "--out", run_directory)
        return run_directory

    return train_run_if_missing


@pytest.fixture(scope="session")
def cartoon_model(get_trained_run):
    return get_trained_run("kaggle --pretrained false --size 64 --start-size 48 --epochs 4")


@pytest.fixture(scope="session")
def real_data():
    """The directory of the real data sets."""
    if "FACEPOINTS_DATA" not in os.environ:
        pytest.skip("FACEPOINTS_DATA is not set")
    return Path(os.environ["FACEPOINTS_DATA"])


@pytest.fixture(scope="session")
def astronaut():
    from skimage.data import astronaut

    return Image.fromarray(astronaut())


@pytest.fixture(scope="session")
def compute_spot_centroid():
    """compute_spot_centroid(values) returns the (x, y) centroid, in pixels, of the bright spot in a 2-D array."""

    def compute_centroid(values):
        background_level = np.median(values) + 0.15 * np.ptp(values)
        weights = np.clip(values - background_level, 0, None)
        y, x = np.indices(weights.shape)
        return np.array([(weights * x).sum(), (weights * y).sum()]) / weights.sum()

    return compute_centroid


@pytest.fixture
def server():
    """A loopback HTTP server for `content` at `url`. If `disconnect_after_bytes` is set, it disconnects once.

    It honors Range requests if `supports_range` is true, and appends each response's offset to `start_offsets`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            byte_range = self.headers.get("Range", "bytes=0-") if http_server.supports_range else "bytes=0-"
            offset = int(byte_range.removeprefix("bytes=").removesuffix("-"))
            http_server.start_offsets.append(offset)
            self.send_response(HTTPStatus.PARTIAL_CONTENT if offset else HTTPStatus.OK)
            self.send_header("Content-Length", len(http_server.content) - offset)
            self.end_headers()
            self.wfile.write(http_server.content[offset : http_server.disconnect_after_bytes])
            http_server.disconnect_after_bytes = None

        def log_message(self, *_):
            pass

    http_server = HTTPServer(("127.0.0.1", 0), Handler)
    http_server.start_offsets = []
    http_server.disconnect_after_bytes = None
    http_server.supports_range = True
    http_server.url = f"http://127.0.0.1:{http_server.server_port}/set"
    threading.Thread(target=http_server.serve_forever, kwargs={"poll_interval": 0.01}).start()
    yield http_server
    http_server.shutdown()
    http_server.server_close()


@pytest.fixture(scope="session")
def sample_zip_bytes(sample):
    """The bytes of a zip archive with the sample's iBUG and IMM files, for `server`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.write(sample / "ibug/train.xml", "ibug/labels_ibug_300W_train.xml")
        for path in [*sample.glob("ibug/images/*"), *sample.glob("imm/images/*")]:
            archive.write(path, path.relative_to(sample))
    return buffer.getvalue()
