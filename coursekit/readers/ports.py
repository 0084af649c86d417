"""`ibstat`, `ibstatus` and `ibv_devinfo`: the state, rate and MTU of each port of a host's RDMA adapters."""

import re
from collections import Counter
from dataclasses import dataclass, field
from math import inf
from typing import Any, ClassVar

from coursekit.readers.lines import plural, quoted, speaker
from coursekit.readers.record import Cited, Record
from coursekit.readers.scanner import ListingScanner

_STATES = {
    **dict.fromkeys(["active", "active_defer"], "Active"),
    **dict.fromkeys(["init", "initializing"], "Initializing"),
    "down": "Down",
    "armed": "Armed",
}


@dataclass
class Port:
    """A fact that the tool did not print is None."""

    adapter: str
    number: int
    line: int
    state: str | None = None  # Active, Down, Initializing or Armed
    physical_state: str | None = None  # LinkUp, Polling, Disabled and so on
    rate: float | None = None  # Gb/s. A port that is down still prints one
    link_layer: str | None = None
    mtu: int | None = None
    model: str | None = None  # of the adapter
    lines: dict[str, Cited] = field(default_factory=dict)  # where each fact was read

    @property
    def name(self) -> str:
        return f"{self.adapter} port {self.number}"

    @property
    def active(self) -> bool:
        return self.state == "Active"

    @property
    def description(self) -> str:
        rate = f"{self.rate:g} Gb/s" if self.active and self.rate else None
        return ", ".join(filter(None, [self.state, self.link_layer, rate]))


@dataclass
class PortListing:
    line: int
    adapters: list[str] = field(default_factory=list)
    model: str | None = None  # of the latest adapter
    port: Port | None = None  # the one being described
    ports: list[Port] = field(default_factory=list)
    errors: list[Cited] = field(default_factory=list)
    unread: list[Cited] = field(default_factory=list)

    def add_adapter(self, name: str) -> None:
        self.adapters.append(name)
        self.model = self.port = None

    def add_port(self, number: int, line: int) -> Port:
        self.port = Port(self.adapters[-1] if self.adapters else "adapter", number, line, model=self.model)
        self.ports.append(self.port)
        return self.port


@dataclass(frozen=True, kw_only=True, repr=False)
class Ports(Record):
    ports: tuple[Port, ...]
    errors: tuple[Cited, ...]  # the tool's own

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "ports": len(self.ports),
            "names": [f"{port.adapter}:{port.number}" for port in self.ports],
            "states": [port.state for port in self.ports],
            "rates": [port.rate for port in self.ports],
            "link_layers": [port.link_layer for port in self.ports],
            "host": self.host or None,
            "errors": [error.text for error in self.errors],
        }

    @classmethod
    def _of(cls, listing: PortListing, source: str, host: str) -> "Ports | None":
        ports, errors, unread = tuple(listing.ports), tuple(listing.errors), tuple(listing.unread)
        record = cls(source=source, line=listing.line, unread=unread, host=host, ports=ports, errors=errors)
        return record if ports or errors else None

    def _describe(self) -> list[str]:
        kinds = Counter(port.description for port in self.ports)
        lines = [f"{plural(count, 'port')}: {kind or 'no details'}." for kind, count in kinds.items()]
        return [*lines, *(f"FAILED: {error.text}" for error in self.errors)]


# ibstat, and its older cousin ibstatus.


_IBSTAT_LINE = re.compile(
    r"\b(?:(?:CA|Switch|Router):? {1,9}['\"](?P<adapter>[\w.:-]{1,64})['\"]"
    r"|Infiniband device '(?P<device>[\w.:-]{1,64})' port (?P<device_port>\d{1,3}) status"
    r"|Port {1,9}(?P<port>\d{1,3}):\s{0,200}$"
    r"|(?P<key>CA type|Physical state|phys state|State|Rate|Link[ _]layer):\s{0,40}(?:\d: )?(?P<value>[\w.]{0,40})"
    r"|(?P<error>ibpanic: ).{0,200}(?:IB device|CA|UMAD))",
    re.IGNORECASE,
)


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
        if not (found := _IBSTAT_LINE.search(line)):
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
            if not _note_ibstat(listing.port, found["key"].lower(), found["value"], Cited(number, text)):
                listing.unread.append(Cited(number, text))

    def record(self, listing: PortListing, host: str) -> Record | None:
        # "Port 1:" alone could be anything's.
        listing.ports = [port for port in listing.ports if listing.adapters or (port.state and port.physical_state)]
        return Ibstat._of(listing, self.source, host)


def _is_repeat(listing: PortListing, adapter: str, port_number: int) -> bool:
    """An adapter that is listed again starts another listing. ibstatus names it once for each port."""
    recent = listing.ports[-256:]
    return any(port.adapter == adapter and port_number in (0, port.number) for port in recent)


def _note_ibstat(port: Port, key: str, value: str, cited: Cited) -> bool:
    """Whether the value made sense. Of two, from hosts whose lines are mixed with no prefix, the worse is kept."""
    fact = "physical_state" if key.startswith("phys") else key.replace(" ", "_")
    if fact in port.lines:
        other = Port(port.adapter, port.number, port.line)
        if fact not in ("state", "rate") or not _note_ibstat(other, key, value, cited):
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


# ibv_devinfo, which gives a rate only with -v, as a width and a speed.


_DEVINFO_LINE = re.compile(
    r"\b(?:(?P<key>hca_id|vendor_part_id|port|state|phys_state|active_mtu|active_width|active_speed|link_layer)"
    r":\s{0,200}(?P<value>[\w.:-]{0,64})"
    r"|(?P<error>No IB devices found|Failed to get IB devices list|IB device '[\w.:-]{1,64}' wasn't found))",
    re.IGNORECASE,
)
_FACTS = {"active_mtu": "mtu", "phys_state": "physical_state", "active_speed": "rate"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Devinfo(Ports):
    kind: ClassVar[str] = "ibv-devinfo"

    @property
    def summary(self) -> dict[str, Any]:
        return {**super().summary, "active_mtu": [port.mtu for port in self.ports]}


class DevinfoScanner(ListingScanner[PortListing]):
    cues = (r"hca_id:", r"phys_port_cnt:", r"active_mtu:", r"state: +port_", r"ib device(?:s found|s list|')")
    familiar = (
        r"(?:\b[a-z]+_\w+|\b(?:transport|port|state|gid\[[ 0]+\])):|\b[a-z0]+(?:_[a-z0]+)+ *$|ib device"
        r"|(?:^|:) +(?:xrc|support|unknown flags: \w+) *$"
    )

    def feed(self, number: int, line: str) -> None:
        if not (found := _DEVINFO_LINE.search(line)):
            return
        host, key, value = speaker(line[: found.start()]), (found["key"] or "").lower(), found["value"]
        cited = Cited(number, quoted(line[found.start() :]))
        is_state = key == "state" and value.upper().startswith("PORT_")
        if key == "hca_id" and host in self.open and value in self.open[host].adapters[-256:]:
            self.close(host)
        if host not in self.open and not (key == "hca_id" or is_state or found["error"]):
            return
        listing = self.open.setdefault(host, PortListing(number))
        if found["error"]:
            listing.errors.append(cited)
        elif key == "hca_id":
            listing.add_adapter(value)
        elif key == "vendor_part_id":
            listing.model = value
        elif key == "port":
            if re.fullmatch(r"port:\s*\d{1,3}", cited.text, re.IGNORECASE | re.ASCII):
                listing.add_port(int(value), number)
        elif key != "state" or is_state:
            port = listing.port
            # grep may have taken the line that opens the port.
            if is_state and (port is None or port.state):
                port = listing.add_port(port.number + 1 if port else 1, number)
            if port and not _note_devinfo(port, _FACTS.get(key, key), value, cited):
                listing.unread.append(cited)

    def record(self, listing: PortListing, host: str) -> Record | None:
        return Devinfo._of(listing, self.source, host)


def _note_devinfo(port: Port, fact: str, value: str, cited: Cited) -> bool:
    """Whether the value made sense."""
    if fact in port.lines:
        return True
    port.lines[fact] = cited
    if fact == "state":
        port.state = _STATES.get(value.lower().removeprefix("port_"))
    elif fact == "mtu":
        port.mtu = int(value) if value in ("256", "512", "1024", "2048", "4096", "8192") else None
    elif fact == "rate":
        lanes = re.search(r"(\d{1,2})X", port.lines.get("active_width", cited).text, re.ASCII)
        if lanes and re.fullmatch(r"\d{1,4}\.\d", value):
            port.rate = int(lanes[1]) * float(value)
        return True
    elif fact == "physical_state":
        port.physical_state = value.title().replace("_", "") or None
    elif fact == "link_layer":
        port.link_layer = "InfiniBand" if value == "IB" else value or None
    return fact == "active_width" or getattr(port, fact) is not None
