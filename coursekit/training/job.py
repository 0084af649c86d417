"""What is to be trained, how it is divided among GPUs, and what must divide what (chapter 12)."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from itertools import chain, permutations

from coursekit import specs
from coursekit.errors import InputError, choose, unknown_name, whole_number
from coursekit.fabric.placement import PLACEMENTS
from coursekit.quantities import positive
from coursekit.specs.lookup import ModelLike, SystemLike
from coursekit.training.data_parallel import training_flops
from coursekit.units import format_size

DTYPES = ("bf16", "fp16", "fp8")
ATTENTION = ("flash", "early-flash", "standard")
MOST_LAYERS = 4096
MOST_GPUS = 2**20
RECOMPUTE = ("none", "selective", "full")
SCHEDULES = ("1f1b", "gpipe")
ORDERED_AXES = ("tp", "cp", "dp", "pp")
ORDERS = tuple("-".join(order) for order in permutations(ORDERED_AXES))
MESH = ("tp", "cp", "pp", "dp", "ep")
AXIS_NAMES = {"tp": "tensor", "cp": "context", "ep": "expert", "pp": "pipeline", "dp": "data"}


@dataclass(frozen=True, init=False)
class Job:
    """A model, a cluster and a batch: everything about a training step except how it is divided.

    `model` is an id or a Hugging Face `config.json`, and `system` an id or a cluster file. `global_batch` counts
    the sequences in one optimiser step. `attention` names the kernel: today's `flash`, the `early-flash` of 2022, or
    `standard`, which keeps every score in memory. On an oversubscribed network, `placement` says whether the nodes
    are `packed` under their leaves in rank order, or `scattered`. `dataclasses.replace` makes a variant.
    """

    model: specs.LLM
    system: specs.System
    global_batch: int
    seq_len: int
    attention: str
    dtype: str
    placement: str

    def __init__(
        self,
        model: ModelLike,
        system: SystemLike,
        *,
        global_batch: int,
        seq_len: int,
        attention: str = "flash",
        dtype: str = "bf16",
        placement: str = "packed",
    ) -> None:
        vars(self).update(
            model=specs.llm(model),
            system=specs.system(system),
            global_batch=whole_number(global_batch, "global_batch", most=2**24),
            seq_len=whole_number(seq_len, "seq_len", most=2**26),
            attention=choose("attention", attention, ATTENTION),
            dtype=choose("dtype", dtype, DTYPES),
            placement=choose("placement", placement, PLACEMENTS),
        )
        whole_number(self.model.layers, "layers", most=MOST_LAYERS)
        if self.dtype == "fp8" and not self.system.accelerator.family.has_fp8:
            raise InputError(f"the {self.system.accelerator.name} has no fp8 arithmetic.")

    @property
    def tokens(self) -> int:
        """Tokens in one step, on all GPUs together."""
        return self.global_batch * self.seq_len

    @property
    def flops(self) -> float:
        """A step's useful operations: six for each weight that multiplies a token, and causal attention."""
        shape = describe(self)
        layer = shape["attention_weights"] + shape["active_mlp_weights"]
        weights = self.model.layers * layer + self.model.vocab * self.model.hidden
        attention = self.model.layers * self.seq_len / 2 * (shape["query_width"] + shape["value_width"])
        return float(training_flops(weights + attention, self.tokens))


def describe(job: Job) -> dict[str, float]:
    """A job as plain numbers. Widths are values per token, and weights are per layer.

    Where some layers have experts and others do not, every layer is taken to be their average.
    """
    model = job.model
    with_experts = model.expert_layers / model.layers
    layer_weights = (model.parameters - model.embedding_parameters) / model.layers
    expert_weights = with_experts * model.experts * model.expert_parameters
    mlp_weights = layer_weights - model.attention_parameters - expert_weights
    routes = with_experts * model.experts_per_token
    visited = routes + with_experts * model.shared_experts
    inner = (1 - with_experts) * model.ffn_hidden + visited * model.expert_hidden
    return {
        "global_batch": job.global_batch,
        "seq_len": job.seq_len,
        "flash_attention": job.attention != "standard",
        "tuned_attention": job.attention == "flash",
        "fp8": job.dtype == "fp8",
        "layers": model.layers,
        "hidden": model.hidden,
        "heads": model.heads,
        "kv_heads": model.kv_heads,
        "vocab": model.vocab,
        "tied_embeddings": model.tied_embeddings,
        "query_width": model.heads * (model.head_dim + model.rope_dim),
        "value_width": model.heads * model.head_dim,
        "kv_head_width": 2 * model.head_dim + model.rope_dim,
        "mlp_up_width": inner * (2 if model.gated_mlp else 1),
        "mlp_down_width": inner,
        "attention_weights": model.attention_parameters,
        "mlp_weights": mlp_weights,  # those that every token uses
        "expert_weights": expert_weights,
        "active_mlp_weights": mlp_weights - model.layer_embeddings / model.layers + routes * model.expert_parameters,
        "with_experts": with_experts,
        "experts_per_token": model.experts_per_token,
    }


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The degree of each kind of parallelism, and the settings that trade memory against time."""

    tp: int = 1  # ranks that split each weight matrix
    pp: int = 1  # ranks that split the layers
    cp: int = 1  # ranks that split each sequence
    dp: int = 1  # ranks that split the batch
    ep: int = 1  # ranks that split the experts; they are neighbours along dp, not further GPUs
    micro_batch: int = 1  # sequences in one pass; the rest of a rank's share is accumulated
    virtual_stages: int = 1  # chunks of layers on each pipeline rank; more than one interleaves 1F1B
    schedule: str = "1f1b"
    zero_stage: int = 1  # shard nothing (DDP), the optimiser's state, gradients too, or weights too (FSDP)
    replicas: int = 1  # hybrid sharding: shard over dp / replicas ranks, and all-reduce between the copies
    prefetch: int = 1  # at stage 3, how many layers ahead the weights are gathered
    bucket_size: float | None = None  # bytes, below stage 3; None grows with the ranks as Megatron-LM's does
    compression: float = 1.0  # how many times smaller than 16 bits a gradient travels; 0.5 is fp32
    recompute: str = "none"
    sequence_parallel: bool = True
    tp_overlap: bool = True  # needs sequence_parallel, and a group inside one scale-up domain
    order: str = "tp-cp-dp-pp"  # from neighbouring ranks to distant ones

    def __post_init__(self) -> None:
        for name in ("tp", "pp", "cp", "dp", "ep", "micro_batch", "virtual_stages", "replicas"):
            vars(self)[name] = whole_number(getattr(self, name), name, most=MOST_GPUS)
        whole_number(self.gpus, "tp × pp × cp × dp", most=MOST_GPUS)
        vars(self).update(
            zero_stage=whole_number(self.zero_stage, "zero_stage", least=0, most=3),
            prefetch=whole_number(self.prefetch, "prefetch", least=0, most=64),
            schedule=choose("schedule", self.schedule, SCHEDULES),
            recompute=choose("recompute", self.recompute, RECOMPUTE),
            order=read_order(self.order),
        )
        for name in ("sequence_parallel", "tp_overlap"):
            if getattr(self, name) not in (True, False):
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r:.40}.")
        if not math.isfinite(positive(self.compression, "compression")):
            raise InputError("compression must be finite.")
        if self.bucket_size is not None:
            positive(self.bucket_size, "bucket_size")
        if self.dp % (self.ep * self.replicas):
            raise InputError(f"ep × replicas ({self.ep} × {self.replicas}) must divide dp ({self.dp}).")
        if self.replicas > 1 and self.zero_stage == 0:
            raise InputError("replicas needs a zero_stage of 1 or more: at stage 0 every rank is a replica.")
        if self.virtual_stages > 1 and (self.pp == 1 or self.schedule != "1f1b"):
            raise InputError("virtual_stages needs a pp of 2 or more and the 1f1b schedule.")

    @property
    def gpus(self) -> int:
        """How many GPUs the layout uses."""
        return self.tp * self.pp * self.cp * self.dp

    @property
    def mesh(self) -> str:
        """The degrees that exceed one, as in `TP 8 × PP 16 × DP 128`."""
        degrees = [
            f"{axis.upper()} {getattr(self, axis)}" for axis in ("tp", "cp", "pp", "dp") if getattr(self, axis) > 1
        ]
        return (" × ".join(degrees) or "1 GPU") + (f" (EP {self.ep})" if self.ep > 1 else "")

    def __str__(self) -> str:
        settings = [
            (True, f"micro-batch {self.micro_batch}"),
            (self.virtual_stages > 1, f"{self.virtual_stages} virtual stages"),
            (self.pp > 1 and self.schedule == "gpipe", "GPipe"),
            (self.dp * self.cp > 1, f"ZeRO {self.zero_stage}" if self.zero_stage else "DDP"),
            (self.replicas > 1, f"{self.replicas} replicas"),
            (self.zero_stage == 3 and self.prefetch != 1, f"prefetch {self.prefetch}"),
            (self.zero_stage < 3 and self.bucket_size, f"buckets of {format_size(self.bucket_size or 0)}"),
            (self.compression != 1, f"compression {self.compression:g}"),
            (self.recompute != "none", f"{self.recompute} recomputation"),
            (self.order != Layout.order, f"order {self.order}"),
        ]
        return ", ".join([self.mesh, *(text for applies, text in settings if applies)])


def check_settings(names: Iterable[str]) -> None:
    """Refuse a name that is no field of a `Layout`."""
    known = [item.name for item in fields(Layout)]
    if unknown := [name for name in names if name not in known]:
        raise unknown_name("setting", unknown[0], known)


def read_order(text: str) -> str:
    """An order of all four axes. Those left out follow the ones named, in their usual order."""
    named = re.findall(r"[^\s,-]+", str(text).lower())
    order = "-".join([*named, *(axis for axis in ORDERED_AXES if axis not in named)])
    if order not in ORDERS:
        raise InputError(f"order names tp, cp, dp and pp at most once each, as in 'tp-cp-dp-pp', not {text!r:.40}.")
    return order


def check(job: Job, layout: Layout) -> None:
    """Raise the first reason why `layout` cannot run `job`. Memory is another matter."""
    _refuse(job, layout, chain(_faults(job, layout), unevenness(job, layout)))


def check_possible(job: Job, layout: Layout) -> None:
    """The same, but allow the uneven batches and stages that some frameworks can run."""
    _refuse(job, layout, _faults(job, layout))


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
    job.system.check_gpus(layout.gpus)
    for reason in reasons:
        raise InputError(f"{layout.mesh} cannot run {job.model.name}: {reason}.")
