"""What a machine measured when it was known to be well, saved so that later runs, or its twins, can be held to it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from coursekit import textfiles
from coursekit.diagnosis.case import LARGE, CaseFile, Comparison
from coursekit.diagnosis.findings import Evidence, Finding, Severity, finding, listed
from coursekit.diagnosis.hardware import ON_GPUS, gpu_models, gpu_names
from coursekit.errors import InputError
from coursekit.provenance import Origin
from coursekit.quantities import Floats
from coursekit.readers.link_tests import LinkTest
from coursekit.readers.nvidia_smi import NvlinkStatus, TopoMatrix
from coursekit.readers.ports import Ports
from coursekit.saving import write_whole
from coursekit.units import GB, MB, format_size

FORMAT, VERSION = "coursekit-baseline", 1
MAX_FILE_SIZE = 20 * MB
WARNING_BELOW, FAULT_BELOW = 0.85, 0.7  # of a measured bandwidth
_LATENCY_GROWTH, _SMALL = 1.5, 65536
_DOUBT_ABOVE = 1.5  # of a measured bandwidth
_NOISY = (Origin.GLOO, Origin.NCCL_SHARED_GPU)  # these share their cores with whatever else runs
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Baseline(BaseModel):
    """Names leave out the host, so that one good node can stand for all of its kind."""

    format: Literal["coursekit-baseline"]
    version: Literal[1]
    figures: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]  # more is better
    sweeps: dict[str, dict[Annotated[int, Field(gt=0, lt=2**63)], _Positive]]  # seconds, by size in bytes
    gpus: list[str] = []  # their models, where the files named them

    def times_for(self, run: Comparison) -> dict[int, float]:
        """A name with no nodes in it is that of a sweep that did not say, or in an older file of one on one node."""
        name, bare = sweep_name(run), _bare_name(run)
        names = (
            [name, bare] if name != bare else [bare, *(each for each in self.sweeps if each.startswith(f"{bare} in "))]
        )
        return next((self.sweeps[each] for each in names if self.sweeps.get(each)), {})


class _Figure(NamedTuple):
    name: str
    value: float
    exact: bool  # a count or a setting, and not a measurement
    source: str
    line: int


def _baseline_of(case: CaseFile) -> Baseline:
    """Of several like measurements the median is kept."""
    figures: dict[str, list[float]] = {}
    sweeps: dict[str, dict[int, list[float]]] = {}
    for figure in _figures(case):
        figures.setdefault(figure.name, []).append(figure.value)
    for run in case.comparisons:
        for size, time in zip(run.sweep.sizes, run.sweep.times, strict=True):
            sweeps.setdefault(sweep_name(run), {}).setdefault(min(int(size), 2**62), []).append(time)
    if not (figures or sweeps):
        raise InputError("there is nothing to save as a baseline: no sweep, link test, port or NVLink was read.")
    return Baseline(
        format="coursekit-baseline",
        version=1,
        figures={name: sorted(values)[len(values) // 2] for name, values in figures.items()},
        sweeps={name: {size: float(np.median(times)) for size, times in rows.items()} for name, rows in sweeps.items()},
        gpus=sorted(gpu_models(gpu_names(case.records))),
    )


def save_baseline(case: CaseFile, path: textfiles.FilePath, too_fast: list[Finding]) -> None:
    """An earlier baseline keeps all that it held, and gives way only to better figures, so it cannot drift down."""
    new, file = _baseline_of(case), Path(path).expanduser()
    if file.is_file() and file.stat().st_size:
        try:
            old = read_baseline(path)
        except InputError as error:
            raise InputError(f"{error} The file was left alone.") from None
        faults = [each for each in check(case, old) if each.severity == "fault"]
        worse = [each for each in faults if each.rule == "below-baseline" or _other_gpus(case, old)]
        if bars := too_fast + worse:  # a run that is too fast would make the healthy machine look sick from then on
            advice = "To start afresh, delete it or name another file."
            raise InputError(f"{textfiles.display_name(path)}: it was left alone. {bars[0].title}. {advice}")
        for name, value in old.figures.items():
            new.figures[name] = max(value, new.figures.get(name, 0))
        # A sweep that now gives its nodes must still beat the one that did not.
        renamed = {sweep_name(run): old.times_for(run) for run in case.comparisons if run.sweep.nodes == 1}
        for name, before in (renamed | old.sweeps).items():
            now = new.sweeps.get(name, {})
            new.sweeps[name] = now | {size: min(time, now.get(size, time)) for size, time in before.items()}
        new.gpus = sorted({*new.gpus, *old.gpus})
    write_whole(path, new.model_dump_json(indent=1) + "\n", make_folder=False)


def read_baseline(path: textfiles.FilePath) -> Baseline:
    name, text = textfiles.display_name(path), textfiles.read_text(path, limit=MAX_FILE_SIZE)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise InputError(f"{name}: this is not a whole baseline. Make one with coursekit diagnose --save-baseline.")
    if isinstance(fields.get("version"), int) and fields["version"] > VERSION:
        raise InputError(f"{name}: this baseline has version {fields['version']}. Upgrade coursekit to read it.")
    try:
        return Baseline.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = textfiles.printable(".".join(map(str, first["loc"])))
        raise InputError(f"{name}: damaged baseline: {place}: {first['msg']}.") from None


def sweep_name(run: Comparison) -> str:
    nodes = run.sweep.nodes if run.sweep.origin is not Origin.EMULATED else None
    return _bare_name(run) + (f" in {nodes} node{'s' * (nodes > 1)}" if nodes else "")


def _bare_name(run: Comparison) -> str:
    return f"{run.sweep.origin}: {run.name}"


def _other_gpus(case: CaseFile, baseline: Baseline) -> set[str]:
    return gpu_models(gpu_names(case.records)) - set(baseline.gpus) if baseline.gpus else set()


def check(case: CaseFile, baseline: Baseline) -> Iterator[Finding]:
    """A comparison that was asked for and cannot be made has not passed."""
    if others := _other_gpus(case, baseline):
        title = f"The baseline is of {listed(baseline.gpus)} GPUs, and these are {listed(sorted(others))}"
        yield finding("fault", "baseline-mismatch", title, [Evidence("baseline", None, listed(baseline.gpus))])
        return
    figures = list(_figures(case))
    found = [each for figure in figures if (each := _compared(figure, baseline))]
    found += [each for run in case.comparisons for each in _compared_run(run, baseline)]
    yield from (each for each in found if isinstance(each, Finding))
    if same := [each for each in found if isinstance(each, Evidence)]:
        yield finding("note", "matches-baseline", f"As good as the baseline: {len(same):,} compared", same)
    yield from _left_out(case, baseline, figures, any_compared=bool(found))


def _left_out(case: CaseFile, baseline: Baseline, figures: list[_Figure], *, any_compared: bool) -> Iterator[Finding]:
    """A lost GPU or a fall-back to gloo gives a run another name: one is then new, and its like is not repeated."""
    matched = [baseline.times_for(run) for run in case.comparisons]
    new = [run for run, times in zip(case.comparisons, matched, strict=True) if not times]
    old = [name for name, times in baseline.sweeps.items() if not any(times is each for each in matched)]
    old = [name for name in old if name not in map(_bare_name, case.comparisons)]
    silent = sorted(baseline.figures.keys() - {figure.name for figure in figures})
    stands_in = [run for run in new if any(f": {run.name.partition(' on ')[0]} on " in name for name in old)]
    here = [Evidence(run.record.source, run.record.line, sweep_name(run)) for run in stands_in or new]
    here += [Evidence(each.source, each.line, each.name) for each in figures if each.name not in baseline.figures]
    there = [Evidence("baseline", None, name) for name in old + silent]
    lost = [name for name in silent if baseline.figures[name] and name.startswith(("active ports in", "GPUs in"))]
    if case.this_node and lost:
        title = "This node's tools no longer show what the baseline holds"
        yield finding("fault", "baseline-mismatch", title, [Evidence("baseline", None, name) for name in lost])
    if stands_in or not any_compared or (new and len(new) == len(matched) and old):
        yield finding("fault", "baseline-mismatch", "The baseline holds nothing like this", [*here[:4], *there[:4]])
        return
    if here:
        yield finding("note", "not-judged", "The baseline lacks some of these measurements", here)
    if there:
        yield finding("note", "not-judged", "Some of the baseline's measurements were not repeated", there)


def _compared(figure: _Figure, baseline: Baseline) -> Finding | Evidence | None:
    """Evidence alone means that it is as good."""
    name, value, exact, source, line = figure
    if (before := baseline.figures.get(name)) is None:
        return None
    evidence = Evidence(source, line, f"{name}: {value:.4g}, and {before:.4g} in the baseline")
    if not exact and value > before * _DOUBT_ABOVE:
        return finding("warning", "baseline-mismatch", f"Far above the baseline: {name}", [evidence])
    if value >= before * (1 if exact else WARNING_BELOW):
        return evidence
    severity: Severity = "fault" if exact or value < before * FAULT_BELOW else "warning"
    return finding(severity, "below-baseline", f"Below the baseline: {name}", [evidence])


def _compared_run(run: Comparison, baseline: Baseline) -> Iterator[Finding | Evidence]:
    if not (times := baseline.times_for(run)):
        return
    sizes, (known, before) = run.sweep.sizes, np.array(sorted(times.items()), dtype=float).T
    # Sizes are rounded to suit the ranks and the type, so they are not matched exactly.
    shared = [index for index, size in enumerate(sizes) if 0.98 * known[0] <= size <= 1.02 * known[-1]]
    speeds = np.exp(np.interp(np.log(sizes), np.log(known), np.log(before))) / run.sweep.times
    worse = list(_slower(run, speeds, shared))
    yield from worse
    if not run.sweep.complete or run.sweep.wrong:  # a fault already, and no match for anything
        yield finding("note", "not-judged", f"{run.name} cannot match a baseline: it did not end well", [run.row(-1)])
        return
    reach, reaches = sizes[shared[-1]] if shared else 0, [format_size(each[-1], binary=True) for each in (sizes, known)]
    is_unfinished = run.record.summary.get("finished") is False and sizes[-1] < 0.98 * known[-1]
    if is_unfinished or reach < min(LARGE, max(sizes[-1], known[-1]) / 4):
        title = f"{run.name} runs to {reaches[0]} and its baseline to {reaches[1]}, so the bandwidth was not compared"
        is_judged = run.prediction is not None and sizes[-1] >= LARGE and not is_unfinished  # by the model
        yield finding("warning" if is_judged else "fault", "baseline-mismatch", title, [run.row(-1)])
    elif speeds[shared[-1]] > _DOUBT_ABOVE and reach >= LARGE and run.sweep.origin in ON_GPUS:
        title = f"{run.name} runs at {speeds[shared[-1]]:.0%} of its baseline, which is a slower or a sick machine's"
        yield finding("warning" if run.prediction else "fault", "baseline-mismatch", title, [run.row(shared[-1])])
    elif not worse and run.sweep.origin in ON_GPUS and not (run.sweep.nodes and sweep_name(run) in baseline.sweeps):
        title = f"{run.name} keeps up with the baseline, if it ran on as many nodes: one of them does not say"
        yield finding("note", "not-judged", title, [run.row(shared[-1])])
    elif not worse:
        yield run.row(shared[-1])


def _slower(run: Comparison, speeds: Floats, shared: list[int]) -> Iterator[Finding]:
    """Each end of the sweep, and its worst stretch between them, is judged by the median of three rows."""
    sizes = run.sweep.sizes
    large = [index for index in shared[-3:] if sizes[index] > _SMALL]
    small = [index for index in shared[:3] if sizes[index] <= _SMALL]
    stretches = [shared[start : start + 3] for start in range(3, len(shared) - 5)]
    middle = min(stretches, key=lambda rows: float(np.median(speeds[rows])), default=[])
    slower = 1 / _LATENCY_GROWTH
    for rows, limit, what in ((large, WARNING_BELOW, "large"), (middle, slower, "middling"), (small, slower, "small")):
        if rows and (speed := float(np.median(speeds[rows]))) < limit:
            is_sure = what == "large" and speed < FAULT_BELOW and run.sweep.origin not in _NOISY
            evidence = [
                row._replace(text=f"{row.text}: {speeds[index]:.0%} of the baseline")
                for index in rows
                if (row := run.row(index))
            ]
            title = f"{run.name} runs at {speed:.0%} of its baseline for {what} messages"
            yield finding("fault" if is_sure else "warning", "below-baseline", title, evidence)


def _figures(case: CaseFile) -> Iterator[_Figure]:
    for record in case.records:
        exact: dict[str, float] = {}
        if isinstance(record, Ports):
            exact[f"active ports in {record.kind}"] = sum(port.active for port in record.ports)
            for port in record.ports:
                if port.active and port.rate:
                    yield _Figure(f"Gb/s of {port.name}", port.rate, True, record.source, port.lines["rate"].line)
        elif isinstance(record, NvlinkStatus):
            exact["GPUs in nvlink-status"] = len(record.gpus)
            for gpu in record.gpus:
                yield _Figure(f"NVLinks of GPU {gpu.index}", len(gpu.speeds), True, record.source, gpu.line)
        elif isinstance(record, TopoMatrix):
            exact = {"GPUs in topo-matrix": len(record.gpus), "NICs in topo-matrix": len(record.nics)}
        elif isinstance(record, LinkTest):
            rows = [
                (row.size, row.bandwidth, row.line) for row in record.rows if row.size and row.bandwidth is not None
            ]
            if rows:
                size, bandwidth, line = max(rows, key=lambda row: (row[0], -row[1]))
                name = f"GB/s of {record.title or record.kind} at {format_size(size, binary=True)}"
                yield _Figure(name, bandwidth / GB, False, record.source, line)
        yield from (_Figure(name, value, True, record.source, record.line) for name, value in exact.items())
