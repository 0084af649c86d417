import numpy as np
import pytest
from benchmarks.fabric_simgrid import finish_times

from coursekit import fabric

pytestmark = [pytest.mark.simgrid, pytest.mark.slow]


def check(topology, rng, flows, *, ragged=True, stagger=0.0, routing="hashed"):
    src, dst = np.nonzero(~np.eye(topology.endpoints, dtype=bool))
    chosen = rng.permutation(len(src))[:flows]
    src, dst = src[chosen], dst[chosen]
    sizes = rng.integers(1e6, 2e7, len(src)) if ragged else 1e7
    options = {"starts": rng.uniform(0, stagger, len(src)), "routing": routing}
    ours = fabric.simulate(topology, src, dst, sizes, **options)
    assert ours.method == "exact"
    assert ours.finish == pytest.approx(finish_times(topology, src, dst, sizes, **options)[0], rel=0.01)


@pytest.mark.parametrize(("ragged", "routing"), [(False, "fixed"), (False, "hashed"), (True, "hashed")])
def test_1200_flows_on_an_oversubscribed_fat_tree(ragged, routing, rng):
    tree = fabric.fat_tree(64, hosts_per_leaf=16, oversubscription=2, bandwidth=50e9)
    check(tree, rng, 1200, ragged=ragged, routing=routing)


@pytest.mark.parametrize(
    "topology",
    [
        fabric.from_system("h100-sxm", gpus=64, radix=8, latency=0),
        fabric.torus((4, 4, 8), twist=True, bandwidth=45e9).with_slow_links([0, 7], 5).without_links([20, 21]),
        fabric.dragonfly(5, routers_per_group=4, hosts_per_router=2, bandwidth=25e9),
        # SimGrid favours flows with short round trips, as TCP does, so latency is compared on equal paths.
        fabric.switched_node(24, bandwidth=450e9, latency=1e-4),
    ],
    ids=["rails", "damaged torus", "dragonfly", "latency"],
)
def test_staggered_ragged_flows(topology, rng):
    check(topology, rng, 500, stagger=1e-3)
