"""Exercise 14.2: a network that meets a buyer's brief."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from typing import Any

from coursekit import design, specs, training
from coursekit.errors import InputError, choose, unknown_name
from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Case, Exercise
from coursekit.exercises.outputs import wrong_type
from coursekit.exercises.verdicts import Mistake
from coursekit.training.planner import fastest
from coursekit.units import format_power, format_rate

_CHOICES = ("nics_per_node", "oversubscription", "rails", "planes", "tiers", "switch", "optics")
_JOBS = [("llama3-70b", 1024, 512, 4096), ("llama3-70b", 512, 512, 4096), ("gpt3-175b", 1024, 1024, 2048)]
_ADVICE = {
    "over-budget": "Fewer NICs or a taper would save money, and so would leaves near enough for copper.",
    "over-power": "Copper, a taper and co-packaged optics all save power.",
    "too-thin": "The bisection is half of the NICs' total rate, divided by the oversubscription.",
    "too-slow": "The job waits for the network. It needs more NICs, or less of a taper, or rails.",
}


@dataclass(frozen=True, repr=False)
class Score:
    """A design against each limit of a brief. `failures` names those that it misses."""

    lines: tuple[str, ...]
    failures: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __repr__(self) -> str:
        return "\n".join(self.lines)


@dataclass(frozen=True, kw_only=True, repr=False)
class Brief:
    """The GPUs are chosen, and the network is not. `budget` and `power` are for the network alone."""

    job: training.Job
    gpus: int
    budget: float
    power: float
    bisection: float
    throughput: float

    def build(self, **choices: Any) -> design.Design:
        """The design that these choices give, at the illustrative prices."""
        if unknown := [name for name in choices if name not in _CHOICES]:
            raise unknown_name("choice", unknown[0], _CHOICES)
        if choices.get("rails") not in (True, False, None):
            raise InputError(f"rails must be True or False, not {choices['rails']!r}.")
        if choices.get("switch") is not None:
            choose("switch", choices["switch"], specs.table("switches").rows)
        built = design.build(self.gpus, self.job.system, **choices)
        if built.system.nics_per_node > built.system.gpus_per_node:
            raise InputError(f"a node has slots for at most {built.system.gpus_per_node} NICs.")
        return built

    def score(self, **choices: Any) -> Score:
        """How the design that these choices give compares with each limit."""
        built = self.build(**choices)
        rate = _throughput(self.job, built)
        limits: list[tuple[str, str, float, str, float, Callable[[float], str]]] = [
            ("over-budget", "cost", built.network_cost, "at most", self.budget, "{:,.0f}".format),
            ("over-power", "power", built.network_power, "at most", self.power, format_power),
            ("too-thin", "bisection", built.bisection, "at least", self.bisection, format_rate),
            ("too-slow", "tokens/s", rate, "at least", self.throughput, "{:,.0f}".format),
        ]
        lines, failures = [], []
        for failure, label, got, side, limit, shown in limits:
            met = got <= limit if side == "at most" else got >= limit
            lines.append(f"{'✓' if met else '✗'} {label:10}{shown(got):>11}: {got / limit:4.0%} of {shown(limit)}")
            failures += [failure] * (not met)
        return Score(tuple(lines), tuple(failures))

    def __repr__(self) -> str:
        job = self.job
        return (
            f"Join {self.gpus:,} GPUs of {job.system.name}, for at most {self.budget:,.0f} (illustrative prices) and "
            f"{format_power(self.power)}.\nTrain {job.model.name}, on {job.global_batch:,} sequences of "
            f"{job.seq_len:,} tokens, at {self.throughput:,.0f} tokens/s (model).\n"
            f"Leave a bisection of {format_rate(self.bisection)} for jobs that are not yet known."
        )


def _throughput(job: training.Job, built: design.Design) -> float:
    return _planned(
        training.Job(job.model, built.system, global_batch=job.global_batch, seq_len=job.seq_len), built.gpus
    )


@lru_cache(maxsize=1024)
def _planned(job: training.Job, gpus: int) -> float:
    # Tensor parallelism fills the node, which keeps a search over designs quick.
    return fastest(job, gpus, {"tp": 8, "cp": 1}).throughput


def draw_brief(generator: Random, nics_per_node: int) -> Brief:
    """Limits set near one hidden design, so that several of its neighbours pass and the extremes do not."""
    model, gpus, batch, seq_len = generator.choice(_JOBS)
    job = training.Job(model, generator.choice(["h100-sxm", "h200-sxm"]), global_batch=batch, seq_len=seq_len)
    hidden = design.build(gpus, job.system, nics_per_node=nics_per_node, oversubscription=2)
    # Whole switches can make a mild taper save nothing, and the reference design must never be affordable.
    budget = min(
        hidden.network_cost * generator.uniform(1.02, 1.05), 0.93 * design.build(gpus, job.system).network_cost
    )
    return Brief(
        job=job,
        gpus=gpus,
        budget=round(budget, -3),
        power=round(hidden.network_power * generator.uniform(1.06, 1.12), -2),
        bisection=hidden.bisection * generator.uniform(0.45, 0.65),
        throughput=round(_throughput(job, hidden) * generator.uniform(0.965, 0.985), -3),
    )


def _case(generator: Random) -> Case:
    return {"brief": draw_brief(generator, generator.choice([4, 8]))}


def _check(answer: Answer, generator: Random) -> None:
    for brief in (draw_brief(generator, nics_per_node) for nics_per_node in (8, 4)):
        choices = call(answer, brief)
        if not isinstance(choices, Mapping):
            raise wrong_type(choices, "Return a dictionary of choices, such as {'nics_per_node': 4, 'rails': True}.")
        chosen = f"{brief}\nYou chose {dict(choices)}."
        try:
            score = brief.score(**{str(name): value for name, value in choices.items()})
        except InputError as error:
            raise Mistake("cannot-build", f"{chosen} That is refused: {error}") from None
        if not score.passed:
            raise Mistake(score.failures[0], "\n".join([chosen, str(score), *map(_ADVICE.__getitem__, score.failures)]))


DESIGN = Exercise(
    id="14.2",
    title="A design to a budget",
    hints=(
        "Try a few by hand with `brief.score(...)`. The NICs set the throughput, and the taper trades bisection for "
        "money and power.",
        "Loop over `itertools.product` of NIC counts, tapers and `rails`. `brief.build` is quicker than "
        "`brief.score`, so use it to drop the designs that cost too much first.",
    ),
    check=_check,
    draw=_case,
)
