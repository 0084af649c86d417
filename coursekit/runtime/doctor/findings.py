"""From facts about the machine to findings, each with its fix."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from coursekit.runtime import gpu_advice, nccl_advice
from coursekit.runtime.hardware import DriverFacts, GpuVariables, TorchFacts
from coursekit.runtime.selection import Machine
from coursekit.units import GiB, format_size

OLDEST_TORCH = (2, 11)
# What NCCL's troubleshooting guide gives a container. Docker's default is 64 MiB.
_ENOUGH_SHARED_MEMORY = GiB
_SLOWING = {
    "NCCL_P2P_DISABLE": "keeps NCCL off NVLink and direct PCIe transfers",
    "NCCL_SHM_DISABLE": "keeps NCCL off shared memory",
    "NCCL_ALGO": "overrides NCCL's choice of algorithm",
    "NCCL_PROTO": "overrides NCCL's choice of protocol",
    "CUDA_LAUNCH_BLOCKING": "makes every GPU call wait, which hides overlap and can deadlock NCCL",
}


class Finding(NamedTuple):
    """A problem stops the labs from running. A warning means that they run, but not as well as they could."""

    level: Literal["ok", "note", "warning", "problem"]
    topic: str
    text: str
    fix: str = ""


def about_torch(torch: TorchFacts) -> Finding:
    build = f"built for {torch.build}" if torch.cuda else "CPU-only build"
    text = ", ".join(filter(None, [torch.version, build, torch.nccl and torch.nccl_release]))
    if tuple(int(part) for part in torch.version.split(".")[:2] if part.isdecimal()) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        return Finding("problem", "torch", f"{text}; the labs need {oldest} or later", "pip install --upgrade torch")
    return Finding("ok", "torch", text)


def about_driver_alone(driver: DriverFacts) -> Finding:
    """With no torch to ask, the driver still says which build to install."""
    if driver.amd:
        return Finding("note", "GPUs", f"{len(driver.gpus)} × {driver.gpus[0]}", gpu_advice.USE_ROCM)
    if driver.gpus:
        text = f"nvidia-smi lists {len(driver.gpus)} × {driver.gpus[0]}, driver {driver.version}"
        return Finding("note", "GPUs", text, "Install a CUDA build of torch to use them.")
    advice = gpu_advice.why_no_gpu(TorchFacts(""), driver)
    return Finding("warning" if advice.fix else "note", "GPUs", *advice)


def about_gpus(torch: TorchFacts, driver: DriverFacts, variables: GpuVariables) -> Iterator[Finding]:
    if not torch.usable_gpus:
        advice = gpu_advice.why_no_gpu(torch, driver, variables)
        yield Finding("warning" if advice.fix else "note", "GPUs", *advice)
        return
    for gpu in torch.gpus:
        if gpu.error:
            yield Finding("warning", f"GPU {gpu.index}", *gpu_advice.why_unusable(gpu, torch))
            continue
        text = f"{gpu.name}, {format_size(gpu.free_memory, binary=True)} free"
        if gpu.free_memory < 2 * GiB:
            yield Finding("warning", f"GPU {gpu.index}", text, f"Free some: {torch.smi} lists the processes on it.")
        else:
            yield Finding("ok", f"GPU {gpu.index}", text + ("; no bfloat16" if gpu.capability < (8, 0) else ""))
    limits = " ".join(map("=".join, gpu_advice.limits(variables, torch)))
    if limits and len(driver.gpus) > len(torch.gpus):
        yield Finding("note", "GPUs", f"{limits} shows {len(torch.gpus)} of the {len(driver.gpus)} GPUs")


def about_nccl_needs(gpus: int, shared_memory: int | None, environment: Mapping[str, str]) -> Iterator[Finding]:
    if gpus and (free := shared_memory or 0) < _ENOUGH_SHARED_MEMORY:
        ranks, each = max(2, gpus), nccl_advice.SHARED_MEMORY_PER_RANK
        outlook = "Labs with sub-groups may run out"
        if free < ranks * each:
            outlook = "The experiments that use sockets will be skipped" if gpus > 1 else "NCCL cannot share the GPU"
        text = (
            f"only {format_size(free, binary=True)} free, and a group of {ranks} NCCL ranks can need "
            f"{format_size(ranks * each, binary=True)}. {outlook}"
        )
        yield Finding("warning", "/dev/shm", text, nccl_advice.SMALL_SHARED_MEMORY.fix)
    for name, effect in _SLOWING.items():
        if gpus and environment.get(name, "0") not in ("", "0"):
            yield Finding(
                "warning", "Settings", f"{name}={environment[name]} {effect}", "Unset it, unless you mean it."
            )


def about_ranks(machine: Machine, has_gpus: bool) -> Finding:
    """Where there is no usable GPU, the finding about GPUs has given the fix."""
    text = repr(replace(machine, fix=""))
    return Finding("warning", "Ranks", text, machine.fix) if has_gpus and machine.fix else Finding("ok", "Ranks", text)


def about_turns(file: Path | None) -> Finding:
    if file:
        return Finding("ok", "Sharing", f"learners take turns on the GPUs, queueing through {file}")
    return Finding("note", "Sharing", "COURSEKIT_TURNS is off, so your runs and other learners' can spoil each other")


def about_cpu(description: str, cores: int, memory: int | None) -> Finding:
    text = description + (f", {format_size(memory, binary=True)} of memory available" if memory else "")
    if memory and memory < 2 * GiB:
        return Finding("warning", "CPU", text, "Close other programs: the labs need about 2 GiB.")
    if cores < 2:
        return Finding("note", "CPU", f"{text}; the ranks take turns on it, so timings mostly show that")
    return Finding("ok", "CPU", text)
