"""From flows to the links that they cross, under fixed, hashed, sprayed or Valiant routing (chapters 6 to 8)."""

from dataclasses import dataclass

import numpy as np

from coursekit.errors import InputError
from coursekit.fabric.checks import MAX_CROSSINGS, MAX_FLOWS
from coursekit.fabric.routers import NO_LINK, Detours, back, counting_up
from coursekit.fabric.topology import Topology
from coursekit.fabric.tori import Grid
from coursekit.quantities import Floats, Ints, Mask

ROUTINGS = ("fixed", "hashed", "sprayed", "valiant")
_WAYPOINTS = 64  # that a flow is shared among under Valiant routing
_CELLS_AT_ONCE = 400_000  # small enough for the working arrays to stay in the processor's cache


@dataclass(frozen=True)
class Crossings:
    """The links of each flow, one flow after another."""

    lengths: Ints  # how many links each flow crosses
    link: Ints
    share: Floats | None  # the part of the flow's bytes that crosses each; None where it is all of them

    def each(self, values: Floats) -> Floats:
        """A figure for each flow, turned into its part on each link that the flow crosses."""
        spread = np.repeat(values, self.lengths)
        return spread if self.share is None else spread * self.share

    def of(self, flows: Mask) -> "Crossings":
        if flows.all():
            return self
        kept = np.repeat(flows, self.lengths)
        return Crossings(self.lengths[flows], self.link[kept], None if self.share is None else self.share[kept])

    def firsts(self) -> Ints:
        """Where each flow's links begin."""
        firsts: Ints = self.lengths.cumsum() - self.lengths
        return firsts


def route_flows(topology: Topology, src: Ints, dst: Ints, routing: str, seed: int) -> tuple[Crossings, Floats]:
    """The flows' crossings, and each flow's latency."""
    router = topology._router
    counts = np.ones_like(src) if routing in ("fixed", "valiant") else router.choices(src, dst)
    if routing == "valiant":
        counts *= min(_WAYPOINTS, topology.endpoints)
    choice = _hash(src * topology.endpoints + dst, seed) % counts if routing == "hashed" else None
    paths_so_far = np.arange(1, len(src) + 1) if routing == "hashed" else np.cumsum(counts)
    if (paths_in_all := int(paths_so_far[-1])) > MAX_FLOWS:
        raise InputError(
            f"spraying splits these flows over {paths_in_all:,} paths, and the limit is {MAX_FLOWS:,}. "
            "Use fewer flows, or hashed routing."
        )
    intact = router.intact if isinstance(router, Detours) else router
    if isinstance(intact, Grid) and len(src) * router.longest > MAX_CROSSINGS:
        # A torus's paths can be very long, and are much cheaper to measure than to walk.
        _refuse_past_limit(int(intact.hops(src, dst).sum()))
    at_once = max(_CELLS_AT_ONCE // router.longest, 1)
    lengths, links, shares, latencies, first, crossed = [], [], [], [], 0, 0
    while first < len(src):
        part = slice(first, int(np.searchsorted(paths_so_far, paths_so_far[first] + at_once)))
        if routing == "sprayed":
            found, latency = _sprayed(topology, src[part], dst[part], counts[part])
        elif routing == "valiant":
            found, latency = _valiant(topology, src[part], dst[part], counts[part], seed)
        else:
            paths = router.paths(src[part], dst[part], None if choice is None else choice[part])
            used = paths != NO_LINK
            found, latency = Crossings(used.sum(axis=1), paths[used], None), _latency(topology, paths)
        first, crossed = part.stop, crossed + len(found.link)
        _refuse_past_limit(crossed)
        lengths.append(found.lengths)
        links.append(found.link)
        latencies.append(latency)
        if found.share is not None:
            shares.append(found.share)
    share = np.concatenate(shares) if shares else None
    return Crossings(np.concatenate(lengths), np.concatenate(links), share), np.concatenate(latencies)


def _sprayed(topology: Topology, src: Ints, dst: Ints, counts: Ints) -> tuple[Crossings, Floats]:
    """Equal parts of a flow take each of its paths, and it has the latency of the longest."""
    router = topology._router
    if isinstance(router, Detours):
        paths, counts = router.survivors(src, dst)
    else:
        paths = router.paths(np.repeat(src, counts), np.repeat(dst, counts), counting_up(counts))
    return _shared_equally(topology, paths, counts)


def _valiant(topology: Topology, src: Ints, dst: Ints, counts: Ints, seed: int) -> tuple[Crossings, Floats]:
    """Equal parts of a flow go by way of endpoints spread over the whole network, by the fixed route to and from."""
    endpoints, router = topology.endpoints, topology._router
    first = np.repeat(_hash(src * endpoints + dst, seed) % endpoints, counts)
    via = (first + counting_up(counts) * endpoints // counts[0]) % endpoints
    src, dst = np.repeat(src, counts), np.repeat(dst, counts)
    domain = topology.domain_of
    # A domain's own traffic stays in it, unless the domain is the whole topology, as a torus is.
    via = np.where((src == dst) | ((domain[src] == domain[dst]) & domain.any()), src, via)
    out, on = router.paths(src, via, None), router.paths(via, dst, None)
    # A packet turns at the waypoint's switch. It does not go down to the waypoint and back up.
    rows = np.arange(len(via))
    arrival = rows, -1 - np.argmax(out[:, ::-1] != NO_LINK, axis=1)
    departure = rows, np.argmax(on != NO_LINK, axis=1)
    kept = out[arrival] != back(on[departure])
    out[arrival], on[departure] = np.where(kept, out[arrival], NO_LINK), np.where(kept, on[departure], NO_LINK)
    return _shared_equally(topology, np.hstack([out, on]), counts)


def _shared_equally(topology: Topology, paths: Ints, counts: Ints) -> tuple[Crossings, Floats]:
    owner, span = np.repeat(np.arange(len(counts)), counts), max(topology.links, 1)
    keys, times = np.unique((owner[:, None] * span + paths)[paths != NO_LINK], return_counts=True)
    flow, link = np.divmod(keys, span)
    latency = np.maximum.reduceat(_latency(topology, paths), np.cumsum(counts) - counts)
    return Crossings(np.bincount(flow, minlength=len(counts)), link, times / counts[flow]), latency


def _latency(topology: Topology, paths: Ints) -> Floats:
    if not topology.latency.any():
        return np.zeros(len(paths))
    latency: Floats = (topology.latency[paths] * (paths != NO_LINK)).sum(axis=1)
    return latency


def _hash(pairs: Ints, seed: int) -> Ints:
    """A pair keeps its path from one call to the next. Its further flows, like queue pairs, each draw their own."""
    order = np.argsort(pairs, kind="stable")
    repeat = np.empty_like(pairs)
    repeat[order] = np.arange(len(pairs)) - np.searchsorted(pairs[order], pairs[order])
    state = np.full(len(pairs), seed % 2**64, dtype=np.uint64)
    for word in (np.zeros_like(pairs), pairs, repeat):
        # The mixing steps of SplitMix64.
        state += word.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return (state >> np.uint64(1)).astype(np.int64)


def _refuse_past_limit(crossings: int) -> None:
    if crossings > MAX_CROSSINGS:
        raise InputError(f"these flows cross more than the limit of {MAX_CROSSINGS:,} links in all. Use fewer flows.")
