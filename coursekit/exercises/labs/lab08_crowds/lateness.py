"""Exercise 8.5: who kept the others waiting."""

from random import Random

import numpy as np
import torch.distributed as dist

from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.outputs import name_the_mistake, number
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch
from coursekit.quantities import Floats


def _cases(seed: int, ranks: int) -> list[Floats]:
    """Each rank's seconds, several times over. On three ranks, these are all of the orders of arrival."""
    waits = 0.002 + np.random.default_rng(seed).uniform(0.005, 0.02) * np.arange(ranks)
    return [np.roll(order, shift) for order in (waits, waits[::-1]) for shift in (0, 1, -1)]


def _find(rank: int, answer: Answer, seed: int) -> list[float]:
    with watch():
        return [number(call(answer, float(waits[rank])), "a rank") for waits in _cases(seed, dist.get_world_size())]


def _check(answer: Answer, generator: Random) -> None:
    seed = generator.randrange(2**31)
    for outcomes in rank_runs(_find, answer, seed):
        got, cases = np.array(list(outcomes)), np.array(_cases(seed, len(outcomes)))
        for said, waits in zip(got.T, cases, strict=True):
            if (said != waits.argmin()).any():
                known = [
                    ("blamed-the-victim", cases.argmax(1), "That rank spent longest in the collective. It came first."),
                    ("time-for-rank", cases.min(1), "Return the rank, not its time."),
                ]
                name_the_mistake(got, known)
                raise Mistake(
                    "wrong-value",
                    f"With times of {waits.round(3)}, all should name {waits.argmin()}. They said {said.tolist()}.",
                )


LATECOMER = Exercise(
    id="8.5",
    title="Who was late?",
    hints=(
        "Everyone leaves a collective at about the same moment. What does that say about the last to enter it?",
        "Put your seconds in your own place in a tensor of zeros, all-reduce it, and take `argmin`.",
    ),
    check=_check,
)
