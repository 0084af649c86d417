"""Exercises 8.1 and 8.2: the cost of a rare slow link, and of a hash."""

from collections.abc import Callable
from itertools import product
from random import Random

import numpy as np

from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Case, Exercise
from coursekit.exercises.formulas import Slip, formula_check
from coursekit.exercises.outputs import number
from coursekit.exercises.verdicts import Mistake
from coursekit.fabric import congestion

_TRIALS = 500
_TOLERANCE = 0.06  # over five standard errors of that many trials


def _job(generator: Random) -> Case:
    return {
        "compute": generator.randrange(10, 40) / 10,
        "communication": generator.randrange(2, 10) / 10,
        "links": generator.choice([512, 2048, 8192]),
        "chance": generator.choice([1e-4, 2e-4, 5e-4]),
        "factor": generator.choice([2, 4]),
    }


def _seconds(
    compute: float,
    communication: float,
    links: int,
    chance: float,
    factor: float,
    *,
    odds: Callable[[int, float], float] = congestion.chance_of_any,
) -> float:
    return compute + communication * (1 + (factor - 1) * odds(links, chance))


_SLIPS = (
    Slip(
        "one-link",
        "That is the cost of one link's risk. Any of them can slow everyone.",
        lambda case: case | {"links": 1},
    ),
    Slip(
        "chances-added",
        "links × chance is the expected number of bad links. Two do no more harm than one: find the chance of none.",
        lambda case: case | {"odds": lambda links, chance: links * chance},
    ),
    Slip(
        "compute-slowed",
        "A slow link leaves the compute as it was.",
        lambda case: case | {"compute": 0, "communication": case["compute"] + case["communication"]},
    ),
    Slip(
        "healthy-time-twice",
        "The slow time replaces the healthy one, so the extra is factor - 1.",
        lambda case: case | {"factor": case["factor"] + 1},
    ),
)

STRAGGLER = Exercise(
    id="8.1",
    title="Predict a straggler's cost",
    hints=(
        "There are two cases: every link is good, or at least one is not. Weight the two step times by their chances.",
        "Every link is good with probability `(1 - chance) ** links`.",
    ),
    check=formula_check(_seconds, _job, _SLIPS),
    draw=_job,
)


def _near(mean: float, expected: float) -> bool:
    return abs(mean / expected - 1) < _TOLERANCE


def _check_hashing(answer: Answer, generator: Random) -> None:
    draws = np.random.default_rng(generator.randrange(2**31))
    for (flows, paths), queue_pairs in product([(32, 32), (48, 16)], [1, 4, 8]):
        got = [number(call(answer, flows, paths, queue_pairs, draws)) for _ in range(_TRIALS)]
        right, mean = congestion.fullest_bin(flows * queue_pairs, paths) / queue_pairs, float(np.mean(got))
        example = f"With {flows=}, {paths=} and {queue_pairs=}, your mean is {mean:.2f}, and should be {right:.2f}."
        if len(set(got)) == 1:
            raise Mistake(
                "not-random", f"Every call gave the same. Draw from rng, and take the fullest path. {example}"
            )
        if _near(mean, right):
            continue
        if _near(mean, right * queue_pairs):
            raise Mistake("pieces-for-flows", f"Each queue pair carries only its share of a flow. {example}")
        if _near(mean, congestion.fullest_bin(flows, paths)):
            raise Mistake("hashed-together", f"Each queue pair draws a path of its own. {example}")
        raise Mistake("wrong-value", example)


HASHING = Exercise(
    id="8.2",
    title="Throw the flows",
    hints=(
        "`rng.integers(paths, size=...)` draws a path for each queue pair, and `np.bincount` counts them.",
        "Draw `flows * queue_pairs` paths, and divide the largest count by `queue_pairs`.",
    ),
    check=_check_hashing,
)
