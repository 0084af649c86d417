"""The simplest useful model of a training step, and the two ratios by which it is judged (chapter 1).

A step is compute, and one all-reduce of the gradients. Every numeric argument may be an array.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from coursekit import specs
from coursekit.collectives import collective_time, ring_bandwidth
from coursekit.quantities import Numbers, count, fraction, non_negative, positive, result
from coursekit.specs.lookup import SystemLike

# A multiply and an add for each weight: once going forward, twice going backward.
_FLOPS_PER_PARAMETER_PER_TOKEN = 6
_BACKWARD_SHARE = 2 / 3


def training_flops(parameters: ArrayLike, tokens: ArrayLike) -> Numbers:
    """Operations in a forward and a backward pass. Attention over the sequence is left out."""
    return result(_FLOPS_PER_PARAMETER_PER_TOKEN * positive(parameters, "parameters") * non_negative(tokens, "tokens"))


def mfu(parameters: ArrayLike, throughput: ArrayLike, *, gpus: ArrayLike, peak_flops: ArrayLike) -> Numbers:
    """Model FLOPs utilisation of a job that trains on `throughput` tokens a second, all GPUs together."""
    useful = training_flops(parameters, non_negative(throughput, "throughput"))
    return result(useful / (count(gpus, "gpus") * positive(peak_flops, "peak_flops")))


def scaling_efficiency(
    throughput: ArrayLike, gpus: ArrayLike, *, baseline_throughput: ArrayLike, baseline_gpus: ArrayLike = 1
) -> Numbers:
    """Throughput per GPU, as a share of a smaller job's. It serves for weak and strong scaling alike."""
    baseline = positive(baseline_throughput, "baseline_throughput") / count(baseline_gpus, "baseline_gpus")
    return result(non_negative(throughput, "throughput") / count(gpus, "gpus") / baseline)


@dataclass(frozen=True, kw_only=True)
class DataParallelStep:
    """Modelled seconds in one step."""

    compute: Numbers
    communication: Numbers
    total: Numbers

    @property
    def exposed(self) -> Numbers:
        """The communication that no compute hides."""
        return self.total - self.compute

    @property
    def efficiency(self) -> Numbers:
        """Scaling efficiency against one GPU, which has nothing to communicate."""
        return self.compute / self.total


def overlapped_time(compute: ArrayLike, communication: ArrayLike, *, overlap: ArrayLike) -> Numbers:
    """Seconds for both, when communication can run during the share `overlap` of the compute.

    An overlap of 0 gives their sum, and 1 gives the larger of them.
    """
    compute = non_negative(compute, "compute")
    exposed = non_negative(communication, "communication") - fraction(overlap, "overlap") * compute
    return result(compute + np.maximum(exposed, 0))


def data_parallel_step(
    system: SystemLike,
    *,
    parameters: ArrayLike,
    gpus: ArrayLike,
    tokens_per_gpu: ArrayLike,
    utilisation: ArrayLike = 0.4,
    overlap: ArrayLike = _BACKWARD_SHARE,
    bytes_per_gradient: ArrayLike = 2,
    latency: ArrayLike = 0.0,
) -> DataParallelStep:
    """One step of a dense model on datasheet bandwidths. It does not ask whether the model fits in memory.

    `utilisation` is the share of its peak that a GPU reaches while computing. The default `overlap` is the
    backward pass, which is when gradients appear. `latency` is that of one step of the ring.
    """
    system = specs.system(system)
    speed = fraction(positive(utilisation, "utilisation"), "utilisation") * system.accelerator.flops
    compute = result(training_flops(parameters, positive(tokens_per_gpu, "tokens_per_gpu")) / speed)
    size = positive(parameters, "parameters") * positive(bytes_per_gradient, "bytes_per_gradient")
    communication = collective_time("all_reduce", size, gpus, bandwidth=ring_bandwidth(system, gpus), latency=latency)
    total = overlapped_time(compute, communication, overlap=overlap)
    # Adding zeros gives all three the same shape, whichever arguments were arrays.
    return DataParallelStep(compute=compute + 0 * total, communication=communication + 0 * total, total=total)
