"""Exercises 7.3 and 7.4: all-gathers that keep to a grid's links."""

from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from coursekit import runtime
from coursekit.exercises.calling import call, quick_node, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.grids import changes_both_axes, emulated_grid, grid_of, own_groups
from coursekit.exercises.inputs import ELEMENT_BYTES, of_each_rank, whole_numbers
from coursekit.exercises.outputs import name_the_mistake, values_of
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch

_LINE = 4  # ranks


def _gather(rank: int, answer: Answer, seed: int, length: int, on_grid: bool) -> Any:
    groups = own_groups() if on_grid else ()
    shard = torch.tensor(whole_numbers(seed, rank, length), device=runtime.device())
    with watch():
        result = call(answer, shard, *groups)
    return values_of(result, shape=[length * dist.get_world_size()])


def _right_gathers(answer: Answer, generator: Random, length: int, on_grid: bool) -> Iterator[list[Any]]:
    """Judge the values on every venue, and yield the emulated run's transfers."""
    emulate = emulated_grid() if on_grid else quick_node(_LINE)
    seed = generator.randrange(2**31)
    for outcomes in rank_runs(_gather, answer, seed, length, on_grid, emulate=emulate, sends_only=not on_grid):
        shards, got = of_each_rank(seed, len(outcomes), length), np.array(list(outcomes))
        if not (got == shards.ravel()).all():
            by_columns = shards[grid_of(len(shards)).T].ravel()
            advice = "The shards came out column by column. Gather along the row first, or transpose the result."
            name_the_mistake(got, [("column-order", by_columns, advice)] if on_grid else [])
            raise Mistake("wrong-value", "Every rank should end with all of the shards, in the order of their ranks.")
        if outcomes.timeline:
            yield [each for each in outcomes.timeline.transfers if each.size]


def _check_axes(answer: Answer, generator: Random) -> None:
    for transfers in _right_gathers(answer, generator, generator.randrange(5, 40), on_grid=True):
        for each in transfers:
            if changes_both_axes(each.source, each.destination):
                raise Mistake(
                    "off-the-axes",
                    f"The values are right, but rank {each.source} sent to rank {each.destination}, which is in "
                    "neither its row nor its column. Pass `group=` to every call.",
                )


def _check_line(answer: Answer, generator: Random) -> None:
    length = generator.randrange(5, 40)
    for transfers in _right_gathers(answer, generator, length, on_grid=False):
        for each in transfers:
            if abs(each.source - each.destination) != 1:
                raise Mistake(
                    "not-neighbours",
                    f"The values are right, but rank {each.source} sent to rank {each.destination}. On a line of "
                    f"{_LINE} they have no link.",
                )
        if sum(each.size for each in transfers) > _LINE * (_LINE - 1) * length * ELEMENT_BYTES:
            raise Mistake("too-many-bytes", "The values are right, but each rank need receive each shard only once.")


BY_AXES = Exercise(
    id="7.3",
    title="Gather one axis at a time",
    hints=(
        "Two calls of `dist.all_gather_into_tensor(output, input, group=...)`. The first one's output is the "
        "second's input.",
        "Each output is `dist.get_world_size(group)` times as long as its input. Rows first keeps the ranks in order.",
    ),
    check=_check_axes,
)
ON_A_LINE = Exercise(
    id="7.4",
    title="Gather without wraparound",
    hints=(
        "Let shards flow both ways at once. At each `step`, counted from 1, what reaches you from each side?",
        "Shard `rank - step` comes from the left, and `rank + step` from the right, if they exist. Meanwhile you send "
        "shard `rank - step + 1` to the right, and `rank + step - 1` to the left. Put one step's calls in one batch.",
    ),
    check=_check_line,
)
