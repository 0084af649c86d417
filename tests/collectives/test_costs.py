from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coursekit import collectives, specs
from coursekit.collectives import algbw, bus_factor, busbw, collective_time, message_time, ring_bandwidth
from coursekit.errors import InputError

names = st.sampled_from(collectives.COLLECTIVES)
sizes, rates, latencies = st.floats(1, 1e12), st.floats(1e6, 1e13), st.floats(0, 1e-3)
rank_counts = st.integers(2, 100_000)


def test_bus_factors_are_those_of_nccl_tests():
    assert {name: bus_factor(name, 8) for name in collectives.COLLECTIVES} == {
        "all_reduce": 1.75,
        **dict.fromkeys(["all_gather", "reduce_scatter", "alltoall", "gather", "scatter"], 0.875),
        **dict.fromkeys(["broadcast", "reduce", "sendrecv"], 1),
    }


@pytest.mark.parametrize(
    ("size", "ranks", "gigabytes", "seconds"),
    [
        (1e9, 8, 450, 3.89e-3),
        (1e9, 8, 370, 4.73e-3),
        (1e9, 2, 50, 20e-3),
        (1e9, 128, 50, 39.7e-3),
        (1e9, 128, 400, 4.96e-3),
        (140e9, 128, 50, 5.56),
        (140e9, 128, 400, 0.695),
        (140e9, 8, 450, 0.544),
        (140e9, 10**6, 50, 5.6),
        (140e9, 10**6, 400, 0.70),
        (140e9, 10**6, 45, 6.22),
        (140e9, 10**6, 360, 0.778),
        (140e9, 10**6, 900, 0.311),
        (140e9, 72, 900, 0.307),
    ],
)
def test_worked_all_reduces(size, ranks, gigabytes, seconds):
    assert collective_time("all_reduce", size, ranks, bandwidth=gigabytes * 1e9) == pytest.approx(seconds, rel=2e-3)


def test_the_crossover_gets_half_of_the_bandwidth():
    size = collectives.crossover_size(bandwidth=45e9, latency=1e-6)
    assert size == pytest.approx(45e3)
    assert algbw(size, message_time(size, bandwidth=45e9, latency=1e-6)) == pytest.approx(22.5e9)


@given(sizes, rank_counts, rates, latencies)
def test_a_ring_all_reduce_is_two_laps_of_messages(size, ranks, bandwidth, latency):
    link = {"bandwidth": bandwidth, "latency": latency}
    whole = collective_time("all_reduce", size, ranks, **link)
    assert whole == pytest.approx(2 * (ranks - 1) * message_time(size / ranks, **link))
    assert whole == pytest.approx(
        sum(collective_time(x, size, ranks, **link) for x in ("reduce_scatter", "all_gather"))
    )


@given(names, sizes, rank_counts, rates, latencies)
def test_busbw_reaches_the_link_rate_only_without_latency(name, size, ranks, bandwidth, latency):
    ideal = collective_time(name, size, ranks, bandwidth=bandwidth)
    real = collective_time(name, size, ranks, bandwidth=bandwidth, latency=latency)
    assert busbw(name, size, ideal, ranks) == pytest.approx(bandwidth)
    assert ideal <= real <= collective_time(name, 2 * size, ranks + 1, bandwidth=bandwidth, latency=latency)


@pytest.mark.parametrize("name", collectives.COLLECTIVES)
def test_arrays_broadcast_and_one_rank_is_free(name):
    times = collective_time(name, [[1e3], [1e6]], [1, 4], bandwidth=1e9, latency=1e-6)
    assert times[:, 0].tolist() == [0, 0]
    assert times[1, 1] == collective_time(name, 1e6, 4, bandwidth=1e9, latency=1e-6)


@pytest.mark.parametrize("spelling", ["All-Reduce", "allreduce", "all_reduce_perf", "all_reduce_perf_mpi"])
def test_names_as_people_write_them(spelling):
    assert bus_factor(spelling, 4) == 1.5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"collective": "all_reduse"}, "Did you mean all_reduce"),
        ({"size": -1}, "size must be zero or more"),
        ({"size": "1GB"}, "coursekit.units"),
        ({"ranks": 2.5}, "whole number"),
        ({"bandwidth": 0}, "bandwidth must be more than zero"),
        ({"latency": np.nan}, "latency must be zero or more"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    with pytest.raises(InputError, match=cause):
        collective_time(**{"collective": "all_reduce", "size": 1, "ranks": 2, "bandwidth": 1} | change)


def test_a_ring_runs_at_its_narrowest_place():
    assert ring_bandwidth("h100-sxm", [2, 8, 16]).tolist() == [450e9, 450e9, 400e9]
    assert ring_bandwidth("mi300x", [2, 8]) == pytest.approx([64e9, 448e9])
    assert ring_bandwidth("gb200-nvl72", [72, 144]).tolist() == [900e9, 900e9]
    with pytest.raises(InputError, match="no network"):
        ring_bandwidth(replace(specs.system("h100-sxm"), nics_per_node=0), 16)
