"""Custom keypoints from 10 to 100 labelled images: `train.py finetune` compared with dlib's trainer."""

from dataclasses import replace
from pathlib import Path

from benchmarks import dlib_peer
from benchmarks.bench import Bench, Rows
from benchmarks.labels import prepare_custom_points
from utils.annotations import Annotations
from utils.data.cache import read_cache
from utils.formats.dlib_xml import write_labels
from utils.formats.labels import read_labels
from utils.geometry import FloatArray, compute_iou
from utils.images.reading import read_image
from utils.inference.boxes import predict_annotations
from utils.inference.detector import load_detector
from utils.inference.ensemble import load_ensemble
from utils.metrics import compute_nme

DATASET_NAMES = ("IMM", "LFW", "WFLW")
IMAGE_COUNTS = (10, 30, 100)
ABLATION_IMAGE_COUNT = 30  # The two slowest METHODS are measured only at this image count.
DLIB_SMALL_SET_OPTIONS = {"oversampling_amount": 300, "nu": 0.05, "tree_depth": 2}  # from dlib's own example
MIN_DETECTION_IOU = 0.3
METHODS = ("dlib, defaults", "dlib, for small sets", "from ImageNet", "`finetune`", "from the detector's boxes")


def measure_finetune(bench: Bench) -> Rows:
    rows = [["points", "images", *METHODS]]
    for dataset_name in DATASET_NAMES:
        for image_count in IMAGE_COUNTS:
            rows.append([dataset_name, str(image_count), *_measure_methods(bench, dataset_name, image_count)])
    return rows


def _measure_methods(bench: Bench, dataset_name: str, image_count: int) -> list[str]:
    """Return the validation NME of each of METHODS."""
    cache_directory = prepare_custom_points(bench, dataset_name, image_count)
    cache = read_cache(cache_directory)
    targets = cache.faces.points[cache.is_validation]
    interocular_px = cache.interocular_px[cache.is_validation]
    validation_faces = read_labels(cache_directory / "val.xml")

    def format_nme(points: FloatArray) -> str:
        return f"{compute_nme(points, targets, interocular_px).mean():.2f}"

    def evaluate_dlib(directory_name: str, **options: float) -> str:
        predictor = _train_dlib(cache_directory / "train.xml", cache_directory / directory_name, **options)
        return format_nme(dlib_peer.predict_points(predictor, validation_faces))

    def evaluate_run(arguments: str, faces: Annotations) -> str:
        run = bench.get_trained_run(arguments, cache_directory, core_count=1)
        return format_nme(predict_annotations(load_ensemble(run.directory), faces).points)

    has_ablations = image_count == ABLATION_IMAGE_COUNT
    return [
        evaluate_dlib("dlib-defaults"),
        evaluate_dlib("dlib-small-set", **DLIB_SMALL_SET_OPTIONS) if has_ablations else "",
        evaluate_run("finetune --start-from=", validation_faces) if has_ablations else "",
        evaluate_run("finetune", validation_faces),
        evaluate_run("finetune", _substitute_detected_boxes(validation_faces)),
    ]


def _train_dlib(labels_path: Path, directory: Path, **options: float) -> object:
    directory.mkdir(exist_ok=True)
    labels_copy_path = directory / "train.xml"
    if not labels_copy_path.exists():
        write_labels(labels_copy_path, read_labels(labels_path))
    return dlib_peer.train_predictor(labels_copy_path, directory, **options)[0]


def _substitute_detected_boxes(faces: Annotations) -> Annotations:
    """Replace each box with the detection of highest IoU, if that IoU exceeds MIN_DETECTION_IOU."""
    detector = load_detector()
    boxes = faces.boxes.copy()
    for index, image_name in enumerate(faces.files):
        detected_boxes = detector.detect(read_image(faces.directory / image_name)).boxes
        ious = compute_iou(detected_boxes, boxes[index])
        if ious.max(initial=0) > MIN_DETECTION_IOU:
            boxes[index] = detected_boxes[ious.argmax()]
    return replace(faces, boxes=boxes)
