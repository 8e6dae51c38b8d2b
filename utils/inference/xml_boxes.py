"""Predict points for the boxes of an XML, in its coordinate frame, and measure their error if it has labels."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import UserError, warn
from ..formats.dlib_xml import has_points
from ..formats.labels import read_labels
from ..geometry import BoolArray, FloatArray, get_box_sizes
from ..images.reading import map_image_paths, read_exif_transforms, read_image
from ..metrics import compute_interocular_distances, compute_mae, compute_nme
from ..schemes import KeypointScheme
from .boxes import predict_annotations
from .ensemble import Ensemble
from .photos import Finder

MIN_ERROR_RATIO = 1.3  # a box is assigned to the stored frame only if its error there is lower by this factor


def predict_xml(finder: Finder, xml_path: Path, faces: Annotations) -> tuple[Annotations, Annotations]:
    """Return the predictions in the frame of the XML's boxes, and in the frame in which a viewer displays the images.

    These differ for EXIF-rotated images that were labelled in imglab, which ignores the EXIF orientation.
    """
    model = finder.model
    labels = _read_xml_labels(xml_path, faces)
    to_displayed = read_exif_transforms(faces)
    to_displayed[~_find_stored_frame_boxes(model, faces, to_displayed)] = np.eye(3)
    displayed_predictions = predict_annotations(model, faces.apply_transforms(to_displayed), finder.detector)
    predictions = displayed_predictions.apply_transforms(
        np.linalg.inv(to_displayed).round(9), model.scheme.flip_indices
    )
    predictions = replace(predictions, boxes=predictions.boxes.round(6))
    if labels:
        print(_format_error_metrics(predictions, labels.reorder_points(model.scheme.names), model.scheme))
    return predictions, displayed_predictions


def _read_xml_labels(xml_path: Path, faces: Annotations) -> Annotations | None:
    if not has_points(xml_path):
        return None
    warn(
        f"{xml_path} has labels, so it is a training or validation list and not Kaggle's test file, which has only "
        "boxes. Do not submit these rows. If the model was trained on these faces, its error on them is optimistic."
    )
    try:
        return read_labels(xml_path, faces.directory, keep_ignored=True)
    except UserError as error:
        warn(f"The error is not measured: {error}")
        return None


def _find_stored_frame_boxes(model: Ensemble, faces: Annotations, to_displayed: FloatArray) -> BoolArray:
    """Return a mask of the boxes that are in the stored frame, determined by the model's error in both frames."""
    is_in_stored_frame = np.zeros(len(faces), bool)
    indices = np.flatnonzero((to_displayed != np.eye(3)).any((1, 2)))
    oriented_faces = faces[indices]
    box_pairs = np.stack([oriented_faces.boxes, oriented_faces.apply_transforms(to_displayed[indices]).boxes], 1)
    indices_by_image = oriented_faces.group_indices_by_image()
    landmarker = model.first_member

    def compare_coordinate_frames(image_path: Path) -> None:
        for index in indices_by_image[image_path]:
            boxes = box_pairs[index]
            image = read_image(image_path, min(1, model.box_px / float(get_box_sizes(boxes[0]))))
            is_outside = (boxes[:, :2] >= image.image_size).any(1)
            estimate = landmarker.estimate_points([image] * 2, landmarker.run.recipe.get_crop_transforms(boxes))
            errors = estimate.expected_errors if landmarker.has_error_head else None
            if errors is None:
                errors = landmarker.compute_flip_disagreements([image] * 2, estimate.points)
            displayed_error, stored_error = np.where(is_outside, np.inf, errors.mean(1))
            is_in_stored_frame[indices[index]] = displayed_error > MIN_ERROR_RATIO * stored_error

    if not model.whole_image:
        list(map_image_paths(compare_coordinate_frames, indices_by_image))
    return is_in_stored_frame


def _format_error_metrics(predictions: Annotations, labels: Annotations, scheme: KeypointScheme) -> str:
    if labels.points.shape != predictions.points.shape:
        return f"The error is not measured: the labels have {labels.points.shape[1]} points, the model {scheme.count}."
    is_labelled = np.isfinite(labels.points).any((1, 2))
    points = predictions.points[is_labelled]
    targets = labels.points[is_labelled]
    interocular_px = compute_interocular_distances(targets, labels.boxes[is_labelled], scheme)
    return (
        f"Error on {len(targets):,} labelled faces: MAE {compute_mae(points, targets).mean():.3f} px  "
        f"NME {compute_nme(points, targets, interocular_px).mean():.3f}"
    )
