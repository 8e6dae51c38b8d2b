"""Run the notebook's cells with a directory for Drive and a mock of google.colab. Colab itself is not tested."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from zipfile import ZipFile

import lxml.html
import pandas as pd
import pytest
from PIL import ImageOps

pytestmark = pytest.mark.slow

CHECKPOINT_TIMEOUT_SECONDS = 600
COLAB_MOCK = """
import shutil, sys, types
from unittest.mock import Mock

pending_uploads = {upload_paths!r}
def upload():
    return {{shutil.copy(pending_uploads.pop(0), "."): b""}}
mock_drive = Mock(mount=lambda path: print("Mounted Drive"))
sys.modules["google.colab"] = types.SimpleNamespace(drive=mock_drive, files=Mock(upload=upload))
"""


@pytest.fixture
def project_zip(root):
    with ZipFile("project.zip", "w") as archive:
        for pattern in (
            "*.py",
            "requirements.txt",
            "requirements-inference.txt",
            "utils/**/*",
            "models/**/*",
            "weights/**/*",
        ):
            for path in root.glob(pattern):
                archive.write(path, "facepoints-main" / path.relative_to(root))
        # Omit Colab's upper version bounds, which this environment need not satisfy.
        archive.writestr("facepoints-main/requirements-colab.txt", "-r requirements.txt")
    return Path("project.zip").resolve()


def start_notebook(root, parameters, upload_paths, cell_count=None):
    """Start "Run all" on an empty local disk, with minimal training budgets."""
    local_directory = Path("local").resolve()
    shutil.rmtree(local_directory, ignore_errors=True)
    local_directory.mkdir()
    parameters = parameters | {"LOCAL_DIRECTORY": str(local_directory), "DRIVE_DIRECTORY": str(Path("drive").resolve())}
    notebook = json.loads((root / "colab.ipynb").read_text())
    form_cell, *cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"][
        :cell_count
    ]
    mock_source = COLAB_MOCK.format(upload_paths=list(map(str, upload_paths)))
    program = "\n".join([mock_source, form_cell, f"globals().update({parameters!r})", *cells])
    program = re.sub(r"epochs=\d+", "epochs=1", program)
    program = program.replace("minutes=10", "minutes=0.2, size=48, start_size=0, pretrained=False")
    # After seconds of training on synthetic faces, the run's confidence on a real image is too low for morph.py.
    program = program.replace('part3_run.directory, "--out", "morph.mp4"', '"default", "--out", "morph.mp4"')
    return subprocess.Popen(
        [sys.executable, "-u", "-c", program],
        cwd=local_directory,
        env=os.environ | {"PIP_NO_INDEX": "1", "PIP_DRY_RUN": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def test_run_all_resumes_after_a_runtime_disconnect_and_completes_the_project(
    root, project_zip, sample, server, sample_zip_bytes, astronaut
):
    drive_directory = Path("drive")
    server.content = sample_zip_bytes
    parameters = {"AUTHOR": "Ada", "IBUG_OPTIONS": ["--url", server.url], "IMM_OPTIONS": ["--url", server.url]}
    interrupted_process = start_notebook(root, parameters, [project_zip, sample / "ibug/test.xml"])
    deadline = time.monotonic() + CHECKPOINT_TIMEOUT_SECONDS
    try:
        # state-0.bin is written second, so state-1.bin is complete when it exists.
        while not list(drive_directory.glob("runs/kaggle*/state-0.bin")):
            assert interrupted_process.poll() is None, interrupted_process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        if interrupted_process.poll() is None:
            os.killpg(interrupted_process.pid, signal.SIGKILL)
    assert interrupted_process.communicate()[0].startswith("Upload the project's zip file")
    (drive_directory / "photos").mkdir()
    astronaut.save(drive_directory / "photos/me.jpg")
    ImageOps.mirror(astronaut).save(drive_directory / "photos/mirrored.jpg")

    resumed_process = start_notebook(root, parameters | {"PROJECT": str(project_zip)}, [])
    output = resumed_process.communicate(timeout=900)[0]
    assert resumed_process.returncode == 0, output
    assert "Resuming" in output
    assert len(server.start_offsets) == 2  # IMM and iBUG are each downloaded once.
    assert len(list(drive_directory.glob("runs/*/settings.json"))) == 6
    assert [len(pd.read_csv(drive_directory / name)) for name in ("submission.csv", "submission-part4.csv")] == [
        40 * 136
    ] * 2
    page = lxml.html.parse(drive_directory / "report/index.html").getroot()
    assert page.xpath("//section/@id") == ["overview", "part1", "part2", "part3", "part4", "extras"]
    assert "conv 5×5, 1 → 16; ReLU; max pool 2×2" in page.xpath("string(//*[@id='part1'])")
    assert "me.jpg" in page.xpath("string(//*[@id='part4'])")


@pytest.mark.parametrize("source_kind", ["git", "zip_url"])
def test_project_is_installed_from_a_url(root, project_zip, server, source_kind):
    server.content = project_zip.read_bytes()
    url = f"{server.url}.zip"
    if source_kind == "git":
        shutil.unpack_archive(project_zip)
        git_command = ["git", "-C", "facepoints-main", "-c", "user.name=Test", "-c", "user.email=test@example.org"]
        for arguments in (["init"], ["add", "facepoints.py", "requirements*"], ["commit", "-m", "Add the project"]):
            subprocess.run([*git_command, *arguments], check=True, capture_output=True, timeout=60)
        url = Path("facepoints-main").resolve().as_uri()
    process = start_notebook(root, {"PROJECT": url}, [], cell_count=2)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    assert Path("local/facepoints-code/facepoints.py").read_text() == (root / "facepoints.py").read_text()
