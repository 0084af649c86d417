"""Facts about this computer. Deciding what to do with them is left to `selection`."""

import contextlib
import math
import os
import platform
import re
import shutil
import subprocess
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

_CGROUP = Path("/sys/fs/cgroup")
AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# The graphics in a Ryzen processor, which a laptop's owner should not be told to install ROCm for.
_INTEGRATED = re.compile(r"gfx(80[12]|90[29c]|103[3567]|1103|115\d)")
VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
GpuVariables: TypeAlias = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Gpu:
    """A GPU that torch lists. `error` says why it could not run a kernel."""

    index: int
    name: str
    capability: tuple[int, int]
    free_memory: int = 0
    error: str = ""


@dataclass(frozen=True)
class TorchFacts:
    version: str
    cuda: str | None = None  # the version of CUDA, or of ROCm, that it was built for
    nccl: str | None = None
    architectures: tuple[str, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    cuda_error: str = ""
    rocm: bool = False

    @property
    def build(self) -> str:
        return f"{'ROCm' if self.rocm else 'CUDA'} {self.cuda}"

    @property
    def nccl_release(self) -> str:
        """torch calls AMD's RCCL "nccl" too."""
        return f"{'RCCL' if self.rocm else 'NCCL'} {self.nccl}"

    @property
    def smi(self) -> str:
        return "amd-smi" if self.rocm else "nvidia-smi"

    @property
    def usable_gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if not gpu.error) if self.nccl else ()


@dataclass(frozen=True)
class DriverFacts:
    """What nvidia-smi, or AMD's kernel driver, reports. Every field is empty where there is neither."""

    gpus: tuple[str, ...] = ()
    version: str = ""
    error: str = ""
    amd: bool = False


def gpu_variables() -> GpuVariables:
    """The settings that decide which GPUs torch finds."""
    return tuple((name, os.environ[name]) for name in (*VISIBILITY, "HSA_OVERRIDE_GFX_VERSION") if name in os.environ)


def probe_torch(rank: int = 0, look_for_gpus: bool = True, only: int | None = None) -> TorchFacts:
    """Starts CUDA, so it must run in a process that will never fork a rank. `only` is the one GPU to touch.

    `rank` is there so that a pool can call this as it does any function.
    """
    import torch
    import torch.distributed as dist

    facts = TorchFacts(
        str(torch.__version__), cuda=torch.version.cuda or torch.version.hip, rocm=bool(torch.version.hip)
    )
    if not facts.cuda or not look_for_gpus:
        return facts
    if dist.is_nccl_available():
        facts = replace(facts, nccl=".".join(map(str, torch.cuda.nccl.version()[:3])))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            torch.cuda.init()  # unlike is_available, it says why not
        except Exception as error:
            return replace(facts, cuda_error=_first_line(error))
        gpus = tuple(_probe_gpu(index) for index in range(torch.cuda.device_count()) if only in (None, index))
    return replace(facts, gpus=gpus, architectures=tuple(torch.cuda.get_arch_list()))


def _probe_gpu(index: int) -> Gpu:
    import torch

    gpu = Gpu(index, f"GPU {index}", (0, 0))
    try:
        gpu = Gpu(index, torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
        # torch lists GPUs that it has no code for, so only running a kernel settles it.
        with torch.cuda.device(index):
            torch.ones(1, device="cuda").add(1).item()
            return replace(gpu, free_memory=torch.cuda.mem_get_info()[0])
    except Exception as error:
        return replace(gpu, error=_first_line(error))


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def find_nvidia_smi() -> str | None:
    # WSL2 keeps it in a folder that not every shell has on its path.
    return shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path="/usr/lib/wsl/lib")


def probe_driver(timeout: float = 20) -> DriverFacts:
    nvidia = _ask_nvidia_smi(timeout)
    return DriverFacts(amd, amd=True) if not nvidia.gpus and (amd := _amd_gpus()) else nvidia


def _amd_gpus() -> tuple[str, ...]:
    """From the kernel, since ROCm's own tools may be just what is missing."""
    targets = []
    for file in sorted(AMD_NODES.glob("*/properties")):
        with contextlib.suppress(OSError):  # a container may not read those of GPUs that it was not given
            # Two decimal digits for each part of the name. CPUs are listed too, with 0.
            if found := re.search(r"^gfx_target_version (\d+)(\d\d)(\d\d)$", file.read_text(), re.MULTILINE):
                targets.append(f"gfx{found[1]}{int(found[2]):x}{int(found[3]):x}")
    return tuple(f"AMD GPU ({target})" for target in targets if not _INTEGRATED.fullmatch(target))


def _ask_nvidia_smi(timeout: float) -> DriverFacts:
    if not (program := find_nvidia_smi()):
        return DriverFacts()
    command = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        return DriverFacts(error=f"it did not answer within {timeout:g} s")
    except OSError as error:
        return DriverFacts(error=str(error))
    rows = re.findall(r"^(.+), (\d+\.[\d.]+)\s*$", done.stdout, re.MULTILINE)
    if not rows:
        return DriverFacts(error=" ".join((done.stdout + done.stderr).split())[:300] or "it listed no GPU")
    return DriverFacts(tuple(name for name, _ in rows), rows[0][1])


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """The cores that this process may use, which in a container or a Slurm job is fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers(cgroup / "cpu.max") or _numbers(cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 and min(quota) > 0 else cores


def available_memory(cgroup: Path = _CGROUP) -> int:
    import psutil

    limits = _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().available, *limits])


def _numbers(*files: Path) -> list[int]:
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):  # no such controller, or "max"
        return []


def shared_memory() -> int | None:
    """Free bytes in /dev/shm, or None where there is none."""
    with contextlib.suppress(OSError):
        return shutil.disk_usage("/dev/shm").free
    return None


def count_models(names: Iterable[str]) -> str:
    return " + ".join(f"{count} × {name}" for name, count in Counter(names).items())


def cpu_description() -> str:
    cores = usable_cores()
    return f"{cores} {platform.machine()} core{'s' if cores > 1 else ''}"
