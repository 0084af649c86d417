"""The flows that matched calls put on the network, what each must wait for, and the timeline that results.

numpy and the models are imported only once a run is emulated, since every user of the runtime loads this module.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from coursekit.errors import InputError
from coursekit.provenance import Origin
from coursekit.runtime.emulation.rules import MEETING, CallRequest, Pair
from coursekit.runtime.errors import RunError
from coursekit.units import format_size, format_time

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from coursekit.fabric import Topology
    from coursekit.fabric.sharing import FlowGraph, FlowTask
    from coursekit.timeline import Lanes

MOST_TRANSFERS = 500_000
Key = tuple[int, int]  # a rank, and the number of one of its calls
Round = list[tuple[int, int, int]]  # source and destination, as places in the group, and bytes


class TimedTransfer(NamedTuple):
    """`size` bytes between two world ranks. Times are modelled seconds since the run's first transfer began."""

    source: int
    destination: int
    size: int
    start: float
    end: float
    operation: str  # "send" for point-to-point calls, and otherwise the collective


class TransferTasks(NamedTuple):
    """A transfer, as the tasks with which it starts and ends."""

    flow: int
    last: int
    operation: str


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Timeline:
    """The transfers of one emulated run, in order of their starts (chapter 3)."""

    transfers: tuple[TimedTransfer, ...]
    link_bytes: "NDArray[np.int64]"  # for each link of the topology
    bytes_sent: "NDArray[np.int64]"  # for each rank
    time: float  # from the first start to the last end
    topology: "Topology"
    origin: Origin  # emulated, or model once it has been costed
    _tasks: "Sequence[FlowTask]"
    _records: Sequence[TransferTasks]

    def cost(self, topology: "Topology") -> "Timeline":
        """The same transfers, each waiting for the same others, at this topology's speeds and with no compute."""
        from coursekit.fabric import Topology
        from coursekit.fabric.sharing import FlowGraph

        ranks = len(self.bytes_sent)
        if not isinstance(topology, Topology):
            raise InputError(f"cost needs a topology, such as fabric.from_system('h100-sxm'), not {topology!r}.")
        if topology.endpoints < ranks:
            raise InputError(f"this run had {ranks} ranks, and the topology has only {topology.endpoints} endpoints.")
        network = FlowGraph(topology)
        for task in self._tasks:
            network.add(*task)
        while network.step():
            pass
        return _timeline_of(network, self._records, ranks, Origin.MODEL)

    @property
    def lanes(self) -> "Lanes":
        """A lane for each sender, whose bars are marked with their destinations."""
        from coursekit.timeline import Bar, Lanes

        bars: dict[str, list[Bar]] = {str(rank): [] for rank in range(len(self.bytes_sent))}
        for each in self.transfers:
            bars[str(each.source)].append(Bar(each.operation, each.start, each.end, f"→{each.destination}"))
        summary = self._moved() if self.transfers else "No transfers"
        return Lanes(bars=bars, time=self.time, origin=str(self.origin), summary=summary, heading="Sending rank")

    def _moved(self) -> str:
        return f"{format_size(int(self.bytes_sent.sum()))} in {format_time(self.time)}"

    def __repr__(self) -> str:
        count = f"{len(self.transfers):,} transfer{'s' * (len(self.transfers) != 1)}"
        return f"<Timeline: {count}, {self._moved()} ({self.origin})>"


def _timeline_of(
    network: "FlowGraph", records: Sequence[TransferTasks], ranks: int, origin: Origin = Origin.EMULATED
) -> Timeline:
    import numpy as np

    zero = min((network.starts[record.flow] for record in records), default=0.0)
    transfers, totals = [], dict[tuple[int, int], int]()
    for flow, last, operation in records:
        _, pair, size = network.tasks[flow]
        end = network.ends[last]
        assert pair is not None and end is not None
        transfers.append(TimedTransfer(*pair, size, network.starts[flow] - zero, end - zero, operation))
        totals[pair] = totals.get(pair, 0) + size
    link_bytes, bytes_sent = np.zeros(network.topology.links, np.int64), np.zeros(ranks, np.int64)
    for pair, size in totals.items():
        np.add.at(link_bytes, network.topology.route(*pair), size)
        bytes_sent[pair[0]] += size
    return Timeline(
        transfers=tuple(sorted(transfers, key=lambda each: (each.start, each.source, each.destination, each.end))),
        link_bytes=link_bytes,
        bytes_sent=bytes_sent,
        time=max((transfer.end for transfer in transfers), default=0.0),
        topology=network.topology,
        origin=origin,
        _tasks=network.tasks,
        _records=records,
    )


class EmulatedTraffic:
    """`ended` collects each call whose end has become known, with that time."""

    def __init__(self, topology: "Topology", ranks: int) -> None:
        from coursekit.fabric.sharing import FlowGraph

        self.network = FlowGraph(topology, self._note_end)
        self.ended: list[tuple[Key, float]] = []
        self._ranks = ranks
        self._records: list[TransferTasks] = []
        self._ends: dict[Key, int] = {}
        self._awaited: dict[int, Key] = {}
        self._history: dict[Key, tuple[int | None, float]] = {}  # a task for all that a call's rank had waited for
        self._latest_history: dict[int, int] = {}
        self._open: dict[Key, list[int]] = {}  # a point-to-point call's start, then its flows so far
        self._last_in_group: dict[tuple[int, str], int] = {}
        self._last_collective: dict[int, int] = {}

    def note(self, request: CallRequest) -> None:
        """Takes each rank's calls in the order in which it made them."""
        rank = request.rank
        if request.after:
            awaited = [self._ends.pop((rank, number)) for number in request.after]
            self._latest_history[rank] = self.network.add([self._latest_history.get(rank), *awaited])
        self._history[rank, request.number] = self._latest_history.get(rank), request.clock

    def add_pair(self, pair: Pair) -> None:
        sides = []
        for request in (pair.sender, pair.receiver):
            if (key := (request.rank, request.number)) not in self._open:
                self._open[key] = [self._start(request)]
            sides.append(self._open[key])
        if pair.sender.rank != pair.receiver.rank:
            ends, size = (pair.sender.rank, pair.receiver.rank), pair.sender.messages[pair.sent].size
            flow = self._flow([side[0] for side in sides], ends, size, "send")
            for side in sides:
                side.append(flow)
        for request in pair.closed:
            self._finish(request, self._open.pop((request.rank, request.number)))

    def add_collective(self, requests: Sequence[CallRequest]) -> None:
        first = requests[0]
        earlier = [self._last_collective.get(rank) for rank in first.members]
        start = self.network.add([*map(self._start, requests), *earlier])
        self._last_collective |= dict.fromkeys(first.members, start)
        if first.kind in ("broadcast", "reduce"):
            latest = self._chain(first, start)
        else:
            latest = self._in_rounds(first, _rounds(requests), start)
        for request, task in zip(requests, latest, strict=True):
            self._finish(request, [task])

    def timeline(self) -> Timeline:
        return _timeline_of(self.network, self._records, self._ranks)

    def _in_rounds(self, request: CallRequest, rounds: Sequence[Round], start: int) -> list[int]:
        """A transfer starts once both of its ends have finished the round before."""
        members, latest = request.members, [start] * len(request.members)
        for transfers in rounds:
            flows: dict[int, list[int]] = {}
            for source, destination, size in transfers:
                pair = members[source], members[destination]
                flow = self._flow([latest[source], latest[destination]], pair, size, request.kind)
                for place in (source, destination):
                    flows.setdefault(place, []).append(flow)
            for place, tasks in flows.items():
                latest[place] = self.network.add(tasks)
        return latest

    def _chain(self, request: CallRequest, start: int) -> list[int]:
        """A finely pipelined chain: each hop starts one latency after the one before, and cannot end before it."""
        members, terms, add = request.members, request.terms, self.network.add
        first = (terms.root or 0) + (request.kind == "reduce")
        latest, head, tail = [start] * len(members), start, start
        for source, destination in pairwise((first + step) % len(members) for step in range(len(members))):
            pair = members[source], members[destination]
            flow = add([head], pair, terms.elements[0] * terms.itemsize)
            head, tail = add([head], pair), add([flow, add([tail], pair)])
            self._record(TransferTasks(flow, tail, request.kind))
            latest[source] = latest[destination] = tail
        return latest

    def _flow(self, after: Sequence[int], pair: tuple[int, int], size: int, operation: str) -> int:
        flow = self.network.add(after, pair, size)
        self._record(TransferTasks(flow, flow, operation))
        return flow

    def _record(self, record: TransferTasks) -> None:
        if len(self._records) == MOST_TRANSFERS:
            raise RunError(f"an emulated run can make at most {MOST_TRANSFERS:,} transfers. Use fewer steps or ranks.")
        self._records.append(record)

    def _start(self, request: CallRequest) -> int:
        history, clock = self._history.pop((request.rank, request.number))
        return self.network.add([history, self._last_in_group.get((request.rank, request.group))], not_before=clock)

    def _finish(self, request: CallRequest, after: Sequence[int]) -> None:
        key = request.rank, request.number
        self._awaited[len(self.network.tasks)] = key  # before it is added, since it may end at once
        self._ends[key] = self._last_in_group[request.rank, request.group] = self.network.add(after)

    def _note_end(self, task: int) -> None:
        if task in self._awaited:
            self.ended.append((self._awaited.pop(task), self.network.ends[task] or 0.0))


def _rounds(requests: Sequence[CallRequest]) -> list[Round]:
    kind, terms, ranks = requests[0].kind, requests[0].terms, len(requests)
    if kind == MEETING:
        return []
    if kind == "alltoall":
        sizes = [[message.size for message in request.messages[:ranks]] for request in requests]
        return [[(i, j, size) for i, row in enumerate(sizes) for j, size in enumerate(row) if size and i != j]]
    if terms.root is not None:
        size, root = terms.elements[0] * terms.itemsize, terms.root
        others = [place for place in range(ranks) if place != root]
        return [[(place, root, size) if kind == "gather" else (root, place, size) for place in others]]
    elements = terms.elements
    if kind in ("all_reduce", "barrier"):
        kind, elements = "all_reduce", tuple((elements[0] + ranks - 1 - chunk) // ranks for chunk in range(ranks))
    return [[(i, j, elements[chunk] * terms.itemsize) for i, j, chunk in step] for step in _ring(kind, ranks)]


@cache
def _ring(collective: str, ranks: int) -> list[Round]:
    """With the chunk's number in place of its size."""
    from coursekit import collectives

    schedule = collectives.schedule(collective, "ring", ranks)
    return [[(each.source, each.destination, chunk) for each in step for chunk in each.chunks] for step in schedule]
