"""A collective algorithm as data: rounds of transfers, stored as arrays so that a ring of thousands stays small."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from coursekit.errors import InputError
from coursekit.quantities import Floats, Ints, non_negative

SHARDED = ("reduce_scatter", "all_gather")


class Transfer(NamedTuple):
    """`source` sends these chunks. `destination` adds them to its own if `reduce`, and otherwise overwrites its own."""

    source: int
    destination: int
    chunks: Sequence[int]
    reduce: bool = False


@dataclass(frozen=True, eq=False)
class Stage:
    """`repeats` rounds between the same pairs. Each array has one entry per transfer.

    A transfer moves `width` neighbouring chunks. Round a ring they are one of `cycle` blocks that start at `base`:
    block `block` in the first round, and in each later round the one `turn` further on.
    """

    sources: Ints
    destinations: Ints
    base: Ints
    width: Ints
    reduce: Ints
    block: Ints
    turn: Ints
    cycle: int = 1
    repeats: int = 1

    def first_chunks(self, repeat: int) -> Ints:
        return np.asarray(self.base + (self.block + repeat * self.turn) % self.cycle * self.width)

    def transfers(self, repeat: int) -> list[Transfer]:
        columns = self.sources, self.destinations, self.first_chunks(repeat), self.width, self.reduce
        return [
            Transfer(source, destination, range(first, first + width), bool(reduce))
            for source, destination, first, width, reduce in zip(*(column.tolist() for column in columns), strict=True)
        ]


def stage(
    sources: ArrayLike,
    destinations: ArrayLike,
    base: ArrayLike,
    width: ArrayLike = 1,
    *,
    reduce: ArrayLike = False,
    block: ArrayLike = 0,
    turn: ArrayLike = 0,
    cycle: int = 1,
    repeats: int = 1,
) -> Stage:
    """A stage from numbers and arrays, which are broadcast against each other."""
    given = sources, destinations, base, width, reduce, block, turn
    columns: list[Any] = [np.ravel(column).astype(np.int64) for column in np.broadcast_arrays(*given)]
    return replace(Stage(*columns), cycle=cycle, repeats=repeats)


def stage_of(transfers: Iterable[Transfer]) -> Stage:
    """One round."""
    rows = [(source, to, chunk, reduce) for source, to, chunks, reduce in transfers for chunk in chunks]
    sources, destinations, chunks, reduce = np.array(rows, dtype=np.int64).reshape(-1, 4).T
    return stage(sources, destinations, chunks, reduce=reduce)


def mirrored(stages: Sequence[Stage]) -> list[Stage]:
    """Single rounds run backwards, copying where they added: a reduce becomes a broadcast, and so on."""
    return [
        replace(each, sources=each.destinations, destinations=each.sources, reduce=0 * each.reduce)
        for each in reversed(stages)
    ]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Rounds:
    """A schedule's data, which is all that verifying and costing it need."""

    collective: str
    algorithm: str
    ranks: int
    chunks: int
    root: int = 0
    _stages: tuple[Stage, ...]
    _owners: Ints | None = None  # whose shard each chunk belongs to, where that is not chunk % ranks

    def __len__(self) -> int:
        """The number of rounds."""
        return sum(stage.repeats for stage in self._stages)

    def __iter__(self) -> Iterator[list[Transfer]]:
        """Each round's transfers."""
        return (stage.transfers(repeat) for stage in self._stages for repeat in range(stage.repeats))

    @property
    def owners(self) -> Ints:
        """The rank that brings each chunk to an all-gather, or leaves a reduce-scatter or all-to-all with it."""
        return np.arange(self.chunks) % self.ranks if self._owners is None else self._owners.copy()

    def _chunk_sizes(self, size: ArrayLike) -> Floats:
        sizes, ranks = non_negative(size, "size"), self.ranks
        if not np.isfinite(sizes).all():
            raise InputError("size must be finite.")
        if sizes.ndim == 0:
            return np.full(self.chunks, sizes / (ranks if self.collective == "alltoall" else self.chunks))
        if self.collective == "alltoall" and sizes.shape == (ranks, ranks):
            return sizes.ravel()
        if self.collective in SHARDED and sizes.shape == (ranks,):
            return np.asarray(sizes[self.owners] * ranks / self.chunks)
        uneven = {"alltoall": f", or a {ranks} by {ranks} matrix"} | dict.fromkeys(SHARDED, f", or {ranks} shards")
        raise InputError(
            f"the size for {self.collective} is one number{uneven.get(self.collective, '')}, not shape {sizes.shape}."
        )
