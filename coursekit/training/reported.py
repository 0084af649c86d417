"""A few published training runs, to set beside the planner's answers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

from coursekit.provenance import Origin
from coursekit.specs import toml
from coursekit.training.job import Job
from coursekit.training.layout import Layout
from coursekit.training.steps import Step, step


@dataclass(frozen=True, kw_only=True)
class ReportedRun:
    """A job, the settings of its layout that were published, and the seconds that a step took."""

    job: Job
    settings: Mapping[str, Any]
    time: float
    source: str
    origin: Origin = Origin.PUBLISHED

    @property
    def gpus(self) -> int:
        """How many GPUs it ran on."""
        return int(math.prod(self.settings[axis] for axis in ("tp", "cp", "pp", "dp")))

    def modelled(self) -> Step:
        """The model's account of it, with a `Layout`'s defaults for whatever was not published."""
        return step(self.job, Layout(**self.settings))


def reported_runs() -> dict[str, ReportedRun]:
    """By name. Where a source gives FLOP/s and no time, the time is `Job.flops` at that rate."""
    runs = {}
    for name, entry in toml.loads((files("coursekit.training") / "reported.toml").read_text("utf-8"))["runs"].items():
        job = Job(**entry["job"])
        job = replace(job, system=replace(job.system, fabric=entry.get("fabric", job.system.fabric)))
        run = ReportedRun(job=job, settings=entry["layout"], time=entry.get("seconds", 0), source=entry["source"])
        runs[name] = run if run.time else replace(run, time=job.flops / (run.gpus * entry["tflops"] * 1e12))
    return runs
