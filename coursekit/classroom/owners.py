"""Whose a file is, going by its path."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from coursekit.classroom.assignment import Assignment
from coursekit.classroom.roster import Student, words

_CANVAS = re.compile(r"([^_]*)_(?:late_)?(\d+)_\d+_.+", re.IGNORECASE)  # name, user, attachment and file
_MOODLE = re.compile(r"(.+)_\d+_assignsubmission_.*")


class Owners:
    def __init__(self, students: Sequence[Student], assignment: Assignment) -> None:
        self._by_canvas_id = {student.canvas_id: student for student in students if student.canvas_id}
        self._by_name: dict[str, list[Student]] = defaultdict(list)
        self._by_identifier: dict[str, list[Student]] = defaultdict(list)
        self._by_key = {student.key: student for student in students}
        for student in students:
            terms = words(student.name)
            # Last name first or last, however many words each part has.
            for turn in {"".join(terms[i:] + terms[:i]) for i in range(len(terms))}:
                self._by_name[turn].append(student)
            identifiers = (student.key, student.id, student.login, student.email, student.email.partition("@")[0])
            for identifier in {"-".join(words(each)) for each in identifiers} - {""}:
                self._by_identifier[identifier].append(student)
        self._stem = assignment.stem
        self._lab = re.compile(
            rf"{re.escape(assignment.stem)}|lab[ _-]?0*{assignment.lab}(?!\d)| ?\(\d\)", re.IGNORECASE
        )

    def of(self, parts: Sequence[str]) -> list[Student]:
        """Those whom the path may mean. What an LMS wrote comes first, since the student chose the rest."""
        for part in parts:
            if moodle := _MOODLE.fullmatch(part):
                return self._named(moodle[1])
            canvas = _CANVAS.fullmatch(part)
            if canvas and canvas[2] in self._by_canvas_id:
                return [self._by_canvas_id[canvas[2]]]
            if canvas and (found := self._named(canvas[1])):
                return found
        for depth, part in enumerate(parts, 1):
            is_file = depth == len(parts) or part.lower().endswith(".zip")
            stem = PurePosixPath(part).stem if is_file else part
            if student := self._by_key.get(stem.casefold().removeprefix(f"{self._stem}-")):
                return [student]
            terms = words(self._lab.sub(" ", stem))
            # A folder must be named for the student alone, or `term 2` would belong to student 2.
            for length in range(min(len(terms), 12), 0, -1) if is_file else [len(terms)]:
                runs = [terms[start : start + length] for start in range(len(terms) - length + 1)]
                found = [each for run in runs for each in self._by_identifier.get("-".join(run), [])]
                if found := found or [each for run in runs for each in self._by_name.get("".join(run), [])]:
                    return list(dict.fromkeys(found))
        return []

    def stranger(self, parts: Sequence[str], student: Student) -> str:
        """Whom an LMS says that a file is from, if that cannot be `student`, whose copy it may be."""
        for found in filter(None, (_MOODLE.fullmatch(part) or _CANVAS.fullmatch(part) for part in parts)):
            name, canvas_id = "".join(words(found[1])), found[2] if found.re is _CANVAS else ""
            if canvas_id and student.canvas_id:
                return "" if canvas_id == student.canvas_id else found[1]
            is_hidden = name in ("", "participant", "anon", "anonymous")
            terms = words(f"{student.name} {student.login} {student.email.partition('@')[0]} {student.key}")
            is_like = not student.name or any(term in name for term in terms if len(term) > 1)
            return "" if is_hidden or is_like else found[1]
        return ""

    def _named(self, name: str) -> list[Student]:
        return self._by_name.get("".join(words(name)), [])
