"""Exercises 10.3 to 10.5: a ragged exchange, from its counts to a whole expert layer."""

from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from coursekit import runtime
from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.inputs import ELEMENT_BYTES
from coursekit.exercises.outputs import close, name_the_mistake, values_of, wrong_type
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch

_HIDDEN = 16
_TOKEN_BYTES = ELEMENT_BYTES * _HIDDEN
_COUNT_BYTES = 8


def _batch(seed: int, rank: int, ranks: int, idle: bool) -> tuple[Any, Any, Any]:
    """A rank's tokens, choices and weights. With `idle`, there is a third choice, and none is the last rank."""
    generator = np.random.default_rng([seed, rank])
    count = 20 + 7 * rank
    tokens = generator.integers(1, 100, (count, _HIDDEN)).astype(np.float32)
    choices = generator.integers(0, ranks - idle, (count, 2 + idle))
    return tokens, choices, generator.uniform(0.1, 0.9, choices.shape).astype(np.float32)


def _on_device(rank: int, seed: int, idle: bool) -> list[torch.Tensor]:
    return [torch.tensor(each, device=runtime.device()) for each in _batch(seed, rank, dist.get_world_size(), idle)]


def _runs(harness: Answer, answer: Answer, generator: Random) -> Iterator[tuple[runtime.Results[Any], list[Any]]]:
    """Each run's outcomes, with every rank's batch."""
    for idle in (False, True):
        seed = generator.randrange(2**31)
        for outcomes in rank_runs(harness, answer, seed, idle):
            yield outcomes, [_batch(seed, rank, len(outcomes), idle) for rank in range(len(outcomes))]


def _judge_traffic(outcomes: runtime.Results[Any], token_trips: int, exchanges: int) -> None:
    if outcomes.timeline:
        ranks, sent = len(outcomes), int(outcomes.timeline.bytes_sent.sum())
        # Each exchange may all-gather its counts, and each token may carry a weight or an index.
        enough = token_trips * (_TOKEN_BYTES + _COUNT_BYTES) + exchanges * ranks**3 * _COUNT_BYTES
        if sent > enough:
            raise Mistake(
                "too-many-bytes",
                f"The values are right, but the ranks sent {sent:,} bytes where {enough:,} are enough. Send a token "
                "only to the ranks that it chose, with no padding.",
            )


def _away(batches: list[Any], columns: int) -> int:
    return sum(int((choices[:, :columns] != rank).sum()) for rank, (_, choices, _) in enumerate(batches))


def _count(rank: int, answer: Answer, seed: int, idle: bool) -> Any:
    destinations = _on_device(rank, seed, idle)[1][:, 0].contiguous()
    with watch():
        result = call(answer, destinations)
    ranks = dist.get_world_size()
    if not (isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(each, list) for each in result)):
        raise wrong_type(result, "Return two Python lists; `.tolist()` makes one.")
    if any(len(counts) != ranks for counts in result):
        raise Mistake("idle-rank-lost", f"Each list needs {ranks} entries, even for a rank that gets no token.")
    return result


def _check_counts(answer: Answer, generator: Random) -> None:
    for outcomes, batches in _runs(_count, answer, generator):
        matrix = np.array([np.bincount(choices[:, 0], minlength=len(batches)) for _, choices, _ in batches])
        got = np.array(list(outcomes)).swapaxes(0, 1)
        if not np.array_equal(got, [matrix, matrix.T]):
            totals = np.broadcast_to(matrix.sum(axis=0), matrix.shape)
            known = [
                ("swapped", [matrix.T, matrix], "Return what you send first, and then what you will receive."),
                ("assumed-symmetric", [matrix, matrix], "What a rank sends you is not what you send it. Ask it."),
                ("totals", [matrix, totals], "Those are each rank's totals. You need what each will send to you."),
            ]
            name_the_mistake(got, known)
            raise Mistake(
                "wrong-value", f"Rank 0 should send {matrix[0]} and receive {matrix[:, 0]}, not {outcomes[0]}."
            )


def _dispatch(rank: int, answer: Answer, seed: int, idle: bool) -> Any:
    tokens, choices, _ = _on_device(rank, seed, idle)
    destinations = choices[:, 0].contiguous()
    with watch():
        result = call(answer, tokens, destinations)
    return values_of(result)


def _check_dispatch(answer: Answer, generator: Random) -> None:
    for outcomes, batches in _runs(_dispatch, answer, generator):
        for rank, got in enumerate(outcomes):
            right = np.concatenate([tokens[choices[:, 0] == rank] for tokens, choices, _ in batches])
            if got.shape != right.shape:
                raise Mistake("wrong-shape", f"Rank {rank} should receive shape {right.shape}, and got {got.shape}.")
            if sorted(got.tolist()) != sorted(right.tolist()):
                raise Mistake(
                    "not-sorted",
                    f"Rank {rank} got the right number of tokens, but not its own. The exchange cuts the tensor into "
                    "runs of rows, so sort the tokens by destination first.",
                )
            if not np.array_equal(got, right):
                raise Mistake("unstable-order", "The right tokens arrived out of order. Sort with `stable=True`.")
        _judge_traffic(outcomes, _away(batches, 1), exchanges=1)


def _expert(tokens: Any, rank: Any) -> Any:
    return tokens * tokens * (rank + 1) + rank


def _layer(rank: int, answer: Answer, seed: int, idle: bool) -> Any:
    inputs = _on_device(rank, seed, idle)
    with watch():
        result = call(answer, *inputs, lambda tokens: _expert(tokens, rank))
    return values_of(result, shape=inputs[0].shape)


def _check_layer(answer: Answer, generator: Random) -> None:
    for outcomes, batches in _runs(_layer, answer, generator):
        top_k = batches[0][1].shape[1]
        for rank, (got, (tokens, choices, weights)) in enumerate(zip(outcomes, batches, strict=True)):
            results, share = _expert(tokens[:, None], choices[..., None]), weights[..., None]
            if close(got, (share * results).sum(axis=1)):
                continue
            order, rows = np.argsort(choices.ravel(), kind="stable"), results.reshape(-1, _HIDDEN)
            restore = "The results are in the wrong order. Row i of what comes back belongs at place `order[i]`."
            known = [
                ("unweighted", results, "Multiply each expert's result by its weight before you add."),
                ("own-expert", share * _expert(tokens[:, None], rank), "Every token was given to this rank's expert."),
                (
                    "weighted-too-soon",
                    _expert(share * tokens[:, None], choices[..., None]),
                    "Weight the results, not the tokens.",
                ),
                ("mean-for-sum", share * results / top_k, "Add the weighted results. Do not average them."),
                ("order-not-restored", share * rows[order].reshape(results.shape), restore),
                ("order-not-restored", share * rows[order][order].reshape(results.shape), restore),
            ]
            name_the_mistake(got, [(name, value.sum(axis=1), feedback) for name, value, feedback in known])
            raise Mistake(
                "wrong-value",
                f"Rank {rank}'s output is wrong. Check that your copies of the tokens line up with "
                "`choices.flatten()`, in which each token's choices stand together.",
            )
        _judge_traffic(outcomes, 2 * _away(batches, top_k), exchanges=2 * top_k)


COUNTS = Exercise(
    id="10.3",
    title="Exchange the counts",
    hints=(
        "`torch.bincount` counts each destination. Look at its `minlength`.",
        "The counts are an ordinary, even all-to-all of one number for each rank: "
        "`dist.all_to_all_single(incoming, outgoing)`.",
    ),
    check=_check_counts,
)
DISPATCH = Exercise(
    id="10.4",
    title="Dispatch",
    hints=(
        "`torch.argsort(destinations, stable=True)` gives an order in which each rank's tokens stand together.",
        "Make room with `tokens.new_empty(sum(incoming), hidden)`, and call "
        "`dist.all_to_all_single(received, tokens[order], incoming, outgoing)`: the output's counts come first.",
    ),
    check=_check_dispatch,
)
LAYER = Exercise(
    id="10.5",
    title="A whole expert layer",
    hints=(
        "`tokens.repeat_interleave(top_k, dim=0)` makes the copies, in the order of `choices.flatten()`. "
        "The combine is the dispatch with its two lists of counts swapped.",
        "What comes back is in sorted order, and `returned[order.argsort()]` undoes that. View it as "
        "`(tokens, top_k, hidden)`, multiply by `weights[..., None]`, and sum over the choices.",
    ),
    check=_check_layer,
)
