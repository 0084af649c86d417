"""What every routing function provides, and how it goes round removed links.

Paths are computed from arithmetic, many flows at a time.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from coursekit.quantities import Ints, Mask

NO_LINK = -1
_PATHS_AT_ONCE = 200_000


class Router(ABC):
    """The equal-cost paths between pairs of endpoints."""

    longest: int  # no path has more links

    @abstractmethod
    def paths(self, src: Ints, dst: Ints, choice: Ints | None) -> Ints:
        """A row of links for each pair, in order, with `NO_LINK` in any gaps.

        `choice` picks one of the pair's `choices`; None asks for the fixed routing.
        """

    def choices(self, src: Ints, dst: Ints) -> Ints:
        """How many paths each pair may take."""
        return np.ones_like(src)

    def hops(self, src: Ints, dst: Ints) -> Ints:
        hops: Ints = (self.paths(src, dst, None) != NO_LINK).sum(axis=1)
        return hops


def back(links: Ints) -> Ints:
    """The other direction of the same cables: a cable's links are numbered 2i and 2i + 1."""
    return links ^ 1


def steps(*columns: tuple[Mask, Ints]) -> Ints:
    """Paths from their steps. Each step says which flows take it, and over which links."""
    table = np.full((len(columns), len(columns[0][0])), NO_LINK)
    for row, (taken, links) in zip(table, columns, strict=True):
        np.copyto(row, links, where=taken)
    return table.T


def only(taken: Mask, paths: Ints) -> Ints:
    return np.where(taken[:, None], paths, NO_LINK)


def widened(paths: Ints, width: int) -> Ints:
    return np.pad(paths, ((0, 0), (0, max(width - paths.shape[1], 0))), constant_values=NO_LINK)


def counting_up(counts: Ints) -> Ints:
    """0, 1, ... up to each count in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


class Detours(Router):
    def __init__(self, intact: Router, link_ends: Ints, removed: Mask, vertices: int) -> None:
        self.intact, self.longest = intact, intact.longest
        self._ends, self._vertices = link_ends, vertices
        self._removed = np.append(removed, False)  # the last entry answers for NO_LINK

    def choices(self, src: Ints, dst: Ints) -> Ints:
        return self.intact.choices(src, dst)

    def broken(self, paths: Ints) -> Mask:
        return np.asarray(self._removed[paths].any(axis=1))

    def paths(self, src: Ints, dst: Ints, choice: Ints | None) -> Ints:
        paths = self.intact.paths(src, dst, choice)
        broken = np.flatnonzero(self.broken(paths))
        if not broken.size:
            return paths
        # Displaced flows are scattered over the survivors, so that they do not all land on the next one.
        picks = (src * 7919 + dst * 104_729 + (0 if choice is None else choice)) * 2_654_435_761 >> 16
        at_once = max(_PATHS_AT_ONCE // int(self.choices(src[broken], dst[broken]).max()), 1)
        for first in range(0, len(broken), at_once):
            flows = broken[first : first + at_once]
            survivors, counts = self.survivors(src[flows], dst[flows])
            paths = widened(paths, survivors.shape[1])
            paths[flows] = widened(survivors[np.cumsum(counts) - counts + picks[flows] % counts], paths.shape[1])
        return paths

    def survivors(self, src: Ints, dst: Ints) -> tuple[Ints, Ints]:
        """All the usable paths of each pair in turn, and how many each pair has: at least one."""
        counts = self.choices(src, dst)
        flow = np.repeat(np.arange(len(src)), counts)
        paths = self.intact.paths(src[flow], dst[flow], counting_up(counts))
        usable = ~self.broken(paths)
        stranded = np.flatnonzero(np.bincount(flow[usable], minlength=len(src)) == 0)
        if stranded.size:
            detours, rows = self._shortest(src[stranded], dst[stranded]), (np.cumsum(counts) - counts)[stranded]
            paths = widened(paths, detours.shape[1])
            paths[rows], usable[rows] = widened(detours, paths.shape[1]), True
        return paths[usable], np.bincount(flow[usable], minlength=len(src))

    @cached_property
    def graph(self) -> Any:
        from scipy.sparse import csr_matrix

        near, far = self._ends[~self._removed[:-1]].T
        return csr_matrix((np.ones(len(near)), (near, far)), shape=(self._vertices,) * 2)

    @cached_property
    def _by_ends(self) -> tuple[Ints, Ints]:
        """The working links' pairs of ends as sorted keys, and a link for each key."""
        working = np.flatnonzero(~self._removed[:-1])
        keys, first = np.unique(self._ends[working] @ [self._vertices, 1], return_index=True)
        return keys.astype(np.int64), working[first]

    def _shortest(self, src: Ints, dst: Ints) -> Ints:
        from scipy.sparse.csgraph import breadth_first_order

        # One search serves every pair that shares its root, so it starts from whichever end has fewer.
        forwards = len(np.unique(src)) <= len(np.unique(dst))
        roots, tips, graph = (src, dst, self.graph) if forwards else (dst, src, self.graph.T.tocsr())
        keys, links = self._by_ends
        paths = np.full((len(src), 1), NO_LINK)
        for root in np.unique(roots):
            parent = breadth_first_order(graph, root)[1].astype(np.int64)
            flows, step = np.flatnonzero(roots == root), 0
            here = tips[flows]
            while flows.size:
                near, far = (parent[here], here) if forwards else (here, parent[here])
                paths = paths if step < paths.shape[1] else widened(paths, 2 * step)
                paths[flows, step] = links[np.searchsorted(keys, near * self._vertices + far)]
                going = parent[here] != root
                flows, here, step = flows[going], parent[here][going], step + 1
        return paths[:, ::-1] if forwards else paths


def unreachable_pair(router: Detours, endpoints: int) -> tuple[int, int] | None:
    """Two endpoints with no way from the first to the second, if there are any."""
    from scipy.sparse.csgraph import breadth_first_order

    for outwards, graph in ((True, router.graph), (False, router.graph.T.tocsr())):
        lost = np.setdiff1d(np.arange(endpoints), breadth_first_order(graph, 0, return_predecessors=False))
        if lost.size:
            return (0, int(lost[0])) if outwards else (int(lost[0]), 0)
    return None
