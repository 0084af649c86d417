"""Facts about this computer, and why torch cannot use a GPU on it. What to do with them is left to `backend`."""

import contextlib
import ipaddress
import math
import os
import platform
import re
import shutil
import socket
import subprocess
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

_CGROUP = Path("/sys/fs/cgroup")
AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
# The graphics in a Ryzen processor, which a laptop's owner should not be told to install ROCm for.
_INTEGRATED = re.compile(r"gfx(80[12]|90[29c]|103[3567]|1103|115\d)")
VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
GpuVariables: TypeAlias = tuple[tuple[str, str], ...]
# The oldest driver for each major CUDA version, from
# https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_CHOOSE_A_BUILD = "https://pytorch.org/get-started/locally/ gives the command"
USE_ROCM = (
    f"Install ROCm's build of torch in an environment of your own: {_CHOOSE_A_BUILD}. "
    "Then delete .venv, and run `make course USE=/path/to/its/python`."
)


@dataclass(frozen=True)
class GpuFacts:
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
    gpus: tuple[GpuFacts, ...] = ()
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
    def usable_gpus(self) -> tuple[GpuFacts, ...]:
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


def _probe_gpu(index: int) -> GpuFacts:
    import torch

    gpu = GpuFacts(index, f"GPU {index}", (0, 0))
    try:
        gpu = GpuFacts(index, torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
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


class Advice(NamedTuple):
    cause: str
    fix: str = ""  # empty where nothing is wrong


def why_no_gpu(torch: TorchFacts, driver: DriverFacts, variables: GpuVariables = ()) -> Advice:
    """For a torch with no usable GPU."""
    if torch.gpus and not torch.nccl:
        return Advice(
            f"torch {torch.version} was built without NCCL", f"Install a Linux CUDA build: {_CHOOSE_A_BUILD}."
        )
    if torch.gpus:
        return why_unusable(torch.gpus[0], torch)
    if driver.error:
        return Advice(
            f"nvidia-smi is installed but fails: {driver.error}",
            "If this machine has an NVIDIA GPU, reboot or reinstall its driver. A container needs --gpus all.",
        )
    if not driver.gpus and "did not finish" not in torch.cuda_error:
        return Advice("no NVIDIA or AMD GPU was found")
    found = driver.gpus[0] if driver.gpus else "GPU"
    if not torch.cuda or (driver.gpus and torch.rocm != driver.amd):
        build = f"was built for {torch.build}" if torch.cuda else "is a CPU-only build"
        return Advice(
            f"torch {torch.version} {build}, so it cannot use the {found}",
            USE_ROCM if driver.amd else f"Run `pip uninstall torch`, then install a CUDA build: {_CHOOSE_A_BUILD}.",
        )
    for name, listed in limits(variables, torch):
        if _hides_all(listed, len(driver.gpus)):
            return Advice(
                f"{name}={listed!r} hides the {found}",
                "Unset it, or list GPUs counting from 0. Under Slurm, ask for some with --gpus.",
            )
    if torch.rocm:
        return Advice(
            f"ROCm did not start: {torch.cuda_error or 'torch lists no GPU'}",
            "Check that you may open /dev/kfd, which usually takes the render or video group. "
            "Docker needs --device=/dev/kfd --device=/dev/dri.",
        )
    needed = _OLDEST_DRIVER.get(_major(torch.cuda), 0)
    if 0 < _major(driver.version) < needed or re.search("too old|insufficient", torch.cuda_error):
        return Advice(
            f"driver {driver.version} is too old for torch {torch.version}, which was built for CUDA {torch.cuda}",
            f"Update the driver{f' to {needed} or later' if needed else ''}, "
            f"or install a torch built for an older CUDA: {_CHOOSE_A_BUILD}.",
        )
    if "system not yet initialized" in torch.cuda_error:
        return Advice(
            f"CUDA did not start: {torch.cuda_error}",
            "A node with NVSwitches needs its fabric manager running: systemctl start nvidia-fabricmanager.",
        )
    return Advice(
        f"CUDA did not start: {torch.cuda_error or 'torch lists no GPU'}",
        "Check that you may open /dev/nvidia*, and that no older libcuda is on LD_LIBRARY_PATH. A reboot often helps.",
    )


def why_unusable(gpu: GpuFacts, torch: TorchFacts) -> Advice:
    """For a GPU that torch lists but could not run a kernel on."""
    if re.search("no kernel image|invalid device function", gpu.error):
        target = "" if torch.rocm else f" (sm_{gpu.capability[0]}{gpu.capability[1]})"
        return Advice(
            f"torch {torch.version} has no code for the {gpu.name}{target}; "
            f"it was built for {', '.join(torch.architectures)}",
            f"Install a build that covers it (older builds cover older GPUs): {_CHOOSE_A_BUILD}.",
        )
    if re.search("out of memory|busy or unavailable", gpu.error):
        return Advice(
            f"GPU {gpu.index} ({gpu.name}) is full or reserved: {gpu.error}",
            f"{torch.smi} lists the processes on it. Shut down notebooks that you have finished with.",
        )
    errors = "amdgpu" if torch.rocm else "Xid"
    return Advice(
        f"GPU {gpu.index} ({gpu.name}) failed: {gpu.error}", f"Look for {errors} errors in dmesg, and reboot."
    )


def limits(variables: GpuVariables, torch: TorchFacts) -> list[tuple[str, str]]:
    """The variables that hide GPUs from this torch. ROCm obeys CUDA's as well as its own."""
    return [(name, value) for name, value in variables if name in (VISIBILITY if torch.rocm else VISIBILITY[:1])]


def _hides_all(visible: str, count: int) -> bool:
    """CUDA reads the list as far as its first invalid entry."""
    first = visible.split(",")[0].strip()
    return not (first.startswith(("GPU-", "MIG-")) or (first.isdecimal() and int(first) < count))


def _major(version: str) -> int:
    major = version.partition(".")[0]
    return int(major) if major.isdecimal() else 0


def own_address(towards: str) -> str:
    """The address from which this node would reach another. Connecting a UDP socket sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(towards, 9, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    return ""


def interface_towards(addresses: Sequence[str], own: str) -> str | None:
    """gloo would use the address of this node's host name, which many systems map to loopback."""
    import psutil

    remote = [address for address in addresses if address and not ipaddress.ip_address(address).is_loopback]
    if remote and own not in remote:  # the rendezvous is on this node, and was reached through loopback
        own = own_address(remote[0])
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, bound in interfaces if any(entry.address == own for entry in bound)), None)
