"""A table of faces: the return type of every label reader and the argument of every writer."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .geometry import BoolArray, FloatArray, IndexArray, get_box_centers, transform_points

MODEL_LABELLED = "model_labelled"  # the XML attribute and COCO key of a face whose points a model predicted


@dataclass(frozen=True)
class Annotations:
    files: list[str]  # the image path of each face, as written in the label file
    boxes: FloatArray  # (N, 4): left, top, width, height
    points: FloatArray  # (N, P, 2) in pixels; NaN where a label is missing; P is 0 if there are only boxes
    directory: Path = Path()  # the base of relative paths in `files`
    point_names: tuple[str, ...] = ()  # empty if the points are only numbered

    # Optional attributes, with one row per face. Each is None where the source does not provide it.
    is_model_labelled: BoolArray | None = None
    person_ids: IndexArray | None = None  # IMM's person IDs
    pose_classes: IndexArray | None = None  # LFW's pose classes, from -2 to 2
    is_invalid: BoolArray | None = None  # WIDER: the face is too small or too blurred to be scored
    is_box_from_points: BoolArray | None = None  # the label file has no box, so the box was computed from the points
    is_portrait: BoolArray | None = None  # detector training: the cache has a crop of this face, not its whole image
    is_ignored: BoolArray | None = None  # written to label files, so that training skips the face
    frame_indices: IndexArray | None = None
    track_ids: IndexArray | None = None
    confidences: FloatArray | None = None
    expected_errors: FloatArray | None = None  # (N, P) in pixels
    poses: FloatArray | None = None  # (N, 3): yaw, pitch and roll in degrees

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, selection: BoolArray | NDArray[np.integer]) -> Self:
        indices = np.arange(len(self))[selection]
        attributes = {name: values[indices] for name, values in self.get_attributes().items()}
        image_names = [self.files[index] for index in indices]
        return replace(self, files=image_names, boxes=self.boxes[indices], points=self.points[indices], **attributes)

    def get_attributes(self) -> dict[str, Any]:
        """Return the optional attributes that are set, by field name."""
        field_names = [field.name for field in fields(self) if field.default is None]
        return {name: values for name in field_names if (values := getattr(self, name)) is not None}

    def get_mask(self, flags: BoolArray | None) -> BoolArray:
        """Return the optional attribute `flags` as an (N,) mask, which is all False if the attribute is not set."""
        return np.zeros(len(self), bool) if flags is None else flags.astype(bool)

    def drop_faces(self, indices: Iterable[int]) -> Self:
        return self[~np.isin(np.arange(len(self)), list(indices))]

    def apply_transforms(self, matrices: FloatArray, flip_indices: IndexArray | None = None) -> Self:
        """Map boxes and points through (N, 3, 3) axis-aligned transforms: right-angle rotation, flip, scale, shift.

        Given a scheme's `flip_indices`, the left and right points of flipped faces are swapped.
        """
        centers = transform_points(matrices, get_box_centers(self.boxes)[:, None])[:, 0]
        sizes = (abs(matrices[:, :2, :2]) @ self.boxes[:, 2:, None])[..., 0]
        points = transform_points(matrices, self.points)
        if flip_indices is not None:
            is_flipped = np.linalg.det(matrices) < 0
            points[is_flipped] = points[is_flipped][:, flip_indices]
        return replace(self, boxes=np.hstack([centers - (sizes - 1) / 2, sizes]), points=points)

    def reorder_points(self, names: tuple[str, ...]) -> Self:
        """Return the points in the order of `names`, or unchanged unless `names` contains all of `point_names`."""
        if not self.point_names or not set(self.point_names) <= set(names):
            return self
        points = np.full((len(self), len(names), 2), np.nan)
        points[:, [names.index(name) for name in self.point_names]] = self.points
        return replace(self, points=points, point_names=names)

    def group_indices_by_image(self) -> dict[Path, list[int]]:
        indices_by_path = defaultdict(list)
        for index, image_name in enumerate(self.files):
            indices_by_path[self.directory / image_name].append(index)
        return dict(indices_by_path)


def concatenate_annotations(parts: list[Annotations]) -> Annotations:
    """Concatenate `parts`. If their `directory` values differ, each path in `files` is joined to its own."""
    has_one_directory = len({part.directory for part in parts}) == 1
    templates = {name: values for part in parts for name, values in part.get_attributes().items()}

    def get_attribute(part: Annotations, name: str) -> NDArray:
        template = templates[name]
        fill_value = np.nan if template.dtype.kind == "f" else 0
        return part.get_attributes().get(name, np.full((len(part), *template.shape[1:]), fill_value, template.dtype))

    attributes: dict[str, Any] = {
        name: np.concatenate([get_attribute(part, name) for part in parts]) for name in templates
    }
    image_names = [
        image_name if has_one_directory else (part.directory / image_name).as_posix()
        for part in parts
        for image_name in part.files
    ]
    return Annotations(
        image_names,
        np.concatenate([part.boxes for part in parts]),
        np.concatenate([part.points for part in parts]),
        parts[0].directory if has_one_directory else Path(),
        parts[0].point_names,
        **attributes,
    )
