"""Passing a long log by every reader once. Most lines are nobody's, so they are skipped without being looked at."""

import re
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar, Generic, TypeVar

from coursekit.readers.lines import cleaned, label_of
from coursekit.readers.record import Record

NEARBY = 200  # lines of other output that may stand inside a table

_Listing = TypeVar("_Listing")
_SKETCH = bytes.maketrans(
    f"{string.ascii_uppercase}{string.digits}\t|".encode(), f"{string.ascii_lowercase}{'0' * 10}  ".encode()
)


class Scanner(ABC):
    """Reads one tool's lines. It is fed each line that holds one of its cues, and then `reach` lines more.

    A cue is a pattern over a sketch of the text: lower case, every digit a 0, and tabs and bars as spaces. One that
    starts with plain letters is searched for at about a gigabyte a second.
    """

    cues: tuple[str, ...]
    familiar: ClassVar[str]  # matches, in the sketch, any line that the tool prints when all is well
    opening: ClassVar[str] = ""  # matches a line that starts a run, if several hosts' runs may be mixed

    def __init__(self, source: str) -> None:
        self.source = source
        self.records: list[Record] = []

    @property
    def reach(self) -> int:
        """How many lines after the last cue it still wants to see."""
        return 0

    @abstractmethod
    def feed(self, number: int, line: str) -> None:
        """Take one line."""

    @abstractmethod
    def finish(self) -> list[Record]:
        """The records, once there are no more lines."""


class ListingScanner(Scanner, Generic[_Listing]):
    """For a tool that lists one host's hardware. pdsh and srun mix several hosts' lines, so each host has a listing."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.open: dict[str, _Listing] = {}

    @property
    def reach(self) -> int:
        return NEARBY if self.open else 0

    @abstractmethod
    def record(self, listing: _Listing, host: str) -> Record | None:
        """None if the listing turns out not to be this tool's."""

    def close(self, host: str) -> None:
        if host in self.open and (record := self.record(self.open.pop(host), host)):
            self.records.append(record)

    def finish(self) -> list[Record]:
        for host in list(self.open):
            self.close(host)
        return self.records


class EachHost(Scanner):
    """pdsh and srun mix the lines of runs on many hosts, so each prefix that starts a run gets a scanner of its own.

    Any other line goes to the latest run: one job's ranks report their errors under their own prefixes.
    """

    def __init__(self, source: str, kind: type[Scanner]) -> None:
        super().__init__(source)
        self.kind, self.cues, self.opens = kind, kind.cues, re.compile(kind.opening, re.IGNORECASE)
        self.latest = kind(source)
        self.scanners: dict[str, Scanner] = {}

    @property
    def reach(self) -> int:
        return self.latest.reach if len(self.scanners) < 2 else NEARBY * 100 * len(self.scanners)

    def feed(self, number: int, line: str) -> None:
        label = label_of(line)
        if (label and label in self.scanners) or (self._may_switch(label) and self._opens(label, line)):
            if label not in self.scanners:
                self.scanners[label] = self.kind(self.source) if self.scanners else self.latest
            self.latest = self.scanners[label]
        self.latest.feed(number, line)

    def _may_switch(self, label: str) -> bool:
        return self.scanners.get(label) is not self.latest

    def _opens(self, label: str, line: str) -> bool:
        # A bare row starts a run only under a name, since `grep -n` puts a new number before each.
        found = self.opens.search(line[:1000])
        return found is not None and (found.lastgroup != "row" or label[:1].isalpha())

    def finish(self) -> list[Record]:
        if len(self.scanners) < 2:
            return self.latest.finish()
        return [replace(record, host=label) for label, each in self.scanners.items() for record in each.finish()]


def scan(pieces: Iterable[str], scanners: Sequence[Scanner], look: Callable[[str, bytes, int], None]) -> None:
    """Feed the scanners. Each piece ends where a line does, and `look` gets it with its sketch and first line."""
    first_line, last_cues = 1, [0] * len(scanners)
    for piece in pieces:
        text = cleaned(piece, first_line)
        sketch = text.encode("ascii", "replace").translate(_SKETCH)
        lines: list[str] = []
        for index, scanner in enumerate(scanners):
            cued = sorted({line for cue in scanner.cues for line in lines_with(cue, sketch)})
            if cued or first_line - last_cues[index] <= scanner.reach:
                lines = lines or (text.removesuffix("\n").split("\n") if text else [])
                last_cues[index] = _feed(scanner, lines, cued, first_line, last_cues[index])
        look(text, sketch, first_line)
        first_line += sketch.count(b"\n")


def lines_with(cue: str, sketch: bytes) -> Iterator[int]:
    line = counted = 0
    for found in re.finditer(f"{cue}[^\n]*".encode(), sketch):
        start = found.start()
        line += sketch.count(b"\n", counted, start)
        counted = start
        yield line


def _feed(scanner: Scanner, lines: list[str], cued: list[int], first_line: int, last_cue: int) -> int:
    """Returns the number of the last line with a cue."""
    position = 0
    for cue in [*cued, len(lines)]:
        while position < cue and first_line + position - last_cue <= scanner.reach:
            scanner.feed(first_line + position, lines[position])
            position += 1
        if cue < len(lines):
            last_cue, position = first_line + cue, cue + 1
            scanner.feed(last_cue, lines[cue])
    return last_cue
