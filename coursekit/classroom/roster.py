"""Students, from a roster as a spreadsheet, Canvas or Moodle saves it."""

import csv
import hashlib
import io
import re
import warnings
import zipfile
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path

from coursekit.errors import InputError
from coursekit.spreadsheets import MAX_COLUMNS, MAX_FILE_SIZE, Row, Table, column_name, parse_table, read_table
from coursekit.textfiles import display_name, printable

MOST_STUDENTS = 5_000

_HEADINGS = {
    "id": ("sis_user_id", "id_number", "idnumber", "student_id", "studentid", "student_number", "orgdefinedid", "id"),
    "login": ("sis_login_id", "username", "user_name", "login", "login_id", "netid", "user_id"),
    "email": ("email", "email_address", "e_mail", "e_mail_address", "student_email"),
    "name": ("student", "name", "full_name", "student_name"),
    "first": ("first_name", "firstname", "given_name", "forename"),
    "last": ("last_name", "lastname", "surname", "family_name"),
    "section": ("section", "sections"),
}
_KNOWN = {heading for field, headings in _HEADINGS.items() if field != "section" for heading in headings}
_IDENTIFIERS = ("id", "login", "email", "canvas_id")
_CANVAS_EXTRAS = ("", "points_possible", "student_test", "test_student")


@dataclass(frozen=True, kw_only=True)
class Student:
    """`key` names their files and seeds their numbers. The rest is the roster's text, and is never trusted."""

    key: str
    name: str = ""
    id: str = ""
    login: str = ""
    email: str = ""
    canvas_id: str = ""
    section: str = ""

    @property
    def label(self) -> str:
        return f"{self.name} ({self.key})" if self.name else self.key


def read_roster(path: str) -> list[Student]:
    is_workbook = Path(path).suffix.lower() in (".xlsx", ".xlsm")
    table = _read_workbook(path) if is_workbook else read_table(path, expected=_KNOWN)
    if not _KNOWN.intersection(table.columns):
        found = printable(", ".join(table.columns)[:200])
        raise InputError(f"{table.file}: a roster needs a column headed ID, Username, Email or Name. This has {found}.")
    if len(table.rows) > MOST_STUDENTS:
        raise InputError(f"{table.file}: more than the limit of {MOST_STUDENTS:,} students.")
    from_canvas = {"student", "id", "section"} <= set(table.columns)
    students: dict[str, tuple[Student, int]] = {}
    for row in table.rows:
        if from_canvas and column_name(row.cells["student"]) in _CANVAS_EXTRAS:
            continue
        student = _student(row, from_canvas)
        first, line = students.setdefault(student.key, (student, row.line))
        # A student in two sections is listed twice. Two bare names that agree may be two people.
        is_same_person = _identities(student) and replace(first, section="") == replace(student, section="")
        if line != row.line and not is_same_person:
            raise row.error(f"{student.key} is also on line {line}. Give each student an ID of their own.")
    if not students:
        raise InputError(f"{table.file}: it lists no students.")
    return [student for student, _ in students.values()]


def merged(known: list[Student], listed: list[Student]) -> tuple[list[Student], list[Student]]:
    """The whole class, and those listed. Someone already known keeps their key, whichever export lists them now."""
    everyone = {student.key: student for student in known}
    keys = {identity: student.key for student in known for identity in _identities(student)}
    found = {}
    for student in listed:
        key = next((keys[identity] for identity in _identities(student) if identity in keys), student.key)
        if key in found:
            raise InputError(f"two rows of this roster both match {key}, who is already in the class.")
        given = {field: text for field, text in asdict(student).items() if text}
        found[key] = everyone[key] = replace(everyone.get(key, student), **given | {"key": key})
    return list(everyone.values()), list(found.values())


def _identities(student: Student) -> list[tuple[str, str]]:
    return [(field, text.casefold()) for field in _IDENTIFIERS if (text := getattr(student, field))]


def _student(row: Row, from_canvas: bool) -> Student:
    cells = {heading: " ".join(row.text(heading, "").split()) for heading in _KNOWN | {"section", "sections"}}
    canvas_id = cells.pop("id") if from_canvas else ""
    text = {field: next(filter(None, map(cells.get, headings)), "") for field, headings in _HEADINGS.items()}
    parts = f"{text.pop('first')} {text.pop('last')}".strip()
    text["name"] = text["name"] or parts
    if re.fullmatch(r"\d([.,]\d+)?E\+\d+", text["id"], re.IGNORECASE):
        raise row.error(f"a spreadsheet has rounded the ID to {text['id']}. Format that column as text.")
    text["id"] = re.sub(r"^'?(\d+)(\.0)?$", r"\1", text["id"])
    if not (identifier := text["id"] or text["login"] or text["email"] or canvas_id or text["name"]):
        raise row.error("this row has no ID, username, email or name.")
    return Student(key=_key(identifier), canvas_id=canvas_id, **text)


def _key(identifier: str) -> str:
    """Safe as a file's name on any system, and different for different identifiers."""
    identifier = identifier.casefold()
    plain = re.sub(r"[^a-z0-9]+", "-", identifier).strip("-")[:40]
    if re.fullmatch(r"[a-z0-9]+([._-][a-z0-9]+)*", identifier) and len(identifier) <= 40:
        return identifier
    return f"{plain or 'student'}-{hashlib.sha256(identifier.encode()).hexdigest()[:6]}"


def _read_workbook(path: str) -> Table:
    """The first sheet that looks like a roster."""
    import openpyxl

    file, texts = display_name(path), []
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size <= MAX_FILE_SIZE:
            with warnings.catch_warnings(), Path(path).open("rb") as stream:
                warnings.simplefilter("ignore")  # about styles
                for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
                    rows = islice(sheet.iter_rows(values_only=True, max_col=MAX_COLUMNS), 2 * MOST_STUDENTS)
                    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
                    texts.append(text.getvalue())
    except OSError as error:
        raise InputError(f"{file}: {error.strerror or error}.") from None
    except Exception:  # openpyxl has no one error for a damaged file
        raise InputError(f"{file}: this is not an Excel workbook, or it is damaged. Save it as CSV.") from None
    if not texts:
        raise InputError(f"{file}: it unpacks to more than the limit of {MAX_FILE_SIZE:,} bytes.")
    fitting = (text for text in texts if _KNOWN.intersection(map(column_name, re.split("[,\n]", text[:20_000]))))
    return parse_table(file, next(fitting, texts[0]), _KNOWN)
