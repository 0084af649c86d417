import json
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from coursekit import collectives
from coursekit.runtime import hardware

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def rows(table):
    return [line for line in table.splitlines() if line and not line.startswith("#")]


@pytest.fixture
def two_nodes():
    """Two network namespaces joined by a cable, and by nothing else."""
    names = [f"coursekit-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for node, name in enumerate(names, 1):
        steps = (f"addr add 192.0.2.{node}/24 dev cable", "link set cable up", "link set lo up")
        commands += [f"-n {name} {step}" for step in steps]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.mark.slow
@pytest.mark.root
def test_it_runs_unchanged_under_torchrun_on_two_nodes(two_nodes, on_gloo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["bench", "all", "-b", "1M", "-e", "1M", "-n", "2", "--json", "out.json"]
    entries = [["-m", "coursekit"], ["--no-python", str(Path(sys.executable).with_name("coursekit"))]]
    nodes = [
        subprocess.Popen(
            [
                *("ip", "netns", "exec", name, *TORCHRUN, "--nnodes=2", f"--node-rank={node}"),
                *(f"--nproc-per-node={2 - node}", "--master-addr=192.0.2.1", *entries[node], *arguments),
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node, name in enumerate(two_nodes)
    ]
    try:
        (table, errors), (silence, _) = (node.communicate(timeout=400) for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0], errors
    assert rows(silence) == []
    assert len(rows(table)) == table.count("Out of bounds values : 0 OK") == table.count("# Machine: 2 nodes") == 9
    assert {sweep.ranks for sweep in collectives.sweeps_from_json(Path("out.json").read_text())} == {3}
    (cable,) = json.loads(subprocess.check_output(["ip", "-n", two_nodes[1], "-j", "-s", "link", "show", "cable"]))
    assert cable["stats64"]["rx"]["bytes"] > 9 * 2**20


def test_a_node_that_reaches_the_rendezvous_through_loopback_still_offers_its_network(monkeypatch):
    addresses = {"lo": "127.0.0.1", "eth1": "192.0.2.1"}
    bound = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: bound)
    monkeypatch.setattr(hardware, "own_address", {"192.0.2.2": "192.0.2.1"}.get)
    assert hardware.interface_towards(["127.0.0.1", "192.0.2.2"], "127.0.0.1") == "eth1"
    assert hardware.interface_towards(["127.0.0.1", "127.0.0.1"], "127.0.0.1") == "lo"
