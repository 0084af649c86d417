"""Exercises 4.4 and 4.5: from modelled measurements, with noise, back to the wiring."""

from collections.abc import Iterator
from itertools import chain, product
from random import Random
from typing import Any

import numpy as np

from coursekit import fabric
from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.outputs import wrong_type
from coursekit.exercises.verdicts import Mistake
from coursekit.quantities import Floats
from coursekit.units import GB, MB, format_rate

_NOISE = 0.1
_EXTREMES = (1 - _NOISE, 1 + _NOISE)
_LINKS = (450 * GB, 64 * GB, 25 * GB, GB, 10 * MB)
_SIGNATURES = {
    "switch": "A switch gives about the same rate in all three experiments.",
    "mesh": "In a mesh, more peers bring more links into use, so the rate to all is several times the rate to one.",
    "tree": "In a tree the crossing transfers share a link, so each gets a fraction of what one pair got alone.",
}


def _three_rates(kind: str, gpus: int) -> list[float]:
    """The chapter's three experiments, on links whose rate is 1."""
    node = {
        "switch": fabric.switched_node(gpus, bandwidth=1),
        "mesh": fabric.mesh_node(gpus, bandwidth=1),
        "tree": fabric.pcie_node(gpus, bandwidth=1, gpus_per_switch=2, sockets=2),
    }[kind]
    everyone = list(range(gpus))
    opposite = everyone[gpus // 2 :] + everyone[: gpus // 2]
    experiments = [([0], [gpus // 2]), ([0] * (gpus - 1), everyone[1:]), (everyone, opposite)]
    return [senders.count(0) / fabric.simulate(node, senders, receivers, 1).time for senders, receivers in experiments]


def _check_wiring(answer: Answer, generator: Random) -> None:
    exact = {(kind, gpus): _three_rates(kind, gpus) for gpus in (8, 4) for kind in _SIGNATURES}
    # No noise first, so that the first case to fail is the plainest. Then each rate at either extreme.
    errors = [(1, 1, 1), *product(_EXTREMES, repeat=3)]
    for error, link, (kind, gpus) in product(errors, _LINKS, exact):
        rates = (link * np.multiply(exact[kind, gpus], error)).tolist()
        got = call(answer, *rates)
        if not isinstance(got, str) or got.lower() not in _SIGNATURES:
            raise wrong_type(got, 'Return "switch", "mesh" or "tree".')
        if got.lower() != kind:
            seen = "one_pair={}, to_all={}, all_cross={}".format(*map(format_rate, rates))
            raise Mistake(
                f"{kind}-missed",
                f"A {kind} of {gpus} GPUs gave {seen}, and you called it a {got}. {_SIGNATURES[kind]} Compare the "
                f"rates with each other, not with fixed figures, and allow for {_NOISE:.0%} of noise in each.",
            )


def _groups(got: Any) -> list[list[int]]:
    try:
        return sorted(sorted(int(rank) for rank in group) for group in got)
    except (TypeError, ValueError):
        raise wrong_type(got, "Return a list of lists of ranks, such as [[0, 2], [1, 3]].") from None


def _matrices(domain_of: list[int], generator: Random) -> Iterator[Floats]:
    """Fast links of 1. The first is plain; the rest have the least contrast and the most noise that are allowed."""
    ranks = len(domain_of)
    draws = np.reshape(generator.choices(_EXTREMES, k=ranks**2), (ranks, ranks))
    one_way = np.where(np.tri(ranks), *_EXTREMES)
    one_pair = np.where(np.add.outer(range(ranks), range(ranks)) == 1, *_EXTREMES[::-1])
    for contrast, noise in [(18, 1), *product((18, 3), (draws, one_way, one_pair, 2 - one_pair))]:
        yield np.where(np.equal.outer(domain_of, domain_of), 1, 1 / contrast) * noise * (1 - np.eye(ranks))


def _check_domains(answer: Answer, generator: Random) -> None:
    alike = "If the rates differ only by noise, there is just one domain."
    layouts = [
        ("wrong-value", [0] * 4 + [1] * 4, "Group the ranks whose rate to each other is near the matrix's fastest."),
        ("assumes-order", [0, 1, 1, 0, 1, 0, 0, 1], "Ranks need not be numbered domain by domain."),
        ("assumes-equal-domains", [0, 1, 2, 0, 0, 2, 1, 0, 2, 0], "There can be any number of domains, of any sizes."),
        ("lone-rank", [0, 1, 1, 1, 2, 1, 1, 1], "A rank with no fast link is a domain by itself."),
        ("always-splits", [0] * 8, alike),
        ("always-splits", [0] * 2, alike),
    ]
    for name, domain_of, advice in layouts:
        right = sorted([rank for rank, home in enumerate(domain_of) if home == domain] for domain in set(domain_of))
        for index, matrix in enumerate(_matrices(domain_of, generator)):
            got = {link: _groups(call(answer, link * matrix)) for link in _LINKS}
            link = next((link for link in _LINKS if got[link] != right), None)
            if link is None:
                continue
            if any(groups != got[link] for groups in got.values()):
                name, advice = "fixed-threshold", "Do not fix a rate in advance: take the scale from the matrix."
            elif index and len(right) > 1:
                name = "threshold-in-the-noise"
                advice = f"Put the line between fast and slow where {_NOISE:.0%} of noise cannot carry a link over it."
            elif not index and sorted(chain(*got[link])) != list(range(len(matrix))):
                name = "not-a-partition"
                advice = (
                    "Each rank should appear exactly once. It belongs to its own domain, although the diagonal is "
                    "zero. And judge each link against the fastest in the whole matrix: a lone rank's best is slow."
                )
            rates = link * matrix[matrix > 0]
            seen = f"With links from {format_rate(rates.min())} to {format_rate(rates.max())}"
            raise Mistake(name, f"{seen}, the domains {right} came out as {got[link]}. {advice}")


WIRING = Exercise(
    id="4.4",
    title="Name the wiring",
    hints=(
        "Divide the other two rates by `one_pair`. What are the ratios for each wiring, on as few as four GPUs?",
        "On four GPUs, a mesh has `to_all` three times `one_pair`, and a tree has `all_cross` half of it. Put your "
        "thresholds about midway between those and 1.",
    ),
    check=_check_wiring,
)
DOMAINS = Exercise(
    id="4.5",
    title="Find the domains",
    hints=(
        "Call a link fast if it has more than half of the largest rate in the matrix.",
        "A rank's domain is itself and everyone to whom it has a fast link. Collect those for every rank, and drop the "
        "repeats.",
    ),
    check=_check_domains,
)
