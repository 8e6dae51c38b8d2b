"""Conditional regression forests on Local Zernike Moments."""

from .fitting import POSE_COUNT, Patches, fit_point_tree, fit_pose_tree
from .voting import Forest, TreeArrays
from .zernike import MOMENTS, compute_channels

__all__ = [
    "MOMENTS",
    "POSE_COUNT",
    "Forest",
    "Patches",
    "TreeArrays",
    "compute_channels",
    "fit_point_tree",
    "fit_pose_tree",
]
