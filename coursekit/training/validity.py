"""What must divide what, for a layout to be run at all."""

from collections.abc import Iterator
from itertools import chain

from coursekit import specs
from coursekit.errors import InputError
from coursekit.training.job import Job
from coursekit.training.layout import Layout


def check(job: Job, layout: Layout) -> None:
    """Raise the first reason why `layout` cannot run `job`. Memory is another matter."""
    _refuse(job, layout, chain(_faults(job, layout), unevenness(job, layout)))


def check_possible(job: Job, layout: Layout) -> None:
    """The same, but allow the uneven batches and stages that some frameworks can run."""
    _refuse(job, layout, _faults(job, layout))


def check_size(system: specs.System, gpus: int) -> None:
    if gpus > system.domain_size and not system.has_network:
        raise InputError(f"{system.name} has no NICs, so a job on it can use at most {system.domain_size} GPUs.")


def splits_heads(model: specs.LLM, tp: int) -> bool:
    """Each rank needs whole heads, and either whole KV heads or a copy of one."""
    return model.heads % tp == 0 and (model.kv_heads % tp == 0 or tp % model.kv_heads == 0)


def splits_sequence(seq_len: int, cp: int) -> bool:
    """Each rank takes an early and a late piece, so that a causal mask leaves all with equal work."""
    return cp == 1 or seq_len % (2 * cp) == 0


def splits_layers(layers: int, pp: int, virtual_stages: int) -> bool:
    """Plain stages may differ by a layer. Interleaved chunks are equal, but the embedding and head may count as one."""
    chunks = pp * virtual_stages
    return pp <= layers if virtual_stages == 1 else -layers % chunks <= 2


def unevenness(job: Job, layout: Layout) -> Iterator[str]:
    layers, sequences = job.model.layers, layout.dp * layout.micro_batch
    if not splits_layers(layers, layout.pp, layout.virtual_stages):
        yield f"{layers} layers do not make {layout.pp * layout.virtual_stages} even chunks (pp × virtual_stages)"
    if job.global_batch % sequences:
        yield f"dp × micro_batch ({sequences:,}) must divide the global batch of {job.global_batch:,} sequences"
    elif layout.virtual_stages > 1 and job.global_batch // sequences % layout.pp:
        yield f"interleaving needs pp to divide the {job.global_batch // sequences} micro-batches"


def _faults(job: Job, layout: Layout) -> Iterator[str]:
    model, sequences, chunks = job.model, layout.dp * layout.micro_batch, layout.pp * layout.virtual_stages
    if not splits_heads(model, layout.tp):
        yield f"tp must divide the {model.heads} heads, and divide or be a multiple of the {model.kv_heads} KV heads"
    if not splits_sequence(job.seq_len, layout.cp):
        yield f"2 × cp must divide the sequence's {job.seq_len:,} tokens"
    if chunks > model.layers + 2:
        yield f"{model.layers} layers cannot fill {chunks} chunks (pp × virtual_stages)"
    if max(model.experts, 1) % layout.ep:
        yield f"ep must divide the {model.experts} experts" if model.experts else "it has no experts for ep to split"
    if sequences > job.global_batch:
        yield f"the global batch of {job.global_batch:,} sequences is too few for dp × micro_batch ({sequences:,})"


def _refuse(job: Job, layout: Layout, reasons: Iterator[str]) -> None:
    check_size(job.system, layout.gpus)
    for reason in reasons:
        raise InputError(f"{layout.mesh} cannot run {job.model.name}: {reason}.")
