from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from utils.annotations import Annotations
from utils.formats.labels import read_labels
from utils.labels.exif import apply_exif_orientation


def write_rotated_images(sample, face_count, stored_orientation_count):
    """Return labels whose first `stored_orientation_count` are in stored coordinates, and the upright labels."""
    upright_faces = read_labels(sample / "ibug/train.xml")[np.arange(face_count)]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    boxes = upright_faces.boxes.copy()
    points = upright_faces.points.copy()
    for index, image_name in enumerate(upright_faces.files):
        image = Image.open(upright_faces.directory / image_name)
        image.transpose(Image.ROTATE_90).save(f"{index}.jpg", exif=exif, quality=95)
        if index < stored_orientation_count:
            x, y = upright_faces.points[index].T
            left, top, box_size, _ = upright_faces.boxes[index]
            points[index] = np.transpose([y, image.width - 1 - x])
            boxes[index, :2] = (top, image.width - left - box_size)
    return Annotations([f"{index}.jpg" for index in range(face_count)], boxes, points, Path()), upright_faces


@pytest.mark.parametrize(
    ("face_count", "stored_orientation_count"), [(1, 0), (1, 1), (2, 1), (10, 0), (10, 2), (10, 10)]
)
def test_apply_exif_orientation_returns_upright_labels(sample, face_count, stored_orientation_count):
    labels, upright_faces = write_rotated_images(sample, face_count, stored_orientation_count)
    assert apply_exif_orientation(labels).points == pytest.approx(upright_faces.points)
