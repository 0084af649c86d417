"""One run of nccl-tests."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from coursekit.collectives import Sweep
from coursekit.provenance import Origin
from coursekit.readers.lines import plural
from coursekit.readers.nccl_tests.facts import Device, RunFacts
from coursekit.readers.nccl_tests.inference import Inferred, collective_named, infer
from coursekit.readers.nccl_tests.rows import Columns, Row
from coursekit.readers.record import Cited, Record
from coursekit.readers.saved_sweeps import describe_rows
from coursekit.units import GB, GiB, MiB


def is_wrong_values(failure: str) -> bool:
    return failure.lower().startswith("out of bounds")


@dataclass(frozen=True, kw_only=True, repr=False)
class NcclTestsRun(Record):
    """One run of nccl-tests, rccl-tests or `coursekit bench` (chapter 13). The manual lists the keys of `summary`."""

    kind: ClassVar[str] = "nccl-tests"
    _facts: RunFacts

    @property
    def summary(self) -> dict[str, Any]:
        facts, origin = self._facts, self._origin
        busbw = [row.timing.busbw for row in facts.rows if math.isfinite(row.timing.busbw)]
        inferred = next(iter(self._inferred.values()), Inferred(collective_named(facts.program), None, None))
        return {
            "rows": len(facts.rows),
            "ranks": self._stated_ranks,
            "largest_size_bytes": max((row.size for row in facts.rows), default=None),
            "peak_busbw": round(max(busbw) / GB, 6) if busbw else None,
            "failed": bool(self.failures),
            "failures": list(self.failures),
            "finished": facts.finished,
            "collective": inferred.collective,
            "inferred_ranks": inferred.ranks,
            "program": facts.program,
            "origin": origin and origin.value,
            "nccl_version": facts.version,
            "hosts": len({device.host for device in facts.devices}) or None,
            "devices": list(self._device_names),
            "average_busbw": facts.average_busbw,
            "unread_lines": len(self.unread),
            "notes": self._notes(inferred.ranks),
        }

    @property
    def rows(self) -> list[Row]:
        return self._facts.rows

    @property
    def devices(self) -> list[Device]:
        return self._facts.devices

    @property
    def wrong_rows(self) -> list[Row]:
        return [row for row in self.rows if any(half and half.wrong for half in (row.out_of_place, row.in_place))]

    @property
    def errors(self) -> list[Cited]:
        """The failures that the run itself reported."""
        return [Cited(self._facts.failure_lines.get(text, self.line), text) for text in self._facts.failures]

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
        return self._facts.columns != Columns()

    @cached_property
    def failures(self) -> tuple[str, ...]:
        """Why the run failed, mostly in the log's own words. Empty if it did not."""
        rows, wrong = self.rows, self.wrong_rows
        counted = [f"wrong values in {len(wrong):,} of {len(rows):,} rows, from line {wrong[0].line}"] if wrong else []
        return (*self._facts.failures, *counted)

    @property
    def sweeps(self) -> list[Sweep]:
        """The out-of-place times: a sweep for each type, op and root. Rows of size 0 are left out."""
        sweeps = []
        for setting, rows in self._groups.items():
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
                    wrong=max(len(self.wrong_rows), any(map(is_wrong_values, self._facts.failures))),
                    stated_bus_factor=inferred.bus_factor,
                    description=", ".join(filter(None, [self._machine, setting if len(self._groups) > 1 else ""])),
                    source=f"{self.source}, line {self.line}",
                )
                sweeps.append(sweep)
        return sweeps

    def _nodes(self, ranks: int | None) -> int | None:
        return len(self.ranks_on_hosts) if self.ranks_on_hosts.total() == ranks else None

    def _best_time(self, row: Row) -> float | None:
        """The time column, unless it is the CPU's time, or so wide (`1.9e+07`) that algbw tells it better."""
        timing = row.timing
        algbw_error = timing.rounding / timing.algbw if 0 < timing.algbw < math.inf else math.inf
        from_algbw = row.size / timing.algbw if algbw_error <= 0.05 else None
        if self._facts.columns.cpu_time:
            return from_algbw
        coarse = timing.time_rounding > timing.time * max(2 * algbw_error, 1e-3)
        agrees = from_algbw and abs(from_algbw - timing.time) <= timing.time_rounding
        return from_algbw if coarse and agrees else timing.time

    @cached_property
    def _groups(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self._facts.rows:
            root = f"root {row.root}" if row.root is not None and row.root >= 0 else None
            setting = " ".join(filter(None, [row.dtype, None if row.op == "none" else row.op, root]))
            groups.setdefault(setting, []).append(row)
        return groups

    @cached_property
    def _inferred(self) -> dict[str, Inferred]:
        facts = self._facts
        ranks = self._split[0] if len(self._split) > 1 else self._stated_ranks
        return {
            setting: infer(rows, facts.columns, program=facts.program, hint=facts.command_line_program, ranks=ranks)
            for setting, rows in self._groups.items()
        }

    @cached_property
    def _stated_ranks(self) -> int | None:
        # People cut the middle out of a long list, so the highest rank says more than the number of lines.
        return max([self._facts.ranks or 0, *(device.rank + 1 for device in self._facts.devices)]) or None

    @cached_property
    def _split(self) -> list[int]:
        """Ranks in each of the groups that NCCL_TESTS_SPLIT makes, rank 0's first."""
        return list(Counter(device.group for device in self._facts.devices).values())

    @property
    def _origin(self) -> Origin | None:
        backend = (self._facts.backend or Origin.NCCL.value).lower()
        return next((origin for origin in Origin if origin.value.lower() == backend), None)

    @cached_property
    def _device_names(self) -> list[str]:
        return list(dict.fromkeys(device.name for device in self._facts.devices if device.name))

    @cached_property
    def _machine(self) -> str:
        facts = self._facts
        library = f"{facts.library} {facts.version or ''}".strip() if facts.version or facts.library != "NCCL" else ""
        return facts.machine or ", ".join(filter(None, [" and ".join(self._device_names[:2]), library]))

    def _notes(self, inferred_ranks: int | None) -> list[str]:
        facts, stated, notes = self._facts, self._stated_ranks, []
        if self.copies > 1:
            notes.append(f"{self.copies} separate copies ran, each with its own rank 0. Build nccl-tests with MPI=1.")
        if len(self._split) > 1:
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
