"""GPUs that are broken, missing or not those that were stated, and processes that died."""

from collections.abc import Iterator

from coursekit.diagnosis.case import Case
from coursekit.diagnosis.findings import Evidence, Finding, Severity, cite, finding, listed
from coursekit.diagnosis.hardware import gpu_models, gpu_names, inferred_hardware, nvlinks_of, was_calibrated_sick
from coursekit.readers import NcclTestsRun, Record
from coursekit.readers.lines import plural
from coursekit.readers.nvlink_status import NvlinkStatus
from coursekit.readers.system_errors import SystemErrors
from coursekit.readers.topo_matrix import TopoMatrix

# A program's own bug gives these, on a sound GPU.
_PROGRAMS_OWN = ("Xid 13", "Xid 31", "Xid 43", "Xid 45")


def check_gpus(case: Case) -> Iterator[Finding]:
    for log in case.of(SystemErrors):
        if log.xids:
            severity: Severity = "warning" if log.xids.keys() <= set(_PROGRAMS_OWN) else "fault"
            title = f"The GPU driver reported {listed(log.xids)}"
            yield finding(severity, "gpu-error", title, cite(log, *log.xids.values(), *log.lost_gpus[:1]))
        if log.lost_gpus and "Xid 79" not in log.xids:
            yield finding("fault", "gpu-error", "The driver has lost a GPU", cite(log, *log.lost_gpus))
    yield from _as_stated(case)
    yield from _missing(case)


def check_processes(case: Case) -> Iterator[Finding]:
    for log in case.of(SystemErrors):
        if log.deaths:
            yield finding("fault", "process-died", "A process died, or a host did not answer", cite(log, *log.deaths))


def _as_stated(case: Case) -> Iterator[Finding]:
    if (system := case.system) is None:
        return
    if was_calibrated_sick(system):
        title = f"The calibration of {system.name} is too slow for sound hardware, so it was not used"
        yield finding("warning", "wrong-hardware", title, [Evidence("--system", None, str(system.calibration))])
    stated = gpu_models([system.accelerator.name])
    for record in case.records:
        names = gpu_names([record])
        if stated and (others := gpu_models(names) - stated):
            seen = inferred_hardware(names, None)
            is_sure = seen and seen.system.scale_up_bandwidth != system.scale_up_bandwidth
            title = f"The GPUs are {listed(sorted(others))}, and {system.name} has {system.accelerator.name}"
            evidence = cite(record, (record.line, listed(sorted(names))))
            yield finding("fault" if is_sure else "warning", "wrong-hardware", title, evidence)


def _missing(case: Case) -> Iterator[Finding]:
    """A job may be given one, two or four GPUs of a board. Seven is what is left of eight."""
    counts = [(record, *each) for record in case.records for each in _gpus_on_hosts(case, record)]
    most = max((count for record, _, count in counts if not isinstance(record, NcclTestsRun)), default=0)
    for record, host, count in counts:
        hardware, is_listing = case.hardware_of(record), not isinstance(record, NcclTestsRun)
        full = hardware.system.gpus_per_node if hardware else 8
        described = bool(hardware and hardware.described)
        is_uneven = isinstance(record, NcclTestsRun) and count < max(record.ranks_on_hosts.values())
        is_short = is_listing and count > 1 and (described or count == full - 1 or (host and count < most))
        if count < full and (count == 7 or is_short):
            severity: Severity = "fault"
        elif count < full and (is_uneven or (is_listing and (case.system or count in (3, 5, 6)))):
            severity = "warning"
        else:
            continue
        title = (
            f"{host or 'The node'} {'has' if is_listing else 'ran on'} {plural(count, 'GPU')}, and should have {full}"
        )
        yield finding(severity, "missing-gpu", title, cite(record, (record.line, f"this {record.kind} output")))


def _gpus_on_hosts(case: Case, record: Record) -> list[tuple[str, int]]:
    """Only for boards of a known size, since a PCIe server takes any number of cards."""
    if isinstance(record, TopoMatrix):
        is_board = all(record.nvlinks(record.gpus[0], gpu) >= 4 for gpu in record.gpus[1:]) and len(record.gpus) > 2
        return [(record.host, len(record.gpus))] if is_board or case.system else []
    if isinstance(record, NvlinkStatus) and (case.system or nvlinks_of(record.gpus[0].name)):
        return [(record.host, len(record.gpus))]
    if isinstance(record, NcclTestsRun) and record.devices and (hardware := case.hardware_of(record)):
        is_board = hardware.described or hardware.system.scale_up_kind != "pcie"
        return list(record.ranks_on_hosts.items()) if is_board and record.copies == 1 else []
    return []
