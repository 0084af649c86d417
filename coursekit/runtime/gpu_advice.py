"""Why torch cannot use a GPU, and what to do about it."""

import re
from typing import NamedTuple

from coursekit.runtime.hardware import VISIBILITY, DriverFacts, Gpu, GpuVariables, TorchFacts

# The oldest driver for each major CUDA version, from
# https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_CHOOSE_A_BUILD = "https://pytorch.org/get-started/locally/ gives the command"
USE_ROCM = (
    f"Install ROCm's build of torch in an environment of your own: {_CHOOSE_A_BUILD}. "
    "Then delete .venv, and run `make course USE=/path/to/its/python`."
)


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


def why_unusable(gpu: Gpu, torch: TorchFacts) -> Advice:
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
