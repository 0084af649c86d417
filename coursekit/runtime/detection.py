"""`machine`: probing this computer or a Slurm job once, from processes other than the caller's."""

import os
import sys
from dataclasses import replace
from functools import cache

from coursekit.runtime import gpu_advice, hardware, selection, trial
from coursekit.runtime.errors import RanksStuck, RunError, brief_interrupt
from coursekit.runtime.gpu_advice import Advice
from coursekit.runtime.hardware import GpuVariables, TorchFacts
from coursekit.runtime.plans import inheritable, make_plan
from coursekit.runtime.pool import Pool, pool
from coursekit.runtime.selection import Machine, Placement, Wishes
from coursekit.runtime.slurm.setting import VARIABLE, Setting, read_setting

_CUDA_SECONDS = 120.0

known_inside_rank: Machine | None = None  # a rank is told the caller's answer


@brief_interrupt()
def machine() -> Machine:
    """The backend, rank count and sizes that suit this computer, or the Slurm job. The first call takes seconds."""
    if known_inside_rank:
        return known_inside_rank
    wishes, slurm = selection.read_wishes(os.environ), read_setting(os.environ)
    return _detect_in_job(wishes, slurm) if slurm else _detect(wishes, hardware.gpu_variables())


def pool_for(slurm: Setting | None) -> Pool:
    if slurm is None:
        return pool()
    from coursekit.runtime.slurm.pool import slurm_pool

    return slurm_pool(slurm)


def place(ranks: int | None) -> Placement:
    placement = selection.place(machine(), ranks)
    if placement.fallback:
        _announce(placement.fallback)
    return placement


@cache
def _detect(wishes: Wishes, variables: GpuVariables) -> Machine:
    torch = torch_facts(wishes.backend != "gloo", variables)
    chosen = selection.choose(
        wishes,
        torch,
        cores=hardware.usable_cores(),
        cpu=hardware.cpu_description(),
        why_no_gpu=lambda: gpu_advice.why_no_gpu(torch, hardware.probe_driver(), variables),
        try_nccl=lambda placement: trial.try_nccl(pool(), placement, inheritable(os.environ)),
    )
    if chosen.fix:  # a laptop with no GPU needs no warning
        _announce(chosen.fallback, chosen.workaround, chosen.fix)
    return chosen


@cache
def _detect_in_job(wishes: Wishes, slurm: Setting) -> Machine:
    from coursekit.runtime.slurm.pool import slurm_pool

    job, inherited = slurm_pool(slurm), inheritable(os.environ, remote=True)
    plan = make_plan(None, slurm.nodes, inherited=inherited, nodes=slurm.nodes)
    found = job.call(
        plan, _probe_node, [wishes.backend != "gloo"], timeout=_CUDA_SECONDS, environment=inherited, keep=False
    ).values
    poorest, why_no_gpu = min(found, key=lambda node: len(node[0].usable_gpus))
    gpus = tuple(gpu for torch, _ in found for gpu in torch.usable_gpus[: len(poorest.usable_gpus)])
    chosen = selection.choose(
        wishes,
        replace(poorest, gpus=gpus),
        cores=min(slurm.cpus, job.nodes[0].cores),
        cpu=job.nodes[0].cpu,
        why_no_gpu=lambda: (
            Advice(f"in the Slurm job {why_no_gpu.cause}", why_no_gpu.fix)
            if slurm.asks_for_gpus
            else Advice(f"{VARIABLE} has no --gpus-per-node")
        ),
        try_nccl=lambda placement: trial.try_nccl(job, placement, inherited, slurm.nodes),
        nodes=slurm.nodes,
        site="Slurm, 1 node, " if slurm.nodes == 1 else f"Slurm, {slurm.nodes} nodes, ",
    )
    if chosen.workaround or (chosen.fallback and wishes.backend == "auto"):
        _announce(chosen.fallback, chosen.workaround, chosen.fix)
    return chosen


def _probe_node(rank: int, look_for_gpus: bool) -> tuple[TorchFacts, Advice]:
    """Runs on one rank of each node. The advice says why it has no usable GPU."""
    torch = hardware.probe_torch(rank, look_for_gpus)
    if torch.usable_gpus or not look_for_gpus:
        return torch, Advice("")
    return torch, gpu_advice.why_no_gpu(torch, hardware.probe_driver(), hardware.gpu_variables())


@cache
def _announce(fallback: str, workaround: str = "", fix: str = "") -> None:
    news = workaround or f"using gloo on the CPU, because {fallback}."
    print(f"coursekit: {news} {fix}".rstrip(), file=sys.stderr)


@cache
def torch_facts(look_for_gpus: bool, variables: GpuVariables) -> TorchFacts:
    """The answer depends on `variables`, which the probe inherits."""
    plan = make_plan(None, 1, inherited=os.environ)
    try:
        facts: TorchFacts = (
            pool()
            .call(plan, hardware.probe_torch, [look_for_gpus], timeout=_CUDA_SECONDS, keep=False, probing=look_for_gpus)
            .values[0]
        )
    except RunError as error:
        if not look_for_gpus or (error.rank is None and not isinstance(error, RanksStuck)):
            raise
        # A broken driver can hang or crash the process that asks it anything.
        without = torch_facts(False, variables)
        return replace(without, cuda_error=f"the probe did not finish: {error.headline}")
    return facts
