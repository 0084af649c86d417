"""What an explorer is described with, and its curves at every setting as the table that the site and the panel draw."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from matplotlib.colors import is_color_like, to_hex
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from coursekit.errors import InputError, unknown_name
from coursekit.figures.style import COLOURS, LABELS, Scale, ticks
from coursekit.quantities import Floats

_STYLES = ("solid", "dashed", "points")
MOST_POINTS = 200_000
_DIGITS = 4  # finer than a pixel
_MARGIN = 0.03

Series: TypeAlias = tuple[float | None, ...]


@dataclass(frozen=True)
class Slider:
    """A control that passes one of `values` to the model as the keyword `name`. `default` is the first if left out."""

    name: str
    label: str
    values: Sequence[Any]
    _: KW_ONLY
    default: Any = None
    format: Callable[[Any], str] = str

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", tuple(self.values))
        if len(self.values) < 2:
            raise InputError(f"slider {self.name!r} needs at least two values.")
        if self.default is not None and self.default not in self.values:
            raise InputError(f"slider {self.name!r} has the default {self.default!r}, which is not among its values.")
        if len(set(self.texts)) < len(self.texts):
            raise InputError(f"slider {self.name!r} shows two of its values alike: {', '.join(self.texts)}.")

    @property
    def start(self) -> int:
        """The default's position among the values."""
        return 0 if self.default is None else self.values.index(self.default)

    @property
    def texts(self) -> list[str]:
        """Each value as the reader sees it."""
        return [self.format(value) for value in self.values]


@dataclass(frozen=True)
class Axis:
    """An explorer's axis. Without `limits` it spans every setting, so that the curves move and the axis does not.

    `scale` is linear, log, count (base 2), size (bytes), time (seconds) or rate (bytes per second).
    """

    label: str
    _: KW_ONLY
    scale: Scale = "linear"
    limits: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.scale not in LABELS:
            raise unknown_name("scale", self.scale, LABELS)
        floor = -np.inf if self.scale == "linear" else 0
        if self.limits is not None and not floor < self.limits[0] < self.limits[1] < np.inf:
            raise InputError(f"axis {self.label!r} needs rising limits, above zero on a log scale, not {self.limits}.")


@dataclass(frozen=True, eq=False)
class Curve:
    """One line or set of points. Start `label` with where the numbers come from, as in `model: ring`.

    Curves take the course's colours in order, unless `colour` names one. A point that is not finite is left out.
    """

    label: str
    x: ArrayLike
    y: ArrayLike
    _: KW_ONLY
    style: Literal["solid", "dashed", "points"] = "solid"
    colour: str | None = None

    def __post_init__(self) -> None:
        if self.style not in _STYLES:
            raise unknown_name("curve style", self.style, _STYLES)
        if self.colour is not None and not is_color_like(self.colour):
            raise InputError(f"curve {self.label!r} has the colour {self.colour!r}; use one of figures.COLOURS.")
        if np.ndim(self.x) != 1 or np.shape(self.x) != np.shape(self.y):
            raise InputError(
                f"curve {self.label!r} needs one y for each x, not {np.size(self.y)} for {np.size(self.x)}."
            )


@dataclass(frozen=True)
class Plot:
    """What an explorer shows at one setting: its curves, and a sentence under them."""

    curves: Sequence[Curve]
    _: KW_ONLY
    note: str = ""


@dataclass(frozen=True)
class Picture:
    """What an explorer shows at one setting, where that is a diagram: a function that draws it, and a sentence."""

    draw: Callable[[], Figure]
    _: KW_ONLY
    note: str = ""


def tabulate(plots: Sequence[Plot], x: Axis, y: Axis) -> dict[str, Any]:
    """Each frame lists its curves as (label, look, x, y), by position in tables that hold each distinct one once."""
    curves = [curve for plot in plots for curve in plot.curves]
    points = sum(np.size(curve.x) for curve in curves)
    if points > MOST_POINTS:
        raise InputError(f"an explorer may hold {MOST_POINTS:,} points over all its settings, not {points:,}.")
    xs, x_axis = _along(x, [np.asarray(curve.x, dtype=float) for curve in curves])
    ys, y_axis = _along(y, [np.asarray(curve.y, dtype=float) for curve in curves])
    coordinates = zip(xs, ys, strict=True)

    labels: dict[str, int] = {}
    looks: dict[tuple[str, str], int] = {}
    series: dict[Series, int] = {}
    frames = []
    for plot in plots:
        rows = []
        for position, curve in enumerate(plot.curves):
            colour = to_hex(curve.colour or COLOURS[position % len(COLOURS)])
            label = labels.setdefault(curve.label, len(labels))
            look = looks.setdefault((curve.style, colour), len(looks))
            rows.append([label, look, *(series.setdefault(values, len(series)) for values in next(coordinates))])
        frames.append({"curves": rows, "note": plot.note})
    tables = {"labels": list(labels), "looks": list(looks), "series": list(series)}
    return {"kind": "curves", "x": x_axis, "y": y_axis, "frames": frames, **tables}


def _along(axis: Axis, arrays: list[Floats]) -> tuple[list[Series], dict[str, Any]]:
    floor = -np.inf if axis.scale == "linear" else 0
    arrays = [np.where(np.isfinite(array) & (array > floor), array, np.nan) for array in arrays]
    every = np.concatenate([[], *arrays])
    if np.isnan(every).all():
        raise InputError(f"no curve has a value that the axis {axis.label!r} can show.")
    if axis.scale == "linear":
        # What is left of a subtraction that should give zero differs between CPUs.
        noise = np.nanmax(np.abs(every)) * 1e-12
        arrays = [np.where(np.abs(array) <= noise, 0.0, array) for array in arrays]
    distinct = {array.tobytes(): array for array in arrays}
    rounded = {key: tuple(map(_round, array.tolist())) for key, array in distinct.items()}
    low, high = axis.limits or _span(axis, [value for row in rounded.values() for value in row if value is not None])
    marks = [(float(f"{value:.10g}"), LABELS[axis.scale](value)) for value in ticks(axis.scale, low, high)]
    described = {"label": axis.label, "scale": axis.scale, "limits": [float(low), float(high)], "ticks": marks}
    return [rounded[array.tobytes()] for array in arrays], described


def _round(value: float) -> float | None:
    if value != value:
        return None
    # Two roundings, so that noise in the last bit cannot tip a tie such as 0.12345 either way.
    short = float(f"{float(f'{value:.10g}'):.{_DIGITS}g}")
    return int(short) if short.is_integer() and abs(short) < 1e15 else short


def _span(axis: Axis, values: list[float]) -> tuple[float, float]:
    low, high = min(values), max(values)
    if axis.scale == "linear":
        low = min(low, 0)
        margin = (high - low) * _MARGIN or 1
        low, high = low and low - margin, high + margin
    else:
        stretch = (high / low) ** _MARGIN if high > low else 2
        low, high = low / stretch, high * stretch
    return float(f"{low:.6g}"), float(f"{high:.6g}")
