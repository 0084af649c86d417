"""Why NCCL, a GPU or the system failed under the ranks, and what to do about it. The wording is NCCL 2.29's."""

import re
from collections.abc import Sequence

from coursekit.runtime.gpu_advice import Advice
from coursekit.units import MiB, format_size

# A rank that uses the network transport keeps its proxy thread's queue in /dev/shm, even under NCCL_SHM_DISABLE.
SHARED_MEMORY_PER_RANK = 33 * MiB
SMALL_SHARED_MEMORY = Advice(
    f"/dev/shm is too small: NCCL can need {format_size(SHARED_MEMORY_PER_RANK, binary=True)} a rank there, and a "
    "container has 64 MiB unless it asks for more",
    "Start Docker with --shm-size=1g. In Kubernetes, mount an emptyDir with `medium: Memory` at /dev/shm.",
)
BROKEN_NVLS = Advice(
    "NCCL could not set up NVLS, with which the NVSwitches do the adding",
    "Ask the node's owner to check its fabric manager. NCCL_NVLS_ENABLE=0 does without.",
)
FULL_GPU = Advice(
    "a GPU is full or reserved",
    "nvidia-smi or amd-smi lists the processes on it: shut down those that you have finished with. "
    "If there are none, make smaller tensors.",
)
UNKNOWN = "Run `coursekit doctor`. If it finds nothing, restart the kernel and try again."
_CAUSES = {
    r"(failed to (extend|create)|Error while creating) (shared memory \w+ )?/dev/shm/": SMALL_SHARED_MEMORY,
    r"Failed to bind NVLink SHARP": BROKEN_NVLS,
    r"no algorithm/protocol available.*NCCL_(ALGO|PROTO) was set": Advice(
        "NCCL cannot use the algorithm or protocol that was forced, on this hardware",
        "Leave NCCL_ALGO and NCCL_PROTO unset, or name another.",
    ),
    r"(CUDA|HIP)( error:)? out of memory|(Cuda|HIP) failure.*out of memory|busy or unavailable": FULL_GPU,
    r"uncorrectable (ECC|NVLink) error|unspecified launch failure|CUDA error: unknown error": Advice(
        "a GPU failed", "Look for Xid errors in dmesg. CUDA_VISIBLE_DEVICES can leave that GPU out."
    ),
    r"Too many open files|can't start new thread|Resource temporarily unavailable": Advice(
        "the system allows no more files or threads", "Raise `ulimit -n` and `ulimit -u`, or lower COURSEKIT_RANKS."
    ),
}
# NCCL's other errors, invalid usage and an invalid argument, are the caller's doing.
_NCCL_ITSELF = re.compile(r"unhandled (system|cuda) error|ncclInternalError|internal error - please report", re.I)
# A bad index spoils the CUDA context, and NCCL is often the first to notice.
_BAD_KERNEL = re.compile(r"device-side assert|illegal memory access|misaligned address")


def warnings_in(logs: Sequence[str]) -> list[str]:
    """NCCL's warnings in the ranks' logs, each once."""
    found = (line.partition("NCCL WARN")[2].strip() for log in logs for line in log.splitlines())
    return list(dict.fromkeys(filter(None, found)))


def known_cause(text: str) -> Advice | None:
    return next((advice for sign, advice in _CAUSES.items() if re.search(sign, text)), None)


def machine_fault(text: str) -> Advice | None:
    """What an error's text says is wrong with the machine, or None if the ranks' own code may be to blame."""
    if _BAD_KERNEL.search(text):
        return None
    return known_cause(text) or (Advice("NCCL itself failed", UNKNOWN) if _NCCL_ITSELF.search(text) else None)
