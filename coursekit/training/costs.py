"""From a layout to the seconds that each block computes and communicates. Both timing paths start from here."""

from dataclasses import dataclass, replace

import numpy as np

from coursekit.quantities import Numbers
from coursekit.training import messages
from coursekit.training.batch import VALUE_BYTES, Batch
from coursekit.training.blocks import Block, Exchange, Piece, Sync, bucket_count, price_sync, ring_stall
from coursekit.training.constants import Constants
from coursekit.training.kernels import Kernels, Work
from coursekit.training.placement import Group, place
from coursekit.training.stages import Split
from coursekit.training.weights import Weights


@dataclass(frozen=True)
class Costs:
    """Everything that a schedule needs to know, for every layout of a batch."""

    embedding: Block
    layer: Block
    head: Block
    handover: Numbers  # seconds to send a micro-batch to the next stage
    optimiser: Numbers  # seconds, on the stage with the most weights
    bucket_size: Numbers
    contention: float

    @property
    def blocks(self) -> tuple[Block, Block, Block]:
        return self.embedding, self.layer, self.head


def costs(batch: Batch, constants: Constants) -> Costs:
    """Price every block of every layout."""
    return _Pricer(batch, constants).costs()


class _Pricer:
    def __init__(self, batch: Batch, constants: Constants) -> None:
        self.batch, self.constants = batch, constants
        self.groups, self.kernels = place(batch), Kernels(batch, constants)
        self.weights, self.split = Weights.of(batch), Split(batch)
        self.bucket_size = messages.bucket_size(batch)

    def costs(self) -> Costs:
        batch, weights = self.batch, self.weights
        tp_seconds = self._tensor_parallel(messages.activations(batch))
        layer_sync = self._sync(weights.layer, self.groups.shards)
        expert_sync = self._sync(weights.experts, self.groups.expert_shards)
        embedding_sync = self._sync(weights.embedding, self.groups.shards)
        head_sync = Sync(*(seconds * (weights.head > 0) for seconds in vars(embedding_sync).values()))
        held = weights.held(self.split.stage(self.split.telling_stages()), batch.zero_stage > 0).max(axis=0)
        return Costs(
            embedding=self._end(self.kernels.embedding(), tp_seconds, weights.embedding, embedding_sync),
            layer=Block(
                *self._layer(tp_seconds), VALUE_BYTES * (weights.layer + weights.experts), layer_sync + expert_sync
            ),
            head=self._end(self.kernels.head(), tp_seconds, weights.head, head_sync),
            handover=self._time(self.groups.pp, "sendrecv", messages.handover(batch)),
            optimiser=self.kernels.optimiser(held),
            bucket_size=self.bucket_size,
            contention=self.constants.contention,
        )

    def _layer(self, tp_seconds: Numbers) -> tuple[tuple[Piece, ...], tuple[Piece, ...]]:
        """The attention half and the MLP half going forward, and the same in reverse going backward."""
        batch, groups = self.batch, self.groups
        attention, mlp = self.kernels.attention(), self.kernels.mlp()
        ring = (batch.cp - 1) * self._time(groups.cp, "sendrecv", messages.keys_and_values(batch))
        dispatch_and_combine = 2 * batch.with_experts * self._time(groups.ep, "alltoall", messages.dispatch(batch))
        routed = self._tensor_parallel(messages.activations(batch) * batch.experts_per_token)
        mlp_tp_seconds = (1 - batch.with_experts) * tp_seconds + batch.with_experts * routed

        # Full recomputation repeats the forward pass and its traffic. Selective recomputation is Megatron-LM's: it
        # repeats attention's core, from queries, keys and values to their weighted sum, whatever the kernel.
        full, core_again = 1.0 * batch.has("recompute", "full"), 1.0 - batch.has("recompute", "none")
        attention_again = full * attention.forward + (core_again - full) * attention.attention

        def context(laps: Numbers, beside: Numbers) -> Exchange:
            stall = ring_stall(laps * ring, beside, batch.cp, self.constants.contention)
            return Exchange("cp", "keys and values", laps * ring, stall)

        def experts(times: Numbers) -> Exchange:
            return Exchange("ep", "all-to-all", times * dispatch_and_combine, times * dispatch_and_combine)

        forward = (
            Piece(attention.forward, (context(1, attention.attention), self._tp(tp_seconds, attention.matmul))),
            Piece(mlp.forward, (experts(1), self._tp(mlp_tp_seconds, mlp.matmul))),
        )
        backward = (
            Piece(
                mlp.backward + full * mlp.forward,
                (experts(1 + full), self._tp((1 + full) * mlp_tp_seconds, (2 + full) * mlp.matmul)),
            ),
            Piece(
                attention.backward + attention_again,
                (
                    # Keys and values go round again, and their gradients with them.
                    context(2 + core_again, attention.attention_backward + core_again * attention.attention),
                    self._tp((1 + full) * tp_seconds, (2 + full) * attention.matmul),
                ),
            ),
        )
        return forward, backward

    def _end(self, work: Work, tp_seconds: Numbers, weights: Numbers, sync: Sync) -> Block:
        """The embedding or the head, each of which exchanges half as much as half a layer does."""
        exchanges = (self._tp(tp_seconds / 2, 0.0),)
        return Block((Piece(work.forward, exchanges),), (Piece(work.backward, exchanges),), VALUE_BYTES * weights, sync)

    def _tp(self, seconds: Numbers, matmul: Numbers) -> Exchange:
        # Overlapping kernels write straight into their peers' memory, which only a scale-up domain allows.
        beside = matmul * self.batch.tp_overlap * self.batch.sequence_parallel * ~self.groups.tp.leaves_domain
        return Exchange(
            "tp", "activations", seconds, ring_stall(seconds, beside, self.batch.tp, self.constants.contention)
        )

    def _tensor_parallel(self, size: Numbers) -> Numbers:
        """One all-reduce or, with sequence parallelism, its two halves."""
        group, halves = self.groups.tp, self.batch.sequence_parallel
        apart = self._time(group, "all_gather", size * halves) + self._time(group, "reduce_scatter", size * halves)
        return apart + self._time(group, "all_reduce", size * (1 - halves))

    def _sync(self, weights: Numbers, shards: Group) -> Sync:
        """At stage 3 a block is one message. Below it, a block pays for its share of the buckets."""
        batch, size = self.batch, VALUE_BYTES * weights
        chunk = VALUE_BYTES * self.weights.held(self.split.chunk(np.minimum(batch.pp - 1, 1)))
        bucket = chunk / bucket_count(chunk, self.bucket_size)
        message = np.where(batch.zero_stage == 3, size, bucket * (size > 0))
        sync = price_sync(
            size,
            message,
            zero_stage=batch.zero_stage,
            compression=batch.compression,
            shards=lambda collective, size: self._time(shards, collective, size),
        )
        between_copies = self._time(self.groups.replicas, "all_reduce", message / batch.compression / shards.ranks)
        return replace(sync, replicate=size / np.maximum(message, 1) * between_copies)

    def _time(self, group: Group, collective: str, size: Numbers) -> Numbers:
        return self.constants.collective_slowdown * group.time(collective, size)
