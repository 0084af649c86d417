"""The one look that every figure shares: colours, legends, and axes labelled in the units that people say."""

import io
import math
import sys
import textwrap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, TypeAlias

import matplotlib.style
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from coursekit.units import format_rate, format_size, format_time

# Six of Okabe and Ito's colours. Their yellow and black vanish on a light or a dark page, so two others stand in.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#8855FF", "#885533")
GREY = "#7F7F7F"

_STYLE: list[Any] = ["default", Path(__file__).with_name("course.mplstyle"), {"axes.prop_cycle": cycler(color=COLOURS)}]
_CHARACTERS_PER_LINE = 58
_MOST_LINES = 3
_INCHES_PER_LINE = 0.23
Scale: TypeAlias = Literal["linear", "log", "count", "size", "time", "rate"]

_MOST_TICKS = 7
_MOST_UPRIGHT_TICKS = 9  # labels are wider than they are tall
_TIME_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))


def use_style() -> None:
    """Draw every later matplotlib figure in the course's style. The backend stays as it is."""
    matplotlib.style.use(_STYLE)


def styled() -> AbstractContextManager[None]:
    """The course's style for one `with` block."""
    return matplotlib.style.context(_STYLE)


def new_figure(**options: Any) -> Figure:
    """A figure that `plt.show()` or a notebook shows once, and that a command can save with no display."""
    if "matplotlib.pyplot" not in sys.modules and "ipykernel" not in sys.modules:
        return Figure(**options)
    from matplotlib import pyplot

    return pyplot.figure(FigureClass=ShownOnce, **options)


def new_axes(**options: Any) -> Axes:
    return new_figure(**options).add_subplot()


def figure_of(ax: Axes) -> Figure:
    """The whole figure, even if `ax` lies in a subfigure."""
    return ax.figure.figure


def as_png(figure: Figure, **options: Any) -> bytes:
    """For a figure that is shown only as these bytes: a notebook will not show it as well."""
    picture = io.BytesIO()
    figure.savefig(picture, format="png", **options)
    if isinstance(figure, ShownOnce):
        figure.release()
    return picture.getvalue()


class ShownOnce(Figure):
    """A notebook would show a cell's last figure twice: as the cell's value, and because pyplot still holds it."""

    def _repr_html_(self) -> None:
        self.release()

    def release(self) -> None:
        """Have pyplot forget this figure."""
        from matplotlib import pyplot

        pyplot.close(self)


def ink(colour: str) -> str:
    """The text colour that reads on this fill."""
    red, green, blue = to_rgb(colour)
    return "black" if 0.299 * red + 0.587 * green + 0.114 * blue > 0.5 else "white"


def legend_below(figure: Figure, entries: Sequence[tuple[Artist, str]]) -> None:
    """Add the legend, and make the figure taller by the room that it takes."""
    labels = [textwrap.fill(text, _CHARACTERS_PER_LINE, max_lines=_MOST_LINES, placeholder=" …") for _, text in entries]
    columns = 2 if max(map(len, labels)) <= _CHARACTERS_PER_LINE // 2 - 4 else 1
    legend = figure.legend([handle for handle, _ in entries], labels, loc="outside lower left", ncols=columns)
    for text in legend.get_texts():
        text.set_parse_math(False)
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + _INCHES_PER_LINE * -(-lines // columns))


def _plain(value: float) -> str:
    return f"{value:,.10g}"


LABELS: dict[str, Callable[[float], str]] = {
    "linear": _plain,
    "log": _plain,
    "count": _plain,
    "size": format_size,
    "time": format_time,
    "rate": format_rate,
}


def size_axis(axis: Axis) -> None:
    """Give an axis of bytes, such as `ax.xaxis`, a log scale with ticks such as 1 KB and 1 MB."""
    set_scale(axis, "size")


def time_axis(axis: Axis) -> None:
    """Give an axis of seconds a log scale with ticks such as 10 µs and 1 ms."""
    set_scale(axis, "time")


def rate_axis(axis: Axis) -> None:
    """Give an axis of bytes per second a log scale with ticks such as 100 MB/s and 1 GB/s."""
    set_scale(axis, "rate")


def count_axis(axis: Axis) -> None:
    """Give an axis of GPUs or ranks a base-2 log scale with plain numbers."""
    set_scale(axis, "count")


def time_unit(span: float) -> tuple[float, str]:
    """The seconds in the unit that suits a linear axis of this length, and its name."""
    return next((pair for pair in _TIME_UNITS if span >= pair[0]), _TIME_UNITS[-1])


def set_scale(axis: Axis, scale: Scale) -> None:
    if scale != "linear":
        upright = axis is axis.axes.yaxis
        setter = axis.axes.set_yscale if upright else axis.axes.set_xscale
        setter("log", base=2 if scale == "count" else 10, nonpositive="mask")
        axis.set_major_locator(_RoundTicks(scale, _MOST_UPRIGHT_TICKS if upright else _MOST_TICKS))
        axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: LABELS[scale](value)))


def ticks(scale: Scale, low: float, high: float, most: int = _MOST_TICKS) -> list[float]:
    """A few round values from `low` to `high`."""
    if scale == "linear":
        even = ticker.MaxNLocator(_MOST_TICKS - 1, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)
        return _within([float(f"{value:.12g}") for value in even], low, high)
    base = 2.0 if scale == "count" else 10.0
    powers = range(math.floor(math.log(low, base)), min(math.ceil(math.log(high, base)), 300) + 1)
    if scale == "count":
        whole = _within([base**power for power in powers], max(low, 1), high)
        choices = [whole[::stride] for stride in (1, 2, 3, 4, 5)]
    else:
        # Every third decade comes before every second, because it follows the prefixes: 1 KB, 1 MB, 1 GB.
        choices = [[base**power for power in powers if power % stride == 0] for stride in (1, 3, 2, 6)]
        choices += [[lead * base**power for power in powers for lead in leads] for leads in ((1, 2, 5), (1, 3))]
    for choice in choices:
        inside = _within(choice, low, high)
        if (1 if scale == "count" else 3) <= len(inside) <= most:
            return inside
    if len(powers) > _MOST_TICKS:
        return _within([base**power for power in powers[:: math.ceil(len(powers) / _MOST_TICKS)]], low, high)
    return ticks("linear", low, high)


def _within(values: Sequence[float], low: float, high: float) -> list[float]:
    return [value for value in values if low - abs(low) * 1e-9 <= value <= high + abs(high) * 1e-9]


class _RoundTicks(ticker.LogLocator):
    def __init__(self, scale: Scale, most: int) -> None:
        super().__init__(base=2 if scale == "count" else 10)
        self._scale, self._most = scale, most

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        low, high = sorted((vmin, vmax))
        return ticks(self._scale, low, high, self._most) if low > 0 else []
