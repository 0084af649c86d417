"""`sweep`, and the ways of timing a case on the ranks. Every rank returns the same figures.

`operations` needs torch, so it is imported inside the functions, which the caller can then name without loading it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from coursekit.errors import InputError, whole_number
from coursekit.runtime.benchmark.cases import (
    UNCHECKED_IN_PLACE,
    BenchCase,
    BenchRow,
    HalfRow,
    data_type_name,
)
from coursekit.runtime.benchmark.ranks import own_ranks
from coursekit.runtime.errors import MachineError
from coursekit.runtime.failures import UNKNOWN
from coursekit.runtime.rank import time_op
from coursekit.runtime.runner import choose_ranks
from coursekit.units import format_size, parse_size

if TYPE_CHECKING:
    from coursekit.collectives import Sweep
    from coursekit.fabric import Topology

_STEADY_ROUNDS = 21
_PACED_ROUNDS = 2
_MOST_SIZES = 1000
_BATCH_SECONDS = 0.004  # short enough that most batches fall between two disturbances
_MOST_REPEATS = 100
_SECONDS_PER_SIZE = 0.3
_FEWEST_VISITS = 5


def sweep(
    collective: str,
    sizes: Iterable[float | str] | None = None,
    *,
    ranks: int | None = None,
    dtype: object = "float32",
    rounds: int | None = None,
    repeats: int | None = None,
    timeout: float = 300.0,
    env: Mapping[str, str | int | float] | None = None,
    emulate: "Topology | None" = None,
) -> "Sweep":
    """Time a collective at each size, and raise `MachineError` if it gives a wrong value (chapter 2).

    `sizes` are whole buffers, in bytes or as text such as `1MiB`, and default to `machine().sizes()`. They are rounded
    down as nccl-tests rounds them. Each of 21 `rounds` times a batch of `repeats` calls at every size; by default a
    batch lasts a few milliseconds, and slow sizes sit out some rounds. A size's time is its batches' lower quartile.
    With `emulate` the times are modelled and barely vary, so there are two rounds of one call.
    """
    # Imported here because the ranks import this package too, and have no use for it.
    from coursekit.collectives import Sweep
    from coursekit.collectives.costs import canonical_name

    name, data_type = canonical_name(collective), data_type_name(dtype)
    measure, usual_rounds = (measure_steadily, _STEADY_ROUNDS) if emulate is None else (measure_paced, _PACED_ROUNDS)
    rounds = usual_rounds if rounds is None else whole_number(rounds, "rounds")
    repeats = None if repeats is None else whole_number(repeats, "repeats")
    wanted = None if sizes is None else _in_bytes(sizes)
    group = own_ranks(ranks, timeout, emulate=emulate, env=env)
    count = len(group.members)
    usual = [size for size in choose_ranks(ranks, emulate)[0].sizes() if size <= group.max_size]
    cases = [
        BenchCase(collective=name, requested_size=size, ranks=count, data_type=data_type) for size in wanted or usual
    ]
    empty = [case for case in cases if case.size == 0]
    if empty and wanted:
        raise InputError(
            f"{empty[0].requested_size} bytes is too small for {name} of {data_type} on {count} ranks: "
            "it rounds down to nothing."
        )
    cases = [case for case in cases if case.size]
    group.require_room(max(case.size for case in cases))
    halves = group.call(measure, cases, rounds, repeats)
    for case, half in zip(cases, halves, strict=True):
        if half.wrong:
            size, label = format_size(case.size, binary=True), f"{group.origin}: {count} ranks, {group.description}"
            raise MachineError(f"{name} of {size} gave {half.wrong:,} wrong values ({label}).\n{UNKNOWN}")
    return Sweep(
        sizes=[case.size for case in cases],  # type: ignore[arg-type]
        times=[half.seconds for half in halves],  # type: ignore[arg-type]
        origin=group.origin,
        collective=name,
        ranks=count,
        nodes=group.nodes,
        description=group.description,
    )


def _in_bytes(sizes: Iterable[float | str]) -> list[int]:
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise InputError(f"sizes must be a list, such as [{sizes!r}].")
    parsed = [parse_size(size) for size, _ in zip(sizes, range(_MOST_SIZES + 1), strict=False)]
    if not 0 < len(parsed) <= _MOST_SIZES:
        raise InputError(f"a sweep needs from 1 to {_MOST_SIZES:,} sizes.")
    return parsed


def measure_row(rank: int, case: BenchCase, warmup: int, repeats: int, checks: int) -> BenchRow:
    """nccl-tests' method: the mean of back-to-back calls, with the values checked outside the timed part."""
    from coursekit.runtime.benchmark.operations import build, count_wrong

    def half(in_place: bool) -> HalfRow:
        operation = build(case, rank, in_place=in_place)
        seconds = time_op(operation.call, warmup=warmup, repeats=repeats)
        checked = checks and not (in_place and case.collective in UNCHECKED_IN_PLACE)
        return HalfRow(seconds, sum(count_wrong(case, operation, seed) for seed in range(checks)) if checked else None)

    return BenchRow(case, half(False), half(True))


def measure_steadily(rank: int, cases: Sequence[BenchCase], rounds: int, repeats: int | None) -> list[HalfRow]:
    """Visit every size in each of several rounds, so that a busy spell cannot bend one part of the curve."""
    from coursekit.runtime.benchmark.operations import build, count_wrong

    wrong, batches, visits = [], [], []
    for case in cases:
        operation = build(case, rank, in_place=False)
        estimate = max(1e-9, min(time_op(operation.call, warmup=0, repeats=1) for _ in range(2)))
        wrong.append(count_wrong(case, operation, 0))
        batches.append(repeats or max(1, min(_MOST_REPEATS, round(_BATCH_SECONDS / estimate))))
        visits.append(min(rounds, max(_FEWEST_VISITS, int(_SECONDS_PER_SIZE / (estimate * (batches[-1] + 1))))))
        del operation
    samples: list[list[float]] = [[] for _ in cases]
    for finished in range(rounds):
        for case, batch, wanted, times in zip(cases, batches, visits, samples, strict=True):
            if len(times) * rounds <= finished * wanted:  # a slow size's few visits are spread over the rounds
                times.append(time_op(build(case, rank, in_place=False).call, warmup=1, repeats=batch))
    # Other work only ever adds time, so the lower quartile is steadier than the mean. The minimum rewards luck.
    return [HalfRow(sorted(times)[(len(times) - 1) // 4], errors) for times, errors in zip(samples, wrong, strict=True)]


def measure_paced(rank: int, cases: Sequence[BenchCase], rounds: int, repeats: int | None) -> list[HalfRow]:
    """Every call on an emulated cluster is slow and none needs a warm-up."""
    from coursekit.runtime.benchmark.operations import build, count_wrong

    def measure(case: BenchCase) -> HalfRow:
        operation = build(case, rank, in_place=False)
        seconds = min(time_op(operation.call, warmup=0, repeats=repeats or 1) for _ in range(rounds))
        return HalfRow(seconds, count_wrong(case, operation, 0))

    return [measure(case) for case in cases]
