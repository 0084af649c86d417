"""One GPU's compute stream and its data-parallel stream, played block by block (chapter 11).

The data-parallel stream is a queue: each collective starts when it has been issued and the one before it has ended.
Compute waits only for what it needs, and runs slower while the queue is busy. Nothing else decides what is hidden.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coursekit.training.blocks import Block, Piece, Sync, bucket_count
from coursekit.training.pipelines import Pass
from coursekit.training.spans import COMPUTE, StreamSpan


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """The rules of data parallelism."""

    zero_stage: int
    prefetch: int
    contention: float


@dataclass(frozen=True)
class Chunk:
    """Consecutive blocks, each with its layer's number, or None for the embedding and the head."""

    blocks: Sequence[Block]
    layers: Sequence[int | None]
    bucket_size: float

    @cached_property
    def buckets(self) -> list[tuple[int, Sync]]:
        """Equal parts of the weights, in the model's order, each with the first block that has weights in it."""
        ends = np.cumsum([0.0, *(block.size for block in self.blocks)])
        edges = np.linspace(0, ends[-1], int(bucket_count(ends[-1], self.bucket_size)) + 1)
        first = np.searchsorted(ends[1:], edges[:-1] + 1e-9 * ends[-1]).tolist()
        totals = np.cumsum([(0.0, 0.0, 0.0), *(tuple(vars(block.sync).values()) for block in self.blocks)], axis=0)
        shares = np.diff([np.interp(edges, ends, total) for total in totals.T]).T.tolist()
        return [(block, Sync(*share)) for block, share in zip(first, shares, strict=True)]

    @cached_property
    def buckets_from(self) -> list[list[Sync]]:
        """For each block, the buckets that begin in it: it is the first to need them, and the last to fill them."""
        grouped: list[list[Sync]] = [[] for _ in self.blocks]
        for block, sync in self.buckets:
            grouped[block].append(sync)
        return grouped


class Streams:
    """Plays passes one after another, and records their spans."""

    def __init__(self, stage: int, sharding: Sharding) -> None:
        self.stage, self.sharding = stage, sharding
        self.now = self.queue_free = self.computed = self.stalled = 0.0
        self.spans: list[StreamSpan] = []
        self._arrivals: dict[tuple[int, int], float] = {}

    def gather_updated_weights(self, index: int, chunk: Chunk) -> None:
        """At ZeRO stages 1 and 2, a step opens by fetching the shards that other ranks updated in the last."""
        if self.sharding.zero_stage in (1, 2):
            for block, bucket in chunk.buckets:
                self._arrivals[index, block] = self._enqueue("all_gather", bucket.gather)

    def play(self, turn: Pass, chunk: Chunk, *, last: bool) -> None:
        """One pass. `last` is whether its micro-batch is the step's last."""
        stage = self.sharding.zero_stage
        order = range(len(chunk.blocks))[:: -1 if turn.backward else 1]
        for index in self._once_gathered(order, chunk) if stage == 3 else order:
            block = chunk.blocks[index]
            self.now = max(self.now, self._arrivals.pop((turn.chunk, index), 0.0))
            for piece in block.backward if turn.backward else block.forward:
                self._compute(piece, turn, chunk.layers[index])
            # Whole gradients can wait for the last micro-batch. Sharded ones have nowhere to wait.
            if turn.backward and (last or stage >= 2):
                for part in [block.sync] if stage == 3 else reversed(chunk.buckets_from[index]):
                    self._enqueue("reduce_scatter" if stage else "all_reduce", part.reduce, chunk.layers[index])
                    self._enqueue("all_reduce", part.replicate * last, chunk.layers[index])
        if turn.backward and stage >= 2:
            self.drain()

    def drain(self) -> None:
        self.now = max(self.now, self.queue_free)

    def hold(self, stream: str, kind: str, seconds: float, turn: Pass | None = None) -> None:
        """Do one thing that nothing overlaps."""
        if seconds > 0:
            micro_batch, chunk = (turn.micro_batch, turn.chunk) if turn else (None, None)
            self.spans.append(
                StreamSpan(self.stage, stream, kind, self.now, self.now + seconds, micro_batch, None, chunk)
            )
            self.now += seconds

    def _once_gathered(self, order: Sequence[int], chunk: Chunk) -> Iterator[int]:
        """Each block when its weights have come, having asked for those of the next `prefetch` blocks."""
        arrivals: list[float] = []

        def ask_up_to(position: int) -> None:
            for index in order[len(arrivals) : position + 1]:
                arrivals.append(self._enqueue("all_gather", chunk.blocks[index].sync.gather, chunk.layers[index]))

        for position, index in enumerate(order):
            ask_up_to(position)
            self.now = max(self.now, arrivals[position])
            ask_up_to(position + self.sharding.prefetch)
            yield index

    def _enqueue(self, kind: str, seconds: float, layer: int | None = None) -> float:
        """Issue a collective now, and give the time at which it ends."""
        if seconds <= 0:
            return self.now
        start = max(self.now, self.queue_free)
        self.queue_free = start + seconds
        self.spans.append(StreamSpan(self.stage, "dp", kind, start, self.queue_free, layer=layer))
        return self.queue_free

    def _compute(self, piece: Piece, turn: Pass, layer: int | None) -> None:
        start, where = self.now, (turn.micro_batch, layer, turn.chunk)
        self._advance(piece.compute)
        self.computed += piece.compute
        self.spans.append(
            StreamSpan(self.stage, COMPUTE, "backward" if turn.backward else "forward", start, self.now, *where)
        )
        for exchange in piece.exchanges:
            if exchange.seconds > 0:
                self._advance(exchange.stall)
                self.stalled += exchange.stall
                began = max(self.now - exchange.seconds, start)
                self.spans.append(StreamSpan(self.stage, exchange.axis, exchange.name, began, self.now, *where))

    def _advance(self, seconds: float) -> None:
        contention = self.sharding.contention
        self.now += seconds + contention * min(max(self.queue_free - self.now, 0.0), seconds / (1 - contention))


Gpu = Streams  # FORWARD
