"""Gantt charts of compute and communication: a modelled step, a measured trace, or several on one time axis."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from coursekit.errors import InputError, whole_number
from coursekit.figures.axes import time_unit
from coursekit.figures.diagrams import ink
from coursekit.figures.lanes import PALETTE, Bar, stage_lanes, stream_lanes, trace_lanes
from coursekit.figures.style import figure_of, new_figure, styled
from coursekit.quantities import Floats
from coursekit.readers import Trace
from coursekit.timeline import duration, merged, without
from coursekit.training import StepTimeline
from coursekit.units import format_time

Streams: TypeAlias = StepTimeline | Trace
_EXPOSED = "#F6D5CC"
_ROOM_FOR_A_DIGIT, _ROOM_FOR_AN_EDGE = 0.02, 0.006  # of the axis
_MOST_LABELLED_LANES = 16


def draw_streams(
    thing: Streams,
    *,
    ax: Axes | None = None,
    step: int | None = None,
    window: tuple[float, float] | None = None,
    title: str | None = None,
) -> Figure:
    """A lane for each stream, or for each stage of a pipeline. `step` picks a trace's step; `window` is seconds."""
    chart = _Chart(thing, step, window)
    with styled():
        if ax is None:
            ax = new_figure(figsize=(7.5, chart.height + 0.9), layout="constrained").add_subplot()
        _legend(ax, chart.draw(ax, chart.span, title))
    return figure_of(ax)


def draw_stacked(things: Mapping[str, Streams] | Sequence[Streams], *, step: int | None = None) -> Figure:
    """One chart above another, on the same scale. A mapping's keys are their titles."""
    named = list(things.items()) if isinstance(things, Mapping) else [(None, thing) for thing in things]
    charts = [_Chart(thing, step, None) for _, thing in named]
    heights, span = [chart.height for chart in charts], max(chart.span for chart in charts)
    with styled():
        figure = new_figure(figsize=(7.5, sum(heights) + 1), layout="constrained")
        axes = figure.subplots(len(charts), sharex=True, squeeze=False, height_ratios=[h - 0.4 for h in heights])[:, 0]
        used: dict[str, str] = {}
        for ax, chart, (title, _) in zip(axes, charts, named, strict=True):
            used |= chart.draw(ax, span, title)
            ax.label_outer()
        figure.legend(handles=_patches(used), loc="outside lower center", ncols=min(len(used), 4), fontsize=9.5)
    return figure


class _Chart:
    def __init__(self, thing: Streams, step: int | None, window: tuple[float, float] | None) -> None:
        if isinstance(thing, Trace):
            self.lanes, self.name, whole = trace_lanes(thing), "Profiler trace", (0.0, thing.span)
            self.origin = thing.backend or "measured"
            if step is not None:
                if not thing.steps:
                    raise InputError("this trace marks no steps. Give a window in seconds instead.")
                whole = thing.steps[whole_number(step, "step", least=0, most=len(thing.steps) - 1)][1:]
        else:
            self.lanes = stream_lanes(thing) if thing.stages == 1 else stage_lanes(thing)
            self.name, self.origin, whole = thing.title, str(thing.origin), (0.0, thing.time)
        self.start, end = window or whole
        if window is not None and not self.start < end:
            raise InputError("a window is (start, end) in seconds, and must end after it starts.")
        self.span, self.height = (end - self.start) or 1.0, min(0.45 + 0.36 * len(self.lanes), 8.0)
        self.exposed = None
        if "Compute" in self.lanes:
            sending = [bar for name, lane in self.lanes.items() if name != "Compute" for bar in lane]
            self.exposed = np.clip(without(_busy(sending), _busy(self.lanes["Compute"])), self.start, end)

    def draw(self, ax: Axes, span: float, title: str | None) -> dict[str, str]:
        """Draw it, and give the colours that it used."""
        scale, unit = time_unit(span)
        used: dict[str, str] = {}

        def boxes(bars: Sequence[Bar], row: float) -> list[list[tuple[float, float]]]:
            return [[((time - self.start) / scale, row + y) for time, y in bar.corners] for bar in bars]

        summary = format_time(self.span)
        if self.exposed is not None:
            shaded = [Bar("", start, end, "", -0.5, len(self.lanes) - 0.5) for start, end in self.exposed]
            ax.add_collection(PolyCollection(boxes(shaded, 0), facecolors=_EXPOSED, linewidths=0))
            summary += f", {format_time(duration(self.exposed))} exposed"
        for row, lane in enumerate(self.lanes.values()):
            bars = [_within(bar, self.start, self.start + self.span) for bar in lane]
            bars = [bar for bar in bars if bar.end > bar.start]
            used |= {bar.kind: PALETTE[bar.kind] for bar in bars}
            widths = [0.6 * (bar.end - bar.start > _ROOM_FOR_AN_EDGE * span) for bar in bars]
            faces = [PALETTE[bar.kind] for bar in bars]
            ax.add_collection(
                PolyCollection(boxes(bars, row), facecolors=faces, edgecolors="white", linewidths=widths, snap=False)
            )
            for bar in bars if len(self.lanes) <= _MOST_LABELLED_LANES else ():
                if bar.label and bar.end - bar.start > _ROOM_FOR_A_DIGIT * len(bar.label) * span:
                    middle = ((bar.start + bar.end) / 2 - self.start) / scale, row + (bar.top + bar.bottom) / 2
                    ax.text(*middle, bar.label, ha="center", va="center", fontsize=8, color=ink(PALETTE[bar.kind]))
        ax.set(xlim=(0, 1.005 * span / scale), ylim=(len(self.lanes) - 0.5, -0.5), xlabel=f"Time ({unit})")
        every = -(-len(self.lanes) // _MOST_LABELLED_LANES)
        ax.set_yticks(range(0, len(self.lanes), every), list(self.lanes)[::every])
        ax.tick_params(axis="y", length=0)
        ax.grid(False, axis="y")
        ax.set_title(f"{title or self.name}: {summary} ({self.origin})", parse_math=False, fontsize=11)
        return used | ({"exposed": _EXPOSED} if self.exposed is not None and duration(self.exposed) else {})


def _busy(bars: Sequence[Bar]) -> Floats:
    return merged(np.reshape([(bar.start, bar.end) for bar in bars], (-1, 2)))


def _within(bar: Bar, start: float, end: float) -> Bar:
    return bar._replace(start=max(bar.start, start), end=min(bar.end, end))


def _patches(used: Mapping[str, str]) -> list[Patch]:
    ordered = [kind for kind in (*PALETTE, "exposed") if kind in used]
    return [
        Patch(color=used[kind], label=kind.upper() if len(kind) == 2 else kind.replace("_", "-")) for kind in ordered
    ]


def _legend(ax: Axes, used: Mapping[str, str]) -> None:
    if used:
        options = {"ncols": min(len(used), 4), "fontsize": 9.5, "borderaxespad": 3.6}
        ax.legend(handles=_patches(used), loc="upper center", bbox_to_anchor=(0.5, 0), **options)
