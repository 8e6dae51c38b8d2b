"""Predict points for input boxes. Each prediction depends only on its own image, box and model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from tqdm import tqdm

from ..annotations import Annotations
from ..errors import UserError
from ..geometry import FloatArray, compute_iou, get_box_sizes
from ..images.cropping import ScaledImage
from ..images.reading import map_images, read_image, read_whole_image_boxes
from ..parallel import map_parallel
from ..runs.run import SHIPPED_DIRECTORY
from .detector import MIN_FACE_PX, Detector, load_detector
from .ensemble import Ensemble, Prediction, average_predictions
from .landmarker import PredictionMode
from .search import find_faces

BATCH_SIZE = 128
MAX_BATCH_BYTES = 40e6  # the limit on the decoded images of one batch
MIN_RESOLUTION_RATIO = 0.7  # a face that was decoded below this fraction of `box_px` is decoded again
# The range of box size divided by face size within which the detector may assign a face to the box.
MIN_BOX_SCALE = 0.35
MAX_BOX_SCALE = 12
MIN_BOX_OVERLAP = 0.7  # the intersection of the input and the detected box, divided by the smaller area

get_shipped_detector = cache(partial(load_detector, SHIPPED_DIRECTORY / "detector"))


def predict_annotations(model: Ensemble, faces: Annotations, detector: Detector | None = None) -> Annotations:
    """Return a prediction for each box of `faces`, in the same order and with the same boxes."""
    check_box_sizes(faces.boxes, faces.files)
    if model.whole_image:
        faces = replace(
            faces, boxes=read_whole_image_boxes([faces.directory / image_name for image_name in faces.files])
        )
    predictions = average_predictions([_predict_all_boxes(member, faces, detector) for member in model.split_members()])
    return replace(model.to_annotations(faces.files, predictions), directory=faces.directory)


def _predict_all_boxes(model: Ensemble, faces: Annotations, detector: Detector | None) -> list[Prediction]:
    scales = _round_scales(model.box_px / get_box_sizes(faces.boxes))

    def predict_batch(batch: dict[int, ScaledImage]) -> dict[int, Prediction]:
        indices = list(batch)
        first_predictions = model.predict_boxes(list(batch.values()), faces.boxes[indices], PredictionMode.VALIDATION)
        predictions = dict(zip(indices, first_predictions, strict=True))
        if not model.uses_alignment:
            return predictions
        points_px = np.array([prediction.points for prediction in first_predictions])
        face_sizes = get_box_sizes(model.first_member.fit_boxes(points_px))
        for index, face_px in zip(indices, face_sizes, strict=True):
            is_undersampled = scales[index] < 1 and scales[index] * face_px < MIN_RESOLUTION_RATIO * model.box_px
            if is_undersampled or needs_redetection(model, predictions[index]):
                image = read_image(faces.directory / faces.files[index], min(1, MAX_BOX_SCALE * scales[index]))
                (predictions[index],) = predict_in_image(model, image, faces.boxes[[index]], detector)
        return predictions

    predictions: dict[int, Prediction] = {}
    with tqdm(total=len(faces), desc="Predicting", unit="face", disable=None, delay=1) as progress_bar:
        # One worker predicts a batch while the next one is decoded.
        for batch_predictions in map_parallel(predict_batch, _read_batches(faces, scales), worker_count=1):
            predictions |= batch_predictions
            progress_bar.update(len(batch_predictions))
    return [predictions[index] for index in range(len(faces))]


def predict_in_image(
    model: Ensemble, image: ScaledImage, boxes: FloatArray, detector: Detector | None = None
) -> list[Prediction]:
    """Return a prediction for each of the `boxes` of one image."""

    def predict_with_member(member: Ensemble) -> list[Prediction]:
        predictions = member.predict_boxes([image] * len(boxes), boxes, PredictionMode.INPUT_BOX)
        return [
            _redetect_face(member, detector or get_shipped_detector(), image, prediction)
            if needs_redetection(member, prediction)
            else prediction
            for prediction in predictions
        ]

    return average_predictions(list(map(predict_with_member, model.split_members())))


def needs_redetection(model: Ensemble, prediction: Prediction) -> bool:
    """Return True if `model` is shipped and `prediction` is not confident."""
    # A user's run never uses the detector on a box, so that a submission is that user's own work.
    return model.is_shipped and not prediction.is_confident


def _redetect_face(model: Ensemble, detector: Detector, image: ScaledImage, prediction: Prediction) -> Prediction:
    """Return the confident face that overlaps `prediction.box` most, with that box, or else `prediction`."""
    box_px = float(get_box_sizes(prediction.box))
    region = image.extract_region(prediction.box, margin_px=0.5 * box_px / MIN_BOX_SCALE)
    # The size of a box that covers the whole image does not constrain the size of the face.
    is_whole_image = box_px > MIN_BOX_OVERLAP * np.sqrt(np.prod(image.image_size))
    min_face_px = None if is_whole_image else max(MIN_FACE_PX, box_px / MAX_BOX_SCALE)
    candidates = [
        candidate
        for candidate in find_faces(model, detector, region, min_face_px)
        if candidate.is_confident
        and compute_iou(candidate.box, prediction.box, divide_by_min_area=True) > MIN_BOX_OVERLAP
        and box_px > MIN_BOX_SCALE * get_box_sizes(candidate.box)
    ]
    best_candidate = max(
        candidates, key=lambda candidate: compute_iou(candidate.box, prediction.box), default=prediction
    )
    return replace(best_candidate, box=prediction.box)


def check_box_sizes(boxes: FloatArray, sources: Sequence[object]) -> None:
    if len(invalid_indices := np.flatnonzero(boxes[:, 2:].min(1) < 1)):
        box_text = ",".join(f"{value:g}" for value in boxes[invalid_indices[0]])
        raise UserError(
            f"{sources[invalid_indices[0]]}: the box {box_text} is smaller than a pixel. "
            "Pass its left, top, width and height in pixels, not as fractions of the image."
        )


def _round_scales(scales: FloatArray) -> FloatArray:
    """Round `scales` up to a power of two, at most 1, since JPEG decoders support only those scales."""
    return np.exp2(np.ceil(np.log2(scales))).clip(max=1)


def _read_batches(faces: Annotations, scales: FloatArray) -> Iterator[dict[int, ScaledImage]]:
    """Yield batches of images by face index. Each is decoded at `scales[index]`, independently of other faces."""

    def decode_per_face(image: ScaledImage, indices: list[int]) -> dict[int, ScaledImage]:
        path = faces.directory / faces.files[indices[0]]
        *smaller_scales, largest_scale = sorted(set(scales[indices].tolist()))
        images_by_scale = {largest_scale: image} | {scale: read_image(path, scale) for scale in smaller_scales}
        return {index: images_by_scale[scales[index]] for index in indices}

    batch: dict[int, ScaledImage] = {}
    byte_count = 0
    for images in map_images(faces, scales, decode_per_face):
        byte_count += max(image.pixels.nbytes for image in images.values())
        for index, image in images.items():
            batch[index] = image
            if len(batch) == BATCH_SIZE or byte_count > MAX_BATCH_BYTES:
                yield batch
                batch = {}
                byte_count = 0
    if batch:
        yield batch
