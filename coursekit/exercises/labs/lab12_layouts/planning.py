"""Exercise 12.6: a layout for 1,024 GPUs."""

from dataclasses import replace
from functools import cache
from random import Random

from coursekit import specs, training
from coursekit.errors import InputError
from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Case, Exercise
from coursekit.exercises.outputs import wrong_type
from coursekit.exercises.verdicts import Mistake
from coursekit.units import format_time

_GPUS = 1024
_NEAR_ENOUGH = 1.15
_KINDS = [("llama3-70b", 8192), ("gpt3-175b", 2048), ("llama3-405b", 4096)]
# The system, its NICs and the batch, at their tightest and their roomiest. No one layout suits every model on both.
_CLUSTERS = [("h100-sxm", 4, 1024), ("h200-sxm", 8, 2048)]


def _job(kind: tuple[str, int], system: str, nics: int, batch: int) -> training.Job:
    model, seq_len = kind
    return training.Job(model, replace(specs.system(system), nics_per_node=nics), global_batch=batch, seq_len=seq_len)


def _case(generator: Random) -> Case:
    settings = (generator.choice(each) for each in zip(*_CLUSTERS, strict=True))
    return {"job": _job(generator.choice(_KINDS), *settings), "gpus": _GPUS}


@cache
def _best(job: training.Job) -> training.Step:
    return training.plan(job, _GPUS, cp=1).best


def _check(answer: Answer, generator: Random) -> None:
    for job in (_job(kind, *cluster) for kind in _KINDS for cluster in _CLUSTERS):
        layout = call(answer, job, _GPUS)
        if not isinstance(layout, training.Layout):
            raise wrong_type(layout, "Return a training.Layout.")
        chosen = f"For {job.model.name} on {job.system.name} with {job.system.nics_per_node} NICs, you chose {layout}."
        if layout.gpus != _GPUS:
            raise Mistake("wrong-size", f"{chosen} That uses {layout.gpus:,} GPUs, and you have {_GPUS:,}.")
        if layout.compression > 1:
            raise Mistake("compressed", f"{chosen} Compression changes what the model learns. Leave it at 1.")
        try:
            step = training.step(job, layout)
        except InputError as error:
            raise Mistake("invalid", f"{chosen} {error}") from None
        if not step.memory.fits:
            raise Mistake("does-not-fit", f"{chosen} {step.limit}")
        if step.time > _NEAR_ENOUGH * _best(job).time:
            gap = f"It takes {format_time(step.time)}, and {format_time(_best(job).time)} is possible."
            raise Mistake("tp-leaves-domain" if "tp" in step.crossing else "too-slow", f"{chosen} {gap} {step.limit}")


PLAN = Exercise(
    id="12.6",
    title="A plan for 1,024 GPUs",
    hints=(
        "Try a few values of `tp` and `pp`, and let `dp` take the rest. Skip the layouts for which `step` raises "
        "InputError, and those for which `step(job, layout).memory.fits` is false.",
        "With no pipeline, use `zero_stage=3`. With one, use stage 1 and try `virtual_stages=2`. Recomputation "
        "is a last resort: full costs a third more compute, and beside flash attention selective frees nothing.",
    ),
    check=_check,
    draw=_case,
)
