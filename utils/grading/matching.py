"""Match each file to its students. An uncertain match is reported as ambiguous, and is assigned to no student."""

import re
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

from ..io.archives import is_zip
from .roster import Roster
from .students import CanvasUpload, Student, parse_canvas_name
from .submissions import Submission
from .versions import CURRENT_WORDS, OUTDATED_WORDS, split_words

type SubmittersByDirectory = dict[Path, tuple[Student, ...]]

FILE_SUFFIX_PATTERN = re.compile(r"(\.(csv|txt|gz|zip))+$", re.IGNORECASE)
SEPARATOR_PATTERN = re.compile(r"[-_. (]|$")
GENERIC_WORDS = {"copy", "kaggle", "late", "output", "predictions", "results", "submission", "version"}
# Words that identify a directory name as generic, rather than a person's name.
DIRECTORY_WORDS = {"assignment", "class", "download", "export", "hw", "project", "section", "submissions", "uploads"}
# Suffixes that are allowed after a student's identifier. Any other suffix may be part of a different login.
VERSION_SUFFIX_PATTERN = re.compile(
    rf"([-_. ]+(({'|'.join(sorted(OUTDATED_WORDS | CURRENT_WORDS | GENERIC_WORDS))})([-_ ]?\d{{1,3}})?"
    r"|(v|hw|part|proj|project)\d+(\.\d+)*"
    r"|(20\d\d[-_.]?\d\d[-_.]?\d\d|(\d\d?[-_.]?){1,2}20\d\d)([-_ T]\d\d([-_.]?\d\d){1,2})?)"  # a date and a time
    r"|[-_. ]*\(\d+\))*",  # a browser's duplicate download counter
    re.IGNORECASE,
)
MIN_CANVAS_FILE_ID = 1000  # a smaller number is more likely an image size or an epoch count
STUDENT_NUMBER_PATTERN = re.compile(r"\d{5,}")  # assumed never to be a prefix of a login


def assign_students(
    submissions: list[Submission], roster: Roster | None, submitters_by_directory: SubmittersByDirectory
) -> None:
    """Set `students`, `candidates` and `upload` of each submission."""
    download_paths = _find_canvas_downloads(submissions)
    identity_results = [
        _find_identities(submission, roster, submitters_by_directory, download_paths) for submission in submissions
    ]
    matches_by_identity = _match_identities(
        {identity for identities, _ in identity_results for identity in identities}, roster
    )
    for submission, (identities, outer_names) in zip(submissions, identity_results, strict=True):
        certain_students, uncertain_students = _match_names(outer_names, roster) if roster else (set(), set())
        if identities:
            students = {student for identity in identities for student in matches_by_identity[identity][0]}
            candidates = {student for identity in identities for student in matches_by_identity[identity][1]}
            if roster and submission.upload:
                students, candidates = _apply_canvas_name(identities[0].name, students, candidates, roster)
            if not certain_students <= students:  # an enclosing directory or zip is named after a different student
                candidates |= certain_students | (students - set(identities))
                students = set()
        elif len(certain_students) == 1:
            students = certain_students
            candidates = set()
        else:
            students = set()
            candidates = certain_students or uncertain_students
        submission.students = tuple(sorted(students))
        submission.candidates = tuple(sorted(candidates))
    if roster:
        submissions_without_identity = [
            submission
            for submission, (identities, _) in zip(submissions, identity_results, strict=True)
            if not identities
        ]
        _reject_unlisted_directories(submissions_without_identity, roster)


def _get_submitted_paths(submission: Submission) -> list[Path]:
    """Return the named paths of `submission`, without the class's directory."""
    paths = submission.get_named_paths()
    return paths if is_zip(paths[0]) else paths[1:]


def _find_canvas_downloads(submissions: list[Submission]) -> set[Path]:
    """Return the directories and zips in which parse_canvas_name accepts more than half of the names."""
    paths = {path for submission in submissions for path in _get_submitted_paths(submission)}
    entry_counts = Counter(path.parent for path in paths)
    upload_counts = Counter(path.parent for path in paths if parse_canvas_name(path.name))
    return {parent for parent, count in upload_counts.items() if count > entry_counts[parent] / 2}


def _reject_unlisted_directories(submissions: list[Submission], roster: Roster) -> None:
    """Make bob/ann.csv ambiguous if bob is not on the roster, unless that directory also has other students' files."""
    students_by_directory: dict[Path, set[Student]] = defaultdict(set)
    for submission in submissions:
        for directory in submission.path.parents:
            students_by_directory[directory].update(submission.students)
    for submission in submissions:
        for path in _get_submitted_paths(submission):
            if not submission.students or any(_match_names([path.name], roster)):
                break
            words = set(split_words(FILE_SUFFIX_PATTERN.sub("", path.name)))
            is_generic = words <= DIRECTORY_WORDS | GENERIC_WORDS | CURRENT_WORDS | OUTDATED_WORDS
            if not (words and is_generic) and len(students_by_directory[path]) == 1:
                submission.candidates = submission.students
                submission.students = ()


def _find_identities(
    submission: Submission,
    roster: Roster | None,
    submitters_by_directory: SubmittersByDirectory,
    download_paths: set[Path],
) -> tuple[tuple[Student, ...], list[str]]:
    """Return the identities from Canvas or Gradescope, and the names in the path that precede them.

    The outermost identity is used, since the student controls the nested names.
    """
    paths = submission.get_named_paths()
    for index, (path, child_path) in enumerate(pairwise([*paths, Path()])):
        outer_names = [outer_path.name for outer_path in paths[:index]]
        if path in submitters_by_directory:
            return submitters_by_directory[path], outer_names
        is_download = path == submission.input_path and parse_canvas_name(child_path.name)  # such as cs_194_101_all.zip
        upload = parse_canvas_name(path.name)
        if upload and not is_download and _is_canvas_upload(upload, roster, path.parent in download_paths):
            submission.upload = upload
            return (upload.student,), outer_names
    return (), [path.name for path in paths]


def _is_canvas_upload(upload: CanvasUpload, roster: Roster | None, is_in_download: bool) -> bool:
    """Return False for other names with Canvas's pattern, such as run_2026_1101_x.csv and resnet_18_224_x.csv."""
    if roster is None:
        return not upload.resembles_date
    name = upload.student.name
    name_matches = roster.find_by_name(name)
    if upload.resembles_date:
        return any(upload.student.canvas_ids[0] in student.canvas_ids for student in name_matches)
    if upload.is_anonymous or name_matches or roster.find_group(name):
        return True
    # The name may be that of an unlisted group, or a different spelling of a student's name.
    return is_in_download and not 0 < upload.file_id < MIN_CANVAS_FILE_ID


def _match_identities(
    identities: set[Student], roster: Roster | None
) -> dict[Student, tuple[set[Student], set[Student]]]:
    """Return the certain students and the candidates of each identity. An unlisted identity maps to itself."""
    students_by_identity = {identity: roster.find_by_identity(identity) if roster else set() for identity in identities}
    # Two Canvas users may both match one student by name.
    canvas_ids_by_student: dict[Student, set[str]] = defaultdict(set)
    for identity, students in students_by_identity.items():
        for student in students:
            canvas_ids_by_student[student] |= set(identity.canvas_ids) - set(student.canvas_ids)
    matches_by_identity: dict[Student, tuple[set[Student], set[Student]]] = {}
    for identity, students in students_by_identity.items():
        is_ambiguous = len(students) > 1 or any(len(canvas_ids_by_student[student]) > 1 for student in students)
        matches_by_identity[identity] = (set(), students) if is_ambiguous else (students or {identity}, set())
    return matches_by_identity


def _apply_canvas_name(
    name: str, students: set[Student], candidates: set[Student], roster: Roster
) -> tuple[set[Student], set[Student]]:
    """Check the match by user id against the `name` in the file name, which is a student's or a group's."""
    listed_students = students & roster.rows.keys()
    if members := roster.find_group(name):
        is_consistent = listed_students <= members and len({member.group for member in members}) == 1
        return (members, set()) if is_consistent else (set(), members | listed_students)
    name_matches = roster.find_by_text(name) | roster.find_by_name(name)
    if name_matches and name_matches.isdisjoint(students):
        return set(), candidates | name_matches | listed_students
    return students, candidates


def _match_names(names: list[str], roster: Roster) -> tuple[set[Student], set[Student]]:
    """Return the students whose identifier matches one of `names`, and those whose identifier is only a prefix."""
    certain_students: set[Student] = set()
    uncertain_students: set[Student] = set()
    outer_candidates: set[Student] = set()
    for index, name in enumerate(names):
        stem = FILE_SUFFIX_PATTERN.sub("", name)
        exact_matches: set[Student] = set()
        prefix_matches: set[Student] = set()
        for separator in SEPARATOR_PATTERN.finditer(stem):
            prefix = stem[: separator.start()]
            if not prefix[-1:].isalnum() or not (students := roster.find_by_text(prefix)):
                continue
            if VERSION_SUFFIX_PATTERN.fullmatch(stem, separator.start()) or STUDENT_NUMBER_PATTERN.fullmatch(prefix):
                exact_matches |= students
            else:
                prefix_matches |= students
        if exact_matches:  # a partner's number may follow
            exact_matches.update(*map(roster.find_by_text, STUDENT_NUMBER_PATTERN.findall(stem)))
        if exact_matches and not certain_students and not exact_matches >= outer_candidates:
            return set(), exact_matches | outer_candidates
        certain_students |= exact_matches
        uncertain_students |= prefix_matches
        if index > 0:  # the name of the class's directory is not a student's
            outer_candidates |= prefix_matches
    return certain_students, uncertain_students
