"""Many senders and one receiver, under five ways of dealing with a full buffer (chapter 8)."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from coursekit.errors import InputError, choose, whole_number
from coursekit.fabric.checks import Quantity, rate
from coursekit.fabric.congestion.queues import DELAY, SCHEMES, Pause, Queues, headroom
from coursekit.provenance import Origin
from coursekit.quantities import Floats, non_negative, positive
from coursekit.units import MB, format_size, format_time

PACKET = 4096  # bytes
MOST_SENDERS = 32
MOST_TICKS = 400_000
_SAMPLE_TICKS = 10


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Incast:
    """One run, in seconds and bytes. What was `sent` is delivered, dropped, discarded or still `in_flight`."""

    scheme: str
    time: float
    ideal: float  # if the receiver's link were never idle or wasted
    victim_share: float  # of its link's rate, for a flow that only shares the way to the second switch
    pauses: int
    sent: int
    dropped: int
    discarded: int  # reached the receiver out of order
    in_flight: int
    times: Floats  # when the next two were sampled
    queue: Floats  # waiting for the receiver's link
    delivered: Floats  # so far: a row for each time, a column for each sender, and a last one for the victim
    origin: Origin = Origin.MODEL

    def __repr__(self) -> str:
        time = f"{format_time(self.time)} ({format_time(self.ideal)} at best)"
        harm = f"{format_size(self.dropped)} dropped, victim at {self.victim_share:.0%}"
        return f"{self.origin}, {self.scheme}: {time}, {harm}"


def simulate_incast(
    scheme: Literal["drop", "credits", "pfc", "dcqcn", "admission"],
    *,
    senders: int = 8,
    size: float = 4 * MB,
    bandwidth: Quantity = 50e9,
    buffer: float = 2 * MB,
    stagger: float = 0,
    seed: int = 0,
) -> Incast:
    """Each sender has `size` bytes for one receiver, and starts `stagger` seconds after the one before.

    `drop` drops at a full `buffer`, and senders go back to the lost packet. `credits` and `pfc` stop the link
    before it. `dcqcn` and `admission` add to PFC: the first slows senders whose packets met a queue, and in the second
    the receiver asks for each packet.
    """
    name, senders = choose("scheme", scheme, SCHEMES), whole_number(senders, "senders", most=MOST_SENDERS)
    tick = PACKET / rate(bandwidth, "bandwidth")
    size, buffer, stagger = (
        float(positive(size, "size")),
        float(positive(buffer, "buffer")),
        float(non_negative(stagger, "stagger")),
    )
    if senders * (size / PACKET + stagger / tick) > MOST_TICKS or not math.isfinite(buffer):
        raise InputError(f"a run can last {MOST_TICKS:,} packets of {PACKET} bytes, with a finite buffer. Send less.")
    least = (headroom(senders + 1, DELAY) if SCHEMES[name] is Pause else 0) + 1
    if buffer < least * PACKET:
        raise InputError(f"with {senders} senders, {name} needs a buffer of at least {least * PACKET:,} bytes.")
    packets, starts = math.ceil(size / PACKET), [round(index * stagger / tick) for index in range(senders)]
    run = Queues(name, packets, starts, int(buffer // PACKET), whole_number(seed, "seed", least=0))
    samples = []
    while min(run.received[:-1]) < packets:
        if run.now % _SAMPLE_TICKS == 0:
            samples.append(_sample(run))
        if run.now > MOST_TICKS:
            raise InputError(f"the senders had not finished after {MOST_TICKS:,} packets' time. Send less.")
        run.tick()
    table = np.array([*samples, _sample(run)], dtype=float)
    return Incast(
        scheme=name,
        time=run.now * tick,
        ideal=max(start + (senders - index) * packets for index, start in enumerate(starts)) * tick,
        victim_share=run.received[-1] / (run.now - 2 * DELAY),
        pauses=run.trunk_gate.pauses,
        sent=run.counts["sent"] * PACKET,
        dropped=run.counts["dropped"] * PACKET,
        discarded=run.counts["discarded"] * PACKET,
        in_flight=run.in_flight * PACKET,
        times=table[:, 0] * tick,
        queue=table[:, 1] * PACKET,
        delivered=table[:, 2:] * PACKET,
    )


def _sample(run: Queues) -> list[int]:
    return [run.now, len(run.outputs[0]), *run.received]
