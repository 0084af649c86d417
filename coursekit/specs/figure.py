"""One figure from a spec table, with its unit, direction, source and status."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from coursekit.errors import InputError
from coursekit.units import GB, TB, MiB

# What one printed unit is worth inside the package.
SCALES = {
    "": 1.0,
    "GB": GB,
    "MiB": MiB,
    "GB/s": GB,
    "TB/s": TB,
    "Gb/s": GB / 8,
    "Tb/s": TB / 8,
    "GT/s": 1e9,
    "GFLOP/s": 1e9,
    "TFLOP/s": 1e12,
    "µs": 1e-6,
    "m": 1.0,
    "W": 1.0,
    "kW": 1e3,
    "%": 0.01,
    "billion": 1e9,
}
ONE_WAY = "one way"


class Status(str, Enum):
    """How far a figure can be trusted. The published ones run from firmest to weakest."""

    CHECKED = "checked"
    TEXTBOOK = "textbook"
    REPORTED = "reported"
    VENDOR_CLAIM = "vendor claim"
    PRELIMINARY = "preliminary"
    UNVERIFIED = "unverified"
    UNKNOWN = "unknown"
    USER = "user"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, kw_only=True)
class Figure:
    """A cell of a table. `str()` gives it as printed, in `unit`.

    `value` is in the package's units whatever `unit` says: bytes, seconds, bytes per second in one direction,
    FLOP/s, metres, watts. It is None where the cell holds words, or where the figure is not known.
    For a range, `value` is the midpoint of `low` and `high`; otherwise the three are equal.
    """

    value: float | None = None
    low: float | None = None
    high: float | None = None
    text: str = ""  # words, which are printed in place of any number
    unit: str = ""
    direction: str = ""  # of a rate
    approximate: bool = False
    source: str = ""
    status: Status = Status.UNKNOWN
    note: str = ""

    def __post_init__(self) -> None:
        for end in ("low", "high"):
            if getattr(self, end) is None:
                object.__setattr__(self, end, self.value)

    def __float__(self) -> float:
        if self.value is None:
            raise InputError(f"this figure has no number: it is {str(self)!r}.")
        return float(self.value)

    def __str__(self) -> str:
        if self.text or self.value is None:
            return self.text or "unknown"
        return f"{printed_number(self)}{'' if self.unit in ('', '%') else ' '}{self.unit}"

    def to_dict(self) -> dict[str, Any]:
        """The figure as JSON holds it."""
        return vars(self) | {"text": str(self), "status": self.status.value}


def printed_number(figure: Figure, times: int = 1) -> str:
    """The number or range in the printed unit, without that unit."""
    ends = [end * times / SCALES[figure.unit] for end in (figure.low, figure.high) if end is not None]
    return ("about " if figure.approximate else "") + "–".join(dict.fromkeys(f"{end:,.7g}" for end in ends))
