"""TPU slices composed from 4×4×4 cubes by optical circuit switches (chapter 7)."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from coursekit import specs
from coursekit.errors import InputError, whole_number
from coursekit.fabric.topology import Topology
from coursekit.fabric.tori import tpu_slice
from coursekit.quantities import Ints, Numbers, fraction, result

SIDE = 4  # chips along a cube's edge
HOSTS_PER_CUBE = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class Slice:
    """A torus, and the setting of the mirrors that makes it."""

    topology: Topology
    cubes: Ints  # which of the pod's cubes stands at each place in the slice
    # For each axis, the cube whose near face is joined to each cube's far face. That axis's 16 switches all agree.
    circuits: dict[str, dict[int, int]]


def compose_slice(shape: Sequence[int], *, failed: Iterable[int] = (), twist: bool = False, chip: str = "v4") -> Slice:
    """A slice of `shape` chips, from the first cubes of a pod that have not `failed` (or been given to others)."""
    places, pod = _in_cubes(shape), _pod_cubes(chip)
    topology = tpu_slice(chip, shape, twist=twist)
    healthy = sorted(set(range(pod)) - {whole_number(cube, "a failed cube", least=0, most=pod - 1) for cube in failed})
    if len(healthy) < math.prod(places):
        raise InputError(f"this slice needs {math.prod(places)} cubes, and only {len(healthy)} of {pod} are left.")
    cubes = np.array(healthy[: math.prod(places)]).reshape(places)
    # Every cable runs towards the far end of its axis, so those that start on a far face are the optical ones.
    near, far = (np.array(np.unravel_index(ends, shape)) for ends in topology.link_ends[::2].T)
    circuits = {}
    for axis, name in enumerate("xyz"):
        cables = topology.find_links(kind=name)[::2] // 2
        cables = cables[near[axis, cables] % SIDE == SIDE - 1]
        starts, ends = (cubes[tuple(chips[:, cables] // SIDE)].tolist() for chips in (near, far))
        circuits[name] = dict(zip(starts, ends, strict=True))
    return Slice(topology=topology, cubes=cubes, circuits=circuits)


def usable_share(shape: Sequence[int], host_failure: ArrayLike, *, switched: bool = True, chip: str = "v4") -> Numbers:
    """The expected share of a pod that slices of `shape` can use, when each host is down with that probability.

    One failed host spoils its cube. Switches make a slice from any healthy cubes. Without them the pod is cut into
    fixed slices, and one failed cube spoils its slice.
    """
    from scipy.stats import binom

    needed, pod = math.prod(_in_cubes(shape)), _pod_cubes(chip)
    if needed > pod:
        raise InputError(f"this slice needs {needed} cubes, and a pod has {pod}.")
    cube_works = (1 - fraction(host_failure, "host_failure")) ** HOSTS_PER_CUBE
    if not switched:
        return result(pod // needed * cube_works**needed * needed / pod)
    healthy = np.arange(pod + 1)
    return result(binom.pmf(healthy, pod, cube_works[..., None]) @ (healthy // needed) * needed / pod)


def _in_cubes(shape: Sequence[int]) -> tuple[int, ...]:
    if np.shape(shape) != (3,) or any(whole_number(length, "the length of an axis") % SIDE for length in shape):
        raise InputError(f"a slice of cubes has three lengths that are multiples of {SIDE}, not {shape!r}.")
    return tuple(length // SIDE for length in shape)


def _pod_cubes(chip: str) -> int:
    table = specs.table("tpu")
    if table[chip, "ici_links"].value != 6:
        raise InputError(f"TPU {table.label(chip)} is not a 3-D torus, so it is not made of cubes. Try v4 or v5p.")
    return round(float(table[chip, "pod_size"])) // SIDE**3
