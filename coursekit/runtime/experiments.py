"""An experiment that this machine cannot run says so, and the lab goes on."""

from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import fill

from coursekit.runtime.errors import MachineError, RanksStuck

SKIPPED = "○ Skipped:"


@contextmanager
def experiment(name: str) -> Iterator[None]:
    """Leave the block, with the reason, if the machine fails or hangs in it. For code that is known to be right."""
    try:
        yield
    except (MachineError, RanksStuck) as error:
        reason = str(error).partition("\n\n")[0]  # the cause and its fix, without each rank's position
        say_skipped(f'this machine cannot run "{name}": {reason}')


def say_skipped(reason: str) -> None:
    print("\n  ".join(fill(line, 86, subsequent_indent="  ") for line in f"{SKIPPED} {reason}".splitlines() if line))
