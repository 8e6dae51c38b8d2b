"""Installs the last commit from a git URL into a new environment. This requires a package index."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.slow

MAX_INSTALL_BYTES = 650e6
BIN_DIRECTORY = Path("env", "Scripts" if os.name == "nt" else "bin")


def run_program(program_name, *args, check=True):
    result = subprocess.run([BIN_DIRECTORY / program_name, *args], capture_output=True, text=True, timeout=900)
    assert not (check and result.returncode), result.stderr
    return result


def test_git_install_predicts_without_the_train_extra_and_trains_with_it(root, astronaut):
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True, timeout=300)
    run_program("pip", "install", f"git+{root.as_uri()}")
    installed_paths = [path for path in Path("env").rglob("*") if path.is_file() and not path.is_symlink()]
    assert sum(path.stat().st_size for path in installed_paths) < MAX_INSTALL_BYTES

    astronaut.save("me.jpg")
    run_program("facepoints", "predict", "me.jpg")
    assert len(pd.read_csv("predictions.csv")) == 1
    run_program("python", "-c", "import facepoints; assert facepoints.load_finder()('me.jpg').shape == (1, 68, 2)")
    assert "[train]" in run_program("python", "-c", "from facepoints import FaceDataset", check=False).stderr

    # Expose this environment's packages, so that pip finds torch installed and does not download gigabytes.
    site_directory = Path(sysconfig.get_path("purelib", vars={"base": "env"}))
    assert not {"models", "utils", "torch"} & {path.name for path in site_directory.iterdir()}
    (site_directory / "development.pth").write_text(sysconfig.get_path("purelib"))
    run_program("pip", "install", f"facepoints[train] @ git+{root.as_uri()}")
    for command in (
        "data_prep sample",
        "train kaggle --data data/sample --out run --pretrained false --epochs 1 --size 64",
        "predict data/sample/ibug/test.xml --model run",
        "submit",
        "report run",
    ):
        run_program("facepoints", *command.split())
    assert len(pd.read_csv("submission.csv")) == 40 * 68 * 2
    assert Path("report/index.html").is_file()
