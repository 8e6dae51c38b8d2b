"""Load the faces to morph: all faces of each label file, and one predicted face of each image."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..annotations import Annotations, concatenate_annotations
from ..errors import UserError, format_list, warn
from ..formats.dlib_xml import has_points, read_boxes
from ..formats.labels import DLIB_XML, detect_format, has_label_suffix, read_label_files
from ..formats.records import make_index_names
from ..inference.confidence import is_low_confidence
from ..inference.photos import Finder
from ..inference.pipeline import load_script_finder, predict_images
from ..inference.xml_boxes import predict_xml
from ..labels.exif import apply_exif_orientation
from ..labels.scheme_inference import infer_scheme
from ..labels.validation import find_label_errors, format_label_errors
from ..schemes import KeypointScheme
from .alignment import fill_missing_points
from .inputs import MorphInput
from .selection import select_faces, write_selection_montage

MIN_POINT_COUNT = 2
MAX_LISTED_COUNT = 10  # maximum number of names in a message


class FaceSource(NamedTuple):
    """Faces with the same points in the same order."""

    name: str  # for error messages
    faces: Annotations
    scheme: KeypointScheme


def load_faces(
    inputs: list[MorphInput], models: list[str], image_directory: Path | None, montage_path: Path
) -> tuple[Annotations, KeypointScheme]:
    """Return the faces in the order of `inputs`, without missing points, and their common scheme."""
    get_finder = cache(lambda: load_script_finder(models))  # label files need no model
    batches = list(_batch_label_files(inputs))
    sources_by_batch = {}
    for batch in dict.fromkeys(batches):
        paths = [morph_input.path for morph_input in batch]
        if not has_label_suffix(paths[0]):
            continue
        if detect_format(paths[0]) == DLIB_XML and not has_points(paths[0]):
            sources_by_batch[batch] = _predict_xml_boxes(get_finder(), paths[0], image_directory)
        else:
            sources_by_batch[batch] = _read_valid_labels(paths, image_directory)
    if image_inputs := [morph_input for morph_input in inputs if not has_label_suffix(morph_input.path)]:
        sources_by_batch |= _predict_images(get_finder(), image_inputs, montage_path)

    ordered_sources = [
        sources_by_batch[batch] for batch in batches if batch in sources_by_batch and len(sources_by_batch[batch].faces)
    ]
    if not ordered_sources:
        raise UserError("The inputs contain no valid face. Pass images with a detectable face, or valid labels.")
    faces, scheme = concatenate_sources(ordered_sources)
    return fill_missing_points(faces), scheme


def concatenate_sources(sources: list[FaceSource]) -> tuple[Annotations, KeypointScheme]:
    """Concatenate the faces, with their points in the order of the source that has the most points."""
    reference = max(sources, key=lambda source: (source.scheme.count, len(source.scheme.parts)))
    if reference.scheme.count < MIN_POINT_COUNT:
        raise UserError(
            f"A morph needs at least {MIN_POINT_COUNT} points per face, and {reference.name} has "
            f"{reference.scheme.count}. Pass labels or a --model with more points."
        )
    annotations = []
    for source in sources:
        faces = _match_points(source, reference)
        annotations.append(Annotations(faces.files, faces.boxes, faces.points, faces.directory))
    return concatenate_annotations(annotations), reference.scheme


def _match_points(source: FaceSource, reference: FaceSource) -> Annotations:
    """Return the faces of `source` with the points of `reference`, matched by name or, for equal schemes, by index."""
    point_names = source.faces.point_names or source.scheme.names
    reference_names = reference.faces.point_names or reference.scheme.names or make_index_names(reference.scheme.count)
    if point_names and set(point_names) <= set(reference_names):
        return replace(source.faces, point_names=point_names).reorder_points(reference_names)
    is_same_scheme = (source.scheme.name, source.scheme.count) == (reference.scheme.name, reference.scheme.count)
    is_public_scheme = source.scheme.name != "own"  # its indices have a fixed meaning, regardless of the point names
    if is_same_scheme and (is_public_scheme or not (point_names or reference.scheme.names)):
        return source.faces
    raise UserError(
        f"A morph needs the same points on every face, but {_describe_points(source)} and "
        f"{_describe_points(reference)}. Pass labels and a --model with the same keypoint scheme."
    )


def _describe_points(source: FaceSource) -> str:
    point_names = ", ".join(source.scheme.names[:MAX_LISTED_COUNT]) or f"scheme `{source.scheme.name}`"
    return f"{source.name} has {source.scheme.count} points ({point_names})"


def _batch_label_files(inputs: list[MorphInput]) -> Iterator[tuple[MorphInput, ...]]:
    """Yield one input at a time, or consecutive per-image label files together, so that they form one data set."""

    def get_batch_key(morph_input: MorphInput) -> object:
        label_format = detect_format(morph_input.path) if has_label_suffix(morph_input.path) else None
        return (label_format, morph_input.path.parent) if label_format and label_format.is_multi_file else None

    for key, group in groupby(inputs, get_batch_key):
        batch = tuple(group)
        yield from [batch] if key else ((morph_input,) for morph_input in batch)


def _read_valid_labels(paths: list[Path], image_directory: Path | None) -> FaceSource:
    source_name = str(paths[0] if len(paths) == 1 else paths[0].with_stem("*"))
    faces = apply_exif_orientation(read_label_files(paths, image_directory))
    scheme = infer_scheme(faces)
    if errors := find_label_errors(faces, scheme):
        warn(
            f"{source_name}: these faces are skipped, because their labels are invalid:"
            f"{format_label_errors(errors, faces)}"
        )
    return FaceSource(source_name, faces.drop_faces(errors), scheme)


def _predict_xml_boxes(finder: Finder, path: Path, image_directory: Path | None) -> FaceSource:
    _, faces = predict_xml(finder, path, read_boxes(path, image_directory))
    skip_mask = is_low_confidence(faces)
    if image_names := faces[skip_mask].files:
        warn(f"These faces are skipped, because of their low confidence:{format_list(image_names, MAX_LISTED_COUNT)}")
    return FaceSource("the model", faces[~skip_mask], finder.model.scheme)


def _predict_images(
    finder: Finder, inputs: list[MorphInput], montage_path: Path
) -> dict[tuple[MorphInput, ...], FaceSource]:
    faces = predict_images(finder, list(dict.fromkeys(morph_input.path for morph_input in inputs)))
    selection = select_faces(inputs, faces)
    write_selection_montage(montage_path, faces, set(selection.values()))
    return {
        (morph_input,): FaceSource("the model", faces[np.array([index])], finder.model.scheme)
        for morph_input, index in selection.items()
    }
