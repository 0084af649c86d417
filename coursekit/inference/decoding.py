"""The time from one generated token to the next, under tensor and expert parallelism (chapter 10)."""

import math
from dataclasses import dataclass

from coursekit import collectives, specs
from coursekit.errors import InputError, whole_number
from coursekit.fabric.placement import spread
from coursekit.inference.experts import expert_exchange, route_tokens
from coursekit.provenance import Origin
from coursekit.quantities import positive
from coursekit.specs.lookup import ModelLike, SystemLike
from coursekit.units import format_size, format_time

_ACTIVATION_BYTES = 2  # the cache's too


@dataclass(frozen=True, kw_only=True)
class DecodeStep:
    """One token for every sequence in the batch. Times are in seconds, and `memory` is in bytes on one GPU."""

    weights: float  # reading them from memory, or multiplying by them if that takes longer
    cache: float  # reading the earlier tokens' keys and values
    all_reduces: float
    exchanges: float  # dispatch and combine
    memory: float
    fits: bool
    tokens_per_gpu: float
    origin: Origin = Origin.MODEL

    @property
    def time(self) -> float:
        return self.weights + self.cache + self.all_reduces + self.exchanges

    @property
    def throughput(self) -> float:
        """Tokens a second for each GPU."""
        return self.tokens_per_gpu / self.time

    def __str__(self) -> str:
        parts = {"weights": self.weights, "cache": self.cache, "all-reduces": self.all_reduces}
        parts["dispatch and combine"] = self.exchanges
        shares = ", ".join(f"{name} {format_time(time)}" for name, time in parts.items() if time)
        memory = f"{format_size(self.memory)} on each GPU{'' if self.fits else ', which does not fit'}"
        return f"{self.origin}: {format_time(self.time)} a token\n  {shares}\n  {memory}"


def decode_step(
    model: ModelLike,
    system: SystemLike,
    *,
    tp: int = 1,
    ep: int = 1,
    batch: int = 1,
    context: int = 0,
    weight_bytes: float = 2,
    skew: float = 0,
) -> DecodeStep:
    """Each group of `tp` GPUs decodes `batch` sequences that have `context` tokens so far.

    With `ep` above 1, the routed experts are spread whole over that many GPUs, which form `ep / tp` such groups.
    The GPU works at its datasheet rates, so its part is a floor; the collectives are the calibrated model's, and none
    is overlapped.
    """
    model, system = specs.llm(model), specs.system(system)
    tp, ep, batch = whole_number(tp, "tp"), whole_number(ep, "ep"), whole_number(batch, "batch")
    context, weight_bytes = whole_number(context, "context", least=0), float(positive(weight_bytes, "weight_bytes"))
    if model.heads % tp:
        raise InputError(f"{model.name} has {model.heads} attention heads, which {tp} GPUs cannot share equally.")
    if ep > 1 and ep % tp:
        raise InputError(f"ep must be 1 or a multiple of tp, and {ep} is no multiple of {tp}.")
    exchanges, imbalance = 0.0, 1.0
    if ep > 1:
        routing = route_tokens(model, gpus=ep, tokens=math.ceil(batch / tp), skew=skew)
        exchanges, imbalance = model.expert_layers * expert_exchange(routing, system).time, routing.imbalance
    stored, read, multiplied = _weights(model, tp, ep, batch, imbalance)
    gpu, cache = system.accelerator, batch * context * _cache_per_token(model, tp)
    activations = _ACTIVATION_BYTES * batch * model.hidden
    nodes, per_node = spread(system, tp, None, None)
    all_reduce = collectives.predict_times("all_reduce", activations, system, nodes=nodes, gpus_per_node=per_node)
    return DecodeStep(
        weights=max(weight_bytes * read / gpu.memory_bandwidth, 2 * multiplied / gpu.flops),
        cache=cache / gpu.memory_bandwidth,
        all_reduces=2 * model.layers * float(all_reduce),
        exchanges=exchanges,
        memory=weight_bytes * stored + cache,
        fits=weight_bytes * stored + cache <= gpu.memory,
        tokens_per_gpu=batch / tp,
    )


def _weights(model: specs.LLM, tp: int, ep: int, batch: int, imbalance: float) -> tuple[float, float, float]:
    """The weights that the busiest GPU stores, those that it reads in a step, and its multiplications by them."""
    expert = model.expert_layers * model.expert_parameters
    common = (model.parameters - model.experts * expert) / tp
    # The input embedding is looked up, a row for each token, and not read whole.
    used = common - (model.layer_embeddings + (0 if model.tied_embeddings else model.vocab * model.hidden)) / tp
    if not model.experts:
        return common, used, batch * used
    tokens = batch * max(ep // tp, 1)
    chosen = 1 - (1 - model.experts_per_token / model.experts) ** tokens  # the share of experts that any token picks
    held = math.ceil(model.experts / ep) if ep > 1 else model.experts / tp
    busy = max(held * chosen, 1) if ep > 1 else held * chosen
    visits = imbalance * batch * model.experts_per_token / tp
    return common + held * expert, used + busy * expert, batch * used + visits * expert


def _cache_per_token(model: specs.LLM, tp: int) -> float:
    """Bytes on one GPU. A key-value head cannot be split, and every GPU of a group needs the whole of a latent."""
    latent, keys_and_values = model.kv_latent + model.rope_dim, 2 * model.head_dim * math.ceil(model.kv_heads / tp)
    return _ACTIVATION_BYTES * model.layers * (latent or keys_and_values)
