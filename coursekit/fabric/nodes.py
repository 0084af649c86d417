"""Inside a scale-up domain: a switch, a direct mesh or a PCIe tree (chapter 4)."""

import numpy as np

from coursekit.errors import InputError
from coursekit.fabric.checks import Quantity, delay, rate, whole
from coursekit.fabric.routers import Router, back, steps
from coursekit.fabric.topology import Topology
from coursekit.fabric.wiring import Wiring
from coursekit.quantities import Ints


def switched_node(gpus: int, *, bandwidth: Quantity, latency: Quantity = 0) -> Topology:
    """GPUs round a non-blocking switch, as with NVSwitch. `bandwidth` is one GPU's, one way."""
    gpus, bandwidth = whole(gpus, "gpus"), rate(bandwidth, "bandwidth")
    wiring = Wiring(gpus)
    router = Switched(wiring, gpus, bandwidth, delay(latency))
    return wiring.finish(f"switched node of {gpus:,}", router, domain_size=gpus, floor=gpus // 2 * bandwidth)


def mesh_node(gpus: int, *, bandwidth: Quantity, latency: Quantity = 0) -> Topology:
    """A cable between every two GPUs. `bandwidth` is one pair's, one way, and a pair uses no other link."""
    gpus, bandwidth = whole(gpus, "gpus"), rate(bandwidth, "bandwidth")
    wiring = Wiring(gpus)
    router = Meshed(wiring, gpus, bandwidth, delay(latency))
    return wiring.finish(f"direct mesh of {gpus:,}", router, domain_size=gpus, floor=gpus**2 // 4 * bandwidth)


def pcie_node(
    gpus: int,
    *,
    bandwidth: Quantity,
    gpus_per_switch: int = 2,
    sockets: int = 2,
    socket_bandwidth: Quantity | None = None,
    latency: Quantity = 0,
) -> Topology:
    """GPUs under PCIe switches under CPU sockets. Every link has `bandwidth`, unless the sockets' is given."""
    gpus, bandwidth = whole(gpus, "gpus"), rate(bandwidth, "bandwidth")
    gpus_per_switch, sockets = whole(gpus_per_switch, "gpus_per_switch"), whole(sockets, "sockets")
    if sockets > 16:
        raise InputError(f"a node can have at most 16 sockets, not {sockets}.")
    between = bandwidth if socket_bandwidth is None else rate(socket_bandwidth, "socket_bandwidth")
    wiring = Wiring(gpus)
    router = PcieTree(wiring, gpus, bandwidth, delay(latency), gpus_per_switch, sockets, between)
    return wiring.finish(f"PCIe tree of {gpus:,}", router, domain_size=gpus)


class Switched(Router):
    """One switch for each `size` endpoints. It stands for all the switch chips, over which hardware stripes."""

    longest = 2

    def __init__(self, wiring: Wiring, size: int, bandwidth: float, latency: float, prefix: str = "nvswitch") -> None:
        gpus = wiring.endpoints
        switches = wiring.add(prefix, -(-len(gpus) // size))
        self._up = wiring.connect(gpus, switches[gpus // size], "scale_up", bandwidth, latency)

    def paths(self, src: Ints, dst: Ints, choice: Ints | None) -> Ints:
        moves = src != dst
        return steps((moves, self._up[src]), (moves, back(self._up[dst])))


class Meshed(Router):
    longest = 1

    def __init__(self, wiring: Wiring, size: int, bandwidth: float, latency: float) -> None:
        self._size = min(size, len(wiring.endpoints))
        self._direct = wiring.connect_all(wiring.endpoints, self._size, "scale_up", bandwidth, latency)

    def paths(self, src: Ints, dst: Ints, choice: Ints | None) -> Ints:
        return self._direct[src, dst % self._size][:, None]


class PcieTree(Router):
    """A tree for each `size` endpoints. Its devices are the GPUs, and then whatever is plugged in."""

    longest = 5

    def __init__(
        self,
        wiring: Wiring,
        size: int,
        bandwidth: float,
        latency: float,
        gpus_per_switch: int,
        sockets: int,
        socket_bandwidth: float,
    ) -> None:
        gpus, per_node = wiring.endpoints, -(-size // gpus_per_switch)
        self._sockets = min(sockets, per_node)
        self._switch_of = gpus // size * per_node + gpus % size // gpus_per_switch
        self._switches = wiring.add("pcie", int(self._switch_of[-1]) + 1)
        node, place = np.divmod(np.arange(len(self._switches)), per_node)
        self._socket_of = node * self._sockets + place * self._sockets // per_node
        cpus = wiring.add("cpu", int(self._socket_of[-1]) + 1)
        self._across = wiring.connect_all(cpus, self._sockets, "socket", socket_bandwidth, latency)
        self._to_cpu = wiring.connect(self._switches, cpus[self._socket_of], "host_bridge", bandwidth, latency)
        self._up = wiring.connect(gpus, self._switches[self._switch_of], "pcie", bandwidth, latency)

    def plug_in(self, wiring: Wiring, devices: Ints, beside: Ints, bandwidth: float, latency: float) -> None:
        """Put each device under the same switch as a GPU."""
        switch = self._switch_of[beside]
        self._up = np.append(self._up, wiring.connect(devices, self._switches[switch], "pcie", bandwidth, latency))
        self._switch_of = np.append(self._switch_of, switch)

    def paths(self, src: Ints, dst: Ints, choice: Ints | None) -> Ints:
        near, far = self._switch_of[src], self._switch_of[dst]
        near_socket, far_socket = self._socket_of[near], self._socket_of[far]
        return steps(
            (src != dst, self._up[src]),
            (near != far, self._to_cpu[near]),
            (near_socket != far_socket, self._across[near_socket, far_socket % self._sockets]),
            (near != far, back(self._to_cpu[far])),
            (src != dst, back(self._up[dst])),
        )
