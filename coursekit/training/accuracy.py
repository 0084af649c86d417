"""How far healthy runs have strayed from a model that had not seen them, for each kind of job."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from coursekit.quantities import Floats
from coursekit.training.constants import stored
from coursekit.training.job import Job
from coursekit.training.layout import Layout

KINDS = {
    "dense": "dense models in 16 bits on Ampere and Hopper",
    "newer": "dense models in fp8 or on other GPUs",
    "experts": "mixtures of experts",
}
_ENOUGH = 10  # runs, or pairs of runs, for their range to say something of the next one


def kind_of(job: Job) -> str:
    if job.model.experts:
        return "experts"
    fitted_gpu = job.system.accelerator.architecture in ("ampere", "hopper")
    return "dense" if fitted_gpu and job.dtype != "fp8" else "newer"


def healthy_range(job: Job, *, scaled: bool = False) -> tuple[float, float]:
    """The least and the most times the model's answer that such a run has taken; unbounded where too few are known."""
    known = stored().get("ranges", {}).get(kind_of(job), {})
    least, most = known.get("alone", (0.0, math.inf))
    if not scaled:
        return least, most
    # With too few pairs to go on, nothing is taken to cancel, and either run may be the one that strays.
    least, most = known.get("scaled", (least / most, most / least if least else math.inf))
    return least, most


def ranges(
    runs: Sequence[tuple[Job, Layout]], sources: Sequence[str], ratios: Floats
) -> dict[str, dict[str, list[float]]]:
    """The least and the most of `ratios`, which are measured over modelled time, by kind.

    `alone` is for single runs. `scaled` is for a run over a smaller one of the same source and settings, so that the
    speed of their kernels cancels.
    """
    found = {}
    for kind in KINDS:
        rows = sorted((at for at, run in enumerate(runs) if kind_of(run[0]) == kind), key=lambda at: runs[at][1].gpus)
        series: dict[object, list[int]] = {}
        for at in rows:
            job, layout = runs[at]
            same = (
                sources[at],
                job.model,
                job.system.id,
                job.seq_len,
                job.dtype,
                replace(layout, dp=1, ep=1, replicas=1),
            )
            series.setdefault(same, []).append(at)
        pairs = (pair for each in series.values() for pair in combinations(each, 2))
        samples = {
            "alone": [ratios[at] for at in rows],
            "scaled": [
                ratios[large] / ratios[small] for small, large in pairs if runs[large][1].gpus > runs[small][1].gpus
            ],
        }
        found[kind] = {name: _range(values) for name, values in samples.items() if len(values) >= _ENOUGH}
    return found


def _range(values: list[float]) -> list[float]:
    """Rounded outwards, and holding the model's own answer."""
    return [math.floor(100 * min(*values, 1)) / 100, math.ceil(100 * max(*values, 1)) / 100]
