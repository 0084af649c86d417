"""Exercises 7.1, 7.2 and 7.5, which need no ranks: a torus's all-to-all and its hops, and a pod's slices."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product, repeat
from random import Random

import numpy as np

from coursekit import fabric
from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Case, Exercise
from coursekit.exercises.formulas import Slip, formula_check, scaled
from coursekit.exercises.outputs import name_the_mistake, number, pair
from coursekit.exercises.verdicts import Mistake
from coursekit.units import GB


def _slice(generator: Random) -> Case:
    return {
        "size": generator.randrange(1, 9) * 10**8,
        "side": generator.choice([4, 8, 16]),
        "axes": generator.choice([2, 3]),
        "headline_gbytes": generator.choice([90, 180, 200]),
    }


def _seconds(size: float, side: int, axes: int, headline_gbytes: float) -> float:
    return size * side / (8 * headline_gbytes * GB / 2)


_SLIPS = (
    Slip(
        "both-directions",
        "That is half the time. The headline sums a link's two directions, so halve it; and count each severed link "
        "once.",
        scaled("headline_gbytes", 2),
    ),
    Slip("bits-for-bytes", "The headline is in GB/s, bytes already: do not divide by 8.", scaled("size", 8)),
    Slip(
        "wraparound-forgotten",
        "That is twice the time. A cut severs each ring in two places, and only a quarter of the data crosses "
        "each way.",
        scaled("size", 2),
    ),
    Slip("missing-giga", "The rate is in giga: multiply it by 1e9.", scaled("headline_gbytes", 1 / GB)),
    Slip(
        "all-axes-cut",
        "A cut across one axis severs no link of the others.",
        lambda case: scaled("headline_gbytes", case["axes"])(case),
    ),
)

ALLTOALL = Exercise(
    id="7.1",
    title="Predict a torus's all-to-all",
    hints=(
        "Cut the torus in half. How many bytes go from left to right, and how many links do they have?",
        "Half of the `side ** axes` chips each send half of `size`, over `2 * side ** (axes - 1)` links.",
    ),
    check=formula_check(_seconds, _slice, _SLIPS),
    draw=_slice,
)


@cache
def _axis(length: int, wrap: bool) -> fabric.Topology:
    return fabric.torus((length,), bandwidth=1, wrap=wrap)


def _hops(a: Sequence[int], b: Sequence[int], shape: Sequence[int], wraps: Iterable[bool]) -> int:
    return sum(_axis(length, wrap).hops(x, y) for x, y, length, wrap in zip(a, b, shape, wraps, strict=False))


def _check_hops(answer: Answer, generator: Random) -> None:
    cases = [
        (a, b, shape, wraps)
        for shape in ((7, 4), (2, 3, 4))
        for wraps in product((False, True), repeat=len(shape))
        for a, b in product(np.ndindex(shape), repeat=2)
    ]
    got = [number(call(answer, *case), "the hops") for case in cases]
    right = [_hops(*case) for case in cases]
    if wrong := np.flatnonzero(np.not_equal(got, right)).tolist():
        never, always = ([_hops(*case[:3], repeat(wrap)) for case in cases] for wrap in (False, True))
        known = [
            ("never-wraps", never, "Where an axis wraps, the other way round may be shorter."),
            ("always-wraps", always, "An axis that does not wrap has only the direct way."),
        ]
        name_the_mistake(got, known)
        route = "From {} to {}, in {} with wraps {}".format(*cases[wrong[0]])
        raise Mistake("wrong-value", f"{route}, is {right[wrong[0]]} hops, and you said {got[wrong[0]]:g}.")


HOPS = Exercise(
    id="7.2",
    title="Count the hops",
    hints=(
        "The axes are independent. Find the hops along each, and add them.",
        "With `gap = abs(x - y)`, an axis takes `min(gap, length - gap)` hops if it wraps, and `gap` if not.",
    ),
    check=_check_hops,
)


def _check_slices(answer: Answer, generator: Random) -> None:
    sizes = np.tile([2, 4, 8], 4)
    pods = np.random.default_rng(generator.randrange(2**31)).random((len(sizes), 64, 16)) > 0.01
    pods[0] = True
    pods[0, [1, 2, 4], [0, 15, 7]] = False  # whatever the seed, the usual slips differ on this one
    cases = list(zip(pods, sizes.tolist(), strict=True))
    got = [pair(call(answer, pod.copy(), cubes), "the slices with switches, and without") for pod, cubes in cases]
    healthy = np.asarray(pods.all(axis=2))
    switched = healthy.sum(axis=1) // sizes
    fixed = [pod.reshape(-1, cubes * pod.shape[1]).all(axis=1).sum() for pod, cubes in cases]
    if wrong := np.flatnonzero((np.c_[switched, fixed] != got).any(axis=1)).tolist():
        by_hosts = pods.sum(axis=(1, 2)) // (pods.shape[2] * sizes)
        known = [
            ("swapped", np.c_[fixed, switched], "Return the count with switches first."),
            ("part-slices", np.c_[healthy.sum(axis=1) / sizes, fixed], "Part of a slice is no use. Round down."),
            ("fixed-pooled", np.c_[switched, switched], "Without switches, one bad cube spoils its whole run of rows."),
            ("hosts-pooled", np.c_[by_hosts, fixed], "Switches move whole cubes, not hosts."),
        ]
        name_the_mistake(got, known)
        case = wrong[0]
        raise Mistake(
            "wrong-value",
            f"With the cubes {np.flatnonzero(~healthy[case]).tolist()} of {pods.shape[1]} down, and {sizes[case]} to a "
            f"slice, the counts are {switched[case]} and {fixed[case]}. You said {got[case][0]:g} and "
            f"{got[case][1]:g}.",
        )


SLICES = Exercise(
    id="7.5",
    title="Slices from a damaged pod",
    hints=(
        "A cube is good only if all of its hosts are: `hosts_up.all(axis=1)`.",
        "With switches, divide the good cubes by the slice's size. Without, reshape them to a row for each slice, "
        "and count the rows that are all good.",
    ),
    check=_check_slices,
)
