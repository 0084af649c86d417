"""A schedule, round by round. One colour follows each rank's data."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch

from coursekit.collectives import Schedule, Transfer
from coursekit.collectives.schedules.verifier import Holdings, contributors, holdings_by_round
from coursekit.errors import InputError, whole_number
from coursekit.figures.style import COLOURS, ink, new_figure, styled

_MOST_CHUNKS = 64
_MOST_PANELS = 24
_WIDE = 8  # chunks beyond which a panel needs more of the page


def draw_schedule(schedule: Schedule, *, step: int | None = None) -> Figure:
    """What each rank holds after every round; or, with `step`, after that round alone, beside its transfers."""
    if schedule.ranks > len(COLOURS) or schedule.chunks > _MOST_CHUNKS:
        raise InputError(
            f"a drawing has room for {len(COLOURS)} ranks and {_MOST_CHUNKS} chunks, and this schedule has "
            f"{schedule.ranks} and {schedule.chunks}. Draw the same algorithm on fewer ranks, or with fewer pieces."
        )
    rounds: list[list[Transfer]] = [[], *schedule]
    states = [dict(held) for held in holdings_by_round(schedule)]
    rows = schedule.ranks + (schedule.algorithm == "switch")
    with styled():
        if step is not None:
            step = whole_number(step, "step", least=0, most=len(schedule))
            figure = new_figure(figsize=(6, 3.1))
            circle, grid = figure.subplots(1, 2)
            _draw_transfers(circle, schedule, rounds[step], rows)
            circle.set_title(f"Round {step} sends" if step else "Nothing sent yet")
            _draw_holdings(grid, schedule, states[step], rounds[step], rows)
            grid.set(title=_title(step), xlabel="Chunk", ylabel="Rank")
            return figure
        if len(states) > _MOST_PANELS:
            raise InputError(f"{len(schedule)} rounds are too many for one picture. Draw them one by one, with step=.")
        columns = min(len(states), 3 if schedule.chunks <= _WIDE else 2)
        lines = -(-len(states) // columns)
        figure = new_figure(figsize=(6, 0.3 + lines * (0.6 + 0.27 * rows)))
        panels = figure.subplots(lines, columns, squeeze=False).ravel()
        for number, panel in enumerate(panels[: len(states)]):
            _draw_holdings(panel, schedule, states[number], rounds[number], rows)
            panel.set_title(_title(number), fontsize="medium")
        for panel in panels[len(states) :]:
            panel.remove()
        figure.supxlabel("Chunk", fontsize="medium")
        figure.supylabel("Rank", fontsize="medium")
        return figure


def _title(step: int) -> str:
    return f"After round {step}" if step else "At the start"


def _names(schedule: Schedule, rows: int) -> list[str]:
    return [*map(str, range(schedule.ranks)), "sw"][:rows]


def _box(left: float, right: float, row: int) -> list[tuple[float, float]]:
    return [(left, row - 0.4), (right, row - 0.4), (right, row + 0.4), (left, row + 0.4)]


def _draw_holdings(ax: Axes, schedule: Schedule, held: Holdings, transfers: list[Transfer], rows: int) -> None:
    """A box per chunk, with a stripe for each rank whose data it holds. Those that just arrived are outlined."""
    arrived = {(transfer.destination, chunk) for transfer in transfers for chunk in transfer.chunks}
    shapes, colours, outlines = [], [], []
    for row, chunk in np.ndindex(rows, schedule.chunks):
        edges = np.linspace(chunk - 0.42, chunk + 0.42, schedule.ranks + 1)
        sources = contributors(held.get((row, chunk), 0))
        shapes.append(_box(edges[0], edges[-1], row))
        colours.append("#ececec")
        # A sum keeps a place for each rank's stripe, so that a gap shows whose data is still missing.
        sums = "reduce" in schedule.collective
        spans = [(edges[source], edges[source + 1]) if sums else (edges[0], edges[-1]) for source in sources]
        shapes += [_box(left, right, row) for left, right in spans]
        colours += [COLOURS[source] for source in sources]
        if (row, chunk) in arrived:
            outlines.append(_box(edges[0], edges[-1], row))
    ax.add_collection(PolyCollection(shapes, facecolors=colours, linewidths=0))
    ax.add_collection(PolyCollection(outlines, facecolors="none", edgecolors="black", linewidths=1.6))
    ax.set(xlim=(-0.5, schedule.chunks - 0.5), ylim=(rows - 0.5, -0.5))
    ax.set_xticks(range(0, schedule.chunks, -(-schedule.chunks // _WIDE)))
    ax.set_yticks(range(rows), _names(schedule, rows))
    ax.tick_params(length=0, labelsize="small")
    ax.spines[:].set_visible(False)
    ax.grid(False)


def _draw_transfers(ax: Axes, schedule: Schedule, transfers: list[Transfer], rows: int) -> None:
    angles = 2 * np.pi * np.arange(schedule.ranks) / schedule.ranks
    places = np.vstack([np.column_stack([np.sin(angles), np.cos(angles)]), [0, 0]])
    for place, name, colour in zip(
        places, _names(schedule, rows), [*COLOURS[: schedule.ranks], "#d8d8d8"], strict=False
    ):
        ax.add_patch(Circle(tuple(place), 0.21, color=colour))
        ax.text(place[0], place[1], name, ha="center", va="center", color=ink(colour))
    labelled = len(transfers) <= schedule.ranks
    for source, destination, chunks, reduce in transfers:
        start, end = places[source], places[destination]
        style = "-" if reduce else ":"
        arrow = FancyArrowPatch(tuple(start), tuple(end), arrowstyle="-|>", connectionstyle="arc3,rad=-0.15")
        arrow.set(mutation_scale=14, linewidth=1.5, color="#444444", linestyle=style)
        arrow.shrinkA = arrow.shrinkB = 17
        ax.add_patch(arrow)
        if labelled:
            along = end - start
            x, y = (start + end) / 2 + 0.36 * np.array([-along[1], along[0]]) / np.hypot(*along)
            moved = f"{chunks[0]}" if len(chunks) == 1 else f"{chunks[0]}–{chunks[-1]}"
            ax.text(x, y, f"{'add' if reduce else 'copy'} {moved}", ha="center", va="center", fontsize="small")
    ax.set(xlim=(-1.45, 1.45), ylim=(-1.35, 1.3), aspect="equal")
    ax.set_axis_off()
