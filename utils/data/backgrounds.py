"""Whole images with all their face boxes, as in WIDER FACE, and regions of them that contain no face."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from ..geometry import (
    BoolArray,
    FloatArray,
    compute_iou,
    get_box_centers,
    get_box_sizes,
    get_crop_sizes,
    get_crop_transforms,
    make_square_boxes,
    transform_points,
)
from ..images.cropping import PADDING_VALUE, ImageArray, ScaledImage, Size, extract_crops
from .cache import Cache

MIN_SQUARE_SIZE = 1 / 32  # the size limits of a random box, as fractions of the image's width
MAX_SQUARE_SIZE = 1 / 2
NEAR_FACE_FRACTION = 0.25  # the fraction of the random boxes that are sampled near a face
MAX_BACKGROUND_IOU = 0.05
BACKGROUNDS_PER_IMAGE = 8
MAX_BACKGROUND_IMAGES = 1000


@dataclass(frozen=True)
class Scene:
    index: int  # the cache index of one face of the image
    image: ScaledImage  # padded to a square
    boxes: FloatArray  # (N, 4): the boxes of all labelled faces of the image
    is_valid: BoolArray


def to_square_boxes(boxes: FloatArray) -> FloatArray:
    """Return square boxes with the same centers and areas."""
    return make_square_boxes(get_box_centers(boxes), get_box_sizes(boxes))


def list_scenes(cache: Cache, mask: BoolArray) -> list[Scene]:
    """Return a Scene for each image of the faces in `mask`, except for those with `is_portrait`."""
    faces = cache.faces
    indices_by_crop = defaultdict(list)
    for index in np.flatnonzero(mask & ~faces.get_mask(faces.is_portrait)).tolist():
        indices_by_crop[cache.crop_indices[index]].append(index)
    is_valid = ~faces.get_mask(faces.is_invalid)
    scenes = []
    for indices in indices_by_crop.values():
        size_px = round(get_crop_sizes(cache.crop_transforms[indices[0]])[0])
        image = replace(cache.get_images(np.array(indices[:1]))[0], original_size=(size_px, size_px))
        scenes.append(Scene(indices[0], image, faces.boxes[indices], is_valid[indices]))
    return scenes


def sample_square_boxes(scene: Scene, box_count: int) -> tuple[FloatArray, BoolArray]:
    """Return `box_count` random square boxes, and the mask of those that are centered on the image's padding."""
    rng = np.random.default_rng(scene.index)
    image = scene.image
    positions = rng.integers(0, image.pixels.shape[1::-1], (box_count, 2))
    near_face_count = int(box_count * NEAR_FACE_FRACTION)
    face_boxes = rng.choice(scene.boxes, near_face_count)
    centers = transform_points(np.linalg.inv(image.image_to_pixels), positions.astype(float))
    sizes = image.image_size[0] * np.exp(rng.uniform(np.log(MIN_SQUARE_SIZE), np.log(MAX_SQUARE_SIZE), box_count))
    sizes[:near_face_count] = get_box_sizes(face_boxes) * np.exp(rng.uniform(-1, 1, near_face_count))
    offsets_px = face_boxes[:, 2:] * rng.uniform(-1, 1, (near_face_count, 2))
    centers[:near_face_count] = get_box_centers(face_boxes) + offsets_px
    is_padding = (image.pixels[positions[:, 1], positions[:, 0]] == PADDING_VALUE).all(1)
    return make_square_boxes(centers, sizes), is_padding & (np.arange(box_count) >= near_face_count)


def extract_background_crops(cache: Cache, span: float, size: Size) -> list[ImageArray]:
    """Return crops, `span` boxes wide, around boxes that contain no face. Only training images are used."""
    crops: list[ImageArray] = []
    for scene in list_scenes(cache, ~cache.is_validation)[:MAX_BACKGROUND_IMAGES]:
        boxes, is_padding = sample_square_boxes(scene, 2 * BACKGROUNDS_PER_IMAGE)
        is_background = compute_iou(boxes[:, None], scene.boxes).max(1) < MAX_BACKGROUND_IOU
        boxes = boxes[is_background & ~is_padding][:BACKGROUNDS_PER_IMAGE]
        if len(boxes):
            crops.extend(extract_crops([scene.image] * len(boxes), get_crop_transforms(boxes, span), size))
    return crops
