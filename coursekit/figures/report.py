"""A diagnosis and its plots as one HTML file that needs nothing else: no script, no font and no picture is fetched."""

import base64
from collections import defaultdict
from html import escape
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coursekit import __version__, textfiles
from coursekit.diagnosis import Diagnosis
from coursekit.diagnosis.baseline import sweep_name
from coursekit.diagnosis.case import Comparison
from coursekit.diagnosis.inputs import REPORT_MARK, begins_with
from coursekit.errors import InputError
from coursekit.figures.gantt import draw_gantt
from coursekit.figures.style import COLOURS, as_png, new_figure, size_axis, styled
from coursekit.readers import Trace
from coursekit.readers.osu import Osu
from coursekit.readers.perftest import Perftest
from coursekit.saving import write_whole
from coursekit.units import GB

_MOST_RECORDS = 200
_STYLE = """
:root { color-scheme: light dark }
body { font: 16px/1.45 system-ui, sans-serif; max-width: 54em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.6em } h2 { font-size: 1.2em; margin-top: 1.8em }
code { padding: .05em .25em; border-radius: 3px }
figure { margin: 1.5em 0 } img { width: 100%; max-width: 44em; background: white; border-radius: 4px }
figcaption, footer { font-size: .9em; opacity: .8; overflow-wrap: anywhere }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: .85em }
"""
MOST_OF_A_KIND = 6
_MOST_NAMED_HOSTS = 40
_MOST_CURVES = 200

Captioned = tuple[Figure, str]


def report(diagnosis: Diagnosis) -> str:
    figures = "".join(_figure(figure, caption) for figure, caption in _plots(diagnosis))
    shown, rest = diagnosis.records[:_MOST_RECORDS], len(diagnosis.records) - _MOST_RECORDS
    lines = [textfiles.printable(line) for record in shown for line in [*str(record).split("\n"), ""]]
    records = escape("\n".join(lines)) + (f"\nand {rest:,} more." if rest > 0 else "")
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
{REPORT_MARK} {__version__}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Cluster diagnosis</title><style>{_STYLE}</style></head>
<body><h1>Cluster diagnosis</h1>
{diagnosis._repr_html_()}
{"<h2>Plots</h2>" * bool(figures)}{figures}
<h2>What was read</h2><details><summary>Each record</summary><pre>{records}</pre></details>
<footer><p>Written by coursekit {__version__}. A fault is broken or fails a check that was asked for, a warning may be
by design, and a note only informs.</p></footer>
</body></html>
"""


def save_report(diagnosis: Diagnosis, path: textfiles.FilePath) -> None:
    file = Path(path).expanduser()
    if file.is_file() and file.stat().st_size and not begins_with(file, REPORT_MARK):
        raise InputError(f"{textfiles.display_name(path)}: this file exists and is not a report, so it was left alone.")
    write_whole(path, report(diagnosis), make_folder=False)


def _figure(figure: Figure, caption: str) -> str:
    with styled():
        picture = as_png(figure, dpi=140, facecolor="white")
    text, data = escape(textfiles.printable(caption)), base64.b64encode(picture).decode()
    return f'<figure><img alt="{text}" src="data:image/png;base64,{data}"><figcaption>{text}</figcaption></figure>'


def _plots(diagnosis: Diagnosis) -> list[Captioned]:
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
        return [
            *map(_pairs, pairs[:MOST_OF_A_KIND]),
            *(_sweeps(runs, diagnosis) for runs in groups[:MOST_OF_A_KIND]),
            *map(_link_test, tests[:MOST_OF_A_KIND]),
            *map(_trace, traces[:MOST_OF_A_KIND]),
        ]


def _axes(title: str, height: float = 3.4) -> tuple[Figure, Axes]:
    figure = new_figure(figsize=(7, height), layout="compressed")
    axes = figure.add_subplot()
    axes.set_title(title, parse_math=False)
    return figure, axes


def _sweeps(runs: list[Comparison], diagnosis: Diagnosis) -> Captioned:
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


def _pairs(runs: list[Comparison]) -> Captioned:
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


def _link_test(test: Perftest | Osu) -> Captioned:
    figure, axes = _axes(test.title or test.kind, height=2.8)
    sizes, rates = np.array(_rates(test), dtype=float).T
    axes.plot(sizes, rates * 8 / GB, "o-", color=COLOURS[0], ms=4)
    size_axis(axes.xaxis)
    axes.set(xlabel="Size", ylabel="Bandwidth (Gb/s)", ylim=(0, None))
    return figure, f"{test.source}, line {test.line}."


def _trace(trace: Trace) -> Captioned:
    return draw_gantt(trace), f"{trace.source}. Exposed communication is the part during which nothing is computed."
