"""Exercises 6.1, 6.2 and 6.4, which need no ranks: a bisection, every way to cut, and a ring's order."""

import math
from collections.abc import Callable
from random import Random
from typing import Any

from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Case, Exercise
from coursekit.exercises.formulas import Slip, formula_check, scaled
from coursekit.exercises.outputs import integers, wrong_type
from coursekit.exercises.verdicts import Mistake
from coursekit.units import GB


def _tree(generator: Random) -> Case:
    down, up = generator.choice([(32, 32), (48, 16), (40, 20), (56, 8), (24, 32)])
    return {
        "leaves": 2 * generator.randrange(1, 17),
        "down": down,
        "up": up,
        "gbits": generator.choice([200, 400, 800]),
    }


def _bisection(leaves: int, down: int, up: int, gbits: float, *, ports: Callable[[int, int], int] = min) -> float:
    return leaves / 2 * ports(down, up) * gbits * GB / 8


_SLIPS = (
    Slip("bits-for-bytes", "You took bits for bytes. The ports are in Gb/s.", scaled("gbits", 8)),
    Slip("missing-giga", "The ports' rate is in giga: multiply it by 1e9.", scaled("gbits", 1 / GB)),
    Slip("both-directions", "Only half of the leaves send across the cut in one direction.", scaled("leaves", 2)),
    Slip(
        "taper-ignored", "Whatever crosses must fit the uplinks.", lambda case: case | {"ports": lambda down, up: down}
    ),
    Slip(
        "spare-uplinks",
        "A leaf with more uplinks than hosts cannot fill them all.",
        lambda case: case | {"ports": lambda down, up: up},
    ),
)

BISECTION = Exercise(
    id="6.1",
    title="Predict the bisection",
    hints=(
        "The narrowest cut keeps each leaf's hosts together. How much can one leaf send to the other half?",
        "Each of `leaves / 2` leaves sends through `min(down, up)` ports.",
    ),
    check=formula_check(_bisection, _tree, _SLIPS),
    draw=_tree,
)


def _sides(halves: Any) -> list[frozenset[int]]:
    what = "a list of halves, each a list of ranks"
    try:
        return [frozenset(integers(half, what)) for half in halves]
    except TypeError:
        raise wrong_type(halves, f"Your function should return {what}.") from None


def _check_halves(answer: Answer, generator: Random) -> None:
    for ranks in (4, 2, 3, 5, 6, 7, 8):
        everyone, sides = frozenset(range(ranks)), _sides(call(answer, ranks))
        if odd := [sorted(side) for side in sides if len(side) != ranks // 2 or not side <= everyone]:
            raise Mistake("not-a-half", f"{odd[0]} is not {ranks // 2} different ranks out of {ranks}.")
        cuts = {frozenset([side, everyone - side]) for side in sides}
        right = math.comb(ranks, ranks // 2) // (1 if ranks % 2 else 2)
        if len(cuts) < len(sides):
            raise Mistake(
                "cut-twice", f"With {ranks} ranks you list a cut twice. A half and the rest are the same cut."
            )
        if len(cuts) < right:
            raise Mistake("cuts-missing", f"{ranks} ranks can be cut in {right} ways, and you list {len(cuts)}.")


HALVES = Exercise(
    id="6.2",
    title="Every way to cut",
    hints=(
        "`itertools.combinations(range(n), n // 2)` gives every half. When n is even, it gives every cut twice.",
        "Of a half and its mirror image, exactly one holds rank 0. When n is odd the sides differ in size, so "
        "keep all.",
    ),
    check=_check_halves,
)


def _check_placement(answer: Answer, generator: Random) -> None:
    for _ in range(8):
        pods = generator.randrange(2, 5)
        leaves = generator.sample(range(100), 3 * pods)  # their numbers say nothing about their pods
        switches = [(index % pods, leaf) for index, leaf in enumerate(leaves) for _ in range(generator.randrange(1, 5))]
        generator.shuffle(switches)
        pod_of, leaf_of = (list(column) for column in zip(*switches, strict=True))
        order = integers(call(answer, list(leaf_of), list(pod_of)), "a list of the nodes' numbers")
        if sorted(order) != list(range(len(switches))):
            raise Mistake("not-an-order", f"Return the numbers of the nodes, 0 to {len(switches) - 1}, once each.")
        for name, home in (("leaf", leaf_of), ("pod", pod_of)):
            exits = sum(home[order[place]] != home[order[place - 1]] for place in range(len(order)))
            if exits > len(set(home)):
                raise Mistake(
                    f"{name}-revisited",
                    f"Your ring changes {name} {exits} times, where {len(set(home))} are enough. Finish each {name} "
                    "before you leave it.",
                )


PLACEMENT = Exercise(
    id="6.4",
    title="Place a ring",
    hints=(
        "A ring must leave every leaf and every pod at least once. It can do exactly that.",
        "Sort the nodes' numbers by a key of two parts, with the larger unit first.",
    ),
    check=_check_placement,
)
