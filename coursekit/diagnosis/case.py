"""Everything that a rule may look at."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from coursekit import specs
from coursekit.collectives import Sweep
from coursekit.diagnosis.comparison import Comparison, main_sweep
from coursekit.diagnosis.hardware import Hardware, gpu_names, inferred_hardware, stated_hardware
from coursekit.diagnosis.nics import Nics, nics_of
from coursekit.readers import Record
from coursekit.readers.nccl_debug.job import DebugLog
from coursekit.readers.ports import Ports

_Kind = TypeVar("_Kind", bound=Record)


@dataclass(frozen=True)
class Case:
    records: tuple[Record, ...]
    system: specs.System | None = None  # as the user stated it
    nodes: int | None = None  # likewise, for sweeps that do not say
    this_node: bool = False  # its tools were asked

    def of(self, kind: type[_Kind]) -> list[_Kind]:
        return [record for record in self.records if isinstance(record, kind)]

    @cached_property
    def records_in(self) -> Counter[tuple[str, str]]:
        """By file and kind."""
        return Counter((record.source, record.kind) for record in self.records)

    @cached_property
    def nics(self) -> Nics | None:
        """The best node's."""
        return max(filter(None, map(nics_of, self.of(Ports))), key=lambda nics: nics.total, default=None)

    @cached_property
    def hardware(self) -> Hardware | None:
        if self.system:
            return stated_hardware(self.system, self.nics)
        return inferred_hardware(gpu_names(self.records), self.nics)

    @cached_property
    def comparisons(self) -> list[Comparison]:
        sweeps = [(record, main_sweep(record)) for record in self.records]
        return [Comparison(record, self._placed(sweep), self.hardware_of(record)) for record, sweep in sweeps if sweep]

    def hardware_of(self, record: Record) -> Hardware | None:
        """A record's own list of GPUs counts for more than another file's."""
        names = None if self.system else gpu_names([record])
        return inferred_hardware(names, self.nics) if names else self.hardware

    @cached_property
    def _logged_nodes(self) -> set[tuple[int | None, int]]:
        return {(log.ranks, log.nodes) for log in self.of(DebugLog) if any(each.nodes for each in log.processes)}

    def _placed(self, sweep: Sweep) -> Sweep:
        logged = [nodes for ranks, nodes in self._logged_nodes if ranks == sweep.ranks and nodes <= (ranks or 0)]
        if (
            self.nodes
            and self.hardware
            and (sweep.ranks or 0) > (sweep.nodes or 0) * self.hardware.system.gpus_per_node
        ):
            return replace(sweep, nodes=self.nodes)  # containers on several nodes may all have one name
        nodes = sweep.nodes or self.nodes or (logged[0] if len(logged) == 1 else None)
        return sweep if nodes == sweep.nodes else replace(sweep, nodes=nodes)
