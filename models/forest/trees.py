"""Decision trees as flat arrays, grown and traversed by functions that numba compiles.

A *test* compares the means of two rectangles of one channel inside a patch. It is stored as the eight offsets of
their corners in the integral image, the reciprocals of the two areas, and a threshold.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

PATCH_SIZE = 20
SHAPE_MARGIN = 0.06  # margin of the patch sampling region around the mean shape, as a fraction of the crop
MAX_RECTANGLE_SIZE = 15  # a rectangle's sum then fits 16 bits, so overflow in the integral image cancels out
MIN_SPLIT_PATCH_COUNT = 8  # a node with fewer patches becomes a leaf
MIN_LEAF_PATCH_COUNT = 3
SPLIT_SAMPLE_COUNT = 256  # a node selects its test on at most this many patches, plus 1 in SPLIT_SAMPLE_STRIDE
SPLIT_SAMPLE_STRIDE = 32
GRAY_TEST_PROBABILITY = 0.25  # gray is the only smooth channel, so it is tested more often
THRESHOLD_JITTER = 0.6  # interpolation weight from a test's mean value to its value on one patch


def compile_function(function: Callable, inline: Literal["never", "always"] = "never") -> Any:
    # numba's disk cache is keyed by this name, and imports the module that wrote it. That can be models.forest or
    # facepoints.models.forest, so each needs its own key.
    function.__qualname__ = f"{function.__module__}.{function.__name__}"
    return njit(function, cache=True, nogil=True, fastmath=True, inline=inline)


class Tree(NamedTuple):
    """The field names are keys in forest.safetensors."""

    corners: NDArray[np.uint16]  # (nodes, 8)
    numbers: NDArray[np.float32]  # (nodes, 3): the two reciprocal areas and the threshold
    child: NDArray[np.int32]  # the index of the left child, which the right child follows; 0 in a leaf


@compile_function
def fill_integral_image(image: NDArray[np.uint8], integral: NDArray[np.uint16]) -> None:
    """Fill the (H + 1, W + 1, C) `integral` with the sums above and left of each pixel, modulo 65,536."""
    height, width, channel_count = image.shape
    integral[0] = 0
    integral[:, 0] = 0
    for y in range(height):
        pixels = image[y].ravel()
        previous_row = integral[y].ravel()
        row = integral[y + 1].ravel()
        for i in range(width * channel_count):
            row[i + channel_count] = row[i] + pixels[i]
        for i in range(len(row)):
            row[i] += previous_row[i]


@partial(compile_function, inline="always")
def _sum_rectangle(
    flat_integrals: NDArray, origin: np.uint64, corners: NDArray, test_index: int, first_corner: int
) -> np.float32:
    """Return the pixel sum of one rectangle. `origin` is unsigned, so that numba omits its sign check."""
    top_left = flat_integrals[origin + corners[test_index, first_corner]]
    top_right = flat_integrals[origin + corners[test_index, first_corner + 1]]
    bottom_left = flat_integrals[origin + corners[test_index, first_corner + 2]]
    bottom_right = flat_integrals[origin + corners[test_index, first_corner + 3]]
    return np.float32(np.uint16(top_left - top_right - bottom_left + bottom_right))


@partial(compile_function, inline="always")
def _evaluate_test(
    flat_integrals: NDArray, origin: np.uint64, corners: NDArray, numbers: NDArray, test_index: int
) -> np.float32:
    """Return the difference between the means of the two rectangles of test `test_index`."""
    first_sum = _sum_rectangle(flat_integrals, origin, corners, test_index, 0)
    second_sum = _sum_rectangle(flat_integrals, origin, corners, test_index, 4)
    return np.float32(first_sum * numbers[test_index, 0] - second_sum * numbers[test_index, 1])


@compile_function
def find_leaves(
    flat_integrals: NDArray, origins: NDArray, corners: NDArray, numbers: NDArray, child: NDArray
) -> NDArray:
    """Return the leaf index of each patch. All patches descend one level at a time, so their memory reads overlap."""
    node_indices = np.zeros(len(origins), np.uint32)
    active_patches = np.arange(len(origins), dtype=np.uint32)
    active_count = len(origins) if child[0] else 0
    while active_count:
        next_count = 0
        for i in range(active_count):
            patch = active_patches[i]
            node = node_indices[patch]
            is_right = _evaluate_test(flat_integrals, origins[patch], corners, numbers, node) > numbers[node, 2]
            node_indices[patch] = child[node] + is_right
            active_patches[next_count] = patch
            next_count += child[node_indices[patch]] != 0
        active_count = next_count
    return node_indices


@compile_function
def _sample_tests(
    corners: NDArray, numbers: NDArray, row_size: int, channel_count: int, rng: np.random.Generator
) -> None:
    """Fill `corners` and the reciprocal areas in `numbers` with random tests."""
    for test in range(len(corners)):
        channel = 0 if rng.random() < GRAY_TEST_PROBABILITY else int(rng.random() * channel_count)
        for rectangle in range(2):
            width = 1 + int(rng.random() * MAX_RECTANGLE_SIZE)
            height = 1 + int(rng.random() * MAX_RECTANGLE_SIZE)
            x = int(rng.random() * (PATCH_SIZE - width + 1))
            y = int(rng.random() * (PATCH_SIZE - height + 1))
            for corner in range(4):
                pixel_index = (y + height * (corner // 2)) * row_size + x + width * (corner % 2)
                corners[test, 4 * rectangle + corner] = pixel_index * channel_count + channel
            numbers[test, rectangle] = 1 / (width * height)


@compile_function
def _compute_entropy(class_weights: NDArray) -> float:
    """Return the entropy of the normalized `class_weights`, times their total."""
    total_weight = 1e-9
    weighted_logs = 0.0
    for weight in class_weights:
        total_weight += weight
        weighted_logs += weight * np.log(max(weight, np.float32(1e-9)))
    return float(total_weight * np.log(total_weight) - weighted_logs)


@compile_function
def _select_test(
    flat_integrals: NDArray, origins: NDArray, class_weights: NDArray, corners: NDArray, numbers: NDArray
) -> int:
    """Set the threshold of each test in `numbers`, and return the index of the test with the lowest entropy."""
    patch_count = len(origins)
    test_count = len(corners)
    values = np.empty((patch_count, test_count), np.float32)
    for patch in range(patch_count):
        for test in range(test_count):
            values[patch, test] = _evaluate_test(flat_integrals, origins[patch], corners, numbers, test)
    thresholds = values.sum(0) / np.float32(patch_count)
    for test in range(test_count):
        thresholds[test] += np.float32(THRESHOLD_JITTER) * (values[test % patch_count, test] - thresholds[test])
    numbers[:, 2] = thresholds

    right_weights = np.zeros((class_weights.shape[1], test_count), np.float32)
    for patch in range(patch_count):
        for class_index in range(class_weights.shape[1]):
            weight = class_weights[patch, class_index]
            for test in range(test_count):
                right_weights[class_index, test] += weight if values[patch, test] > thresholds[test] else np.float32(0)
    left_weights = class_weights.sum(0).reshape(-1, 1) - right_weights
    entropies = [
        _compute_entropy(left_weights[:, test]) + _compute_entropy(right_weights[:, test]) for test in range(test_count)
    ]
    return int(np.argmin(np.array(entropies)))


@compile_function
def grow_tree(
    integrals: NDArray, origins: NDArray, class_weights: NDArray, depth: int, test_count: int, rng: np.random.Generator
) -> tuple[NDArray, NDArray, NDArray]:
    """Return the fields of a Tree for the patches at `origins`, whose soft labels are the rows of `class_weights`."""
    flat_integrals = integrals.ravel()
    max_node_count = 2 * len(origins) + 1
    corners = np.zeros((max_node_count, 8), np.uint16)
    numbers = np.zeros((max_node_count, 3), np.float32)
    child = np.zeros(max_node_count, np.int32)
    candidate_corners = np.zeros((test_count, 8), np.uint16)
    candidate_numbers = np.zeros((test_count, 3), np.float32)
    stack = [(0, 0, np.arange(len(origins)))]
    node_count = 1
    while stack:
        node, level, patch_indices = stack.pop()
        if level == depth or len(patch_indices) < MIN_SPLIT_PATCH_COUNT:
            continue
        max_sample_count = SPLIT_SAMPLE_COUNT + len(patch_indices) // SPLIT_SAMPLE_STRIDE
        sample_indices = patch_indices[:: 1 + len(patch_indices) // max_sample_count]
        _sample_tests(candidate_corners, candidate_numbers, integrals.shape[2], integrals.shape[3], rng)
        best_test = _select_test(
            flat_integrals, origins[sample_indices], class_weights[sample_indices], candidate_corners, candidate_numbers
        )
        corners[node] = candidate_corners[best_test]
        numbers[node] = candidate_numbers[best_test]
        is_right = np.empty(len(patch_indices), np.bool_)
        for i in range(len(patch_indices)):
            is_right[i] = (
                _evaluate_test(flat_integrals, origins[patch_indices[i]], corners, numbers, node) > numbers[node, 2]
            )
        if MIN_LEAF_PATCH_COUNT <= is_right.sum() <= len(patch_indices) - MIN_LEAF_PATCH_COUNT:
            child[node] = node_count
            stack.append((node_count, level + 1, patch_indices[~is_right]))
            stack.append((node_count + 1, level + 1, patch_indices[is_right]))
            node_count += 2
    return corners[:node_count].copy(), numbers[:node_count].copy(), child[:node_count].copy()


def compute_integral_images(images: list[NDArray[np.uint8]]) -> NDArray[np.uint16]:
    height, width, channel_count = images[0].shape
    integrals = np.empty((len(images), height + 1, width + 1, channel_count), np.uint16)
    for image, integral in zip(images, integrals, strict=True):
        fill_integral_image(image, integral)
    return integrals


def get_corner_range(mean_shape: NDArray, crop_size: int) -> NDArray[np.integer]:
    """Return the minimum and maximum top left (x, y) of patches centered within SHAPE_MARGIN of the mean shape."""
    centers = np.array([mean_shape.min(0) - SHAPE_MARGIN, mean_shape.max(0) + SHAPE_MARGIN]) * crop_size
    return np.asarray((centers - PATCH_SIZE / 2).round().clip(0, crop_size - PATCH_SIZE), int)


def get_patch_origins(integrals: NDArray, image_indices: NDArray | int, corners_px: NDArray) -> NDArray[np.uint64]:
    """Return the offsets in the flattened (N, H, W, C) `integrals` of the (..., 2) top left `corners_px`."""
    _, height, width, channel_count = integrals.shape
    pixel_indices = (image_indices * height + corners_px[..., 1]) * width + corners_px[..., 0]
    return np.asarray(pixel_indices * channel_count, np.uint64).ravel()
