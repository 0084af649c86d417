"""Missing NVLinks, from any of the three listings that show them (chapter 4)."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from coursekit.diagnosis.case import Case
from coursekit.diagnosis.findings import Finding, cite, finding, listed
from coursekit.diagnosis.hardware import nvlink_rate_of, nvlinks_of
from coursekit.readers.nvlink_status import NvlinkStatus
from coursekit.readers.topo_matrix import TopoMatrix
from coursekit.readers.topo_xml import Element, TopologyXml
from coursekit.units import GB

_BOARD_SIZES = (4, 8, 16)
_WHOLE = (6, 8, 12, 18)  # links from a GPU to its switches: V100; A800 and H800; A100; H100 and later
_FEWEST_IN_A_FULL_MESH = 4  # V100 boards join pairs by one or two links, unevenly by design


def check(case: Case) -> Iterator[Finding]:
    garbled = {status.source for status in case.of(NvlinkStatus) if status.unread}
    for status in case.of(NvlinkStatus):
        yield from _status(status, is_garbled=status.source in garbled)
    for matrix in case.of(TopoMatrix):
        yield from _matrix(case, matrix)
    for xml in case.of(TopologyXml):
        yield from _xml(xml, _wired(case))


def _wired(case: Case) -> int:
    """The links from each GPU to its switches. 0 if that is not known."""
    system = case.hardware.system if case.hardware else None
    return (nvlinks_of(system.accelerator.name) or 0) if system and system.scale_up_kind == "switch" else 0


def _status(status: NvlinkStatus, *, is_garbled: bool) -> Iterator[Finding]:
    host = f" on {status.host}" if status.host else ""
    most: Counter[str] = Counter()
    for gpu in status.gpus:
        most[gpu.name] = max(most[gpu.name], len(gpu.speeds))
    wired = {name: nvlinks_of(name) for name in most}
    lacking = [gpu for gpu in status.gpus if len(gpu.speeds) < (wired[gpu.name] or most[gpu.name])]
    # Some drivers leave a dead link out, but people also cut a listing's end, or keep a few lines for each GPU.
    cut = [
        gpu
        for gpu in lacking
        if not gpu.inactive
        and list(gpu.speeds) == list(range(len(gpu.speeds)))
        and (gpu is status.gpus[-1] or 0 < 2 * most[gpu.name] < (wired[gpu.name] or 0))
    ]
    if short := [gpu for gpu in lacking if gpu not in cut]:
        # A virtual machine with one GPU of a board has no links, by design.
        is_sure = any(wired[gpu.name] and (gpu.speeds or len(status.gpus) > 1) for gpu in short)
        is_sure = is_sure and (not is_garbled or any(gpu.inactive for gpu in short))
        lines = []
        for gpu in short:
            line, text = gpu.inactive[0] if gpu.inactive else (gpu.line, "no others are listed")
            lines.append(
                (line, f"GPU {gpu.index} has {len(gpu.speeds)} of {wired[gpu.name] or most[gpu.name]} links: {text}")
            )
        title = f"NVLinks are down on {listed(f'GPU {gpu.index}' for gpu in short)}{host}"
        yield finding("fault" if is_sure else "warning", "missing-nvlinks", title, cite(status, *lines))
    elif cut:
        lines = [(gpu.line, f"GPU {gpu.index} shows {len(gpu.speeds)} links") for gpu in cut]
        yield finding(
            "note", "not-judged", f"The listing{host} is cut short, or links are missing", cite(status, *lines)
        )
    elif not any(most.values()):
        first = status.gpus[0]
        title = f"No NVLink is active{host}, which is normal for cards without a bridge"
        yield finding("note", "pcie-only", title, cite(status, (first.line, first.name)))
    rated = (nvlink_rate_of(status.gpus[0].name) or 0) / GB
    usual = max([rated, *status.summary["link_speeds"]])
    slow = [
        gpu for gpu in status.gpus if any(speed is not None and speed < 0.9 * usual for speed in gpu.speeds.values())
    ]
    if slow and len(most) == 1:
        lines = [(gpu.line, f"GPU {gpu.index} has a link below {usual:g} GB/s") for gpu in slow]
        yield finding(
            "fault" if rated else "warning", "missing-nvlinks", f"Some NVLinks are slow{host}", cite(status, *lines)
        )


def _matrix(case: Case, matrix: TopoMatrix) -> Iterator[Finding]:
    links = {pair: matrix.nvlinks(*pair) for pair in combinations(matrix.gpus, 2) if matrix.path(*pair)}
    if absent := [gpu for gpu in matrix.gpus if gpu not in matrix.rows]:
        header = cite(matrix, (matrix.line, f"no row for {listed(absent)}"))
        yield finding("note", "not-judged", "The matrix is cut short", header)
    if not links:
        return
    best, system = max(links.values()), case.hardware and case.hardware.system
    first_row = cite(matrix, next(iter(matrix.rows.values())))
    if best == 0:
        title = "The matrix shows no NVLink (`topo -mp` never does)"
        if system and nvlinks_of(system.accelerator.name):
            yield finding("warning", "missing-nvlinks", f"{title}, and {system.name} has it", first_row)
        else:
            yield finding("note", "pcie-only", title, first_row)
        return
    host, is_board = f" on {matrix.host}" if matrix.host else "", len(matrix.gpus) in _BOARD_SIZES and not matrix.unread
    weak = [pair for pair, count in links.items() if count < best]
    peers = Counter(gpu for pair, count in links.items() if count for gpu in pair)
    # Bridges join cards in equal groups, and leave the other pairs to PCIe.
    is_bridged = max(peers.values()) == 1 or len({peers[gpu] for gpu in matrix.gpus}) == 1
    is_bridged = is_bridged and not _wired(case) and not any(links[pair] for pair in weak)
    if weak and best >= _FEWEST_IN_A_FULL_MESH and not is_bridged:
        blame = Counter(gpu for pair in weak for gpu in pair)
        worst = [gpu for gpu, count in blame.items() if count == max(blame.values())]
        evidence = cite(matrix, *(matrix.rows[gpu] for gpu in worst if gpu in matrix.rows)) or first_row
        title = f"{listed(worst)}{host}: fewer NVLinks than the others' {best}"
        yield finding("fault" if is_board else "warning", "missing-nvlinks", title, evidence)
    elif not weak and len(matrix.gpus) >= 8 and (best < _wired(case) or best not in _WHOLE):
        title = f"Every GPU{host} has only {best} NVLinks" + f" of {_wired(case)}" * (best < _wired(case))
        yield finding("fault" if best < _wired(case) else "warning", "missing-nvlinks", title, first_row)


def _xml(xml: TopologyXml, wired: int) -> Iterator[Finding]:
    """Only links to a switch are compared: those to a GPU outside the job may be left out of the file."""
    links: Counter[Element] = Counter(dict.fromkeys(xml.tagged("gpu"), 0))
    for link in xml.tagged("nvlink"):
        if link.parent and link.attributes.get("tclass", "").startswith("0x0680"):
            links[link.parent] += int(link.number("count") or 0)
    best = max([wired, *links.values()]) if any(links.values()) else 0
    short = [gpu for gpu, count in links.items() if count < best]
    if short and not xml.unread:
        lines = [(gpu.line, f"GPU {gpu.attributes.get('dev', '?')} has {links[gpu]} links") for gpu in short]
        yield finding("warning", "missing-nvlinks", f"Some GPUs have fewer than {best} NVLinks", cite(xml, *lines))
