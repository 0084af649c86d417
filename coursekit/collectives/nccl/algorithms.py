"""What each of NCCL's algorithms costs under each protocol: steps in a row, and bytes through each link (chapter 9).

A job has n ranks in k scale-up domains, with d in each. `c` holds the constants that priors.toml explains.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from coursekit.collectives.costs import PATTERNS
from coursekit.collectives.nccl.constants import Constants
from coursekit.fabric.placement import Placement
from coursekit.quantities import Numbers

PROTOCOLS = ("LL", "LL128", "Simple")
_LL128_PAYLOAD = 120 / 128
_BOARD = 8  # GPUs that share one board's switches
ALGORITHMS = ("ring", "tree", "nvls", "nvls_tree", "pat", "direct")


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """A way to tell the receiver that data has come. Flags among the data are quick; a fence wastes no bytes."""

    name: str
    launch: Numbers
    hop: Numbers
    network_hop: Numbers
    efficiency: Numbers
    network_efficiency: Numbers
    ramp: Numbers
    possible: Numbers = True


def protocols(job: Placement, c: Constants) -> tuple[Protocol, Protocol, Protocol]:
    launch = launch_time(job, c)
    ll = Protocol(
        name="LL",
        launch=launch,
        hop=c["hop"],
        network_hop=c["network_hop"],
        efficiency=c["link_efficiency"] * c["ll_efficiency"],
        network_efficiency=c["network_efficiency"] * c["network_ll_efficiency"],
        ramp=0.0,
    )
    ll128 = Protocol(
        name="LL128",
        launch=launch + c["ll128_setup"],
        hop=c["ll128_hop"],
        network_hop=c["network_hop"] + c["network_ll128_hop"],
        efficiency=c["link_efficiency"] * c["ll128_efficiency"],
        network_efficiency=c["network_efficiency"] * _LL128_PAYLOAD,
        ramp=c["ramp"] * c["ll128_ramp"],
        # It trusts 128 bytes to arrive together, which PCIe between GPUs does not promise.
        possible=np.logical_not(job.is_pcie),
    )
    simple = Protocol(
        name="Simple",
        launch=launch + c["simple_setup"],
        hop=c["simple_hop"],
        network_hop=c["network_hop"] + c["network_simple_hop"],
        efficiency=c["link_efficiency"],
        network_efficiency=c["network_efficiency"],
        ramp=c["ramp"],
    )
    return ll, ll128, simple


def launch_time(job: Placement, c: Constants) -> Numbers:
    return c["launch"] + (job.domains > 1) * c["network_setup"]


def scale_up_rate(job: Placement, c: Constants) -> Numbers:
    """A GPU's rate to the rest of its group, less what a rack's switches or a host bridge take."""
    beyond_board = np.maximum(1 - _BOARD / job.local_ranks, 0)
    bridge = np.where(job.is_pcie & (job.local_ranks > 2), c["host_bridge_efficiency"], 1)
    return job.group_rate * bridge * (1 - beyond_board * (1 - c["rack_efficiency"]))


@dataclass(frozen=True, kw_only=True)
class Cost:
    """One algorithm under one protocol, for any size."""

    algorithm: str
    protocol: str
    latency: Numbers
    inside: Numbers  # seconds on scale-up links, for each byte of the buffer
    outside: Numbers  # the same on the network
    slowdown: Numbers  # how many times longer the spine has made that
    ramp: Numbers = 0.0  # what sets the time to fill the pipeline on scale-up links
    network_ramp: Numbers = 0.0
    hidden_latency: Numbers = 0.0  # more latency, which a long transfer covers
    narrow: tuple[Numbers, Numbers] | None = None  # the bytes that go over few channels, and the seconds for each
    possible: Numbers = True

    def transfer(self, size: Numbers) -> Numbers:
        """Bytes over bandwidth, and the pipeline's filling: with the best chunk size that grows as a square root."""
        steady = size * _slower(self.inside, self.outside)
        if self.narrow is not None:
            steady = np.maximum(steady, np.minimum(size, self.narrow[0]) * self.narrow[1])
        return steady + np.sqrt(size * (self.ramp * self.inside + self.network_ramp * self.outside))

    def time(self, size: Numbers) -> Numbers:
        transfer = self.transfer(size)
        if np.any(self.hidden_latency):
            transfer = np.sqrt(transfer * transfer + self.hidden_latency * self.hidden_latency)
        return np.where(self.possible, self.latency, np.inf) + transfer


def _slower(first: Numbers, second: Numbers) -> Numbers:
    """The slower of two pipelined stages, and up to 9% more when they are close and so keep stalling each other."""
    return np.sqrt(np.sqrt(np.sqrt(np.square(np.square(first * first)) + np.square(np.square(second * second)))))


def ring(collective: str, job: Placement, c: Constants) -> Iterator[Cost]:
    """Rings through every rank, each of which leaves a domain by a different NIC."""
    n, k, d = job.ranks, job.domains, job.local_ranks
    steps, sent = PATTERNS[collective].steps(n), PATTERNS[collective].bus_factor(n)
    crossings, crosses = PATTERNS[collective].steps(k), k > 1
    # One hop in d is the network's, which spares the scale-up links that much, unless the NICs are on them too.
    spared = np.where(job.is_pcie, 0, crosses / d)
    inside = sent * (1 - spared) / scale_up_rate(job, c) + c["own_shard"] / (n * job.gpu_rate)
    inside = inside / (1 if collective == "all_reduce" else c["gather_efficiency"])
    slowdown = job.slowdown(job.ring_share)
    outside = crosses * sent * slowdown / job.domain_network_rate
    for protocol in protocols(job, c):
        hop = np.maximum(protocol.hop, crosses * (c["proxy_share"] * protocol.network_hop))
        latency = (steps - crossings) * hop + crossings * protocol.network_hop
        hidden = crosses * c["hidden_steps"] * latency
        yield Cost(
            algorithm="ring",
            protocol=protocol.name,
            latency=protocol.launch + latency - hidden,
            hidden_latency=hidden,
            inside=inside / protocol.efficiency,
            outside=outside / protocol.network_efficiency,
            slowdown=slowdown,
            ramp=protocol.ramp,
            network_ramp=c["network_ramp"],
            possible=protocol.possible,
        )


def tree(collective: str, job: Placement, c: Constants) -> Iterator[Cost]:
    """A chain through each domain and a double binary tree between them: sums go up, and the total comes down."""
    d, depth = job.local_ranks, np.log2(job.domains)
    inside = 2 * np.minimum(d - 1, 1) / (scale_up_rate(job, c) * c["chain_efficiency"])
    outside, slowdown = _tree_on_network(job, c)
    for protocol in protocols(job, c):
        between = 2 * depth * protocol.network_hop
        yield Cost(
            algorithm="tree",
            protocol=protocol.name,
            latency=protocol.launch + 2 * (d - 1) * protocol.hop + between,
            inside=inside / protocol.efficiency,
            outside=outside / protocol.network_efficiency,
            slowdown=slowdown,
            ramp=protocol.ramp,
            network_ramp=c["tree_ramp"] * between,
            possible=protocol.possible,
        )


def nvls(collective: str, job: Placement, c: Constants) -> Iterator[Cost]:
    """NVSwitch sums inside each domain; between domains, each GPU's shard goes through a tree."""
    d, simple = job.local_ranks, protocols(job, c)[-1]
    between = 2 * np.log2(job.domains) * simple.network_hop
    outside, slowdown = _tree_on_network(job, c)
    for algorithm, fits in (("nvls", job.domains == 1), ("nvls_tree", job.domains > 1)):
        yield Cost(
            algorithm=algorithm,
            protocol=simple.name,
            latency=launch_time(job, c) + c["switch_latency"] + between,
            # A GPU sends its whole buffer to be summed, and then its shard of the sum to be copied to all.
            inside=(1 + 1 / d) / (scale_up_rate(job, c) * c["switch_efficiency"]),
            outside=outside / simple.network_efficiency,
            slowdown=slowdown,
            ramp=c["switch_ramp"],
            network_ramp=c["tree_ramp"] * between,
            possible=job.switch_reduces & (d > 2) & fits,
        )


def pat(collective: str, job: Placement, c: Constants) -> Iterator[Cost]:
    """Parallel aggregated trees: a ring's bytes in log n steps, which NCCL offers with one rank in each node."""
    n, simple = job.ranks, protocols(job, c)[-1]
    # Each doubling of the distance halves the bytes, and doubles the share of them that climbs to a spine.
    slowdown = job.slowdown(job.ring_share * (1 - np.log2(np.maximum(job.ring_share, 1e-9)) / 2))
    rate = job.domain_network_rate / slowdown * simple.network_efficiency * c["pat_efficiency"]
    yield Cost(
        algorithm="pat",
        protocol=simple.name,
        latency=simple.launch + np.log2(n) * simple.network_hop + n * c["pat_rank"],
        inside=0.0,
        outside=PATTERNS[collective].bus_factor(n) / rate,
        slowdown=slowdown,
        possible=job.local_ranks == 1,
    )


def all_to_all(collective: str, job: Placement, c: Constants) -> Iterator[Cost]:
    """Each rank sends to every other. Nothing is summed on the way, so all that is bound for elsewhere must leave."""
    n, d, simple = job.ranks, job.local_ranks, protocols(job, c)[-1]
    rate = scale_up_rate(job, c) * c["direct_efficiency"]
    slowdown = job.slowdown(job.alltoall_share)
    network_rate = job.domain_network_rate / (d * slowdown) * simple.network_efficiency * c["network_direct_efficiency"]
    remote = (job.domains > 1) * simple.network_hop + (n - d) * c["network_peer"] * c["network_hop"]
    yield Cost(
        algorithm="direct",
        protocol=simple.name,
        latency=launch_time(job, c) + c["direct_setup"] + (d - 1) * c["direct_peer"] + remote,
        inside=(d - 1) / (n * rate) + c["direct_own_shard"] / (n * job.gpu_rate * c["direct_efficiency"]),
        outside=(n - d) / (n * network_rate),
        slowdown=slowdown,
        ramp=c["ramp"] * c["direct_ramp"],
        network_ramp=c["network_ramp"],
    )


def send_receive(collective: str, job: Placement, c: Constants) -> Iterator[Cost]:
    """Each rank sends to the next, so one pair leaves each domain, and sets the pace."""
    simple, crosses, has_neighbour = protocols(job, c)[-1], job.domains > 1, job.local_ranks > 1
    rate = scale_up_rate(job, c) * job.pair_rate / job.group_rate * c["direct_efficiency"]
    slowdown = job.slowdown(job.ring_share)
    network_rate = np.minimum(job.gpu_network_rate / slowdown * simple.network_efficiency, c["network_pair_rate"])
    narrow_rate = np.where(job.is_pcie, rate, job.gpu_rate * c["direct_efficiency"] * c["narrow_share"])
    yield Cost(
        algorithm="direct",
        protocol=simple.name,
        latency=launch_time(job, c) + c["direct_setup"] + crosses * simple.network_hop,
        inside=has_neighbour / rate,
        outside=crosses / network_rate,
        slowdown=slowdown,
        narrow=(c["narrow_size"], has_neighbour / narrow_rate),
        ramp=c["ramp"],
    )


def _tree_on_network(job: Placement, c: Constants) -> tuple[Numbers, Numbers]:
    """Seconds for each byte, and the spine's part in that.

    Two domains swap their sums once. Among more, each sends the buffer up one way and down the other, and the busiest
    leaf has twice a ring's share of that to send upwards.
    """
    several = job.domains > 2
    slowdown = job.slowdown((1 + several) * job.ring_share)
    return np.where(several, 2 / c["tree_efficiency"], job.domains - 1) * slowdown / job.domain_network_rate, slowdown


CHOICES: dict[str, tuple[Callable[[str, Placement, Constants], Iterator[Cost]], ...]] = {
    "all_reduce": (ring, tree, nvls),
    "all_gather": (ring, pat),
    "reduce_scatter": (ring, pat),
    "broadcast": (ring,),
    "reduce": (ring,),
    "alltoall": (all_to_all,),
    "sendrecv": (send_receive,),
}
