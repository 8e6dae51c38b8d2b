"""iBUG's .pts: one face per file, named after its image, with 1-based coordinates."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import UserError
from ..geometry import FloatArray
from ..images.reading import IMAGE_SUFFIXES
from ..io.files import read_text
from ..io.outputs import check_outputs, write_output
from .image_paths import map_paths_into_directory, match_label_files
from .records import (
    MISSING_COORDINATE,
    AnnotationRecord,
    LabelSource,
    build_annotations,
    check_point_counts,
    make_index_names,
)

MAX_SIZE_MB = 1


def read_pts(source: LabelSource) -> Annotations:
    image_directory = source.image_directory or source.directory
    image_names = match_label_files(source.paths, source.directory, image_directory, has_face_suffixes=True)
    records = []
    for path, image_name in zip(source.paths, image_names, strict=True):
        points = _read_points(path)
        records.append(AnnotationRecord(str(path), image_name, make_index_names(len(points)), points))
    check_point_counts(records, "Pass labels of one keypoint scheme, and write -1 -1 for a missing point.")
    return build_annotations(records, image_directory)


def _read_points(path: Path) -> FloatArray:
    """Return the (P, 2) points in 0-based coordinates."""
    header, _, remainder = read_text(path, MAX_SIZE_MB).partition("{")
    body, closing_brace, _ = remainder.partition("}")
    count_match = re.search(r"n_points\s*:\s*(\d{1,9})", header, re.IGNORECASE)
    if not count_match or not closing_brace:
        raise UserError(f"{path}: expected `n_points: N`, followed by the points between {{ and }}. Replace it.")
    points = []
    for line_number, line in enumerate(body.splitlines(), header.count("\n") + 1):
        if fields := line.partition("#")[0].split():
            try:
                x, y = map(float, fields)
            except ValueError:
                raise UserError(
                    f"{path}, line {line_number}: expected x and y, as in `310.5 98`, got {line[:40]!r}. Fix this line."
                ) from None
            points.append((np.nan, np.nan) if x == y == MISSING_COORDINATE else (x - 1, y - 1))
    if len(points) != int(count_match[1]) or not points:
        raise UserError(f"{path}: the file declares {count_match[1]} points and contains {len(points)}. Fix it.")
    return np.array(points)


def write_pts(output_directory: Path, faces: Annotations, image_paths: Iterable[Path] = ()) -> None:
    """Write NAME.pts for each face, or NAME_1.pts, NAME_2.pts, ... if its image has several. Keep subdirectories.

    Stale .pts files of the same images are deleted. Pass all `image_paths`, to include images without a face.
    """
    output_paths_by_image = map_paths_into_directory(output_directory, {*faces.group_indices_by_image(), *image_paths})
    pts_paths = _get_pts_paths([output_paths_by_image[faces.directory / image_name] for image_name in faces.files])
    stale_paths = _find_pts_files(output_paths_by_image) - set(pts_paths)
    check_outputs([*pts_paths, *sorted(stale_paths)])
    for path, points in zip(pts_paths, np.nan_to_num(faces.points + 1, nan=MISSING_COORDINATE), strict=True):
        lines = ["version: 1", f"n_points: {len(points)}", "{", *(f"{x:.3f} {y:.3f}" for x, y in points), "}", ""]
        write_output(path, "\n".join(lines).encode())
    for path in stale_paths:
        path.unlink()


def _get_pts_paths(image_paths: list[Path]) -> list[Path]:
    """Return the .pts path of each face, given the path of its image in the output directory."""
    face_counts = Counter(image_paths)
    face_numbers = Counter[Path]()
    pts_paths = []
    for image_path in image_paths:
        face_numbers[image_path] += 1
        suffix = f"_{face_numbers[image_path]}.pts" if face_counts[image_path] > 1 else ".pts"
        pts_paths.append(image_path.with_name(image_path.stem + suffix))
    if colliding_paths := [path for path, count in Counter(pts_paths).items() if count > 1]:
        raise UserError(f"{colliding_paths[0]} is the output path of faces from two images. Rename one of the images.")
    return pts_paths


def _find_pts_files(output_paths_by_image: dict[Path, Path]) -> set[Path]:
    """Return the existing .pts output files of the images in `output_paths_by_image`."""
    image_paths_by_stem = {
        output_path.with_suffix(""): image_path for image_path, output_path in output_paths_by_image.items()
    }
    image_directories = {image_path.parent for image_path in output_paths_by_image}
    image_stems = {
        path.with_suffix("")
        for directory in image_directories
        for path in directory.glob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
    }

    def is_image_output(path: Path) -> bool:
        if path.with_suffix("") in image_paths_by_stem:
            return True
        match = re.fullmatch(r"(.+)_[1-9]\d*", path.stem)
        image_path = image_paths_by_stem.get(path.with_name(match[1])) if match else None
        return image_path is not None and image_path.with_name(path.stem) not in image_stems  # NAME_2.jpg may exist

    output_directories = {output_path.parent for output_path in output_paths_by_image.values()}
    return {path for directory in output_directories for path in directory.glob("*.pts") if is_image_output(path)}
