"""The rows of a table: how one is put together from the pieces in which it is printed, and what they show.

Before mid-2025 a log did not name its collective, and people paste a table without its list of ranks. The columns
usually tell both.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, repeat
from operator import attrgetter
from typing import Any, NamedTuple

from coursekit.collectives.costs import canonical_name
from coursekit.errors import InputError
from coursekit.readers.lines import without_launcher_tags
from coursekit.units import GB


class Timing(NamedTuple):
    """Half of a row, in seconds and bytes per second."""

    time: float
    algbw: float
    busbw: float
    wrong: float | None  # elements with the wrong value; None where nothing was checked
    rounding: float = 0.0  # the most by which printing can have moved either bandwidth
    time_rounding: float = 0.0


class NcclRow(NamedTuple):
    line: int
    size: int
    elements: int | None
    dtype: str
    op: str | None  # None where the cell is blank or the column absent; so too for root
    root: int | None
    out_of_place: Timing | None
    in_place: Timing | None

    @property
    def timing(self) -> Timing:
        """Out of place, unless only in place was timed."""
        timing = self.out_of_place or self.in_place
        assert timing is not None
        return timing


class PackedRows(Sequence[NcclRow]):
    """Lines that match `CLEAN_ROW`. A large log has very many, and as text they need an eighth of the room."""

    __slots__ = ("_cells", "_count", "_line")

    def __init__(self, first_line: int, lines: list[str]) -> None:
        self._line, self._count, self._cells = first_line, len(lines), " ".join(" ".join(lines).split())

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return _unpacked(self._line, self._cells)[index]

    def __iter__(self) -> Iterator[NcclRow]:
        return iter(_unpacked(self._line, self._cells))


@lru_cache(maxsize=2)  # a run is looked at several times in a row
def _unpacked(first_line: int, text: str) -> list[NcclRow]:
    cells = text.split()
    size, elements, dtype, op, root, *halves = (cells[column::13] for column in range(13))
    columns = count(first_line), map(int, size), map(int, elements), dtype, op, map(int, root)
    rows = zip(*columns, _clean_timings(*halves[:4]), _clean_timings(*halves[4:]), strict=False)
    return list(map(tuple.__new__, repeat(NcclRow), rows))  # in half the time of NcclRow(...)


def _clean_timings(*columns: list[str]) -> Iterator[Timing]:
    timings = [
        (
            float(time) * 1e-6,
            float(algbw) * GB,
            float(busbw) * GB,
            0.0 if wrong == "0" else None,
            _RATE_ROUNDING,
            _TIME_ROUNDING[len(time.partition(".")[2])],
        )
        for time, algbw, busbw, wrong in zip(*columns, strict=True)
    ]
    return map(tuple.__new__, repeat(Timing), timings)


@dataclass(frozen=True)
class Columns:
    """What a table's header says. Where it has none, the cells must tell."""

    has_root: bool | None = None
    has_op: bool | None = None
    half_width: int | None = None  # 4, or 8 with per-iteration statistics
    halves: int = 2
    in_place_only: bool = False
    milliseconds: bool | None = None
    cpu_time: bool = False


_TYPE = (
    r"(?:nccl)?(?:u?int(?:8|16|32|64)?|b?float(?:16|32|64)?|half|double|char|(?:f|fp|bf)(?:8|16|32|64)(?:_?e\dm\d)?)"
)
_SIZE_AND_COUNT = r"(?<![\w.,])(\d{1,19})[ \t]+(\d{1,19})[ \t]+"
# No boundary follows the type or the op, because another process's output can follow any piece without a space.
ROW_START = re.compile(rf"{_SIZE_AND_COUNT}({_TYPE})", re.ASCII | re.IGNORECASE)
# A type that is newer than this reader.
ANY_ROW_START = re.compile(rf"{_SIZE_AND_COUNT}([a-z]\w{{1,15}})(?=[ \t]+(?:[a-z]+[ \t]+)?-?\d+[ \t]+\d)", re.ASCII)
_OP = re.compile(r"[ \t]+(sum|prod|min|max|avg|mulsum|none|n/a)", re.IGNORECASE)
_CELL = re.compile(r"(-?\d{1,20}(?:\.\d{1,20})?(?:e[+-]\d\d)?|n/a|-?nan|-?inf)\*?", re.ASCII | re.IGNORECASE)
# Stricter, because the host name that follows may start with a digit.
_GLUED_CELL = re.compile(r"-1|N/A|\d(?:\.\d{1,9})?e[+-]\d\d|\d{1,9}\.\d\d|0|\d{1,9}(?=[A-Za-z#])", re.ASCII)
_MOST_CELLS = 17
# A row exactly as today's nccl-tests prints it, with no wrong value.
CLEAN_COLUMNS = Columns(has_root=True, has_op=True, half_width=4, milliseconds=False)
_CLEAN_HALF = r" +\d{1,9}(?:\.\d\d?)? +\d{1,9}\.\d\d +\d{1,9}\.\d\d +(?:0|N/A)"
_CLEAN_START = r" *\d{1,19} +\d{1,19} +(?:float|half|double|bfloat16|int8) +(?:sum|none) +(?:-1|\d{1,7})"
CLEAN_ROW = re.compile(rf"{_CLEAN_START}{_CLEAN_HALF}{_CLEAN_HALF} *", re.ASCII)
_RATE_ROUNDING = 0.005 * GB
_TIME_ROUNDING = [0.5 * 10.0**-decimals * 1e-6 for decimals in range(3)]


@dataclass
class RowInPieces:
    """nccl-tests writes the leading columns, then each half, so other output can come between the three."""

    line: int
    text: str
    prefix_words: int  # what a launcher put before it, and will put before its other pieces
    size: int
    elements: int
    dtype: str
    op: str | None
    columns: Columns
    cells: list[str] = field(default_factory=list)

    @classmethod
    def start(cls, line: int, found: re.Match[str], rest: str, prefix: str, columns: Columns) -> "RowInPieces":
        rest = without_launcher_tags(rest)
        op = _OP.match(rest)
        words = len(without_launcher_tags(prefix).split())
        name = op[1].lower().replace("n/a", "none") if op else None
        row = cls(line, found[0] + rest, words, int(found[1]), int(found[2]), found[3].lower(), name, columns)
        rest = rest[op.end() :] if op else rest
        if rest[:1].isspace():
            row.cells = row._cells_in(rest.split())
        return row

    def resume(self, line: str) -> bool:
        """Take the cells with which `line` starts, if it is more of this row."""
        words = without_launcher_tags(line).split()
        for skipped in dict.fromkeys([self.prefix_words, 0]):
            cells = self._cells_in(words[skipped:])
            total = len(self.cells) + len(cells)
            wanted = self._wanted(self.cells + cells)
            if cells and (total == wanted or (len(cells) >= 3 and total < wanted)):
                self.cells += cells
                return True
        return False

    @property
    def complete(self) -> bool:
        return len(self.cells) >= self._wanted(self.cells)

    def finish(self) -> NcclRow | None:
        """The row, if at least its first half arrived whole."""
        has_root = self._has_root(self.cells)
        cells, width = self.cells[has_root:], self._width(self.cells)
        if has_root and not (self.cells and re.fullmatch(r"-?\d+", self.cells[0])):
            return None
        # A header can be trimmed to three columns a half. Otherwise the fourth shows that the third is not cut off.
        needed = min(width, 4)
        halves = [cells[start : start + needed] for start in (0, width)[: self.columns.halves]]
        first, second, *_ = [*(self._timing(half) if len(half) == needed else None for half in halves), None]
        if first is None:
            return None
        out_of_place, in_place = (None, first) if self.columns.in_place_only else (first, second)
        root = int(self.cells[0]) if has_root else None
        return NcclRow(self.line, self.size, self.elements, self.dtype, self.op, root, out_of_place, in_place)

    def _cells_in(self, words: list[str]) -> list[str]:
        cells: list[str] = []
        for word in words[:_MOST_CELLS]:
            if cell := _CELL.fullmatch(word):
                cells.append(cell[1])
                continue
            if (cells or not self.cells) and (glued := _GLUED_CELL.match(word)):
                so_far = [*self.cells, *cells, glued[0]]
                if (len(so_far) - self._has_root(so_far)) % 4 == 0:
                    cells.append(glued[0])
            break
        return cells

    def _has_root(self, cells: list[str]) -> bool:
        if not cells or not cells[0].lstrip("-").isdigit():
            return False
        if cells[0] == "-1" or self.columns.has_root is not None:
            return cells[0] == "-1" or bool(self.columns.has_root)
        # A long time is also printed as a whole number, but each half has a multiple of four cells.
        return len(cells) % 4 == 1

    def _width(self, cells: list[str]) -> int:
        return self.columns.half_width or (8 if len(cells) >= 16 else 4)

    def _wanted(self, cells: list[str]) -> int:
        return self._has_root(cells) + self._width(cells) * self.columns.halves

    def _timing(self, cells: list[str]) -> Timing | None:
        try:
            time, algbw, busbw = map(float, cells[:3])
        except ValueError:
            return None
        if not (0 <= time < math.inf) or algbw < 0 or busbw < 0:
            return None
        milliseconds = self.columns.milliseconds
        if milliseconds is None:
            # Only the oldest layout has three decimals; its bandwidth confirms the unit where it is not 0.00.
            milliseconds = bool(re.search(r"\.\d{3}$", cells[0])) and algbw * time * 1e3 <= self.size / 30
        unit = 1e-3 if milliseconds else 1e-6
        rounding = max(_rounding(cells[1]), _rounding(cells[2])) * GB
        wrong = wrong_elements(cells[3]) if len(cells) > 3 else None
        return Timing(time * unit, algbw * GB, busbw * GB, wrong, rounding, _rounding(cells[0]) * unit)


def wrong_elements(cell: str) -> float | None:
    """Older builds print the largest error in this column, as in `5e-07`, and leave the verdict to the footer."""
    if cell.lower() == "n/a":
        return None
    value = float(cell)
    return value if 1 <= value < math.inf and not cell.lower().endswith("e+00") else 0.0


def _rounding(cell: str) -> float:
    digits, _, exponent = cell.lower().partition("e")
    return 0.5 * 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))


# Which collective a table timed, and on how many ranks, from its own columns:
#   busbw above algbw                 all-reduce; the ratio 2(n-1)/n gives n, until neighbouring counts round alike
#   size = n x count x element size   all-gather, reduce-scatter, all-to-all, gather or scatter, on n ranks
#   redop and root                    whether it reduces, and whether it has a root
#   N/A in place only                 all-to-all or send/receive
# What these and the command line leave open stays None, and the sweep keeps the log's own ratio of busbw to algbw.


_SHARED_OUT = {"all_gather", "reduce_scatter", "alltoall", "gather", "scatter"}
_WHOLE_BUFFER = {"all_reduce", "broadcast", "reduce", "sendrecv"}
_NAMED_WIDTHS = {"half": 2, "float": 4, "int": 4, "uint": 4, "double": 8, "char": 1, "bfloat": 2}
# The least and the most that a number can be, given how it was rounded.
_Range = tuple[float, float]


class Inferred(NamedTuple):
    collective: str | None
    ranks: int | None
    bus_factor: float | None  # the log's own busbw over size / time


@lru_cache(maxsize=64)
def collective_named(program: str | None) -> str | None:
    """None for no name, and for a test such as hypercube that is none of the package's collectives."""
    try:
        return canonical_name(program) if program else None
    except InputError:
        return None


def infer(
    rows: Sequence[NcclRow], columns: Columns, *, program: str | None, hint: str | None, ranks: int | None
) -> Inferred:
    """`program` is the name that the run printed, `hint` one seen on a command line, and `ranks` those it listed."""
    largest = max(rows, key=attrgetter("size"))
    shares, (ratio, bounds) = _shares(largest), _bandwidth_ratio(rows)
    if program:
        collective = collective_named(program)
    else:
        possible = _possible(rows, largest, columns, shares, bounds, ranks)
        hinted = collective_named(hint)
        collective = hinted if hinted in possible else possible.pop() if len(possible) == 1 else None

    if shares and shares > 1:
        ranks = shares
        # Hypercube, and builds before 2021, put (n-1)/n into algbw and print the same number as busbw.
        if ratio is not None and bounds[0] <= 1 <= bounds[1]:
            ratio = (shares - 1) / shares
    elif bounds[1] < 0.5:
        ranks = 1
    elif collective == "all_reduce":
        ranks = _ranks_from_factor((bounds[0] / 2, bounds[1] / 2), ranks)
    elif bounds[1] < 1:
        ranks = _ranks_from_factor(bounds, ranks)
    return Inferred(collective, ranks, ratio)


def _shares(row: NcclRow) -> int | None:
    """size / (count x element size): the rank count where count is one rank's share, and 1 where it is all."""
    dtype = row.dtype.removeprefix("nccl")
    bits = re.search(r"8|16|32|64", dtype)
    width = int(bits[0]) // 8 if bits else _NAMED_WIDTHS.get(dtype)
    if not (width and row.elements and row.size):
        return None
    shares, left_over = divmod(row.size, row.elements * width)
    return None if left_over else shares


def _bandwidth_ratio(rows: Sequence[NcclRow]) -> tuple[float | None, _Range]:
    """busbw / algbw, and its bounds. Every row narrows them; if rows disagree, the most precise one decides."""
    ratio, narrowest, low, high = None, (0.0, math.inf), -math.inf, math.inf
    for half in [half for row in rows for half in (row.out_of_place, row.in_place) if half]:
        _, algbw, busbw, _, rounding, _ = half
        if rounding < algbw < math.inf and busbw < math.inf:
            least, most = (busbw - rounding) / (algbw + rounding) - 1e-9, (busbw + rounding) / (algbw - rounding) + 1e-9
            if ratio is None or most - least < narrowest[1] - narrowest[0]:
                ratio, narrowest = busbw / algbw, (least, most)
            low, high = least if least > low else low, most if most < high else high
    return ratio, (low, high) if ratio is not None and low <= high else narrowest


def _possible(
    rows: Sequence[NcclRow], largest: NcclRow, columns: Columns, shares: int | None, ratio: _Range, ranks: int | None
) -> set[str]:
    """The collectives that could have printed these rows."""
    if ratio[0] > 1:
        return {"all_reduce"}
    if ratio[1] < 0.5 or ranks == 1:
        possible = _SHARED_OUT | _WHOLE_BUFFER
    elif ratio[1] < 1 or (shares or 1) > 1:
        possible = set(_SHARED_OUT)
    else:
        possible = set(_WHOLE_BUFFER) if shares else _SHARED_OUT | _WHOLE_BUFFER
    if ranks and ranks > 2 and ratio[1] < 4 / 3:
        possible.discard("all_reduce")

    rooted = {"broadcast", "reduce", "gather", "scatter"}
    possible = possible & rooted if largest.root is not None and largest.root >= 0 else possible - rooted
    reducing = {"all_reduce", "reduce_scatter", "reduce"}
    if largest.op is None and largest.root == -1:
        return set()  # hypercube
    # sendrecv prints "sum", although it adds nothing up.
    possible = possible - reducing if largest.op in (None, "none") else possible & (reducing | {"sendrecv"})
    if largest.op is None and columns.has_op is not None:
        possible.discard("all_gather" if columns.has_op else "alltoall")

    never_checked_in_place = {"alltoall", "sendrecv"}
    both = [(row.out_of_place.wrong, row.in_place.wrong) for row in rows if row.out_of_place and row.in_place]
    if both and both[0][0] is not None:
        return possible & never_checked_in_place if both[0][1] is None else possible - never_checked_in_place
    return possible


def _ranks_from_factor(ratio: _Range, listed: int | None) -> int | None:
    """The factor (n-1)/n tells n, until neighbouring counts round alike. A list of ranks may have been cut short."""
    fewest, most = (1 / (1 - bound) if bound < 1 else math.inf for bound in ratio)
    if listed and fewest <= listed <= most:
        return listed
    if most < math.inf and math.ceil(fewest) == math.floor(most):
        return math.floor(most)
    return None
