import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from utils.data.loading import read_training_set
from utils.formats.coco import write_coco
from utils.formats.labels import read_labels
from utils.recipes import RECIPES
from utils.schemes import KeypointScheme

POINT_INDICES = {"left eye": 36, "right eye": 45, "nose": 30, "left lip": 48, "right lip": 54}


def test_named_points_of_two_caches_are_matched_by_name(run_script, sample):
    faces = read_labels(sample / "ibug/test_labels.xml")
    point_names = tuple(POINT_INDICES)
    for directory, indices, ordered_names in (
        ("a", np.arange(20), point_names),
        ("b", np.arange(20, 40), point_names[::-1]),
    ):
        points = faces.points[indices][:, [POINT_INDICES[name] for name in ordered_names]]
        write_coco(Path("labels.json"), replace(faces[indices], points=points), KeypointScheme(5, names=ordered_names))
        assert tuple(json.loads(Path("labels.json").read_text())["categories"][0]["keypoints"]) == ordered_names
        run_script("data_prep.py", "points", "labels.json", "--out", directory, "--keep-all")
    cache = read_training_set([Path("a"), Path("b")], RECIPES["finetune"])
    assert cache.scheme.names == point_names
    assert np.array_equal(cache.faces.points, faces.points[:, list(POINT_INDICES.values())])
