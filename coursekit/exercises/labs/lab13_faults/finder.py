"""Exercise 13.5: every fault in turn, in a simulated cluster, and a budget of measurements with which to find each."""

from dataclasses import replace
from functools import cache
from itertools import product
from operator import index
from random import Random
from typing import Any

from coursekit import fabric, specs
from coursekit.errors import InputError
from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Case, Exercise
from coursekit.exercises.outputs import wrong_type
from coursekit.exercises.verdicts import Mistake
from coursekit.units import GB

_GPUS = 8
Fault = tuple[str, int | None]
_FAULTS: list[Fault] = [
    ("healthy", None),
    ("spine", None),
    *(("nvlink", node) for node in range(_GPUS // 2)),
    *(("nic", gpu) for gpu in range(_GPUS)),
]


@cache
def _healthy() -> fabric.Topology:
    node = replace(specs.system("h100-sxm"), name="Small nodes", gpus_per_node=2, domain_size=2, nics_per_node=2)
    return fabric.from_system(node, gpus=_GPUS, network="fat_tree", nics_per_leaf=4, latency=0)


def _damaged(healthy: fabric.Topology, fault: Fault, factor: float) -> fabric.Topology:
    kind, which = fault
    if kind == "healthy":
        return healthy
    source, links = {
        "nvlink": (f"nvswitch{which}", "scale_up"),
        "nic": (f"nic{which}", "nic"),
        "spine": ("leaf", "spine"),
    }[kind]
    return healthy.with_slow_links(healthy.find_links(source, kind=links), factor)


class _Meter:
    """The learner's `measure`. The lab describes the exercise from its `budget` and its `healthy` cluster."""

    budget = 6

    def __init__(self, fault: Fault, factor: float) -> None:
        self.healthy, self.readings = _healthy(), list[str]()
        self._cluster = _damaged(self.healthy, fault, factor)

    @staticmethod
    def checked(pairs: Any) -> list[tuple[int, int]]:
        """`pairs` as a list, or an error if they cannot be measured."""
        try:
            flows = [(index(a), index(b)) for a, b in pairs]
        except (TypeError, ValueError):
            flows = []
        if not 0 < len(flows) <= _GPUS**2 or any(a == b or not {a, b} <= set(range(_GPUS)) for a, b in flows):
            raise InputError(
                f"measure takes a list of 1 to {_GPUS**2} pairs of different GPUs from 0 to {_GPUS - 1}, such as "
                f"[(0, 2), (1, 3)], and not {pairs!r:.80}."
            )
        return flows

    def __call__(self, pairs: Any) -> float:
        try:
            pairs = self.checked(pairs)
        except InputError as error:
            raise Mistake("bad-pairs", str(error)) from None
        if len(self.readings) == self.budget:
            raise Mistake(
                "over-budget", f"That is more than {self.budget} measurements. Test many pairs at once, and halve."
            )
        senders, receivers = zip(*pairs, strict=True)
        rate = 1 / fabric.simulate(self._cluster, senders, receivers, GB).time
        self.readings.append(f"  {pairs}: {rate:.0f} GB/s")
        return rate


def _one_slow_nic(generator: Random) -> Case:
    return {"measure": _Meter(("nic", generator.randrange(_GPUS)), generator.uniform(1.5, 4))}


def _check(answer: Answer, generator: Random) -> None:
    # Each fault at its mildest, which a low threshold misses, and then severe.
    cases = list(product(_FAULTS, [1.501, 4]))
    generator.shuffle(cases)
    for fault, factor in cases:
        measure = _Meter(fault, factor)
        got = call(answer, measure)
        if not (isinstance(got, tuple) and len(got) == 2 and str(got[0]) in dict(_FAULTS)):
            raise wrong_type(got, f'Return a pair, such as ("nic", 5), that starts with one of {list(dict(_FAULTS))}.')
        if got != fault:
            name = "wrong-place" if got[0] == fault[0] else "fault-missed" if got[0] == "healthy" else "wrong-layer"
            readings = "\n".join(measure.readings) or "  nothing"
            raise Mistake(name, f"The cluster was {fault}, and you said {got}. You measured:\n{readings}")


FINDER = Exercise(
    id="13.5",
    title="Find the fault",
    hints=(
        "Work upwards. One measurement can clear every NVLink, and another every NIC, if no pair in it uses a spine.",
        "Halving four pairs takes two measurements. A slow pair of NICs then has two suspects: try one of them with a "
        "partner that you know to be good, on the same leaf but in another node.",
    ),
    check=_check,
    draw=_one_slow_nic,
)
