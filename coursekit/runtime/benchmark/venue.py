"""Where a benchmark runs: the ranks, what they are, and how to call a function on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from coursekit.provenance import Origin
from coursekit.runtime import detection
from coursekit.runtime.benchmark.members import Member, count_nodes, introduce
from coursekit.runtime.running import run
from coursekit.runtime.selection import CPU_SIZE


@dataclass(frozen=True, kw_only=True)
class Venue:
    origin: Origin
    description: str
    fallback: str
    max_size: int
    members: Sequence[Member]
    nodes: int
    call: Callable[..., Any]  # runs function(rank, *args) on every rank, and returns one rank's result
    slowdown: float = 1.0  # of an emulated cluster's links


@contextmanager
def local_ranks(ranks: int | None, timeout: float) -> Iterator[Venue]:
    placement, machine = detection.place(ranks), detection.machine()
    members = run(introduce, ranks=placement.ranks)
    yield Venue(
        origin=placement.origin,
        description=placement.description,
        fallback=placement.fallback or machine.fallback,
        max_size=machine.max_size if placement.gpus else CPU_SIZE,
        members=members,
        nodes=count_nodes(members),
        call=lambda function, *args: run(function, *args, ranks=placement.ranks, timeout=timeout)[0],
    )
