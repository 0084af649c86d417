"""Seeded cases that leave no kind out, so that no seed lets a wrong formula through."""

from collections.abc import Callable
from random import Random
from typing import Any

from coursekit.exercises.exercise import Answer


class _Dealer(Random):
    """Its `choice` deals from a shuffled pack: every option comes up once before any comes up again."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._packs: dict[tuple[Any, ...], list[Any]] = {}

    def choice(self, seq: Any) -> Any:
        pack = self._packs.setdefault(tuple(seq), [])
        if not pack:
            pack += self.sample(seq, len(seq))
        return pack.pop()


def dealt(check: Callable[[Answer, Random], None]) -> Callable[[Answer, Random], None]:
    """`check`, with its cases' choices dealt out in turn."""
    return lambda answer, generator: check(answer, _Dealer(generator.getrandbits(64)))
