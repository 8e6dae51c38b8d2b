"""The face detector: a small network proposes square boxes at all positions and scales; later stages verify them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..config import Recipe
from ..errors import UserError
from ..geometry import (
    HORIZONTAL_FLIP,
    UNIT_BOX,
    FloatArray,
    compute_iou,
    get_box_centers,
    get_crop_transforms,
    make_square_boxes,
)
from ..images.cropping import ScaledImage, extract_crops, select_mipmap_levels
from ..runs.onnx_backend import ONNX_FILE, OnnxBackend
from ..runs.run import read_finished_run
from .one_stage import propose_boxes_with_one_stage
from .pyramid import WINDOW_PX, propose_boxes_with_pnet


@dataclass(frozen=True)
class Stage:
    name: str
    size: int  # the size of its training crops, in pixels
    span: float  # the width of a window, in face widths; in later stages it includes hair, neck and shoulders
    threshold: float  # the minimum face probability of a box
    large_face_bonus: float  # added to the logit of a large box
    max_iou: float  # the IoU threshold of non-maximum suppression
    time_weight: float  # its training time, relative to O-Net's


ONE_STAGE = Stage("one-stage", size=96, span=1, threshold=0.27, large_face_bonus=0.5, max_iou=0.4, time_weight=1.3)
PNET = Stage("pnet", size=WINDOW_PX, span=1.15, threshold=0.8, large_face_bonus=0.7, max_iou=0.5, time_weight=0.12)
RNET = Stage("rnet", size=24, span=1.4, threshold=0.4, large_face_bonus=3, max_iou=0.5, time_weight=0.3)
ONET = Stage("onet", size=48, span=1.6, threshold=0.94, large_face_bonus=0.5, max_iou=0.3, time_weight=1)
LARGE_FACE_FRACTIONS = (0.15, 0.3)  # the range of box size / image size in which large_face_bonus rises from 0
MIN_FACE_PX = 32
MIN_SIZE_RATIO = 0.6  # a proposal below this fraction of min_face_px is discarded
# The detector's boxes extend from chin to hairline. dlib's boxes are smaller and lower, by these fractions.
DLIB_BOX_SCALE = 0.88
DLIB_BOX_Y_OFFSET = 0.04
BOX_TO_ONET_WINDOW = get_crop_transforms(UNIT_BOX, ONET.span / DLIB_BOX_SCALE, -DLIB_BOX_Y_OFFSET / DLIB_BOX_SCALE)
SKIP_VERIFICATION_LOGIT = 3  # in validation, O-Net accepted every proposal with a one-stage logit above this
MAX_PROPOSAL_LOGIT = 1  # the one-stage network's logit is clipped to this before it is added to O-Net's
LOG_SCALE_RANGE = (-2, 1)  # limits a stage's correction to the size of a box
UNVERIFIED_LOGIT = 8  # the logit that is assumed for O-Net if it is skipped
FLIP_TEST_MARGIN = 4  # O-Net also classifies the mirrored window if abs(logit) is below this
MAX_CONTAINMENT = 0.7  # a box with a larger fraction of its area inside a more probable box is discarded
BATCH_SIZE = 128


class Detections(NamedTuple):
    boxes: FloatArray  # (N, 4) in dlib's convention, the largest first
    margins: FloatArray  # (N,) the amount by which each logit exceeds the last stage's threshold
    min_proposal_px: float  # the size of the smallest box with a positive logit in the first stage


def get_image_size_px(image: ScaledImage) -> float:
    """Return the square root of the original image's area."""
    return math.sqrt(math.prod(image.image_size))


def to_logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def get_stages(recipe: Recipe) -> tuple[Stage, ...]:
    return (PNET, RNET, ONET) if recipe.options["mtcnn"] else (ONE_STAGE, ONET)


class Detector:
    def __init__(self, directory: Path, stages: tuple[Stage, ...]) -> None:
        self.stages = stages
        self.networks = {stage: OnnxBackend(directory / stage.name / ONNX_FILE) for stage in stages}
        self.is_mtcnn = any(stage.name == PNET.name for stage in stages)

    def detect(self, image: ScaledImage, min_face_px: float = MIN_FACE_PX, min_margin: float = 0) -> Detections:
        """Return the boxes whose logit exceeds the last stage's threshold plus `min_margin`, which may be negative."""
        boxes, logits = self._propose_boxes(image, min_face_px)
        min_proposal_px = float(boxes[logits > 0, 2].min(initial=np.inf))
        is_large_enough = boxes[:, 2] > MIN_SIZE_RATIO * min_face_px
        boxes, logits = self._verify_boxes(image, boxes[is_large_enough], logits[is_large_enough], min_margin)
        if len(boxes) > 1:
            containment = compute_iou(boxes[:, None], boxes, divide_by_min_area=True)
            is_contained = np.tril(containment > MAX_CONTAINMENT, -1).any(1)
            keep_indices = np.flatnonzero(~is_contained)
            keep_indices = keep_indices[np.argsort(-boxes[keep_indices, 2], kind="stable")]
            boxes = boxes[keep_indices]
            logits = logits[keep_indices]
        margins = _compute_margins(self.stages[-1], boxes, logits, get_image_size_px(image))
        centers = get_box_centers(boxes) + boxes[:, 2:] * [0, DLIB_BOX_Y_OFFSET]
        return Detections(make_square_boxes(centers, DLIB_BOX_SCALE * boxes[:, 2]).round(), margins, min_proposal_px)

    def detect_square_boxes(self, image: ScaledImage) -> tuple[FloatArray, FloatArray]:
        """Return the boxes that pass every stage, and their logits, the most probable first."""
        return self._verify_boxes(image, *self._propose_boxes(image, MIN_FACE_PX))

    def _propose_boxes(self, image: ScaledImage, min_face_px: float) -> tuple[FloatArray, FloatArray]:
        stage = self.stages[0]
        min_logit = to_logit(stage.threshold) - stage.large_face_bonus
        if self.is_mtcnn:
            boxes, outputs = propose_boxes_with_pnet(self.networks[stage], image, min_face_px, min_logit, stage.span)
        else:
            boxes, outputs = propose_boxes_with_one_stage(self.networks[stage], image, min_face_px, min_logit)
        return _apply_nms(stage, boxes, outputs, get_image_size_px(image))

    def _verify_boxes(
        self, image: ScaledImage, boxes: FloatArray, logits: FloatArray, min_margin: float = 0
    ) -> tuple[FloatArray, FloatArray]:
        for stage in self.stages[1:]:
            if self.is_mtcnn:
                outputs = self._classify_windows(stage, image, get_crop_transforms(boxes, stage.span))
            elif logits.min(initial=np.inf) >= SKIP_VERIFICATION_LOGIT:
                return boxes, np.full(len(boxes), UNVERIFIED_LOGIT + MAX_PROPOSAL_LOGIT, float)
            else:
                outputs = self._classify_proposals(image, boxes, logits)
            stage_margin = min_margin if stage is self.stages[-1] else 0
            boxes, logits = _apply_nms(stage, boxes, outputs, get_image_size_px(image), stage_margin)
        return boxes, logits

    def _classify_proposals(self, image: ScaledImage, boxes: FloatArray, logits: FloatArray) -> FloatArray:
        """Return O-Net's outputs for the one-stage network's boxes, with that network's `logits` added."""
        outputs = np.array([[UNVERIFIED_LOGIT, 0.0, 0, 0]]).repeat(len(boxes), 0)
        indices = np.flatnonzero(logits < SKIP_VERIFICATION_LOGIT)
        outputs[indices] = self._classify_windows(ONET, image, get_crop_transforms(boxes[indices], ONET.span))
        if len(indices := np.flatnonzero(abs(outputs[:, 0]) < FLIP_TEST_MARGIN)):
            windows = get_crop_transforms(_decode_boxes(ONET, boxes[indices], outputs[indices]), ONET.span)
            outputs[indices, 0] += self._classify_windows(ONET, image, windows @ HORIZONTAL_FLIP)[:, 0]
            outputs[indices, 0] /= 2
        outputs[:, 0] += logits.clip(max=MAX_PROPOSAL_LOGIT)
        return outputs

    def _classify_windows(self, stage: Stage, image: ScaledImage, windows: FloatArray) -> FloatArray:
        return classify_windows(self.networks[stage], [image] * len(windows), windows, stage.size)


def classify_windows(network: OnnxBackend, images: Sequence[ScaledImage], windows: FloatArray, size: int) -> FloatArray:
    """Return (N, 4) for the crop transforms `windows`: the logit of a face, then the correction of its box."""
    mipmap_levels = select_mipmap_levels(images, windows, size, sample_count=2)
    outputs: list[FloatArray] = [np.zeros((0, 4))]
    for start in range(0, len(windows), BATCH_SIZE):
        batch_slice = slice(start, start + BATCH_SIZE)
        outputs.append(network(extract_crops(mipmap_levels[batch_slice], windows[batch_slice], (size, size)))[:, 0, 0])
    return np.concatenate(outputs)


def _decode_boxes(stage: Stage, boxes: FloatArray, outputs: FloatArray) -> FloatArray:
    """Apply the shifts and log scales in `outputs` to `boxes`."""
    centers = get_box_centers(boxes) + outputs[:, 1:3] * (stage.span * boxes[:, 2:])
    return make_square_boxes(centers, boxes[:, 2] * np.exp(outputs[:, 3].clip(*LOG_SCALE_RANGE)))


def _compute_margins(stage: Stage, boxes: FloatArray, logits: FloatArray, image_px: float) -> FloatArray:
    # An image has few large boxes, so a lower threshold for them adds few false positives.
    bonuses = np.interp(boxes[:, 2] / image_px, LARGE_FACE_FRACTIONS, (0, stage.large_face_bonus))
    return logits - to_logit(stage.threshold) + bonuses


def _apply_nms(
    stage: Stage, boxes: FloatArray, outputs: FloatArray, image_px: float, min_margin: float = 0
) -> tuple[FloatArray, FloatArray]:
    """Decode the boxes, and return those that pass the stage's threshold and non-maximum suppression."""
    logits = outputs[:, 0]
    margins = _compute_margins(stage, boxes, logits, image_px) - min_margin
    boxes = _decode_boxes(stage, boxes, outputs)
    keep_indices = np.array(cv2.dnn.NMSBoxes(boxes.tolist(), margins.tolist(), 0, stage.max_iou), int)
    return boxes[keep_indices], logits[keep_indices]


def load_detector(name: str | Path = "detector") -> Detector:
    run = read_finished_run(Path(name))
    if not run.is_detector:
        raise UserError(f"{name} is a landmark model, not a face detector. Pass it with --model.")
    return Detector(run.directory, get_stages(run.recipe))
