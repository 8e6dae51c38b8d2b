"""Flags for files that staff should review: duplicates, and scores that suggest leaked labels.

A flag states what was measured. It does not identify the author of a copy, which cannot be inferred from the files.
"""

import hashlib
from collections import defaultdict
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from ..geometry import BoolArray, FloatArray
from .ground_truth import GroundTruth
from .submissions import Submission

DUPLICATE_DISTANCE_RATIO = 0.25  # threshold on Comparison.distance_ratio; two seeds of one recipe exceed 0.5
MAX_COMPARED_VALUES = 35_000  # coordinates per file, which is about 250 faces
MAX_LISTED_DUPLICATES = 5
MIN_REPORTED_SHIFT_PX = 0.2
MIN_SHAPE_POINT_COUNT = 5  # with fewer points, a shift and a scale explain most of a face's shape

MIN_PLAUSIBLE_NME = 2.0  # manual labels are too noisy for a lower NME; the best published models have 2.9 on 300-W
INTEROCULAR_BOX_RATIO = 0.6  # scales MIN_PLAUSIBLE_NME for schemes whose NME is normalized by the box
MIN_CLASS_SIZE = 5  # the minimum file count for a representative class median
MIN_CLASS_NME_RATIO = 0.6  # threshold on a file's NME divided by the class's median NME
MIN_CLASS_MAE_RATIO = 0.25  # threshold on a file's MAE divided by the median MAE, if the scheme is unknown
MIN_PLAUSIBLE_MAE_PX = 0.01  # the threshold for an unknown scheme and fewer than MIN_CLASS_SIZE files
# Threshold on the error correlation of adjacent points, which is about 0.7 for a model and 0 for added noise.
MIN_MODEL_CORRELATION = 0.2
# A leaked face's error is below MAX_LEAKED_ERROR_RATIO times this percentile of the file's per-face errors.
REFERENCE_ERROR_PERCENTILE = 80
MAX_LEAKED_ERROR_RATIO = 1 / 3
MIN_LEAKED_FACE_COUNT = 3
MIN_LEAKED_FACE_FRACTION = 0.03


class Comparison(NamedTuple):
    """Medians over the faces, since one large face on which a model fails would dominate a mean."""

    distance_px: float  # the distance between the two files, after removing `shift_px`
    error_px: float  # the smaller of the two files' errors
    shift_px: float  # the global offset between the two files
    variation_px: float  # the smaller of the two files' deviations from a constant shape

    @property
    def distance_ratio(self) -> float:
        """Untrained networks all predict the mean shape, so dividing by `variation_px` keeps their ratio high."""
        scale_px = min(self.error_px, self.variation_px)
        return self.distance_px / scale_px if scale_px > 0 else np.inf

    def describe(self) -> str:
        prefix = f"after a shift of {self.shift_px:.1f} px, " if self.shift_px > MIN_REPORTED_SHIFT_PX else ""
        error_fraction = self.distance_px / self.error_px
        return (
            f"{prefix}the median face differs by {self.distance_px:.2f} px, which is {error_fraction:.0%} of its error"
        )


def compare_points(first_points: FloatArray, second_points: FloatArray, targets: FloatArray) -> Comparison:
    """Compare two (N, P, 2) predictions. Independent models share many errors, so only their distance is evidence."""
    return Comparison(
        distance_px=_compute_median_distance(first_points, second_points),
        error_px=min(_compute_median_distance(first_points, targets), _compute_median_distance(second_points, targets)),
        shift_px=float(abs(np.median(first_points - second_points, axis=(0, 1))).max()),
        variation_px=min(_compute_shape_variation(first_points), _compute_shape_variation(second_points)),
    )


def compute_face_maes(differences: FloatArray) -> FloatArray:
    """Return the mean absolute value of (..., P, 2) `differences` for each face."""
    return np.nanmean(abs(differences), axis=(-2, -1))


def _compute_median_distance(first_points: FloatArray, second_points: FloatArray) -> float:
    differences = first_points - second_points
    return float(np.median(compute_face_maes(differences - np.nanmedian(differences, axis=(0, 1)))))


def _compute_shape_variation(points: FloatArray) -> float:
    """Return the median distance of the faces from their mean shape, which is translated and scaled to fit each."""
    if points.shape[1] < MIN_SHAPE_POINT_COUNT or len(points) == 1:
        return np.inf
    centered_points = points - points.mean(1, keepdims=True)
    mean_shape = centered_points.mean(0)
    scales = (centered_points * mean_shape).sum(1, keepdims=True) / (np.square(mean_shape).sum(0) + 1e-12)
    return float(np.median(compute_face_maes(centered_points - scales * mean_shape)))


def flag_duplicates(submissions: list[Submission], ground_truth: GroundTruth) -> None:
    groups_by_digest = defaultdict(list)
    for submission in submissions:
        groups_by_digest[hashlib.sha256(submission.get_points().round(4).tobytes()).digest()].append(submission)
    for group in groups_by_digest.values():
        for submission in group:
            if duplicate_names := _list_names_by_other_authors(submission, group):
                omitted_count = len(duplicate_names) - MAX_LISTED_DUPLICATES
                suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
                submission.flags.append(f"identical to {', '.join(duplicate_names[:MAX_LISTED_DUPLICATES])}{suffix}.")
    # The same mistake, such as normalized values, makes unrelated files similar.
    groups = [group for group in groups_by_digest.values() if not group[0].error]
    if len(groups) > 1:
        _flag_near_duplicates(groups, ground_truth)


def _flag_near_duplicates(groups: list[list[Submission]], ground_truth: GroundTruth) -> None:
    """Flag pairs of `groups` below DUPLICATE_DISTANCE_RATIO. Each group contains identical submissions."""
    face_indices = ground_truth.labelled_indices[:: 1 + ground_truth.points.size // MAX_COMPARED_VALUES]
    targets = ground_truth.points[face_indices]
    points = np.stack([group[0].get_points()[face_indices] for group in groups])
    allowed_pair_mask = np.array([[_is_comparable(first, second) for second in groups] for first in groups])
    for first_index, second_index in _find_nearest_pairs(points - targets.astype(np.float32), allowed_pair_mask):
        comparison = compare_points(points[first_index], points[second_index], targets)
        if comparison.distance_ratio < DUPLICATE_DISTANCE_RATIO:
            for index, other_index in ((first_index, second_index), (second_index, first_index)):
                for submission in groups[index]:
                    if names := _list_names_by_other_authors(submission, groups[other_index]):
                        flag = f"near copy, in either direction, of {names[0]}: {comparison.describe()}."
                        submission.flags.append(flag)


def _is_comparable(first_group: list[Submission], second_group: list[Submission]) -> bool:
    return first_group is not second_group and any(starmap(_have_different_authors, product(first_group, second_group)))


def _list_names_by_other_authors(submission: Submission, group: list[Submission]) -> list[str]:
    return [other.name for other in group if _have_different_authors(submission, other)]


def _have_different_authors(first: Submission, second: Submission) -> bool:
    return first is not second and set(first.students).isdisjoint(second.students)


def _find_nearest_pairs(errors: FloatArray, allowed_pair_mask: BoolArray) -> list[tuple[int, int]]:
    """Pair each file of (files, N, P, 2) `errors` with its nearest neighbor in the square `allowed_pair_mask`."""
    errors = np.nan_to_num(errors)
    vectors = (errors - errors.mean((1, 2), keepdims=True)).reshape(len(errors), -1)
    gram_matrix = vectors @ vectors.T
    squared_distances = gram_matrix.diagonal()[:, None] + gram_matrix.diagonal() - 2 * gram_matrix
    nearest_indices = np.where(allowed_pair_mask, squared_distances, np.inf).argmin(1).tolist()
    return sorted({(min(pair), max(pair)) for pair in enumerate(nearest_indices) if allowed_pair_mask[pair]})


def flag_label_leaks(submissions: list[Submission], ground_truth: GroundTruth) -> None:
    """Flag implausibly low errors, on all faces or on a subset such as the public rows."""
    all_scores = [submission.get_scores() for submission in submissions]
    has_class_median = len(submissions) >= MIN_CLASS_SIZE
    median_mae = np.median([scores.mae for scores in all_scores])
    median_nme = float(np.median([scores.nme for scores in all_scores])) if has_class_median else None
    for submission, scores in zip(submissions, all_scores, strict=True):
        evidence = None
        if ground_truth.scheme:
            evidence = _detect_label_leak(submission.get_points(), ground_truth, median_nme)
        else:
            min_mae = np.nanmin([scores.mae, scores.public, scores.private])
            if min_mae < (MIN_CLASS_MAE_RATIO * median_mae if has_class_median else MIN_PLAUSIBLE_MAE_PX):
                evidence = f"its MAE is {min_mae:.2f} px, and the median is {median_mae:.2f}"
        if evidence:
            submission.flags.append(f"too good for a model, as leaked labels would be: {evidence}.")


def _detect_label_leak(points: FloatArray, ground_truth: GroundTruth, median_nme: float | None) -> str | None:
    assert ground_truth.scheme
    min_nme = MIN_PLAUSIBLE_NME * (1 if ground_truth.scheme.eyes else INTEROCULAR_BOX_RATIO)
    # Models have a lower NME on noise-free labels, such as synthetic ones, so lower min_nme if that may be the cause.
    if median_nme is not None:
        min_nme = min(min_nme, MIN_CLASS_NME_RATIO * median_nme)
    elif _has_correlated_errors(points[ground_truth.labelled_indices] - ground_truth.labelled_points):
        min_nme /= 2

    nmes = ground_truth.compute_face_nmes(points)
    weighted_nme = np.average(nmes, weights=ground_truth.interocular_px)  # added noise inflates small faces' NME
    if min(nmes.mean(), weighted_nme) < min_nme:
        return (
            f"its NME is {nmes.mean():.2f}, or {weighted_nme:.2f} with faces weighted by size, "
            f"and the threshold is {min_nme:.1f}"
        )
    errors_px = nmes * ground_truth.interocular_px / 100  # a large face can have a low NME without a leak
    max_leaked_error_px = MAX_LEAKED_ERROR_RATIO * np.percentile(errors_px, REFERENCE_ERROR_PERCENTILE)
    leaked_face_count = np.sum((nmes < min_nme / 2) & (errors_px < max_leaked_error_px))
    if leaked_face_count >= max(MIN_LEAKED_FACE_COUNT, MIN_LEAKED_FACE_FRACTION * len(nmes)):
        return f"on {leaked_face_count:,} of {len(nmes):,} faces its NME is under {min_nme / 2:.1f}"
    return None


def _has_correlated_errors(errors: FloatArray) -> bool:
    """Return True if adjacent points of (N, P, 2) `errors` are correlated, as a model's are along a contour."""
    errors = np.nan_to_num(errors)
    correlations = (errors[:, 1:] * errors[:, :-1]).sum((1, 2)) / (np.square(errors).sum((1, 2)) + 1e-12)
    return bool(np.median(correlations) > MIN_MODEL_CORRELATION)
