"""Run the one-stage network over an image. It handles a range of face sizes, so two or three scales suffice."""

import cv2
import numpy as np

from ..geometry import FloatArray, make_square_boxes
from ..images.cropping import PADDING_VALUE, ScaledImage
from ..runs.onnx_backend import OnnxBackend
from .pyramid import MAX_UPSCALE_FACTOR

# All sizes are in pixels of the network's input.
STRIDE = 8  # the stride of its output map
SIZE_MULTIPLE = 16  # its input's width and height are padded to a multiple of this
ANCHOR_PX = 32  # the size of the anchor box at each cell, which the network shifts and scales onto a face
MIN_INPUT_FACE_PX = 14
MAX_INPUT_FACE_PX = 76
MAX_FACE_TO_IMAGE_RATIO = 1 / 0.7  # a close-up extends past the edges of the image
SCALE_STEP = 4  # the scale ratio between consecutive passes
RESIZE_TOLERANCE = 0.06  # a mipmap level within this fraction of the required scale is used without resizing


def get_cell_centers(cell_indices: np.ndarray) -> FloatArray:
    return STRIDE * cell_indices + (STRIDE - 1) / 2


def propose_boxes_with_one_stage(
    network: OnnxBackend, image: ScaledImage, min_face_px: float, min_logit: float
) -> tuple[FloatArray, FloatArray]:
    """Return the anchor boxes whose logit exceeds `min_logit`, and the network's (N, 4) outputs for them."""
    anchors: list[FloatArray] = [np.zeros((0, 4))]
    outputs: list[FloatArray] = [np.zeros((0, 4))]
    scale = MIN_INPUT_FACE_PX / min_face_px
    while True:
        image = image.get_mipmap_level((1 - RESIZE_TOLERANCE) * scale)
        level_size = image.pixels.shape[1::-1]
        resize_factor = min(MAX_UPSCALE_FACTOR, scale / image.image_to_pixels[0, 0])
        width, height = (
            level_size
            if abs(resize_factor - 1) < RESIZE_TOLERANCE
            else (max(1, round(length * resize_factor)) for length in level_size)
        )
        padded_shape = (height + -height % SIZE_MULTIPLE, width + -width % SIZE_MULTIPLE)
        canvas = np.full((1, *padded_shape, 3), PADDING_VALUE, np.uint8)
        canvas[0, :height, :width] = cv2.resize(image.pixels, (width, height))
        output_map = network(canvas)[0]
        rows, columns = np.nonzero(output_map[..., 0] > min_logit)
        if len(rows):
            # The inverse of the scale and shift from the image to the canvas, without the cost of a matrix inverse.
            size_ratios = np.divide(level_size, (width, height))
            level_centers = (get_cell_centers(np.array([columns, rows]).T) + 0.5) * size_ratios - 0.5
            scales = image.image_to_pixels.diagonal()[:2]
            centers = (level_centers - image.image_to_pixels[:2, 2]) / scales
            anchors.append(make_square_boxes(centers, np.full(len(rows), ANCHOR_PX * size_ratios[0] / scales[0])))
            outputs.append(output_map[rows, columns])
        if min(width, height) * MAX_FACE_TO_IMAGE_RATIO < MAX_INPUT_FACE_PX:  # no face is too large for this pass
            return np.concatenate(anchors), np.concatenate(outputs)
        scale /= SCALE_STEP
