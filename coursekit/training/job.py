"""What is to be trained, and on what; and the few numbers of it that the cost model needs."""

from dataclasses import dataclass

from coursekit import specs
from coursekit.errors import InputError, whole_number
from coursekit.specs.lookup import ModelLike, SystemLike
from coursekit.specs.names import choose
from coursekit.training.efficiency import training_flops

DTYPES = ("bf16", "fp16", "fp8")
ATTENTION = ("flash", "early-flash", "standard")
MOST_LAYERS = 4096
_WITHOUT_FP8 = ("volta", "turing", "ampere")


@dataclass(frozen=True, init=False)
class Job:
    """A model, a cluster and a batch: everything about a training step except how it is divided.

    `model` is an id or a Hugging Face `config.json`, and `system` an id or a cluster file. `global_batch` counts
    the sequences in one optimiser step. `attention` names the kernel: today's `flash`, the `early-flash` of 2022, or
    `standard`, which keeps every score in memory. `dataclasses.replace` makes a variant.
    """

    model: specs.LLM
    system: specs.System
    global_batch: int
    seq_len: int
    attention: str
    dtype: str

    def __init__(
        self,
        model: ModelLike,
        system: SystemLike,
        *,
        global_batch: int,
        seq_len: int,
        attention: str = "flash",
        dtype: str = "bf16",
    ) -> None:
        vars(self).update(
            model=specs.llm(model),
            system=specs.system(system),
            global_batch=whole_number(global_batch, "global_batch", most=2**24),
            seq_len=whole_number(seq_len, "seq_len", most=2**26),
            attention=choose("attention", attention, ATTENTION),
            dtype=choose("dtype", dtype, DTYPES),
        )
        whole_number(self.model.layers, "layers", most=MOST_LAYERS)
        if self.dtype == "fp8" and self.system.accelerator.architecture in _WITHOUT_FP8:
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
