"""Where the time goes under several layouts, and how a job scales."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from coursekit.figures.gantt import PALETTE
from coursekit.figures.style import count_axis, figure_of, new_axes, styled, time_unit
from coursekit.training import Scaling, Step

_BUBBLE = "#BBBBBB"


def draw_steps(steps: Mapping[str, Step] | Sequence[Step], *, top: int = 10, ax: Axes | None = None) -> Figure:
    """A bar for each step, divided into compute, each axis's exposed traffic and the bubble."""
    named = list(steps.items()) if isinstance(steps, Mapping) else [(each.layout.mesh, each) for each in steps[:top]]
    scale, unit = time_unit(max(step.time for _, step in named))
    with styled():
        ax = ax or new_axes(figsize=(7.5, 1.6 + 0.33 * len(named)))
        left = np.zeros(len(named))
        for part in named[0][1].parts:
            widths = np.array([step.parts[part] for _, step in named]) / scale
            if widths.max() > 0.002 * left.max():
                label = part if len(part) > 2 else part.upper()
                ax.barh(range(len(named)), widths, left=left, color=PALETTE.get(part, _BUBBLE), label=label)
            left += widths
        for row, (_, step) in enumerate(named):
            note = f" {step.mfu:.0%}" + ("" if step.memory.fits else ", too large")
            ax.text(left[row], row, note, va="center", fontsize=9)
        ax.set_yticks(range(len(named)), [name for name, _ in named], fontsize=9.5, parse_math=False)
        ax.set(
            ylim=(len(named) - 0.5, -0.5), xlim=(0, 1.12 * left.max()), xlabel=f"Step time ({unit}), and MFU (model)"
        )
        ax.grid(False, axis="y")
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=7, fontsize=9.5, handlelength=1, columnspacing=1)
    return figure_of(ax)


def draw_scaling(curves: Mapping[str, Scaling] | Sequence[Scaling], *, ax: Axes | None = None) -> Figure:
    """Efficiency against GPUs, with the best layout at each size, and a ring round each knee."""
    named = curves if isinstance(curves, Mapping) else {each.steps[0].job.system.name: each for each in curves}
    with styled():
        ax = ax or new_axes()
        for name, curve in named.items():
            (line,) = ax.plot(curve.gpus, curve.efficiency, marker="o", label=name.replace("$", r"\$"))
            if curve.knee is not None:
                point = curve.knee, curve.efficiency[curve.gpus.index(curve.knee)]
                ax.plot(*point, "o", markersize=13, fillstyle="none", color=line.get_color())
                if len(named) == 1:
                    ax.annotate(f"knee: {curve.knee:,} GPUs", point, (-10, -18), textcoords="offset points", ha="right")
        count_axis(ax.xaxis)
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.set(xlabel="GPUs", ylabel="Scaling efficiency", ylim=(0, 1.03))
        job = next(iter(named.values())).steps[0].job
        ax.set_title(f"{job.model.name}, best layout at each size (model)", parse_math=False)
        if any(named):
            ax.legend(loc="lower left")
    return figure_of(ax)
