"""The emulated cluster beside links that the kernel shapes: `python tests/benchmarks/emulation_vs_kernel.py`.

Each GPU, NIC and switch of a topology becomes a network namespace, and each cable a veth pair with `tc tbf` on both
ends. Plain gloo then runs the same function as the emulator does. It needs Linux, root and iproute2. The namespaces
reach nothing else, and are deleted afterwards. It exits 1 if a pair of times differs by more than 10%.
"""

import contextlib
import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from datetime import timedelta
from functools import partial
from itertools import permutations
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from coursekit import fabric, runtime
from coursekit.runtime.rank import calm_scheduling

SIZE = 4_000_000
TRIALS = 5
TOLERANCE = 0.10
CLONE_NEWNET = 0x40000000


def all_reduce(members, rank):
    data, group = torch.zeros(SIZE // 4), dist.new_group(members)
    return lambda: dist.all_reduce(data, group=group) if rank in members else None


def ring(order, rank):
    """The six steps of a ring all-reduce, through the ranks in this order."""
    sent, received, place = torch.zeros(SIZE // 16), torch.zeros(SIZE // 16), order.index(rank)
    step = [dist.P2POp(dist.irecv, received, order[place - 1]), dist.P2POp(dist.isend, sent, order[(place + 1) % 4])]

    def laps():
        for _ in range(6):
            for handle in dist.batch_isend_irecv(step):
                handle.wait()

    return laps


def all_to_all(rank):
    sent, received = torch.zeros(4, SIZE // 16), torch.zeros(4, SIZE // 16)
    peers = [peer for peer in range(4) if peer != rank]
    batch = [dist.P2POp(dist.irecv, received[peer], peer) for peer in peers]
    batch += [dist.P2POp(dist.isend, sent[peer], peer) for peer in peers]
    return lambda: dist.batch_isend_irecv(batch)


def measure(rank, prepare):
    op = prepare(rank)
    return median([runtime.time_op(op, warmup=0, repeats=1) for _ in range(TRIALS + 1)][1:])


def experiments():
    nodes = fabric.domains(2, 2, scale_up=20e6, nic=5e6, nics_per_domain=1)
    straggling = nodes.with_slow_links(nodes.find_links("nic1", "switch"), 2)
    tree = partial(fabric.fat_tree, 4, bandwidth=5e6, radix=4, tiers=2, hosts_per_leaf=2)
    return {
        "Cliff: all-reduce of two ranks in one node": (nodes, partial(all_reduce, [0, 1])),
        "Cliff: the same across nodes": (nodes, partial(all_reduce, [0, 2])),
        "Straggler: all-reduce of four ranks, healthy": (nodes, partial(all_reduce, [0, 1, 2, 3])),
        "Straggler: one NIC at half speed": (straggling, partial(all_reduce, [0, 1, 2, 3])),
        "Ring order: 0, 1, 2, 3": (nodes, partial(ring, [0, 1, 2, 3])),
        "Ring order: 0, 2, 1, 3": (nodes, partial(ring, [0, 2, 1, 3])),
        "Oversubscription: all-to-all at 1:1": (tree(), all_to_all),
        "Oversubscription: all-to-all at 2:1": (tree(oversubscription=2), all_to_all),
    }


def command(text, *more):
    subprocess.run([*text.split(), *more], check=True)


@contextlib.contextmanager
def shaped(topology):
    """Yields each vertex's namespace. Link i leaves its vertex through the device `linki`."""
    prefix = f"coursekit-{uuid.uuid4().hex[:8]}"
    spaces = [f"{prefix}-{vertex}" for vertex in range(topology.vertices)]
    addresses = [f"192.0.2.{vertex + 1}" for vertex in range(topology.vertices)]
    ends = topology.link_ends.tolist()
    settings = "echo 1 > ip_forward; echo reno > tcp_congestion_control; echo 0 | tee conf/*/rp_filter > /dev/null"
    with contextlib.ExitStack() as cleanup:
        for space in spaces:
            command(f"ip netns add {space}")
            cleanup.callback(command, f"ip netns delete {space}")
            command(f"ip netns exec {space} sh -ec", f"cd /proc/sys/net/ipv4; {settings}; ip link set lo up")
        for link in range(0, topology.links, 2):
            near, far = (spaces[vertex] for vertex in ends[link])
            command(f"ip link add link{link} netns {near} type veth peer name link{link + 1} netns {far}")
        for link, (vertex, _) in enumerate(ends):
            space, rate = spaces[vertex], topology.bandwidth[link]
            command(f"ip -n {space} addr add {addresses[vertex]}/32 dev link{link}")
            command(f"ip -n {space} link set link{link} mtu 9000 up")
            bucket = f"rate {8 * rate:.0f}bit burst {max(rate * 0.002, 20_000):.0f} limit 8000000"
            command(f"tc -n {space} qdisc add dev link{link} root tbf {bucket}")
        pairs = permutations(range(topology.endpoints), 2)
        for link, target in sorted({(link, pair[1]) for pair in pairs for link in topology.route(*pair).tolist()}):
            vertex, onward = ends[link]
            command(
                f"ip -n {spaces[vertex]} route add {addresses[target]} via {addresses[onward]} dev link{link} onlink"
            )
        yield spaces


def shaped_rank(rank, topology, space, prepare, folder):
    with Path("/run/netns", space).open() as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns failed")
    os.environ["GLOO_SOCKET_IFNAME"] = f"link{topology.link_ends[:, 0].tolist().index(rank)}"
    torch.set_num_threads(1)
    calm_scheduling()
    store = dist.FileStore(f"{folder}/store", topology.endpoints)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4, timeout=timedelta(seconds=60))
    Path(folder, str(rank)).write_text(str(measure(rank, prepare)))
    dist.barrier()


def on_the_kernel(topology, prepare):
    with shaped(topology) as spaces, tempfile.TemporaryDirectory() as folder:
        process = partial(multiprocessing.get_context("fork").Process, target=shaped_rank, daemon=True)
        ranks = [process(args=(rank, topology, spaces[rank], prepare, folder)) for rank in range(4)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        if any(rank.exitcode for rank in ranks):
            sys.exit("a rank failed on the kernel-shaped links.")
        return float(Path(folder, "0").read_text())


def main():
    if sys.platform != "linux" or os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        sys.exit("this needs Linux, root, and the ip and tc commands of iproute2.")
    print("| Experiment | Kernel-shaped gloo, ms | Emulated, ms | Difference |\n|---|--:|--:|--:|")
    gaps = []
    for name, (topology, prepare) in experiments().items():
        kernel, emulated = on_the_kernel(topology, prepare), runtime.run(measure, prepare, emulate=topology)[0]
        gaps.append(emulated / kernel - 1)
        print(f"| {name} | {kernel * 1e3:,.0f} | {emulated * 1e3:,.0f} | {gaps[-1]:+.1%} |", flush=True)
    return int(max(map(abs, gaps)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
