"""Predict points in a stream of frames: track each face from the previous frame, detect periodically, and smooth."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..geometry import TO_COMPLEX, FloatArray, compute_iou
from ..images.cropping import ScaledImage
from ..procrustes import to_xy
from .arrays import ImageLike, to_scaled_image
from .ensemble import Prediction
from .face import Face
from .photos import Finder
from .search import detect_faces, find_duplicate_boxes, get_coarse_face_px, predict_detections
from .track_matching import TrackMatcher

DETECTION_INTERVAL_FRAMES = 10
MIN_TRACK_CONFIDENCE = 0.1
MAX_TRACK_IOU = 0.5  # when one face occludes another, both tracks converge on the occluding face
# The smoothing is an alpha-beta filter. An innovation is the measured position minus the extrapolated one. A gain rises
# from its minimum to 1 as the innovation rises to a threshold, which is a fraction of the face's size.
MOTION_THRESHOLD = 0.005  # the threshold for the shift, rotation and scale of the whole face
SHAPE_THRESHOLD = 0.03  # the threshold for each point's residual innovation, which is noisier
MIN_MOTION_GAIN = 0.25
MIN_SHAPE_GAIN = 0.15
VELOCITY_GAIN = 0.7


@dataclass(frozen=True)
class MotionState:
    """A face's smoothed state. Points and velocity are complex numbers x + iy, in pixels and pixels per frame."""

    points: NDArray[np.complex128]
    velocity: complex = 0

    def extrapolate_points(self) -> FloatArray:
        return to_xy(self.points + self.velocity)

    def update(self, prediction: Prediction) -> "MotionState":
        expected_points = self.points + self.velocity
        innovations = prediction.points @ TO_COMPLEX - expected_points
        shift = innovations.sum() / len(innovations)
        centered_points = expected_points - expected_points.sum() / len(expected_points)
        rigid_motion = shift + centered_points * (
            np.vdot(centered_points, innovations) / np.vdot(centered_points, centered_points)
        )
        residuals = innovations - rigid_motion
        mean_motion_px = abs(rigid_motion).sum() / len(rigid_motion)
        motion_gain = min(1, max(MIN_MOTION_GAIN, mean_motion_px / (MOTION_THRESHOLD * prediction.box[2])))
        shape_gains = (abs(residuals) / (SHAPE_THRESHOLD * prediction.box[2])).clip(MIN_SHAPE_GAIN, 1)
        points = expected_points + motion_gain * rigid_motion + shape_gains * residuals
        return MotionState(points, self.velocity + VELOCITY_GAIN * motion_gain**2 * shift)


class Tracker:
    """Call it with each frame in order. A face keeps its `track` id while it is visible."""

    def __init__(self, finder: Finder) -> None:
        self.finder = finder
        self.model = finder.model
        self.matcher = TrackMatcher()
        self.motion_states: dict[int, MotionState] = {}  # the state of each face of the previous frame, by track id
        self.frame_count = 0

    def __call__(self, frame: ImageLike) -> list[Face]:
        """Return the faces of the next frame, ordered by track id."""
        image = to_scaled_image(frame)
        return [Face(face, image, self.model) for face in self.predict(image)]

    def predict(self, image: ScaledImage, boxes: ArrayLike | None = None) -> list[Prediction]:
        # Tracking requires a confidence, to detect that a face has left the frame.
        can_track = boxes is None and self.model.uses_alignment and self.model.has_confidence
        faces = self._track_or_detect(image) if can_track else self.finder.predict(image, boxes)
        track_ids = self.matcher.assign_ids(image, np.reshape([face.box for face in faces], (-1, 4)))
        faces_by_id = dict(zip(track_ids, faces, strict=True))
        self.motion_states = {
            track_id: self.motion_states[track_id].update(face)
            if track_id in self.motion_states
            else MotionState(face.points @ TO_COMPLEX)
            for track_id, face in sorted(faces_by_id.items())
        }
        return [
            replace(faces_by_id[track_id], points=to_xy(motion_state.points), track_id=track_id)
            for track_id, motion_state in self.motion_states.items()
        ]

    def _track_or_detect(self, image: ScaledImage) -> list[Prediction]:
        finder = self.finder
        is_detection_due = self.frame_count % DETECTION_INTERVAL_FRAMES == 0
        self.frame_count += 1
        faces = self._predict_tracked_faces(image) if self.motion_states else []
        if is_detection_due and not faces:
            return finder.predict(image)  # the full search, which also handles a rotated camera
        has_capacity = len(faces) < (finder.max_faces or np.inf)
        if has_capacity and (is_detection_due or not faces or len(faces) < len(self.matcher.tracks)):
            is_coarse_search = self.model.is_realtime and not is_detection_due and len(faces) >= len(self.motion_states)
            min_face_px = finder.min_face or (get_coarse_face_px(image) if is_coarse_search else None)
            boxes, margins, _ = detect_faces(self.model, finder.detector, image, min_face_px)
            is_new = ~find_duplicate_boxes(boxes, faces)
            faces += predict_detections(self.model, image, boxes[is_new], margins[is_new])[0]
        return faces[: finder.max_faces]

    def _predict_tracked_faces(self, image: ScaledImage) -> list[Prediction]:
        expected_points = np.array([motion_state.extrapolate_points() for motion_state in self.motion_states.values()])
        faces: list[Prediction] = []
        candidates = self.model.predict_near_points(image, expected_points)
        for face in sorted(candidates, key=lambda face: -(face.confidence or 0)):
            is_duplicate = any(compute_iou(face.box, kept_face.box) > MAX_TRACK_IOU for kept_face in faces)
            if (face.confidence or 0) > MIN_TRACK_CONFIDENCE and not is_duplicate:
                faces.append(face)
        return faces
