"""The workbench on which every topology is put together: add parts, connect them, and finish."""

import numpy as np
from numpy.typing import ArrayLike

from coursekit.errors import InputError
from coursekit.fabric.checks import MAX_ENDPOINTS, MAX_LINKS
from coursekit.fabric.routers import NO_LINK, Router, back
from coursekit.fabric.topology import Topology
from coursekit.quantities import Ints


class Wiring:
    def __init__(self, endpoints: int, prefix: str = "gpu") -> None:
        if endpoints > MAX_ENDPOINTS:
            raise InputError(f"a topology can have at most {MAX_ENDPOINTS:,} endpoints; this one has {endpoints:,}.")
        self._parts: list[tuple[str, int]] = []
        self._ends = [np.empty((0, 2), dtype=np.int64)]
        self._runs: list[tuple[str, float, float]] = [("", 0, 0)]
        self._links = 0
        self.endpoints = self.add(prefix, endpoints)

    def add(self, prefix: str, count: int) -> Ints:
        """New vertices, named `prefix` and a number."""
        self.reserve(count // 2)
        first = sum(size for _, size in self._parts)
        self._parts.append((prefix, count))
        return np.arange(first, first + count)

    def reserve(self, cables: int) -> None:
        """Refuse too many cables, before any memory is spent on them."""
        if (links := self._links + 2 * cables) > MAX_LINKS:
            raise InputError(f"a topology can have at most {MAX_LINKS:,} links; this one needs {links:,} or more.")

    def connect(self, near: ArrayLike, far: ArrayLike, kind: str, bandwidth: float, latency: float) -> Ints:
        """Lay a cable between each pair, and return the links that run from `near` to `far`."""
        near, far = np.broadcast_arrays(near, far)
        self.reserve(near.size)
        links = self._links + 2 * np.arange(near.size).reshape(near.shape)
        self._ends.append(np.stack([near, far, far, near], axis=-1).reshape(-1, 2))
        self._runs.append((kind, bandwidth, latency))
        self._links += 2 * near.size
        return links

    def connect_all(self, vertices: Ints, size: int, kind: str, bandwidth: float, latency: float) -> Ints:
        """Join every pair in each run of `size` vertices. Entry [i, j] is the link from i to member j of its run."""
        self.reserve(len(vertices) * (min(size, len(vertices)) - 1) // 2)
        own = np.arange(len(vertices))[:, None]
        peer = own - own % size + np.arange(size)
        low, member = np.nonzero((peer > own) & (peer < len(vertices)))
        high = peer[low, member]
        table = np.full(peer.shape, NO_LINK)
        table[low, member] = self.connect(vertices[low], vertices[high], kind, bandwidth, latency)
        table[high, low % size] = back(table[low, member])
        return table

    def finish(
        self, name: str, router: Router, *, domain_size: int, shape: tuple[int, ...] = (), floor: float = 0
    ) -> Topology:
        """`floor` is a rate that every bisection of this wiring is proved to reach."""
        counts = [len(ends) for ends in self._ends]
        kinds, bandwidths, latencies = zip(*self._runs, strict=True)
        return Topology(
            name=name,
            endpoints=len(self.endpoints),
            shape=shape or (len(self.endpoints),),
            domain_of=self.endpoints // domain_size,
            parts=tuple(self._parts),
            link_ends=np.concatenate(self._ends),
            bandwidth=np.repeat(np.array(bandwidths, dtype=np.float64), counts),
            latency=np.repeat(np.array(latencies, dtype=np.float64), counts),
            slowdown=np.ones(self._links),
            removed=np.zeros(self._links, dtype=bool),
            _kinds=tuple(zip(kinds, counts, strict=True)),
            _router=router,
            _bisection_floor=floor,
        )
