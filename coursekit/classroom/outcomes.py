"""What is sent to the judge, and what comes back."""

import re
from dataclasses import dataclass

MOST_FEEDBACK = 4_000  # characters
MACHINE_FAILED = "machine-failed"  # in place of a mistake, until the supervisor has tried again
BEGIN_HIDDEN, END_HIDDEN = "### BEGIN HIDDEN TESTS", "### END HIDDEN TESTS"
HIDDEN_TESTS = re.compile(rf"^[ \t]*{BEGIN_HIDDEN}\n.*?^[ \t]*{END_HIDDEN}$\n?", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One reading of one answer, with the instructor's check of it."""

    answer: tuple[str, ...]  # the student's statements
    names: tuple[str, ...]  # what the check takes from them
    setting: tuple[str, ...]  # the course's statements that the check needs
    check: str
    seed: int | str  # of the student's copy
    hidden_seed: int | str  # of the inputs on which it is graded


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """`mistake` is None for a pass. `points` is set only where an instructor's own check gave a number."""

    mistake: str | None = None
    feedback: str = ""
    points: float | None = None


def first_hidden_line(check: str) -> int | None:
    """From there on, an answer may have seen hidden inputs."""
    return check.count("\n", 0, region.start()) + 1 if (region := HIDDEN_TESTS.search(check)) else None
