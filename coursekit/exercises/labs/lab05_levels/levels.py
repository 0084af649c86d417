"""Exercises 5.2 to 5.4: sub-groups, and two all-reduces on them, judged on values and on what leaves each node."""

from functools import partial
from random import Random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from coursekit import runtime
from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.grids import COLUMNS, ROWS, emulated_grid, grid_of, grid_runs, grid_with, own_groups
from coursekit.exercises.inputs import ELEMENT_BYTES, of_each_rank, whole_numbers
from coursekit.exercises.outputs import name_the_mistake, values_of, wrong_type
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch, watch_groups


def _members(rank: int, answer: Answer, nodes: int) -> tuple[list[list[int]], list[list[int]]]:
    """The members of the two groups that the answer returns, and of all those that every rank must help to make."""
    with watch_groups() as made:
        groups = call(answer, grid_with(nodes, dist.get_world_size()).shape[1])
    if not (isinstance(groups, tuple | list) and len(groups) == 2):
        raise wrong_type(groups, "Return two groups: the node, then the rail.")
    if not all(isinstance(group, dist.ProcessGroup) for group in groups):
        raise Mistake("not-a-member", "Return groups from `dist.new_group`, and only those that this rank belongs to.")
    for group in groups:
        dist.all_reduce(torch.ones(1, device=runtime.device()), group=group)
    return [dist.get_process_group_ranks(group) for group in groups], made


def _check_groups(answer: Answer, generator: Random) -> None:
    for grid, outcomes in grid_runs(_members, answer):
        for rank, (got, made) in enumerate(outcomes):
            if made != outcomes[0][1]:
                raise Mistake(
                    "not-made-by-all",
                    f"Rank 0 made the groups {outcomes[0][1]}, and rank {rank} made {made}. That can hang a real "
                    "job. Every rank must make every group, in the same order.",
                )
            node, local = divmod(rank, grid.shape[1])
            right = [grid[node].tolist(), grid[:, local].tolist()]
            if got != right:
                raise Mistake(
                    "swapped" if got == right[::-1] else "wrong-members",
                    f"With {grid.shape[1]} GPUs in a node, rank {rank} should get the node {right[0]} and then the "
                    f"rail {right[1]}. It got {got[0]} and {got[1]}.",
                )


def _reduce(rank: int, answer: Answer, seed: int, shard: int) -> Any:
    grid = grid_of(dist.get_world_size())
    node, rail = own_groups()
    tensor = torch.tensor(whole_numbers(seed, rank, shard * grid.shape[1]), device=runtime.device())
    with watch():
        call(answer, tensor, node, rail)
    return values_of(tensor)


def _judge_sums(outcomes: runtime.Results[Any], seed: int, shard: int) -> None:
    got, grid = np.array(list(outcomes)), grid_of(len(outcomes))
    inputs = of_each_rank(seed, grid.size, shard * grid.shape[1])
    total = inputs.sum(axis=0)
    if (got == total).all():
        return
    in_node = np.repeat(inputs[grid].sum(axis=1), grid.shape[1], axis=0)
    known = [
        ("unchanged", inputs, "The tensor is as it was. Leave the sum in it, as `dist.all_reduce` does."),
        ("nodes-not-joined", in_node, "Each node has only its own sum. Nothing crossed between the nodes."),
    ]
    name_the_mistake(got, known)
    if (got[grid[:, 0]] == total).all():
        raise Mistake("leaders-only", "The leaders have the sum, but have not handed it out.")
    raise Mistake("wrong-value", "Some rank does not end with the sum. Check which group each of your calls is given.")


def _check_sum(answer: Answer, generator: Random, *, leaders: bool) -> None:
    shard, seed = generator.randrange(3, 20) * ROWS, generator.randrange(2**31)
    for outcomes in rank_runs(_reduce, answer, seed, shard, emulate=emulated_grid()):
        _judge_sums(outcomes, seed, shard)
        if not outcomes.timeline:
            continue
        crossed = np.zeros(len(outcomes), int)
        for each in outcomes.timeline.transfers:
            crossed[each.source] += each.size * (each.source // COLUMNS != each.destination // COLUMNS)
        size = shard * COLUMNS * ELEMENT_BYTES
        is_leader = np.arange(len(outcomes)) % COLUMNS == 0
        allowed = size * is_leader if leaders else np.full(len(outcomes), size // COLUMNS)
        if (crossed > allowed).any():
            rank = int(np.argmax(crossed - allowed))
            rule = "Only leaders use the rail, once." if leaders else "Each rank should take only its shard across."
            raise Mistake(
                "too-much-crosses",
                f"The sums are right. But on {ROWS} nodes of {COLUMNS}, with an array of {size} bytes, rank "
                f"{rank} sent {crossed[rank]} to the other node where {allowed[rank]} are enough. {rule}",
            )


GROUPS = Exercise(
    id="5.2",
    title="Nodes and rails",
    hints=(
        "Lay the ranks out as a grid with a row for each node. The nodes are its rows, and the rails its columns.",
        "Make a list of `dist.new_group(row)` for every row, and another for every column, on every rank. Then pick "
        "numbers `rank // gpus_per_node` and `rank % gpus_per_node`.",
    ),
    check=_check_groups,
)
LEADERS = Exercise(
    id="5.3",
    title="Through the leaders",
    hints=(
        "Three calls: `dist.reduce`, `dist.all_reduce` and `dist.broadcast`. Only leaders make the second.",
        "`dst` and `src` are ranks in the whole job, even when you pass a group. The leader's is "
        "`dist.get_global_rank(node, 0)`.",
    ),
    check=partial(_check_sum, leaders=True),
)
TWO_LEVEL = Exercise(
    id="5.4",
    title="Through every rail",
    hints=(
        "Make room for a shard with `tensor.new_empty(len(tensor) // dist.get_world_size(node))`.",
        "`dist.reduce_scatter_tensor(shard, tensor, group=node)`, an all-reduce of the shard on the rail, and then "
        "`dist.all_gather_into_tensor(tensor, shard, group=node)`.",
    ),
    check=partial(_check_sum, leaders=False),
)
