"""One run of `coursekit bench`: its table, in nccl-tests' columns, and its files.

Each row is a call of its own, and is saved as it comes in: a rank that NCCL aborts gets no chance to save at the end.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any, TextIO

from coursekit import __version__
from coursekit.collectives import Sweep, algbw, busbw, sweeps_to_json
from coursekit.errors import InputError
from coursekit.provenance import Origin
from coursekit.runtime.benchmark.cases import (
    ONLY_IN_PLACE,
    REDUCING,
    ROOTED,
    BenchCase,
    BenchRequest,
    BenchRow,
    HalfRow,
)
from coursekit.runtime.benchmark.ranks import BenchRanks
from coursekit.runtime.benchmark.timing import measure_row
from coursekit.runtime.errors import RunError
from coursekit.saving import draft_of, write_whole
from coursekit.units import GB, format_size

_WIDTHS = (12, 12, 8, 6, 6, *(7, 6, 6, 6) * 2)
_NAMES = ("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)
_UNITS = ("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2)
_SECONDS_BETWEEN_LOG_LINES = 5


class BenchRun:
    def __init__(self, request: BenchRequest, group: BenchRanks) -> None:
        self.request = request
        self.group = group
        self.rows: list[BenchRow] = []
        sizes = request.sizes(group.max_size)
        group.require_room(sizes[-1])
        self._cases = {name: request.cases(name, len(group.members), sizes) for name in request.collectives}
        self.total = sum(map(len, self._cases.values()))

    @property
    def wrong(self) -> int:
        return sum(row.wrong for row in self.rows)

    @property
    def complete(self) -> bool:
        return len(self.rows) == self.total

    def run(
        self, show: Callable[[str], None], starting: Callable[[BenchCase, int, int], None], measured: Callable[[], None]
    ) -> None:
        """`show` gets the table's text. `starting` gets each case, its number and the total, and `measured` follows."""
        request = self.request
        places = 4 if self.group.origin is Origin.EMULATED else 2  # slowed links would read 0.00 GB/s
        for collective, cases in self._cases.items():
            show(("\n" if self.rows else "") + _header(collective, request, self.group))
            for case in cases:
                starting(case, len(self.rows) + 1, self.total)
                self.rows.append(self.group.call(measure_row, case, request.warmup, request.repeats, request.checks))
                measured()
                show(_row_text(self.rows[-1], places))
            show(_footer(collective, self.rows[-len(cases) :]))

    def sweeps(self) -> list[Sweep]:
        """The out-of-place times: one sweep for each collective, type, reduction and root."""
        series: dict[tuple[str, str], list[BenchRow]] = {}
        for row in self.rows:
            if row.case.size:
                series.setdefault((row.case.collective, _variant(row.case)), []).append(row)
        return [
            Sweep(
                sizes=[row.case.size for row in rows],  # type: ignore[arg-type]
                times=[row.out_of_place.seconds for row in rows],  # type: ignore[arg-type]
                origin=self.group.origin,
                collective=collective,
                ranks=len(self.group.members),
                nodes=self.group.nodes,
                description=variant + self.group.description,
                complete=self.complete,
                wrong=self.wrong,
            )
            for (collective, variant), rows in series.items()
        ]

    def to_json(self) -> str:
        details = {
            "program": f"coursekit {__version__} bench",
            "complete": self.complete,
            "fallback": self.group.fallback,
            "warmup_iterations": self.request.warmup,
            "iterations": self.request.repeats,
            "wrong": self.wrong,
            "rows": [_stored(row) for row in self.rows],
        }
        return sweeps_to_json(self.sweeps(), details=details)


def _variant(case: BenchCase) -> str:
    """What sets a case apart from the usual one, for a legend."""
    parts = {case.data_type: "float", case.reduction: "sum", f"root {case.root}": "root 0"}
    return "".join(f"{part}, " for part, usual in parts.items() if part != usual)


def _stored(row: BenchRow) -> dict[str, Any]:
    case = row.case
    return {
        "collective": case.collective,
        "size_bytes": case.size,
        "count": case.count,
        "type": case.data_type,
        "redop": _printed_reduction(case),
        "root": _printed_root(case),
        "out_of_place": {"time_s": row.out_of_place.seconds, "wrong": row.out_of_place.wrong},
        "in_place": {"time_s": row.in_place.seconds, "wrong": row.in_place.wrong},
    }


def _header(collective: str, request: BenchRequest, group: BenchRanks) -> str:
    step = f"{request.step}(bytes)" if request.step else f"{request.factor}(factor)"
    notes = []
    if group.fallback:
        notes.append(f"The ranks run on the CPU because {group.fallback}.")
    if group.origin is Origin.NCCL_SHARED_GPU:
        notes.append("Both ranks share one GPU, so these times say nothing about a link.")
    if group.origin is Origin.EMULATED:
        notes.append(
            f"Slowdown {group.slowdown:,.10g}: the links run that many times slower than the real ones. "
            "Divide a time by it for a textbook estimate, which is not a measurement of NCCL."
        )
    if collective in ONLY_IN_PLACE:
        notes.append(f"torch's {collective} always works in place, so both halves time the same call.")
    lines = [
        f"coursekit {__version__} bench",
        f"Collective test starting: {collective}_perf",
        f"Backend: {group.origin}",
        f"Machine: {group.description}",
        *(f"Note: {note}" for note in notes),
        f"nThread 1 nGpus 1 minBytes {request.first} maxBytes {request.last_size(group.max_size)} step: {step} "
        f"warmup iters: {request.warmup} iters: {request.repeats} agg iters: 1 validation: {request.checks} graph: 0",
        "",
        "Using devices",
        *(
            f" Rank {rank:2} Group  0 Pid {member.pid:6} on {member.host:>10} "
            f"device {member.device:2} [{member.bus}] {member.name}"
            for rank, member in enumerate(group.members)
        ),
        "",
        f"{'':52}{'out-of-place':^31}  {'in-place':^31}",
        _columns(_NAMES)[2:],
        _columns(_UNITS)[2:],
    ]
    return _commented(lines)


def _row_text(row: BenchRow, places: int) -> str:
    """Bandwidths get as many decimal `places` as fit."""
    case = row.case
    cells: list[object] = [case.size, case.count, case.data_type, _printed_reduction(case), _printed_root(case)]
    for half in (row.out_of_place, row.in_place):
        cells += [
            _number(half.seconds * 1e6, 7),
            _number(algbw(case.size, half.seconds) / GB, 6, places),
            _number(_busbw(case, half), 6, places),
            "N/A" if half.wrong is None else half.wrong,
        ]
    return _columns(cells)


def _footer(collective: str, rows: Sequence[BenchRow]) -> str:
    wrong = sum(row.wrong for row in rows)
    average = fmean(_busbw(row.case, half) for row in rows for half in (row.out_of_place, row.in_place))
    return _commented(
        [
            f"Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}",
            f"Avg bus bandwidth    : {average:g}",
            "",
            f"Collective test concluded: {collective}_perf",
        ]
    )


def _printed_reduction(case: BenchCase) -> str:
    # nccl-tests prints "sum" for sendrecv, and readers tell it from broadcast by that.
    return case.reduction if case.collective in (*REDUCING, "sendrecv") else "none"


def _printed_root(case: BenchCase) -> int:
    return case.root if case.collective in ROOTED else -1


def _busbw(case: BenchCase, half: HalfRow) -> float:
    return float(busbw(case.collective, case.size, half.seconds, case.ranks)) / GB


def _number(value: float, width: int, most: int = 2) -> str:
    return next((text for places in range(most, 0, -1) if len(text := f"{value:.{places}f}") <= width), f"{value:.0f}")


def _columns(cells: Sequence[object]) -> str:
    return "  ".join(f"{cell!s:>{width}}" for cell, width in zip(cells, _WIDTHS, strict=True))


def _commented(lines: Sequence[str]) -> str:
    return "\n".join(f"# {line}".rstrip() for line in lines)


class Console:
    """On a terminal, one line is rewritten. In a log, progress is an occasional comment that readers pass over."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._terminal = sys.stderr.isatty()
        self._next_log_line = 0.0

    def show(self, text: str) -> None:
        if not self._silent:
            self.clear()
            if failure := _write(sys.stdout, f"{text}\n"):
                raise RunError(f"the table could not be printed: {failure}.")

    def status(self, text: str) -> None:
        if not self._silent:
            line = f"\r\x1b[K{text}" if self._terminal else f"# {text}\n"
            _write(sys.stderr, line)

    def starting(self, case: BenchCase, number: int, total: int) -> None:
        if self._terminal or time.monotonic() >= self._next_log_line:
            self._next_log_line = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES
            self.status(f"Timing {case.collective} of {format_size(case.size, binary=True)} ({number} of {total})")

    def clear(self) -> None:
        if self._terminal:
            self.status("")


def say(message: str, *, start: str = "coursekit:") -> None:
    _write(sys.stderr, f"{start} {message}\n")


def _write(stream: TextIO, text: str) -> str:
    """Why it failed, if it did. A terminal that has hung up must not stop the results from being saved."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python fails again as it exits
        return str(error.strerror)
    return ""


class ResultFile:
    """What the file held stands beside it as NAME.earlier, until a complete run of the same kind has replaced it."""

    def __init__(self, path: Path, mark: bytes = b"") -> None:
        """`mark` is near the start of a file of this kind."""
        self.path = path.expanduser()
        self.is_stream = self.path.exists() and not self.path.is_file()
        self.earlier: Path | None = None  # once this run has made it
        self._mark = mark
        self._must_keep = self.path.is_file() and self.path.stat().st_size > 0

    def save_part(self, content: bytes) -> None:
        if self._must_keep and not self.earlier:
            names = (
                self.path.with_name(f"{self.path.name}.earlier{number if number > 1 else ''}") for number in count(1)
            )
            free = next(name for name in names if not name.exists())
            with draft_of(free) as draft:
                shutil.copy(self.path, draft)
            self.earlier = free
        write_whole(self.path, content, make_folder=False)

    def save_last(self, content: bytes, *, complete: bool) -> None:
        """If that fails, the earlier file is put back."""
        try:
            self.save_part(content)
        except InputError:
            if self.earlier:
                shutil.move(self.earlier, self.path.resolve())
            raise
        if complete and self.earlier and self._mark in self.earlier.read_bytes()[:1000]:
            self.earlier.unlink()
            self.earlier = None
