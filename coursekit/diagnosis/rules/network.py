"""Rules on the network beneath NCCL: ports that are down or slow, and what perftest and OSU measure on one link.

Nodes have spare ports and storage ports, so the pattern matters more than one port.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from coursekit.diagnosis.case import CaseFile
from coursekit.diagnosis.findings import Evidence, Finding, Severity, cite, finding, listed
from coursekit.diagnosis.hardware import GBPS, PortFamily, families
from coursekit.readers.lines import plural
from coursekit.readers.link_tests import LinkTest
from coursekit.readers.osu import Osu
from coursekit.readers.perftest import Perftest
from coursekit.readers.ports import Port, Ports
from coursekit.specs import System
from coursekit.units import format_rate, format_size, format_time

# Compute fabrics come in fours and eights, so these many good ports beside a bad one leave a hole in a set.
_ONE_SHORT = (3, 7, 15)
_SLOWEST_INFINIBAND = 10  # Gb/s: what a link falls back to


def check_ports(case: CaseFile) -> Iterator[Finding]:
    listings = [(record, families(record)) for record in case.of(Ports)]
    best: dict[object, PortFamily] = {}  # of each kind of fabric, the best node's
    for fabric in sorted((found[0] for record, found in listings if found and not record.unread), key=_capacity):
        best[fabric.kind] = fabric
    for record, found in listings:
        ports = [port for family in found for port in family.ports]
        if record.errors:
            failed = any("ibpanic" in error.text for error in record.errors) and bool(ports)
            title = "An adapter does not answer" if failed else "No RDMA adapter was found"
            severity: Severity = "fault" if failed or (record.host and best) else "warning"
            yield finding(severity, "missing-adapter", _on(record, title), cite(record, *record.errors))
        if cut := [(port.line, port.name) for port in record.ports if not port.state]:
            yield finding("note", "not-judged", "The listing does not give every port's state", cite(record, *cut))
        if ports and not any(port.active for port in ports):
            # One port may be all that was asked for, and a spare one.
            yield _not_active(record, "fault" if len(ports) > 1 else "warning", ports, "No port is active")
        elif ports:
            alarms: list[Finding] = []
            for family in found:
                is_fabric = family is found[0] and not _suffices(case, family)
                alarms += [*_down(record, family, is_fabric), *_slow(record, family, is_fabric)]
                alarms += _mtu(record, family.active)
            yield from alarms
            if all(each.severity != "fault" for each in alarms):
                yield from _ceiling(case, record, found[0], best.get(found[0].kind, found[0]))


def _capacity(family: PortFamily) -> float:
    """In bytes per second. A listing with no rates gives a count."""
    return sum(port.rate * GBPS if port.rate else 1 for port in family.active)


def _suffices(case: CaseFile, family: PortFamily) -> bool:
    """Whether these are all the NICs that the user's cluster file asks for."""
    return case.hardware is not None and case.hardware.described and _reaches(family, case.hardware.system)


def _reaches(family: PortFamily, system: System) -> bool:
    each = family.rate * GBPS or system.nic_bandwidth
    return len(family.fastest) * each >= 0.99 * system.nics_per_node * system.nic_bandwidth


def _down(record: Ports, family: PortFamily, is_fabric: bool) -> Iterator[Finding]:
    if down := [port for port in family.ports if not port.active]:
        up = len(family.fastest)
        # One port of four is often all that was cabled.
        has_hole = up < min(family.wanted, 8) and (family.wanted >= 8 or up in (0, 3))
        has_hole = has_hole and not len(down) == len(family.active) == family.wanted  # every second port
        is_sure = is_fabric and (has_hole or (up, len(down)) == (15, 1))
        severity: Severity = "fault" if is_sure else "warning" if family.is_infiniband or up in _ONE_SHORT else "note"
        title = f"{listed(port.name for port in down)} {'is' if len(down) == 1 else 'are'} not active"
        yield _not_active(record, severity, down, title + ", probably by design" * (severity == "note"))


def _not_active(record: Ports, severity: Severity, ports: list[Port], title: str) -> Finding:
    waiting = all(port.state in ("Initializing", "Armed") for port in ports)
    rule = "no-subnet-manager" if waiting else "port-down"
    return finding(severity, rule, _on(record, title), _cite_fact(record, ports, "state"), adapter=ports[0].adapter)


def _slow(record: Ports, family: PortFamily, is_fabric: bool) -> Iterator[Finding]:
    best, slow = family.rate, [port for port in family.active if port.rate and port.rate < family.rate]
    if slow:
        # Eight ports of one rate are a whole fabric, and the rest are then for storage.
        good = len(family.active) - len(slow)
        has_hole = (good < 8 and len(slow) != 8) if len(family.active) >= 8 else good == 3
        is_sure = is_fabric and family.is_large and (has_hole or good == 15)
        title = f"{listed(port.name for port in slow)}: below the {best:g} Gb/s of like ports"
    elif is_fabric and 0 < best <= family.rating / 4 and (family.is_large or family.is_infiniband):
        slow, is_sure = family.active, family.is_large and len(family.active) < 16
        title = f"{plural(len(slow), 'port')} at {best:g} Gb/s, on adapters that can do {family.rating:g}"
    elif 0 < best <= _SLOWEST_INFINIBAND and family.is_infiniband:
        slow, is_sure, title = family.active, is_fabric and family.is_large, f"InfiniBand runs at only {best:g} Gb/s"
    else:
        return
    evidence = _cite_fact(record, slow, "rate")
    yield finding("fault" if is_sure else "warning", "slow-port", _on(record, title), evidence, adapter=slow[0].adapter)


def _mtu(record: Ports, family: list[Port]) -> Iterator[Finding]:
    if small := [port for port in family if port.mtu and port.mtu < 4096]:
        differs = len({port.mtu for port in family} - {None}) > 1
        title = "Like ports have different MTUs" if differs else f"The MTU is {small[0].mtu}, and could be 4096"
        yield finding("warning" if differs else "note", "mtu", _on(record, title), _cite_fact(record, small, "mtu"))


def _ceiling(case: CaseFile, record: Ports, fabric: PortFamily, peer: PortFamily) -> Iterator[Finding]:
    """What the node has, against what it should have."""
    fastest = fabric.fastest
    have = plural(len(fastest), "active port") + f" of {fabric.rate:g} Gb/s" * bool(fabric.rate)
    evidence = _cite_fact(record, fastest[:2], "rate" if fabric.rate else "state")
    if fastest and not _suffices(case, fabric) and (short := _shortfall(case, record, fabric, peer)):
        severity, rate, wanted = short
        rule = "slow-port" if 0 < fabric.rate < 0.99 * rate else "missing-adapter"
        yield finding(severity, rule, _on(record, f"{have}, where {wanted}"), evidence, adapter=fastest[0].adapter)
    elif fabric.rate:
        title = f"{have}: at most {format_rate(len(fastest) * fabric.rate * GBPS)} in each direction"
        yield finding("note", "network-ceiling", _on(record, title), evidence)
    else:
        yield finding("note", "not-judged", "The listing gives no rates: ibstat and ibv_devinfo -v do", evidence)


def _shortfall(
    case: CaseFile, record: Ports, fabric: PortFamily, peer: PortFamily
) -> tuple[Severity, float, str] | None:
    """How grave it is, the Gb/s that a port should have, and what says so."""
    count, hardware = len(fabric.active), case.hardware
    # Unnamed listings in one file may be scraps of each other, and one port may be all that was asked for.
    is_alone = case.records_in[record.source, record.kind] == 1
    is_whole = not record.unread and bool(record.host or (is_alone and len(record.ports) > 1))
    if bool(fabric.rate) == bool(peer.rate) and _capacity(fabric) < _capacity(peer):
        wanted = f"another node has {len(peer.active)}" + f" of {peer.rate:g}" * bool(peer.rate)
        return "fault" if is_whole else "warning", peer.rate, wanted
    if count == len(fabric.ports) and count in _ONE_SHORT[1:]:
        return "warning" if record.unread else "fault", fabric.rate, f"a whole set is {count + 1}"
    if count == len(fabric.ports) and count in (5, 6) and not hardware:
        return "warning", fabric.rate, "a whole set is 4 or 8"
    if hardware is None or (hardware.system.scale_up_kind == "pcie" and not hardware.stated):
        return None
    system, rate = hardware.system, hardware.system.nic_bandwidth / GBPS
    if _reaches(fabric, system):
        return None
    has_fabric = fabric.is_large or count in _ONE_SHORT
    if not (hardware.stated or has_fabric or any(run.nodes > 1 for run in case.comparisons)):
        return None  # a lone node needs no fabric
    is_held_back = fabric.is_infiniband and fabric.is_large and 0 < fabric.rate < rate <= fabric.rating
    is_sure = is_held_back or (hardware.stated and is_whole)
    return "fault" if is_sure else "warning", rate, f"{system.name} has {system.nics_per_node} of {rate:g}"


def _cite_fact(record: Ports, ports: Iterable[Port], fact: str) -> list[Evidence]:
    stated = [(port.name, port.lines[fact]) for port in ports if fact in port.lines]
    return cite(record, *((line, f"{name}: {text}") for name, (line, text) in stated))


def _on(record: Ports, title: str) -> str:
    return f"{title} ({record.host})" if record.host else title


# perftest and OSU measure one link, with no NCCL in between (chapter 13).


WARNING_BELOW, FAULT_BELOW, FAR_BELOW = 0.8, 0.5, 0.1  # of the port's rate
SLOW_FOR_RDMA = 20 * GBPS
LATE_FOR_RDMA = 20e-6
_FILLS_A_LINK, _SMALL = 65536, 64  # bytes
# A collective's title has its name before "Latency".
_POINT_TO_POINT = ("MPI Latency Test", "MPI-CUDA Latency Test", "MPI-ROCM Latency Test")


def check_link_tests(case: CaseFile) -> Iterator[Finding]:
    tests = [record for record in case.records if isinstance(record, LinkTest)]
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


def _kind(test: LinkTest) -> object:
    """Tests with no host named may have been run with other options, so each is compared only with itself."""
    options = (test.settings.get("number of qps"), test.gpu_memory) if isinstance(test, Perftest) else None
    return test.source, (test.title, options, test.largest_size) if test.host else test.line


def _stopped(test: LinkTest, name: str, *, is_alone: bool) -> Finding | None:
    """Neither tool prints a footer, so the sizes must tell. By default OSU goes to 4 MiB, and `-a` to 8 MiB."""
    if not test.rows:
        # A perftest server may leave the rows to its client.
        is_sure = not isinstance(test, Perftest) or (is_alone and test.has_header)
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


def _best_row(test: LinkTest) -> tuple[float, int, int] | None:
    """The bandwidth, size and line of the best large row. Of a size's repeats, the slowest counts."""
    rows = [(row.bandwidth, row.size, row.line) for row in test.rows if row.bandwidth is not None and row.size]
    slowest = {row[1]: row for row in sorted(rows, reverse=True) if row[1] >= _FILLS_A_LINK}
    return max(slowest.values(), default=None)


def _bandwidth(case: CaseFile, test: LinkTest, name: str, peers: dict[object, float]) -> Finding | None:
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


def _port_rate(case: CaseFile, host: str, adapter: str) -> tuple[float | None, Evidence | None]:
    """Whether that rate is itself too low is for the rule on ports."""
    for record in sorted(case.of(Ports), key=lambda record: record.host != host):
        for port in record.ports:
            if port.adapter == adapter and port.active and port.rate:
                return port.rate * GBPS, cite(record, port.lines["rate"])[0]
    if system := case.system:
        text = f"{system.name} has NICs of {format_rate(system.nic_bandwidth, bits=True)}"
        return system.nic_bandwidth, Evidence("--system", None, text)
    return None, None


def _latency(test: LinkTest, name: str) -> Finding | None:
    rows = [(row.latency, row.line) for row in test.rows if row.latency is not None and (row.size or 0) <= _SMALL]
    is_collective = isinstance(test, Osu) and not name.endswith(_POINT_TO_POINT)
    if not rows or is_collective:
        return None
    latency, line = min(rows)
    title, evidence = f"{name}: a latency of {format_time(latency)}", cite(test, (line, format_time(latency)))
    if latency > LATE_FOR_RDMA:
        return finding("warning", "slow-link", f"{title}, which is long for RDMA", evidence, adapter="ADAPTER")
    return finding("note", "link-measured", title, evidence)
