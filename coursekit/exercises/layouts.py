"""Running a check on the emulated grid both ways up.

With two nodes the next is also the one before, and so with two rails. Only the pair of grids shows every wrong turn.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from coursekit import runtime
from coursekit.exercises.calling import quick_node, rank_runs
from coursekit.exercises.exercise import Answer
from coursekit.exercises.grids import COLUMNS, ROWS, grid_of
from coursekit.fabric.checks import Ints


def grid_with(nodes: int, ranks: int) -> Ints:
    """The ranks in that many rows if they divide, and otherwise as `grid_of` has them."""
    return grid_of(ranks) if ranks % nodes else np.arange(ranks).reshape(nodes, -1)


def grid_runs(harness: Answer, *args: Any) -> Iterator[tuple[Ints, runtime.Results[Any]]]:
    """Each grid, with the results of `harness(rank, *args, nodes)` on it. This machine's own ranks come last."""
    cluster = quick_node(ROWS * COLUMNS)
    yield grid_with(COLUMNS, cluster.endpoints), next(rank_runs(harness, *args, COLUMNS, emulate=cluster))
    for outcomes in rank_runs(harness, *args, ROWS, emulate=cluster):
        yield grid_of(len(outcomes)), outcomes
