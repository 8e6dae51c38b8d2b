"""Group the shapes that LabelMe and CVAT store for an image into faces, and select a rectangle as each face's box.

*Bounds* are (..., 2, 2) arrays of a top left and a bottom right corner.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import compress
from typing import NamedTuple

import numpy as np

from ..errors import UserError, warn
from ..geometry import FloatArray
from .image_paths import ImageSize
from .records import NO_BOX, AnnotationRecord, make_index_names

MAX_SHAPE_COUNT = 20_000  # per image
MAX_RECTANGLE_COUNT = 1_000  # per image
MAX_OVERHANG = 1 / 3  # maximum distance of a point outside its box, divided by the box's width or height


class ShapeKind(Enum):
    POINTS = auto()  # one keypoint, or several with one label
    LINE = auto()  # each vertex is a keypoint
    POLYGON = auto()  # a region; its vertices are keypoints only in a data set without POINTS
    RECTANGLE = auto()


@dataclass(frozen=True, eq=False)
class Shape:
    label: str
    kind: ShapeKind
    vertices: FloatArray  # (V, 2)
    group_id: Hashable = None


class ImageShapes(NamedTuple):
    location: str
    image_name: str
    size: ImageSize | None
    shapes: list[Shape]


class ShapeGroup:
    """The keypoint shapes of one face."""

    def __init__(self, shapes: list[Shape], bounds: FloatArray | None = None) -> None:
        self.shapes = shapes
        self.labels = _get_labels(shapes)
        self.bounds = _compute_bounds(shapes) if bounds is None else bounds

    def add_shape(self, shape: Shape) -> None:
        self.shapes.append(shape)
        self.labels.add(shape.label)


def convert_shapes(images: Sequence[ImageShapes]) -> list[AnnotationRecord]:
    """Return a record for each face in `images`."""
    all_shapes = [shape for image in images for shape in image.shapes]
    keypoint_kinds = {ShapeKind.POINTS, ShapeKind.LINE}
    if not any(shape.kind == ShapeKind.POINTS for shape in all_shapes):
        keypoint_kinds.add(ShapeKind.POLYGON)
    elif polygon_labels := {shape.label for shape in all_shapes if shape.kind == ShapeKind.POLYGON}:
        warn(f"Polygons are regions, not keypoints, so these are ignored: {', '.join(sorted(polygon_labels))}.")

    vertex_counts: dict[str, int] = {}
    records = []
    for image in images:
        keypoint_shapes = [shape for shape in image.shapes if shape.kind in keypoint_kinds]
        rectangles = [shape for shape in image.shapes if shape.kind == ShapeKind.RECTANGLE]
        _check_shapes(image.location, keypoint_shapes, len(rectangles), vertex_counts)
        if keypoint_shapes:
            faces = _group_shapes(keypoint_shapes, rectangles)
            boxes = _select_boxes(faces, rectangles)
            records += [_make_record(image, face, box) for face, box in zip(faces, boxes, strict=True)]
    return records


def _check_shapes(location: str, shapes: list[Shape], rectangle_count: int, vertex_counts: dict[str, int]) -> None:
    """Check MAX_SHAPE_COUNT, MAX_RECTANGLE_COUNT, and each label's count in `vertex_counts`, which is updated."""
    if len(shapes) > MAX_SHAPE_COUNT or rectangle_count > MAX_RECTANGLE_COUNT:
        raise UserError(
            f"{location}: {len(shapes):,} shapes and {rectangle_count:,} rectangles exceed the limit of "
            f"{MAX_SHAPE_COUNT:,} shapes and {MAX_RECTANGLE_COUNT:,} rectangles per image. Split the image."
        )
    for shape in shapes:
        expected_count = vertex_counts.setdefault(shape.label, len(shape.vertices))
        if len(shape.vertices) != expected_count:
            raise UserError(
                f"{location}: `{shape.label}` has {len(shape.vertices)} vertices, expected {expected_count}. "
                "Each vertex is a keypoint, so the count must be constant. Fix or remove this shape."
            )


def _group_shapes(shapes: list[Shape], rectangles: list[Shape]) -> list[list[Shape]]:
    """Return the shapes of each face. Faces and shapes are in the order of the file."""
    shapes_by_id = defaultdict(list)
    for shape in shapes:
        shapes_by_id[shape.group_id].append(shape)
    ungrouped_shapes = shapes_by_id.pop(None, [])
    label_count = len(_get_labels(shapes))
    if label_count == len(shapes) and len(shapes_by_id) <= 1:
        return [shapes]
    if label_count == 1 and len(shapes[0].vertices) > 1:
        return [*shapes_by_id.values(), *([shape] for shape in ungrouped_shapes)]

    groups = [ShapeGroup(member_shapes) for member_shapes in shapes_by_id.values()]
    remaining_shapes = (
        _group_by_rectangle(shapes, rectangles, groups) if ungrouped_shapes and rectangles else ungrouped_shapes
    )
    if groups and label_count == 1:  # a single label cannot distinguish the faces
        for shape in remaining_shapes:
            _find_nearest_group(shape, groups).add_shape(shape)
    else:
        groups += _assign_shapes(remaining_shapes, groups)
    shape_indices = {shape: index for index, shape in enumerate(shapes)}
    faces = [sorted(group.shapes, key=shape_indices.__getitem__) for group in groups]
    return sorted(faces, key=lambda face: shape_indices[face[0]])


def _group_by_rectangle(shapes: list[Shape], rectangles: list[Shape], groups: list[ShapeGroup]) -> list[Shape]:
    """Add the ungrouped `shapes` in each rectangle to `groups`. Return the shapes that remain ungrouped."""
    rectangle_bounds = np.array([_compute_bounds([rectangle]) for rectangle in rectangles])
    centroids = np.array([shape.vertices.mean(0) for shape in shapes])
    # is_inside has the shape (len(rectangles), len(shapes)).
    is_inside = ((rectangle_bounds[:, :1] <= centroids) & (centroids <= rectangle_bounds[:, 1:])).all(-1)
    labels, label_ids = np.unique([shape.label for shape in shapes], return_inverse=True)
    # A rectangle with at most half of the labels encloses a face part or an occluded face. It is processed last.
    is_partial = np.array([len(set(label_ids[mask])) <= len(labels) / 2 for mask in is_inside])
    overlap_counts = is_inside[~is_partial].sum(0)

    is_ungrouped = np.array([shape.group_id is None for shape in shapes])
    for rectangle_index in np.lexsort([_compute_areas(rectangle_bounds), is_partial]):
        # Of several shapes with one label, a shape that is also in a different face's rectangle belongs to that face.
        is_member = is_inside[rectangle_index] & is_ungrouped
        min_overlap_counts = np.full(len(labels), len(rectangles))
        np.minimum.at(min_overlap_counts, label_ids[is_member], overlap_counts[is_member])
        is_member &= (overlap_counts == min_overlap_counts[label_ids]) | (len(labels) == 1)
        if is_member.any():
            group_bounds = np.reshape([group.bounds for group in groups], (-1, 2, 2))
            overlapping_groups = list(
                compress(groups, _compute_distances(group_bounds, rectangle_bounds[rectangle_index]) == 0)
            )
            groups += _assign_shapes(
                list(compress(shapes, is_member)), overlapping_groups, rectangle_bounds[rectangle_index]
            )
            is_ungrouped &= ~is_member
    return list(compress(shapes, is_ungrouped))


def _assign_shapes(shapes: list[Shape], groups: list[ShapeGroup], bounds: FloatArray | None = None) -> list[ShapeGroup]:
    """Add each of `shapes` to the nearest of `groups` without its label. Return a new group for any remainder."""
    common_labels = _get_labels(shapes).intersection(*(group.labels for group in groups))
    new_shapes = [shape for shape in shapes if shape.label in common_labels]
    new_groups = [ShapeGroup(new_shapes, bounds)] if new_shapes else []
    all_groups = new_groups + groups
    for shape in shapes:
        if shape.label not in common_labels:
            candidate_groups = [group for group in all_groups if shape.label not in group.labels]
            # If candidate_groups is empty, the label is duplicated, which _make_record rejects.
            _find_nearest_group(shape, candidate_groups or all_groups).add_shape(shape)
    return new_groups


def _find_nearest_group(shape: Shape, groups: list[ShapeGroup]) -> ShapeGroup:
    distances = _compute_distances(np.array([group.bounds for group in groups]), _compute_bounds([shape]))
    return groups[np.nan_to_num(distances, nan=np.inf).argmin()]


def _select_boxes(faces: list[list[Shape]], rectangles: list[Shape]) -> list[Sequence[float]]:
    """Return for each face a rectangle that its points exceed by at most MAX_OVERHANG, or NO_BOX.

    Among the candidates, prefer the face's group ID, then a label that contains "face", then the smallest area.
    """
    boxes: list[Sequence[float]] = [NO_BOX] * len(faces)
    if not rectangles:
        return boxes
    rectangle_bounds = np.array([_compute_bounds([rectangle]) for rectangle in rectangles])
    rectangle_sizes = rectangle_bounds[:, 1] - rectangle_bounds[:, 0]
    face_bounds = np.array([_compute_bounds(face) for face in faces])
    is_unused = np.ones(len(rectangles), bool)
    for face_index in np.argsort(-_compute_areas(face_bounds)):  # a large face's rectangle may contain a small face
        top_left, bottom_right = face_bounds[face_index]
        overhangs = np.maximum(rectangle_bounds[:, 0] - top_left, bottom_right - rectangle_bounds[:, 1])
        is_overlapping = _compute_distances(rectangle_bounds, face_bounds[face_index]) == 0
        is_candidate = is_unused & is_overlapping & (overhangs <= MAX_OVERHANG * rectangle_sizes).all(1)
        group_ids = {shape.group_id for shape in faces[face_index]} - {None}
        sort_keys = [
            (
                rectangle.group_id not in group_ids,
                "face" not in rectangle.label.lower(),
                rectangle_sizes[index].prod(),
                index,
            )
            for index, rectangle in compress(enumerate(rectangles), is_candidate)
        ]
        if sort_keys:
            *_, index = min(sort_keys)
            boxes[face_index] = [*rectangle_bounds[index, 0], *rectangle_sizes[index]]
            is_unused[index] = False
    return boxes


def _make_record(image: ImageShapes, shapes: list[Shape], box: Sequence[float]) -> AnnotationRecord:
    point_names = tuple(
        shape.label if len(shape.vertices) == 1 else f"{shape.label}_{index}"
        for shape in shapes
        for index in range(len(shape.vertices))
    )
    name_counts = Counter(point_names)
    if len(name_counts) == 1 and len(point_names) > 1:  # points with one label are identified by their index
        point_names = make_index_names(len(point_names))
    elif len(name_counts) < len(point_names):
        raise UserError(
            f"{image.location}: two points of one face are named `{name_counts.most_common(1)[0][0]}`. Rename one. "
            "If they are on two faces, assign a group ID or a rectangle to each face."
        )
    points = np.concatenate([shape.vertices for shape in shapes])
    return AnnotationRecord(image.location, image.image_name, point_names, points, box, image.size)


def _get_labels(shapes: list[Shape]) -> set[str]:
    return {shape.label for shape in shapes}


def _compute_bounds(shapes: list[Shape]) -> FloatArray:
    vertices = np.concatenate([shape.vertices for shape in shapes])
    return np.array([np.fmin.reduce(vertices), np.fmax.reduce(vertices)])


def _compute_areas(bounds: FloatArray) -> FloatArray:
    return (bounds[:, 1] - bounds[:, 0]).prod(1)


def _compute_distances(bounds: FloatArray, query_bounds: FloatArray) -> FloatArray:
    """Return the distance between each of the (N, 2, 2) `bounds` and `query_bounds`: 0 if they overlap."""
    offsets = np.maximum(bounds[:, 0] - query_bounds[1], query_bounds[0] - bounds[:, 1])
    return np.linalg.norm(offsets.clip(0), axis=1)
