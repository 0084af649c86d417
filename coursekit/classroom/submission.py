"""One student's notebook, reduced to what grading reads, and the written answers in it.

Nothing else in the file is kept or trusted.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from coursekit.classroom.assignment import Assignment, Question
from coursekit.errors import InputError
from coursekit.exercises.exercise import printed_verdicts
from coursekit.publishing.files import digest
from coursekit.publishing.ipynb import Cell, plain_id, role
from coursekit.textfiles import decoded, tidy

MOST_CELLS = 2_000
MOST_CHARACTERS = 1_000_000  # in all of the cells' sources

_INVITATION = re.compile(r"\*\*Your answer to [\w.]+\*\*|\*In the notebook, double-click here and write it\.\*")
_LINK_TARGET = re.compile(r"\]\([^()\s]*\)")  # which Colab's copy rewrites
_PROSE_IN_CODE = re.compile(r"""\A\s*["']|^\s*#|(?:[^\W\d]+[,.;:]? ){5}""", re.MULTILINE)
_TELLING_LINE = 15  # characters: a shorter line may be the same as one of the course's by chance
_LEAST_SHARED_WORDS = 3  # with the question and its model answer, for a note to be on their subject
_LONG_NOTE = 200  # characters: too much to pass over, whatever its words or its language


@dataclass(frozen=True)
class Submission:
    cells: list[Cell]
    seeds: list[str]  # those that it carries, which say whose copy it was
    lab: int | None

    @property
    def digest(self) -> str:
        """The same for two files that differ only in their outputs."""
        return digest([cell["source"] for cell in self.cells])


def parse_submission(content: bytes) -> Submission:
    """Raises InputError with the cause, for the caller to put a file's name to."""
    text = "".join(decoded([content], limit=len(content) * 4 + 1))
    if not text.lstrip().startswith("{"):
        raise InputError("it is not a notebook")
    try:
        notebook = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"the notebook is damaged or cut short at line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise InputError("the notebook is nested too deeply, or holds an enormous number") from None
    if not isinstance(notebook.get("cells"), list):
        raise InputError("it is JSON, but has no cells")
    if len(notebook["cells"]) > MOST_CELLS:
        raise InputError(f"it has more than the limit of {MOST_CELLS:,} cells")
    cells = [_cell(cell, number) for number, cell in enumerate(notebook["cells"], 1)]
    if sum(len(cell["source"]) for cell in cells) > MOST_CHARACTERS:
        raise InputError(f"its cells hold more than the limit of {MOST_CHARACTERS:,} characters")
    code = "\n".join(cell["source"] for cell in cells if cell["cell_type"] == "code")
    seeds = [_within(notebook, "metadata", "coursekit", "seed"), *re.findall(r"seed *= *[\"'](\w+)[\"']", code)]
    lab = re.search(r"^ *lab *= *exercises\.lab\(\s*(?:number *= *)?(\d{1,3})\b", code, re.MULTILINE)
    return Submission(cells, [seed for seed in seeds if isinstance(seed, str)], int(lab[1]) if lab else None)


def _cell(cell: Any, number: int) -> Cell:
    source = _within(cell, "source")
    lines = [source] if isinstance(source, str) else source
    if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
        raise InputError(f"the notebook is damaged: cell {number} has no text")
    names = [_within(cell, "metadata", "nbgrader", "grade_id"), cell.get("id")]
    name = next((each for each in names if isinstance(each, str) and re.match("(exercise|check|written)-", each)), "")
    count, text = cell.get("execution_count"), "".join(lines).encode("utf-8", "replace").decode()
    return {
        "cell_type": "code" if cell.get("cell_type") == "code" else "markdown",
        "source": tidy(text),
        # True also of the course's text in an earlier edition, which today's lab no longer has.
        "is_as_published": cell.get("id") == plain_id(text),
        "metadata": {"nbgrader": {"grade_id": name}},
        "execution_count": count if isinstance(count, int) else None,
        "verdicts": _verdicts(cell, name, text),
    }


def _verdicts(cell: dict[str, Any], name: str, source: str) -> dict[str, bool]:
    """Whether each exercise passed, by the cell's saved output. Anyone can edit that, so it earns nothing."""
    outputs = cell["outputs"] if isinstance(cell.get("outputs"), list) else []
    texts = [text for each in outputs if isinstance(text := _within(each, "text"), str | list)]
    printed = printed_verdicts("\n".join("".join(map(str, text)) for text in texts))
    # An instructor's own check prints no verdict, and passes unless it raises.
    if name.startswith("check-") and cell.get("execution_count") and re.search(r"^ *assert\b", source, re.MULTILINE):
        has_raised = any(_within(each, "output_type") == "error" for each in outputs)
        return {name.removeprefix("check-").replace("_", "."): not has_raised} | printed
    return printed


def _within(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class WrittenAnswer(NamedTuple):
    """`text` waits for a marker. Unless `is_answered`, it only might be the answer. `notes` are about other things."""

    text: str
    is_answered: bool
    notes: str = ""


def written_answer(submission: Submission, assignment: Assignment, question: Question) -> WrittenAnswer:
    """What is in the answer's own cell, under the question, or under a line that names it."""
    number, earlier = re.escape(question.id), assignment.master["metadata"]["coursekit"].get("earlier_lines", ())
    given = {*earlier, *(line for cell in assignment.master["cells"] for line in lines_of(cell))}
    heading = re.compile(rf"^#+ Exercise {number}[:.] ", re.MULTILINE)
    answers, notes, is_under_question = [], [], False
    for cell in submission.cells:
        is_its_cell = cell["metadata"]["nbgrader"]["grade_id"] == question.cell["id"]
        if is_its_cell or f"Your answer to {question.id}." in cell["source"][:60]:
            answers.append(_INVITATION.sub("", cell["source"]).strip())
            is_under_question = True
            continue
        text = _added(cell, given)
        if heading.search(cell["source"]):
            is_under_question = True
        elif role(cell) or (cell["source"].strip() and not text):
            is_under_question = False
        if cell["cell_type"] == "code" and not _PROSE_IN_CODE.search(text):
            continue
        if is_under_question or any(_opens_with(number, line) for line in text.splitlines(keepends=True)):
            answers.append(text)
            is_under_question |= cell["cell_type"] != "code"  # a label may have a cell to itself
        elif not role(cell) and (cell["cell_type"] != "code" or not re.search(r"[=(]", text)):
            notes.append(text)  # and not code, commented out or not
    if any(answers):
        return WrittenAnswer(_joined(answers), is_answered=True, notes=_joined(notes))
    asked = [cell["source"] for cell in assignment.master["cells"] if heading.search(cell["source"])]
    subject = _long_words(" ".join([*asked, question.model_answer]))
    if any(len(note) > _LONG_NOTE or len(_long_words(note) & subject) >= _LEAST_SHARED_WORDS for note in notes):
        return WrittenAnswer(_joined(notes), is_answered=False)
    return WrittenAnswer("", is_answered=False, notes=_joined(notes))


def lines_of(cell: Cell) -> list[str]:
    return [" ".join(_LINK_TARGET.sub("]", line).split()) for line in cell["source"].split("\n")]


def _added(cell: Cell, given: set[str]) -> str:
    """What the student wrote in a cell: all of one of their own, or their lines in one of the course's."""
    if cell["is_as_published"] or "This copy belongs to" in cell["source"][:60]:
        return ""
    source = _INVITATION.sub("", cell["source"])
    lines = list(zip(source.split("\n"), lines_of({"source": source}), strict=True))
    is_the_courses = any(len(plain) > _TELLING_LINE and plain in given for _, plain in lines)
    if is_the_courses or all(plain in given for _, plain in lines):
        return "\n".join(line for line, plain in lines if not plain or plain not in given).strip()
    return source.strip()


def _opens_with(number: str, line: str) -> bool:
    """As `Answer to 3.6` and `3.6:` do, and `3.6 GB/s` does not."""
    in_words = rf"(((my )?answer( to| for)?|exercise|ex\.?|question|q) *)+{number}(?!\.?\d)"
    return bool(re.match(rf"\W*({in_words}|{number}([:)*\n]|\.\s| [-–—]))", line[:200], re.IGNORECASE))


def _long_words(text: str) -> set[str]:
    """Their stems, roughly. Short words are in any sentence."""
    return {word[:5] for word in re.findall(r"[^\W\d]{5,}", text.casefold())}


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, dict.fromkeys(texts)))
