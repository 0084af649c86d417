"""Exercises 14.3 and 14.4: an acceptance test's two instruments, on real ranks."""

from collections.abc import Callable
from random import Random

import numpy as np
import torch.distributed as dist
from numpy.typing import ArrayLike

from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer, Case, Exercise
from coursekit.exercises.labs.lab13_faults.suspects import try_suspects
from coursekit.exercises.outputs import close, name_the_mistake, number
from coursekit.exercises.timers import Timed, run_timed
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch

_SECONDS = 0.125  # what the check's timer always answers


def _flows(seed: int, ranks: int) -> list[list[tuple[int, int]]]:
    """A ring; everyone to one rank; one to everyone; and one flow, which leaves the others idle."""
    order = Random(seed).sample(range(ranks), ranks)
    ring = list(zip(order, order[1:] + order[:1], strict=True))
    inward = [(each, order[0]) for each in order[1:]]
    return [ring, inward, [flow[::-1] for flow in inward], ring[:1]]


def _time_flows(rank: int, answer: Answer, flows: list[tuple[int, int]], size: int) -> float:
    timings: list[Timed] = []

    def timer(op: Callable[[], object]) -> float:
        timings.append(run_timed(op, seen))
        timings[-1].refuse_extra_work()
        return _SECONDS

    with watch() as seen:
        rate = call(answer, flows, size, timer)
    if len(timings) != 1:
        raise Mistake("timer-misused", "Every rank must call the timer exactly once, even one that has no flow.")
    sends = timings[0].named("send")
    if len(sends) < sum(each.name == "send" for each in seen.calls):
        raise Mistake("not-timed", "Some messages were sent outside the timer. Start them inside the timed function.")
    peers, wanted = sorted(each.peer or 0 for each in sends), sorted(to for source, to in flows if source == rank)
    if peers != wanted:
        backwards = peers == sorted(source for source, to in flows if to == rank)
        advice = "The sender is first." if backwards else "Send once for each flow that starts at this rank."
        raise Mistake("wrong-flows", f"Given {flows}, it sent to {peers}, and not to {wanted}. {advice}")
    if wrong := [each.tensor.nbytes for each in sends if each.tensor.nbytes != size]:
        raise Mistake("elements-for-bytes", f"A message had {wrong[0]} bytes, not {size}. Use torch.uint8.")
    timings[0].refuse_shared_buffers()
    return number(rate, "one flow's bytes a second")


def _time_all(rank: int, answer: Answer, seed: int, size: int) -> list[float]:
    dist.barrier()  # a group's first call must include every rank, and a trial need not
    return [_time_flows(rank, answer, flows, size) for flows in _flows(seed, dist.get_world_size())]


def _check_flows(answer: Answer, generator: Random) -> None:
    seed, size = generator.randrange(2**31), 8 * generator.randrange(100, 500)
    for outcomes in rank_runs(_time_all, answer, seed, size):
        got, right = np.array(list(outcomes)), size / _SECONDS
        if not close(got, right):
            totals = [right * len(flows) for flows in _flows(seed, len(outcomes))]
            known: list[tuple[str, ArrayLike, str]] = [
                ("all-flows", totals, "That is the total of all the flows. Give one flow's rate."),
                ("both-directions", 2 * right, "You counted the bytes twice, as sent and as received."),
                ("bits-for-bytes", 8 * right, "That is in bits a second. Return bytes a second."),
                ("seconds", _SECONDS, "That is the time. Divide the size by it."),
            ]
            name_the_mistake(got, known)
            raise Mistake("wrong-value", f"{size} bytes in {_SECONDS} s make {right:g} bytes/s, on every rank.")


_MISSED = {
    "nothing-done": ("nothing-added", "did nothing at all. Compare the result with a sum that you work out yourself."),
    "rank-dropped": ("rank-dropped", "left out rank 0's tensor. Every rank's values matter, so none may be all zeros."),
    "rank-repeated": (
        "rank-repeated",
        "added rank 1's tensor twice, in place of rank 0's. Give each different values.",
    ),
    "halves-swapped": ("chunks-swapped", "put the right sums in the wrong places. Give each position its own value."),
    "one-element": ("one-rank-wrong", "was out by 1 in one element on one rank. Compare all, exactly, on each."),
}


def _sound_case(generator: Random) -> Case:
    return {"all_reduce": dist.all_reduce, "count": 2 * generator.randrange(30_000, 40_000) + 1}


def _check_sums(answer: Answer, generator: Random) -> None:
    try_suspects(answer, generator, _sound_case(generator)["count"], _MISSED)


FLOWS = Exercise(
    id="14.3",
    title="Time a trial",
    hints=(
        "Pick out the flows that this rank sends and those that it receives. Each receive needs a buffer of its own.",
        "Build the list of `P2POp`s first. The timed function calls `batch_isend_irecv` only if the list is not "
        "empty, and waits for all of it. Return `size / timer(transfer)`.",
    ),
    check=_check_flows,
)
SUMS = Exercise(
    id="14.4",
    title="Are the sums right?",
    hints=(
        "Choose values whose sum you can work out without communicating. They should differ from rank to rank and "
        "from position to position, and none should be zero.",
        "With `pattern = 1 + torch.arange(count, device=...) % 1009`, rank r can send `(r + 1) * pattern`. Count the "
        "elements that differ from the sum, and add the counts with `dist.all_reduce`.",
    ),
    check=_check_sums,
    draw=_sound_case,
)
