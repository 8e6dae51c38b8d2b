"""Students, as Canvas identifies them in file names and Gradescope in a metadata file."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError

GRADESCOPE_METADATA_FILE = "submission_metadata.yml"
# doejane_LATE_1234_567890_submission.csv: the student's or group's name, the user id, the file id, the original name.
CANVAS_PATTERN = re.compile(
    r"(?P<name>.+?)(?P<late>[_-]late)?_(?P<user_id>\d+)_(?:(?P<file_id>\d{3,})_.+\..+|text\.html|link\.html)", re.I
)
ANONYMOUS_CANVAS_PATTERN = re.compile(
    r"(?P<late>late_)?anon_(?P<user_id>[a-z\d]+)_(?:(?P<file_id>\d{3,})_.+\..+|text\.html|link\.html)", re.I
)
MONTH_DAY_REGEX = r"(0[1-9]|1[0-2])([0-2]\d|3[01])"
# USERID_FILEID that is more likely a date: 2026_1101, 20261101_001, 261101_093000, 01112026_1530, 11_2026, or
# 1101_0930, since no id has a leading zero.
DATE_PATTERN = re.compile(
    rf"20\d\d_{MONTH_DAY_REGEX}|20[23]\d{MONTH_DAY_REGEX}_\d+|\d{{1,4}}_20[23]\d"
    rf"|([23]\d{MONTH_DAY_REGEX}|\d{{4}}20[23]\d)_[0-2]\d[0-5]\d([0-5]\d)?|\d{{4}}_0\d[0-5]\d([0-5]\d)?"
)


@dataclass(frozen=True, order=True)
class Student:
    name: str
    canvas_ids: tuple[str, ...] = ()  # the user id, and the id for anonymous grading
    sid: str = ""  # the university's student number
    logins: tuple[str, ...] = ()  # email addresses and user names
    group: str = ""

    @property
    def label(self) -> str:
        """The name, with an identifier to distinguish students of the same name."""
        identifier = self.logins[0] if self.logins else self.sid
        return self.name if identifier in ("", self.name) else f"{self.name} {identifier}"


class CanvasUpload(NamedTuple):
    student: Student
    file_id: int  # increases with upload time; 0 for a text or link submission
    is_late: bool
    is_anonymous: bool
    resembles_date: bool


def parse_canvas_name(file_name: str) -> CanvasUpload | None:
    if match := ANONYMOUS_CANVAS_PATTERN.fullmatch(file_name):
        name = f"anon_{match['user_id']}"
    elif match := CANVAS_PATTERN.fullmatch(file_name):
        name = match["name"]
    else:
        return None
    resembles_date = bool(DATE_PATTERN.fullmatch(f"{match['user_id']}_{match['file_id']}"))
    student = Student(name, canvas_ids=(match["user_id"],))
    return CanvasUpload(
        student, int(match["file_id"] or 0), bool(match["late"]), match.re is ANONYMOUS_CANVAS_PATTERN, resembles_date
    )


def parse_gradescope_metadata(path: Path, content: bytes) -> dict[Path, tuple[Student, ...]]:
    """Return the submitters of each directory in the parent directory of `path`, the metadata file."""
    import yaml

    def make_student(submitter: dict[str, str]) -> Student:
        email = submitter.get(":email")
        return Student(
            submitter[":name"].strip(), sid=submitter.get(":sid", "").strip(), logins=(email.strip(),) if email else ()
        )

    try:
        metadata = yaml.load(content, yaml.CBaseLoader)  # loads strings only, which preserves leading zeros
        return {
            path.parent / directory: tuple(map(make_student, submission[":submitters"]))
            for directory, submission in metadata.items()
        }
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(f"{path}: invalid Gradescope metadata. Export the submissions again.") from None
