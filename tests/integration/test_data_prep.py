import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from utils.annotations import Annotations, concatenate_annotations
from utils.data import cache as cache_module
from utils.data.cache import read_cache
from utils.data.loading import read_training_set
from utils.errors import UserError
from utils.formats.dlib_xml import write_labels
from utils.formats.labels import read_labels
from utils.formats.predictions import write_predictions
from utils.geometry import compute_iou, get_crop_transforms
from utils.images.cropping import extract_crops
from utils.images.reading import read_image
from utils.recipes import RECIPES
from utils.schemes import IBUG


@pytest.fixture
def faces(sample):
    """Twelve faces in the working directory, with labels.xml."""
    face_subset = read_labels(sample / "ibug/train.xml")[np.arange(12)]
    Path("images").mkdir()
    for image_name in face_subset.files:
        shutil.copy(face_subset.directory / image_name, image_name)
    face_subset = replace(face_subset, directory=Path())
    write_labels(Path("labels.xml"), face_subset)
    return face_subset


def write_copies(faces, path_template, transform=lambda image: image, **save_options):
    """Save a copy of each image as path_template.format(index + 1), and return the new paths."""
    image_names = [path_template.format(index + 1) for index in range(len(faces))]
    for source_path, destination_path in zip(faces.files, image_names, strict=True):
        Path(destination_path).parent.mkdir(exist_ok=True)
        transform(Image.open(source_path)).save(destination_path, **save_options)
    return image_names


def mirror_labels(faces, image_names):
    widths = np.array([Image.open(image_name).width for image_name in faces.files])
    boxes = faces.boxes.copy()
    boxes[:, 0] = widths - boxes[:, 0] - boxes[:, 2]
    points = faces.points[:, IBUG.flip_indices].copy()
    points[..., 0] = widths[:, None] - 1 - points[..., 0]
    return Annotations(image_names, boxes, points)


def prepare_faces(run_script, faces, directory="data/ibug"):
    write_labels(Path("labels.xml"), faces)
    result = run_script("data_prep.py", "ibug", "labels.xml", "--out", directory)
    return read_cache(Path(directory)), result


def compute_crop_difference(cache, indices):
    """Return the mean absolute difference between crops from the cache and crops from the image files."""
    faces = cache.faces[indices]
    transforms = get_crop_transforms(faces.boxes)
    expected = extract_crops([read_image(Path(image_name)) for image_name in faces.files], transforms, (64, 64))
    return abs(extract_crops(cache.get_images(indices), transforms, (64, 64)) - expected.astype(float)).mean()


def test_cache_is_up_to_date_only_for_the_same_content(run_script, faces):
    run_script("data_prep.py", "ibug", "labels.xml")
    mtime_ns = Path("data/ibug/crops.npy").stat().st_mtime_ns
    Path("copy").mkdir()
    shutil.copy("labels.xml", "copy")
    shutil.copytree("images", "copy/images")
    assert "up to date" in run_script("data_prep.py", "ibug", "copy/labels.xml").out
    assert Path("data/ibug/crops.npy").stat().st_mtime_ns == mtime_ns
    write_labels(Path("labels.xml"), replace(faces, points=faces.points + 1))
    assert "Wrote" in run_script("data_prep.py", "ibug", "labels.xml").out


def test_mirrored_copy_shares_the_crop_of_its_original(run_script, faces):
    image_names = [image_name.replace(".jpg", "_mirror.png") for image_name in faces.files]
    for image_name, mirrored_name in zip(faces.files, image_names, strict=True):
        ImageOps.mirror(Image.open(image_name)).save(mirrored_name)
    mirrored_faces = mirror_labels(faces, image_names)
    mirrored_faces.points[0, 5] += 9  # this face is labelled independently, so it needs its own crop
    write_labels(Path("labels.xml"), concatenate_annotations([faces, mirrored_faces]))
    run_script("data_prep.py", "ibug", "labels.xml")

    cache = read_cache(Path("data/ibug"))
    assert (len(cache.faces), len(cache.crops)) == (24, 13)
    assert compute_crop_difference(cache, np.arange(12, 24)) < 2


def test_all_unreadable_images_are_listed_and_no_cache_is_written(run_failing_script, faces):
    Path(faces.files[1]).unlink()
    Path(faces.files[5]).write_bytes(Path(faces.files[5]).read_bytes()[:2000])
    message = run_failing_script("data_prep.py", "ibug", "labels.xml")
    assert all(part in message for part in ("2 of 12", "train001.jpg: no such", "train005.jpg: the image is truncated"))
    assert {path.name for path in Path("data/ibug").iterdir()} <= {"scheme.toml", ".facepoints-written"}


def test_missing_images_error_suggests_the_images_option(run_script, run_failing_script, faces):
    Path("labels_only").mkdir()
    shutil.copy("labels.xml", "labels_only")
    assert "--images" in run_failing_script("data_prep.py", "ibug", "labels_only/labels.xml")
    run_script("data_prep.py", "ibug", "labels_only/labels.xml", "--images", ".")


def test_read_cache_rejects_interrupted_write(run_script, faces, monkeypatch):
    run_script("data_prep.py", "ibug", "labels.xml")
    write_labels(Path("labels.xml"), faces[np.arange(8)])
    monkeypatch.setattr(cache_module, "write_json", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_script("data_prep.py", "ibug", "labels.xml")
    with pytest.raises(UserError, match="no complete prepared data"):
        read_cache(Path("data/ibug"))


@pytest.mark.parametrize("file_name", ["crops.npy", "table.npz"])
def test_truncated_cache_is_rewritten(run_script, faces, file_name):
    run_script("data_prep.py", "ibug", "labels.xml")
    with Path("data/ibug", file_name).open("r+b") as cache_file:
        cache_file.truncate(1000)
    assert "Wrote" in run_script("data_prep.py", "ibug", "labels.xml").out


def test_imm_validation_split_is_persons_33_to_40(sample):
    cache = read_cache(sample, "imm")
    assert {image_name[:2] for image_name in cache.faces[cache.is_validation].files} == {
        str(person_id) for person_id in range(33, 41)
    }
    assert (cache.is_validation.sum(), len(cache.faces), cache.scheme.count) == (48, 240, 58)


def test_edited_image_changes_the_identity(run_script, faces):
    old_cache, _ = prepare_faces(run_script, faces)
    ImageOps.invert(Image.open(faces.files[0])).save(faces.files[0])
    run_script("data_prep.py", "ibug", "labels.xml", "--keep-all")
    new_cache = read_cache(Path("data/ibug"))
    assert not new_cache.has_identity(old_cache.identity)
    assert new_cache.crops[0][160, 160].astype(int) + old_cache.crops[0][160, 160] == pytest.approx([255] * 3, abs=25)


def test_concurrent_commands_write_a_consistent_cache(start_script, run_script, faces):
    write_labels(Path("reversed.xml"), faces[np.arange(12)[::-1]])
    processes = [start_script("data_prep.py", "ibug", labels_name) for labels_name in ("labels.xml", "reversed.xml")]
    assert [process.communicate() and process.returncode for process in processes] == [0, 0]
    assert compute_crop_difference(read_cache(Path("data/ibug")), np.arange(12)) < 2


@pytest.mark.parametrize("metadata_text", ["", "[]", '{"format'])
def test_corrupt_metadata_is_replaced(run_script, faces, metadata_text):
    run_script("data_prep.py", "ibug", "labels.xml")
    Path("data/ibug/cache.json").write_text(metadata_text)
    assert "Wrote" in run_script("data_prep.py", "ibug", "labels.xml").out


@pytest.mark.parametrize(
    "file_name", ["cache.json", "crops.npy", "table.npz", "scheme.png", "left_out.jpg", "scheme.toml"]
)
def test_users_file_in_the_output_directory_is_not_replaced(run_failing_script, faces, file_name):
    Path(file_name).write_text("user content")
    assert file_name in run_failing_script("data_prep.py", "ibug", "labels.xml", "--out", ".")
    assert Path(file_name).read_text() == "user content"


def test_invalid_faces_are_reported_and_excluded_until_corrected(run_script, faces):
    points = faces.points.copy()
    boxes = faces.boxes.copy()
    points[3] = 0
    points[7] += 900
    boxes[7, :2] += 900
    cache, result = prepare_faces(run_script, replace(faces, points=points, boxes=boxes))
    assert "train003.jpg: all points are zeros" in result.err
    assert "train007.jpg: the points lie outside the image" in result.err
    assert set(faces.files) - set(cache.faces.files) == {faces.files[3], faces.files[7]}
    assert Image.open("data/ibug/left_out.jpg").width > 400
    assert len(prepare_faces(run_script, faces)[0].faces) == 12
    assert not Path("data/ibug/left_out.jpg").exists()


def test_labels_of_resized_images_are_rejected_without_keep_all(run_script, run_failing_script, faces):
    write_copies(faces, "large/{}.jpg", lambda image: ImageOps.scale(image, 3))
    write_labels(
        Path("labels.xml"), replace(faces, files=[f"large/{image_number}.jpg" for image_number in range(1, 13)])
    )
    assert "a different image or scale" in run_failing_script("data_prep.py", "ibug", "labels.xml")
    assert not Path("data/ibug/cache.json").exists()
    assert "11 faces to train on" in run_script("data_prep.py", "ibug", "labels.xml", "--keep-all").out


@pytest.mark.parametrize(
    ("orientation_tag", "transpose"), [(6, Image.ROTATE_90), (3, Image.ROTATE_180), (8, Image.ROTATE_270)], ids=str
)
def test_stored_and_displayed_label_coordinates_are_converted_to_upright(run_script, faces, orientation_tag, transpose):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation_tag
    image_names = write_copies(faces, "phone/{}.jpg", lambda image: image.transpose(transpose), exif=exif, quality=95)
    points = faces.points.copy()
    boxes = faces.boxes.copy()
    for index in range(9):  # the last three faces were labelled with a tool that applies the tag
        width, height = Image.open(faces.files[index]).size
        x, y = faces.points[index].T
        left, top, box_size, _ = faces.boxes[index]
        right = width - left - box_size
        bottom = height - top - box_size
        stored_points = {6: (y, width - 1 - x), 3: (width - 1 - x, height - 1 - y), 8: (height - 1 - y, x)}
        points[index] = np.transpose(stored_points[orientation_tag])
        boxes[index, :2] = {6: (top, right), 3: (right, bottom), 8: (bottom, left)}[orientation_tag]
    cache, _ = prepare_faces(run_script, Annotations(image_names, boxes, points))
    assert np.array_equal(cache.faces.points, faces.points)
    assert np.array_equal(cache.faces.boxes, faces.boxes)


def test_oversized_boxes_are_refitted(run_script, faces):
    oversized_boxes = faces.boxes + faces.boxes[:, 2:3] * [-0.5, -0.5, 1, 1]
    cache, _ = prepare_faces(run_script, replace(faces, boxes=oversized_boxes))
    assert compute_iou(cache.faces.boxes, faces.boxes).mean() > 0.7


def test_duplicate_images_share_a_split_and_a_numbered_series_does_not(run_script, faces):
    series_faces = replace(faces, files=write_copies(faces, "trip2024_{:02}.jpg"))
    flipped_faces = mirror_labels(faces, write_copies(faces, "mirrored/{}.png", ImageOps.mirror))
    downscaled_names = write_copies(faces, "small/{}.jpg", lambda image: ImageOps.scale(image, 0.5), quality=70)
    downscaled_faces = Annotations(downscaled_names, faces.boxes / 2, faces.points / 2)
    cache, _ = prepare_faces(run_script, concatenate_annotations([series_faces, flipped_faces, downscaled_faces]))
    is_validation = cache.is_validation.reshape(3, 12)
    assert (is_validation == is_validation[0]).all()
    assert is_validation[0].sum() == 1


@pytest.fixture
def augmented_faces(faces):
    """Three copies of each face, named as by Roboflow. Shear and occlusion make their pixels differ."""
    rng = np.random.default_rng(0)
    face_sets = []
    for shear in (-0.15, 0, 0.15):

        def augment_image(image, shear=shear):
            image = image.transform(image.size, Image.AFFINE, (1, shear, -shear * image.height / 2, 0, 1, 0))
            left, top = (rng.uniform(0.3, 0.6, 2) * image.size).astype(int).tolist()
            image.paste("black", (left, top, left + image.width // 10, top + image.width // 10))
            return image

        image_names = write_copies(faces, f"export/face{{}}_jpg.rf.{rng.bytes(16).hex()}.jpg", augment_image)
        heights = np.array([Image.open(image_name).height for image_name in image_names])
        points = faces.points.copy()
        points[..., 0] -= shear * (points[..., 1] - heights[:, None] / 2)
        face_sets.append(replace(faces, files=image_names, points=points))
    return face_sets


def test_augmented_copies_share_a_split(run_script, augmented_faces):
    cache, _ = prepare_faces(run_script, concatenate_annotations(augmented_faces))
    is_validation = cache.is_validation.reshape(3, 12)
    assert (is_validation == is_validation[0]).all()
    assert is_validation[0].sum() == 1


def test_augmented_copies_of_val_images_are_excluded_from_training(run_script, augmented_faces):
    write_labels(Path("train.xml"), augmented_faces[0])
    write_labels(Path("val.xml"), augmented_faces[2][np.arange(2)])
    run_script("data_prep.py", "ibug", "train.xml", "--val", "val.xml")
    cache = read_cache(Path("data/ibug"))
    assert cache.faces[~cache.is_validation].files == augmented_faces[0].files[2:]


def test_augmented_copies_in_two_caches_share_a_split(run_script, augmented_faces):
    first_cache, _ = prepare_faces(run_script, augmented_faces[0], "first")
    second_cache, _ = prepare_faces(run_script, augmented_faces[2], "second")
    cache = read_training_set([Path("first"), Path("second")], RECIPES["part3"])
    is_training = ~(first_cache.is_validation | second_cache.is_validation)
    assert is_training.sum() == 10
    assert (
        cache.faces[~cache.is_validation].files
        == first_cache.faces[is_training].files + second_cache.faces[is_training].files
    )


def test_duplicate_images_in_two_caches_share_a_split(run_script, faces):
    first_cache, _ = prepare_faces(run_script, faces, "first")
    second_cache, _ = prepare_faces(
        run_script, mirror_labels(faces, write_copies(faces, "mirrored/{}.jpg", ImageOps.mirror)), "second"
    )
    is_validation = first_cache.is_validation | second_cache.is_validation
    assert is_validation.sum() == 2
    cache = read_training_set([Path("first"), Path("second")], RECIPES["part3"])
    training_files = cache.faces[~cache.is_validation].files
    assert training_files == first_cache.faces[~is_validation].files + second_cache.faces[~is_validation].files


@pytest.mark.parametrize("labels_name", ["more.xml", "more.coco.json"])
def test_model_labelled_faces_are_in_validation_only_without_manual_labels(run_script, faces, labels_name):
    manual_cache, _ = prepare_faces(run_script, faces[np.arange(6)], "manual")
    write_labels(Path("all.xml"), faces)
    run_script("predict.py", "all.xml", "--model", "realtime", "--out", "predicted.xml")
    is_model_labelled = read_labels(Path("predicted.xml"), keep_ignored=True).is_model_labelled
    # Use the ground truth points, so that the label checks pass regardless of the predictions.
    write_predictions(Path(labels_name), replace(faces, is_model_labelled=is_model_labelled), IBUG)
    run_script("data_prep.py", "points", labels_name, "--out", "more")
    assert read_training_set([Path("more")], RECIPES["part3"]).is_validation.sum() == 2  # the split of data_prep.py

    def get_split_files(*directories, **settings):
        cache = read_training_set(list(map(Path, directories)), RECIPES["part3"].with_overrides(**settings))
        return set(cache.faces[~cache.is_validation].files), cache.faces[cache.is_validation].files

    for settings in ({}, {"fold": "2/3"}):
        training_files, validation_files = get_split_files("manual", "more", **settings)
        assert validation_files == get_split_files("manual", **settings)[1]
        assert training_files == set(faces.files) - set(validation_files)
    assert get_split_files("more", "manual", all_data=True) == (
        set(faces.files),
        manual_cache.faces[manual_cache.is_validation].files,
    )


def test_folds_partition_image_groups_and_all_data_trains_on_every_face(run_script, faces):
    prepare_faces(
        run_script,
        concatenate_annotations([faces, mirror_labels(faces, write_copies(faces, "flipped/{}.jpg", ImageOps.mirror))]),
    )

    def read_split(**settings):
        return read_training_set([Path("data/ibug")], RECIPES["part3"].with_overrides(**settings))

    fold_masks = np.array([read_split(fold=f"{fold_number}/3").is_validation for fold_number in (1, 2, 3)])
    assert (fold_masks.sum(0) == 1).all()
    assert (fold_masks.sum(1) == 8).all()
    assert (fold_masks[:, :12] == fold_masks[:, 12:]).all()
    all_data_cache = read_split(all_data=True)
    assert ((~all_data_cache.is_validation).sum(), all_data_cache.is_validation.sum()) == (24, 2)
    for fold in ("0/3", "4/3", "1/1", "two", "1/13"):
        with pytest.raises(UserError, match=f"--fold {fold}"):
            read_split(fold=fold)
