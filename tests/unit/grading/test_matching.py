import random
from pathlib import Path

import numpy as np
import pytest

from utils.formats.submission import make_sequential_ids, write_submission
from utils.grading.gradebook import Assignment, build_gradebook
from utils.grading.grader import grade_submissions
from utils.grading.ground_truth import GroundTruth
from utils.grading.matching import assign_students
from utils.grading.roster import Roster, read_roster
from utils.grading.students import Student
from utils.grading.submissions import Submission, list_submission_files
from utils.grading.versions import select_submissions

CLASS_DIRECTORY = Path("class")


def make_roster(students):
    return Roster([], {student: [] for student in students}, [], is_canvas=False)


def match_files(names, students=None, submitters_by_directory=None):
    submissions = [Submission(CLASS_DIRECTORY / name, CLASS_DIRECTORY) for name in names]
    assign_students(submissions, make_roster(students) if students else None, submitters_by_directory or {})
    return submissions


def get_student_names(students):
    return [student.name for student in students]


STUDENTS = [
    Student("Ann Alt", ("11",), "3031234", ("a@uni.edu",), group="Team 1"),
    Student("Bo Berg", ("12",), "0042", ("a.b@uni.edu",), group="Team 1"),
    Student("Cy Chen", ("2026",), "", ("a_b",)),
    Student("Di Diaz", ("Zx9Qp",), "", ("ab",)),
]


@pytest.mark.parametrize(
    ("path", "expected_names"),
    [
        ("a.csv", ["Ann Alt"]),
        ("A_v2.csv.gz", ["Ann Alt"]),
        ("a (1).csv", ["Ann Alt"]),
        ("a.b/submission.csv", ["Bo Berg"]),
        ("a.b.zip/code/out/predictions.csv", ["Bo Berg"]),
        ("a.b@uni.edu.csv", ["Bo Berg"]),
        ("42.csv", ["Bo Berg"]),
        ("a_b_v2.csv", ["Cy Chen"]),
        ("ab.csv", ["Di Diaz"]),
        ("3031234_resnet.csv", ["Ann Alt"]),
        ("Alt, Ann - final.csv", ["Ann Alt"]),
        ("a_2026_1101_final.csv", ["Ann Alt"]),
        ("a_20261101_093000_submission.csv", ["Ann Alt"]),
        ("a/model_20261101_001_x.csv", ["Ann Alt"]),
        ("a/model_01112026_1530_x.csv", ["Ann Alt"]),
        ("a/model_1101_0930_x.csv", ["Ann Alt"]),
        ("a/ab_resnet.csv", ["Ann Alt"]),
        ("a_resnet/a.csv", ["Ann Alt"]),
        ("a/resnet_12_224_best.csv", ["Ann Alt"]),
        ("Section 2/a.csv", ["Ann Alt"]),
        ("a/model_11_2026_x.csv", ["Ann Alt"]),
        ("chency_2026_1101_x.csv", ["Cy Chen"]),
        ("bergbo_12_5001_a.csv", ["Bo Berg"]),
        ("bergbo_12_5001_x.zip/altann_11_5002_x.csv", ["Bo Berg"]),
        ("team1_12_5001_x.csv", ["Ann Alt", "Bo Berg"]),
        ("unlistedgroup_12_5001_x.csv", ["Bo Berg"]),
        ("LATE_anon_Zx9Qp_5001_x.csv", ["Di Diaz"]),
        ("anon_12_5001_x.csv", ["Bo Berg"]),
    ],
)
def test_unambiguous_path_is_assigned_to_students(path, expected_names):
    (submission,) = match_files([path], STUDENTS)
    assert get_student_names(submission.students) == expected_names
    assert not submission.candidates


@pytest.mark.parametrize(
    ("path", "expected_names"),
    [
        ("a_c.csv", ["Ann Alt"]),
        ("a.c/submission.csv", ["Ann Alt"]),
        ("a-2.csv", ["Ann Alt"]),
        ("zoe/a.csv", ["Ann Alt"]),
        ("zoe.zip/a.csv", ["Ann Alt"]),
        ("3039999/a.csv", ["Ann Alt"]),
        ("a.c/ab.csv", ["Ann Alt", "Di Diaz"]),
        ("3031234_00042.csv", ["Ann Alt", "Bo Berg"]),
        ("a/ab.csv", ["Ann Alt", "Di Diaz"]),
        ("a.zip/bergbo_12_5001_x.csv", ["Ann Alt", "Bo Berg"]),
        ("altann_12_5001_x.csv", ["Ann Alt", "Bo Berg"]),
        ("altann_99_5001_x.csv", ["Ann Alt"]),
    ],
)
def test_ambiguous_path_has_only_candidates(path, expected_names):
    (submission,) = match_files([path], STUDENTS)
    assert not submission.students
    assert get_student_names(submission.candidates) == expected_names


@pytest.mark.parametrize(
    "names",
    [
        ["resnet_12_224_best.csv"],
        ["resnet_12_224_best.csv", "altann_11_5001_x.csv"],
        ["resnet_12_1024_best.csv", "a.csv"],
    ],
)
def test_model_name_with_numbers_is_not_matched_to_a_canvas_id(names):
    assert match_files(names, STUDENTS)[0].students == ()


def test_directory_shared_by_multiple_students_is_not_ambiguous():
    submissions = match_files(["tuesday/a.csv", "tuesday/ab/out.csv"], STUDENTS)
    assert [get_student_names(submission.students) for submission in submissions] == [["Ann Alt"], ["Di Diaz"]]


def test_dated_name_is_not_a_canvas_upload_without_a_roster():
    dated_submission, canvas_submission = match_files(["run_2026_1101_final.csv", "doejane_LATE_1234_567890_final.csv"])
    assert dated_submission.students == ()
    assert get_student_names(canvas_submission.students) == ["doejane"]


def test_two_canvas_users_with_the_name_of_one_student_are_ambiguous():
    submissions = match_files(["doejane_11_5001_x.csv", "doejane_12_5002_x.csv"], [Student("Jane Doe", sid="31")])
    assert [get_student_names(submission.candidates) for submission in submissions] == [["Jane Doe"], ["Jane Doe"]]
    assert [submission.students for submission in submissions] == [(), ()]


def test_gradescope_submitter_with_conflicting_number_and_email_is_ambiguous():
    submitters_by_directory = {CLASS_DIRECTORY / "submission_1": (Student("Ann Alt", sid="42", logins=("a@uni.edu",)),)}
    (submission,) = match_files(["submission_1/x.csv"], STUDENTS, submitters_by_directory)
    assert not submission.students
    assert get_student_names(submission.candidates) == ["Ann Alt", "Bo Berg"]


def test_group_column_of_canvas_group_export_is_read():
    Path("groups.csv").write_text("name,canvas_user_id,group_name\nAnn Alt,11,Red Team\nBo Berg,12,Red Team\nCy,13,\n")
    (submission,) = match_files(["redteam_11_5001_x.csv"], list(read_roster(Path("groups.csv")).rows))
    assert get_student_names(submission.students) == ["Ann Alt", "Bo Berg"]


@pytest.mark.parametrize(
    ("older_path", "newer_path"),
    [
        ("a_v9.csv", "a_v10.csv"),
        ("a/resnet50_v1.csv", "a/resnet18_v2.csv"),
        ("a/run9/out.csv", "a/run10/out.csv"),
        ("a/submission_old.csv", "a/submission.csv"),
        ("a/submissionBackup2.csv", "a/submission.csv"),
        ("a/old/submission.csv", "a/out.csv"),
        ("a/sample_submission.csv", "a/out.csv"),
        ("a/validation.csv", "a/submission.csv"),
        ("a/submission.csv", "a/submission (1).csv"),
        ("a_v3.csv", "a_final.csv"),
        ("a_2026-09-30.csv", "a_2026-10-01.csv"),
        ("a_20260930.csv", "a_2026-10-01.csv"),
        ("a_12-30-2026.csv", "a_01-02-2027.csv"),
        ("a_30.09.2026.csv", "a_01.10.2026.csv"),
        ("a_05-10-2026.csv", "a_01-11-2026.csv"),
        ("a_10-05-2026.csv", "a_11-01-2026.csv"),
        ("tmp/a/submission_old_2.csv", "tmp/a/submission.csv"),
        ("final_project/a_v3.csv", "final_project/a_final.csv"),
        ("a/submission_test.csv", "a/submission.csv"),
        ("a/runs/3/submission.csv", "a/submission.csv"),
        ("altann_11_999999_submission.csv", "altann_11_1000001_submission.csv"),
        ("altann_11_5001_submission.csv", "altann_11_5002_second_try.csv"),
        ("altann_11_999999_submission.csv", "altann_LATE_11_1000001_out.csv"),
    ],
)
def test_newer_file_is_selected(older_path, newer_path):
    for names in ([older_path, newer_path], [newer_path, older_path]):
        submissions = match_files(names, STUDENTS)
        assert select_submissions(submissions)[STUDENTS[0]].path == CLASS_DIRECTORY / newer_path
        assert [submission.is_ranked for submission in submissions] == [name == newer_path for name in names]


def generate_class(generator):
    """Return enrolled students, and the author of each file name. Logins overlap, and some authors are not enrolled."""
    logins = set()
    while len(logins) < 9:
        parts = generator.choices(["a", "b", "ab", "li", "1", "2"], k=generator.randint(0, 2))
        logins.add(
            generator.choice(["a", "b", "ab"]) + "".join(generator.choice(["", *"._-"]) + part for part in parts)
        )
    canvas_ids = generator.sample([11, 12, 111, 1101, 2026, 2027, 4242, 99999, 20261101], len(logins))
    authors = []
    for index, (login, canvas_id) in enumerate(zip(sorted(logins), canvas_ids, strict=True)):
        name = f"{generator.choice(['Jane', 'José', 'Wei'])} {generator.choice(['Doe', 'Lee'])}"
        authors.append(
            Student(name, (str(canvas_id),), f"30312{index:02}", (generator.choice([login, f"{login}@u.edu"]),))
        )

    authors_by_name = {}
    for author in generator.choices(authors, k=14):
        login = author.logins[0].partition("@")[0]
        prefix = generator.choice([login, login.upper(), author.sid])
        suffix = generator.choice(["", "_v9", "_v10", "_old", "-final", " (1)", "_2026_1101_x", "_11_2026_final"])
        canvas_name = "".join(reversed(author.name.lower().split())) + generator.choice(["", "_LATE"])
        name = generator.choice([
            f"{prefix}{suffix}.csv",
            f"{prefix}/submission{suffix}.csv",
            f"{prefix}/{generator.choice(sorted(logins))}_resnet.csv",
            f"{prefix}/resnet_{generator.choice(canvas_ids[:3])}_224_best.csv",
            f"{canvas_name}_{author.canvas_ids[0]}_{generator.randint(999_990, 1_000_010)}_{login}.csv",
        ])  # fmt: skip
        authors_by_name[name] = author
    return generator.sample(authors, 6), authors_by_name


def test_file_is_assigned_only_to_its_author():
    assigned_count = 0
    enrolled_file_count = 0
    for seed in range(500):
        students, authors_by_name = generate_class(random.Random(seed))
        for submission, author in zip(match_files(authors_by_name, students), authors_by_name.values(), strict=True):
            assigned_students = set(submission.students).intersection(students)
            assert assigned_students <= {author}, (seed, submission.path)
            assigned_count += len(assigned_students)
            enrolled_file_count += author in students
    assert assigned_count > 0.8 * enrolled_file_count  # assigning no file would satisfy the assertion above


@pytest.mark.parametrize("seed", range(20))
def test_marks_are_independent_of_file_order(seed):
    generator = random.Random(seed)
    students, authors_by_name = generate_class(generator)
    ground_truth = GroundTruth(make_sequential_ids(1), np.zeros((1, 1, 1)), baseline_mae=20)
    for name in authors_by_name:
        write_submission(CLASS_DIRECTORY / name, np.array([generator.uniform(3, 25)]))
    roster = make_roster(students)
    file_entries = list(list_submission_files([CLASS_DIRECTORY], []).items())

    def compute_marks():
        grades = grade_submissions(dict(generator.sample(file_entries, len(file_entries))), ground_truth, roster)
        return build_gradebook(grades, roster, Assignment("Project", 100, is_new=True), None).marks

    expected_marks = compute_marks()
    assert expected_marks
    assert [compute_marks() for _ in range(3)] == [expected_marks] * 3
