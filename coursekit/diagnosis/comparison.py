"""A measured sweep, where it ran, and what the calibrated model expects of it."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from coursekit.collectives import Prediction, Sweep, predict, predict_times
from coursekit.diagnosis.findings import Evidence
from coursekit.diagnosis.hardware import ON_GPUS, Hardware
from coursekit.errors import InputError
from coursekit.quantities import Floats
from coursekit.readers import NcclTestsRun, Record
from coursekit.readers.lines import plural
from coursekit.units import format_rate, format_size

LARGE = 32 * 2**20  # bytes from which a time says more about bandwidth than about latency


@dataclass(frozen=True, eq=False)
class Comparison:
    record: Record
    sweep: Sweep
    hardware: Hardware | None

    @cached_property
    def hosts(self) -> Counter[str]:
        """The ranks on each host, in rank 0's group. Empty unless every rank is listed."""
        return self.record.ranks_on_hosts if isinstance(self.record, NcclTestsRun) else Counter()

    @property
    def where(self) -> str:
        """The host, for a run on one or two."""
        return " and ".join(self.hosts) if 0 < len(self.hosts) <= 2 else self.record.host

    @cached_property
    def shares_nodes(self) -> bool:
        return isinstance(self.record, NcclTestsRun) and len({device.group for device in self.record.devices}) > 1

    @property
    def nodes(self) -> int:
        """As listed, or else as few as would hold the ranks."""
        size = self.hardware.system.gpus_per_node if self.hardware else 8
        return self.sweep.nodes or -(-(self.sweep.ranks or 1) // size)

    @property
    def name(self) -> str:
        ranks = f" on {plural(self.sweep.ranks, 'rank')}" if self.sweep.ranks else ""
        return f"{self.sweep.collective or 'a collective'}{ranks}"

    @cached_property
    def busbw(self) -> Floats:
        return self.sweep.algbw * (self.sweep.bus_factor or 1)

    @cached_property
    def best(self) -> int:
        """The index of the fastest row among the largest sizes, so that one bad row does not decide."""
        sizes = self.sweep.sizes
        return int(np.argmax(np.where(sizes >= sizes.max() / 4, self.busbw, -1)))

    @cached_property
    def prediction(self) -> Prediction | None:
        return self.predicted_on(self.nodes)

    def predicted_on(self, nodes: int) -> Prediction | None:
        """For the best row. None where the model has nothing to say."""
        sweep = self.sweep
        if not (self.hardware and sweep.collective and sweep.ranks) or sweep.ranks < 2 or sweep.ranks % nodes:
            return None
        if sweep.origin not in ON_GPUS:
            return None
        size, system, used = float(sweep.sizes[self.best]), self.hardware.system, sweep.ranks // nodes
        try:
            return predict(
                sweep.collective, size, system, nodes=nodes, gpus_per_node=used, concurrent=self.shares_nodes
            )
        except InputError:
            return None

    def model_times(self, sizes: Floats) -> Floats:
        assert self.prediction is not None
        case = self.prediction
        used = case.ranks // case.nodes
        return predict_times(
            case.collective, sizes, case.system, nodes=case.nodes, gpus_per_node=used, concurrent=self.shares_nodes
        )

    def row(self, index: int) -> Evidence:
        size, time = self.sweep.sizes[index], self.sweep.times[index]
        rows = [row for row in self.record.rows if row.size == size] if isinstance(self.record, NcclTestsRun) else []
        line = min(rows, key=lambda row: abs(row.timing.time - time)).line if rows else self.record.line
        column = "busbw" if self.sweep.bus_factor else "algbw"
        text = f"{column} {format_rate(self.busbw[index])} at {format_size(size, binary=True)} ({self.sweep.origin})"
        return Evidence(self.record.source, line, f"{self.where}: {text}" if self.where else text)


def main_sweep(record: Record) -> Sweep | None:
    """Of a run's types and ops, the fastest says most about the links. Of a size's repeats, the slowest does."""
    sweeps = [_slowest_repeats(sweep) for whole in record.sweeps if len(sweep := whole.between(1))]
    return max(sweeps, key=lambda sweep: float(sweep.algbw.max()), default=None)


def _slowest_repeats(sweep: Sweep) -> Sweep:
    """In order of size."""
    sizes, places = np.unique(sweep.sizes, return_inverse=True)
    times = np.zeros(len(sizes))
    np.maximum.at(times, places, sweep.times)
    return replace(sweep, sizes=sizes, times=times)
