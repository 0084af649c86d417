"""A spec table as HTML and as plain text, with lettered notes and numbered sources.

All text is escaped, because some of it is a user's.
"""

import html
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, zip_longest
from string import ascii_lowercase

from coursekit.specs.figure import ONE_WAY, Figure, Status, printed_number
from coursekit.textfiles import printable

NOT_APPLICABLE = "–"
SOURCE_SEPARATOR = " | "
# Styles are inline because JupyterLab strips <style> from notebooks that it does not trust yet.
# Colours are inherited or translucent grey, which suits light and dark themes alike.
_RULE = "1px solid rgba(128,128,128,.35)"
_CELL = f"padding:.3em .55em;border:0;border-bottom:{_RULE};background:transparent;color:inherit;max-width:none"
_SMALL = "font-size:.85em;line-height:1.4;font-weight:normal"
_LONGEST_UNWRAPPED = 22
_LONGEST_UNWRAPPED_NAME = 16
_GAP = "  "


@dataclass(frozen=True, kw_only=True)
class Column:
    title: str
    unit: str = ""
    direction: str = ""
    show_sum: bool = False  # vendors quote both directions added, so print that too


@dataclass(frozen=True)
class Heading:
    title: str
    units: str = ""
    numeric: bool = False


@dataclass(frozen=True)
class PrintedCell:
    text: str
    mark: str = ""


@dataclass(frozen=True)
class Printout:
    """Each row runs from its name to its status."""

    title: str
    caption: str
    headings: list[Heading]
    rows: dict[str, list[PrintedCell]]
    notes: dict[str, str]
    sources: list[str]


def lay_out(
    title: str,
    caption: str,
    row_heading: str,
    labels: Mapping[str, str],
    columns: Mapping[str, Column],
    cells: Mapping[tuple[str, str], Figure],
) -> Printout:
    """A row shows the status that most of its figures have. A figure with another says so in its note."""
    sources: dict[str, int] = {}
    marks: dict[str, str] = {}

    def cited(status: Status, figures: list[Figure]) -> str:
        names = [name for figure in figures for name in figure.source.split(SOURCE_SEPARATOR) if name]
        numbers = sorted({sources.setdefault(name, len(sources) + 1) for name in names})
        return f"{status} [{_runs(numbers)}]" if numbers else str(status)

    rows = {}
    for row, label in labels.items():
        figures = [cells[row, column] for column in columns]
        stated = [figure for figure in figures if _is_stated(figure)]
        usual = Counter(figure.status for figure in stated).most_common(1)[0][0] if stated else Status.UNKNOWN
        status = cited(usual, [figure for figure in stated if figure.status is usual])
        shown = []
        for figure, column in zip(figures, columns.values(), strict=True):
            note = figure.note
            if _is_stated(figure) and figure.status is not usual:
                same_source = any(figure.source in other.source for other in stated if other.status is usual)
                note = f"{cited(figure.status, [] if same_source else [figure]).capitalize()}. {note}".strip()
            shown.append(
                PrintedCell(_text(figure, column), marks.setdefault(note, _letters(len(marks))) if note else "")
            )
        rows[row] = [PrintedCell(label), *shown, PrintedCell(status)]

    headings = [
        Heading(column.title, _units(column), any(_is_number(cells[row, name]) for row in labels))
        for name, column in columns.items()
    ]
    notes = {mark: note for note, mark in marks.items()}
    return Printout(title, caption, [Heading(row_heading), *headings, Heading("Status")], rows, notes, list(sources))


def _runs(numbers: list[int]) -> str:
    """1, 2, 3 and 5 as `1–3,5`."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)


def _is_stated(figure: Figure) -> bool:
    return figure.status is not Status.UNKNOWN and figure.text != NOT_APPLICABLE


def _is_number(figure: Figure) -> bool:
    return figure.value is not None and not figure.text


def _text(figure: Figure, column: Column) -> str:
    if not _is_number(figure):
        return figure.text or "?"
    if not column.unit:
        return f"{figure} {figure.direction}".strip()
    return printed_number(figure) + (f" ({printed_number(figure, times=2)})" if column.show_sum else "")


def _units(column: Column) -> str:
    return " ".join(filter(None, [column.unit, column.direction, "(sum)" if column.show_sum else ""]))


def _letters(index: int) -> str:
    return ascii_lowercase[index % 26] * (index // 26 + 1)


def as_html(printout: Printout, *, show_ids: bool) -> str:
    head = "".join(_html_heading(heading) for heading in printout.headings)
    body = "".join(
        '<tr style="background:transparent">'
        + _html_row_name(row if show_ids else "", cells[0])
        + "".join(map(_html_cell, cells[1:], printout.headings[1:]))
        + "</tr>"
        for row, cells in printout.rows.items()
    )
    caption = f'<div style="{_SMALL}">{_escape(printout.caption)}</div>' if printout.caption else ""
    notes = "".join(f"<div><sup>{mark}</sup> {_escape(note)}</div>" for mark, note in printout.notes.items())
    sources = "".join(f"<div>[{number}] {_escape(name)}</div>" for number, name in enumerate(printout.sources, 1))
    if sources:
        sources = f'<details style="margin:.2em 0"><summary style="cursor:pointer">Sources</summary>{sources}</details>'
    # The two classes keep MathJax away from dollar signs in a user's text.
    return (
        '<div class="coursekit-table tex2jax_ignore mathjax_ignore" style="max-width:100%;min-width:0;margin:.3em 0">'
        f'<div style="font-weight:bold">{_escape(printout.title)}</div>{caption}'
        f'<div style="overflow-x:auto" tabindex="0" role="region" aria-label="{_escape(printout.title)}">'
        '<table style="border-collapse:collapse;table-layout:auto;width:auto;margin:.4em 0;font-size:.9em;'
        'color:inherit;background:transparent;font-variant-numeric:tabular-nums">'
        f'<thead><tr style="background:rgba(128,128,128,.12)">{head}</tr></thead><tbody>{body}</tbody></table></div>'
        f'<div style="{_SMALL};overflow-wrap:anywhere">{notes}{sources}</div></div>'
    )


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _html_heading(heading: Heading) -> str:
    lines = filter(None, heading.units.split(" ", 1))
    units = "".join(f'<div style="{_SMALL};white-space:nowrap">{_escape(line)}</div>' for line in lines)
    style = f"{_CELL};vertical-align:bottom;line-height:1.25;text-align:{'right' if heading.numeric else 'left'}"
    return f'<th scope="col" style="{style}">{_escape(heading.title)}{units}</th>'


def _html_row_name(row_id: str, cell: PrintedCell) -> str:
    below = f'<div style="{_SMALL};font-family:monospace">{_escape(row_id)}</div>' if row_id else ""
    wrapping = "white-space:nowrap" if len(cell.text) <= _LONGEST_UNWRAPPED_NAME else "min-width:9em"
    return f'<th scope="row" style="{_CELL};text-align:left;{wrapping}">{_escape(cell.text)}{below}</th>'


def _html_cell(cell: PrintedCell, heading: Heading) -> str:
    # A mark takes no width, so that the digits of a column stay in line.
    mark = f'<sup style="display:inline-block;width:0;white-space:nowrap">&#8202;{cell.mark}</sup>' if cell.mark else ""
    style = f"{_CELL};text-align:{'right' if heading.numeric else 'left'};{_wrapping(cell)}"
    return f'<td style="{style}">{_escape(cell.text)}{mark}</td>'


def _wrapping(cell: PrintedCell) -> str:
    return "white-space:nowrap" if len(cell.text) <= _LONGEST_UNWRAPPED else "min-width:8em"


def as_text(printout: Printout, width: int) -> str:
    """Rows are named by id, which is what a reader types. Columns that do not fit go into a further part."""
    headings = [Heading("id"), *printout.headings]
    rows = [
        [row, *(printable(cell.text) + (f" ({cell.mark})" if cell.mark else "") for cell in cells)]
        for row, cells in printout.rows.items()
    ]
    widths = [_width(heading, texts) for heading, texts in zip(headings, zip(*rows, strict=True), strict=True)]
    # Ids and statuses are never wrapped, and names are left out when that saves splitting the table.
    for index in (0, -1):
        widths[index] = max(len(headings[index].title), *(len(row[index]) for row in rows))
    excess = sum(widths) + len(_GAP) * (len(widths) - 1) - width
    parts = [[0]]
    for index in range(2 if 0 < excess <= widths[1] + len(_GAP) else 1, len(headings)):
        if len(parts[-1]) > 1 and sum(widths[kept] + len(_GAP) for kept in parts[-1]) + widths[index] > width:
            parts.append([0])
        parts[-1].append(index)

    def lines(part: list[int], wrapped: list[list[str]]) -> list[str]:
        return [
            _GAP.join(
                (str.rjust if headings[index].numeric else str.ljust)(text, widths[index])
                for index, text in zip(part, texts, strict=True)
            ).rstrip()
            for texts in zip_longest(*wrapped, fillvalue="")
        ]

    blocks = [_wrap(printout.title, width) + _wrap(printout.caption, width)]
    for part in parts:
        block = lines(part, [_wrap(headings[i].title, widths[i]) + _wrap_units(headings[i], widths[i]) for i in part])
        block += lines(part, [["-" * widths[index]] for index in part])
        for row in rows:
            block += lines(part, [_wrap(row[index], widths[index]) for index in part])
        blocks.append(block)
    notes = [f"({mark}) {note}" for mark, note in printout.notes.items()]
    sources = [f"[{number}] {name}" for number, name in enumerate(printout.sources, 1)]
    blocks += [[line for text in texts for line in _wrap(text, width, indent="    ")] for texts in (notes, sources)]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _width(heading: Heading, texts: tuple[str, ...]) -> int:
    words = [*heading.title.split(), *heading.units.split()]
    return max(min(max(map(len, texts)), _LONGEST_UNWRAPPED), min(len(heading.units), len(ONE_WAY)), *map(len, words))


def _wrap_units(heading: Heading, width: int) -> list[str]:
    unit, _, direction = heading.units.partition(" ")
    return _wrap(unit, width) + _wrap(direction, width)


def _wrap(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)
