"""The printed output of nccl-tests. Lines are known by what they hold, so any prefix may stand before them."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

from coursekit.readers.lines import quoted
from coursekit.readers.nccl_tests import clean_lines, markers
from coursekit.readers.nccl_tests.facts import Device, RunFacts
from coursekit.readers.nccl_tests.rows import ANY_ROW_START, ROW_START, Columns, RowInPieces
from coursekit.readers.nccl_tests.run import NcclTestsRun
from coursekit.readers.nccl_tests.untangling import untangled
from coursekit.readers.record import Record, UnreadLine
from coursekit.readers.scanning import NEARBY, Scanner

_MAX_FAILURES = 5  # every rank reports the same one
_ROW_REACH = 20_000  # lines of debug output that may stand between the pieces of a row


class PrintedScanner(Scanner):
    """Gathers lines into runs. Any part of a run may be missing, so a run ends when the next one shows itself."""

    cues, familiar, opening = markers.CUES, markers.FAMILIAR, markers.OPENING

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
        self.unread: list[UnreadLine] = []
        self.has_header = self.todays_columns = False
        # Sizes that start again are a new table after a fence or prose, and otherwise a repeat (-N, -d all).
        self.interrupted = self.fenced_off = False

    @property
    def reach(self) -> int:
        if self.pieces:
            return _ROW_REACH
        return 0 if self.first_line is None else NEARBY

    def finish(self) -> list[Record]:
        self.close_run()
        return list(untangled(self.parts))

    def feed(self, number: int, line: str) -> None:
        self.number = number
        if not self.pieces and (self._take_clean(line) or markers.is_only_debug(line) or markers.is_pasted_csv(line)):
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
        if not self._read_markers(prefix) and not (starts or resumed):
            self._pass_over(line)
        for found, following in zip(starts, [*starts[1:], None], strict=False):
            rest = line[found.end() : following.start() if following else None]
            self._start_row(found, rest, prefix)
            if "#" in rest or ":" in rest:
                self._read_markers(rest)

    def _take_clean(self, line: str) -> bool:
        run = self.run
        if self.first_line is None or run.finished or self.interrupted:
            return False
        if self.has_header:
            if row := clean_lines.row(self.number, line) if self.todays_columns else None:
                run.rows.append(row)
            return bool(row)
        if device := None if run.rows else clean_lines.device(line):
            self._add_device(device)
        return bool(device)

    def close_run(self) -> None:
        self._finish_row()
        if self.first_line is not None:
            unread = tuple(sorted(self.unread))
            self.parts.append(NcclTestsRun(source=self.source, line=self.first_line, unread=unread, _facts=self.run))
        self._reset()

    def _open_run(self, *, afresh: bool = False, line: int | None = None) -> None:
        if afresh:
            self.close_run()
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
            self.run.rows.append(row)
            self.interrupted = self.fenced_off = False
            if self.run.columns.has_root is None and pieces.complete:
                self.run.columns = replace(self.run.columns, has_root=row.root is not None)
        if not (row and pieces.complete) and not self.run.finished and (self.first_line or pieces.op):
            self.unread.append(UnreadLine(pieces.line, quoted(pieces.text)))

    def _pass_over(self, line: str) -> None:
        if "```" in line or "~~~" in line:
            self._finish_row()
            self.interrupted = self.fenced_off = bool(self.run.rows)
            if self.run.failures:
                self.close_run()
        elif self.run.finished or not (self.has_header or self.run.rows) or markers.LIBRARY_MESSAGE.search(line):
            return
        elif markers.looks_like_data(line) and not self.fenced_off:
            self.unread.append(UnreadLine(self.number, quoted(line)))
        elif not self.has_header and any(map(str.isalpha, line)):
            self.interrupted = True

    def _read_markers(self, text: str) -> bool:
        seen = False
        for name, found in markers.find(text):
            handler: Callable[[re.Match[str]], None] = getattr(self, f"_on_{name}")
            handler(found)
            seen = True
        return seen

    def _on_version(self, found: re.Match[str]) -> None:
        self._open_run(afresh=self._preamble_over)
        self.run.version = markers.version_from_code(int(found["library"])) if found["library"] else None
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
            self.close_run()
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
        self._add_device(Device(int(found["rank"]), int(found["group"] or 0), host, name, found["pid"] or ""))

    def _add_device(self, device: Device) -> None:
        self.run.devices.append(device)
        self.run.marks["rank 0"] += device.rank == 0

    def _on_placement(self, found: re.Match[str]) -> None:
        self.in_place_only = not found["out"]

    def _on_header(self, found: re.Match[str]) -> None:
        self._open_run(afresh=self._table_begun or (self.has_header and bool(self.run.failures)))
        self.run.columns = markers.columns_from(found[0], in_place_only=self.in_place_only)
        self.has_header, self.in_place_only = True, False
        self.run.marks["header"] += 1
        self.todays_columns = self.run.columns == clean_lines.TODAYS_COLUMNS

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
        if len(self.run.failures) < _MAX_FAILURES and quoted(reason) not in self.run.failures:
            self.run.failures.append(quoted(reason))
            self.run.failure_lines[quoted(reason)] = self.number
