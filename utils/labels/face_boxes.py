"""Labels relative to the faces that the shipped model detects, and the boxes that the recipes expect.

A `mean_shape` has the (P,) mean points of a scheme, as fractions of the box that dlib's detector returns for an
upright face. Distances are in sizes of that box.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from ..annotations import Annotations
from ..geometry import BoolArray, FloatArray, get_box_centers, get_box_sizes, make_square_boxes, transform_points
from ..images.cropping import ImageArray
from ..images.reading import map_images, read_whole_image_boxes
from ..metrics import compute_nanmean
from ..procrustes import (
    KNOWN_SHAPES,
    ComplexArray,
    Similarities,
    align_to_shape,
    compute_median_shape,
    compute_radii,
    fit_shape,
    to_complex,
    to_xy,
)
from ..schemes import IBUG

BOX_CENTER = 0.5 + 0.5j
DECODED_BOX_SIZE_PX = 400
SAMPLE_SIZE = 16  # the number of faces that the model is run on, for a decision about the whole file
MAX_FACE_DISTANCE = 0.8  # the distance from the centroid of the labels to the center of a detected face

# Limits of the mean distance between the labels and the mean shape in the detected box.
MAX_CONSISTENT_ERROR = 0.2
MAX_ON_FACE_ERROR = 0.18
MAX_CONFIRMED_ERROR = 0.1
MIN_CONSISTENT_FRACTION = 0.4  # the fraction of the sample that is consistent if the points are on human faces
MIN_ON_FACE_FRACTION = 0.35  # if a smaller fraction of the detections match, the labels have a systematic offset
MIN_DETECTION_COUNT = 4

MIN_SHAPE_RADIUS = 0.1  # a smaller mean shape does not determine the size of the face
MAX_MEDIAN_ZOOM = 1.2  # above this or MAX_MEDIAN_OFFSET, every box of the file is refitted
MAX_MEDIAN_OFFSET = 0.13
MAX_ZOOM = 1.5  # above this zoom, a single box is refitted
MAX_SPARSE_ZOOM = 2  # with up to MAX_SPARSE_POINT_COUNT points, the pose affects the fitted size more
MAX_SPARSE_POINT_COUNT = 20


def estimate_mean_shape(faces: Annotations) -> ComplexArray | None:
    """Return the mean shape of the labelled points, or None if they do not lie on human faces."""
    box_points = _map_to_detected_boxes(_select_sample(faces), MAX_FACE_DISTANCE)
    mean_shape = compute_median_shape(box_points)
    is_consistent = compute_nanmean(abs(box_points - mean_shape)) < MAX_CONSISTENT_ERROR
    if is_consistent.mean() < MIN_CONSISTENT_FRACTION:
        return None
    aligned_points = align_to_shape(mean_shape, to_complex(faces.points))  # fills the points missing in the sample
    return np.where(np.isnan(mean_shape), compute_median_shape(aligned_points), mean_shape)


def has_systematic_offset(faces: Annotations, mean_shape: ComplexArray) -> bool:
    """Return True if under MIN_ON_FACE_FRACTION of at least MIN_DETECTION_COUNT detections match their labels."""
    box_points = _map_to_detected_boxes(_select_sample(faces), max_distance=np.inf)
    errors = compute_nanmean(abs(box_points - mean_shape))
    is_on_face = errors[np.isfinite(errors)] < MAX_ON_FACE_ERROR
    return len(is_on_face) >= MIN_DETECTION_COUNT and bool(is_on_face.mean() < MIN_ON_FACE_FRACTION)


def is_confirmed_by_model(faces: Annotations, mean_shape: ComplexArray) -> BoolArray:
    """Return the mask of the labels for which the model detects a face of the same position, scale and rotation."""
    box_points = _map_to_detected_boxes(faces, MAX_FACE_DISTANCE)
    return compute_nanmean(abs(box_points - mean_shape)) < MAX_CONFIRMED_ERROR


def refit_face_boxes(faces: Annotations, mean_shape: ComplexArray) -> Annotations:
    """Compute from the points each box that is absent, or whose size or position is unlike that of dlib's box."""
    if compute_radii(mean_shape)[0] > MIN_SHAPE_RADIUS:
        box_to_image = fit_shape(mean_shape, to_complex(faces.points))
    else:
        box_to_image = _detect_boxes(faces, MAX_FACE_DISTANCE)
    centers = to_xy(box_to_image.apply(BOX_CENTER)[:, 0]) - 0.5
    fitted_boxes = make_square_boxes(centers, box_to_image.scales)
    is_fitted = np.isfinite(fitted_boxes).all(1)
    if not is_fitted.any():
        return faces

    log_zooms = abs(np.log(get_box_sizes(faces.boxes) / box_to_image.scales))
    offsets = np.linalg.norm(get_box_centers(faces.boxes) - centers, axis=1) / box_to_image.scales
    if np.nanmedian(log_zooms) > np.log(MAX_MEDIAN_ZOOM) or np.nanmedian(offsets) > MAX_MEDIAN_OFFSET:
        needs_refit = is_fitted
    else:
        max_zoom = MAX_ZOOM if len(mean_shape) > MAX_SPARSE_POINT_COUNT else MAX_SPARSE_ZOOM
        needs_refit = log_zooms > np.log(max_zoom)
    is_box_missing = faces.get_mask(faces.is_box_from_points)
    if refitted_count := (needs_refit & ~is_box_missing).sum():
        print(
            f"{refitted_count:,} boxes differ from a face detector's in size or position. "
            "They are refitted to the points."
        )
    is_replaced = is_fitted & (needs_refit | is_box_missing)
    return replace(faces, boxes=np.where(is_replaced[:, None], fitted_boxes, faces.boxes))


def use_whole_image_boxes(objects: Annotations) -> Annotations:
    """If no label has a box and each image has one object, use the image as the box, as prediction does."""
    indices_by_path = objects.group_indices_by_image()
    if len(indices_by_path) < len(objects) or not objects.get_mask(objects.is_box_from_points).all():
        return objects
    print("The labels have no boxes and are not on faces, so the model's input is the whole image.")
    return replace(objects, boxes=read_whole_image_boxes(indices_by_path))


@cache
def load_face_finder() -> Callable[[ImageArray], FloatArray]:
    from ..inference.photos import load_finder  # deferred: most data sets do not need the model

    return load_finder("realtime")


def _select_sample(faces: Annotations) -> Annotations:
    indices = np.linspace(0, len(faces) - 1, SAMPLE_SIZE).astype(int)
    return faces[np.unique(indices)]


def _map_to_detected_boxes(faces: Annotations, max_distance: float) -> ComplexArray:
    """Return the (N, P) labelled points as fractions of the box of the nearest detected face, or NaN."""
    return _detect_boxes(faces, max_distance).apply_inverse(to_complex(faces.points))


def _detect_boxes(faces: Annotations, max_distance: float) -> Similarities:
    """Return for each label the transform from box fractions to pixels of the nearest detected face, or NaN."""
    centroids = compute_nanmean(to_complex(faces.points), keepdims=True)
    nearest_transforms = Similarities(np.full_like(centroids, np.nan), np.full_like(centroids, np.nan))
    scales = DECODED_BOX_SIZE_PX / get_box_sizes(faces.boxes)
    for image, indices in map_images(faces, scales, lambda image, indices: (image, indices), check_boxes=False):
        points = transform_points(np.linalg.inv(image.image_to_pixels), load_face_finder()(image.pixels))
        detections = fit_shape(KNOWN_SHAPES[IBUG.name], to_complex(points))
        for index in indices:
            distances = abs(detections.apply_inverse(centroids[index]) - BOX_CENTER)[:, 0]
            if (distances < max_distance).any():
                detection_index = np.nanargmin(distances)
                nearest_transforms.factors[index] = detections.factors[detection_index]
                nearest_transforms.shifts[index] = detections.shifts[detection_index]
    return nearest_transforms
