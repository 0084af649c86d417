"""The OSU micro-benchmarks, which time MPI."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

from coursekit.readers.lines import plural, quoted, words_of
from coursekit.readers.link_tests import LinkRow, LinkTest, is_measurement, table_row
from coursekit.readers.record import Cited, Record
from coursekit.readers.scanner import NEARBY, Scanner
from coursekit.units import GB, MB, format_size, format_time

_TITLE = re.compile(r"(?:#\s?)?\b(OSU [\w /()-]{1,90}? Test)\b(?:\s{1,9}v?(\d[\w.-]{0,20}))?", re.IGNORECASE)
_HEADER = re.compile(
    r"(?:#\s{0,9}|(?<!\S))(?:(?P<size>Size)[\s|]{1,99}(?:(?P<rate>(?:Bi-)?Bandwidth ?\(MB/s\)|MB/s)"
    r"|(?:Avg )?Latency ?\(us\)|Overall ?\(us\))|Avg Latency ?\(us\)|Overall ?\(us\))",
    re.IGNORECASE,
)
_WRONG = re.compile(r"\bFail\b|DATA VALIDATION ERROR", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True, repr=False)
class Osu(LinkTest):
    kind: ClassVar[str] = "osu"
    version: str | None

    @property
    def summary(self) -> dict[str, Any]:
        peak = self.peak_bandwidth
        return {
            "rows": len(self.rows),
            "largest_size_bytes": self.largest_size,
            "test": self.title,
            "version": self.version,
            "peak_bandwidth": None if peak is None else round(peak / GB, 5),
            "latency_us": self.latency_us,
            "failed": bool(self.failures),
        }

    def _describe(self) -> list[str]:
        summary, facts = self.summary, plural(len(self.rows), "row")
        if summary["largest_size_bytes"]:
            facts += f", up to {format_size(summary['largest_size_bytes'], binary=True)}"
        if summary["peak_bandwidth"] is not None:
            facts += f"; at best {summary['peak_bandwidth']:.2f} GB/s"
        elif self.rows:
            facts += f"; at best {format_time(summary['latency_us'] * 1e-6)}"
        failures = [f"FAILED: {failure.text}" for failure in self.failures[:1]]
        return [f"{self.title or 'The test is not named'}.", f"{facts}.", *failures]


@dataclass
class _OsuTable:
    line: int
    title: str | None = None
    version: str | None = None
    header: re.Match[str] | None = None
    prefix_words: int = 0
    rows: list[LinkRow] = field(default_factory=list)
    failures: list[Cited] = field(default_factory=list)
    unread: list[Cited] = field(default_factory=list)


class OsuScanner(Scanner):
    cues = (r"osu [^\n]{1,90} test", r"size +(?:b|mb/s|avg|lat|overall)", r"avg latency")
    familiar = "|".join([*cues, r"(?:^|[ :\]])0+ +0+[.,]0|^\W*0+\.0+ *$|validation"])
    opening = f"{_TITLE.pattern}|{_HEADER.pattern}"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.run: _OsuTable | None = None

    @property
    def reach(self) -> int:
        return NEARBY + len(self.run.rows) if self.run else 0

    def feed(self, number: int, line: str) -> None:
        run = self.run
        if title := _TITLE.search(line):
            self.finish()
            self.run = _OsuTable(number, quoted(title[1]), title[2])
        elif (header := _HEADER.search(line)) and (run or header["size"]):
            if run is None or run.rows:
                self.finish()
                # Each datatype has a table of its own under one title.
                run = self.run = _OsuTable(number, run.title, run.version) if run else _OsuTable(number)
            run.header, run.prefix_words = header, len(words_of(line[: header.start()]))
        elif run and run.header and (cells := table_row(line, prefix_words=run.prefix_words)):
            self._read_row(run, number, line, cells)
        elif run and run.rows and _WRONG.search(line) and "validation" in line.lower():
            run.failures.append(Cited(number, quoted(line)))
        elif run and run.rows and ("```" in line or re.search(r"#\s{0,20}(?:bytes|size|Rank)\b", line)):
            self.finish()

    def _read_row(self, run: _OsuTable, number: int, line: str, cells: list[float]) -> None:
        assert run.header is not None
        sized, is_rate = bool(run.header["size"]), bool(run.header["rate"])
        size = cells[0] if sized and isinstance(cells[0], int) else None
        if sized and size is None:
            return
        # Sizes grow, or come again in a slower run beside this one. Any others are another program's numbers.
        if size is not None and run.rows and size < (run.rows[-1].size or 0):
            is_row = len(cells) > 1 and is_measurement(cells[1])
            if not is_row or all(row.size != size for row in run.rows[-200:]):
                return
        if len(cells) <= sized or not is_measurement(value := cells[sized]):
            if len(words_of(line)) <= run.prefix_words + 2:
                run.unread.append(Cited(number, quoted(line)))
        elif sized or not run.rows:
            run.rows.append(LinkRow(number, size, value * MB if is_rate else None, None if is_rate else value * 1e-6))
            if _WRONG.search(line):
                run.failures.append(Cited(number, quoted(line)))

    def finish(self) -> list[Record]:
        if (run := self.run) and run.header:
            record = Osu(
                source=self.source,
                line=run.line,
                unread=tuple(run.unread),
                title=run.title,
                version=run.version,
                rows=tuple(run.rows),
                failures=tuple(run.failures),
            )
            self.records.append(record)
        self.run = None
        return self.records
