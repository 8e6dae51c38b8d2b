"""Caches and unfinished runs of the two earlier releases, with the current data_prep.py.

In tests/released/data, both releases prepared imm/ and ran TRAIN_ARGUMENTS until a SIGINT at step 5. Face 26 has a
borderline outlier, which format 2 excluded. The image of face 28 is upside down, which format 1 kept.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from utils.data.cache import read_cache
from utils.data.loading import read_training_set
from utils.recipes import RECIPES
from utils.runs.run import read_run
from utils.schemes import IMM

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released/data"
TRAIN_ARGUMENTS = ["part1", "--channels=4,4", "--hidden=8", "--size=16", "--epochs=3", "--data=data/imm", "--out=run"]


@pytest.mark.parametrize("run_name", ["format1-run", "format2-run"])
def test_unfinished_run_resumes_after_its_data_is_prepared_again(run_script, run_name):
    shutil.copytree(RELEASED_DIRECTORY / run_name, "run")
    run_script("data_prep.py", "imm", RELEASED_DIRECTORY / "imm")
    assert set(range(23, 37)) - set(read_cache(Path("data/imm")).faces.person_ids) == {28}
    assert "Resuming" in run_script("train.py", *TRAIN_ARGUMENTS).out
    assert pd.read_csv("run/epochs.csv")["epoch"].iloc[-1] == pytest.approx(3)
    assert read_run(Path("run")).result["mae_px"] < 100


@pytest.mark.parametrize("run_name", ["format1-run", "format2-run"])
def test_unfinished_run_rejects_mismatched_labels(run_script, run_failing_script, run_name):
    shutil.copytree(RELEASED_DIRECTORY / run_name, "run")
    shutil.copytree(RELEASED_DIRECTORY / "imm", "imm", ignore=shutil.ignore_patterns("30-*"))
    run_script("data_prep.py", "imm", "imm")
    assert "different data" in run_failing_script("train.py", *TRAIN_ARGUMENTS)


def test_concatenated_caches_accept_a_released_identity_for_each_part(run_script):
    run_script("data_prep.py", "imm", RELEASED_DIRECTORY / "imm")
    format1_identity, format2_identity = (
        read_run(RELEASED_DIRECTORY / run_name).data for run_name in ("format1-run", "format2-run")
    )
    cache = read_training_set([Path("data/imm")] * 2, RECIPES["part2"])
    assert cache.has_identity(f"{format1_identity}+{format2_identity}")
    assert not cache.has_identity(format1_identity)
    assert not cache.has_identity(f"{format1_identity}+")


@pytest.mark.parametrize("cache_name", ["format1", "format2"])
def test_read_cache_opens_a_released_cache(cache_name):
    """Each cache has two uniform images, of the colors (0, 100, 200) and (130, 100, 200)."""
    shutil.unpack_archive(RELEASED_DIRECTORY / "caches.tar.xz", filter="data")
    cache = read_cache(Path(cache_name))
    assert cache.scheme == IMM
    assert cache.faces.files == ["23-1f.jpg", "36-1m.jpg"]
    assert cache.faces.person_ids.tolist() == [23, 36]
    assert cache.is_validation.tolist() == [False, True]
    assert len(set(cache.image_groups)) == 2
    assert cache.image_thumbnails.shape == (2, 32, 32)
    assert [int(crop[120, 160, 0]) for crop in cache.crops] == pytest.approx([0, 130], abs=2)
