import numpy as np
import pytest

from utils.geometry import get_box_centers, get_crop_transforms
from utils.images.cropping import ScaledImage, extract_crops
from utils.inference.one_stage import MAX_INPUT_FACE_PX, MIN_INPUT_FACE_PX, propose_boxes_with_one_stage
from utils.inference.pyramid import STRIDE, WINDOW_PX, build_pyramid
from utils.training.detector.scene_task import compute_cell_targets
from utils.training.detector.trainer import count_detections


def test_pyramid_windows_match_crops_of_their_boxes():
    y, x = np.indices((240, 250))
    image = ScaledImage(np.dstack([x, y, x]).astype(np.uint8))
    pyramid = build_pyramid(image, min_window_px=30)
    rows, columns = np.indices((np.array(pyramid.canvas.shape[:2]) - WINDOW_PX) // STRIDE + 1).reshape(2, -1)
    boxes, is_on_level = pyramid.get_windows(rows, columns)
    assert boxes[is_on_level, 2].min() == pytest.approx(30)
    assert boxes[is_on_level, 2].max() > 300  # a face may fill the frame
    is_inside = is_on_level & (boxes[:, :2] >= 0).all(1) & (boxes[:, :2] + boxes[:, 2:] <= [250, 240]).all(1)
    for window_index in np.flatnonzero(is_inside)[::37]:
        pixels = pyramid.canvas[STRIDE * rows[window_index] :, STRIDE * columns[window_index] :][:WINDOW_PX, :WINDOW_PX]
        assert (
            abs(
                extract_crops([image], get_crop_transforms(boxes[[window_index]]), (WINDOW_PX, WINDOW_PX))[0]
                - pixels.astype(float)
            ).mean()
            < 2
        )


def test_small_face_is_neither_false_negative_nor_false_positive():
    labelled_boxes = np.array([[0, 0, 50, 50], [100, 0, 50, 50], [200, 0, 20, 20], [300, 0, 20, 20.0]])
    detections = np.array([[5, 5, 50, 50], [200, 0, 20, 20], [500, 0, 50, 50.0]])
    assert count_detections([(detections, labelled_boxes, np.ones(4, bool))]) == {
        "val_faces": 2,
        "found": 1,
        "false_detections": 1,
    }


@pytest.mark.parametrize("face_px", [33, 60, 170, 240, 470])
def test_one_stage_proposals_locate_faces_of_every_size(face_px):
    def find_white_squares(canvas):
        assert canvas.shape[1] % 16 == canvas.shape[2] % 16 == 0
        output_map = np.full((1, canvas.shape[1] // 8, canvas.shape[2] // 8, 4), -9.0)
        coverage = canvas[0, ..., 1] / 255
        coverage[canvas[0, ..., 0] > 0] = 0  # the padding
        if MIN_INPUT_FACE_PX <= (width := coverage.sum() ** 0.5) <= MAX_INPUT_FACE_PX:
            y, x = (np.average(positions, weights=coverage) for positions in np.indices(coverage.shape))
            output_map[0] = compute_cell_targets(np.array([[[x, y, width, 1]]]), max(output_map.shape[1:3]))[
                0, : output_map.shape[1], : output_map.shape[2]
            ]
        return output_map

    pixels = np.zeros((480, 640, 3), np.uint8)
    pixels[5 : 5 + face_px, 101 : 101 + face_px, 1] = 255
    anchors, outputs = propose_boxes_with_one_stage(find_white_squares, ScaledImage(pixels), 32, min_logit=0.5)
    assert len(anchors)
    centers = get_box_centers(anchors) + outputs[:, 1:3] * anchors[:, 2:]
    assert abs(centers - ([101, 5] + np.array(face_px - 1) / 2)).max() < 0.03 * face_px
    assert anchors[:, 2] * np.exp(outputs[:, 3]) == pytest.approx(face_px, rel=0.05)
