"""Find copies of an image by its pixels, even if they were renamed, mirrored, resized or re-encoded."""

import numpy as np

from ..annotations import Annotations
from ..geometry import FloatArray, IndexArray, get_box_sizes
from ..image_groups import group_by_name, merge_groups
from ..images.cropping import ImageArray, ScaledImage
from ..images.reading import map_images
from .thumbnails import IMAGE_THUMBNAIL_SIZE, make_image_thumbnail

POOLED_FACE_SIZE = 16
COARSE_SIZE = 8
DECODED_BOX_SIZE_PX = 200
# The largest difference between two pixels of duplicate thumbnails, in standard deviations of the thumbnail.
IMAGE_TOLERANCE = 0.25
FACE_TOLERANCE = 0.35  # a face is aligned by its labels, which are rounded differently in a resized copy
MIN_CONTRAST = 2  # the standard deviation of gray levels below which a thumbnail is blank
# If a smaller fraction of the groups is distinct, the images are video frames, whose aligned faces are all similar.
MIN_DISTINCT_FACE_FRACTION = 0.2


def find_image_groups(faces: Annotations) -> IndexArray:
    """Return the image group of each face, from the file names and the pixels."""
    thumbnails = np.zeros((len(faces), IMAGE_THUMBNAIL_SIZE, IMAGE_THUMBNAIL_SIZE), np.uint8)

    def store_thumbnails(image: ScaledImage, indices: list[int]) -> None:
        thumbnails[indices] = make_image_thumbnail(image)

    scales = DECODED_BOX_SIZE_PX / get_box_sizes(faces.boxes)
    list(map_images(faces, scales, store_thumbnails, check_boxes=False))
    return merge_duplicate_groups(group_by_name(faces.files), np.arange(len(faces)), thumbnails)


def merge_duplicate_groups(
    groups: IndexArray, indices: IndexArray, image_thumbnails: ImageArray, face_thumbnails: ImageArray | None = None
) -> IndexArray:
    """Merge the `groups` that contain duplicates. The thumbnails are those of the faces at `indices`.

    With aligned `face_thumbnails`, cropped and rotated copies are found too.
    """
    image_pairs = _find_duplicate_pairs(image_thumbnails, IMAGE_TOLERANCE)
    groups = merge_groups(groups, indices[image_pairs].tolist())
    if face_thumbnails is None:
        return groups
    face_pairs = _find_duplicate_pairs(_pool_images(face_thumbnails, POOLED_FACE_SIZE), FACE_TOLERANCE)
    merged_groups = merge_groups(groups, indices[face_pairs].tolist())
    is_video = len(np.unique(merged_groups)) < MIN_DISTINCT_FACE_FRACTION * len(np.unique(groups))
    return groups if is_video else merged_groups


def _pool_images(images: np.ndarray, size: int) -> FloatArray:
    pool_factor = images.shape[1] // size
    return images.reshape(-1, size, pool_factor, size, pool_factor).mean((2, 4), dtype=np.float32)


def _find_duplicate_pairs(images: np.ndarray, tolerance: float) -> IndexArray:
    """Return (K, 2) indices of (N, S, S) `images` that are equal up to brightness, contrast and a horizontal flip."""
    images = images.astype(np.float32)
    images -= images.mean((1, 2), keepdims=True)
    contrasts = images.std((1, 2), keepdims=True)
    images /= np.maximum(contrasts, 1)
    # Small, flip-invariant descriptors select the candidates. They differ no more than the images do.
    coarse_images = _pool_images(images, COARSE_SIZE)
    symmetric_images = (coarse_images + coarse_images[..., ::-1]) / 2
    descriptors = symmetric_images[..., : COARSE_SIZE // 2].reshape(len(images), -1)
    mean_squares = (descriptors**2).mean(1)

    pairs = []
    is_candidate = contrasts[:, 0, 0] > MIN_CONTRAST
    for index in np.flatnonzero(is_candidate).tolist():
        mean_products = descriptors[:index] @ descriptors[index] / descriptors.shape[1]
        squared_distances = mean_squares[index] + mean_squares[:index] - 2 * mean_products
        candidate_indices = np.flatnonzero((squared_distances < (tolerance / 2) ** 2) & is_candidate[:index])
        if not len(candidate_indices):
            continue
        for image in (images[index], images[index, :, ::-1]):
            max_differences = abs(images[candidate_indices] - image).max((1, 2))
            duplicate_indices = candidate_indices[max_differences < tolerance]
            pairs += [(index, duplicate) for duplicate in duplicate_indices.tolist()]
            is_candidate[index] &= not len(duplicate_indices)  # later copies are paired with the earlier image
    return np.array(pairs, np.intp).reshape(-1, 2)
