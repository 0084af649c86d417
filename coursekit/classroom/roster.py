"""Students, from a roster as a spreadsheet, Canvas or Moodle saves it."""

import csv
import hashlib
import io
import re
import unicodedata
import warnings
import zipfile
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from coursekit.errors import InputError
from coursekit.spreadsheets import MAX_COLUMNS, MAX_FILE_SIZE, Row, Table, column_name, parse_table
from coursekit.textfiles import display_name, printable, read_text

MOST_STUDENTS = 5_000
IDENTIFIERS = ("id", "login", "email", "canvas_id")

_HEADINGS = {
    "id": (
        *("sis_user_id", "student_sis_id", "sis_id", "id_number", "idnumber"),
        *("student_id", "studentid", "student_number", "orgdefinedid", "id"),
    ),
    "canvas_id": ("canvas_user_id",),
    "login": ("sis_login_id", "username", "user_name", "login", "login_id", "netid", "user_id"),
    "email": ("email", "email_address", "e_mail", "e_mail_address", "student_email"),
    "name": ("student", "name", "full_name", "student_name"),
    "first": ("first_name", "firstname", "given_name", "forename"),
    "last": ("last_name", "lastname", "surname", "family_name"),
    "section": ("section", "sections"),
}
_KNOWN = {heading for field, headings in _HEADINGS.items() if field != "section" for heading in headings}
_PLACEHOLDER = re.compile(
    r"[\W_]*|00+|x{3,}|#?n[/.]a\.?|#ref!|(none|null|tb[acd]|unknown|pending|missing|no ?(id|e-?mail)|not \w+)(@.*)?",
    re.I,
)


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

    def __post_init__(self) -> None:
        for field in IDENTIFIERS:
            text = getattr(self, field)
            # R and pandas write NA and NaN in an empty cell, but either may be someone's username.
            if _PLACEHOLDER.fullmatch(text) or (field != "login" and text.casefold() in ("na", "nan")):
                vars(self)[field] = ""

    @property
    def label(self) -> str:
        return f"{self.name} ({self.key})" if self.name else self.key


def read_roster(path: str) -> list[Student]:
    is_workbook = Path(path).suffix.lower() in (".xlsx", ".xlsm")
    text = _read_workbook(path) if is_workbook else read_text(path, limit=MAX_FILE_SIZE)
    table = parse_table(display_name(path), text, _KNOWN, only={*_KNOWN, *_HEADINGS["section"]})
    if not _KNOWN.intersection(table.columns):
        found = printable(", ".join(table.columns)[:200])
        raise InputError(f"{table.file}: a roster needs a column headed ID, Username, Email or Name. This has {found}.")
    if len(table.rows) > MOST_STUDENTS:
        raise InputError(f"{table.file}: more than the limit of {MOST_STUDENTS:,} students.")
    columns, students = _columns(table), dict[str, tuple[Student, int]]()
    padded: dict[tuple[str, str], Student] = {}
    for row in table.rows:
        if not (student := _student(row, columns)):
            continue
        if student.id and student.name:
            spelt = padded.setdefault((bare(student.id), student.name), student)
            student = replace(student, key=spelt.key, id=spelt.id)
        first, line = students.setdefault(student.key, (student, row.line))
        # A student in two sections is listed twice. Two bare names that agree may be two people.
        is_identified = any(getattr(student, field) for field in IDENTIFIERS)
        if line != row.line and not (is_identified and replace(first, section="") == replace(student, section="")):
            raise row.error(f"{student.key} is also on line {line}. Give each student an ID of their own.")
    if not students:
        raise InputError(f"{table.file}: it lists no students.")
    return [student for student, _ in students.values()]


def bare(identifier: str) -> str:
    """The same for an identifier before and after a spreadsheet has taken it for a number."""
    return identifier.lstrip("0") if identifier.isdecimal() else identifier.casefold()


def words(text: str) -> list[str]:
    """Without case, accents or punctuation, which an LMS drops from file names."""
    letters = (letter for letter in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(letter))
    return re.findall(r"[^\W_]+", "".join(letters))


def _columns(table: Table) -> dict[str, str]:
    """One for each field: were its gaps filled from another, two systems' numbers would be mixed."""
    filled = {heading for row in table.rows for heading, cell in row.cells.items() if cell}
    first_cells = {column_name(row.cells[table.columns[0]]) for row in table.rows[:3]}
    is_canvas = {"sis_user_id", "sis_login_id"}.intersection(table.columns) or "points_possible" in first_cells
    columns = {"canvas_id": "id"} if is_canvas and "id" in filled else {}
    for field, headings in _HEADINGS.items():
        if heading := next((each for each in headings if each in filled and each not in columns.values()), None):
            columns[field] = heading
    return columns


def _student(row: Row, columns: dict[str, str]) -> Student | None:
    """None for a row that Canvas adds."""
    text = {field: " ".join(row.as_typed(heading).split()) for field, heading in columns.items()}
    parts = f"{text.pop('first', '')} {text.pop('last', '')}".strip()
    text["name"] = text.get("name") or parts
    for field in text.keys() & IDENTIFIERS:
        if re.fullmatch(r"\d([.,]\d+)?E\+\d+", text[field], re.IGNORECASE):
            raise row.error(f"a spreadsheet has rounded the ID to {text[field]}. Format that column as text.")
        if number := re.fullmatch(r"""(?:'|=")?(\d{1,3}(?:,\d{3})+|\d+)(?:[.,]00?)?"?""", text[field]):
            text[field] = number[1].replace(",", "")
    student = Student(key="", **text)
    name = sorted(words(student.name))
    identifier = student.id or student.login or student.email or student.canvas_id or student.name
    # The test student is named in the course's language, but its login is always a long digest.
    is_for_tests = not student.id and (name == ["student", "test"] or re.fullmatch("[0-9a-f]{40}", student.login))
    if name == ["points", "possible"] or ("canvas_id" in columns and (is_for_tests or not identifier)):
        return None
    if not identifier:
        raise row.error("this row has no ID, username, email or name.")
    return replace(student, key=_key(identifier))


def _key(identifier: str) -> str:
    """Safe as a file's name on any system, and different for different identifiers."""
    identifier = identifier.casefold()
    plain = re.sub(r"[^a-z0-9]+", "-", identifier).strip("-")[:40]
    if re.fullmatch(r"[a-z0-9]+([._-][a-z0-9]+)*", identifier) and len(identifier) <= 40:
        return identifier
    return f"{plain or 'student'}-{hashlib.sha256(identifier.encode()).hexdigest()[:6]}"


def _read_workbook(path: str) -> str:
    """The first sheet that looks like a roster, as CSV."""
    import openpyxl

    file, texts = display_name(path), []
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size <= MAX_FILE_SIZE:
            with warnings.catch_warnings(), Path(path).open("rb") as stream:
                warnings.simplefilter("ignore")  # about styles
                for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
                    rows = islice(sheet.iter_rows(max_col=MAX_COLUMNS), 2 * MOST_STUDENTS)
                    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(_shown, row) for row in rows)
                    texts.append(text.getvalue())
    except OSError as error:
        raise InputError(f"{file}: {error.strerror or error}.") from None
    except Exception:  # openpyxl has no one error for a damaged file
        raise InputError(f"{file}: this is not an Excel workbook, or it is damaged. Save it as CSV.") from None
    if not texts:
        raise InputError(f"{file}: it unpacks to more than the limit of {MAX_FILE_SIZE:,} bytes.")
    fitting = (text for text in texts if _KNOWN.intersection(map(column_name, re.split("[,\n]", text[:20_000]))))
    return next(fitting, texts[0])


def _shown(cell: Any) -> object:
    """A format of 00000 shows 123 as 00123."""
    is_padded = isinstance(cell.value, int) and not cell.number_format.strip("0")
    return str(cell.value).zfill(len(cell.number_format)) if is_padded else cell.value
