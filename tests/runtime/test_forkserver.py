"""The runtime as other programs meet it: scripts, signals, sockets and neighbours."""

import ipaddress
import os
import signal
import subprocess
import sys

import psutil
import pytest
from processes import all_gone

from coursekit import runtime

UNGUARDED = """
    import pathlib, sys, time
    from coursekit import runtime
    print("top level")
    def step(rank):
        return 10 // rank
    def meet(rank):
        import torch, torch.distributed as dist
        pathlib.Path("ready-{user}").touch()
        while not pathlib.Path("go-{user}").exists():
            time.sleep(0.05)
        total = torch.tensor([{user}])
        dist.all_reduce(total)
        return total.item()
    print(list(runtime.run(meet, ranks=2, timeout=400)), "torch" in sys.modules)
    runtime.run(step, ranks=1)
"""
BUSY = """
    import os, signal, time
    from coursekit import runtime
    signal.signal(signal.SIGINT, signal.default_int_handler)
    def step(rank):
        import torch.distributed as dist
        if rank == 0:
            print("running")
            dist.barrier()
        sum(range(10**15))  # never lets go of the interpreter lock
    try:
        runtime.run(step, ranks=2, timeout=600)
    except KeyboardInterrupt:
        print(list(runtime.run(lambda rank: rank, ranks=2)), flush=True)
    if child := os.fork():  # it holds the caller's sockets open
        print(child, flush=True)
        runtime.run(step, ranks=2, timeout=600)
    time.sleep(600)
"""


def leftovers(folder):
    return [path.name for path in folder.iterdir() if path.name.startswith("coursekit")]


def test_importing_the_runtime_needs_no_torch():
    program = "import sys, coursekit.runtime; print({'torch', 'cloudpickle', 'psutil', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_ranks_listen_on_loopback_only_and_on_no_fixed_port(monkeypatch):
    def listening(env):
        ranks = [psutil.Process(pid) for pid in runtime.run(lambda rank: os.getpid(), ranks=2, env=env)]
        sockets = [found for process in [*ranks, ranks[0].parent()] for found in process.net_connections("inet")]
        assert all(ipaddress.ip_address(found.laddr.ip).is_loopback for found in sockets)
        return {found.laddr.port for found in sockets if found.status == psutil.CONN_LISTEN}

    # A cluster's login profile often sets these.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    first, second = listening(None), listening({"ANOTHER": "group"})
    assert first
    assert not first & second


def family_of(process):
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


@pytest.mark.slow
def test_users_with_no_main_guard_do_not_collide(on_gloo, start_script, private_tmp, tmp_path, wait_until):
    (tmp_path / "sympy.py").write_text("raise SystemExit('a file in the working folder was imported')")
    users = {how: start_script(UNGUARDED.format(user=user), how) for user, how in enumerate(["file", "-c", "stdin"])}
    wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == len(users), 400)
    for user, (how, process) in enumerate(users.items()):  # each ends while the later ones still have ranks
        family = family_of(process)
        (tmp_path / f"go-{user}").touch()
        output, errors = process.communicate(timeout=300)
        assert (process.returncode, output) == (1, f"top level\n{[2 * user] * 2} False\n")
        assert errors.startswith("Traceback") and "rank 0 raised ZeroDivisionError" in errors
        assert "line 6, in step" in errors
        assert how == "stdin" or "return 10 // rank" in errors
        assert all_gone(family)
    assert not leftovers(private_tmp)


@pytest.mark.slow
def test_an_interrupted_caller_goes_on_and_a_killed_one_with_a_forked_child_leaves_nothing(
    start_script, private_tmp, wait_until
):
    process = start_script(BUSY)
    assert process.stdout.readline() == "[rank 0] running\n"
    server, *ranks = family_of(process)
    assert len(ranks) == 2
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "[0, 1]\n"
    assert process.stderr.readline().startswith("Interrupted. Rank 0 had got to")
    assert all_gone(ranks)

    child = int(process.stdout.readline())
    try:
        assert process.stdout.readline() == "[rank 0] running\n"
        ranks = [rank.pid for rank in psutil.Process(server).children()]
        assert len(ranks) == 2 and leftovers(private_tmp)
        process.kill()
        wait_until(lambda: all_gone([server, *ranks]))
    finally:
        os.kill(child, signal.SIGKILL)
    assert not leftovers(private_tmp)


@pytest.mark.slow
def test_a_caller_killed_while_torch_loads_leaves_nothing(start_script, private_tmp, wait_until):
    process = start_script(BUSY)
    wait_until(psutil.Process(process.pid).children)
    family = [child.pid for child in psutil.Process(process.pid).children()]
    process.kill()
    wait_until(lambda: all_gone(family))
    assert not leftovers(private_tmp)
