from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coursekit import fabric
from coursekit.errors import InputError
from coursekit.fabric.routing import route_flows
from coursekit.fabric.sharing import FlowGraph, fair_rates

ROUTINGS = ("fixed", "hashed", "sprayed")


def naive_finish(topology, flows):
    """The textbook algorithm in exact fractions: one bottleneck at a time, from scratch after every event."""
    routes = [topology.route(src, dst).tolist() for src, dst, _, _ in flows]
    ready = [Fraction(flow[3] + topology.latency[route].sum()) for flow, route in zip(flows, routes, strict=True)]
    left = {i: Fraction(flow[2]) for i, flow in enumerate(flows) if flow[2] and routes[i]}
    finish, now = list(ready), Fraction(0)
    while left:
        spare = {link: Fraction(topology.bandwidth[link]) for route in routes for link in route}
        rates, waiting = {}, {i for i in left if ready[i] <= now}
        while waiting:
            users = Counter(link for i in waiting for link in routes[i])
            share, full = min((spare[link] / count, link) for link, count in users.items())
            for i in [i for i in waiting if full in routes[i]]:
                rates[i] = share
                waiting.remove(i)
                for link in routes[i]:
                    spare[link] -= share
        step = min(left[i] / rates[i] if i in rates else ready[i] - now for i in left)
        now += step
        for i, rate in rates.items():
            left[i], finish[i] = left[i] - rate * step, now
        left = {i: size for i, size in left.items() if size}
    return [float(time) for time in finish]


def test_finish_times_equal_a_naive_reference(topology, rng):
    src, dst = rng.integers(topology.endpoints, size=(2, 30))
    sizes, starts = rng.integers(0, 10, 30) * 1e6, rng.choice([0, 0, 3e-5, 2e-4], 30)
    result = fabric.simulate(topology, src, dst, sizes, starts=starts)
    assert result.finish == pytest.approx(naive_finish(topology, list(zip(src, dst, sizes, starts, strict=True))))
    assert (result.time, result.method) == (result.finish.max(), "exact")


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(0, 6), st.integers(0, 3)), max_size=12))
def test_ties_between_starts_and_finishes(flows):
    tree = fabric.fat_tree(6, hosts_per_leaf=3, oversubscription=3, bandwidth=3)
    src, dst, sizes, starts = np.array(flows, dtype=int).reshape(-1, 4).T
    assert fabric.simulate(tree, src, dst, sizes, starts=starts).finish == pytest.approx(naive_finish(tree, flows))


@pytest.mark.parametrize("routing", ROUTINGS)
def test_bytes_are_conserved_and_the_bound_is_never_above(topology, routing, rng):
    src, dst = rng.integers(topology.endpoints, size=(2, 40))
    sizes, starts = rng.uniform(0, 1e7, 40), rng.choice([0, 1e-4], 40)
    try:
        damaged = topology.without_links([topology.route(0, topology.endpoints - 1)[1:2]])
    except InputError:
        damaged = topology.with_slow_links([0], 3)
    for one in (topology, damaged):
        exact, bound = (
            fabric.simulate(one, src, dst, sizes, starts=starts, routing=routing, method=method)
            for method in ("exact", "bound")
        )
        near, far, count = *one.link_ends.T, one.vertices
        net = np.bincount(near, exact.link_bytes, count) - np.bincount(far, exact.link_bytes, count)
        assert net == pytest.approx(np.bincount(src, sizes, count) - np.bincount(dst, sizes, count), abs=1e-3)
        assert not exact.link_bytes[one.removed].any()
        assert (exact.link_bytes / one.bandwidth).max() <= bound.time <= exact.time * (1 + 1e-9)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_every_flow_is_the_fastest_on_some_full_link(topology, routing, rng):
    src = rng.integers(topology.endpoints, size=100)
    dst = (src + rng.integers(1, topology.endpoints, 100)) % topology.endpoints
    crossings, _ = route_flows(topology, src, dst, routing, 0)
    rates, _ = fair_rates(crossings, topology.bandwidth)
    use = np.bincount(crossings.link, crossings.each(rates), topology.links) / topology.bandwidth
    assert use.max() < 1 + 1e-6
    flow, fastest = np.repeat(np.arange(100), crossings.lengths), np.zeros(topology.links)
    np.maximum.at(fastest, crossings.link, rates[flow])
    limited = (use[crossings.link] > 1 - 1e-6) & (rates[flow] > fastest[crossings.link] * (1 - 1e-6))
    assert set(flow[limited]) == set(range(100))


@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_short_cut_for_large_traffic_changes_nothing(topology, routing, all_pairs, monkeypatch):
    src, dst = (column[:150] for column in all_pairs(topology))
    plain = fabric.simulate(topology, src, dst, 1e6, routing=routing)
    monkeypatch.setattr("coursekit.fabric.sharing._MANY_CROSSINGS", 0)
    assert fabric.simulate(topology, src, dst, 1e6, routing=routing).finish == pytest.approx(plain.finish)


def test_the_bottleneck_is_named(all_pairs):
    cluster = fabric.domains(2, 4, scale_up=100e6, nic=10e6, nics_per_domain=1)
    result = fabric.simulate(cluster, *all_pairs(cluster), "1 MB")
    assert (result.time, result.bottleneck) == (pytest.approx(1.6), "nic0 → switch0")
    assert cluster.link_name(result.bottleneck_link) == result.bottleneck


def test_flows_that_move_nothing():
    node = fabric.switched_node(2, bandwidth=1, latency=0.5)
    result = fabric.simulate(node, 0, [0, 1], [9, 0], starts=2)
    assert (result.finish.tolist(), result.bottleneck_link) == ([2, 3], None)
    assert fabric.simulate(node, [], [], 5).time == 0
    assert fabric.simulate(fabric.switched_node(1, bandwidth=1), 0, 0, 5, routing="sprayed").time == 0


def test_hashing_collides_as_balls_in_bins_and_spraying_does_not():
    tree, hosts = fabric.fat_tree(2048, bandwidth=1), np.arange(2048)
    uplinks = tree.find_links("leaf", "spine", both_ways=False)
    first, again, other = (
        fabric.simulate(tree, hosts, (hosts + 32) % 2048, 1, routing="hashed", seed=seed).link_bytes[uplinks]
        for seed in (1, 1, 2)
    )
    assert first.tolist() == again.tolist() != other.tolist()
    assert np.mean(first == 0) == pytest.approx((31 / 32) ** 32, abs=0.03)
    assert fabric.simulate(tree, hosts, (hosts + 32) % 2048, 1, routing="sprayed").time == pytest.approx(1)
    assert np.count_nonzero(fabric.simulate(tree, 0, 99, [1] * 8, routing="hashed").link_bytes[uplinks]) > 4


def test_large_uneven_traffic_gets_the_labelled_bound(rng, all_pairs):
    tree = fabric.fat_tree(256, hosts_per_leaf=16, oversubscription=2, bandwidth=50e9)
    even = fabric.simulate(tree, *all_pairs(tree), 10e6)
    assert (even.method, even.time) == ("exact", pytest.approx(16 * 240 * 10e6 / (8 * 50e9)))
    sizes = rng.uniform(1e6, 1e7, 256**2)
    ragged = fabric.simulate(tree, *all_pairs(tree), sizes)
    assert ragged.method == "bound"
    assert "at least" in repr(ragged)
    with pytest.raises(InputError, match='method="bound"'):
        fabric.simulate(tree, *all_pairs(tree), sizes, method="exact")


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (([0, 1], [1, 2, 3], 1), {}, "2 sources, 3 destinations"),
        ((0, 1, np.ones((4, 4))), {}, "4×4 sizes"),
        ((-1, 1, 1), {}, "no endpoint -1"),
        ((0.5, 1, 1), {}, "whole numbers"),
        ((0, 1, -1), {}, "sizes must be zero or more"),
        ((0, 1, np.inf), {}, "sizes must be finite"),
        ((0, 1, 1), {"starts": np.nan}, "starts must be"),
        ((0, 1, 1), {"routing": "hash"}, "Did you mean hashed"),
    ],
)
def test_bad_flows_are_refused(arguments, options, cause):
    with pytest.raises(InputError, match=cause):
        fabric.simulate(fabric.ring(4, bandwidth=1), *arguments, **options)


def test_too_much_traffic_is_refused():
    everyone = np.arange(16_384)
    with pytest.raises(InputError, match="spraying splits these flows over 16,777,216 paths"):
        fabric.simulate(fabric.fat_tree(16_384, bandwidth=1), everyone, everyone[::-1], 1, routing="sprayed")
    with pytest.raises(InputError, match="25,000,000 links"):
        fabric.simulate(fabric.ring(16_384, bandwidth=1), everyone, np.roll(everyone, 8000), 1)


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 5), st.integers(0, 6), st.integers(0, 3)), max_size=12),
    st.floats(0, 4),
)
def test_flows_added_as_they_come_end_as_the_naive_reference_says(flows, pause):
    tree = fabric.fat_tree(6, hosts_per_leaf=3, oversubscription=3, bandwidth=3, latency=0.25)
    flows = sorted(((src, (src + shift) % 6, size, start) for src, shift, size, start in flows), key=lambda f: f[3])
    graph = FlowGraph(tree)
    for src, dst, size, start in flows:
        while graph.step(min(start, pause)):
            pass
        graph.add([], (src, dst), size, not_before=start)
    while graph.step():
        pass
    assert graph.ends == pytest.approx(naive_finish(tree, flows))


def test_a_flow_waits_for_those_before_it_and_a_step_stops_at_its_horizon():
    graph = FlowGraph(fabric.switched_node(3, bandwidth=1))
    first, rival = graph.add([], (0, 2), 1), graph.add([], (1, 2), 3)
    graph.add([graph.add([first, rival])], (2, 0), 5)
    assert not graph.step(1.9)
    while graph.step():
        pass
    assert (graph.starts, graph.ends, graph.busy) == ([0, 0, 4, 4], [2, 4, 4, 9], False)
