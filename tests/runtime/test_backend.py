"""The choice of backend, on machines that exist only as probe results."""

import socket
from dataclasses import FrozenInstanceError
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coursekit import runtime
from coursekit.errors import InputError
from coursekit.provenance import Origin
from coursekit.runtime import detection, hardware
from coursekit.runtime.backend import Preferences, Trial, allocate, choose, read_preferences
from coursekit.runtime.benchmark.ranks import Offer, agree
from coursekit.runtime.config import make_config
from coursekit.runtime.hardware import Advice, GpuFacts, TorchFacts
from coursekit.units import GiB, MiB


def with_gpus(count, name="NVIDIA H100", free=78 * GiB, broken=(), first=0):
    indices = range(first, first + count)
    gpus = tuple(GpuFacts(index, name, (9, 0), free, "no kernel image" * (index in broken)) for index in indices)
    return TorchFacts("2.13.0", "13.0", "2.29.7", gpus=gpus)


def chosen(torch, backend="auto", ranks=None, cores=8, failure=""):
    trial, none = Trial(Advice(failure) if failure else None), Advice("there is none")
    preferences = Preferences(backend, ranks)
    return choose(
        preferences, torch, cores=cores, cpu="a CPU", why_no_gpu=lambda: none, try_nccl=lambda allocation: trial
    )


def test_a_sweep_that_falls_back_to_the_cpu_keeps_to_the_cpus_sizes(monkeypatch):
    monkeypatch.setattr(detection, "machine", lambda: chosen(with_gpus(1, free=GiB), ranks=1))
    sweep = runtime.sweep("broadcast", ranks=2, rounds=1, repeats=1)
    assert (sweep.origin, sweep.sizes[-1]) == (Origin.GLOO, 16 * MiB)


def test_a_node_uses_every_gpu_and_gigabyte_buffers():
    machine = chosen(with_gpus(8))
    assert (machine.origin, machine.ranks, machine.max_size, machine.fallback) == (Origin.NCCL, 8, 4 * GiB, "")
    assert machine.description == "8 × NVIDIA H100, torch 2.13.0, NCCL 2.29.7"
    assert machine.pick(cpu=1, gpu=2) == 2
    assert [allocate(machine, ranks).gpus for ranks in (1, 3, None)] == [(0,), (0, 1, 2), tuple(range(8))]


def test_small_gpus_get_smaller_buffers():
    assert chosen(with_gpus(2, "Tesla T4", 14 * GiB)).max_size == 512 * MiB


def test_a_gpu_that_cannot_run_kernels_is_left_out():
    assert allocate(chosen(with_gpus(3, broken=[0])), None).gpus == (1, 2)


def test_one_gpu_is_shared_by_two_ranks():
    machine = chosen(with_gpus(1))
    assert (machine.origin, machine.ranks, machine.max_size) == (Origin.NCCL_SHARED_GPU, 2, 64 * MiB)
    assert "say nothing about a link" in repr(machine)
    assert allocate(machine, 2)[:3] == (Origin.NCCL_SHARED_GPU, 2, (0, 0))
    assert allocate(machine, 1)[:3] == (Origin.NCCL, 1, (0,))
    assert chosen(with_gpus(1), ranks=1).origin is Origin.NCCL


def test_more_than_two_ranks_share_a_gpu_only_where_nccl_is_required():
    assert chosen(with_gpus(1), ranks=4).origin is Origin.GLOO
    machine = chosen(with_gpus(1), "nccl", ranks=4)
    assert [allocate(machine, ranks).gpus for ranks in (None, 3, 1)] == [(0, 0, 0, 0), (0, 0, 0), (0,)]
    assert allocate(machine, 3).origin is machine.origin is Origin.NCCL_SHARED_GPU


@pytest.mark.parametrize(
    ("torch", "options", "reason"),
    [
        (with_gpus(0), {}, "there is none"),
        (with_gpus(1), {"failure": "it hung"}, "could not share the one GPU: it hung"),
        (with_gpus(8), {"failure": "it hung"}, "NCCL failed a trial on the GPUs: it hung"),
        (with_gpus(2), {"ranks": 4}, "4 NCCL ranks need 4 GPUs, and there are 2"),
    ],
)
def test_a_fall_back_says_why_and_is_an_error_where_nccl_is_required(torch, options, reason):
    machine = chosen(torch, **options)
    assert (machine.origin, machine.on_gpu, machine.max_size) == (Origin.GLOO, False, 16 * MiB)
    assert machine.fallback in repr(machine)
    with pytest.raises(runtime.RunError, match=reason) as caught:
        chosen(torch, "nccl", **options)
    assert machine.fallback in str(caught.value)


def test_a_run_with_more_ranks_than_gpus_goes_to_the_cpu_unless_nccl_is_required():
    allocation = allocate(chosen(with_gpus(2)), 3)
    assert allocation[:4] == (Origin.GLOO, 3, (), "a CPU, torch 2.13.0")
    assert "need 3 GPUs" in allocation.fallback
    with pytest.raises(InputError, match="need 3 GPUs"):
        allocate(chosen(with_gpus(2), "nccl"), 3)


def test_cpu_ranks_follow_the_cores():
    assert [chosen(with_gpus(8), "gloo", cores=cores).ranks for cores in (1, 2, 3, 64)] == [2, 2, 3, 4]
    assert chosen(with_gpus(0), ranks=8).ranks == 8


@given(free=st.integers(0, 400 * GiB), factor=st.integers(2, 100))
def test_sizes_rise_to_the_largest(free, factor):
    machine = chosen(with_gpus(2, free=free))
    sizes = machine.sizes(factor)
    assert sizes[-1] == machine.max_size <= max(MiB, free / 16)
    assert 256 <= sizes[0] < 256 * factor
    assert all(small % 16 == 0 and factor <= large / small < 1.1 * factor for small, large in pairwise(sizes))


def test_variables_are_read_leniently_and_refused_by_name():
    assert read_preferences({"COURSEKIT_BACKEND": " NCCL", "COURSEKIT_RANKS": "4 "}) == ("nccl", 4)
    assert read_preferences({"COURSEKIT_BACKEND": "", "COURSEKIT_RANKS": ""}) == ("auto", None)
    for name, value in [("COURSEKIT_BACKEND", "mpi"), *(("COURSEKIT_RANKS", text) for text in ("0", "two", "999"))]:
        with pytest.raises(InputError, match=name):
            read_preferences({name: value})


def test_nccl_ranks_are_private_logged_and_configurable():
    inherited = {"NCCL_SOCKET_IFNAME": "eth0", "NCCL_ALGO": "Ring", "NCCL_COMM_ID": "node:1234", "HOME": "/home"}
    settings = make_config(Origin.NCCL, 2, (4, 5), inherited=inherited, env={"NCCL_ALGO": "Tree"}, platform="linux")
    wanted = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0", "NCCL_DEBUG": "INFO", "NCCL_ALGO": "Tree"}
    assert settings.rank_settings(1).items() >= (wanted | {"RANK": "1", "LOCAL_RANK": "5"}).items()
    assert not {"NCCL_COMM_ID", "NCCL_HOSTID", "NCCL_P2P_DISABLE"} & settings.rank_settings(1).keys()
    assert dict(make_config(Origin.GLOO, 2, inherited={}, platform="darwin").settings)["GLOO_SOCKET_IFNAME"] == "lo0"


@pytest.mark.parametrize(
    ("exported", "level", "subsystems"),
    [
        ({"NCCL_DEBUG": "WARN"}, "INFO", None),
        ({"NCCL_DEBUG": "version", "NCCL_DEBUG_SUBSYS": "coll"}, "INFO", "INIT,ENV,COLL"),
        ({"NCCL_DEBUG": "TRACE", "NCCL_DEBUG_SUBSYS": "^INIT,ALLOC"}, "TRACE", "^ALLOC"),
    ],
)
def test_what_the_user_has_exported_never_loses_the_log(exported, level, subsystems):
    settings = dict(make_config(Origin.NCCL, 2, (0, 1), inherited=exported).settings)
    assert (settings["NCCL_DEBUG"], settings.get("NCCL_DEBUG_SUBSYS")) == (level, subsystems)
    assert ("NCCL_DEBUG", "WARN") in make_config(
        Origin.NCCL, 2, (0, 1), inherited={}, env={"NCCL_DEBUG": "WARN"}
    ).settings


def test_ranks_on_one_gpu_claim_different_hosts_and_agree_on_the_rest():
    config = make_config(Origin.NCCL_SHARED_GPU, 2, (0, 0), inherited={})
    first, second = config.rank_settings(0), config.rank_settings(1)
    assert {name for name in first if first[name] != second[name]} == {"NCCL_HOSTID", "RANK"}
    assert [first[f"NCCL_{name}"] for name in ("P2P_DISABLE", "SHM_DISABLE", "IB_DISABLE", "NVLS_ENABLE")] == list(
        "1110"
    )


def test_torchruns_ranks_agree_on_one_backend():
    has, lacks = Offer(with_gpus(1).gpus[0], "", False, ""), Offer(None, "its driver is old", False, "")
    assert [agree(offers) for offers in ([has, has], [lacks, lacks])] == ["", "its driver is old"]
    assert agree([has, lacks]) == "on rank 1, its driver is old"
    with pytest.raises(runtime.RunError, match="nccl, but on rank 1"):
        agree([Offer(has.gpu, "", True, ""), lacks])


def test_container_limits_are_respected(tmp_path):
    unlimited = hardware.usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert hardware.usable_cores(tmp_path) == unlimited
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1048576\n")
    assert (hardware.usable_cores(tmp_path), hardware.available_memory(tmp_path)) == (1, MiB)


def test_this_machine_is_probed_once_and_names_no_host():
    machine = runtime.machine()
    assert runtime.machine() is machine
    assert socket.gethostname() not in machine.description.replace(",", " ").split()
    with pytest.raises(FrozenInstanceError):
        machine.ranks = 3


@pytest.fixture
def fresh_detection(monkeypatch):
    monkeypatch.delenv("COURSEKIT_RANKS", raising=False)
    monkeypatch.setenv("COURSEKIT_BACKEND", "auto")
    monkeypatch.setattr(detection, "_detect", detection._detect.__wrapped__)
    monkeypatch.setattr(detection, "_announce", detection._announce.__wrapped__)


def test_a_real_probe_of_a_gpu_that_is_not_there_falls_back_aloud(fresh_detection, monkeypatch, capsys):
    monkeypatch.setattr(detection, "torch_facts", lambda *_: with_gpus(1, first=99))
    machine = runtime.machine()
    assert machine.origin is Origin.GLOO
    assert "the nccl ranks could not start" in machine.fallback
    assert capsys.readouterr().err == f"coursekit: using gloo on the CPU, because {machine.fallback}. {machine.fix}\n"
    monkeypatch.setenv("COURSEKIT_BACKEND", "nccl")
    with pytest.raises(runtime.RunError, match="could not share the one GPU"):
        runtime.run(print)


def test_a_driver_that_crashes_the_probe_leaves_the_cpu(monkeypatch):
    def probe(rank, look_for_gpus):
        import os

        return os.abort() if look_for_gpus else TorchFacts("2.13.0", "13.0")

    monkeypatch.setattr(hardware, "probe_torch", probe)
    facts = detection.torch_facts(True, (("CUDA_VISIBLE_DEVICES", "a value that no other test caches"),))
    assert (facts.usable_gpus, facts.cuda) == ((), "13.0")
    assert "killed by SIGABRT" in facts.cuda_error
