"""Exercise 5.1: the time of a two-level all-reduce."""

from collections.abc import Callable, Iterable
from random import Random

from coursekit.exercises.exercise import Case, Exercise
from coursekit.exercises.formulas import Slip, formula_check, scaled
from coursekit.units import GB


def _cluster(generator: Random) -> Case:
    return {
        "size": generator.randrange(1, 20) * 10**8,
        "nodes": generator.choice([2, 4, 16, 128]),
        "gpus_per_node": generator.choice([4, 8]),
        "headline_gbytes": generator.choice([600, 900, 1800]),
        "nics": generator.choice([1, 2, 4]),
        "nic_gbits": generator.choice([100, 200, 400]),
    }


def _seconds(
    size: float,
    nodes: int,
    gpus_per_node: int,
    headline_gbytes: float,
    nics: int,
    nic_gbits: float,
    *,
    combine: Callable[[Iterable[float]], float] = sum,
) -> float:
    inside = (1 - 1 / gpus_per_node) / (headline_gbytes * GB / 2)
    return 2 * size * combine([inside, (1 - 1 / nodes) / (nics * nic_gbits * GB / 8)])


_SLIPS = (
    Slip("bits-for-bytes", "You took bits for bytes. The NICs are in Gb/s.", scaled("nic_gbits", 8)),
    Slip(
        "both-directions",
        "Your time inside the node is half what it should be. The headline sums both directions, so halve it; and "
        "there are two phases inside, each of one lap.",
        scaled("headline_gbytes", 2),
    ),
    Slip("one-lap", "That is half the time. Each level is an all-reduce, which is two laps.", scaled("size", 0.5)),
    Slip("nic-halved", "A NIC's rate is already for one direction.", scaled("nic_gbits", 0.5)),
    Slip(
        "missing-giga",
        "Both rates are in giga: multiply them by 1e9.",
        lambda case: scaled("nic_gbits", 1 / GB)(scaled("headline_gbytes", 1 / GB)(case)),
    ),
    Slip(
        "many-ranks",
        "Twice the size is right only for long rings. Keep each level's factor of (members - 1) / members.",
        lambda case: case | {"nodes": float("inf"), "gpus_per_node": float("inf")},
    ),
    Slip("one-nic", "The shards leave through all of the node's NICs at once.", lambda case: case | {"nics": 1}),
    Slip(
        "nic-per-gpu",
        "A node's shards add up to the whole array, and they share `nics` NICs, which may be fewer than its GPUs.",
        lambda case: case | {"nics": case["gpus_per_node"]},
    ),
    Slip(
        "one-lap-outside", "The nodes all-reduce their shards, which is two laps and not one.", scaled("nic_gbits", 2)
    ),
    Slip(
        "all-ranks-outside",
        "The ring between nodes has one member in each node, so its factor uses `nodes`, not all the ranks.",
        lambda case: scaled("nodes", case["gpus_per_node"])(case),
    ),
    Slip("pipelined", "That is the pipelined time. Here the phases take turns.", lambda case: case | {"combine": max}),
    Slip("inside-ignored", "The two phases inside the node take time too.", scaled("headline_gbytes", float("inf"))),
)

TWO_LEVEL_TIME = Exercise(
    id="5.1",
    title="Predict two levels",
    hints=(
        "The first and last phases together cost what an all-reduce inside one node does.",
        "Seen from outside, a node is one rank with the whole array and a link of `nics` times the NIC's rate. Add an "
        "all-reduce among `nodes` such ranks.",
    ),
    check=formula_check(_seconds, _cluster, _SLIPS),
    draw=_cluster,
)
