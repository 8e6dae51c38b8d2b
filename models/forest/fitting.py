"""Fit one tree to a batch of crops: a pose tree classifies the head pose, and a point tree votes for the points."""

import numpy as np
from numpy.typing import NDArray

from .trees import PATCH_SIZE, Tree, fill_integral_image, find_leaves, get_corner_range, get_patch_origins, grow_tree
from .zernike import CHANNEL_COUNT, compute_channels

POSE_COUNT = 5
POSE_TREE_DEPTH = 10
POSE_PRIOR_COUNT = 2  # pseudocount of each pose in each leaf
AFFINITY_SCALE = 0.125  # in face sizes: a patch's affinity to a point is exp(-distance / AFFINITY_SCALE)
MIN_VOTE_AFFINITY = 0.25
BACKGROUND_AFFINITY = 0.2  # affinity to a background class, so that splits also separate patches far from all points
PRIOR_VARIANCE_PX = 200  # divided by a leaf's number of patches, and added to the variance of its votes
HALF_WEIGHT_SIGMA = 0.05  # in face sizes: a vote with this standard deviation has half the weight


class Patches:
    """Random patches of (N, S, S, 3) crops: three quarters near the points, and the rest at uniform positions."""

    def __init__(
        self, crops: NDArray, mean_shape: NDArray, span: float, patch_count: int, lzm: bool, rng: np.random.Generator
    ) -> None:
        crop_count, crop_size = crops.shape[:2]
        channel_count = CHANNEL_COUNT if lzm else 1
        self.integrals = np.empty((crop_count, crop_size + 1, crop_size + 1, channel_count), np.uint16)
        for crop, integral in zip(crops, self.integrals, strict=True):
            fill_integral_image(compute_channels(crop, lzm), integral)
        self.face_size_px = crop_size / span
        self.rng = rng
        top_left_corners = rng.integers(crop_size - PATCH_SIZE + 1, size=(crop_count, patch_count, 2))
        near_corners = top_left_corners[:, patch_count // 4 :]
        min_corner, max_corner = get_corner_range(mean_shape, crop_size)
        near_corners[:] = rng.integers(min_corner, max_corner, near_corners.shape, endpoint=True)
        self.centers = top_left_corners + (PATCH_SIZE - 1) / 2
        self.origins = get_patch_origins(self.integrals, np.arange(crop_count)[:, None], top_left_corners)

    def fit_tree(self, class_weights: NDArray, depth: int, test_count: int) -> tuple[Tree, NDArray[np.uint32]]:
        """Return a tree that separates the (patches, classes) `class_weights`, and the leaf index of each patch."""
        weights = class_weights.astype(np.float32)
        tree = Tree(*grow_tree(self.integrals, self.origins, weights, depth, test_count, self.rng))
        origins_by_crop = self.origins.reshape(len(self.integrals), -1)  # one crop at a time fits the CPU cache
        flat_integrals = self.integrals.ravel()
        return tree, np.concatenate([find_leaves(flat_integrals, origins, *tree) for origins in origins_by_crop])


def _sum_by_leaf(tree: Tree, leaf_indices: NDArray, values: NDArray) -> NDArray:
    return np.stack([np.bincount(leaf_indices, column, len(tree.child)) for column in values.T], axis=1)


def fit_pose_tree(patches: Patches, poses: NDArray[np.integer], test_count: int) -> dict[str, NDArray]:
    """Return a tree whose leaves store each pose's log probability, with `poses` weighted to be equally frequent."""
    pose_counts = np.bincount(poses, minlength=POSE_COUNT) + 1
    weights = np.eye(POSE_COUNT)[poses] / pose_counts * len(poses) / POSE_COUNT
    weights = weights.repeat(patches.centers.shape[1], axis=0)
    tree, leaf_indices = patches.fit_tree(weights, POSE_TREE_DEPTH, test_count)
    leaf_pose_counts = _sum_by_leaf(tree, leaf_indices, weights) + POSE_PRIOR_COUNT
    log_probabilities = np.log(leaf_pose_counts / leaf_pose_counts.sum(1, keepdims=True))
    return {**tree._asdict(), "log_shares": log_probabilities.astype(np.float32)}  # the key of the stored format


def fit_point_tree(patches: Patches, points_px: NDArray, depth: int, test_count: int) -> dict[str, NDArray]:
    """Return a tree whose leaves store a vote (point index, dx, dy, weight) per point above MIN_VOTE_AFFINITY."""
    offsets = points_px[:, None] - patches.centers[:, :, None]
    offsets = offsets.astype(np.float32).reshape(-1, *points_px.shape[1:])
    squared_distances = np.square(offsets).sum(-1)
    affinities = np.exp(-np.sqrt(squared_distances) / (AFFINITY_SCALE * patches.face_size_px))
    weights = np.column_stack([affinities, np.full(len(affinities), BACKGROUND_AFFINITY, np.float32)]) ** 2
    tree, leaf_indices = patches.fit_tree(weights / weights.sum(1, keepdims=True), depth, test_count)

    patch_counts = np.maximum(1, np.bincount(leaf_indices, minlength=len(tree.child)))[:, None]
    mean_affinities = _sum_by_leaf(tree, leaf_indices, affinities) / patch_counts
    dx = _sum_by_leaf(tree, leaf_indices, offsets[..., 0]) / patch_counts
    dy = _sum_by_leaf(tree, leaf_indices, offsets[..., 1]) / patch_counts
    mean_squared_distances = _sum_by_leaf(tree, leaf_indices, squared_distances) / patch_counts
    variances = mean_squared_distances - dx**2 - dy**2 + PRIOR_VARIANCE_PX / patch_counts
    vote_weights = mean_affinities / (1 + variances / (HALF_WEIGHT_SIGMA * patches.face_size_px) ** 2)

    node_indices, point_indices = np.nonzero(mean_affinities > MIN_VOTE_AFFINITY)
    votes = np.stack(
        [
            point_indices,
            dx[node_indices, point_indices],
            dy[node_indices, point_indices],
            vote_weights[node_indices, point_indices],
        ],
        axis=1,
    )
    first_votes = np.searchsorted(node_indices, np.arange(len(tree.child) + 1))
    return {**tree._asdict(), "votes": votes.astype(np.float32), "first_vote": first_votes.astype(np.int32)}
