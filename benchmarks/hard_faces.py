"""Difficult real faces outside every training set: failure rates, closed eyes, and confidence calibration."""

from functools import cache
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import facepoints
from benchmarks.bench import Bench, Rows
from benchmarks.mediapipe_peer import run_mediapipe
from utils.annotations import Annotations
from utils.formats.labels import read_labels
from utils.formats.wider import read_wider
from utils.geometry import BoolArray, FloatArray, compute_iou, get_box_sizes
from utils.images.reading import read_image
from utils.inference.confidence import LOW_CONFIDENCE_THRESHOLD
from utils.io.files import read_json

SHIPPED_MODELS = ("default", "realtime")
WFLW_LABELS_PATH = "wflw/list_98pt_rect_attr_test.txt"
MERL_LABELS_PATH = "merl_rav/val.json"
WFLW_TO_IBUG = np.r_[0:33:2, 33:38, 42:47, 51:60, 60, 61, 63, 64, 65, 67, 68, 69, 71, 72, 73, 75, 76:96]
INNER_POINTS = slice(17, None)  # WFLW labels the jaw differently, so only the other 51 points are scored.
MAX_NME = 10
MAX_BOX_ERROR = 5  # Failure threshold for MERL-RAV, whose profiles have no interocular distance.
CLOSED_LABEL_OPENNESS = 0.1
CLOSED_PREDICTED_OPENNESS = 0.15
OPEN_LABEL_OPENNESS = 0.2
MAX_REFERENCE_WIDTH_PX = 200
REFERENCE_FACE_COUNT = 100


class FacePredictions(NamedTuple):
    """One prediction per labelled face. All values are NaN for an undetected face."""

    points: FloatArray
    expected_errors: FloatArray
    confidences: FloatArray


@cache
def read_faces(bench: Bench, labels_path: str) -> Annotations:
    faces = read_labels(
        bench.data_directory / labels_path,
        bench.data_directory / "merl_rav/images" if labels_path == MERL_LABELS_PATH else None,
    )
    points = faces.points[:, WFLW_TO_IBUG] if labels_path == WFLW_LABELS_PATH else faces.points
    return Annotations(faces.files, faces.boxes, points, faces.directory)


@cache
def predict_faces(bench: Bench, labels_path: str, model: str, use_boxes: bool) -> FacePredictions:
    """Without `use_boxes`, each labelled face is matched to the nearest detection in its image."""
    labels = read_faces(bench, labels_path)
    finder = facepoints.load_finder(model)
    predictions = FacePredictions(*(np.full((len(labels), *shape), np.nan) for shape in ((68, 2), (68,), ())))
    for index, (image_name, box, points) in enumerate(zip(labels.files, labels.boxes, labels.points, strict=True)):
        if faces := finder.faces(labels.directory / image_name, [box] if use_boxes else None):
            face = min(faces, key=lambda face: np.nanmean(abs(face.points - points)))
            predictions.points[index] = face.points
            predictions.expected_errors[index] = face.expected_error
            predictions.confidences[index] = face.confidence
    return predictions


def compute_interocular_distances(labels: FloatArray) -> FloatArray:
    return np.linalg.norm(labels[:, 36] - labels[:, 45], axis=-1)


def compute_inner_nme(points: FloatArray, labels: FloatArray) -> FloatArray:
    """Return the NME of INNER_POINTS for each face, or infinity for an undetected face."""
    errors = np.linalg.norm(points - labels, axis=-1)[:, INNER_POINTS].mean(1)
    return np.nan_to_num(100 * errors / compute_interocular_distances(labels), nan=np.inf)


def compute_box_errors(points: FloatArray, labels: FloatArray) -> FloatArray:
    """Return the mean error of the labelled points, in percent of the size of their bounding box."""
    errors = np.linalg.norm(points - labels, axis=-1).mean(1, where=np.isfinite(labels[..., 0]))
    sizes = np.sqrt((np.nanmax(labels, 1) - np.nanmin(labels, 1)).prod(1))
    return np.nan_to_num(100 * errors / sizes, nan=np.inf)


def predict_points_with_mediapipe(bench: Bench, labels: Annotations) -> FloatArray:
    """Return points for `labels`, NaN if undetected. Each is the nearest mesh vertex on iBUG's validation faces."""
    reference_faces = read_labels(bench.ibug_directory / "bench_val.xml")
    small_face_indices = np.flatnonzero(reference_faces.boxes[:, 2] < MAX_REFERENCE_WIDTH_PX)
    reference_faces = reference_faces[small_face_indices[:REFERENCE_FACE_COUNT]]
    images = [
        read_image(faces.directory / image_name).pixels
        for faces in (reference_faces, labels)
        for image_name in faces.files
    ]
    meshes = run_mediapipe("stills", images)[0]
    distances = [
        np.linalg.norm(points[:, None] - image_meshes[0], axis=-1) / box_size
        for points, box_size, image_meshes in zip(
            reference_faces.points, get_box_sizes(reference_faces.boxes), meshes, strict=False
        )
        if len(image_meshes) == 1
    ]
    vertex_indices = np.median(distances, axis=0).argmin(1)
    predicted_points = np.full_like(labels.points, np.nan)
    for index, image_meshes in enumerate(meshes[len(reference_faces) :]):
        if len(image_meshes):
            mesh_errors = np.nanmean(abs(image_meshes[:, vertex_indices] - labels.points[index]), (1, 2))
            predicted_points[index] = image_meshes[mesh_errors.argmin(), vertex_indices]
    return predicted_points


def tabulate_failures(bench: Bench, labels_path: str, masks_by_group: dict[str, BoolArray]) -> Rows:
    labels = read_faces(bench, labels_path)
    predictions = {"MediaPipe, no box": predict_points_with_mediapipe(bench, labels)}
    for model in SHIPPED_MODELS:
        predictions[f"`{model}`, no box"] = predict_faces(bench, labels_path, model, False).points
        predictions[f"`{model}`, from the given box"] = predict_faces(bench, labels_path, model, True).points
    compute_errors, max_error = (
        (compute_inner_nme, MAX_NME) if labels_path == WFLW_LABELS_PATH else (compute_box_errors, MAX_BOX_ERROR)
    )
    rows = [["failures", *(f"{mask.sum()} {group}" for group, mask in masks_by_group.items()), "median error"]]
    for title, points in predictions.items():
        errors = compute_errors(points, labels.points)
        failure_rates = [f"{(errors[mask] > max_error).mean():.1%}" for mask in masks_by_group.values()]
        rows.append([title, *failure_rates, f"{np.median(errors):.2f}"])
    return rows


def measure_wflw(bench: Bench) -> Rows:
    attributes = np.loadtxt(bench.data_directory / WFLW_LABELS_PATH, usecols=range(200, 206)) == 1
    masks_by_group = {"faces": attributes.any(1), "occluded": attributes[:, 4], "large poses": attributes[:, 0]}
    return tabulate_failures(bench, WFLW_LABELS_PATH, masks_by_group)


def measure_profiles(bench: Bench) -> Rows:
    annotations = read_json(bench.data_directory / MERL_LABELS_PATH)["annotations"]
    is_profile = np.array([annotation.get("pose") in ("left", "right") for annotation in annotations])
    return tabulate_failures(bench, MERL_LABELS_PATH, {"profiles": is_profile, "other faces": ~is_profile})


def compute_eye_openness(points: FloatArray) -> FloatArray:
    """Return the height divided by the width of both eyes of (N, 68, 2) points, as (2N,)."""
    eyes = points[:, 36:48].reshape(-1, 6, 2)
    heights = np.linalg.norm(eyes[:, [1, 2]] - eyes[:, [5, 4]], axis=-1).mean(1)
    return heights / np.linalg.norm(eyes[:, 0] - eyes[:, 3], axis=-1)


def measure_closed_eyes(bench: Bench) -> Rows:
    labels_paths = (str(bench.ibug_directory / "bench_val.xml"), WFLW_LABELS_PATH, MERL_LABELS_PATH)
    label_openness = compute_eye_openness(
        np.concatenate([read_faces(bench, labels_path).points for labels_path in labels_paths])
    )
    rows = [[f"predicted openness under {CLOSED_PREDICTED_OPENNESS}", "closed eyes", "open eyes"]]
    for model in SHIPPED_MODELS:
        points = np.concatenate([predict_faces(bench, labels_path, model, True).points for labels_path in labels_paths])
        is_closed = compute_eye_openness(points) < CLOSED_PREDICTED_OPENNESS
        masks = (label_openness < CLOSED_LABEL_OPENNESS, label_openness > OPEN_LABEL_OPENNESS)
        rows.append([f"`{model}`", *(f"{is_closed[mask].sum()} of {mask.sum():,}" for mask in masks)])
    return rows


def compute_roc_auc(predictions: FacePredictions, labels: FloatArray) -> float:
    """Return the probability that a face with NME <= MAX_NME has a higher confidence than a detected failure."""
    errors = compute_inner_nme(predictions.points, labels)
    has_failed = np.isfinite(errors) & (errors > MAX_NME)
    return float((predictions.confidences[errors <= MAX_NME, None] > predictions.confidences[has_failed]).mean())


def predict_background_confidences(bench: Bench, model: str) -> FloatArray:
    """Return the confidences for random square boxes in WIDER's validation images that overlap no labelled face."""
    faces = read_wider(bench.data_directory / "wider_face/wider_face_split/wider_face_val_bbx_gt.txt")
    finder = facepoints.load_finder(model)
    rng = np.random.default_rng(1)
    confidences = []
    for path, indices in faces.group_indices_by_image().items():
        image_size = np.array(read_image(path).image_size)
        for size in rng.uniform(0.15, 0.6, 3) * image_size.min():
            box = np.array([*rng.uniform(0, image_size - size), size, size]).round()
            if not compute_iou(box, faces.boxes[indices]).any():
                confidences.append(finder.faces(path, [box])[0].confidence)
    return np.array(confidences)


def measure_confidence(bench: Bench) -> Rows:
    """Also plot the expected error against the actual error, as expected_error.png in --work."""
    labels = read_faces(bench, WFLW_LABELS_PATH).points
    interocular_px = compute_interocular_distances(labels)[:, None]
    figure = Figure(figsize=(4.5, 4.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xscale": "log", "yscale": "log"})
    rows = [["model", "ROC area: no box", "given box", "expected / real error", "doubtful: no face", "doubtful: iBUG"]]
    for model in SHIPPED_MODELS:
        detected_predictions, box_predictions = (
            predict_faces(bench, WFLW_LABELS_PATH, model, use_boxes) for use_boxes in (False, True)
        )
        expected_errors = (100 * box_predictions.expected_errors / interocular_px)[:, INNER_POINTS].ravel()
        errors_px = np.linalg.norm(box_predictions.points - labels, axis=-1)
        actual_errors = (100 * errors_px / interocular_px)[:, INNER_POINTS].ravel()
        ibug_confidences = predict_faces(bench, str(bench.ibug_directory / "bench_val.xml"), model, True).confidences
        low_confidence_masks = (
            confidences < LOW_CONFIDENCE_THRESHOLD
            for confidences in (predict_background_confidences(bench, model), ibug_confidences)
        )
        auc_cells = (
            f"{compute_roc_auc(predictions, labels):.3f}" for predictions in (detected_predictions, box_predictions)
        )
        error_ratio = f"{expected_errors.mean() / actual_errors.mean():.2f}"
        rows.append(
            [f"`{model}`", *auc_cells, error_ratio, *(f"{mask.sum()} of {len(mask)}" for mask in low_confidence_masks)]
        )
        bins = np.array_split(np.argsort(expected_errors), 12)
        axes.plot(
            *([values[indices].mean() for indices in bins] for values in (expected_errors, actual_errors)),
            "o-",
            label=model,
        )
    axes.axline((1, 1), (10, 10), color="gray", linestyle=":", label="equal")
    ticks = [2, 5, 10, 20]
    axes.set(
        xlabel="expected error (% of interocular distance)", ylabel="real error", title="WFLW's points, in 12 bins"
    )
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(bench.work_directory / "expected_error.png", dpi=110)
    return rows
