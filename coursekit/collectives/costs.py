"""The collectives by name, their textbook alpha-beta costs, and nccl-tests' two bandwidths (chapters 1 to 3).

`size` is always the full buffer in bytes, as nccl-tests prints it: the gathered output of an all-gather,
the input of a reduce-scatter. Every numeric argument may be an array.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from coursekit import specs
from coursekit.errors import unknown_name
from coursekit.fabric.placement import on_nodes
from coursekit.quantities import Floats, Numbers, count, non_negative, positive, result
from coursekit.specs.lookup import SystemLike


@dataclass(frozen=True)
class Pattern:
    """Both are functions of the rank count."""

    steps: Callable[[Floats], Floats]  # messages that must follow one another, each paying the latency
    bus_factor: Callable[[Floats], Floats]  # bytes through the busiest link, per byte of buffer


def _others(ranks: Floats) -> Floats:
    return ranks - 1


def _others_share(ranks: Floats) -> Floats:
    return (ranks - 1) / ranks


PATTERNS = {
    "all_reduce": Pattern(lambda ranks: 2 * _others(ranks), lambda ranks: 2 * _others_share(ranks)),
    "all_gather": Pattern(_others, _others_share),
    "reduce_scatter": Pattern(_others, _others_share),
    "alltoall": Pattern(_others, _others_share),
    "broadcast": Pattern(_others, np.ones_like),
    "reduce": Pattern(_others, np.ones_like),
    "gather": Pattern(_others, _others_share),
    "scatter": Pattern(_others, _others_share),
    "sendrecv": Pattern(np.ones_like, np.ones_like),
}
COLLECTIVES = tuple(PATTERNS)

_BY_LETTERS = {name.replace("_", ""): name for name in COLLECTIVES} | {"sendreceive": "sendrecv"}


def canonical_name(collective: str) -> str:
    """nccl-tests' name for a collective: `All-Reduce`, `allreduce` and `all_reduce_perf` all give `all_reduce`."""
    letters = re.sub(r"[\s_/-]", "", collective.lower()).removesuffix("mpi").removesuffix("perf")
    if letters not in _BY_LETTERS:
        raise unknown_name("collective", collective, COLLECTIVES)
    return _BY_LETTERS[letters]


def message_time(size: ArrayLike, *, bandwidth: ArrayLike, latency: ArrayLike = 0.0) -> Numbers:
    """Seconds for one message: latency + size / bandwidth."""
    return result(non_negative(latency, "latency") + non_negative(size, "size") / positive(bandwidth, "bandwidth"))


def crossover_size(*, bandwidth: ArrayLike, latency: ArrayLike) -> Numbers:
    """The message size at which latency takes half of the time, so that half of the bandwidth is reached."""
    return result(non_negative(latency, "latency") * positive(bandwidth, "bandwidth"))


def bus_factor(collective: str, ranks: ArrayLike) -> Numbers:
    """Bytes through the busiest link per byte of buffer: 2(n-1)/n for all-reduce."""
    return result(PATTERNS[canonical_name(collective)].bus_factor(count(ranks, "ranks")))


def latency_steps(collective: str, ranks: ArrayLike) -> Numbers:
    """Messages in a row that the textbook algorithm needs: 2(n-1) for a ring all-reduce."""
    return result(PATTERNS[canonical_name(collective)].steps(count(ranks, "ranks")))


def collective_time(
    collective: str, size: ArrayLike, ranks: ArrayLike, *, bandwidth: ArrayLike, latency: ArrayLike = 0.0
) -> Numbers:
    """Seconds for a collective, given each rank's one-way bandwidth and the latency of one step.

    The algorithms are a ring for all-reduce, all-gather and reduce-scatter, a finely pipelined chain for
    broadcast and reduce, and one peer at a time for the rest. One rank has nobody to talk to, and takes no time.
    """
    time = message_time(
        bus_factor(collective, ranks) * non_negative(size, "size"),
        bandwidth=bandwidth,
        latency=latency_steps(collective, ranks) * non_negative(latency, "latency"),
    )
    return result(np.where(np.asarray(ranks) == 1, 0.0, time))


def algbw(size: ArrayLike, time: ArrayLike) -> Numbers:
    """Algorithm bandwidth: the buffer's size over the time taken."""
    return result(non_negative(size, "size") / positive(time, "time"))


def busbw(collective: str, size: ArrayLike, time: ArrayLike, ranks: ArrayLike) -> Numbers:
    """Bus bandwidth: algbw scaled so that it can be compared with a link's one-way rate."""
    return bus_factor(collective, ranks) * algbw(size, time)


def ring_bandwidth(system: SystemLike, gpus: ArrayLike) -> Numbers:
    """The one-way rate of the narrowest place on a ring through `gpus` GPUs, packed into as few nodes as possible.

    Inside a scale-up domain that is the GPU's own links. Beyond it, the ring crosses each domain's boundary
    once in each direction, and can spread that crossing over all of the domain's NICs.
    """
    system, gpus = specs.system(system), count(gpus, "gpus")
    size = system.gpus_per_node
    ring = on_nodes(system, np.ceil(gpus / size), np.minimum(gpus, size))
    outside = np.where(ring.domains > 1, ring.domain_network_rate / ring.slowdown(ring.ring_share), np.inf)
    return result(np.minimum(ring.group_rate, outside))
