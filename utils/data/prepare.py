"""Build a cache from labels: infer the scheme, check the labels, crop, split and save."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..annotations import Annotations
from ..errors import UserError, warn
from ..formats.scheme_file import format_scheme, read_scheme
from ..geometry import BoolArray, IndexArray
from ..image_groups import group_by_name, merge_groups
from ..images.reading import check_boxes_intersect_image
from ..io.outputs import check_outputs, write_output
from ..labels.duplicates import merge_duplicate_groups
from ..labels.exif import apply_exif_orientation
from ..labels.face_boxes import estimate_mean_shape, refit_face_boxes, use_whole_image_boxes
from ..labels.scheme_inference import infer_custom_scheme, match_known_scheme
from ..labels.thumbnails import FaceThumbnails
from ..labels.validation import (
    MAX_ERROR_FRACTION,
    LabelErrors,
    check_geometry,
    check_images,
    format_label_errors,
    has_too_many_errors,
    remove_false_positives,
)
from ..labels.visualization import describe_scheme, draw_label_errors, draw_scheme
from ..procrustes import KNOWN_SHAPES, ComplexArray
from ..schemes import SCHEMES, KeypointScheme
from .cache import FORMAT, SCHEME_FILE, lock_cache, read_metadata, read_scheme_edits, save_cache
from .crops import CropConfig, Crops, write_crops
from .identity import compute_hash, hash_content, hash_labels
from .split import format_split_sizes, get_leak_free_mask, split_by_group

SCHEME_FIGURE = "scheme.png"
ERRORS_FIGURE = "left_out.jpg"
CHECKS_VERSION = 2  # increment it when the checks change, to invalidate existing caches
MAX_CHANGED_BOX_FRACTION = 0.01  # if this fraction of the boxes changed, a run of format 1 cannot resume on the cache


@dataclass(frozen=True)
class PrepareConfig:
    labels_path: Path  # used only in messages
    directory: Path
    crop_config: CropConfig
    is_validation: BoolArray | None = None  # a fixed split; by default the image groups are split at random
    min_validation_groups: int = 1
    refit_boxes: bool = False
    keep_all: bool = False  # skip the label checks

    def get_validation_mask(self, faces: Annotations, groups: IndexArray) -> BoolArray:
        if self.is_validation is None:
            return split_by_group(faces, groups, self.min_validation_groups)
        return self.is_validation


def prepare_cache(labels: Annotations, config: PrepareConfig) -> None:
    """Write the cache of `labels`, unless `config.directory` has one with the same labels, images and options."""
    directory = config.directory
    content_hash = hash_content(labels, config.crop_config)
    name_groups = group_by_name(labels.files)
    with lock_cache(directory) as crops_path:
        check_outputs([directory / SCHEME_FIGURE, directory / ERRORS_FIGURE])
        request_hash = _hash_request(labels, content_hash, name_groups, config)
        previous_metadata = read_metadata(directory)
        is_same_request = previous_metadata.get("request") == request_hash
        if is_same_request and previous_metadata.get("checks") == CHECKS_VERSION and (directory / SCHEME_FILE).exists():
            print(f"{directory} is up to date: {previous_metadata['summary']}.")
            return

        # Check the geometry of the points, crop the valid faces, and check their points against their images.
        faces = apply_exif_orientation(labels)
        scheme, mean_shape = _resolve_scheme(faces, directory)
        errors, is_borderline = _find_geometry_errors(faces, scheme, config)
        indices = np.setdiff1d(np.arange(len(faces)), list(errors))
        cropped_faces = _adjust_boxes(faces[indices], scheme, mean_shape, config)
        crops = write_crops(crops_path, cropped_faces, scheme, config.crop_config)
        candidate_errors = (
            {} if config.keep_all else _find_image_errors(cropped_faces, scheme, crops, is_borderline[indices])
        )
        image_errors = remove_false_positives(candidate_errors, cropped_faces, mean_shape)
        errors |= {indices[index]: cause for index, cause in image_errors.items()}
        _report_errors(errors, faces, scheme, config)

        # Split all faces, including the invalid ones, so that correcting a label changes no other face's split.
        groups = _merge_duplicates(name_groups, indices, crops, scheme)
        is_validation = config.get_validation_mask(faces, groups)
        is_leak_free = get_leak_free_mask(groups[indices], is_validation[indices])
        keep_mask = is_leak_free & ~np.isin(indices, list(errors))
        kept_faces = cropped_faces[keep_mask]
        kept_indices = indices[keep_mask]
        _check_splits(kept_faces, is_validation[kept_indices], scheme, config.labels_path)
        draw_scheme(directory / SCHEME_FIGURE, kept_faces, scheme)

        def compute_identity(excluded_errors: LabelErrors) -> str:
            is_included = is_leak_free & ~is_borderline[indices]  # format 2 excluded the borderline faces
            is_included[list(excluded_errors)] = False
            return compute_hash(content_hash, indices[is_included], is_validation, scheme)

        released_identities = [compute_identity(image_errors), previous_metadata["identity"] if is_same_request else ""]
        is_box_changed = (cropped_faces.boxes != labels.boxes[indices]).any(1)
        if is_box_changed.mean() < MAX_CHANGED_BOX_FRACTION:
            released_identities.append(hash_labels(labels, is_validation, config.crop_config))
        summary = format_split_sizes(is_validation[kept_indices])
        if errors:
            summary += f" ({len(errors):,} excluded: see {ERRORS_FIGURE})"
        metadata = {
            # Unlike image_errors, candidate_errors does not depend on the shipped model.
            "identity": compute_identity(candidate_errors),
            "released_identity": " ".join(released_identities),
            "request": request_hash,
            "checks": CHECKS_VERSION,
            "summary": summary,
            "scheme": scheme.to_dict(),
        }
        kept_crops = crops.select_faces(keep_mask)
        save_cache(directory, kept_crops, kept_faces, is_validation[kept_indices], groups[kept_indices], metadata)
    print(f"Scheme: {describe_scheme(scheme)}. See {directory / SCHEME_FIGURE}, and edit {SCHEME_FILE} to correct it.")
    print(f"Wrote {directory}: {summary}, in {len(crops.owner_indices):,} crops.")


def write_cache(directory: Path, faces: Annotations, is_validation: BoolArray, crop_config: CropConfig) -> None:
    """Write a cache of `faces` without the label checks, which need points. WIDER has only boxes."""
    scheme = SCHEMES[faces.points.shape[1]]
    identity = compute_hash(hash_content(faces, crop_config), is_validation)
    with lock_cache(directory) as crops_path:
        if read_metadata(directory).get("identity") == identity:
            print(f"{directory} is up to date: {format_split_sizes(is_validation)}.")
            return
        crops = write_crops(crops_path, faces, scheme, crop_config)
        for path, indices in faces.group_indices_by_image().items():
            image_size = crops.image_sizes[crops.crop_indices[indices[0]]]
            check_boxes_intersect_image(path, tuple(image_size), faces.boxes[indices])
        released_identity = hash_labels(faces, is_validation, crop_config)
        metadata = {"identity": identity, "released_identity": released_identity, "scheme": scheme.to_dict()}
        save_cache(directory, crops, faces, is_validation, group_by_name(faces.files), metadata)
    print(f"Wrote {directory}: {format_split_sizes(is_validation)}, in {len(crops.owner_indices):,} crops.")


def _hash_request(labels: Annotations, content_hash: str, name_groups: IndexArray, config: PrepareConfig) -> str:
    """Hash every input that affects the cache."""
    return compute_hash(
        FORMAT,
        content_hash,
        labels.files,
        labels.point_names,
        config.get_validation_mask(labels, name_groups),
        read_scheme_edits(config.directory),
        config.refit_boxes,
        config.keep_all,
    )


def _resolve_scheme(faces: Annotations, directory: Path) -> tuple[KeypointScheme, ComplexArray | None]:
    """Return the scheme, and the mean shape in a face box if the points lie on human faces."""
    mean_shape: ComplexArray | None
    if scheme := match_known_scheme(faces):
        mean_shape = KNOWN_SHAPES[scheme.name]
    else:
        mean_shape = estimate_mean_shape(faces)
        scheme = infer_custom_scheme(faces, mean_shape)
    if read_scheme_edits(directory) is not None:
        return read_scheme(directory / SCHEME_FILE, scheme), mean_shape
    # Write SCHEME_FILE before the checks, so that the user can correct a scheme that causes them to fail.
    write_output(directory / SCHEME_FILE, format_scheme(scheme).encode())
    return scheme, mean_shape


def _find_geometry_errors(
    faces: Annotations, scheme: KeypointScheme, config: PrepareConfig
) -> tuple[LabelErrors, BoolArray]:
    errors, is_borderline = check_geometry(faces, scheme)
    if config.keep_all:
        errors = {index: cause for index, cause in errors.items() if np.isnan(faces.points[index]).all()}
        return errors, np.zeros_like(is_borderline)
    if has_too_many_errors(errors, faces):
        _report_errors(errors, faces, scheme, config)  # raises before the images are decoded
    return errors, is_borderline


def _adjust_boxes(
    faces: Annotations, scheme: KeypointScheme, mean_shape: ComplexArray | None, config: PrepareConfig
) -> Annotations:
    if not scheme.is_face:
        return use_whole_image_boxes(faces)
    if config.refit_boxes and mean_shape is not None:
        return refit_face_boxes(faces, mean_shape)
    return faces


def _find_image_errors(faces: Annotations, scheme: KeypointScheme, crops: Crops, is_skipped: BoolArray) -> LabelErrors:
    """Check each crop once, and return its error for all faces that share it."""
    crop_indices = np.flatnonzero(~is_skipped[crops.owner_indices])
    owner_faces = faces[crops.owner_indices[crop_indices]]
    thumbnails = FaceThumbnails(crops.face_thumbnails[crop_indices], crops.thumbnail_transforms[crop_indices])
    errors = check_images(owner_faces, scheme, thumbnails, crops.image_sizes[crop_indices])
    causes_by_crop = {crop_indices[index]: cause for index, cause in errors.items()}
    return {
        index: causes_by_crop[crop_index]
        for index, crop_index in enumerate(crops.crop_indices)
        if crop_index in causes_by_crop
    }


def _report_errors(errors: LabelErrors, faces: Annotations, scheme: KeypointScheme, config: PrepareConfig) -> None:
    """Draw and list the `errors`. Above MAX_ERROR_FRACTION, raise a UserError unless `config.keep_all` is set."""
    figure_path = config.directory / ERRORS_FIGURE
    if not errors:
        figure_path.unlink(missing_ok=True)
        return
    draw_label_errors(figure_path, faces, scheme, errors)
    count_text = f"{len(errors):,} of {len(faces):,} faces"
    error_lines = format_label_errors(errors, faces)
    if has_too_many_errors(errors, faces) and not config.keep_all:
        raise UserError(
            f"{config.labels_path}: {count_text} have invalid labels:{error_lines}\n"
            f"The limit is {MAX_ERROR_FRACTION:.0%}. See {figure_path}. "
            "Correct the labels, or pass --keep-all if they are correct."
        )
    warn(f"{config.labels_path}: excluded {count_text} (see {figure_path}):{error_lines}")


def _merge_duplicates(groups: IndexArray, indices: IndexArray, crops: Crops, scheme: KeypointScheme) -> IndexArray:
    """Merge the `groups` of faces that share a crop or are duplicates. `crops` belong to the faces at `indices`."""
    owner_indices = indices[crops.owner_indices]
    groups = merge_groups(groups, zip(indices, owner_indices[crops.crop_indices], strict=True))
    face_thumbnails = crops.face_thumbnails if scheme.is_face else None
    return merge_duplicate_groups(groups, owner_indices, crops.image_thumbnails, face_thumbnails)


def _check_splits(faces: Annotations, is_validation: BoolArray, scheme: KeypointScheme, labels_path: Path) -> None:
    if is_validation.all() or not is_validation.any():
        raise UserError(
            f"{labels_path}: the {'training' if is_validation.all() else 'validation'} split is empty. "
            "The two splits need different images, and the copies of an image count as one. Label more images."
        )
    unlabelled_indices = np.flatnonzero(np.isnan(faces.points[~is_validation, :, 0]).all(0))
    if len(unlabelled_indices):
        raise UserError(
            f"{labels_path}: point {scheme.get_point_name(unlabelled_indices[0])} is labelled in no training image, "
            "so it cannot be learned. Label it in some images, or remove it from all."
        )
