"""What the files show of the hardware. All the files of one diagnosis are taken to come from one kind of node."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from coursekit import specs
from coursekit.diagnosis.nics import GBPS, Nics
from coursekit.provenance import Origin
from coursekit.readers import NcclTestsRun, Record, Trace
from coursekit.readers.nvlink_status import NvlinkStatus
from coursekit.readers.saved_sweeps import SavedSweep
from coursekit.specs.hardware import Calibration

ON_GPUS = (Origin.NCCL, Origin.PUBLISHED, Origin.MODEL)
HEALTHY = (0.7, 1.4)  # shares of the model's bandwidth for large messages

# As drivers name them. Cards such as "H100 PCIe" and "H200 NVL" are wired in too many ways to be matched.
_SYSTEMS = {
    r"\bA100[- ]SXM4?[- ]40 ?GB": "a100-sxm-40gb",
    r"\bA100[- ]SXM": "a100-sxm",
    r"\bH100 (?:80GB HBM3|SXM)": "h100-sxm",
    r"\bH200\b(?! NVL)": "h200-sxm",
    r"\bGH200\b": "gh200-quad",
    r"\bB200\b": "b200-sxm",
    r"\bB300\b": "b300-sxm",
    r"\bGB200\b": "gb200-nvl72",
    r"\bGB300\b": "gb300-nvl72",
    r"\bMI300X\b": "mi300x",
    r"\bMI350X\b": "mi350x",
    r"\bMI355X\b": "mi355x",
    r"\bL40S\b": "l40s-pcie",
    r"\bRTX PRO 6000 Blackwell Server": "rtxpro6000-pcie",
}
_NVLINK_GENERATIONS = {
    r"\bV100[- ]SXM": "nvlink2",
    r"\bA100[- ]SXM": "nvlink3",
    r"\bH100 (?:80GB HBM3|SXM)|\bH200\b(?! NVL)": "nvlink4",
    r"\bG?B[23]00\b": "nvlink5",
}


_MODEL = re.compile(r"\b(?:[A-Z]{1,2}\d{2,3}[A-Z]?|(?<=RTX )\d{4}|(?<=RTX PRO )\d{4}|A\d{4}|[LT]4)\b")


@dataclass(frozen=True)
class Hardware:
    """What a node should have. Its ports can raise that, but only a cluster file can lower it."""

    system: specs.System
    stated: bool  # by the user, and not inferred
    described: bool  # in a cluster file
    network_known: bool  # and not merely that of the vendor's reference design

    def __str__(self) -> str:
        system = self.system
        network = f"{system.nics_per_node} × {system.nic_bandwidth / GBPS:g} Gb/s"
        basis = "as given" if self.stated else "inferred from the GPUs' name"
        return f"{system.name} ({basis}), {'with' if self.network_known else 'assuming'} NICs of {network}"


def stated_hardware(system: specs.System, nics: Nics | None) -> Hardware:
    if system.id in specs.table("systems").rows and system == specs.system(system.id):
        return _with_ports(system, nics, stated=True)
    usable = replace(system, calibration=Calibration()) if was_calibrated_sick(system) else system
    return Hardware(usable, stated=True, described=True, network_known=True)


def was_calibrated_sick(system: specs.System) -> bool:
    return min(system.calibration.scale_up_bandwidth, system.calibration.network_bandwidth) < least_healthy(system)


def least_healthy(system: specs.System) -> float:
    """PCIe servers are wired in so many ways that a sound one may get a small share of the model."""
    return 0.2 if system.scale_up_kind == "pcie" else HEALTHY[0]


def inferred_hardware(gpu_names: Iterable[str], nics: Nics | None) -> Hardware | None:
    """None unless every name is the same known GPU's."""
    ids = {_match(name, _SYSTEMS) for name in gpu_names}
    if len(ids) != 1 or (system_id := ids.pop()) is None:
        return None
    return _with_ports(specs.system(system_id), nics, stated=False)


def _with_ports(system: specs.System, nics: Nics | None, *, stated: bool) -> Hardware:
    if nics is None or nics.total < 0.99 * system.nics_per_node * system.nic_bandwidth:
        return Hardware(system, stated, described=False, network_known=False)
    # A ninth port serves storage, and sixteen are two to a GPU.
    count = min(nics.ports, system.gpus_per_node)
    system = replace(system, nics_per_node=count, nic_bandwidth=nics.bandwidth * (nics.ports // count))
    return Hardware(system, stated, described=False, network_known=True)


def gpu_models(names: Iterable[str]) -> set[str]:
    """Such as H100, from a driver's name for it or a sweep's description."""
    return {model for name in names for model in _MODEL.findall(name)}


def gpu_names(records: Iterable[Record]) -> set[str]:
    names: set[str] = set()
    for record in records:
        if isinstance(record, NcclTestsRun):
            names |= {device.name for device in record.devices}
        elif isinstance(record, NvlinkStatus):
            names |= {gpu.name for gpu in record.gpus}
        elif isinstance(record, Trace):
            names.add(record.device or "")
        elif isinstance(record, SavedSweep) and record.sweep.origin in ON_GPUS:
            names |= {record.sweep.description} if gpu_models([record.sweep.description]) else set()
    return names - {""}


def nvlinks_of(gpu_name: str) -> int | None:
    """How many links a GPU of this name always has wired. None where that depends on the server."""
    generation = _match(gpu_name, _NVLINK_GENERATIONS)
    return round(float(specs.table("nvlink")[generation, "links"])) if generation else None


def nvlink_rate_of(gpu_name: str) -> float | None:
    generation = _match(gpu_name, _NVLINK_GENERATIONS)
    return float(specs.table("nvlink")[generation, "link_bandwidth"]) if generation else None


def _match(name: str, table: dict[str, str]) -> str | None:
    return next((value for pattern, value in table.items() if re.search(pattern, name)), None)
