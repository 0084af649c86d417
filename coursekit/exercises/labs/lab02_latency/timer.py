"""Exercise 2.2: timing a device that works behind the caller's back.

The check uses a model of a GPU's queue with its own clock, so it catches the same mistakes on any machine.
"""

import math
from dataclasses import dataclass, field
from random import Random

from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.outputs import number
from coursekit.exercises.verdicts import Mistake
from coursekit.units import format_time

_MAX_CALLS = 100_000
_TOLERANCE = 1e-4


@dataclass
class _Queue:
    launch: float  # what a call costs the CPU
    duration: float  # what it costs the device
    set_up: float  # extra for the first call
    wake: float  # for the CPU to notice that the device has finished
    now: float = 100.0
    busy_until: float = 0.0
    events: list[str] = field(default_factory=list)
    readings: list[float] = field(default_factory=list)

    def op(self) -> None:
        self.now += self.launch
        self.busy_until = max(self.busy_until, self.now) + self.duration + self.set_up
        self.set_up = 0
        self._note("op")

    def synchronize(self) -> None:
        self.now = max(self.now, self.busy_until) + self.wake
        self._note("synchronize")

    def clock(self) -> float:
        self._note("clock")
        self.readings.append(self.now)
        return self.now

    def _note(self, event: str) -> None:
        self.events.append(event)
        if len(self.events) > _MAX_CALLS:
            raise Mistake("endless-loop", f"Your timer was stopped after {_MAX_CALLS:,} calls. Does its loop end?")


def _diagnose(events: list[str], repeats: int) -> None:
    """Raise the first mistake that the order of calls shows."""
    if events.count("clock") < 2:
        raise Mistake("wrong-clock", "Read the clock() that you are handed, once to start and once to stop.")
    start, stop = events.index("clock"), len(events) - 1 - events[::-1].index("clock")
    before, timed = ([event for event in part if event != "clock"] for part in (events[:start], events[start:stop]))
    if "op" not in timed:
        raise Mistake("nothing-timed", "op() was never called between your two readings of the clock.")
    if timed[-1] != "synchronize":
        raise Mistake(
            "missing-wait",
            "You timed how long the calls took to queue, not to run. Call synchronize() before you stop the clock.",
        )
    if "op" not in before:
        raise Mistake("no-warm-up", "The first call sets things up, and you timed it. Call op() before you start.")
    if before[-1] != "synchronize":
        raise Mistake(
            "warm-up-still-running",
            "The warm-up was still in the queue when you started the clock. Call synchronize() first.",
        )
    if timed.count("op") != repeats:
        raise Mistake("wrong-repeats", f"You timed {timed.count('op')} calls when `repeats` was {repeats}.")
    if timed.count("synchronize") >= repeats:
        raise Mistake(
            "waits-every-call",
            "You wait after every call, so the device sits idle while each next one is launched, and that idle time "
            "is counted. Queue all the calls, then wait once.",
        )


def _check(answer: Answer, generator: Random) -> None:
    for repeats in generator.sample(range(20, 60), 3):
        duration = generator.uniform(40e-6, 400e-6)
        queue = _Queue(launch=duration / 8, duration=duration, set_up=generator.uniform(0.2, 2), wake=duration / 10)
        got = number(call(answer, queue.op, queue.synchronize, queue.clock, repeats), "seconds per call")
        _diagnose(queue.events, repeats)
        elapsed = queue.readings[-1] - queue.readings[0]
        if math.isclose(got, elapsed, rel_tol=_TOLERANCE):
            raise Mistake("total-for-mean", "That is the time of all the calls. Divide by `repeats`.")
        if not math.isclose(got, elapsed / repeats, rel_tol=_TOLERANCE):
            raise Mistake(
                "wrong-value",
                f"The calls are in the right order, but {repeats} of them in {format_time(elapsed)} came out as "
                f"{got:.4g} s each. Return the elapsed seconds divided by `repeats`.",
            )


TIMER = Exercise(
    id="2.2",
    title="An honest timer",
    hints=(
        "The clock tells the truth about the device only when its queue is empty. You read the clock twice.",
        "In order: call `op` at least once, synchronise, read the clock, call `op` `repeats` times, synchronise, read "
        "the clock.",
    ),
    check=_check,
)
