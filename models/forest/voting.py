"""Forest inference: the pose selects the trees, patches vote, and mean-shift finds the modes of the votes."""

from collections.abc import Mapping

import cv2
import numpy as np
from numpy.typing import NDArray

from .trees import (
    PATCH_SIZE,
    compile_function,
    compute_integral_images,
    find_leaves,
    get_corner_range,
    get_patch_origins,
)
from .zernike import compute_channels

POINT_STRIDE = 4
POSE_STRIDE = 7
MAX_TREES_PER_FACE = 20
VOTE_MAP_SIZE = 64
EFFECTIVE_PATCH_COUNT = 30  # effective sample size of the pose probabilities, since patches overlap
# The bandwidths and POINT_NOISE_SIGMA are standard deviations, as fractions of the crop.
VOTE_BANDWIDTH = 0.012
MEAN_SHIFT_BANDWIDTHS = (0.05, 0.04, 0.03, 0.025, 0.02, 0.02, 0.02)  # one for each step
POINT_NOISE_SIGMA = 0.015  # the assumed error of a predicted point

type TreeArrays = Mapping[str, NDArray]


@compile_function
def _accumulate_votes(
    vote_maps: NDArray,
    cells_per_px: float,
    centers: NDArray,
    leaf_indices: NDArray,
    votes: NDArray,
    first_votes: NDArray,
) -> None:
    for patch, leaf in enumerate(leaf_indices):
        for vote in range(first_votes[leaf], first_votes[leaf + 1]):
            x = (centers[patch, 0] + votes[vote, 1] + 0.5) * cells_per_px
            y = (centers[patch, 1] + votes[vote, 2] + 0.5) * cells_per_px
            if 0 <= x < VOTE_MAP_SIZE and 0 <= y < VOTE_MAP_SIZE:
                vote_maps[int(votes[vote, 0]), int(y), int(x)] += votes[vote, 3]


class Forest:
    def __init__(
        self,
        pose_trees: list[TreeArrays],
        point_trees: list[list[TreeArrays]],  # one list for each pose, or a single list if there are no pose trees
        mean_shape: NDArray,
        covariance: NDArray,  # the covariance of the coordinates of the training faces
        lzm: bool,
    ) -> None:
        self.pose_trees = pose_trees
        self.point_trees = point_trees
        self.mean_shape = mean_shape
        self.lzm = lzm
        # A Wiener filter: it suppresses the deviations from the mean shape that have a low variance.
        self.shape_filter = covariance @ np.linalg.inv(covariance + POINT_NOISE_SIGMA**2 * np.eye(len(covariance)))

    def _traverse_trees(
        self, integrals: NDArray, trees: list[TreeArrays], stride: int
    ) -> tuple[NDArray, list[NDArray]]:
        """Return the centers of a grid of patches, and their leaf indices in each tree."""
        (left, top), (right, bottom) = get_corner_range(self.mean_shape, integrals.shape[1] - 1)
        top_left_corners = np.mgrid[left : right + 1 : stride, top : bottom + 1 : stride].T.reshape(-1, 2)
        flat_integrals = integrals.ravel()
        origins = get_patch_origins(integrals, 0, top_left_corners)
        leaves_by_tree = [
            find_leaves(flat_integrals, origins, tree["corners"], tree["numbers"], tree["child"]) for tree in trees
        ]
        return top_left_corners + (PATCH_SIZE - 1) / 2, leaves_by_tree

    def _predict_pose(self, integrals: NDArray) -> NDArray:
        if not self.pose_trees:
            return np.ones(1)
        _, leaves_by_tree = self._traverse_trees(integrals, self.pose_trees, POSE_STRIDE)
        log_probabilities = np.concatenate(
            [
                tree["log_shares"].take(tree_leaf_indices, 0)
                for tree, tree_leaf_indices in zip(self.pose_trees, leaves_by_tree, strict=True)
            ]
        )
        likelihoods = np.exp(EFFECTIVE_PATCH_COUNT * log_probabilities.mean(0, float))
        return np.asarray(likelihoods / likelihoods.sum())

    def _select_trees(self, pose_probabilities: NDArray) -> list[TreeArrays]:
        """Allocate the trees across poses in proportion to `pose_probabilities` (Sainte-Laguë method)."""
        quotients = [
            (probability / (rank + 0.5), tree)
            for probability, trees in zip(pose_probabilities, self.point_trees, strict=True)
            for rank, tree in enumerate(trees)
        ]
        tree_count = min(MAX_TREES_PER_FACE, len(self.point_trees[0]))  # at most the trees of one pose
        return [tree for _, tree in sorted(quotients, key=lambda pair: -pair[0])[:tree_count]]

    def compute_votes(self, crop: NDArray[np.uint8]) -> tuple[NDArray, NDArray]:
        """Return the pose probabilities, and the (P, VOTE_MAP_SIZE, VOTE_MAP_SIZE) densities of the votes."""
        integrals = compute_integral_images([compute_channels(crop, self.lzm)])
        pose_probabilities = self._predict_pose(integrals)
        trees = self._select_trees(pose_probabilities)
        centers, leaves_by_tree = self._traverse_trees(integrals, trees, POINT_STRIDE)
        vote_maps = np.zeros((len(self.mean_shape), VOTE_MAP_SIZE, VOTE_MAP_SIZE), np.float32)
        for tree, tree_leaf_indices in zip(trees, leaves_by_tree, strict=True):
            _accumulate_votes(
                vote_maps, VOTE_MAP_SIZE / len(crop), centers, tree_leaf_indices, tree["votes"], tree["first_vote"]
            )
        densities = [cv2.GaussianBlur(vote_map, (0, 0), VOTE_BANDWIDTH * VOTE_MAP_SIZE) for vote_map in vote_maps]
        return pose_probabilities, np.stack(densities)

    def predict_points(self, crop: NDArray[np.uint8]) -> NDArray:
        """Return (P, 2) fractions of the crop, by mean-shift. A point without votes is inferred from the others."""
        cell_centers = (np.arange(VOTE_MAP_SIZE) + 0.5) / VOTE_MAP_SIZE
        _, vote_maps = self.compute_votes(crop)
        density = np.square(vote_maps, dtype=float) + 1e-12  # squaring sharpens the peaks
        centers = self.mean_shape
        for bandwidth in MEAN_SHIFT_BANDWIDTHS:
            kernel_x, kernel_y = np.exp(-np.square(cell_centers - centers.T[..., None]) / (2 * bandwidth**2))
            marginal_x = kernel_x * (kernel_y[:, None] @ density)[:, 0]
            marginal_y = kernel_y * (density @ kernel_x[..., None])[..., 0]
            marginals = np.stack([marginal_x, marginal_y], 1)
            points = marginals @ cell_centers / marginals.sum(-1)
            # Center the next kernels on the filtered shape, which moves an outlier toward the other points.
            deviations = self.shape_filter @ (points - self.mean_shape).ravel()
            centers = self.mean_shape + deviations.reshape(-1, 2)
        return np.asarray(points)
