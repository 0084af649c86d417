"""Exercise 11.4: gathering each layer's weights before they are needed."""

from collections.abc import Iterator
from random import Random

import numpy as np
import torch
import torch.distributed as dist

from coursekit import runtime
from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.outputs import values_of
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch
from coursekit.quantities import Floats

_LAYERS = 4
_DEPTHS = (1, 0, 2, _LAYERS + 1)
# The layers that were yielded; which gathers had been waited for at each; the names of the calls.
_Seen = tuple[list[Floats], list[list[bool]], list[str]]


def _wholes(seed: int, ranks: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(ranks * (3 + layer), generator=generator) for layer in range(_LAYERS)]


def _walk(rank: int, answer: Answer, seed: int, depth: int) -> _Seen:
    ranks = dist.get_world_size()
    shards = [whole.chunk(ranks)[rank].to(runtime.device(), copy=True) for whole in _wholes(seed, ranks)]
    got: list[Floats] = []
    states: list[list[bool]] = []
    with watch() as seen:
        layers = call(answer, shards, depth)
        if not isinstance(layers, Iterator):
            raise Mistake(
                "not-a-generator", "Hand over one layer at a time, with yield. A list holds them all at once."
            )
        while len(got) <= _LAYERS and (whole := call(next, layers, None)) is not None:
            states.append([each.waited for each in seen.calls])
            got.append(values_of(whole).copy())
    return got, states, [each.name for each in seen.calls]


def _judge_walk(seen: _Seen, wholes: list[torch.Tensor], depth: int) -> None:
    got, states, calls = seen
    if len(got) != _LAYERS:
        raise Mistake(
            "layers-lost", f"With {depth=}, {_LAYERS} shards should yield {_LAYERS} layers, each of them once."
        )
    if not all(np.array_equal(found, whole.numpy()) for found, whole in zip(got, wholes, strict=True)):
        raise Mistake("wrong-values", "Yield the layers in order, each as one flat tensor of the ranks' shards.")
    if len(calls) != _LAYERS or not all("gather" in name for name in calls):
        raise Mistake(
            "not-one-per-layer", "Call dist.all_gather_into_tensor once for each layer, and no other collective."
        )
    for layer in range(_LAYERS):
        _judge_moment(layer, states[layer], depth)


def _judge_moment(layer: int, waited: list[bool], depth: int) -> None:
    wanted = min(layer + 1 + depth, _LAYERS)
    state = f"With {depth=}, {wanted} gathers should have begun when layer {layer} is yielded, and {len(waited)} had."
    if len(waited) < wanted:
        raise Mistake("too-late", f"{state} Ask for the layers ahead before you yield: the compute happens there.")
    if len(waited) > wanted:
        raise Mistake("too-early", f"{state} Each one holds a whole layer in memory.")
    if any(waited[layer + 1 :]):
        raise Mistake(
            "blocking",
            "You waited for a layer that is not needed yet, so its gather hides behind nothing. Pass async_op=True, "
            "and wait only for the layer that you are about to yield.",
        )


def _walks(rank: int, answer: Answer, seed: int) -> dict[int, _Seen]:
    return {depth: _walk(rank, answer, seed + depth, depth) for depth in _DEPTHS}


def _check(answer: Answer, generator: Random) -> None:
    seed = generator.randrange(2**30)
    for outcomes in rank_runs(_walks, answer, seed):
        for depth in _DEPTHS:
            for walks in outcomes:
                _judge_walk(walks[depth], _wholes(seed + depth, len(outcomes)), depth)


PREFETCH = Exercise(
    id="11.4",
    title="Prefetch",
    hints=(
        "Keep a queue of `(whole, handle)` pairs. Start a gather for each shard in turn, and whenever the queue is "
        "longer than `depth`, take the oldest, wait for it and yield it. Empty the queue at the end.",
        "`whole = shard.new_empty(ranks * len(shard))` is on the right device, and "
        "`dist.all_gather_into_tensor(whole, shard, async_op=True)` returns the handle.",
    ),
    check=_check,
)
