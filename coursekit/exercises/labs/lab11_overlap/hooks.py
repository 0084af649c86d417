"""Exercise 11.3: all-reducing buckets from inside the backward pass."""

from random import Random

import torch.distributed as dist
from torch import Tensor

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
from coursekit.exercises.watching import watch


def _one_pass(rank: int, answer: Answer, seed: int, order: tuple[int, ...]) -> None:
    """Each layer is a bucket, and `order` lists them. The first layer is always the last."""
    model, data = network(seed), batches(seed, 1)
    buckets = [list(model[index].parameters())[::-1] for index in order]
    hidden = model[0](data[rank])
    loss = loss_of(model[1:], hidden)
    waited_early: list[bool] = []
    with watch() as seen:
        # When this gradient appears, every layer but the first has had its own.
        hidden.register_hook(lambda _: waited_early.extend(each.waited for each in seen.calls))
        call(answer, loss, [list(bucket) for bucket in buckets])

    found = flat_gradients(model)
    sent = [each.tensor.nbytes for each in seen.calls if each.name != "barrier"]
    _judge_calls(sent, [sum(w.nbytes for w in each) for each in buckets])
    _judge_values(found, gradients_alone(seed, data[rank]), gradients_alone(seed, data))
    if len(waited_early) < len(buckets) - 1:
        raise Mistake(
            "no-overlap",
            f"With one layer of the backward pass to go, {len(buckets) - 1} buckets were full and {len(waited_early)} "
            "had been sent. From the hook, send every bucket that is full and whose turn has come.",
        )
    if any(waited_early):
        raise Mistake(
            "blocking",
            "The backward pass stopped to wait for a collective, so nothing is hidden. Pass async_op=True, keep the "
            "handle, and wait only after backward() has returned.",
        )
    if any(weight._post_accumulate_grad_hooks for weight in model.parameters()):
        raise Mistake("hooks-left", "Your hooks would fire again in the next step. Call .remove() on each at the end.")


def _judge_calls(sent: list[int], sizes: list[int]) -> None:
    if len(sent) != len(sizes) or sum(sent) != sum(sizes):
        raise Mistake(
            "not-one-per-bucket",
            f"There were buckets of {sizes} bytes, and your collectives carried {sent}. Join each bucket's gradients "
            "into one flat tensor, and all-reduce that once.",
        )
    if sent != sizes:
        raise Mistake(
            "out-of-order",
            "A bucket that filled early jumped the queue. If that happened on one rank and not on another, NCCL would "
            "hang or add the wrong buckets. Send bucket i only after bucket i - 1.",
        )


def _judge_values(found: Tensor, own: Tensor, mean: Tensor) -> None:
    if same(found, mean):
        return
    if same(found, mean * dist.get_world_size()):
        raise Mistake("sum-for-mean", "The gradients are the ranks' sum. Divide by the number of ranks.")
    if same(found, own) or same(found * dist.get_world_size(), own):
        raise Mistake("not-copied-back", "Each .grad is still this rank's own. torch.cat made a copy: copy it back.")
    raise Mistake(
        "wrong-gradient", "The gradients are not the ranks' mean. Unpack a bucket in the order you packed it."
    )


def _passes(rank: int, answer: Answer, seed: int) -> None:
    _one_pass(rank, answer, seed, (3, 2, 1, 0))
    _one_pass(rank, answer, seed + 1, (2, 1, 3, 0))


def _check(answer: Answer, generator: Random) -> None:
    list(rank_runs(_passes, answer, generator.randrange(2**30)))


BACKWARD = Exercise(
    id="11.3",
    title="Send from the backward pass",
    hints=(
        "Keep a set of the `id`s of the weights whose gradients have come, and a list of what you have sent. The "
        "length of that list is the number of the bucket whose turn it is.",
        "In the hook: while the next bucket is full, `flat = torch.cat([w.grad.flatten() for w in bucket])` and "
        "`dist.all_reduce(flat, async_op=True)`. After `backward`, wait for each, `split` it by the weights' "
        "`numel()`, and copy each piece, divided by the number of ranks, into its `.grad`.",
    ),
    check=_check,
)
