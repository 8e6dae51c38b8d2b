from types import SimpleNamespace

import numpy as np
import pytest
from torch import nn

from utils.data.loading import read_training_set
from utils.recipes import RECIPES
from utils.runs.device import CPU
from utils.training import landmarks, progress
from utils.training.progress import TrainingProgress, TrainingState, sample_batches


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    for module in (progress, landmarks):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


@pytest.mark.parametrize(("minutes", "expected_seconds"), [(10, 600 - 12 - 40), (1, 51)])
def test_minutes_include_startup_and_finalization_up_to_limit(clock, minutes, expected_seconds):
    state = TrainingState(seconds=20, faces=16, startup_seconds=12, finalization_seconds=40)
    training_progress = TrainingProgress(RECIPES["kaggle"].with_overrides(minutes=minutes), state, 1000)
    while not state.is_complete:
        clock.seconds += 1
        training_progress.record_step()
    assert state.seconds == expected_seconds


def test_finalization_estimate_scales_measured_speed_to_final_size(clock, sample):
    class TimedNetwork(nn.Module):
        def forward(self, images):
            clock.seconds += 0.1 * len(images)
            return images.new_zeros(len(images), 68, 2)

    recipe = RECIPES["kaggle"].with_overrides(start_size=32, size=64, mirror_average=True, int8=False)
    cache = read_training_set([sample], recipe)
    task = landmarks.FaceTask(recipe, cache, CPU)
    task.validate(TimedNetwork(), SimpleNamespace(fraction=1e-6, state=TrainingState(faces=16)))
    # Each validation face is predicted with and without alignment, and then for the result, each time also flipped.
    crop_count = 3 * (2 + landmarks.RECROPS_PER_FACE) * cache.is_validation.sum() + 2 * len(task.subsets[0].indices)
    assert task.finalization_seconds == pytest.approx(crop_count * 0.1 * 4 + landmarks.WRITE_SECONDS)


@pytest.mark.parametrize(
    ("budget_overrides", "face_count", "expected_subset_size"),
    [({"minutes": 1}, 16, 16), ({"minutes": 1}, 320, 20), ({"epochs": 1}, 16, 24)],
)
def test_short_time_budget_validates_on_fewer_faces(
    sample, monkeypatch, budget_overrides, face_count, expected_subset_size
):
    crop_counts = []

    class CountingNetwork(nn.Module):
        def forward(self, images):
            crop_counts.append(len(images))
            return images.new_zeros(len(images), 68, 2)

    monkeypatch.setattr(landmarks, "MAX_SUBSET_SIZE", 24)
    recipe = RECIPES["part3"].with_overrides(size=32, **budget_overrides)
    task = landmarks.FaceTask(recipe, read_training_set([sample], recipe), CPU)
    task.validate(CountingNetwork(), SimpleNamespace(fraction=0.25, state=TrainingState(faces=face_count)))
    assert sum(crop_counts) == 2 * expected_subset_size


def test_each_epoch_covers_every_face_in_new_order():
    training_progress = TrainingProgress(RECIPES["part1"].with_overrides(epochs=2, batch=4), TrainingState(), 12)
    batches = []
    for spec in sample_batches(training_progress):
        batches.append(spec.indices)
        training_progress.record_step()
    first_epoch, second_epoch = np.reshape(batches, (2, 12)).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(12))
    assert first_epoch != second_epoch
