"""The class roster, as Canvas, Gradescope or a spreadsheet exports it, and the lookup of students in it."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from ..errors import UserError
from ..io.tables import read_rows
from .students import Student

MAX_FILE_SIZE_MB = 20
# The accepted headers of each field, as normalize_header returns them.
HEADERS_BY_FIELD = {
    "name": ("student", "student name", "name", "full name"),
    "first_name": ("first name", "firstname", "given name"),
    "last_name": ("last name", "lastname", "surname", "family name"),
    "canvas_id": ("canvas id", "canvas user id", "anonymous id"),
    "sid": (
        "sis user id", "sid", "student id", "student number", "student no", "student id number", "id number", "user id",
    ),
    "login": (
        "email", "email address", "e mail", "e mail address", "student email", "sis login id", "login id", "login",
        "username", "user name", "netid", "email id", "campus email", "school email", "university email",
    ),
    "group": ("group", "group name", "team", "team name"),
    "role": ("role",),
}  # fmt: skip
CANVAS_ONLY_HEADERS = {"sis user id", "sis login id", "section"}
CANVAS_TEST_STUDENT_NAMES = ("Student, Test", "Test Student")
POINTS_POSSIBLE = "Points Possible"
STUDENT_ROLE_PATTERN = re.compile(r"^$|^(?!.*assistant).*(student|learner|wait.?list)", re.IGNORECASE)

type IndexKey = tuple[str, str]  # the kind of identifier, and its normalized value


class Roster:
    def __init__(
        self, header: list[str], rows: dict[Student, list[str]], points_row: list[str], is_canvas: bool
    ) -> None:
        self.header = header
        self.rows = rows  # the cells of each student, in the order of the file
        self.points_row = points_row  # Canvas's "Points Possible"; its cells are empty in other rosters
        self.is_canvas = is_canvas
        self._index: dict[IndexKey, set[Student]] = defaultdict(set)
        for student in rows:
            for key in _get_index_keys(student):
                self._index[key].add(student)
        self._key_kinds = {kind for kind, _ in self._index}

    def find_by_identity(self, identity: Student) -> set[Student]:
        """Return the students that match a Canvas or Gradescope `identity`. Multiple matches are ambiguous.

        The name is used only if the roster has no identifier of the same kind.
        """
        # ann@a.edu matches the roster's login "ann", but not its email address ann@b.edu.
        keys = [
            (kind.replace("local_part", "login"), value) for kind, value in _get_index_keys(identity) if kind != "name"
        ]
        shared_key_kinds = {kind for kind, _ in keys} & self._key_kinds
        return self._find_by_keys(keys) if shared_key_kinds else self.find_by_name(identity.name)

    def find_by_text(self, text: str) -> set[Student]:
        """Return the students whose number, email address or login is `text`, or else those whose name is `text`."""
        login = _normalize_text(text)
        keys = [("canvas", text), ("sid", _normalize_sid(text)), ("login", login), ("local_part", login)]
        keys.append(("login", login.rpartition("@")[0]))
        # A name of one word may be a login, and a.b, a_b and ab are different logins.
        return self._find_by_keys(keys) or {
            student
            for student in self.find_by_name(text)
            if " " in student.name or _normalize_text(student.name) == login
        }

    def find_by_name(self, name: str) -> set[Student]:
        return self._find_by_keys([("name", "".join(_split_name(name)))])

    def find_group(self, name: str) -> set[Student]:
        return self._find_by_keys([("group", "".join(_split_name(name)))])

    def _find_by_keys(self, keys: list[IndexKey]) -> set[Student]:
        return {student for key in keys for student in self._index.get(key, ())}


def _get_index_keys(student: Student) -> list[IndexKey]:
    keys = [("canvas", canvas_id) for canvas_id in student.canvas_ids]
    keys += [("sid", _normalize_sid(student.sid)), ("group", "".join(_split_name(student.group)))]
    for login in map(_normalize_text, student.logins):
        keys += [("login", login), ("local_part", login.rpartition("@")[0])]
    # Every rotation of the words, since Canvas writes Jane Doe as "Doe, Jane" and as doejane.
    words = _split_name(student.name)
    keys += [("name", "".join(words[start:] + words[:start])) for start in range(len(words))]
    return [(kind, value) for kind, value in keys if value]


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()  # macOS stores file names in NFD


def _normalize_sid(sid: str) -> str:
    """Ignore a spreadsheet's number format, which removes leading zeros and may add separators or .0."""
    match = re.fullmatch(r"(\d+(?:[-,. ]\d{3,})*)(?:[.,]00?)?", sid)
    return re.sub(r"\D", "", match[1]).lstrip("0") if match else _normalize_text(sid)


def _split_name(name: str) -> list[str]:
    """Return the lower-case words of `name`, without accents."""
    return re.findall(r"[^\W_]+", re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name.casefold())))


def normalize_header(name: str) -> str:
    return " ".join(_split_name(name))


def read_roster(path: Path) -> Roster:
    known_headers = ["id", *(name for aliases in HEADERS_BY_FIELD.values() for name in aliases)]
    known_headers += [name.replace(" ", separator) for name in known_headers for separator in ("_", "-", "")]
    header, *rows = list(read_rows(path, MAX_FILE_SIZE_MB, known_headers).values()) or [[]]
    rows = [[" ".join(cell.split()) for cell in row] + [""] * (len(header) - len(row)) for row in rows if row != header]
    if long_row := next((row for row in rows if any(row[len(header) :])), None):
        raise UserError(
            f"{path}: the row {','.join(long_row)[:60]!r} has more cells than the header. "
            "Quote names that contain a comma."
        )

    column_names = [normalize_header(name.replace("#", " number")) for name in header]
    points_row = next((row for row in rows if POINTS_POSSIBLE in row), None)
    has_canvas_columns = "id" in column_names and not {"student", "lastname"}.isdisjoint(column_names)
    is_canvas = has_canvas_columns and bool(points_row or CANVAS_ONLY_HEADERS.intersection(column_names))
    id_field = "canvas_id" if is_canvas else "sid"
    headers_by_field = HEADERS_BY_FIELD | {id_field: (*HEADERS_BY_FIELD[id_field], "id")}
    indices_by_field = {
        field: [
            index
            for accepted_name in dict.fromkeys(name.replace(" ", "") for name in accepted_names)
            for index, name in enumerate(column_names)
            if name.replace(" ", "") == accepted_name
        ]
        for field, accepted_names in headers_by_field.items()
    }
    rows_by_student = {student: row for row in rows if (student := _parse_student(row, indices_by_field, is_canvas))}
    if not rows_by_student:
        raise UserError(
            f"{path}: there are no students under a header such as Name,SID,Email. "
            "Pass Canvas's export of the gradebook, or Gradescope's roster."
        )
    return Roster(header, rows_by_student, points_row or [""] * len(header), is_canvas)


def _parse_student(row: list[str], indices_by_field: dict[str, list[int]], is_canvas: bool) -> Student | None:
    """Return None for staff, and for Canvas's test student and metadata rows."""
    values_by_field = {
        field: tuple(row[index] for index in indices if row[index]) for field, indices in indices_by_field.items()
    }
    first_values = {field: cells[0] if cells else "" for field, cells in values_by_field.items()}
    name = first_values["name"] or f"{first_values['first_name']} {first_values['last_name']}".strip()
    if first_values["name"] and not indices_by_field["first_name"] and first_values["last_name"] not in name:
        name += f" {first_values['last_name']}"  # with a Surname column, Name is the first name
    if is_canvas and (not values_by_field["canvas_id"] or name in CANVAS_TEST_STUDENT_NAMES):
        return None
    name = name or first_values["login"] or first_values["sid"] or first_values["canvas_id"]
    if not name or not STUDENT_ROLE_PATTERN.search(first_values["role"]):
        return None
    # pandas may save the ids as floats.
    canvas_ids = tuple(canvas_id.removesuffix(".0") for canvas_id in values_by_field["canvas_id"])
    return Student(name, canvas_ids, first_values["sid"], values_by_field["login"], first_values["group"])
