import numpy as np
import pytest

from utils.geometry import TO_COMPLEX
from utils.images.cropping import ScaledImage
from utils.inference.ensemble import Prediction
from utils.inference.track_matching import TrackMatcher
from utils.inference.tracking import MotionState
from utils.runs.run import load_mean_shape_3d

SHAPE = 100 * load_mean_shape_3d()[:, :2]
BOX = np.array([0, 0, 200, 200.0])


def smooth_measurements(measurements):
    motion = MotionState(measurements[0] @ TO_COMPLEX)
    smoothed_points = []
    for points in measurements:
        motion = motion.update(Prediction(points, BOX))
        smoothed_points.append(motion.points)
    return np.array(smoothed_points)


def test_jitter_of_stationary_face_is_reduced_fivefold():
    measurements = SHAPE + np.random.default_rng(0).normal(0, 0.3, (100, 68, 2))
    input_jitter, output_jitter = (
        abs(np.diff(points, axis=0)).mean() for points in (measurements @ TO_COMPLEX, smooth_measurements(measurements))
    )
    assert output_jitter < input_jitter / 5


def test_face_at_constant_velocity_is_tracked_without_lag():
    measurements = SHAPE + np.arange(40)[:, None, None] * [3, 1]
    assert abs(smooth_measurements(measurements)[-1] - measurements[-1] @ TO_COMPLEX).max() < 0.1


def test_blink_is_tracked_within_one_frame():
    measurements = np.array([SHAPE] * 10)
    measurements[-1, [37, 38, 43, 44], 1] += 10
    assert abs(smooth_measurements(measurements)[-1] - measurements[-1] @ TO_COMPLEX)[37] < 1


@pytest.mark.parametrize("reappearance_x", [500, 190], ids=["keeps moving", "returns"])
def test_single_moving_face_keeps_its_track_id_after_an_occlusion(reappearance_x):
    image = ScaledImage(np.zeros((100, 800, 3), np.uint8))
    matcher = TrackMatcher()
    for x in range(0, 200, 10):
        matcher.assign_ids(image, np.array([[x, 0, 100, 100.0]]))
    for _ in range(30):
        matcher.assign_ids(image, np.zeros((0, 4)))
    assert matcher.assign_ids(image, np.array([[reappearance_x, 0, 100, 100.0]])) == [0]
