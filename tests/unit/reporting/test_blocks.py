import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from utils.recipes import RECIPES
from utils.reporting.comparison import describe_significance
from utils.reporting.media import make_morph_block
from utils.reporting.montages import GREEN, RED, draw_keypoints
from utils.reporting.page import Block, Figure, Section, get_figure_contents
from utils.reporting.records import read_logs
from utils.reporting.training_blocks import describe_schedule


@pytest.mark.parametrize(
    ("warmup", "hold", "expected"),
    [
        (0.0, 1.0, "constant"),
        (0.0, 0.3, "scaled by a linear decay to zero over the last 70% of the training"),
        (0.05, 1.0, "scaled by a linear warm-up over the first 5% of the training"),
    ],
)
def test_describe_schedule_includes_the_learning_rate(warmup, hold, expected):
    recipe = RECIPES["part1"].with_overrides(lr=0.002, warmup=warmup, hold=hold)
    assert describe_schedule(recipe) == f"The learning rate is 0.002, {expected}."


def test_significance_requires_several_seeds_and_a_difference_beyond_their_variance():
    assert describe_significance([1, 1.1, 0.9], [2, 2.2, 1.9]) == "p < 0.01"
    assert describe_significance([1, 1.5, 0.7], [1.2, 0.8, 1.6]) == "not significant"
    assert describe_significance([1], [9]) == ""


def test_exact_prediction_and_its_label_are_both_visible():
    points = np.full((68, 2), 0.5)
    tile = draw_keypoints(np.zeros((8, 8, 3), np.uint8), points, points).astype(int)
    assert (abs(tile - RED).max(-1) < 30).sum() > 20
    assert (abs(tile - GREEN).max(-1) < 30).sum() > 20


def test_log_truncated_at_any_byte_is_rejected():
    content = "step,train_loss\n1,0.25\n2,0.125\n"
    Path("epochs.csv").write_text("epoch,step\n1,2\n")
    for length in range(len(content) + 1):
        Path("steps.csv").write_text(content[:length])
        epochs, steps = read_logs(Path())
        assert (len(epochs), len(steps)) == (1, 2 if length == len(content) else 0)


def test_morph_video_also_appears_as_frames_for_print(root):
    video_figure, frame_figure = make_morph_block([root / "tests/released/outputs/morph.mp4"]).figures
    assert video_figure.name == "morph.mp4"
    assert Image.open(io.BytesIO(frame_figure.content)).size == (6 * 220 + 5 * 8, 220)


def test_figures_with_the_same_name_get_different_file_names():
    figures = [Figure("a b.png", b"first", ""), Figure("a_b.png", b"second", "")]
    section = Section("part1", "", [Block("photos", "", figures)])
    assert get_figure_contents([section]) == {"part1-a_b.png": b"first", "part1-a_b~2.png": b"second"}
