"""Benchmarking in the processes that torchrun started, on one node or many."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from datetime import timedelta
from typing import Any

from coursekit.errors import InputError
from coursekit.provenance import Origin
from coursekit.runtime import gpu_advice, hardware, selection
from coursekit.runtime.benchmark.members import Member, introduce
from coursekit.runtime.benchmark.venue import Venue
from coursekit.runtime.errors import RunError
from coursekit.runtime.hardware import Gpu
from coursekit.runtime.interfaces import interface_towards, own_address
from coursekit.runtime.rank import check_group


@dataclass(frozen=True)
class Offer:
    """What one rank can do. All ranks must choose the same backend, so they compare these first."""

    gpu: Gpu | None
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
def torchrun_ranks(ranks: int | None, timeout: float) -> Iterator[Venue]:
    import torch
    import torch.distributed as dist

    from coursekit.runtime.joining import join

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

        offers = [Offer(gpu and Gpu(*gpu), *rest) for gpu, *rest in everyones("offer", astuple(offer))]
        fallback = agree(offers)
        if fallback and (interface := interface_towards([peer.address for peer in offers], offer.address)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        join(store, rank, world, gpu=None if fallback else int(os.environ["LOCAL_RANK"]), timeout=limit)
        check_group(rank)
        members = [Member(*fields) for fields in everyones("member", introduce(rank))]

    def call(function: Callable[..., Any], *args: Any) -> Any:
        with _peer_failures():
            result = function(rank, *args)
        torch.cuda.empty_cache()
        return result

    gpus = [peer.gpu for peer in offers if peer.gpu]
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", "1"))
    on_cpu = f"{hardware.cpu_description()}, torch {facts.version}"
    yield Venue(
        origin=Origin.GLOO if fallback else Origin.NCCL,
        description=(f"{nodes} nodes, " if nodes > 1 else "")
        + (on_cpu if fallback else selection.describe_gpus(gpus, facts)),
        fallback=fallback,
        max_size=selection.CPU_SIZE if fallback else selection.gpu_size(min(gpu.free_memory for gpu in gpus)),
        members=members,
        nodes=nodes,
        call=call,
    )
    # Not after a failure, when NCCL would wait for operations that will never finish.
    dist.destroy_process_group()


def _offer() -> tuple[hardware.TorchFacts, Offer]:
    wishes, local_rank = selection.read_wishes(os.environ), int(os.environ["LOCAL_RANK"])
    torch = hardware.probe_torch(look_for_gpus=wishes.backend != "gloo", only=local_rank)
    obstacle = ""
    if wishes.backend == "gloo":
        obstacle = "COURSEKIT_BACKEND is gloo"
    elif torch.architectures and not torch.gpus:
        obstacle = "torchrun started more processes on a node than it has GPUs"
    elif not torch.usable_gpus:
        obstacle = gpu_advice.why_no_gpu(torch, hardware.probe_driver(), hardware.gpu_variables()).cause
    gpu = None if obstacle else torch.usable_gpus[0]
    return torch, Offer(gpu, obstacle, wishes.backend == "nccl", own_address(os.environ.get("MASTER_ADDR", "")))


@contextmanager
def _peer_failures() -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except RuntimeError as error:
        raise RunError(f"rank {os.environ['RANK']} failed: {error}") from None
