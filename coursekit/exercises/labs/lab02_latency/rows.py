"""Exercises 2.3 and 2.4: one row of a benchmark's table, on real ranks."""

from collections.abc import Callable
from random import Random

import numpy as np
import torch
import torch.distributed as dist

from coursekit import collectives
from coursekit.exercises.calling import call, rank_runs
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.outputs import close, name_the_mistake, number, pair
from coursekit.exercises.timers import Timed, run_timed
from coursekit.exercises.verdicts import Mistake
from coursekit.exercises.watching import watch
from coursekit.quantities import Floats
from coursekit.runtime.selection import MOST_RANKS
from coursekit.units import GB


def _times(seed: int, ranks: int) -> Floats:
    """A row for each rank, and a column for each call. Every rank is the slowest in one."""
    return np.random.default_rng(seed).uniform(1e-4, 2e-4, (ranks, ranks)) + 3e-4 * np.eye(ranks)


def _agree(rank: int, answer: Answer, seed: int) -> list[float]:
    outcomes = []
    for seconds in _times(seed, dist.get_world_size())[rank].tolist():
        with watch():
            agreed = call(answer, seconds)
        if isinstance(agreed, torch.Tensor):
            raise Mistake("wrong-type", "You returned a tensor. Return a Python float, which .item() gives.")
        outcomes.append(number(agreed, "the slowest rank's seconds"))
    return outcomes


def _check_slowest(answer: Answer, generator: Random) -> None:
    seed = generator.randrange(2**31)
    for outcomes in rank_runs(_agree, answer, seed):
        _judge_slowest(_times(seed, len(outcomes)), np.array(list(outcomes)))


def _judge_slowest(own: Floats, got: Floats) -> None:
    if close(got, own.max(axis=0)):
        return
    known = [
        ("own-time", own, "Each rank returned its own time. Return what the collective left in the tensor."),
        ("sum-for-max", own.sum(axis=0), "That is the sum, all_reduce's default. Pass op=dist.ReduceOp.MAX."),
        ("mean-for-max", own.mean(axis=0), "That is the mean. A collective ends when its slowest rank does."),
        ("min-for-max", own.min(axis=0), "That is the fastest rank. The slowest has the largest time."),
        ("rank-zero", own[0], "That is rank 0's time, and rank 0 is not always the slowest."),
        ("integer-tensor", 0, "The time was rounded to zero. Put it in a floating-point tensor."),
    ]
    name_the_mistake(got, known)
    if close(got[0], own.max(axis=0)):
        raise Mistake("root-only", "Only rank 0 has the answer. Use all_reduce, so that every rank gets it.")
    raise Mistake("wrong-value", "Every rank should return the largest of the times that the ranks were given.")


def _inspect(timed: Timed, size: int) -> None:
    if [made.name for made in timed.calls] != ["allreduce"] * 2:
        raise Mistake("not-one-all-reduce", "Hand the timer a function that makes one all_reduce, and no other call.")
    first, second = (made.tensor for made in timed.calls)
    if first.nbytes == size * first.element_size() != size:
        raise Mistake(
            "elements-for-bytes",
            f"Your tensor has `size` elements, so it holds {first.element_size()} times too many bytes.",
        )
    if first.nbytes != size:
        raise Mistake("wrong-size", f"Asked for {size:,} bytes, you all-reduced {first.nbytes:,}.")
    if first.data_ptr() != second.data_ptr():
        raise Mistake("allocation-timed", "Each timed call makes a new tensor. Make it once, before the timing.")
    timed.refuse_extra_work()


def _row(rank: int, answer: Answer, size: int, seconds: float) -> tuple[float, float]:
    timings: list[Timed] = []

    def timer(op: Callable[[], object]) -> float:
        # In the lab this is the learner's own timer, which waits for no handle.
        timings.append(run_timed(op, seen, repeats=2, waits=False))
        _inspect(timings[-1], size)
        return seconds

    with watch() as seen:
        got = call(answer, size, timer)
    if not timings:
        raise Mistake("timer-unused", "Get the time from the `timer` that you are handed.")
    return pair(got, "(seconds, busbw in bytes per second)")


def _check_row(answer: Answer, generator: Random) -> None:
    size, seconds = generator.randrange(8, 64) * 1024, generator.uniform(2e-5, 2e-4)
    for outcomes in rank_runs(_row, answer, size, seconds):
        times, got = np.array(list(outcomes)).T
        _judge_row(size, seconds, times, got)


def _judge_row(size: int, seconds: float, times: Floats, got: Floats) -> None:
    right, algbw = collectives.busbw("all_reduce", size, seconds, len(got)), collectives.algbw(size, seconds)
    if not close(times, seconds):
        raise Mistake("wrong-time", "The first number should be the timer's result, unchanged: (seconds, busbw).")
    if close(got, right):
        return
    # The factor is 1 for two ranks, so leaving it out and fixing n at 2 give the same number.
    factor = f"busbw is algbw times 2(n-1)/n, where n is dist.get_world_size(): here {len(got)}."
    known = [
        ("algbw-for-busbw", algbw, f"That is algbw, size over time. {factor}"),
        ("one-lap", right / 2, "(n-1)/n is the factor for one lap of the ring. An all-reduce makes two."),
        ("large-n-limit", 2 * algbw, "2 is the limit for many ranks. Use the exact 2(n-1)/n."),
        ("both-directions", 2 * right, "You summed both directions. busbw counts the bytes sent, not those received."),
        ("bits-for-bytes", 8 * right, "That is in bits a second. Return bytes a second."),
        ("gigabytes", right / GB, "That is in GB/s. Return bytes a second."),
        ("elements-for-bytes", right / 4, "You divided elements by the time. Use the size in bytes."),
        *(
            ("fixed-rank-count", collectives.busbw("all_reduce", size, seconds, n), f"You took n to be {n}. {factor}")
            for n in range(3, MOST_RANKS + 1)
        ),
    ]
    name_the_mistake(got, known)
    raise Mistake(
        "wrong-value",
        f"For {size:,} bytes in {seconds:.3g} s on {len(got)} ranks, you gave a busbw of {got[0]:.4g} where "
        f"{right:.4g} is right.",
    )


SLOWEST = Exercise(
    id="2.3",
    title="The slowest rank",
    hints=(
        "Collectives work on tensors, and NCCL only on tensors that live on `runtime.device()`.",
        "`dist.all_reduce` takes `op=dist.ReduceOp.MAX`, and `.item()` turns a one-element tensor into a float.",
    ),
    check=_check_slowest,
)
ROW = Exercise(
    id="2.4",
    title="One row of the table",
    hints=(
        "A float32 is 4 bytes. Make the tensor once, on `runtime.device()`. Zeros stay finite however often they are "
        "summed.",
        "`timer(lambda: dist.all_reduce(tensor))` gives the seconds. busbw is `size / seconds * 2 * (n - 1) / n`.",
    ),
    check=_check_row,
)
