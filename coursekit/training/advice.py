"""The sentence that says what limits a step, and what would help most."""

from typing import TYPE_CHECKING

from coursekit.training.layout import AXIS_NAMES
from coursekit.units import format_size

if TYPE_CHECKING:
    from coursekit.training.steps import Step

_NEGLIGIBLE = 0.04  # of the step
_RECOMPUTED = 0.25  # of the compute: a second forward pass beside a forward and a backward one


def limit(step: "Step") -> str:
    if not step.memory.fits:
        return shortfall(step)
    losses = {**step.exposed, "bubble": step.bubble}
    losses["recompute"] = _RECOMPUTED * step.compute * (step.layout.recompute == "full")
    worst = max(losses, key=lambda name: losses[name])
    share = losses[worst] / step.time
    if share < _NEGLIGIBLE:
        return (
            f"Compute is {step.compute / step.time:.0%} of the step and exposed communication "
            f"{step.communication / step.time:.0%}: faster kernels or GPUs would help most, faster links little."
        )
    if worst == "recompute":
        return f"Recomputation takes about {share:.0%} of the step: more sharding, or more memory, would avoid it."
    if worst == "bubble":
        return f"The pipeline bubble takes {share:.0%} of the step: {_for_bubble(step)}."
    where = "across the network" if worst in step.crossing else "inside the scale-up domain"
    name = AXIS_NAMES[worst].capitalize()
    return f"{name}-parallel traffic {where} is exposed for {share:.0%} of the step: {_for_axis(step, worst)}."


def shortfall(step: "Step") -> str:
    memory, layout = step.memory, step.layout
    if memory.activations > memory.total / 2:
        cause = f"activations take {format_size(memory.activations)}"
        cure = "more tensor or context parallelism"
        if layout.micro_batch > 1 or layout.recompute != "full":
            cure = "a smaller micro-batch" if layout.micro_batch > 1 else "full recomputation"
    else:
        cause = f"weights, gradients and optimiser state take {format_size(memory.total - memory.activations)}"
        sharded = layout.zero_stage == 3 and layout.replicas == 1
        cure = "more GPUs" if sharded or layout.dp * layout.cp == 1 else "sharding them further (ZeRO)"
    return (
        f"It is {format_size(memory.total - memory.capacity)} short on each GPU: {cause}, and {cure} would help most."
    )


def _for_bubble(step: "Step") -> str:
    layout = step.layout
    if layout.micro_batch > 1:
        return "smaller micro-batches would help most"
    if layout.virtual_stages == 1 and step.job.model.layers >= 2 * layout.pp:
        return "interleaving, fewer stages or a larger batch would help most"
    return "fewer stages or a larger batch would help most"


def _for_axis(step: "Step", axis: str) -> str:
    layout, crosses, domain = step.layout, axis in step.crossing, step.job.system.domain_size
    if axis in ("tp", "ep", "cp") and crosses:
        return f"keeping each group inside a domain of {domain} GPUs, or a larger domain, would help most"
    if axis == "tp" and not (layout.tp_overlap and layout.sequence_parallel):
        return "overlapping it with the matrix products, or a smaller tp, would help most"
    if axis in ("tp", "ep", "cp"):
        return f"a smaller {axis}, or faster scale-up links, would help most"
    links = "faster NICs" if crosses else "faster scale-up links"
    if axis == "pp":
        return f"fewer {'virtual stages' if layout.virtual_stages > 1 else 'stages'}, or {links}, would help most"
    if layout.zero_stage == 3 and layout.prefetch == 0:
        return "prefetching would help most"
    if layout.zero_stage >= 2 and layout.pp > 1:
        return "ZeRO stage 1, which reduces once a step and not for every micro-batch, would help most"
    accumulates = step.job.global_batch > layout.dp * layout.micro_batch
    more_tokens = "a larger micro-batch" if accumulates and layout.pp == 1 else "a larger batch"
    hybrid = ", hybrid sharding" * (layout.zero_stage >= 2 and crosses and layout.replicas == 1)
    return f"{more_tokens}{hybrid} or {links} would help most"
