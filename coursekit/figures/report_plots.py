"""The plots of a diagnosis: sweeps beside the model, pairs of nodes, link tests and traces."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coursekit.diagnosis import Diagnosis
from coursekit.diagnosis.baseline import sweep_name
from coursekit.diagnosis.case import Comparison
from coursekit.figures.axes import size_axis
from coursekit.figures.style import COLOURS, GREY, new_figure, styled
from coursekit.readers import Trace
from coursekit.readers.osu import Osu
from coursekit.readers.perftest import Perftest
from coursekit.timeline import merged
from coursekit.units import GB

MOST_OF_A_KIND = 6
_MOST_NAMED_HOSTS = 40
_MOST_CURVES = 200

Plot = tuple[Figure, str]  # with its caption


def plots(diagnosis: Diagnosis) -> Iterator[Plot]:
    """Where there are too many, those of the files behind the gravest findings are drawn."""
    case = diagnosis._case
    cited = list(dict.fromkeys(line.source for finding in diagnosis for line in finding.evidence))
    order = defaultdict(lambda: len(cited), {source: index for index, source in enumerate(cited)})
    alike: defaultdict[str, list[Comparison]] = defaultdict(list)
    for run in sorted(case.comparisons, key=lambda run: order[run.record.source]):
        alike[f"{sweep_name(run)} {run.hardware}"].append(run)
    groups = list(alike.values())
    pairs = [runs for runs in groups if len({frozenset(run.hosts) for run in runs if len(run.hosts) == 2}) >= 3]
    tests = [record for record in case.records if isinstance(record, Perftest | Osu) and _rates(record)]
    traces = sorted((trace for trace in case.of(Trace) if trace.operations), key=lambda trace: order[trace.source])
    with styled():
        drawn = [
            *map(_pairs, pairs[:MOST_OF_A_KIND]),
            *(_sweeps(runs, diagnosis) for runs in groups[:MOST_OF_A_KIND]),
            *map(_link_test, tests[:MOST_OF_A_KIND]),
            *map(_trace, traces[:MOST_OF_A_KIND]),
        ]
    return iter(drawn)


def _axes(title: str, height: float = 3.4) -> tuple[Figure, Axes]:
    figure = new_figure(figsize=(7, height), layout="compressed")
    axes = figure.add_subplot()
    axes.set_title(title, parse_math=False)
    return figure, axes


def _sweeps(runs: list[Comparison], diagnosis: Diagnosis) -> Plot:
    first = runs[0]
    figure, axes = _axes(first.name)
    for index, run in enumerate(islice(runs, _MOST_CURVES)):
        order, label = np.argsort(run.sweep.sizes), f"the log ({run.sweep.origin})" if index == 0 else None
        alpha = 1 if len(runs) < 4 else 0.45
        axes.plot(run.sweep.sizes[order], run.busbw[order] / GB, "o-", color=COLOURS[0], ms=4, alpha=alpha, label=label)
    factor = (first.sweep.bus_factor or 1) / GB
    caption = f"{first.record.source}, line {first.record.line}" + f" and {len(runs) - 1:,} like runs" * (len(runs) > 1)
    if first.prediction:
        sizes = np.geomspace(first.sweep.sizes.min(), min(first.sweep.sizes.max(), first.prediction.size * 4), 80)
        axes.plot(sizes, sizes / first.model_times(sizes) * factor, "--", color=COLOURS[1], label="model, if healthy")
        caption += f". The model is of {first.hardware}"
    if diagnosis._baseline and (before := diagnosis._baseline.times_for(first)):
        sizes, times = np.array(sorted(before.items()), dtype=float).T
        axes.plot(sizes, sizes / times * factor, "s:", color=COLOURS[2], ms=4, label="baseline")
    size_axis(axes.xaxis)
    axes.set(
        xlabel="Size", ylabel=f"{'Bus' if first.sweep.bus_factor else 'Algorithm'} bandwidth (GB/s)", ylim=(0, None)
    )
    axes.legend()
    return figure, f"{caption}."


def _pairs(runs: list[Comparison]) -> Plot:
    hosts = {host: index for index, host in enumerate(sorted({host for run in runs for host in run.hosts}))}
    grid = np.full((len(hosts), len(hosts)), np.nan)
    for run in runs:
        one, other = (hosts[host] for host in run.hosts)
        grid[one, other] = grid[other, one] = np.fmin(grid[one, other], run.busbw[run.best] / GB)
    figure, axes = _axes(f"{runs[0].name}, for each pair of nodes", height=min(3 + 0.15 * len(hosts), 6.5))
    figure.colorbar(axes.imshow(grid, cmap="viridis", vmin=0), label="Bus bandwidth (GB/s)")
    names = [host[-24:] for host in hosts] if len(hosts) <= _MOST_NAMED_HOSTS else []
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=8, parse_math=False)
    axes.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
    axes.grid(False)
    return figure, f"Large messages ({runs[0].sweep.origin}). A slow node is a dark cross. A blank pair has no timings."


def _rates(test: Perftest | Osu) -> list[tuple[int, float]]:
    rates = {row.size: row.bandwidth for row in test.rows if row.size and row.bandwidth}
    return sorted(rates.items()) if len(rates) > 1 else []


def _link_test(test: Perftest | Osu) -> Plot:
    figure, axes = _axes(test.title or test.kind, height=2.8)
    sizes, rates = np.array(_rates(test), dtype=float).T
    axes.plot(sizes, rates * 8 / GB, "o-", color=COLOURS[0], ms=4)
    size_axis(axes.xaxis)
    axes.set(xlabel="Size", ylabel="Bandwidth (Gb/s)", ylim=(0, None))
    return figure, f"{test.source}, line {test.line}."


def _trace(trace: Trace) -> Plot:
    figure, axes = _axes(f"Compute and communication ({trace.backend})", height=2.2)
    lanes = {"Compute": trace.compute, "Communication": trace.communication, "Exposed": trace.exposed}
    for lane, (intervals, colour) in enumerate(zip(lanes.values(), (GREY, COLOURS[0], COLOURS[3]), strict=True)):
        # Gaps too narrow to see are closed, so that a million kernels make a few thousand bars.
        bars = merged(intervals + np.array([0, trace.span / 5000])) * 1e3
        axes.broken_barh([(start, end - start) for start, end in bars], (lane - 0.35, 0.7), color=colour, linewidth=0)
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.set(xlabel="Time (ms)", xlim=(0, trace.span * 1e3 or 1), ylim=(2.6, -0.6))
    axes.grid(False, axis="y")
    return figure, f"{trace.source}. Exposed communication is the part during which nothing is computed."
