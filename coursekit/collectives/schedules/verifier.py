"""Proving a schedule right, by following whose contributions each chunk holds (chapter 3)."""

from collections.abc import Iterator
from typing import TypeAlias

from coursekit.collectives.schedules.rounds import Rounds, Transfer
from coursekit.errors import InputError

# For (participant, chunk), the ranks whose data it sums: bit r stands for rank r.
Holdings: TypeAlias = dict[tuple[int, int], int]
_MOST_MOVES = 5_000_000


class ScheduleError(InputError):
    """A schedule does not compute its collective."""


def verify(schedule: Rounds) -> None:
    *_, final = holdings_by_round(schedule)
    for (rank, chunk), wanted in goal(schedule).items():
        held = final.get((rank, chunk), 0)
        if held != wanted:
            has = f"holds only the data of {_named(held)}" if held else "has never arrived"
            fault = f"at the end, chunk {chunk} on rank {rank} {has}. It lacks {_named(wanted & ~held)}."
            if not any(chunk in transfer.chunks for transfers in schedule for transfer in transfers):
                fault += f" No round moves it: the schedule has {schedule.chunks} chunks, which chunks= can change."
            raise ScheduleError(fault)


def holdings_by_round(schedule: Rounds) -> Iterator[Holdings]:
    """The holdings at the start and after each round. It is one dictionary, changed in place."""
    moves = sum(int(stage.width.sum()) * stage.repeats for stage in schedule._stages)
    cells = schedule.chunks * (1 if schedule.collective == "alltoall" else schedule.ranks)
    if max(moves, cells) > _MOST_MOVES:
        raise InputError(
            f"following this schedule means tracking {max(moves, cells):,} chunks, and the limit is {_MOST_MOVES:,}. "
            "Verify the same algorithm on fewer ranks."
        )
    held = _start(schedule)
    yield held
    for number, transfers in enumerate(schedule, start=1):
        held.update(_after(transfers, held, number))
        yield held


def goal(schedule: Rounds) -> Holdings:
    ranks, everyone = range(schedule.ranks), (1 << schedule.ranks) - 1
    owners = list(enumerate(schedule.owners.tolist()))
    match schedule.collective:
        case "all_reduce":
            return {(rank, chunk): everyone for rank in ranks for chunk, _ in owners}
        case "reduce_scatter":
            return {(owner, chunk): everyone for chunk, owner in owners}
        case "reduce":
            return {(schedule.root, chunk): everyone for chunk, _ in owners}
        case "all_gather":
            return {(rank, chunk): 1 << owner for rank in ranks for chunk, owner in owners}
        case "broadcast":
            return {(rank, chunk): 1 << schedule.root for rank in ranks for chunk, _ in owners}
        case _:
            return {(owner, chunk): 1 << (chunk // schedule.ranks) for chunk, owner in owners}


def _start(schedule: Rounds) -> Holdings:
    chunks = range(schedule.chunks)
    match schedule.collective:
        case "all_gather":
            places = list(zip(schedule.owners.tolist(), chunks, strict=True))
        case "broadcast":
            places = [(schedule.root, chunk) for chunk in chunks]
        case "alltoall":
            places = [(chunk // schedule.ranks, chunk) for chunk in chunks]
        case _:
            places = [(rank, chunk) for rank in range(schedule.ranks) for chunk in chunks]
    return {(rank, chunk): 1 << rank for rank, chunk in places}


def _after(transfers: list[Transfer], held: Holdings, number: int) -> Holdings:
    """What one round changes."""
    changes: Holdings = {}
    overwritten = set()
    for source, destination, chunks, reduce in transfers:
        for chunk in chunks:
            place, arriving = (destination, chunk), held.get((source, chunk), 0)
            if not arriving:
                raise ScheduleError(f"round {number}: rank {source} sends chunk {chunk}, which it does not have yet.")
            if place in overwritten or (place in changes and not reduce):
                raise ScheduleError(
                    f"round {number}: chunk {chunk} reaches rank {destination} twice, and at least once overwrites "
                    "it, so the result depends on which arrives first."
                )
            present = changes.get(place, held.get(place, 0)) if reduce else 0
            if present & arriving:
                raise ScheduleError(
                    f"round {number}: rank {destination} adds chunk {chunk} from rank {source}, and so counts the "
                    f"data of {_named(present & arriving)} twice."
                )
            changes[place] = present | arriving
            if not reduce:
                overwritten.add(place)
    return changes


def contributors(mask: int) -> list[int]:
    return [rank for rank in range(mask.bit_length()) if mask >> rank & 1]


def _named(mask: int) -> str:
    ranks = contributors(mask)
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:8]))}{more}"
