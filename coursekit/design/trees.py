"""Choose the switch and the tree for a set of nodes, or say what would have to change (chapter 14)."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from coursekit import specs
from coursekit.errors import InputError, choose, whole_number
from coursekit.fabric.fat_trees import MAX_PLANES, TreeShape, plan_tree
from coursekit.units import format_rate, parse_rate

MOST_LINKS_PER_PORT = 4  # a port has at least four lanes, and a link needs one
_MOST_PORTS = 4096
_FABRIC_OF_KIND = {"InfiniBand": "infiniband", "Ethernet": "roce", "Slingshot": "slingshot"}
_OWN_FIGURES = re.compile(r"\s*(\d{1,9})\s*[x×]\s*(\d.*)", re.IGNORECASE)
_TAPERS = (2, 3, 4, 7, 15)


@dataclass(frozen=True, kw_only=True)
class Switch:
    """`fabric` is empty where only the ports are known."""

    id: str
    name: str
    ports: int
    port_rate: float
    fabric: str = ""
    co_packaged: bool = False
    status: str = "user"

    def radix(self, link_rate: float) -> int:
        """The links that it can take, with each port split among several where they are slower."""
        return self.ports * min(math.floor(self.port_rate / link_rate + 1e-9), MOST_LINKS_PER_PORT)


def find_switch(name: str) -> Switch:
    """By its id, such as `quantum-2`, or by its ports, as in `64x400Gb/s`."""
    if own := _OWN_FIGURES.fullmatch(str(name)):
        ports = whole_number(int(own[1]), "a switch's ports", least=2, most=_MOST_PORTS)
        return own_switch(ports, parse_rate(re.sub(r"(?<=[GT])$", "b/s", own[2].strip())))
    table = specs.table("switches")
    row = choose("switch", name, table.rows)
    if table[row, "ports"].value is None:
        raise InputError(f"the spec tables do not give {table.label(row)}'s ports. Give them, as in 128x800Gb/s.")
    return Switch(
        id=row,
        name=table.label(row),
        ports=round(float(table[row, "ports"])),
        port_rate=float(table[row, "port_rate"]),
        fabric=_FABRIC_OF_KIND[table[row, "fabric"].text],
        co_packaged=table[row, "remarks"].text.startswith("Co-packaged"),
        status=str(table[row, "ports"].status),
    )


def own_switch(ports: int, port_rate: float) -> Switch:
    if port_rate <= 0:
        raise InputError("a switch's port rate must be more than zero.")
    name = f"{ports} x {format_rate(port_rate, bits=True, digits=6)}"
    return Switch(id=name, name=f"{name} switch", ports=ports, port_rate=port_rate)


def usual_switches(fabric: str) -> list[Switch]:
    """The switches with pluggable optics for a fabric, smallest first. Ethernet stands in for the clouds' own."""
    table = specs.table("switches")
    wanted = fabric if fabric in _FABRIC_OF_KIND.values() else "roce"
    known = (find_switch(row) for row in table.rows if table[row, "ports"].value is not None)
    suitable = [each for each in known if each.fabric == wanted and not each.co_packaged]
    return sorted(suitable, key=lambda each: each.ports * each.port_rate)


class CannotBuild(InputError):
    """No network meets the request. The message says why, and which single changes would give one."""


@dataclass(frozen=True, kw_only=True)
class TreeRequest:
    """What decides the tree. None leaves a choice open."""

    system: specs.System
    nodes: int
    switch: Switch
    rails: bool
    tiers: int | None
    oversubscription: float
    planes: int | None
    nics_per_leaf: int | None

    def plan(self) -> TreeShape:
        nic, switch = self.system.nic_bandwidth, self.switch
        planes = self.planes or math.ceil(nic / switch.port_rate - 1e-9)
        if not (radix := switch.radix(nic / planes)):
            raise InputError(
                f"a link of {format_rate(nic / planes, bits=True)} is too fast for a port of "
                f"{format_rate(switch.port_rate, bits=True)}."
            )
        nics, rails = self.nodes * self.system.nics_per_node, self.system.nics_per_node if self.rails else 1
        tiers = self.tiers or (1 if nics <= radix and self.nics_per_leaf is None else None)
        return plan_tree(nics // rails, rails, radix, tiers, self.oversubscription, self.nics_per_leaf, planes)

    def works(self) -> bool:
        try:
            self.plan()
        except InputError:
            return False
        return True


def plan_or_explain(request: TreeRequest) -> TreeShape:
    try:
        return request.plan()
    except InputError as error:
        # The tree's own advice is general. Ours has been tried.
        cause = str(error).partition(". ")[0].rstrip(".")
    gpus, remedies = request.nodes * request.system.gpus_per_node, list(_remedies(request))
    advice = f"Any one of these would do: {'; '.join(remedies)}." if remedies else "No single change is enough."
    raise CannotBuild(f"cannot join {gpus:,} GPUs with {request.switch.name}: {cause}. {advice}")


def _remedies(request: TreeRequest) -> Iterator[str]:
    """The smallest change of each kind that gives a tree."""
    system = request.system
    planes = (2**power for power in range(MAX_PLANES.bit_length()))
    kinds = [
        [(f"{count} tiers", replace(request, tiers=count)) for count in (2, 3)],
        [(f"the switch {each.id}", replace(request, switch=each)) for each in usual_switches(system.fabric)],
        [
            (f"{count} planes", replace(request, planes=count))
            for count in planes
            if system.nic_bandwidth / count * MOST_LINKS_PER_PORT >= request.switch.port_rate
        ],
        [(f"an oversubscription of {ratio}:1", replace(request, oversubscription=ratio)) for ratio in _TAPERS],
        [("leaving the NICs per leaf open", replace(request, nics_per_leaf=None))],
    ]
    for changes in kinds:
        yield from [words for words, changed in changes if changed.works()][:1]
    fits, too_many = 0, request.nodes
    while too_many - fits > 1:
        nodes = (fits + too_many) // 2
        fits, too_many = (nodes, too_many) if replace(request, nodes=nodes).works() else (fits, nodes)
    if (most := fits * system.gpus_per_node // system.domain_size * system.domain_size) > system.domain_size:
        yield f"at most {most:,} GPUs"
