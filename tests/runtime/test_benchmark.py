import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from coursekit import collectives, runtime
from coursekit.errors import InputError
from coursekit.runtime import rank as inside
from coursekit.runtime.benchmark import operations, timing
from coursekit.runtime.benchmark.cases import DATA_TYPES, REDUCTIONS, UNCHECKED_IN_PLACE, BenchCase, parse_request
from coursekit.runtime.benchmark.operations import count_wrong
from coursekit.runtime.benchmark.timing import measure_row, measure_steadily


def test_time_op_gives_every_rank_the_slowest_ranks_time():
    def step(rank):
        calls = []
        seconds = runtime.time_op(lambda: calls.append(time.sleep(0.02 * rank)), warmup=2, repeats=3)
        return seconds, len(calls)

    first, second = runtime.run(step, ranks=2)
    assert first == second
    assert first[0] > 0.015
    assert first[1] == 5


def test_time_op_leaves_out_the_warm_up_and_divides_by_the_repeats(monkeypatch):
    clock = SimpleNamespace(now=0.0, costs=[100, 1, 2, 6])
    monkeypatch.setattr(inside, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    assert runtime.time_op(lambda: setattr(clock, "now", clock.now + clock.costs.pop(0)), warmup=1, repeats=3) == 3


def test_time_op_waits_for_asynchronous_operations():
    def step(rank):
        data = torch.ones(1000, device=runtime.device())
        runtime.time_op(lambda: dist.all_reduce(data, async_op=True), warmup=1, repeats=3)
        return data.unique().tolist()

    assert runtime.run(step, ranks=2) == [[16], [16]]


def test_on_a_gpu_time_op_brackets_the_calls_with_events_and_synchronises(monkeypatch):
    log = []
    event = SimpleNamespace(record=lambda: log.append("record"), elapsed_time=lambda end: log.append("read") or 8.0)
    monkeypatch.setattr(inside, "device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: log.append("sync"))
    assert runtime.time_op(lambda: log.append("op"), warmup=1, repeats=2) == 0.004
    assert log == ["op", "sync", "record", "op", "op", "record", "sync", "read", "sync"]


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_bfloat16_is_used_only_on_gpus_that_have_it(capability, dtype, monkeypatch):
    monkeypatch.setattr(inside, "device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert runtime.half_dtype() is dtype


def check_every_collective(rank, size, data_type):
    ranks = dist.get_world_size()
    cases = [
        BenchCase(collective=name, requested_size=size, ranks=ranks, data_type=data_type, root=ranks - 1)
        for name in collectives.COLLECTIVES
    ]
    return [measure_row(rank, case, 0, 1, 1) for case in cases]


def assert_all_right(rows):
    for row in rows:
        assert row.out_of_place.wrong == 0
        assert row.in_place.wrong == (None if row.case.collective in UNCHECKED_IN_PLACE else 0)
        assert min(row.out_of_place.seconds, row.in_place.seconds) > 0


@pytest.mark.parametrize("size", [0, 8, 50_000])
@pytest.mark.parametrize("ranks", [1, None])
def test_every_collective_gives_the_right_values(ranks, size):
    assert_all_right(runtime.run(check_every_collective, size, "float", ranks=ranks)[0])


@pytest.mark.parametrize("data_type", DATA_TYPES)
def test_every_type_works_on_an_odd_number_of_ranks(data_type, on_gloo):
    assert_all_right(runtime.run(check_every_collective, 10_000, data_type, ranks=3)[0])


def test_every_reduction_gives_the_right_values():
    def step(rank):
        request = parse_request("all_reduce", data_type="all", reduction="all")
        cases = request.cases("all_reduce", dist.get_world_size(), [5000])
        return {(case.data_type, case.reduction): measure_row(rank, case, 0, 1, 1).wrong for case in cases}

    wrong = runtime.run(step)[0]
    assert wrong == dict.fromkeys(wrong, 0)
    assert len(wrong) == 36


@pytest.mark.parametrize("collective", collectives.COLLECTIVES)
def test_the_check_notices_a_missing_call_one_bad_element_and_shifted_data(collective):
    def step(rank):
        case = BenchCase(collective=collective, requested_size=40_000, ranks=2)
        operation = operations.build(case, rank, in_place=False)
        spans = [span.memory for span in operation.outputs]

        def after(damage):
            return count_wrong(case, operation._replace(call=lambda: (operation.call(), rank or damage())), 0)

        if collective in ("gather", "reduce") and rank:
            assert not spans
        return (
            count_wrong(case, operation._replace(call=lambda: None), 0),
            after(lambda: spans[-1][-1].add_(1)),
            after(lambda: spans[0].copy_(spans[0].roll(4))),
        )

    missing, one, shifted = runtime.run(step, ranks=2)[1]
    assert missing > 4000
    assert one == 1
    assert shifted > 4000


@given(ranks=st.integers(1, 300), reduction=st.sampled_from(list(REDUCTIONS)), seed=st.integers(0, 5))
def test_results_are_exact_in_the_narrowest_types_on_any_number_of_ranks(ranks, reduction, seed):
    tiles = operations.tiles(ranks, reduction, seed)
    result = operations.reduced(tiles, "sum" if reduction == "avg" else reduction)
    assert tiles.min() >= 0
    assert 1 <= result.min() <= result.max() <= 127


@given(size=st.integers(0, 2**34), ranks=st.integers(1, 100), data_type=st.sampled_from(list(DATA_TYPES)))
def test_shares_are_rounded_down_to_sixteen_bytes(size, ranks, data_type):
    case = BenchCase(collective="all_gather", requested_size=size, ranks=ranks, data_type=data_type)
    assert case.size % (16 * ranks) == 0
    assert size - 16 * ranks < case.size == case.count * ranks * DATA_TYPES[data_type].bytes <= size


def test_a_sweep_is_labelled_and_rounded():
    sweep = runtime.sweep("All-Gather", [1000, "64KiB"], ranks=2, dtype=torch.float16, rounds=2)
    assert (sweep.collective, sweep.ranks, sweep.sizes.tolist()) == ("all_gather", 2, [992, 65536])
    assert (sweep.origin, sweep.description) == (runtime.machine().origin, runtime.machine().description)


@pytest.mark.slow
def test_the_default_sweep_covers_the_machines_sizes():
    sweep = runtime.sweep("all_reduce")
    assert sweep.sizes.tolist() == runtime.machine().sizes()
    assert sweep.times[-1] > sweep.times[0]


def test_a_sweep_refuses_wrong_values(monkeypatch):
    def with_a_broken_all_reduce(rank, *args):
        from unittest import mock

        from coursekit.runtime.benchmark import operations

        with mock.patch.object(operations, "_reduce_op", lambda case: dist.ReduceOp.MAX):
            return measure_steadily(rank, *args)

    monkeypatch.setattr(timing, "measure_steadily", with_a_broken_all_reduce)
    with pytest.raises(runtime.RunError, match="all_reduce of 4 KiB gave 2,048 wrong values"):
        runtime.sweep("all_reduce", [4096], ranks=2, rounds=1)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("allredcue",), {}, "Did you mean all_reduce"),
        (("all_reduce", "1MiB"), {}, "must be a list"),
        (("all_reduce", []), {}, "from 1 to"),
        (("all_reduce", range(4, 10**12)), {}, "from 1 to"),
        (("all_reduce", [-4]), {}, "zero or more"),
        (("all_reduce", ["1PiB"]), {}, "does not fit"),
        (("alltoall", [8]), {"ranks": 2}, "too small"),
        (("all_reduce",), {"dtype": "complex64"}, "Choose from"),
        (("all_reduce",), {"rounds": 0}, "rounds"),
    ],
)
def test_a_sweep_names_bad_arguments(arguments, options, message):
    with pytest.raises(InputError, match=message):
        runtime.sweep(*arguments, **options)
