"""Exercises 4.2 and 4.3: measuring links on real ranks.

The check's timer runs the learner's operation, sees who sent what, and reports the time that those transfers
would take between hidden rates. So the result can be checked exactly, on any machine.
"""

from collections.abc import Callable
from itertools import islice
from random import Random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from coursekit import runtime
from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.outputs import close, name_the_mistake, number
from coursekit.exercises.timers import Timed, run_timed
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch
from coursekit.quantities import Floats
from coursekit.units import GB

# NCCL is slow to make a group, and more ranks than this have too many pairs for a check's deadline.
_MOST_OWN_RANKS = 4


def _hidden_rates(seed: int, ranks: int) -> Floats:
    return np.random.default_rng(seed).uniform(10 * GB, 400 * GB, (ranks, ranks)) * (1 - np.eye(ranks))


def _traffic(timed: Timed, size: int, one_pair: bool) -> Floats:
    """The bytes that each rank sent to each other."""
    timed.refuse_extra_work()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    sent, received = both = np.zeros((2, ranks, ranks))
    for made in timed.named("send"):
        if made.tensor.nbytes != size:
            name = "elements-for-bytes" if made.tensor.numel() == size else "wrong-size"
            raise Mistake(name, f"A message should be {size:,} bytes, and yours is {made.tensor.nbytes:,}.")
        sent[rank, made.peer] += size
    received[:, rank] = bool(timed.named("recv"))
    timed.refuse_shared_buffers()
    total = torch.tensor(both, device=runtime.device())
    dist.all_reduce(total)
    sent, received = np.asarray(total.cpu().numpy())
    # A pair's own group numbers its ranks 0 and 1, so there only the receiver can say who it is.
    return np.asarray(sent.sum(axis=1, keepdims=True) * received if one_pair else sent)


def _measure(rank: int, answer: Answer, seed: int, size: int, one_pair: bool) -> Any:
    ranks = dist.get_world_size()
    rates = _hidden_rates(seed, ranks)
    timings: list[float] = []
    groups = dist.get_pg_count()

    def timer(op: Callable[[], object]) -> float:
        timed = run_timed(op, seen)
        if one_pair and dist.get_pg_count() > groups and any((made.peer or 0) > 1 for made in timed.calls):
            raise Mistake("group-unused", "The pair has a group of its own. Pass it as `group=` to send and recv.")
        sent = _traffic(timed, size, one_pair)
        if one_pair and sent.sum() != size:
            raise Mistake(
                "not-one-pair",
                f"One timing held {sent.sum() / size:.0f} messages. Time one message in one direction, while the other "
                "ranks do nothing, so that you know which link you measured.",
            )
        if not one_pair and (sent != size * (1 - np.eye(ranks))).any():
            raise Mistake("not-all-pairs", "In one timing, every rank should send one message to each other rank.")
        timings.append(float((sent[sent > 0] / rates[sent > 0]).max()))
        return timings[-1]

    with watch() as seen:
        got = call(answer, size, timer)
    if not timings:
        raise Mistake("timer-unused", "Every rank must call the `timer` that it is handed, even when it is idle.")
    if not one_pair:
        return number(got, "bytes a second")
    matrix = np.asarray(got.cpu() if isinstance(got, torch.Tensor) else got)
    if matrix.shape != rates.shape:
        raise Mistake("no-return" if got is None else "wrong-shape", f"Return a numpy array of shape {rates.shape}.")
    # What stands on the diagonal is no measurement, and does not matter.
    return np.where(np.eye(ranks), 0, matrix).astype(float)


def _unit_mistakes(right: Any) -> list[tuple[str, Any, str]]:
    return [
        ("gigabytes", right / GB, "That is in GB/s. Return bytes a second."),
        ("bits-for-bytes", 8 * right, "That is in bits a second. Return bytes a second."),
        ("both-directions", 2 * right, "You counted the bytes twice, as sent and as received. Count them once."),
        ("elements-for-bytes", right / 4, "You divided elements by the time. Use the size in bytes."),
    ]


def _check_matrix(answer: Answer, generator: Random) -> None:
    seed, size = generator.randrange(2**31), generator.randrange(8, 64) * 1024
    runs = rank_runs(_measure, answer, seed, size, True)
    for outcomes in runs if runtime.machine().ranks <= _MOST_OWN_RANKS else islice(runs, 1):
        got, right = np.array(list(outcomes)), _hidden_rates(seed, len(outcomes))
        if close(got, right):
            continue
        upper = np.triu(right)
        one_way = "You measured each pair in one direction. A fault can slow just one: time both."
        known = [
            ("transposed", right.T, "The matrix is transposed. The row is the sender."),
            ("one-direction", upper + upper.T, one_way),
            ("one-direction", upper, one_way),
            ("seconds", size / np.where(right, right, np.inf), "Those are times. Divide the size by each."),
        ]
        name_the_mistake(got, known + _unit_mistakes(right))
        raise Mistake(
            "wrong-value",
            "Every rank should return the same matrix, with size / seconds at [sender, receiver]. The timer gives "
            "every rank the time, so all can fill in every entry.",
        )


def _require_together(timeline: runtime.Timeline, messages: int) -> None:
    replayed = timeline.cost(timeline.topology)
    starts = sorted(transfer.start for transfer in replayed.transfers if transfer.operation == "send")
    if starts[messages - 1] > starts[0]:
        raise Mistake(
            "took-turns",
            "Your transfers took turns, so a mesh would use one link at a time. Put them all in one batch.",
        )


def _check_all_pairs(answer: Answer, generator: Random) -> None:
    seed, size = generator.randrange(2**31), generator.randrange(8, 64) * 1024
    for outcomes in rank_runs(_measure, answer, seed, size, False):
        got, peers = list(outcomes), len(outcomes) - 1
        if outcomes.timeline:
            _require_together(outcomes.timeline, peers * (peers + 1))
        rates = _hidden_rates(seed, peers + 1)
        right = peers * rates[rates > 0].min()
        if close(got, right):
            continue
        known = [
            ("one-peer", right / peers, "That is the rate to one peer. A rank sent a message to each of them."),
            ("counts-itself", right / peers * (peers + 1), "A rank has n - 1 peers, not n."),
            ("all-ranks", right * (peers + 1), "That is the total for all ranks. Give one rank's."),
        ]
        name_the_mistake(got, known + _unit_mistakes(right))
        raise Mistake("wrong-value", "Every rank should return all the bytes that one rank sent, over the time.")


MATRIX = Exercise(
    id="4.2",
    title="The pair matrix",
    hints=(
        "Every rank loops over `each_pair()` and calls `timer` for every pair. Only what it does inside differs: the "
        "sender sends, the receiver receives, and the rest do nothing.",
        "Write `def transfer():` with `if rank == sender: dist.send(buffer, receiver, group=group)` and an `elif` for "
        "`dist.recv`. Then `matrix[sender, receiver] = size / timer(transfer)`.",
    ),
    check=_check_matrix,
)
ALL_PAIRS = Exercise(
    id="4.3",
    title="All against all",
    hints=(
        "The transfers must be under way together, so put them in one `batch_isend_irecv`. "
        "The sends can all read one buffer, but each receive needs its own.",
        "Build a list with an `isend` and an `irecv` for each peer, before the timing. The rate is "
        "`(n - 1) * size / seconds`.",
    ),
    check=_check_all_pairs,
)
