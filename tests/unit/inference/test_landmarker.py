"""Test Landmarker with a backend that locates a white square exactly."""

from pathlib import Path

import numpy as np
import pytest

from utils.geometry import make_square_boxes
from utils.images.cropping import ScaledImage
from utils.inference.confidence import FAILURE_ERROR, compute_confidences
from utils.inference.landmarker import Landmarker, PredictionMode
from utils.recipes import RECIPES
from utils.runs.run import Run
from utils.schemes import KeypointScheme

SCHEME = KeypointScheme(4, mirror_pairs=((0, 1), (2, 3)), eyes=((0,), (1,)))
UNIT_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [-0.5, 0.5], [0.5, 0.5]])
CENTER = np.array([299.5, 299.5])
SQUARE_PX = 60
TRAINING_BOX_PX = 150  # the box in which the square has the size of the mean shape
EXPECTED_ERROR = 0.01  # as a fraction of the crop


class SquareBackend:
    def __init__(self):
        self.crop_count = 0

    def __call__(self, crops):
        self.crop_count += len(crops)
        outputs = np.full((len(crops), 4, 3), np.log(EXPECTED_ERROR))
        for output, crop in zip(outputs, crops, strict=True):
            weights = (crop[..., 0] - 128.0).clip(0) / 127
            center = [np.average(positions + 0.5, weights=weights) for positions in np.indices(weights.shape)[::-1]]
            output[:, :2] = (center + UNIT_CORNERS * weights.sum() ** 0.5) / len(crop)
        return outputs


def estimate_square_points(box_px, mode=PredictionMode.VALIDATION, error_scale=1, **settings):
    """Return the estimate for one box around the square, and the number of crops that the backend received."""
    recipe = RECIPES["realtime"].with_overrides(**settings)
    mean_shape = [0.5, 0.5 - 0.05 / recipe.span] + UNIT_CORNERS * SQUARE_PX / (recipe.span * TRAINING_BOX_PX)
    pixels = np.full((600, 600, 3), 128, np.uint8)
    pixels[270:330, 270:330] = 255
    backend = SquareBackend()
    landmarker = Landmarker(Run(Path("run"), "realtime", recipe, "", mean_shape, SCHEME), backend, error_scale)
    crop_to_image = recipe.get_crop_transforms(make_square_boxes(CENTER[None], np.array([box_px])))
    return landmarker.estimate_points([ScaledImage(pixels)], crop_to_image, mode), backend.crop_count


@pytest.mark.parametrize(("box_scale", "expected_crop_count"), [(1, 1), (0.95, 1), (0.6, 2), (1.6, 2)])
def test_face_is_cropped_again_only_if_its_box_is_outside_the_training_range(box_scale, expected_crop_count):
    estimate, crop_count = estimate_square_points(box_scale * TRAINING_BOX_PX)
    assert crop_count == expected_crop_count
    assert estimate.points[0] == pytest.approx(CENTER + SQUARE_PX * UNIT_CORNERS, abs=0.3)


@pytest.mark.parametrize(
    ("mode", "expected_crop_count"),
    [(PredictionMode.VALIDATION, 2), (PredictionMode.INPUT_BOX, 2), (PredictionMode.DETECTED, 1)],
)
def test_mirror_averaging_applies_to_input_boxes(mode, expected_crop_count):
    estimate, crop_count = estimate_square_points(TRAINING_BOX_PX, mode, mirror_average=True)
    assert crop_count == expected_crop_count
    assert estimate.points[0] == pytest.approx(CENTER + SQUARE_PX * UNIT_CORNERS, abs=0.3)


@pytest.mark.parametrize(("box_scale", "crop_scale"), [(0.85, 0.85), (1.15, 1.15), (1.3, 1)])
def test_first_crop_is_kept_if_within_training_range_of_converged_crop(box_scale, crop_scale):
    estimate, _ = estimate_square_points(box_scale * TRAINING_BOX_PX)
    assert estimate.expected_errors == pytest.approx(EXPECTED_ERROR * 1.4 * crop_scale * TRAINING_BOX_PX, rel=0.01)


def test_expected_error_is_in_pixels_of_the_image_and_scaled():
    estimate, _ = estimate_square_points(TRAINING_BOX_PX, error_scale=2)
    assert estimate.expected_errors == pytest.approx(2 * EXPECTED_ERROR * 1.4 * TRAINING_BOX_PX)


def test_confidence_is_one_half_at_the_failure_error():
    expected_errors = 80 * FAILURE_ERROR * np.array([[0.3], [1], [3]])
    assert compute_confidences(expected_errors, np.full(3, 80)) == pytest.approx([1, 0.5, 0], abs=0.01)
