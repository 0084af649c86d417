"""Where a student wrote an answer in words."""

import re
from typing import NamedTuple

from coursekit.classroom.assignment import Assignment, Cell, Question, role
from coursekit.classroom.submission import Submission

_INVITATION = re.compile(r"\*\*Your answer to [\w.]+\*\*|\*In the notebook, double-click here and write it\.\*")
_LINK_TARGET = re.compile(r"\]\([^()\s]*\)")  # which Colab's copy rewrites


class WrittenAnswer(NamedTuple):
    """`text` is what a marker should read. Stray notes are in it, but do not make the question answered."""

    text: str
    is_answered: bool


def written_answer(submission: Submission, assignment: Assignment, question: Question) -> WrittenAnswer:
    """The answer's own cell. Failing that, a student's cell answers if it is under the question, or names it."""
    cells, named = submission.cells, f"Your answer to {question.id}."
    meant = [cell for cell in cells if _grade_id(cell) == question.cell["id"] or named in cell["source"][:60]]
    if answers := [text for cell in meant if (text := _INVITATION.sub("", cell["source"]).strip())]:
        return WrittenAnswer("\n\n".join(dict.fromkeys(answers)), is_answered=True)

    given = {_words(cell) for cell in assignment.master["cells"]}

    def is_own(cell: Cell) -> bool:
        is_notice = "This copy belongs to" in cell["source"]
        return not (role(cell) or cell["is_as_published"] or is_notice or _words(cell) in given)

    def is_note(cell: Cell) -> bool:
        return cell["cell_type"] != "code" and is_own(cell) and bool(cell["source"].strip())

    if not (notes := [cell["source"] for cell in cells if is_note(cell)]):
        return WrittenAnswer("", is_answered=False)
    number = re.escape(question.id)
    heading = re.compile(rf"^#+ Exercise {number}[:.] ", re.MULTILINE)
    is_answered = is_under_question = False
    for cell in cells:
        if _grade_id(cell) == question.cell["id"] or heading.search(cell["source"]):
            is_under_question = True
        elif not is_own(cell):
            is_under_question = False
        is_answered |= is_note(cell) and (is_under_question or _opens_with(number, cell["source"]))
    # A marker sees all of the notes, so that an answer in an odd place is never marked as none.
    return WrittenAnswer("\n\n".join(["[The answer's own cell is empty or gone. Elsewhere:]", *notes]), is_answered)


def _opens_with(number: str, note: str) -> bool:
    """As `Answer to 3.6` and `3.6:` do, and `3.6 GB/s` does not."""
    in_words = rf"(((my )?answer( to| for)?|exercise|ex\.?|question|q) *)+{number}(?!\.?\d)"
    return bool(re.match(rf"\W*({in_words}|{number}([:)*\n]|\.\s| [-–—]))", note[:200], re.IGNORECASE))


def _grade_id(cell: Cell) -> str:
    return str(cell["metadata"]["nbgrader"]["grade_id"])


def _words(cell: Cell) -> str:
    return " ".join(_LINK_TARGET.sub("]", cell["source"]).split())
