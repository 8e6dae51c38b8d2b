"""The wheel, unpacked outside the checkout. Stub modules simulate an install without the extra [train]."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution, packages_distributions
from pathlib import Path

import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from utils.errors import TRAIN_EXTRA_MODULES

LAUNCHER_PROGRAM = "from facepoints.utils.cli import main; main()"
LIBRARY_PROGRAM = """
import numpy as np, facepoints
from PIL import Image

finder = facepoints.load_finder()
(face,) = finder.faces("face.jpg")
assert face.points.shape == (68, 2) and face.aligned(112).shape == (112, 112, 3) and abs(face.pose.roll) < 10
assert 0.5 < face.confidence <= 1
"""


@pytest.fixture(scope="module")
def wheel_directory(root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", directory / "dist", root]
    subprocess.run(command, check=True, timeout=300)
    (wheel_path,) = directory.glob("dist/*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(directory / "site-packages")
    return directory / "site-packages"


@pytest.fixture
def run_python(wheel_directory, astronaut):
    """run_python(program, *args) runs with the wheel, without TRAIN_EXTRA_MODULES, in a directory with a `utils.py`."""
    astronaut.save("face.jpg")
    for module_name in ("utils", "models"):
        Path(f"{module_name}.py").write_text("raise SystemExit('imported a module from the working directory')")
    for module_name in TRAIN_EXTRA_MODULES:
        Path(f"{module_name}.py").write_text("raise ModuleNotFoundError(name=__name__)")

    def run_program(program, *args):
        environment = os.environ | {"PYTHONPATH": str(wheel_directory)}
        command = [sys.executable, "-c", program, *args]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    return run_program


def test_wheel_contains_one_typed_package(wheel_directory):
    assert {path.name for path in wheel_directory.iterdir()} == {"facepoints", "facepoints-0.3.0.dist-info"}
    assert (wheel_directory / "facepoints/py.typed").is_file()
    assert (wheel_directory / "facepoints/weights/default/model.onnx").is_file()


def test_train_extra_modules_match_the_wheel_metadata(wheel_directory):
    (distribution,) = Distribution.discover(path=[str(wheel_directory)])
    requirements = [Requirement(line) for line in distribution.requires]
    base_names = {requirement.name for requirement in requirements if not requirement.marker}
    train_names = {requirement.name for requirement in requirements if "train" in str(requirement.marker)}
    distribution_names = packages_distributions()
    assert train_names == {canonicalize_name(distribution_names[module][0]) for module in TRAIN_EXTRA_MODULES}
    assert "onnxruntime" in base_names
    assert not base_names & train_names


def test_library_works_without_the_train_extra(run_python):
    result = run_python(LIBRARY_PROGRAM + "print(facepoints.__version__)")
    assert (result.stdout, result.stderr) == ("0.3.0\n", "")


def test_predict_works_on_an_image_and_a_video_without_the_train_extra(run_python, astronaut):
    astronaut.save("clip.gif", save_all=True, append_images=[astronaut.rotate(2)])
    result = run_python(
        LAUNCHER_PROGRAM, "predict", "face.jpg", "clip.gif", "--model", "realtime", "--draw", "drawings"
    )
    assert result.returncode == 0, result.stderr
    assert pd.read_csv("predictions.csv")["file"].tolist() == ["face.jpg", "clip.gif", "clip.gif"]


@pytest.mark.parametrize("output_name", ["a.csv", "a.json", "a.xml", "a.coco.json"])
def test_predict_works_on_an_xml_without_the_train_extra(run_python, sample, output_name):
    arguments = ["predict", sample / "ibug/test.xml", "--model", "realtime", "--out", output_name]
    result = run_python(LAUNCHER_PROGRAM, *arguments)
    assert result.returncode == 0, result.stderr
    assert "test039" in Path(output_name).read_text()


def test_submit_and_grade_work_without_torch(run_python, root, sample):
    for module_name in TRAIN_EXTRA_MODULES - {"torch"}:
        Path(f"{module_name}.py").unlink()
    for arguments in (
        ["submit", root / "tests/released/outputs/predictions.csv"],
        ["grade", root / "tests/released/outputs/submission.csv", "--labels", sample / "ibug/test_labels.xml"],
    ):
        result = run_python(LAUNCHER_PROGRAM, *arguments)
        assert result.returncode == 0, result.stderr
    assert len(pd.read_csv("grades.csv")) == 1


def test_train_error_names_the_missing_extra_without_a_traceback(run_python, sample):
    result = run_python(LAUNCHER_PROGRAM, "train", "part1", "--data", sample)
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert 'pip install ".[train]"' in message


@pytest.mark.parametrize("expression", ["facepoints.FaceDataset", "facepoints.load_finder(sys.argv[1])('face.jpg')"])
def test_library_error_names_the_missing_extra(run_python, get_trained_run, expression):
    result = run_python(f"import facepoints, sys; {expression}", get_trained_run("part1 --epochs 1"))
    assert result.stderr.count("Traceback") == 1
    assert "MissingExtraError: This requires" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("program", [LIBRARY_PROGRAM, LAUNCHER_PROGRAM], ids=["library", "script"])
def test_telemetry_is_disabled_before_onnxruntime_is_imported(run_python, monkeypatch, program):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    Path("onnxruntime.py").write_text("import os; raise SystemExit(f'{os.getenv(\"ORT_DISABLE_TELEMETRY\")=}')")
    assert run_python(program, "predict", "face.jpg").stderr.endswith("='1'\n")
