"""From a buyer's choices to a design (chapter 14)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from coursekit import specs
from coursekit.design import cabling
from coursekit.design.bill import network_parts, priced
from coursekit.design.designs import Design
from coursekit.design.prices import ILLUSTRATIVE_PRICES, Prices
from coursekit.design.switches import Switch, find_switch, own_switch, usual_switches
from coursekit.design.trees import CannotBuild, Request, plan_or_explain
from coursekit.errors import InputError, whole_number
from coursekit.fabric.checks import Quantity, number, rate
from coursekit.fabric.clos import MAX_PLANES, Plan
from coursekit.specs.lookup import SystemLike
from coursekit.specs.names import choose
from coursekit.training.layout import MOST_GPUS
from coursekit.units import format_rate

_USUAL_GPUS_PER_RACK = 32
_MOST_NICS_PER_NODE = 64


def build(
    gpus: int,
    system: SystemLike = "h100-sxm",
    *,
    switch: str | None = None,
    oversubscription: float | None = None,
    rails: bool | None = None,
    planes: int | None = None,
    tiers: int | None = None,
    optics: str | None = None,
    nics_per_node: int | None = None,
    nic_bandwidth: Quantity | None = None,
    grow_to: int | None = None,
    nodes_per_rack: int | None = None,
    cable_lengths: Sequence[float] = (),
    prices: Prices | None = None,
) -> Design:
    """The compute fabric for `gpus` GPUs.

    What is not given comes from a cluster file's `[network]` section, or else is rails at 1:1, in the fewest tiers and
    planes, from the smallest switch that will do. `grow_to` sizes the upper tiers for that many GPUs. `cable_lengths`
    gives the metres from node to leaf, leaf to spine and spine to core, in place of the illustrative floor plan.
    """
    choices = dict(locals())
    system = choices["system"] = specs.system(system)  # a file is read once, however often the design is varied
    gpus = whole_number(gpus, "gpus", most=MOST_GPUS)
    final_gpus = gpus if grow_to is None else whole_number(grow_to, "grow_to", least=gpus, most=MOST_GPUS)
    if nics_per_node is not None:
        system = replace(system, nics_per_node=whole_number(nics_per_node, "nics_per_node", most=_MOST_NICS_PER_NODE))
    if nic_bandwidth is not None:
        system = replace(system, nic_bandwidth=rate(nic_bandwidth, "nic_bandwidth"))
    if len(lengths := [number(each, "a cable's length") for each in cable_lengths]) > len(cabling.TIERS):
        raise InputError(f"give at most {len(cabling.TIERS)} cable lengths, one for each tier, not {len(lengths)}.")
    if nodes_per_rack is None:
        rack_scale = system.domain_size > system.gpus_per_node
        nodes_per_rack = max((system.domain_size if rack_scale else _USUAL_GPUS_PER_RACK) // system.gpus_per_node, 1)
    nodes_per_rack = whole_number(nodes_per_rack, "nodes_per_rack", most=MOST_GPUS)

    stated, nodes = system.network, _whole_nodes(system, gpus)
    candidates = _candidates(system, switch)
    ratio = (stated.oversubscription or 1) if oversubscription is None else oversubscription
    request = Request(
        system=system,
        nodes=_whole_nodes(system, final_gpus),
        switch=candidates[0],
        rails=stated.shape != "fat_tree" if rails is None else rails,
        tiers=stated.tiers if tiers is None else whole_number(tiers, "tiers", most=len(cabling.TIERS)),
        oversubscription=number(ratio, "oversubscription", least=1),
        planes=stated.planes if planes is None else whole_number(planes, "planes", most=MAX_PLANES),
        nics_per_leaf=stated.nics_per_leaf,
    )
    request = _with_best_switch(request, candidates)
    usual_optics = "co-packaged" if request.switch.co_packaged else "pluggable"
    optics = choose("optics", usual_optics if optics is None else optics, specs.table("optics").rows)

    parts, plan, rates = Counter(gpu=nodes * system.gpus_per_node), None, dict[str, float]()
    wired: tuple[cabling.Tier, ...] = ()
    if final_gpus > system.domain_size:
        if not (system.nics_per_node and system.nic_bandwidth):
            raise CannotBuild(f"{system.name} has no NICs. Give their number and rate to join {final_gpus:,} GPUs.")
        plan, co_packaged = plan_or_explain(request), optics == "co-packaged"
        parts["nic"], link_rate = nodes * system.nics_per_node, system.nic_bandwidth / plan.planes
        wired = cabling.wire(
            plan,
            nics=parts["nic"],
            final_nics=request.nodes * system.nics_per_node,
            nics_per_rack=nodes_per_rack * system.nics_per_node,
            reach=cabling.reaches(link_rate, co_packaged=co_packaged),
            lengths=lengths,
        )
        parts += network_parts(wired, co_packaged=co_packaged)
        rates = dict.fromkeys(parts, link_rate)
        rates |= {"nic": system.nic_bandwidth, "switch": request.switch.ports * request.switch.port_rate}
        system = _on_network(system, plan, request.switch)
    prices = prices or Prices()
    prices.check_covers(+parts)
    return Design(
        gpus=gpus,
        nodes=nodes,
        racks=-(-nodes // nodes_per_rack),
        system=replace(system, nodes=nodes),
        switch=request.switch if plan else None,
        plan=plan,
        optics=optics,
        tiers=wired,
        bill=tuple(
            priced(item, parts[item], rates.get(item, 0), prices) for item in ILLUSTRATIVE_PRICES if parts[item]
        ),
        notes=tuple(_notes(request, plan, gpus, nodes, optics != usual_optics)),
        choices=choices,
    )


def _whole_nodes(system: specs.System, gpus: int) -> int:
    """Nodes are sold whole, and so are rack-scale domains."""
    unit = max(system.domain_size, system.gpus_per_node)
    return -(-gpus // unit) * unit // system.gpus_per_node


def _candidates(system: specs.System, switch: str | None) -> list[Switch]:
    if switch is not None:
        return [find_switch(switch)]
    if system.network.radix and system.nic_bandwidth:
        return [own_switch(system.network.radix, system.nic_bandwidth / (system.network.planes or 1))]
    return usual_switches(system.fabric)


def _with_best_switch(request: Request, candidates: list[Switch]) -> Request:
    """The smallest that will do, preferring one whose ports take a whole NIC."""
    if not request.system.nic_bandwidth:
        return request
    ranked = sorted(candidates, key=lambda each: each.port_rate * (request.planes or 1) < request.system.nic_bandwidth)
    options = [replace(request, switch=each) for each in ranked]
    return next((each for each in options if each.works()), options[-1])


def _on_network(system: specs.System, plan: Plan, switch: Switch) -> specs.System:
    network = specs.Network(
        shape="rails" if plan.rails > 1 else "fat_tree",
        radix=plan.radix,
        tiers=plan.tiers,
        oversubscription=plan.down / plan.up if plan.up else 1.0,
        planes=plan.planes,
        nics_per_leaf=plan.down,
    )
    return replace(system, network=network, fabric=_fabric_with(switch, system.fabric))


def _fabric_with(switch: Switch, before: str) -> str:
    """The clouds' own fabrics run over Ethernet switches. A switch of no stated kind changes nothing that exists."""
    if not switch.fabric:
        return "roce" if before == "none" else before
    return before if switch.fabric == "roce" and before in ("efa", "tcp", "tcpx", "rdma") else switch.fabric


def _notes(request: Request, plan: Plan | None, gpus: int, nodes: int, other_optics: bool) -> Iterator[str]:
    system, switch = request.system, request.switch
    if (bought := nodes * system.gpus_per_node) != gpus:
        yield f"Whole nodes and domains bring the {gpus:,} GPUs to {bought:,}."
    if plan is None:
        yield "One scale-up domain needs no compute fabric: only a port or two for storage and logins."
        return
    if request.nodes > nodes:
        yield f"The top tier has ports left empty for {request.nodes * system.gpus_per_node:,} GPUs."
    elif not replace(request, nodes=nodes + 1, tiers=plan.tiers).works():
        yield "The top tier is full: one more node means rewiring."
    if plan.radix > switch.ports:
        split = f"{plan.radix // switch.ports} links of {format_rate(system.nic_bandwidth / plan.planes, bits=True)}"
        yield f"Each port is split into {split}, counted as separate cables. Check that the switch can do that."
    if (as_built := plan.down / (plan.up or plan.down)) < request.oversubscription - 1e-9:
        yield f"{request.oversubscription:g}:1 was asked for, and this many cables give {as_built:.3g}:1."
    if (fabric := _fabric_with(switch, system.fabric)) != system.fabric:
        yield f"The switch makes the fabric {fabric}, in place of {system.fabric}."
    if other_optics:
        yield f"The choice of optics is a what-if: the spec tables do not list {switch.name} with them."
    if switch.status not in ("checked", "user"):
        yield f"{switch.name}'s figures are {switch.status}."
