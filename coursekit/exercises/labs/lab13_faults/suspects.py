"""Faulty all-reduces, against which exercises 13.3 and 14.4 try a learner's check of the values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
import torch
import torch.distributed as dist

from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer
from coursekit.exercises.outputs import number
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch


@dataclass
class _Suspect:
    """The learner's `all_reduce`. Under the fault `one-element`, `place` is wrong on rank `victim`."""

    fault: str
    length: int
    victim: int = 0
    place: int = 0
    called: bool = False

    def __call__(self, tensor: torch.Tensor) -> None:
        if not torch.is_tensor(tensor) or tensor.numel() != self.length:
            given = f"one of {tensor.numel():,}" if torch.is_tensor(tensor) else f"a {type(tensor).__name__}"
            raise Mistake("bad-tensor", f"Give the suspect one tensor of {self.length:,} elements, and not {given}.")
        self.called, rank, ranks = True, dist.get_rank(), dist.get_world_size()
        if self.fault in ("rank-dropped", "rank-repeated") and rank == 0:
            tensor.zero_()
        if self.fault == "rank-repeated" and rank == 1:
            tensor *= 2
        if self.fault == "own-multiplied":
            tensor *= ranks
        elif self.fault != "nothing-done":
            dist.all_reduce(tensor)
        if self.fault == "one-element" and rank == self.victim % ranks:
            tensor.view(-1)[self.place] += 1
        if distance := {"shifted": 1, "halves-swapped": self.length // 2}.get(self.fault):
            tensor.copy_(tensor.roll(distance))


def _accepted(rank: int, answer: Answer, suspects: Sequence[_Suspect]) -> list[bool]:
    verdicts = []
    for suspect in suspects:
        with watch():
            verdict = call(answer, suspect, suspect.length)
        verdicts.append(bool(number(verdict, "True or False")))
        if not suspect.called:
            raise Mistake("suspect-unused", "You never called the all_reduce that you were given. It is the suspect.")
    return verdicts


def try_suspects(answer: Answer, generator: Random, length: int, missed: Mapping[str, tuple[str, str]]) -> None:
    """`missed` names the faults to try, each with the mistake of letting it through, and what the fault did."""
    inner = generator.randrange(1, length - 2)
    # Both ends and two neighbours, on changing ranks, so that no sample of elements or of ranks is enough.
    spots = {"one-element": [(-1, inner), (0, inner + 1), (1, 0), (-1, length - 1)]}
    faulty = [_Suspect(fault, length, *spot) for fault in missed for spot in spots.get(fault, [(0, 0)])]
    for outcomes in rank_runs(_accepted, answer, [_Suspect("none", length), *faulty]):
        sound, *verdicts = np.array(list(outcomes)).T
        if not sound.all():
            raise Mistake(
                "false-alarm",
                f"You rejected a correct all-reduce on {len(outcomes)} ranks. Check the sum that you expect, and keep "
                "to whole numbers that are small enough to be exact.",
            )
        for suspect, accepted in zip(faulty, verdicts, strict=True):
            name, what = missed[suspect.fault]
            if accepted.all():
                raise Mistake(name, f"You accepted an all-reduce that {what}")
            if accepted.any():
                raise Mistake(
                    "ranks-disagree",
                    f"Rank {accepted.argmin()} saw a fault, and rank {accepted.argmax()} said that all was well. Share "
                    "the verdict.",
                )
