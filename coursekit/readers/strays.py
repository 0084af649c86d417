"""The lines of a file that no reader knows. What was not read must not pass for having been found healthy."""

import re
from bisect import bisect
from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice

from coursekit.readers.lines import quoted
from coursekit.readers.record import Cited, Record, Strays
from coursekit.readers.scanning import Scanner, lines_with

MOST_COUNTED = 1000  # past these, only lines that are worded like errors are sought
_MOST_KEPT = 20

# All but the last two patterns are over the scanners' sketch of the text: lower case, and every digit a 0.
_PREFIX = (
    rb"[\s>]*(?:\[?[0tz:.,+-]{8,40}\]? +)?"
    rb"(?:\[[^\]]{1,99}\](?:<std\w+>)?:?|\S{1,99}:(?=[ #]|$)|[\w.-]{1,64}0 {2,40}(?=#))?\s*"
)
_PROMPT = re.compile(
    _PREFIX + rb"(?:\(\S{1,40}\) )?(?:\[?[\w.-]{1,64}@[^$#%]{1,200}[$#%]|(?:[\w./~:-]{1,99} ?)?\$|\+{1,4}|%)(?: |$)"
)
_HARMLESS = re.compile(
    _PREFIX + rb"(?:[^a-z0]*$|#|```|~~~|<[!?]|[=*-]{3}|last login|welcome to|warning: permanently added"
    rb"|(?:mon|tue|wed|thu|fri|sat|sun) [\w :]{8,40}$|(?:real|user|sys) +0+m0|srun: job 0+ |salloc: "
    rb"|(?:sudo )?(?:nvidia-smi|ibstat|ibstatus|ibv_devinfo)(?: [\w -]{0,99})?$)"
)
_ALARM_CUES = (
    *("error", "fail", "fatal", "panic", "abort", "kill", "timed out", "traceback", "unable to", "not found"),
    *("denied", "no such", "exited with", "cannot ", "out of memory"),
    *("timeout", "unreachable", "time limit", "no devices"),
)
_ALARMING = re.compile(
    rb"error(?::|\]| +\S)(?<!an error .)|\bfail(?:ed|ure|\b)|fatal|panic|abort(?:ed|ing)|killed|timed out|traceback \("
    rb"|unable to|not found|denied|no such|exited with|: cannot |out of memory"
    rb"|(?<![\w-])timeout\b(?![ :=]*0)|unreachable|exceeded its time limit|no devices"
)
_SECRET = re.compile(r"(?<==)\S+|\S{0,200}\w{20}\S*|//\S{1,200}@|((?:passw|token|secret|key|bearer)\w*).*", re.I)
_ALL_WELL = re.compile(
    r"\b(?:0|no|without) (?:\w+ )?(?:error|fail)|(?:error|fail)[\w ]{0,30}[ :=.]+(?:0|none)\s*$", re.I
)
# `clush -b` and dshbak name the hosts above their output.
_HEADING = re.compile(r"^-{5,99}\n([\w.,\[\]-]{1,200})(?: \(\d+\))?\n-{5,99}$", re.MULTILINE)
# A host's heading with nothing under it, before the next one or the end.
_HOST = r"(?:-{5,99}\n|={2,99} ?)([A-Za-z][\w.,\[-]{0,99}\d\]?)(?: \(\d+\))?(?:\n-{5,99}| ?={2,99})$"
_SILENT = re.compile(rf"^{_HOST}(?=\s*(?:\Z|^{_HOST}))", re.MULTILINE)


def is_command(line: str) -> bool:
    """A prompt and what was typed at it, which may name the very errors that it looks for."""
    return bool(_PROMPT.match(line[:1000].lower().encode("ascii", "replace")))


class StrayFinder:
    """A line that is like some tool's counts as read only if that tool's reader turns out to have made a record."""

    def __init__(self, kinds: Iterable[type[Scanner]]) -> None:
        self.patterns = [(kind, re.compile(kind.familiar.encode())) for kind in kinds]
        self.lines: dict[frozenset[type[Scanner]], list[Cited]] = {}  # by the tools that could have printed them
        self.alarming: dict[frozenset[type[Scanner]], list[Cited]] = {}
        self.headings: list[Cited] = []
        self.usual: re.Pattern[bytes] | None = None  # a short cut through a long log of one tool

    def look(self, text: str, sketch: bytes, first_line: int) -> None:
        lines, sketches = text.split("\n"), sketch.split(b"\n")
        number, position = first_line + 1, 0
        for found in _HEADING.finditer(text) if "-----\n" in text else ():
            number, position = number + text.count("\n", position, found.start()), found.start()
            self.headings.append(Cited(number, found[1]))
            sketches[number - first_line] = b""
        for found in islice(_SILENT.finditer(text), _MOST_KEPT) if "-----\n" in text or "==" in text else ():
            silent = Cited(first_line + text.count("\n", 0, found.start(1)), f"{found[1]} printed nothing")
            self.alarming.setdefault(frozenset(), []).append(silent)
        cued = {index for cue in _ALARM_CUES for index in lines_with(cue, sketch)}
        unknown = self.lines.setdefault(frozenset(), [])
        for index in sorted(cued) if len(unknown) >= MOST_COUNTED else range(len(sketches)):
            if len(unknown) >= MOST_COUNTED and index not in cued:
                continue
            line = sketches[index][:1000]
            if not (b"ccl info" in line or (index not in cued and self.usual and self.usual.search(line))):
                self._sort(Cited(first_line + index, lines[index][:1000]), line, is_cued=index in cued)

    def _sort(self, line: Cited, sketch: bytes, *, is_cued: bool) -> None:
        is_alarming = is_cued and _ALARMING.search(sketch) and not _ALL_WELL.search(line.text)
        if _PROMPT.match(sketch) or (not is_alarming and _HARMLESS.match(sketch)):
            return
        matching = {kind: pattern for kind, pattern in self.patterns if pattern.search(sketch)}
        kinds = frozenset(matching)
        if is_alarming and len(alarming := self.alarming.setdefault(kinds, [])) < _MOST_KEPT:
            alarming.append(line)
        if len(alike := self.lines.setdefault(kinds, [])) < MOST_COUNTED:
            alike.append(line)
        elif matching:
            self.usual = next(iter(matching.values()))

    def strays(self, tools_found: Collection[type[Scanner]]) -> Strays:
        lines, alarming = (
            sorted(line for kinds, alike in table.items() if kinds.isdisjoint(tools_found) for line in alike)
            for table in (self.lines, self.alarming)
        )
        quotes = (tuple(map(_without_secrets, each[:_MOST_KEPT])) for each in (lines, alarming))
        return Strays(min(len(lines), MOST_COUNTED), *quotes)

    def with_host(self, record: Record) -> Record:
        above = bisect(self.headings, (record.line, ""))
        return replace(record, host=self.headings[above - 1].text) if above and not record.host else record


def _without_secrets(line: Cited) -> Cited:
    """Nobody knows what such a line holds, and a report gets passed round."""
    return Cited(line.line, quoted(_SECRET.sub(r"\1...", line.text)))
