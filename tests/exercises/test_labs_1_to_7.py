"""What labs 1 to 7 tell a learner to expect, held against models of five machines that learners have."""

from dataclasses import replace
from functools import partial
from itertools import permutations

import numpy as np
import pytest
from lab_answers import LABS, code_cells, solution

from coursekit import collectives, fabric, published, runtime, specs
from coursekit.provenance import Origin
from coursekit.units import GB, GiB, MiB

PCIE3, PCIE4 = (specs.table("pcie")[name, "bandwidth"].value for name in ("pcie3", "pcie4"))
H100, MI300X = specs.system("h100-sxm"), specs.system("mi300x")


def on_pcie(gpus, rate):
    return replace(specs.system("l40s-pcie"), gpus_per_node=gpus, domain_size=gpus, scale_up_bandwidth=rate)


def bridged(ways_across):
    """Two pairs of A100s, whose PCIe traffic shares one link or has one for each GPU."""
    nvlink = specs.system("a100-sxm").scale_up_bandwidth
    return fabric.domains(2, 2, scale_up=nvlink, nic=PCIE4, nics_per_domain=ways_across)


# For NCCL's model. A ring through bridged pairs goes at the pace of PCIe.
PCIE = {"2 T4": on_pcie(2, PCIE3), "2 RTX 4090": on_pcie(2, PCIE4), "4 A100": on_pcie(4, PCIE4)}
WIRINGS = {
    "2 T4": fabric.pcie_node(2, bandwidth=PCIE3, gpus_per_switch=1, sockets=1),
    "2 RTX 4090": fabric.pcie_node(2, bandwidth=PCIE4, gpus_per_switch=1, sockets=1),
    "4 A100, two CPUs": bridged(1),
    "4 A100, one CPU": bridged(2),
    "8 H100": fabric.from_system(H100, nodes=1),
    "8 MI300X": fabric.from_system(MI300X, nodes=1),
    "4 on one CPU": fabric.pcie_node(4, bandwidth=PCIE4, gpus_per_switch=1, sockets=1),
    "8 on two CPUs": fabric.pcie_node(8, bandwidth=PCIE4),
}


def seconds(collective, system, size=GiB, **where):
    return float(collectives.predict_times(collective, size, system, **where))


def busbw(system):
    return collectives.predict("all_reduce", 256 * MiB, system).busbw


def flow_time(node, pairs, size=1):
    """For `size` bytes, from transfers so long that latency does not count."""
    return fabric.simulate(node, *zip(*pairs, strict=True), size * 1e15).time / 1e15


def shifts(node, distances):
    ranks = node.endpoints
    pairs = [(rank, (rank + distance) % ranks) for rank in range(ranks) for distance in distances]
    return flow_time(node, pairs, 1 / len(distances))


def test_lab_2_a_pair_on_pcie_trails_the_h100_far_more_in_bandwidth_than_in_latency():
    for system in PCIE.values():
        assert 10 < busbw(H100) / busbw(system) < 100
        assert seconds("all_reduce", system, 256) < seconds("all_reduce", H100, 256)
        assert 0.35 < busbw(system) / system.scale_up_bandwidth < 0.65
    assert 1 < busbw(H100) / busbw(MI300X) < 2
    assert seconds("all_reduce", MI300X, 256) == pytest.approx(seconds("all_reduce", H100, 256), rel=0.3)


def test_lab_3_the_halves_come_to_a_little_more_than_the_whole_unless_the_switch_adds():
    def halves(system):
        return (seconds("reduce_scatter", system) + seconds("all_gather", system)) / seconds("all_reduce", system)

    assert all(1 < halves(system) < 1.15 for system in [*PCIE.values(), MI300X])
    assert halves(H100) == pytest.approx(4 / 3, rel=0.1)


def test_lab_3_a_ring_of_sends_loses_little_on_pcie_and_most_in_a_mesh():
    def own_ring(system):
        ranks = system.gpus_per_node
        return 2 * (ranks - 1) * seconds("sendrecv", system, 2 * GiB / ranks) / seconds("all_reduce", system, 2 * GiB)

    assert all(own_ring(system) < 1.3 for system in PCIE.values())
    assert 1.3 < own_ring(H100) < 3
    assert own_ring(MI300X) > 6


@pytest.mark.parametrize(
    ("name", "domains", "wiring"),
    [
        ("2 T4", [[0, 1]], "too little to tell"),
        ("2 RTX 4090", [[0, 1]], "too little to tell"),
        ("4 A100, two CPUs", [[0, 1], [2, 3]], "mixed"),
        ("4 A100, one CPU", [[0, 1], [2, 3]], "mixed"),
        ("8 H100", [list(range(8))], "switch"),
        ("8 MI300X", [list(range(8))], "mesh"),
        ("4 on one CPU", [list(range(4))], "switch"),
        ("8 on two CPUs", [list(range(8))], "tree"),
    ],
)
def test_lab_4_says_what_each_machine_is(name, domains, wiring):
    node = WIRINGS[name]
    ranks = node.endpoints
    matrix = np.zeros((ranks, ranks))
    for pair in permutations(range(ranks), 2):
        matrix[pair] = 1 / flow_time(node, [pair])
    rates = {
        "one_pair": matrix[0, ranks // 2],
        "to_all": (ranks - 1) / flow_time(node, [(0, peer) for peer in range(1, ranks)]),
        "all_cross": 1 / shifts(node, [ranks // 2]),
    }
    find_domains = solution("4.5")
    verdict = find_domains.__globals__["verdict"]
    assert find_domains(matrix) == domains
    assert verdict(matrix, rates).startswith(wiring)


def test_lab_5_sockets_cost_a_hundredfold_from_nvlink_and_a_few_times_from_pcie():
    sockets = published.sweep("azure-a100-2node-tcp-all-reduce").busbw[-1]
    assert GB < sockets < 5 * GB
    assert all(70 < busbw(system) / sockets < 200 for system in (H100, MI300X))
    assert all(1 < busbw(system) / sockets < 10 for system in PCIE.values())


def test_labs_5_and_7_sub_groups_lose_on_a_switch_and_lose_badly_in_a_mesh():
    def against_one_call(system):
        in_node, on_rail = (partial(seconds, system=system, gpus_per_node=gpus) for gpus in (4, 2))
        levels = in_node("reduce_scatter") + on_rail("all_reduce", size=GiB / 4) + in_node("all_gather")
        axes = in_node("all_gather", size=GiB / 2) + on_rail("all_gather")
        return levels / seconds("all_reduce", system), axes / seconds("all_gather", system)

    assert all(1 < ratio < 2 for ratio in against_one_call(H100))
    assert all(ratio > 2.5 for ratio in against_one_call(MI300X))


def test_lab_5_two_levels_pay_on_bridged_pairs():
    ring, levels = (
        collectives.schedule("all_reduce", "ring", 4),
        collectives.schedule("all_reduce", "hierarchical", 4, domain_size=2),
    )
    assert all(levels.cost(bridged(ways), GB).time < ring.cost(bridged(ways), GB).time for ways in (1, 2))


def test_lab_6_pairs_block_each_other_only_where_they_share_a_link():
    def share(node):
        half = node.endpoints // 2
        return flow_time(node, [(0, half), (half, 0)]) / shifts(node, [half])

    assert {name for name, node in WIRINGS.items() if share(node) < 0.99} == {"4 A100, two CPUs", "8 on two CPUs"}


def test_lab_7_distance_matters_as_it_says():
    def against_a_shift(name):
        node = WIRINGS[name]
        ranks = node.endpoints
        return np.array([shifts(node, range(1, ranks)), shifts(node, [ranks // 2])]) / shifts(node, [1])

    assert against_a_shift("8 H100") == pytest.approx([1, 1])
    assert against_a_shift("8 MI300X") == pytest.approx([1 / 7, 1])
    assert against_a_shift("4 A100, one CPU") == pytest.approx([2 / 3, 1])
    for name in ("4 A100, two CPUs", "8 on two CPUs"):
        transpose, half_way = against_a_shift(name)
        assert 1 < transpose < half_way


@pytest.mark.parametrize(
    ("number", "forced"),
    [
        (4, {"NCCL_P2P_DISABLE": 1, "NCCL_NET_DISABLE_INTRA": 1}),
        (5, {"NCCL_P2P_DISABLE": 1, "NCCL_SHM_DISABLE": 1, "NCCL_NET_DISABLE_INTRA": 0}),
    ],
)
def test_a_transport_that_the_machine_cannot_use_is_skipped(number, forced, monkeypatch, capsys):
    asked = []
    sweep = published.sweep("aws-h100-1node-all-reduce")
    rates = dict.fromkeys(["one_pair", "to_all", "all_cross"], GB)

    def run(*args, env, **options):
        asked.append(env)
        if "NCCL_P2P_DISABLE" in env:
            raise runtime.MachineError("/dev/shm is full")
        return runtime.Results(_values=(rates,), origin=Origin.NCCL, description="", output=("",), nccl_log=("",))

    machine = runtime.Machine(origin=Origin.NCCL, ranks=8, max_size=GiB, description="a stand-in")
    for name, stand_in in {"run": run, "sweep": lambda *_, **__: sweep, "machine": lambda: machine}.items():
        monkeypatch.setattr(runtime, name, stand_in)
    names = {}
    for cell in code_cells(next(LABS.glob(f"solutions/{number:02}-*.ipynb"))):
        exec(cell["source"].replace("figures.use_style()", ""), names)
        if "headline" in cell["metadata"].get("tags", []):
            break
    assert "/dev/shm is full" in " ".join(capsys.readouterr().out.split())
    assert forced.items() <= asked[-1].items()
    assert all(env["NCCL_DEBUG"] == "INFO" for env in asked)
