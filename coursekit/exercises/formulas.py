"""Checking a formula, and recognising the usual ways of getting it wrong."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from random import Random
from typing import Any

from coursekit.exercises.exercise import Answer, Case, Mistake
from coursekit.exercises.harness import call
from coursekit.exercises.outputs import number

_CASES = 12
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Slip:
    """A known mistake, as the change to the right formula's arguments that would produce it."""

    name: str
    feedback: str
    distort: Callable[[Case], Case]


def scaled(**factors: float | Callable[[Case], float]) -> Callable[[Case], Case]:
    """The distortion of a unit mistake: each argument is out by a factor, which may depend on the case."""

    def distort(case: Case) -> Case:
        return case | {name: case.get(name, 1) * (by(case) if callable(by) else by) for name, by in factors.items()}

    return distort


def fixed(**values: Any) -> Callable[[Case], Case]:
    """The distortion of ignoring an argument, or of taking another way through the formula."""
    return lambda case: case | values


class _Dealer(Random):
    """Its `choice` deals from a shuffled pack, so that no seed leaves a kind of case out."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._packs: dict[str, list[Any]] = {}

    def choice(self, seq: Any) -> Any:
        pack = self._packs.setdefault(repr(seq), [])
        if not pack:
            pack += self.sample(seq, len(seq))
        return pack.pop()


def formula_check(
    right: Callable[..., float], draw: Callable[[Random], Case], slips: Sequence[Slip]
) -> Callable[[Answer, Random], None]:
    """A check that compares an answer with `right`, and then with `right` under each slip and each pair of slips."""

    def check(answer: Answer, generator: Random) -> None:
        dealer = _Dealer(generator.getrandbits(64))
        cases = [draw(dealer) for _ in range(_CASES)]
        got = [number(call(answer, *case.values())) for case in cases]

        def matches(case: Case, value: float, made: Sequence[Slip] = ()) -> bool:
            for slip in made:
                case = slip.distort(case)
            return math.isclose(value, right(**case), rel_tol=_TOLERANCE)

        wrong = [(case, value) for case, value in zip(cases, got, strict=True) if not matches(case, value)]
        if not wrong:
            return
        case, value = wrong[0]
        inputs = ", ".join(f"{name}={argument:.10g}" for name, argument in case.items())
        example = f"With {inputs}, it gave {value:.5g} where {right(**case):.5g} is right."
        for made in [*combinations(slips, 1), *combinations(slips, 2)]:
            if all(matches(case, value, made) for case, value in zip(cases, got, strict=True)):
                raise Mistake("+".join(slip.name for slip in made), "\n".join([*(s.feedback for s in made), example]))
        if all(math.isclose(value, right(**case), rel_tol=0.02) for case, value in wrong):
            raise Mistake("rounded", f"That is very close. Did you round the result, or a constant? {example}")
        raise Mistake("wrong-value", f"{example} Work that case by hand, writing the unit beside every number.")

    return check
