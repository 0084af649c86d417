"""The ports of a host's RDMA adapters, which ibstat, ibstatus and ibv_devinfo all list."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from coursekit.readers.lines import plural
from coursekit.readers.record import Cited, Record, UnreadLine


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
    unread: list[UnreadLine] = field(default_factory=list)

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

    def _describe(self) -> list[str]:
        kinds = Counter(port.description for port in self.ports)
        lines = [f"{plural(count, 'port')}: {kind or 'no details'}." for kind, count in kinds.items()]
        return [*lines, *(f"FAILED: {error.text}" for error in self.errors)]
