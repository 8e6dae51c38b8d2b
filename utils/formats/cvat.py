"""CVAT for images 1.1: <image name> contains <skeleton>, <points>, <box> and other shapes."""

from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..geometry import FloatArray
from .image_paths import parse_image_size, search_image_names
from .records import LabelSource, build_annotations, check_categories, normalize_point_name
from .shape_grouping import ImageShapes, Shape, ShapeKind, convert_shapes
from .xml_parsing import Element, has_flag, iterate_image_elements, parse_attributes

SIGNATURE = r"<annotations[\s>]"
MAX_SIZE_MB = 200
VERTEX_LIST_KINDS = {"points": ShapeKind.POINTS, "polyline": ShapeKind.LINE, "polygon": ShapeKind.POLYGON}


def read_cvat(source: LabelSource) -> Annotations:
    [labels_path] = source.paths
    images = []
    skeleton_point_names: dict[str, set[str]] = defaultdict(set)
    for image_element in iterate_image_elements(labels_path, labels_path.read_bytes()):
        images.append(_parse_image(labels_path, image_element))
        for skeleton in image_element.iterchildren("skeleton"):
            skeleton_point_names[skeleton.get("label")].update(map(_get_label, skeleton.iterchildren("points")))
    check_categories(labels_path, skeleton_point_names.items())
    records = convert_shapes(images)
    if not records:
        raise UserError(
            f"{labels_path}: no <image> has <points> or a <skeleton>. "
            "Export the task in the format `CVAT for images 1.1`."
        )
    directory = source.image_directory or source.directory
    image_names = search_image_names([record.image_name for record in records], directory)
    return build_annotations(
        [record._replace(image_name=image_name) for record, image_name in zip(records, image_names, strict=True)],
        directory,
    )


def _parse_image(labels_path: Path, image_element: Element) -> ImageShapes:
    location = f"{labels_path}, line {image_element.sourceline}"
    image_name = image_element.get("name", "")
    if not image_name:
        raise UserError(f"{location}: this <image> has no attribute `name`. Export the task again.")
    # A CVAT project export has this directory layout.
    subset_image_name = f"images/{image_element.get('subset')}/{image_name}"
    if (labels_path.parent / subset_image_name).is_file():
        image_name = subset_image_name
    shapes = []
    for index, element in enumerate(image_element):
        group_id = None if element.get("group_id", "0") == "0" else element.get("group_id")
        if element.tag == "skeleton":
            group_id = group_id or index + 1  # An int cannot equal a group ID from the file, which is a str.
            shapes += [
                _parse_shape(labels_path, image_name, point, group_id) for point in element.iterchildren("points")
            ]
        elif element.tag in ("box", "ellipse", *VERTEX_LIST_KINDS) and not has_flag(element, "outside"):
            shapes.append(_parse_shape(labels_path, image_name, element, group_id))
    return ImageShapes(
        location, image_name, parse_image_size(image_element.get("width"), image_element.get("height")), shapes
    )


def _parse_shape(labels_path: Path, image_name: str, element: Element, group_id: Hashable) -> Shape:
    if element.tag == "box":
        corners = np.reshape(parse_attributes(labels_path, image_name, element, "xtl", "ytl", "xbr", "ybr"), (2, 2))
        return Shape(_get_label(element), ShapeKind.RECTANGLE, corners, group_id)
    if element.tag == "ellipse":
        center = np.array([parse_attributes(labels_path, image_name, element, "cx", "cy")])
        return Shape(_get_label(element), ShapeKind.POINTS, center, group_id)
    vertices = (
        np.full((1, 2), np.nan) if has_flag(element, "outside") else _parse_vertices(labels_path, image_name, element)
    )
    return Shape(_get_label(element), VERTEX_LIST_KINDS[element.tag], vertices, group_id)


def _parse_vertices(labels_path: Path, image_name: str, element: Element) -> FloatArray:
    points_attribute = element.get("points", "")
    try:
        coordinate_pairs = (pair.split(",") for pair in points_attribute.split(";"))
        return np.array([(float(x), float(y)) for x, y in coordinate_pairs])
    except ValueError:
        raise UserError(
            f"{labels_path}, line {element.sourceline}: in {image_name}, "
            f"the <{element.tag}> has points={points_attribute[:60]!r}. "
            'It must have the form "x,y;x,y". Export the task again.'
        ) from None


def _get_label(element: Element) -> str:
    return normalize_point_name(element.get("label", "points"))
