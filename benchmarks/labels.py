"""The label checks and the inferred mirror pairs on real labels, and real labels as custom points."""

import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.bench import Bench, Rows
from utils.annotations import Annotations
from utils.data.cache import read_cache
from utils.formats import dlib_xml
from utils.formats.coco import write_coco
from utils.formats.labels import read_labels
from utils.geometry import make_scale_shift
from utils.labels.scheme_inference import infer_scheme

CORRUPTIONS = (
    "all zeros",
    "normalized coordinates",
    "x and y swapped",
    "left and right swapped",
    "a mistyped digit",
    "wrong image",
    "wrong scale",
)
CORRUPTED_COUNTS = {"iBUG": 100, "IMM": 25, "LFW": 50, "WFLW": 25}  # Each count is 10% of its subset.
TRIAL_COUNT = 10
SUBJECT_PATTERNS = {"IMM": r"\d+", "LFW": r"[^/]+", "WFLW": r".+_face"}  # match the person or source image
VALIDATION_SUBJECT_COUNTS = {"IMM": 8, "LFW": 200, "WFLW": 50}


def get_label_paths(bench: Bench) -> dict[str, Path]:
    return {
        "iBUG": bench.ibug_directory / "labels_ibug_300W_train.xml",
        "IMM": bench.data_directory / "imm_face_db",
        "LFW": bench.data_directory / "lfw/lfw_ffd_ann.txt",
        "WFLW": bench.data_directory / "wflw/list_98pt_rect_attr_test.txt",
    }


def measure_label_checks(bench: Bench, seed: int = 0) -> Rows:
    """Count the faces that `data_prep.py points` excludes from the real data sets and from corrupted subsets."""
    rng = np.random.default_rng(seed)
    counts_by_title = {}  # Each value is (face count, flagged count).
    corrupted_counts = Counter[str]()
    detected_counts = Counter[str]()
    for dataset_name, labels_path in get_label_paths(bench).items():
        faces = read_labels(labels_path)
        counts_by_title[f"real {dataset_name}"] = (len(faces), len(_find_flagged_images(bench, labels_path)))

        unmirrored_indices = np.flatnonzero(["_mirror" not in image_name for image_name in faces.files])
        faces = faces[rng.permutation(unmirrored_indices)[: 10 * CORRUPTED_COUNTS[dataset_name]]]
        corruption_offset = corrupted_counts.total()
        corruptions = [
            CORRUPTIONS[(corruption_offset + index) % len(CORRUPTIONS)]
            for index in range(CORRUPTED_COUNTS[dataset_name])
        ]
        corrupted_path = bench.work_directory / "corrupted.json"
        write_coco(corrupted_path, _corrupt_labels(faces, corruptions, rng), infer_scheme(faces))
        flagged_names = _find_flagged_images(bench, corrupted_path)
        for corruption, image_name in zip(corruptions, faces.files, strict=False):
            corrupted_counts[corruption] += 1
            detected_counts[corruption] += any(flagged_name.endswith(image_name) for flagged_name in flagged_names)

    counts_by_title["real: all"] = tuple(np.sum(list(counts_by_title.values()), 0))
    counts_by_title |= {
        f"corrupted: {corruption}": (corrupted_counts[corruption], detected_counts[corruption])
        for corruption in CORRUPTIONS
    }
    counts_by_title["corrupted: all"] = (corrupted_counts.total(), detected_counts.total())
    rows = [
        [title, f"{face_count:,}", str(flagged_count), f"{flagged_count / face_count:.2%}"]
        for title, (face_count, flagged_count) in counts_by_title.items()
    ]
    return [["faces", "count", "flagged", "fraction"], *rows]


def _find_flagged_images(bench: Bench, labels_path: Path) -> list[str]:
    cache_directory = bench.work_directory / "checked"
    (cache_directory / "cache.json").unlink(missing_ok=True)  # With an up-to-date cache, data_prep.py lists no faces.
    command = [
        sys.executable,
        bench.checkout_directory / "data_prep.py",
        "points",
        labels_path,
        "--out",
        cache_directory,
    ]
    stderr = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stderr
    return re.findall(r"(?m)^  (.+?): ", stderr)


def _corrupt_labels(faces: Annotations, corruptions: list[str], rng: np.random.Generator) -> Annotations:
    """Apply `corruptions` to the first faces. A wrong image or scale changes the box with the points."""
    boxes = faces.boxes.copy()
    points = faces.points.copy()
    flip_indices = infer_scheme(faces).flip_indices
    for index, corruption in enumerate(corruptions):
        match corruption:
            case "all zeros":
                points[index] = 0
            case "normalized coordinates":
                points[index] = (points[index] - boxes[index, :2]) / boxes[index, 2:]
            case "x and y swapped":
                points[index] = faces.points[index, :, ::-1]
            case "left and right swapped":
                points[index] = faces.points[index, flip_indices]
            case "a mistyped digit":  # an extra digit, a missing digit, or a wrong first digit
                coordinate_index = (index, rng.integers(points.shape[1]), rng.integers(2))
                digits = str(abs(round(points[coordinate_index])))
                wrong_digit = str(rng.choice([digit for digit in "123456789" if digit != digits[0]]))
                typos = [digits + digits[-1], digits[:-1] or "0", wrong_digit + digits[1:]]
                points[coordinate_index] = float(rng.choice(typos))
            case "wrong image":
                boxes[index] = faces.boxes[-1 - index]
                points[index] = faces.points[-1 - index]
            case "wrong scale":
                transform = make_scale_shift(rng.choice([0.5, 0.75, 1.5, 2]), [[0, 0]])
                scaled_face = faces[np.array([index])].apply_transforms(transform)
                boxes[index] = scaled_face.boxes[0]
                points[index] = scaled_face.points[0]
    return replace(faces, boxes=boxes, points=points)


def measure_mirror_pairs(bench: Bench) -> Rows:
    """Count how often the known mirror pairs are inferred from a random subset with shuffled points."""
    rng = np.random.default_rng(0)
    rows = [["scheme", "10 faces", "30 faces", "100 faces", "all faces"]]
    for dataset_name, labels_path in get_label_paths(bench).items():
        faces = read_labels(labels_path)
        expected_flip_indices = infer_scheme(faces).flip_indices
        row = [dataset_name]
        for face_count in (10, 30, 100, len(faces)):
            correct_count = 0
            for _ in range(TRIAL_COUNT):
                subset = faces[rng.permutation(len(faces))[:face_count]]
                point_permutation = rng.permutation(len(expected_flip_indices))
                inferred_scheme = infer_scheme(replace(subset, points=subset.points[:, point_permutation]))
                correct_count += np.array_equal(
                    point_permutation[inferred_scheme.flip_indices], expected_flip_indices[point_permutation]
                )
            row.append(f"{correct_count} of {TRIAL_COUNT}")
        rows.append(row)
    return rows


def prepare_custom_points(bench: Bench, dataset_name: str, face_count: int) -> Path:
    """Run `data_prep.py points` on `face_count` faces of IMM, LFW or WFLW without boxes. Return the cache directory.

    The validation subjects are the same for any `face_count`. train.xml and val.xml in the directory are for dlib.
    """
    faces = read_labels(get_label_paths(bench)[dataset_name])
    faces = replace(faces, boxes=np.zeros_like(faces.boxes))
    cache_directory = bench.work_directory / "data" / f"{dataset_name}-{face_count}"
    rng = np.random.default_rng(0)
    subjects = np.array([re.findall(SUBJECT_PATTERNS[dataset_name], image_name)[0] for image_name in faces.files])
    is_validation = np.isin(subjects, rng.permutation(np.unique(subjects))[: VALIDATION_SUBJECT_COUNTS[dataset_name]])
    training_indices = rng.permutation(np.flatnonzero(~is_validation))[:face_count]
    scheme = infer_scheme(faces)
    write_coco(cache_directory / "train.json", faces[training_indices], scheme)
    write_coco(cache_directory / "val.json", faces[is_validation], scheme)
    arguments = (cache_directory / "train.json", "--val", cache_directory / "val.json", "--out", cache_directory)
    bench.run_script("data_prep.py", "points", *arguments)
    cache = read_cache(cache_directory)
    for split, mask in (("train", ~cache.is_validation), ("val", cache.is_validation)):
        dlib_xml.write_labels(cache_directory / f"{split}.xml", replace(cache.faces[mask], directory=cache_directory))
    return cache_directory
