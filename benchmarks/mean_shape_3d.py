"""Compute weights/mean_shape_3d.json from iBUG's training labels: python -m benchmarks.mean_shape_3d bench_train.xml

The labels are 2-D, but cover many head poses. This is rigid structure from motion by alternating least squares:
estimate each face's rotation given the shape, then the shape given all rotations.
"""

import sys
from pathlib import Path

import numpy as np

from utils.data.pose_augmentation import RIGID_INDICES
from utils.formats.labels import read_labels
from utils.geometry import FloatArray, estimate_rotation, normalize_points
from utils.io.files import write_json
from utils.runs.run import MEAN_SHAPE_3D_PATH

ITERATION_COUNT = 200
NOSE_TIP_INDEX = 30
OUTER_EYE_CORNER_INDICES = [36, 45]


def estimate_shape_3d(points: FloatArray) -> FloatArray:
    """Return the (68, 3) shape for (N, 68, 2) `points`, in interocular distances and in the pose of their mean."""
    points = points - points[:, RIGID_INDICES].mean(1, keepdims=True)
    mean_shape = points.mean(0)
    initial_depths = np.linalg.norm(mean_shape - mean_shape[NOSE_TIP_INDEX], axis=1)  # The nose tip has depth 0.
    shape = np.column_stack([mean_shape, initial_depths])
    for _ in range(ITERATION_COUNT):
        rotations, scales = estimate_rotation(shape[RIGID_INDICES], points[:, RIGID_INDICES])
        projections = (points / scales[:, None, None]).swapaxes(1, 2)
        shape = np.linalg.lstsq(rotations.reshape(-1, 3), projections.reshape(-1, len(shape)))[0].T
    x_axis, y_axis = estimate_rotation(shape[RIGID_INDICES], mean_shape[RIGID_INDICES])[0]
    mean_rotation = np.array([x_axis, y_axis, np.cross(x_axis, y_axis)])
    left_corner, right_corner = shape[OUTER_EYE_CORNER_INDICES]
    return shape @ mean_rotation.T / np.linalg.norm(right_corner - left_corner)


def main(labels_path: Path) -> None:
    faces = read_labels(labels_path)
    square_boxes = faces.boxes[:, [0, 1, 2, 2]]
    shape = estimate_shape_3d(normalize_points(square_boxes, faces.points))
    write_json(MEAN_SHAPE_3D_PATH, shape.round(4).tolist(), indent=None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
