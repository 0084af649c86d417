"""What is to be timed: a case for each row of the table, and the request that `coursekit bench` makes them from."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from coursekit.errors import InputError, unknown_name, whole_number
from coursekit.units import parse_size

MOST_SIZES = 10_000
_FIRST_SIZE = 8


class DataType(NamedTuple):
    torch_name: str
    bytes: int


# By nccl-tests' names, leaving out the types that torch cannot reduce on both backends.
DATA_TYPES = {
    "int8": DataType("int8", 1),
    "uint8": DataType("uint8", 1),
    "int32": DataType("int32", 4),
    "int64": DataType("int64", 8),
    "half": DataType("float16", 2),
    "float": DataType("float32", 4),
    "double": DataType("float64", 8),
    "bfloat16": DataType("bfloat16", 2),
}
REDUCTIONS = {"sum": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN", "avg": "AVG"}
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
# The buffer is made of one share for each rank.
SHARED_OUT = ("all_gather", "reduce_scatter", "alltoall", "gather", "scatter")
# torch has no call with separate input and output for these.
ONLY_IN_PLACE = ("all_reduce", "broadcast", "reduce")
# In place, these overwrite data that they have yet to send, so nccl-tests times them without checking.
UNCHECKED_IN_PLACE = ("alltoall", "sendrecv")
_SHARE_ALIGNMENT = 16


@dataclass(frozen=True, kw_only=True)
class BenchCase:
    collective: str
    requested_size: int
    ranks: int
    data_type: str = "float"
    reduction: str = "sum"
    root: int = 0

    @property
    def count(self) -> int:
        """nccl-tests' count: the elements in one rank's share, or in the whole buffer where there are no shares."""
        size = self.requested_size
        if self.collective in SHARED_OUT:
            size = size // self.ranks // _SHARE_ALIGNMENT * _SHARE_ALIGNMENT
        return size // DATA_TYPES[self.data_type].bytes

    @property
    def elements(self) -> int:
        return self.count * (self.ranks if self.collective in SHARED_OUT else 1)

    @property
    def size(self) -> int:
        """Bytes in the whole buffer, after rounding."""
        return self.elements * DATA_TYPES[self.data_type].bytes


class HalfRow(NamedTuple):
    """The out-of-place or the in-place half of a row. `wrong` counts elements, and is None if none were checked."""

    seconds: float
    wrong: int | None


class BenchRow(NamedTuple):
    case: BenchCase
    out_of_place: HalfRow
    in_place: HalfRow

    @property
    def wrong(self) -> int:
        return (self.out_of_place.wrong or 0) + (self.in_place.wrong or 0)


def data_type_name(given: object) -> str:
    """nccl-tests' name for a type, from that name, torch's name or a torch dtype."""
    name = str(given).strip().lower().removeprefix("torch.")
    names = {"fp16": "half", "fp32": "float", "fp64": "double", "bf16": "bfloat16"}
    names |= {alias: known for known, details in DATA_TYPES.items() for alias in (known, details.torch_name)}
    if name not in names:
        raise InputError(f"cannot time the data type {name!r}. Choose from {', '.join(DATA_TYPES)}.")
    return names[name]


def reduction_name(given: str) -> str:
    if (name := given.strip().lower()) not in REDUCTIONS:
        raise unknown_name("reduction", given, REDUCTIONS)
    return name


@dataclass(frozen=True, kw_only=True)
class BenchRequest:
    collectives: tuple[str, ...]
    first: int
    last: int | None  # None: the largest that suits the machine
    factor: int
    step: int | None  # used where the factor is 1
    data_types: tuple[str, ...]
    reductions: tuple[str, ...]
    root: int | None  # None: each rank in turn
    warmup: int
    repeats: int
    checks: int

    def last_size(self, suitable: int) -> int:
        return max(self.first, suitable) if self.last is None else self.last

    def sizes(self, suitable: int) -> list[int]:
        sizes: list[int] = []
        size = self.first
        while size <= self.last_size(suitable):
            if len(sizes) == MOST_SIZES:
                raise InputError(f"that makes more than {MOST_SIZES:,} sizes. Use a larger -i, or -f 2.")
            sizes.append(size)
            size = size + self.step if self.step else max(1, size * self.factor)
        return sizes

    def cases(self, collective: str, ranks: int, sizes: list[int]) -> list[BenchCase]:
        if self.root is not None and self.root >= ranks:
            raise InputError(f"-r {self.root} is not one of the {ranks} ranks, which count from 0.")
        reductions = self.reductions if collective in REDUCING else ("sum",)
        roots = [0] if collective not in ROOTED else range(ranks) if self.root is None else [self.root]
        return [
            BenchCase(
                collective=collective, requested_size=size, ranks=ranks, data_type=data_type, reduction=op, root=root
            )
            for data_type, op, root, size in product(self.data_types, reductions, roots, sizes)
            if op != "avg" or "int" not in data_type
        ]


def parse_request(
    collective: str,
    *,
    first: str | None = None,
    last: str | None = None,
    factor: int | None = None,
    step: str | None = None,
    data_type: str = "float",
    reduction: str = "sum",
    root: str = "0",
    warmup: int = 5,
    repeats: int = 20,
    checks: int = 1,
) -> BenchRequest:
    """From the text of the command's options. Messages name them by their flags."""
    from coursekit.collectives import COLLECTIVES  # here, because the ranks load this module and have no use for it
    from coursekit.collectives.costs import canonical_name

    last_size = None if last is None else _size(last, "-e")
    first_size = (
        min(_FIRST_SIZE, _FIRST_SIZE if last_size is None else last_size) if first is None else _size(first, "-b")
    )
    if last_size is not None and first_size > last_size:
        raise InputError(f"-b {first} is larger than -e {last}: the sweep runs from -b up to -e.")
    step_size = None if step is None else whole_number(_size(step, "-i"), "-i")
    factor = whole_number(factor, "-f") if factor is not None else 1 if step_size else 2
    if factor == 1 and not step_size and first_size != last_size:
        raise InputError("-f 1 never reaches -e. Give a factor of 2 or more, or a step in bytes with -i.")
    data_types = tuple(DATA_TYPES) if _is_all(data_type) else (data_type_name(data_type),)
    reductions = tuple(REDUCTIONS) if _is_all(reduction) else (reduction_name(reduction),)
    if reductions == ("avg",) and all("int" in name for name in data_types):
        raise InputError(f"-o avg needs a floating-point type, not {data_type}.")
    if not _is_all(root) and not (root.strip().isdecimal() and len(root) < 10):
        raise InputError(f"-r must be a rank or `all`, not {root!r}.")
    return BenchRequest(
        collectives=COLLECTIVES if _is_all(collective) else (canonical_name(collective),),
        first=first_size,
        last=last_size,
        factor=factor,
        step=None if factor > 1 else step_size or 1,
        data_types=data_types,
        reductions=reductions,
        root=None if _is_all(root) else int(root),
        warmup=whole_number(warmup, "-w", least=0),
        repeats=whole_number(repeats, "-n"),
        checks=whole_number(checks, "-c", least=0),
    )


def _is_all(text: str) -> bool:
    return text.strip().lower() == "all"


def _size(text: str, flag: str) -> int:
    try:
        return parse_size(text, bare_prefix_is_binary=True)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
