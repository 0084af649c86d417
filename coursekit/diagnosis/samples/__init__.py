"""Synthetic output of every tool, healthy and with each fault, for an imagined cluster of eight-GPU H100 nodes.

Nothing here was measured. Collectives take their times from the model, and every sample says that it is synthetic.
"""

from collections.abc import Callable, Mapping
from random import Random
from types import MappingProxyType

from coursekit.diagnosis.samples import benchmarks, listings, logs
from coursekit.errors import choose

LABEL = "Synthetic sample, written by coursekit. Nothing here was measured."

_WRITERS: dict[str, tuple[Callable[[str | None], str], tuple[str, ...]]] = {
    "nccl-tests": (
        benchmarks.nccl_tests,
        ("sockets", "no-gpudirect", "one-nic", "p2p-off", "falling", "wrong-values", "crash", "hang", "no-mpi"),
    ),
    "nccl-tests-pairs": (benchmarks.pairs, ("slow-node", "slow-pair")),
    "nccl-debug": (logs.nccl_debug, ("sockets", "no-gpudirect", "one-nic", "p2p-off", *logs.WARNINGS)),
    "topo-matrix": (listings.topo_matrix, ("missing-nvlinks", "far-nic")),
    "nvlink-status": (listings.nvlink_status, ("missing-nvlinks", "all-inactive")),
    "ibstat": (listings.ibstat, ("port-down", "slow-port", "no-subnet-manager")),
    "ibv-devinfo": (listings.ibv_devinfo, ("port-down", "small-mtu")),
    "perftest": (benchmarks.perftest, ("slow-link", "crash")),
    "osu": (benchmarks.osu, ("sockets", "wrong-values")),
    "nccl-topo-xml": (listings.topo_xml, ("missing-nvlinks", "narrow-pcie", "shared-pcie")),
    "torch-trace": (logs.trace, ("exposed",)),
}
SAMPLES: Mapping[str, tuple[str, ...]] = MappingProxyType({tool: faults for tool, (_, faults) in _WRITERS.items()})


def sample(tool: str, fault: str | None = None) -> str:
    """What `tool` would print with `fault`, or with none. `SAMPLES` lists each tool's faults."""
    write, faults = _WRITERS[tool := choose("tool", tool, _WRITERS)]
    text = write(None if fault is None else choose("fault", fault, faults))
    if tool == "torch-trace":
        return f'{{"note": "{LABEL}",\n{text[1:]}\n'
    return (f"<!-- {LABEL} -->" if tool == "nccl-topo-xml" else f"# {LABEL}") + f"\n{text}\n"


def mystery(seed: int | str) -> list[str]:
    """What nccl-tests, NCCL's log and ibstat would print for one job, with a fault that the seed chooses."""
    fault = Random(seed).choice(["sockets", "no-gpudirect", "one-nic"])
    return [sample("nccl-tests", fault), sample("nccl-debug", fault), sample("ibstat")]
