"""Passing a long log by every reader once. Most lines are nobody's, so they are skipped without being looked at."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, count
from typing import ClassVar, Generic, TypeVar

from coursekit.readers.lines import cleaned, label_of, sketch_of
from coursekit.readers.record import Record

NEARBY = 200  # lines of other output that may stand inside a table

_Listing = TypeVar("_Listing")


class Scanner(ABC):
    """Reads one tool's lines. It is fed each line that holds one of its cues, and then `reach` lines more.

    A cue is a pattern over a line's sketch (`lines.sketch_of`). One that starts with plain letters is quickest to find.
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

    def feed_many(self, number: int, lines: list[str], start: int) -> int:
        """A short cut: take lines from `lines[start]`, which holds a cue and is line `number`, and say how many."""
        return 0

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

    def feed_many(self, number: int, lines: list[str], start: int) -> int:
        return 0 if self._may_switch("") else self.latest.feed_many(number, lines, start)  # such lines have no label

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


class LogChunk:
    """Some whole lines of a log. However many they are, they have few sketches, and each of those is searched once."""

    def __init__(self, text: str, first_line: int) -> None:
        self.text, self.first_line = cleaned(text, first_line), first_line
        body = self.text.removesuffix("\n")
        self.lines, self.sketches = (body.split("\n"), sketch_of(body).split(b"\n")) if text else ([], [])
        self.distinct = set(self.sketches)
        self._searched = b"\n".join([*self.distinct, b""])

    def sketches_with(self, cues: Iterable[str]) -> set[bytes]:
        text = self._searched
        found = (each for cue in cues for each in re.finditer(f"{cue}[^\n]*".encode(), text))
        return {text[text.rfind(b"\n", 0, each.start()) + 1 : each.end()] for each in found}

    def places_of(self, sketches: set[bytes]) -> list[int]:
        """The indices of the lines that have one of these sketches."""
        return list(compress(count(), map(sketches.__contains__, self.sketches))) if sketches else []


def scan(pieces: Iterable[str], scanners: Sequence[Scanner]) -> Iterator[LogChunk]:
    """Feed the scanners, and yield each piece as they saw it. A piece ends where a line does."""
    first_line, last_cues = 1, [0] * len(scanners)
    for piece in pieces:
        chunk = LogChunk(piece, first_line)
        last_cues = [_feed(scanner, chunk, last_cue) for scanner, last_cue in zip(scanners, last_cues, strict=True)]
        yield chunk
        first_line += len(chunk.lines)


def _feed(scanner: Scanner, chunk: LogChunk, last_cue: int) -> int:
    """Returns the number of the last line with a cue."""
    lines, first_line, position = chunk.lines, chunk.first_line, 0
    for cue in [*chunk.places_of(chunk.sketches_with(scanner.cues)), len(lines)]:
        while position < cue and first_line + position - last_cue <= scanner.reach:
            scanner.feed(first_line + position, lines[position])
            position += 1
        if position <= cue < len(lines):
            if not (taken := scanner.feed_many(first_line + cue, lines, cue)):
                scanner.feed(first_line + cue, lines[cue])
            position = cue + (taken or 1)
            last_cue = first_line + position - 1
    return last_cue
