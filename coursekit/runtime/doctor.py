"""What `coursekit doctor` finds out, in the order shown, each finding with its fix. It works without torch."""

import os
import platform
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from coursekit import __version__
from coursekit.errors import InputError
from coursekit.materials import how_to_install
from coursekit.runtime import detection, failures, forkserver, hardware
from coursekit.runtime.backend import Machine, read_preferences
from coursekit.runtime.errors import NoAccess, RunError
from coursekit.runtime.hardware import DriverFacts, GpuVariables, TorchFacts
from coursekit.runtime.rank import check_group
from coursekit.runtime.runner import run
from coursekit.runtime.slurm.job import VARIABLE, read_slurm_options
from coursekit.runtime.turns import queue_file, read_mode
from coursekit.units import GiB, format_size

_INSTALL = how_to_install("labs")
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


class DoctorFinding(NamedTuple):
    """A problem stops the labs from running. A warning means that they run, but not as well as they could."""

    level: Literal["ok", "note", "warning", "problem"]
    topic: str
    text: str
    fix: str = ""


def examine(*, thorough: bool) -> Iterator[DoctorFinding]:
    system = {"Darwin": "macOS"}.get(platform.system(), platform.system())
    if "microsoft" in platform.release().lower():
        system = "WSL"
    yield DoctorFinding("ok", "System", f"{system}, Python {platform.python_version()}, coursekit {__version__}")
    if not hasattr(os, "fork"):
        yield DoctorFinding("problem", "Ranks", "they need Linux or macOS", "Run the course inside WSL2: wsl --install")
        return
    missing = forkserver.missing_packages()
    memory = None if "psutil" in missing else hardware.available_memory()
    yield about_cpu(hardware.cpu_description(), hardware.usable_cores(), memory)
    if absent := [name for name in ("jupyterlab", "ipykernel", "ipywidgets") if not find_spec(name)]:
        yield DoctorFinding(
            "note", "Jupyter", f"{', '.join(absent)} not installed; scripts and bench need none", _INSTALL
        )
    else:
        yield DoctorFinding("ok", "Jupyter", "installed")
    driver = hardware.probe_driver()
    if missing:
        text = f"{', '.join(missing)} not installed for {sys.executable}; the models work, but no ranks can run"
        yield DoctorFinding("problem", "Packages", text, _INSTALL)
        yield about_driver_alone(driver)
        return
    works = True
    for finding in _examine_ranks(driver):
        works &= finding.level != "problem"
        yield finding
    if thorough and works:
        yield from _examine_deeply(detection.machine())


def _examine_ranks(driver: hardware.DriverFacts) -> Iterator[DoctorFinding]:
    variables = hardware.gpu_variables()
    try:
        wants_gpus = read_preferences(os.environ).backend != "gloo"
        slurm, turns = read_slurm_options(os.environ), read_mode(os.environ)
        torch = detection.torch_facts(wants_gpus and not slurm, variables)
    except InputError as error:
        yield DoctorFinding("problem", "Settings", str(error), "Correct it, or unset it.")
        return
    except NoAccess as error:
        yield DoctorFinding("problem", "Sharing", str(error))
        return
    except RunError as error:
        yield DoctorFinding("problem", "torch", str(error), "Reinstall it: pip install --force-reinstall torch")
        return
    yield about_torch(torch)
    if wants_gpus and not slurm:
        yield from about_gpus(torch, driver, variables)
        yield from about_nccl_needs(len(torch.usable_gpus), hardware.shared_memory(), os.environ)
    try:
        machine = detection.machine()
        run(check_group)
    except NoAccess as error:
        yield DoctorFinding("problem", "Slurm" if slurm else "Sharing", str(error))
        return
    except (RunError, InputError) as error:
        fix = "COURSEKIT_BACKEND=gloo runs the labs on the CPU meanwhile." if wants_gpus else ""
        yield DoctorFinding("problem", "Ranks", str(error).replace(failures.UNKNOWN, "").rstrip(), fix)
        return
    if slurm:
        yield DoctorFinding("ok", "Slurm", f"a job ran the ranks, with {VARIABLE}={os.environ[VARIABLE]!r}")
    elif machine.on_gpu or turns == "always":
        yield about_turns(None if turns == "off" else queue_file(os.environ))
    elif wants_gpus and shutil.which("sbatch"):
        yield DoctorFinding(
            "note", "Slurm", f"sbatch is installed; {VARIABLE}=--gpus-per-node=2 would send the ranks to it"
        )
    yield about_ranks(machine, bool(torch.usable_gpus or slurm))


def _examine_deeply(machine: Machine) -> Iterator[DoctorFinding]:
    from coursekit.runtime.selftest import CHECKS  # the quick checks need not wait for the models to load

    for topic, check in CHECKS.items():
        if topic == "Privacy" and read_slurm_options(os.environ):
            text = "not checked: a job's ranks on several nodes listen on the cluster's network"
            yield DoctorFinding("note", topic, text)
            continue
        try:
            yield DoctorFinding("ok", topic, check(machine))
        except Exception as error:
            yield DoctorFinding("problem", topic, str(error) or repr(error))


def about_torch(torch: TorchFacts) -> DoctorFinding:
    build = f"built for {torch.build}" if torch.cuda else "CPU-only build"
    text = ", ".join(filter(None, [torch.version, build, torch.nccl and torch.nccl_release]))
    if tuple(int(part) for part in torch.version.split(".")[:2] if part.isdecimal()) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        return DoctorFinding(
            "problem", "torch", f"{text}; the labs need {oldest} or later", "pip install --upgrade torch"
        )
    return DoctorFinding("ok", "torch", text)


def about_driver_alone(driver: DriverFacts) -> DoctorFinding:
    """With no torch to ask, the driver still says which build to install."""
    if driver.amd:
        return DoctorFinding("note", "GPUs", f"{len(driver.gpus)} × {driver.gpus[0]}", hardware.USE_ROCM)
    if driver.gpus:
        text = f"nvidia-smi lists {len(driver.gpus)} × {driver.gpus[0]}, driver {driver.version}"
        return DoctorFinding("note", "GPUs", text, "Install a CUDA build of torch to use them.")
    advice = hardware.why_no_gpu(TorchFacts(""), driver)
    return DoctorFinding("warning" if advice.fix else "note", "GPUs", *advice)


def about_gpus(torch: TorchFacts, driver: DriverFacts, variables: GpuVariables) -> Iterator[DoctorFinding]:
    if not torch.usable_gpus:
        advice = hardware.why_no_gpu(torch, driver, variables)
        yield DoctorFinding("warning" if advice.fix else "note", "GPUs", *advice)
        return
    for gpu in torch.gpus:
        if gpu.error:
            yield DoctorFinding("warning", f"GPU {gpu.index}", *hardware.why_unusable(gpu, torch))
            continue
        text = f"{gpu.name}, {format_size(gpu.free_memory, binary=True)} free"
        if gpu.free_memory < 2 * GiB:
            yield DoctorFinding(
                "warning", f"GPU {gpu.index}", text, f"Free some: {torch.smi} lists the processes on it."
            )
        else:
            yield DoctorFinding("ok", f"GPU {gpu.index}", text + ("; no bfloat16" if gpu.capability < (8, 0) else ""))
    limits = " ".join(map("=".join, hardware.limits(variables, torch)))
    if limits and len(driver.gpus) > len(torch.gpus):
        yield DoctorFinding("note", "GPUs", f"{limits} shows {len(torch.gpus)} of the {len(driver.gpus)} GPUs")


def about_nccl_needs(gpus: int, shared_memory: int | None, environment: Mapping[str, str]) -> Iterator[DoctorFinding]:
    if gpus and (free := shared_memory or 0) < _ENOUGH_SHARED_MEMORY:
        ranks, each = max(2, gpus), failures.SHARED_MEMORY_PER_RANK
        outlook = "Labs with sub-groups may run out"
        if free < ranks * each:
            outlook = "The experiments that use sockets will be skipped" if gpus > 1 else "NCCL cannot share the GPU"
        text = (
            f"only {format_size(free, binary=True)} free, and a group of {ranks} NCCL ranks can need "
            f"{format_size(ranks * each, binary=True)}. {outlook}"
        )
        yield DoctorFinding("warning", "/dev/shm", text, failures.SMALL_SHARED_MEMORY.fix)
    for name, effect in _SLOWING.items():
        if gpus and environment.get(name, "0") not in ("", "0"):
            yield DoctorFinding(
                "warning", "Settings", f"{name}={environment[name]} {effect}", "Unset it, unless you mean it."
            )


def about_ranks(machine: Machine, has_gpus: bool) -> DoctorFinding:
    """Where there is no usable GPU, the finding about GPUs has given the fix."""
    text = repr(replace(machine, fix=""))
    return (
        DoctorFinding("warning", "Ranks", text, machine.fix)
        if has_gpus and machine.fix
        else DoctorFinding("ok", "Ranks", text)
    )


def about_turns(file: Path | None) -> DoctorFinding:
    if file:
        return DoctorFinding("ok", "Sharing", f"learners take turns on the GPUs, queueing through {file}")
    return DoctorFinding(
        "note", "Sharing", "COURSEKIT_TURNS is off, so your runs and other learners' can spoil each other"
    )


def about_cpu(description: str, cores: int, memory: int | None) -> DoctorFinding:
    text = description + (f", {format_size(memory, binary=True)} of memory available" if memory else "")
    if memory and memory < 2 * GiB:
        return DoctorFinding("warning", "CPU", text, "Close other programs: the labs need about 2 GiB.")
    if cores < 2:
        return DoctorFinding("note", "CPU", f"{text}; the ranks take turns on it, so timings mostly show that")
    return DoctorFinding("ok", "CPU", text)
