"""Exercises 1.1 and 1.2: the chapter's formulas."""

from random import Random

from coursekit import collectives, training
from coursekit.exercises.exercise import Case, Exercise
from coursekit.exercises.formulas import Slip, formula_check, scaled


def _job(generator: Random) -> Case:
    return {
        "parameters": generator.randrange(2, 14) * 10**9,
        "ranks": generator.choice([3, 4, 6, 8, 12, 16]),
        "link_gbits": generator.choice([25, 50, 100, 200, 400]),
        "compute_seconds": generator.randrange(6, 31) / 10,
    }


def _step_seconds(
    parameters: float,
    ranks: int,
    link_gbits: float,
    compute_seconds: float,
    *,
    volume: float = 1,
    overlap: float = 2 / 3,
    unclamped: bool = False,
) -> float:
    all_reduce = collectives.collective_time(
        "all_reduce", 2 * parameters * volume, ranks, bandwidth=link_gbits * 1e9 / 8
    )
    if unclamped:
        return float((1 - overlap) * compute_seconds + all_reduce)
    return float(training.overlapped_time(compute_seconds, all_reduce, overlap=overlap))


def _with_factor(case: Case, factor: float) -> Case:
    return scaled("volume", factor / collectives.bus_factor("all_reduce", case["ranks"]))(case)


_STEP_SLIPS = (
    Slip("bits-for-bytes", "You took bits for bytes. The link is in Gb/s: divide by 8.", scaled("link_gbits", 8)),
    Slip("missing-giga", "The link is in gigabits a second: multiply by 1e9.", scaled("link_gbits", 1e-9)),
    Slip(
        "half-the-bytes",
        "Your all-reduce moves half the bytes that it should. There are two separate 2s: each gradient is 2 bytes, "
        "and each rank sends 2(n-1)/n of the buffer.",
        scaled("volume", 0.5),
    ),
    Slip(
        "twice-the-bytes",
        "Your all-reduce takes twice as long as it should. A gradient is 2 bytes here, and the link sends and "
        "receives at the same time, so count one direction only.",
        scaled("volume", 2),
    ),
    Slip("buffer-sent-once", "An all-reduce sends 2(n-1)/n times the buffer, not once.", lambda c: _with_factor(c, 1)),
    Slip("large-n-limit", "2 is the limit for many ranks. Use the exact 2(n-1)/n.", lambda c: _with_factor(c, 2)),
    Slip(
        "compute-divided",
        "compute_seconds is already each rank's own time. Do not divide it by the ranks.",
        lambda case: scaled("compute_seconds", 1 / case["ranks"])(case),
    ),
    Slip(
        "no-overlap",
        "You added all of the communication to the compute. The backward pass hides some of it.",
        lambda case: case | {"overlap": 0},
    ),
    Slip(
        "hidden-behind-forward",
        "You let all of the compute hide communication. No gradient exists during the forward pass, so only the "
        "backward two thirds can.",
        lambda case: case | {"overlap": 1},
    ),
    Slip(
        "faster-than-compute",
        "With a fast link your step is shorter than its own compute. Exposed time cannot go below zero.",
        lambda case: case | {"unclamped": True},
    ),
)


def _either_side_of_the_knee(generator: Random) -> Case:
    """A job whose all-reduce takes from a quarter of its compute to so long that no slip of units can hide it."""
    case = _job(generator)
    all_reduce = _step_seconds(case["parameters"], case["ranks"], case["link_gbits"], compute_seconds=0)
    return case | {"compute_seconds": float(f"{all_reduce * generator.choice([4, 1, 1 / 3, 1 / 16]):.2g}")}


STEP_TIME = Exercise(
    id="1.1",
    title="Predict a step",
    hints=(
        "Work in bytes and seconds. Find the size of the gradients, then the bytes that each rank sends, then the "
        "link's rate in bytes per second.",
        "The all-reduce takes `2 * (n - 1) / n * size / bandwidth`. The step is the compute, plus whatever part of "
        "that outlasts the backward pass, which may be nothing.",
    ),
    check=formula_check(_step_seconds, _either_side_of_the_knee, _STEP_SLIPS),
    draw=_job,
)


def _two_runs(generator: Random) -> Case:
    ranks, tokens, seconds = generator.choice([4, 8, 16, 64]), generator.randrange(2, 9) * 4096, generator.uniform(1, 9)
    growth = {"strong": 1, "between": 2, "weak": ranks}[generator.choice(["strong", "between", "weak"])]
    return {
        "tokens_one": tokens,
        "seconds_one": round(seconds, 2),
        "tokens_many": tokens * growth,
        "seconds_many": round(seconds * growth / ranks / generator.uniform(0.4, 0.9), 3),
        "ranks": ranks,
    }


def _efficiency(
    tokens_one: int,
    seconds_one: float,
    tokens_many: int,
    seconds_many: float,
    ranks: int,
    *,
    scale: float = 1,
    power: int = 1,
) -> float:
    share = training.scaling_efficiency(tokens_many / seconds_many, ranks, baseline_throughput=tokens_one / seconds_one)
    return float(scale * share**power)


_EFFICIENCY_SLIPS = (
    Slip("speed-up", "That is the speed-up. Efficiency is the speed-up per rank.", lambda c: c | {"ranks": 1}),
    Slip("percent", "Return a fraction, such as 0.85, and not a percentage.", scaled("scale", 100)),
    Slip("upside-down", "The ratio is upside down: a slower job must score lower.", lambda c: c | {"power": -1}),
    Slip(
        "strong-scaling-only",
        "You assumed that both runs take the same tokens per step, which is so only in strong scaling. Compare "
        "throughputs.",
        lambda case: case | {"tokens_many": case["tokens_one"]},
    ),
    Slip(
        "weak-scaling-only",
        "You compared step times, which works only in weak scaling. Compare throughputs.",
        lambda case: case | {"tokens_many": case["tokens_one"] * case["ranks"]},
    ),
)

EFFICIENCY = Exercise(
    id="1.2",
    title="Scaling efficiency",
    hints=(
        "Turn each run into a throughput, in tokens a second.",
        "Perfect scaling would give `ranks` times the throughput of one rank. What share of that was reached?",
    ),
    check=formula_check(_efficiency, _two_runs, _EFFICIENCY_SLIPS),
    draw=_two_runs,
)
