"""Marks, and the CSV that imports them into the gradebook."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError, warn
from ..io.tables import escape_formula_text, write_rows
from .grader import Grades
from .roster import POINTS_POSSIBLE, Roster, normalize_header
from .students import Student
from .submissions import make_printable

PASS_FRACTION = 0.75  # the fraction of max_points for an MAE just below the baseline's
DEFAULT_POINTS = 100.0
# Canvas identifies a student by these columns, in this order.
CANVAS_COLUMNS = [
    "Student", "LastName", "FirstName", "ID", "SIS User ID", "SIS Login ID", "Integration ID", "Root Account",
    "Section",
]  # fmt: skip
ASSIGNMENT_ID_PATTERN = re.compile(r" \(\d+\)$")  # as in "Project 5 (4242)"
POINTS_PATTERN = re.compile(r"\d+([.,]\d\d?)?")  # rejects 1,000, whose comma is ambiguous


class Assignment(NamedTuple):
    column_name: str
    max_points: float
    is_new: bool  # True if column_name is not in the roster


@dataclass(frozen=True)
class Gradebook:
    roster: Roster
    assignment: Assignment
    marks: dict[Student, float]  # no entry for a student without a scored file
    unmatched: dict[str, list[str]]  # students without a file and files without a student, by heading

    def describe(self) -> str:
        column_name, max_points, is_new = self.assignment
        hint = " (for an existing column, pass --assignment)" if is_new and self.roster.is_canvas else ""
        return (
            f"marks for {len(self.marks)} of {len(self.roster.rows)} students, out of {max_points:g}, "
            f"in the {'new ' if is_new else ''}column {column_name!r}{hint}"
        )


def resolve_assignment(roster: Roster, name: str, points: float | None) -> Assignment:
    """Return the roster's column `name`, with or without Canvas's id, and its max_points; else a new assignment."""
    column_indices = [
        index
        for index, column_name in enumerate(roster.header)
        if normalize_header(name) in map(normalize_header, (column_name, ASSIGNMENT_ID_PATTERN.sub("", column_name)))
    ]
    if not column_indices:
        return Assignment(name, points or DEFAULT_POINTS, is_new=True)
    if len(column_indices) > 1:
        column_names = " and ".join(repr(roster.header[index]) for index in column_indices)
        raise UserError(f"--assignment {name!r} matches the roster's columns {column_names}. Pass one of those names.")

    column_name = roster.header[column_indices[0]]
    points_cell = roster.points_row[column_indices[0]]
    roster_points = float(points_cell.replace(",", ".")) if POINTS_PATTERN.fullmatch(points_cell) else None
    if roster.is_canvas and not (roster_points or points):
        raise UserError(f"The roster's column {column_name!r} has {POINTS_POSSIBLE} {points_cell!r}. Pass --points.")
    if points and roster_points and points != roster_points:
        raise UserError(
            f"--points is {points:g}, but the roster's column {column_name!r} has {roster_points:g} {POINTS_POSSIBLE}, "
            "which an import does not change. Omit --points, or change the assignment in Canvas."
        )
    return Assignment(column_name, roster_points or points or DEFAULT_POINTS, is_new=False)


def build_gradebook(grades: Grades, roster: Roster, assignment: Assignment, full_marks_mae: float | None) -> Gradebook:
    """Interpolate marks from PASS_FRACTION at the baseline MAE to 100% at `full_marks_mae` (default: lowest MAE)."""
    submissions_by_student = {
        student: submission
        for student in roster.rows
        if (submission := grades.selected_submissions.get(student)) and submission.scores
    }
    if submissions_by_student and full_marks_mae is None:
        best_submission = min(submissions_by_student.values(), key=lambda submission: submission.get_scores().final)
        full_marks_mae = best_submission.get_scores().final
        if best_submission.flags:
            warn(f"--full-marks defaults to the MAE of {best_submission.name}, which is flagged. Pass a different MAE.")

    marks = {}
    baseline_mae = grades.ground_truth.baseline_mae
    for student, submission in submissions_by_student.items():
        marks[student] = 0.0
        if grades.ground_truth.outperforms_baseline(submission.scores):
            assert full_marks_mae is not None
            mae = submission.get_scores().final
            improvement_fraction = (baseline_mae - mae) / (baseline_mae - full_marks_mae) if mae > full_marks_mae else 1
            marks[student] = round(
                assignment.max_points * (PASS_FRACTION + (1 - PASS_FRACTION) * improvement_fraction), 2
            )
    return Gradebook(roster, assignment, marks, _list_unmatched_names(grades, roster))


def _list_unmatched_names(grades: Grades, roster: Roster) -> dict[str, list[str]]:
    missing_student_labels = [
        make_printable(student.label) for student in roster.rows if student not in grades.selected_submissions
    ]
    ambiguous_names = []
    unlisted_names = []
    for submission in grades.submissions:
        if submission.candidates:
            ambiguous_names.append(submission.name)
        elif not submission.students or not roster.rows.keys() >= set(submission.students):
            unlisted_names.append(submission.name)
    names_by_heading = {
        "Missing: on the roster, with no file": missing_student_labels,
        "Ambiguous: rename each after its student": ambiguous_names,
        "Not on the roster": unlisted_names,
    }
    return {heading: names for heading, names in names_by_heading.items() if names}


def write_gradebook(path: Path, gradebook: Gradebook) -> None:
    """Write a row for each student in `gradebook.marks` only, since importing an empty cell erases a grade."""
    roster = gradebook.roster
    rows: list[list[object]] = []
    if roster.is_canvas:
        column_names = [normalize_header(name) for name in roster.header]
        indices_by_column = {
            name: column_names.index(name.lower()) for name in CANVAS_COLUMNS if name.lower() in column_names
        }
        header = list(indices_by_column)
        cells_by_student = {
            student: [roster.rows[student][index] for index in indices_by_column.values()]
            for student in gradebook.marks
        }
        rows.append([POINTS_POSSIBLE, *[""] * (len(header) - 1), float(gradebook.assignment.max_points)])
    else:
        header = ["Name", "SID", "Email"]
        cells_by_student = {
            student: [student.name, student.sid, "".join(student.logins[:1])] for student in gradebook.marks
        }
    rows += [[*map(escape_formula_text, cells_by_student[student]), mark] for student, mark in gradebook.marks.items()]
    write_rows(path, [*header, escape_formula_text(gradebook.assignment.column_name)], rows)
