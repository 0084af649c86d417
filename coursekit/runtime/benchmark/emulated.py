"""`coursekit bench --emulate`: a system's topology in slow motion, as a venue."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from coursekit.errors import InputError, whole_number
from coursekit.provenance import Origin
from coursekit.runtime.benchmark.members import count_nodes, introduce
from coursekit.runtime.benchmark.venue import Venue
from coursekit.runtime.emulation.venues import MOST_EMULATED_RANKS, emulated_machine
from coursekit.runtime.running import run

_USUAL_RANKS = 8
_PACEABLE_RATE = 20e6  # bytes per second
_MOST_SLOWDOWN = 1e9


@contextmanager
def emulated_ranks(system: str, slowdown: float | None, ranks: int | None, timeout: float) -> Iterator[Venue]:
    """By default a cluster file's nodes or one scale-up domain. If that is too many, two domains or eight GPUs."""
    from coursekit import fabric

    if slowdown is not None and not 1 <= slowdown <= _MOST_SLOWDOWN:
        raise InputError(f"--slowdown must be a number from 1 to {_MOST_SLOWDOWN:,.0f}, not {slowdown:g}.")
    if ranks is None:
        whole = fabric.from_system(system)
        two_domains = int((whole.domain_of < 2).sum())
        ranks = next(count for count in (whole.endpoints, two_domains, _USUAL_RANKS) if count <= MOST_EMULATED_RANKS)
    real = fabric.from_system(system, gpus=whole_number(ranks, "--ranks, with --emulate,", most=MOST_EMULATED_RANKS))
    if slowdown is None:
        ratio = real.bandwidth.min() / _PACEABLE_RATE if real.links else 1
        slowdown = max(1.0, float(round(ratio, -math.floor(math.log10(ratio)))))
    topology = real.slowed(slowdown)
    machine = emulated_machine(topology, None)
    members = run(introduce, emulate=topology)
    yield Venue(
        origin=Origin.EMULATED,
        description=machine.description,
        fallback="",
        max_size=machine.max_size,
        members=members,
        nodes=count_nodes(members, topology),
        call=lambda function, *args: run(function, *args, emulate=topology, timeout=timeout)[0],
        slowdown=slowdown,
    )
