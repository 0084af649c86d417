"""Ports that are down or slow. Nodes have spare ports and storage ports, so the pattern matters more than one port."""

from collections.abc import Iterable, Iterator

from coursekit.diagnosis.case import Case
from coursekit.diagnosis.findings import Evidence, Finding, Severity, cite, finding, listed
from coursekit.diagnosis.nics import GBPS, Family, families
from coursekit.readers.lines import plural
from coursekit.readers.ports import Port, Ports
from coursekit.specs import System
from coursekit.units import format_rate

# Compute fabrics come in fours and eights, so these many good ports beside a bad one leave a hole in a set.
_ONE_SHORT = (3, 7, 15)
_SLOWEST_INFINIBAND = 10  # Gb/s: what a link falls back to


def check(case: Case) -> Iterator[Finding]:
    listings = [(record, families(record)) for record in case.of(Ports)]
    best: dict[object, Family] = {}  # of each kind of fabric, the best node's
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


def _capacity(family: Family) -> float:
    """In bytes per second. A listing with no rates gives a count."""
    return sum(port.rate * GBPS if port.rate else 1 for port in family.active)


def _suffices(case: Case, family: Family) -> bool:
    """Whether these are all the NICs that the user's cluster file asks for."""
    return case.hardware is not None and case.hardware.described and _reaches(family, case.hardware.system)


def _reaches(family: Family, system: System) -> bool:
    each = family.rate * GBPS or system.nic_bandwidth
    return len(family.fastest) * each >= 0.99 * system.nics_per_node * system.nic_bandwidth


def _down(record: Ports, family: Family, is_fabric: bool) -> Iterator[Finding]:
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


def _slow(record: Ports, family: Family, is_fabric: bool) -> Iterator[Finding]:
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


def _ceiling(case: Case, record: Ports, fabric: Family, peer: Family) -> Iterator[Finding]:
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


def _shortfall(case: Case, record: Ports, fabric: Family, peer: Family) -> tuple[Severity, float, str] | None:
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
    if not (hardware.stated or fabric.is_large or any(run.nodes > 1 for run in case.comparisons)):
        return None  # a lone node needs no fabric
    is_held_back = fabric.is_infiniband and fabric.is_large and 0 < fabric.rate < rate <= fabric.rating
    is_sure = is_held_back or (hardware.stated and is_whole)
    return "fault" if is_sure else "warning", rate, f"{system.name} has {system.nics_per_node} of {rate:g}"


def _cite_fact(record: Ports, ports: Iterable[Port], fact: str) -> list[Evidence]:
    stated = [(port.name, port.lines[fact]) for port in ports if fact in port.lines]
    return cite(record, *((line, f"{name}: {text}") for name, (line, text) in stated))


def _on(record: Ports, title: str) -> str:
    return f"{title} ({record.host})" if record.host else title
