import numpy as np
import pytest

from utils.annotations import Annotations
from utils.data.split import concatenate_splits, split_by_group
from utils.image_groups import group_by_name, merge_groups

ROBOFLOW_HASH = "0123456789abcdef" * 2
UUID_PREFIX = "0a1b2c3d-0000-4000-8000-00000000000"


def make_faces(image_names):
    return Annotations(image_names, np.ones((len(image_names), 4)), np.zeros((len(image_names), 1, 2)))


@pytest.mark.parametrize(
    "image_names",
    [
        ["afw/12_1.jpg", "afw/12_2.jpg", "afw/12_1_mirror.jpg"],
        ["helen/trainset/99_1.jpg", "helen/testset/99_2_mirror.jpg"],
        ["ibug/image_092.jpg", "ibug/image_092_02.jpg", "ibug/image_092 _01.jpg", "ibug/image_092 _01_mirror.jpg"],
        ["lfpw/trainset/image_0001.png", "lfpw/trainset/image_0001_mirror.jpg"],
        [f"train/a-1_jpg.rf.{ROBOFLOW_HASH}.jpg", f"valid/a-1_jpg.rf.{ROBOFLOW_HASH[::-1]}.jpg", "a-1.jpg"],
        [f"a.rf.{ROBOFLOW_HASH}.jpg", f"a.rf.{ROBOFLOW_HASH[::-1]}.jpg"],
        [f"a_JPG.rf.{ROBOFLOW_HASH}.jpg", f"a_JPG_jpg.rf.{ROBOFLOW_HASH[::-1]}.jpg"],
        [f"output/faces_original_a.jpg_{UUID_PREFIX}1.jpg", f"output/faces_original_a.jpg_{UUID_PREFIX}2.jpg"],
        ["a1.jpg", "a1_aug1.jpg", "a1_aug_2.png", "aug_3_a1.jpg", "aug4_a1.jpg", "augmented/a1_augmented_5.jpg"],
        ["a.jpg", "flipped_a.png", "a_hflip.jpg", "a_rot-15.jpg", "a_rotated_90_blur.jpg", "a-brightness1.2.jpg"],
        ["a.jpg", "a - Copy.jpg", "a - Copy (2).jpg", "a copy 2.jpg"],
    ],
    ids=lambda image_names: image_names[0],
)
def test_group_by_name_merges_copies_of_one_image(image_names):
    groups = group_by_name([*image_names, "other.jpg"])
    assert len(set(groups[:-1])) == 1
    assert groups[-1] != groups[0]


@pytest.mark.parametrize(
    "image_names",
    [
        ["lfpw/trainset/image_0001.png", "lfpw/testset/image_0001.png", "lfpw/testset/image_0002.png"],
        ["me.jpg", "me_01.jpg", "me_02.jpg", "20240101_1.jpg", "20240101_2.jpg", "trip (1).jpg", "trip (2).jpg"],
        [f"trip_aug_{day:02}.jpg" for day in range(1, 31)],
        [f"face_crop_{index}.jpg" for index in range(30)],
        [f"crop_{index}.jpg" for index in range(30)],
        [f"a{index}_jpg.rf.{ROBOFLOW_HASH}.jpg" for index in range(30)],
        [f"person{index}/front_crop.jpg" for index in range(30)],
    ],
    ids=lambda image_names: image_names[0],
)
def test_group_by_name_separates_a_series_of_images(image_names):
    assert len(set(group_by_name(image_names))) == len(image_names)


def test_group_by_name_merges_copies_whose_originals_are_not_listed():
    groups = group_by_name(
        [f"img{index}_aug{copy_index}.jpg" for index in range(8) for copy_index in range(3)]
    ).reshape(8, 3)
    assert (groups == groups[:, :1]).all()
    assert len(set(groups[:, 0])) == 8


def test_group_by_name_prefers_the_original_in_the_same_directory():
    groups = group_by_name(["a/1.jpg", "b/1.jpg", "a/1_flip.jpg", "b/1_flip.jpg"])
    assert groups[0] == groups[2] != groups[1] == groups[3]


def test_merge_groups_is_transitive():
    groups = merge_groups(np.array([5, 5, 7, 2, 9]), [(1, 2), (3, 2)])
    assert (groups == groups[0]).tolist() == [True, True, True, True, False]


def test_split_by_group_keeps_each_image_in_one_split():
    image_names = [
        f"afw/{image_index}_{face_number}{suffix}.jpg"
        for image_index in range(100)
        for face_number in (1, 2)
        for suffix in ("", "_mirror")
    ]
    is_validation = split_by_group(make_faces(image_names), group_by_name(image_names)).reshape(100, 4)
    assert (is_validation == is_validation[:, :1]).all()
    assert is_validation[:, 0].sum() == 10


def test_concatenate_splits_removes_validation_images_from_training():
    training_faces = make_faces(["afw/1_1.jpg", "afw/2_1.jpg"])
    faces, is_validation = concatenate_splits(training_faces, make_faces(["afw/2_2_mirror.jpg"]))
    assert faces.files == ["afw/1_1.jpg", "afw/2_2_mirror.jpg"]
    assert is_validation.tolist() == [False, True]
