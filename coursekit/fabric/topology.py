"""A topology: endpoints, switches, directed links and a routing function; and its cuts (chapters 4 and 6)."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from coursekit.errors import InputError, unknown_name
from coursekit.fabric.checks import indices, number
from coursekit.fabric.routers import NO_LINK, Detours, Router, unreachable_pair
from coursekit.quantities import Floats, Ints, Mask
from coursekit.units import format_rate

Links: TypeAlias = ArrayLike | Iterable[str]

_MOST_CACHED_ROUTES = 65_536
_MOST_PAIRS = 2**20
_MOST_TO_ENUMERATE = 12
_ARROW = re.compile("→|->")


class Bisection(float):
    """A rate in bytes per second, one way. Unless `exact`, it is the narrowest cut found: an upper bound."""

    exact: bool
    half: tuple[int, ...]  # the endpoints on the sending side


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Topology:
    """Made by a builder such as `fat_tree`, and never changed afterwards.

    Vertices are the endpoints, 0 to `endpoints` - 1, and then the switches and NICs. A cable is two links, one for
    each direction, numbered 2i and 2i + 1.
    """

    name: str
    endpoints: int
    shape: tuple[int, ...]  # the endpoints as a grid in C order: a torus's axes, or (nodes, GPUs in each)
    domain_of: Ints  # each endpoint's scale-up domain
    parts: tuple[tuple[str, int], ...]  # the vertices in order, as in (("gpu", 8), ("nvswitch", 1))
    link_ends: Ints  # for each link, the vertices that it runs from and to
    bandwidth: Floats  # bytes per second
    latency: Floats  # seconds
    slowdown: Floats  # what `with_slow_links` has divided each bandwidth by
    removed: Mask  # a removed link keeps its number and its figures, and carries nothing
    _kinds: tuple[tuple[str, int], ...]
    _router: Router
    _bisection_floor: float
    _routes: dict[tuple[int, int], Ints] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                value.setflags(write=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_routes": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __repr__(self) -> str:
        facts = [f"{count:,} × {prefix}" for prefix, count in self.parts if count]
        links = f"{self.links:,} links"
        if self.links:
            rates = dict.fromkeys(format_rate(rate) for rate in (self.bandwidth.min(), self.bandwidth.max()))
            links += f" of {' to '.join(rates)} one way"
        damage = {"slowed": np.count_nonzero(self.slowdown != 1), "removed": np.count_nonzero(self.removed)}
        links += "".join(f", {count:,} {how}" for how, count in damage.items() if count)
        return f"<Topology {self.name}: {', '.join(facts)}; {links}>"

    @property
    def links(self) -> int:
        """The number of directed links."""
        return len(self.bandwidth)

    @property
    def vertices(self) -> int:
        """The number of endpoints, switches and NICs."""
        return sum(count for _, count in self.parts)

    def vertex_name(self, vertex: int) -> str:
        """As in `gpu3` or `leaf0`."""
        prefix, place = _locate(self.parts, int(indices(vertex, self.vertices, "vertex")))
        return f"{prefix}{place}"

    def link_name(self, link: int) -> str:
        """As in `gpu0 → nvswitch0`. Parallel cables share a name."""
        return " → ".join(map(self.vertex_name, self.link_ends[int(indices(link, self.links, "link"))]))

    def link_kind(self, link: int) -> str:
        """As in `scale_up`, `nic` or `spine`."""
        return _locate(self._kinds, int(indices(link, self.links, "link")))[0]

    def find_links(
        self, source: str | None = None, target: str | None = None, *, kind: str | None = None, both_ways: bool = True
    ) -> Ints:
        """The links between two vertices, or at one, or of a kind: both directions, unless `both_ways` is off.

        A name may be exact (`leaf0`), stand for all of its sort (`leaf`), or hold wildcards (`plane1-*`).
        A whole link name, as in `gpu0 → nvswitch0`, means that direction alone.
        """
        return _find_links(self, source, target, kind, both_ways)

    def route(self, src: int, dst: int) -> Ints:
        """The links that the fixed routing takes from one endpoint to another, in order."""
        if not (hasattr(src, "__index__") and hasattr(dst, "__index__")) or np.ndim(src) or np.ndim(dst):
            raise InputError(f"a route joins two endpoints, each a whole number, not {src!r} and {dst!r}.")
        pair = int(src), int(dst)
        if (links := self._routes.get(pair)) is None:
            ends = indices(pair, self.endpoints, "endpoint")
            links = self._router.paths(ends[:1], ends[1:], None)[0]
            links = links[links != NO_LINK]
            links.setflags(write=False)
            if len(self._routes) < _MOST_CACHED_ROUTES:
                self._routes[pair] = links
        return links

    def hops(self, src: int, dst: int) -> int:
        """The links on the fixed route. A path through one switch is two hops."""
        return len(self.route(src, dst))

    def diameter(self) -> int:
        """The most hops on any fixed route."""
        everyone = sources = np.arange(self.endpoints)
        if self.removed.any():
            if self.endpoints**2 > _MOST_PAIRS:
                raise InputError("with links removed, the diameter is found for at most 1,024 endpoints.")
        elif self.endpoints > 128:
            # Every family is regular enough for a longest route to start near one end of the numbering.
            sources = np.concatenate([everyone[:16], everyone[-16:]])
        return max(int(self._router.hops(np.full_like(everyone, source), everyone).max()) for source in sources)

    def cut(self, endpoints: ArrayLike) -> float:
        """The most that these endpoints can send to all the others, in bytes per second, under any routing."""
        inside = np.zeros(self.endpoints, dtype=bool)
        inside[indices(endpoints, self.endpoints, "endpoint")] = True
        if inside.all() or not inside.any():
            raise InputError("a cut needs at least one endpoint on each side.")
        return _cut(self, inside)

    def bisection(self) -> Bisection:
        """The narrowest cut between two halves, in bytes per second one way. Its `exact` says if that is proved."""
        return _bisection(self)

    def with_slow_links(self, links: Links, factor: float) -> "Topology":
        """A copy in which these links, given by number or name, are `factor` times slower. Routes do not change."""
        factors = np.ones(self.links)
        factors[_chosen_links(self, links)] = factor = number(factor, "factor", least=1)
        return replace(
            self,
            bandwidth=self.bandwidth / factors,
            slowdown=self.slowdown * factors,
            _bisection_floor=self._bisection_floor / factor,
        )

    def without_links(self, links: Links) -> "Topology":
        """A copy whose routes go round these links, given by number or name. Every link keeps its number."""
        removed = self.removed.copy()
        removed[_chosen_links(self, links)] = True
        if not removed.any():
            return self
        intact = self._router.intact if isinstance(self._router, Detours) else self._router
        router = Detours(intact, self.link_ends, removed, self.vertices)
        if pair := unreachable_pair(router, self.endpoints):
            source, target = map(self.vertex_name, pair)
            raise InputError(f"removing these links disconnects the topology: {source} could not reach {target}.")
        return replace(self, removed=removed, _router=router, _bisection_floor=0.0)

    def slowed(self, factor: float) -> "Topology":
        """A copy in slow motion: every bandwidth is divided by `factor`, and every latency multiplied."""
        factor = number(factor, "factor")
        return replace(
            self,
            name=self.name if factor == 1 else f"{self.name}, slowed {factor:,.10g}×",
            bandwidth=self.bandwidth / factor,
            latency=self.latency * factor,
            _bisection_floor=self._bisection_floor / factor,
        )


def _cut(topology: Topology, inside: Mask) -> float:
    """The endpoints' sides are given. Each switch joins whichever side makes the cut narrowest."""
    ends, bandwidth = topology.link_ends[~topology.removed], topology.bandwidth[~topology.removed]
    # All the senders become vertex 0, and all the receivers vertex 1.
    merged = np.concatenate([np.where(inside, 0, 1), 2 + np.arange(topology.vertices - topology.endpoints)])
    near, far = merged[ends].T
    sending = np.arange(merged.max() + 1) == 0
    if len(sending) > 2:
        from scipy.sparse import csgraph, csr_matrix

        useful = (near != far) & (near != 1) & (far != 0)
        graph = csr_matrix((bandwidth[useful], (near[useful], far[useful])), shape=(len(sending),) * 2)
        # SciPy takes 32-bit whole numbers. They only locate the cut; its rate is added up from the true figures.
        graph = (graph * (2**29 / graph.data.max())).rint().astype(np.int32)
        spare = graph - csgraph.maximum_flow(graph, 0, 1).flow
        sending[csgraph.breadth_first_order(spare > 0, 0, return_predecessors=False)] = True
    return float(bandwidth[sending[near] & ~sending[far]].sum())


def _bisection(topology: Topology) -> Bisection:
    if topology.endpoints < 2:
        raise InputError("a bisection needs at least two endpoints.")
    lopsided = any((values[::2] != values[1::2]).any() for values in (topology.bandwidth, topology.removed))
    best = Bisection("inf")
    for half in _halves(topology):
        for side in (half, ~half) if lopsided else (half,):
            if (rate := _cut(topology, side)) < best:
                best = Bisection(rate)
                best.half = tuple(np.flatnonzero(side).tolist())
        if best <= topology._bisection_floor * (1 + 1e-9):
            best.exact = True
            return best
    best.exact = topology.endpoints <= _MOST_TO_ENUMERATE
    return best


def _halves(topology: Topology) -> Iterator[Mask]:
    """The split across each axis, and then, in a small topology, every split."""
    count = topology.endpoints
    everyone = np.arange(count)
    for axis in range(len(topology.shape)):
        yield np.isin(everyone, np.moveaxis(everyone.reshape(topology.shape), axis, 0).ravel()[: count // 2])
    if count <= _MOST_TO_ENUMERATE:
        for half in combinations(range(count), count // 2):
            if count % 2 or 0 in half:
                yield np.isin(everyone, half)


def _locate(runs: tuple[tuple[str, int], ...], index: int) -> tuple[str, int]:
    """The label of the run that holds `index`, and its place in that run."""
    for label, count in runs:
        if index < count:
            return label, index
        index -= count
    raise IndexError(index)


def _find_links(topology: Topology, source: str | None, target: str | None, kind: str | None, both_ways: bool) -> Ints:
    if isinstance(source, str) and target is None and _ARROW.search(source):
        (source, target), both_ways = _ARROW.split(source, maxsplit=1), False
    near, far = topology.link_ends.T
    sources, targets = _vertices(topology, source), _vertices(topology, target)
    found = sources[near] & targets[far]
    if both_ways:
        found |= sources[far] & targets[near]
    if kind is not None:
        kinds, counts = zip(*topology._kinds, strict=True)
        known = [name for name, count in topology._kinds if count]
        if kind not in known:
            raise unknown_name("kind of link", str(kind), dict.fromkeys(known))
        found &= np.repeat([name == kind for name in kinds], counts)
    if not found.any():
        ends = " and ".join(str(name).strip() for name in (source, target) if name is not None)
        raise InputError(f"no {f'{kind} ' if kind else ''}link joins {ends}. route(src, dst) gives a path's links.")
    return np.flatnonzero(found)


def _chosen_links(topology: Topology, links: Any) -> Ints:
    """Links given as numbers, or as anything that `find_links` takes first."""
    if isinstance(links, str):
        return topology.find_links(links)
    if isinstance(links, list | tuple | set) and links and all(isinstance(link, str) for link in links):
        return np.concatenate([topology.find_links(link) for link in links])
    return indices(links, topology.links, "link")


def _vertices(topology: Topology, name: str | None) -> Mask:
    if name is None:
        return np.ones(topology.vertices, dtype=bool)
    wanted = str(name).strip().lower()
    matches = []
    for prefix, count in topology.parts:
        if set(wanted) & set("*?["):
            match = np.array([fnmatchcase(f"{prefix}{place}", wanted) for place in range(count)], dtype=bool)
        elif numbered := re.fullmatch(re.escape(prefix) + "([0-9]{1,9})", wanted):
            match = np.arange(count) == int(numbered[1])
        else:
            match = np.full(count, wanted in (prefix, prefix.rpartition("-")[2]))
        matches.append(match)
    found = np.concatenate(matches)
    if not found.any():
        known = [f"{prefix}0" + f" to {prefix}{count - 1}" * (count > 1) for prefix, count in topology.parts if count]
        raise InputError(f"nothing is called {name!r}. This topology has {', '.join(known)}.")
    return found
