"""A schedule, and the algorithms by name (chapters 3, 5 and 9)."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from types import MappingProxyType
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from coursekit.collectives.costs import canonical_name
from coursekit.collectives.schedules import exchanges, rings, trees
from coursekit.collectives.schedules.cost import ScheduleCost, bytes_sent, cost
from coursekit.collectives.schedules.rounds import SHARDED, Rounds, Stage, Transfer, stage_of
from coursekit.collectives.schedules.verifier import verify
from coursekit.errors import InputError, unknown_name, whole_number
from coursekit.fabric import Topology
from coursekit.quantities import Floats, Ints

SCHEDULED = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "reduce", "alltoall")
MOST_RANKS = 131_072
MOST_PAIRWISE_RANKS = 2_048
_HALVES = ("all_reduce", "reduce_scatter", "all_gather")
_ROOTED = ("broadcast", "reduce")
_MOST_TRANSFERS = 10_000_000

ALGORITHMS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "ring": _HALVES + _ROOTED,
        "bidirectional_ring": _HALVES + _ROOTED,  # half of the data goes each way round
        "direct": (*_HALVES, "alltoall"),  # everyone sends to everyone at once
        "pairwise": ("alltoall",),  # in round k, each rank sends to the one k further on
        "binomial_tree": ("all_reduce", *_ROOTED),  # the whole buffer at each level
        "double_binary_tree": ("all_reduce", *_ROOTED),  # two complementary trees, with half of the data each
        "recursive_doubling": ("all_reduce", "all_gather"),  # partners at doubling distances swap all that they have
        "halving_doubling": _HALVES,  # they swap half of what is left
        "hierarchical": SCHEDULED,  # inside each domain, and then between domains
        "torus": (*_HALVES, "alltoall"),  # one axis at a time, the last first
        "switch": _HALVES + _ROOTED,  # the switches add and copy
    }
)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Schedule(Rounds):
    """Who sends which chunks to whom, round by round. Get one from `collectives.schedule` or `Schedule.from_rounds`.

    Within a round, every transfer reads what its source held when the round began. In an all-to-all, chunk
    `i * ranks + j` is what rank i has for rank j. In a switch reduction, the switch is participant number `ranks`.
    """

    @classmethod
    def from_rounds(
        cls,
        collective: str,
        ranks: int,
        rounds: Iterable[Iterable[Transfer]],
        *,
        chunks: int | None = None,
        root: int = 0,
    ) -> "Schedule":
        """An algorithm of your own. By default there is one chunk per rank. Chunk c belongs to rank c % ranks."""
        collective, ranks, root = checked_request(collective, ranks, root)
        usual = ranks**2 if collective == "alltoall" else ranks
        chunks = usual if chunks is None else whole_number(chunks, "chunks", most=MOST_PAIRWISE_RANKS**2)
        if (collective == "alltoall" and chunks != usual) or (collective in SHARDED and chunks % ranks):
            raise InputError(f"{chunks} chunks cannot be shared out for {collective} on {ranks} ranks. Try {usual}.")
        stages = [
            stage_of(_checked(transfer, number, ranks, chunks) for transfer in transfers)
            for number, transfers in enumerate(rounds, start=1)
        ]
        return cls(collective=collective, algorithm="own", ranks=ranks, chunks=chunks, root=root, _stages=tuple(stages))

    def __repr__(self) -> str:
        return f"<Schedule: {self.algorithm} {self.collective}, {self.ranks} ranks, {len(self)} rounds>"

    def verify(self) -> None:
        """Track whose data each chunk holds, and raise `ScheduleError` at the first thing that is wrong."""
        verify(self)

    def bytes_sent(self, size: ArrayLike) -> Floats:
        """What each rank sends in all. `size` is as for `cost`."""
        return bytes_sent(self, size)

    def cost(
        self,
        topology: Topology,
        size: ArrayLike,
        *,
        placement: ArrayLike | None = None,
        latency: float = 0.0,
        routing: Literal["fixed", "hashed", "sprayed"] = "fixed",
    ) -> ScheduleCost:
        """Modelled time on a topology, with each round starting when the last has ended everywhere.

        `size` is the whole buffer in bytes, as nccl-tests counts it. For uneven data, give each rank's shard of an
        all-gather or reduce-scatter, or an all-to-all's matrix of senders by receivers. Rank r sits on endpoint
        `placement[r]`, or else r. `latency` is added to every round, on top of the links' own.
        """
        return cost(self, topology, size, placement, latency, routing)


def checked_request(collective: str, ranks: int, root: int) -> tuple[str, int, int]:
    name = canonical_name(collective)
    if name not in SCHEDULED:
        raise InputError(f"there are no schedules for {name}, only for {', '.join(SCHEDULED)}.")
    ranks = whole_number(ranks, "ranks", most=MOST_PAIRWISE_RANKS if name == "alltoall" else MOST_RANKS)
    return name, ranks, whole_number(root, "root", least=0, most=ranks - 1)


def _checked(transfer: Transfer, number: int, ranks: int, chunks: int) -> Transfer:
    try:
        source, destination, moved, reduce = Transfer(*transfer)
        moved = list(moved)
    except TypeError:
        raise InputError(f"round {number}: {transfer!r} is not (source, destination, [chunks], reduce).") from None
    for rank in (source, destination):
        whole_number(rank, f"round {number}: a rank", least=0, most=ranks - 1)
    for chunk in moved:
        whole_number(chunk, f"round {number}: a chunk", least=0, most=chunks - 1)
    if source == destination:
        raise InputError(f"round {number}: rank {source} sends to itself.")
    return Transfer(source, destination, moved, bool(reduce))


def schedule(
    collective: str,
    algorithm: str,
    ranks: int,
    *,
    root: int = 0,
    pieces: int = 8,
    domain_size: int | None = None,
    shape: Sequence[int] | None = None,
) -> Schedule:
    """One of `ALGORITHMS`, for any number of ranks.

    `hierarchical` needs the `domain_size`, and `torus` the `shape`. Pipelined algorithms cut their data into `pieces`;
    the others ignore it, and `root`, where it has no meaning, so that one call can try every algorithm.
    """
    collective, ranks, root = checked_request(collective, ranks, root)
    algorithm = re.sub(r"[\s-]", "_", algorithm.strip().lower())
    if algorithm not in ALGORITHMS:
        raise unknown_name("algorithm", algorithm, ALGORITHMS)
    if collective not in ALGORITHMS[algorithm]:
        suitable = [name for name, collectives in ALGORITHMS.items() if collective in collectives]
        raise InputError(f"{algorithm} does not apply to {collective}. Choose from {', '.join(suitable)}.")
    for option, value, user in (("domain_size", domain_size, "hierarchical"), ("shape", shape, "torus")):
        if (value is None) == (algorithm == user):
            raise InputError(f"{user} needs {option}." if value is None else f"only {user} takes {option}.")
    pieces = whole_number(pieces, "pieces", most=min(4096, _MOST_TRANSFERS // (4 * ranks)))

    owners = None
    if domain_size is not None:
        stages, chunks, owners = _hierarchical(
            collective, ranks, min(whole_number(domain_size, "domain_size"), ranks), root
        )
    elif shape is not None:
        stages, chunks, owners = _torus(collective, ranks, shape)
    else:
        stages, chunks = _flat(collective, algorithm, ranks, root, pieces)
    return Schedule(
        collective=collective,
        algorithm=algorithm,
        ranks=ranks,
        chunks=ranks**2 if collective == "alltoall" else chunks,
        root=root,
        _stages=tuple(stage for stage in stages if ranks > 1 and stage.repeats and len(stage.sources)),
        _owners=owners,
    )


def _flat(collective: str, algorithm: str, ranks: int, root: int, pieces: int) -> tuple[list[Stage], int]:
    """The stages, and the number of chunks."""
    both_ways = algorithm == "bidirectional_ring"
    match algorithm:
        case "ring" | "bidirectional_ring" if collective in _ROOTED:
            return trees.chains(collective, ranks, root, pieces, both_ways=both_ways), pieces * (1 + both_ways)
        case "ring" | "bidirectional_ring":
            return rings.ring(collective, ranks, both_ways=both_ways), ranks * (1 + both_ways)
        case "direct":
            whole_number(ranks, "ranks, for direct,", most=MOST_PAIRWISE_RANKS)
            return exchanges.direct(collective, ranks), ranks
        case "pairwise":
            return exchanges.alltoall_per_axis([ranks], ranks), ranks
        case "binomial_tree":
            return trees.rooted(collective, trees.binomial_reduce(np.roll(np.arange(ranks), -root)[None])), 1
        case "double_binary_tree":
            return trees.double_binary_tree(collective, ranks, root, pieces), 2 * pieces
        case "recursive_doubling" if collective == "all_reduce":
            return exchanges.recursive_doubling(ranks), 1
        case "recursive_doubling" | "halving_doubling":
            return exchanges.halving_doubling(collective, ranks), ranks
        case _:
            shards = ranks if collective in ("reduce_scatter", "all_gather") else 1
            return trees.through_switch(collective, ranks, root, pieces), pieces * shards


def _torus(collective: str, ranks: int, shape: Sequence[int]) -> tuple[list[Stage], int, Ints | None]:
    lengths = [whole_number(length, "each length in shape") for length in np.atleast_1d(shape)]
    if prod(lengths) != ranks:
        raise InputError(f"a torus of shape {tuple(lengths)} has {prod(lengths)} ranks, not {ranks}.")
    if collective == "alltoall":
        return exchanges.alltoall_per_axis(lengths, ranks), ranks, None
    stages, owners = rings.per_axis(collective, lengths)
    return stages, ranks, owners


def _hierarchical(collective: str, ranks: int, domain_size: int, root: int) -> tuple[list[Stage], int, Ints | None]:
    """Inside each domain, then between ranks of the same place in every domain: a torus of two axes."""
    if collective in _ROOTED:
        return trees.rooted(collective, trees.hierarchical_reduce(ranks, domain_size, root)), 1, None
    shape = ranks // domain_size, domain_size
    # The ranks of a part-filled last domain have no place in the grid, and deal with everyone directly.
    spare = np.arange(prod(shape), ranks)
    if len(spare) * ranks > _MOST_TRANSFERS:
        raise InputError(f"{len(spare):,} ranks are left over from whole domains, which is too many for {ranks:,}.")
    if collective == "alltoall":
        return exchanges.alltoall_per_axis(shape, ranks) + exchanges.direct(collective, ranks, among=spare), ranks, None
    scatter, owners = rings.per_axis("reduce_scatter", shape)
    gather, _ = rings.per_axis("all_gather", shape)
    owners = np.r_[owners, spare]
    inward, outward = exchanges.direct("all_reduce", ranks, among=spare, chunk_of=np.argsort(owners))
    return rings.phases_of(collective, [*scatter, inward], [outward, *gather]), ranks, owners
