"""Submissions, read from files, directories and archives. Each has either points and scores, or an error."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..formats.submission import NotASubmissionError, parse_submission
from ..geometry import FloatArray
from ..io.archives import ArchiveMember, is_zip, list_archive_members
from ..io.files import list_files_recursively
from ..io.tables import escape_formula_path
from ..parallel import map_parallel
from .ground_truth import GroundTruth, Scores
from .students import GRADESCOPE_METADATA_FILE, CanvasUpload, Student, parse_canvas_name, parse_gradescope_metadata

NO_CSV_ERROR = "it contains no CSV. Submit a .csv, .csv.gz or .zip file."
MAX_NUMPY_FILE_COUNT = 8  # for a larger class, importing pandas saves time
MAX_COORDINATE_PX = 1e6  # the stored points are clipped to this, so that their squares fit float32


@dataclass(eq=False)
class Submission:
    path: Path
    input_path: Path  # the command-line argument that is, or contains, `path`
    points: FloatArray | None = None  # shaped like GroundTruth.points; None if Kaggle would reject the file
    scores: Scores | None = None
    error: str | None = None  # the parse error, or the diagnosed cause of a high MAE
    is_csv: bool = True
    is_attachment: bool = False  # True for a file that is not intended as a submission, such as code or a log

    students: tuple[Student, ...] = ()  # the unambiguously matched students
    candidates: tuple[Student, ...] = ()  # the students of an ambiguous match
    upload: CanvasUpload | None = None
    is_ranked: bool = True  # False if a different file is selected for all of `students`
    notes: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # the reasons for staff to review the file
    is_shipped_output: bool = False

    @property
    def name(self) -> str:
        """The path, escaped for a spreadsheet and a terminal."""
        return escape_formula_path(make_printable(self.path.as_posix()))

    def get_points(self) -> FloatArray:
        assert self.points is not None
        return self.points

    def get_scores(self) -> Scores:
        assert self.scores is not None
        return self.scores

    def get_named_paths(self) -> list[Path]:
        """Return the paths whose names may identify a student: from `input_path`, or a CSV's directory, to `path`."""
        if self.path == self.input_path and not is_zip(self.path):
            return [self.path.parent, self.path]
        paths = [*reversed(self.path.parents), self.path]
        return paths[paths.index(self.input_path) :]


def make_printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def list_submission_files(input_paths: list[Path], excluded_paths: list[Path]) -> dict[Path, Path]:
    """Return each file in `input_paths` once, with its input path. `excluded_paths` are skipped inside directories."""
    resolved_excluded_paths = {path.resolve() for path in excluded_paths}
    entries_by_resolved_path: dict[Path, tuple[Path, Path]] = {}
    for input_path in sorted(input_paths):
        paths = [input_path]
        if input_path.is_dir():
            paths = [
                path for path in list_files_recursively(input_path) if path.resolve() not in resolved_excluded_paths
            ]
            if not any(_is_csv(path) or is_zip(path) for path in paths):
                raise UserError(f"{input_path}: this directory has no .csv, .csv.gz or .zip file. Check the path.")
        for path in paths:
            entries_by_resolved_path.setdefault(path.resolve(), (path, input_path))
    return dict(entries_by_resolved_path.values())


def _is_csv(path: Path) -> bool:
    """Return True for .csv, .csv.gz and .csv-1.gz, which is Canvas's suffix for a second upload."""
    name = path.name.lower()
    return name.endswith(".csv") or (name.endswith(".gz") and ".csv" in name)


def read_submissions(
    input_paths_by_file: dict[Path, Path], ground_truth: GroundTruth
) -> tuple[list[Submission], dict[Path, tuple[Student, ...]]]:
    """Return a submission for each file and archive member, and Gradescope's submitters by directory.

    A file that is itself an input path is read regardless of its suffix.
    """
    metadata_members = []

    def should_read_file(path: Path) -> bool:
        return _is_csv(path) or input_paths_by_file.get(path) == path or path.name == GRADESCOPE_METADATA_FILE

    def iterate_members() -> Iterator[tuple[ArchiveMember, Path]]:
        for path, input_path in input_paths_by_file.items():
            for member in list_archive_members(path, should_read_file):
                if member.path.name != GRADESCOPE_METADATA_FILE:
                    yield member, input_path
                elif member.content:
                    metadata_members.append((member.path, member.content))

    def parse_member(indexed_member: tuple[int, tuple[ArchiveMember, Path]]) -> Submission:
        index, (member, input_path) = indexed_member
        return _parse_member(member, input_path, ground_truth, use_pandas=index >= MAX_NUMPY_FILE_COUNT)

    submissions = list(map_parallel(parse_member, enumerate(iterate_members())))
    submitters_by_directory: dict[Path, tuple[Student, ...]] = {}
    for path, content in sorted(metadata_members, key=lambda member: len(member[0].parts)):
        is_from_student = any(
            parent in submitters_by_directory or _is_canvas_upload(parent, input_paths_by_file)
            for parent in path.parents
        )
        if not is_from_student:
            submitters_by_directory |= parse_gradescope_metadata(path, content)
    return submissions, submitters_by_directory


def _is_canvas_upload(path: Path, input_paths_by_file: dict[Path, Path]) -> bool:
    return input_paths_by_file.get(path) != path and parse_canvas_name(path.name) is not None


def _parse_member(member: ArchiveMember, input_path: Path, ground_truth: GroundTruth, use_pandas: bool) -> Submission:
    if member.error:
        return Submission(member.path, input_path, error=member.error)
    if member.content is None:
        return Submission(member.path, input_path, error=NO_CSV_ERROR, is_csv=False, is_attachment=True)
    try:
        values = parse_submission(member.content, member.path, ground_truth.ids, use_pandas)
    except UserError as error:
        message = str(error).removeprefix(str(member.path)).lstrip(":, ")
        return Submission(member.path, input_path, error=message, is_attachment=isinstance(error, NotASubmissionError))
    points = values.reshape(ground_truth.points.shape)
    stored_points = points.clip(-MAX_COORDINATE_PX, MAX_COORDINATE_PX).astype(np.float32)  # halves memory usage
    return Submission(member.path, input_path, stored_points, ground_truth.compute_scores(points))


def drop_attachments(submissions: list[Submission]) -> list[Submission]:
    """Drop attachments, except for a student or a student's zip that would otherwise have no row in the grades."""
    attempts = [submission for submission in submissions if not submission.is_attachment]
    attempt_counts = Counter(parent for submission in attempts for parent in submission.path.parents)
    class_paths = {parent for submission in submissions if submission.students for parent in submission.path.parents}
    groups: dict[tuple[Student, ...] | Path, list[Submission]] = defaultdict(list)
    for submission in submissions:
        zip_paths = [path for path in submission.path.parents if is_zip(path)]
        student_zip_paths = [path for path in zip_paths if attempt_counts[path] <= 1 and path not in class_paths]
        if submission.students:
            groups[submission.students].append(submission)
        elif student_zip_paths:
            groups[student_zip_paths[-1]].append(submission)
        elif submission.is_csv:
            groups[submission.path].append(submission)

    retained_submissions = []
    for group in groups.values():
        group_attempts = [submission for submission in group if not submission.is_attachment]
        retained_submissions += group_attempts or [submission for submission in group if submission.is_csv] or group[:1]
    return retained_submissions
