"""Exercise 3.1: the bytes that a ring sends."""

from random import Random

from coursekit import collectives
from coursekit.exercises.exercise import Case, Exercise
from coursekit.exercises.formulas import Slip, formula_check, scaled


def _layer(generator: Random) -> Case:
    return {
        "shard_elements": generator.randrange(10, 200) * 10**6,
        "element_bytes": generator.choice([2, 4]),
        "ranks": generator.choice([3, 4, 6, 8, 16]),
    }


def _bytes_sent(shard_elements: float, element_bytes: float, ranks: int) -> float:
    return float(collectives.bus_factor("all_gather", ranks) * shard_elements * element_bytes * ranks)


def _times(case: Case, factor: float) -> Case:
    return scaled("shard_elements", factor)(case)


_SLIPS = (
    Slip(
        "shard-for-size",
        "The factor (n-1)/n applies to the whole gathered array, which is n shards.",
        lambda case: _times(case, 1 / case["ranks"]),
    ),
    Slip("elements-for-bytes", "That is elements. Multiply by their size.", lambda case: case | {"element_bytes": 1}),
    Slip(
        "two-laps",
        "That is twice too much. An all-gather is one lap, and only the bytes sent count, not those received too.",
        scaled("shard_elements", 2),
    ),
    Slip(
        "one-round-too-many",
        "A lap is n - 1 rounds: no shard needs to come back to its owner.",
        lambda case: _times(case, case["ranks"] / (case["ranks"] - 1)),
    ),
    Slip(
        "own-shard-only",
        "A rank sends its own shard, and then forwards others'. It sends one in every round.",
        lambda case: _times(case, 1 / (case["ranks"] - 1)),
    ),
    Slip("all-ranks", "That is the total for all ranks. Give one rank's.", lambda case: _times(case, case["ranks"])),
)

BYTES_SENT = Exercise(
    id="3.1",
    title="Count the bytes",
    hints=(
        "How many rounds are there in one lap, and how much does a rank send in each?",
        "There are `ranks - 1` rounds, and in each a rank sends one shard.",
    ),
    check=formula_check(_bytes_sent, _layer, _SLIPS),
    draw=_layer,
)
