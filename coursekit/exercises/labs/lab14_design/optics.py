"""Exercise 14.1: the power of a fabric's transceivers."""

from itertools import cycle, product
from random import Random

from coursekit.exercises.exercise import Answer, Case, Exercise
from coursekit.exercises.formulas import Slip, formula_check, scaled


def _watts(
    nics: int, tiers: int, oversubscription: float, watts_per_end: float, lowest: float = 1, compounding: bool = False
) -> float:
    upper = sum(oversubscription ** -(level if compounding else 1) for level in range(1, tiers))
    return 2 * nics * (lowest + upper) * watts_per_end


def _fabric(generator: Random) -> Case:
    return {
        "nics": 256 * generator.randrange(2, 9),
        "tiers": generator.choice([2, 3, 3]),
        "oversubscription": generator.choice([1, 2, 3, 3, 7]),
        "watts_per_end": generator.choice([8.5, 12, 17]),
    }


_SLIPS = (
    Slip("one-end", "A fibre has a transceiver at each of its two ends.", scaled("watts_per_end", 0.5)),
    Slip(
        "both-directions",
        "One transceiver both sends and receives, so a cable has two, not four.",
        scaled("watts_per_end", 2),
    ),
    Slip("kilowatts", "That is in kilowatts. Return watts.", scaled("watts_per_end", 1e-3)),
    Slip("taper-ignored", "A taper leaves fewer cables above the leaves.", lambda case: case | {"oversubscription": 1}),
    Slip(
        "nics-tapered",
        "Every NIC has its own cable, whatever the taper.",
        lambda case: case | {"lowest": 1 / case["oversubscription"]},
    ),
    Slip("nics-left-out", "The cables from the NICs to the leaves count too.", lambda case: case | {"lowest": 0}),
    Slip(
        "tapered-twice",
        "Only the leaves are tapered. A spine has as many cables up as down.",
        lambda case: case | {"compounding": True},
    ),
)


def _check(answer: Answer, generator: Random) -> None:
    """Every shape of tree in turn, since some slips show only on one that is both deep and tapered."""
    shapes = cycle(product([3, 2], [3, 1, 2, 7]))

    def draw(generator: Random) -> Case:
        tiers, taper = next(shapes)
        return _fabric(generator) | {"tiers": tiers, "oversubscription": taper}

    formula_check(_watts, draw, _SLIPS)(answer, generator)


POWER = Exercise(
    id="14.1",
    title="Predict the optics' power",
    hints=(
        "Count the cables below each tier of switches in turn, starting with one for each NIC.",
        "There are `nics` cables below the leaves, and `nics / oversubscription` below each of the other `tiers - 1` "
        "tiers. Each has two ends.",
    ),
    check=_check,
    draw=_fabric,
)
