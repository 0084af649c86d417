"""The ranks that a benchmark runs on: the runtime's own, emulated ones, or the processes that torchrun started."""

import json
import math
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from coursekit.errors import InputError, whole_number
from coursekit.provenance import Origin
from coursekit.runtime import backend, hardware
from coursekit.runtime.backend import MOST_EMULATED_RANKS
from coursekit.runtime.errors import RunError
from coursekit.runtime.hardware import GpuFacts, interface_towards, own_address
from coursekit.runtime.rank import check_group, device, join
from coursekit.runtime.runner import choose_ranks, run
from coursekit.units import format_size

if TYPE_CHECKING:
    from coursekit.fabric import Topology

_USUAL_RANKS = 8
_PACEABLE_RATE = 20e6  # bytes per second
_MOST_SLOWDOWN = 1e9


class RankInfo(NamedTuple):
    pid: int
    host: str
    device: int
    bus: str
    name: str
    memory: int  # free for this rank alone


def describe_rank(rank: int) -> RankInfo:
    """Runs on a rank."""
    import torch

    here = device()
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    host = socket.gethostname().partition(".")[0]
    if here.type == "cpu":
        return RankInfo(os.getpid(), host, 0, "cpu", "CPU", hardware.available_memory() // neighbours)
    gpu: Any = torch.cuda.get_device_properties(here)
    bus = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"
    sharing = os.environ.get("NCCL_HOSTID", "").startswith("coursekit-rank-")
    memory = torch.cuda.mem_get_info(here)[0] // (neighbours if sharing else 1)
    return RankInfo(os.getpid(), host, here.index, bus, gpu.name, memory)


@dataclass(frozen=True, kw_only=True)
class BenchRanks:
    origin: Origin
    description: str
    fallback: str
    max_size: int
    members: Sequence[RankInfo]
    nodes: int  # on an emulated cluster, scale-up domains
    call: Callable[..., Any]  # runs function(rank, *args) on every rank, and returns one rank's result
    slowdown: float = 1.0  # of an emulated cluster's links

    def require_room(self, size: int) -> None:
        """Refuse a size that cannot fit in one rank's memory, before the system starts killing processes."""
        memory = min(member.memory for member in self.members)
        on_gpu = self.origin in (Origin.NCCL, Origin.NCCL_SHARED_GPU)
        # An input, an output and some slack. gloo also makes whole copies of its own.
        largest = int(memory / (2.2 if on_gpu else 4))
        if size > largest:
            raise InputError(
                f"a buffer of {format_size(size, binary=True)} does not fit: each rank has "
                f"{format_size(memory, binary=True)} of {'GPU ' if on_gpu else ''}memory for its input, output and "
                f"working space. The largest size that fits is about {format_size(largest, binary=True, digits=2)}."
            )


def own_ranks(ranks: int | None, timeout: float, *, emulate: "Topology | None" = None, env: Any = None) -> BenchRanks:
    """Ranks that the runtime starts: here, in a Slurm job, or on an emulated cluster."""
    machine, allocation = choose_ranks(ranks, emulate)
    on_every_rank = partial(run, ranks=allocation.ranks, emulate=emulate, env=env)
    members = on_every_rank(describe_rank)
    return BenchRanks(
        origin=allocation.origin,
        description=allocation.description,
        fallback=allocation.fallback or machine.fallback,
        # More ranks than there are GPUs run on the CPU, where a GPU's gigabytes are far too much.
        max_size=machine.max_size if allocation.gpus else min(machine.max_size, backend.CPU_SIZE),
        members=members,
        nodes=len({member.host for member in members} if emulate is None else set(emulate.domain_of)),
        call=lambda function, *args: on_every_rank(function, *args, timeout=timeout)[0],
    )


def emulated_ranks(system: str, slowdown: float | None, ranks: int | None, timeout: float) -> BenchRanks:
    """By default a cluster file's nodes or one scale-up domain. If that is too many, two domains or eight GPUs."""
    from coursekit import fabric

    if slowdown is not None and not 1 <= slowdown <= _MOST_SLOWDOWN:
        raise InputError(f"--slowdown must be a number from 1 to {_MOST_SLOWDOWN:,.0f}, not {slowdown:g}.")
    if ranks is None:
        whole = fabric.from_system(system)
        two_domains = int((whole.domain_of < 2).sum())
        ranks = next(count for count in (whole.endpoints, two_domains, _USUAL_RANKS) if count <= MOST_EMULATED_RANKS)
    real = fabric.from_system(system, gpus=whole_number(ranks, "--ranks, with --emulate,", most=MOST_EMULATED_RANKS))
    if slowdown is None:
        ratio = real.bandwidth.min() / _PACEABLE_RATE if real.links else 1
        slowdown = max(1.0, float(round(ratio, -math.floor(math.log10(ratio)))))
    return replace(own_ranks(None, timeout, emulate=real.slowed(slowdown)), slowdown=slowdown)


@dataclass(frozen=True)
class Offer:
    """What one rank can do. All ranks must choose the same backend, so they compare these first."""

    gpu: GpuFacts | None
    obstacle: str  # why it has no GPU
    requires_nccl: bool
    address: str  # its own, on the route to the rendezvous


def under_torchrun(environment: Mapping[str, str] = os.environ) -> bool:
    return all(name in environment for name in ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "WORLD_SIZE"))


def agree(offers: Sequence[Offer]) -> str:
    """Why the ranks must use gloo; empty if they can all use NCCL."""
    lacking = [(rank, offer) for rank, offer in enumerate(offers) if offer.gpu is None]
    if not lacking:
        return ""
    rank, offer = lacking[0]
    reason = offer.obstacle if len(lacking) == len(offers) else f"on rank {rank}, {offer.obstacle}"
    if any(offer.requires_nccl for offer in offers):
        raise RunError(f"COURSEKIT_BACKEND is nccl, but {reason}.")
    return reason


@contextmanager
def torchrun_ranks(ranks: int | None, timeout: float) -> Iterator[BenchRanks]:
    import torch
    import torch.distributed as dist

    world = int(os.environ["WORLD_SIZE"])
    # nccl-tests' recipes pass -g 1, for one GPU in each process.
    if ranks not in (None, 1, world):
        raise InputError(f"--ranks is {ranks}, but torchrun started {world}. Leave --ranks out under torchrun.")
    facts, offer = _offer()
    limit = timedelta(seconds=min(timeout, 1e6))
    with _peer_failures():
        shared, rank, _ = next(dist.rendezvous("env://", timeout=limit))  # type: ignore[attr-defined]
        # torchrun keeps its store when it restarts the workers.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"coursekit/{attempt}", shared)  # type: ignore[attr-defined]

        def everyones(topic: str, mine: tuple[Any, ...]) -> list[Any]:
            store.set(f"{topic}/{rank}", json.dumps(mine))
            return [json.loads(text) for text in store.multi_get([f"{topic}/{peer}" for peer in range(world)])]

        offers = [Offer(gpu and GpuFacts(*gpu), *rest) for gpu, *rest in everyones("offer", astuple(offer))]
        fallback = agree(offers)
        if fallback and (interface := interface_towards([peer.address for peer in offers], offer.address)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        join(store, rank, world, gpu=None if fallback else int(os.environ["LOCAL_RANK"]), timeout=limit)
        check_group(rank)
        members = [RankInfo(*fields) for fields in everyones("member", describe_rank(rank))]

    def call(function: Callable[..., Any], *args: Any) -> Any:
        with _peer_failures():
            result = function(rank, *args)
        torch.cuda.empty_cache()
        return result

    gpus = [peer.gpu for peer in offers if peer.gpu]
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", "1"))
    on_cpu = f"{hardware.cpu_description()}, torch {facts.version}"
    yield BenchRanks(
        origin=Origin.GLOO if fallback else Origin.NCCL,
        description=(f"{nodes} nodes, " if nodes > 1 else "")
        + (on_cpu if fallback else backend.describe_gpus(gpus, facts)),
        fallback=fallback,
        max_size=backend.CPU_SIZE if fallback else backend.gpu_size(min(gpu.free_memory for gpu in gpus)),
        members=members,
        nodes=nodes,
        call=call,
    )
    # Not after a failure, when NCCL would wait for operations that will never finish.
    dist.destroy_process_group()


def _offer() -> tuple[hardware.TorchFacts, Offer]:
    preferences, local_rank = backend.read_preferences(os.environ), int(os.environ["LOCAL_RANK"])
    torch = hardware.probe_torch(look_for_gpus=preferences.backend != "gloo", only=local_rank)
    obstacle = ""
    if preferences.backend == "gloo":
        obstacle = "COURSEKIT_BACKEND is gloo"
    elif torch.architectures and not torch.gpus:
        obstacle = "torchrun started more processes on a node than it has GPUs"
    elif not torch.usable_gpus:
        obstacle = hardware.why_no_gpu(torch, hardware.probe_driver(), hardware.gpu_variables()).cause
    gpu = None if obstacle else torch.usable_gpus[0]
    return torch, Offer(gpu, obstacle, preferences.backend == "nccl", own_address(os.environ.get("MASTER_ADDR", "")))


@contextmanager
def _peer_failures() -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except RuntimeError as error:
        raise RunError(f"rank {os.environ['RANK']} failed: {error}") from None
