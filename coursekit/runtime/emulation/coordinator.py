"""The caller's side of one emulated or strict run. It gives each `Report` of a rank's one `Answer`."""

import math
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from coursekit.runtime.emulation import rules
from coursekit.runtime.emulation.rules import MEETING, Answer, CallRequest, Matcher, Pair, Report
from coursekit.runtime.emulation.traffic import EmulatedTraffic, Timeline
from coursekit.runtime.messages import Died, Reply

if TYPE_CHECKING:
    from coursekit.fabric import Topology

# The network waits for a rank that is computing, since that rank's next call may share a link. A rank that is silent
# for this long may itself be waiting, on a file or a plain gloo group, so the network goes on without it.
_PATIENCE_SECONDS = 3.0


@dataclass
class _Rank:
    clock: float = 0.0  # its next call comes no earlier
    due: float = math.inf  # when, in real time, the network stops waiting for it; counted from the first report
    awaiting: int | None = None
    listening: bool = False
    returned: bool = False
    news: Answer = field(default_factory=lambda: Answer([], []))

    @property
    def running(self) -> bool:
        return self.awaiting is None and not self.returned


class Coordinator:
    """With no topology it only enforces the rules, and every call ends as soon as it is matched."""

    def __init__(self, ranks: int, topology: "Topology | None" = None) -> None:
        self._ranks = [_Rank() for _ in range(ranks)]
        self._matcher = Matcher()
        self._values: dict[tuple[int, int], float] = {}
        self._traffic = None if topology is None else EmulatedTraffic(topology, ranks)

    def hear(self, rank: int, report: Report | Reply | Died) -> None:
        if not isinstance(report, Report):
            # A rank that failed counts as running, so that its own error is shown and not the others' deadlock.
            failed = isinstance(report, Died) or report.raised is not None
            self._ranks[rank] = _Rank(due=0.0, returned=not failed)
            return
        if report.never_awaited:
            raise rules.never_awaited(report.never_awaited)
        for state in self._ranks:
            if state.due == math.inf:
                state.due = time.monotonic() + _PATIENCE_SECONDS
        state = self._ranks[rank]
        state.clock, state.listening = max(state.clock, report.clock), True
        state.due = time.monotonic() + report.asleep_for + _PATIENCE_SECONDS
        state.awaiting = report.awaiting
        for number, end, _ in state.news.ended:
            self._wake(state, number, end)
        for request in report.requests:
            self._matcher.add(request)
            if self._traffic:
                self._traffic.note(request)

    def answers(self) -> dict[int, Answer]:
        """Go as far as what has been heard allows. Raises `RankError` if a rule is broken."""
        for match in self._matcher.matches():
            if isinstance(match, Pair):
                self._start_pair(match)
            else:
                self._start_collective(match)
        self._advance()
        stalled = not any(state.running for state in self._ranks) and not (self._traffic and self._traffic.network.busy)
        if stalled and not all(state.returned for state in self._ranks):
            raise self._matcher.deadlock()
        answers = {}
        for rank, state in enumerate(self._ranks):
            if state.listening and (state.awaiting is None or state.news.moves):
                answers[rank], state.news, state.listening = state.news, Answer([], []), False
        return answers

    def timeline(self) -> Timeline | None:
        return self._traffic.timeline() if self._traffic else None

    def _start_pair(self, pair: Pair) -> None:
        for request, part in ((pair.sender, pair.sent), (pair.receiver, pair.received)):
            self._ranks[request.rank].news.moves.append((request.number, part))
        if self._traffic:
            self._traffic.add_pair(pair)
        else:
            for request in pair.closed:
                self._end(request.rank, request.number, 0.0)

    def _start_collective(self, requests: list[CallRequest]) -> None:
        for request in requests:
            if request.kind == MEETING:
                self._values[request.rank, request.number] = max(each.value for each in requests)
            else:
                self._ranks[request.rank].news.moves.append((request.number, 0))
            if not self._traffic:
                self._end(request.rank, request.number, 0.0)
        if self._traffic:
            self._traffic.add_collective(requests)

    def _advance(self) -> None:
        now = time.monotonic()
        while self._traffic:
            for (rank, number), end in self._traffic.ended:
                self._end(rank, number, end)
            self._traffic.ended.clear()
            horizon = min((state.clock for state in self._ranks if state.running and now < state.due), default=math.inf)
            if not self._traffic.network.step(horizon):
                return

    def _end(self, rank: int, number: int, end: float) -> None:
        self._ranks[rank].news.ended.append((number, end, self._values.pop((rank, number), 0.0)))
        self._wake(self._ranks[rank], number, end)

    def _wake(self, state: _Rank, number: int, end: float) -> None:
        if state.awaiting == number:
            state.due = time.monotonic() + max(0.0, end - state.clock) + _PATIENCE_SECONDS
            state.awaiting, state.clock = None, max(state.clock, end)
