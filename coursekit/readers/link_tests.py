"""What perftest and OSU have in common: a table of sizes, each with one link's bandwidth or its latency."""

import math
import re
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from coursekit.readers.lines import SPEAKER, words_of
from coursekit.readers.record import Cited, Record

_NUMBER = re.compile(r"(?:\d{1,19}(?:[.,]\d{1,20})?(?:e[+-]?\d\d)?|-?nan|inf)", re.ASCII | re.IGNORECASE)


class LinkRow(NamedTuple):
    line: int
    size: int | None  # a barrier has none
    bandwidth: float | None  # in bytes per second; of both directions together in a bidirectional test
    latency: float | None  # in seconds


@dataclass(frozen=True, kw_only=True, repr=False)
class LinkTest(Record):
    title: str | None
    rows: tuple[LinkRow, ...]
    failures: tuple[Cited, ...]

    @property
    def largest_size(self) -> int | None:
        return max((row.size for row in self.rows if row.size is not None), default=None)

    @property
    def peak_bandwidth(self) -> float | None:
        return max((row.bandwidth for row in self.rows if row.bandwidth is not None), default=None)

    @property
    def latency_us(self) -> float | None:
        return min((round(row.latency * 1e6, 3) for row in self.rows if row.latency is not None), default=None)


def table_row(line: str, *, prefix_words: int) -> list[int | float] | None:
    """The numbers with which a row starts, after as many words of prefix as its header had. None if it is no row.

    A cell without decimals stays an int. Measurements always have them, so that tells a row from other numbers.
    """
    words = words_of(line[:1000])
    has_own_prefix = bool(words) and SPEAKER.fullmatch(f"{words[0]} ") is not None
    for skipped in dict.fromkeys([prefix_words, 0, int(has_own_prefix)]):
        if cells := list(takewhile(_NUMBER.fullmatch, words[skipped:])):
            return [int(cell) if cell.isdigit() else float(cell.replace(",", ".")) for cell in cells]
    return None


def is_measurement(cell: float) -> bool:
    return isinstance(cell, float) and math.isfinite(cell)
