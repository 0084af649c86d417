"""`coursekit doctor --deep`: every path through the runtime, tried on this machine's own backend."""

import ipaddress
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from coursekit import fabric
from coursekit.collectives import COLLECTIVES
from coursekit.runtime import rank as inside
from coursekit.runtime.backend import Machine
from coursekit.runtime.benchmark.timing import sweep
from coursekit.runtime.errors import RankError, RanksStuck, RunError
from coursekit.runtime.output import wait_until
from coursekit.runtime.pool import shutdown
from coursekit.runtime.runner import run
from coursekit.runtime.slurm.job import job_state, read_slurm_options
from coursekit.units import KiB, MiB, format_time

E = TypeVar("E", bound=RunError)
_BUSY_CALLER = """
import os, time
from coursekit import runtime
def stay(rank):
    if rank == 0:
        folder = os.path.dirname(os.environ["NCCL_DEBUG_FILE"])
        print(os.environ.get("SLURM_JOB_ID", "none"), os.getppid(), os.getpid(), folder)
    time.sleep(600)
runtime.run(stay, timeout=600)
"""
_ENDING_SECONDS = 30
_RATE, _SIZE = 10e6, 2_000_000


def _add_ranks(rank: int) -> int:
    inside.check_group(rank)
    return os.getpid()


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _error_from(kind: type[E], function: Callable[[int], Any], **options: Any) -> E:
    try:
        run(function, **options)
    except kind as error:
        run(_add_ranks)  # the next call must work
        return error
    raise AssertionError(f"the run ended normally, and should have raised {kind.__name__}")


def _results(machine: Machine) -> str:
    def step(rank: int) -> Any:
        import torch

        return {"half": [torch.full([2], rank, dtype=inside.half_dtype(), device=inside.device())]}

    for ranks in sorted({1, machine.ranks}):
        tensors = [result["half"][0] for result in run(step, ranks=ranks)]
        _expect([tensor.tolist() for tensor in tensors] == [[rank] * 2 for rank in range(ranks)], f"got {tensors}")
        _expect(all(tensor.device.type == "cpu" for tensor in tensors), "tensors came back on a GPU")
    return f"{tensors[0].dtype} tensors come back from one rank and from all"


def _collectives(machine: Machine) -> str:
    for collective in COLLECTIVES:
        sweep(collective, [4 * KiB, MiB], rounds=1, repeats=1)
    return f"all {len(COLLECTIVES)} give the right values"


def _timing(machine: Machine) -> str:
    timed = sweep("all_reduce", [KiB, machine.max_size], rounds=3)
    _expect(machine.ranks == 1 or timed.times[1] > timed.times[0], "a large all-reduce was no slower than a tiny one")
    return (
        f"all_reduce takes {format_time(timed.times[0])} at 1 KiB and {format_time(timed.times[1])} at the largest size"
    )


def _subgroups(machine: Machine) -> str:
    def step(rank: int) -> float:
        import torch
        import torch.distributed as dist

        first_half = list(range(max(1, dist.get_world_size() // 2)))
        group, value = dist.new_group(first_half), torch.ones(1, device=inside.device())
        if rank in first_half:
            dist.all_reduce(value, group=group)
        return float(value.item())

    _expect(run(step)[0] == max(1, machine.ranks // 2), "a sub-group's all-reduce was wrong")
    return "an all-reduce on half of the ranks is right"


def _settings(machine: Machine) -> str:
    results = run(
        lambda rank: os.environ.get("NCCL_DEBUG_SUBSYS"), env={"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
    )
    _expect(set(results) == {"INIT"}, "a setting did not reach every rank")
    _expect(not machine.on_gpu or all("NCCL INFO" in log for log in results.nccl_log), "NCCL's log is missing")
    return "NCCL_* settings reach every rank" + (", and NCCL's log comes back" if machine.on_gpu else "")


def _privacy(machine: Machine) -> str:
    import psutil

    listening = {
        connection.laddr.ip
        for pid in run(_add_ranks)
        for connection in psutil.Process(pid).net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }
    exposed = sorted(address for address in listening if not ipaddress.ip_address(address).is_loopback)
    _expect(not exposed, f"a rank listens on {', '.join(exposed)}")
    return "the ranks listen on loopback only"


def _emulation(machine: Machine) -> str:
    nodes = fabric.domains(2, 1, scale_up=_RATE, nic=_RATE)
    timeline = run(inside.check_group, emulate=nodes).timeline
    _expect(timeline and timeline.bytes_sent.tolist() == [8, 8], f"an all-reduce's bytes were miscounted: {timeline}")
    seconds, expected = sweep("all_reduce", [_SIZE], emulate=nodes).times[0], _SIZE / _RATE
    taken = format_time(seconds)
    _expect(math.isclose(seconds, expected, rel_tol=0.1), f"an all-reduce took {taken}, not {format_time(expected)}")
    return f"an all-reduce of 2 MB over a 10 MB/s link takes {taken} (emulated), and its bytes are counted"


def _rules(machine: Machine) -> str:
    def both_send_first(rank: int) -> None:
        import torch
        import torch.distributed as dist

        dist.send(torch.ones(1), 1 - rank)
        dist.recv(torch.ones(1), 1 - rank)

    error = _error_from(RankError, both_send_first, emulate=fabric.switched_node(2, bandwidth=_RATE))
    _expect(error.error_type == "NcclRuleError", f"the wrong failure was reported: {error}")
    return "an exchange that could deadlock on NCCL is refused on the emulated cluster"


def _exception(machine: Machine) -> str:
    last = machine.ranks - 1
    error = _error_from(RankError, lambda rank: 1 / 0 if rank == last else _add_ranks(rank))
    _expect((error.rank, error.error_type) == (last, "ZeroDivisionError"), f"the wrong failure was reported: {error}")
    return "the rank that raised is named, and the next call works"


def _deadlock(machine: Machine) -> str:
    error = _error_from(RanksStuck, lambda rank: _add_ranks(rank) if rank else time.sleep(600), timeout=2)
    _expect(len(error.stuck) == machine.ranks and "had got to" in str(error), f"the report is incomplete: {error}")
    return "it ends at the deadline with each rank's line, and the next call works"


def _killed_rank(machine: Machine) -> str:
    before = run(_add_ranks)
    error = _error_from(RunError, lambda rank: _add_ranks(rank) if rank else os.kill(os.getpid(), signal.SIGKILL))
    _expect(error.rank == 0 and "SIGKILL" in str(error), f"the wrong failure was reported: {error}")
    if read_slurm_options(os.environ):  # these processes are on other nodes
        return "it is named, and the next call works"
    _expect_gone(list(before))
    return "it is named, the others are ended, and the next call works"


def _lost_caller(number: signal.Signals) -> str:
    shutdown()  # frees the GPUs for the other caller
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)])
    }
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    program = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){_BUSY_CALLER}"
    with subprocess.Popen(
        [sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as caller:
        try:
            line = caller.stdout.readline() if caller.stdout else ""
            _expect(line, "a script could not start its ranks")
            job, server, rank, folder = line.removeprefix("[rank 0] ").rstrip("\n").split(" ", 3)
            caller.send_signal(number)
            if read_slurm_options(os.environ):
                _expect(
                    wait_until(lambda: job_state(job).over, _ENDING_SECONDS, 1), f"Slurm job {job} was left running"
                )
                return "its Slurm job is cancelled"
            _expect_gone([int(server), int(rank)])
            _expect(not Path(folder).parent.exists(), f"{folder} was left behind")
        finally:
            caller.kill()
    return "no process or temporary folder is left"


def _expect_gone(pids: list[int]) -> None:
    import psutil

    def running(pid: int) -> bool:
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(running, pids)), _ENDING_SECONDS, 0.05)
    _expect(not (left := list(filter(running, pids))), f"processes {left} were left behind")


CHECKS: dict[str, Callable[[Machine], str]] = {
    "Results": _results,
    "Collectives": _collectives,
    "Timing": _timing,
    "Sub-groups": _subgroups,
    "Settings": _settings,
    "Privacy": _privacy,
    "Emulation": _emulation,
    "NCCL's rules": _rules,
    "Exception": _exception,
    "Deadlock": _deadlock,
    "Killed rank": _killed_rank,
    "Interrupt": lambda _: _lost_caller(signal.SIGINT),
    "Killed caller": lambda _: _lost_caller(signal.SIGKILL),
}
