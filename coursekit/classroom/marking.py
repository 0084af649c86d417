"""The marks for the code in one notebook."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from coursekit.classroom.assignment import Assignment, Cell, Question, exercise_id, role
from coursekit.classroom.outcomes import Attempt, Outcome
from coursekit.classroom.programs import Cells, Program, Reading, program
from coursekit.classroom.statements import Statement, statements

MOST_VERSIONS = 3  # of one function
MOST_ATTEMPTS = 6  # at one exercise

_SUPPLIED = {"lab"}
# The checks hold right answers to compare with. The labs' toy transformer lives beside them.
_REACHES_THE_CHECKS = re.compile(
    r"\bcoursekit(\.| import )(exercises(?!\.transformer| import transformer)|classroom)|\blab\._"
)


@dataclass(frozen=True)
class Mark:
    points: float
    outcome: Outcome
    code: str = ""  # the student's functions, as they were understood


class Marker:
    def __init__(self, assignment: Assignment) -> None:
        self.questions = [question for question in assignment.questions if not question.is_written]
        code = [cell for cell in assignment.master["cells"] if cell["cell_type"] == "code"]
        parsed = [(cell, statements(cell["source"])) for cell in code]
        self._stubs: dict[str, Statement] = {}
        self._exercise_of: dict[str, str] = {}
        for cell, parts in parsed:
            for part in parts:
                if role(cell) == "exercise" and part.is_definition and "raise NotImplementedError" in part.code:
                    (name,) = part.binds
                    self._stubs[name], self._exercise_of[name] = part, exercise_id(cell)
        whole_lab = [parts for _, parts in parsed]
        self._settings = {
            exercise_id(cell): self._setting(parts, whole_lab) for cell, parts in parsed if role(cell) == "check"
        }
        # A check's own variables are no part of what students were given.
        self._course = [parts for cell, parts in parsed if role(cell) != "check"]

    def asks_for(self, question: Question) -> list[str]:
        """The students' functions that the question's check uses."""
        return sorted(self._settings[question.id].outside - _SUPPLIED)

    def recognises(self, cells: Sequence[Cell]) -> bool:
        """Whether a notebook has any of this lab's functions, solved or not."""
        pattern = re.compile(rf"\bdef ({'|'.join(self._stubs)})\b")
        return any(pattern.search(cell["source"]) for cell in cells)

    def mark(
        self,
        cells: Sequence[Cell],
        run: Callable[[Attempt], Outcome],
        *,
        seeds: tuple[int | str, int | str],
        only: Sequence[Question] | None = None,
    ) -> dict[str, Mark]:
        """Each exercise earns the most that any version of its answer does, and later ones build on that version."""
        notebook = _Notebook(cells, self._stubs)
        chosen = {name: (notebook.versions[name] or [stub])[0] for name, stub in self._stubs.items()}
        marks: dict[str, Mark] = {}
        for question in self.questions if only is None else only:
            names = self.asks_for(question)
            if unwritten := [name for name in names if not notebook.versions[name]]:
                marks[question.id] = Mark(0, notebook.why_unwritten(unwritten[0]))
                continue
            tried = []
            for choice, answer in islice(self._readings(notebook, names, chosen), MOST_ATTEMPTS):
                outcome = self._judge(question, answer, run, seeds)
                code = "\n\n".join(choice[name].code for name in names)
                tried.append((Mark(_points(question, outcome), outcome, code), choice, answer))
                if tried[-1][0].points == question.points:
                    break
            mark, chosen, answer = max(tried, key=lambda each: each[0].points)
            marks[question.id] = self._with_causes(mark, answer, chosen, marks)
        return marks

    def _setting(self, check: list[Statement], whole_lab: Cells) -> Program:
        """The course's statements that a check needs to have run before it."""
        needs, made = set[str](), set[str]()
        for part in check:
            needs |= part.needs - made
            made |= part.binds
        return program(needs, whole_lab, supplied={*_SUPPLIED, *self._stubs}, asked_by=next(iter(check), None))

    def _readings(
        self, notebook: "_Notebook", names: list[str], chosen: dict[str, Statement]
    ) -> Iterator[tuple[dict[str, Statement], tuple[str, ...]]]:
        choices = [chosen, *(chosen | {name: version} for name in names for version in notebook.versions[name])]
        seen = set()
        for reading in Reading:
            for choice in choices:
                answer = program(
                    names, notebook.cells, course=self._course, chosen=choice, supplied=_SUPPLIED, reading=reading
                ).code
                if frozenset(answer) not in seen:
                    seen.add(frozenset(answer))
                    yield choice, answer

    def _judge(
        self,
        question: Question,
        answer: tuple[str, ...],
        run: Callable[[Attempt], Outcome],
        seeds: tuple[int | str, int | str],
    ) -> Outcome:
        if any(map(_REACHES_THE_CHECKS.search, answer)):
            return Outcome(mistake="uses-the-checks", feedback="Your answer reaches into the course's own checks.")
        names, setting = tuple(self.asks_for(question)), self._settings[question.id].code
        check = question.cell["source"]
        return run(
            Attempt(answer=answer, names=names, setting=setting, check=check, seed=seeds[0], hidden_seed=seeds[1])
        )

    def _with_causes(
        self, mark: Mark, answer: tuple[str, ...], chosen: dict[str, Statement], earlier: dict[str, Mark]
    ) -> Mark:
        """Point to an earlier answer that this one calls and that failed, since that is where to look first."""
        failed = [
            f"{name} from exercise {exercise}"
            for name, exercise in self._exercise_of.items()
            if chosen[name].code in answer and exercise in earlier and earlier[exercise].outcome.mistake
        ]
        if not (failed and mark.outcome.mistake):
            return mark
        feedback = f"{mark.outcome.feedback}\nIt uses your {' and '.join(failed)}, which did not pass.".strip()
        return replace(mark, outcome=replace(mark.outcome, feedback=feedback))


class _Notebook:
    """A student's code, and their versions of each function that they were asked for, likeliest first."""

    def __init__(self, cells: Sequence[Cell], stubs: dict[str, Statement]) -> None:
        self.cells: list[list[Statement]] = []
        self._unreadable: list[tuple[str, SyntaxError]] = []
        when_run = []
        # One key, pressed by accident, turns a cell of code into one of text.
        for cell in (each for each in cells if each["cell_type"] == "code" or role(each) == "exercise"):
            try:
                self.cells.append(statements(cell["source"]))
                when_run.append(cell.get("execution_count") or 0)
            except SyntaxError as error:
                self._unreadable.append((cell["source"], error))
        order = sorted(range(len(self.cells)), key=lambda index: (when_run[index], index))
        newest_first = [part for index in order for part in self.cells[index]][::-1]
        self.versions = {}
        for name, stub in stubs.items():
            written = (part for part in newest_first if name in part.binds and part.code != stub.code)
            self.versions[name] = list({part.code: part for part in written}.values())[:MOST_VERSIONS]

    def why_unwritten(self, name: str) -> Outcome:
        for source, error in self._unreadable:
            if re.search(rf"\bdef {name}\b", source):
                where = f", at line {error.lineno}" if error.lineno else ""
                return Outcome(mistake="syntax-error", feedback=f"The cell with {name} cannot run{where}: {error.msg}.")
        return Outcome(mistake="unsolved", feedback=f"{name} has not been written, or has been given another name.")


def _points(question: Question, outcome: Outcome) -> float:
    if outcome.points is not None:
        return min(outcome.points, question.points)
    return question.points * (1 if outcome.mistake is None else question.credit.get(outcome.mistake, 0))
