"""Find every face of an image: detect, predict points, and retry at other scales or rotations if necessary."""

from dataclasses import replace
from itertools import compress

import numpy as np

from ..geometry import BoolArray, FloatArray, compute_iou, get_box_centers, make_square_boxes, transform_points
from ..images.cropping import ScaledImage
from ..images.orientation import RIGHT_ANGLE_ROTATIONS
from .detector import MIN_FACE_PX, Detections, Detector, get_image_size_px
from .ensemble import Ensemble, Prediction
from .landmarker import PredictionMode

MIN_FACE_FRACTION = 1 / 72  # the default minimum face size, as a fraction of the image's size
# Detection time is proportional to 1 / min_face_px**2, so a realtime model starts with a coarser scale:
# COARSE_FACE_PX, clipped to COARSE_FACE_FRACTIONS of the image's size.
COARSE_FACE_PX = 55
COARSE_FACE_FRACTIONS = (1 / 24, 1 / 10)
FINER_SCALE_RATIO = 1.2  # a proposal below this multiple of the coarse size suggests that smaller faces are present
# Between these margins a detection is uncertain. With a shipped model, one with a negative margin is accepted if its
# points are confident, and one with a positive margin is rejected if its confidence is at most NO_FACE_CONFIDENCE.
MIN_UNCERTAIN_MARGIN = -3.5
MAX_UNCERTAIN_MARGIN = 2.5  # a larger margin also replaces the confidence for a model that has none
NO_FACE_CONFIDENCE = 1e-4
UPRIGHT_CONFIDENCE = 0.9  # below this confidence, an upside-down face may have been fitted upright
DUPLICATE_OVERLAP = 0.5  # the intersection of two boxes, divided by the smaller area


def find_faces(
    model: Ensemble,
    detector: Detector,
    image: ScaledImage,
    min_face_px: float | None = None,
    max_count: int | None = None,
) -> list[Prediction]:
    """Return the `max_count` largest faces, the largest first. A face with uncertain points is kept."""

    def find_upright_faces(image: ScaledImage) -> tuple[list[Prediction], list[bool]]:
        detections = detect_faces(model, detector, image, min_face_px)
        return predict_detections(model, image, detections.boxes, detections.margins, max_count)

    faces, is_reliable = find_upright_faces(image)
    is_upright = any((face.confidence or 1) > UPRIGHT_CONFIDENCE for face in compress(faces, is_reliable))
    if not is_upright and model.uses_alignment:
        for rotation in RIGHT_ANGLE_ROTATIONS:  # the image may be sideways or upside down, and have no EXIF tag
            rotated_image = rotation.orient_image(image)
            rotated_to_image = np.linalg.inv(rotation.get_transform(image.image_size))
            for face in compress(*find_upright_faces(rotated_image)):
                faces = _merge_face(faces, _transform_face(face, rotated_to_image))
        faces.sort(key=lambda face: -face.box[2])
    return faces[:max_count]


def predict_detections(
    model: Ensemble, image: ScaledImage, boxes: FloatArray, margins: FloatArray, max_count: int | None = None
) -> tuple[list[Prediction], list[bool]]:
    """Return the faces in the detected `boxes`, and which of them are reliable."""
    is_certain = margins > MAX_UNCERTAIN_MARGIN
    if max_count:  # skip the boxes after the first `max_count` certain ones
        boxes = boxes[: np.searchsorted(np.cumsum(is_certain), max_count) + 1]
    faces = model.predict_boxes([image] * len(boxes), boxes, PredictionMode.DETECTED)
    if not model.has_confidence:
        return faces, is_certain[: len(boxes)].tolist()
    if model.is_shipped:
        faces = [face for face, margin in zip(faces, margins, strict=False) if _is_face(face, margin)]
    return faces, [face.is_confident for face in faces]


def _is_face(face: Prediction, margin: float) -> bool:
    if margin <= 0:
        return face.is_confident
    return margin > MAX_UNCERTAIN_MARGIN or (face.confidence or 0) > NO_FACE_CONFIDENCE


def detect_faces(model: Ensemble, detector: Detector, image: ScaledImage, min_face_px: float | None) -> Detections:
    """Detect down to `min_face_px`, or by default down to MIN_FACE_FRACTION of the image."""
    image_px = get_image_size_px(image)
    fine_px = max(MIN_FACE_PX, MIN_FACE_FRACTION * image_px)
    coarse_px = get_coarse_face_px(image)
    min_margin = MIN_UNCERTAIN_MARGIN if model.is_shipped else 0
    if min_face_px or not model.is_realtime or coarse_px <= fine_px:
        return detector.detect(image, min_face_px or fine_px, min_margin)
    detections = detector.detect(image, coarse_px, min_margin)
    if (detections.margins > 0).any() and detections.min_proposal_px > FINER_SCALE_RATIO * coarse_px:
        return detections
    return detector.detect(image, fine_px, min_margin)


def get_coarse_face_px(image: ScaledImage) -> float:
    min_px, max_px = (fraction * get_image_size_px(image) for fraction in COARSE_FACE_FRACTIONS)
    return max(MIN_FACE_PX, min_px, min(COARSE_FACE_PX, max_px))


def find_duplicate_boxes(boxes: FloatArray, faces: list[Prediction]) -> BoolArray:
    """Return a mask of the `boxes` that overlap one of `faces` by more than DUPLICATE_OVERLAP."""
    face_boxes = np.reshape([face.box for face in faces], (-1, 4))
    overlaps = compute_iou(boxes[:, None], face_boxes, divide_by_min_area=True)
    return np.any(overlaps > DUPLICATE_OVERLAP, axis=1)


def _merge_face(faces: list[Prediction], candidate: Prediction) -> list[Prediction]:
    """Add `candidate` to `faces`, replacing its duplicates, unless a duplicate has a higher confidence."""
    duplicates = [face for face in faces if find_duplicate_boxes(candidate.box[None], [face])[0]]
    if any((face.confidence or 0) > (candidate.confidence or 0) for face in duplicates):
        return faces
    return [face for face in faces if face not in duplicates] + [candidate]


def _transform_face(face: Prediction, matrix: FloatArray) -> Prediction:
    centers = transform_points(matrix, get_box_centers(face.box[None]))
    box = make_square_boxes(centers, face.box[2:3])[0]
    return replace(face, points=transform_points(matrix, face.points), box=box)
