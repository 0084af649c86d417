"""Where a collective's ranks sit, and the datasheet rates of the links between them."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from coursekit.errors import InputError, whole_number
from coursekit.fabric.clos import most_ports_down
from coursekit.quantities import Floats, Numbers, count, positive
from coursekit.specs import System
from coursekit.specs.hardware import FABRICS
from coursekit.specs.names import choose

MAX_NODES = 10_000_000
_REDUCING_SWITCHES = ("hopper", "blackwell", "rubin")
_USUAL_RADIX = 64


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Each figure is a number, or an array with an entry for each case."""

    FLAGS: ClassVar = ("is_pcie", "switch_reduces")

    ranks: Numbers
    domains: Numbers
    local_ranks: Numbers  # in each domain
    gpu_rate: Numbers  # all of one GPU's scale-up links
    group_rate: Numbers  # those that lead to the other ranks in its domain
    pair_rate: Numbers  # those that lead to one of them
    domain_network_rate: Numbers  # the NICs through which the group leaves a domain
    gpu_network_rate: Numbers  # those that one GPU can use while its neighbours are quiet
    is_pcie: Numbers
    switch_reduces: Numbers


def lay_out(system: System, nodes: ArrayLike, gpus_per_node: ArrayLike | None, concurrent: bool = False) -> Layout:
    """Ranks spread evenly over as few scale-up domains as will hold them."""
    nodes = count(nodes, "nodes")
    used = count(system.gpus_per_node if gpus_per_node is None else gpus_per_node, "gpus_per_node")
    if (used > system.gpus_per_node).any():
        raise InputError(f"{system.name} has {system.gpus_per_node} GPUs in a node, not {used.max():g}.")
    if (nodes > MAX_NODES).any():
        raise InputError(f"nodes can be at most {MAX_NODES:,}, not {nodes.max():g}.")
    if system.domain_size >= system.gpus_per_node:
        domains = np.ceil(nodes / (system.domain_size // system.gpus_per_node))
    else:
        domains = nodes * np.ceil(used / system.domain_size)
    ranks = nodes * used
    local_ranks = ranks / domains

    gpu_rate = float(positive(system.scale_up_bandwidth, "scale_up_bandwidth"))
    pair_rate = gpu_rate
    group_rate: Numbers = gpu_rate
    if system.scale_up_kind == "mesh":
        pair_rate = gpu_rate / max(system.domain_size - 1, 1)
        group_rate = pair_rate * np.maximum(local_ranks - 1, 1)

    nic_rate = _nic_rate(system, nodes, domains)
    nics = max(system.nics_per_node, 1)
    share = nics / system.gpus_per_node
    # Alone, each GPU drives the NICs beside it, or a whole NIC where GPUs share them.
    nics_used = used * share if concurrent else np.maximum(used * share, np.minimum(used, nics))
    return Layout(
        ranks=ranks,
        domains=domains,
        local_ranks=local_ranks,
        gpu_rate=gpu_rate,
        group_rate=group_rate,
        pair_rate=pair_rate,
        domain_network_rate=nic_rate * nics_used * nodes / domains,
        gpu_network_rate=nic_rate * np.minimum(max(share, 1), nics_used),
        is_pcie=system.scale_up_kind == "pcie",
        switch_reduces=system.scale_up_kind == "switch" and system.accelerator.architecture in _REDUCING_SWITCHES,
    )


def spread(system: System, gpus: int | None, nodes: int | None, gpus_per_node: int | None) -> tuple[int, int]:
    """The nodes, and the GPUs in use in each, from whichever of the three are given."""
    for name, value in {"gpus": gpus, "nodes": nodes, "gpus_per_node": gpus_per_node}.items():
        if value is not None:
            whole_number(value, name)
    if gpus is None:
        return nodes or system.nodes or 1, gpus_per_node or system.gpus_per_node
    used = gpus_per_node or (max(gpus // nodes, 1) if nodes else min(gpus, system.gpus_per_node))
    if gpus % used or nodes not in (None, gpus // used) or used > system.gpus_per_node:
        over = f"{nodes:,} node{'s' * (nodes > 1)}" if nodes else "nodes"
        raise InputError(
            f"{gpus:,} GPUs do not spread evenly over {over} of {gpus_per_node or system.gpus_per_node}. "
            "gpus must be nodes × gpus_per_node."
        )
    return gpus // used, used


def _nic_rate(system: System, nodes: Floats, domains: Floats) -> Numbers:
    if choose("fabric", system.fabric, FABRICS) != "none" and system.nics_per_node > 0 and system.nic_bandwidth > 0:
        return system.nic_bandwidth / spine_slowdown(system, nodes)
    if (domains > 1).any():
        raise InputError(f"{system.name} has no network here, so a job must fit in one domain of {system.domain_size}.")
    return np.inf


def spine_slowdown(system: System, nodes: Numbers) -> Numbers:
    """What oversubscription costs a job that spans several leaves, if its ranks are in no particular order."""
    network, ratio = system.network, system.network.oversubscription or 1
    if ratio <= 1:
        return 1.0
    nics_per_leaf = network.nics_per_leaf or most_ports_down(network.radix or _USUAL_RADIX, ratio)
    nodes_per_leaf = max(nics_per_leaf / (system.nics_per_node if network.shape == "fat_tree" else 1), 1)
    share_through_spine = np.maximum(1 - nodes_per_leaf / nodes, 0)
    return 1 + (ratio - 1) * share_through_spine
