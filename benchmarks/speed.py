"""Throughput compared with peers: training steps, points from boxes, and morph frames."""

from functools import partial
from pathlib import Path

import numpy as np
from skimage.transform import PiecewiseAffineTransform, warp

from benchmarks import dlib_peer, tutorial
from benchmarks.bench import Bench, Rows, limit_to_one_core, measure_min_seconds
from benchmarks.command_inputs import CommandInputs
from benchmarks.steps import create_workload, measure_faces_per_second
from utils.data.cache import read_cache
from utils.formats.labels import read_labels
from utils.images.cropping import extract_crops
from utils.images.reading import read_image
from utils.inference.landmarker import Landmarker, load_landmarker
from utils.morphing.alignment import align_faces
from utils.morphing.mesh import BORDER_POINTS
from utils.morphing.rendering import AlignedFace, render_transition
from utils.runs.device import select_hardware
from utils.runs.networks import TorchBackend, load_network
from utils.runs.run import read_finished_run
from utils.schemes import IBUG

TRAINING_WORKLOADS = (("part3", 224), ("kaggle-cpu", 64), ("kaggle-cpu", 160), ("realtime", 112))  # recipe, size
TRAINING_SECONDS = 5  # duration of each workload
PREDICTION_FACE_COUNT = 128
MORPH_PX = 512
MORPH_FRAME_COUNT = 21


def measure_training(bench: Bench) -> Rows:
    cache = read_cache(bench.prepare_dataset("ibug"))
    hardware = select_hardware()
    tutorial_faces_per_second = tutorial.measure_images_per_second(
        read_labels(bench.ibug_directory / "bench_train.xml"), hardware.device
    )
    rows = [["pipeline", "faces per second"], ["tutorial-style", f"{tutorial_faces_per_second:.0f}"]]
    for recipe_name, size in TRAINING_WORKLOADS:
        faces_per_second = measure_faces_per_second(
            create_workload(recipe_name, cache, hardware, size=size), TRAINING_SECONDS
        )
        rows.append([f"`{recipe_name}` at {size} px", f"{faces_per_second:.0f}"])
    return rows


def measure_landmarks(bench: Bench) -> Rows:
    """Time the prediction of points from decoded images and given boxes."""
    faces = read_labels(bench.ibug_directory / "bench_val.xml")[np.arange(PREDICTION_FACE_COUNT)]
    images = [read_image(faces.directory / image_name) for image_name in faces.files]
    dlib_predictor = dlib_peer.dlib.shape_predictor(dlib_peer.PRETRAINED_PREDICTOR_PATH)
    rectangles = [dlib_peer.convert_to_rectangle(box) for box in faces.boxes]

    def predict_points_with_dlib() -> None:
        for image, rectangle in zip(images, rectangles, strict=True):
            dlib_predictor(image.pixels, rectangle)

    landmarkers = {}
    for model_name in ("realtime", "default"):
        run = read_finished_run(Path(model_name))
        landmarkers[f"`{model_name}`, ONNX Runtime, int8"] = load_landmarker(run)
        torch_backend = TorchBackend(load_network(run), run.recipe.grey, select_hardware("cpu"))
        landmarkers[f"`{model_name}`, torch"] = Landmarker(run, torch_backend)
    forest_directory = CommandInputs(bench, bench.work_directory).forest_run
    landmarkers["`forest`"] = load_landmarker(read_finished_run(forest_directory))
    with limit_to_one_core():
        seconds_by_title = {"dlib's stock predictor": measure_min_seconds(predict_points_with_dlib)}
        for title, landmarker in landmarkers.items():
            seconds_by_title[title] = measure_min_seconds(
                partial(landmarker.predict, images, faces.boxes), repeat_count=2
            )
    rows = [["model, one core", "ms per face", "faces per second"]]
    for title, seconds in seconds_by_title.items():
        rows.append([title, f"{1000 * seconds / len(faces):.2f}", f"{len(faces) / seconds:,.0f}"])
    return rows


def measure_morph(bench: Bench) -> Rows:
    faces = read_labels(bench.ibug_directory / "bench_val.xml")[np.arange(2)]
    images = [read_image(faces.directory / image_name) for image_name in faces.files]
    crop_transforms, points = align_faces(faces, IBUG, MORPH_PX)
    crops = extract_crops(images, crop_transforms, (MORPH_PX, MORPH_PX))
    vertices = np.array([np.concatenate([shape, BORDER_POINTS * (MORPH_PX - 1)]) for shape in points])
    start_face, end_face = map(AlignedFace, crops, points)

    def render_frame_with_scikit_image() -> np.ndarray:
        transforms = [
            PiecewiseAffineTransform.from_estimate(vertices.mean(0), source_vertices) for source_vertices in vertices
        ]
        blended_frame = (warp(crops[0], transforms[0]) + warp(crops[1], transforms[1])) / 2
        return np.asarray(255 * blended_frame, np.uint8)

    with limit_to_one_core():
        peer_seconds = measure_min_seconds(render_frame_with_scikit_image)
        transition_seconds = measure_min_seconds(
            lambda: list(render_transition(start_face, end_face, MORPH_FRAME_COUNT))
        )
    warped_frame_count = MORPH_FRAME_COUNT - 1  # The last frame is `end_face`, which needs no warp.
    return [
        [f"{MORPH_PX}×{MORPH_PX}, one core", "frames per second"],
        ["scikit-image", f"{1 / peer_seconds:.1f}"],
        ["`morph.py`", f"{warped_frame_count / transition_seconds:.0f}"],
    ]
