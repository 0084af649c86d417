"""Synthetic tables of nccl-tests, perftest and OSU."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from coursekit.collectives import bus_factor, message_time, predict_times
from coursekit.diagnosis.nics import GBPS
from coursekit.units import GB, MB

SYSTEM, GPU = "h100-sxm", "NVIDIA H100 80GB HBM3"
_SIZES = 8.0 * 8 ** np.arange(11)
# The bus bandwidth to which each fault holds a run: invented, but of the usual order.
_CEILINGS = {"sockets": 3 * GB, "no-gpudirect": 65 * GB, "one-nic": 47 * GB, "p2p-off": 18 * GB}


def nccl_tests(fault: str | None) -> str:
    if fault == "no-mpi":
        first, second = (_run([host], None).split("\n") for host in ("node1", "node2"))
        return "\n".join(line for pair in zip(first, second, strict=True) for line in pair)
    return _run(["node1"] if fault == "p2p-off" else ["node1", "node2", "node3", "node4"], fault)


def pairs(fault: str | None) -> str:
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


def perftest(fault: str | None) -> str:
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


def osu(fault: str | None) -> str:
    latency, bandwidth = (4e-6, 2 * GB) if fault == "sockets" else (3e-7, 390 * GBPS)
    lines = ["# OSU MPI Bandwidth Test v7.4", "# Datatype: MPI_CHAR.", "# Size      Bandwidth (MB/s)        Validation"]
    for size in (4**power for power in range(12)):
        rate = size / float(message_time(size, latency=latency, bandwidth=bandwidth)) / MB
        lines.append(f"{size:<10}{rate:18.2f}{'Fail' if fault == 'wrong-values' and size > MB else 'Pass':>18}")
    return "\n".join(lines)
