"""Lay a planned tree out in an illustrative machine room, and count its cables of each medium (chapter 14).

Lengths are in metres. Racks stand in rows, and a switch in the middle of what it serves, taking no space.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coursekit import specs
from coursekit.errors import InputError
from coursekit.fabric.fat_trees import Clos, TreeShape
from coursekit.fabric.wiring import Wiring
from coursekit.quantities import Floats, Ints

RACK_WIDTH = 0.6
RACKS_PER_ROW = 16
AISLE = 2.4  # between the ends of two rows
ROW_PITCH = 3.0
WITHIN_RACK = 1.5
VIA_TRAY = 4.0  # up to the overhead tray, and down again
TIERS = ("leaf", "spine", "core")
# Cheapest first, each with its row in the table of media.
MEDIA = {
    "passive-copper": "passive-copper",
    "active-copper": "active-copper",
    "multimode-fibre": "sr4",
    "single-mode-fibre": "optics-800g",
}


def rack_places(racks: int) -> Floats:
    """Each rack's x and y. Rows stand one behind another, in as many columns as make the room nearly square."""
    row, place = np.divmod(np.arange(racks), RACKS_PER_ROW)
    row_length = RACKS_PER_ROW * RACK_WIDTH + AISLE
    rows_deep = math.ceil(math.sqrt((row[-1] + 1) * row_length / ROW_PITCH))
    column, depth = np.divmod(row, rows_deep)
    return np.stack([column * row_length + place * RACK_WIDTH, depth * ROW_PITCH], axis=1)


def middles(places: Floats, switch_of: Ints) -> Floats:
    """Each switch stands in the middle of what it serves. Cable i runs from `places[i]` to `switch_of[i]`."""
    totals = np.stack([np.bincount(switch_of, weights=axis) for axis in places.T], axis=1)
    return np.asarray(totals / np.maximum(np.bincount(switch_of), 1)[:, None])


def cable_lengths(places: Floats, switch_of: Ints, *, from_nodes: bool) -> Floats:
    """Trays run along and across the rows. A leaf that serves only one rack stands in it."""
    across_floor = np.abs(places - middles(places, switch_of)[switch_of]).sum(axis=1)
    serves_one_rack = np.bincount(switch_of, weights=across_floor)[switch_of] < 1e-6
    return np.where(serves_one_rack & from_nodes, WITHIN_RACK, VIA_TRAY + across_floor).round(2)


@dataclass(frozen=True)
class CableRun:
    """A tier's cables of one medium, with their lengths in metres."""

    medium: str
    cables: int
    shortest: float
    longest: float

    @property
    def optical(self) -> bool:
        return self.medium.endswith("fibre")


@dataclass(frozen=True)
class Tier:
    """A row of switches and the cables that come up to it, in all the planes together."""

    name: str
    switches: int
    runs: tuple[CableRun, ...]

    @property
    def cables(self) -> int:
        return sum(run.cables for run in self.runs)


def reaches(link_rate: float, *, co_packaged: bool) -> dict[str, float]:
    """The media that can carry a link, and how far. Single-mode fibre is the last resort at any rate."""
    table, usable = specs.table("media"), {}
    for medium, row in MEDIA.items():
        # A switch with co-packaged optics has no sockets for anything but fibre.
        if medium == "single-mode-fibre" or (not co_packaged and link_rate <= float(table[row, "rate"])):
            usable[medium] = float(table[row, "reach"])
    return usable


def wire(
    plan: TreeShape,
    *,
    nics: int,
    final_nics: int,
    nics_per_rack: int,
    reach: dict[str, float],
    lengths: Sequence[float],
) -> tuple[Tier, ...]:
    """The part of a tree for `final_nics` that the first `nics` need. `lengths`, by tier, overrule the floor plan."""
    wiring = Wiring(final_nics, "nic")
    one_plane = Clos(wiring, wiring.endpoints, replace(plan, planes=1), 1.0, 0.0)
    tree = wiring.finish("one plane", one_plane, domain_size=1, floor=0.0)
    cables = np.sort(tree.link_ends[::2], axis=1)  # each tier is numbered after the one below it
    places = rack_places(-(-final_nics // nics_per_rack))[np.arange(final_nics) // nics_per_rack]
    bought, first, tiers = np.arange(final_nics) < nics, 0, []
    for level, name in enumerate(TIERS[: plan.tiers]):
        after = first + tree.parts[level][1]
        lower, upper = (cables[(cables[:, 0] >= first) & (cables[:, 0] < after)] - (first, after)).T
        metres = cable_lengths(places[lower], upper, from_nodes=level == 0)
        if level < len(lengths):
            metres[:] = lengths[level]
        laid = bought[lower]
        places, bought, first = middles(places[lower], upper), np.bincount(upper, weights=laid) > 0, after
        tiers.append(Tier(name, plan.planes * int(bought.sum()), tuple(_runs(name, metres[laid], reach, plan.planes))))
    return tuple(tiers)


def _runs(tier: str, metres: Floats, reach: dict[str, float], planes: int) -> Iterator[CableRun]:
    """Each cable is of the cheapest medium that reaches."""
    if metres.max() > (furthest := max(reach.values())):
        raise InputError(f"a cable to a {tier} is {metres.max():,g} m long, and no medium goes past {furthest:,g} m.")
    choice = np.searchsorted(list(reach.values()), metres)
    for index, medium in enumerate(reach):
        if len(chosen := metres[choice == index]):
            yield CableRun(medium, planes * len(chosen), float(chosen.min()), float(chosen.max()))
