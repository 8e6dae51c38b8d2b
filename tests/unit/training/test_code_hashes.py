import runpy
from pathlib import Path

import pytest

from utils.training.code_hashes import _describe_value


@pytest.mark.parametrize(
    "source",
    [
        "CONFIG = {'beta': VALUE}\ndef loss(prediction, target):\n    return CONFIG['beta']",
        "BETA = VALUE\ndef loss(prediction, target, *, beta=BETA):\n    return beta",
        "import numpy\nBETA = numpy.float32(VALUE)\ndef loss(prediction, target):\n    return BETA",
    ],
)
def test_description_of_loss_changes_with_its_constants(source):
    def describe_loss(value):
        Path("losses.py").write_text(source.replace("VALUE", value))
        return _describe_value(runpy.run_path("losses.py")["loss"], set())

    assert describe_loss("1.5") == describe_loss("1.5")
    assert describe_loss("1.5") != describe_loss("2.5")
