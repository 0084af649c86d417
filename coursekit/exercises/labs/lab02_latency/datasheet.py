"""Exercise 2.1: from a datasheet's units to a time."""

from random import Random

from coursekit import collectives
from coursekit.exercises.exercise import Case, Exercise
from coursekit.exercises.formulas import Slip, formula_check, scaled
from coursekit.units import GB, MB, GiB, MiB


def _question(generator: Random) -> Case:
    return {
        "size_mib": generator.choice([1, 2, 4, 8, 16, 32, 64]),
        "ranks": generator.choice([3, 4, 6, 8]),
        "headline_gbytes": generator.choice([128, 300, 600, 900, 1800]),
        "step_microseconds": generator.randrange(6, 35) / 10,
    }


def _seconds(size_mib: float, ranks: int, headline_gbytes: float, step_microseconds: float, scale: float = 1) -> float:
    bandwidth, latency = headline_gbytes * GB / 2, step_microseconds * 1e-6
    return scale * float(
        collectives.collective_time("all_reduce", size_mib * MiB, ranks, bandwidth=bandwidth, latency=latency)
    )


_SLIPS = (
    Slip(
        "both-directions",
        "You used both directions summed (or sent the buffer's chunks round only once). A transfer goes one way, "
        "and gets half of the headline figure.",
        scaled("headline_gbytes", 2),
    ),
    Slip(
        "bits-for-bytes",
        "The headline is in GB/s, bytes already: do not divide by 8.",
        scaled("headline_gbytes", 1 / 8),
    ),
    Slip("mb-for-mib", "A MiB is 2**20 bytes, not 10**6.", scaled("size_mib", MB / MiB)),
    Slip("gib-for-gb", "Rates are decimal: 1 GB/s is 10**9 bytes a second.", scaled("headline_gbytes", GiB / GB)),
    Slip("no-latency", "You left out the latency.", scaled("step_microseconds", 0)),
    Slip(
        "latency-once",
        "You paid the latency once. A ring pays it at each of its 2(n-1) steps.",
        lambda case: scaled("step_microseconds", 1 / collectives.latency_steps("all_reduce", case["ranks"]))(case),
    ),
    Slip("one-lap", "The ring makes two laps, so there are 2(n-1) steps.", scaled("scale", 0.5)),
    Slip("one-lap", "The ring pays the latency on both of its laps: 2(n-1) times.", scaled("step_microseconds", 0.5)),
    Slip(
        "microseconds-as-seconds", "The latency is in microseconds: multiply by 1e-6.", scaled("step_microseconds", 1e6)
    ),
    Slip(
        "buffer-sent-once",
        "Each rank sends 2(n-1)/n times the buffer, not the buffer once.",
        lambda case: scaled("size_mib", 1 / collectives.bus_factor("all_reduce", case["ranks"]))(case),
    ),
    Slip(
        "whole-array-each-step",
        "Each step carries one chunk of size / n, not the whole array.",
        lambda case: scaled("size_mib", case["ranks"])(case),
    ),
    Slip("answer-in-microseconds", "That is in microseconds. Return seconds.", scaled("scale", 1e6)),
)

PREDICT = Exercise(
    id="2.1",
    title="From datasheet to time",
    hints=(
        "Convert first: the size to bytes, the rate to bytes per second in one direction, the latency to seconds.",
        "A ring all-reduce is `2 * (n - 1)` steps, and each is one message of `size / n` bytes.",
    ),
    check=formula_check(_seconds, _question, _SLIPS),
    draw=_question,
)
