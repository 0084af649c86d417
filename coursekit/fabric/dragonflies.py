"""Dragonflies: groups of switches, with a few long cables between every two groups. Routing is minimal (chapter 7)."""

import numpy as np

from coursekit.errors import InputError
from coursekit.fabric.checks import Quantity, delay, rate, whole
from coursekit.fabric.routers import NO_LINK, Router, back, steps
from coursekit.fabric.topology import Topology
from coursekit.fabric.wiring import Wiring
from coursekit.quantities import Ints


def dragonfly(
    groups: int,
    *,
    routers_per_group: int,
    hosts_per_router: int,
    bandwidth: Quantity,
    global_links: int | None = None,
    global_bandwidth: Quantity | None = None,
    latency: Quantity = 0,
) -> Topology:
    """Groups of fully meshed routers. `global_links` is for each router: by default, just enough to join the groups."""
    groups, routers = whole(groups, "groups", least=2), whole(routers_per_group, "routers_per_group")
    hosts, bandwidth, latency = (
        whole(hosts_per_router, "hosts_per_router"),
        rate(bandwidth, "bandwidth"),
        delay(latency),
    )
    wiring = Wiring(groups * routers * hosts, "host")
    switches = wiring.add("router", groups * routers)
    up = wiring.connect(wiring.endpoints, switches[wiring.endpoints // hosts], "nic", bandwidth, latency)
    local = wiring.connect_all(switches, routers, "local", bandwidth, latency)
    far_rate = bandwidth if global_bandwidth is None else rate(global_bandwidth, "global_bandwidth")
    between = _GlobalLinks(wiring, switches.reshape(groups, routers), global_links, far_rate, latency)
    name = f"dragonfly of {groups:,} groups, {len(up):,} hosts"
    return wiring.finish(name, _Dragonfly(up, local, between), domain_size=1, shape=(groups, routers, hosts))


def dragonfly_plus(
    groups: int,
    *,
    leaves_per_group: int,
    hosts_per_leaf: int,
    bandwidth: Quantity,
    spines_per_group: int | None = None,
    global_links: int | None = None,
    global_bandwidth: Quantity | None = None,
    latency: Quantity = 0,
) -> Topology:
    """Groups that are two-tier fat trees, 1:1 unless `spines_per_group` is given. `global_links` is for each spine."""
    groups, per_group = whole(groups, "groups", least=2), whole(leaves_per_group, "leaves_per_group")
    hosts, bandwidth, latency = whole(hosts_per_leaf, "hosts_per_leaf"), rate(bandwidth, "bandwidth"), delay(latency)
    width = hosts if spines_per_group is None else whole(spines_per_group, "spines_per_group")
    wiring = Wiring(groups * per_group * hosts, "host")
    leaves = wiring.add("leaf", groups * per_group)
    spines = wiring.add("spine", groups * width).reshape(groups, width)
    up = wiring.connect(wiring.endpoints, leaves[wiring.endpoints // hosts], "nic", bandwidth, latency)
    local = wiring.connect(leaves.reshape(groups, per_group, 1), spines[:, None, :], "local", bandwidth, latency)
    far_rate = bandwidth if global_bandwidth is None else rate(global_bandwidth, "global_bandwidth")
    router = _DragonflyPlus(up, local.reshape(-1, width), _GlobalLinks(wiring, spines, global_links, far_rate, latency))
    name = f"Dragonfly+ of {groups:,} groups, {len(up):,} hosts"
    return wiring.finish(name, router, domain_size=1, shape=(groups, per_group, hosts))


class _GlobalLinks:
    """Every two groups get the same number of cables, dealt out in turn to each group's switches."""

    def __init__(self, wiring: Wiring, switches: Ints, each: int | None, bandwidth: float, latency: float) -> None:
        self.groups, self._width = switches.shape
        others = self.groups - 1
        ports = self._width * (-(-others // self._width) if each is None else whole(each, "global_links"))
        if ports < others:
            raise InputError(
                f"{ports} global links from each group can join at most {ports + 1} groups, not {self.groups}."
            )
        self.per_pair = ports // others
        wiring.reserve(self.groups * others // 2 * self.per_pair)
        low, high = (group[:, None] for group in np.triu_indices(self.groups, 1))
        cable = np.arange(self.per_pair)
        near, far = switches[low, self.gateway(low, high, cable)], switches[high, self.gateway(high, low, cable)]
        self.link = np.full((self.groups, self.groups, self.per_pair), NO_LINK)
        self.link[low, high, cable] = wiring.connect(near, far, "global", bandwidth, latency)
        self.link[high, low, cable] = back(self.link[low, high, cable])

    def gateway(self, group: Ints, towards: Ints, cable: Ints) -> Ints:
        """Which of the group's switches holds that cable."""
        port: Ints = (towards - group - 1) % self.groups * self.per_pair + cable
        switch: Ints = port % self._width
        return switch


class _Grouped(Router):
    longest = 5

    def __init__(self, up: Ints, local: Ints, between: _GlobalLinks) -> None:
        self._up, self._local, self._between = up, local, between
        self._width = local.shape[1]
        self._switch = np.arange(len(up)) // (len(up) // len(local))
        self._group = np.arange(len(up)) // (len(up) // between.groups)


class _Dragonfly(_Grouped):
    def choices(self, src: Ints, dst: Ints) -> Ints:
        return np.where(self._group[src] != self._group[dst], self._between.per_pair, 1)

    def paths(self, src: Ints, dst: Ints, choice: Ints | None) -> Ints:
        cable = (dst if choice is None else choice) % self._between.per_pair
        near, far, last = self._group[src], self._group[dst], self._switch[dst] % self._width
        way_out = np.where(near != far, self._between.gateway(near, far, cable), last)
        way_in = far * self._width + self._between.gateway(far, near, cable)
        return steps(
            (src != dst, self._up[src]),
            (src != dst, self._local[self._switch[src], way_out]),
            (near != far, self._between.link[near, far, cable]),
            (near != far, self._local[way_in, last]),
            (src != dst, back(self._up[dst])),
        )


class _DragonflyPlus(_Grouped):
    def choices(self, src: Ints, dst: Ints) -> Ints:
        within = np.where(self._switch[src] != self._switch[dst], self._width, 1)
        return np.where(self._group[src] != self._group[dst], self._between.per_pair, within)

    def paths(self, src: Ints, dst: Ints, choice: Ints | None) -> Ints:
        choice = dst if choice is None else choice
        near, far, cable = self._group[src], self._group[dst], choice % self._between.per_pair
        way_out = np.where(near != far, self._between.gateway(near, far, cable), choice % self._width)
        way_in = np.where(near != far, self._between.gateway(far, near, cable), way_out)
        climbs = self._switch[src] != self._switch[dst]
        return steps(
            (src != dst, self._up[src]),
            (climbs, self._local[self._switch[src], way_out]),
            (near != far, self._between.link[near, far, cable]),
            (climbs, back(self._local[self._switch[dst], way_in])),
            (src != dst, back(self._up[dst])),
        )
