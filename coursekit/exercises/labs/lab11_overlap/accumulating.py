"""Exercise 11.6: several micro-batches under real DDP, and one all-reduce."""

from collections.abc import Iterator
from random import Random

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from coursekit import runtime
from coursekit.collectives import bus_factor
from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.labs.lab11_overlap.gradients import (
    batches,
    flat_gradients,
    gradients_alone,
    loss_of,
    network,
    same,
)
from coursekit.exercises.verdicts import Mistake


def _accumulated(rank: int, answer: Answer, seed: int, count: int) -> Tensor:
    model = DistributedDataParallel(network(seed), init_sync=False)
    call(answer, model, list(batches(seed, dist.get_world_size(), count)[rank]), loss_of)
    return flat_gradients(model)


def _runs(answer: Answer, seed: int, count: int) -> Iterator[runtime.Results[Tensor]]:
    """Each run, once its gradients have been found right."""
    for results in rank_runs(_accumulated, answer, seed, count):
        for rank, found in enumerate(results):
            _judge_values(found, seed, batches(seed, len(results), count), rank)
        yield results


def _judge_values(found: Tensor, seed: int, data: Tensor, rank: int) -> None:
    (ranks, count), mean = data.shape[:2], gradients_alone(seed, data)
    if same(found, mean):
        return
    if same(found, mean * count):
        raise Mistake("sum-for-mean", "Gradients add up. Divide each loss by the number of micro-batches.")
    if same(found, gradients_alone(seed, data[rank])):
        raise Mistake("never-synced", "These are one rank's gradients. Run the last micro-batch outside no_sync().")
    if same(found * ranks, mean):
        raise Mistake("divided-twice", "DDP has already divided by the number of ranks.")
    raise Mistake(
        "wrong-gradient",
        f"With {count} on each rank, the gradients are not the mean over all micro-batches. Use each once, divide by "
        "their number, zero nothing between them, and let the last be the one that communicates.",
    )


def _check(answer: Answer, generator: Random) -> None:
    seed = generator.randrange(2**30)
    # No fixed divisor suits both counts, and neither is the number of emulated ranks.
    several, alone = (_runs(answer, seed, count) for count in (generator.randrange(4, 7), 1))
    results = next(several)
    assert results.timeline is not None
    sent = sum(each.size for each in results.timeline.transfers if each.operation == "all_reduce")
    times = round(sent / (len(results) * bus_factor("all_reduce", len(results)) * results[0].nbytes))
    if times > 1:
        raise Mistake(
            "synced-every-time",
            f"The gradients are right, but they crossed the network {times} times. DDP decides in the forward pass "
            "whether to communicate, so both passes of each earlier micro-batch belong inside no_sync().",
        )
    next(alone)
    list(several)  # this machine's own ranks


ACCUMULATE = Exercise(
    id="11.6",
    title="Accumulate quietly",
    hints=(
        "Inside `with model.no_sync():`, DDP adds to each `.grad` and sends nothing. The first pass outside it "
        "all-reduces all that has built up.",
        "Run `(loss_of(model, batch) / len(micro_batches)).backward()` for `micro_batches[:-1]` inside `no_sync()`, "
        "and once more, outside it, for the last.",
    ),
    check=_check,
)
