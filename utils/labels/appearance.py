"""The label check that uses the pixels: at correct points, the image gradients resemble those of the other faces.

A face's *similarity* is the cosine between the gradient features at its points and their mean over the other faces.
Real data sets have a median similarity of 0.4 to 0.8.
"""

from itertools import product

import cv2
import numpy as np

from ..annotations import Annotations
from ..errors import warn
from ..geometry import BoolArray, FloatArray, transform_to_crop
from ..images.cropping import ImageArray
from ..procrustes import KNOWN_SHAPES
from ..schemes import KeypointScheme
from .face_boxes import MAX_SPARSE_POINT_COUNT, has_systematic_offset
from .thumbnails import FACE_THUMBNAIL_SIZE, FaceThumbnails

MIN_FACE_COUNT = 8
MIN_POINT_COUNT = 3
MAX_REFERENCE_COUNT = 200  # the maximum number of faces whose features are averaged
NEIGHBOR_COUNT = 10  # the number of reference faces with the most similar shape
CONTRAST_FLOOR = 8  # added to the gradient magnitude, so that normalization does not amplify noise
# (K, 2) grids of offsets. A scheme with up to MAX_SPARSE_POINT_COUNT points uses the larger patch.
SPARSE_PATCH_OFFSETS_PX = np.array(list(product(range(-6, 7, 2), repeat=2)), np.float32)
DENSE_PATCH_OFFSETS_PX = np.array(list(product(range(-2, 3, 2), repeat=2)), np.float32)
SEARCH_OFFSETS_PX = np.array(list(product([0, -2, 2, -4, 4, -6, 6, -8, 8], repeat=2)))

# Thresholds for the median similarity of a file.
OFFSET_TEST_MEDIAN = 0.5  # below this, the shipped model tests whether all labels have the same error
MIN_MEDIAN = 0.12  # below this, the whole file is invalid, or the objects have no common appearance
MIN_FACE_POINT_COUNT = 5  # human faces with this many points always have a common appearance

# Thresholds for the similarity of one face, as multiples of the median.
SEARCH_THRESHOLD = 0.7  # below this, the points are shifted by SEARCH_OFFSETS_PX
LOW_SIMILARITY_THRESHOLD = 0.35
MAX_GAIN = 0.22  # the limit of the similarity's increase at the best shift
MAX_LOW_SIMILARITY_GAIN = 0.12  # replaces MAX_GAIN below LOW_SIMILARITY_THRESHOLD

# A similarity below both of these limits is a mismatch, regardless of its gain.
MIN_SQUARED_MEDIANS = 0.3
MAX_DEVIATIONS_BELOW_MEDIAN = 1.8

# The limits are multiplied by 1 + FACE_COUNT_MARGIN / face_count + POINT_COUNT_MARGIN / point_count.
FACE_COUNT_MARGIN = 10
POINT_COUNT_MARGIN = 2


def find_mismatches(faces: Annotations, scheme: KeypointScheme, thumbnails: FaceThumbnails) -> BoolArray:
    """Return the mask of the faces whose points do not match their image."""
    if len(faces) < MIN_FACE_COUNT or scheme.count < MIN_POINT_COUNT:
        return np.zeros(len(faces), bool)
    points = transform_to_crop(thumbnails.crop_transforms, faces.points)
    similarities = compute_similarities(thumbnails.pixels, points, range(len(faces)))
    median_similarity = np.median(similarities)
    known_shape = KNOWN_SHAPES.get(scheme.name)
    if median_similarity < OFFSET_TEST_MEDIAN and known_shape is not None and has_systematic_offset(faces, known_shape):
        return np.ones(len(faces), bool)
    if median_similarity >= MIN_MEDIAN:
        return _find_local_mismatches(thumbnails.pixels, points, similarities)
    if scheme.is_face and scheme.count >= MIN_FACE_POINT_COUNT:
        return similarities < 2 * MIN_MEDIAN
    warn("The images have no common appearance at the labelled points. Check in scheme.png that the labels match.")
    return np.zeros(len(faces), bool)


def compute_similarities(thumbnails: ImageArray, points: FloatArray, reference_indices: range) -> FloatArray:
    """Return the (N,) similarities to the faces at `reference_indices`. `points` are fractions of the thumbnails."""
    reference_features = _extract_reference_features(thumbnails, points, reference_indices)
    feature_sum = np.sum(list(reference_features.values()), 0)
    similarities = []
    for index, thumbnail in enumerate(thumbnails):
        template = feature_sum - reference_features.get(index, 0)  # a face is never its own reference
        features = _extract_features(thumbnail, points[index])
        similarities.append(_compute_cosines(features, template, points[index]))
    return np.array(similarities)


def _find_local_mismatches(thumbnails: ImageArray, points: FloatArray, similarities: FloatArray) -> BoolArray:
    """Return the mask of the faces with a low similarity, or a similarity gain above its limit at SEARCH_OFFSETS_PX.

    Correct points are at a local maximum of the similarity, even where the face is occluded and the maximum is low.
    """
    median_similarity, upper_quantile = np.percentile(similarities, [50, 84])
    similarity_std = upper_quantile - median_similarity  # the upper half has no label errors
    margin_factor = 1 + FACE_COUNT_MARGIN / len(points) + POINT_COUNT_MARGIN / points.shape[1]
    min_similarity = min(
        MIN_SQUARED_MEDIANS * median_similarity**2,
        median_similarity - MAX_DEVIATIONS_BELOW_MEDIAN * similarity_std * margin_factor,
    )

    features_by_index = _extract_reference_features(thumbnails, points, range(len(points)))
    reference_indices = np.array(list(features_by_index))
    reference_features = np.array(list(features_by_index.values()))
    feature_sum = reference_features.sum(0)
    neighbor_count = min(NEIGHBOR_COUNT, len(reference_indices) - 1)
    shifts = SEARCH_OFFSETS_PX[:, None] / FACE_THUMBNAIL_SIZE
    is_mismatch = np.zeros(len(points), bool)
    for index in np.flatnonzero(similarities < SEARCH_THRESHOLD * median_similarity).tolist():
        # An unusual pose also lowers the similarity, so the faces with the most similar shape are a second template.
        distances = np.nansum((points[reference_indices] - points[index]) ** 2, (1, 2))
        distances[reference_indices == index] = np.inf
        neighbor_features = reference_features[distances.argsort()[:neighbor_count]]
        templates = (feature_sum - features_by_index.get(index, 0), neighbor_features.sum(0))
        shifted_features = _extract_features(thumbnails[index], points[index] + shifts)
        cosines = np.max([_compute_cosines(shifted_features, template, points[index]) for template in templates], 0)

        similarity = cosines[0]  # the first shift is zero
        if similarity < LOW_SIMILARITY_THRESHOLD * median_similarity:
            max_gain = MAX_LOW_SIMILARITY_GAIN * median_similarity
        else:
            max_gain = max(MAX_GAIN * median_similarity, similarity_std)
        is_mismatch[index] = cosines.max() - similarity > max_gain * margin_factor or similarity < min_similarity
    return is_mismatch


def _extract_reference_features(thumbnails: ImageArray, points: FloatArray, indices: range) -> dict[int, FloatArray]:
    step = 1 + len(indices) // MAX_REFERENCE_COUNT
    return {index: _extract_features(thumbnails[index], points[index]) for index in indices[::step]}


def _extract_features(thumbnail: ImageArray, points: FloatArray) -> FloatArray:
    """Return (..., P, K) gradients in a patch around each of the (..., P, 2) `points`, with a total norm of 1."""
    dx = cv2.Sobel(thumbnail, cv2.CV_32F, 1, 0)
    dy = cv2.Sobel(thumbnail, cv2.CV_32F, 0, 1)
    magnitude = cv2.magnitude(dx, dy) + 1e-3
    # The last two channels have the doubled angle, so a jaw has the same values on dark and light backgrounds.
    gradients = cv2.merge([dx / 2, dy / 2, (dx * dx - dy * dy) / magnitude, 2 * dx * dy / magnitude])
    contrast = cv2.GaussianBlur(magnitude, (5, 5), 1) + CONTRAST_FLOOR
    gradients = cv2.GaussianBlur(np.asarray(gradients / contrast[..., None], np.float32), (3, 3), 0.6)

    point_count = points.shape[-2]
    offsets = DENSE_PATCH_OFFSETS_PX if point_count > MAX_SPARSE_POINT_COUNT else SPARSE_PATCH_OFFSETS_PX
    # cv2.remap returns 0 outside the thumbnail, and np.fmax moves a missing point there.
    centers = np.fmin(np.fmax(points, -1), 2) * FACE_THUMBNAIL_SIZE - 0.5
    positions = centers.reshape(-1, point_count, 1, 2).astype(np.float32) + offsets
    values = cv2.remap(gradients, positions.reshape(len(positions), -1, 2), None, cv2.INTER_LINEAR)
    return _normalize_features(values.reshape(*points.shape[:-1], -1))


def _normalize_features(features: np.ndarray) -> FloatArray:
    norms = np.sqrt(np.einsum("...pk,...pk", features, features))
    return features / (norms[..., None, None] + 1e-6)


def _compute_cosines(features: FloatArray, template: FloatArray, points: FloatArray) -> FloatArray:
    """Return the cosine between `features` and `template`, over the labelled `points`."""
    is_labelled = np.isfinite(points[:, :1])
    return np.einsum("...pk,pk", features, _normalize_features(template * is_labelled))
