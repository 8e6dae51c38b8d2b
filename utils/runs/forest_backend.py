"""Load a forest. Its safetensors file has the keys FOREST.TREE_INDEX/ARRAY, and the covariance of the shapes."""

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ..errors import UserError
from ..geometry import FloatArray
from ..images.cropping import ImageArray
from ..parallel import map_parallel
from .model_zoo import import_models
from .run import FOREST_FILE, Run

if TYPE_CHECKING:
    from models import forest as forests
else:
    forests = import_models(".forest")

POSE_FOREST_NAME = "pose"
COVARIANCE_KEY = "covariance"


class ForestBackend:
    def __init__(self, forest: forests.Forest) -> None:
        self.forest = forest

    def __call__(self, crops: ImageArray) -> FloatArray:
        return np.stack(list(map_parallel(self.forest.predict_points, crops)))


def load_forest(run: Run) -> ForestBackend:
    try:
        arrays = safetensors.numpy.load_file(run.directory / FOREST_FILE)
    except safetensors.SafetensorError:
        raise UserError(
            f"{run.directory / FOREST_FILE}: the file is truncated or corrupt. Copy the run again."
        ) from None
    covariance = arrays.pop(COVARIANCE_KEY)
    arrays_by_tree: dict[str, dict[str, NDArray]] = defaultdict(dict)
    for key in sorted(arrays):
        tree_name, _, array_name = key.partition("/")
        arrays_by_tree[tree_name][array_name] = arrays[key]
    trees_by_forest: dict[str, list[forests.TreeArrays]] = defaultdict(list)
    for tree_name, tree_arrays in arrays_by_tree.items():
        trees_by_forest[tree_name.partition(".")[0]].append(tree_arrays)
    pose_trees = trees_by_forest.pop(POSE_FOREST_NAME, [])
    point_trees = list(trees_by_forest.values())
    uses_lzm = run.recipe.options["lzm"]
    return ForestBackend(forests.Forest(pose_trees, point_trees, run.mean_shape, covariance, uses_lzm))
