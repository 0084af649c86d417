"""Fat trees (folded Clos networks) of one, two or three tiers, in one or more planes (chapter 6)."""

import math
from dataclasses import dataclass

import numpy as np

from coursekit.errors import InputError
from coursekit.fabric.checks import Quantity, delay, number, rate, whole
from coursekit.fabric.routers import Router, back, steps
from coursekit.fabric.topology import Topology
from coursekit.fabric.wiring import Wiring
from coursekit.quantities import Ints
from coursekit.specs.hardware import FilledNetwork

MAX_PLANES = 16


def fat_tree(
    hosts: int,
    *,
    bandwidth: Quantity,
    radix: int = FilledNetwork().radix,
    tiers: int | None = None,
    oversubscription: float = 1,
    hosts_per_leaf: int | None = None,
    planes: int = 1,
    latency: Quantity = 0,
) -> Topology:
    """Hosts under switches of `radix` ports, in the fewest tiers that fit unless `tiers` is given.

    `oversubscription` is a leaf's bandwidth down over its bandwidth up. `planes` share a host's `bandwidth` equally.
    """
    hosts, bandwidth = whole(hosts, "hosts"), rate(bandwidth, "bandwidth")
    plan = plan_tree(hosts, 1, radix, tiers, oversubscription, hosts_per_leaf, planes)
    wiring = Wiring(hosts, "host")
    router = Clos(wiring, wiring.endpoints, plan, bandwidth, delay(latency))
    floor = hosts // 2 * bandwidth / plan.oversubscription
    return wiring.finish(f"{plan.describe('fat tree')}, {hosts:,} hosts", router, domain_size=1, floor=floor)


@dataclass(frozen=True)
class TreeShape:
    """The counts in one plane."""

    radix: int
    tiers: int
    rails: int
    leaves: int
    down: int  # a leaf's ports to hosts
    up: int  # and to spines
    oversubscription: float
    planes: int

    def describe(self, shape: str) -> str:
        ratio = f" at {self.oversubscription:g}:1" if self.oversubscription != 1 else ""
        planes = f" in {self.planes} planes" if self.planes > 1 else ""
        return ("one switch" if self.tiers == 1 else f"{self.tiers}-tier {shape}{ratio}") + planes


def most_ports_down(radix: int, oversubscription: float) -> int:
    """How many of a leaf's ports can face the hosts, with the rest going up (chapter 6)."""
    return min(math.floor(radix * oversubscription / (oversubscription + 1) + 1e-9), radix - 1)


def plan_tree(
    nodes: int, rails: int, radix: int, tiers: int | None, oversubscription: float, per_leaf: int | None, planes: int
) -> TreeShape:
    """Each node has a port on each rail, and a leaf serves one rail. A plain fat tree has one rail."""
    radix, planes = whole(radix, "radix", least=2), whole(planes, "planes")
    ratio = number(oversubscription, "oversubscription", least=1)
    if planes > MAX_PLANES:
        raise InputError(f"a network can have at most {MAX_PLANES} planes, not {planes}.")
    if tiers is not None and whole(tiers, "tiers") > 3:
        raise InputError(f"a fat tree has 1, 2 or 3 tiers, not {tiers}.")

    def uplinks(down: int) -> int:
        return max(math.ceil(down / ratio - 1e-9), 1)

    fullest = most_ports_down(radix, ratio)
    down = min(fullest if per_leaf is None else whole(per_leaf, "the number on each leaf"), nodes)
    leaves, ports = -(-nodes // down) * rails, nodes * rails
    one_switch_will_do = leaves == 1 or (rails == 1 and ratio == 1 and per_leaf is None)
    if tiers == 1 or (tiers is None and one_switch_will_do and ports <= radix):
        if ports > radix:
            raise InputError(
                f"one switch of radix {radix} cannot join {ports:,} ports. Add a tier, or raise the radix."
            )
        return TreeShape(radix, 1, 1, 1, ports, 0, 1.0, planes)
    if down + uplinks(down) > radix:
        raise InputError(f"a leaf with {down} ports down and {uplinks(down)} up does not fit a radix of {radix}.")
    tiers = tiers or (2 if leaves <= radix else 3)
    if leaves > (most := radix if tiers == 2 else radix * (radix // 2)):
        raise InputError(
            f"{tiers} tiers of radix {radix} join at most {most:,} leaves of {down} ports ({most * down:,} in all), "
            f"and {ports:,} ports need {leaves:,} leaves. Raise the radix{', or add a tier' * (tiers == 2)}."
        )
    return TreeShape(radix, tiers, rails, leaves, down, uplinks(down), ratio, planes)


class Clos(Router):
    """Routes between `ports`. The fixed routing picks uplinks by the destination's number (D-mod-k)."""

    def __init__(
        self, wiring: Wiring, ports: Ints, plan: TreeShape, bandwidth: float, latency: float, prefix: str = "leaf"
    ) -> None:
        self._plan, self.longest = plan, 2 * plan.tiers
        self._pod_size = min(plan.radix // 2, plan.leaves) if plan.tiers == 3 else plan.leaves
        node, rail = np.divmod(np.arange(len(ports)), plan.rails)
        self._leaf = node // plan.down * plan.rails + rail
        self._slot = self._leaf * plan.down + node % plan.down
        self._pod = self._leaf // self._pod_size
        wiring.reserve(plan.planes * (len(ports) + plan.leaves * plan.up * (plan.tiers - 1)))
        labels = [f"plane{plane}-" for plane in range(plan.planes)] if plan.planes > 1 else [""]
        planes = [self._wire(wiring, ports, label, prefix, bandwidth / plan.planes, latency) for label in labels]
        self._up = [np.stack(tier) for tier in zip(*planes, strict=True)]

    def _wire(self, wiring: Wiring, ports: Ints, label: str, prefix: str, rate: float, latency: float) -> list[Ints]:
        """One plane. Returns each tier's upward links."""
        plan, pod_size = self._plan, self._pod_size
        leaves = wiring.add(label + prefix, plan.leaves)
        links = [wiring.connect(ports, leaves[self._leaf], "nic", rate, latency)]
        if plan.tiers == 1:
            return links
        # Where whole cables cannot give the ratio asked for, they are rounded up in number and down in rate.
        rate *= plan.down / (plan.oversubscription * plan.up)
        pods, uplink = -(-plan.leaves // pod_size), np.arange(plan.up)
        per_pod = plan.up if plan.tiers == 3 else _fewest_switches(plan.up, plan.leaves, plan.radix)
        spines = wiring.add(label + "spine", pods * per_pod).reshape(pods, per_pod)
        above = spines[np.arange(plan.leaves)[:, None] // pod_size, uplink % per_pod]
        links.append(wiring.connect(leaves[:, None], above, "spine", rate, latency))
        if plan.tiers == 3:
            per_spine = _fewest_switches(pod_size, pods, plan.radix)
            cores = wiring.add(label + "core", plan.up * per_spine).reshape(plan.up, per_spine)
            above = cores[:, np.arange(pod_size) % per_spine]
            links.append(wiring.connect(spines[:, :, None], above, "core", rate, latency))
        return links

    def choices(self, src: Ints, dst: Ints) -> Ints:
        spines = np.where(self._leaf[src] != self._leaf[dst], self._plan.up, 1)
        cores = np.where(self._pod[src] != self._pod[dst], self._pod_size, 1)
        return np.where(src != dst, self._plan.planes * spines * cores, 1)

    def paths(self, src: Ints, dst: Ints, choice: Ints | None) -> Ints:
        plan = self._plan
        if choice is None:
            choice = self._slot[dst]
            plane = (self._slot[src] + choice) % plan.planes if plan.planes > 1 else 0
        else:
            choice, plane = np.divmod(choice, plan.planes)
        climbs = [(src != dst, self._up[0][plane, src], self._up[0][plane, dst])]
        if plan.tiers > 1:
            near, far, spine = self._leaf[src], self._leaf[dst], choice % plan.up
            climbs.append((near != far, self._up[1][plane, near, spine], self._up[1][plane, far, spine]))
        if plan.tiers > 2:
            near, far, core = self._pod[src], self._pod[dst], choice // plan.up % self._pod_size
            climbs.append((near != far, self._up[2][plane, near, spine, core], self._up[2][plane, far, spine, core]))
        ascent = [(taken, link) for taken, link, _ in climbs]
        return steps(*ascent, *[(taken, back(link)) for taken, _, link in reversed(climbs)])


def _fewest_switches(uplinks: int, below: int, radix: int) -> int:
    """The fewest switches over which each of `below` switches can spread its uplinks evenly."""
    return next(count for count in range(1, uplinks + 1) if uplinks % count == 0 and uplinks // count * below <= radix)
