"""Choosing the backend, the rank count and the sizes, from facts that were gathered elsewhere."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from coursekit.errors import InputError, whole_number
from coursekit.provenance import Origin
from coursekit.runtime.errors import MachineError
from coursekit.runtime.experiments import say_skipped
from coursekit.runtime.hardware import Gpu, TorchFacts
from coursekit.runtime.plans import spread
from coursekit.units import GiB, MiB, format_size

T = TypeVar("T")
MOST_RANKS = 64
_SMALLEST_SIZE = 256
CPU_SIZE = 16 * MiB
_SHARED_GPU_SIZE = 64 * MiB  # these ranks talk through sockets
_GPU_SIZE = 4 * GiB
_BUFFERS_PER_GPU = 16  # so that a lab can hold several of the largest size


class Wishes(NamedTuple):
    """What COURSEKIT_BACKEND and COURSEKIT_RANKS ask for."""

    backend: str = "auto"
    ranks: int | None = None


def read_wishes(environment: Mapping[str, str]) -> Wishes:
    backend = environment.get("COURSEKIT_BACKEND", "").strip().lower() or "auto"
    if backend not in ("auto", "nccl", "gloo"):
        raise InputError(f"COURSEKIT_BACKEND must be auto, nccl or gloo, not {environment['COURSEKIT_BACKEND']!r}.")
    text = environment.get("COURSEKIT_RANKS", "").strip()
    if not text:
        return Wishes(backend)
    number = int(text) if text.isdecimal() and len(text) < 10 else text
    return Wishes(backend, whole_number(number, "COURSEKIT_RANKS", most=MOST_RANKS))


class Placement(NamedTuple):
    """Where the ranks of one run go."""

    origin: Origin
    ranks: int
    gpus: tuple[int, ...]
    description: str
    fallback: str = ""


@dataclass(frozen=True, kw_only=True)
class Machine:
    """What a lab may assume here. `fallback` says why the ranks are not on GPUs, and is empty when they are."""

    origin: Origin
    ranks: int
    max_size: int
    description: str
    fallback: str = ""
    _gpus: tuple[int, ...] = field(default=())
    _cpu_description: str = ""
    _requires_nccl: bool = False
    _nodes: int = 1  # `_gpus` lists as many for each, one node after another

    @property
    def on_gpu(self) -> bool:
        return self.origin in (Origin.NCCL, Origin.NCCL_SHARED_GPU)

    def pick(self, *, cpu: T, gpu: T) -> T:
        """`gpu` where the ranks run on GPUs, and otherwise `cpu`."""
        return gpu if self.on_gpu else cpu

    def has_ranks(self, needed: int) -> bool:
        """Whether there are that many ranks, saying so if not. It guards an experiment that needs them."""
        if self.ranks < needed:
            say_skipped(f"this experiment needs {needed} ranks, and this machine has {self.ranks}.")
        return self.ranks >= needed

    def sizes(self, factor: int = 4) -> list[int]:
        """Buffer sizes in bytes, each about `factor` times the one before, from a few hundred up to `max_size`."""
        factor = whole_number(factor, "factor", least=2)
        sizes = [self.max_size]
        while sizes[-1] // factor >= _SMALLEST_SIZE:
            sizes.append(sizes[-1] // factor // 16 * 16)
        return sizes[::-1]

    def __repr__(self) -> str:
        lines = [
            f"{self.origin}: {self.ranks} rank{'s' if self.ranks > 1 else ''}, "
            f"buffers up to {format_size(self.max_size, binary=True)} ({self.description})"
        ]
        if self.fallback:
            lines.append(f"The ranks run on the CPU because {self.fallback}.")
        if self.origin is Origin.NCCL_SHARED_GPU:
            lines.append("Both ranks share one GPU: NCCL is real, but its timings say nothing about a link.")
        return "\n".join(lines)


def choose(
    wishes: Wishes,
    torch: TorchFacts,
    *,
    cores: int,
    cpu: str,
    why_no_gpu: Callable[[], str],
    try_sharing: Callable[[int], str],
    nodes: int = 1,
    site: str = "",
) -> Machine:
    """`try_sharing(gpu)` starts two NCCL ranks on one GPU, and returns what went wrong, if anything.

    With several `nodes`, `torch` lists the GPUs of them all. `site` goes before the descriptions.
    """
    gpus = torch.usable_gpus
    on_cpu = f"{site}{cpu}, torch {torch.version}"
    ranks = wishes.ranks or min(MOST_RANKS, max(2, len(gpus)))
    sharing = len(gpus) == 1 and ranks == 2
    if wishes.backend == "gloo":
        obstacle = "COURSEKIT_BACKEND is gloo"
    elif not gpus:
        obstacle = why_no_gpu()
    elif sharing:
        failure = try_sharing(gpus[0].index)
        obstacle = (
            failure and f"two NCCL ranks could not share the one GPU ({failure}); COURSEKIT_RANKS=1 uses it alone"
        )
    else:
        obstacle = _too_few(ranks, len(gpus)) if ranks > len(gpus) else ""
    if obstacle and wishes.backend == "nccl":
        raise MachineError(f"COURSEKIT_BACKEND is nccl, but {obstacle}. `coursekit doctor` says more.")
    if obstacle:
        ranks = wishes.ranks or (min(4, max(2, cores)) if nodes == 1 else min(MOST_RANKS, 2 * nodes))
        return Machine(
            origin=Origin.GLOO, ranks=ranks, max_size=CPU_SIZE, description=on_cpu, fallback=obstacle, _nodes=nodes
        )
    free = min(gpu.free_memory for gpu in (gpus[:ranks] if nodes == 1 else gpus))
    return Machine(
        origin=Origin.NCCL_SHARED_GPU if sharing else Origin.NCCL,
        ranks=ranks,
        max_size=min(_SHARED_GPU_SIZE, gpu_size(free // 2)) if sharing else gpu_size(free),
        description=site + describe_gpus(gpus, torch),
        _gpus=tuple(gpu.index for gpu in gpus),
        _cpu_description=on_cpu,
        _requires_nccl=wishes.backend == "nccl",
        _nodes=nodes,
    )


def place(machine: Machine, ranks: int | None) -> Placement:
    """A run with more ranks than NCCL can have here goes to the CPU, unless NCCL is required."""
    ranks = machine.ranks if ranks is None else whole_number(ranks, "ranks", most=MOST_RANKS)
    if not machine.on_gpu:
        return Placement(machine.origin, ranks, (), machine.description)
    if ranks <= len(machine._gpus):
        each = len(machine._gpus) // machine._nodes
        gpus = tuple(machine._gpus[node * each + seat] for node, seat in spread(ranks, machine._nodes))
        return Placement(Origin.NCCL, ranks, gpus, machine.description)
    if ranks == 2 and machine.origin is Origin.NCCL_SHARED_GPU:
        return Placement(machine.origin, ranks, machine._gpus * 2, machine.description)
    obstacle = _too_few(ranks, len(machine._gpus))
    if machine._requires_nccl:
        raise InputError(f"COURSEKIT_BACKEND is nccl, but {obstacle}.")
    return Placement(Origin.GLOO, ranks, (), machine._cpu_description, obstacle)


def gpu_size(free_memory: int) -> int:
    """The largest sensible buffer: a power of two."""
    return min(_GPU_SIZE, 1 << (max(free_memory // _BUFFERS_PER_GPU, MiB).bit_length() - 1))


def describe_gpus(gpus: Sequence[Gpu], torch: TorchFacts) -> str:
    models = " + ".join(f"{count} × {name}" for name, count in Counter(gpu.name for gpu in gpus).items())
    return f"{models}, torch {torch.version}, NCCL {torch.nccl}"


def _too_few(ranks: int, gpus: int) -> str:
    return f"{ranks} NCCL ranks need {ranks} GPUs, and there {'is 1' if gpus == 1 else f'are {gpus}'}"
