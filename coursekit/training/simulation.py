"""The timeline of a step, from playing every pass on every pipeline stage (chapters 11 and 12)."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from coursekit.errors import InputError, whole_number
from coursekit.quantities import fraction, non_negative, positive
from coursekit.training.batch import Batch, one_row
from coursekit.training.costs import Block, Costs, Piece, bucket_count, costs, fitted, price_sync
from coursekit.training.job import Job, Layout, check
from coursekit.training.pipeline import Pass, Share, Split, chunks_in_flight, passes
from coursekit.training.spans import COMPUTE, StepTimeline
from coursekit.training.streams import Chunk, Gpu, Sharding
from coursekit.units import MiB

MOST_EVENTS = 300_000
_DDP_BUCKET = 25 * MiB  # PyTorch's default


def timeline(job: Job, layout: Layout) -> StepTimeline:
    """One step of a job, layer by layer and stream by stream. `step` gives its totals without playing it."""
    check(job, layout)
    batch = Batch.of([(job, layout)])
    cost, split = one_row(costs(batch, fitted()), 0), Split(batch)
    chunks, first_layer = [], 0
    for index in range(layout.pp * layout.virtual_stages):
        share = one_row(split.chunk(index + 0 * batch.pp), 0)
        chunks.append(chunk_of(share, cost, first_layer))
        first_layer += int(share.layers)
    played = play(
        chunks,
        Sharding(zero_stage=layout.zero_stage, prefetch=layout.prefetch, contention=cost.contention),
        in_flight=[int(chunks_in_flight(batch, stage)[0]) for stage in range(layout.pp)],
        micro_batches=int(batch.micro_batches[0]),
        handover=cost.handover,
        optimiser=cost.optimiser,
    )
    return replace(played, title=f"{job.model.name}, {layout.mesh}")


def play(
    chunks: Sequence[Chunk],
    sharding: Sharding,
    *,
    in_flight: Sequence[int],
    micro_batches: int,
    handover: float = 0.0,
    optimiser: float = 0.0,
) -> StepTimeline:
    """Let each stage take its next pass as soon as the pass that feeds it has ended. `in_flight` is for each stage."""
    _refuse_if_huge(chunks, sharding, micro_batches)
    stages, rounds = len(in_flight), len(chunks) // len(in_flight)
    gpus = [Gpu(stage, sharding) for stage in range(stages)]
    for index, chunk in enumerate(chunks):
        gpus[index % stages].gather_updated_weights(index, chunk)
    waiting = [
        deque(passes(stage, stages=stages, rounds=rounds, micro_batches=micro_batches, in_flight=ahead))
        for stage, ahead in enumerate(in_flight)
    ]
    ready = {Pass(False, 0, micro_batch): 0.0 for micro_batch in range(micro_batches)}
    woken = [0]
    while woken:
        gpu = gpus[woken.pop()]
        while waiting[gpu.stage] and waiting[gpu.stage][0] in ready:
            turn = waiting[gpu.stage].popleft()
            gpu.now = max(gpu.now, ready.pop(turn))
            gpu.play(turn, chunks[turn.chunk], last=turn.micro_batch == micro_batches - 1)
            onward = turn.chunk + (-1 if turn.backward else 1)
            if onward == len(chunks):
                ready[turn._replace(backward=True)] = gpu.now
            elif onward >= 0:
                gpu.hold("pp", "send", handover, turn)
                ready[turn._replace(chunk=onward)] = gpu.now
                woken.append(onward % stages)
    assert not any(waiting), "the schedule is deadlocked"

    # Clipping needs the norm of all the gradients, so no stage updates its weights until every stage is done.
    done = max(max(gpu.now, gpu.queue_free) for gpu in gpus)
    for gpu in gpus:
        gpu.now = done
        gpu.hold(COMPUTE, "optimiser", optimiser)
    busiest = max(gpus, key=lambda gpu: gpu.computed + gpu.stalled)
    return StepTimeline(
        spans=tuple(span for gpu in gpus for span in gpu.spans),
        time=done + optimiser,
        compute=busiest.computed + optimiser,
        busiest_stage=busiest.stage,
    )


def chunk_of(share: Share, cost: Costs, first_layer: int = 0) -> Chunk:
    """The blocks of one chunk of one layout."""
    embedding, layers, head = int(share.embedding), int(share.layers), int(share.head)
    return Chunk(
        [cost.embedding] * embedding + [cost.layer] * layers + [cost.head] * head,
        [*[None] * embedding, *range(first_layer, first_layer + layers), *[None] * head],
        cost.bucket_size,
    )


def _refuse_if_huge(chunks: Sequence[Chunk], sharding: Sharding, micro_batches: int) -> None:
    layer_passes = micro_batches * sum(len(chunk.blocks) for chunk in chunks)
    buckets = sum(bucket_count(sum(block.size for block in chunk.blocks), chunk.bucket_size) for chunk in chunks)
    if layer_passes + buckets * {2: micro_batches, 3: 0}.get(sharding.zero_stage, 1) > MOST_EVENTS:
        raise InputError(
            f"a timeline holds at most {MOST_EVENTS:,} passes through a layer and buckets. Use fewer micro-batches or "
            "larger buckets; training.step has no such limit."
        )


def layer_timeline(
    *,
    forward: ArrayLike,
    backward: ArrayLike,
    sizes: ArrayLike,
    collective_time: Callable[[str, float], float],
    zero_stage: int = 0,
    bucket_size: float = _DDP_BUCKET,
    prefetch: int = 1,
    micro_batches: int = 1,
    compression: float = 1.0,
    contention: float = 0.0,
    optimiser: float = 0.0,
) -> StepTimeline:
    """One step, from each layer's `forward` and `backward` seconds and the `sizes` of its gradients in bytes.

    `collective_time(name, size)` gives the seconds of an `all_reduce`, `all_gather` or `reduce_scatter`. `contention`
    is the compute lost for each second of communication beside it. The other settings are those of a `Layout`.
    """
    given = non_negative(forward, "forward"), non_negative(backward, "backward"), non_negative(sizes, "sizes")
    if max(each.ndim for each in given) != 1 or len({each.size for each in given if each.ndim}) != 1:
        raise InputError("forward, backward and sizes need one number for each layer; two may be single numbers.")
    layers = np.column_stack(np.broadcast_arrays(*given))
    if not len(layers) or not np.isfinite(layers).all():
        raise InputError("a timeline needs at least one layer, and finite times and sizes.")
    if fraction(contention, "contention") == 1:
        raise InputError("contention must be less than 1.")
    sharding = Sharding(
        zero_stage=whole_number(zero_stage, "zero_stage", least=0, most=3),
        prefetch=whole_number(prefetch, "prefetch", least=0),
        contention=float(contention),
    )
    total, shrink = layers[:, 2].sum(), float(positive(compression, "compression"))
    bucket = total / bucket_count(total, positive(bucket_size, "bucket_size"))

    def price(collective: str, size: float) -> float:
        return float(non_negative(collective_time(collective, float(size)), "collective_time")) if size else 0.0

    def block(ahead: float, back: float, size: float) -> Block:
        message = size if zero_stage == 3 else bucket
        sync = price_sync(size, message, zero_stage=sharding.zero_stage, compression=shrink, shards=price)
        return Block((Piece(ahead),), (Piece(back),), size, sync)

    chunk = Chunk([block(*layer) for layer in layers.tolist()], range(len(layers)), bucket_size)
    played = play(
        [chunk],
        sharding,
        in_flight=[1],
        micro_batches=whole_number(micro_batches, "micro_batches"),
        optimiser=float(non_negative(optimiser, "optimiser")),
    )
    return replace(played, title=f"ZeRO {zero_stage}" if zero_stage else "DDP")
