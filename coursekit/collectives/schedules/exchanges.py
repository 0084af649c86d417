"""Algorithms in which ranks deal with their peers directly, or with partners at doubling distances (chapter 9)."""

from collections.abc import Sequence
from math import prod

import numpy as np

from coursekit.collectives.schedules.rings import phases_of
from coursekit.collectives.schedules.rounds import Stage, mirrored, stage
from coursekit.quantities import Ints


def direct(collective: str, ranks: int, *, among: Ints | None = None, chunk_of: Ints | None = None) -> list[Stage]:
    """Every rank sends to every other at once. `among` keeps only the pairs that include one of those ranks."""
    everyone = np.arange(ranks)
    first, second = (grid.ravel() for grid in np.meshgrid(everyone if among is None else among, everyone))
    if among is not None:
        outside = ~np.isin(second, among)
        first, second = np.r_[first, second[outside]], np.r_[second, first[outside]]
    sources, destinations = first[first != second], second[first != second]
    if collective == "alltoall":
        return [stage(sources, destinations, sources * ranks + destinations)]
    scatter = [stage(sources, destinations, destinations if chunk_of is None else chunk_of[destinations], reduce=True)]
    return phases_of(collective, scatter, mirrored(scatter))


def alltoall_per_axis(shape: Sequence[int], ranks: int) -> list[Stage]:
    """Each chunk corrects one coordinate at a time, the last first. Along one axis, round k is a shift by k."""
    holders, targets = (grid.ravel() for grid in np.indices((prod(shape),) * 2))
    chunks, stride = holders * ranks + targets, 1
    stages = []
    for length in reversed(shape):
        distance = targets // stride % length - holders // stride % length
        arrivals, shifts = holders + distance * stride, distance % length
        groups = np.split(np.argsort(shifts, kind="stable"), length)
        stages += [stage(holders[moving], arrivals[moving], chunks[moving]) for moving in groups[1:]]
        holders, stride = arrivals, stride * length
    return stages


def _leaders(ranks: int) -> tuple[Ints, Ints]:
    """A power of two of the ranks, and those among them that also stand in for the next rank."""
    spare = ranks - (1 << ranks.bit_length() - 1)
    paired = np.arange(0, 2 * spare, 2)
    return np.r_[paired, np.arange(2 * spare, ranks)], paired


def recursive_doubling(ranks: int) -> list[Stage]:
    """An all-reduce of one chunk: partners swap and add everything, at distances 1, 2, 4 and so on."""
    leaders, paired = _leaders(ranks)
    index = np.arange(len(leaders))
    fold = [stage(paired + 1, paired, 0, reduce=True)]
    swaps = [stage(leaders, leaders[index ^ 1 << bit], 0, reduce=True) for bit in range(len(leaders).bit_length() - 1)]
    return fold + swaps + mirrored(fold)


def halving_doubling(collective: str, ranks: int) -> list[Stage]:
    """Partners give each other half of what they still look after. The all-gather is the same, backwards."""
    leaders, paired = _leaders(ranks)
    index, bounds = np.arange(len(leaders)), np.r_[leaders, ranks]
    fold = [stage(paired + 1, paired, 0, ranks, reduce=True)]
    halving = []
    for bit in reversed(range(len(leaders).bit_length() - 1)):
        partner = index ^ 1 << bit
        low = partner >> bit << bit
        halving.append(
            stage(leaders, leaders[partner], bounds[low], bounds[low + (1 << bit)] - bounds[low], reduce=True)
        )
    if collective == "all_reduce":
        return fold + halving + mirrored(fold + halving)
    scatter = [*fold, *halving, stage(paired, paired + 1, paired + 1)]
    return phases_of(collective, scatter, mirrored(scatter))
