"""The workshop's slides: one HTML file that needs no network, with figures and numbers from the chapters' own code.

A session's source has a chapter's syntax, with the meanings that the teaching guide gives.
"""

import base64
import io
import re
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cache, partial
from html import escape
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jinja2
from markdown_it import MarkdownIt
from matplotlib import pyplot
from matplotlib.figure import Figure
from mdit_py_plugins.dollarmath import dollarmath_plugin

from coursekit.errors import InputError
from coursekit.figures.style import styled
from coursekit.publishing.computed_numbers import Field
from coursekit.publishing.files import SLIDE_SOURCES, SourceError, in_source, mathjax
from coursekit.publishing.ipynb import read_notebook
from coursekit.publishing.source import Block, Box, Code, Renderer, Text, keep_units_with_numbers, parse
from coursekit.saving import write_whole

_HEADING = re.compile(r"(##?) (.+)")
_IMAGE = re.compile(r"^!\[(.*)\]\((.*)\)$", re.MULTILINE)
_WIDE = 1.8
_MARKDOWN = (
    MarkdownIt()
    .enable("table")
    .use(dollarmath_plugin, renderer=lambda tex, options: escape(tex), allow_labels=False, double_inline=True)
)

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


@dataclass
class Slide:
    """Each list holds HTML. An element's `data-step` is the key press at which it appears."""

    title: str
    opens_session: bool
    pictures: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    credits: list[str] = field(default_factory=list)
    step: int = 0
    wide: bool = False  # the words go under the picture, and not beside it

    def say(self, html: str, kind: str = "text") -> None:
        if html:
            self.text.append(f'<div class="{kind}" data-step="{self.step}">{html}</div>')

    def show(self, figure: Figure, alt: str) -> None:
        self.wide = figure.get_figwidth() > _WIDE * figure.get_figheight()
        self.pictures.append(f'<img data-step="{self.step}" alt="{escape(alt)}" src="{_as_address(figure)}">')


def build_deck(root: Path, destination: Path) -> int:
    """Returns the count of slides. After a mistake, the old deck is still there."""
    paths = sorted((root / SLIDE_SOURCES).glob("[!.]*.md"))
    if not paths:
        raise InputError(f"there are no slides in {SLIDE_SOURCES}. Run this in the course's folder.")
    script = mathjax().read_text(encoding="utf-8").replace("</script", "<\\/script").replace("<!--", "<\\!--")
    chapters, sessions = cache(partial(_run_chapter, root)), []
    for path in paths:
        with styled(), in_source(SLIDE_SOURCES / path.name):
            session = _Session(chapters)
            for block in parse(path.read_bytes()) or [Text(1, "")]:
                session.add(block)
        sessions.append(session.slides)
    templates = jinja2.Environment(loader=jinja2.PackageLoader("coursekit.publishing"), trim_blocks=True)
    write_whole(destination, templates.get_template("deck.html").render(sessions=sessions, mathjax=script))
    return sum(map(len, sessions))


class _Session:
    def __init__(self, chapters: Callable[[int], Chapter]) -> None:
        self.slides: list[Slide] = []
        self._chapters = chapters
        self._figures: list[BookFigure] = []
        self._names: dict[str, Any] = {"use_chapter": self._use_chapter}
        self._renderer = Renderer(self._value)

    def add(self, block: Block) -> None:
        if isinstance(block, Text) and not block.literal and (heading := _HEADING.match(block.text)):
            title = _MARKDOWN.renderInline(self._renderer.text(Text(block.line, heading[2])))
            self.slides.append(Slide(title, opens_session=heading[1] == "#"))
            block = Text(block.line, block.text[heading.end() :])
        if not self.slides:
            raise SourceError(block.line, "a session starts with its title, as in `# Title`.")
        if isinstance(block, Code):
            self._code(block, self.slides[-1])
        elif isinstance(block, Box):
            self._box(block, self.slides[-1])
        elif block.starts_cell and not block.text:  # a line of +++
            self.slides[-1].step += 1
        else:
            self._prose(block, self.slides[-1])

    def _use_chapter(self, number: int) -> None:
        chapter = self._chapters(number)
        self._names.update(chapter.names)
        self._figures = chapter.figures

    def _value(self, found: Field) -> str:
        try:
            return str(eval(found.code, self._names))
        except Exception as error:
            raise SourceError(found.line, f"{type(error).__name__}: {error}") from None

    def _html(self, blocks: Sequence[Block]) -> str:
        return str(_MARKDOWN.render(keep_units_with_numbers(self._renderer.blocks(blocks))))

    def _prose(self, block: Text, slide: Slide) -> None:
        if not block.literal:
            for image in _IMAGE.finditer(block.text):
                found = self._figure(image[1], image[2], block.line + block.text.count("\n", 0, image.start()))
                slide.show(found.figure, found.alt)
                slide.credits.append(escape(found.credit))
                slide.notes.append(_MARKDOWN.render(f"*{found.label} in the book:* {found.caption}"))
            block = replace(block, text=_IMAGE.sub("", block.text))
        slide.say(self._html([block]))

    def _figure(self, opening: str, address: str, line: int) -> BookFigure:
        """By its caption, since a figure's number changes when another is added before it."""
        if address != "figure":
            raise SourceError(line, "a slide's pictures are drawn by code. Write ![the caption's first words](figure).")
        found = [each for each in self._figures if each.caption.startswith(opening)]
        if len(found) != 1:
            captions = "; ".join(f"{each.caption[:40]}…" for each in self._figures) or "none: call use_chapter first"
            raise SourceError(line, f"{len(found)} captions start with {opening!r}. The chapter's are: {captions}")
        return found[0]

    def _box(self, box: Box, slide: Slide) -> None:
        title = self._renderer.text(box.title)
        html = (_MARKDOWN.render(f"**{title}**") if title else "") + self._html(box.body)
        if box.kind == "note":
            slide.notes.insert(0, html)
        else:
            slide.step += box.kind == "answer"
            slide.say(html, box.kind)

    def _code(self, block: Code, slide: Slide) -> None:
        try:
            printed, drawn = _run_code(block.code, self._names, "a slide")
        except Exception as error:
            raise SourceError(block.line, f"{type(error).__name__}: {error}") from None
        slide.say(printed and f"<pre>{escape(printed.rstrip())}</pre>")
        if drawn and "alt" not in block.options:
            raise SourceError(block.line, "this cell draws a picture, so it needs :alt: with a sentence describing it.")
        for index, figure in enumerate(drawn):
            slide.step += index > 0
            frame = f" Picture {index + 1} of {len(drawn)}." * (len(drawn) > 1)
            slide.show(figure, self._renderer.text(block.options["alt"]) + frame)


def _run_chapter(root: Path, number: int) -> Chapter:
    """It stops before the problems, which use the chapter's names for other things."""
    path = next(root.glob(f"book/{number:02}-*.ipynb"), None)
    if path is None:
        raise InputError(f"there is no chapter {number} in book/.")
    chapter, drawn, alt = Chapter({}, []), list[Figure](), ""
    for cell in read_notebook(path)["cells"]:
        source, metadata = cell["source"], cell["metadata"]
        if cell["cell_type"] == "code":
            # An explorer would be worked out for every setting, and cannot be shown here.
            with patch("coursekit.figures.Explorer"):
                _, drawn = _run_code(source, chapter.names, path.name)
            alt = metadata.get("mystnb", {}).get("image", {}).get("alt", "")
        elif source.startswith("## Problems"):
            break
        elif (caption := _CAPTION.fullmatch(source)) and drawn:
            chapter.figures.append(BookFigure(caption[1], caption[2], alt, drawn.pop()))
    return chapter


def _run_code(code: str, names: dict[str, Any], filename: str) -> tuple[str, list[Figure]]:
    """What the code prints, and what it draws."""
    pyplot.switch_backend("agg")
    try:
        with redirect_stdout(io.StringIO()) as printed, patch.object(pyplot, "show"):
            exec(compile(code, filename, "exec"), names)
        return printed.getvalue(), [pyplot.figure(number) for number in pyplot.get_fignums()]
    finally:
        pyplot.close("all")


def _as_address(figure: Figure) -> str:
    """The figure as a data URL. It is drawn in vectors, lettering included, so it is sharp on any projector."""
    figure.set_figheight(min(figure.get_figheight(), _TALLEST))
    drawing = io.BytesIO()
    figure.savefig(drawing, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(drawing.getvalue()).decode()
