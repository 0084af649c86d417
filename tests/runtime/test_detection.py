"""The runtime's choices and messages on stand-ins for the nodes that learners have, healthy and not."""

import mmap
import os
import tempfile
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from stand_ins import FULL_SHM, nccl_fails, nccl_warns, peer_to_peer_hangs, standing_in

from coursekit import runtime
from coursekit.provenance import Origin
from coursekit.runtime import detection, pool
from coursekit.runtime.config import make_config
from coursekit.runtime.doctor import examine
from coursekit.runtime.messages import encode
from coursekit.units import GiB, MiB


def findings():
    return {finding.topic: finding for finding in examine(thorough=False)}


@pytest.mark.parametrize(
    ("name", "ranks", "max_size", "description"),
    [
        ("2 x T4", 2, 512 * MiB, "2 × Tesla T4, torch 2.13.0, NCCL 2.29.7"),
        ("2 x RTX 4090", 2, GiB, "2 × NVIDIA GeForce RTX 4090, torch 2.13.0, NCCL 2.29.7"),
        ("4 x A100 PCIe", 4, 4 * GiB, "4 × NVIDIA A100 80GB PCIe, torch 2.13.0, NCCL 2.29.7"),
        ("8 x H100", 8, 4 * GiB, "8 × NVIDIA H100 80GB HBM3, torch 2.13.0, NCCL 2.29.7"),
        ("8 x MI300X", 8, 4 * GiB, "8 × AMD Instinct MI300X, torch 2.13.0+rocm7.1, RCCL 2.27.7"),
    ],
)
def test_a_healthy_node_is_used_whole_in_silence_and_its_trial_costs_no_second_start(
    name, ranks, max_size, description, capsys
):
    with standing_in(name) as started:
        machine = runtime.machine()
        assert (machine.origin, machine.ranks, machine.max_size) == (Origin.NCCL, ranks, max_size)
        assert (machine.description, machine.workaround, machine.fix) == (description, "", "")
        assert runtime.run(lambda rank: os.environ.get("NCCL_P2P_DISABLE")) == [None] * ranks
        assert {finding.level for finding in findings().values() if finding.topic.startswith(("GPU", "Ranks"))} == {
            "ok"
        }
    assert len(started) == 1
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_a_peer_to_peer_hang_is_waited_for_once_and_every_result_says_what_was_done(capsys):
    with standing_in("2 x RTX 4090", peer_to_peer_hangs) as started:
        results = runtime.run(peer_to_peer_hangs, env={"NCCL_ALGO": "Ring"})
        machine, ranks = runtime.machine(), findings()["Ranks"]
    assert [settings.get("NCCL_P2P_DISABLE") for settings in started] == [None, "1", "1"]
    assert started[-1]["NCCL_NET_DISABLE_INTRA"] == "1"
    assert results.origin is Origin.NCCL and results.label.endswith("peer-to-peer off")
    assert "did not finish within 6 s" in machine.workaround and "NCCL_P2P_DISABLE=1" in repr(machine)
    assert capsys.readouterr().err == f"coursekit: {machine.workaround} {machine.fix}\n"
    assert ranks.level == "warning" and "ACS" in ranks.fix


def test_a_node_that_is_slow_to_start_once_keeps_its_peer_to_peer(monkeypatch):
    attempt = detection.attempt

    def cold_then_warm(*arguments):
        monkeypatch.setattr(detection, "START_SECONDS", starts.pop())
        return attempt(*arguments)

    starts = [60, 0]
    monkeypatch.setattr(detection, "attempt", cold_then_warm)
    with standing_in("2 x T4") as started:
        assert (runtime.machine().origin, runtime.machine().workaround) == (Origin.NCCL, "")
    assert [settings.get("NCCL_P2P_DISABLE") for settings in started] == [None, None]


def test_values_spoilt_between_two_gpus_that_are_not_neighbours_fail_the_trial():
    def spoil(rank):
        exchange = dist.all_to_all_single

        def all_to_all_single(theirs, mine):
            exchange(theirs, mine)
            theirs[0, -1] *= rank != 2 or "NCCL_P2P_DISABLE" in os.environ

        dist.all_to_all_single = all_to_all_single

    with standing_in("4 x A100 PCIe", spoil):
        machine = runtime.machine()
    assert "rank 2 raised RuntimeError: wrong values arrived" in machine.workaround


def test_broken_nvls_does_not_cost_the_node_its_nvlink():
    def fabric_manager_fails(rank):
        if os.environ.get("NCCL_NVLS_ENABLE") != "0":
            nccl_fails("Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152", "unhandled cuda error")

    with standing_in("8 x H100", fabric_manager_fails) as started:
        machine = runtime.machine()
    assert machine.description.endswith("NVLS off") and "fabric manager" in machine.fix
    assert not any("NCCL_P2P_DISABLE" in settings for settings in started)


def test_a_node_on_which_nothing_works_uses_gloo_aloud(capsys, monkeypatch):
    with standing_in("2 x T4", lambda rank: nccl_fails("Cuda failure 999")) as started:
        assert runtime.run(lambda rank: rank).origin is Origin.GLOO
        said = capsys.readouterr().err
        assert len(started) == 2
        monkeypatch.setenv("COURSEKIT_BACKEND", "nccl")
        with pytest.raises(runtime.MachineError, match="NCCL failed a trial"):
            runtime.machine()
        monkeypatch.undo()
    assert all(text in said for text in ("using gloo", "Cuda failure 999", "with peer-to-peer off", "dmesg"))


@pytest.mark.parametrize("fault", [lambda rank: nccl_fails(FULL_SHM), lambda rank: os.abort()], ids=["said", "unsaid"])
def test_one_gpu_in_docker_names_its_shared_memory(fault, capsys):
    with standing_in("1 x T4", fault, shared_memory=64 * MiB) as started:
        machine, found = runtime.machine(), findings()
    assert machine.origin is Origin.GLOO and len(started) == 1
    for text in (repr(machine), capsys.readouterr().err, *(" ".join(found[topic]) for topic in ("/dev/shm", "Ranks"))):
        assert all(word in text for word in ("/dev/shm", "--shm-size=1g", "medium: Memory"))
    assert "can need 66 MiB. NCCL cannot share the GPU" in found["/dev/shm"].text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda rank: nccl_fails(FULL_SHM), "--shm-size=1g"),
        (lambda rank: (nccl_warns(FULL_SHM), time.sleep(600)), "--shm-size=1g"),
        (lambda rank: os.abort(), "killed by SIGABRT"),
        (lambda rank: time.sleep(600), "did not finish within 2 s"),
        (
            lambda rank: nccl_fails("no algorithm/protocol available. NCCL_ALGO was set to NVLS.", "invalid usage"),
            "that was forced",
        ),
    ],
)
def test_an_experiment_that_cannot_run_says_why_and_the_lab_goes_on(fault, cause, capsys):
    with standing_in("2 x T4"):
        with runtime.experiment("sockets only"):
            runtime.run(fault, timeout=2)
            pytest.fail("the block went on")
        assert runtime.run(lambda rank: rank) == [0, 1]
    said = " ".join(capsys.readouterr().out.split())
    assert said.startswith('○ Skipped: this machine cannot run "sockets only"') and cause in said
    assert len(said) < 500


@pytest.mark.parametrize(
    "slip",
    [
        lambda rank: 1 / 0,
        lambda rank: nccl_fails("Message truncated : received 8 bytes instead of 4", "invalid usage"),
        lambda rank: nccl_fails("Cuda failure 'device-side assert triggered'", "unhandled cuda error"),
    ],
)
def test_a_slip_in_the_code_is_not_put_down_to_the_machine(slip):
    with standing_in("2 x T4"), pytest.raises(runtime.RankError) as caught, runtime.experiment("anything"):
        runtime.run(slip)
    assert not isinstance(caught.value, runtime.MachineError)


def test_only_a_forced_experiment_may_be_skipped_when_a_node_is_being_proved(monkeypatch, capsys):
    monkeypatch.setenv("COURSEKIT_STRICT_CHECKS", "1")
    with runtime.experiment("trees", forced=True):
        raise runtime.MachineError("no trees")
    assert "no trees" in capsys.readouterr().out
    with pytest.raises(runtime.MachineError), runtime.experiment("default"):
        raise runtime.MachineError("wrong sums")


def test_an_experiment_says_when_there_are_too_few_ranks(capsys):
    with standing_in("2 x T4"):
        assert runtime.machine().has_ranks(2) and not capsys.readouterr().out
        assert not runtime.machine().has_ranks(4)
    assert "needs 4 ranks, and this machine has 2" in capsys.readouterr().out


def test_a_slow_start_is_told_from_a_first_transfer_that_hangs(monkeypatch):
    config = make_config(Origin.GLOO, 2, inherited=os.environ, env={"TRIAL": 1})
    with pytest.raises(runtime.MachineError, match="could not start: they had not connected after 0 s"):
        pool.pool().call(config, print, timeout=60, start_timeout=0)
    # Ranks that are never told to make their first call seem to hang in it.
    monkeypatch.setattr(pool, "FIRST_CALL_SECONDS", 0.2)
    monkeypatch.setattr("coursekit.runtime.group.encode", lambda sent: b"" if sent is None else encode(sent))
    with pytest.raises(runtime.MachineError, match=r"their first all-reduce had not finished after 0\.2 s"):
        pool.pool().call(config, print, timeout=0.1)
    monkeypatch.undo()
    assert detection.attempt(pool.pool(), config, dict(os.environ)) is None


def test_ranks_that_are_ended_leave_nothing_of_nccls_in_shared_memory():
    def hold_a_segment(rank):
        descriptor, name = tempfile.mkstemp(prefix="nccl-", dir="/dev/shm")
        os.ftruncate(descriptor, 4096)
        dist.segment = mmap.mmap(descriptor, 4096)
        return Path(name)

    with tempfile.NamedTemporaryFile(prefix="nccl-", dir="/dev/shm") as anothers:
        with standing_in("2 x T4"):
            segments = list(runtime.run(hold_a_segment))
            assert all(map(Path.exists, segments))
        assert not any(map(Path.exists, segments)) and Path(anothers.name).exists()


@pytest.mark.parametrize("variable", ["RCCL_MSCCL_ENABLE", "HSA_NO_SCRATCH_RECLAIM", "ROCR_VISIBLE_DEVICES"])
def test_amds_variables_need_new_ranks(variable):
    plans = {make_config(Origin.NCCL, 2, (0, 1), inherited={variable: value}) for value in "01"}
    assert len(plans) == 2
