"""dlib's trainer, pretrained predictor and HOG detector. As a script, it prints the points of a directory's images."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dlib
import numpy as np

if TYPE_CHECKING:  # The script's start-up time is measured, so it imports nothing from the product.
    from utils.annotations import Annotations

PRETRAINED_PREDICTOR_PATH = "/usr/share/dlib/shape_predictor_68_face_landmarks.dat"  # from Debian's libdlib-data


def train_predictor(labels_path: Path, model_directory: Path, **options: float) -> tuple[Any, float]:
    """Return a predictor and its training time in CPU seconds. Both are stored in `model_directory`, and reused.

    `options` override dlib's default training options.
    """
    model_path = model_directory / "dlib.dat"
    seconds_path = model_directory / "dlib.seconds"
    if not seconds_path.exists():
        training_options = dlib.shape_predictor_training_options()
        for option_name, value in options.items():
            setattr(training_options, option_name, value)
        start_time = time.process_time()
        dlib.train_shape_predictor(str(labels_path), str(model_path), training_options)
        seconds_path.write_text(str(time.process_time() - start_time))
    return dlib.shape_predictor(str(model_path)), float(seconds_path.read_text())


def predict_points(predictor: Any, faces: "Annotations") -> np.ndarray:
    """Return the (N, P, 2) points in pixels for the boxes of `faces`."""
    points = []
    for image_name, box in zip(faces.files, faces.boxes, strict=True):
        image = dlib.load_rgb_image(str(faces.directory / image_name))
        points.append(convert_to_points(predictor(image, convert_to_rectangle(box))))
    return np.array(points, float)


def convert_to_rectangle(box: np.ndarray) -> Any:
    left, top, width, height = map(round, box)
    return dlib.rectangle(left, top, left + width - 1, top + height - 1)


def convert_to_points(shape: Any) -> list[tuple[int, int]]:
    return [(point.x, point.y) for point in shape.parts()]


def convert_to_boxes(rectangles: Any) -> np.ndarray:
    boxes = [(rectangle.left(), rectangle.top(), rectangle.width(), rectangle.height()) for rectangle in rectangles]
    return np.array(boxes, float).reshape(-1, 4)


def main(image_directory: Path) -> None:
    detector = dlib.get_frontal_face_detector()
    predictor = dlib.shape_predictor(PRETRAINED_PREDICTOR_PATH)
    for path in sorted(image_directory.iterdir()):
        image = dlib.load_rgb_image(str(path))
        print(path, [convert_to_points(predictor(image, rectangle)) for rectangle in detector(image)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
