"""A feedback page for each student, and the class's summary. Each is one file that loads nothing and runs nothing."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from statistics import mean

import jinja2

from coursekit.classroom.assignment import Question
from coursekit.classroom.results import ClassResults, Line, Result, figure
from coursekit.classroom.roster import Student

_COLUMNS = ("Full marks", "Part", "Wrong", "No answer", "To mark")


@dataclass(frozen=True)
class CommonMistake:
    exercise: str
    name: str
    students: list[Student]
    example: str  # the feedback that the first of them got


def common_mistakes(everyone: ClassResults) -> list[CommonMistake]:
    """The commonest first. An answer with two slips counts under each, and an unanswered exercise under none."""
    made: dict[tuple[str, str], list[tuple[Student, str]]] = defaultdict(list)
    for result in everyone.graded:
        for line in result.lines:
            if line.mark and line.mark.outcome.mistake not in (None, "unsolved"):
                for name in str(line.mark.outcome.mistake).split("+"):
                    made[line.question.id, name].append((result.student, line.mark.outcome.feedback))
    found = [CommonMistake(*mistake, [who for who, _ in cases], cases[0][1]) for mistake, cases in made.items()]
    return sorted(found, key=lambda each: (-len(each.students), each.exercise, each.name))


def feedback_page(everyone: ClassResults, result: Result) -> str:
    return _templates().get_template("feedback.html").render(everyone=everyone, result=result)


def summary_page(everyone: ClassResults) -> str:
    rows = [(each, *_standing(everyone, each)) for each in everyone.assignment.questions]
    return (
        _templates()
        .get_template("summary.html")
        .render(everyone=everyone, columns=_COLUMNS, rows=rows, mistakes=common_mistakes(everyone))
    )


def _standing(everyone: ClassResults, question: Question) -> tuple[float | None, list[int]]:
    """The mean, and the number of students in each of `_COLUMNS`."""
    lines = [line for result in everyone.graded for line in result.lines if line.question.id == question.id]
    counts = Counter(map(_column, lines))
    known = [line.points for line in lines if line.points is not None]
    return mean(known) if known else None, [counts[column] for column in _COLUMNS]


def _column(line: Line) -> str:
    if line.points is None:
        return "To mark"
    if line.points >= line.question.points:
        return "Full marks"
    if line.points:
        return "Part"
    is_blank = line.mark.outcome.mistake == "unsolved" if line.mark else not line.answer
    return "No answer" if is_blank else "Wrong"


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("coursekit.classroom")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["figure"] = lambda points: figure(points, "–")
    return environment
