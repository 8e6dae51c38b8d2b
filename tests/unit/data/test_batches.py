from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from utils.annotations import Annotations
from utils.data.batches import BatchSpec, FaceBatches
from utils.data.cache import read_cache
from utils.data.crops import FACE_CROP, WHOLE_IMAGE_CROP
from utils.data.loading import read_training_set
from utils.data.prepare import write_cache
from utils.geometry import estimate_similarity
from utils.images.cropping import extract_crops
from utils.recipes import RECIPES
from utils.runs.device import CPU
from utils.runs.networks import PreprocessedModel

JITTER_SETTINGS = ["rotate", "zoom", "shift", "brightness", "contrast", "saturation", "tint", "occlude", "negatives"]
NO_AUGMENTATION = dict.fromkeys(JITTER_SETTINGS, 0.0) | {"mirror": False}


def get_batch(cache, recipe, indices, progress=1):
    return FaceBatches(cache, recipe, CPU)[BatchSpec(indices, np.random.default_rng(0), progress)]


@pytest.mark.parametrize("recipe_name", ["part2", "part3", "kaggle", "kaggle-large", "emtcnn"])
def test_marker_at_keypoint_matches_label_after_augmentation(recipe_name, compute_spot_centroid):
    recipe = RECIPES[recipe_name].with_overrides(mirror=True, occlude=0.0, speckle=0.0, shade=0.0, negatives=0.0)
    y, x = np.indices((480, 640))
    marker_image = 128 + 60 * np.exp(-((x - 270.4) ** 2 + (y - 200.7) ** 2) / 200)
    Image.fromarray(marker_image.round().astype(np.uint8)).save("a.png")
    points = np.full((2, 68, 2), 300.0)
    points[:, 36] = 270.4, 200.7
    box = [0, 0, 640, 480.0] if recipe.whole_image else [210, 130, 200, 210.0]
    faces = Annotations(["a.png"] * 2, np.array([box] * 2), points)
    write_cache(Path("data"), faces, np.array([False, True]), WHOLE_IMAGE_CROP if recipe.whole_image else FACE_CROP)

    images, labels = get_batch(read_cache(Path("data")), recipe, np.zeros(32, int), progress=0.5)
    is_flipped = labels[:, 45, 0] != labels[:, 0, 0]  # point 36 becomes point 45
    assert 5 < is_flipped.sum() < 27
    for image, label, is_image_flipped in zip(images, labels, is_flipped, strict=True):
        expected = label[45 if is_image_flipped else 36].numpy() * image.shape[:0:-1] - 0.5
        assert compute_spot_centroid(image[0].numpy()) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("recipe_name", ["part2", "kaggle"])
def test_training_input_without_augmentation_equals_prediction_input(sample, recipe_name):
    recipe = replace(RECIPES[recipe_name], **NO_AUGMENTATION)
    cache = read_cache(sample, recipe.dataset)
    indices = np.flatnonzero(~cache.is_validation)[:8]
    images, _ = get_batch(cache, recipe, np.arange(8))
    transforms = recipe.get_crop_transforms(cache.faces.boxes[indices])
    crops = extract_crops(cache.get_images(indices), transforms, recipe.get_crop_size())
    assert (images - PreprocessedModel(None, recipe.grey).preprocess(torch.from_numpy(crops))).abs().mean() < 0.005


@pytest.mark.parametrize(
    ("setting_name", "min_area", "max_area"),
    [("shade", 0.3, 0.7), ("occlude", 0.05, 0.12), ("paste", 0.05, 0.3), ("speckle", 0.01, 0.03)],
)
def test_augmentation_changes_expected_fraction_of_faces_and_pixels(sample, setting_name, min_area, max_area):
    recipe = RECIPES["emtcnn"].with_overrides(occlude=0.0, speckle=0.0)
    original_images, _ = get_batch(read_cache(sample), recipe, np.arange(200))
    augmented_images, _ = get_batch(read_cache(sample), recipe.with_overrides(**{setting_name: 0.5}), np.arange(200))
    is_changed = (augmented_images != original_images).flatten(1).any(1)
    assert 70 < is_changed.sum() < 130
    visible_areas = ((augmented_images - original_images).abs() > 0.02).any(1).float().mean((1, 2))
    assert min_area < visible_areas[is_changed].mean() < max_area


def test_points_of_aligned_crops_match_the_mean_shape(sample):
    recipe = replace(RECIPES["realtime"], **NO_AUGMENTATION, align=1.0)
    cache = read_cache(sample)
    _, points = get_batch(cache, recipe, np.arange(16))
    similarities = estimate_similarity(cache.get_training_shapes(recipe).mean(0), points.double().numpy())
    assert similarities == pytest.approx(np.array([np.eye(3)] * 16), abs=1e-4)


def test_negatives_have_no_labels_and_include_the_backgrounds(sample):
    recipe = replace(RECIPES["realtime"], **NO_AUGMENTATION | {"negatives": 0.5, "shade": 0.0})
    batches = FaceBatches(read_training_set([sample / "ibug", sample / "wider"], recipe), recipe, CPU)
    batches.crops[batches.background_indices] = 255
    images, points = batches[BatchSpec(np.arange(200), np.random.default_rng(0), 1)]
    is_negative = points.isnan().flatten(1).all(1)
    is_background = images.flatten(1).median(1).values > 0.499
    assert 80 < is_negative.sum() < 120
    assert not points[~is_negative].isnan().any()
    assert 40 < is_background.sum() < 80
    assert is_negative[is_background].all()
