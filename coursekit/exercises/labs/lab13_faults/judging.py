"""Exercises 13.1 and 13.2: what a healthy cluster should reach, and whom pairwise runs accuse."""

from itertools import combinations, cycle, product
from random import Random

from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.formulas import Slip, formula_check, scaled
from coursekit.exercises.outputs import wrong_type
from coursekit.exercises.verdicts import Mistake
from coursekit.units import GB

_NODES = [
    {"headline_gbytes": headline, "nics": nics, "nic_gbits": gbits}
    for headline, gbits in [(600, 200), (900, 400), (1800, 400), (400, 400), (600, 800)]
    for nics in (8, 4)
]


def _ceiling(headline_gbytes: float, nics: int, nic_gbits: float) -> float:
    return min(headline_gbytes / 2, nics * nic_gbits / 8)


_SLIPS = (
    Slip("bits-for-bytes", "You took bits for bytes. The NICs are in Gb/s.", scaled("nic_gbits", 8)),
    Slip("both-directions", "The scale-up headline sums both directions. Halve it.", scaled("headline_gbytes", 2)),
    Slip("one-nic", "An all-reduce uses all of a node's NICs at once.", lambda case: case | {"nics": 1}),
    Slip(
        "eight-nics", "That suits eight NICs alone. Add up `nics` of them, in bytes.", lambda case: case | {"nics": 8}
    ),
    Slip("scale-up-ignored", "The same bytes must also go round inside the node.", scaled("headline_gbytes", 1e9)),
    Slip(
        "bytes-for-gigabytes",
        "Give GB/s this time, as nccl-tests prints it.",
        lambda case: scaled("nic_gbits", GB)(scaled("headline_gbytes", GB)(case)),
    ),
)


def _check_ceiling(answer: Answer, generator: Random) -> None:
    """Every node in turn: a slip in either network shows only on those where that one is the slower."""
    nodes = cycle(_NODES)
    formula_check(_ceiling, lambda _: next(nodes), _SLIPS)(answer, generator)


CEILING = Exercise(
    id="13.1",
    title="What should it reach?",
    hints=(
        "A ring passes through two networks, and the slower decides.",
        "Take the smaller of half the headline, and all of the NICs together in bytes.",
    ),
    check=_check_ceiling,
    draw=lambda generator: dict(generator.choice(_NODES)),
)


# The sick nodes and whether a path is bad; then the share that a slow run keeps, at both ends of what is promised.
_CLUSTERS = list(product([(1, False), (0, False), (2, False), (0, True), (1, True), (3, False)], [0.6, 0.2]))


def _check_blame(answer: Answer, generator: Random) -> None:
    for (sick_count, bad_path), kept in _CLUSTERS:
        nodes, healthy = [f"node{number}" for number in generator.sample(range(1, 99), 7)], generator.uniform(20, 400)
        sick, path = set(nodes[:sick_count]), set(nodes[-2:]) if bad_path else set()
        # One sound node is always at the bottom of the healthy range, and the others reach its top.
        shares = dict.fromkeys(nodes, 1.0) | {nodes[3]: 0.955} | dict.fromkeys(sick, kept)
        rates = {
            (a, b): healthy * generator.uniform(0.995, 1) * (kept if path == {a, b} else min(shares[a], shares[b]))
            for a, b in combinations(sorted(nodes), 2)
        }
        got = call(answer, dict(rates))
        if not (isinstance(got, set | list | tuple) and all(isinstance(name, str) for name in got)):
            raise wrong_type(got, "Return a set of names, which may be empty.")
        if strangers := set(got) - set(nodes):
            raise Mistake("wrong-type", f"Return the nodes' names as you were given them. {min(strangers)!r} is none.")
        if accused := set(got) - sick:
            name = min(accused)
            if name in path and not sick:
                raise Mistake("path-blamed", f"{name} is slow with one partner only. That is a fault between them.")
            raise Mistake("innocent-blamed", f"{name} was within 5% of the best with some partner, so it is sound.")
        if missed := sick - set(got):
            crowded = f" {sick_count} of 7 are sick here, so even the median run is slow." * (sick_count > 1)
            raise Mistake("culprit-missed", f"{min(missed)} gets at most {kept:.0%} of the best rate.{crowded}")


BLAME = Exercise(
    id="13.2",
    title="Name the slow nodes",
    hints=(
        "A slow run accuses two nodes. A fast run clears both.",
        "Find each node's *best* rate, and compare it with the best of all.",
    ),
    check=_check_blame,
)
