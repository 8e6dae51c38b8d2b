"""One face as the library returns it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..errors import UserError
from ..geometry import TO_COMPLEX, FloatArray
from ..images.cropping import ImageArray, ScaledImage, extract_crops, select_mipmap_levels
from ..images.drawing import draw_points
from ..schemes import Indices
from .arrays import ImageLike, to_scaled_image
from .ensemble import Ensemble, Prediction
from .pose import HeadPoseEstimator, Pose, has_alignment_landmarks

ALIGNMENT_MARGIN = 0.6  # the margin of the image region that a Face keeps for aligned(), in face sizes
PAIRED_REGIONS = {"eyes": "eye", "brows": "brow", "pupils": "pupil"}


class Face:
    """A predicted face. It stores a copy of the pixels around the face and no model, so it can be pickled."""

    def __init__(self, prediction: Prediction, image: ScaledImage, model: Ensemble) -> None:
        self.points = prediction.points.copy()  # (P, 2) in pixels; a copy, since a Tracker reuses its array
        self.box = prediction.box.copy()  # left, top, width, height
        self.confidence = prediction.confidence  # the probability that this is a face and that its points are accurate
        self.expected_error = prediction.expected_error  # (P,) in pixels
        self.track = prediction.track_id  # from a Tracker: an id that is constant across frames
        self._scheme = model.scheme
        self._mean_shape = model.first_member.run.mean_shape
        self._cached_estimator = model.pose_estimator if has_alignment_landmarks(model.scheme) else None
        top_left = self.points.min(0)
        size = self.points.max(0) - top_left
        region = image.extract_region(np.concatenate([top_left, size]), margin_px=ALIGNMENT_MARGIN * size.max())
        # The copy is necessary because a webcam loop may reuse its array, or draw on it.
        self._image = ScaledImage(region.pixels.copy(), region.image_to_pixels, region.original_size)

    def __repr__(self) -> str:
        return f"Face({len(self.points)} points, box={self.box.tolist()})"

    @property
    def pose(self) -> Pose:
        return Pose(*self._get_pose_estimator().estimate_poses(self.points[None])[0].tolist())

    @property
    def regions(self) -> dict[str, FloatArray]:
        """The (K, 2) points of each region. "left" is the left of an image in which the face is upright."""
        regions = {}
        for name, outlines in self._scheme.parts.items():
            if name in PAIRED_REGIONS and len(outlines) == 2:
                for side, outline in zip(("left", "right"), self._get_outlines(name), strict=True):
                    regions[f"{side}_{PAIRED_REGIONS[name]}"] = self.points[list(dict.fromkeys(outline))]
            else:
                regions[name] = self.points[list(dict.fromkeys(sum(outlines, ())))]
        return regions

    @property
    def eye_openness(self) -> tuple[float, ...]:
        """Height divided by width of the left and the right eye: about 0.3 if open, and below 0.15 if closed."""
        return tuple(self._compute_openness(outline) for outline in self._get_outlines("eyes"))

    @property
    def mouth_openness(self) -> float:
        """Height divided by width of the innermost outline of the lips: about 0 if the mouth is closed."""
        return min(self._compute_openness(outline) for outline in self._get_outlines("mouth"))

    def aligned(self, size: int = 112) -> ImageArray:
        """Return an upright (size, size, 3) RGB crop, with the eyes, nose and mouth where ArcFace expects them."""
        if size < 1:
            raise UserError(f"size must be at least 1, got {size}.")
        crop_to_image = self._get_pose_estimator().get_arcface_transform(self.points)[None]
        mipmap_levels = select_mipmap_levels([self._image], crop_to_image, size, sample_count=2)
        return np.asarray(extract_crops(mipmap_levels, crop_to_image, (size, size))[0])

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as lists and numbers, for json.dumps. An unavailable attribute is None."""
        attributes = {
            "points": self.points.tolist(),
            "box": self.box.tolist(),
            "confidence": self.confidence,
            "expected_error": None if self.expected_error is None else self.expected_error.tolist(),
            "track": self.track,
            "pose": self.pose._asdict() if self._cached_estimator else None,
        }
        try:
            return attributes | {"eye_openness": list(self.eye_openness), "mouth_openness": self.mouth_openness}
        except UserError:
            return attributes | {"eye_openness": None, "mouth_openness": None}

    def _get_pose_estimator(self) -> HeadPoseEstimator:
        # If _cached_estimator is None, the constructor raises a UserError that names the scheme.
        return self._cached_estimator or HeadPoseEstimator(self._scheme, self._mean_shape)

    def _get_outlines(self, region_name: str) -> list[Indices]:
        """Return the region's outlines from left to right."""
        if region_name not in self._scheme.parts:
            raise UserError(
                f"The scheme {self._scheme.name} has no region {region_name!r}. Use a model such as 'default'."
            )
        return sorted(self._scheme.parts[region_name], key=lambda outline: self._mean_shape[list(outline), 0].mean())

    def _compute_openness(self, outline: Indices) -> float:
        """Return the mean distance between the two arcs of the closed `outline`, divided by its width."""
        indices = np.array(list(dict.fromkeys(outline)))
        indices = np.roll(indices, -self._mean_shape[indices, 0].argmin())
        corner_index = self._mean_shape[indices, 0].argmax()
        if not 1 < corner_index < len(indices) - 1:
            raise UserError(
                f"The scheme {self._scheme.name} lacks an upper or a lower contour. Use the model 'default'."
            )
        points = self.points[indices] @ TO_COMPLEX
        heights = ((points - points[0]) / (points[corner_index] - points[0])).imag
        return float(abs(heights[1:corner_index].mean() - heights[corner_index + 1 :].mean()))


def draw_faces(image: ImageLike, faces: Iterable[Face]) -> ImageArray:
    """Return an (H, W, 3) RGB copy of `image` with the points and outlines of `faces` drawn on it."""
    canvas = to_scaled_image(image, max_megapixels=np.inf).pixels.copy()
    for face in faces:
        if not isinstance(face, Face):
            raise UserError(f"faces must be Face objects, got {type(face).__name__}. Pass the result of find.faces().")
        draw_points(canvas, face.points[None], face._scheme)
    return canvas
