"""Failures without a given box, on validation faces with a large yaw or with synthetic roll, shadow or occlusion."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from benchmarks import dlib_peer
from benchmarks.bench import Bench, Rows
from utils.data.cache import Cache, read_cache
from utils.geometry import (
    UNIT_BOX,
    FloatArray,
    IndexArray,
    get_crop_transforms,
    make_jitter_transforms,
    make_unit_to_pixel,
    transform_points,
    transform_to_crop,
)
from utils.images.cropping import ImageArray, extract_crops
from utils.inference.photos import load_finder
from utils.metrics import compute_interocular_distances, compute_nme
from utils.schemes import IBUG
from utils.training.examples import measure_size_and_pose

FACE_COUNT = 100
IMAGE_PX = 240
IMAGE_TO_BOX_RATIO = 2  # image width, in box widths
MAX_NME = 10  # A face with a larger NME, in percent, is a failure.
SHADOW_BRIGHTNESS = 1 / 6
SHADOW_EDGE = (0.45, 0.55)  # start and end of the shadow's edge, as fractions of the image width
OCCLUDER_OFFSET_PX = 40  # offset of the occluder within its upscaled source image


def measure_hard_photos(bench: Bench) -> Rows:
    cache = read_cache(bench.prepare_dataset("ibug"))
    indices = np.flatnonzero(cache.is_validation)
    indices = np.random.default_rng(0).permutation(indices[cache.find_distinct_faces(indices)])
    indices_by_yaw = indices[np.argsort(-measure_size_and_pose(cache, indices)["val_turn"])]
    dlib_detector = dlib_peer.dlib.get_frontal_face_detector()
    dlib_predictor = dlib_peer.dlib.shape_predictor(dlib_peer.PRETRAINED_PREDICTOR_PATH)

    def predict_points_with_dlib(image: ImageArray) -> ArrayLike:
        return [dlib_peer.convert_to_points(dlib_predictor(image, rectangle)) for rectangle in dlib_detector(image, 1)]

    predictors: dict[str, Callable[[ImageArray], ArrayLike]] = {
        "dlib": predict_points_with_dlib,
        "`default`": load_finder("default"),
        "`realtime`": load_finder("realtime"),
    }

    def count_failures(
        indices: IndexArray, roll_degrees: float = 0, degrade_images: Callable[[ImageArray], ImageArray] = np.copy
    ) -> list[str]:
        images, targets = _render_faces(cache, indices[:FACE_COUNT], roll_degrees)
        images = degrade_images(images)
        return [str(sum(map(is_failure, map(predict, images), targets))) for predict in predictors.values()]

    return [
        [f"of {FACE_COUNT} faces, undetected or with NME above {MAX_NME}", *predictors],
        ["unchanged", *count_failures(indices)],
        ["largest yaw", *count_failures(indices_by_yaw)],
        ["roll of 30°", *count_failures(indices, roll_degrees=30)],
        ["roll of 45°", *count_failures(indices, roll_degrees=45)],
        ["one side in shadow", *count_failures(indices, degrade_images=_add_shadow)],
        ["mouth and chin occluded", *count_failures(indices, degrade_images=partial(_add_occluder, left=0, top=0.57))],
        [
            "one eye and cheek occluded",
            *count_failures(indices, degrade_images=partial(_add_occluder, left=0.56, top=0)),
        ],
    ]


def _render_faces(cache: Cache, indices: IndexArray, roll_degrees: float) -> tuple[ImageArray, FloatArray]:
    """Return an image of each face, rotated in alternating directions, and its labels in pixels of that image."""
    face_count = len(indices)
    size = (IMAGE_PX, IMAGE_PX)
    degrees = roll_degrees * (-1.0) ** np.arange(face_count)
    rotations = make_jitter_transforms(degrees, np.ones(face_count), np.zeros((face_count, 2)))
    crop_to_image = get_crop_transforms(cache.faces.boxes[indices], IMAGE_TO_BOX_RATIO) @ rotations
    targets = transform_to_crop(crop_to_image, cache.faces.points[indices])
    images = extract_crops(cache.get_images(indices), crop_to_image, size)
    return images, transform_points(make_unit_to_pixel(size), targets)


def _add_shadow(images: ImageArray) -> ImageArray:
    """Darken the left half of each image to SHADOW_BRIGHTNESS."""
    gains = np.interp(np.linspace(0, 1, IMAGE_PX), SHADOW_EDGE, [SHADOW_BRIGHTNESS, 1])
    return np.asarray(images * gains[:, None], np.uint8)


def _add_occluder(images: ImageArray, left: float, top: float) -> ImageArray:
    """Occlude the region right of `left` and below `top` (fractions of IMAGE_PX) with a different image."""
    occluder_images = np.roll(images, 1, 0)[:, ::-1]  # Flip vertically, so that occluders add no detectable face.
    upscaled_images = occluder_images.repeat(2, 1).repeat(2, 2)
    window = slice(OCCLUDER_OFFSET_PX, OCCLUDER_OFFSET_PX + IMAGE_PX)
    region = np.s_[:, round(top * IMAGE_PX) :, round(left * IMAGE_PX) :]
    occluded_images = images.copy()
    occluded_images[region] = upscaled_images[:, window, window][region]
    return occluded_images


def is_failure(predictions: ArrayLike, target: FloatArray) -> bool:
    """Return True if none of an image's predicted faces is within MAX_NME of the (68, 2) `target`."""
    points = np.asarray(predictions, float).reshape(-1, IBUG.count, 2)
    interocular_px = compute_interocular_distances(target[None], UNIT_BOX.reshape(1, 4), IBUG)
    return not (compute_nme(points, target, interocular_px) <= MAX_NME).any()
