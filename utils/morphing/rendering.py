"""Render the average face and the frames of a morph. Images are decoded as needed, so memory use is constant."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from ..annotations import Annotations
from ..geometry import FloatArray, get_crop_sizes
from ..images.cropping import ImageArray, ScaledImage, extract_crops
from ..images.reading import map_images, read_image
from ..images.video import open_video_writer
from ..parallel import map_parallel
from ..schemes import KeypointScheme
from .alignment import align_faces
from .mesh import Mesh, triangulate_points

FPS = 25


class AlignedFace(NamedTuple):
    pixels: ImageArray
    points_px: FloatArray


def render_average_face(faces: Annotations, scheme: KeypointScheme, size: int) -> ImageArray:
    crop_transforms, points = align_faces(faces, scheme, size)
    mean_points = points.mean(0)
    mesh = Mesh(mean_points, triangulate_points(mean_points, size), size)

    def warp_faces(image: ScaledImage, indices: list[int]) -> list[ImageArray]:
        crops = extract_crops([image] * len(indices), crop_transforms[indices], (size, size), replicate_border=True)
        return list(map(mesh.warp_image, crops, points[indices]))

    pixel_sums = np.zeros((size, size, 3), np.uint32)
    crops_by_image = map_images(faces, size / get_crop_sizes(crop_transforms)[:, 0], warp_faces)
    for crops in tqdm(crops_by_image, "Averaging", len(set(faces.files)), disable=None):
        for crop in crops:
            pixel_sums += crop
    return (pixel_sums / len(faces)).round().astype(np.uint8)


def render_transition(start_face: AlignedFace, end_face: AlignedFace, frame_count: int) -> Iterator[ImageArray]:
    """Yield `frame_count` frames, excluding `start_face` and including `end_face`."""
    size = len(start_face.pixels)
    triangles = triangulate_points((start_face.points_px + end_face.points_px) / 2, size)

    def render_frame(weight: float) -> ImageArray:
        mesh = Mesh((1 - weight) * start_face.points_px + weight * end_face.points_px, triangles, size)
        return np.asarray(
            cv2.addWeighted(mesh.warp_image(*start_face), 1 - weight, mesh.warp_image(*end_face), weight, 0), np.uint8
        )

    yield from map_parallel(render_frame, (np.arange(1, frame_count) / frame_count).tolist())
    yield end_face.pixels


def render_morph(
    faces: Annotations, scheme: KeypointScheme, size: int, frames_per_transition: int
) -> Iterator[ImageArray]:
    crop_transforms, points = align_faces(faces, scheme, size)
    scales = np.minimum(1, size / get_crop_sizes(crop_transforms)[:, 0])

    def load_aligned_face(index: int) -> AlignedFace:
        image = read_image(faces.directory / faces.files[index], scales[index])
        [crop] = extract_crops([image], crop_transforms[[index]], (size, size), replicate_border=True)
        return AlignedFace(crop, points[index])

    aligned_faces = map(load_aligned_face, tqdm(range(len(faces)), "Morphing", unit="face", disable=None))
    for index, (start_face, end_face) in enumerate(pairwise(aligned_faces)):
        if index == 0:
            yield start_face.pixels
        yield from render_transition(start_face, end_face, frames_per_transition)


def write_video(path: Path, frames: Iterator[ImageArray]) -> None:
    with open_video_writer(path) as write_frame:
        for index, frame in enumerate(frames):
            write_frame(index / FPS, frame)
