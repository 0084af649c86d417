"""Exercises 8.3 and 8.4: exchanges judged on how many senders reach one receiver at once."""

from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from coursekit import fabric, runtime
from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.inputs import ELEMENT_BYTES, of_each_rank, whole_numbers
from coursekit.exercises.outputs import values_of
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch

_RANKS = 6
_LENGTH = 50
_PIECE_BYTES = _LENGTH * ELEMENT_BYTES
_RATE = 1e9
_NOTE_BYTES = 8  # a message this small is an invitation, and crowds nobody


def _switch() -> fabric.Topology:
    return fabric.switched_node(_RANKS, bandwidth=_RATE)


def _replayed(timeline: runtime.Timeline) -> runtime.Timeline:
    """The traffic with no compute in it, so that the verdict is the same on every machine."""
    return timeline.cost(_switch())


def _crowd(timeline: runtime.Timeline) -> int:
    """The most ranks that are sending to one rank at the same moment."""
    pieces = [each for each in timeline.transfers if each.size > _NOTE_BYTES]

    def senders(receiver: int, moment: float) -> set[int]:
        return {each.source for each in pieces if each.destination == receiver and each.start <= moment < each.end}

    return max((len(senders(each.destination, each.start + 1e-12)) for each in pieces), default=0)


def _exchange(rank: int, answer: Answer, seed: int) -> Any:
    pieces = torch.tensor(whole_numbers(seed, rank, dist.get_world_size(), _LENGTH), device=runtime.device())
    with watch():
        result = call(answer, pieces)
    return values_of(result, shape=pieces.shape)


def _check_staggered(answer: Answer, generator: Random) -> None:
    seed = generator.randrange(2**31)
    for outcomes in rank_runs(_exchange, answer, seed, emulate=_switch(), sends_only=True):
        ranks = len(outcomes)
        right = of_each_rank(seed, ranks, ranks, _LENGTH).swapaxes(0, 1)
        if wrong := np.argwhere((np.array(list(outcomes)) != right).any(axis=2)).tolist():
            if all(rank == source for rank, source in wrong):
                raise Mistake("own-piece-lost", "The piece that a rank has for itself is sent nowhere. Copy it over.")
            raise Mistake("wrong-value", "Row j of rank i's result should be row i of rank j's pieces.")
        if outcomes.timeline:
            if any(each.operation == "barrier" for each in outcomes.timeline.transfers):
                raise Mistake(
                    "barrier",
                    "The values are right, but every link stands idle during a barrier. Take it out: waiting for "
                    "your own send and receive keeps the steps apart.",
                )
            timeline = _replayed(outcomes.timeline)
            if (crowd := _crowd(timeline)) > 1:
                raise Mistake(
                    "incast", f"The values are right, but {crowd} ranks sent to one at once. Go step by step."
                )
            if (turns := timeline.time / (_PIECE_BYTES / _RATE)) > ranks:
                raise Mistake("links-idle", f"No crowds, but it took {turns:.0f} steps where {ranks - 1} are enough.")


def _collect(rank: int, answer: Answer, seed: int, window: int) -> Any:
    piece = torch.tensor(whole_numbers(seed, rank, _LENGTH), device=runtime.device())
    with watch():
        result = call(answer, piece, window)
    return values_of(result, shape=(dist.get_world_size(), _LENGTH)) if rank == 0 else None


def _gathers(answer: Answer, seed: int) -> Iterator[tuple[int, runtime.Results[Any]]]:
    """Every window on the emulated ranks, and the last of them on this machine's too."""
    for window in (1, *range(_RANKS, 1, -1)):
        runs = rank_runs(_collect, answer, seed, window, emulate=_switch(), sends_only=True)
        yield window, next(runs)
    yield from ((window, outcomes) for outcomes in runs)


def _check_admission(answer: Answer, generator: Random) -> None:
    seed = generator.randrange(2**31)
    for window, outcomes in _gathers(answer, seed):
        if not np.array_equal(outcomes[0], of_each_rank(seed, len(outcomes), _LENGTH)):
            raise Mistake(
                "wrong-value",
                f"With a window of {window}, row i of rank 0's result should be rank i's piece, for rank 0 too.",
            )
        if outcomes.timeline and (crowd := _crowd(_replayed(outcomes.timeline))) != min(window, _RANKS - 1):
            raise Mistake(
                "incast" if crowd > window else "window-unused",
                f"The values are right, but with a window of {window}, {crowd} of the {_RANKS - 1} senders were "
                "sending at once. Post a window's worth of receives in one batch, and wait for them before the next.",
            )


STAGGERED = Exercise(
    id="8.3",
    title="A staggered exchange",
    hints=(
        "In each step the senders must all aim at different ranks. A shift by the same distance does that.",
        "In step k, from 1 to n - 1, send row `(rank + k) % n` to that rank, and receive row `(rank - k) % n`, in one "
        "batch.",
    ),
    check=_check_staggered,
)
ADMISSION = Exercise(
    id="8.4",
    title="Receiver-driven admission",
    hints=(
        "Posting a receive is the invitation. So the senders just send, and need know nothing about the window.",
        "Rank 0 loops over `range(1, n, window)`, and posts one batch of receives each time. The last may be short.",
    ),
    check=_check_admission,
)
