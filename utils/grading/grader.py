"""The grading of a class: read, match, flag and rank the submissions, then print and write the results."""

from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import UserError, warn
from ..io.tables import escape_formula_text, write_rows
from ..schemes import IBUG
from .ground_truth import GroundTruth, diagnose_submission_error
from .integrity import flag_duplicates, flag_label_leaks
from .matching import assign_students
from .roster import Roster
from .shipped_models import MODEL_NAMES, ShippedModels
from .students import Student
from .submissions import NO_CSV_ERROR, Submission, drop_attachments, make_printable, read_submissions
from .versions import select_submissions

COLUMNS = ["file", "mae", "nme", "rank", "beats_mean", "problem"]
MAX_EXTRA_CREDIT_RANK = 3


@dataclass(frozen=True)
class Grades:
    ground_truth: GroundTruth
    submissions: list[Submission]  # sorted by ascending MAE; unscored submissions are last
    ranks: dict[Submission, int]
    selected_submissions: dict[Student, Submission]  # these determine the marks
    shipped_maes: dict[str, float] | None  # estimated MAE by model name; empty for one file, None if not run

    @property
    def score_names(self) -> list[str]:
        return ["mae", "nme", *self.ground_truth.usage_masks]


def grade_submissions(
    input_paths_by_file: dict[Path, Path], ground_truth: GroundTruth, roster: Roster | None
) -> Grades:
    """Score, flag and rank the files in `input_paths_by_file`, which is the result of list_submission_files."""
    submissions, submitters_by_directory = read_submissions(input_paths_by_file, ground_truth)
    assign_students(submissions, roster, submitters_by_directory)
    submissions = sorted(drop_attachments(submissions), key=_get_sort_key)
    if not submissions:
        raise UserError(f"{next(iter(input_paths_by_file.values()))}: {NO_CSV_ERROR}")
    for submission in submissions:
        if submission.candidates:
            candidate_labels = " or ".join(student.label for student in submission.candidates)
            submission.notes.append(
                f"ambiguous: it may be from {candidate_labels}, and is not marked until it is renamed."
            )
    selected_submissions = select_submissions(submissions)

    scored_submissions = [submission for submission in submissions if submission.scores]
    for submission in scored_submissions:
        if not ground_truth.outperforms_baseline(submission.scores):
            submission.error = diagnose_submission_error(submission.get_points(), ground_truth)
    shipped_maes = None
    if scored_submissions:
        flag_duplicates(scored_submissions, ground_truth)
        flag_label_leaks(scored_submissions, ground_truth)
        shipped_maes = _compare_with_shipped_models(scored_submissions, ground_truth)
    ranks = _compute_ranks([submission for submission in scored_submissions if submission.is_ranked])
    return Grades(ground_truth, submissions, ranks, selected_submissions, shipped_maes)


def _get_sort_key(submission: Submission) -> tuple[float, Path]:
    return submission.scores.final if submission.scores else np.inf, submission.path


def _compare_with_shipped_models(submissions: list[Submission], ground_truth: GroundTruth) -> dict[str, float] | None:
    if ground_truth.scheme != IBUG or not ground_truth.faces:
        return None
    try:
        models = ShippedModels(ground_truth)
        estimated_maes = {name: models.estimate_mae(name) for name in MODEL_NAMES} if len(submissions) > 1 else {}
        for submission in submissions:
            models.flag_shipped_output(submission)
    except UserError as error:
        warn(f"The files were not compared with the shipped models' output: {error}")
        return None
    return estimated_maes


def _compute_ranks(submissions: list[Submission]) -> dict[Submission, int]:
    """Return the rank of each of `submissions`, which must be sorted by score. Ties get the minimum rank."""
    maes = [submission.get_scores().final for submission in submissions]
    return {submission: bisect_left(maes, mae) + 1 for submission, mae in zip(submissions, maes, strict=True)}


def get_diagnostics(submission: Submission) -> list[str]:
    return [make_printable(text) for text in (submission.error, *submission.notes) if text]


def format_students(submission: Submission) -> str:
    return make_printable(", ".join(student.name for student in submission.students))


def is_grades_file(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(",".join(COLUMNS).encode())


def _make_record(grades: Grades, submission: Submission) -> dict[str, object]:
    """Return a row of grades.csv, without the NaN scores."""
    scores = submission.scores._asdict() if submission.scores else {}
    return {name: score for name, score in scores.items() if not np.isnan(score)} | {
        "file": submission.name,
        "rank": grades.ranks.get(submission),
        "beats_mean": grades.ground_truth.outperforms_baseline(submission.scores),
        "problem": " ".join(get_diagnostics(submission) + submission.flags),
        "student": escape_formula_text(format_students(submission)),
        "late": bool(submission.upload and submission.upload.is_late),
    }


def write_grades(path: Path, grades: Grades) -> None:
    columns = [*COLUMNS, *grades.ground_truth.usage_masks]
    if any(submission.students or submission.candidates for submission in grades.submissions):
        columns += ["student", "late"]
    records = (_make_record(grades, submission) for submission in grades.submissions)
    write_rows(path, columns, (map(record.get, columns) for record in records))


def print_ranking(grades: Grades) -> None:
    name_width = max(len(submission.name) for submission in grades.submissions)
    baseline_mae = grades.ground_truth.baseline_mae
    score_headers = " ".join(f"{name.upper():>8}" for name in grades.score_names)
    baseline_header = "" if np.isnan(baseline_mae) else f"  beats the mean shape ({baseline_mae:.3f})"
    print(f"rank  {'file':<{name_width}}  {score_headers}{baseline_header}")
    for submission in grades.submissions:
        record = _make_record(grades, submission)
        result_text = "not scored:"
        if submission.scores:
            score_cells = " ".join(f"{record[name]:8.3f}" if name in record else " " * 8 for name in grades.score_names)
            baseline_cell = {True: "yes", False: "no ", None: ""}[
                grades.ground_truth.outperforms_baseline(submission.scores)
            ]
            result_text = f"{score_cells}  {baseline_cell} "
        print(f"{record['rank'] or '':>4}  {submission.name:<{name_width}}  {result_text} {record['problem']}".rstrip())

    non_shipped_ranks = _compute_ranks([submission for submission in grades.ranks if not submission.is_shipped_output])
    top_names = [submission.name for submission, rank in non_shipped_ranks.items() if rank <= MAX_EXTRA_CREDIT_RANK]
    print(f"Top three: {', '.join(top_names) or 'none'}")
