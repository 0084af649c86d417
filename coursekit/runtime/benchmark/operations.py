"""Each collective as a call to time, with inputs whose correct results are known exactly, in any type and rank count.

Each rank's buffer repeats a short tile of small positive integers. The tile's length is prime, so a block that lands
in the wrong place shows, and a buffer that nothing wrote to is still zero.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from coursekit.runtime.benchmark.cases import DATA_TYPES, REDUCING, REDUCTIONS, BenchCase
from coursekit.runtime.rank import device, unpaced

# torch 2.13 renamed these, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
PERIOD = 1009
_LARGEST = 127  # exact in int8 and in bfloat16
_TILES_AT_ONCE = 4096  # bounds the memory that a comparison needs


class Region(NamedTuple):
    """Memory that holds rank `source`'s data from element `start` on. With no source, it holds the reduction."""

    memory: torch.Tensor
    source: int | None
    start: int = 0


class Operation(NamedTuple):
    call: Callable[[], object]
    inputs: list[Region]
    outputs: list[Region]


def build(case: BenchCase, rank: int, *, in_place: bool) -> Operation:
    """The buffers start as zeros, which any reduction leaves as they are however often it is timed."""
    return _BUILDERS[case.collective](case, rank, in_place)


def count_wrong(case: BenchCase, operation: Operation, seed: int) -> int:
    """Run the operation once on known inputs, and count the wrong elements on all ranks."""
    reduction = case.reduction if case.collective in REDUCING else None
    known = tiles(case.ranks, reduction, seed)
    for region in operation.outputs:
        region.memory.zero_()
    for memory, source, start in operation.inputs:
        _fill(memory, known[source], start)
    with unpaced():
        operation.call()
    wrong = 0
    for memory, source, start in operation.outputs:
        expected = reduced(known, case.reduction) if source is None else known[source]
        # NCCL divides before it adds, so an average is rounded once for each rank.
        tolerance = case.ranks * torch.finfo(memory.dtype).eps if reduction == "avg" else 0
        wrong += _differences(memory, expected, start, tolerance=tolerance)
    total = torch.tensor([wrong], device=device())
    with unpaced():
        dist.all_reduce(total)
    return int(total.item())


def _zeros(case: BenchCase, elements: int) -> torch.Tensor:
    return torch.zeros(elements, dtype=getattr(torch, DATA_TYPES[case.data_type].torch_name), device=device())


def _shares(case: BenchCase, whole: torch.Tensor) -> list[torch.Tensor]:
    return list(whole.view(case.ranks, case.count))


def _reduce_op(case: BenchCase) -> dist.ReduceOp:
    op: dist.ReduceOp = getattr(dist.ReduceOp, REDUCTIONS[case.reduction])
    return op


def _all_reduce(case: BenchCase, rank: int, in_place: bool) -> Operation:
    data = _zeros(case, case.elements)
    return Operation(partial(dist.all_reduce, data, _reduce_op(case)), [Region(data, rank)], [Region(data, None)])


def _reduce(case: BenchCase, rank: int, in_place: bool) -> Operation:
    data = _zeros(case, case.elements)
    outputs = [Region(data, None)] if rank == case.root else []
    return Operation(partial(dist.reduce, data, case.root, _reduce_op(case)), [Region(data, rank)], outputs)


def _broadcast(case: BenchCase, rank: int, in_place: bool) -> Operation:
    data = _zeros(case, case.elements)
    return Operation(partial(dist.broadcast, data, case.root), [Region(data, rank)], [Region(data, case.root)])


def _gather_to_all(case: BenchCase, rank: int, in_place: bool) -> Operation:
    whole = _zeros(case, case.elements)
    shares = _shares(case, whole)
    mine = shares[rank] if in_place else _zeros(case, case.count)
    outputs = [Region(share, source) for source, share in enumerate(shares)]
    return Operation(partial(_all_gather, whole, mine), [Region(mine, rank)], outputs)


def _reduce_and_scatter(case: BenchCase, rank: int, in_place: bool) -> Operation:
    whole = _zeros(case, case.elements)
    mine = _shares(case, whole)[rank] if in_place else _zeros(case, case.count)
    call = partial(_reduce_scatter, mine, whole, _reduce_op(case))
    return Operation(call, [Region(whole, rank)], [Region(mine, None, rank * case.count)])


def _alltoall(case: BenchCase, rank: int, in_place: bool) -> Operation:
    sent = _zeros(case, case.elements)
    received = sent if in_place else _zeros(case, case.elements)
    outputs = [Region(share, source, rank * case.count) for source, share in enumerate(_shares(case, received))]
    return Operation(partial(dist.all_to_all_single, received, sent), [Region(sent, rank)], outputs)


def _gather(case: BenchCase, rank: int, in_place: bool) -> Operation:
    shares = _shares(case, _zeros(case, case.elements)) if rank == case.root else []
    mine = shares[rank] if in_place and shares else _zeros(case, case.count)
    outputs = [Region(share, source) for source, share in enumerate(shares)]
    return Operation(partial(dist.gather, mine, shares or None, case.root), [Region(mine, rank)], outputs)


def _scatter(case: BenchCase, rank: int, in_place: bool) -> Operation:
    shares = _shares(case, _zeros(case, case.elements)) if rank == case.root else []
    mine = shares[rank] if in_place and shares else _zeros(case, case.count)
    inputs = [Region(share, rank, peer * case.count) for peer, share in enumerate(shares)]
    call = partial(dist.scatter, mine, shares or None, case.root)
    return Operation(call, inputs, [Region(mine, case.root, rank * case.count)])


def _sendrecv(case: BenchCase, rank: int, in_place: bool) -> Operation:
    sent = _zeros(case, case.elements)
    received = sent if in_place else _zeros(case, case.elements)
    before, after = (rank - 1) % case.ranks, (rank + 1) % case.ranks

    def shift() -> None:
        if case.ranks == 1:  # gloo cannot send to itself
            received.copy_(sent)
            return
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.irecv, received, before), dist.P2POp(dist.isend, sent, after)]
        ):
            work.wait()

    return Operation(shift, [Region(sent, rank)], [Region(received, before)])


_BUILDERS = {
    "all_reduce": _all_reduce,
    "all_gather": _gather_to_all,
    "reduce_scatter": _reduce_and_scatter,
    "alltoall": _alltoall,
    "broadcast": _broadcast,
    "reduce": _reduce,
    "gather": _gather,
    "scatter": _scatter,
    "sendrecv": _sendrecv,
}


@lru_cache(maxsize=4)
def tiles(ranks: int, reduction: str | None, seed: int) -> torch.Tensor:
    """One tile for each rank, such that no partial result of `reduction` exceeds `_LARGEST`."""
    random = np.random.default_rng(seed)
    shape = (ranks, PERIOD)
    # At each position, a different few ranks take part.
    turn = random.permuted(np.broadcast_to(np.arange(ranks)[:, None], shape), axis=0)
    if reduction == "prod":
        values = np.where(turn < 4, random.integers(2, 4, shape), 1)
    elif reduction in ("sum", "avg"):
        taking_part = min(ranks, _LARGEST // 2)
        values = np.where(turn < taking_part, random.integers(1, _LARGEST // taking_part + 1, shape), 0)
    else:
        values = random.integers(1, _LARGEST + 1, shape)
    return torch.from_numpy(values).double()


def reduced(all_tiles: torch.Tensor, reduction: str) -> torch.Tensor:
    reduce = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin, "avg": torch.mean}[reduction]
    result: torch.Tensor = reduce(all_tiles, 0)  # type: ignore[operator]
    return result


def _fill(buffer: torch.Tensor, tile: torch.Tensor, start: int = 0) -> None:
    """Write the endless repetition of `tile`, from its element `start`."""
    for block, values in _blocks(buffer, tile, start):
        block.copy_(values)


def _differences(buffer: torch.Tensor, tile: torch.Tensor, start: int = 0, *, tolerance: float = 0) -> int:
    """How many elements differ from what `_fill` would write, by more than the relative `tolerance`."""
    wrong = 0
    for block, values in _blocks(buffer, tile, start):
        right = (block - values).abs() <= tolerance * values if tolerance else block == values
        wrong += block.numel() - int(right.count_nonzero())
    return wrong


def _blocks(buffer: torch.Tensor, tile: torch.Tensor, start: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    tile = tile.roll(-(start % PERIOD)).to(buffer.device, buffer.dtype)
    whole = len(buffer) // PERIOD * PERIOD
    for block in buffer[:whole].view(whole // PERIOD, PERIOD).split(_TILES_AT_ONCE):
        yield block, tile
    yield buffer[whole:], tile[: len(buffer) - whole]
