import csv
import gzip
import io
import math
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import lxml.html
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from utils.annotations import Annotations
from utils.formats.dlib_xml import read_boxes, write_labels
from utils.formats.labels import read_labels
from utils.formats.predictions import write_predictions
from utils.formats.submission import read_submission
from utils.grading.memoization import get_cache_path
from utils.schemes import IBUG

CANVAS_ROSTER = """Student,ID,SIS User ID,SIS Login ID,Section,Project 5 (77),Current Score
,,,,,Manual Posting,
    Points Possible,,,,,20.00,(read only)
"Doe, Jane",11,0031,jane@uni.edu,A,9,90
"Doe, Jane",12,0032,jane2@uni.edu,B,8,80
"Núñez, José",13,0033,jn@uni.edu,A,EX,70
Absent,14,0034,x@uni.edu,A,7,70
=1+1,15,0035,nan@uni.edu,A,7,70
"Student, Test",99,,abc123,A,,
"""
GRADESCOPE_ROSTER = """First Name,Last Name,SID,Email,Role
Jane,Doe,31,jane@uni.edu,Student
Jane,Doe,32,jane2@uni.edu,Student
José,Núñez,33,jn@uni.edu,Student
Nan,Lee,35,nan@uni.edu,Student
Tom,Tutor,,tom@uni.edu,TA
"""
GRADESCOPE_METADATA = """---
submission_81:
  :submitters:
  - :name: Jane Doe
    :sid: 0032
    :email: other@gmail.com
  - :name: Jose Nunez
    :sid:
    :email: JN@uni.edu
  :created_at: 2026-11-01 10:00:00.000000000 Z
  :history: []
submission_82:
  :submitters:
  - :name: Nan Lee
    :sid: '0035'
    :email: nan@uni.edu
"""


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture
def faces(sample):
    """The sample's 40 test faces."""
    return read_labels(sample / "ibug/test_labels.xml")


@pytest.fixture
def label_options(sample):
    """Options for the sample's labels without their images, so that the shipped models do not run."""
    shutil.copyfile(sample / "ibug/test_labels.xml", "labels.xml")
    return ["--labels", "labels.xml", "--train", sample / "ibug/train.xml"]


def make_submission_table(points):
    return pd.DataFrame({"Id": np.arange(points.size), "Predicted": points.ravel()})


def make_csv(points):
    return make_submission_table(points).to_csv(index=False).encode()


def make_zip(contents_by_name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents_by_name.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def write_class_submissions(**points_by_name):
    Path("class").mkdir(exist_ok=True)
    for name, points in points_by_name.items():
        Path(f"class/{name}.csv").write_bytes(make_csv(points))


def read_grades(path="grades.csv"):
    """Return the table, indexed by `file` without class/ and .csv."""
    table = pd.read_csv(path, dtype={"problem": str}).fillna({"problem": ""}).set_index("file")
    return table.rename(lambda path: path.removeprefix("class/").removesuffix(".csv"))


def read_marks():
    return pd.read_csv("grades-gradebook.csv", index_col="Name")["Facial keypoints"].to_dict()


def find_mismatched_problems(problems, expected_texts):
    """Return the problems that do not contain their expected text."""
    return {name: problems[name] for name, text in expected_texts.items() if text not in problems[name]}


def get_normalized_points(faces):
    return (faces.points - faces.boxes[:, None, :2]) / faces.boxes[:, None, 2:]


def compute_mean_shape_points(faces, train_faces):
    return faces.boxes[:, None, :2] + get_normalized_points(train_faces).mean(0) * faces.boxes[:, None, 2:]


def sample_model_errors(generator, sigma_px):
    """Return (40, 68, 2) errors that are correlated between adjacent points, like a model's."""
    return generator.normal(0, sigma_px, (40, 17, 2)).repeat(4, axis=1)


def test_grades_contain_scores_ranks_and_baseline_result(run_script, faces, sample, label_options):
    mean_shape_points = compute_mean_shape_points(faces, read_labels(sample / "ibug/train.xml"))
    write_class_submissions(ann=faces.points + [3, -4], mean=mean_shape_points.round(3))
    make_submission_table(faces.points + 1).sample(frac=1, random_state=0).to_csv("class/bob.csv", index=False)
    run_script("grade.py", "class", *label_options, "--out", "class/grades.csv")
    grades = read_grades("class/grades.csv")
    assert list(grades) == ["mae", "nme", "rank", "beats_mean", "problem"]
    assert grades["mae"][["ann", "bob"]].tolist() == pytest.approx([3.5, 1], abs=1e-9)
    expected_nme = np.mean([500 / math.dist(points[36], points[45]) for points in faces.points])
    assert grades["nme"]["ann"] == pytest.approx(expected_nme)
    assert grades["rank"].to_dict() == {"bob": 1, "ann": 2, "mean": 3}
    assert grades["beats_mean"].tolist() == [True, True, False]
    run_script("grade.py", "class", *label_options, "--out", "class/grades.csv")
    assert read_grades("class/grades.csv").equals(grades)  # the previous output is not read as a submission


def test_common_mistakes_are_diagnosed_and_valid_files_are_scored(run_script, faces, label_options):
    predictions = replace(faces, points=faces.points + sample_model_errors(np.random.default_rng(0), 2))
    write_class_submissions(
        valid=predictions.points,
        normalized=get_normalized_points(predictions),
        swapped=predictions.points[..., ::-1],
        corner=predictions.points - faces.boxes[:, None, :2],
        crop=get_normalized_points(faces) * 224,
        padded_crop=(get_normalized_points(faces) + 0.25) / 1.5 * [240, 180],
        constant=np.full_like(faces.points, 900),
        short=faces.points[:-1],
    )
    Path("class/binary.csv").write_bytes(bytes(range(256)))
    Path("class/empty.csv").touch()
    run_script("grade.py", "class", *label_options)
    grades = read_grades()
    expected_texts = {
        "normalized": "still normalized",
        "swapped": "x and y are swapped",
        "corner": "relative to the box's corner",
        "crop": "pixels of a resized crop, of about 224 x 224 px",
        "padded_crop": "pixels of a resized crop",
        "short": "5,304 rows",
        "binary": "not UTF-8",
        "empty": "empty",
    }
    assert find_mismatched_problems(grades["problem"], expected_texts) == {}
    assert grades["problem"][["valid", "constant"]].tolist() == ["", ""]
    assert set(grades.index[grades["mae"].isna()]) == {"short", "binary", "empty"}


def test_formula_in_file_name_is_escaped(run_script, faces, label_options):
    Path("=HYPERLINK(1).csv").write_bytes(make_csv(faces.points))
    run_script("grade.py", "=HYPERLINK(1).csv", *label_options)
    assert pd.read_csv("grades.csv")["file"].tolist() == ["./=HYPERLINK(1).csv"]


def test_solution_yields_public_and_private_scores_and_compares_ids_as_text(run_script):
    Path("solution.csv").write_text("Id,Predicted,Usage\n007,10,Public\n7,20,Private\nb_x,30,Private\nb_y,,Ignored\n")
    Path("ann.csv").write_text("Id,Predicted\nb_y,999\n7,22\nb_x,34\n007,11\n")
    Path("bob.csv").write_text("Id,Predicted\n007,19\n7,21\nb_x,31\nb_y,0\n")
    Path("cat.csv").write_text("Id,Predicted\n007,10\n7.0,20\nb_x,30\nb_y,0\n")
    run_script("grade.py", "ann.csv", "bob.csv", "cat.csv", "--labels", "solution.csv")
    grades = read_grades()
    assert grades.loc["ann", ["mae", "public", "private", "rank"]].tolist() == pytest.approx([7 / 3, 1, 3, 2])
    assert grades.loc["bob", ["mae", "public", "private", "rank"]].tolist() == pytest.approx([11 / 3, 9, 1, 1])
    assert "Id 7 is missing, and '7.0' is not in the labels" in grades["problem"]["cat"]


def write_mirrored_labels(faces):
    """Write labels.xml with each face followed by its mirrored copy, and return its faces."""
    image_names = []
    boxes = []
    points = []
    for index, (image_name, box, face_points) in enumerate(zip(faces.files, faces.boxes, faces.points, strict=True)):
        image = Image.open(faces.directory / image_name)
        image_names += [f"face{index}.jpg", f"other{99 - index}.jpg"]
        image.save(image_names[-2])
        ImageOps.mirror(image).save(image_names[-1])
        boxes += [box, [image.width - box[0] - box[2], *box[1:]]]
        points += [face_points, face_points[IBUG.flip_indices] * [-1, 1] + [image.width - 1, 0]]
    labels = Annotations(image_names, np.array(boxes), np.round(points))
    labels.points[3, :17] = np.nan
    write_labels(Path("labels.xml"), labels)
    return labels


def test_competition_omits_points_splits_by_image_group_and_matches_label_scores(run_script, faces, sample):
    labels = write_mirrored_labels(faces)
    train_options = ["--train", sample / "ibug/train.xml"]
    run_script("grade.py", "--make-competition", "--labels", "labels.xml", *train_options)

    assert "<part" not in Path("competition/test.xml").read_text()
    test_faces = read_boxes(Path("competition/test.xml"))
    copied_images = [(test_faces.directory / image_name).read_bytes() for image_name in test_faces.files]
    assert copied_images == [Path(image_name).read_bytes() for image_name in labels.files]
    usages = pd.read_csv("competition/solution.csv")["Usage"].to_numpy().reshape(80, 68, 2)
    assert (usages[::2, -1] == usages[1::2, -1]).all()
    assert (usages == "Ignored").sum() == 34
    assert (usages[:, -1, 0] == "Public").sum() == 24

    Path("ann.csv").write_bytes(make_csv(np.nan_to_num(labels.points) + np.where(usages == "Public", 3, 5)))
    shutil.rmtree("competition/images")  # so that the shipped models do not run
    run_script("grade.py", "ann.csv", "--labels", "competition/solution.csv")
    run_script("grade.py", "ann.csv", "--labels", "labels.xml", "--images", "competition", "--out", "by_xml.csv")
    scores = read_grades().loc["ann"]
    assert scores[["public", "private"]].tolist() == pytest.approx([3, 5])
    assert scores[["mae", "nme"]].tolist() == pytest.approx(
        read_grades("by_xml.csv").loc["ann", ["mae", "nme"]].tolist()
    )


@pytest.mark.parametrize("deleted_file_name", ["sample_submission.csv", "baseline.csv"])
def test_competition_stores_its_baseline(run_script, sample, deleted_file_name):
    labels_path = sample / "ibug/test_labels.xml"
    run_script("grade.py", "--make-competition", "--labels", labels_path, "--train", sample / "ibug/train.xml")
    shutil.copyfile("competition/sample_submission.csv", "ann.csv")
    Path("competition", deleted_file_name).unlink()
    shutil.rmtree("competition/images")
    Path("roster.csv").write_text("Name\nann\n")
    stdout = run_script("grade.py", "ann.csv", "--labels", "competition/solution.csv", "--roster", "roster.csv")[0]
    assert f"mean shape ({read_grades()['private']['ann']:.3f})" in stdout
    assert read_marks() == {"ann": 0}


def test_submit_accepts_row_count_of_custom_competition(run_script, faces):
    write_labels(Path("eyes.xml"), replace(faces, points=faces.points[:, [36, 45, 30]]))
    run_script("grade.py", "--make-competition", "--labels", "eyes.xml")
    test_faces = read_boxes(Path("competition/test.xml"))
    write_predictions(Path("predictions.csv"), replace(test_faces, points=faces.points[:, :3]))
    assert run_script("submit.py")[0] == "Wrote submission.csv: 240 rows for 40 faces.\n"


def test_invalid_labels_are_skipped_below_limit_and_rejected_above_it(run_script, run_failing_script, faces):
    Path("ann.csv").write_bytes(make_csv(faces.points + 3))
    points = faces.points.copy()
    points[5] = points[5, :, ::-1] + 500
    write_labels(Path("few.xml"), replace(faces, points=points))
    for _ in range(2):  # the second warning comes from the cache
        assert "test005.jpg" in run_script("grade.py", "ann.csv", "--labels", "few.xml", "--images", "none")[1]
        assert read_grades()["mae"].tolist() == pytest.approx([3])
    points[:19] = faces.points[:19, :, ::-1]
    write_labels(Path("many.xml"), replace(faces, points=points))
    assert "x and y are swapped" in run_failing_script("grade.py", "ann.csv", "--labels", "many.xml")


def test_cache_is_used_until_labels_or_images_change(run_script, faces, sample):
    shutil.copyfile(sample / "ibug/test_labels.xml", "labels.xml")
    Path("ann.csv").write_bytes(make_csv(faces.points + 3))
    command = ["grade.py", "ann.csv", "--labels", "labels.xml"]
    assert "not compared with the shipped models" in run_script(*command)[1]
    with patch("utils.grading.solution.read_ground_truth", side_effect=AssertionError("the cache was not used")):
        run_script(*command)
    assert read_grades()["mae"].tolist() == pytest.approx([3])

    write_labels(Path("labels.xml"), replace(faces, points=faces.points + 1, directory=Path()))
    run_script(*command)
    assert read_grades()["mae"].tolist() == pytest.approx([2])

    previous_content = get_cache_path().read_bytes()
    shutil.copytree(sample / "ibug/images", "images")
    assert "not compared" not in run_script(*command)[1]
    assert get_cache_path().read_bytes() != previous_content

    get_cache_path().write_bytes(get_cache_path().read_bytes()[:1000])
    run_script(*command)
    assert read_grades()["mae"].tolist() == pytest.approx([2])


def test_solution_without_boxes_yields_nme_and_flags_leak_of_public_rows(run_script, faces):
    is_public = np.arange(40) < 12
    solution = make_submission_table(faces.points).assign(Usage=np.where(is_public, "Public", "Private").repeat(136))
    solution.sample(frac=1, random_state=0).to_csv("solution.csv", index=False)
    Path("ann.csv").write_bytes(make_csv(faces.points + np.where(is_public, 0, 5)[:, None, None] * [1, 0]))
    run_script("grade.py", "ann.csv", "--labels", "solution.csv")
    row = read_grades().loc["ann"]
    assert row["nme"] == pytest.approx(
        sum(500 / math.dist(points[36], points[45]) for points in faces.points[12:]) / 40
    )
    assert "on 12 of 40 faces" in row["problem"]
    assert pd.isna(row["beats_mean"])


def test_leak_detection_distinguishes_accurate_model_from_noisy_labels(run_script, faces, label_options):
    generator = np.random.default_rng(0)
    write_class_submissions(
        model=faces.points + sample_model_errors(generator, 0.9), noise=generator.normal(faces.points, 0.9)
    )
    run_script("grade.py", "class", *label_options)
    grades = read_grades()
    assert grades["nme"].max() < 2
    assert grades["problem"].str[:8].to_dict() == {"model": "", "noise": "too good"}


def test_custom_scheme_requires_no_training_labels(run_script, faces):
    nose_labels = replace(faces, points=faces.points[:, 30:31].round())
    write_labels(Path("nose.xml"), nose_labels)
    Path("ann.csv").write_bytes(make_csv(nose_labels.points + [3, -4]))
    run_script("grade.py", "ann.csv", "--labels", "nose.xml")
    expected_row = [3.5, np.mean(500 / faces.boxes[:, 2]), True]
    assert read_grades().loc["ann", ["mae", "nme", "beats_mean"]].tolist() == pytest.approx(expected_row)


def test_archive_limits_are_enforced_and_errors_are_isolated(run_script, faces, label_options):
    Path("class").mkdir()
    for name, content in {
        "ann.csv.gz": gzip.compress(make_csv(faces.points + 3)),
        "bob.zip": make_zip({"log.csv": "a,b\n1,2", "out.csv": make_csv(faces.points + 4), "__MACOSX/._out.csv": ""}),
        "truncated.zip": make_zip({"a.csv": make_csv(faces.points)})[:500],
        "large.csv.gz": gzip.compress(bytes(10**6)) * 5000,
        "pdf.zip": make_zip({"report.pdf": ""}),
        "nested.zip": make_zip({"b.zip": make_zip({"c.zip": make_zip({"d.zip": make_zip({"e.csv": ""})})})}),
    }.items():
        Path("class", name).write_bytes(content)
    run_script("grade.py", "class", *label_options)
    grades = read_grades().rename(lambda path: path.split(".")[0])
    assert grades["mae"].dropna().to_dict() == pytest.approx({"ann": 3, "bob": 4})
    expected_texts = {"truncated": "corrupt", "large": "100 MB", "pdf": "no CSV", "nested": "inside 3 other zips"}
    assert find_mismatched_problems(grades["problem"], expected_texts) == {}
    assert len(grades) == 6
    run_script("grade.py", *Path("class").iterdir(), *label_options, "--out", "by_file.csv")
    assert read_grades("by_file.csv").equals(read_grades())


def test_canvas_gradebook_uses_roster_column_and_omits_students_without_a_mark(run_script, faces, label_options):
    contents_by_name = {
        "doejane_11_5001_submission-1.csv": make_csv(faces.points + 3),
        "doejane_11_5002_try.csv": make_csv(faces.points + [2.5, -2.5]),
        "doejane_LATE_12_5003_proj4.zip": make_zip({"main.py": "", "submission.csv": make_csv(faces.points + 300)}),
        "nunezjose_13_text.html": "<p>Sorry</p>",
        "LATE_anon_15_5004_out.csv-1.gz": gzip.compress(make_csv(faces.points + [3, -4])),
        "goneann_16_5005_<b>.csv": make_csv(faces.points + 200),
    }
    Path("cs_194_101_all.zip").write_bytes(make_zip(contents_by_name))
    Path("roster.csv").write_text(CANVAS_ROSTER, "cp1252")
    roster_options = ["--roster", "roster.csv", "--assignment", "Project 5"]
    stdout = run_script("grade.py", "cs_194_101_all.zip", *label_options, *roster_options)[0]
    assert "no file:\n  Absent x@uni.edu\nNot on the roster:\n  cs_194_101_all.zip/goneann_16_5005_<b>.csv\n" in stdout

    *rows, last_row = csv.reader(Path("grades-gradebook.csv").read_text().splitlines())
    assert rows == [
        ["Student", "ID", "SIS User ID", "SIS Login ID", "Section", "Project 5 (77)"],
        ["Points Possible", "", "", "", "", "20.0"],
        ["Doe, Jane", "11", "0031", "jane@uni.edu", "A", "20.0"],
        ["Doe, Jane", "12", "0032", "jane2@uni.edu", "B", "0.0"],
    ]
    baseline_mae = float(stdout.partition("mean shape (")[2].partition(")")[0])
    assert last_row[0] == "'=1+1"
    assert float(last_row[-1]) == pytest.approx(15 + 5 * (baseline_mae - 3.5) / (baseline_mae - 3), abs=0.01)
    grades = read_grades()
    assert grades["late"].tolist() == ["LATE" in path for path in grades.index]
    assert np.isnan(grades["rank"]["cs_194_101_all.zip/doejane_11_5002_try"])

    page = lxml.html.parse("grades.html")
    assert page.xpath("//article[h3='Marks']//td[2]/text()") == ["20.0", "0.0", "none", "none", last_row[-1]]
    assert not page.xpath("//b")
    assert "5005_<b>.csv" in page.getroot().text_content()


@pytest.mark.parametrize(
    ("roster_text", "email_column"),
    [(CANVAS_ROSTER, "SIS Login ID"), (GRADESCOPE_ROSTER, "Email")],
    ids=["Canvas", "Gradescope"],
)
def test_gradescope_partners_share_a_mark(run_script, faces, label_options, roster_text, email_column):
    contents_by_name = {
        "export/submission_metadata.yml": GRADESCOPE_METADATA,
        "export/submission_81/proj4/submission.csv": make_csv(faces.points + 3),
        "export/submission_82/main.py": "",
    }
    Path("export.zip").write_bytes(make_zip(contents_by_name))
    Path("roster.csv").write_text(roster_text, "utf-8")
    stdout = run_script("grade.py", "export.zip", *label_options, "--roster", "roster.csv")[0]
    gradebook = pd.read_csv("grades-gradebook.csv").dropna(subset=email_column).set_index(email_column)
    assert gradebook["Facial keypoints"].to_dict() == {"jane2@uni.edu": 100, "jn@uni.edu": 100}
    missing_students_text = stdout.partition("with no file:")[2]
    assert [missing_students_text.count(email) for email in ("jane@", "nan@", "tom@")] == [1, 0, 0]
    assert "no CSV" in read_grades()["problem"].iloc[-1]


def test_ambiguous_file_is_reported_and_not_marked(run_script, faces, label_options):
    write_class_submissions(a_c=faces.points + 3, b=faces.points + [4, -4])
    Path("roster.csv").write_text("Name,Login\nAnn Alt,a\nBo Berg,b\n")
    stdout = run_script("grade.py", "class", *label_options, "--roster", "roster.csv")[0]
    assert read_marks() == {"Bo Berg": 100}
    assert "ambiguous: it may be from Ann Alt" in read_grades()["problem"]["a_c"]
    assert "Ambiguous: rename each after its student:\n  class/a_c.csv\n" in stdout


def test_flags_do_not_affect_marks(run_script, faces, label_options):
    command = ["grade.py", "class", *label_options, "--roster", "roster.csv"]
    Path("roster.csv").write_text("Name\nann\nbob\ncat\n")
    write_class_submissions(ann=faces.points + 2, bob=faces.points + [3, -3])
    run_script(*command)
    previous_marks = read_marks()
    write_class_submissions(cat=faces.points + 2)
    assert "class/ann.csv, which is flagged" in run_script(*command)[1]
    assert 75 < previous_marks["bob"] < 100
    assert read_marks() == previous_marks | {"cat": 100}


def test_near_copy_flag_names_a_file_of_a_different_student(run_script, faces, label_options):
    generator = np.random.default_rng(0)
    points = faces.points + sample_model_errors(generator, 3)
    Path("roster.csv").write_text("Name\nann\nbob\n")
    write_class_submissions(ann_v1=points, bob=points, ann_v2=generator.normal(points, 0.1))
    run_script("grade.py", "class", *label_options, "--roster", "roster.csv")
    problems = read_grades()["problem"]
    assert "near copy, in either direction, of class/bob.csv" in problems["ann_v2"]
    assert "near copy, in either direction, of class/ann_v2.csv" in problems["bob"]
    assert "near copy" not in problems["ann_v1"]


def test_only_duplicates_and_leaks_are_flagged(run_script, faces, label_options):
    generator = np.random.default_rng(0)
    true_points = generator.normal(faces.points, 1.5)  # the labels are noisy, so all models share that error
    points_by_name = {
        f"independent{index}": true_points + sample_model_errors(generator, 1 + index / 8) for index in range(24)
    }
    points_by_name |= {f"noisy{sigma_px}": generator.normal(faces.points, sigma_px) for sigma_px in (3, 4, 9)}
    points_by_name |= {
        f"untrained{index}": generator.normal(compute_mean_shape_points(faces, faces), 0.1) for index in range(2)
    }
    points_by_name |= {
        "identical": points_by_name["independent0"],
        "rounded": points_by_name["independent1"].round(),
        "perturbed": generator.normal(points_by_name["independent2"], 0.2),
        "shifted": points_by_name["independent3"] + 0.7,
        "leak": generator.normal(faces.points, 0.5),
        "partial_leak": np.concatenate([faces.points[:10], true_points[10:] + sample_model_errors(generator, 3)[10:]]),
    }
    expected_texts = {"leak": "too good", "partial_leak": "on 10 of 40 faces"}
    for index, name in enumerate(["identical", "rounded", "perturbed", "shifted"]):
        expected_texts |= {name: f"class/independent{index}.csv", f"independent{index}": f"class/{name}.csv"}
    write_class_submissions(**points_by_name)
    run_script("grade.py", "class", *label_options)
    problems = read_grades()["problem"]
    assert find_mismatched_problems(problems, expected_texts) == {}
    assert set(problems.index[problems != ""]) == set(expected_texts)
    listed_paths = lxml.html.parse("grades.html").xpath("//article[h3='Flagged files']//td[1]/text()")
    assert {Path(path).stem for path in listed_paths} == set(expected_texts)


def test_shipped_and_averaged_outputs_are_flagged_and_excluded_from_top_three(run_script, faces, sample):
    run_script("predict.py", sample / "ibug/test.xml", "--model", "realtime")
    run_script("submit.py")
    shipped_points = read_submission(Path("submission.csv"), faces.points.size).reshape(faces.points.shape)
    # Generate labels and an independent model at realistic distances from shipped_points, regardless of the weights.
    generator = np.random.default_rng(0)
    write_labels(Path("labels.xml"), replace(faces, points=shipped_points + sample_model_errors(generator, 2)))
    own_points = shipped_points + sample_model_errors(generator, 1.4)
    write_class_submissions(shipped=shipped_points, average=(shipped_points + own_points) / 2, own=own_points)

    assert "Top three: class/own.csv\n" in run_script("grade.py", "class", "--labels", "labels.xml")[0]
    is_flagged = read_grades()["problem"].str.contains("shipped model realtime")
    assert is_flagged.to_dict() == {"shipped": True, "average": True, "own": False}
    assert "Top three: none\n" in run_script("grade.py", "class/average.csv", "--labels", "labels.xml")[0]


@pytest.mark.parametrize("name", ["grades.csv", "grades.html", "grades-gradebook.csv"])
def test_existing_user_file_is_not_overwritten(run_failing_script, faces, label_options, name):
    Path("ann.csv").write_bytes(make_csv(faces.points + 3))
    Path("roster.csv").write_text(CANVAS_ROSTER, "utf-8")
    Path(name).write_text("my marks")
    assert "would be lost" in run_failing_script("grade.py", "ann.csv", *label_options, "--roster", "roster.csv")
    assert Path(name).read_text() == "my marks"
