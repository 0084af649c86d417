"""`ibstat`, and its older cousin `ibstatus`: the state and rate of each port."""

import re
from dataclasses import dataclass
from math import inf
from typing import ClassVar

from coursekit.readers.lines import quoted, speaker
from coursekit.readers.ports import Port, PortListing, Ports
from coursekit.readers.record import Cited, Record, UnreadLine
from coursekit.readers.scanning import ListingScanner

_LINE = re.compile(
    r"\b(?:(?:CA|Switch|Router):? {1,9}['\"](?P<adapter>[\w.:-]{1,64})['\"]"
    r"|Infiniband device '(?P<device>[\w.:-]{1,64})' port (?P<device_port>\d{1,3}) status"
    r"|Port {1,9}(?P<port>\d{1,3}):\s{0,200}$"
    r"|(?P<key>CA type|Physical state|phys state|State|Rate|Link[ _]layer):\s{0,40}(?:\d: )?(?P<value>[\w.]{0,40})"
    r"|(?P<error>ibpanic: ).{0,200}(?:IB device|CA|UMAD))",
    re.IGNORECASE,
)
_STATES = {"active": "Active", "down": "Down", "init": "Initializing", "initializing": "Initializing", "armed": "Armed"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Ibstat(Ports):
    kind: ClassVar[str] = "ibstat"


class IbstatScanner(ListingScanner[PortListing]):
    cues = (r"ca:? +['\"]", r"ca type:", r"infiniband device '", r"port +0+: *(?=\n)", r"ibpanic: ")
    familiar = (
        r"\b(?:ca|switch):? +['\"]|infiniband device '|port +0+:|ibpanic: |\b(?:ca type|number of ports|version|guid"
        r"|state|rate|lid|lmc|capability mask|link[ _]layer|default gid):"
    )

    def feed(self, number: int, line: str) -> None:
        if not (found := _LINE.search(line)):
            return
        host = speaker(line[: found.start()])
        adapter = found["adapter"] or found["device"]
        port_number = int(found["port"] or found["device_port"] or 0)
        if adapter and host in self.open and _is_repeat(self.open[host], adapter, port_number):
            self.close(host)
        if found["key"] and host not in self.open:
            return
        listing = self.open.setdefault(host, PortListing(number))
        if adapter:
            listing.add_adapter(adapter)
        if found["port"] or found["device_port"]:
            listing.add_port(port_number, number)
        elif found["error"]:
            listing.errors.append(Cited(number, quoted(line[found.start() :])))
        elif found["key"] and found["key"].lower() == "ca type":
            listing.model = found["value"]
        elif found["key"] and listing.port:
            text = quoted(line[found.start() :])
            if not _note(listing.port, found["key"].lower(), found["value"], Cited(number, text)):
                listing.unread.append(UnreadLine(number, text))

    def record(self, listing: PortListing, host: str) -> Record | None:
        # "Port 1:" alone could be anything's.
        ports = tuple(port for port in listing.ports if listing.adapters or (port.state and port.physical_state))
        if not (ports or listing.errors):
            return None
        errors, unread = tuple(listing.errors), tuple(listing.unread)
        return Ibstat(source=self.source, line=listing.line, unread=unread, host=host, ports=ports, errors=errors)


def _is_repeat(listing: PortListing, adapter: str, port_number: int) -> bool:
    """An adapter that is listed again starts another listing. ibstatus names it once for each port."""
    recent = listing.ports[-256:]
    return any(port.adapter == adapter and port_number in (0, port.number) for port in recent)


def _note(port: Port, key: str, value: str, cited: Cited) -> bool:
    """Whether the value made sense. Of two, from hosts whose lines are mixed with no prefix, the worse is kept."""
    fact = "physical_state" if key.startswith("phys") else key.replace(" ", "_")
    if fact in port.lines:
        other = Port(port.adapter, port.number, port.line)
        if fact not in ("state", "rate") or not _note(other, key, value, cited):
            return True  # another tool's
        if (other.state and not other.active) or (other.rate or inf) < (port.rate or 0):
            setattr(port, fact, getattr(other, fact))
            port.lines[fact] = cited
        return False
    if fact == "rate":
        port.rate = float(value) if re.fullmatch(r"\d{1,5}(?:\.\d{1,5})?", value) else None
    elif fact == "state":
        port.state = _STATES.get(value.lower())
    else:
        setattr(port, fact, {"ib": "InfiniBand", "infiniband": "InfiniBand"}.get(value.lower(), value or None))
    port.lines[fact] = cited
    return getattr(port, fact) is not None
