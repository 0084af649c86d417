"""Catching rank code that takes its rank count from the notebook's `machine`.

A check runs it on another number of ranks, where the wrong result would look like some other mistake.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from coursekit import runtime
from coursekit.exercises.verdicts import Mistake


@contextmanager
def refusing_machine_ranks() -> Iterator[None]:
    """Inside a rank: a decorator for the function that calls the learner's."""

    def ranks(machine: runtime.Machine) -> int:
        if machine is not runtime.machine():
            raise Mistake(
                "machine-ranks",
                "`machine.ranks` is the notebook's usual count, but a function can be run on any number of ranks, "
                "as it is here. Ask dist.get_world_size().",
            )
        return int(vars(machine)["ranks"])

    with patch.object(runtime.Machine, "ranks", property(ranks), create=True):
        yield
