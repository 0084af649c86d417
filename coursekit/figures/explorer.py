"""A model with sliders, defined once for the live notebook and for the static site."""

import base64
import hashlib
import html
import io
import json
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from PIL import Image

from coursekit.errors import InputError
from coursekit.figures.curves import Axis, Picture, Plot, Slider, tabulate
from coursekit.figures.style import as_png, legend_below, set_scale, styled

MOST_SETTINGS = 1_000
# nbval does not compare an output's metadata, so the grid travels there, and only its fingerprint is compared.
METADATA_KEY = "coursekit/explorer"
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
_FORMAT_VERSION = 1
_FORMATS = {"solid": "-", "dashed": "--", "points": "o"}
MOST_PICTURES = 60
_PALETTE_SIZE = 64


class Explorer:
    """Sliders over a model. Make it a cell's last expression.

    `model` takes one keyword for each control and returns a `Plot`. It is called once for every combination of the
    controls' values (at most 1,000), so it should be quick. `alt` describes the picture to those who cannot see it.
    A model of diagrams returns a `Picture` instead (at most 60), and needs no axes.
    """

    def __init__(
        self,
        model: Callable[..., Plot | Picture],
        *,
        controls: Sequence[Slider],
        x: Axis | None = None,
        y: Axis | None = None,
        title: str = "",
        alt: str = "",
    ) -> None:
        self._controls, self._title, self._alt = tuple(controls), title, alt or title
        names = [control.name for control in self._controls]
        if not names or len(set(names)) < len(names):
            raise InputError(f"an explorer needs one or more controls, each with its own name, not {names}.")
        self._shape = [len(control.values) for control in self._controls]
        if math.prod(self._shape) > MOST_SETTINGS:
            raise InputError(
                f"an explorer may have {MOST_SETTINGS:,} settings, and these sliders make "
                f"{' × '.join(map(str, self._shape))} = {math.prod(self._shape):,}. Give them fewer values."
            )
        settings = product(*(control.values for control in self._controls))
        plots = [model(**dict(zip(names, values, strict=True))) for values in settings]
        kind = Picture if x is None and y is None else Plot
        for plot in plots:
            if not isinstance(plot, kind):
                raise InputError(
                    "an explorer's model must return a figures.Plot, with x and y given, or a figures.Picture, "
                    f"without them; not {type(plot).__name__}."
                )
        if kind is Picture:
            self._grid = _render([plot for plot in plots if isinstance(plot, Picture)])
        elif x is None or y is None:
            raise InputError("an explorer of curves needs both x and y.")
        else:
            self._grid = tabulate([plot for plot in plots if isinstance(plot, Plot)], x, y)

    def __repr__(self) -> str:
        start = [control.start for control in self._controls]
        setting = "; ".join(f"{control.label}: {control.texts[control.start]}" for control in self._controls)
        # Pixels differ between versions of matplotlib, so only the notes of pictures are compared.
        drawn = self._grid["kind"] == "pictures"
        compared = json.dumps([frame["note"] for frame in self._grid["frames"]]) if drawn else self._site_data
        fingerprint = hashlib.sha256(compared.encode()).hexdigest()[:12]
        lines = [f"Explorer: {self._title}", setting, self._grid["frames"][self._frame(start)]["note"]]
        return "\n".join([*filter(None, lines), f"{math.prod(self._shape)} settings, fingerprint {fingerprint}"])

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, Any]]:
        """A front end picks the richest that it can show: the panel, else the default setting's picture."""
        picture, _note = self._show([control.start for control in self._controls])
        data: dict[str, Any] = {"text/plain": repr(self), "image/png": base64.b64encode(picture).decode()}
        if find_spec("ipywidgets"):
            panel = _live_panel(self._controls, self._show)
            data[WIDGET_MIME_TYPE] = {"version_major": 2, "version_minor": 0, "model_id": panel.model_id}
        return data, {METADATA_KEY: self._site_data}

    @cached_property
    def _site_data(self) -> str:
        """One string, because a notebook would give each number of a list its own line."""
        controls = [{"label": each.label, "texts": each.texts, "start": each.start} for each in self._controls]
        about = {"version": _FORMAT_VERSION, "title": self._title, "alt": self._alt, "controls": controls}
        return json.dumps(about | self._grid, separators=(",", ":"), allow_nan=False)

    def _frame(self, positions: Sequence[int]) -> int:
        return int(np.ravel_multi_index(tuple(positions), self._shape))

    def _show(self, positions: Sequence[int]) -> tuple[bytes, str]:
        index = self._frame(positions)
        frame = self._grid["frames"][index]
        png = base64.b64decode(frame["png"]) if "png" in frame else _draw_frame(self._grid, index, self._title)
        return png, frame["note"]


def _draw_frame(grid: dict[str, Any], index: int, title: str) -> bytes:
    """Frame `index` of a tabulated explorer, as a PNG."""
    with styled():
        figure = Figure(figsize=(6, 3.5))
        axes = figure.subplots()
        entries: list[tuple[Artist, str]] = []
        for label, look, *coordinates in grid["frames"][index]["curves"]:
            style, colour = grid["looks"][look]
            x, y = (np.array(grid["series"][position], dtype=float) for position in coordinates)
            (line,) = axes.plot(x, y, _FORMATS[style], color=colour)
            entries.append((line, grid["labels"][label]))
        axes.set(xlim=grid["x"]["limits"], ylim=grid["y"]["limits"])
        for axis, described in ((axes.xaxis, grid["x"]), (axes.yaxis, grid["y"])):
            set_scale(axis, described["scale"])
            axis.set_ticks([value for value, _ in described["ticks"]])
            axis.set_label_text(described["label"], parse_math=False)
        axes.set_title(title, parse_math=False, wrap=True)
        if entries:
            legend_below(figure, entries)
        return as_png(figure, metadata={"Software": None})


def _render(pictures: Sequence[Picture]) -> dict[str, Any]:
    """The frames in the form that the site's script reads."""
    if len(pictures) > MOST_PICTURES:
        raise InputError(f"an explorer may have {MOST_PICTURES} pictures, and these sliders make {len(pictures)}.")
    return {"kind": "pictures", "frames": [{"note": each.note, "png": _png(each)} for each in pictures]}


def _png(picture: Picture) -> str:
    full, small = Image.open(io.BytesIO(as_png(picture.draw()))), io.BytesIO()
    # Flat diagrams lose nothing to a palette, and shrink to a third.
    full.convert("RGB").quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
    return base64.b64encode(small.getvalue()).decode()


def _live_panel(controls: Sequence[Slider], show: Callable[[Sequence[int]], tuple[bytes, str]]) -> Any:
    """Sliders over a picture. `show` takes each slider's position, and returns a PNG and a sentence."""
    import ipywidgets  # not in the base install

    sliders = [
        ipywidgets.SelectionSlider(
            options=control.texts,
            index=control.start,
            description=control.label,
            style={"description_width": "14em"},
            readout=False,  # its own is too narrow for a value with a unit
            layout={"flex": "1 1 auto"},
        )
        for control in controls
    ]
    readouts = [ipywidgets.Label(layout={"width": "10em"}) for _ in sliders]
    # An Image changes in place; an Output widget would flicker.
    picture = ipywidgets.Image(format="png", layout={"max_width": "100%", "object_fit": "contain"})
    note = ipywidgets.HTML()

    def redraw(_: object = None) -> None:
        for slider, readout in zip(sliders, readouts, strict=True):
            readout.value = slider.value
        picture.value, sentence = show([slider.index for slider in sliders])
        note.value = f'<p style="line-height: 1.5">{html.escape(sentence)}</p>'

    for slider in sliders:
        slider.observe(redraw, names="index")
    redraw()
    rows = map(ipywidgets.HBox, zip(sliders, readouts, strict=True))
    return ipywidgets.VBox([*rows, picture, note], layout={"max_width": "724px"})
