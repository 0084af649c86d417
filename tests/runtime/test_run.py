import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist

from coursekit import runtime
from coursekit.errors import InputError
from coursekit.runtime.output import MOST_CHARACTERS

SCALE = 10


def total_of(value):
    tensor = torch.tensor([value], device=runtime.device())
    dist.all_reduce(tensor)
    return tensor.item()


def test_every_rank_runs_with_its_arguments_globals_and_closure():
    offset = 100
    machine = runtime.machine()
    results = runtime.run(lambda rank, factor: (rank, total_of(rank * factor * SCALE) + offset), 2)
    total = 20 * sum(range(machine.ranks)) + 100
    assert list(results) == [(rank, total) for rank in range(machine.ranks)]
    assert results.origin is machine.origin
    assert results.label.startswith(f"{machine.origin}: {machine.ranks} rank")
    assert results.label in repr(results)


def test_results_are_a_sequence():
    results = runtime.run(lambda rank: rank * 2, ranks=np.int64(2))
    assert (len(results), results[-1], results[1:], results.index(2)) == (2, 2, [2], 1)
    assert results == [0, 2]
    assert results != [0, 1]


def test_one_rank_has_a_group_too():
    assert runtime.run(lambda rank: (dist.get_world_size(), total_of(7)), ranks=1) == [(1, 7)]


def test_tensors_come_back_on_the_cpu_however_they_are_nested():
    @dataclass
    class Box:
        contents: object

    def step(rank):
        layer = torch.nn.Linear(2, 1, device=runtime.device())
        loss = layer(torch.ones(2, device=runtime.device())).sum()
        return (
            {"box": Box([(torch.full([2], rank, dtype=runtime.half_dtype(), device=runtime.device()),)])},
            layer,
            loss,
        )

    nested, layer, loss = runtime.run(step, ranks=2)[1]
    tensor = nested["box"].contents[0][0]
    assert type(nested["box"]) is Box
    assert (tensor.tolist(), tensor.element_size()) == ([1, 1], 2)
    assert {tensor.device.type, layer.weight.device.type, loss.device.type} == {"cpu"}
    assert layer.weight.requires_grad
    assert loss.numpy() == pytest.approx((layer.weight.sum() + layer.bias).item(), abs=1e-3)
    assert not torch.cuda.is_initialized()


def test_a_slice_travels_without_its_buffer():
    (piece,) = runtime.run(lambda rank: torch.arange(1_000_000, device=runtime.device())[5:7], ranks=1)
    assert (piece.tolist(), piece.untyped_storage().nbytes()) == ([5, 6], 16)


def test_large_arguments_and_results_arrive_whole():
    data = torch.arange(2_000_000.0, requires_grad=True)
    results = runtime.run(lambda rank, given: (given + rank, given.requires_grad), data, ranks=2)
    assert torch.equal(results[1][0], data + 1)
    assert results[1][1]


def test_returning_an_instance_leaves_the_callers_class_alone():
    setting = [1]

    class Reader:
        def read(self):
            return setting[0]

    (returned,) = runtime.run(lambda rank: Reader(), ranks=1)
    setting[0] = 2
    assert (returned.read(), Reader().read()) == (2, 2)


def test_prints_are_shown_in_rank_order_without_library_noise(capsys):
    def step(rank):
        print("first", rank)
        os.write(2, b"noise from C++\n")
        warnings.warn("renamed", FutureWarning, stacklevel=1)
        print("µs", end="", file=sys.stderr)

    runtime.run(lambda rank: print("an earlier call"), ranks=2)
    capsys.readouterr()
    results = runtime.run(step, ranks=2)
    assert capsys.readouterr() == ("[rank 0] first 0\n[rank 0] µs\n[rank 1] first 1\n[rank 1] µs\n", "")
    assert results.output == ("first 0\nµs", "first 1\nµs")


def test_rank_zero_is_shown_while_it_runs(tmp_path, monkeypatch):
    class Screen:
        def write(self, text):
            if "working" in text:
                (tmp_path / "seen").touch()

        def flush(self):
            pass

    def step(rank):
        print("working")
        while not (tmp_path / "seen").exists():
            threading.Event().wait(0.01)

    monkeypatch.setattr(sys, "stdout", Screen())
    assert runtime.run(step, ranks=1).output == ("working\n",)


def test_endless_output_is_cut_short(capsys):
    (output,) = runtime.run(lambda rank: [print("x" * 9999) for _ in range(300)], ranks=1).output
    assert len(output) < MOST_CHARACTERS + 100
    assert "output stops here" in capsys.readouterr().out


def test_settings_last_for_one_run():
    def read(rank):
        return os.environ.get("NCCL_MIN_NCHANNELS"), os.environ["RANK"], os.environ["WORLD_SIZE"]

    assert runtime.run(read, ranks=2, env={"NCCL_MIN_NCHANNELS": 2}) == [("2", "0", "2"), ("2", "1", "2")]
    assert runtime.run(read, ranks=2)[0][0] is None
    assert "NCCL_MIN_NCHANNELS" not in os.environ


def test_a_rank_sees_the_same_machine_and_cannot_start_ranks():
    assert runtime.run(lambda rank: runtime.machine(), ranks=1) == [runtime.machine()]
    with pytest.raises(runtime.RankError, match="cannot start ranks"):
        runtime.run(lambda rank: runtime.run(print), ranks=1)


def test_ranks_draw_different_random_numbers():
    first, second = runtime.run(lambda rank: (torch.rand(2).tolist(), np.random.rand()), ranks=2, env={"FRESH": 1})
    assert first[0] != second[0]
    assert first[1] != second[1]


def test_threads_take_turns():
    with ThreadPoolExecutor(4) as threads:
        totals = threads.map(lambda value: runtime.run(lambda rank: total_of(value), ranks=2)[0], range(8))
        assert list(totals) == [2 * value for value in range(8)]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None,), {}, "needs the function itself"),
        ((lambda: 1,), {}, r"calls <lambda>\(rank\)"),
        ((lambda rank, size: 1,), {}, "missing a required argument: 'size'"),
        ((lambda rank, lock: 1, threading.Lock()), {}, "argument 1 after the rank cannot be sent"),
        *(((print,), {"ranks": ranks}, "ranks must be a whole number") for ranks in (0, 2.5, "2", True, 10_000)),
        *(((print,), {"timeout": timeout}, "timeout must be") for timeout in (0, "5s", float("nan"))),
        ((print,), {"env": "NCCL_ALGO=Tree"}, "env must be a dictionary"),
        ((print,), {"env": {"A=B": "1"}}, "cannot be an environment variable"),
        ((print,), {"env": {"A": None}}, "must be text or a number"),
        ((print,), {"env": {"RANK": "1"}}, "the runtime sets it"),
        ((print,), {"env": {"CUDA_VISIBLE_DEVICES": "1"}}, "Set it in os.environ"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises(InputError, match=message):
        runtime.run(*arguments, **options)


def test_an_unpicklable_variable_is_named():
    guard = threading.Lock()

    def step(rank):
        return guard.locked()

    with pytest.raises(InputError, match="`guard`, which step uses, cannot be sent"):
        runtime.run(step)
