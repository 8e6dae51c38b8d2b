"""Images that test the search: rotated, large with small faces, without a face, and with faces of mixed sizes."""

from collections.abc import Iterator

import cv2
import numpy as np

import facepoints
from benchmarks.bench import Bench, Rows
from benchmarks.hard_photos import is_failure
from utils.formats.labels import read_labels
from utils.formats.wider import read_wider
from utils.geometry import (
    FloatArray,
    compute_iou,
    get_crop_transforms,
    make_jitter_transforms,
    make_unit_to_pixel,
    transform_points,
    transform_to_crop,
)
from utils.images.cropping import ImageArray, extract_crops
from utils.images.reading import read_image

WIDER_LABELS_PATH = "wider_face/wider_face_split/wider_face_val_bbx_gt.txt"
IMAGE_COUNT = 100
PORTRAIT_SPAN = 2  # portrait width, in box widths
LARGE_IMAGE_SIZE = (4000, 3000)
SMALL_FACE_PX = 65
MIN_MATCH_IOU = 0.3
FACES_PER_LARGE_IMAGE = 20
MIN_GROUP_SIZE = 3


def make_portraits(bench: Bench, size: int, degrees: FloatArray) -> Iterator[tuple[ImageArray, FloatArray]]:
    """Yield `size` × `size` images of validation faces, rotated by `degrees`, each with its labels."""
    faces = read_labels(bench.ibug_directory / "bench_val.xml")
    faces = faces[np.random.default_rng(0).permutation(len(faces))[: len(degrees)]]
    rotations = make_jitter_transforms(degrees, np.ones(len(faces)), np.zeros((len(faces), 2)))
    transforms = get_crop_transforms(faces.boxes, PORTRAIT_SPAN) @ rotations
    for image_name, box, points, crop_to_image in zip(faces.files, faces.boxes, faces.points, transforms, strict=True):
        image = read_image(faces.directory / image_name, size / box[2]).get_mipmap_level(
            size / (PORTRAIT_SPAN * box[2])
        )
        labels = transform_points(make_unit_to_pixel([size] * 2), transform_to_crop(crop_to_image, points))
        yield extract_crops([image], crop_to_image[None], (size, size))[0], labels


def make_backgrounds(bench: Bench) -> list[ImageArray]:
    """Return 640×480 regions of WIDER's validation images that overlap no labelled face. A few faces are unlabelled."""
    faces = read_wider(bench.data_directory / WIDER_LABELS_PATH)
    rng = np.random.default_rng(0)
    backgrounds: list[ImageArray] = []
    for path, indices in faces.group_indices_by_image().items():
        image = read_image(path)
        image_size = np.array(image.image_size)
        sizes = np.outer(np.linspace(1, 0.25, 200), [4, 3]) * min(image_size / [4, 3])
        boxes = np.hstack([rng.random((200, 2)) * (image_size - sizes), sizes])
        empty_boxes = boxes[~compute_iou(boxes[:, None], faces.boxes[indices]).any(1)]
        if len(empty_boxes):
            backgrounds.extend(extract_crops([image], get_crop_transforms(empty_boxes[:1]), (640, 480)))
    return backgrounds[:IMAGE_COUNT]


def make_large_images(bench: Bench, backgrounds: list[ImageArray]) -> Iterator[tuple[ImageArray, list[FloatArray]]]:
    """Yield 12-megapixel mosaics of `backgrounds` with small portraits on them, and the portraits' labels."""
    portraits = list(make_portraits(bench, PORTRAIT_SPAN * SMALL_FACE_PX, np.zeros(IMAGE_COUNT)))
    for start_index in range(0, IMAGE_COUNT, FACES_PER_LARGE_IMAGE):
        mosaic = np.array(backgrounds[start_index : start_index + 16]).reshape(4, 4, 480, 640, 3).swapaxes(1, 2)
        image = np.asarray(cv2.resize(mosaic.reshape(1920, 2560, 3), LARGE_IMAGE_SIZE), np.uint8)
        labels: list[FloatArray] = []
        for index, (pixels, points) in enumerate(portraits[start_index : start_index + FACES_PER_LARGE_IMAGE]):
            left = 311 + 733 * (index % 5)
            top = 297 + 701 * (index // 5)
            image[top : top + len(pixels), left : left + len(pixels)] = pixels
            labels.append(points + [left, top])
        yield image, labels


def format_group_detection_counts(bench: Bench, finder: facepoints.Finder) -> str:
    """Return the counts of labelled faces that `finder` detects in group images beside a gray panel and a portrait."""
    faces = read_wider(bench.data_directory / WIDER_LABELS_PATH)
    portrait = next(make_portraits(bench, 400, np.zeros(1)))[0]
    detected_counts = [0, 0]
    for path, indices in faces.group_indices_by_image().items():
        if len(indices) < MIN_GROUP_SIZE:
            continue
        group_image = cv2.resize(read_image(path).pixels, None, fx=2, fy=2)
        for variant_index, panel_image in enumerate((np.full_like(portrait, 128), portrait)):
            panel = cv2.copyMakeBorder(
                panel_image, 0, max(0, len(group_image) - len(panel_image)), 0, 0, cv2.BORDER_REPLICATE
            )
            boxes = [face.box for face in finder.faces(np.hstack([group_image, panel[: len(group_image)]]))]
            is_match = compute_iou(2 * faces.boxes[indices, None], np.reshape(boxes, (-1, 4))) >= MIN_MATCH_IOU
            detected_counts[variant_index] += int(is_match.any(1).sum())
    return f"{detected_counts[0]}, {detected_counts[1]}"


def measure_searching(bench: Bench) -> Rows:
    rotated_portraits = list(make_portraits(bench, 240, np.random.default_rng(0).uniform(-180, 180, IMAGE_COUNT)))
    backgrounds = make_backgrounds(bench)
    titles = ["any rotation: failed", "65 px in 12 megapixels: failed", "images without a face: detections"]
    rows = [["model", *titles, "faces found in groups: alone, beside a portrait"]]
    for model in ("default", "realtime"):
        finder = facepoints.load_finder(model)
        rotated_failure_count = sum(is_failure(finder(image), points) for image, points in rotated_portraits)
        small_face_failure_count = 0
        for image, labels in make_large_images(bench, backgrounds):
            predictions = finder(image)
            small_face_failure_count += sum(is_failure(predictions, points) for points in labels)
        false_detection_count = sum(len(finder(image)) for image in backgrounds)
        failure_cells = [f"{count} of {IMAGE_COUNT}" for count in (rotated_failure_count, small_face_failure_count)]
        rows.append(
            [
                f"`{model}`",
                *failure_cells,
                f"{false_detection_count} in {len(backgrounds)}",
                format_group_detection_counts(bench, finder),
            ]
        )
    return rows
