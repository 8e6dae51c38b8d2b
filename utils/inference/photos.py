"""Find the faces of an image with the detector, and predict their points with any landmark model."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..errors import UserError
from ..geometry import FloatArray
from ..images.cropping import ScaledImage
from ..images.reading import check_boxes_intersect_image
from ..parallel import get_core_count, map_parallel
from ..runs.run import SHIPPED_DIRECTORY
from .arrays import ImageLike, to_scaled_image
from .boxes import check_box_sizes, predict_in_image
from .detector import load_detector
from .ensemble import Ensemble, Prediction, load_ensemble
from .face import Face
from .pyramid import WINDOW_PX
from .search import find_faces


class Finder:
    """Call it with an image to get points. An image is a path, bytes, a file, a Pillow image, an array or a tensor."""

    def __init__(
        self,
        model: Ensemble,
        detector: str | Path | None = None,
        min_face: float | None = None,
        max_faces: int | None = None,
    ) -> None:
        if min_face is not None and not min_face >= WINDOW_PX:
            raise UserError(f"--min-face {min_face} is smaller than the detector's window. Use {WINDOW_PX} or more.")
        if max_faces is not None and not (isinstance(max_faces, int | np.integer) and max_faces > 0):
            raise UserError(f"max_faces must be a positive integer or None, got {max_faces!r}.")
        self.model = model
        self.detector = load_detector(detector or SHIPPED_DIRECTORY / "detector")
        self.min_face = min_face
        self.max_faces = max_faces

    def __call__(self, image: ImageLike, boxes: ArrayLike | None = None) -> FloatArray:
        """Return (faces, P, 2) points in pixels: of every face, the largest first, or of one face in each box."""
        predictions = self.predict(to_scaled_image(image), boxes)
        return np.array([prediction.points for prediction in predictions]).reshape(-1, self.model.scheme.count, 2)

    def faces(self, image: ImageLike, boxes: ArrayLike | None = None) -> list[Face]:
        """Return the faces that __call__ finds, each with its points, box, confidence, pose and aligned crop."""
        scaled_image = to_scaled_image(image)
        return [Face(prediction, scaled_image, self.model) for prediction in self.predict(scaled_image, boxes)]

    def predict_batch(self, images: Iterable[ImageLike]) -> list[list[Face]]:
        """Return the faces of each image, in order. The images are decoded and processed on every core."""
        if isinstance(images, str | bytes) or not isinstance(images, Iterable) or getattr(images, "ndim", 4) != 4:
            raise UserError(f"images must be a list of images, got one {type(images).__name__}. Use find.faces(image).")
        return list(map_parallel(self.faces, images, get_core_count()))

    def predict(self, image: ScaledImage, boxes: ArrayLike | None = None) -> list[Prediction]:
        if boxes is None and self.model.uses_detector:
            return find_faces(self.model, self.detector, image, self.min_face, self.max_faces)
        box_array = parse_boxes([0, 0, *image.image_size] if boxes is None else boxes, image, "The image")
        return predict_in_image(self.model, image, box_array, self.detector)


def parse_boxes(boxes: ArrayLike, image: ScaledImage, source: Path | str) -> FloatArray:
    """Return `boxes` as an (N, 4) array. Raise an error that names `source` if they are invalid for `image`."""
    try:
        box_array = np.array(boxes, float, ndmin=2)
    except (TypeError, ValueError):
        box_array = np.full(1, np.nan)
    if box_array.size and not (box_array.shape[1:] == (4,) and np.isfinite(box_array).all()):
        raise UserError(f"boxes must be [left, top, width, height] in pixels for each face, got {boxes!r:.80}.")
    box_array = box_array.reshape(-1, 4)
    check_box_sizes(box_array, [source] * len(box_array))
    check_boxes_intersect_image(Path(source), image.image_size, box_array)
    return box_array


def load_finder(
    *models: str | Path,
    detector: str | Path | None = None,
    min_face: float | None = None,
    max_faces: int | None = None,
    device: str = "auto",
) -> Finder:
    """Load `models`, which are run directories, "default" or "realtime". Several are averaged.

    `min_face` is the size in pixels of the smallest face to search for, `max_faces` limits the result to the largest
    faces, and `device` is where the landmark network runs: "auto", "cpu", "cuda", "cuda:N" or "mps".
    """
    return Finder(load_ensemble(*models, device=device), detector, min_face, max_faces)
