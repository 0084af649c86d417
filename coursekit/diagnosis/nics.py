"""Which of a node's ports carry its GPUs' traffic, and what they would give if all were well."""

import re
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from coursekit.readers.ports import Port, Ports
from coursekit.units import GB

GBPS = GB / 8  # bytes per second in 1 Gb/s
# The fastest port of each ConnectX, in Gb/s, by the part number that the tools print.
_RATINGS = {"4115": 100, "4119": 100, "4121": 100, "4123": 200, "4129": 400, "4131": 800}


class Nics(NamedTuple):
    ports: int
    bandwidth: float  # of each, in bytes per second

    @property
    def total(self) -> float:
        return self.ports * self.bandwidth


class Family(NamedTuple):
    """A node's ports of one model and link layer."""

    ports: list[Port]

    @property
    def active(self) -> list[Port]:
        return [port for port in self.ports if port.active]

    @property
    def kind(self) -> tuple[str | None, str | None]:
        return self.ports[0].model, self.ports[0].link_layer

    @property
    def is_infiniband(self) -> bool:
        return self.ports[0].link_layer == "InfiniBand"

    @property
    def rate(self) -> float:
        """The best among the active ports, in Gb/s. 0 if the listing gives none."""
        return max((port.rate or 0 for port in self.active), default=0)

    @property
    def fastest(self) -> list[Port]:
        rate = self.rate
        return [port for port in self.active if (port.rate or 0) == rate]

    @property
    def rating(self) -> float:
        return _RATINGS.get((self.ports[0].model or "").removeprefix("MT"), 0)

    @property
    def is_large(self) -> bool:
        """Large enough to be a compute fabric. Four Ethernet ports are often two cards for storage."""
        return len(self.ports) >= (4 if self.is_infiniband else 8)

    @property
    def wanted(self) -> int:
        """How many should be active. Fabrics come in fours and eights, and many cards have a spare second port."""
        in_order = sorted(self.ports, key=lambda port: [int(part) for part in re.findall(r"\d+", port.name)])
        states = [port.active for port in in_order]
        alternates = len(states) % 2 == 0 and all(one != other for one, other in pairwise(states))
        if alternates or not self.is_large:
            return len(self.active)
        return max(len(self.active), 8 if len(self.ports) >= 8 else 4)


def families(listing: Ports) -> list[Family]:
    """The compute fabric first: the one that would carry most. The others usually serve storage or management."""
    alike: defaultdict[tuple[str | None, str | None], list[Port]] = defaultdict(list)
    for port in listing.ports:
        if port.state:
            alike[port.model, port.link_layer].append(port)
    found = [Family(ports) for ports in alike.values()]
    fastest = max((family.rate for family in found), default=0) or 1
    return sorted(found, key=lambda family: (-family.wanted * (family.rate or fastest), not family.is_infiniband))


def nics_of(listing: Ports) -> Nics | None:
    fabric = next(iter(families(listing)), None)
    if fabric is None or not fabric.rate:
        return None
    fastest = len(fabric.fastest)
    is_whole = fastest in (4, 8) and len(fabric.ports) < 2 * fastest
    return Nics(fastest if is_whole or not fabric.is_large else fabric.wanted, fabric.rate * GBPS)
