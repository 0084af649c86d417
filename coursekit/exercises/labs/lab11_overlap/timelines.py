"""Exercises 11.1 and 11.5: exposed communication, predicted from a queue and read from a trace."""

from random import Random

import numpy as np

from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.outputs import close, name_the_mistake, number
from coursekit.exercises.verdicts import Mistake
from coursekit.quantities import Floats
from coursekit.readers.traces.intervals import duration, without

_CASES = 12


def _tails(ready: list[float], durations: list[float]) -> list[float]:
    """The right answer, and then the answers of `_TAIL_SLIPS`."""
    # Some bucket is the last to find the queue empty, and the rest follow it without a gap.
    end = max(start + sum(durations[index:]) for index, start in enumerate(ready))
    unqueued = max(np.add(ready, durations))
    ends = [end, unqueued, ready[0] + sum(durations), ready[-1] + durations[-1], ready[-1] + sum(durations)]
    return [*(each - ready[-1] for each in ends), end]


_TAIL_SLIPS = {
    "no-queue": "Your buckets travel side by side. A bucket cannot start until the one before it has ended.",
    "sent-before-ready": "Your buckets go back to back. A bucket cannot start until its gradients exist.",
    "last-bucket-only": "That is the last bucket's own time. It may also have to wait for those ahead of it.",
    "no-overlap": "That is all of the communication. Some of it happens while the backward pass is still running.",
    "end-for-tail": "That is when the last bucket arrives. Subtract the time at which the backward pass ended.",
}


def _check_tail(answer: Answer, generator: Random) -> None:
    cases = []
    for index in range(_CASES):
        count, longest = generator.randrange(3, 8), (6, 20, 60)[index % 3]
        ready = sorted(each / 1000 for each in generator.sample(range(1, 100), count))
        cases.append((ready, [generator.randrange(1, longest) / 1000 for _ in ready]))
    # One long bucket after an idle spell, so that no slip is right on every case.
    cases.append(([0.01, 0.05, 0.06], [0.005, generator.randrange(30, 60) / 1000, 0.005]))
    got = [number(call(answer, list(ready), list(durations)), "seconds") for ready, durations in cases]
    right, *slips = np.transpose([_tails(*case) for case in cases])
    for (ready, durations), value, wanted in zip(cases, got, right, strict=True):
        if not close(value, wanted):
            name_the_mistake(got, zip(_TAIL_SLIPS, slips, _TAIL_SLIPS.values(), strict=True))
            raise Mistake(
                "wrong-value", f"With {ready=} and {durations=}, it gave {value:.4g} where {wanted:.4g} is right."
            )


def _stretches(generator: Random, count: int) -> Floats:
    return np.array([each / 1000 for each in sorted(generator.sample(range(100), 2 * count))]).reshape(count, 2)


def _check_hidden(answer: Answer, generator: Random) -> None:
    cases = [(_stretches(generator, generator.randrange(3, 7)), _stretches(generator, 3)) for _ in range(_CASES)]
    # Two collectives beside one stretch of compute, one beside two, and one beside none, whatever was drawn.
    cases.append((np.array([[0, 5], [6, 8], [9, 12]]) / 100, np.array([[1, 2], [3, 4], [7, 10], [13, 14]]) / 100))
    got = [number(call(answer, compute.copy(), sending.copy()), "a share from 0 to 1") for compute, sending in cases]
    computing, total, exposed = np.transpose(
        [(duration(compute), duration(sending), duration(without(sending, compute))) for compute, sending in cases]
    )
    hidden = total - exposed
    for (compute, sending), value, wanted in zip(cases, got, hidden / total, strict=True):
        if np.isclose(value, wanted, rtol=0, atol=1e-4):
            continue
        slips = [
            ("exposed-for-hidden", exposed / total, "That is the share that was exposed. Return the rest."),
            ("share-of-compute", hidden / computing, "Divide by the communication's time, and not by the compute's."),
            ("seconds-for-share", hidden, "That is the hidden time in seconds. Divide it by all of the communication."),
            ("per-cent", 100 * hidden / total, "Return a share from 0 to 1, and not a percentage."),
        ]
        for name, result, feedback in slips:
            if np.allclose(got, result):
                raise Mistake(name, feedback)
        if min(got) < 0:
            raise Mistake("negative-overlap", "Two stretches that do not meet share no time, and never less than none.")
        raise Mistake(
            "wrong-value",
            f"With compute {compute.tolist()} and communication {sending.tolist()}, it gave {value:.4g} where "
            f"{wanted:.4g} is right. One collective may run beside several stretches of compute.",
        )


TAIL = Exercise(
    id="11.1",
    title="The exposed tail",
    hints=(
        "Keep one number: the time at which the queue will next be free. A bucket starts then, or when it is ready, "
        "whichever is later.",
        "For each bucket, `free = max(free, ready_at) + duration`. The tail is `free - ready[-1]`.",
    ),
    check=_check_tail,
)
HIDDEN = Exercise(
    id="11.5",
    title="Read a trace",
    hints=(
        "Two stretches share the time from the later of their starts to the earlier of their ends, if that is "
        "positive.",
        "For each `start, end` of communication, add up "
        "`(np.minimum(compute[:, 1], end) - np.maximum(compute[:, 0], start)).clip(0)`.",
    ),
    check=_check_hidden,
)
