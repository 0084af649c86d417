"""An experiment that this machine cannot run says so, and the lab goes on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import fill

from coursekit.runtime.errors import MachineError, RankError, RunError

SKIPPED = "○ Skipped:"


@contextmanager
def experiment(name: str, *, forced: bool = False) -> Iterator[None]:
    """Leave the block, with the reason, if its ranks hang, crash or cannot run. For code that is known to be right.

    A healthy machine may refuse only `forced` settings, so under COURSEKIT_STRICT_CHECKS any other failure is raised.
    """
    try:
        yield
    except RunError as error:
        is_a_slip = isinstance(error, RankError) and not isinstance(error, MachineError)
        if is_a_slip or (not forced and os.environ.get("COURSEKIT_STRICT_CHECKS") == "1"):
            raise
        reason = str(error).partition("\n\n")[0]  # the cause and its fix, without each rank's position
        say_skipped(f'this machine cannot run "{name}": {reason}')


def say_skipped(reason: str) -> None:
    print("\n  ".join(fill(line, 86, subsequent_indent="  ") for line in f"{SKIPPED} {reason}".splitlines() if line))
