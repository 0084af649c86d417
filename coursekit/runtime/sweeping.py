"""`sweep`: one collective, timed and checked over a range of sizes."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from coursekit.errors import InputError, whole_number
from coursekit.runtime.benchmark.cases import Case, data_type_name, require_room
from coursekit.runtime.benchmark.measuring import measure_paced, measure_steadily
from coursekit.runtime.benchmark.members import count_nodes, introduce
from coursekit.runtime.errors import MachineError
from coursekit.runtime.nccl_advice import UNKNOWN
from coursekit.runtime.running import choose_ranks, run
from coursekit.runtime.selection import CPU_SIZE
from coursekit.units import format_size, parse_size

if TYPE_CHECKING:
    from coursekit.collectives import Sweep
    from coursekit.fabric import Topology

_STEADY_ROUNDS = 21
_PACED_ROUNDS = 2
_MOST_SIZES = 1000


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
    machine, placement = choose_ranks(ranks, emulate)
    count = placement.ranks
    # More ranks than there are GPUs run on the CPU, where a GPU's gigabytes are far too much.
    usual = [size for size in machine.sizes() if placement.gpus or size <= CPU_SIZE]
    cases = [Case(collective=name, requested_size=size, ranks=count, data_type=data_type) for size in wanted or usual]
    empty = [case for case in cases if case.size == 0]
    if empty and wanted:
        raise InputError(
            f"{empty[0].requested_size} bytes is too small for {name} of {data_type} on {count} ranks: "
            "it rounds down to nothing."
        )
    cases = [case for case in cases if case.size]
    members = run(introduce, ranks=count, env=env, emulate=emulate)
    memory = min(member.memory for member in members)
    require_room(max(case.size for case in cases), memory=memory, on_gpu=bool(placement.gpus))
    results = run(measure, cases, rounds, repeats, ranks=count, timeout=timeout, env=env, emulate=emulate)
    for case, half in zip(cases, results[0], strict=True):
        if half.wrong:
            size = format_size(case.size, binary=True)
            raise MachineError(f"{name} of {size} gave {half.wrong:,} wrong values ({results.label}).\n{UNKNOWN}")
    return Sweep(
        sizes=[case.size for case in cases],  # type: ignore[arg-type]
        times=[half.seconds for half in results[0]],  # type: ignore[arg-type]
        origin=results.origin,
        collective=name,
        ranks=count,
        nodes=count_nodes(members, emulate),
        description=results.description,
    )


def _in_bytes(sizes: Iterable[float | str]) -> list[int]:
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise InputError(f"sizes must be a list, such as [{sizes!r}].")
    parsed = [parse_size(size) for size, _ in zip(sizes, range(_MOST_SIZES + 1), strict=False)]
    if not 0 < len(parsed) <= _MOST_SIZES:
        raise InputError(f"a sweep needs from 1 to {_MOST_SIZES:,} sizes.")
    return parsed
