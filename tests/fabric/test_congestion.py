from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coursekit import fabric
from coursekit.errors import InputError
from coursekit.fabric import congestion
from coursekit.fabric.congestion import queues

LOSSLESS = ["credits", "pfc", "dcqcn", "admission"]
PACKET = 4096


@pytest.mark.parametrize(("balls", "bins"), [(1, 3), (2, 2), (5, 3), (4, 5), (6, 1)])
def test_the_fullest_bin_is_what_trying_every_throw_gives(balls, bins):
    throws = [np.bincount(throw).max() for throw in product(range(bins), repeat=balls)]
    assert congestion.fullest_bin(balls, bins) == pytest.approx(np.mean(throws))


@pytest.mark.parametrize("queue_pairs", [1, 4, 64])
def test_hashing_agrees_with_balls_in_bins_here_and_in_the_flow_simulator(queue_pairs):
    exact = congestion.fullest_bin(16 * queue_pairs, 16) / queue_pairs
    assert congestion.collision_slowdown(16, 16, queue_pairs=queue_pairs, trials=4000).mean() == pytest.approx(
        exact, rel=0.02
    )
    tree, sources = fabric.fat_tree(32, bandwidth=1, radix=32, hosts_per_leaf=16), np.repeat(np.arange(16), queue_pairs)
    options = {"routing": "hashed", "method": "bound"}
    times = [
        fabric.simulate(tree, sources, sources + 16, 1 / queue_pairs, seed=seed, **options).time for seed in range(300)
    ]
    assert np.mean(times) == pytest.approx(exact, rel=0.05)


def test_flowlets_even_out_the_luck_but_leave_paths_idle():
    whole, some, many = (
        congestion.collision_slowdown(16, 16, flowlets=count, trials=100).mean() for count in (1, 4, 32)
    )
    assert whole > some > many > 1.5
    assert congestion.collision_slowdown(1, 4, flowlets=5) == pytest.approx(1)
    assert congestion.collision_slowdown(3, 1, flowlets=5) == pytest.approx(3)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    scheme=st.sampled_from(["drop", *LOSSLESS]),
    senders=st.integers(1, 6),
    packets=st.integers(1, 150),
    spare=st.integers(1, 100),
    stagger=st.sampled_from([0, 3e-6]),
    seed=st.integers(0, 99),
)
def test_bytes_are_conserved_and_the_lossless_lose_none(scheme, senders, packets, spare, stagger, seed):
    buffer = (queues.headroom(senders + 1, 12) + spare) * PACKET
    run = congestion.simulate_incast(
        scheme, senders=senders, size=packets * PACKET, buffer=buffer, stagger=stagger, seed=seed
    )
    assert run.sent == run.delivered[-1].sum() + run.dropped + run.discarded + run.in_flight
    assert (run.delivered[-1, :-1] == packets * PACKET).all()
    assert run.time >= run.ideal and run.queue.max() <= buffer
    assert scheme == "drop" or run.dropped == run.discarded == 0


def test_pfc_without_its_headroom_does_drop(monkeypatch):
    monkeypatch.setattr(queues, "headroom", lambda width, delay: 1)
    assert congestion.simulate_incast("pfc", size=1e6).dropped > 0


def test_each_scheme_has_its_signature():
    runs = {scheme: congestion.simulate_incast(scheme) for scheme in ["drop", *LOSSLESS]}
    assert runs["drop"].time > 1.3 * runs["drop"].ideal and runs["drop"].victim_share > 0.99
    for scheme in ("credits", "pfc"):
        assert runs[scheme].time < 1.02 * runs[scheme].ideal and runs[scheme].victim_share < 0.2
    assert runs["dcqcn"].victim_share > 0.5 and runs["dcqcn"].pauses < runs["pfc"].pauses
    assert runs["admission"].pauses == 0 and runs["admission"].victim_share > 0.99
    assert runs["admission"].time < 1.02 * runs["admission"].ideal


@pytest.mark.parametrize("scheme", LOSSLESS)
def test_a_late_sender_comes_to_its_fair_share(scheme):
    run = congestion.simulate_incast(scheme, senders=3, size=80e6, stagger=1e-4)
    before, after = (run.delivered[np.searchsorted(run.times, time), :-1] for time in (1e-3, 4e-3))
    assert (after - before) / 3e-3 / 50e9 == pytest.approx([1 / 3] * 3, rel=0.15)


def test_a_seed_gives_the_same_run_again():
    first, again, other = (congestion.simulate_incast("drop", size=5e5, seed=seed).delivered for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_stragglers():
    assert congestion.chance_of_any(2, 0.1) == pytest.approx(0.19)
    assert congestion.straggler_slowdown([1, 10**6], 0.001, 2) == pytest.approx([1.001, 2])
    assert congestion.slowest_of([1, 2]) == pytest.approx([0, 1 / np.sqrt(np.pi)], abs=1e-9)
    drawn = np.random.default_rng(0).normal(size=(2000, 1024)).max(axis=1).mean()
    assert congestion.slowest_of(1024) == pytest.approx(drawn, rel=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: congestion.simulate_incast("tcp"), "unknown scheme"),
        (lambda: congestion.simulate_incast("pfc", senders=32), "needs a buffer of at least"),
        (lambda: congestion.simulate_incast("pfc", size=1e12), "Send less"),
        (lambda: congestion.collision_slowdown(8, 8, queue_pairs=2, flowlets=2), "not both"),
        (lambda: congestion.collision_slowdown(10**4, 8, flowlets=100), "too much"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
