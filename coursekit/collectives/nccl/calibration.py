"""Scaling the model to one cluster's own sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from coursekit.collectives.nccl.model import modelled_name, predict_times
from coursekit.collectives.sweep import Sweep
from coursekit.errors import InputError
from coursekit.fabric.placement import on_nodes
from coursekit.quantities import Floats
from coursekit.specs import System
from coursekit.specs.hardware import Calibration
from coursekit.units import MiB

_INSIDE = ("launch", "scale_up_latency", "scale_up_bandwidth")
_ACROSS = ("network_latency", "network_bandwidth")
_FEWEST_SIZES = 3
_USUAL_MISS = 0.1
# A weak pull towards 1 keeps a factor that the sweep says little about, such as bandwidth from tiny sizes alone.
_PULL = {"launch": 0.05, "scale_up_latency": 0.1, "network_latency": 0.05}
_BANDWIDTH_PULL = 0.03
_LIMIT = np.log(1000)


@dataclass(frozen=True)
class PlacedSweep:
    """A sweep, and the nodes over which its ranks were spread."""

    sweep: Sweep
    collective: str
    nodes: int
    gpus_per_node: int

    def misses(self, system: System) -> Floats:
        """Predicted over measured, at each size."""
        sizes = self.sweep.sizes
        predicted = predict_times(self.collective, sizes, system, nodes=self.nodes, gpus_per_node=self.gpus_per_node)
        return predicted / self.sweep.times


def place(sweep: Sweep, system: System) -> PlacedSweep:
    if sweep.collective is None or sweep.ranks is None:
        missing = "--collective" if sweep.collective is None else "--ranks"
        raise InputError(f"it does not say which collective ran on how many ranks. Give {missing}.")
    if sweep.ranks < 2:
        raise InputError("one rank crosses no link, so there is nothing to calibrate.")
    if len(np.unique(sweep.sizes)) < _FEWEST_SIZES:
        raise InputError(f"a calibration needs {_FEWEST_SIZES} sizes or more. Run with -b 1K -e 1G -f 2.")
    if (nodes := sweep.nodes or _nodes_by_speed(sweep, sweep.collective, sweep.ranks, system)) is None:
        raise InputError(f"it does not say how many nodes its {sweep.ranks} ranks were on. Give --nodes.")
    if sweep.ranks % nodes:
        raise InputError(f"{sweep.ranks} ranks do not spread evenly over {nodes} nodes.")
    on_nodes(system, nodes, sweep.ranks // nodes)
    return PlacedSweep(sweep, modelled_name(sweep.collective), nodes, sweep.ranks // nodes)


def _nodes_by_speed(sweep: Sweep, collective: str, ranks: int, system: System) -> int | None:
    """As few as hold the ranks, if the sweep is too fast to have run on any more."""
    fewest, largest = -(-ranks // system.gpus_per_node), int(np.argmax(sweep.sizes))
    more = next((nodes for nodes in range(fewest + 1, ranks + 1) if ranks % nodes == 0), None)
    if more is None or not system.has_network or more > (system.nodes or more):
        return fewest
    spread = PlacedSweep(sweep, modelled_name(collective), more, ranks // more)
    is_too_fast = spread.misses(replace(system, calibration=Calibration()))[largest] > 1 + 2 * _USUAL_MISS
    return fewest if is_too_fast and sweep.sizes[largest] >= 32 * MiB else None


def calibrate(system: System, sweeps: Sequence[PlacedSweep]) -> dict[str, float]:
    """New values for those of the system's calibration factors that the sweeps bear on.

    Sweeps inside a domain settle its factors first, so that the network is not blamed for a slow host.
    """
    crossing = [bool(on_nodes(system, placed.nodes, placed.gpus_per_node).domains > 1) for placed in sweeps]
    factors: dict[str, float] = {}
    for names, crosses in ((_INSIDE, False), (_ACROSS, True)):
        if chosen := [placed for placed, kind in zip(sweeps, crossing, strict=True) if kind == crosses]:
            shows_latency = min(placed.sweep.sizes.min() for placed in chosen) <= MiB
            fitted = [name for name in names if shows_latency or name.endswith("bandwidth")]
            factors |= _fit(with_factors(system, factors), fitted, chosen)
    return factors


def with_factors(system: System, factors: dict[str, float]) -> System:
    return replace(system, calibration=replace(system.calibration, **factors))


def _fit(system: System, names: Sequence[str], sweeps: Sequence[PlacedSweep]) -> dict[str, float]:
    pull = np.array([_PULL.get(name, _BANDWIDTH_PULL) for name in names])

    def residuals(logs: Floats) -> Floats:
        trial = with_factors(system, dict(zip(names, np.exp(logs), strict=True)))
        return np.concatenate([*(np.log(placed.misses(trial)) for placed in sweeps), pull * logs])

    found = least_squares(
        residuals, np.zeros(len(names)), bounds=(-_LIMIT, _LIMIT), loss="soft_l1", f_scale=_USUAL_MISS
    )
    return {name: float(f"{factor:.3g}") for name, factor in zip(names, np.exp(found.x), strict=True)}
