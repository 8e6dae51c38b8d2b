"""Accuracy without a box, and with boxes that are scaled by BOX_SCALES."""

import os
from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

import numpy as np

import facepoints
from benchmarks.bench import Bench, Rows
from benchmarks.hard_faces import SHIPPED_MODELS, predict_faces
from benchmarks.searching import WIDER_LABELS_PATH
from utils.formats.labels import read_labels
from utils.formats.wider import read_wider
from utils.geometry import FloatArray
from utils.images.cropping import ImageArray
from utils.images.reading import read_image
from utils.inference.boxes import predict_annotations
from utils.inference.ensemble import load_ensemble
from utils.metrics import compute_interocular_distances, compute_mae, compute_nme
from utils.schemes import IBUG
from utils.training.detector.trainer import count_detections

BOX_SCALES = (1, 0.6, 1.6)
BOX_SCALE_RUN = "kaggle-cpu --minutes 10"
MAX_MATCH_NME = 50  # A larger NME means that the nearest detection is a different face.


def measure_detectors(bench: Bench) -> Rows:
    from facenet_pytorch import MTCNN

    from benchmarks import dlib_peer

    hog_detector = dlib_peer.dlib.get_frontal_face_detector()
    with patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):  # MTCNN's weights predate torch 1.6
        mtcnn = MTCNN()

    def detect_boxes_with_mtcnn(image: ImageArray) -> FloatArray:
        xyxy_boxes = mtcnn.detect(image.copy())[0]
        xyxy_boxes = np.zeros((0, 4)) if xyxy_boxes is None else xyxy_boxes.astype(float)
        return np.hstack([xyxy_boxes[:, :2], xyxy_boxes[:, 2:] - xyxy_boxes[:, :2]])

    def make_detector(model: str) -> Callable[[ImageArray], FloatArray]:
        finder = facepoints.load_finder(model)
        return lambda image: np.reshape([face.box for face in finder.faces(image)], (-1, 4))

    detectors = {
        "dlib's HOG, upsampling once": lambda image: dlib_peer.convert_to_boxes(hog_detector(image, 1)),
        "facenet-pytorch's pretrained MTCNN": detect_boxes_with_mtcnn,
    } | {f"`{model}`": make_detector(model) for model in SHIPPED_MODELS}
    labels = read_wider(bench.data_directory / WIDER_LABELS_PATH)
    images = [
        (read_image(image_path).pixels, indices) for image_path, indices in labels.group_indices_by_image().items()
    ]
    is_valid = ~labels.get_mask(labels.is_invalid)
    rows = [["detector", "missed", "false detections"]]
    for title, detect_boxes in detectors.items():
        counts = count_detections(
            (detect_boxes(image), labels.boxes[indices], is_valid[indices]) for image, indices in images
        )
        missed_cell = f"{counts['val_faces'] - counts['found']} of {counts['val_faces']}"
        rows.append([title, missed_cell, str(counts["false_detections"])])
    return rows


def measure_whole_images(bench: Bench) -> Rows:
    labels_path = bench.ibug_directory / "bench_val.xml"
    labels = read_labels(labels_path)
    interocular_px = compute_interocular_distances(labels.points, labels.boxes, IBUG)
    rows = [["model", "found", "NME with no box"]]
    for model in SHIPPED_MODELS:
        nmes = compute_nme(predict_faces(bench, str(labels_path), model, False).points, labels.points, interocular_px)
        is_detected = nmes < MAX_MATCH_NME
        rows.append([f"`{model}`", f"{is_detected.sum()} of {len(nmes)}", f"{nmes[is_detected].mean():.2f}"])
    return rows


def measure_box_scales(bench: Bench) -> Rows:
    labels = read_labels(bench.ibug_directory / "bench_val.xml")
    box_deltas = labels.boxes[:, [2, 3, 2, 3]] * [-0.5, -0.5, 1, 1]
    run = bench.get_trained_run(BOX_SCALE_RUN, core_count=1)
    models_by_title = {f"`{BOX_SCALE_RUN}`": str(run.directory)} | {f"`{name}`": name for name in SHIPPED_MODELS}
    rows = [["MAE", *(f"boxes × {scale}" for scale in BOX_SCALES)]]
    for title, model_name in models_by_title.items():
        model = load_ensemble(model_name)
        scaled_faces = (
            replace(labels, boxes=(labels.boxes + (scale - 1) * box_deltas).round()) for scale in BOX_SCALES
        )
        maes = (compute_mae(predict_annotations(model, faces).points, labels.points).mean() for faces in scaled_faces)
        rows.append([title, *(f"{mae:.2f}" for mae in maes)])
    return rows
