"""Exercises 14.5 and 14.6: trials that no slow link can hide from, and the verdict on them."""

from collections.abc import Callable, Collection
from itertools import compress
from operator import index
from random import Random
from typing import Any

import numpy as np

from coursekit import fabric
from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.outputs import wrong_type
from coursekit.exercises.verdicts import Mistake
from coursekit.quantities import Floats
from coursekit.units import MB

_MOST_TRIALS = 3
_NOTICEABLE = 1.25
_TREES = [(1, 2, 3), (3, 3, 3), (1, 2, 4), (3, 6, 3), (1, 2, 2), (1, 4, 2), (2, 4, 4)]  # taper, hosts per leaf, leaves
_ADVICE = {
    "nic-untested": "No trial uses it. Every host must both send and receive.",
    "uplink-untested": "No trial uses it. Have every host send to another leaf at once.",
    "nic-hidden": "Its flows were held back by something else, such as the taper. Add a trial inside the leaves.",
    "uplink-hidden": "Its flows were held back by something else. Let no host send or receive twice in one trial.",
}


def _as_trials(got: Any, hosts: int) -> list[Any]:
    try:
        # A trial is read twice, so a zip or a generator, which has no length, will not do.
        trials = [np.array([(index(a), index(b)) for a, b in flows]).reshape(len(flows), 2) for flows in got.values()]
    except (AttributeError, TypeError, ValueError):
        raise wrong_type(got, "Return a dictionary from names to lists of (sender, receiver) pairs.") from None
    if len(trials) > _MOST_TRIALS:
        raise Mistake("too-many", f"That is {len(trials)} trials, and you may have {_MOST_TRIALS}. Run flows together.")
    if any(((flows < 0) | (flows >= hosts)).any() or (flows[:, 0] == flows[:, 1]).any() for flows in trials):
        raise Mistake("bad-flow", f"Each flow must join two different hosts, from 0 to {hosts - 1}.")
    if not all(map(len, trials)):
        raise Mistake("empty-trial", "One of your trials has no flows, and so no rate. Leave it out.")
    return trials


def _times(tree: fabric.Topology, trials: list[Any]) -> Floats:
    return np.array([fabric.simulate(tree, flows[:, 0], flows[:, 1], 1).time for flows in trials])


def _check_trials(answer: Answer, generator: Random) -> None:
    for taper, per_leaf, count in _TREES:
        tree = fabric.fat_tree(count * per_leaf, bandwidth=1, hosts_per_leaf=per_leaf, oversubscription=taper)
        leaves = np.arange(tree.endpoints).reshape(count, per_leaf).tolist()
        trials = _as_trials(call(answer, leaves), tree.endpoints)
        healthy = _times(tree, trials)
        used = {link for flows in trials for a, b in flows for link in tree.route(a, b).tolist()}
        for link in range(tree.links):
            if not (_times(tree.with_slow_links([link], 2), trials) > _NOTICEABLE * healthy).any():
                kind = "nic" if tree.link_kind(link) == "nic" else "uplink"
                name = f"{kind}-hidden" if link in used else f"{kind}-untested"
                raise Mistake(
                    name,
                    f"With the leaves {leaves} at {taper}:1, the link {tree.link_name(link)} ran at half speed, and "
                    f"none of your trials noticed. {_ADVICE[name]}",
                )


_NAMES = ["inside", "across", "back", "ring"]
# Each trial's share of its promise, and the tolerance.
_RESULTS = [
    ([0.95, 0.92, 1, 0.97], 0.1),
    ([1, 1, 0.8, 1], 0.1),
    ([1.3, 1, 1, 1], 0.1),
    ([0.5, 1, 0.6, 1], 0.1),
    ([0.8, 1, 0.6, 1], 0.25),
    ([0.78, 0.05, 0.74, 1], 0.25),
    ([0.97, 0.99, 1, 1], 0.02),
]
Rule = Callable[[Floats, float], Collection[bool]]  # which trials fail
_WRONG_RULES: list[tuple[str, Rule, str]] = [
    ("false-alarm", lambda shares, _: shares < 1, "A trial may fall short of its promise by the tolerance."),
    ("inverted", lambda shares, slack: shares >= 1 - slack, "Those are the trials that passed."),
    ("tolerance-as-floor", lambda shares, slack: shares < slack, "The tolerance is the share that may be missing."),
    ("faster-fails", lambda shares, slack: abs(shares - 1) > slack, "A trial that beats its promise has not failed."),
    ("fixed-tolerance", lambda shares, _: shares < 0.9, "Use the tolerance that you are given."),
    (
        "averaged",
        lambda shares, slack: [shares.mean() < 1 - slack] * len(shares),
        "Judge each trial by itself: an average hides one slow link.",
    ),
    (
        "first-only",
        lambda shares, slack: (short := shares < 1 - slack) & (short.cumsum() == 1),
        "Name every trial that falls short.",
    ),
]


def _failing(rule: Rule) -> list[list[str]]:
    return [sorted(compress(_NAMES, rule(np.array(shares), tolerance))) for shares, tolerance in _RESULTS]


def _check_shortfalls(answer: Answer, generator: Random) -> None:
    got = []
    for shares, tolerance in _RESULTS:
        # In another order, and far apart, so that a trial passes only against the promise of its own name.
        promised = {name: generator.uniform(5, 10) * MB * 10**place for place, name in enumerate(reversed(_NAMES))}
        measured = {name: share * promised[name] for name, share in zip(_NAMES, shares, strict=True)}
        names = call(answer, measured, promised, tolerance)
        if not isinstance(names, list | tuple | set):
            raise wrong_type(names, "Return a list of names, which may be empty.")
        got.append(sorted(map(str, names)))
    right = _failing(lambda shares, slack: shares < 1 - slack)
    for (shares, tolerance), given, wanted in zip(_RESULTS, got, right, strict=True):
        if given != wanted:
            known = ((name, advice) for name, rule, advice in _WRONG_RULES if _failing(rule) == got)
            mistake, advice = next(known, ("wrong-value", "Hold each rate to the promise of the same name."))
            seen = ", ".join(f"{name} {share:.0%}" for name, share in zip(_NAMES, shares, strict=True))
            raise Mistake(
                mistake,
                f"The trials reached these shares of their promises: {seen}. At a tolerance of {tolerance} the answer "
                f"is {wanted}, and you gave {given}. {advice}",
            )


TRIALS = Exercise(
    id="14.5",
    title="Trials that miss nothing",
    hints=(
        "A slow link shows only in a trial in which it is the bottleneck. What is the bottleneck when all traffic "
        "crosses a tapered spine? What is it when none does?",
        "Two trials are enough. In one, each host sends to the next on its own leaf. In the other, each sends to the "
        "host in the same place on the next leaf.",
    ),
    check=_check_trials,
)
SHORTFALLS = Exercise(
    id="14.6",
    title="The verdict",
    hints=(
        "Each trial has a promise of its own, under the same name. Only falling short of it is a failure.",
        "Keep the names for which `measured[name] < (1 - tolerance) * promised[name]`.",
    ),
    check=_check_shortfalls,
)
