"""Exercises 6.3 and 6.5: the rate across a cut, and changing rail without a spine."""

from collections import Counter
from collections.abc import Callable
from itertools import combinations
from random import Random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from coursekit import runtime
from coursekit.exercises.calling import call, quick_node, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.grids import changes_both_axes, grid_runs, grid_with
from coursekit.exercises.inputs import of_each_rank, whole_numbers
from coursekit.exercises.outputs import close, name_the_mistake, number, values_of
from coursekit.exercises.timers import Timed, run_timed
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch
from coursekit.runtime.selection import MOST_RANKS

_SECONDS = 0.25  # what the check's timer always answers
_LENGTH = 50


def _side(order: list[int], ranks: int) -> list[int]:
    """The half of `ranks` that comes first in `order`."""
    return sorted([rank for rank in order if rank < ranks][: ranks // 2])


def _cut(rank: int, answer: Answer, order: list[int], size: int) -> float:
    side = _side(order, dist.get_world_size())
    timings: list[Timed] = []

    def timer(op: Callable[[], object]) -> float:
        timings.append(run_timed(op, seen))
        return _SECONDS

    with watch() as seen:
        rate = call(answer, list(side), size, timer)
    if len(timings) != 1:
        raise Mistake("timer-misused", "Every rank must call the timer exactly once, even one that has no partner.")
    if rank in side and seen.calls and not timings[0].calls:
        raise Mistake("not-timed", "The exchange happened outside the timer. Hand the timer a function that makes it.")
    return number(rate, "the bytes a second")


def _check_cut(answer: Answer, generator: Random) -> None:
    size = 8 * generator.randrange(100, 500)
    # Every half of four ranks and of three, since a fixed choice of partners suits some halves by luck.
    for ranks in (4, 3):
        for side in map(list, combinations(range(ranks), ranks // 2)):
            _judge_cut(next(rank_runs(_cut, answer, side, size, emulate=quick_node(ranks))), side, size)
    order = generator.sample(range(MOST_RANKS), MOST_RANKS)
    for outcomes in rank_runs(_cut, answer, order, size):
        _judge_cut(outcomes, _side(order, len(outcomes)), size)


def _judge_cut(outcomes: runtime.Results[float], side: list[int], size: int) -> None:
    if outcomes.timeline:
        replayed = outcomes.timeline.cost(outcomes.timeline.topology)
        _judge_pairs([each for each in replayed.transfers if each.size], side, size)
    right = len(side) * size / _SECONDS
    if not close(list(outcomes), right):
        known = [
            ("both-directions", 2 * right, "You counted both directions. Give the rate of one."),
            ("one-pair", size / _SECONDS, "That is one pair's rate. The cut carries all of the pairs."),
        ]
        name_the_mistake(list(outcomes), known)
        raise Mistake(
            "wrong-value",
            f"On {len(outcomes)} ranks, {len(side)} pairs, {size} bytes and {_SECONDS} s make {right:g} bytes/s. "
            "Every rank should return that.",
        )


def _judge_pairs(transfers: list[Any], side: list[int], size: int) -> None:
    for each in transfers:
        if (each.source in side) == (each.destination in side):
            raise Mistake(
                "not-across", f"With the half {side}, rank {each.source} sent to {each.destination}, on its own side."
            )
        if each.size != size:
            name = "wrong-size" if each.size % size else "elements-for-bytes"
            raise Mistake(name, f"A message had {each.size} bytes, not {size}. A torch.uint8 element is one byte.")
    senders, receivers = (Counter(getattr(each, end) for each in transfers) for end in ("source", "destination"))
    if list(senders.values()) != [1] * 2 * len(side) or senders != receivers:
        raise Mistake("not-paired", "Each rank of the half, and its one partner, should send once and receive once.")
    if len({each.start for each in transfers}) > 1:
        raise Mistake("took-turns", "The two directions took turns. Put a rank's send and receive in one batch.")


def _hop(rank: int, answer: Answer, seed: int, nodes: int) -> Any:
    tensor = torch.tensor(whole_numbers(seed, rank, _LENGTH), device=runtime.device())
    with watch():
        result = call(answer, tensor, grid_with(nodes, dist.get_world_size()).shape[1])
    return values_of(result, shape=[_LENGTH])


def _check_hop(answer: Answer, generator: Random) -> None:
    seed = generator.randrange(2**31)
    for grid, outcomes in grid_runs(_hop, answer, seed):
        sent, got = of_each_rank(seed, grid.size, _LENGTH)[grid], np.array(list(outcomes))[grid]
        if not np.array_equal(got, np.roll(sent, (1, 1), (0, 1))):
            known = [
                ("one-step-only", np.roll(sent, 1, 0), "The tensors changed node, but not rail."),
                ("one-step-only", np.roll(sent, 1, 1), "The tensors changed rail, but not node."),
                ("wrong-way", np.roll(sent, (1, -1), (0, 1)), "Send to the next rail, not the one before."),
                ("wrong-way", np.roll(sent, (-1, 1), (0, 1)), "Send to the next node, not the one before."),
            ]
            name_the_mistake(got, known)
            raise Mistake(
                "wrong-value", "Some rank got the wrong tensor. The last rail's next is rail 0 of the same node."
            )
        for each in outcomes.timeline.transfers if outcomes.timeline else ():
            if changes_both_axes(each.source, each.destination, grid.shape[1]):
                raise Mistake(
                    "crossed-rails",
                    f"The values are right, but rank {each.source} sent straight to rank {each.destination}, on "
                    "another node and another rail. That needs a spine. Change one at a time.",
                )


CUT_RATE = Exercise(
    id="6.3",
    title="The rate across a cut",
    hints=(
        "`zip(half, others)` makes the pairs, and leaves out the odd rank. Find your own partner, if you have one.",
        "Time one `batch_isend_irecv` with a send to your partner and a receive from it. With no partner, time a "
        "function that does nothing. Return `len(half) * size / seconds`.",
    ),
    check=_check_cut,
)
RAIL_HOP = Exercise(
    id="6.5",
    title="Change rail inside the node",
    hints=(
        "Make two exchanges like lab 3's shift: one round the node, and then one along the rail.",
        "With `node, local = divmod(rank, gpus_per_node)`, the next in the node is "
        "`node * gpus_per_node + (local + 1) % gpus_per_node`, and the next on the rail is `(rank + "
        "gpus_per_node) % n`.",
    ),
    check=_check_hop,
)
