"""Which collective a table timed, and on how many ranks, from its own columns. Before mid-2025 logs did not say."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from coursekit.collectives.costs import canonical_name
from coursekit.errors import InputError
from coursekit.readers.nccl_tests.rows import Columns, Row

_SHARED_OUT = {"all_gather", "reduce_scatter", "alltoall", "gather", "scatter"}
_WHOLE_BUFFER = {"all_reduce", "broadcast", "reduce", "sendrecv"}
_NAMED_WIDTHS = {"half": 2, "float": 4, "int": 4, "uint": 4, "double": 8, "char": 1, "bfloat": 2}
# The least and the most that a number can be, given how it was rounded.
_Range = tuple[float, float]


class Inferred(NamedTuple):
    collective: str | None
    ranks: int | None
    bus_factor: float | None  # the log's own busbw over size / time


def collective_named(program: str | None) -> str | None:
    """None for no name, and for a test such as hypercube that is none of the package's collectives."""
    try:
        return canonical_name(program) if program else None
    except InputError:
        return None


def infer(
    rows: Sequence[Row], columns: Columns, *, program: str | None, hint: str | None, ranks: int | None
) -> Inferred:
    """`program` is the name that the run printed, `hint` one seen on a command line, and `ranks` those it listed."""
    largest = max(rows, key=lambda row: row.size)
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


def _shares(row: Row) -> int | None:
    """size / (count x element size): the rank count where count is one rank's share, and 1 where it is all."""
    dtype = row.dtype.removeprefix("nccl")
    bits = re.search(r"8|16|32|64", dtype)
    width = int(bits[0]) // 8 if bits else _NAMED_WIDTHS.get(dtype)
    if not (width and row.elements and row.size):
        return None
    shares, left_over = divmod(row.size, row.elements * width)
    return None if left_over else shares


def _bandwidth_ratio(rows: Sequence[Row]) -> tuple[float | None, _Range]:
    """busbw / algbw, and its bounds. Every row narrows them; if rows disagree, the most precise one decides."""
    timings = [half for row in rows for half in (row.out_of_place, row.in_place) if half]
    timings = [half for half in timings if half.rounding < half.algbw < math.inf and half.busbw < math.inf]
    if not timings:
        return None, (0.0, math.inf)
    ranges = [
        ((t.busbw - t.rounding) / (t.algbw + t.rounding) - 1e-9, (t.busbw + t.rounding) / (t.algbw - t.rounding) + 1e-9)
        for t in timings
    ]
    best, narrowest = min(zip(timings, ranges, strict=True), key=lambda pair: pair[1][1] - pair[1][0])
    low, high = max(low for low, _ in ranges), min(high for _, high in ranges)
    return best.busbw / best.algbw, (low, high) if low <= high else narrowest


def _possible(
    rows: Sequence[Row], largest: Row, columns: Columns, shares: int | None, ratio: _Range, ranks: int | None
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
