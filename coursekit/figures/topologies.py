"""A topology as a figure: its vertices, its cables with their load, and where on the page each goes."""

import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from coursekit.errors import InputError
from coursekit.fabric import Simulation, Topology
from coursekit.figures.style import COLOURS, GREY, figure_of, legend_below, new_figure, styled
from coursekit.quantities import Floats, non_negative
from coursekit.units import format_rate, format_time

MAX_ENDPOINTS = 256
MAX_LINKS = 4096
_INCHES = 6.4
_ROW_NAMES = {"gpu": "GPU", "nic": "NIC", "nvswitch": "NVSwitch", "ualink": "UALink", "pcie": "PCIe", "cpu": "CPU"}
# Without its palest part, which would vanish on white.
LOAD_COLOURS = ListedColormap(colormaps["inferno_r"](np.linspace(0.1, 0.82, 128)))
_IDLE, _INK = "#D4D4D4", "#222222"
_KINDS = {
    "scale_up": ("scale-up", COLOURS[2]),
    "pcie": ("PCIe", COLOURS[5]),
    "host_bridge": ("to the CPU", COLOURS[6]),
    "socket": ("between sockets", COLOURS[7]),
    "nic": ("NIC", COLOURS[0]),
    "spine": ("to a spine", COLOURS[1]),
    "core": ("to a core", COLOURS[4]),
    "local": ("in a group", COLOURS[2]),
    "global": ("between groups", COLOURS[1]),
    "x": ("x axis", COLOURS[0]),
    "y": ("y axis", COLOURS[1]),
    "z": ("z axis", COLOURS[2]),
}
# From the bottom up: scale-up wiring hangs below the GPUs, and the network stands above them.
_ROWS = ("nvswitch", "ualink", "gpu", "host", "nic", "switch", "leaf", "spine", "core")
_PCIE_NODE_ROWS = ("gpu", "pcie", "cpu")
_WIDTH = 10.0


@dataclass(frozen=True)
class Arrangement:
    """Where the vertices go."""

    style: Literal["rows", "circle", "grid"]
    places: Floats  # x and y of each vertex
    rows: dict[str, float] = field(default_factory=dict)  # the height of each sort of vertex
    axis_steps: Floats | None = None  # in a grid, one step along each axis


def draw_topology(topology: Topology, *, load: ArrayLike | Simulation | None = None, ax: Axes | None = None) -> Figure:
    """Draw a topology. `load` is the bytes on each link, or a result of `simulate`, and colours the cables by use."""
    if topology.endpoints > MAX_ENDPOINTS or topology.links > MAX_LINKS:
        raise InputError(
            f"a drawing is legible up to {MAX_ENDPOINTS} endpoints and {MAX_LINKS:,} links, and this topology has "
            f"{topology.endpoints:,} and {topology.links:,}. Draw a smaller one of the same shape, or print this one."
        )
    use, scale, summary = (None, "", "") if load is None else _utilisation(topology, load)
    page = arrange(topology)
    with styled():
        own_figure = ax is None
        if ax is None:
            width, height = np.ptp(page.places, axis=0) + (0.8 if page.style == "grid" else 1e-3)
            tall = 0.55 * height + 1.3 if page.style == "rows" else min(5.6 * height / width, 4.0) + 0.6
            ax = new_figure(figsize=(_INCHES, max(tall, 2.4) + 0.3 * (use is not None))).add_subplot()
        figure = figure_of(ax)
        inches = ax.get_position().width * figure.get_figwidth()
        entries = _draw_cables(ax, topology, page, use)
        _frame(ax, page)
        _draw_vertices(ax, topology, page, inches * (0.85 if use is not None else 1))
        name = topology.name[:1].upper() + topology.name[1:]
        title = [textwrap.fill(text, max(int(inches * 11.5), 20)) for text in (name, summary) if text]
        ax.set_title("\n".join(title), parse_math=False, fontsize=11)
        if use is not None:
            colours = ScalarMappable(Normalize(0, 1), LOAD_COLOURS)
            figure.colorbar(colours, ax=ax, shrink=0.85, pad=0.02, format=PercentFormatter(1), label=scale)
        if entries and own_figure:
            legend_below(figure, entries)
        elif entries:
            handles, labels = zip(*entries, strict=True)
            ax.legend(handles, labels, loc="upper left", bbox_to_anchor=(0, 0), ncols=1 + (inches > 4), fontsize=9)
    return figure


def _utilisation(topology: Topology, load: ArrayLike | Simulation) -> tuple[Floats, str, str]:
    """Each link's use from 0 to 1, what that is a share of, and a line for the title."""
    carried = non_negative(load.link_bytes if isinstance(load, Simulation) else load, "load")
    if carried.shape != (topology.links,) or not np.isfinite(carried).all():
        raise InputError(
            f"load needs a finite figure for each of the {topology.links:,} links; it has {carried.size:,}."
        )
    busy = carried / topology.bandwidth
    if not busy.any():
        return busy, "utilisation", "No traffic"
    if isinstance(load, Simulation):
        time = f"{'at least ' * (load.method == 'bound')}{format_time(load.time)}"
        return busy / load.time, "utilisation", f"Model: {time}, bottleneck {load.bottleneck}"
    busiest = int(np.argmax(busy >= busy.max() * (1 - 1e-9)))
    return busy / busy.max(), "use, against the busiest", f"Busiest link: {topology.link_name(busiest)}"


def _frame(ax: Axes, page: Arrangement) -> None:
    ax.grid(False)
    ax.spines[:].set_visible(False)
    ax.set_xticks([])
    ax.set_yticks(list(page.rows.values()), [_ROW_NAMES.get(name, name) for name in page.rows])
    ax.tick_params(length=0)
    ax.update_datalim(page.places)
    ax.margins(*{"rows": (0.05, 0.12), "circle": (0.06, 0.06), "grid": (0.04, 0.06)}[page.style])
    ax.autoscale_view()
    if page.style != "rows":
        ax.set_aspect("equal", adjustable="datalim")


def _draw_vertices(ax: Axes, topology: Topology, page: Arrangement, inches: float) -> None:
    """Endpoints are circles and everything else a square, numbered where there is room."""
    sort = _sorts(topology)
    # plane1-leaf3 is labelled 1.3.
    labels = np.array([".".join(re.findall("[0-9]+", topology.vertex_name(vertex))) for vertex in range(len(sort))])
    filled = {"rows": 0.85, "circle": 0.8, "grid": 0.42 if len(topology.shape) == 3 else 0.5}[page.style]
    width, height = np.maximum(np.ptp(page.places, axis=0), 1e-3)
    points_per_unit = 72 * (inches / 10 if page.style == "rows" else min(inches / width, 3.5 / height))
    for name in dict.fromkeys(sort):
        places = page.places[sort == name]
        apart = np.linalg.norm(places[:, None] - places, axis=2)
        size = float(np.clip(filled * points_per_unit * apart[apart > 0].min(initial=10), 2, 20))
        is_endpoint = name == sort[0]
        size *= 1 if is_endpoint else 0.8 if page.style == "circle" else 0.85
        marker, face = ("o", "white") if is_endpoint else ("s", "#E8E8E8")
        xs, ys = places.T
        ax.scatter(xs, ys, s=size**2, marker=marker, c=face, edgecolors="#222222", lw=min(size / 12, 1), zorder=3)
        if size >= 11:
            for (x, y), label in zip(places, labels[sort == name], strict=True):
                fontsize = size * (0.53 if len(label) < 3 else 0.45)
                ax.text(x, y, label, ha="center", va="center_baseline", fontsize=fontsize, zorder=4)


def _draw_cables(ax: Axes, topology: Topology, page: Arrangement, use: Floats | None) -> list[tuple[Artist, str]]:
    """Parallel cables share one line, which shows the busiest of their links. Returns the legend's entries."""
    bundles = defaultdict(list)
    for link, ends in enumerate(np.sort(topology.link_ends).tolist()):
        bundles[tuple(ends)].append(link)
    width = float(np.clip(13 / max(len(bundles), 1) ** 0.5, 0.7, 2.4))
    strokes, wraps, legend = [], [], {}
    for (near, far), links in bundles.items():
        lines = _cable_lines(topology, page, near, far)
        removed, slowed = topology.removed[links], topology.slowdown[links].max()
        label, colour = _KINDS[topology.link_kind(links[0])]
        busy = 0.0 if use is None else float(use[links].max())
        if use is None:
            label = "link" if label == "x axis" and len(topology.shape) == 1 else label
            rate = format_rate(topology.bandwidth[links[0]] * topology.slowdown[links[0]])
            label += f", {len(links) // 2} × {rate}" if len(links) > 2 else f", {rate}"
            legend[label] = Line2D([], [], color=colour)
        elif not busy and not removed.all():
            colour, legend["idle"] = _IDLE, Line2D([], [], color=_IDLE)
        paint = GREY if removed.all() else LOAD_COLOURS(busy) if busy else colour
        style = ":" if removed.all() else "--" if slowed > 1 else "-"
        strokes += [(busy, line, paint, width * (1 + 0.5 * busy), style) for line in lines]
        if len(lines) > 1:
            wraps.append((near, far))
        if removed.any() or slowed > 1:
            label = "removed" if removed.all() else "partly removed" if removed.any() else f"{slowed:.3g}× slower"
            legend[label] = _mark(ax, lines[0], "X" if removed.any() else "v", filled=label != "partly removed")
    if wraps:
        legend["loose ends join, as here"] = _show_one_wrap(ax, page, wraps)
    if strokes:
        _, lines_, paints, widths, styles = zip(*sorted(strokes, key=lambda stroke: stroke[0]), strict=True)
        ax.add_collection(LineCollection(lines_, colors=paints, linewidths=widths, linestyles=styles, zorder=1))
    return [(handle, label) for label, handle in legend.items()]


def _show_one_wrap(ax: Axes, page: Arrangement, wraps: list[tuple[int, int]]) -> Line2D:
    """One wraparound in full: a twisted one if there is any, since those cross the page both ways."""
    gaps = np.abs(np.diff(page.places[wraps], axis=1)[:, 0])
    start, end = page.places[list(wraps[int(np.argmax(gaps.prod(axis=1).round(6) + 1e-3 * gaps[:, 0]))])]
    line = _arc(start, end, np.array([0, 1.2]))
    return ax.plot(*line.T, color=_INK, linewidth=1.2, linestyle="-.", zorder=2)[0]


def _mark(ax: Axes, line: Floats, marker: str, *, filled: bool) -> Line2D:
    # Off centre, because the middles of crossing cables coincide.
    x, y = (np.interp(0.4, np.linspace(0, 1, len(line)), values) for values in line.T)
    face, edge = (_INK, "white") if filled else ("white", _INK)
    return ax.plot(x, y, marker=marker, linestyle="none", markersize=10, mfc=face, mec=edge, mew=0.8, zorder=5)[0]


def _sorts(topology: Topology) -> np.ndarray:
    """What each vertex is (`gpu`, `leaf`), whichever plane it is in."""
    prefixes, counts = zip(*topology.parts, strict=True)
    return np.repeat([prefix.rpartition("-")[2] for prefix in prefixes], counts)


def arrange(topology: Topology) -> Arrangement:
    if topology.vertices == topology.endpoints:
        if len(topology.shape) > 1:
            return _grid(topology.shape)
        return Arrangement("circle", _on_circle(np.arange(topology.endpoints) / topology.endpoints, 1))
    is_dragonfly = len(topology.shape) == 3
    return _groups(topology) if is_dragonfly else _in_rows(topology)


def _cable_lines(topology: Topology, page: Arrangement, near: int, far: int) -> list[Floats]:
    """One line; or, for the wraparound of a crowded torus, a stub at each end."""
    start, end = page.places[near], page.places[far]
    if page.style == "rows" and start[1] == end[1]:
        span = abs(end[0] - start[0])
        outwards = 1 if start[1] > page.places[0, 1] else -1
        return [_arc(start, end, np.array([0, outwards * min(0.45 * span, 1.2 * span**0.5)]))]
    if page.axis_steps is not None:
        gap = np.subtract(np.unravel_index(far, topology.shape), np.unravel_index(near, topology.shape))
        if np.abs(gap).sum() > 1:
            axis = "xyz".index(topology.link_kind(int(np.argmax((topology.link_ends == (near, far)).all(axis=1)))))
            step = page.axis_steps[axis] * -np.sign(gap[axis])
            if len(gap) == 3 or topology.endpoints > 36 or np.count_nonzero(gap) > 1:
                return [np.array([start, start + 0.5 * step]), np.array([end, end - 0.5 * step])]
            return [_arc(start, end, 0.62 * np.abs(step[::-1]))]
    if page.style == "circle" and "router" in dict(topology.parts) and min(near, far) >= topology.endpoints:
        group = (np.array([near, far]) - topology.endpoints) // topology.shape[1]
        if group[0] == group[1]:
            return [_arc(start, end, -0.45 * np.linalg.norm(end - start) * (start + end) / np.linalg.norm(start + end))]
    return [np.array([start, end])]


def _arc(start: Floats, end: Floats, pull: Floats) -> Floats:
    along = np.linspace(0, 1, 21)[:, None]
    line: Floats = start + along * (end - start) + 2 * along * (1 - along) * pull
    return line


def _on_circle(turns: Floats, radius: float) -> Floats:
    """Clockwise from the top."""
    return np.stack([radius * np.sin(2 * np.pi * turns), radius * np.cos(2 * np.pi * turns)], axis=1)


def _grid(shape: tuple[int, ...]) -> Arrangement:
    """The longest axis runs across the page. Of three, the shortest runs into it."""
    directions = [(1.0, 0.0), (0.0, -1.0), (0.9 / min(shape), -0.8 / min(shape))]
    steps = np.empty((len(shape), 2))
    steps[np.argsort(shape, kind="stable")[::-1]] = directions[: len(shape)]
    return Arrangement("grid", np.indices(shape).reshape(len(shape), -1).T @ steps, axis_steps=steps)


def _groups(topology: Topology) -> Arrangement:
    """Each group takes a sector: hosts outside, and their switches within."""
    groups, circles = topology.shape[0], []
    for (_, count), radius in zip(topology.parts, (1.0, 0.76, 0.5), strict=False):
        group, place = np.divmod(np.arange(count), count // groups)
        circles.append(_on_circle((group + 0.8 * ((place + 0.5) / (count // groups) - 0.5)) / groups, radius))
    return Arrangement("circle", np.concatenate(circles))


def _in_rows(topology: Topology) -> Arrangement:
    sort, count = _sorts(topology), topology.endpoints
    order = ("cpu", "pcie", *_ROWS) if "nic" in sort else _PCIE_NODE_ROWS if "pcie" in sort else _ROWS
    rows = [name for name in order if name in sort]
    # Crossing cables need more room than the straight ones between a GPU and its NIC.
    gaps = [{"nic": 0.9, "leaf": 1.7, "spine": 1.7, "core": 1.7}.get(name, 1.2) for name in rows]
    heights = dict(zip(rows, np.cumsum(gaps) * (1.8 if len(rows) == 2 else 1), strict=True))
    has_domains = topology.domain_of[-1] < count - 1
    across = np.arange(count) + 0.6 * topology.domain_of * has_domains
    x = np.full(topology.vertices, np.nan)
    x[:count] = (across + 0.5) / (across[-1] + 1) * _WIDTH
    near, far = topology.link_ends.T
    for name in sorted(rows, key=(*_PCIE_NODE_ROWS, *_ROWS).index):
        members = np.flatnonzero((sort == name) & np.isnan(x))
        placed = ~np.isnan(x[far])
        centres = np.array([x[far[placed & (near == member)]].mean() for member in members])
        crowded = len(members) > 1 and np.diff(np.sort(centres)).min() < 0.7 * _WIDTH / len(members)
        x[members] = (np.arange(len(members)) + 0.5) / len(members) * _WIDTH if crowded else centres
    return Arrangement("rows", np.stack([x, [heights[name] for name in sort]], axis=1), heights)
