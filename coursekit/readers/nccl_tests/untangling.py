"""Runs that printed to one place at the same time, with no prefix to tell their lines apart."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from coursekit.readers.nccl_tests.facts import Device
from coursekit.readers.nccl_tests.rows import Row
from coursekit.readers.nccl_tests.run import NcclTestsRun

_STARTS, _ENDS = ("version", "starting", "settings", "rank 0", "header"), ("bounds", "average")
_MOST_NAMED = 3
_MOST_PARTS = 500


def untangled(parts: Sequence[NcclTestsRun]) -> Iterator[NcclTestsRun]:
    """A run that starts while another goes on was taken for the next one. The footers show whether it was."""
    start = 0
    while start < len(parts):
        end = start + _until_all_end(parts[start : start + _MOST_PARTS])
        yield from _dealt_out(reduce(_joined, parts[start:end]))
        start = end


def _until_all_end(parts: Sequence[NcclTestsRun]) -> int:
    marks: Counter[str] = Counter()
    for count, part in enumerate(parts, 1):
        marks.update(part._facts.marks)
        if _starts(marks) <= _ends(marks):
            return count
    return 1


def _starts(marks: Counter[str]) -> int:
    return max(marks[name] for name in _STARTS)


def _ends(marks: Counter[str]) -> int:
    return max(marks[name] for name in _ENDS)


def _joined(earlier: NcclTestsRun, later: NcclTestsRun) -> NcclTestsRun:
    one, other = earlier._facts, later._facts
    one.rows += other.rows
    one.devices += other.devices
    one.failures += other.failures
    one.failure_lines |= other.failure_lines
    one.marks += other.marks
    if len({one.program, other.program} - {None}) > 1:
        one.failures.append(f"{one.program} and {other.program} printed at once, and their rows cannot be told apart")
    columns = one.columns if earlier.has_header else other.columns
    facts = replace(one, finished=True, columns=columns, backend=one.backend or other.backend)
    return replace(earlier, unread=earlier.unread + later.unread, _facts=facts)


def _dealt_out(group: NcclTestsRun) -> Iterator[NcclTestsRun]:
    """At each size the fastest row goes to the first run and the slowest to the last, so no slow row is hidden."""
    facts = group._facts
    copies, ends = _starts(facts.marks), _ends(facts.marks)
    if copies < 2 or not facts.rows or {device.rank for device in facts.devices} == {0}:
        yield group
        return
    alike: defaultdict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row in facts.rows:
        alike[row.size, row.dtype, row.op, row.root].append(row)
    tables: list[list[Row]] = [[] for _ in range(copies)]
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
