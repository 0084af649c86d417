"""What each part costs and draws: the user's figures, and illustrative ones to stand in for the rest."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real

from coursekit.design import amounts
from coursekit.errors import InputError, choose
from coursekit.spreadsheets import Row, Sheet, column_name, parse_table
from coursekit.textfiles import FilePath, display_name, printable, read_text
from coursekit.units import GB

VERSION = 1
MAX_FILE_SIZE = 1_000_000
ILLUSTRATIVE_RATE = 400 * GB / 8
# Round numbers for teaching, which are nobody's quotation. Apart from the GPU's, they are for ILLUSTRATIVE_RATE of
# link (for a switch, of ports), and are scaled in proportion to the rate.
ILLUSTRATIVE_PRICES = {
    "gpu": 30_000,  # with its share of the server
    "nic": 1_000,
    "switch": 500,
    "passive-copper": 100,
    "active-copper": 300,
    "multimode-fibre": 50,
    "single-mode-fibre": 100,
    "multimode-transceiver": 500,
    "single-mode-transceiver": 800,
    "co-packaged-port": 400,
}
ILLUSTRATIVE_WATTS = {"gpu": 1_250, "nic": 25, "switch": 12, "active-copper": 3}

_LARGEST = 1e12
_LIKE_DOLLARS = ("", "USD", "EUR", "GBP", "CHF")
_QUANTITIES = {"quantity", "qty", "count", "units"}
_UNIT_COLUMNS = ("currency", "unit", "uom", "per", "price_unit", "scale")
_LEAST_WATTS = 20  # of a GPU or a switch; a figure below this, with no unit, may be in kilowatts


@dataclass(frozen=True)
class Prices:
    """Your own figures for one of each item, as in `Prices({"switch": 25_000}, watts={"switch": 900})`."""

    each: Mapping[str, float] = field(default_factory=dict)
    watts: Mapping[str, float] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)  # such as the supplier; they go into the CSV
    currency: str = field(default="", compare=False)  # as a price list names it

    def __post_init__(self) -> None:
        vars(self).update(
            each={_item(name): _amount(value, f"the price of {name}") for name, value in self.each.items()},
            watts={_item(name): _amount(value, f"the watts of {name}") for name, value in self.watts.items()},
            notes={_item(name): str(note) for name, note in self.notes.items()},
        )

    def __or__(self, later: "Prices") -> "Prices":
        each, watts, notes = {**self.each, **later.each}, {**self.watts, **later.watts}, {**self.notes, **later.notes}
        return Prices(each, watts, notes, amounts.one_currency(later.currency, self.currency))

    def check_covers(self, items: Iterable[str]) -> None:
        """An illustrative price can stand beside the user's only where their currency is worth about a dollar."""
        if self.currency not in _LIKE_DOLLARS and (missing := [item for item in items if item not in self.each]):
            raise InputError(
                f"your prices are in {self.currency}, and the illustrative ones in dollars cannot be added to them. "
                f"Give a price for {', '.join(missing)} too."
            )


def read_prices(path: FilePath) -> Prices:
    """A table with the columns `item` and `price`, and perhaps `watts` and `note`. An exported bill is one."""
    text = read_text(path, limit=MAX_FILE_SIZE)
    table = parse_table(display_name(path), text, ("item",))
    above = re.split(r'[,;\t|"\n]', "\n".join(text.split("\n")[: table.rows[0].line - 1]))
    # A column's name has lost the signs of its heading.
    headings = {column_name(cell): cell.strip().replace("_", " ") for cell in above}
    columns = {kind: found for kind in amounts.NAMES if (found := _column(table, kind, headings))}
    if "item" not in table.columns or not columns:
        raise InputError(f"{table.file}: a price list needs an item column, and a price or a watts column.")
    rows = [row for row in table.rows if not re.match(r"(grand |sub-?)?total", row.text("item", ""), re.IGNORECASE)]
    marks = _decimal_marks(rows, {kind: column for kind, (column, _) in columns.items()})
    figures: dict[str, dict[str, float]] = {"price": {}, "watts": {}}
    notes, currency = {}, ""
    for row in rows:
        given = {kind: found for kind, found in columns.items() if _filled(row, found[0])}
        if not given and not _filled(row, "item"):
            continue
        if (version := row.whole("version", VERSION)) != VERSION:
            raise row.error(f"this is a price list of version {version}, and this coursekit reads version {VERSION}.")
        column = ""
        try:
            item = _item(row.text("item"))
            for kind, (column, unit) in given.items():
                stated = _row_unit(row) | unit if kind == "price" else unit
                amount, named = amounts.amount(cell := row.cells[column], kind, stated, marks[kind])
                currency = amounts.one_currency(named, currency)
                is_bare = kind == "watts" and not (unit.scale or cell[-1].isalpha())
                if is_bare and item in ("gpu", "switch") and 0 < amount < _LEAST_WATTS:
                    raise InputError(
                        f"{cell} could be watts or kilowatts. Put the unit in the heading, as in Power (kW)."
                    )
                if figures[kind].setdefault(item, _amount(amount, "it")) != amount:
                    raise InputError(f"{item} is listed twice, with different figures.")
        except InputError as error:
            raise row.located(InputError(f"{column}: {error}") if column else error) from None
        if note := row.text("note", "") or row.text("notes", ""):
            notes[item] = note
    return Prices(figures["price"], figures["watts"], notes, currency)


def _column(table: Sheet, kind: str, headings: dict[str, str]) -> tuple[str, amounts.Unit] | None:
    """The one column that gives the figure for a single item, and the unit in its heading or in a title."""

    def has(column: str, words: str) -> bool:
        return bool(re.search(rf"\b(?:{words})\b", column.replace("_", " ")))

    def refusal(column: str, cause: str) -> InputError:
        return InputError(printable(f"{table.file}: the column {headings.get(column, column)[:60]!r} {cause}"))

    figures = {
        column: [row.cells[column] for row in table.rows if re.search(r"\d", row.cells[column])]
        for column in table.columns
    }
    named = [
        column
        for column in table.columns
        if has(column, amounts.NAMES[kind]) and column not in _UNIT_COLUMNS
        if not has(column, "source|notes?|date|valid|currency|connector|supply|cord")
    ]
    counted = bool(_QUANTITIES & set(table.columns))
    totals = "total|subtotal|extended|line|sum" + "|costs?|power" * counted
    single = [column for column in named if has(column, amounts.EACH)] or [
        each for each in named if not has(each, totals)
    ]
    single = [column for column in single if figures[column]] or single[:1]
    if len(single) > 1:
        raise refusal(single[0], f"and {headings.get(single[1], single[1])[:60]!r} both give the {kind}. Keep one.")
    if not single:
        for column in (each for each in table.columns if each not in {*_QUANTITIES, "version"}):
            written = [parts[1] for cell in figures[column] if (parts := amounts.split(cell, kind))]
            nameless_prices = kind == "price" and not has(column, amounts.NAMES["watts"])
            if written and (column in named or nameless_prices or any(unit.scale for unit in written)):
                raise refusal(
                    column, f"may give the {kind}. If it is for one item, call it unit_{kind}; if not, remove it."
                )
        return None
    if (unit := amounts.unit_of(headings.get(single[0], single[0].replace("_", " ")), kind)) is None:
        example = "Price (k$)" if kind == "price" else "Power (kW)"
        raise refusal(single[0], f"has a unit that is not understood. Give the figure for one item, as in {example}.")
    for title in (cell for name, cell in headings.items() if name not in table.columns and kind == "price"):
        if (said := re.search(r"\bin\s+(.+)|\((.+)\)", title)) and (wider := amounts.unit_of(said[1] or said[2], kind)):
            unit |= wider
    return single[0], unit


def _row_unit(row: Row) -> amounts.Unit:
    """What a row's other cells say of its price."""
    unit = amounts.Unit()
    for column, cell in row.cells.items():
        if re.search("discount|rebate|markup", column) and re.search("[1-9]", cell):
            raise InputError(f"the {column} column may change it. Give the price that you pay, and remove that column.")
        if column in _UNIT_COLUMNS and _filled(row, column):
            if (stated := amounts.unit_of(cell, "price")) is None:
                raise InputError(f"the {column} column says {cell[:40]!r}, and a price must be for one item.")
            unit |= stated
    return unit


def _decimal_marks(rows: list[Row], columns: dict[str, str]) -> dict[str, str]:
    """Each column's, where its own figures show it. Commas between cells do not show it for prices."""
    shown = {}
    for kind, column in columns.items():
        numbers = [parts[0] for row in rows if (parts := amounts.split(row.cells[column], kind))]
        shown[kind] = {next(iter(found)) for found in map(amounts.readings, numbers) if len(found) == 1}
    usual = rows[0].decimal_mark if rows else ""
    if rows and "version" in rows[0].cells:  # an exported bill, in which 3.125 is no thousand
        shown = {kind: marks or {usual} for kind, marks in shown.items()}
    if shown.get("watts") == set():
        grouped_by_points = any(re.search(r"\d\.\d{3}\b", row.cells[columns.get("price", "item")]) for row in rows)
        shown["watts"] = shown.get("price") or {"" if grouped_by_points else usual}
    return {kind: marks.copy().pop() if len(marks) == 1 else "" for kind, marks in shown.items()}


def _filled(row: Row, column: str) -> bool:
    # Row.text refuses a currency sign that a code page has made unreadable.
    return bool(re.search(r"\d", row.cells[column]) or row.text(column, ""))


def _item(name: str) -> str:
    return choose("item", str(name).lower().replace("fiber", "fibre"), ILLUSTRATIVE_PRICES)


def _amount(value: object, what: str) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= _LARGEST:
        raise InputError(f"{what} must be a number from 0 to {_LARGEST:g}, not {value!r}.")
    return float(value)
