"""Predict points from images and boxes with any trained model: crop, forward pass, inverse transform."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import Enum, auto
from functools import partial
from threading import Lock
from typing import NamedTuple

import numpy as np

from ..errors import UserError, explain_missing_extra
from ..geometry import (
    HORIZONTAL_FLIP,
    TO_COMPLEX,
    UNIT_BOX,
    FloatArray,
    estimate_similarity,
    get_crop_sizes,
    transform_points,
)
from ..images.cropping import ScaledImage, extract_crops, select_mipmap_levels
from ..metrics import compute_interocular_distances
from ..runs.backends import Backend, load_backend
from ..runs.onnx_backend import OnnxBackend
from ..runs.run import RESULT_FILE, Run
from .calibration import read_calibration
from .confidence import compute_confidences
from .detector import BOX_TO_ONET_WINDOW, ONET, classify_windows


class CropTolerance(NamedTuple):
    """How far a crop may differ from the crop that is aligned to its predicted points."""

    zoom: float  # the absolute logarithm of the ratio of their sizes
    shift: float  # the distance between their centers, as a fraction of the crop
    radians: float  # the rotation between them


TRAINING_RANGE = CropTolerance(zoom=np.log(1.22), shift=0.16, radians=np.radians(35))  # covers 97% of iBUG's boxes
CONVERGENCE_TOLERANCE = CropTolerance(zoom=0.03, shift=0.025, radians=np.radians(4))


class CropPolicy(NamedTuple):
    """The cropping parameters of one kind of model."""

    recrop_trigger: CropTolerance  # a first crop that exceeds it is aligned to its points and predicted again
    max_recrop_count: int
    min_box_px: int  # the resolution at which a box is decoded


# A briefly trained network is biased towards the mean face size, so it underestimates a box's deviation and needs a
# narrower trigger. A cache has up to 178 pixels per box, so min_box_px=192 preserves the resolution of validation.
USER_NETWORK_POLICY = CropPolicy(TRAINING_RANGE._replace(zoom=np.log(1.08)), max_recrop_count=8, min_box_px=192)
SHIPPED_POLICY = CropPolicy(TRAINING_RANGE, max_recrop_count=8, min_box_px=128)  # the same error as with 192 px
FOREST_POLICY = SHIPPED_POLICY._replace(max_recrop_count=1)  # a forest's points are too noisy to converge


class PredictionMode(Enum):
    VALIDATION = auto()  # an input box, in an image that was decoded near the scale of its crop
    INPUT_BOX = auto()  # an input box, in an image of any scale
    DETECTED = auto()  # a detected or tracked face, which skips mirror averaging where no confidence needs it


class LandmarkEstimate(NamedTuple):
    points: FloatArray  # (N, P, 2) in pixels
    expected_errors: FloatArray | None = None  # (N, P) in pixels
    confidences: FloatArray | None = None  # (N,)


class Landmarker:
    def __init__(self, run: Run, backend: Backend, error_scale: float = 1, uses_alignment: bool = True) -> None:
        self.run = run
        self.backend = backend
        self.error_scale = error_scale
        recipe = run.recipe
        # A crop can be aligned to the points only if their shape is nearly rigid and there are at least three.
        can_align = run.scheme.is_face and run.scheme.count > 2 and not recipe.whole_image
        self.uses_alignment = uses_alignment and can_align
        self.averages_mirror = recipe.mirror_average and run.scheme.can_mirror
        is_exported = isinstance(backend, OnnxBackend) and backend.session.get_outputs()[0].shape[-1] == 2
        self.has_error_head = bool(recipe.options.get("error_head")) and not is_exported  # --export omits the errors
        self.calibration = None if self.has_error_head else read_calibration(run.directory)
        self.crop_policy = _get_crop_policy(run)
        self.box_to_crop = np.linalg.inv(recipe.get_crop_transforms(UNIT_BOX))
        box_in_crop = np.array([[0, 0, *get_crop_sizes(self.box_to_crop)]])
        self.interocular_fraction = compute_interocular_distances(run.mean_shape[None], box_in_crop, run.scheme)
        # Backends other than OnnxBackend use all cores or a GPU, so their calls are serialized.
        self.lock = nullcontext() if isinstance(backend, OnnxBackend) else Lock()

    def without_alignment(self) -> "Landmarker":
        """Return a copy that always crops around the input box."""
        return Landmarker(self.run, self.backend, self.error_scale, uses_alignment=False)

    def predict(self, images: Sequence[ScaledImage], boxes: FloatArray) -> FloatArray:
        """Return the (N, P, 2) points in pixels, given an image and a box for each face."""
        return self.estimate_points(images, self.run.recipe.get_crop_transforms(boxes)).points

    def estimate_points(
        self, images: Sequence[ScaledImage], crop_to_image: FloatArray, mode: PredictionMode = PredictionMode.VALIDATION
    ) -> LandmarkEstimate:
        """Predict points from the initial crops `crop_to_image`."""
        predict_crops = partial(self._predict_crops, use_mipmaps=mode != PredictionMode.VALIDATION)
        crop_to_image = crop_to_image.copy()
        outputs = predict_crops(images, crop_to_image)

        if self.uses_alignment:
            trigger = TRAINING_RANGE if mode == PredictionMode.DETECTED else self.crop_policy.recrop_trigger
            self._recrop_outliers(predict_crops, images, crop_to_image, outputs, trigger)

        disagreements_px = None
        if self.averages_mirror and not (mode == PredictionMode.DETECTED and self.has_error_head):
            # The errors on an aligned second crop are less correlated with those on the first.
            second_crops = self.align_crops(outputs[..., :2]) if self.uses_alignment else crop_to_image
            mirrored_outputs = predict_crops(images, second_crops, is_flipped=True)
            disagreements_px = np.linalg.norm((outputs - mirrored_outputs)[..., :2], axis=-1)
            outputs = (outputs + mirrored_outputs) / 2
        if self.has_error_head:
            interocular_px = self.interocular_fraction * get_crop_sizes(crop_to_image)[:, 0]
            return LandmarkEstimate(
                outputs[..., :2], outputs[..., 2], compute_confidences(outputs[..., 2], interocular_px)
            )
        return self._apply_calibration(images, outputs, disagreements_px)

    def align_crops(self, points_px: FloatArray) -> FloatArray:
        """Return the transforms of the crops in which `points_px` are nearest to the mean shape."""
        return estimate_similarity(self.run.mean_shape, points_px)

    def fit_boxes(self, points_px: FloatArray) -> FloatArray:
        """Return square boxes around `points_px` in the convention of the training set."""
        return self.run.recipe.get_boxes(self.align_crops(points_px))

    def compute_flip_disagreements(self, images: Sequence[ScaledImage], points_px: FloatArray) -> FloatArray:
        """Return the (N, P) distances in pixels between `points_px` and a mirrored pass around them."""
        mirrored_outputs = self._predict_crops(images, self.align_crops(points_px), is_flipped=True)
        return np.linalg.norm(points_px - mirrored_outputs[..., :2], axis=-1)

    def _recrop_outliers(
        self,
        predict_crops: Callable[[Sequence[ScaledImage], FloatArray], FloatArray],
        images: Sequence[ScaledImage],
        crop_to_image: FloatArray,
        outputs: FloatArray,
        trigger: CropTolerance,
    ) -> None:
        """Replace, in place, the crops and outputs of faces whose first crop is outside TRAINING_RANGE.

        A crop that exceeds `trigger` is aligned to its points until it converges, and then compared with the first.
        """
        aligned_crops = self.align_crops(outputs[..., :2])
        indices = np.flatnonzero(_exceeds_tolerance(crop_to_image, aligned_crops, trigger))
        if not len(indices):
            return
        new_crops = crop_to_image.copy()
        new_outputs = outputs.copy()
        for _ in range(self.crop_policy.max_recrop_count):
            new_crops[indices] = aligned_crops[indices]
            new_outputs[indices] = predict_crops([images[index] for index in indices.tolist()], new_crops[indices])
            aligned_crops[indices] = self.align_crops(new_outputs[indices, :, :2])
            indices = indices[_exceeds_tolerance(new_crops[indices], aligned_crops[indices], CONVERGENCE_TOLERANCE)]
            if not len(indices):
                break
        is_outlier = _exceeds_tolerance(crop_to_image, aligned_crops, TRAINING_RANGE)
        crop_to_image[is_outlier] = new_crops[is_outlier]
        outputs[is_outlier] = new_outputs[is_outlier]

    def _predict_crops(
        self,
        images: Sequence[ScaledImage],
        crop_to_image: FloatArray,
        use_mipmaps: bool = False,
        is_flipped: bool = False,
    ) -> FloatArray:
        """Return (N, P, 2) points in pixels. With an error head, a third value is the expected error in pixels."""
        crop_size = self.run.recipe.get_crop_size()
        crop_to_image = crop_to_image @ HORIZONTAL_FLIP if is_flipped else crop_to_image
        images = select_mipmap_levels(images, crop_to_image, crop_size[0], sample_count=1) if use_mipmaps else images
        crops = extract_crops(images, crop_to_image, crop_size)
        with self.lock:
            outputs = self.backend(crops)
        if not np.isfinite(outputs).all():
            raise UserError(f"{self.run.directory} predicts NaN coordinates. Omit it, or train it again.")
        outputs[..., :2] = transform_points(crop_to_image, outputs[..., :2])
        if self.has_error_head:
            outputs[..., 2] = self.error_scale * np.exp(outputs[..., 2]) * get_crop_sizes(crop_to_image)[:, :1]
        return outputs[:, self.run.scheme.flip_indices] if is_flipped else outputs

    def _apply_calibration(
        self, images: Sequence[ScaledImage], points_px: FloatArray, disagreements_px: FloatArray | None
    ) -> LandmarkEstimate:
        if not self.calibration:
            return LandmarkEstimate(points_px)
        if disagreements_px is None:
            disagreements_px = self.compute_flip_disagreements(images, points_px)
        windows = self.align_crops(points_px) @ self.box_to_crop @ BOX_TO_ONET_WINDOW
        logits = classify_windows(self.calibration.onet, images, windows, ONET.size)[:, 0]
        interocular_px = compute_interocular_distances(points_px, self.fit_boxes(points_px), self.run.scheme)
        return LandmarkEstimate(
            points_px, *self.calibration.estimate_errors(points_px, disagreements_px, interocular_px, logits)
        )


def _get_crop_policy(run: Run) -> CropPolicy:
    if run.is_forest:
        return FOREST_POLICY
    return SHIPPED_POLICY if run.is_shipped else USER_NETWORK_POLICY


def _exceeds_tolerance(crop_to_image: FloatArray, aligned_to_image: FloatArray, tolerance: CropTolerance) -> np.ndarray:
    """Return a mask of the crops that differ from `aligned_to_image` by more than `tolerance`."""
    # As a complex number, the first column of a similarity is its scale and rotation.
    axis, origin = (TO_COMPLEX @ crop_to_image[:, :2, ::2]).T
    aligned_axis, aligned_origin = (TO_COMPLEX @ aligned_to_image[:, :2, ::2]).T
    ratios = aligned_axis / axis
    shifts = (aligned_origin - origin) / axis + (ratios - 1) * (0.5 + 0.5j)  # the shift of the crop's center
    is_scaled = abs(np.log(abs(ratios) + 1e-9)) > tolerance.zoom
    is_degenerate = abs(aligned_axis) < 1  # the crop is smaller than one pixel
    is_shifted = abs(shifts) > tolerance.shift
    is_rotated = abs(np.angle(ratios)) > tolerance.radians
    return (is_scaled | is_shifted | is_rotated) & ~is_degenerate


@explain_missing_extra()
def load_landmarker(run: Run, device: str = "auto") -> Landmarker:
    if run.is_detector:
        raise UserError(f"{run.directory} is a face detector, not a landmark model. Pass it with --detector.")
    result = run.result if (run.directory / RESULT_FILE).is_file() else {}
    return Landmarker(run, load_backend(run, device), result.get("error_scale", 1), result.get("uses_alignment", True))
