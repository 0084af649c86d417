"""A lab's marks, as they are reported."""

from dataclasses import dataclass, field

from coursekit.classroom.assignment import Assignment, Question
from coursekit.classroom.marking import Mark
from coursekit.classroom.roster import Student


@dataclass(frozen=True, kw_only=True)
class Line:
    """One student on one question. `points` is None while a written answer waits for its marker."""

    question: Question
    points: float | None
    answer: str
    mark: Mark | None  # for code
    comment: str = ""
    is_manual: bool = False


@dataclass(frozen=True)
class Result:
    """A student with no `lines` has no mark, which is not a zero. The notes say why."""

    student: Student
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        return "no mark" if not self.lines else "to be marked" if self.points() is None else "marked"

    def points(self, *, written: bool | None = None) -> float | None:
        """The total, or that of the written answers or of the code alone. None until all of its parts are known."""
        parts = [line.points for line in self.lines if written in (None, line.question.is_written)]
        return None if not self.lines or None in parts else sum(filter(None, parts))


@dataclass(frozen=True)
class ClassResults:
    assignment: Assignment
    results: list[Result]
    strays: list[str]

    @property
    def graded(self) -> list[Result]:
        return [result for result in self.results if result.lines]

    @property
    def waiting(self) -> int:
        """How many written answers have still to be marked."""
        return sum(line.points is None for result in self.results for line in result.lines)

    @property
    def problems(self) -> list[str]:
        return [f"{result.student.label}: {note}" for result in self.results for note in result.notes] + self.strays

    def possible(self, *, written: bool | None = None) -> float:
        return sum(each.points for each in self.assignment.questions if written in (None, each.is_written))


def figure(points: float | None, unknown: str = "") -> str:
    return unknown if points is None else f"{round(points, 2):g}"
