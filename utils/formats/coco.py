"""COCO keypoints: one JSON file with `images`, `categories` with the point names, and `annotations`."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..annotations import MODEL_LABELLED, Annotations
from ..errors import UserError
from ..images.reading import read_image_sizes
from ..io.files import read_json, write_json
from ..schemes import KeypointScheme
from .image_paths import get_relative_image_names, parse_image_size
from .records import (
    NO_BOX,
    AnnotationRecord,
    LabelSource,
    build_annotations,
    check_categories,
    check_point_counts,
    make_index_names,
)

type JsonObject = dict[str, Any]

SIGNATURE = r'"(annotations|images|categories)"\s*:'
# Visibility flags, the third value of a keypoint. The flag 1 means labelled but occluded.
UNLABELLED = 0
VISIBLE = 2


def read_coco(source: LabelSource) -> Annotations:
    [path] = source.paths
    content = read_json(path)
    location = str(path)
    records = []
    used_categories = {}  # (name, point names) by id
    try:
        images_by_id = {image["id"]: image for image in content["images"]}
        categories_by_id = {category["id"]: category for category in content.get("categories", [])}
        is_wholebody = any("face_kpts" in annotation for annotation in content["annotations"])
        for annotation_number, annotation in enumerate(content["annotations"], 1):
            location = f"{path}, annotation {annotation.get('id', annotation_number)}"
            category_id = annotation.get("category_id")
            category = categories_by_id.get(category_id, {})
            point_names = () if is_wholebody else tuple(map(str, category.get("keypoints") or ()))
            annotation = _select_wholebody_face(annotation) if is_wholebody else annotation
            is_ignored = any(int(annotation.get(key) or 0) for key in ("iscrowd", "ignore"))
            if not annotation.get("keypoints") or (is_ignored and not source.keep_ignored):
                continue
            records.append(_parse_record(location, images_by_id[annotation["image_id"]], point_names, annotation))
            if not is_wholebody:
                used_categories[category_id] = (str(category.get("name", category_id)), records[-1].point_names)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{location}: invalid COCO keypoints ({cause}). Export the labels again.") from None
    if not records:
        raise UserError(f"{path}: the annotations have no keypoints. Export the labels as COCO keypoints.")
    check_categories(path, used_categories.values())
    check_point_counts(records, "Pass labels of one keypoint scheme.")
    return build_annotations(records, _find_image_directory(path, records[0].image_name), source.image_directory)


def _select_wholebody_face(annotation: JsonObject) -> JsonObject:
    """Return a COCO-WholeBody annotation with the face's points and box instead of the body's."""
    keypoints = annotation.get("face_kpts") if annotation.get("face_valid", True) else None
    return annotation | {"keypoints": keypoints, "bbox": annotation.get("face_box")}


def _parse_record(
    location: str, image: JsonObject, point_names: tuple[str, ...], annotation: JsonObject
) -> AnnotationRecord:
    image_name = str(image["file_name"]).replace("\\", "/")
    keypoint_values = np.array(annotation["keypoints"], float)
    if keypoint_values.size % 3 or (point_names and keypoint_values.size != 3 * len(point_names)):
        expected_count = 3 * len(point_names) or "a multiple of 3"
        raise UserError(
            f"{location}: {image_name} has {keypoint_values.size} keypoint values, expected {expected_count}. "
            "Specify x, y and a visibility for each point, with visibility 0 for a missing one."
        )
    keypoint_triples = keypoint_values.reshape(-1, 3)
    points = np.where(keypoint_triples[:, 2:] == UNLABELLED, np.nan, keypoint_triples[:, :2])
    box = np.array(annotation.get("bbox") or NO_BOX, float).reshape(4).tolist()
    image_size = parse_image_size(image.get("width"), image.get("height"))
    is_model_labelled = bool(annotation.get(MODEL_LABELLED))
    point_names = point_names or make_index_names(len(points))
    return AnnotationRecord(location, image_name, point_names, points, box, image_size, is_model_labelled)


def _find_image_directory(labels_path: Path, image_name: str) -> Path:
    """Return the directory that contains `image_name`, among the standard COCO layouts around `labels_path`."""
    dataset_directory = labels_path.absolute().parent.parent
    subset = labels_path.stem.rpartition("_")[2]  # as in person_keypoints_val2017.json
    candidate_directories = [
        labels_path.parent,
        labels_path.parent / "images",
        dataset_directory / "images",
        dataset_directory / "images" / subset,
        dataset_directory / subset,
    ]
    return next(
        (directory for directory in candidate_directories if (directory / image_name).is_file()), labels_path.parent
    )


def write_coco(path: Path, faces: Annotations, scheme: KeypointScheme) -> None:
    image_names = get_relative_image_names(faces, path.parent)
    image_ids = {image_name: image_id for image_id, image_name in enumerate(dict.fromkeys(image_names), 1)}
    image_sizes = read_image_sizes([path.parent.resolve().joinpath(image_name).resolve() for image_name in image_ids])
    images = [
        {"id": image_id, "file_name": image_name, "width": width, "height": height}
        for (image_name, image_id), (width, height) in zip(image_ids.items(), image_sizes, strict=True)
    ]
    flag_masks = {"ignore": faces.get_mask(faces.is_ignored), MODEL_LABELLED: faces.get_mask(faces.is_model_labelled)}
    annotations = []
    for index, (image_name, box, points) in enumerate(
        zip(image_names, faces.boxes, faces.points.round(3).tolist(), strict=True)
    ):
        keypoint_triples = [(0, 0, UNLABELLED) if np.isnan(x) else (x, y, VISIBLE) for x, y in points]
        annotations.append({
            "id": index + 1,
            "image_id": image_ids[image_name],
            "category_id": 1,
            "keypoints": [value for triple in keypoint_triples for value in triple],
            "num_keypoints": sum(triple[2] == VISIBLE for triple in keypoint_triples),
            "bbox": box.round(3).tolist(),
            "area": round(float(box[2] * box[3]), 3),
            "iscrowd": 0,
            **{key: 1 for key, mask in flag_masks.items() if mask[index]},
        })  # fmt: skip
    edges = [edge for outline in scheme.outlines for edge in pairwise(outline)]
    category = {
        "id": 1,
        "name": "face" if scheme.is_face else "object",
        "keypoints": scheme.names or make_index_names(scheme.count),
        "skeleton": [[start + 1, end + 1] for start, end in edges],  # 1-based
    }
    content = {"info": {}, "licenses": [], "images": images, "categories": [category], "annotations": annotations}
    write_json(path, content, indent=None)
