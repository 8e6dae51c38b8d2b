"""Select the most recent of a student's files, from their paths."""

import re
from collections import defaultdict
from datetime import date, timedelta

from .students import Student
from .submissions import Submission, make_printable

OUTDATED_WORDS = {
    "archive", "backup", "backups", "bak", "baseline", "broken", "draft", "old", "older", "orig", "original",
    "outdated", "prev", "previous", "sample", "temp", "tmp", "try", "wrong",
}  # fmt: skip
CURRENT_WORDS = {"corrected", "final", "fixed", "latest", "new", "updated"}
YEAR_FIRST_DATE_PATTERN = re.compile(r"(?<!\d)(20\d\d)[-_.]?([01]\d)[-_.]?([0-3]\d)")
YEAR_LAST_DATE_PATTERN = re.compile(r"(?<!\d)(\d\d?)([-_.])(\d\d?)\2(20\d\d)(?!\d)")
REPEATED_TRY_PATTERN = re.compile(r"(second|third|2nd|3rd|last|final)[-_ ]?try|try(?=[-_ ]?\d)", re.IGNORECASE)


def split_words(name: str) -> list[str]:
    """Return the lower-case words of `name`, which may be in camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def select_submissions(submissions: list[Submission]) -> dict[Student, Submission]:
    """Return the selected submission of each student, and set `is_ranked` to False on superseded submissions.

    The selection ignores the scores, since selecting the best file would reward tuning on the test set.
    """
    submissions_by_student = defaultdict(list)
    for submission in submissions:
        for student in submission.students:
            submissions_by_student[student].append(submission)
    selected_submissions = {
        student: _select_latest_submission(versions) for student, versions in submissions_by_student.items()
    }
    for submission in submissions:
        replacements = [selected_submissions[student] for student in submission.students]
        if replacements and submission not in replacements:
            submission.is_ranked = False
            replacement_name = make_printable(replacements[0].path.name)
            submission.notes.append(f"not ranked, since {replacement_name} is selected for this student.")
    return selected_submissions


def _select_latest_submission(submissions: list[Submission]) -> Submission:
    relative_paths = ["/".join(path.name for path in submission.get_named_paths()) for submission in submissions]
    priorities = dict(zip(submissions, map(_get_priority, submissions, _normalize_dates(relative_paths)), strict=True))
    return max(submissions, key=priorities.__getitem__)


def _normalize_dates(names: list[str]) -> list[str]:
    """Return `names` with their dates as YYYY-MM-DD.

    01-10-2026 is read in the order, day first or month first, that gives the shorter time span over all `names`.
    """
    date_fields = [match.group(4, 1, 3) for name in names for match in YEAR_LAST_DATE_PATTERN.finditer(name)]

    def compute_time_span(is_day_first: bool) -> timedelta:
        step = -1 if is_day_first else 1
        try:
            dates = [date(int(year), *map(int, pair[::step])) for year, *pair in date_fields]
        except ValueError:
            return timedelta.max
        return max(dates, default=date.min) - min(dates, default=date.min)

    date_template = r"\4-\3-\1" if min(False, True, key=compute_time_span) else r"\4-\1-\3"
    return [YEAR_FIRST_DATE_PATTERN.sub(r"\1-\2-\3", YEAR_LAST_DATE_PATTERN.sub(date_template, name)) for name in names]


def _get_priority(submission: Submission, relative_path: str) -> tuple:
    """Return a sort key under which a student's most recent valid file is last."""
    # Words are counted, so that one in a shared directory (old_class/) or in the login does not mask a second one.
    words = split_words(REPEATED_TRY_PATTERN.sub(r"\1", relative_path))  # second_try is a version, unlike try alone
    return (
        submission.scores is not None,
        -sum(word in OUTDATED_WORDS for word in words),
        submission.upload.file_id if submission.upload else 0,
        sum(word in CURRENT_WORDS for word in words),
        [int(number) for number in re.findall(r"(?<![a-z])v(?:ersion)?[-_ ]?(\d+)", relative_path.lower())],
        "submission" in submission.path.name.lower(),
        -relative_path.count("/"),
        [int(number) for number in re.findall(r"\d+", relative_path)],
        -len(relative_path),
        submission.path,
    )
