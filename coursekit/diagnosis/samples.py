"""Synthetic output of every tool, healthy and with each fault, for an imagined cluster of eight-GPU H100 nodes.

Nothing here was measured. Collectives take their times from the model, and every sample says that it is synthetic.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from random import Random
from types import MappingProxyType
from typing import Any

import numpy as np

from coursekit.collectives import bus_factor, message_time, predict_times
from coursekit.diagnosis.hardware import GBPS
from coursekit.errors import choose
from coursekit.units import GB, MB

LABEL = "Synthetic sample, written by coursekit. Nothing here was measured."
SYSTEM, GPU = "h100-sxm", "NVIDIA H100 80GB HBM3"
_SIZES = 8.0 * 8 ** np.arange(11)
# The bus bandwidth to which each fault holds a run: invented, but of the usual order.
_CEILINGS = {"sockets": 3 * GB, "no-gpudirect": 65 * GB, "one-nic": 47 * GB, "p2p-off": 18 * GB}


def _nccl_tests(fault: str | None) -> str:
    if fault == "no-mpi":
        first, second = (_run([host], None).split("\n") for host in ("node1", "node2"))
        return "\n".join(line for pair in zip(first, second, strict=True) for line in pair)
    return _run(["node1"] if fault == "p2p-off" else ["node1", "node2", "node3", "node4"], fault)


def _pairs(fault: str | None) -> str:
    runs = []
    for pair in combinations(["node1", "node2", "node3", "node4"], 2):
        is_slow = (fault == "slow-node" and "node3" in pair) or (fault == "slow-pair" and pair == ("node1", "node4"))
        runs.append(_run(pair, None, gpus=1, slowdown=2 if is_slow else 1))
    return "\n".join(runs)


def _run(hosts: Sequence[str], fault: str | None, *, gpus: int = 8, slowdown: float = 1) -> str:
    ranks = len(hosts) * gpus
    factor = float(bus_factor("all_reduce", ranks))
    times = predict_times("all_reduce", _SIZES, SYSTEM, nodes=len(hosts), gpus_per_node=gpus)
    times = times + (times - times[0]) * (slowdown - 1)
    if fault in _CEILINGS:
        times = np.maximum(times, times[0] * (8 if fault == "sockets" else 1) + _SIZES * factor / _CEILINGS[fault])
    if fault == "falling":
        times[-1] *= 1.8
    half = f"{'time':>9}{'algbw':>8}{'busbw':>8}{'#wrong':>7}"
    lines = [
        "# Collective test starting: all_reduce_perf",
        "# Backend: model",
        "# Using devices",
        *(
            f"#  Rank {rank:2} Group  0 Pid {4100 + rank:6} on {hosts[rank // gpus]} device {rank % gpus:2} "
            f"[0000:{0x18 + 0x10 * (rank % gpus):02x}:00] {GPU}"
            for rank in range(ranks)
        ),
        f"#{'out-of-place':>66}{'in-place':>30}",
        f"#{'size':>11}{'count':>12}{'type':>7}{'redop':>7}{'root':>6}{half}{half}",
        f"#{'(B)':>11}{'(elements)':>12}{'':20}" + f"{'(us)':>9}{'(GB/s)':>8}{'(GB/s)':>8}{'':7}" * 2,
    ]
    if fault == "crash":
        lines.append(
            f"{hosts[-1]}: Test NCCL failure common.cu:401 'remote process exited or there was a network error'"
        )
    if fault in ("crash", "hang"):
        return "\n".join(lines)
    algbw, wrong = _SIZES / times / GB, np.where(_SIZES > GB, 96 * (fault == "wrong-values"), 0)
    for size, time, rate, count in zip(_SIZES, times, algbw, wrong, strict=True):
        cells = f"{time * 1e6:9.{1 if time < 0.1 else 0}f}{rate:8.2f}{rate * factor:8.2f}{count:7}"
        lines.append(f"{size:12.0f}{size / 4:12.0f}{'float':>7}{'sum':>7}{-1:6}{cells}{cells}")
    lines.append(f"# Out of bounds values : {2 * wrong.sum()} {'FAILED' if wrong.any() else 'OK'}")
    lines.append(f"# Avg bus bandwidth    : {algbw.mean() * factor:.2f}")
    return "\n".join(lines)


def _perftest(fault: str | None) -> str:
    rule = "-" * 87
    lines = [
        rule,
        "                    RDMA_Write BW Test",
        " Dual-port       : OFF          Device         : mlx5_0",
        " Number of qps   : 4            Transport type : IB",
        " Mtu             : 4096[B]",
        " Link type       : IB",
        rule,
        " #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]",
    ]
    if fault == "crash":
        return "\n".join([*lines, " Completion with error at client", " Failed status 12: wr_id 0 syndrom 0x81"])
    for size in (2 * 4**power for power in range(12)):
        time = float(message_time(size, latency=2e-7, bandwidth=(98 if fault else 390) * GBPS))
        rate = size / time / GBPS
        lines.append(f" {size:<10} {5000:<16} {rate * 1.002:<18.2f} {rate:<18.2f} {1e-6 / time:.6f}")
    return "\n".join([*lines, rule])


def _osu(fault: str | None) -> str:
    latency, bandwidth = (4e-6, 2 * GB) if fault == "sockets" else (3e-7, 390 * GBPS)
    lines = ["# OSU MPI Bandwidth Test v7.4", "# Datatype: MPI_CHAR.", "# Size      Bandwidth (MB/s)        Validation"]
    for size in (4**power for power in range(12)):
        rate = size / float(message_time(size, latency=latency, bandwidth=bandwidth)) / MB
        lines.append(f"{size:<10}{rate:18.2f}{'Fail' if fault == 'wrong-values' and size > MB else 'Pass':>18}")
    return "\n".join(lines)


# Listings of one node's hardware. Each GPU has a NIC beside it, and the fault is at number 5.


_EIGHT, _BAD = range(8), 5


def _topo_matrix(fault: str | None) -> str:
    names = [f"{kind}{index}" for kind in ("GPU", "NIC") for index in _EIGHT]

    def slot(name: str) -> int:
        # With this fault, every NIC sits on the first socket.
        return int(name[3]) % 4 if fault == "far-nic" and name.startswith("NIC") else int(name[3])

    def path(one: str, other: str) -> str:
        if one == other:
            return " X "
        if one[:3] == other[:3] == "GPU":
            return "NV16" if fault == "missing-nvlinks" and f"GPU{_BAD}" in (one, other) else "NV18"
        return "PIX" if slot(one) == slot(other) else "NODE" if slot(one) // 4 == slot(other) // 4 else "SYS"

    def row(cells: list[str]) -> str:
        return "".join(f"{cell:6}" for cell in cells).rstrip()

    lines = [row(["", *names, "CPU Affinity  NUMA Affinity"])]
    for name in names:
        affinity = ["0-55          0", "56-111        1"][slot(name) // 4] if name.startswith("GPU") else ""
        lines.append(row([name, *(path(name, other) for other in names), affinity]))
    return "\n".join([*lines, "", "NIC Legend:", "", *(f"  NIC{index}: mlx5_{index}" for index in _EIGHT)])


def _nvlink_status(fault: str | None) -> str:
    lines = []
    for gpu in _EIGHT:
        lines.append(f"GPU {gpu}: {GPU} (UUID: GPU-00000000-0000-0000-0000-{gpu:012})")
        if fault == "all-inactive":
            lines.append("NVML: Unable to retrieve NVLink information as all links are inActive")
            continue
        down = (6, 7) if fault and gpu == _BAD else ()
        lines += [f"\t Link {link}: {'<inactive>' if link in down else '26.562 GB/s'}" for link in range(18)]
    return "\n".join(lines)


def _ibstat(fault: str | None) -> str:
    faulty = {
        "port-down": ("Down", "Polling", 10),
        "slow-port": ("Active", "LinkUp", 100),
        "no-subnet-manager": ("Initializing", "LinkUp", 400),
    }
    lines = []
    for index in _EIGHT:
        state, physical, rate = faulty[fault] if fault and index == _BAD else ("Active", "LinkUp", 400)
        lid = 20 + index if state == "Active" else 65535
        facts = {"State": state, "Physical state": physical, "Rate": rate, "Base lid": lid, "Link layer": "InfiniBand"}
        lines += [f"CA 'mlx5_{index}'", "\tCA type: MT4129", "\tNumber of ports: 1", "\tPort 1:"]
        lines += [f"\t\t{key}: {value}" for key, value in facts.items()]
    return "\n".join(lines)


def _ibv_devinfo(fault: str | None) -> str:
    lines = []
    for index in _EIGHT:
        own = fault if index == _BAD else None
        lines += [
            f"hca_id:\tmlx5_{index}",
            "\ttransport:\t\t\tInfiniBand (0)",
            "\tvendor_part_id:\t\t\t4129",
            "\tphys_port_cnt:\t\t\t1",
            "\t\tport:\t1",
            f"\t\t\tstate:\t\t\t{'PORT_DOWN (1)' if own == 'port-down' else 'PORT_ACTIVE (4)'}",
            "\t\t\tmax_mtu:\t\t4096 (5)",
            f"\t\t\tactive_mtu:\t\t{'1024 (3)' if own == 'small-mtu' else '4096 (5)'}",
            "\t\t\tlink_layer:\t\tEthernet",
            "",
        ]
    return "\n".join(lines)


def _topo_xml(fault: str | None) -> str:
    def pci(bus: int, kind: str, device: str, inside: list[str], width: int = 16) -> list[str]:
        link = f'link_speed="32.0 GT/s PCIe" link_width="{width}"'
        return _element(f'pci busid="0000:{bus:02x}:00.0" class="{kind}" device="{device}" {link}', inside)

    def nic(index: int) -> list[str]:
        net = f'<net name="mlx5_{index}" dev="{index}" speed="400000" port="1" guid="0x{index + 1:x}" gdr="1"/>'
        return pci(0x19 + 0x10 * index, "0x020700", "0x1021", _element("nic", [net]))

    def switch(index: int) -> list[str]:
        own = fault if index == _BAD else None
        links = f'<nvlink target="0000:05:00.0" count="{16 if own == "missing-nvlinks" else 18}" tclass="0x068000"/>'
        gpu = _element(f'gpu dev="{index}" sm="90" rank="{index}" gdr="1"', [links])
        inside = pci(0x18 + 0x10 * index, "0x030200", "0x2330", gpu, 8 if own == "narrow-pcie" else 16)
        if own == "shared-pcie":
            inside += pci(0x17 + 0x10 * index, "0x060400", "0xc030", nic(index - 1) + nic(index))
        elif not (fault == "shared-pcie" and index == _BAD - 1):
            inside += nic(index)
        return pci(0x16 + 0x10 * index, "0x060400", "0xc030", inside)

    cpus = [
        _element(f'cpu numaid="{cpu}" arch="x86_64"', [line for index in range(4) for line in switch(4 * cpu + index)])
        for cpu in (0, 1)
    ]
    return "\n".join(_element('system version="1"', cpus[0] + cpus[1]))


def _element(opening: str, inside: list[str]) -> list[str]:
    return [f"<{opening}>", *(f"  {line}" for line in inside), f"</{opening.split()[0]}>"]


# An NCCL_DEBUG log of two nodes, and a profiler trace.


_PEER = "NET/IB : Got completion from peer 192.0.2.2<41022>"
_WARNINGS = {
    "small-shm": "Error while creating shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888)",
    "rdma-timeout": f"{_PEER} with error 12, opcode 0, len 0, vendor err 129",
    "acs": f"{_PEER} with error 4, opcode 0, len 0, vendor err 81",
    "bad-adapter": "Call to ibv_modify_qp failed with error No such device",
    "memlock": "Call to ibv_reg_mr failed with error Cannot allocate memory",
}


def _nccl_debug(fault: str | None) -> str:
    def prefix(rank: int) -> str:
        return f"node{rank // 8 + 1}:{4100 + rank}:{4200 + rank} [{rank % 8}]"

    stages = (_start, _connections) if fault not in _WARNINGS else (_start,)
    lines = [
        f"{prefix(rank)} NCCL INFO {text}" for stage in stages for rank in range(16) for text in stage(rank, fault)
    ]
    if fault in _WARNINGS:
        lines.append(f"{prefix(5)} transport.cc:210 NCCL WARN {_WARNINGS[fault]}")
    return "\n".join(lines)


def _start(rank: int, fault: str | None) -> list[str]:
    address = f"192.0.2.{rank // 8 + 1}<0>"
    lines = [f"Bootstrap: Using eth0:{address}", *(["NCCL version 2.27.3+cuda12.9"] if rank == 0 else [])]
    if fault == "sockets":
        lines += ["Failed to open libibverbs.so[.1]", f"NET/Socket : Using [0]ib0:{address}", "Using network Socket"]
    else:
        nics = " ".join(f"[{index}]mlx5_{index}:1/IB" for index in range(1 if fault == "one-nic" else 8))
        lines += ["NCCL_IB_HCA set to mlx5_0"] if fault == "one-nic" else []
        lines += [f"NET/IB : Using {nics} [RO]; OOB eth0:{address}", "Using network IB"]
    if fault == "no-gpudirect":
        lines.append(f"NET/IB : GPU Direct RDMA Disabled for HCA {rank % 8} 'mlx5_{rank % 8}'")
    if fault == "p2p-off":
        lines.append("NCCL_P2P_DISABLE set by environment to 1")
    comm = f"comm 0x{0x5500 + rank:x}00 rank {rank}"
    return [
        *lines,
        f"ncclCommInitRank {comm} nranks 16 cudaDev {rank % 8} busId {0x18 + 0x10 * (rank % 8):x}000 - Init START",
        f"{comm} nRanks 16 nNodes 2 localRanks 8 localRank {rank % 8} MNNVL 0",
    ]


def _connections(rank: int, fault: str | None) -> list[str]:
    gpu, following = rank % 8, (rank + 1) % 8
    inside = "SHM/direct/direct" if fault == "p2p-off" else "P2P/CUMEM"
    networks = {"sockets": "Socket/0", "no-gpudirect": f"IB/{gpu}", "one-nic": "IB/0/GDRDMA"}
    outside = "NET/" + networks.get(fault or "", f"IB/{gpu}/GDRDMA")
    return [
        f"Channel {following:02}/0 : {rank}[{gpu}] -> {rank - gpu + following}[{following}] via {inside}",
        f"Channel {gpu:02}/0 : {rank}[{gpu}] -> {(rank + 8) % 16}[{gpu}] [send] via {outside}",
        "Connected all rings",
    ]


def _trace(fault: str | None) -> str:
    """Two steps of data parallelism. Each of six layers' gradients is reduced as it is ready, or all at the end."""
    events: list[dict[str, Any]] = []

    def add(name: str, start: int, length: int, *, stream: int = 7, category: str = "kernel") -> int:
        events.append({"ph": "X", "cat": category, "name": name, "pid": 0, "tid": stream, "ts": start, "dur": length})
        return start + length

    now = 0
    for step in range(2):
        start = reduced = now
        for _ in range(6):
            now = add("forward_gemm", now, 2000)
        ready = []
        for _ in range(6):
            ready.append(now := add("backward_gemm", now, 4000))
        for time in ready:
            begin = max(reduced, now if fault else time)
            reduced = add("ncclDevKernel_AllReduce_Sum_bf16_RING_LL", begin, 3000, stream=20)
        now = add("optimizer_step", reduced, 1500)
        add(f"ProfilerStep#{step}", start, now - start, stream=1, category="user_annotation")
    facts = {"distributedInfo": {"backend": "nccl", "rank": 0, "world_size": 16}, "deviceProperties": [{"name": GPU}]}
    return json.dumps(facts)[:-1] + ',\n"traceEvents": [\n' + ",\n".join(map(json.dumps, events)) + "\n]}"


_WRITERS: dict[str, tuple[Callable[[str | None], str], tuple[str, ...]]] = {
    "nccl-tests": (
        _nccl_tests,
        ("sockets", "no-gpudirect", "one-nic", "p2p-off", "falling", "wrong-values", "crash", "hang", "no-mpi"),
    ),
    "nccl-tests-pairs": (_pairs, ("slow-node", "slow-pair")),
    "nccl-debug": (_nccl_debug, ("sockets", "no-gpudirect", "one-nic", "p2p-off", *_WARNINGS)),
    "topo-matrix": (_topo_matrix, ("missing-nvlinks", "far-nic")),
    "nvlink-status": (_nvlink_status, ("missing-nvlinks", "all-inactive")),
    "ibstat": (_ibstat, ("port-down", "slow-port", "no-subnet-manager")),
    "ibv-devinfo": (_ibv_devinfo, ("port-down", "small-mtu")),
    "perftest": (_perftest, ("slow-link", "crash")),
    "osu": (_osu, ("sockets", "wrong-values")),
    "nccl-topo-xml": (_topo_xml, ("missing-nvlinks", "narrow-pcie", "shared-pcie")),
    "torch-trace": (_trace, ("exposed",)),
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
