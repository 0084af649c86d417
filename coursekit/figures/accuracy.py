"""How well the NCCL model predicts sites that it has not seen (chapter 9)."""

import numpy as np
from matplotlib.figure import Figure

from coursekit.collectives.nccl.constants import BANDS, FittedModel, current_fit
from coursekit.figures.axes import time_axis
from coursekit.figures.style import COLOURS, GREY, new_figure, styled

_BARS = {
    "textbook": ("textbook formula", GREY),
    "pytorch": ("PyTorch's estimator", COLOURS[1]),
    "left_out": ("this model, site left out", COLOURS[0]),
}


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
