"""Annotation records. Each label reader parses its files into records, which are then joined by point name."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..geometry import BoolArray, FloatArray
from ..io.files import get_natural_sort_key
from .image_paths import ImageSize, check_image_sizes, resolve_image_names

NO_BOX = (np.nan,) * 4
MISSING_COORDINATE = -1  # as both x and y, it marks a missing point
MAX_POINT_COUNT = 1_000
MAX_TYPO_FRACTION = 0.02  # a point name used by at most this fraction of the faces is reported as a typo
MAX_OMITTED_FRACTION = 0.1  # a face that lacks a larger fraction of trailing points has a different scheme


class LabelSource(NamedTuple):
    """The argument of every reader in the registry."""

    paths: Sequence[Path]  # the label files; exactly one, unless the format is multi-file
    directory: Path  # the common ancestor of `paths`
    image_directory: Path | None = None  # the value of --images
    keep_ignored: bool = False


class AnnotationRecord(NamedTuple):
    """One face, as stored in its label file."""

    location: str  # for error messages: the label file, and the line if there is one
    image_name: str
    point_names: tuple[str, ...]
    points: FloatArray  # (len(point_names), 2)
    box: Sequence[float] = NO_BOX
    image_size: ImageSize | None = None  # the size that the label file declares
    is_model_labelled: bool = False


def make_index_names(point_count: int) -> tuple[str, ...]:
    """Return the names of points that are identified by their index alone."""
    return tuple(map(str, range(point_count)))


def normalize_point_name(name: str) -> str:
    """Return a canonical name, equal for "07" and "7", and for composed and decomposed accents."""
    name = unicodedata.normalize("NFC", name.strip())
    return (name.lstrip("0") or "0") if name.isdecimal() else name


def check_point_counts(records: Sequence[AnnotationRecord], remedy: str) -> None:
    """Require equal point counts in `records`, for formats that identify points by index. Errors end with `remedy`."""
    expected_count = Counter(len(record.point_names) for record in records).most_common(1)[0][0]
    for record in records:
        if len(record.point_names) != expected_count:
            raise UserError(
                f"{record.location}: {record.image_name} has {len(record.point_names)} points, "
                f"expected {expected_count}. {remedy}"
            )


def check_categories(path: Path, categories: Collection[tuple[str, Iterable[str]]]) -> None:
    """Require one (name, point names) category, or the same point names in all. Numeric point names never match."""
    name_sets = {frozenset(point_names) for _, point_names in categories}
    is_one_named_scheme = len(name_sets) == 1 and not all(map(str.isdecimal, *name_sets))
    if len(categories) > 1 and not is_one_named_scheme:
        category_names = ", ".join(f"`{name}`" for name, _ in categories)
        raise UserError(
            f"{path}: the categories {category_names} do not declare the same point names, and a data set has "
            "one keypoint scheme. Export one category, or merge the categories if their points are the same."
        )


def build_annotations(
    records: Sequence[AnnotationRecord], directory: Path, image_directory: Path | None = None
) -> Annotations:
    """Join `records` by point name, and locate their images. A missing point or box becomes NaN."""
    if not any(record.point_names for record in records):
        raise UserError(f"{directory}: the label files contain no points. Pass labels with keypoints.")
    point_names = _order_point_names(record.point_names for record in records)
    points = _stack_points(records, point_names)
    _check_omitted_names([record for record in records if record.point_names], point_names)
    boxes = np.array([record.box for record in records], float)
    points[_get_missing_mask(points, boxes)] = np.nan

    image_names = resolve_image_names([record.image_name for record in records], directory, image_directory)
    directory = image_directory or directory
    declared_sizes = {
        image_name: record.image_size
        for image_name, record in zip(image_names, records, strict=True)
        if record.image_size
    }
    check_image_sizes(directory, declared_sizes)

    custom_names = () if point_names == make_index_names(len(point_names)) else point_names
    model_labelled_mask = np.array([record.is_model_labelled for record in records])
    # An attribute that is not None changes the data hash.
    is_model_labelled = model_labelled_mask if model_labelled_mask.any() else None
    return Annotations(image_names, boxes, points, directory, custom_names, is_model_labelled=is_model_labelled)


def _order_point_names(name_lists: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the union of `name_lists`: in their order if it is consistent and not numeric, and otherwise sorted."""
    unique_orders = dict.fromkeys(name_lists)
    point_names = set().union(*unique_orders)
    longest_order = max(unique_orders, key=len)
    ranks = {name: rank for rank, name in enumerate(longest_order)}
    can_keep_order = len(ranks) == len(point_names) and not all(map(str.isdecimal, point_names))
    if can_keep_order and all(list(order) == sorted(order, key=ranks.__getitem__) for order in unique_orders):
        return longest_order
    return tuple(sorted(point_names, key=lambda name: (get_natural_sort_key(name), name)))


def _stack_points(records: Sequence[AnnotationRecord], point_names: tuple[str, ...]) -> FloatArray:
    """Return the (N, len(point_names), 2) points of `records`."""
    if len(point_names) > MAX_POINT_COUNT:
        raise UserError(
            f"{records[0].location}: {len(point_names):,} points exceed the limit of {MAX_POINT_COUNT:,}. "
            "Use fewer points."
        )
    point_indices = {point_name: index for index, point_name in enumerate(point_names)}
    points = np.full((len(records), len(point_names), 2), np.nan)
    for face_index, record in enumerate(records):
        if len(set(record.point_names)) < len(record.point_names):
            point_name = Counter(record.point_names).most_common(1)[0][0]
            raise UserError(
                f"{record.location}: in {record.image_name}, two points are named `{point_name}`. Rename or remove one."
            )
        points[face_index, [point_indices[point_name] for point_name in record.point_names]] = record.points
    return points


def _get_missing_mask(points: FloatArray, boxes: FloatArray) -> BoolArray:
    """Return the (N, P) mask of points that are not finite, or are one of the placeholders -1,-1 and 0,0."""
    is_missing = (points == MISSING_COORDINATE).all(-1) | ~np.isfinite(points).all(-1)
    is_zero = (points == 0).all(-1)
    box_contains_origin = ((boxes[:, :2] <= 0) & (boxes[:, :2] + boxes[:, 2:] > 0)).all(1)
    is_valid_origin = box_contains_origin & (is_zero.sum(1) == 1)
    is_all_zero = (is_zero | is_missing).all(1)  # not masked, so that the label validation reports the face
    return is_missing | (is_zero & ~(is_valid_origin | is_all_zero)[:, None])


def _check_omitted_names(records: Sequence[AnnotationRecord], point_names: tuple[str, ...]) -> None:
    """Raise a UserError if the `point_names` that `records` omit indicate a typo or a second keypoint scheme."""
    min_point_count = min(len(record.point_names) for record in records)
    if min_point_count == len(point_names):
        return
    usage_counts = Counter(name for record in records for name in record.point_names)
    max_typo_count = max(1, MAX_TYPO_FRACTION * len(records)) if len(records) > 2 else 0
    rare_names = {name for name in point_names if usage_counts[name] <= max_typo_count}
    longest_record = max(records, key=lambda record: len(record.point_names))
    reference_names = set(longest_record.point_names)
    for record in records:
        if misspelled_names := rare_names.intersection(record.point_names):
            raise UserError(
                f"{record.location}: {record.image_name} has a point `{min(misspelled_names)}`, "
                "which almost no other face has. Use the same point names for every face, or remove the point."
            )
    for record in records:
        if reference_names.isdisjoint(record.point_names):
            raise UserError(
                f"{record.location}: the points of {record.image_name} (`{record.point_names[0]}`, ...) "
                f"share no name with those of {longest_record.image_name} (`{longest_record.point_names[0]}`, ...). "
                "Pass labels of one keypoint scheme."
            )
    omits_only_trailing = all(
        set(record.point_names) == set(point_names[: len(record.point_names)]) for record in records
    )
    exceeds_omission_limit = len(point_names) - min_point_count > max(2, MAX_OMITTED_FRACTION * len(point_names))
    if point_names[0].isdecimal() and omits_only_trailing and exceeds_omission_limit:
        check_point_counts(records, "Pass labels of one keypoint scheme, and write -1,-1 for a missing point.")
