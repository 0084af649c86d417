"""Max-min fair sharing: no flow can go faster without slowing one that is already no faster (chapter 4)."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from coursekit.fabric.routing import Crossings
from coursekit.fabric.topology import Topology
from coursekit.quantities import Floats, Ints, Mask

_MANY_CROSSINGS = 50_000
_TIE = 1e-9  # rates and times this close, relatively, differ only by rounding
_CLOCK_TIE = 1e-14  # the same, for a short step late in a long run


def fair_rates(crossings: Crossings, capacity: Floats) -> tuple[Floats, int]:
    """Each flow's rate by progressive filling, and the work done, in crossings visited.

    Every link offers its flows equal parts of what it has left. Where none of them gets a lower offer elsewhere, that
    link is their bottleneck and their rates are settled. The others then share what remains.
    """
    rates, waiting, work = np.empty(len(crossings.lengths)), np.arange(len(crossings.lengths)), 0
    while waiting.size:
        link, firsts = crossings.link, crossings.firsts()
        work += len(link)
        demand = np.bincount(link, crossings.share, len(capacity))
        offer = np.divide(capacity, demand, out=np.full(len(capacity), np.inf), where=demand > 0)
        if len(link) > _MANY_CROSSINGS:
            # A short cut for large regular traffic, where the tightest links alone settle most of the flows.
            level = offer.min()
            unsettled = ~np.logical_or.reduceat((offer <= level * (1 + _TIE))[link], firsts)
            if unsettled.mean() < 0.5:
                rates[waiting] = level
                crossings, waiting = crossings.of(unsettled), waiting[unsettled]
                capacity = capacity - level * (demand - np.bincount(crossings.link, crossings.share, len(capacity)))
                continue
        offers = offer[link]
        rates[waiting] = lowest = np.minimum.reduceat(offers, firsts)
        has_slack = np.zeros(len(capacity), dtype=bool)
        has_slack[link[np.repeat(lowest * (1 + _TIE), crossings.lengths) < offers]] = True
        unsettled = np.logical_and.reduceat(has_slack[link], firsts)
        if not unsettled.any():
            break
        capacity = capacity - np.bincount(link, crossings.each(lowest * ~unsettled), len(capacity))
        crossings, waiting = crossings.of(unsettled), waiting[unsettled]
    return rates, work


class Flows:
    """The event loop: step from each start or finish to the next, sharing the links afresh.

    The arrays have an entry for each flow that has not finished. `work` counts the crossings visited so far.
    """

    def __init__(self, crossings: Crossings, capacity: Floats, sizes: Floats, ready: Floats) -> None:
        self.now, self.work = 0.0, 0
        self.numbers, self.capacity = np.arange(len(sizes)), capacity
        self._crossings, self._left, self._ready, self._rates = crossings, sizes.copy(), ready, np.zeros(len(sizes))
        self._unchanged_below = 0.0  # flows slower than this keep their rates

    def add(self, numbers: Sequence[int], routes: Sequence[Ints], sizes: ArrayLike, ready: ArrayLike) -> None:
        """More flows, on one route each. Those already here must have one route each too."""
        lengths = np.concatenate([self._crossings.lengths, [len(route) for route in routes]])
        self._crossings = Crossings(lengths, np.concatenate([self._crossings.link, *routes]), None)
        self.numbers = np.concatenate([self.numbers, numbers])
        self._left, self._ready = np.concatenate([self._left, sizes]), np.concatenate([self._ready, ready])
        self._rates = np.concatenate([self._rates, np.zeros(len(numbers))])
        self._unchanged_below = 0.0

    def step(self, horizon: float = np.inf) -> Ints | None:
        """Go to the next event, and give the numbers of the flows that finish at it. None if it is past `horizon`."""
        started = self._ready <= self.now
        self._share(started & (self._rates >= self._unchanged_below))
        needs = np.divide(self._left, self._rates, out=np.full(len(started), np.inf), where=started)
        next_start = np.inf if started.all() else self._ready[~started].min()
        step = min(needs.min(), next_start - self.now)
        arrivals = step == next_start - self.now
        if (moment := next_start if arrivals else self.now + step) > horizon:
            return None
        done = needs <= step * (1 + _TIE) + moment * _CLOCK_TIE
        finished: Ints = self.numbers[done]
        self.now = float(moment)
        self._left -= self._rates * step
        # A departure cannot change the rate of any flow that was slower. An arrival can change them all.
        self._unchanged_below = 0.0 if moment >= next_start else self._rates[done].min() * (1 - 1e-6)
        if finished.size:
            stay = ~done
            self.numbers, self._crossings = self.numbers[stay], self._crossings.of(stay)
            self._left, self._rates, self._ready = self._left[stay], self._rates[stay], self._ready[stay]
        return finished

    def _share(self, affected: Mask) -> None:
        crossings, spare = self._crossings, self.capacity
        if affected.any():
            if self._unchanged_below:
                spare = spare - np.bincount(crossings.link, crossings.each(self._rates * ~affected), len(spare))
            self._rates[affected], work = fair_rates(crossings.of(affected), spare)
            self.work += work + len(crossings.link)
        self._unchanged_below = np.inf


def finish_times(crossings: Crossings, capacity: Floats, sizes: Floats, ready: Floats, budget: float) -> Floats | None:
    """When each flow ends, where all of them are known beforehand. None if the work passes `budget`."""
    # Counting from the first start keeps short flows from being lost in the rounding of a late clock.
    finish, origin = np.empty(len(sizes)), ready.min()
    flows = Flows(crossings, capacity, sizes, ready - origin)
    while flows.numbers.size:
        finished = flows.step()
        finish[finished] = origin + flows.now
        if flows.work > budget:
            return None
    return finish


def alone(crossings: Crossings, capacity: Floats, sizes: Floats) -> Floats:
    """How long each flow would take with the network to itself."""
    return np.maximum.reduceat(crossings.each(sizes) / capacity[crossings.link], crossings.firsts())


def busiest_link_bound(crossings: Crossings, capacity: Floats, sizes: Floats, ready: Floats, load: Floats) -> Floats:
    """When each flow's busiest link could at best be empty. The latest of these is a lower bound on the whole."""
    opens = np.full(len(capacity), ready.max())
    if ready.min() < ready.max():
        np.minimum.at(opens, crossings.link, np.repeat(ready, crossings.lengths))
    drained = np.maximum.reduceat((opens + load / capacity)[crossings.link], crossings.firsts())
    return np.maximum(drained, ready + alone(crossings, capacity, sizes))


class FlowTask(NamedTuple):
    """Starts when the tasks in `after` have ended. With no `pair` it only joins them; with one, it is a flow."""

    after: tuple[int, ...]
    pair: tuple[int, int] | None = None
    size: int = 0


class FlowGraph:
    """Flows that wait for each other, taken as they come. Each waits out its fixed route's latency, and then shares."""

    def __init__(self, topology: Topology, on_end: Callable[[int], None] = lambda task: None) -> None:
        self.topology = topology
        self.tasks: list[FlowTask] = []
        self.starts: list[float] = []
        self.ends: list[float | None] = []
        self._on_end = on_end
        self._blockers: dict[int, int] = {}
        self._followers: dict[int, list[int]] = {}
        self._flows = Flows(Crossings(np.zeros(0, int), np.zeros(0, int), None), *np.zeros((3, 0)))
        self._starting: list[tuple[int, Ints, int, float]] = []  # for `Flows.add`, at the next step
        self._routes: dict[tuple[int, int], tuple[Ints, float]] = {}
        self._links: dict[int, int] = {}  # those in use, renumbered, so that a large fabric costs no more

    @property
    def busy(self) -> bool:
        return bool(self._starting or self._flows.numbers.size)

    def add(
        self, after: Iterable[int | None], pair: tuple[int, int] | None = None, size: int = 0, *, not_before: float = 0
    ) -> int:
        """Add a task, and give its number."""
        number, task = len(self.tasks), FlowTask(tuple(other for other in after if other is not None), pair, size)
        self.tasks.append(task)
        self.starts.append(not_before)
        self.ends.append(None)
        unfinished = [other for other in task.after if self.ends[other] is None]
        for other in unfinished:
            self._followers.setdefault(other, []).append(number)
        if unfinished:
            self._blockers[number] = len(unfinished)
        elif (end := self._start(number)) is not None:
            self._end(number, end)
        return number

    def step(self, horizon: float = np.inf) -> bool:
        """Go to the next moment at which a flow starts or ends, unless there is none by `horizon`."""
        if self._starting:
            self._flows.add(*zip(*self._starting, strict=True))
            self._starting.clear()
        if not self.busy or (finished := self._flows.step(horizon)) is None:
            return False
        for number in finished.tolist():
            self._end(number, self._flows.now)
        return True

    def _start(self, number: int) -> float | None:
        """The task's end, if that does not depend on other traffic."""
        task = self.tasks[number]
        start = self.starts[number] = max([self.starts[number], *(self.ends[other] or 0.0 for other in task.after)])
        if task.pair is None:
            return start
        route, latency = self._route(task.pair)
        if not task.size:
            return start + latency
        self._starting.append((number, route, task.size, start + latency))
        return None

    def _end(self, first: int, moment: float) -> None:
        """End a task, and start those that waited only for it. Some of those end at once in their turn."""
        ended = [(first, moment)]
        while ended:
            number, moment = ended.pop()
            self.ends[number] = moment
            self._on_end(number)
            for follower in self._followers.pop(number, ()):
                self._blockers[follower] -= 1
                if not self._blockers[follower]:
                    del self._blockers[follower]
                    if (end := self._start(follower)) is not None:
                        ended.append((follower, end))

    def _route(self, pair: tuple[int, int]) -> tuple[Ints, float]:
        if pair not in self._routes:
            route = self.topology.route(*pair)
            renumbered = [self._links.setdefault(link, len(self._links)) for link in route.tolist()]
            self._routes[pair] = np.array(renumbered), float(self.topology.latency[route].sum())
            self._flows.capacity = self.topology.bandwidth[list(self._links)]
        return self._routes[pair]
