"""Negative mining: random square boxes without a face, and the false positives of the earlier stages."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ...data.backgrounds import Scene, list_scenes, sample_square_boxes, to_square_boxes
from ...data.cache import Cache
from ...geometry import BoolArray, FloatArray, IndexArray, compute_iou
from ...inference.detector import Detector, Stage
from ...parallel import map_parallel

MAX_NEGATIVE_IOU = 0.3  # between a negative and any labelled face, as in the MTCNN paper
NEGATIVES_PER_IMAGE = {"pnet": 400, "rnet": 200, "onet": 80}
MINING_THRESHOLDS = {"one-stage": 0.03, "pnet": 0.6, "rnet": 0.02}  # lower than in inference, to mine more negatives
MAX_IMAGE_COUNT = 4000
RANDOM_BOX_COUNT = 4  # random boxes per image, in addition to the false positives
RANDOM_BOX_LOGIT = -9  # ranks random square boxes below every false positive


def mine_negatives(
    cache: Cache, mask: BoolArray, stages: tuple[Stage, ...], directory: Path
) -> tuple[IndexArray, FloatArray]:
    """Return negatives for the last of `stages`, hardest first: indices into `cache`, and their square boxes."""
    scenes = list_scenes(cache, mask)[:MAX_IMAGE_COUNT]
    max_count = NEGATIVES_PER_IMAGE[stages[-1].name]
    previous_stages = list(stages[:-1])
    if previous_stages:
        previous_stages[-1] = replace(previous_stages[-1], threshold=MINING_THRESHOLDS[previous_stages[-1].name])
    detector = Detector(directory, tuple(previous_stages))

    def mine_scene(scene: Scene) -> FloatArray:
        boxes, is_padding = sample_square_boxes(scene, RANDOM_BOX_COUNT if previous_stages else max_count)
        logits = RANDOM_BOX_LOGIT + np.random.default_rng(scene.index).random(len(boxes)) - is_padding
        if previous_stages:
            detections, detection_logits = detector.detect_square_boxes(scene.image)
            boxes = np.concatenate([detections, boxes])
            logits = np.concatenate([detection_logits, logits])
        is_negative = compute_iou(boxes[:, None], to_square_boxes(scene.boxes)).max(1) <= MAX_NEGATIVE_IOU
        candidates = np.column_stack([np.full(len(boxes), scene.index), boxes, logits])
        return candidates[is_negative][:max_count]

    negatives_by_scene = tqdm(map_parallel(mine_scene, scenes), "Mining", len(scenes), leave=False, disable=None)
    negatives = np.concatenate(list(negatives_by_scene))
    negatives = negatives[np.argsort(-negatives[:, -1], kind="stable")]
    return negatives[:, 0].astype(np.intp), negatives[:, 1:5]
