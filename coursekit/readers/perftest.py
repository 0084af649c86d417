"""perftest (`ib_write_bw`, `ib_read_lat` and the rest): one adapter to another, with no NCCL in between."""

import re
from dataclasses import dataclass, field
from typing import Any, ClassVar

from coursekit.readers.lines import plural, quoted, words_of
from coursekit.readers.link_tests import LinkRow, LinkTest, is_measurement, table_row
from coursekit.readers.record import Cited, Record
from coursekit.readers.scanner import NEARBY, Scanner
from coursekit.units import GB, format_size, format_time

_TITLE = re.compile(r"\b(?:RDMA_\w{1,20}|Send|Atomic \w{1,20})(?: [A-Za-z_]{1,20}){0,4}? (?:BW|Latency) Test\b", re.I)
_HEADER = re.compile(r"#?\s?bytes\s{1,99}(?P<level>#sl\s{1,99})?#?\s?iterations\b", re.IGNORECASE)
_COLUMN = re.compile(r"(?:BW\s(peak|average)|t_(min|max|typical|avg))\s?\[(\w{1,4})", re.IGNORECASE)
_SETTING = re.compile(r"\b(Device|Mtu|Link type|Number of qps|Connection type)\s{0,20}: ([^\s\[]{1,64})", re.IGNORECASE)
_FAILURE = re.compile(
    r"Completion with error at \w{6}|Failed status.{0,100}|Couldn't allocate MR.{0,40}|Port number \d+ state is \w+"
    r"|Failed to modify QP \d+ to RT[RS]|Unable to Connect the HCA's through the link"
)
_GPU_MEMORY = re.compile(r"-use_(?:cuda|rocm)|cuMemAlloc|of GPU buffer|Use (?:CUDA|ROCm) memory\s{0,9}: ON")
_MAX_FAILURES = 5
# perftest's MB has always been 2^20 bytes; newer versions print MiB.
_BYTES_PER_SECOND = {"gb": GB / 8, "mb": 2.0**20, "mib": 2.0**20}


@dataclass(frozen=True, kw_only=True, repr=False)
class Perftest(LinkTest):
    """A row has the average bandwidth, or the typical latency, or else the average one."""

    kind: ClassVar[str] = "perftest"
    settings: dict[str, str]
    gpu_memory: bool
    has_header: bool
    finished: bool  # the rule under the table was printed

    @property
    def bidirectional(self) -> bool:
        return "bidirectional" in (self.title or "").lower()

    @property
    def summary(self) -> dict[str, Any]:
        peak = self.peak_bandwidth
        return {
            "sizes": len({row.size for row in self.rows}),
            "largest_size_bytes": self.largest_size,
            "bidirectional": self.bidirectional,
            "test": self.title,
            "peak_gbps": None if peak is None else round(peak * 8 / GB, 2),
            "latency_us": self.latency_us,
            "device": self.settings.get("device"),
            "link_type": self.settings.get("link type"),
            "gpu_memory": self.gpu_memory,
            "failed": bool(self.failures),
        }

    def _describe(self) -> list[str]:
        summary = self.summary
        lines = [" on ".join(filter(None, [self.title or "The test is not named", summary["device"]])) + "."]
        if self.rows:
            both = ", both directions together" if self.bidirectional else ""
            is_rate = summary["peak_gbps"] is not None
            best = f"{summary['peak_gbps']:g} Gb/s{both}" if is_rate else format_time(summary["latency_us"] * 1e-6)
            largest = format_size(summary["largest_size_bytes"], binary=True)
            lines.append(f"{plural(summary['sizes'], 'size')}, up to {largest}; at best {best}.")
        return [*lines, *(f"FAILED: {failure.text}" for failure in self.failures)]


@dataclass
class _PerftestTable:
    line: int
    title: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    rows: list[LinkRow] = field(default_factory=list)
    failures: list[Cited] = field(default_factory=list)
    unread: list[Cited] = field(default_factory=list)
    column: int | None = None  # the one to read
    unit: str = ""
    prefix_words: int = 0
    finished: bool = False


class PerftestScanner(Scanner):
    cues = (
        r"bw test",
        r"latency test",
        r"bytes +(?:#sl +)?#? ?iterations",
        r"-use_(?:cuda|rocm)",
        r"of gpu buffer",
        r"port number 0+ state is",
    )
    familiar = "|".join(
        [
            *cues,
            r"(?:^|[ :\]])0+ +0+ +0+[.,]0|[a-z*)] +: \S|(?:address|gid|depth|requester|responder) ?:",
            r"cpu frequency|cuda|rocm|pcie address|pid = |gpu buffer|completion with error|failed status|scnt=",
            r"waiting for client|relax order|bw peak won",
        ]
    )
    opening = f"{_TITLE.pattern}|{_HEADER.pattern}"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.run: _PerftestTable | None = None
        self.gpu_memory = self.next_gpu_memory = False
        self.lines_in_run = 0  # rows hold no cue, so the reach must grow with the table

    @property
    def reach(self) -> int:
        return self.lines_in_run + NEARBY if self.run else 0

    def feed(self, number: int, line: str) -> None:
        run = self.run
        if "OSU" in line:
            self.finish()
        elif title := _TITLE.search(line):
            # A server and its client may print into one file, so only rows or a failure end a run.
            run = self._open(number, afresh=bool(run and (run.rows or run.failures)))
            run.title = title[0]
        elif header := _HEADER.search(line):
            self._read_header(number, line, header)
        elif _GPU_MEMORY.search(line):
            self.next_gpu_memory = True
        elif failure := _FAILURE.search(line):
            run = self._open(number, afresh=False)
            if len(run.failures) < _MAX_FAILURES:
                run.failures.append(Cited(number, quoted(failure[0])))
        elif run and run.column is not None and (cells := table_row(line, prefix_words=run.prefix_words)):
            self._read_row(run, number, line, cells)
        elif run and not run.rows:
            run.settings |= {key.lower(): quoted(value) for key, value in _SETTING.findall(line)}
        elif run and "-----" in line:
            run.finished = True
        elif run and ("```" in line or line.lstrip().startswith("#")):
            run.column = None

    def _open(self, number: int, *, afresh: bool) -> _PerftestTable:
        if afresh:
            self.finish()
        self.run = self.run or _PerftestTable(number)
        self.gpu_memory, self.next_gpu_memory = self.gpu_memory or self.next_gpu_memory, False
        return self.run

    def _read_header(self, number: int, line: str, header: re.Match[str]) -> None:
        columns = [((rate or time).lower(), unit.lower()) for rate, time, unit in _COLUMN.findall(line)]
        names = [name for name, _ in columns]
        wanted = next((names.index(name) for name in ("average", "typical", "avg") if name in names), None)
        if wanted is not None and columns[wanted][1] in (*_BYTES_PER_SECOND, "usec"):
            run = self._open(number, afresh=bool(self.run and self.run.rows))
            run.column, run.unit = wanted + (3 if header["level"] else 2), columns[wanted][1]
            run.prefix_words = len(words_of(line[: header.start()]))

    def _read_row(self, run: _PerftestTable, number: int, line: str, cells: list[float]) -> None:
        assert run.column is not None
        # The cell after the wanted one shows that it is not cut off. The oldest latency table has none.
        needed = run.column + (1 if run.unit == "usec" else 2)
        if len(cells) >= needed and isinstance(cells[0] + cells[1], int) and is_measurement(cells[run.column]):
            value, is_time = cells[run.column], run.unit == "usec"
            bandwidth = None if is_time else value * _BYTES_PER_SECOND[run.unit]
            run.rows.append(LinkRow(number, int(cells[0]), bandwidth, value * 1e-6 if is_time else None))
            self.lines_in_run = number - run.line
        elif len(cells) > 1:
            run.unread.append(Cited(number, quoted(line)))

    def finish(self) -> list[Record]:
        if (run := self.run) and (run.rows or run.failures or run.unread or run.settings or run.unit):
            record = Perftest(
                source=self.source,
                line=run.line,
                unread=tuple(run.unread),
                title=run.title,
                settings=run.settings,
                gpu_memory=self.gpu_memory,
                rows=tuple(run.rows),
                failures=tuple(run.failures),
                has_header=bool(run.unit),
                finished=run.finished,
            )
            self.records.append(record)
        self.run, self.gpu_memory, self.lines_in_run = None, False, 0
        return self.records
