"""The code in a student's notebook: their versions of each function, and the orders in which they may have run it."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence

from coursekit.classroom.assignment import Cell, role
from coursekit.classroom.outcomes import Outcome
from coursekit.classroom.statements import Statement, statements

MOST_VERSIONS = 3  # of one function


class StudentCode:
    """`asked` names the functions of each exercise. `versions` of them are listed likeliest first."""

    def __init__(self, cells: Sequence[Cell], stubs: Mapping[str, Statement], asked: Mapping[str, list[str]]) -> None:
        self.cells: list[list[Statement]] = []
        self._unreadable: list[tuple[str, SyntaxError]] = []
        self._counts: list[int] = []  # of the kernel, when it last ran each cell
        self._check_cells: dict[str, int] = {}
        # One key, pressed by accident, turns a cell of code into one of text.
        for cell in (each for each in cells if each["cell_type"] == "code" or role(each) == "exercise"):
            try:
                parts = statements(cell["source"])
            except SyntaxError as error:
                self._unreadable.append((cell["source"], error))
                continue
            for exercise, checked in [check for part in parts for check in _checks_in(part)]:
                self._check_cells[exercise] = len(self.cells)
                parts += _under_another_name(asked.get(exercise, []), checked)
            self.cells.append(parts)
            self._counts.append(cell.get("execution_count") or 0)
        self.parts = [part for cell in self.cells for part in cell]
        self._as_run = sorted(range(len(self.cells)), key=self._counts.__getitem__)
        newest_first = self._parts_of(self._as_run)[::-1]
        self.versions = {}
        for name, stub in stubs.items():
            written = (part for part in newest_first if name in part.binds and part.code != stub.code)
            self.versions[name] = list({part.code: part for part in written}.values())[:MOST_VERSIONS]
        by_count = sorted(cells, key=lambda cell: cell.get("execution_count") or 0)
        self.verdicts = {name: passed for cell in by_count for name, passed in cell.get("verdicts", {}).items()}

    def sessions(self, exercise: str) -> Iterator[list[Statement]]:
        """What had been run by the time of the check, by the kernel's counts; then from the top; then everything."""
        check = self._check_cells.get(exercise, len(self.cells) - 1)
        if until := self._counts[check] if exercise in self._check_cells else max(self._counts):
            yield self._parts_of([index for index in self._as_run if 0 < self._counts[index] <= until])
        yield self._parts_of(range(check + 1))
        yield self.parts

    def is_written(self, name: str) -> bool:
        """Also in a file that a cell writes, or in a string for `exec`, where only a replay will find it."""
        return bool(self.versions[name]) or any(part.is_action and f"def {name}(" in part.code for part in self.parts)

    def why_unwritten(self, name: str) -> Outcome:
        for source, error in self._unreadable:
            if re.search(rf"\bdef {name}\b", source):
                where = f", at line {error.lineno}" if error.lineno else ""
                return Outcome(mistake="syntax-error", feedback=f"The cell with {name} cannot run{where}: {error.msg}.")
        return Outcome(mistake="unsolved", feedback=f"{name} has not been written, or has been given another name.")

    def _parts_of(self, indices: Sequence[int]) -> list[Statement]:
        return [part for index in indices for part in self.cells[index]]


def _checks_in(part: Statement) -> Iterator[tuple[str, str]]:
    for node in ast.walk(ast.parse(part.code)) if "lab.check(" in part.code else ():
        match node:
            case ast.Call(ast.Attribute(ast.Name("lab"), "check"), [ast.Constant(str(exercise)), checked]):
                yield exercise, ast.unparse(checked)


def _under_another_name(names: list[str], checked: str) -> list[Statement]:
    """`lab.check("3.2", my_shift)` passes in a notebook, so it counts as `shift = my_shift`."""
    if len(names) != 1 or names[0] in re.findall(r"\w+", checked):
        return []
    try:
        return statements(f"{names[0]} = {checked}")
    except SyntaxError:
        return []
