import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from skimage.transform import PiecewiseAffineTransform, warp

from utils.annotations import Annotations
from utils.errors import UserError
from utils.formats.dlib_xml import write_labels
from utils.formats.labels import read_labels
from utils.images.cropping import extract_crops
from utils.images.reading import read_image
from utils.images.video import read_frames
from utils.morphing.alignment import EYE_POSITIONS, align_faces, fill_missing_points
from utils.morphing.face_loading import FaceSource, concatenate_sources, load_faces
from utils.morphing.inputs import MorphInput, read_capture_time, sort_by_capture_time
from utils.morphing.mesh import BORDER_POINTS, Mesh, triangulate_points
from utils.morphing.rendering import render_morph
from utils.morphing.selection import select_faces
from utils.schemes import IBUG, KeypointScheme

NAMED_POINTS = {"left eye": 36, "right eye": 45, "nose": 30, "mouth left": 48, "mouth right": 54}


@pytest.fixture
def faces(sample):
    return read_labels(sample / "ibug/test_labels.xml")


def write_labelme(path, faces, index, point_names):
    shapes = [{"label": name, "points": [faces.points[index, NAMED_POINTS[name]].tolist()]} for name in point_names]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"shapes": shapes, "imagePath": str(faces.directory / faces.files[index])}))
    return path


def write_sidecar(file_name, timestamp):
    Path(file_name).write_text(json.dumps({"photoTakenTime": {"timestamp": str(int(timestamp))}}))


def make_source(point_names, points):
    faces = Annotations(["a.jpg"], np.ones((1, 4)), np.array([points], float))
    return FaceSource("labels", faces, KeypointScheme(len(points), names=point_names))


def measure_saturations(video_name):
    return [frame.std(axis=2).mean() for _, frame in read_frames(Path(video_name))]


def test_warp_image_matches_scikit_image(astronaut):
    rng = np.random.default_rng(0)
    pixels = np.asarray(astronaut)
    target_points = rng.uniform(40, 470, (30, 2))
    source_points = target_points + rng.uniform(-6, 6, (30, 2))
    vertices = [np.concatenate([points, BORDER_POINTS * 511]) for points in (target_points, source_points)]
    if hasattr(PiecewiseAffineTransform, "from_estimate"):
        transform = PiecewiseAffineTransform.from_estimate(*vertices)
    else:  # Colab's scikit-image 0.25
        transform = PiecewiseAffineTransform()
        transform.estimate(*vertices)
    expected = 255 * warp(pixels, transform, mode="edge")
    actual = Mesh(target_points, triangulate_points(target_points, 512), 512).warp_image(pixels, source_points)
    assert abs(actual - expected)[2:-2, 2:-2].mean() < 0.5


def test_transitions_start_and_end_with_the_aligned_images(faces):
    faces = faces[np.arange(3)]
    frames = list(render_morph(faces, IBUG, 512, frames_per_transition=4))
    crop_transforms, points = align_faces(faces, IBUG, 512)
    images = [read_image(faces.directory / image_name) for image_name in faces.files]
    assert len(frames) == 9
    assert np.array_equal(frames[::4], extract_crops(images, crop_transforms, (512, 512), replicate_border=True))
    assert points[:, 36:42].mean(1) == pytest.approx(np.tile(EYE_POSITIONS[0] * 512 - 0.5, (3, 1)))


def test_average_of_an_xml_has_a_dark_pupil_in_a_white_eye(run_script, sample):
    run_script("morph.py", "average", sample / "ibug/test_labels.xml", "--out", "mean.png")
    gray = np.asarray(Image.open("mean.png").convert("L"))
    x, y = (EYE_POSITIONS[0] * 512).astype(int)
    assert gray[y, x] < 90
    assert gray[y, x - 17] > 200


@pytest.mark.parametrize("path_pattern", ["{order}/{index}.json", "{order}/{index}/a.json"])
def test_average_does_not_depend_on_the_order_of_named_points(run_script, faces, path_pattern):
    rng = np.random.default_rng(0)
    for order, reorder_names in {"fixed": list, "shuffled": rng.permutation}.items():
        paths = [Path(path_pattern.format(order=order, index=index)) for index in range(6)]
        for index, path in enumerate(paths):
            write_labelme(path, faces, index, reorder_names(list(NAMED_POINTS)))
        run_script("morph.py", "average", *paths, "--size", 64, "--out", f"{order}.png")
    assert Path("fixed.png").read_bytes() == Path("shuffled.png").read_bytes()


@pytest.mark.parametrize("path_pattern", ["{}.json", "{}/a.json"])
def test_point_missing_from_one_label_file_is_estimated(faces, path_pattern):
    names = list(NAMED_POINTS)
    name_lists = [names[:2] + names[3:], names, names, names]
    paths = [write_labelme(Path(path_pattern.format(index)), faces, index, name_lists[index]) for index in range(4)]
    loaded_faces, scheme = load_faces(list(map(MorphInput, paths)), [], None, Path("montage.jpg"))
    expected = faces.points[:4, list(NAMED_POINTS.values())]
    assert scheme.names == tuple(names)
    assert loaded_faces.points[1:] == pytest.approx(expected[1:])
    assert np.linalg.norm(loaded_faces.points[0, 2] - expected[0, 2]) < 0.15 * faces.boxes[0, 2]


def test_concatenate_sources_matches_a_models_points_by_name():
    sources = [make_source(("a", "b"), [[1, 2], [3, 4]]), make_source(("b", "a"), [[3, 4], [1, 2]])]
    assert concatenate_sources(sources)[0].points.tolist() == [[[1, 2], [3, 4]]] * 2


@pytest.mark.parametrize("names", [("a", "c"), ()])
def test_concatenate_sources_rejects_mismatched_point_names(names):
    with pytest.raises(UserError, match="same points on every face"):
        concatenate_sources([make_source(("a", "b"), [[1, 2], [3, 4]]), make_source(names, [[1, 2], [3, 4]])])


def test_asf_files_are_loaded_in_argument_order(run_script, sample):
    paths = sorted(sample.glob("imm/images/*.asf"))[:3][::-1]
    loaded_faces, _ = load_faces(list(map(MorphInput, paths)), [], None, Path("montage.jpg"))
    assert [Path(image_name).stem for image_name in loaded_faces.files] == [path.stem for path in paths]
    assert "from 3 faces" in run_script("morph.py", "average", *paths, "--size", 32, "--out", "mean.png").out


@pytest.mark.parametrize("output_name", ["a.mp4", "a.gif"])
def test_video_keeps_the_input_order_and_skips_an_image_without_a_face(run_script, astronaut, output_name):
    astronaut.save("1.jpg")
    astronaut.convert("L").resize((900, 900)).crop((0, 0, 900, 500)).save("10.png")
    Image.new("RGB", (99, 99)).save("2.jpg")
    options = ["--model", "realtime", "--frames", 5, "--size", 129, "--out", output_name]
    assert "2.jpg: no face found" in run_script("morph.py", "video", "10.png", "2.jpg", "1.jpg", *options).err
    saturations = measure_saturations(output_name)
    assert len(saturations) == 6
    assert saturations == sorted(saturations)  # from the gray image to the color image


def test_images_are_sorted_by_capture_time_and_then_by_name():
    capture_exif = Image.Exif()
    capture_exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2015:06:01 10:00:00"
    edit_exif = Image.Exif()
    edit_exif[ExifTags.Base.DateTime] = "2024:01:01 10:00:00"
    Image.new("RGB", (9, 9)).save("z.jpg", exif=capture_exif)
    Image.new("RGB", (9, 9)).save("y.jpg", exif=edit_exif)
    for name in ("10.jpg", "9.jpg", "IMG-20120304-WA0001.jpg"):
        Image.new("RGB", (9, 9)).save(name)
    write_sidecar("y.jpg.json", 1.2e9)
    write_sidecar("z.jpg.json", 0)
    names = [path.name for path in sort_by_capture_time(sorted(Path().glob("*.jpg")))]
    assert names == ["y.jpg", "IMG-20120304-WA0001.jpg", "z.jpg", "9.jpg", "10.jpg"]


@pytest.mark.parametrize(
    ("image_name", "sidecar_name"),
    [
        ("a.jpg", "a.jpg.supplemental-metadata.json"),
        ("a.jpg", "a.json"),
        ("a(1).jpg", "a.jpg(1).json"),
        ("a(1).jpg", "a(1).jpg.json"),
        ("a(2).jpg", "a.jpg.supplemental-metadata(2).json"),
        ("a-edited.jpg", "a.jpg.supplemental-metadata.json"),
        ("a-bearbeitet(1).jpg", "a.jpg(1).json"),
        ("b" * 30 + ".jpg", "b" * 30 + ".jpg.supplementa.json"),
        ("b" * 47 + ".jpg", "b" * 46 + ".json"),
        ("b" * 47 + "(1).jpg", "b" * 46 + "(1).json"),
    ],
)
def test_read_capture_time_finds_google_takeouts_sidecar(image_name, sidecar_name):
    Image.new("RGB", (9, 9)).save(image_name)
    write_sidecar("a.jpg.json" if "(" in image_name else "other.json", 1)  # the sidecar of a different image
    write_sidecar(sidecar_name, 1.6e9)
    assert read_capture_time(Path(image_name)) == 1.6e9


def test_face_number_selects_a_face_of_an_image_in_a_directory(run_script, run_failing_script, astronaut):
    Path("album").mkdir()
    two_face_image = Image.new("RGB", (900, 512))
    two_face_image.paste(astronaut)
    two_face_image.paste(astronaut.convert("L").resize((380, 380)), (520, 0))
    two_face_image.save("album/1.jpg")
    astronaut.save("album/2.jpg")
    options = ["--model", "realtime", "--frames", 1, "--size", 64, "--out", "album/a.gif"]
    assert "album/1.jpg: 2 faces; selected album/1.jpg:1" in run_script("morph.py", "video", "album", *options).err
    assert [saturation > 5 for saturation in measure_saturations("album/a.gif")] == [True, True]
    run_script("morph.py", "video", "album", "album/1.jpg:2", *options)
    assert [saturation > 5 for saturation in measure_saturations("album/a.gif")] == [False, True]
    montage = np.asarray(Image.open("album/a_faces.jpg"), int)
    green_columns = np.nonzero(montage[..., 1] - montage[..., 0] > 150)[1]
    assert green_columns.min() > 520 / 900 * 472
    run_script("morph.py", "video", "album", "album/1.jpg:2", "album/1.jpg:1", *options)
    assert [saturation > 5 for saturation in measure_saturations("album/a.gif")] == [False, True, True]
    assert "this image has 2" in run_failing_script("morph.py", "video", "album", "album/1.jpg:3", *options)


def test_low_confidence_face_is_skipped_unless_selected():
    faces = Annotations(["a", "a", "b"], np.ones((3, 4)), np.ones((3, 68, 2)), confidences=np.array([0, 1, 0]))
    inputs = [MorphInput(Path("a")), MorphInput(Path("b")), MorphInput(Path("b"), 1)]
    assert select_faces(inputs, faces) == {inputs[0]: 1, inputs[2]: 2}


def test_custom_scheme_with_missing_points_is_filled_and_aligned():
    shape = np.array([[-30.0, -20], [30, -20], [0, 5], [-20, 30], [20, 30]])
    rotation = np.array([[0.8, 0.6], [-0.6, 0.8]])
    expected = np.stack([shape + 50, shape + 50, 2 * shape @ rotation + 300])
    labels = expected.copy()
    labels[2, 3] = np.nan
    boxes = np.array([[0, 0, 101, 101]] * 2 + [[200, 200, 201, 201]])
    faces = fill_missing_points(Annotations(["a"] * 3, boxes, labels))
    assert faces.points == pytest.approx(expected)
    _, points = align_faces(faces, KeypointScheme(5), 202)
    assert points == pytest.approx(np.tile(shape + [100.5, 95.5], (3, 1, 1)))


def test_faces_rotated_by_180_degrees_are_aligned_upright(faces):
    _, points = align_faces(replace(faces, points=-faces.points), IBUG, 99)
    assert points == pytest.approx(align_faces(faces, IBUG, 99)[1])


def test_face_with_invalid_labels_is_reported_and_skipped(run_script, faces):
    write_labels(Path("valid.xml"), faces.drop_faces([0]))
    faces.points[0] = 0
    write_labels(Path("corrupt.xml"), faces)
    assert faces.files[0] in run_script("morph.py", "average", "corrupt.xml", "--size", 32, "--out", "a.png").err
    run_script("morph.py", "average", "valid.xml", "--size", 32, "--out", "b.png")
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()


def test_one_point_per_face_is_rejected(run_failing_script, faces):
    write_labels(Path("nose.xml"), replace(faces, points=faces.points[:, 30:31]))
    assert "at least 2 points" in run_failing_script("morph.py", "average", "nose.xml", "--out", "a.jpg")
