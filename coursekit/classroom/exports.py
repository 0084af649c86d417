"""Marks as tables: one to read, and those for Canvas and Moodle to import."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from coursekit.classroom.results import ClassResults, figure
from coursekit.classroom.roster import Student
from coursekit.spreadsheets import inert

_MOODLE_HEADINGS = {"id": "ID number", "login": "Username", "email": "Email address"}


def marks_table(everyone: ClassResults) -> str:
    questions = everyone.assignment.questions
    rows = [
        [
            "Student",
            "Name",
            "Status",
            *(f"Exercise {each.id}" for each in questions),
            "Code",
            "Written",
            "Total",
            "Notes",
        ]
    ]
    for result in everyone.results:
        points = [line.points for line in result.lines] or [None] * len(questions)
        points += [result.points(written=False), result.points(written=True), result.points()]
        who = [result.student.key, result.student.name]
        rows.append([*who, result.status, *map(figure, points), " ".join(result.notes)])
    return "\ufeff" + _csv(rows)  # or Excel would misread names


def imports(everyone: ClassResults, tell: Callable[[str], None]) -> dict[str, str]:
    """The files to import, by name. Both systems take a gap as an order to erase a mark, so none has a gap."""
    parts = sorted({question.is_written for question in everyone.assignment.questions})
    written = [result for result in everyone.graded if result.points(written=True) is not None]
    sheets = {"": (parts, everyone.graded)}
    if len(written) < len(everyone.graded):
        sheets = {"": ([False], everyone.graded)} | ({"-written": ([True], written)} if written else {})
    files, left_out = dict[str, str](), set[str]()
    own = _own_identifiers([result.student for result in everyone.results])
    # Moodle gives the mark on a row with an empty identifier to the student on the row above.
    filled = Counter(field for result in everyone.graded for field in _MOODLE_HEADINGS if own[result.student][field])
    fields = [field for field in _MOODLE_HEADINGS if filled[field] == len(everyone.graded)]
    fields = fields or [field for field, _ in filled.most_common(1)]
    for suffix, (parts, results) in sheets.items():
        headings = [f"Lab {everyone.assignment.lab} {'written' if part else 'code'}" for part in parts]
        canvas = [["Student", "ID", "SIS User ID", "SIS Login ID", "Section", *headings]]
        canvas.append(["Points Possible", "", "", "", "", *(figure(everyone.possible(written=part)) for part in parts)])
        moodle = [[*(_MOODLE_HEADINGS[field] for field in fields), "Full name", *headings]]
        for result in results:
            student, its = result.student, own[result.student]
            points = [figure(result.points(written=part)) for part in parts]
            # Canvas falls back on the first student of that name.
            who = [its["name"] or student.label, student.canvas_id, its["id"], its["login"] or its["email"]]
            canvas.append([*who, student.section, *points])
            if all(its[field] for field in fields):
                moodle.append([*(its[field] for field in fields), student.name or student.key, *points])
            else:
                left_out.add(student.label)
        files |= {f"canvas{suffix}.csv": _csv(canvas), f"moodle{suffix}.csv": _csv(moodle)}
    if left_out:
        tell(f"Not in moodle.csv, for want of their own {_MOODLE_HEADINGS[fields[0]]}: {', '.join(sorted(left_out))}.")
    return files


def _own_identifiers(students: list[Student]) -> dict[Student, dict[str, str]]:
    """Each student's, with those that another student has too left empty."""
    texts = {student: {field: getattr(student, field) for field in ("name", *_MOODLE_HEADINGS)} for student in students}
    holders = Counter((field, text.casefold()) for each in texts.values() for field, text in each.items())
    return {
        student: {field: text if holders[field, text.casefold()] == 1 else "" for field, text in each.items()}
        for student, each in texts.items()
    }


def _csv(rows: Iterable[Sequence[str]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()
