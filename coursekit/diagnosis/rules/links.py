"""perftest and OSU, which measure one link with no NCCL in between (chapter 13)."""

from collections.abc import Iterator
from dataclasses import replace

from coursekit.diagnosis.case import Case
from coursekit.diagnosis.findings import Evidence, Finding, Severity, cite, finding
from coursekit.diagnosis.nics import GBPS
from coursekit.readers.osu import Osu
from coursekit.readers.perftest import Perftest
from coursekit.readers.ports import Ports
from coursekit.units import format_rate, format_size, format_time

WARNING_BELOW, FAULT_BELOW, FAR_BELOW = 0.8, 0.5, 0.1  # of the port's rate
SLOW_FOR_RDMA = 20 * GBPS
LATE_FOR_RDMA = 20e-6
_FILLS_A_LINK, _SMALL = 65536, 64  # bytes
# A collective's title has its name before "Latency".
_POINT_TO_POINT = ("MPI Latency Test", "MPI-CUDA Latency Test", "MPI-ROCM Latency Test")


def check(case: Case) -> Iterator[Finding]:
    tests = [record for record in case.records if isinstance(record, Perftest | Osu)]
    # Where sizes come twice, runs printed at once, and the rest of a short one may stand among another's rows.
    mixed = {test.source for test in tests if 1 < len({row.size for row in test.rows}) < len(test.rows)}
    peers: dict[object, float] = {}  # the best that each test reached on any host
    for test in tests:
        if rates := [row.bandwidth for row in test.rows if row.bandwidth]:
            peers[_kind(test)] = max(peers.get(_kind(test), 0), *rates)
    for test in tests:
        name = (test.title or test.kind) + f" ({test.host})" * bool(test.host)
        if test.failures and isinstance(test, Osu):
            yield finding("fault", "wrong-values", f"{name} gave wrong values", cite(test, *test.failures))
        elif test.failures:
            yield finding("fault", "link-test-failed", f"{name} failed", cite(test, *test.failures))
        else:
            if stopped := _stopped(test, name, is_alone=not any(each.rows for each in tests)):
                yield replace(stopped, severity="warning") if test.source in mixed else stopped
            start = cite(test, (test.line, "the test starts here"))
            title = f"{name} was not judged: it shows neither one link's bandwidth nor its latency"
            measured = _bandwidth(case, test, name, peers) or _latency(test, name)
            yield measured or finding("note", "not-judged", title, start)


def _kind(test: Perftest | Osu) -> object:
    """Tests with no host named may have been run with other options, so each is compared only with itself."""
    options = (test.settings.get("number of qps"), test.gpu_memory) if isinstance(test, Perftest) else None
    return test.source, (test.title, options, test.summary["largest_size_bytes"]) if test.host else test.line


def _stopped(test: Perftest | Osu, name: str, *, is_alone: bool) -> Finding | None:
    """Neither tool prints a footer, so the sizes must tell. By default OSU goes to 4 MiB, and `-a` to 8 MiB."""
    if not test.rows:
        # A perftest server may leave the rows to its client.
        is_sure = isinstance(test, Osu) or (is_alone and test.has_header)
        start = cite(test, (test.line, "the test starts here"))
        return finding("fault" if is_sure else "warning", "link-test-failed", f"{name} printed no rows", start)
    sizes = {row.size or 0 for row in test.rows}
    if isinstance(test, Perftest):
        is_short = is_sure = bool(test.title) and not test.finished and len(sizes) > 1 and max(sizes) < 2**23
    else:
        is_rate = test.rows[0].bandwidth is not None
        is_short = max(sizes) < 2**20 and (is_rate or min(sizes) <= 4 < max(sizes))
        is_sure = is_rate and max(sizes) < _FILLS_A_LINK
    if not is_short:
        return None
    title = f"{name} stops at {format_size(max(sizes), binary=True)}"
    evidence = cite(test, (test.rows[-1].line, "the last row"))
    return finding("fault" if is_sure else "warning", "incomplete-run", title, evidence)


def _best_row(test: Perftest | Osu) -> tuple[float, int, int] | None:
    """The bandwidth, size and line of the best large row. Of a size's repeats, the slowest counts."""
    rows = [(row.bandwidth, row.size, row.line) for row in test.rows if row.bandwidth is not None and row.size]
    slowest = {row[1]: row for row in sorted(rows, reverse=True) if row[1] >= _FILLS_A_LINK}
    return max(slowest.values(), default=None)


def _bandwidth(case: Case, test: Perftest | Osu, name: str, peers: dict[object, float]) -> Finding | None:
    if (best := _best_row(test)) is None:
        return None
    total, size, line = best
    both_ways = "bidirectional" in name.lower().replace("-", "")
    measured = total / 2 if both_ways else total
    text = (
        f"{format_rate(total, bits=True)} at {format_size(size, binary=True)}{', both directions together' * both_ways}"
    )
    evidence = cite(test, (line, text))
    title = f"{name}: {format_rate(measured, bits=True)}{' in each direction' * both_ways}"
    adapter = test.settings.get("device", "ADAPTER") if isinstance(test, Perftest) else "ADAPTER"
    # OSU does not say whether its two ranks shared a node, nor which adapter they used.
    rate, basis = _port_rate(case, test.host, adapter) if isinstance(test, Perftest) else (None, None)
    if rate and basis:
        evidence.append(basis)
        title += f", {measured / rate:.0%} of the port's rate"
    if total < FAULT_BELOW * (peer := peers.get(_kind(test), 0)):
        evidence.append(Evidence("the same test", None, f"it also reaches {format_rate(peer, bits=True)}"))
        return finding("fault", "slow-link", title, evidence, adapter=adapter)
    usual = case.nics.bandwidth if case.nics else case.system.nic_bandwidth if case.system else 0
    if measured >= (WARNING_BELOW * rate if rate else max(SLOW_FOR_RDMA, FAULT_BELOW * usual)):
        if rate or usual:
            return finding("note", "link-measured", title, evidence)
        return finding("note", "not-judged", f"{title}. The files do not give its port's rate", evidence)
    is_known = (basis and basis.line) or (case.hardware and case.hardware.described)
    is_slow = rate and is_known and measured < FAULT_BELOW * rate and size >= 2**20
    severity: Severity = "fault" if is_slow or measured < FAR_BELOW * (rate or usual) else "warning"
    return finding(severity, "slow-link", title, evidence, adapter=adapter)


def _port_rate(case: Case, host: str, adapter: str) -> tuple[float | None, Evidence | None]:
    """Whether that rate is itself too low is for the rule on ports."""
    for record in sorted(case.of(Ports), key=lambda record: record.host != host):
        for port in record.ports:
            if port.adapter == adapter and port.active and port.rate:
                return port.rate * GBPS, cite(record, port.lines["rate"])[0]
    if system := case.system:
        text = f"{system.name} has NICs of {format_rate(system.nic_bandwidth, bits=True)}"
        return system.nic_bandwidth, Evidence("--system", None, text)
    return None, None


def _latency(test: Perftest | Osu, name: str) -> Finding | None:
    rows = [(row.latency, row.line) for row in test.rows if row.latency is not None and (row.size or 0) <= _SMALL]
    is_collective = isinstance(test, Osu) and not name.endswith(_POINT_TO_POINT)
    if not rows or is_collective:
        return None
    latency, line = min(rows)
    title, evidence = f"{name}: a latency of {format_time(latency)}", cite(test, (line, format_time(latency)))
    if latency > LATE_FOR_RDMA:
        return finding("warning", "slow-link", f"{title}, which is long for RDMA", evidence, adapter="ADAPTER")
    return finding("note", "link-measured", title, evidence)
