"""The odds of a large job: flows that hash on to one path, and stragglers that everyone waits for (chapter 8)."""

import numpy as np
from numpy.typing import ArrayLike

from coursekit.errors import InputError, whole_number
from coursekit.quantities import Floats, Numbers, count, fraction, positive, result

MOST_BALLS = 20_000
_MOST_WORK = 2e8


def collision_slowdown(
    flows: int, paths: int, *, queue_pairs: int = 1, flowlets: int = 1, trials: int = 200, seed: int = 0
) -> Floats:
    """For each trial, how many times longer the last of some equal flows takes than it would alone.

    Every path is as fast as a flow's own NIC. A flow is split into `queue_pairs` parts that run side by side, or into
    `flowlets` that run one after another, and each is hashed afresh. Very many queue pairs stand for spraying.
    """
    flows, paths, trials = whole_number(flows, "flows"), whole_number(paths, "paths"), whole_number(trials, "trials")
    queue_pairs, flowlets = whole_number(queue_pairs, "queue_pairs"), whole_number(flowlets, "flowlets")
    if queue_pairs > 1 and flowlets > 1:
        raise InputError("split the flows into queue_pairs or into flowlets, not both.")
    if trials * (flows + paths) * (flows * flowlets if flowlets > 1 else 1) > _MOST_WORK:
        raise InputError("that is too much to simulate. Use fewer trials, flows or flowlets.")
    generator = np.random.default_rng(whole_number(seed, "seed", least=0))
    if flowlets > 1:
        return _in_flowlets(flows, paths, flowlets, trials, generator)
    loads = generator.multinomial(flows * queue_pairs, np.full(paths, 1 / paths), trials)
    return np.asarray(np.maximum(loads.max(axis=1) / queue_pairs, 1))


def _in_flowlets(flows: int, paths: int, flowlets: int, trials: int, generator: np.random.Generator) -> Floats:
    """All trials at once, each stepping to the next end of one of its flowlets."""
    path = generator.integers(paths, size=(trials, flows))
    left, to_come = np.ones((trials, flows)), np.full((trials, flows), flowlets)
    offsets, clock = paths * np.arange(trials)[:, None], np.zeros(trials)
    while (active := to_come > 0).any():
        sharing = np.bincount((path + offsets)[active], minlength=trials * paths)[path + offsets].clip(1)
        step = np.where(active.any(axis=1), np.where(active, left * sharing, np.inf).min(axis=1), 0)
        clock += step
        left -= active * step[:, None] / sharing
        ended = active & (left < 1e-9)
        to_come -= ended
        left[ended], path[ended] = 1, generator.integers(paths, size=ended.sum())
    return clock / flowlets


def fullest_bin(balls: int, bins: int) -> float:
    """The exact expected count in the fullest bin, when each ball falls in one at random."""
    from scipy.stats import poisson  # takes a second, which every rank of lab 8 would pay

    balls, bins = whole_number(balls, "balls", most=MOST_BALLS), whole_number(bins, "bins", most=MOST_BALLS)
    # Independent Poisson counts, given that they add up to `balls`, are distributed just as the bins are.
    one_bin, expected = poisson.pmf(np.arange(balls + 1), balls / bins), float(-(-balls // bins))
    for most in range(-(-balls // bins), balls):
        none_over = _sum_of(one_bin[: most + 1], bins, balls)[balls] / poisson.pmf(balls, balls)
        expected += 1 - none_over
        if none_over > 1 - 1e-9:
            break
    return expected


def _sum_of(one: Floats, count: int, largest: int) -> Floats:
    """The distribution of a sum of `count` such numbers, up to `largest`, by repeated squaring."""
    from scipy.signal import fftconvolve

    if count == 1:
        return one
    half = _sum_of(one, count // 2, largest)
    total: Floats = fftconvolve(half, half)[: largest + 1]
    return fftconvolve(total, one)[: largest + 1] if count % 2 else total


def chance_of_any(parts: ArrayLike, chance: ArrayLike) -> Numbers:
    """The chance that at least one of many independent parts is bad."""
    return result(1 - (1 - fraction(chance, "chance")) ** count(parts, "parts"))


def straggler_slowdown(links: ArrayLike, chance: ArrayLike, factor: ArrayLike) -> Numbers:
    """The expected time of a collective over its healthy time, if any one bad link makes it `factor` times longer."""
    return result(np.asarray(1 + (positive(factor, "factor") - 1) * chance_of_any(links, chance)))


def slowest_of(ranks: ArrayLike) -> Numbers:
    """How many standard deviations late the last rank is, on average, if their times are normal and independent."""
    from scipy.integrate import trapezoid
    from scipy.stats import norm

    late, ranks = np.linspace(-9, 9, 3601), count(ranks, "ranks")[..., None]
    return result(trapezoid(late * ranks * norm.pdf(late) * norm.cdf(late) ** (ranks - 1), late))
