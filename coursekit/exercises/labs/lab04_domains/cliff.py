"""Exercise 4.1: an all-to-all across the edge of a domain."""

from collections.abc import Callable, Iterable
from random import Random

from coursekit.exercises.exercise import Case, Exercise
from coursekit.exercises.formulas import Slip, formula_check, scaled
from coursekit.units import GB, GiB


def _cluster(generator: Random) -> Case:
    domain_size = generator.choice([4, 8, 72])
    return {
        "size": generator.randrange(1, 9) * 10**8,
        "ranks": domain_size * generator.choice([2, 4, 8]),
        "domain_size": domain_size,
        "headline_gbytes": generator.choice([600, 900, 1800]),
        "nic_gbits": generator.choice([200, 400, 800]),
    }


def _inside_or_across(generator: Random) -> Case:
    case = _cluster(generator)
    return case | {"ranks": case["domain_size"]} if generator.choice([True, False]) else case


def _seconds(
    size: float,
    ranks: int,
    domain_size: int,
    headline_gbytes: float,
    nic_gbits: float,
    *,
    combine: Callable[[Iterable[float]], float] = max,
    kept: int = 1,
) -> float:
    inside = (domain_size - kept) / (headline_gbytes * GB / 2)
    return size / ranks * combine([inside, (ranks - domain_size) / (nic_gbits * GB / 8)])


def _both_rates(case: Case, factor: float) -> Case:
    return scaled("nic_gbits", factor)(scaled("headline_gbytes", factor)(case))


_SLIPS = (
    Slip("bits-for-bytes", "You took bits for bytes. The NIC is in Gb/s.", scaled("nic_gbits", 8)),
    Slip("both-directions", "The scale-up headline sums both directions. Halve it.", scaled("headline_gbytes", 2)),
    Slip("missing-giga", "Both rates are in giga: multiply each by 1e9.", lambda case: _both_rates(case, 1 / GB)),
    Slip("gib-for-gb", "Rates are decimal: giga is 10**9, not 2**30.", lambda case: _both_rates(case, GiB / GB)),
    Slip("nic-halved", "A NIC's rate is already for one direction.", scaled("nic_gbits", 0.5)),
    Slip(
        "sum-for-max",
        "You added the two times. The networks work at the same time, so take the longer.",
        lambda case: case | {"combine": sum},
    ),
    Slip(
        "pooled-nics",
        "Each GPU has pieces of its own to send, so it gets one NIC, not the domain's total.",
        lambda case: scaled("nic_gbits", case["domain_size"])(case),
    ),
    Slip("own-piece-sent", "A GPU keeps its own piece: d - 1 go to the domain.", lambda case: case | {"kept": 0}),
    Slip("whole-array-each", "Each peer gets size / ranks.", lambda case: scaled("size", case["ranks"])(case)),
    Slip(
        "scale-up-ignored",
        "A job inside one domain uses no NIC, but still takes time on the scale-up links.",
        scaled("headline_gbytes", float("inf")),
    ),
)

ALLTOALL = Exercise(
    id="4.1",
    title="Predict the cliff",
    hints=(
        "Stand on one GPU. How many of its pieces stay in the domain, how many leave, and which link does each use?",
        "A piece is `size / ranks`. `domain_size - 1` of them use the scale-up link and `ranks - domain_size` the NIC. "
        "The slower group decides.",
    ),
    check=formula_check(_seconds, _inside_or_across, _SLIPS),
    draw=_cluster,
)
