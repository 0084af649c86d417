"""The students of a class: reading a roster, and telling which of its rows are students who are enrolled already.

A roster is read as a spreadsheet, Canvas or Moodle saves it. Nobody is overwritten, and nobody is enrolled twice.
"""

import csv
import hashlib
import io
import re
import unicodedata
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from difflib import SequenceMatcher
from itertools import count, islice
from pathlib import Path
from typing import Any

from coursekit.errors import InputError
from coursekit.spreadsheets import MAX_COLUMNS, MAX_FILE_SIZE, Row, Sheet, column_name, parse_table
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

_NO_MATCH, _BY_NAME, _LIKELY, _CERTAIN = range(4)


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


def _columns(table: Sheet) -> dict[str, str]:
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


def merged(
    known: list[Student], listed: list[Student], tell: Callable[[str], None] = lambda _: None
) -> tuple[list[Student], list[Student]]:
    """The whole class, and those listed. Someone already known keeps their key, whichever export lists them now."""
    everyone, matches, found = {student.key: student for student in known}, _matches(known, listed), []
    for student in listed:
        if old := matches.get(student):
            student = _updated(old, student)
            if changed := [field for field in ("name", *IDENTIFIERS) if _is_changed(field, old, student)]:
                now = ", ".join(f"{field} {getattr(student, field)}" for field in changed)
                tell(f"{old.label} is already in the class, and now has the {now}.")
        elif student.key in everyone:
            keys = (f"{student.key}-{number}" for number in count(2))
            student = replace(student, key=next(key for key in keys if key not in everyone))
        everyone[student.key] = student
        found.append(student)
    return list(everyone.values()), found


def _matches(known: list[Student], listed: list[Student]) -> dict[Student, Student]:
    """The surest pairs are made first. What two students share, such as an office's email, tells nothing."""
    counts = [Counter(clue for student in students for clue in _clues(student)) for students in (known, listed)]
    shared = {clue for each in counts for clue, students in each.items() if students > 1}
    holders: dict[str, list[Student]] = defaultdict(list)
    for old in known:
        for clue in _clues(old) - shared | {old.key, old.id, old.canvas_id}:
            holders[clue].append(old)
    pairs = [
        (_likeness(old, new, shared), old, new)
        for new in listed
        for old in dict.fromkeys(
            old for clue in sorted({*_clues(new), new.key, new.id} - {""}) for old in holders[clue]
        )
    ]
    matches: dict[Student, Student] = {}
    taken: set[Student] = set()
    for likeness, old, new in sorted(pairs, key=lambda pair: -pair[0]):
        if likeness == _NO_MATCH or new in matches:
            continue
        if old not in taken:
            matches[new] = old
            taken.add(old)
        elif likeness == _CERTAIN:
            raise InputError(f"two rows of this roster both match {old.key}, who is already in the class.")
    return matches


def _likeness(old: Student, new: Student, shared: set[str]) -> int:
    both = {field: (bare(getattr(old, field)), bare(getattr(new, field))) for field in IDENTIFIERS}
    differing = {field for field, (was, now) in both.items() if was and now and was != now}
    agreeing = {field for field, (was, now) in both.items() if was and was == now and was not in shared}
    was, now = set(words(old.name)), set(words(new.name))
    # A middle name may come and go, and a misspelling be mended. A shared surname alone shows nothing.
    is_respelt = not differing and SequenceMatcher(None, _name_clue(old), _name_clue(new)).ratio() > 0.93
    is_other_name = not (was <= now or now <= was or is_respelt)
    is_same_name = bool(was) and was == now
    if "canvas_id" in agreeing:
        return _CERTAIN
    if new.id and new.id.casefold() == old.id.casefold():
        if is_other_name and not agreeing - {"id"}:
            raise _used_twice(old, new, "id")
        return _CERTAIN
    if differing - {"email"} and not is_same_name:
        return _NO_MATCH
    if is_other_name and len(agreeing) == 1 and not new.id:
        raise _used_twice(old, new, *agreeing)
    if agreeing - {"id"} and (len(agreeing) > 1 or not is_other_name):
        return _LIKELY
    # An ID that has lost its zeros, or one system's username that is another's ID or email.
    if not is_other_name and (_identifiers(old) & _identifiers(new)) - shared and (is_same_name or not differing):
        return _LIKELY
    is_alone = bool(now) and _name_clue(new) not in shared and _name_clue(new) == _name_clue(old)
    return _BY_NAME if not (differing or is_other_name) and (is_alone or new.key == old.key) else _NO_MATCH


def _used_twice(old: Student, new: Student, field: str) -> InputError:
    cause = f"this roster gives {new.name} the {field} {getattr(new, field)}, which is {old.name}'s"
    return InputError(
        f"{printable(cause)}. Give each an ID of their own. If they are one person, leave the name empty."
    )


def _updated(old: Student, new: Student) -> Student:
    given = {field: text for field, text in asdict(new).items() if text and field != "key"}
    # The zeros that a spreadsheet has dropped are part of the ID that an LMS knows.
    unpadded = [field for field in IDENTIFIERS if getattr(old, field).lstrip("0") == getattr(new, field).lstrip("0")]
    return replace(old, **given | {field: max(getattr(old, field), getattr(new, field), key=len) for field in unpadded})


def _is_changed(field: str, old: Student, new: Student) -> bool:
    was, now = (sorted(words(bare(getattr(each, field)))) for each in (old, new))
    return bool(was) and was != now


def _identifiers(student: Student) -> set[str]:
    return {bare(getattr(student, field)) for field in IDENTIFIERS} - {""}


def _name_clue(student: Student) -> str:
    return ", ".join(["name", *sorted(words(student.name))])


def _clues(student: Student) -> set[str]:
    return _identifiers(student) | ({_name_clue(student)} if student.name else set())
