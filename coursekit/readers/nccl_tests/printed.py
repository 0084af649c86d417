"""The printed output of nccl-tests, in every version.

Lines are known by what they hold, so any prefix may stand before them. Repeats are bounded to keep scans linear.
"""

import math
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from coursekit.readers.lines import quoted
from coursekit.readers.nccl_tests.rows import (
    ANY_ROW_START,
    CLEAN_COLUMNS,
    CLEAN_ROW,
    ROW_START,
    Columns,
    PackedRows,
    RowInPieces,
)
from coursekit.readers.nccl_tests.run import Device, NcclTestsRun, RunFacts, separate_runs, version_from_code
from coursekit.readers.record import Cited, Record
from coursekit.readers.scanner import NEARBY, Scanner

_MAX_FAILURES = 5  # every rank reports the same one
_ROW_REACH = 20_000  # lines of debug output that may stand between the pieces of a row
_COLUMN = r"(?:type|redop|op|root|(?:cpu)?time|algbw|busbw|#?wrong|error|res|i_\w{1,9}%?)\b%?"

# For each kind of line: words, one of which it must hold (a quick test), and its pattern. A space stands for any gap.
_LINES = {
    "version": ("-tests", r"nccl-tests version \S{1,40}(?: nccl-headers=\d{1,9} nccl-library=(?P<library>\d{1,9}))?"),
    "starting": ("starting", r"Collective test starting: (?:\S{0,200}/)?(?P<name>\w{1,60})"),
    "settings": ("nthread", r"nThreads?:? \d{1,9} nGpus:? \d{1,9}"),
    "sizes": ("maxbytes", r"maxBytes(?: to|:)? (?P<last>\d{1,19})(?: step: (?P<factor>\d{1,9})\(factor)?"),
    "label": ("backend machine", r"#\s?(?P<key>Backend|Machine): (?P<value>\S.{0,300})"),
    "library": ("version", r"rccl-tests: Version|[NR]CCL version(?: :)? (?P<version>\d{1,3}\.\d{1,3}\.\d{1,3})"),
    "device": (
        "device",
        r"Rank (?P<rank>\d{1,7})(?: Group (?P<group>-?\d{1,9}))?(?: Pid (?P<pid>\d{1,10}))? on (?P<host>\S{1,255})"
        r" device \d{1,3}\b(?: \[[^\]]{0,40}\](?P<name>(?:(?!\s\S{1,255}:\d{1,10}:\d)[^#\\]){0,80}))?",
    ),
    "placement": ("-place", r"(?P<out>out-of-place.{0,200}?(?:in-place|$))|in-place"),
    "header": ("busbw", rf"\b(?:size count|bytes N)(?: {_COLUMN}){{4,24}}"),
    "failure": (
        "failure timeout invalid",
        r"(?<!\S)(?:\S{1,255}: )?(?:Test (?:NCCL|CUDA|HIP|MPI) failure|Test timeout \(|Invalid number of GPUs:"
        r"|(?P<trace>Test failure \S{1,200}:\d)|(?:NCCL|Cuda) failure \S{1,200}\.cu:\d).{0,300}",
    ),
    "footer": (
        "bounds avg",
        r"(?:Out of bounds values\s*:\s*(?P<wrong>\d{1,20})"
        r"|Avg bus bandwidth\s*:\s*(?P<average>\d{1,20}(?:\.\d{1,20})?(?:e[+-]\d\d)?|-?nan|inf))(?P<verdict> FAILED)?",
    ),
    "concluded": ("concluded", r"Collective test concluded: (?:\S{0,200}/)?(?P<name>\w{1,60})"),
    "command": ("_perf", r"\b[a-z_]{1,30}_perf(?:_mpi)?\b"),
}
_PATTERNS = [
    (name, words.split(), re.compile(pattern.replace(" ", r"\s{1,200}"), re.ASCII | re.IGNORECASE))
    for name, (words, pattern) in _LINES.items()
]

_CUES = (
    r"0 +(?=[nuibfhdc])(?:nccl)?(?:u?int|b?float|half|double|char|f0|fp0|bf0)",
    r"-(?:tests|place)",
    r"collective +test",
    r"nthread",
    r"maxbytes",
    r"# ?(?:backend|machine):",
    r"ccl +version",
    r"device +0+ *(?=\[|\n)",
    r"bus(?:bw| +bandwidth)",
    r"failure +[^ \n]{1,200}:0",
    r"test +(?:timeout|[a-z]{3,4} +failure)",
    r"number +of +gpus:",
    r"bounds +values",
    r"_perf",
)
_FAMILIAR = "|".join([*_CUES[:-1], r"test failure|0 +0+\.0+ +0+\.0+ |\(us\)|using devices"])
_OPENING = (
    r"-tests version|Collective test starting|nThreads?:? +\d|# ?Backend:|Rank +0 .{0,300} device |busbw"
    r"|(?P<row>\d +\d{1,19} +(?:float|half|double|bfloat|u?int))"
)
_Markers = list[tuple[str, re.Match[str]]]  # each with its kind
_WORDS = [word for _, words, _ in _PATTERNS for word in words]
_LIBRARY_MESSAGE = re.compile(r"NCCL (?:INFO|WARN|TRACE)|UCX +[A-Z]{4,5}\b")
_CLEAN_RANK = re.compile(r"#  Rank +(\d{1,7}) Group +(\d{1,7})", re.ASCII)
_CLEAN_PLACE = re.compile(
    r" *([\w.-]{1,200}) device +\d{1,3} \[[\w:]{1,40}\] ((?:NVIDIA|AMD|Tesla)(?: [\w-]{1,15}){1,4})", re.ASCII
)
_MEASUREMENT = re.compile(r"\d+[.,]\d+(?:e[+-]\d+)?|N/A")


def _is_pasted_csv(line: str) -> bool:
    """A row of rccl-tests' CSV that a spreadsheet has parted with tabs. It would pass for a row of the table."""
    return "\t" in line and re.match(r"\d{1,9}\t[A-Za-z]{1,30}\t\d", line) is not None


def _is_only_debug(line: str) -> bool:
    """A quick test, because debug lines are most of a large log. The table's own lines have wide gaps or a `#`."""
    return "NCCL INFO" in line and not (
        "  " in line or "#" in line or "\t" in line or "version" in line or "Test " in line
    )


@lru_cache(maxsize=64)  # every run prints the same headings
def _markers_of_comment(line: str) -> _Markers | None:
    """None if more than a comment may be in the line."""
    is_mixed = "|" in line or "NCCL INFO" in line or ROW_START.search(line) or ANY_ROW_START.search(line)
    return None if is_mixed else _find_markers(line)


def _find_markers(text: str) -> _Markers:
    """The markers in a line, from left to right. A paste can lose its line ends, so there may be several."""
    lower = text.lower()
    if not (present := set(filter(lower.__contains__, _WORDS))):
        return []
    found = [
        (name, match)
        for name, words, pattern in _PATTERNS
        if not present.isdisjoint(words)
        for match in pattern.finditer(text)
    ]
    apart: _Markers = []
    for name, match in sorted(found, key=lambda pair: pair[1].start()):
        if not apart or match.start() >= apart[-1][1].end():
            apart.append((name, match))
    return apart


@lru_cache(maxsize=64)
def _columns_from(header: str, *, in_place_only: bool) -> Columns:
    names = header.lower().split()
    times = [index for index, name in enumerate(names) if name.endswith("time")]
    if not times:
        return Columns()
    # A header that a terminal has wrapped shows one half of two. Only these builds really print one.
    single = len(times) == 1 and (in_place_only or (names[0] == "bytes" and "op" not in names and "root" in names))
    return Columns(
        has_root="root" in names,
        has_op="redop" in names or "op" in names,
        half_width=max(times[1] - times[0], 3) if len(times) > 1 else None,
        halves=1 if single else 2,
        in_place_only=single and in_place_only,
        milliseconds=names[0] == "bytes",
        cpu_time="cputime" in names,
    )


@lru_cache(maxsize=64)
def _looks_like_data(line: str) -> bool:
    return len(list(filter(_MEASUREMENT.fullmatch, line.split()[:60]))) >= 3


class PrintedScanner(Scanner):
    """Gathers lines into runs. Any part of a run may be missing, so a run ends when the next one shows itself."""

    cues, familiar, opening = _CUES, _FAMILIAR, _OPENING

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.number = 0
        self.parts: list[NcclTestsRun] = []
        self.command_line_programs: set[str] = set()
        self.in_place_only = False
        self.pieces: RowInPieces | None = None
        self._reset()

    def _reset(self) -> None:
        self.run = RunFacts()
        self.first_line: int | None = None  # None until something shows that there is a run
        self.unread: list[Cited] = []
        self.has_header = self.has_clean_columns = False
        # Sizes that start again are a new table after a fence or prose, and otherwise a repeat (-N, -d all).
        self.interrupted = self.fenced_off = False

    @property
    def reach(self) -> int:
        if self.pieces:
            return _ROW_REACH
        return 0 if self.first_line is None else NEARBY

    def finish(self) -> list[Record]:
        self._close_run()
        return list(separate_runs(self.parts))

    def feed(self, number: int, line: str) -> None:
        self.number = number
        if not self.pieces and (_is_only_debug(line) or _is_pasted_csv(line)):
            return
        line = line.replace("|", " ")
        starts = list(ROW_START.finditer(line))
        if self.has_header and not self.run.finished and "NCCL INFO" not in line:
            any_type = ANY_ROW_START.search(line) if len(starts) < 2 else None
            starts = [any_type] if any_type and not (starts and starts[0].span() == any_type.span()) else starts
        prefix = line[: starts[0].start()] if starts else line
        resumed = self.pieces is not None and self.pieces.resume(prefix)
        if resumed and self.pieces and self.pieces.complete:
            self._finish_row()
        if not self._obey(_find_markers(prefix)) and not (starts or resumed):
            self._pass_over(line)
        for found, following in zip(starts, [*starts[1:], None], strict=False):
            rest = line[found.end() : following.start() if following else None]
            self._start_row(found, rest, prefix)
            if "#" in rest or ":" in rest:
                self._obey(_find_markers(rest))

    def feed_many(self, number: int, lines: list[str], start: int) -> int:
        """Lines that are exactly as nccl-tests prints them need no search for prefixes, or for pieces of rows."""
        position = start
        while position < len(lines) and not self.pieces:
            self.number = number + position - start
            following = map(lines.__getitem__, range(position, len(lines)))
            if not (taken := self._take_table(following) or self._take_comment(lines[position])):
                break
            position += taken
        return position - start

    def _take_table(self, lines: Iterator[str]) -> int:
        run = self.run
        if self.first_line is None or run.finished or self.interrupted:
            return 0
        if not (self.has_header or run.rows):
            if devices := _clean_devices(lines):
                self._add_devices(devices)
            return len(devices)
        rows = list(takewhile(CLEAN_ROW.fullmatch, lines)) if self.has_clean_columns else []
        if rows and run.rows:
            run.add_rows(PackedRows(self.number, rows))
        elif rows:
            run.rows = PackedRows(self.number, rows)
        return len(rows)

    def _take_comment(self, line: str) -> bool:
        if line[:1] != "#" or (markers := _markers_of_comment(line)) is None:
            return False
        if not self._obey(markers):
            self._pass_over(line)
        return True

    def _close_run(self) -> None:
        self._finish_row()
        if self.first_line is not None:
            unread = tuple(sorted(self.unread))
            self.parts.append(NcclTestsRun(source=self.source, line=self.first_line, unread=unread, _facts=self.run))
        self._reset()

    def _open_run(self, *, afresh: bool = False, line: int | None = None) -> None:
        if afresh:
            self._close_run()
        if self.first_line is None:
            self.first_line = line or self.number
            if len(self.command_line_programs) == 1:
                self.run.command_line_program = self.command_line_programs.pop()
            self.command_line_programs.clear()

    @property
    def _table_begun(self) -> bool:
        return bool(self.run.rows or self.run.finished or (self.pieces and self.first_line))

    @property
    def _preamble_over(self) -> bool:
        # Copies started without MPI print the same preamble at once, so a repeated line alone starts no new run.
        return bool(self._table_begun or self.has_header or self.run.devices or self.run.failures)

    def _start_row(self, found: re.Match[str], rest: str, prefix: str) -> None:
        self._finish_row()
        restarts = self.run.rows and int(found[1]) < self.run.rows[-1].size
        columns = Columns() if self.run.finished or (restarts and self.interrupted) else self.run.columns
        self.pieces = RowInPieces.start(self.number, found, rest, prefix, columns)
        if self.pieces.complete:
            self._finish_row()

    def _finish_row(self) -> None:
        pieces, self.pieces = self.pieces, None
        if pieces is None:
            return
        row = pieces.finish()
        if row:
            restarts = bool(self.run.rows) and row.size < self.run.rows[-1].size
            self._open_run(afresh=self.run.finished or (restarts and self.interrupted), line=row.line)
            self.run.add_rows([row])
            self.interrupted = self.fenced_off = False
            if self.run.columns.has_root is None and pieces.complete:
                self.run.columns = replace(self.run.columns, has_root=row.root is not None)
        if not (row and pieces.complete) and not self.run.finished and (self.first_line or pieces.op):
            self.unread.append(Cited(pieces.line, quoted(pieces.text)))

    def _pass_over(self, line: str) -> None:
        if "```" in line or "~~~" in line:
            self._finish_row()
            self.interrupted = self.fenced_off = bool(self.run.rows)
            if self.run.failures:
                self._close_run()
        elif self.run.finished or not (self.has_header or self.run.rows) or _LIBRARY_MESSAGE.search(line):
            return
        elif _looks_like_data(line) and not self.fenced_off:
            self.unread.append(Cited(self.number, quoted(line)))
        elif not self.has_header and any(map(str.isalpha, line)):
            self.interrupted = True

    def _obey(self, markers: _Markers) -> bool:
        """Whether there were any."""
        for name, found in markers:
            getattr(self, f"_on_{name}")(found)
        return bool(markers)

    def _on_version(self, found: re.Match[str]) -> None:
        self._open_run(afresh=self._preamble_over)
        self.run.version = version_from_code(int(found["library"])) if found["library"] else None
        self.run.marks["version"] += 1

    def _on_starting(self, found: re.Match[str]) -> None:
        self._open_run(afresh=self._preamble_over or self.run.program not in (None, found["name"]))
        self.run.program = found["name"]
        self.run.marks["starting"] += 1

    def _on_settings(self, _: re.Match[str]) -> None:
        self._open_run(afresh=self._preamble_over)
        self.run.marks["settings"] += 1

    def _on_sizes(self, found: re.Match[str]) -> None:
        if self.first_line is not None and not self._table_begun:
            self.run.last_size, self.run.factor = int(found["last"]), int(found["factor"] or self.run.factor)

    def _on_label(self, found: re.Match[str]) -> None:
        if self._table_begun or self.has_header:
            self._close_run()
        setattr(self.run, found["key"].lower(), quoted(found["value"]))

    def _on_library(self, found: re.Match[str]) -> None:
        if self.first_line is not None and not self.run.finished:
            self.run.version = self.run.version or found["version"]
            if found[0].lower().startswith("rccl"):
                self.run.library = "RCCL"

    def _on_device(self, found: re.Match[str]) -> None:
        self._open_run(afresh=self._table_begun)
        host, name = quoted(found["host"]), quoted(found["name"] or "")
        if name == "CPU" and not self.run.backend:
            self.run.backend = "unnamed, on CPUs"
        rank = int(found["rank"])
        self._add_devices([Device(rank, int(found["group"] or 0), host, name, "" if rank else found["pid"] or "")])

    def _add_devices(self, devices: list[Device]) -> None:
        self.run.devices += devices
        self.run.marks["rank 0"] += [device.rank for device in devices].count(0)

    def _on_placement(self, found: re.Match[str]) -> None:
        self.in_place_only = not found["out"]

    def _on_header(self, found: re.Match[str]) -> None:
        self._open_run(afresh=self._table_begun or (self.has_header and bool(self.run.failures)))
        self.run.columns = _columns_from(found[0], in_place_only=self.in_place_only)
        self.has_header, self.in_place_only = True, False
        self.run.marks["header"] += 1
        self.has_clean_columns = self.run.columns == CLEAN_COLUMNS

    def _on_failure(self, found: re.Match[str]) -> None:
        self._open_run(afresh=self.fenced_off)
        # The lines that trace a failure back through nccl-tests add nothing to its first.
        if not (found["trace"] and self.run.failures):
            self._fail(found[0])

    def _on_footer(self, found: re.Match[str]) -> None:
        self._finish_row()
        self._open_run()
        self.run.finished = True
        self.run.marks["bounds" if found["wrong"] else "average"] += 1
        if found["verdict"] or int(found["wrong"] or 0):
            self._fail(found[0])
        if found["average"] and self.run.average_busbw is None and math.isfinite(float(found["average"])):
            self.run.average_busbw = float(found["average"])

    def _on_concluded(self, found: re.Match[str]) -> None:
        self._finish_row()
        if self.first_line is not None:
            self.run.finished = True
            self.run.program = self.run.program or found["name"]

    def _on_command(self, found: re.Match[str]) -> None:
        self.command_line_programs.add(found[0])

    def _fail(self, reason: str) -> None:
        failures = self.run.failures
        if len(failures) < _MAX_FAILURES and all(each.text != quoted(reason) for each in failures):
            self.run.failures += (Cited(self.number, quoted(reason)),)


def _clean_devices(lines: Iterable[str]) -> list[Device]:
    """Those with which the lines start."""
    devices = []
    for line in lines:
        rank, _, rest = line.partition(" Pid ")
        process, _, place = rest.lstrip().partition(" on ")
        if not (process.isdecimal() and (device := _device_at(rank, place))):
            break
        devices.append(device if device.rank else device._replace(process=process))
    return devices


@lru_cache(maxsize=16384)  # a log's runs use the same few hosts, and can share one copy of each rank
def _device_at(rank: str, place: str) -> Device | None:
    who, where = _CLEAN_RANK.fullmatch(rank), _CLEAN_PLACE.fullmatch(place)
    return Device(int(who[1]), int(who[2]), sys.intern(where[1]), sys.intern(where[2])) if who and where else None
