import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.transform import SimilarityTransform

from utils.geometry import (
    HORIZONTAL_FLIP,
    compute_iou,
    estimate_similarity,
    get_crop_transforms,
    make_jitter_transforms,
    transform_points,
    transform_to_crop,
)
from utils.images.cropping import PADDING_VALUE, ScaledImage, extract_crops
from utils.recipes import RECIPES
from utils.schemes import SCHEMES


def test_whole_image_crop_equals_image_and_flipped_crop_equals_its_mirror():
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    crop_transforms = get_crop_transforms(np.array([[0, 0, 40, 30.0]]))
    assert np.array_equal(extract_crops([ScaledImage(pixels)], crop_transforms, (40, 30))[0], pixels)
    assert np.array_equal(
        extract_crops([ScaledImage(pixels)], crop_transforms @ HORIZONTAL_FLIP, (40, 30))[0], pixels[:, ::-1]
    )


def test_crop_outside_image_is_padded_and_box_is_not_clipped():
    crop = extract_crops(
        [ScaledImage(np.zeros((10, 10, 3), np.uint8))], get_crop_transforms(np.array([[-5, 0, 10, 10.0]])), (10, 10)
    )[0]
    assert (crop[:, :5] == PADDING_VALUE).all()
    assert (crop[:, 5:] == 0).all()


@pytest.mark.parametrize("box_size_px", [130, 200, 310, 380])
def test_downscaling_fine_stripes_does_not_alias(box_size_px):
    stripes = np.zeros((400, 400, 3), np.uint8)
    stripes[:, ::2] = 255
    crop = extract_crops(
        [ScaledImage(stripes)], get_crop_transforms(np.array([[5.3, 5, box_size_px, box_size_px]])), (64, 64)
    )
    assert crop.std() < 45  # with one bilinear sample per pixel, it is 73


@given(st.floats(-180, 180), st.floats(0.1, 50), st.floats(-500, 500))
def test_estimate_similarity_recovers_scikit_image_transform(degrees, scale, shift):
    source_points = np.random.default_rng(0).random((20, 2))
    expected_transform = SimilarityTransform(rotation=np.radians(degrees), scale=scale, translation=(shift, 7))
    assert estimate_similarity(source_points, expected_transform(source_points)) == pytest.approx(
        expected_transform.params, abs=1e-8
    )


@given(st.floats(-180, 180))
def test_rotation_in_non_square_crop_does_not_shear(degrees):
    crop_to_image = get_crop_transforms(np.array([0, 0, 640, 480.0])) @ make_jitter_transforms(
        np.array(degrees), np.array(1.0), np.zeros(2), 4 / 3
    )
    triangle = np.array([[100, 100], [130, 100], [130, 140.0]])
    crop_points = transform_to_crop(crop_to_image, triangle) * [640, 480]
    assert np.linalg.norm(crop_points - np.roll(crop_points, 1, 0), axis=1) == pytest.approx([50, 30, 40])
    assert transform_points(crop_to_image, np.array([[0.5, 0.5]]))[0] == pytest.approx([319.5, 239.5])


def test_get_boxes_inverts_get_crop_transforms():
    boxes = np.array([[-3, 20, 80, 80.0]])
    assert RECIPES["kaggle"].get_boxes(RECIPES["kaggle"].get_crop_transforms(boxes)) == pytest.approx(boxes)


def test_compute_iou_matches_known_overlaps():
    box = np.array([0, 0, 10, 10.0])
    other_boxes = np.array([[5, 0, 10, 10.0], [2, 2, 2, 2], [20, 20, 5, 5]])
    assert compute_iou(box, other_boxes) == pytest.approx([1 / 3, 0.04, 0])
    assert compute_iou(box, other_boxes, divide_by_min_area=True) == pytest.approx([0.5, 1, 0])


@pytest.mark.parametrize("scheme", SCHEMES.values())
def test_double_flip_is_identity_and_outlines_cover_every_point(scheme):
    assert scheme.flip_indices[scheme.flip_indices].tolist() == list(range(scheme.count))
    assert {point for outline in scheme.outlines for point in outline} == set(range(scheme.count))
