"""The bytes that each axis of a layout sends (chapter 12)."""

from coursekit.collectives import bus_factor
from coursekit.quantities import Numbers
from coursekit.training import messages
from coursekit.training.batch import VALUE_BYTES, Batch
from coursekit.training.job import Job
from coursekit.training.layout import Layout
from coursekit.training.validity import check
from coursekit.training.weights import Weights


def traffic(job: Job, layout: Layout) -> dict[str, float]:
    """Bytes that one GPU sends in a step, by axis, on a stage with the average share of the model.

    Collectives count as rings. The small exchanges of the embedding and the loss are left out.
    """
    check(job, layout)
    batch = Batch.of([(job, layout)])
    layer_passes = batch.micro_batches * batch.layers / batch.pp
    repeats = 1 + batch.has("recompute", "full")  # of the forward pass
    cores = 2 - batch.has("recompute", "none")  # of attention's core, which selective recomputation repeats too
    mlp_copies = 1 + batch.with_experts * (batch.experts_per_token - 1)
    chunks = batch.pp * batch.virtual_stages
    per_layer = {
        "tp": (repeats + 1) * (1 + mlp_copies) * bus_factor("all_reduce", batch.tp) * messages.activations(batch),
        "cp": (cores + 2) * (batch.cp - 1) * messages.keys_and_values(batch),
        "ep": (repeats + 1) * 2 * batch.with_experts * bus_factor("alltoall", batch.ep) * messages.dispatch(batch),
    }
    sent = {axis: layer_passes * size for axis, size in per_layer.items()}
    sent["pp"] = batch.micro_batches * 2 * (chunks - 1) / batch.pp * messages.handover(batch)
    sent["dp"] = _data_parallel(batch, layout.zero_stage)
    return {axis: float(size[0]) for axis, size in sent.items()}


def _data_parallel(batch: Batch, zero_stage: int) -> Numbers:
    weights, each_time = Weights.of(batch), batch.micro_batches
    # Laps of the ring with gradients, and with weights. At stage 0 the second lap carries summed gradients.
    gradient_laps, weight_laps = [(2, 0), (1, 1), (each_time, 1), (each_time, 2 * each_time)][zero_stage]

    def sent(held: Numbers, shards: Numbers) -> Numbers:
        in_shards = bus_factor("all_gather", shards) * (gradient_laps / batch.compression + weight_laps)
        between_copies = bus_factor("all_reduce", batch.replicas) / shards / batch.compression
        return VALUE_BYTES * held / batch.pp * (in_shards + between_copies)

    common = weights.embedding + batch.layers * weights.layer + weights.head
    return sent(common, weights.shards) + sent(batch.layers * weights.experts, weights.expert_shards)
