"""Piecewise affine warps of square images, over a Delaunay mesh of the keypoints and the image border."""

from typing import Any

import cv2
import numpy as np
from scipy.spatial import Delaunay

from ..geometry import FloatArray, IndexArray
from ..images.cropping import ImageArray

BORDER_STEPS = np.linspace(0, 1, 5)
BORDER_POINTS = np.array([(x, y) for x in BORDER_STEPS for y in BORDER_STEPS if x in (0, 1) or y in (0, 1)])
FIXED_POINT_BITS = 4  # fractional bits of the subpixel coordinates that OpenCV's drawing functions take


def _add_border_points(points_px: FloatArray, size: int) -> FloatArray:
    return np.concatenate([points_px.clip(0, size - 1), BORDER_POINTS * (size - 1)])


def triangulate_points(points_px: FloatArray, size: int) -> IndexArray:
    """Return (T, 3) indices into the keypoints followed by BORDER_POINTS."""
    vertices = _add_border_points(points_px, size)
    sorted_indices = np.lexsort(vertices.T)  # Delaunay breaks ties by input order, which must not affect the image
    return sorted_indices[Delaunay(vertices[sorted_indices]).simplices]


class Mesh:
    """The target of a warp. It stores the triangle that contains each pixel."""

    def __init__(self, points_px: FloatArray, triangles: IndexArray, size: int) -> None:
        self.triangles = triangles
        self.size = size
        triangle_vertices = _add_border_points(points_px, size)[triangles]
        homogeneous_vertices = np.concatenate([triangle_vertices, np.ones((len(triangle_vertices), 3, 1))], axis=2)
        self.to_barycentric = np.linalg.pinv(homogeneous_vertices)
        fixed_point_vertices = np.round(triangle_vertices * 2**FIXED_POINT_BITS).astype(np.int32)
        triangle_map = np.zeros((size, size), np.uint16)
        # Draw small triangles first, so that a degenerate one, as between closed lips, is overdrawn by its neighbors.
        for index in np.argsort(abs(np.linalg.det(homogeneous_vertices))).tolist():
            cv2.fillConvexPoly(triangle_map, fixed_point_vertices[index], index, shift=FIXED_POINT_BITS)
        self.triangle_map = triangle_map.astype(np.intp)

    def warp_image(self, pixels: ImageArray, points_px: FloatArray) -> ImageArray:
        """Return `pixels` warped so that `points_px` move to the mesh's points."""
        source_vertices = _add_border_points(points_px, self.size)[self.triangles]
        affine_matrices = (self.to_barycentric @ source_vertices).astype(np.float32)
        # As x + iy, both source coordinates of a pixel need one lookup. In-place operations avoid temporary arrays.
        coefficients = affine_matrices.view(np.complex64)[..., 0].T
        x_terms, y_terms, source_positions = (values.take(self.triangle_map) for values in coefficients)
        coordinates = np.arange(self.size, dtype=np.float32)
        x_terms *= coordinates
        y_terms *= coordinates[:, None]
        source_positions += x_terms
        source_positions += y_terms
        source_map = source_positions.view(np.float32).reshape(self.size, self.size, 2)
        no_y_map: Any = None  # OpenCV's type stubs omit this form
        warped_pixels = cv2.remap(pixels, source_map, no_y_map, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return np.asarray(warped_pixels, np.uint8)
