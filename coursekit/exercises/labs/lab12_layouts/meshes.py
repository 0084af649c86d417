"""Exercises 12.2 and 12.5: from a grid of ranks to process groups, and from a scheduler's nodes to a grid."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from math import isqrt
from random import Random
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from coursekit import runtime
from coursekit.exercises.calling import call, quick_node, rank_runs
from coursekit.exercises.exercise import Answer, Case, Exercise
from coursekit.exercises.outputs import wrong_type
from coursekit.exercises.verdicts import Mistake

Grid = list[list[int]]
_NODES = [(2, 1, 3, 1), (1, 2, 1), (2, 2), (1, 1)]  # the tensor-parallel groups that each node has room for


def _scrambled(seed: int, ranks: int) -> Grid:
    """As nearly square as can be, for few groups. Ranks 0 and 1 are in different rows, so that none is in order."""
    width = max((each for each in range(2, isqrt(ranks) + 1) if ranks % each == 0), default=ranks)
    generator = Random(seed)
    while True:
        order = generator.sample(range(ranks), ranks)
        if width == ranks or order.index(0) // width != order.index(1) // width:
            return [order[start : start + width] for start in range(0, ranks, width)]


def _members(rank: int, answer: Answer, seed: int) -> Grid:
    grid = _scrambled(seed, dist.get_world_size())
    # Ranks that disagree about which groups exist would hang, so a rehearsal with no real groups comes first.
    _rehearse(answer, grid)
    groups = call(answer, [row[:] for row in grid])
    if not (isinstance(groups, tuple | list) and len(groups) == 2):
        raise wrong_type(groups, "Return two groups: (tp_group, dp_group).")
    if not all(isinstance(group, dist.ProcessGroup) for group in groups):
        raise Mistake("not-my-group", "Of the groups that you make, return the two that this rank belongs to.")
    found = []
    for group in groups:
        present = torch.zeros(dist.get_world_size(), device=runtime.device())
        present[rank] = 1
        dist.all_reduce(present, group=group)
        found.append(present.nonzero().flatten().tolist())
    return found


def _rehearse(answer: Answer, grid: Grid) -> None:
    asked = []

    def note(ranks: list[int] | None = None, *_: object, **options: object) -> None:
        if not options.get("use_local_synchronization"):
            asked.append(None if ranks is None else sorted(map(int, ranks)))

    finished = False
    # It may have needed a real group. If it is at fault, the real run will say so.
    with suppress(Mistake), patch.object(dist, "new_group", note):
        call(answer, [row[:] for row in grid])
        finished = True
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, asked if finished else None)
    if None not in everyone and any(theirs != asked for theirs in everyone):
        raise Mistake(
            "own-groups-only",
            "The ranks made different calls to new_group, which hangs or joins the wrong ranks. Every rank must make "
            "every group, even those that it is not in, and in the same order.",
        )


def _check_groups(answer: Answer, generator: Random) -> None:
    seed = generator.randrange(2**31)
    for outcomes in rank_runs(_members, answer, seed, emulate=quick_node(6)):
        grid = _scrambled(seed, len(outcomes))
        rows, columns = (
            {rank: sorted(line) for line in lines for rank in line} for lines in (grid, zip(*grid, strict=True))
        )
        for rank, found in enumerate(outcomes):
            if found == [columns[rank], rows[rank]]:
                raise Mistake("swapped", "Your two groups are the wrong way round. A row is a tensor-parallel group.")
            if found != [rows[rank], columns[rank]]:
                raise Mistake(
                    "wrong-members",
                    f"In the grid {grid}, rank {rank} belongs with {rows[rank]} and with {columns[rank]}, but your "
                    f"groups hold {found[0]} and {found[1]}. Read the members from the grid, which is in no order.",
                )


def _dealt(generator: Random, tp: int, groups: Sequence[int]) -> Case:
    """Nodes with room for so many groups each, whose ranks are in no order."""
    names = generator.sample(range(10, 100), len(groups))
    node_of = [f"node{name}" for name, count in zip(names, groups, strict=True) for _ in range(tp * count)]
    generator.shuffle(node_of)
    return {"node_of": node_of, "tp": tp}


def _allocation(generator: Random) -> Case:
    return _dealt(generator, generator.choice([2, 4]), generator.choice(_NODES))


def _check_place(answer: Answer, generator: Random) -> None:
    for node_of, tp in (_dealt(generator, *case).values() for case in product([2, 3, 4], _NODES)):
        result, shape = call(answer, node_of[:], tp), (len(node_of) // tp, tp)
        if result is None:
            raise Mistake("no-return", "Your function returned None. It should return the grid.")
        grid = np.array(result, dtype=object)
        if grid.shape != shape:
            raise Mistake(
                "wrong-shape", f"{len(node_of)} ranks with tp={tp} make {shape[0]} rows of {tp}, not {result}."
            )
        if set(grid.flat) != set(range(len(node_of))):
            raise Mistake("not-a-partition", f"Each rank must appear exactly once, and {result} breaks that.")
        nodes = np.array(node_of)[grid.astype(int)]
        for row, where in zip(grid.tolist(), nodes.tolist(), strict=True):
            if len(set(where)) > 1:
                in_order = list(grid.flat) == sorted(grid.flat)
                raise Mistake(
                    "assumes-order" if in_order else "split-group",
                    f"The row {row} lies on {', '.join(sorted(set(where)))}, so its activations would cross the "
                    f"network.{' Neighbouring ranks need not share a node.' * in_order}",
                )


GROUPS = Exercise(
    id="12.2",
    title="From a grid to groups",
    hints=(
        "`dist.new_group(ranks)` is itself a collective of the whole world. Every rank calls it for every group.",
        "Loop over the rows, and then over the columns, `zip(*grid)`. Make every group, and keep your own.",
    ),
    check=_check_groups,
)
PLACE = Exercise(
    id="12.5",
    title="Place the ranks",
    hints=(
        "Put the ranks in an order in which those of one node stand together.",
        "Sort `range(len(node_of))` with the node as the key, and cut the result into rows of `tp`.",
    ),
    check=_check_place,
    draw=_allocation,
)
