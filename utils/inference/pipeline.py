"""The stages of predict.py: points for XML files, images and videos, in the order of the arguments."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from ..annotations import Annotations, concatenate_annotations
from ..errors import format_list, warn
from ..formats.dlib_xml import read_boxes
from ..images.cropping import ScaledImage
from ..images.drawing import draw_points, get_drawing_paths, write_drawings
from ..images.reading import map_image_paths
from ..io.outputs import check_outputs, open_output
from ..parallel import map_parallel
from ..runs.run import find_default_model
from .arrays import to_scaled_image
from .confidence import LOW_CONFIDENCE_THRESHOLD, is_low_confidence
from .ensemble import Prediction
from .inputs import InputKind, get_input_kind
from .photos import Finder, load_finder, parse_boxes
from .tracking import Tracker
from .xml_boxes import predict_xml

MAX_LISTED_IMAGES = 50


def load_script_finder(
    models: Sequence[str | Path], detector: str | None = None, min_face: float | None = None
) -> Finder:
    """Load `models`, or by default find_default_model(), and print the description of each."""
    finder = load_finder(*models or [find_default_model()], detector=detector, min_face=min_face)
    for member in finder.model.members:
        print(f"Model: {member.run.description}")
        if member.run.baseline_warning:
            warn(member.run.baseline_warning)
    return finder


def predict_inputs(
    finder: Finder,
    input_paths: list[Path],
    box: list[float] | None,
    image_directory: Path | None,
    drawing_directory: Path | None,
) -> Annotations:
    kind_by_path = {input_path: get_input_kind(input_path) for input_path in input_paths}
    faces_by_xml = {
        input_path: read_boxes(input_path, image_directory)
        for input_path in input_paths
        if kind_by_path[input_path] == InputKind.XML
    }
    drawing_paths = _resolve_drawing_paths(kind_by_path, faces_by_xml, drawing_directory) if drawing_directory else {}
    results = []
    results_to_draw = []
    for kind, paths in groupby(input_paths, kind_by_path.get):
        if kind == InputKind.IMAGE:
            results.append(predict_images(finder, list(paths), box))
            results_to_draw.append(results[-1])
        elif kind == InputKind.VIDEO:
            results += [_predict_video(finder, path, box, drawing_paths.get(path)) for path in paths]
        else:
            for path in paths:
                xml_frame_faces, displayed_faces = predict_xml(finder, path, faces_by_xml[path])
                results.append(xml_frame_faces)
                results_to_draw.append(displayed_faces)
    if drawing_directory and results_to_draw:
        write_drawings(concatenate_annotations(results_to_draw), finder.model.scheme, drawing_paths)
    faces = concatenate_annotations(results)
    _warn_about_low_confidence(faces)
    return replace(
        faces,
        point_names=finder.model.scheme.names,
        is_ignored=is_low_confidence(faces),
        is_model_labelled=np.ones(len(faces), bool),
    )


def predict_images(finder: Finder, paths: list[Path], box: ArrayLike | None = None) -> Annotations:
    """Return every face of every image. Warn about images without a face; raise one error for all corrupt ones."""

    def read_input(path: Path) -> tuple[Path, ScaledImage]:
        image = to_scaled_image(path)
        parse_boxes([] if box is None else box, image, path)
        return path, image

    # Reading and predicting are separate steps, so that an error of the model is not reported for every image.
    results = map_parallel(lambda item: (item[0], finder.predict(item[1], box)), map_image_paths(read_input, paths))
    image_names = []
    predictions = []
    for path, faces in tqdm(results, "Detecting faces", len(paths), unit="image", disable=None, delay=1):
        if not faces:
            warn(f"{path}: no face found.")
        image_names += [path.as_posix()] * len(faces)
        predictions += faces
    return finder.model.to_annotations(image_names, predictions)


def _resolve_drawing_paths(
    kind_by_path: dict[Path, InputKind], faces_by_xml: dict[Path, Annotations], directory: Path
) -> dict[Path, Path]:
    """Return the output path of each image and video. Raise a UserError if one would replace a user's file."""
    image_paths = [path for path, kind in kind_by_path.items() if kind == InputKind.IMAGE]
    image_paths += [path for faces in faces_by_xml.values() for path in faces.group_indices_by_image()]
    video_paths = [path for path, kind in kind_by_path.items() if kind == InputKind.VIDEO]
    drawing_paths = get_drawing_paths(image_paths, directory, ".jpg") | get_drawing_paths(
        video_paths, directory, ".mp4"
    )
    check_outputs(drawing_paths.values(), inputs=drawing_paths)
    return drawing_paths


def _predict_video(finder: Finder, path: Path, box: list[float] | None, drawing_path: Path | None) -> Annotations:
    from ..images.video import open_video_writer, read_frames

    tracker = Tracker(finder)
    frame_indices = []
    predictions: list[Prediction] = []
    with ExitStack() as stack:
        write_frame = None
        if drawing_path:
            temporary_path = stack.enter_context(open_output(drawing_path))
            write_frame = stack.enter_context(open_video_writer(temporary_path, path))
        frames = tqdm(read_frames(path), path.name, unit="frame", disable=None, delay=1)
        for frame_index, (timestamp_seconds, pixels) in enumerate(frames):
            image = ScaledImage(pixels)
            faces = tracker.predict(image, box and parse_boxes(box, image, path))
            frame_indices += [frame_index] * len(faces)
            predictions += faces
            if write_frame:
                draw_points(pixels, np.array([face.points for face in faces]), finder.model.scheme)
                write_frame(timestamp_seconds, pixels)
    if not predictions:
        warn(f"{path}: no face found.")
    annotations = finder.model.to_annotations([path.as_posix()] * len(predictions), predictions)
    track_ids = np.array([face.track_id for face in predictions], int)
    return replace(annotations, frame_indices=np.array(frame_indices, int), track_ids=track_ids)


def _warn_about_low_confidence(faces: Annotations) -> None:
    indices = np.flatnonzero(is_low_confidence(faces))
    if faces.confidences is None or not len(indices):
        return
    lines = []
    for group_indices in faces[indices].group_indices_by_image().values():
        face_index = indices[group_indices[0]]
        suffix = f", and {len(group_indices) - 1:,} more" if len(group_indices) > 1 else ""
        lines.append(
            f"{faces.files[face_index]}: face {face_index}, confidence {faces.confidences[face_index]:.2f}{suffix}"
        )
    warn(
        f"{len(indices):,} of {len(faces):,} faces are doubtful (confidence under {LOW_CONFIDENCE_THRESHOLD}). "
        "Their rows are written, but the points may be inaccurate, or there may be no face:"
        + format_list(lines, MAX_LISTED_IMAGES)
    )
