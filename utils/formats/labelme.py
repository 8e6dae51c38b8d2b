"""LabelMe: one JSON file per image, with a list of `shapes` and optionally the encoded image in `imageData`."""

import atexit
import base64
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..images.reading import IMAGE_SUFFIXES
from ..io.files import read_json
from .image_paths import (
    find_resized_images,
    has_image_suffix,
    is_absolute_name,
    parse_image_size,
    resolve_image_names,
)
from .records import LabelSource, build_annotations, normalize_point_name
from .shape_grouping import ImageShapes, Shape, ShapeKind, convert_shapes

SIGNATURE = r'"(shapes|imageData)"\s*:'
SHAPE_KINDS = {
    "point": ShapeKind.POINTS,
    "points": ShapeKind.POINTS,
    "circle": ShapeKind.POINTS,
    "line": ShapeKind.LINE,
    "linestrip": ShapeKind.LINE,
    "polygon": ShapeKind.POLYGON,
    "rectangle": ShapeKind.RECTANGLE,
    "oriented_rectangle": ShapeKind.RECTANGLE,
    "rotation": ShapeKind.RECTANGLE,  # X-AnyLabeling's name for oriented_rectangle
    "mask": ShapeKind.RECTANGLE,  # its vertices are the corners of its bounding box
}


class LabelFile(NamedTuple):
    path: Path
    image: ImageShapes
    has_image_data: bool


def read_labelme(source: LabelSource) -> Annotations:
    label_files = []
    for path in source.paths:
        content = read_json(path)
        if isinstance(content, dict) and content.get("shapes"):  # the directory may contain unrelated JSON files
            label_files.append(LabelFile(path, _parse_image(path, content, source), bool(content.get("imageData"))))

    directory = source.image_directory or source.directory
    declared_names = [label_file.image.image_name for label_file in label_files]
    image_names = resolve_image_names(declared_names, source.directory, source.image_directory)
    if extraction_paths := _select_paths_to_extract(label_files, image_names, directory):
        # Annotations has a single directory, so the existing image files are copied to it too.
        image_contents = (
            _decode_image_data(path) if path in extraction_paths else (directory / image_name).read_bytes()
            for (path, _, _), image_name in zip(label_files, image_names, strict=True)
        )
        # The split depends on the names, so they are derived deterministically from the label file names.
        image_names = [_get_extracted_name(label_file, source.directory) for label_file in label_files]
        directory = _write_temporary_images(image_names, image_contents)
    images = [
        label_file.image._replace(image_name=image_name)
        for label_file, image_name in zip(label_files, image_names, strict=True)
    ]
    return build_annotations(convert_shapes(images), directory)


def _parse_image(label_path: Path, content: dict[str, Any], source: LabelSource) -> ImageShapes:
    try:
        shapes = [_parse_shape(label_path, shape) for shape in content["shapes"]]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{label_path}: invalid LabelMe shape ({error!r}). Save the file from LabelMe again.") from None
    image_name = str(content.get("imagePath") or label_path.stem).replace("\\", "/")
    if not source.image_directory and not (label_path.parent / image_name).is_file():
        # The image may have been renamed or moved together with its label file.
        image_name = _find_sibling_image(label_path) or image_name
    if not is_absolute_name(image_name):
        image_name = Path(os.path.relpath(label_path.parent / image_name, source.directory)).as_posix()
    return ImageShapes(
        str(label_path), image_name, parse_image_size(content.get("imageWidth"), content.get("imageHeight")), shapes
    )


def _parse_shape(label_path: Path, shape: dict[str, Any]) -> Shape:
    label = normalize_point_name(str(shape["label"]))
    vertices = np.array(shape["points"], float).reshape(-1, 2)
    if not vertices.size or not np.isfinite(vertices).all():
        raise ValueError(f"`{label}` has empty or non-finite coordinates")
    shape_type = str(shape.get("shape_type") or "polygon").strip().lower()  # LabelMe's default
    if shape_type not in SHAPE_KINDS:
        raise UserError(
            f"{label_path}: `{label}` has the unknown shape_type {shape_type!r}. "
            f"It must be one of: {', '.join(SHAPE_KINDS)}."
        )
    if shape_type == "circle":  # the vertices are the center and a point on the circumference
        vertices = vertices[:1]
    kind = ShapeKind.POINTS if len(vertices) == 1 else SHAPE_KINDS[shape_type]
    group_id = shape.get("group_id")
    return Shape(label, kind, vertices, None if group_id is None else str(group_id))


def _find_sibling_image(label_path: Path) -> str | None:
    suffixes = sorted(IMAGE_SUFFIXES) + sorted(map(str.upper, IMAGE_SUFFIXES))
    return next((image_path.name for image_path in map(label_path.with_suffix, suffixes) if image_path.is_file()), None)


def _select_paths_to_extract(label_files: list[LabelFile], image_names: list[str], directory: Path) -> set[Path]:
    """Return the label files with `imageData` whose image in `image_names` is absent or was resized."""
    embedded_images = [
        (label_file, image_name)
        for label_file, image_name in zip(label_files, image_names, strict=True)
        if label_file.has_image_data
    ]
    declared_sizes = {
        image_name: label_file.image.size for label_file, image_name in embedded_images if label_file.image.size
    }
    resized_images = find_resized_images(directory, declared_sizes)
    return {
        label_file.path
        for label_file, image_name in embedded_images
        if image_name in resized_images or not (directory / image_name).is_file()
    }


def _get_extracted_name(label_file: LabelFile, label_directory: Path) -> str:
    image_name = label_file.image.image_name
    suffix = PurePosixPath(image_name).suffix if has_image_suffix(image_name) else ".jpg"
    return label_file.path.relative_to(label_directory).with_suffix(suffix).as_posix()


def _write_temporary_images(image_names: list[str], image_contents: Iterable[bytes]) -> Path:
    """Return a new directory with `image_names`, which is deleted when the process exits."""
    directory = Path(tempfile.mkdtemp(prefix="facepoints-labelme-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    for image_name, content in zip(image_names, image_contents, strict=True):
        (directory / image_name).parent.mkdir(parents=True, exist_ok=True)
        (directory / image_name).write_bytes(content)
    return directory


def _decode_image_data(label_path: Path) -> bytes:
    try:
        return base64.b64decode(read_json(label_path)["imageData"])
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{label_path}: imageData is not valid Base64 ({error}). Save the file from LabelMe again."
        ) from None
