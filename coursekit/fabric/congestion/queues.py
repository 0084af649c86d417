"""Two switches and their senders, tick by tick (chapter 8).

    senders ──┐                     ┌── the receiver
              ├─ first ═══ second ──┤
    victim ───┘        trunk        └── the victim's receiver

The trunk is as wide as all of the senders together, so the only real shortage is the receiver's own link.
A gate is how a buffer guards the link that feeds it. News of the buffer takes a link's delay to get back.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

WINDOW = 128  # packets not yet acknowledged: nearly twice what keeps an empty path full
# DCQCN's rules, with its timers and steps made several times quicker so that a short run shows them.
_GAIN = 1 / 16
_RECOVERY_TICKS = 150
_FAST_RECOVERIES = 5
_INCREASE = 0.01
_LEAST_RATE = 0.005


class Gate:
    """No guard at all: the link is always open, and a full buffer drops."""

    def __init__(self, buffer: int, width: int, delay: int) -> None:
        self.room: float = math.inf  # packets that may be sent now
        self.pauses = 0

    def use(self) -> None:
        self.room -= 1

    def tick(self, held: int, freed: int) -> None:
        """Hear that the buffer holds so many packets, and that so many have just left it."""


class Credits(Gate):
    """InfiniBand: the sender counts the buffer's free places."""

    def __init__(self, buffer: int, width: int, delay: int) -> None:
        super().__init__(buffer, width, delay)
        self.room, self._returning = buffer, deque([0] * delay)

    def tick(self, held: int, freed: int) -> None:
        self._returning.append(freed)
        self.room += self._returning.popleft()


class Pause(Gate):
    """Ethernet's PFC: the buffer calls a halt while it still has headroom for all that is on its way."""

    def __init__(self, buffer: int, width: int, delay: int) -> None:
        super().__init__(buffer, width, delay)
        self._stop_at = buffer - headroom(width, delay)
        self._calls = deque([False] * delay)

    def tick(self, held: int, freed: int) -> None:
        was_paused = self._calls[-1]
        self._calls.append(held > (self._stop_at * 3 / 4 if was_paused else self._stop_at))
        self.pauses += self._calls[-1] and not was_paused
        self.room = 0 if self._calls.popleft() else math.inf


def headroom(width: int, delay: int) -> int:
    """The packets that a link of `width` packets a tick can deliver between a call to pause and its effect."""
    return width * 2 * (delay + 1)


@dataclass
class Sender:
    """Rates are shares of the link's. A tick is the time of one packet."""

    packets: float
    start: int
    grants: float  # packets that the receiver has asked for
    timeout: int  # ticks of silence before it goes back by itself
    next_packet: int = 0
    acknowledged: int = 0
    last_news: int = 0
    rate: float = 1
    target: float = 1  # the rate before the last cut
    alarm: float = 1  # DCQCN's alpha: how often it has lately been told to slow down
    quiet_ticks: int = 0
    allowance: float = 0

    def send(self, now: int, link_is_open: bool) -> int | None:
        """The number of the packet that it sends in this tick, if any."""
        self._recover()
        if self.next_packet == self.acknowledged:
            self.last_news = now
        elif now - self.last_news > self.timeout:
            self.go_back(now, self.acknowledged)
        self.allowance = min(self.allowance, 1) + self.rate
        if not (
            link_is_open and now >= self.start and self.next_packet < min(self.packets, self.acknowledged + WINDOW)
        ):
            return None
        if self.allowance < 1 or self.grants < 1:
            return None
        self.allowance, self.grants, self.next_packet = self.allowance - 1, self.grants - 1, self.next_packet + 1
        return self.next_packet - 1

    def acknowledge(self, now: int, received: int) -> None:
        self.acknowledged, self.last_news = received, now
        self.next_packet = max(self.next_packet, received)

    def go_back(self, now: int, received: int) -> None:
        """Go-back-N: everything from the missing packet on is sent again."""
        self.acknowledged, self.next_packet, self.last_news = received, received, now

    def grant(self, now: int, received: int) -> None:
        self.grants += 1

    def slow_down(self, now: int, received: int) -> None:
        self.target, self.rate = self.rate, max(self.rate * (1 - self.alarm / 2), _LEAST_RATE)
        self.alarm, self.quiet_ticks = self.alarm + _GAIN * (1 - self.alarm), 0

    def _recover(self) -> None:
        """After each quiet spell, go half-way back to the old rate; after several, aim a little higher."""
        self.quiet_ticks += 1
        if self.rate < 1 and self.quiet_ticks % _RECOVERY_TICKS == 0:
            self.alarm *= 1 - _GAIN
            if self.quiet_ticks > _FAST_RECOVERIES * _RECOVERY_TICKS:
                self.target = min(self.target + _INCREASE, 1)
            self.rate = (self.rate + self.target) / 2


SCHEMES: dict[str, type[Gate]] = {"drop": Gate, "credits": Credits, "pfc": Pause, "dcqcn": Pause, "admission": Pause}
DELAY = 12  # ticks on each link: about a microsecond at 400 Gb/s
_WAY_BACK = 3 * DELAY
_INPUT_BUFFER = 2 * headroom(1, DELAY)
_MARK_FROM, _MARK_ALL, _MARK_CHANCE = 20, 200, 0.1  # ECN's ramp, in packets queued
_NOTICE_TICKS = 100  # a receiver tells a sender to slow down at most this often


class Packet(NamedTuple):
    flow: int
    number: int


class Queues:
    """The last flow is the victim, which always has more to send."""

    def __init__(self, scheme: str, packets: int, starts: Sequence[int], buffer: int, seed: int) -> None:
        self.scheme, self.buffer, self.random, self.now = scheme, buffer, Random(seed), 0
        timeout = 2 * (buffer + len(starts) * _INPUT_BUFFER + _WAY_BACK)  # longer than any wait in a queue
        self.senders = [Sender(packets, start, 0 if scheme == "admission" else math.inf, timeout) for start in starts]
        self.senders.append(Sender(math.inf, 0, math.inf, timeout))
        self.victim, flows = len(starts), range(len(self.senders))
        self.host_gates = [SCHEMES[scheme](_INPUT_BUFFER, 1, DELAY) for _ in flows]
        self.trunk_gate = SCHEMES[scheme](buffer, len(flows), DELAY)
        self.wires: list[deque[list[Packet]]] = [deque([] for _ in range(DELAY)) for _ in range(2)]
        self.inputs: list[deque[Packet]] = [deque() for _ in flows]
        self.outputs: list[deque[Packet]] = [deque(), deque()]
        self.turn = deque(flows)
        self.replies: defaultdict[int, list[tuple[Callable[[int, int], None], int]]] = defaultdict(list)
        self.received, self.granted = [0 for _ in flows], [0 for _ in starts]
        self.asked_again, self.noticed = [False for _ in flows], [-math.inf for _ in flows]
        self.counts: Counter[str] = Counter()

    @property
    def in_flight(self) -> int:
        return sum(map(len, [*self.wires[0], *self.wires[1], *self.inputs, *self.outputs]))

    def tick(self) -> None:
        for act, received in self.replies.pop(self.now, ()):
            act(self.now, received)
        self._second_switch(self._travel(1, self._first_switch(self._travel(0, self._send()))))
        if self.scheme == "admission":
            self._admit_one()
        self.now += 1

    def _travel(self, wire: int, entering: list[Packet]) -> list[Packet]:
        self.wires[wire].append(entering)
        return self.wires[wire].popleft()

    def _send(self) -> list[Packet]:
        sent = []
        for flow, (sender, gate) in enumerate(zip(self.senders, self.host_gates, strict=True)):
            if (number := sender.send(self.now, gate.room > 0)) is not None:
                gate.use()
                sent.append(Packet(flow, number))
        self.counts["sent"] += len(sent)
        return sent

    def _first_switch(self, arriving: list[Packet]) -> list[Packet]:
        for packet in arriving:
            self._store(packet, self.inputs[packet.flow], len(self.inputs[packet.flow]) < _INPUT_BUFFER)
        leaving = []
        for flow in list(self.turn):
            served = bool(self.inputs[flow]) and self.trunk_gate.room > 0
            if served:
                self.trunk_gate.use()
                leaving.append(self.inputs[flow].popleft())
                self.turn.remove(flow)
                self.turn.append(flow)
            self.host_gates[flow].tick(len(self.inputs[flow]), served)
        return leaving

    def _second_switch(self, arriving: list[Packet]) -> None:
        self.random.shuffle(arriving)
        for packet in arriving:
            queue = self.outputs[packet.flow == self.victim]
            # A lossless switch charges a packet to the link that it came by, whatever its destination.
            held = len(queue) if self.scheme == "drop" else sum(map(len, self.outputs))
            self._store(packet, queue, held < self.buffer)
        busy = [queue for queue in self.outputs if queue]
        for queue in busy:
            self._receive(queue.popleft(), len(queue))
        self.trunk_gate.tick(sum(map(len, self.outputs)), len(busy))

    def _store(self, packet: Packet, queue: deque[Packet], fits: bool) -> None:
        if fits:
            queue.append(packet)
        else:
            self.counts["dropped"] += 1

    def _receive(self, packet: Packet, behind: int) -> None:
        flow, sender = packet.flow, self.senders[packet.flow]
        if packet.number == self.received[flow]:
            self.received[flow] += 1
            self.asked_again[flow] = False
            self._reply(sender.acknowledge, flow)
        else:
            self.counts["discarded"] += 1
            # One request for each gap. If the packet is lost again, the sender must wait for its timer.
            if packet.number > self.received[flow] and not self.asked_again[flow]:
                self.asked_again[flow] = True
                self._reply(sender.go_back, flow)
        if self.scheme == "dcqcn" and self._is_marked(behind) and self.now - self.noticed[flow] >= _NOTICE_TICKS:
            self.noticed[flow] = self.now
            self._reply(sender.slow_down, flow)

    def _is_marked(self, queued: int) -> bool:
        ramp = _MARK_CHANCE * (queued - _MARK_FROM) / (_MARK_ALL - _MARK_FROM)
        return queued > _MARK_ALL or self.random.random() < ramp

    def _admit_one(self) -> None:
        """The receiver asks for one packet in each tick, which is all that its link can take, from each in turn."""
        waiting = [
            flow
            for flow, sender in enumerate(self.senders[: self.victim])
            if self.now >= sender.start and self.granted[flow] < sender.packets
        ]
        if waiting:
            flow = waiting[self.now % len(waiting)]
            self.granted[flow] += 1
            self._reply(self.senders[flow].grant, flow)

    def _reply(self, act: Callable[[int, int], None], flow: int) -> None:
        self.replies[self.now + _WAY_BACK].append((act, self.received[flow]))
