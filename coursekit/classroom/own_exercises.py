"""An instructor's own exercises, written as the course's are, and added to a lab."""

import ast
import copy
import re
from contextlib import suppress
from pathlib import PurePosixPath

from coursekit.classroom.assignment import Cell, Notebook, exercise_id, role, summary_place
from coursekit.classroom.outcomes import BEGIN_HIDDEN, END_HIDDEN, HIDDEN_TESTS
from coursekit.errors import InputError
from coursekit.publishing import cells, source
from coursekit.publishing.fields import Field
from coursekit.publishing.layout import SourceError, Target
from coursekit.textfiles import UNREADABLE, display_name, read_text

# Loose on purpose: a misspelt marker must be an error, or it would hand out the tests.
_LIKE_A_MARKER = re.compile(r"#\s*(BEGIN|END|START)[\s_-]*HID", re.IGNORECASE)


def with_own_exercises(master: Notebook, path: str) -> tuple[Notebook, list[Cell]]:
    """The master with the file's exercises before its summary, and the file's cells with their solutions in."""
    text = read_text(path, limit=2_000_000)
    try:
        if (place := text.find(UNREADABLE)) >= 0:
            raise SourceError(text.count("\n", 0, place) + 1, "a letter here is not in UTF-8. Save the file as UTF-8.")
        blocks = source.parse(text.encode())
        _check_markers(text, blocks)
        _check_asserts(blocks)
        stubbed, solved = _cells(blocks, is_solved=False), _cells(blocks, is_solved=True)
    except SourceError as error:
        raise error.located(PurePosixPath(display_name(path))) from None
    own = {exercise_id(cell) for cell in stubbed if role(cell)}
    if not own:
        raise InputError(f"{display_name(path)}: it has no {{code-cell}} with :exercise:, and no {{written}} box.")
    if taken := own & {exercise_id(cell) for cell in master["cells"] if role(cell)}:
        raise InputError(f"{display_name(path)}: the lab already has an exercise {min(taken)}. Choose another id.")
    master = copy.deepcopy(master)
    last = summary_place(master["cells"])
    master["cells"][last:last] = stubbed
    answers = {exercise_id(cell): cell["source"] for cell in solved if role(cell) == "written"}
    master["metadata"]["coursekit"]["answers"] |= answers
    return master, solved


def without_hidden_tests(code: str) -> str:
    return HIDDEN_TESTS.sub("", code).strip() or "# This exercise is tested when it is graded."


def _cells(blocks: list[source.Block], *, is_solved: bool) -> list[Cell]:
    def refuse(field: Field) -> str:
        raise SourceError(field.line, "{eval} is for the book. Print the value from a code cell.")

    target = Target(PurePosixPath(), PurePosixPath(), "solution" if is_solved else "learner")
    # A page must have a title, and these cells are only part of one.
    laid_out = cells.lay_out([source.Text(1, "# Title"), source.Text(1, "", starts_cell=True), *blocks], target, refuse)
    found = []
    for cell, name in zip(laid_out[1:], cells.cell_ids(laid_out[1:]), strict=True):
        as_run: Cell = {"outputs": [], "execution_count": None} if cell.kind == "code" else {}
        name = name if "nbgrader" in cell.metadata else f"own-{name}"
        found.append({"cell_type": cell.kind, "id": name, "metadata": cell.metadata, "source": cell.source, **as_run})
    return found


def _check_markers(text: str, blocks: list[source.Block]) -> None:
    sound = set()
    for block in blocks:
        if isinstance(block, source.Code) and "check" in block.options:
            for region in HIDDEN_TESTS.finditer(block.code):
                first = block.first_line + block.code.count("\n", 0, region.start())
                sound |= {first, first + region[0].rstrip().count("\n")}
    for number, line in enumerate(text.split("\n"), 1):
        if _LIKE_A_MARKER.search(line) and number not in sound:
            place = f"between {BEGIN_HIDDEN} and {END_HIDDEN}, in a cell with :check:"
            raise SourceError(number, f"hidden tests lie {place}.")


def _check_asserts(blocks: list[source.Block]) -> None:
    """A function that runs on ranks shares a process with the answer, which could read its asserts or skip them."""
    for block in (each for each in blocks if isinstance(each, source.Code) and "check" in each.options):
        with suppress(SyntaxError):  # which the trial of the exercise reports
            functions = {
                node.name: node for node in ast.walk(ast.parse(block.code)) if isinstance(node, ast.FunctionDef)
            }
            reached = " ".join(re.findall(r"\brun\(\s*(lambda.*|\w+)", block.code))
            while on_ranks := functions.keys() & set(re.findall(r"\w+", reached)):
                function = functions.pop(min(on_ranks))
                reached += f" {ast.unparse(function)}"
                if re.search(r"^ *assert |\bassert_\w+\(", ast.unparse(function), re.MULTILINE):
                    cause = f"{function.name} runs on the ranks, where a student's code could read or skip its asserts."
                    advice = "Return the values, and assert on what runtime.run gives back."
                    raise SourceError(block.first_line + function.lineno - 1, f"{cause} {advice}")
