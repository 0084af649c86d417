"""Rings: one, two opposed, or one for each axis of a grid of ranks (chapter 3).

In a reduce-scatter, rank r first sends chunk r - 1, and then passes on each chunk that it has just added to.
It ends with the whole sum of chunk r, as torch's reduce-scatter does. An all-gather starts from there.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from coursekit.collectives.schedules.rounds import Stage, stage
from coursekit.quantities import Ints


def phases_of(collective: str, scatter: list[Stage], gather: list[Stage]) -> list[Stage]:
    """All-reduce is a reduce-scatter followed by an all-gather."""
    return {"reduce_scatter": scatter, "all_gather": gather, "all_reduce": scatter + gather}[collective]


def ring(collective: str, ranks: int, *, both_ways: bool = False) -> list[Stage]:
    """With `both_ways` there are twice the chunks, and the second half of them travel the other way round."""
    rank = np.arange(ranks)
    way = np.array([[1], [-1]] if both_ways else [[1]])
    base = (way < 0) * ranks

    def phase(reduce: bool) -> list[Stage]:
        block, ahead = rank - way * reduce, (rank + way) % ranks
        return [stage(rank, ahead, base, reduce=reduce, block=block, turn=-way, cycle=ranks, repeats=ranks - 1)]

    return phases_of(collective, phase(reduce=True), phase(reduce=False))


def per_axis(collective: str, shape: Sequence[int]) -> tuple[list[Stage], Ints]:
    """Rings along the last axis, then along the one before on the share that is left, and so on; and back.

    Returns the chunks' owners too: chunks are numbered with the last axis slowest, so that each share is one range.
    """
    rank = np.arange(prod(shape))
    base, width, stride = 0 * rank, len(rank), 1
    scatter: list[Stage] = []
    gather: list[Stage] = []
    for length in reversed(shape):
        position, width = rank // stride % length, width // length
        ahead = rank + ((position + 1) % length - position) * stride
        for reduce, stages in ((True, scatter), (False, gather)):
            block = position - reduce
            stages.append(
                stage(rank, ahead, base, width, reduce=reduce, block=block, turn=-1, cycle=length, repeats=length - 1)
            )
        base, stride = base + position * width, stride * length
    return phases_of(collective, scatter, gather[::-1]), np.argsort(base)
