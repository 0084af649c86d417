"""Algorithms that gather towards a root and spread out from it: trees, chains, and a switch that adds (chapter 9)."""

from collections.abc import Sequence

import numpy as np

from coursekit.collectives.schedules.rounds import Stage, mirrored, stage
from coursekit.quantities import Ints

_NO_PARENT = -1


def rooted(collective: str, inward: list[Stage]) -> list[Stage]:
    """A broadcast is a reduce run backwards, and an all-reduce is one after the other."""
    return {"reduce": inward, "broadcast": mirrored(inward), "all_reduce": inward + mirrored(inward)}[collective]


def binomial_reduce(groups: Ints) -> list[Stage]:
    """Each row of `groups` reduces one chunk on to its first rank. Entries below zero pad short rows."""
    stages = []
    for bit in range((groups.shape[1] - 1).bit_length()):
        children = np.arange(1 << bit, groups.shape[1], 2 << bit)
        sources, destinations = groups[:, children], groups[:, children - (1 << bit)]
        stages.append(stage(sources[sources >= 0], destinations[sources >= 0], 0, reduce=True))
    return stages


def hierarchical_reduce(ranks: int, domain_size: int, root: int) -> list[Stage]:
    """A binomial tree inside each domain, and then one between the domains."""
    domains = np.arange(-(-ranks // domain_size) * domain_size).reshape(-1, domain_size)
    domains[domains >= ranks] = -1
    home, place = divmod(root, domain_size)
    domains[home, [0, place]] = domains[home, [place, 0]]
    return binomial_reduce(domains) + binomial_reduce(np.roll(domains[:, 0], -home)[None])


def chains(collective: str, ranks: int, root: int, pieces: int, *, both_ways: bool) -> list[Stage]:
    """Pieces follow each other round the ring, from the root or to it."""
    trees = [
        (np.arange(ranks) + way * (1 if collective == "reduce" else -1)) % ranks for way in (1, -1)[: 1 + both_ways]
    ]
    for parents in trees:
        parents[root] = _NO_PARENT
    return _pipelined(collective, trees, pieces)


def double_binary_tree(collective: str, ranks: int, root: int, pieces: int) -> list[Stage]:
    """Two trees with half of the data each. A rank with children in one is a leaf in the other, bar at most one."""
    members = np.arange(ranks) if collective == "all_reduce" else np.delete(np.arange(ranks), root)
    above = _NO_PARENT if collective == "all_reduce" else root
    trees = []
    for order in (members, np.roll(members, 1)):
        parents = np.full(ranks, _NO_PARENT)
        shape = _in_order_tree(len(order))
        parents[order] = np.where(shape == _NO_PARENT, above, order[shape])
        trees.append(parents)
    return _pipelined(collective, trees, pieces)


def _in_order_tree(count: int) -> Ints:
    """Parents in a binary tree whose leaves are the even positions."""
    # Counting from one, a node's height is its number of trailing zero bits.
    node = np.arange(1, count + 1)
    top = 1 << max(count.bit_length() - 1, 0)
    parent, climbing = node.copy(), node != top
    while climbing.any():
        lowest = parent & -parent
        parent = np.where(climbing, parent - lowest | 2 * lowest, parent)
        climbing &= parent > count
    return np.asarray(np.where(node == top, _NO_PARENT, parent - 1))


def _depths(parents: Ints) -> Ints:
    depths, above = (parents != _NO_PARENT).astype(np.int64), parents.copy()
    while (inner := above != _NO_PARENT).any():
        depths[inner], above[inner] = depths[inner] + depths[above[inner]], above[above[inner]]
    return np.asarray(depths)


def _pipelined(collective: str, trees: Sequence[Ints], pieces: int) -> list[Stage]:
    """Each tree carries `pieces` chunks, one round apart, so that all of its levels are busy together."""
    depths = [_depths(parents) for parents in trees]
    height = max(int(depth.max()) for depth in depths)
    columns = []
    for number, (parents, depth) in enumerate(zip(trees, depths, strict=True)):
        child, piece = np.meshgrid(np.flatnonzero(parents != _NO_PARENT), np.arange(pieces))
        chunk = number * pieces + piece
        if collective != "broadcast":
            columns.append([height - depth[child] + piece, child, parents[child], chunk, 1 + 0 * chunk])
        if collective != "reduce":
            start = height if collective == "all_reduce" else 0
            columns.append([start + depth[child] - 1 + piece, parents[child], child, chunk, 0 * chunk])
    table = np.hstack([np.reshape(column, (5, -1)) for column in columns])
    table = table[:, np.argsort(table[0], kind="stable")]
    rounds = np.split(table[1:], np.flatnonzero(np.diff(table[0])) + 1, axis=1)
    return [stage(sources, destinations, chunks, reduce=reduce) for sources, destinations, chunks, reduce in rounds]


def through_switch(collective: str, ranks: int, root: int, pieces: int) -> list[Stage]:
    """Ranks send each piece to the switch, which adds or copies it and sends it on while the next one arrives."""
    rank, sharded = np.arange(ranks), collective in ("reduce_scatter", "all_gather")
    width = ranks if sharded else 1
    senders = rank[[root]] if collective == "broadcast" else rank
    receivers = {"reduce": rank[[root]], "broadcast": rank[rank != root]}.get(collective, rank)
    adds = collective not in ("all_gather", "broadcast")
    stages = []
    for piece in range(pieces + 1):
        up, down = piece * width, (piece - 1) * width
        rows = []
        if piece < pieces:
            first = up + rank if collective == "all_gather" else up
            rows.append(np.broadcast_arrays(senders, ranks, first, 1 if collective == "all_gather" else width, adds))
        if piece > 0:
            own_only = collective == "reduce_scatter"
            rows.append(
                np.broadcast_arrays(ranks, receivers, down + rank if own_only else down, 1 if own_only else width, 0)
            )
        sources, destinations, chunks, widths, reduce = np.hstack(rows)
        stages.append(stage(sources, destinations, chunks, widths, reduce=reduce))
    return stages
