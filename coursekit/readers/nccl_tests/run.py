"""One run of nccl-tests, and how runs that printed to one place at the same time are told apart."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from coursekit.collectives import Sweep
from coursekit.provenance import Origin
from coursekit.readers.lines import plural
from coursekit.readers.nccl_tests.rows import Columns, Inferred, NcclRow, collective_named, infer
from coursekit.readers.record import Cited, Record
from coursekit.readers.saved_sweeps import describe_rows
from coursekit.units import GB, GiB, MiB

_NO_HEADER = Columns()
_ORIGINS = {origin.value.lower(): origin for origin in Origin}
_STARTS, _ENDS = ("version", "starting", "settings", "rank 0", "header"), ("bounds", "average")  # each is printed once


class Device(NamedTuple):
    rank: int
    group: int
    host: str
    name: str
    process: str = ""  # only of rank 0, where it tells copies of the test apart


@dataclass(slots=True)
class RunFacts:
    """The same whether the run was printed as a table, or written as JSON or CSV."""

    rows: Sequence[NcclRow] = ()
    columns: Columns = _NO_HEADER
    devices: list[Device] = field(default_factory=list)
    ranks: int | None = None  # for forms that give a count and no full list
    ranks_in_process: int = 1  # for forms that list only each process's first
    program: str | None = None
    command_line_program: str | None = None
    library: str = "NCCL"
    version: str | None = None
    backend: str | None = None
    machine: str | None = None
    failures: tuple[Cited, ...] = ()
    average_busbw: float | None = None  # GB/s, as printed
    finished: bool = False
    last_size: int | None = None  # as asked for, or as far as memory allowed
    factor: int = 1  # between sizes
    is_whole_file: bool = False  # written by the program, so a missing end cannot be a careless paste
    marks: dict[str, int] = field(default_factory=dict.fromkeys(_STARTS + _ENDS, 0).copy)  # how often each was seen
    copies: int = 1  # of the test, that wrote to one place at once with nothing to tell their lines apart

    def add_rows(self, rows: Iterable[NcclRow]) -> None:
        self.rows = self.rows if isinstance(self.rows, list) else list(self.rows)
        self.rows.extend(rows)


def version_from_code(code: int) -> str:
    """22902 is 2.29.2. Before 2.9 the code had a digit fewer."""
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def is_wrong_values(failure: str) -> bool:
    return failure.lower().startswith("out of bounds")


@dataclass(frozen=True, kw_only=True, repr=False)
class NcclTestsRun(Record):
    """One run of nccl-tests, rccl-tests or `coursekit bench` (chapter 13). The manual lists the keys of `summary`."""

    kind: ClassVar[str] = "nccl-tests"
    _facts: RunFacts

    @property
    def summary(self) -> dict[str, Any]:
        facts, origin, rows = self._facts, self._origin, self.rows
        busbw = list(filter(math.isfinite, [row.timing.busbw for row in rows]))
        inferred = next(iter(self._inferred.values()), None) or Inferred(collective_named(facts.program), None, None)
        failures = list(self.failures)
        return {
            "rows": len(rows),
            "ranks": self._stated_ranks,
            "largest_size_bytes": max([row.size for row in rows], default=None),
            "peak_busbw": round(max(busbw) / GB, 6) if busbw else None,
            "failed": bool(failures),
            "failures": failures,
            "finished": facts.finished,
            "collective": inferred.collective,
            "inferred_ranks": inferred.ranks,
            "program": facts.program,
            "origin": origin and origin.value,
            "nccl_version": facts.version,
            "hosts": len({device.host for device in facts.devices}) or None,
            "devices": self._device_names,
            "average_busbw": facts.average_busbw,
            "unread_lines": len(self.unread),
            "notes": self._notes(inferred.ranks),
        }

    @property
    def rows(self) -> list[NcclRow]:
        return list(self._facts.rows)

    @property
    def devices(self) -> list[Device]:
        return self._facts.devices

    @property
    def wrong_rows(self) -> list[NcclRow]:
        return [row for row in self.rows if row.timing.wrong or (row.in_place and row.in_place.wrong)]

    @property
    def errors(self) -> list[Cited]:
        """The failures that the run itself reported."""
        return list(self._facts.failures)

    @property
    def copies(self) -> int:
        """How many processes took themselves for rank 0."""
        leaders = {(device.host, device.process) for device in self.devices if device.rank == 0}
        return max(len(leaders), self._facts.copies)

    @cached_property
    def ranks_on_hosts(self) -> Counter[str]:
        """In rank 0's group. Empty unless every rank is listed: people cut the middle out of a long list."""
        first = self.devices[0].group if self.devices else 0
        hosts = Counter({device.rank: device.host for device in self.devices if device.group == first}.values())
        ranks = next((each.ranks for each in self._inferred.values() if each.ranks), None) or self._stated_ranks
        if len(hosts) == 1 and re.fullmatch(r"[A-Za-z][\w.-]*", self.host):
            hosts = Counter({self.host: hosts.total()})  # pdsh's name for it, where a container has one of its own
        each = self._facts.ranks_in_process
        return Counter({host: count * each for host, count in hosts.items() if hosts.total() * each == ranks})

    @property
    def stopped_early(self) -> bool:
        """Whether the run is known to lack rows. People also paste a whole table, and leave out only its footer."""
        facts, largest = self._facts, self.rows[-1].size if self.rows else 0
        if facts.finished:
            return False
        if facts.is_whole_file or not self.rows:
            return True
        if facts.last_size is not None:
            return largest * max(facts.factor, 1.01) * 0.999 <= facts.last_size
        has_beginning = bool(facts.devices or facts.program)
        return largest < (0.99 * 8 * GiB if has_beginning else 32 * MiB * self.has_header)

    @property
    def shows_its_origin(self) -> bool:
        """gloo's table looks like NCCL's, so only the lines above it tell."""
        return bool(self._facts.backend or self._facts.version or self.devices or self._facts.library != "NCCL")

    @property
    def has_header(self) -> bool:
        return self._facts.columns != _NO_HEADER

    @cached_property
    def failures(self) -> tuple[str, ...]:
        """Why the run failed, mostly in the log's own words. Empty if it did not."""
        rows, wrong = self._facts.rows, self.wrong_rows
        counted = [f"wrong values in {len(wrong):,} of {len(rows):,} rows, from line {wrong[0].line}"] if wrong else []
        return (*(error.text for error in self.errors), *counted)

    @property
    def sweeps(self) -> list[Sweep]:
        """The out-of-place times: a sweep for each type, op and root. Rows of size 0 are left out."""
        sweeps, groups = [], self._groups
        for setting, rows in groups.items():
            timed = [(row.size, time) for row in rows if row.size and (time := self._best_time(row))]
            if timed and self._origin:
                inferred = self._inferred[setting]
                sizes, times = np.array(timed, dtype=float).T
                sweep = Sweep(
                    sizes=sizes,
                    times=times,
                    origin=self._origin,
                    collective=inferred.collective,
                    ranks=inferred.ranks,
                    nodes=None if self._origin is Origin.EMULATED else self._nodes(inferred.ranks),
                    complete=not self.stopped_early,
                    wrong=max(len(self.wrong_rows), any(is_wrong_values(each.text) for each in self.errors)),
                    stated_bus_factor=inferred.bus_factor,
                    description=", ".join(filter(None, [self._machine, setting if len(groups) > 1 else ""])),
                    source=f"{self.source}, line {self.line}",
                )
                sweeps.append(sweep)
        return sweeps

    def _nodes(self, ranks: int | None) -> int | None:
        return len(self.ranks_on_hosts) if self.ranks_on_hosts.total() == ranks else None

    def _best_time(self, row: NcclRow) -> float | None:
        """The time column, unless it is the CPU's time, or so wide (`1.9e+07`) that algbw tells it better."""
        timing = row.timing
        algbw_error = timing.rounding / timing.algbw if 0 < timing.algbw < math.inf else math.inf
        from_algbw = row.size / timing.algbw if algbw_error <= 0.05 else None
        if self._facts.columns.cpu_time:
            return from_algbw
        coarse = timing.time_rounding > timing.time * max(2 * algbw_error, 1e-3)
        agrees = from_algbw and abs(from_algbw - timing.time) <= timing.time_rounding
        return from_algbw if coarse and agrees else timing.time

    @property
    def _groups(self) -> dict[str, list[NcclRow]]:
        groups: dict[str, list[NcclRow]] = {}
        for (dtype, op, root), rows in groupby(self._facts.rows, attrgetter("dtype", "op", "root")):
            words = [dtype, None if op == "none" else op, None if root is None or root < 0 else f"root {root}"]
            groups.setdefault(" ".join(filter(None, words)), []).extend(rows)
        return groups

    @cached_property
    def _inferred(self) -> dict[str, Inferred]:
        facts = self._facts
        ranks = self._split[0] if self._split else self._stated_ranks
        return {
            setting: infer(rows, facts.columns, program=facts.program, hint=facts.command_line_program, ranks=ranks)
            for setting, rows in self._groups.items()
        }

    @cached_property
    def _stated_ranks(self) -> int | None:
        # People cut the middle out of a long list, so the highest rank says more than the number of lines.
        return max([self._facts.ranks or 0, max(self.devices).rank + 1 if self.devices else 0]) or None

    @cached_property
    def _split(self) -> tuple[int, ...]:
        """Ranks in each of the groups that NCCL_TESTS_SPLIT makes, rank 0's first. Empty if there is one group."""
        groups = [device.group for device in self.devices]
        return tuple(Counter(groups).values()) if len(set(groups)) > 1 else ()

    @property
    def _origin(self) -> Origin | None:
        return _ORIGINS.get((self._facts.backend or "NCCL").lower())

    @property
    def _device_names(self) -> list[str]:
        return list(filter(None, dict.fromkeys([device.name for device in self.devices])))

    @cached_property
    def _machine(self) -> str:
        facts = self._facts
        library = f"{facts.library} {facts.version or ''}".strip() if facts.version or facts.library != "NCCL" else ""
        return facts.machine or ", ".join(filter(None, [" and ".join(self._device_names[:2]), library]))

    def _notes(self, inferred_ranks: int | None) -> list[str]:
        facts, stated, notes = self._facts, self._stated_ranks, []
        if self.copies > 1:
            notes.append(f"{self.copies} separate copies ran, each with its own rank 0. Build nccl-tests with MPI=1.")
        if self._split:
            notes.append(f"The ranks were split into {len(self._split)} groups; the bandwidth is one group's.")
        elif stated and inferred_ranks and stated != inferred_ranks:
            notes.append(f"The list of ranks gives {stated:,}, but the table's columns give {inferred_ranks:,}.")
        if inferred_ranks == 1:
            notes.append("One rank crosses no link, so these are the times of a local copy.")
        if facts.columns.cpu_time:
            notes.append("The time column is the CPU's (-C 1), so sweeps take their times from algbw.")
        if facts.rows and not any(row.out_of_place for row in facts.rows):
            notes.append("Only in-place times were printed, so those are used.")
        if self._origin is None:
            notes.append(f"The backend {facts.backend!r} is not known here, so no sweep is made.")
        return notes

    def _describe(self) -> list[str]:
        summary = self.summary
        ranks = summary["inferred_ranks"] or summary["ranks"]
        collective = summary["collective"] or summary["program"] or "collective not known"
        what = [collective, plural(ranks, "rank") if ranks else "ranks not known"]
        if summary["collective"] and not summary["program"]:
            what[0] += " (inferred)"
        if ranks and ranks != summary["ranks"]:
            what[1] += " (inferred)"
        heading = f"{summary['origin'] or self._facts.backend}: {', '.join(filter(None, [*what, self._machine]))}"
        failures = [f"FAILED: {failure}" for failure in self.failures]
        return [heading, describe_rows(summary), *failures, *summary["notes"]]

    def _why_no_sweep(self) -> str:
        if self._origin is None:
            return f"the backend {self._facts.backend!r} is not one of {' / '.join(Origin)}."
        if self.failures:
            return f"the run failed: {self.failures[0]}"
        if self.unread:
            return f"line {self.unread[0].line} looks like a row but could not be read: {self.unread[0].text}"
        if not self._facts.rows:
            return "the run has no rows. It may have hung, or the log may be cut short."
        if self._facts.columns.cpu_time:
            return "the run printed the CPU's times (-C 1), and its algbw is too coarse to give the GPU's."
        return "every row has a size or a time of 0. Run larger sizes, as with -b 8 -e 1G -f 2."


# Runs that printed at the same time, with no prefix to tell their lines apart.


_MOST_NAMED = 3
_MOST_PARTS = 500


def separate_runs(parts: Sequence[NcclTestsRun]) -> Iterator[NcclTestsRun]:
    """A run that starts while another goes on was taken for the next one. The footers show whether it was."""
    start = 0
    while start < len(parts):
        end = start + _until_all_end(map(parts.__getitem__, range(start, min(start + _MOST_PARTS, len(parts)))))
        yield from _dealt_out(reduce(_joined, parts[start:end]))
        start = end


def _until_all_end(parts: Iterable[NcclTestsRun]) -> int:
    for count, marks in enumerate(accumulate((part._facts.marks for part in parts), _added), 1):
        if _most(marks, _STARTS) <= _most(marks, _ENDS):
            return count
    return 1


def _added(marks: dict[str, int], more: dict[str, int]) -> dict[str, int]:
    return {name: count + more[name] for name, count in marks.items()}


def _most(marks: dict[str, int], names: tuple[str, ...]) -> int:
    return max(map(marks.__getitem__, names))


def _joined(earlier: NcclTestsRun, later: NcclTestsRun) -> NcclTestsRun:
    one, other = earlier._facts, later._facts
    one.add_rows(other.rows)
    one.devices += other.devices
    one.failures += other.failures
    one.marks = _added(one.marks, other.marks)
    if len({one.program, other.program} - {None}) > 1:
        clash = f"{one.program} and {other.program} printed at once, and their rows cannot be told apart"
        one.failures += (Cited(earlier.line, clash),)
    columns = one.columns if earlier.has_header else other.columns
    facts = replace(one, finished=True, columns=columns, backend=one.backend or other.backend)
    return replace(earlier, unread=earlier.unread + later.unread, _facts=facts)


def _dealt_out(group: NcclTestsRun) -> Iterator[NcclTestsRun]:
    """At each size the fastest row goes to the first run and the slowest to the last, so no slow row is hidden."""
    facts = group._facts
    copies, ends = _most(facts.marks, _STARTS), _most(facts.marks, _ENDS)
    if copies < 2 or not facts.rows or {device.rank for device in facts.devices} == {0}:
        yield group
        return
    alike: defaultdict[tuple[object, ...], list[NcclRow]] = defaultdict(list)
    for row in facts.rows:
        alike[row.size, row.dtype, row.op, row.root].append(row)
    tables: list[list[NcclRow]] = [[] for _ in range(copies)]
    for rows in alike.values():
        for index, row in enumerate(sorted(rows, key=lambda row: row.timing.time)):
            tables[index * copies // max(len(rows), copies)].append(row)
    if not tables[1] and ends < 2 and group.copies < 2:
        yield group  # one process's heading, logged twice
        return
    devices = _devices(facts.devices)
    for index, rows in enumerate(tables):
        finished = index < ends and len(rows) == len(tables[0])
        own = replace(facts, rows=rows, devices=devices, finished=finished, copies=copies)
        yield replace(group, unread=() if index else group.unread, _facts=replace(own, average_busbw=None))


def _devices(devices: list[Device]) -> list[Device]:
    """Nothing shows which host printed which row, so each rank is given all the hosts that it may have been on."""
    hosts: defaultdict[int, set[str]] = defaultdict(set)
    for device in devices:
        hosts[device.rank].add(device.host)
    first = {device.rank: device for device in reversed(devices)}
    return [first[rank]._replace(host=_any_of(sorted(names))) for rank, names in sorted(hosts.items())]


def _any_of(names: list[str]) -> str:
    rest = [f"one of {len(names) - _MOST_NAMED:,} more"] * (len(names) > _MOST_NAMED)
    return " or ".join([*names[:_MOST_NAMED], *rest])
