"""Whole jobs as steady flows, alone or side by side, and the endpoints that they are given (chapters 6 and 7)."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from coursekit.errors import InputError, choose, whole_number
from coursekit.fabric.checks import MAX_FLOWS, indices
from coursekit.fabric.simulation import Simulation, simulate
from coursekit.fabric.topology import Topology
from coursekit.fabric.tori import Grid
from coursekit.quantities import Floats, Ints, positive

MOST_SEARCHED = 512  # endpoints, for the adversarial pattern


def place(
    topology: Topology,
    ranks: int,
    how: Literal["packed", "scattered", "random"] = "packed",
    *,
    taken: ArrayLike = (),
    seed: int = 0,
) -> Ints:
    """An endpoint for each rank, in whole scale-up domains as a scheduler hands them out, and none of them `taken`.

    `packed` takes the first that are free. `scattered` puts each far from the one before, which is bad for a ring.
    """
    ranks, unit = whole_number(ranks, "ranks"), unit_of(topology)
    busy = indices(taken, topology.endpoints, "endpoint") // unit if np.size(taken) else np.zeros(0, int)
    free, wanted = np.setdiff1d(np.arange(topology.endpoints // unit), busy), math.ceil(ranks / unit)
    if wanted > len(free):
        raise InputError(f"{topology.name} has room for {len(free) * unit:,} more ranks, not {ranks:,}.")
    match choose("placement", how, ("packed", "scattered", "random")):
        case "scattered":
            spread = free[np.arange(wanted) * len(free) // wanted]
            # Alternate between the first half and the second.
            free = spread[np.argsort(np.arange(wanted) % math.ceil(wanted / 2), kind="stable")]
        case "random":
            free = np.random.default_rng(whole_number(seed, "seed", least=0)).permutation(free)
    endpoints: Ints = (free[:wanted, None] * unit + np.arange(unit)).ravel()[:ranks]
    return endpoints


def unit_of(topology: Topology) -> int:
    """The endpoints that are handed out together: a domain, unless the whole topology is one."""
    size = int(np.count_nonzero(topology.domain_of == 0))
    return size if size < topology.endpoints else 1


class Traffic(NamedTuple):
    """Flows that all start together. `simulate(topology, *traffic)` runs them."""

    sources: Ints
    destinations: Ints
    sizes: Floats


class JobTimes(NamedTuple):
    times: tuple[float, ...]  # modelled seconds, for each job
    flows: Simulation  # all of them together, for drawing the load


def traffic(
    topology: Topology,
    pattern: Literal["all_reduce", "alltoall", "permutation", "adversarial"],
    size: float,
    *,
    placement: ArrayLike | None = None,
    seed: int = 0,
) -> Traffic:
    """What a job sends when each rank starts with `size` bytes. By default it has every endpoint.

    `all_reduce` is a fully pipelined ring, in two levels where the ranks fill several domains, or along every
    axis of a whole torus. In a `permutation` each rank sends everything to one other, at random. `adversarial` is the
    shift along the topology's axes that its shortest paths, all together, carry worst.
    """
    size, ranks = float(positive(size, "size")), _endpoints(topology, placement)
    match choose("pattern", pattern, ("all_reduce", "alltoall", "permutation", "adversarial")):
        case "all_reduce":
            whole_torus = placement is None and isinstance(topology._router, Grid)
            return _along_axes(ranks.reshape(topology.shape), size) if whole_torus else _rings(topology, ranks, size)
        case "alltoall":
            if len(ranks) ** 2 > MAX_FLOWS:
                raise InputError(
                    f"an all-to-all on {len(ranks):,} ranks has over {MAX_FLOWS:,} flows. Use fewer ranks."
                )
            sources, destinations = np.nonzero(~np.eye(len(ranks), dtype=bool))
            return _equal(ranks[sources], ranks[destinations], size / len(ranks))
        case "permutation":
            order = np.random.default_rng(whole_number(seed, "seed", least=0)).permutation(ranks)
            return _equal(order, np.roll(order, 1), size)
    if len(ranks) > MOST_SEARCHED:
        raise InputError(f"the adversarial pattern is searched for on at most {MOST_SEARCHED:,} ranks.")
    grid = ranks.reshape(topology.shape if placement is None and topology.shape else -1)
    shifts = (np.roll(grid, by, range(grid.ndim)).ravel() for by in product(*map(range, grid.shape)))
    worst = max(
        shifts, key=lambda to: round(simulate(topology, ranks, to, 1e15, routing="sprayed", method="bound").time)
    )
    return _equal(ranks, worst, size)


def simulate_jobs(topology: Topology, jobs: Sequence[Traffic], *, routing: str = "fixed", seed: int = 0) -> JobTimes:
    """Start several jobs' traffic at once, and say when each has finished."""
    if not jobs or not all(isinstance(job, Traffic) for job in jobs):
        raise InputError("simulate_jobs needs a list of one or more results of fabric.traffic.")
    flows = simulate(topology, *map(np.concatenate, zip(*jobs, strict=True)), routing=routing, seed=seed)
    finishes = np.split(flows.finish, np.cumsum([len(job.sizes) for job in jobs[:-1]]))
    return JobTimes(tuple(float(finish.max(initial=0)) for finish in finishes), flows)


def _endpoints(topology: Topology, placement: ArrayLike | None) -> Ints:
    if placement is None:
        return np.arange(topology.endpoints)
    ranks = indices(placement, topology.endpoints, "endpoint")
    if ranks.ndim != 1 or not 0 < len(ranks) == len(np.unique(ranks)):
        raise InputError("placement must list a different endpoint for each rank.")
    return ranks


def _equal(sources: Ints, destinations: Ints, size: float) -> Traffic:
    return Traffic(sources, destinations, np.full(len(sources), size))


def _rings(topology: Topology, ranks: Ints, size: float) -> Traffic:
    unit = unit_of(topology)
    whole_domains = len(ranks) % unit == 0 and not np.ptp(topology.domain_of[ranks].reshape(-1, unit), axis=1).any()
    grid = ranks.reshape(-1, unit if whole_domains else 1)
    nodes, width = grid.shape
    inside = _equal(ranks, np.roll(grid, -1, axis=1).ravel(), 2 * (width - 1) / width * size)
    between = _equal(ranks, np.roll(grid, -1, axis=0).ravel(), 2 * (nodes - 1) / nodes * size / width)
    return _joined([inside, between])


def _along_axes(grid: Ints, size: float) -> Traffic:
    """Equal parts of the array start on each axis and in each direction, and shrink by every axis that they finish."""
    parts = []
    for first, way in product(range(grid.ndim), (1, -1)):
        left = size / (2 * grid.ndim)
        for axis in np.roll(range(grid.ndim), -first):
            length = grid.shape[axis]
            parts.append(_equal(grid.ravel(), np.roll(grid, way, axis).ravel(), 2 * (length - 1) / length * left))
            left /= length
    return _joined(parts)


def _joined(parts: Sequence[Traffic]) -> Traffic:
    sources, destinations, sizes = (np.concatenate(column) for column in zip(*parts, strict=True))
    return Traffic(sources[sizes > 0], destinations[sizes > 0], sizes[sizes > 0])
