"""A design as a diagram of its tiers. Long rows are cut short and counted, so it reads the same at any size."""

from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from coursekit.design import Design
from coursekit.design.cluster import format_span, shape
from coursekit.figures.style import COLOURS, GREY, figure_of, new_figure, styled
from coursekit.units import format_rate

_PLURALS = {"node": "nodes", "leaf": "leaves", "spine": "spines", "core": "cores"}
_MOST_RAILS, _MOST_IN_ROW, _MOST_GROUPS = 4, 4, 2
_LABELS_AT = 1.06
_TITLE = 0.5  # inches
_SWITCH = "#444444"


def draw_design(design: Design, *, ax: Axes | None = None) -> Figure:
    """The first and last groups of one plane, with the true counts of all planes beside them."""
    with styled():
        if ax is None:
            # Placed by hand: a layout engine would draw it all twice more, and `design --plot` would wait for that.
            height = 1.7 + 0.95 * len(design.tiers)
            ax = new_figure(figsize=(6, height), layout="none").add_axes((0.01, 0.01, 0.98, 0.99 - _TITLE / height))
        if design.plan:
            _draw_tree(ax, design)
        else:
            _draw_row(ax, _spread(min(design.nodes, _MOST_IN_ROW), 0, 1), 0, GREY)
        _label(ax, design)
        ax.set(xlim=(-0.02, 1.85), ylim=(-0.45, len(design.tiers) + 0.25))
        ax.set_axis_off()
        title = f"{design.gpus:,} GPUs of {design.system.name} (model)\n{shape(design)}"
        ax.set_title(title, parse_math=False, fontsize=11)
    return figure_of(ax)


def _draw_tree(ax: Axes, design: Design) -> None:
    """A group is a scalable unit on rails, or else a leaf with its nodes. With three tiers, each is in its own pod."""
    plan = design.plan
    assert plan is not None
    in_plane = [tier.switches // plan.planes for tier in design.tiers]
    groups, rails = -(-in_plane[0] // plan.rails), min(plan.rails, _MOST_RAILS)
    spans = [(0.0, 1.0)] if groups == 1 else [(0.0, 0.45), (0.55, 1.0)]
    top = _spread(min(in_plane[-1], _MOST_IN_ROW), 0.1, 0.9)
    per_group = plan.down if plan.rails > 1 else max(plan.down // design.system.nics_per_node, 1)
    for span in spans:
        nodes, leaves = _spread(min(per_group, design.nodes, 3), *span), _spread(rails, *span)
        _draw_row(ax, nodes, 0, GREY)
        for leaf, colour in zip(leaves, COLOURS, strict=False):
            _join(ax, nodes, [leaf], 0, colour)
            _draw_row(ax, [leaf], 1, colour)
        if plan.tiers == 2:
            _join(ax, leaves, top, 1, GREY)
        elif plan.tiers == 3:
            spines = _spread(2, *span)
            _join(ax, leaves, spines, 1, GREY)
            _draw_row(ax, spines, 2, _SWITCH)
            for index, spine in enumerate(spines):
                _join(ax, [spine], top[2 * index : 2 * index + 2], 2, GREY)
    if plan.tiers > 1:
        _draw_row(ax, top, plan.tiers, _SWITCH)
    cut_short = [groups > _MOST_GROUPS] * max(plan.tiers, 2) + [in_plane[-1] > _MOST_IN_ROW] * (plan.tiers > 1)
    for level in np.flatnonzero(cut_short).tolist():
        ax.text(0.5, level, "···", ha="center", va="center", fontsize=10)
    unit = f"{groups:,} unit{'s' * (groups > 1)} of up to {plan.down} nodes; a colour is a rail. " * (plan.rails > 1)
    ax.text(0, -0.38, f"{unit}Not every part is drawn.", fontsize=9, color=_SWITCH)


def _label(ax: Axes, design: Design) -> None:
    rows = [("node", design.nodes), *((tier.name, tier.switches) for tier in design.tiers)]
    for level, (name, count) in enumerate(rows):
        words = f"{count:,} {name if count == 1 else _PLURALS[name]}"
        ax.text(_LABELS_AT, level, words, va="center", fontsize=11, weight="bold")
    for level, tier in enumerate(design.tiers):
        runs = [f"{run.cables:,} {run.medium.replace('-', ' ')}, {format_span(run)}" for run in tier.runs]
        ax.text(_LABELS_AT, level + 0.5, "\n".join(runs), va="center", fontsize=8.5, color=_SWITCH)
    if design.tiers:
        bisection = f"bisection {format_rate(design.bisection)}"
        ax.text(1.85, len(design.tiers) + 0.22, bisection, ha="right", fontsize=9, color=_SWITCH)


def _spread(count: int, left: float, right: float) -> list[float]:
    return [left + (index + 0.5) * (right - left) / count for index in range(count)]


def _draw_row(ax: Axes, places: list[float], level: int, colour: str) -> None:
    ax.bar(places, 0.18, width=0.08, bottom=level - 0.09, color=colour, zorder=3)


def _join(ax: Axes, lower: list[float], upper: list[float], level: int, colour: str) -> None:
    cables = [[(below, level + 0.09), (above, level + 0.91)] for below, above in product(lower, upper)]
    ax.add_collection(LineCollection(cables, colors=colour, linewidths=0.8))
