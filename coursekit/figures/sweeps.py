"""Measured sweeps beside their models: a fit (chapter 2), and the NCCL model at sites it has not seen (chapter 9)."""

from collections.abc import Iterable
from itertools import zip_longest
from typing import Literal, Protocol

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from coursekit.collectives import Sweep, algbw
from coursekit.collectives.nccl.constants import BANDS, FittedModel, current_fit
from coursekit.errors import InputError
from coursekit.figures.style import COLOURS, GREY, legend_below, new_figure, rate_axis, size_axis, styled, time_axis
from coursekit.provenance import Origin
from coursekit.quantities import Floats, Numbers
from coursekit.units import GB

# Nine markers against eight colours, so that the ninth sweep does not look like the first.
_MARKERS = "os^Dv<>PX"
# On a linear axis, a sweep this many times slower than the fastest would lie flat along the bottom.
_WIDEST_LINEAR_RATIO = 5
_BARS = {
    "textbook": ("textbook formula", GREY),
    "pytorch": ("PyTorch's estimator", COLOURS[1]),
    "left_out": ("this model, site left out", COLOURS[0]),
}


class TimeModel(Protocol):
    def time(self, sizes: Floats, /) -> Numbers: ...


def plot_sweeps(
    sweeps: Sweep | Iterable[Sweep],
    *,
    fits: Iterable[TimeModel | None] = (),
    title: str = "",
    bandwidth_scale: Literal["auto", "linear", "log"] = "auto",
) -> Figure:
    """Time and bus bandwidth against size: markers for each sweep, and a dashed line for its fit.

    Fits pair with sweeps in order; None leaves a sweep without one. A sweep whose bus factor is unknown or zero
    shows its algorithm bandwidth, and says so. Bandwidth goes on a log scale when the sweeps' peaks lie far apart.
    """
    shown = [sweep.between(1) for sweep in ([sweeps] if isinstance(sweeps, Sweep) else sweeps)]
    models = list(fits)
    if not any(shown):
        raise InputError("there is nothing to plot: no sweep has a size above zero.")
    if len(models) > len(shown):
        raise InputError(f"fits pair with sweeps in order, so {len(models)} fits are too many for {len(shown)}.")
    if bandwidth_scale not in ("auto", "linear", "log"):
        raise InputError(f"bandwidth_scale is auto, linear or log, not {bandwidth_scale!r}.")
    peaks = [(sweep.algbw * (sweep.bus_factor or 1)).max() for sweep in shown if len(sweep)]
    far_apart = max(peaks) > _WIDEST_LINEAR_RATIO * min(peaks)
    logarithmic = far_apart if bandwidth_scale == "auto" else bandwidth_scale == "log"
    any_bus = any(sweep.bus_factor for sweep in shown)

    with styled():
        figure = new_figure(figsize=(6, 5.4))
        above, below = figure.subplots(2, sharex=True)
        entries: list[tuple[Artist, str]] = []
        fitted = []
        for index, (sweep, fit) in enumerate(zip_longest(shown, models)):
            colour = COLOURS[index % len(COLOURS)]
            factor = (sweep.bus_factor or 1) / (1 if logarithmic else GB)
            label = sweep.label + (" (algbw)" if any_bus and not sweep.bus_factor else "")
            marker = _MARKERS[index % len(_MARKERS)]
            for axes, values in ((above, sweep.times), (below, sweep.algbw * factor)):
                (points,) = axes.plot(sweep.sizes, values, marker, color=colour, markersize=4.5, label=label)
            entries.append((points, label))
            if fit is not None and len(sweep):
                sizes = np.geomspace(sweep.sizes.min(), sweep.sizes.max(), 100)
                times = fit.time(sizes)
                for axes, values in ((above, times), (below, algbw(sizes, times) * factor)):
                    axes.plot(sizes, values, "--", color=colour, linewidth=1.4, label=str(Origin.MODEL))
                fitted.append(colour)
        if fitted:
            key = Line2D([], [], linestyle="--", linewidth=1.4, color=fitted[0] if len(fitted) == 1 else GREY)
            entries.append((key, str(Origin.MODEL)))

        size_axis(below.xaxis)
        time_axis(above.yaxis)
        bandwidth = "Bus bandwidth" if any_bus else "Algorithm bandwidth"
        if logarithmic:
            rate_axis(below.yaxis)
            below.set_ylabel(bandwidth)
        else:
            below.set_ylim(bottom=0)
            below.set_ylabel(f"{bandwidth} (GB/s)")
        above.set_ylabel("Time")
        above.set_title(title, parse_math=False)
        below.set_xlabel("Size")
        figure.align_ylabels()
        legend_below(figure, entries)
        # Ticks are made at the first draw, and must be made while the style holds.
        figure.draw_without_rendering()
    return figure


def plot_accuracy(fit: FittedModel | None = None) -> Figure:
    """Predicted against measured times, in bins; and the median error beside the baselines'."""
    fit = fit or current_fit()
    measured, low, median, high = np.reshape(fit.binned, (-1, 4)).T
    bands = [group for group in fit.accuracy if group.group in BANDS]
    with styled():
        figure = new_figure(figsize=(6, 7.4))
        above, below = figure.subplots(2, height_ratios=[6, 5])
        above.fill_between(measured, low, high, color=COLOURS[0], alpha=0.25, linewidth=0, label="80% of predictions")
        above.plot(measured, measured, color=GREY, linestyle=":", label="perfect")
        above.plot(measured, median, "o", color=COLOURS[0], label="median, site left out")
        time_axis(above.xaxis)
        time_axis(above.yaxis)
        above.set(xlabel="Measured (published)", ylabel="Predicted (model)")
        above.legend()

        for index, (model, (label, colour)) in enumerate(_BARS.items()):
            errors = [100 * group.errors.get(model, (np.nan,))[0] for group in bands]
            if np.isfinite(errors).any():
                bars = below.barh(np.arange(len(bands)) + 0.28 * (index - 1), errors, 0.28, color=colour, label=label)
                below.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        below.set_yticks(range(len(bands)), [group.group.replace(", ", "\n") for group in bands])
        below.set(xlabel="Median error (%)", xlim=(0, 110))
        below.invert_yaxis()
        below.grid(False, axis="y")
        figure.legend(*below.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=9)
        figure.draw_without_rendering()
    return figure
