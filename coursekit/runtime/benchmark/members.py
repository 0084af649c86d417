"""Who takes part in a benchmark, and how much memory they have."""

import os
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from coursekit.runtime import hardware
from coursekit.runtime.rank import device

if TYPE_CHECKING:
    from coursekit.fabric import Topology


class Member(NamedTuple):
    pid: int
    host: str
    device: int
    bus: str
    name: str
    memory: int  # free for this rank alone


def count_nodes(members: Sequence[Member], emulate: "Topology | None" = None) -> int:
    """On an emulated cluster, a node is a scale-up domain."""
    return len({member.host for member in members} if emulate is None else set(emulate.domain_of))


def introduce(rank: int) -> Member:
    """Runs on a rank."""
    import torch

    here = device()
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    host = socket.gethostname().partition(".")[0]
    if here.type == "cpu":
        return Member(os.getpid(), host, 0, "cpu", "CPU", hardware.available_memory() // neighbours)
    gpu: Any = torch.cuda.get_device_properties(here)
    bus = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"
    sharing = os.environ.get("NCCL_HOSTID", "").startswith("coursekit-rank-")
    memory = torch.cuda.mem_get_info(here)[0] // (neighbours if sharing else 1)
    return Member(os.getpid(), host, here.index, bus, gpu.name, memory)
