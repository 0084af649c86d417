"""Exercises 13.3 and 13.4: two checks to run on every rank before a job starts."""

from collections.abc import Mapping
from functools import partial
from random import Random
from typing import Any

import torch.distributed as dist

from coursekit.exercises.calling import call, quick_node, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.labs.lab13_faults.suspects import try_suspects
from coursekit.exercises.verdicts import Mistake

_LENGTH = 1000
_MISSED = {
    "nothing-done": ("idle-missed", "did nothing at all. Start with values that a sum would change."),
    "one-element": ("corruption-missed", "was out by 1 in one element on one rank. Compare all, exactly, on each."),
    "shifted": ("misplacement-missed", "moved the sums along by one place. Give each element its own value."),
    "own-multiplied": ("sender-missed", "gave each rank its own values, times n. Give each rank different values."),
    "rank-dropped": ("dropout-missed", "left out rank 0's values. No rank's may be all zeros."),
}

_RANKS = 5  # the fewest on which two can be odd
_USUAL = {"nccl": "2.28.9", "NCCL_IB_HCA": "mlx5"}
_OLDER, _OTHER_NIC, _EXTRA = {"nccl": "2.27.3"}, {"NCCL_IB_HCA": "mlx5_0"}, {"NCCL_ALGO": "Ring"}
# Each case gives the odd ranks, and what is odd about them.
_CHANGES: list[Mapping[int, dict[str, str]]] = [
    {},
    {1: _OLDER},
    {2: _OTHER_NIC},
    {0: _OLDER},
    {3: _EXTRA},
    {4: _OTHER_NIC},
    {1: _OLDER, 4: _EXTRA},
    {0: _EXTRA, 1: _EXTRA},
]


def _cases(ranks: int) -> list[Mapping[int, dict[str, str]]]:
    """Those that leave a majority on this many ranks."""
    return [odd for odd in _CHANGES if 2 * len(odd) < ranks and max(odd, default=0) < ranks]


def _odd_ones(rank: int, answer: Answer) -> list[Any]:
    return [call(answer, _USUAL | odd.get(rank, {})) for odd in _cases(dist.get_world_size())]


def _check_settings(answer: Answer, generator: Random) -> None:
    for outcomes in rank_runs(_odd_ones, answer, emulate=quick_node(_RANKS)):
        for odd, said in zip(_cases(len(outcomes)), zip(*outcomes, strict=True), strict=True):
            if not all(isinstance(each, list) for each in said):
                raise Mistake("wrong-type", "Return a list of ranks, on every rank.")
            if any(each != list(odd) for each in said):
                trusted = 0 in odd and said[0] == [rank for rank in range(len(said)) if rank not in odd]
                raise Mistake(
                    "rank-zero-trusted" if trusted else "wrong-value",
                    f"Most ranks had {_USUAL}, and the changes by rank were {odd}. Every rank should name "
                    f"{list(odd)}, going by the majority. They said {list(said)}.",
                )


VALUES = Exercise(
    id="13.3",
    title="Check the values",
    hints=(
        "Choose inputs whose sum every rank can work out alone, and which differ by rank and by place.",
        "With `pattern = 1.0 + torch.arange(length, device=runtime.device()) % 1009`, `pattern * (rank + 1)` sums to "
        "`pattern * n * (n + 1) / 2`. Count your wrong elements, and add up the counts with the real "
        "`dist.all_reduce`.",
    ),
    check=partial(try_suspects, length=_LENGTH, missed=_MISSED),
)
SETTINGS = Exercise(
    id="13.4",
    title="Find the odd one out",
    hints=(
        "`dist.all_gather_object(everyone, settings)` fills a list, which you make with a place for each rank.",
        "`max(everyone, key=everyone.count)` is the commonest.",
    ),
    check=_check_settings,
)
