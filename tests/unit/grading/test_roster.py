from pathlib import Path

import pytest

from utils.errors import UserError
from utils.grading.gradebook import Assignment, resolve_assignment
from utils.grading.roster import read_roster
from utils.grading.students import Student

EXPECTED_STUDENT = Student("José Núñez", sid="0031", logins=("jn@uni.edu",))
CANVAS_ROSTER = """Student;ID;SIS User ID;SIS Login ID;Section;Project 5 (42);Quiz (7);Quiz (8);Current Score
    Points Possible;;;;;20,00;10,00;10,00;(read only)
Doe, Jane;11;31;jane;A;;;;90
"""


def parse_roster(text, encoding="utf-8"):
    Path("roster.csv").write_text(text, encoding)
    return read_roster(Path("roster.csv"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "Name,SID,Email\nJosé Núñez,0031,jn@uni.edu\n",
        "CS 194, Fall 2026\n\nName\tSID\tEmail\r\nJosé Núñez\t0031\tjn@uni.edu\r\n",
        "Student Name;Student Number;E-mail\nJosé Núñez;0031;jn@uni.edu\n;;\n",
        "Name,SID,Email,email\nJosé Núñez,0031,,jn@uni.edu\n",
        "first_name,last_name,student_id,email_address\nJosé,Núñez,0031,jn@uni.edu\n",
        "Name,SID,Email,Role\nJosé Núñez,0031,jn@uni.edu,Waitlist Student\nTom,,t@uni.edu,TA\nAl,,,Student Assistant\n",
        "Name,SID,Email\nJosé Núñez,0031,jn@uni.edu\nName,SID,Email\nJosé Núñez,0031,jn@uni.edu\n",
    ],
    ids=["plain", "title", "long headers", "repeated header", "snake case", "roles", "two sections"],
)
def test_roster_variants_parse_to_equal_students(text, encoding):
    assert list(parse_roster(text, encoding).rows) == [EXPECTED_STUDENT]


@pytest.mark.parametrize("sid", ["3031000", "003031000", "3031000.0", "3,031,000", "3.031.000", "3 031 000"])
def test_number_format_of_student_number_is_ignored(sid):
    roster = parse_roster(f"Name;SID\nAnn Alt;{sid}\nBo Berg;3031\n")
    assert [student.name for student in roster.find_by_text("3031000")] == ["Ann Alt"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "no students"),
        ("a,b\n1,2\n", "no students"),
        ("Name,SID\nDoe, Jane,31\n", "more cells than the header"),
        ('Name,SID\n"Doe, Jane,31\nLee,32\n', "Fix the quotes"),
    ],
)
def test_invalid_roster_error_reports_cause(text, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_roster(text)


@pytest.mark.parametrize(
    ("name", "points", "expected_assignment"),
    [
        ("Project 5 (42)", None, Assignment("Project 5 (42)", 20, is_new=False)),
        ("project 5", 20, Assignment("Project 5 (42)", 20, is_new=False)),
        ("Project 6", None, Assignment("Project 6", 100, is_new=True)),
        ("Project 6", 15, Assignment("Project 6", 15, is_new=True)),
    ],
)
def test_assignment_uses_roster_column_and_max_points(name, points, expected_assignment):
    assert resolve_assignment(parse_roster(CANVAS_ROSTER), name, points) == expected_assignment


@pytest.mark.parametrize(
    ("name", "points", "expected_message"),
    [("Project 5", 100, "has 20 Points Possible"), ("Quiz", None, "matches"), ("Current Score", None, "read only")],
)
def test_conflicting_assignment_is_rejected(name, points, expected_message):
    with pytest.raises(UserError, match=expected_message):
        resolve_assignment(parse_roster(CANVAS_ROSTER), name, points)


@pytest.mark.parametrize(
    "text",
    [
        "Student Name,Student #,Email ID\nJosé Núñez,0031,jn@uni.edu\n",
        "Class list\nStudentName,StudentID,EmailAddress\nJosé Núñez,0031,jn@uni.edu\n",
        "Name,Surname,Student ID Number,Campus Email,Role\nJosé,Núñez,0031,jn@uni.edu,Wait Listed\n",
        "Name,Last Name,SID,Email\nJosé Núñez,Núñez,0031,jn@uni.edu\n",
    ],
)
def test_header_aliases_parse_to_equal_students(text):
    assert list(parse_roster(text).rows) == [EXPECTED_STUDENT]
