"""Which exercises a learner's saved notebooks pass, found by running their checks as the grader does."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from coursekit.classroom.assignment import assignment_of, stock_master
from coursekit.classroom.inbox import MOST_FILE_BYTES
from coursekit.classroom.lab_notes import lab_notes
from coursekit.classroom.marking import Marker
from coursekit.classroom.sandbox import Limits, Outcome, Supervisor, cached, sandbox_command
from coursekit.classroom.student_code import statements
from coursekit.classroom.submission import Submission, parse_submission, written_answer
from coursekit.errors import InputError
from coursekit.textfiles import display_name, too_large

_CACHE = ".progress"


@dataclass(frozen=True)
class LabProgress:
    """One notebook. `trouble` is why it could not be checked."""

    path: Path
    code: dict[str, Outcome] = field(default_factory=dict)
    written: dict[str, bool] = field(default_factory=dict)  # whether each has an answer
    trouble: str = ""


def progress(folder: Path, only_lab: int | None = None) -> Iterator[LabProgress]:
    """Each lab in `folder` or its `labs/`, under any name. A check is run again only if its answer has changed."""
    if only_lab is not None:
        lab_notes(only_lab)  # refuses a lab that does not exist
    is_empty, sandbox = True, None
    with suppress(InputError):  # the notebooks are the learner's own, so they may run without one
        sandbox = sandbox_command([])
    for path in sorted([*folder.glob("labs/[!.]*.ipynb"), *folder.glob("[!.]*.ipynb")]):
        try:
            notebook = _read(path)
            if notebook.lab is None or only_lab not in (None, notebook.lab):
                continue
            found = _check(path, notebook.lab, notebook, folder / _CACHE, sandbox)
        except InputError as error:
            found = LabProgress(path, trouble=str(error))
        is_empty = False
        yield found
    if is_empty:
        wanted = "labs" if only_lab is None else f"lab {only_lab}"
        raise InputError(f"{display_name(folder)} has no {wanted}. Name the folder that `coursekit start` made.")


def _read(path: Path) -> Submission:
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise too_large(MOST_FILE_BYTES)
        return parse_submission(path.read_bytes())
    except OSError as error:
        raise InputError(str(error.strerror)) from None


def _check(path: Path, lab: int, notebook: Submission, cache: Path, sandbox: list[str] | None) -> LabProgress:
    assignment, seed, limits = assignment_of(lab, stock_master(lab), {}), seed_of(notebook), Limits()
    with Supervisor([lab], limits, sandbox=sandbox) as supervisor:
        run = cached(cache / f"{assignment.name}.json", supervisor.run, limits)
        marks = Marker(assignment, may_replay=bool(sandbox)).mark(notebook.cells, run, seeds=(seed, seed))
    written = [question for question in assignment.questions if question.is_written]
    return LabProgress(
        path,
        code={exercise: mark.outcome for exercise, mark in marks.items()},
        written={each.id: written_answer(notebook, assignment, each).is_answered for each in written},
    )


def seed_of(notebook: Submission) -> int | str:
    """The seed that `lab` gets when the notebook is run from the top."""
    seed: ast.expr = ast.Constant(0)
    values: dict[str, ast.expr] = {}
    for cell in notebook.cells:
        with suppress(SyntaxError):
            for statement in statements(cell["source"]) if cell["cell_type"] == "code" else ():
                match ast.parse(statement.code).body[0]:
                    case ast.Assign([ast.Name("lab")], ast.Call(ast.Attribute(attr="lab"), _, keywords)):
                        seed = next((each.value for each in keywords if each.arg == "seed"), ast.Constant(0))
                        seed = values.get(ast.unparse(seed), seed)
                    case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                        values[name] = values.get(ast.unparse(value), value)
    try:
        written = ast.literal_eval(seed)
    except (ValueError, TypeError):
        # Another seed would set other problems, and could fail a right answer.
        cause = f"its seed, {ast.unparse(seed)[:60]}, is worked out by code"
        raise InputError(f"{cause}. In its place, write the number or the text that `lab.seed` shows.") from None
    return written if isinstance(written, int) else str(written)
