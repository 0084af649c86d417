"""Bytes and modelled times on the emulated cluster. `cost` leaves compute out, so its times are exact."""

import os
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from coursekit import collectives, fabric, runtime
from coursekit.errors import InputError
from coursekit.provenance import Origin

FAST = fabric.switched_node(4, bandwidth=1e12)
NODE = fabric.switched_node(4, bandwidth=20e6, latency=1e-3)
CLUSTER = fabric.domains(2, 2, scale_up=100e6, nic=10e6)
SIZE = 40_000


def call(rank, collective):
    from coursekit.runtime.benchmark.cases import BenchCase
    from coursekit.runtime.benchmark.operations import build

    build(BenchCase(collective=collective, requested_size=SIZE, ranks=4), rank, in_place=False).call()


def batch(sends=(), receives=(), elements=SIZE // 4):
    ops = [dist.P2POp(dist.isend, torch.ones(elements), peer) for peer in sends]
    ops += [dist.P2POp(dist.irecv, torch.ones(elements), peer) for peer in receives]
    for handle in dist.batch_isend_irecv(ops) if ops else []:
        handle.wait()


@pytest.mark.parametrize("collective", collectives.COLLECTIVES)
def test_each_collective_is_right_and_costs_what_the_textbook_says(collective):
    runtime.sweep(collective, [64, 400_000], emulate=FAST, rounds=1)  # raises if a value is wrong
    timeline = runtime.run(call, collective, emulate=FAST).timeline
    direct = collective in ("alltoall", "gather", "scatter")  # every message's latency passes at once
    expected = collectives.collective_time(collective, SIZE, 4, bandwidth=20e6, latency=0 if direct else 2e-3)
    assert timeline.cost(NODE).time == pytest.approx(expected + 2e-3 * direct)
    assert {transfer.operation for transfer in timeline.transfers} == {collective.replace("sendrecv", "send")}


def test_reduce_scatter_moves_half_the_bytes_of_all_reduce():
    whole, half = (runtime.run(call, name, emulate=FAST).timeline for name in ("all_reduce", "reduce_scatter"))
    assert whole.bytes_sent.tolist() == [1.5 * SIZE] * 4
    assert (whole.link_bytes == 2 * half.link_bytes).all()


def test_bytes_are_counted_on_every_link_of_the_route_and_for_this_call_only():
    for _ in range(2):
        results = runtime.run(lambda rank: batch([3] * (rank == 0), [0] * (rank == 3)), emulate=CLUSTER)
    expected = np.zeros(CLUSTER.links)
    expected[CLUSTER.route(0, 3)] = SIZE
    assert results.origin is Origin.EMULATED
    assert (results.timeline.link_bytes == expected).all()
    assert results.timeline.transfers == ((0, 3, SIZE, 0, pytest.approx(SIZE / 10e6), "send"),)


def test_a_ragged_all_to_all_shares_links_as_the_flow_simulator_does():
    rows = np.random.default_rng(0).integers(0, 2000, (4, 4))
    rows[1, 2] = 0

    def step(rank):
        received = torch.empty(rows[:, rank].sum(), 2)
        sent = torch.full([rows[rank].sum(), 2], float(rank))
        dist.all_to_all_single(received, sent, rows[:, rank].tolist(), rows[rank].tolist())
        return received[:, 1].tolist() == np.repeat(range(4), rows[:, rank]).tolist()

    results = runtime.run(step, emulate=CLUSTER)
    assert all(results)
    sources, destinations, sizes, _, ends, _ = zip(*results.timeline.transfers, strict=True)
    assert list(sizes) == [8 * rows[pair] for pair in zip(sources, destinations, strict=True)]
    assert ends == pytest.approx(fabric.simulate(CLUSTER, sources, destinations, sizes).finish)


def test_cost_keeps_dependencies_and_drops_compute():
    def relay(rank):
        batch(receives=[rank - 1] * (rank > 0))
        time.sleep(0.02)
        batch(sends=[rank + 1] * (rank < 3))

    timeline = runtime.run(relay, emulate=FAST).timeline
    assert timeline.time >= 0.04
    assert timeline.cost(CLUSTER).time == pytest.approx(SIZE / 100e6 + SIZE / 10e6 + SIZE / 100e6)
    assert timeline.cost(CLUSTER).origin is Origin.MODEL
    with pytest.raises(InputError, match="only 2 endpoints"):
        timeline.cost(fabric.switched_node(2, bandwidth=1))


def test_time_op_counts_links_and_compute_and_leaves_no_trace():
    def step(rank):
        data = torch.ones(250_000)

        def serial():
            dist.all_reduce(data)
            time.sleep(0.06)

        def overlapped():
            handle = dist.all_reduce(data, async_op=True)
            time.sleep(0.06)
            handle.wait()

        def busy():
            until = time.thread_time() + 0.03
            while time.thread_time() < until:
                pass

        return [runtime.time_op(op, warmup=0, repeats=1) for op in (serial, overlapped, busy)]

    results = runtime.run(step, emulate=NODE)
    assert results[0] == pytest.approx([0.087 + 0.06, 0.087, 0.03], abs=0.012)
    assert len(results.timeline.transfers) == 2 * 4 * 6


def test_a_sweep_gives_back_the_links_and_its_label_does_not():
    sweep = runtime.sweep("all_reduce", [16, 1_000_000], emulate=NODE)
    expected = collectives.collective_time("all_reduce", sweep.sizes, 4, bandwidth=20e6, latency=2e-3)
    assert sweep.times == pytest.approx(expected, abs=0.003)
    assert (sweep.origin, sweep.description) == (Origin.EMULATED, "switched node of 4")


def test_polling_a_handle_ends():
    def step(rank):
        total = torch.ones(1000)
        handle = dist.all_reduce(total, async_op=True)
        while not handle.is_completed():
            pass
        return total[0].item()

    assert runtime.run(step, emulate=CLUSTER) == [4] * 4


def test_ranks_stay_warm_and_on_the_cpu_whatever_the_backend(monkeypatch):
    def where(rank):
        return os.getpid(), runtime.device().type, runtime.machine().on_gpu

    plain, first = runtime.run(where, ranks=2), runtime.run(where, emulate=FAST)
    assert runtime.run(where, emulate=CLUSTER) == first
    assert runtime.run(where, ranks=2) == plain
    assert plain.timeline is None
    monkeypatch.setenv("COURSEKIT_BACKEND", "nccl")
    assert {found[1:] for found in runtime.run(where, emulate=FAST)} == {("cpu", False)}


def test_calls_can_be_watched_on_the_groups_class():
    def step(rank):
        seen, group = [], type(dist.group.WORLD)
        originals = {name: getattr(group, name) for name in ("allreduce", "broadcast", "barrier", "send", "recv")}
        for name, method in originals.items():
            setattr(group, name, lambda *args, name=name, method=method, **kw: seen.append(name) or method(*args, **kw))
        try:
            dist.all_reduce(torch.ones(1))
            runtime.time_op(dist.barrier, warmup=0, repeats=1)
            batch([(rank + 1) % 4], [(rank - 1) % 4])
        finally:
            for name, method in originals.items():
                setattr(group, name, method)
        return seen

    assert runtime.run(step, emulate=FAST)[0] == ["allreduce", "barrier", "send", "recv"]


def test_sub_groups_use_world_ranks_and_share_a_link():
    shared_nic = fabric.domains(2, 2, scale_up=1e9, nic=10e6, nics_per_domain=1)

    def step(rank):
        group = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
        total = torch.full([SIZE // 4], float(rank))
        dist.all_reduce(total, group=group)
        return total[0].item()

    results = runtime.run(step, emulate=FAST)
    assert results == [2, 4, 2, 4]
    assert {transfer[:2] for transfer in results.timeline.transfers} == {(0, 2), (2, 0), (1, 3), (3, 1)}
    assert results.timeline.cost(shared_nic).time == pytest.approx(2 * SIZE / 10e6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"emulate": "h100-sxm"}, "needs a topology"),
        ({"emulate": FAST, "ranks": 5}, "from 1 to 4"),
        ({"emulate": fabric.switched_node(72, bandwidth=1)}, "at most 32 ranks"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        runtime.run(print, **options)


@pytest.mark.slow
def test_the_deadline_holds_for_ranks_that_keep_talking():
    def forever(rank):
        while True:
            dist.barrier()

    with pytest.raises(runtime.RanksStuck, match=r"dist\.barrier"):
        runtime.run(forever, emulate=FAST, timeout=0.5)


def test_a_rank_that_waits_outside_the_emulator_does_not_stop_the_network(monkeypatch):
    monkeypatch.setattr("coursekit.runtime.emulation.coordinator._PATIENCE_SECONDS", 0.2)

    def step(rank):
        plain = dist.new_group(backend="gloo")
        batch([1] * (rank == 0), [0] * (rank == 1))
        dist.monitored_barrier(plain)

    assert runtime.run(step, emulate=CLUSTER).timeline.bytes_sent.tolist() == [SIZE, 0, 0, 0]
