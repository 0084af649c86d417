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

_ORDERS = [(3, 2, 1, 0), (2, 1, 3, 0)]  # of the buckets, each of which is a layer. The first layer is always the last.
# The gradients; each collective's bytes; whether each had been waited for near the end; whether hooks remain.
_Seen = tuple[Tensor, list[int], list[bool], bool]


def _one_pass(rank: int, answer: Answer, seed: int, order: tuple[int, ...]) -> _Seen:
    model, data = network(seed), batches(seed, dist.get_world_size(), 1)
    buckets = [list(model[index].parameters())[::-1] for index in order]
    hidden = model[0](data[rank])
    loss = loss_of(model[1:], hidden)
    waited_early: list[bool] = []
    with watch() as seen:
        # When this gradient appears, every layer but the first has had its own.
        hidden.register_hook(lambda _: waited_early.extend(each.waited for each in seen.calls))
        call(answer, loss, [list(bucket) for bucket in buckets])
    sent = [each.tensor.nbytes for each in seen.calls if each.name != "barrier"]
    has_hooks = any(weight._post_accumulate_grad_hooks for weight in model.parameters())
    return flat_gradients(model), sent, waited_early, has_hooks


def _judge_pass(seen: _Seen, rank: int, ranks: int, seed: int, order: tuple[int, ...]) -> None:
    found, sent, waited_early, has_hooks = seen
    model, data = network(seed), batches(seed, ranks, 1)
    _judge_calls(sent, [sum(weight.nbytes for weight in model[index].parameters()) for index in order])
    _judge_values(found, gradients_alone(seed, data[rank]), gradients_alone(seed, data), ranks)
    if len(waited_early) < len(order) - 1:
        raise Mistake(
            "no-overlap",
            f"With one layer of the backward pass to go, {len(order) - 1} buckets were full and {len(waited_early)} "
            "had been sent. From the hook, send every bucket that is full and whose turn has come.",
        )
    if any(waited_early):
        raise Mistake(
            "blocking",
            "The backward pass stopped to wait for a collective, so nothing is hidden. Pass async_op=True, keep the "
            "handle, and wait only after backward() has returned.",
        )
    if has_hooks:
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


def _judge_values(found: Tensor, own: Tensor, mean: Tensor, ranks: int) -> None:
    if same(found, mean):
        return
    if same(found, mean * ranks):
        raise Mistake("sum-for-mean", "The gradients are the ranks' sum. Divide by the number of ranks.")
    if same(found, own) or same(found * ranks, own):
        raise Mistake("not-copied-back", "Each .grad is still this rank's own. torch.cat made a copy: copy it back.")
    raise Mistake(
        "wrong-gradient", "The gradients are not the ranks' mean. Unpack a bucket in the order you packed it."
    )


def _passes(rank: int, answer: Answer, seed: int) -> list[_Seen]:
    return [_one_pass(rank, answer, seed + turn, order) for turn, order in enumerate(_ORDERS)]


def _check(answer: Answer, generator: Random) -> None:
    seed = generator.randrange(2**30)
    for outcomes in rank_runs(_passes, answer, seed):
        for turn, order in enumerate(_ORDERS):
            for rank, passes in enumerate(outcomes):
                _judge_pass(passes[turn], rank, len(outcomes), seed + turn, order)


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
