"""A lab's exercises: their solution regions, their checks and nbgrader's cell metadata."""

import ast
import re
from collections.abc import Sequence
from typing import Any, Literal

from coursekit.publishing.layout import SourceError
from coursekit.publishing.source import Block, Box, Code, Text

_BEGIN, _END = "### BEGIN SOLUTION", "### END SOLUTION"
# Loose on purpose: a misspelt marker must be an error, or it would publish the solution.
_LIKE_A_MARKER = re.compile(r"#\s*(BEGIN|END|START)[\s_-]*SOL", re.IGNORECASE)
STUB = ("# Your code here", "raise NotImplementedError")
_ID = re.compile(r"[A-Za-z0-9]+(\.[A-Za-z0-9]+)*")


def check_exercises(blocks: Sequence[Block], *, is_lab: bool) -> None:
    """Refuse ids that repeat, and exercises without exactly one later check."""
    asked: set[str] = set()
    unchecked: dict[str, int] = {}
    for block in blocks:
        role, name = role_of(block)
        if isinstance(block, Text) and (marker := _LIKE_A_MARKER.search(block.text)):
            line = block.line + block.text.count("\n", 0, marker.start())
            raise SourceError(line, "a solution region needs a {code-cell} with :exercise:.")
        if isinstance(block, Code) and "points" in block.options and role != "check":
            raise SourceError(block.options["points"].line, ":points: belongs on the exercise's :check: cell.")
        if name is None:
            continue
        if not is_lab:
            raise SourceError(name.line, "exercises, checks and written answers belong in a lab.")
        if not _ID.fullmatch(name.text):
            raise SourceError(name.line, f"an exercise's id looks like 1.2, not {name.text!r}.")
        if role == "check":
            if unchecked.pop(name.text, None) is None:
                raise SourceError(name.line, f"no exercise {name.text} above is waiting for a check. Each has one.")
            continue
        if name.text in asked:
            raise SourceError(name.line, f"the id {name.text} is already taken.")
        asked.add(name.text)
        if role == "exercise":
            unchecked[name.text] = name.line
    for exercise, line in unchecked.items():
        raise SourceError(line, f"exercise {exercise} has no cell with :check: {exercise}.")


def role_of(block: Block) -> tuple[Literal["exercise", "check", "written", ""], Text | None]:
    """What a block is to a grader, and its id."""
    if isinstance(block, Box) and block.kind == "written":
        return "written", block.title
    if isinstance(block, Code) and "exercise" in block.options:
        if "check" in block.options:
            raise SourceError(block.line, "a cell is an exercise or a check, not both.")
        return "exercise", block.options["exercise"]
    if isinstance(block, Code) and "check" in block.options:
        return "check", block.options["check"]
    return "", None


def grading_metadata(block: Code | Box) -> dict[str, Any]:
    role, name = role_of(block)
    if name is None:
        return {}
    nbgrader: dict[str, Any] = {
        "schema_version": 3,
        "grade_id": f"{role}-{name.text.replace('.', '_')}",  # nbgrader allows no dot
        "solution": role != "check",
        "grade": role != "exercise",
        "locked": role == "check",
        "task": False,
    }
    if nbgrader["grade"]:
        points = block.options.get("points", Text(block.line, "1"))
        if not re.fullmatch(r"\d+(\.\d+)?", points.text):
            raise SourceError(points.line, f":points: takes a number, zero or more, not {points.text!r}.")
        nbgrader["points"] = float(points.text) if "." in points.text else int(points.text)
    return {"nbgrader": nbgrader, "deletable": False, "coursekit": {"exercise": name.text}}


def code_lines(cell: Code, *, stubbed: bool) -> list[tuple[int, str]]:
    """The cell's lines with their numbers in the source: solutions replaced by stubs, or only unmarked."""
    is_exercise = "exercise" in cell.options
    lines: list[tuple[int, str]] = []
    stubs: list[int] = []
    opened = 0
    for number, line in enumerate(cell.code.split("\n"), cell.first_line):
        if not _LIKE_A_MARKER.search(line):
            if not (stubbed and opened):
                lines.append((number, line))
        elif not is_exercise:
            raise SourceError(number, "a solution region needs a cell with :exercise:.")
        elif line.strip() != (_END if opened else _BEGIN):
            raise SourceError(number, f"expected {_END if opened else _BEGIN}, alone on its line.")
        else:
            opened = 0 if opened else number
            if opened and stubbed:
                lines += [(number, line.removesuffix(_BEGIN) + stub) for stub in STUB]
                stubs.append(len(lines))
    if opened:
        raise SourceError(opened, f"this region has no {_END}.")
    if is_exercise and _BEGIN not in cell.code:
        raise SourceError(cell.line, f"this exercise has no {_BEGIN} region, so learners would get the answer.")
    functions = [node for node in ast.walk(_parsed(lines)) if isinstance(node, ast.FunctionDef)]
    for stub in stubs:
        if not any(function.lineno < stub <= (function.end_lineno or 0) for function in functions):
            raise SourceError(lines[stub - 1][0], "a solution region must lie in a function, so that its stub can run.")
    return lines


def _parsed(lines: list[tuple[int, str]]) -> ast.Module:
    try:
        return ast.parse("\n".join(line for _, line in lines))
    except (SyntaxError, ValueError) as error:
        number, _ = lines[min(getattr(error, "lineno", None) or 1, len(lines)) - 1]
        raise SourceError(number, f"{error.args[0]}. Cells are plain Python, with no % or ! commands.") from None
