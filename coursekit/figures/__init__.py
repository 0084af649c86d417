"""All drawing: one matplotlib style, axes in the units that people say, sweeps and explorers."""

from coursekit.figures.curves import Axis, Curve, Picture, Plot, Slider
from coursekit.figures.diagrams import draw, draw_lanes
from coursekit.figures.explorer import Explorer
from coursekit.figures.style import COLOURS, GREY, count_axis, rate_axis, size_axis, time_axis, use_style
from coursekit.figures.sweeps import plot_accuracy, plot_sweeps

__all__ = [
    "COLOURS",
    "GREY",
    "Axis",
    "Curve",
    "Explorer",
    "Picture",
    "Plot",
    "Slider",
    "count_axis",
    "draw",
    "draw_lanes",
    "plot_accuracy",
    "plot_sweeps",
    "rate_axis",
    "size_axis",
    "time_axis",
    "use_style",
]
