"""Exercises 1.3 to 1.5: keeping replicas of a model identical, on real ranks."""

from random import Random

import numpy as np
import torch
from torch import nn

from coursekit import runtime
from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.inputs import seeded
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch
from coursekit.quantities import Floats
from coursekit.runtime.selection import MOST_RANKS

_INPUTS = 5


def _model(seed: int, hidden: int) -> nn.Module:
    """A small network in double precision, so that right answers agree to many digits in any order of adding."""
    with seeded(seed):
        model = nn.Sequential(nn.Linear(_INPUTS, hidden), nn.Tanh(), nn.Linear(hidden, 1))
    return model.double().to(runtime.device())


def _flat(tensors: list[torch.Tensor]) -> Floats:
    return np.concatenate([tensor.detach().cpu().numpy().ravel() for tensor in tensors])


def _weights(model: nn.Module) -> Floats:
    return _flat(list(model.parameters()))


def _gradients(model: nn.Module) -> Floats:
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    if sum(gradient.numel() for gradient in gradients) != len(_weights(model)):
        raise Mistake("gradients-lost", "A gradient is missing or has changed size. Leave each result in its .grad.")
    return _flat(gradients)


def _same(first: Floats, second: Floats) -> bool:
    # Loose enough for an answer that passes through single precision.
    return bool(np.allclose(first, second, rtol=1e-5, atol=1e-6))


def _start_together(rank: int, answer: Answer, seed: int, hidden: int) -> Floats:
    model = _model(seed + rank, hidden)
    with watch():
        call(answer, model)
    return _weights(model)


def _check_same_start(answer: Answer, generator: Random) -> None:
    seed, hidden = generator.randrange(2**31), generator.randrange(3, 9)
    for outcomes in rank_runs(_start_together, answer, seed, hidden):
        before = np.array([_weights(_model(seed + rank, hidden)) for rank in range(len(outcomes))])
        _judge_start(before, np.array(list(outcomes)))


def _judge_start(before: Floats, after: Floats) -> None:
    if _same(after, before[0]):
        return
    if _same(after, before):
        raise Mistake("unchanged", "No weight changed. Broadcast into each parameter itself, and not into a copy.")
    if _same(after, before.sum(axis=0)) or _same(after, before.mean(axis=0)):
        raise Mistake(
            "mixed-weights",
            "You combined every rank's weights. That changes their spread, which the initialiser chose with care. "
            "Copy rank 0's.",
        )
    if any(_same(after, weights) for weights in before):
        raise Mistake("wrong-source", "The ranks agree, but on another rank's weights. Copy rank 0's.")
    if np.isclose(after[-1], before[0]).any() and not _same(after, after[0]):
        raise Mistake("some-parameters", "Only some parameters were copied. Visit all of them, biases included.")
    raise Mistake("wrong-value", "Every rank should end with the weights that rank 0 had at the start.")


def _after_backward(rank: int, seed: int, hidden: int, uneven: bool) -> tuple[nn.Module, int]:
    """A rank's model, with the gradients of its own samples, and how many those are."""
    model, generator = _model(seed, hidden), torch.Generator().manual_seed(seed + 1 + rank)
    samples = 2 + (3 * rank + seed) % 11 if uneven else 4
    batch = torch.randn(samples, _INPUTS + 1, dtype=torch.float64, generator=generator).to(runtime.device())
    nn.functional.mse_loss(model(batch[:, :-1]), batch[:, -1:]).backward()
    return model, samples


def _average(rank: int, answer: Answer, seed: int, hidden: int, uneven: bool) -> Floats:
    model, samples = _after_backward(rank, seed, hidden, uneven)
    weights = _weights(model)
    with watch() as seen:
        call(answer, *((model, samples) if uneven else (model,)))
    sent = {made.tensor.data_ptr() for made in seen.calls if made.name == "allreduce"}
    if not _same(_weights(model), weights) or sent & {parameter.data_ptr() for parameter in model.parameters()}:
        raise Mistake("weights-changed", "You combined the weights. It is each parameter's .grad that differs.")
    return _gradients(model)


def _check_gradients(answer: Answer, generator: Random, *, uneven: bool) -> None:
    case = generator.randrange(2**31), generator.randrange(3, 9), uneven
    for outcomes in rank_runs(_average, answer, *case):
        models, samples = zip(*(_after_backward(rank, *case) for rank in range(len(outcomes))), strict=True)
        local = np.array([_gradients(model) for model in models])
        _judge_gradients(np.array(samples), local, np.array(list(outcomes)), uneven=uneven)


def _judge_gradients(samples: Floats, local: Floats, got: Floats, *, uneven: bool) -> None:
    ranks, total, weighted = len(samples), local.sum(axis=0), samples @ local
    # The gradient of the mean loss over all samples, which is what one process would compute.
    right = weighted / samples.sum()
    if _same(got, right):
        return
    known = [
        ("unchanged", local, "No gradient changed. all_reduce works in place: hand it each .grad, not a copy."),
        ("no-communication", local / ranks, "Each rank scaled its own gradient, but none saw the others'."),
        (
            "sum-for-mean",
            total,
            f"That is the sum, {ranks} times too large on {ranks} ranks. Divide by the number of ranks, in place: "
            "`grad = grad / n` only rebinds a local name."
            if not uneven
            else "That is the plain sum. Weight each rank's gradient by its share of all the samples.",
        ),
        ("divided-twice", right / ranks, f"The result is {ranks} times too small: it was divided once too often."),
    ]
    if not uneven:
        advice = f"You divided by {{}} on {ranks} ranks. Ask dist.get_world_size() for the number of ranks."
        known += [("fixed-rank-count", total / count, advice.format(count)) for count in range(2, MOST_RANKS + 1)]
    else:
        known += [
            (
                "mean-of-means",
                total / ranks,
                "That is the mean of the ranks' means, which gives a sample on a small shard more say than one on a "
                "large shard. Weight each rank by its samples.",
            ),
            ("not-normalised", weighted, "You weighted by samples, but did not divide by their total."),
            ("divided-by-ranks", weighted / ranks, "After weighting by samples, divide by their total, not the ranks."),
            (
                "scaled-too-late",
                total * samples[:, None] / samples.sum(),
                "You scaled after the all-reduce, when the ranks' gradients were already mixed. Scale before it.",
            ),
            (
                "not-weighted",
                total / samples.sum(),
                "Each gradient is already a mean over its shard. Multiply it by the shard's samples before adding.",
            ),
        ]
    for name, pattern, feedback in known:
        if _same(got, pattern):
            raise Mistake(name, feedback)
    if _same(got[0], right):
        raise Mistake("root-only", "Only rank 0 has the answer. Every rank needs it: use all_reduce, not reduce.")
    if np.isclose(got, right).all(axis=0).any():
        raise Mistake("some-parameters", "Only some gradients are right. Visit every parameter, biases included.")
    raise Mistake("wrong-value", "The gradients differ from those of one process that sees the whole batch.")


SAME_START = Exercise(
    id="1.3",
    title="Start from the same weights",
    hints=(
        "A broadcast is a collective, so every rank makes the same call, rank 0 included.",
        "Loop over `model.parameters()`, and broadcast `parameter.data`, which is the same memory without autograd "
        "watching.",
    ),
    check=_check_same_start,
)
AVERAGE = Exercise(
    id="1.4",
    title="Average the gradients",
    hints=(
        "`dist.all_reduce(tensor)` replaces the tensor with its sum over all ranks, and returns nothing useful.",
        "For each parameter, all-reduce `parameter.grad`, then divide it in place by `dist.get_world_size()`.",
    ),
    check=lambda answer, generator: _check_gradients(answer, generator, uneven=False),
)
UNEVEN = Exercise(
    id="1.5",
    title="Uneven shards",
    hints=(
        "A rank's gradient is a mean over its own samples. What turns it back into a sum over them?",
        "No rank knows the total number of samples. Put the count in a tensor on `runtime.device()` and all-reduce "
        "it. Then scale each gradient by this rank's share before you all-reduce that.",
    ),
    check=lambda answer, generator: _check_gradients(answer, generator, uneven=True),
)
