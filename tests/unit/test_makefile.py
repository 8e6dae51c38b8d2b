"""The Makefile's selection of a Python interpreter. The interpreters are stub scripts, so nothing is installed."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the Makefile requires a POSIX shell")

# For `-m venv`, the stub copies itself into .venv. For `-m pip`, it prints its version and its arguments.
PYTHON_STUB = """#!/bin/sh
case "$1 $2" in
  "-m venv") mkdir -p .venv/bin; cp "$0" .venv/bin/python; cp "$0" .venv/bin/pip;;
  "-m pip") echo "pip of {version}: $*";;
  *) echo {version};;
esac
"""


@pytest.fixture(autouse=True)
def _copy_makefile(root):
    for file_name in ("Makefile", ".python-version"):
        shutil.copy(root / file_name, file_name)
    Path("bin").mkdir()
    for program in ("make", "cat", "mkdir", "cp"):
        Path("bin", program).symlink_to(shutil.which(program))


def write_executable(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)
    Path(path).chmod(0o755)


def write_python_stub(path, version):
    write_executable(path, PYTHON_STUB.format(version=version))


def run_make_install(**environment_variables):
    environment = {"PATH": str(Path("bin").resolve()), **environment_variables}
    return subprocess.run(["make", "install"], env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("existing_version", [None, "3.13", "3.15"])
def test_venv_uses_the_pinned_version_regardless_of_python3(existing_version):
    write_python_stub("bin/python3", "3.15")
    write_python_stub("bin/python3.14", "3.14")
    if existing_version:
        write_python_stub(".venv/bin/python", existing_version)
        write_python_stub(".venv/bin/pip", existing_version)
    assert "pip of 3.14: -m pip install --quiet -r requirements.txt" in run_make_install().stdout
    assert "Creating" not in run_make_install().stdout


def test_uv_is_used_if_the_pinned_version_is_not_on_the_path():
    write_python_stub("bin/python3", "3.15")
    write_python_stub("downloads/3.14", "3.14")
    write_executable("bin/uv", '#!/bin/sh\nwhile [ "$1" != --python ]; do shift; done; downloads/$2 -m venv')
    assert "pip of 3.14" in run_make_install().stdout


def test_missing_python_error_names_the_version_to_install():
    write_python_stub("bin/python3", "3.15")
    result = run_make_install()
    assert result.returncode != 0
    assert "Install Python 3.14" in result.stderr
    assert not Path(".venv").exists()


@pytest.mark.parametrize("version", ["3.12", "3.15"])
def test_active_environment_of_an_unsupported_version_is_rejected(version):
    write_python_stub("bin/python", version)
    result = run_make_install(VIRTUAL_ENV="env")
    assert result.returncode != 0
    assert f"has Python {version}" in result.stderr
    assert "Install Python 3.14" in result.stderr
    assert "pip of" not in result.stdout


def test_colab_uses_its_preinstalled_python():
    write_python_stub("bin/python", "3.13")
    write_python_stub("bin/python3.14", "3.14")
    result = run_make_install(COLAB_RELEASE_TAG="release")
    assert "pip of 3.13: -m pip install --quiet -r requirements-colab.txt" in result.stdout
    assert not Path(".venv").exists()
