"""Exercises 12.3 and 12.4: tensor parallelism by hand."""

from copy import deepcopy
from random import Random

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from coursekit import runtime
from coursekit.exercises.calling import call, quick_node, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.inputs import seeded
from coursekit.exercises.outputs import values_of
from coursekit.exercises.transformer import Shape, Transformer
from coursekit.exercises.verdicts import Mistake
from coursekit.quantities import Floats

_WIDTH = 5
_Pass = tuple[Floats, Floats, Floats]  # the output, and the gradients of the input and of a weight


def _same(first: Floats, second: Floats) -> bool:
    return bool(np.allclose(first, second, rtol=1e-4, atol=1e-5))


def _check_slices(answer: Answer, generator: Random) -> None:
    for tp in (2, 3, 4, 6):
        seed = generator.randrange(2**31)
        whole = Transformer(Shape(layers=1, hidden=48, heads=12), seed=seed).layers[0]
        parts = [deepcopy(whole) for _ in range(tp)]
        for index, part in enumerate(parts):
            call(answer, part, index, tp)
            for name, weight in whole.named_parameters():
                _judge_shape(name, weight, dict(part.named_parameters()).get(name), tp)
        x = torch.randn(2, 6, 48, generator=torch.Generator().manual_seed(seed))
        for name in ("mlp", "attention"):
            outputs = [values_of(part.get_submodule(name)(x)) for part in parts]
            if _same(outputs[0], outputs[1]):
                raise Mistake("same-slice", "Every rank got the same slice. Use index to choose it.")
            if not _same(np.sum(outputs, axis=0), values_of(whole.get_submodule(name)(x))):
                raise Mistake(
                    "mismatched-slices",
                    f"The ranks' outputs of {name} do not add up to the whole. A rank needs the same run of "
                    "neighbouring features from every matrix, so that its heads stay whole.",
                )


def _judge_shape(name: str, whole: Tensor, part: Tensor | None, tp: int) -> None:
    if part is None or not part.requires_grad:
        raise Mistake("not-a-parameter", f"{name} can no longer be trained. Wrap each slice in torch.nn.Parameter.")
    if whole.dim() == 1:
        if part.shape != whole.shape:
            raise Mistake("norm-split", "Leave the norms whole: every rank works on the full hidden state there.")
        return
    outputs, inputs = whole.shape
    joins = name.endswith(("out.weight", "down.weight"))
    wanted = (outputs, inputs // tp) if joins else (outputs // tp, inputs)
    if part.shape == whole.shape:
        raise Mistake("not-split", f"{name} is still whole. Change the layer in place, and split all six matrices.")
    if part.shape != wanted and part.dim() == 2 and part.shape[not joins] == whole.shape[not joins]:
        raise Mistake(
            "wrong-share",
            f"With tp={tp}, {name} should have shape {wanted}, and has {tuple(part.shape)}. Each rank keeps one of tp "
            "equal slices.",
        )
    if part.shape != wanted:
        raise Mistake(
            "wrong-axis",
            f"With tp={tp}, {name} should have shape {wanted}, and has {tuple(part.shape)}. torch stores a weight as "
            f"(outputs, inputs), and this one is split by its {'inputs' if joins else 'outputs'}.",
        )


def _groups(ranks: int) -> list[list[int]]:
    size = ranks // 2 if ranks % 2 == 0 and ranks > 2 else ranks
    return [list(range(first, first + size)) for first in range(0, ranks, size)]


def _forward_and_backward(function: Answer, seed: int, rank: int, members: list[int]) -> _Pass:
    """Each group has its own input, and each rank its own block."""
    with seeded(seed + rank):
        block = nn.Sequential(nn.Linear(_WIDTH, 7), nn.Tanh(), nn.Linear(7, _WIDTH)).to(runtime.device())
    generator = torch.Generator().manual_seed(seed + members[0])
    x, slope = torch.randn(2, 3, _WIDTH, generator=generator).to(runtime.device())
    given = x.clone().requires_grad_()
    values = values_of(output := function(block, given * 1), x.shape).copy()
    if not output.requires_grad:
        raise Mistake("detached", "The result has lost its history, so no gradient can flow back through it.")
    (output * slope).sum().backward()
    weight = next(block.parameters())
    if given.grad is None or weight.grad is None:
        raise Mistake("detached", "No gradient reached the input or the weights. Each backward must return one.")
    return values, values_of(given.grad), values_of(weight.grad)


def _through(rank: int, answer: Answer, seed: int) -> _Pass:
    made = [(members, dist.new_group(members)) for members in _groups(dist.get_world_size())]
    members, group = next(each for each in made if rank in each[0])
    return _forward_and_backward(lambda block, x: call(answer, block, x, group), seed, rank, members)


def _judge_sums(got: _Pass, alone: list[_Pass], rank: int, members: list[int]) -> None:
    """`alone` is what each rank's block gives with no communication."""
    (output, input_gradient, weight_gradient), size = got, len(members)
    total_output, total_gradient = (np.sum([alone[each][part] for each in members], axis=0) for part in (0, 1))
    if not _same(output, total_output):
        if _same(output, alone[rank][0]):
            raise Mistake("no-forward-sum", "This is one rank's share of the output. Sum it over the group.")
        if _same(output * size, total_output):
            raise Mistake("averaged", "The shares add up to the output. Do not divide their sum.")
        if _same(output, np.sum([each[0] for each in alone], axis=0)):
            raise Mistake("wrong-group", "The output is the sum over all ranks. Pass group= to every collective.")
        raise Mistake("wrong-value", "The output should be the sum of block(x) over this group, and nothing more.")
    if _same(weight_gradient, size * alone[rank][2]):
        raise Mistake(
            "summed-twice",
            f"The gradients are {size} times too large. Every rank already has the whole gradient of the output, so "
            "the forward sum's backward must pass it on unchanged.",
        )
    if _same(input_gradient, alone[rank][1]):
        raise Mistake(
            "no-backward-sum",
            "The output is right, but x's gradient is only this rank's share, so the layers below would learn wrongly "
            "and with no error. x fed every rank, so its gradient must be summed over the group.",
        )
    if not (_same(input_gradient, total_gradient) and _same(weight_gradient, alone[rank][2])):
        raise Mistake("wrong-gradient", "The output is right, but not the gradients. Sum x's once, over this group.")


def _check_sums(answer: Answer, generator: Random) -> None:
    seed = generator.randrange(2**30)
    for outcomes in rank_runs(_through, answer, seed, emulate=quick_node(4)):
        seats = [(rank, members) for members in _groups(len(outcomes)) for rank in members]
        alone = [_forward_and_backward(lambda block, x: block(x), seed, *seat) for seat in seats]
        for got, seat in zip(outcomes, seats, strict=True):
            _judge_sums(got, alone, *seat)


SLICES = Exercise(
    id="12.3",
    title="Slice a layer",
    hints=(
        "An `nn.Linear` keeps its weight as (outputs, inputs). The matrices that open a block are split by their "
        "outputs, and the one that closes it by its inputs.",
        "`linear.weight = torch.nn.Parameter(linear.weight.detach().chunk(tp, dim)[index].clone())`, with `dim` 0 for "
        "query, key, value and up, and 1 for out and down.",
    ),
    check=_check_slices,
)
SUMS = Exercise(
    id="12.4",
    title="Two sums",
    hints=(
        "One sum happens going forward, after the block, and the other going backward, before it. Each does nothing "
        "in the other direction.",
        "Write two `torch.autograd.Function`s. One returns `x` and all-reduces a copy of the gradient; the other "
        "all-reduces a copy of `x` and returns the gradient as it is.",
    ),
    check=_check_sums,
)
