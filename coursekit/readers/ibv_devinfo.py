"""`ibv_devinfo`: each port's state, MTU and link layer, and with -v its width and speed."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from coursekit.readers.lines import quoted, speaker
from coursekit.readers.ports import Port, PortListing, Ports
from coursekit.readers.record import Cited, Record, UnreadLine
from coursekit.readers.scanning import ListingScanner

_LINE = re.compile(
    r"\b(?:(?P<key>hca_id|vendor_part_id|port|state|phys_state|active_mtu|active_width|active_speed|link_layer)"
    r":\s{0,200}(?P<value>[\w.:-]{0,64})"
    r"|(?P<error>No IB devices found|Failed to get IB devices list|IB device '[\w.:-]{1,64}' wasn't found))",
    re.IGNORECASE,
)
_STATES = {"ACTIVE": "Active", "ACTIVE_DEFER": "Active", "DOWN": "Down", "INIT": "Initializing", "ARMED": "Armed"}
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
        if not (found := _LINE.search(line)):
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
            if port and not _note(port, _FACTS.get(key, key), value, cited):
                listing.unread.append(UnreadLine(*cited))

    def record(self, listing: PortListing, host: str) -> Record | None:
        ports, errors, unread = tuple(listing.ports), tuple(listing.errors), tuple(listing.unread)
        if not (ports or errors):
            return None
        return Devinfo(source=self.source, line=listing.line, unread=unread, host=host, ports=ports, errors=errors)


def _note(port: Port, fact: str, value: str, cited: Cited) -> bool:
    """Whether the value made sense."""
    if fact in port.lines:
        return True
    port.lines[fact] = cited
    if fact == "state":
        port.state = _STATES.get(value.upper().removeprefix("PORT_"))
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
