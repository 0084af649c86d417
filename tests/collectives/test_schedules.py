from math import ceil, log2

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from coursekit import collectives, fabric
from coursekit.collectives import ALGORITHMS, Schedule, ScheduleError, Transfer, schedule
from coursekit.errors import InputError

PAIRS = [(collective, algorithm) for algorithm, applies in ALGORITHMS.items() for collective in applies]
SIZE, BANDWIDTH, LATENCY = 1e9, 50e9, 5e-6


def options(algorithm, ranks, pick):
    if algorithm == "hierarchical":
        return {"domain_size": pick(range(1, ranks + 2))}
    if algorithm == "torus":
        first = pick([d for d in range(1, ranks + 1) if ranks % d == 0])
        second = pick([d for d in range(1, ranks + 1) if ranks // first % d == 0])
        return {"shape": (first, second, ranks // first // second)}
    return {"pieces": pick(range(1, 5))}


@st.composite
def schedules(draw, pairs=PAIRS, fewest=1):
    (collective, algorithm), ranks = draw(st.sampled_from(pairs)), draw(st.integers(fewest, 20))
    chosen = options(algorithm, ranks, lambda choices: draw(st.sampled_from(choices)))
    return schedule(collective, algorithm, ranks, root=draw(st.integers(0, ranks - 1)), **chosen)


def ideal_time(made, size=SIZE):
    return made.cost(fabric.switched_node(max(made.ranks, 2), bandwidth=BANDWIDTH), size, latency=LATENCY).time


@pytest.mark.parametrize(("collective", "algorithm"), PAIRS)
def test_every_schedule_verifies_at_every_rank_count(collective, algorithm):
    generator = np.random.default_rng(0)
    for ranks in [*range(1, 19), 33]:
        chosen = options(algorithm, ranks, lambda choices: int(generator.choice(choices)))
        made = schedule(collective, algorithm, ranks, root=int(generator.integers(ranks)), **chosen)
        made.verify()
        assert (len(made) == 0) == (ranks == 1)


def rebuilt(made, rounds):
    """The same schedule with other rounds. The public constructor knows nothing of switches or chunk orders."""
    from dataclasses import replace

    from coursekit.collectives.schedules.rounds import stage_of

    return replace(made, _stages=tuple(map(stage_of, rounds)))


@given(schedules(fewest=2), st.data())
def test_a_schedule_that_loses_a_transfer_does_not_verify(made, data):
    rounds = list(made)
    rebuilt(made, rounds).verify()
    victim = data.draw(st.sampled_from(rounds))
    lost = victim.pop(data.draw(st.integers(0, len(victim) - 1)))
    # The mirror image of a fold sends a spare rank its own shard too, which it does not need.
    assume(not (made.collective == "all_gather" and made.owners[lost.chunks[0]] == lost.destination))
    with pytest.raises(ScheduleError):
        rebuilt(made, rounds).verify()


@given(schedules([pair for pair in PAIRS if "reduce" in pair[0]], fewest=2), st.data())
def test_adding_twice_does_not_verify(made, data):
    rounds = list(made)
    number, transfer = data.draw(st.sampled_from([(i, t) for i, each in enumerate(rounds) for t in each if t.reduce]))
    rounds[number].append(transfer)
    with pytest.raises(ScheduleError, match="twice"):
        rebuilt(made, rounds).verify()


@pytest.mark.parametrize(
    ("collective", "rounds", "cause"),
    [
        ("all_gather", [[(0, 1, [1])]], "round 1: rank 0 sends chunk 1, which it does not have yet"),
        ("all_gather", [[(0, 1, [0])]], "chunk 1 on rank 0 has never arrived"),
        ("all_reduce", [[(0, 1, [0, 1]), (1, 0, [0, 1])]], "holds only the data of rank 1. It lacks rank 0"),
        ("reduce", [[(1, 0, [0], True), (1, 0, [0], False)]], "depends on which arrives first"),
    ],
)
def test_a_fault_is_explained(collective, rounds, cause):
    with pytest.raises(ScheduleError, match=cause):
        Schedule.from_rounds(collective, 2, rounds).verify()


def test_a_schedule_of_ones_own():
    swap = Schedule.from_rounds("all_reduce", 2, [[Transfer(0, 1, [0], True), Transfer(1, 0, [0], True)]], chunks=1)
    swap.verify()
    assert ideal_time(swap) == pytest.approx(LATENCY + SIZE / BANDWIDTH)


@given(st.sampled_from(["all_reduce", "reduce_scatter", "all_gather", "alltoall"]), st.integers(1, 40))
def test_rings_and_shifts_cost_the_textbook_time(collective, ranks):
    closed = collectives.collective_time(collective, SIZE, ranks, bandwidth=BANDWIDTH, latency=LATENCY)
    for algorithm in ["pairwise"] if collective == "alltoall" else ["ring", "bidirectional_ring"]:
        assert ideal_time(schedule(collective, algorithm, ranks)) == pytest.approx(closed)


@given(st.integers(1, 6), st.integers(1, 12))
def test_the_other_algorithms_cost_their_closed_forms(levels, pieces):
    n, whole = 2**levels, SIZE / BANDWIDTH
    ring_bytes = 2 * (n - 1) / n * whole
    closed = {
        ("all_reduce", "binomial_tree"): 2 * levels * (LATENCY + whole),
        ("broadcast", "binomial_tree"): levels * (LATENCY + whole),
        ("all_reduce", "recursive_doubling"): levels * (LATENCY + whole),
        ("all_gather", "recursive_doubling"): levels * LATENCY + ring_bytes / 2,
        ("all_reduce", "halving_doubling"): 2 * levels * LATENCY + ring_bytes,
        ("all_reduce", "direct"): 2 * LATENCY + ring_bytes,
        ("alltoall", "direct"): LATENCY + ring_bytes / 2,
        ("all_reduce", "switch"): (pieces + 1) * (LATENCY + whole / pieces),
        ("broadcast", "ring"): (n - 2 + pieces) * (LATENCY + whole / pieces),
        ("reduce", "ring"): (n - 2 + pieces) * (LATENCY + whole / pieces),
    }
    assert {pair: ideal_time(schedule(*pair, n, pieces=pieces)) for pair in closed} == pytest.approx(closed)


@given(st.integers(4, 40))
def test_a_double_binary_tree_has_logarithmic_latency_and_tends_to_twice_the_buffer(ranks):
    assert len(schedule("all_reduce", "double_binary_tree", ranks, pieces=1)) <= 2 * ceil(log2(ranks))
    made = schedule("all_reduce", "double_binary_tree", ranks, pieces=64)
    assert made.bytes_sent(SIZE).max() == pytest.approx(2 * SIZE)
    assert made.cost(fabric.switched_node(ranks, bandwidth=BANDWIDTH), SIZE).time == pytest.approx(
        2 * SIZE / BANDWIDTH, rel=0.15
    )


@given(st.lists(st.integers(2, 5), min_size=1, max_size=3))
def test_per_axis_rings_on_a_torus(shape):
    made, n = schedule("all_reduce", "torus", int(np.prod(shape)), shape=shape), np.prod(shape)
    closed = 2 * sum(length - 1 for length in shape) * LATENCY + 2 * (n - 1) / n * SIZE / BANDWIDTH
    assert ideal_time(made) == pytest.approx(closed)
    if min(shape) > 2:
        assert made.cost(fabric.torus(shape, bandwidth=BANDWIDTH), SIZE, latency=LATENCY).time == pytest.approx(closed)


@pytest.mark.parametrize(("nics", "seconds"), [(1, 23.9e-3), (8, 6.39e-3)])
def test_worked_two_level_all_reduce(nics, seconds):
    cluster = fabric.domains(2, 8, scale_up=450e9, nic=50e9, nics_per_domain=nics)
    cost = schedule("all_reduce", "hierarchical", 16, domain_size=8).cost(cluster, 1e9)
    assert cost.time == pytest.approx(seconds, rel=1e-3)


def test_both_directions_halve_the_time_on_a_physical_ring():
    wires = fabric.ring(6, bandwidth=BANDWIDTH)
    one, both = (schedule("all_gather", name, 6).cost(wires, SIZE).time for name in ("ring", "bidirectional_ring"))
    assert one == pytest.approx(2 * both)


def test_placement_decides_how_often_a_ring_crosses():
    cluster, ring = fabric.domains(2, 2, scale_up=100e6, nic=10e6, nics_per_domain=1), schedule("all_reduce", "ring", 4)
    assert ring.cost(cluster, 2e6).time == pytest.approx(0.3)
    assert ring.cost(cluster, 2e6, placement=[0, 2, 1, 3]).time == pytest.approx(0.6)
    assert "nic" in ring.cost(cluster, 2e6).bottleneck


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=9))
def test_an_uneven_ring_is_paced_by_its_largest_shard(shards):
    ranks = len(shards)
    made = schedule("all_gather", "ring", ranks)
    assert ideal_time(made, shards) == pytest.approx((ranks - 1) * (LATENCY + max(shards) / BANDWIDTH))
    assert made.bytes_sent(shards) == pytest.approx(sum(shards) - np.roll(shards, -1))


@given(st.integers(2, 8), st.integers(0, 1000))
def test_a_ragged_all_to_all_sends_its_matrix(ranks, seed):
    matrix = np.random.default_rng(seed).integers(0, 10**6, (ranks, ranks))
    leaving = matrix * (1 - np.eye(ranks))
    made = schedule("alltoall", "direct", ranks)
    assert made.bytes_sent(matrix) == pytest.approx(leaving.sum(axis=1))
    assert ideal_time(made, matrix) >= max(*leaving.sum(axis=0), *leaving.sum(axis=1)) / BANDWIDTH


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: schedule("all_reduce", "rign", 4), "Did you mean ring"),
        (lambda: schedule("alltoall", "ring", 4), "Choose from direct, pairwise"),
        (lambda: schedule("sendrecv", "ring", 4), "no schedules for sendrecv"),
        (lambda: schedule("all_reduce", "hierarchical", 4), "needs domain_size"),
        (lambda: schedule("all_reduce", "ring", 4, shape=(2, 2)), "only torus takes shape"),
        (lambda: schedule("all_reduce", "torus", 5, shape=(2, 2)), "has 4 ranks, not 5"),
        (lambda: schedule("broadcast", "ring", 4, root=4), "root must be"),
        (lambda: schedule("alltoall", "direct", 10**5), "from 1 to 2,048"),
        (lambda: schedule("all_reduce", "ring", 10**4).verify(), "fewer ranks"),
        (lambda: schedule("all_reduce", "ring", 4).cost(fabric.ring(3, bandwidth=1), 1), "only 3 endpoints"),
        (lambda: schedule("all_reduce", "ring", 3).cost(fabric.ring(3, bandwidth=1), [1, 2, 3]), "one number"),
        (lambda: schedule("reduce", "ring", 3).cost(fabric.ring(3, bandwidth=1), 1, placement=[0, 0, 1]), "different"),
        (lambda: schedule("all_reduce", "switch", 4).cost(fabric.mesh_node(4, bandwidth=1), 1), "no switch"),
        (lambda: schedule("all_reduce", "ring", 4).cost("h100-sxm", 1), "takes a topology"),
        (lambda: Schedule.from_rounds("reduce", 2, [[(1, 0, [0], True)]]).verify(), "chunks="),
        (lambda: Schedule.from_rounds("reduce", 2, [[(0, 2, [0])]]), "round 1: a rank"),
        (lambda: Schedule.from_rounds("reduce", 2, [[(0, 1, 0)]]), "round 1: .* is not"),
    ],
)
def test_misuse_is_explained(use, cause):
    with pytest.raises(InputError, match=cause):
        use()


def test_switches_in_two_tiers_add_before_the_taper():
    tapered = fabric.fat_tree(24, radix=8, oversubscription=3, bandwidth=BANDWIDTH)
    cost = schedule("all_reduce", "switch", 24, pieces=10).cost(tapered, SIZE)
    assert cost.time == pytest.approx(1.1 * SIZE / BANDWIDTH)
    assert cost.link_bytes.max() == pytest.approx(SIZE)
