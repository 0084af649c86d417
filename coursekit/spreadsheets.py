"""Tables of cases, read as spreadsheets save them and written back as plain CSV."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from typing import TypeVar

from coursekit.errors import InputError
from coursekit.textfiles import UNREADABLE, FilePath, display_name, printable, read_text

__all__: list[str] = []

MAX_FILE_SIZE = 50_000_000
MAX_ROWS = 200_000
MAX_COLUMNS = 200
MAX_TITLE_ROWS = 30

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_NOT_GIVEN = ("", "-", "na", "n/a", "#n/a", "nan", "null")
# Excel's plain CSV is in a code page that it does not name. Its currency formats, £25 and 25 €, need none.
_CURRENCY_SIGN = re.compile(rf"^{UNREADABLE} ?(?=\d)|(?<=\d) {UNREADABLE}$")
_LOST_LETTER = re.compile(rf"[^\W\d]{UNREADABLE}|{UNREADABLE}[^\W\d]|{UNREADABLE}{UNREADABLE}")
_NOT_UTF8 = 'has characters that are not UTF-8. Save the file as "CSV UTF-8"'
_Default = TypeVar("_Default")


class _Required(Enum):
    VALUE = 0


@dataclass(frozen=True, eq=False)
class Row:
    """One line of a table. A cell that is empty, or in a column that the table lacks, takes the default."""

    file: str
    line: int
    cells: Mapping[str, str]
    decimal_mark: str = "."  # empty where the file does not show which it uses

    def error(self, message: str) -> InputError:
        return InputError(f"{self.file}: line {self.line}: {printable(message)}")

    def located(self, error: InputError) -> InputError:
        """An error met while using this row, with the file and line in front unless it has them already."""
        return error if str(error).startswith(f"{self.file}: line") else self.error(str(error))

    def text(self, column: str, default: _Default | _Required = _Required.VALUE) -> str | _Default:
        return self.as_typed(column) if self._has(column) else self._missing(column, default)

    def as_typed(self, column: str) -> str:
        """For a cell such as a name, where Na and Null are no gaps."""
        if UNREADABLE in (cell := self.cells[column]):
            raise self.error(f"{column}: {cell[:40]!r} {_NOT_UTF8}.")
        return cell

    def number(self, column: str, default: _Default | _Required = _Required.VALUE) -> float | _Default:
        return self._number(column, whole=False) if self._has(column) else self._missing(column, default)

    def whole(self, column: str, default: _Default | _Required = _Required.VALUE) -> int | _Default:
        if not self._has(column):
            return self._missing(column, default)
        if not (number := self._number(column, whole=True)).is_integer():
            raise self.error(f"{column} must be a whole number, not {self.cells[column][:40]!r}.")
        return int(number)

    def _has(self, column: str) -> bool:
        return self.cells.get(column, "").lower() not in _NOT_GIVEN

    def _missing(self, column: str, default: _Default | _Required) -> _Default:
        if isinstance(default, _Required):
            raise self.error(f"{column} is empty." if column in self.cells else f"the table has no {column} column.")
        return default

    def _number(self, column: str, *, whole: bool) -> float:
        cell = _CURRENCY_SIGN.sub("", self.cells[column])
        readings = {mark: value for mark in ".," if (value := _read_number(cell, mark)) is not None}
        if not readings:
            raise self.error(f"{column} must be a number, not {self.text(column)[:40]!r}.")
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        # Such as 1,024, which is either a thousand or one.
        if self.decimal_mark:
            return readings[self.decimal_mark]
        if whole and not min(readings.values(), key=abs).is_integer():
            return max(readings.values(), key=abs)
        raise self.error(
            f"{column}: {cell} could be {readings['.']:g} or {readings[',']:g}. Write it without grouping."
        )


@dataclass(frozen=True, eq=False)
class Sheet:
    """`columns` are the headings in lower_snake_case."""

    file: str
    columns: tuple[str, ...]
    rows: tuple[Row, ...] = field(repr=False)

    def to_csv(self, added: Mapping[str, Sequence[object]]) -> str:
        """The table with commas and decimal points, and with columns added, or replaced if it has them."""
        output = io.StringIO()
        writer = csv.writer(output, lineterminator="\n")
        kept = [column for column in self.columns if column not in added]
        writer.writerow([*kept, *added])
        for row, *extra in zip(self.rows, *added.values(), strict=True):
            writer.writerow([*(_cell_to_write(row, column) for column in kept), *extra])
        return output.getvalue()


def read_table(path: FilePath, *, expected: Collection[str] = ("system",), limit: int = MAX_FILE_SIZE) -> Sheet:
    """A CSV or TSV file; `-` is standard input. Its header is the first row that names any `expected` column."""
    return parse_table(display_name(path), read_text(path, limit=limit), expected)


def parse_table(file: str, text: str, expected: Collection[str], *, only: Collection[str] = ()) -> Sheet:
    """If the table has any of the columns in `only`, the rest are passed over, whatever is wrong with them."""
    delimiter, header_line = _find_header(file, text, expected)
    records = ((line, cells) for line, cells in _records(file, text, delimiter) if line >= header_line)
    headings = next(records)[1]
    names = [column_name(heading) for heading in headings]
    wanted = {index: name for index, name in enumerate(names) if name in only} or dict(enumerate(names))
    if len(wanted) > MAX_COLUMNS:
        raise InputError(f"{file}: line {header_line}: more than the limit of {MAX_COLUMNS} columns.")
    if unreadable := [headings[index] for index in wanted if _LOST_LETTER.search(headings[index])]:
        raise InputError(f"{file}: line {header_line}: the heading {unreadable[0][:40]!r} {_NOT_UTF8}.")
    if twice := [name for name in wanted.values() if name and names.count(name) > 1]:
        raise InputError(f"{file}: line {header_line}: there are two {twice[0]} columns.")
    body = list(islice((record for record in records if not _repeats_header(record[1], names)), MAX_ROWS + 1))
    if not 0 < len(body) <= MAX_ROWS:
        cause = f"more than the limit of {MAX_ROWS:,} rows" if body else "there are no rows below the header"
        raise InputError(f"{file}: {cause}.")
    for line, cells in body:
        if any(cells[len(names) :]):
            advice = f"Put quotes round a cell that holds {delimiter!r}."
            raise InputError(f"{file}: line {line}: {len(cells)} cells under {len(names)} headings. {advice}")
    used = {index for _, cells in body for index, cell in enumerate(cells) if cell}
    columns = {index: name or f"column_{index + 1}" for index, name in wanted.items() if name or index in used}
    mark = _decimal_mark(body, delimiter)
    rows = (
        Row(file, line, {name: cells[index] if index < len(cells) else "" for index, name in columns.items()}, mark)
        for line, cells in body
    )
    return Sheet(file, tuple(columns.values()), tuple(rows))


def column_name(heading: str) -> str:
    """`Size (bytes)` gives `size_bytes`, and `Time [µs]` gives `time_us`."""
    return re.sub(r"[\W_]+", "_", heading.casefold().replace("μ", "u")).strip("_")


def _records(file: str, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, a # comment or a Markdown fence, with the line on which it starts."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t"), 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if any(cells) and not (cells[0].startswith(("#", "```")) and not any(cells[1:])):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(f"{file}: line {line}: a cell is too long. Is a closing quote missing?") from None


def _find_header(file: str, text: str, expected: Collection[str]) -> tuple[str, int]:
    """The delimiter and line of the widest early row that names an expected column, or else of the widest."""
    start = text[:100_000]
    best = (False, 1, 0, "")
    for delimiter in _DELIMITERS:
        for line, cells in islice(_records(file, start, delimiter), MAX_TITLE_ROWS + 1):
            names = [column_name(cell) for cell in cells if cell and not _NUMBER.fullmatch(cell)]
            if len(names) > 1 or any(name in expected for name in names):
                best = max(best, (any(name in expected for name in names), len(names), -line, delimiter))
    if not best[3]:
        raise InputError(f"{file}: this is not a table. It needs a row of column names, separated by commas or tabs.")
    return best[3], -best[2]


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    return len(cells) == len(names) and all(column_name(cell) == name for cell, name in zip(cells, names, strict=True))


def _decimal_mark(body: list[tuple[int, list[str]]], delimiter: str) -> str:
    if delimiter == ",":
        return "."
    cells = {cell for _, row in body for cell in row if "," in cell or "." in cell}
    marks = {
        mark
        for mark, other in (".,", ",.")
        if any(_read_number(cell, mark) is not None and _read_number(cell, other) is None for cell in cells)
    }
    return marks.pop() if len(marks) == 1 else ""


def _read_number(cell: str, decimal_mark: str) -> float | None:
    cell = cell.removeprefix("'").replace("−", "-")
    if not _NUMBER.fullmatch(cell) or decimal_mark == ",":
        grouping = "," if decimal_mark == "." else "."
        if grouped := re.match(rf"[+-]?[1-9]\d{{0,2}}(?:[{grouping}'’_ \xa0\u202f]\d{{3}})+(?!\d)", cell):
            cell = re.sub(r"[^\d+-]", "", grouped[0]) + cell[grouped.end() :]
        if grouping in cell:
            return None
        cell = cell.replace(",", ".")
    return value if _NUMBER.fullmatch(cell) and math.isfinite(value := float(cell)) else None


def _cell_to_write(row: Row, column: str) -> str:
    cell = row.as_typed(column)
    if row.decimal_mark == "," and (value := _read_number(cell, ",")) is not None and not cell.isdigit():
        return f"{value:.15g}"
    return inert(cell)


def inert(cell: str) -> str:
    """Text that a spreadsheet will show, and not run as a formula."""
    if len(cell) > 1 and cell[0] in "=+-@" and not _NUMBER.fullmatch(cell):
        cell = f"'{cell}"
    return "\n".join(map(printable, cell.split("\n")))
