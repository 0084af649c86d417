"""COURSEKIT_SLURM, and what else can be wrong before there is a job."""

import shlex
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coursekit import runtime
from coursekit.errors import InputError
from coursekit.provenance import Origin
from coursekit.runtime.backend import Preferences, Trial, allocate, choose
from coursekit.runtime.config import inheritable, make_config, spread
from coursekit.runtime.doctor import examine
from coursekit.runtime.hardware import GpuFacts, TorchFacts
from coursekit.runtime.slurm.job import read_slurm_options
from coursekit.units import GiB


def read(text):
    return read_slurm_options({"COURSEKIT_SLURM": text})


def test_it_is_a_switch_or_sbatchs_options():
    assert [read(text) for text in ("", " 0", "Off")] == [None] * 3
    assert (read("1").nodes, read("1").cpus, read("1").minutes, read("1").options) == (1, 2, 30, ())
    setting = read("--nodes=2 --gpus-per-node=h100:8 --partition=gpu --exclusive\r\n")
    assert setting == read("-N2 --exclusive -p gpu \\\n --gpus-per-node h100:8")
    assert (setting.nodes, setting.cpus, setting.asks_for_gpus) == (2, 16, True)
    assert dict(setting.options) == {"gpus-per-node": "h100:8", "partition": "gpu", "exclusive": True}
    assert read("--gres=gpu:4").cpus == 8
    assert [read(f"-t {time}").minutes for time in ("5", "5:30", "1:00:00", "1-2")] == [5, 6, 60, 1560]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("gpu", "'gpu' is not an option"),
        ("--partiton=gpu", "Did you mean --partition"),
        ("--gpus=8", "Use --gpus-per-node"),
        ("-n 4", "COURSEKIT_RANKS sets"),
        ("--nodes=two", "--nodes must be a whole number from 1 to 64"),
        ("--nodes", "--nodes needs a value"),
        ("--time=0", "--time must be above zero"),
        ("--account='lab", "quotation mark is not closed"),
        ("--account='a\nb'", "line break"),
        ("--folder=jobs", "must be a full path"),
        ("-N1 " * 2000, "at most 4,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_setting_gets_one_message(text, said, monkeypatch):
    monkeypatch.setenv("COURSEKIT_SLURM", text)
    with pytest.raises(InputError, match=f"^COURSEKIT_SLURM: .*{said}"):
        runtime.run(print)


@given(st.sampled_from(["nodes", "time", "gpus-per-node", "gres", "folder", "account", "exclusive"]), st.text())
def test_any_value_is_refused_or_stays_on_its_line(name, value):
    try:
        setting = read(f"--{name}={shlex.quote(value)}")
    except InputError:
        return
    assert min(setting.nodes, setting.cpus, setting.minutes) >= 1
    assert all(str(given).isprintable() for _, given in setting.options)


def test_missing_programs_and_an_unusable_folder_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("COURSEKIT_SLURM", f"--folder={tmp_path}/sbatch/jobs")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(runtime.NoAccess, match="sbatch is not on PATH"):
        runtime.run(print)
    assert list(examine(thorough=False))[-1][:2] == ("problem", "Slurm")
    for name in ("sbatch", "srun", "squeue", "scancel"):
        (tmp_path / name).touch(0o755)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "submitit", None)
        with pytest.raises(runtime.NoAccess, match=r"pip install '.\[slurm\]'"):
            runtime.run(print)
    monkeypatch.setattr("coursekit.runtime.slurm.job.find_spec", bool)  # a GPU node may lack submitit
    with pytest.raises(runtime.NoAccess, match=r"cannot write to .*jobs: Not a directory"):
        runtime.run(print)


@given(st.integers(1, 64), st.integers(1, 64))
def test_ranks_are_spread_evenly_with_neighbours_together(ranks, nodes):
    seats = spread(ranks, nodes)
    counts = [sum(node == each for node, _ in seats) for each in range(min(nodes, ranks))]
    assert seats == [(node, seat) for node, count in enumerate(counts) for seat in range(count)]
    assert max(counts) - min(counts) <= 1


def test_gpu_ranks_on_two_nodes_use_their_own_nodes_gpus_and_network():
    gpus = tuple(GpuFacts(index, "NVIDIA H100", (9, 0), 78 * GiB) for index in (0, 1, 2, 3) * 2)
    torch = TorchFacts("2.13.0", "13.0", "2.29.7", gpus=gpus)
    machine = choose(
        Preferences(), torch, cores=8, cpu="", why_no_gpu=str, try_nccl=lambda allocation: Trial(), nodes=2
    )
    assert [allocate(machine, ranks).gpus for ranks in (None, 3, 2)] == [(0, 1, 2, 3) * 2, (0, 1, 0), (0, 0)]
    caller = {"NCCL_SOCKET_IFNAME": "ib0", "CUDA_VISIBLE_DEVICES": "7", "SLURM_JOB_ID": "1"}
    config = make_config(Origin.NCCL, 3, (0, 1, 0), inherited=inheritable(caller, remote=True), nodes=2)
    last = config.rank_settings(2)
    assert (last["NCCL_SOCKET_IFNAME"], last["LOCAL_RANK"], last["LOCAL_WORLD_SIZE"]) == ("ib0", "0", "1")
    assert not {"CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "NCCL_HOSTID"} & last.keys()
