"""Warm ranks must behave like new ones, and few of them may be kept."""

import importlib
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from processes import all_gone

from coursekit import runtime
from coursekit.provenance import Origin
from coursekit.runtime import pool
from coursekit.runtime.config import make_config


def pids(ranks=2, **options):
    return list(runtime.run(lambda rank: os.getpid(), ranks=ranks, **options))


def exchange(rank, value):
    sent = torch.tensor([value], device=runtime.device())
    received = torch.zeros_like(sent)
    batch = [dist.P2POp(dist.irecv, received, 1 - rank), dist.P2POp(dist.isend, sent, 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    dist.all_reduce(received)
    return received.item()


def test_alternating_rank_counts_reuse_their_groups():
    first = pids(1), pids(2)
    assert runtime.run(exchange, 4, ranks=2) == [8, 8]
    assert (pids(1), pids(2)) == first


def test_uneven_but_matched_messages_keep_the_group(on_gloo):
    def step(rank):
        if rank < 2:
            (dist.recv if rank else dist.send)(torch.zeros(1), 1 - rank)

    before = pids(3)
    runtime.run(step, ranks=3)
    assert pids(3) == before


def test_only_a_few_groups_are_kept(on_gloo):
    oldest = pids(1, env={"GROUP": 0})
    newer = [pid for group in range(1, 5) for pid in pids(1, env={"GROUP": group})]
    assert all_gone(oldest)
    assert sorted(child.pid for child in psutil.Process(newer[0]).parent().children()) == sorted(newer)


def test_idle_groups_are_stopped(monkeypatch, wait_until):
    before = pids()
    pool.pool()._idle_timer.cancel()
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.3)
    pool.pool()._on_idle_timer()
    wait_until(lambda: all_gone(before) and not pool.pool()._idle_timer)


@pytest.mark.parametrize(
    "leave_behind",
    [
        lambda rank: dist.isend(torch.tensor([99]), 1 - rank) and None,
        lambda rank: dist.irecv(torch.tensor([99]), 1 - rank) and None,
        lambda rank: rank and dist.all_reduce(torch.tensor([99]), async_op=True) and None,
    ],
    ids=["send", "receive", "collective"],
)
def test_an_unmatched_operation_does_not_reach_the_next_call(leave_behind, on_gloo):
    before = pids()
    runtime.run(leave_behind, ranks=2)
    assert runtime.run(exchange, 1, ranks=2) == [2, 2]
    assert pids() != before


@pytest.mark.parametrize("regroup", [dist.destroy_process_group, dist.new_group])
def test_a_changed_process_group_is_replaced(regroup):
    before = pids()
    runtime.run(lambda rank: regroup() and None, ranks=2)
    assert runtime.run(exchange, 1, ranks=2) == [2, 2]
    assert pids() != before


def test_torchs_global_switches_are_reset():
    def meddle(rank):
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        os.environ["LEFT_BEHIND"] = "1"

    def look(rank):
        return torch.is_grad_enabled(), torch.ones(1).dtype, torch.ones(1).device.type, "LEFT_BEHIND" in os.environ

    runtime.run(meddle, ranks=1)
    assert runtime.run(look, ranks=1) == [(True, torch.float32, "cpu", False)]


def test_ranks_follow_the_callers_folder_and_environment(tmp_path, monkeypatch):
    pids(1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAB_SEED", "7")
    assert runtime.run(lambda rank: (Path.cwd(), os.environ["LAB_SEED"]), ranks=1) == [(tmp_path.resolve(), "7")]
    before = pids(1)
    monkeypatch.setenv("NCCL_MIN_NCHANNELS", "2")  # NCCL reads it once, so this needs new processes
    assert pids(1) != before


def test_an_edited_or_replaced_helper_module_is_read_again(tmp_path, monkeypatch):
    def read(rank):
        return importlib.import_module("lab_helper").VALUE

    for folder, value in (("a", 1), ("a", 2), ("b", 3)):
        (tmp_path / folder).mkdir(exist_ok=True)
        helper = tmp_path / folder / "lab_helper.py"
        helper.write_text(f"VALUE = {value}\n")
        if str(helper.parent) not in sys.path:
            monkeypatch.syspath_prepend(helper.parent)
        assert runtime.run(read, ranks=1) == [value]
    assert pids(1) == pids(1)


def test_a_module_that_ranks_could_not_import_is_sent_whole(tmp_path, monkeypatch):
    (tmp_path / "hidden_helper.py").write_text("BASE = 40\ndef step(rank):\n    return BASE + rank\n")
    with monkeypatch.context() as briefly:
        briefly.syspath_prepend(tmp_path)
        helper = importlib.import_module("hidden_helper")
    try:
        assert runtime.run(helper.step, ranks=2) == [40, 41]
        assert runtime.run(lambda rank: helper.step(2), ranks=1) == [42]
    finally:
        del sys.modules["hidden_helper"]


def test_a_rank_killed_while_idle_is_replaced(wait_until):
    before = pids()
    os.kill(before[1], signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(before[1]))
    assert runtime.run(exchange, 1, ranks=2) == [2, 2]
    assert all_gone(before)


def server_of(ranks):
    return psutil.Process(ranks[0]).ppid(), pool.pool()._launcher.root


@pytest.mark.slow
def test_a_server_is_replaced_for_a_setting_and_after_its_death_and_shutdown_leaves_nothing(wait_until):
    def threads(count):
        return runtime.run(lambda rank: torch.get_num_threads(), ranks=1, env={"OMP_NUM_THREADS": count})[0]

    pids()
    assert threads(2) == min(2, psutil.cpu_count())  # torch reads it on import
    ranks = pids(env={"OMP_NUM_THREADS": 2})
    server, folder = server_of(ranks)
    os.kill(server, signal.SIGKILL)
    wait_until(lambda: all_gone([server, *ranks]))
    assert not folder.exists()

    assert runtime.run(exchange, 1, ranks=2, env={"OMP_NUM_THREADS": 2}) == [2, 2]
    ranks = pids(env={"OMP_NUM_THREADS": 2})
    server, folder = server_of(ranks)
    runtime.shutdown()
    runtime.shutdown()
    assert all_gone([server, *ranks])
    assert not folder.exists()
    assert threads(1) == 1


@pytest.mark.slow
def test_ddp_trains_and_its_imports_are_shared_with_later_groups(on_gloo):
    def train(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.tensor([[float(rank)]])).sum().backward()
        optimiser.step()
        return model.module.weight.grad.item()

    if torch.version.cuda or torch.version.hip:
        runtime.shutdown()  # nothing is shared while a GPU group is kept
    assert runtime.run(train, ranks=2, timeout=300) == [0.5, 0.5]
    assert all(runtime.run(lambda rank: "torch._dynamo" in sys.modules, ranks=2, env={"ANOTHER": "group"}))


@pytest.mark.parametrize("built_for_gpus", [False, True])
def test_gpu_ranks_get_a_server_that_holds_only_torch(built_for_gpus, monkeypatch):
    config, own = make_config(Origin.NCCL, 2, (0, 1), inherited={}), pool.Pool()
    own._launcher = SimpleNamespace(
        running=True, settings=config.import_settings, preloaded={"torch._dynamo"}, built_for_gpus=built_for_gpus
    )
    monkeypatch.setattr(own, "_replace_launcher", lambda settings: "new")
    assert (own._launcher_for(config) == "new") == built_for_gpus
    assert own._launcher_for(make_config(Origin.GLOO, 2, inherited={})) is own._launcher
