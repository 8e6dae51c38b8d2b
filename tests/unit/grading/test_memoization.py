from pathlib import Path

import pytest

from utils.errors import UserError, warn
from utils.grading.memoization import open_ground_truth


def test_warnings_are_printed_before_read_error_propagates(monkeypatch, tmp_path, capsys):
    def warn_then_raise(*paths):
        warn("1 of 40 faces have invalid labels")
        raise UserError("train.xml has 58 points per face")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("utils.grading.solution.read_ground_truth", warn_then_raise)
    with pytest.raises(UserError, match="58 points"), open_ground_truth(Path("labels.xml"), None, None, None):
        pass
    assert capsys.readouterr().err == "1 of 40 faces have invalid labels\n"
