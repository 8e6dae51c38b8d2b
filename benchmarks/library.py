"""The library compared with MediaPipe and dlib: speed, video quality, and head pose."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

import facepoints
from benchmarks.bench import Bench, Rows, limit_to_one_core
from benchmarks.mediapipe_peer import run_mediapipe
from utils.geometry import FloatArray
from utils.images.reading import read_image

SHIPPED_MODELS = ("default", "realtime")
ROUND_COUNT = 3  # Runs are interleaved across libraries, and the minimum of each library's medians is reported.
BATCH_IMAGE_COUNT = 200
CLIP_COUNT = 6
FRAME_COUNT = 60
WARMUP_FRAME_COUNT = 10
NOISE_SIGMA = 3  # standard deviation, in gray levels
MOTION_AMPLITUDE_PX = np.array([40, 15])
MOTION_PERIOD_FRAMES = 90
MEDIAPIPE_EYE_CORNERS = [33, 263]
IBUG_EYE_CORNERS = [36, 45]


def list_imm_images(bench: Bench, view_numbers: str = "1-6") -> list[Path]:
    return sorted((bench.data_directory / "imm_face_db").glob(f"*-[{view_numbers}]?.jpg"))


def measure_call_seconds(function: Callable[[Any], object], images: Sequence[object]) -> FloatArray:
    """Return the wall time in seconds of `function` on each of `images`, after one warmup call."""
    function(images[0])
    durations = []
    for image in images:
        start_time = time.perf_counter()
        function(image)
        durations.append(time.perf_counter() - start_time)
    return np.array(durations)


def make_clip(image: np.ndarray, is_moving: bool) -> tuple[list[np.ndarray], FloatArray]:
    """Return noisy frames of `image`, and the known (frames, 2) shift of each."""
    rng = np.random.default_rng(0)
    shifts = is_moving * np.outer(
        np.sin(2 * np.pi * np.arange(FRAME_COUNT) / MOTION_PERIOD_FRAMES), MOTION_AMPLITUDE_PX
    )
    frames = []
    for shift in shifts:
        matrix = np.column_stack([np.eye(2), shift])
        frame = cv2.warpAffine(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
        frames.append(
            (frame + NOISE_SIGMA * rng.standard_normal(frame.shape, np.float32)).clip(0, 255).astype(np.uint8)
        )
    return frames, shifts


def measure_library(bench: Bench) -> Rows:
    from benchmarks import dlib_peer

    still_images = [read_image(path).pixels for path in list_imm_images(bench)[::4]]
    clip = make_clip(still_images[0], is_moving=True)[0]
    hog_detector = dlib_peer.dlib.get_frontal_face_detector()
    predictor = dlib_peer.dlib.shape_predictor(dlib_peer.PRETRAINED_PREDICTOR_PATH)

    def time_model(model_name: str) -> list[FloatArray]:
        finder = facepoints.load_finder(model_name)
        still_seconds = measure_call_seconds(
            lambda image: [face.confidence for face in finder.faces(image)], still_images
        )
        return [still_seconds, measure_call_seconds(facepoints.Tracker(finder), clip)]

    timers_by_name: dict[str, Callable[[], list[FloatArray]]] = {
        "MediaPipe 0.10.21": lambda: [run_mediapipe("stills", still_images)[1], run_mediapipe("video", clip)[1]],
        "dlib": lambda: [
            measure_call_seconds(lambda image: [predictor(image, box) for box in hog_detector(image)], still_images)
        ],
        "`default`": lambda: time_model("default"),
        "`realtime`": lambda: time_model("realtime"),
    }
    with limit_to_one_core():
        round_medians = [
            {name: list(map(np.median, measure_seconds())) for name, measure_seconds in timers_by_name.items()}
            for _ in range(ROUND_COUNT)
        ]
    rows = [["ms from a 640×480 array to points", "a still", "a tracked frame"]]
    for name in timers_by_name:
        cells = [f"{1000 * seconds:.2f}" for seconds in np.min([medians[name] for medians in round_medians], axis=0)]
        rows.append([name, *cells, ""][:3])
    return rows


def measure_batch(bench: Bench) -> Rows:
    paths = list_imm_images(bench)[:BATCH_IMAGE_COUNT]
    images_by_input_type: dict[str, Sequence[Any]] = {
        "files": paths,
        "arrays": [read_image(path).pixels for path in paths],
    }
    rows = [[f"{len(paths)} images", "a loop on one core, s", "`predict_batch`, s", "speed-up"]]
    for model in SHIPPED_MODELS:
        finder = facepoints.load_finder(model)
        for input_type, images in images_by_input_type.items():
            with limit_to_one_core():
                loop_seconds = min(measure_call_seconds(finder.faces, images).sum() for _ in range(2))
            batch_seconds = measure_call_seconds(finder.predict_batch, [images] * 2).min()
            metrics = (loop_seconds, batch_seconds, loop_seconds / batch_seconds)
            rows.append([f"`{model}`, {input_type}", *(f"{metric:.2f}" for metric in metrics)])
    return rows


def measure_video(bench: Bench) -> Rows:
    """Jitter is a static face's mean displacement per frame. Lag is the error opposite to the direction of motion."""
    metrics_by_model: dict[str, list[list[float]]] = {}
    for path in list_imm_images(bench, "1")[:CLIP_COUNT]:
        image = read_image(path).pixels
        static_frames, _ = make_clip(image, is_moving=False)
        moving_frames, shifts = make_clip(image, is_moving=True)
        directions = np.gradient(shifts, axis=0)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        for model_name in ("MediaPipe", *SHIPPED_MODELS):
            static_points, moving_points = (
                track_points(model_name, frames) for frames in (static_frames, moving_frames)
            )
            eye_corners = static_points[0, MEDIAPIPE_EYE_CORNERS if model_name == "MediaPipe" else IBUG_EYE_CORNERS]
            jitter_px = np.linalg.norm(np.diff(static_points[WARMUP_FRAME_COUNT:], axis=0), axis=-1).mean()
            errors = (moving_points - shifts[:, None] - static_points[WARMUP_FRAME_COUNT:].mean(0))[WARMUP_FRAME_COUNT:]
            lag_px = -np.vecdot(errors.mean(1), directions[WARMUP_FRAME_COUNT:]).mean()
            lengths_px = np.array([jitter_px, lag_px, np.linalg.norm(errors, axis=-1).mean()])
            metrics_by_model.setdefault(model_name, []).append(
                100 * lengths_px / np.linalg.norm(eye_corners[0] - eye_corners[1])
            )
    rows = [["% of the interocular distance", "jitter", "lag", "error while moving"]]
    return rows + [
        [model_name, *(f"{value:.3f}" for value in np.mean(values, axis=0))]
        for model_name, values in metrics_by_model.items()
    ]


def track_points(model_name: str, frames: list[np.ndarray]) -> FloatArray:
    if model_name == "MediaPipe":
        return np.array([meshes[0] for meshes in run_mediapipe("video", frames)[0]])
    tracker = facepoints.Tracker(facepoints.load_finder(model_name))
    return np.array([tracker(frame)[0].points for frame in frames])


def measure_pose(bench: Bench) -> Rows:
    """Measure yaw and roll. The expected yaw is negative in IMM's view 3, and positive in view 4."""
    yawed_paths = list_imm_images(bench, "34")
    frontal_paths = list_imm_images(bench, "1")
    expected_yaw_signs = np.array([1 if "-4" in path.name else -1 for path in yawed_paths])
    rolls = np.random.default_rng(0).uniform(-180, 180, len(frontal_paths))
    rows = [["model", "yaw has the right sign", "median yaw", "roll of rotated copies: mean error", "largest"]]
    for model in SHIPPED_MODELS:
        finder = facepoints.load_finder(model)
        yaws = expected_yaw_signs * [finder.faces(path)[0].pose.yaw for path in yawed_paths]
        roll_errors = []
        for path, roll in zip(frontal_paths, rolls, strict=True):
            rotated_image = Image.open(path).rotate(-roll, Image.Resampling.BILINEAR, expand=True)
            roll_difference = finder.faces(rotated_image)[0].pose.roll - finder.faces(path)[0].pose.roll
            roll_errors.append(abs((roll_difference - roll + 180) % 360 - 180))
        angle_cells = (f"{value:.1f}°" for value in (np.median(yaws), np.mean(roll_errors), max(roll_errors)))
        rows.append([f"`{model}`", f"{(yaws > 0).sum()} of {len(yaws)}", *angle_cells])
    return rows
