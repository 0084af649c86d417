"""What a schedule costs on a topology: each round goes through the flow simulator (chapters 3 and 9)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from coursekit import fabric
from coursekit.collectives.schedules.rounds import Rounds, Stage, Transfer
from coursekit.errors import InputError
from coursekit.fabric import Topology
from coursekit.fabric.routers import back
from coursekit.quantities import Floats, Ints, non_negative
from coursekit.units import format_time

# Flows, summed over the rounds that differ from each other. Beyond it a costing would take minutes.
_MOST_FLOWS = 20_000_000
_MOST_RANKS = 4096


@dataclass(frozen=True, kw_only=True, eq=False)
class ScheduleCost:
    """Modelled seconds and bytes. `method` is `bound` if any round was too large to simulate exactly."""

    round_times: Floats
    link_bytes: Floats
    bottleneck: str  # the link that is busy for longest over the whole schedule
    method: str

    @property
    def time(self) -> float:
        return float(self.round_times.sum())

    def __repr__(self) -> str:
        time = ("at least " if self.method == "bound" else "") + format_time(self.time)
        return f"model: {time} in {len(self.round_times)} rounds; the busiest link is {self.bottleneck or 'none'}"


def bytes_sent(schedule: Rounds, size: ArrayLike) -> Floats:
    sent = np.zeros(schedule.ranks + 1)
    for stage, _, sizes, times in _distinct_rounds(schedule, schedule._chunk_sizes(size)):
        sent += times * np.bincount(stage.sources, sizes, len(sent))
    return sent[:-1]


def cost(
    schedule: Rounds,
    topology: fabric.Topology,
    size: ArrayLike,
    placement: ArrayLike | None,
    latency: float,
    routing: Literal["fixed", "hashed", "sprayed"],
) -> ScheduleCost:
    endpoints, chunk_sizes = _endpoints(schedule.ranks, topology, placement), schedule._chunk_sizes(size)
    per_round = float(non_negative(latency, "latency"))
    switch = SwitchTree(topology, endpoints) if schedule.algorithm == "switch" and schedule.ranks > 1 else None
    round_times: list[float] = []
    link_bytes, method = np.zeros(topology.links), "exact"
    for stage, repeat, sizes, times in _distinct_rounds(schedule, chunk_sizes):
        if switch:
            time, load = switch.carry(stage.transfers(repeat), chunk_sizes)
        else:
            # What one rank sends to another in a round is one message, and so one flow.
            pairs, pair_of = np.unique(stage.sources * schedule.ranks + stage.destinations, return_inverse=True)
            sources, destinations = endpoints[pairs // schedule.ranks], endpoints[pairs % schedule.ranks]
            flows = fabric.simulate(
                topology, sources, destinations, np.bincount(pair_of, sizes), routing=routing, method="auto"
            )
            time, load = flows.time, flows.link_bytes
            method = "bound" if flows.method == "bound" else method
        round_times += [time + per_round] * times
        link_bytes += times * load
    busiest = topology.link_name(int(np.argmax(link_bytes / topology.bandwidth))) if link_bytes.any() else ""
    return ScheduleCost(round_times=np.array(round_times), link_bytes=link_bytes, bottleneck=busiest, method=method)


def _distinct_rounds(schedule: Rounds, chunk_sizes: Floats) -> Iterator[tuple[Stage, int, Floats, int]]:
    """A round's stage, its number there, its transfers' bytes, and how many rounds in a row are just like it."""
    even = bool((chunk_sizes == chunk_sizes[0]).all())
    flows = sum(len(stage.sources) * (1 if even else stage.repeats) for stage in schedule._stages)
    if flows > _MOST_FLOWS:
        raise InputError(
            f"this costing has {flows:,} different transfers, and the limit is {_MOST_FLOWS:,}. "
            "Give one size for all ranks, or use fewer ranks."
        )
    before = np.r_[0, np.cumsum(chunk_sizes)]
    for stage in schedule._stages:
        if even:
            yield stage, 0, stage.width * chunk_sizes[0], stage.repeats
            continue
        for repeat in range(stage.repeats):
            first = stage.first_chunks(repeat)
            yield stage, repeat, before[first + stage.width] - before[first], 1


def _endpoints(ranks: int, topology: fabric.Topology, placement: ArrayLike | None) -> Ints:
    if not isinstance(topology, fabric.Topology):
        raise InputError(f'cost takes a topology first, such as fabric.from_system("h100-sxm"), not {topology!r}.')
    if ranks > topology.endpoints:
        raise InputError(
            f"the schedule has {ranks:,} ranks, and {topology.name} only {topology.endpoints:,} endpoints."
        )
    places = np.arange(ranks) if placement is None else np.asarray(placement)
    whole = places.shape == (ranks,) and places.dtype.kind in "iu"
    if not whole or len(np.unique(places)) < ranks or places.min() < 0 or places.max() >= topology.endpoints:
        raise InputError(f"placement must list {ranks:,} different endpoints, from 0 to {topology.endpoints - 1:,}.")
    return places.astype(np.int64)


class SwitchTree:
    """The links of a switch reduction: the shortest paths through switches to the one nearest to all of the ranks.

    Data going up is summed where branches meet, and data going down is copied where they part, so each link of the
    tree carries any chunk at most once in a round.
    """

    def __init__(self, topology: Topology, endpoints: Ints) -> None:
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import shortest_path

        if len(endpoints) > _MOST_RANKS:
            raise InputError(f"a switch reduction is costed for at most {_MOST_RANKS:,} ranks.")
        # The tree needs both directions of a cable.
        whole = ~(topology.removed | topology.removed[back(np.arange(topology.links))])
        # A path may start at an endpoint, but not pass through one.
        usable = np.flatnonzero(whole & (topology.link_ends[:, 1] >= topology.endpoints))
        tails, heads = topology.link_ends[usable].T.astype(np.int32)
        graph = csr_array((np.ones(len(usable)), (tails, heads)), shape=(topology.vertices,) * 2)
        hops = shortest_path(graph, unweighted=True, indices=endpoints)
        hub = int(np.argmin(hops.max(axis=0)))
        if not np.isfinite(hops[:, hub]).all():
            raise InputError(f"no switch in {topology.name} reaches all of these ranks, so none can add for them.")
        _, towards_hub = shortest_path(graph.T, unweighted=True, indices=hub, return_predecessors=True)
        link_from = {int(tails[i]): int(usable[i]) for i in np.flatnonzero(towards_hub[tails] == heads)}

        def way_up(vertex: int) -> list[int]:
            return [] if vertex == hub else [link_from[vertex], *way_up(int(towards_hub[vertex]))]

        self._topology = topology
        self._up = [np.array(way_up(endpoint)) for endpoint in endpoints.tolist()]

    def carry(self, transfers: list[Transfer], chunk_sizes: Floats) -> tuple[float, Floats]:
        """The seconds that one round takes, and the bytes on each link."""
        switch, topology = len(self._up), self._topology
        crossing: dict[int, set[range]] = {}
        latency = 0.0
        for source, destination, chunks, _ in transfers:
            path = self._up[source] if destination == switch else back(self._up[destination])
            latency = max(latency, float(topology.latency[path].sum()))
            for link in path.tolist():
                crossing.setdefault(link, set()).add(range(chunks[0], chunks[-1] + 1))
        load = np.zeros(topology.links)
        for link, ranges in crossing.items():
            # The catalogue's ranges on one link in one round are equal or apart, and never partly overlap.
            load[link] = sum(chunk_sizes[each.start : each.stop].sum() for each in ranges)
        return latency + float((load / topology.bandwidth).max()), load
