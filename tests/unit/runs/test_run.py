import json
import os
import shutil
from pathlib import Path

import pytest

from utils.errors import UserError
from utils.runs.run import SHIPPED_DIRECTORY, read_finished_run, read_run

REALTIME_DIRECTORY = SHIPPED_DIRECTORY / "realtime"


def test_shipped_model_is_recognized_by_any_path():
    Path("link").symlink_to(REALTIME_DIRECTORY)
    Path("parent").symlink_to(SHIPPED_DIRECTORY)
    for path in (
        "realtime",
        "link",
        "parent/realtime",
        "parent/default/../realtime",
        os.path.relpath(REALTIME_DIRECTORY),
    ):
        assert read_finished_run(Path(path)).description == "the shipped weights 'realtime', not a model of your own"


def test_user_run_in_directory_named_like_shipped_model_is_not_shipped(root):
    shutil.copytree(root / "tests/released/runs/adam-finished", "weights/realtime")
    assert not read_finished_run(Path("weights/realtime")).is_shipped


def test_format_1_detector_is_mtcnn():
    settings = json.loads((SHIPPED_DIRECTORY / "detector/settings.json").read_text())
    del settings["recipe"]["options"]["mtcnn"]
    Path("settings.json").write_text(json.dumps(settings | {"format": 1}))
    assert read_run(Path()).recipe.options["mtcnn"] is True


def test_newer_format_is_rejected():
    Path("settings.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="has format 99"):
        read_run(Path())
