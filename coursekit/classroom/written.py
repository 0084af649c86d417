"""Where a student wrote an answer in words."""

import re
from typing import NamedTuple

from coursekit.classroom.assignment import Assignment, Cell, Question, role
from coursekit.classroom.submission import Submission

_INVITATION = re.compile(r"\*\*Your answer to [\w.]+\*\*|\*In the notebook, double-click here and write it\.\*")
_LINK_TARGET = re.compile(r"\]\([^()\s]*\)")  # which Colab's copy rewrites
_PROSE_IN_CODE = re.compile(r"""\A\s*["']|^\s*#|(?:[^\W\d]+[,.;:]? ){5}""", re.MULTILINE)
_TELLING_LINE = 15  # characters: a shorter line may be the same as one of the course's by chance
_LEAST_SHARED_WORDS = 3  # with the question and its model answer, for a note to be on their subject
_LONG_NOTE = 200  # characters: too much to pass over, whatever its words or its language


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
        if _grade_id(cell) == question.cell["id"] or f"Your answer to {question.id}." in cell["source"][:60]:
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


def _grade_id(cell: Cell) -> str:
    return str(cell["metadata"]["nbgrader"]["grade_id"])
