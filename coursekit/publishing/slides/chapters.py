"""Run a chapter's code for the slides, keeping its variables and its figures."""

import base64
import io
import json
import re
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from matplotlib import pyplot
from matplotlib.figure import Figure

from coursekit.errors import InputError

_CAPTION = re.compile(r"\*\*(Figure [\d.]+)\.\*\* (.+)", re.DOTALL)
# Inches. A taller figure would have to shrink on a slide, and its labels with it.
_TALLEST = 4.4


@dataclass(frozen=True)
class BookFigure:
    label: str
    caption: str
    alt: str
    figure: Figure

    @property
    def credit(self) -> str:
        return " ".join([f"{self.label}.", *re.findall(r"Data: .+", self.caption)])


@dataclass(frozen=True)
class Chapter:
    names: dict[str, Any]
    figures: list[BookFigure]


def run_chapter(root: Path, number: int) -> Chapter:
    """It stops before the problems, which use the chapter's names for other things."""
    path = next(root.glob(f"book/{number:02}-*.ipynb"), None)
    if path is None:
        raise InputError(f"there is no chapter {number} in book/.")
    chapter, drawn, alt = Chapter({}, []), list[Figure](), ""
    for cell in json.loads(path.read_bytes())["cells"]:
        source, metadata = "".join(cell["source"]), cell["metadata"]
        if cell["cell_type"] == "code":
            # An explorer would be worked out for every setting, and cannot be shown here.
            with patch("coursekit.figures.Explorer"):
                _, drawn = run_code(source, chapter.names, path.name)
            alt = metadata.get("mystnb", {}).get("image", {}).get("alt", "")
        elif source.startswith("## Problems"):
            break
        elif (caption := _CAPTION.fullmatch(source)) and drawn:
            chapter.figures.append(BookFigure(caption[1], caption[2], alt, drawn.pop()))
    return chapter


def run_code(code: str, names: dict[str, Any], filename: str) -> tuple[str, list[Figure]]:
    """What the code prints, and what it draws."""
    pyplot.switch_backend("agg")
    try:
        with redirect_stdout(io.StringIO()) as printed, patch.object(pyplot, "show"):
            exec(compile(code, filename, "exec"), names)
        return printed.getvalue(), [pyplot.figure(number) for number in pyplot.get_fignums()]
    finally:
        pyplot.close("all")


def as_address(figure: Figure) -> str:
    """The figure as a data URL. It is drawn in vectors, lettering included, so it is sharp on any projector."""
    figure.set_figheight(min(figure.get_figheight(), _TALLEST))
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode()
