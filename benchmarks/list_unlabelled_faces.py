"""Prepare the inputs of the model cards' commands. Usage: python -m benchmarks.list_unlabelled_faces DATA

Writes into DATA: wider_without_wflw/, which is WIDER FACE without the images that WFLW's validation faces come from,
and wider_boxes.xml and lfw_boxes.xml, which list the training faces that a teacher model is to label.
"""

import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from utils.annotations import Annotations
from utils.formats.dlib_xml import write_labels
from utils.formats.labels import read_labels
from utils.formats.wider import read_wider
from utils.geometry import get_box_centers, get_box_sizes, make_square_boxes
from utils.inference.detector import DLIB_BOX_SCALE, DLIB_BOX_Y_OFFSET

MIN_FACE_PX = 30


def copy_wider_without_wflw(data_directory: Path) -> Path:
    """Return the path of the new training list. The images are symlinked, not copied."""
    wflw_faces = read_labels(data_directory / "wflw/list_98pt_rect_attr_test.txt")
    excluded_stems = {Path(image_name).stem.rpartition("_face")[0] for image_name in wflw_faces.files}
    source_directory = (data_directory / "wider_face").resolve()
    output_directory = data_directory / "wider_without_wflw"
    (output_directory / "wider_face_split").mkdir(parents=True)
    for split in ("train", "val"):
        (output_directory / f"WIDER_{split}").symlink_to(source_directory / f"WIDER_{split}")
        relative_path = f"wider_face_split/wider_face_{split}_bbx_gt.txt"
        entries = re.split(r"(?m)^(?=.*\.jpg$)", (source_directory / relative_path).read_text())
        included_entries = [
            entry for entry in entries if split == "val" or Path(entry.partition("\n")[0]).stem not in excluded_stems
        ]
        (output_directory / relative_path).write_text("".join(included_entries))
    return output_directory / "wider_face_split/wider_face_train_bbx_gt.txt"


def write_boxes(path: Path, faces: Annotations) -> None:
    write_labels(path, replace(faces, points=faces.points[:, :0], point_names=()))
    print(f"Wrote {path}: {len(faces):,} boxes.")


def main(data_directory: Path) -> None:
    wider_faces = read_wider(copy_wider_without_wflw(data_directory))
    wider_faces = wider_faces[
        ~wider_faces.get_mask(wider_faces.is_invalid) & (get_box_sizes(wider_faces.boxes) >= MIN_FACE_PX)
    ]
    sizes = get_box_sizes(wider_faces.boxes)
    boxes = make_square_boxes(
        get_box_centers(wider_faces.boxes) + np.outer(sizes, [0, DLIB_BOX_Y_OFFSET]), DLIB_BOX_SCALE * sizes
    )
    write_boxes(data_directory / "wider_boxes.xml", replace(wider_faces, boxes=boxes))
    write_boxes(data_directory / "lfw_boxes.xml", read_labels(data_directory / "lfw/lfw_ffd_ann.txt"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
