"""Determine whether labels refer to an image as stored or as displayed.

A phone stores an image rotated, with an EXIF tag for its display. LabelMe applies the tag and imglab does not, and a
label file does not identify the tool that wrote it.
"""

import numpy as np

from ..annotations import Annotations, concatenate_annotations
from ..geometry import FloatArray, transform_to_crop
from ..images.reading import read_exif_transforms
from ..procrustes import estimate_typical_shape, fit_shape, get_reference_shape, to_complex
from .appearance import compute_similarities
from .scheme_inference import match_known_scheme
from .thumbnails import read_face_thumbnails

# A face is assigned the majority orientation of its file, unless the alternative scores higher by this margin.
SIMILARITY_MARGIN = 0.15
ROLL_MARGIN = np.radians(20)
MIN_APPEARANCE_FACE_COUNT = 4  # with fewer faces, the roll angle is compared instead of the similarity
MAX_UNTAGGED_FACE_COUNT = 50  # the number of faces without an EXIF tag that are used as references


def apply_exif_orientation(faces: Annotations) -> Annotations:
    """Return `faces` in the coordinates of the displayed images."""
    transforms = read_exif_transforms(faces)
    is_tagged = (transforms != np.eye(3)).any((1, 2))
    if not is_tagged.any():
        return faces
    tagged_faces = faces[is_tagged]
    untagged_faces = faces[np.flatnonzero(~is_tagged)[:MAX_UNTAGGED_FACE_COUNT]]
    gains = _compute_rotation_gains(tagged_faces, tagged_faces.apply_transforms(transforms[is_tagged]), untagged_faces)
    min_gain = -1 if np.nansum(gains) > 0 else 1
    needs_rotation = is_tagged.copy()
    needs_rotation[is_tagged] = gains > min_gain
    if not needs_rotation.any():
        return faces
    print(f"Applied the EXIF orientation to the labels of {needs_rotation.sum():,} faces, which did not include it.")
    transforms[~needs_rotation] = np.eye(3)
    scheme = match_known_scheme(faces)
    return faces.apply_transforms(transforms, scheme.flip_indices if scheme else None)


def _compute_rotation_gains(
    original_faces: Annotations, rotated_faces: Annotations, untagged_faces: Annotations
) -> FloatArray:
    """Return each face's score in `rotated_faces` minus that in `original_faces`, in units of the margin."""
    face_count = len(original_faces) + len(untagged_faces)
    if face_count < MIN_APPEARANCE_FACE_COUNT and (scheme := match_known_scheme(original_faces)):
        reference_shape = get_reference_shape(original_faces, scheme)
        original_rolls = fit_shape(reference_shape, to_complex(original_faces.points)).angles
        rotated_rolls = fit_shape(reference_shape, to_complex(rotated_faces.points)).angles
        return (abs(original_rolls) - abs(rotated_rolls)) / ROLL_MARGIN

    faces = concatenate_annotations([original_faces, untagged_faces, rotated_faces])
    rotated_start = len(original_faces) + len(untagged_faces)
    thumbnails = read_face_thumbnails(faces, estimate_typical_shape(to_complex(faces.points[:rotated_start])))
    points = transform_to_crop(thumbnails.crop_transforms, faces.points)
    # The references are the untagged faces and the version of the tagged ones that is more self-similar.
    original_indices = range(rotated_start)
    rotated_indices = range(len(original_faces), len(faces))
    similarities = compute_similarities(thumbnails.pixels, points, original_indices)
    rotated_similarities = compute_similarities(thumbnails.pixels, points, rotated_indices)
    if rotated_similarities[rotated_indices].mean() > similarities[original_indices].mean():
        similarities = rotated_similarities
    return (similarities[rotated_start:] - similarities[: len(original_faces)]) / SIMILARITY_MARGIN
