"""A sweep against the calibrated model, and against its own shape (chapter 13)."""

from collections.abc import Iterator

import numpy as np

from coursekit.collectives import Prediction
from coursekit.diagnosis.case import Case
from coursekit.diagnosis.comparison import LARGE, Comparison
from coursekit.diagnosis.findings import Evidence, Finding, Severity, finding
from coursekit.diagnosis.hardware import HEALTHY, ON_GPUS
from coursekit.diagnosis.nics import GBPS, Nics
from coursekit.readers.lines import plural
from coursekit.units import GB, format_rate

# Shares of the model's bandwidth.
WARNING_BELOW, DOUBT_ABOVE = HEALTHY
FAULT_BELOW = 0.5
FAULT_BELOW_IF_IN_DOUBT = 0.2  # where a healthy machine may differ from the one that the model assumes
FALL = 0.7  # of the sweep's own peak
SOCKET_SPEED = 5 * GB  # under half of one 100 Gb/s NIC
_RINGS = ("all_reduce", "all_gather", "reduce_scatter")


def check(case: Case) -> Iterator[Finding]:
    for run in case.comparisons:
        is_large = run.sweep.sizes.max() >= LARGE
        if run.prediction and is_large:
            yield from _against_model(run, run.prediction, case.nics)
        else:
            yield from _without_model(run, case.nics, is_large=is_large)
        if run.sweep.origin in ON_GPUS and run.sweep.ranks != 1:
            yield from _shape(run)


def _against_model(run: Comparison, model: Prediction, nics: Nics | None) -> Iterator[Finding]:
    measured = float(run.busbw[run.best])
    share = measured / model.busbw
    placement = f"{model.nodes:,} × {model.ranks // model.nodes} GPUs{'' if run.sweep.nodes else ' (assumed)'}"
    expected = f"busbw {format_rate(model.busbw)} on {placement} of {run.hardware}"
    evidence = [run.row(run.best), Evidence("model", None, expected + "; extrapolated" * model.extrapolated)]
    title = f"{run.name} reaches {format_rate(measured)}, {share:.0%} of the model"
    crosses_network = model.ranks > model.system.domain_size or (
        model.nodes > 1 and model.system.domain_size <= model.system.gpus_per_node
    )
    is_loose = crosses_network and model.collective == "sendrecv"  # one pair's path decides it
    if share > DOUBT_ABOVE * (2 if is_loose else 1):
        is_sure = run.hardware and run.hardware.stated and not _in_doubt(run, model)
        title += ", so the hardware or the placement is not what the model was told"
        yield finding("fault" if is_sure or share > 2 * DOUBT_ABOVE else "warning", "above-model", title, evidence)
        return
    if share >= (FAULT_BELOW if is_loose else WARNING_BELOW):
        yield finding("note", "as-expected", title, evidence)
        system = model.system
        wires = system.nics_per_node * system.nic_bandwidth if crosses_network else system.scale_up_bandwidth
        if model.collective == "all_reduce" and (
            measured > wires or (crosses_network and model.nodes == 2 < model.ranks)
        ):
            title = "This all-reduce's busbw need not be the rate on any wire"
            yield finding("note", "above-line-rate", title, evidence[:1])
        return
    # With no list of ranks, each may have had a node to itself.
    spread = None if run.sweep.nodes else run.predicted_on(model.ranks)
    if spread and measured >= FAULT_BELOW * spread.busbw:
        title += f", if it ran on {plural(model.nodes, 'node')}. On more nodes it might be healthy"
        yield finding("warning", "unknown-placement", title, evidence)
        return
    is_sure = _is_fault(run, model, measured) or (crosses_network and _is_far_below(run, nics))
    severity: Severity = "fault" if is_sure else "warning"
    title += f" ({run.where})" * bool(run.where)
    if not crosses_network:
        yield finding(severity, "slow-scale-up", title, evidence)
    elif _is_one_nic(model, measured):
        yield finding(severity, "one-nic", f"{title}: about what one NIC carries", evidence)
    else:
        yield finding(severity, "slow-network", title, evidence)


def _is_fault(run: Comparison, model: Prediction, measured: float) -> bool:
    assert run.hardware is not None
    if model.system.scale_up_kind == "pcie" and not run.hardware.stated:
        return False
    return measured < model.busbw * (FAULT_BELOW_IF_IN_DOUBT if _in_doubt(run, model) else FAULT_BELOW)


def _in_doubt(run: Comparison, model: Prediction) -> bool:
    """The same GPUs also come on four-GPU boards with no switch, and with other networks."""
    assert run.hardware is not None
    may_be_a_mesh = model.nodes == 1 and model.ranks <= 4 and not run.hardware.stated
    return (
        model.extrapolated
        or may_be_a_mesh
        or (model.nodes > 1 and (model.collective == "sendrecv" or not run.hardware.network_known))
    )


def _through_ports(run: Comparison, nics: Nics) -> float:
    """The busbw that the listed ports allow. A ring's node sends as one; otherwise each GPU sends for itself."""
    gpus = max((run.sweep.ranks or 0) // run.nodes, 1)
    return min(nics.ports, gpus) * nics.bandwidth / (1 if run.sweep.collective in _RINGS else gpus)


def _is_far_below(run: Comparison, nics: Nics | None) -> bool:
    """Too slow for these ports, whatever the GPUs are and however they are wired."""
    measured = run.busbw[run.best]
    if nics is None or measured >= FAULT_BELOW_IF_IN_DOUBT * _through_ports(run, nics):
        return False
    is_wired_well = run.hardware is not None and run.hardware.system.scale_up_kind != "pcie"
    return bool(is_wired_well or measured < FAULT_BELOW * nics.bandwidth)


def _is_one_nic(model: Prediction, measured: float) -> bool:
    several = min(model.system.nics_per_node, model.ranks // model.nodes) >= 4
    return several and model.collective in _RINGS and 0.8 <= measured / model.system.nic_bandwidth <= 1.05


def _without_model(run: Comparison, nics: Nics | None, *, is_large: bool) -> Iterator[Finding]:
    sweep, evidence = run.sweep, [run.row(run.best)]
    if sweep.origin not in ON_GPUS:
        why = f"{sweep.origin} timings say nothing about GPU links, so only a baseline applies"
    elif sweep.ranks == 1:
        why = "one rank crosses no link"
    elif not is_large:
        why = "it stops too soon to show the bandwidth. Run up to 8 GiB (-e 8G)"
    elif run.nodes > 1 and nics and run.busbw[run.best] < FAULT_BELOW_IF_IN_DOUBT * _through_ports(run, nics):
        ports = f"{plural(nics.ports, 'port')} of {nics.bandwidth / GBPS:g} Gb/s"
        title = f"{run.name} reaches {format_rate(run.busbw[run.best])}, over ports worth {format_rate(nics.total)}"
        severity: Severity = "fault" if _is_far_below(run, nics) else "warning"
        yield finding(severity, "slow-network", title, [*evidence, Evidence("the listing", None, ports)])
        return
    elif run.nodes > 1 and sweep.collective in _RINGS and run.busbw[run.best] < SOCKET_SPEED:
        title = f"{run.name} reaches {format_rate(run.busbw[run.best])}, which is the speed of TCP and not of RDMA"
        yield finding("warning", "slow-network", title, evidence)
        return
    elif not (sweep.collective and sweep.ranks):
        why = "the log does not show both the collective and the number of ranks"
    elif run.hardware is None:
        why = "the hardware is not known. Name it with --system"
    else:
        why = f"the model does not cover this collective or this placement on {run.hardware.system.name}"
    yield finding("note", "not-judged", f"{run.name} was not compared with the model: {why}", evidence)


def _shape(run: Comparison) -> Iterator[Finding]:
    sizes = run.sweep.sizes
    peak = int(np.argmax(np.where(sizes >= LARGE, run.busbw, -1)))
    last = int(np.argmax(np.where(sizes == sizes.max(), run.busbw, -1)))
    if sizes[peak] >= LARGE and run.busbw[last] < FALL * run.busbw[peak]:
        title = f"{run.name} loses {1 - run.busbw[last] / run.busbw[peak]:.0%} of its bandwidth as messages grow"
        yield finding("warning", "falling-bandwidth", title, [run.row(peak), run.row(last)])
