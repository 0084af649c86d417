"""Rings, tori and meshes, with wraparound for each axis and a twist; and slices of TPU pods (chapter 7)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from coursekit import specs
from coursekit.errors import InputError
from coursekit.fabric.checks import Quantity, delay, rate, whole
from coursekit.fabric.routers import NO_LINK, Router, back
from coursekit.fabric.topology import Topology
from coursekit.fabric.wiring import Wiring
from coursekit.quantities import Ints, Mask

MAX_AXIS = 16_384


def ring(gpus: int, *, bandwidth: Quantity, latency: Quantity = 0) -> Topology:
    """A torus with one axis. `bandwidth` is one link's, one way."""
    return replace(torus((whole(gpus, "gpus"),), bandwidth=bandwidth, latency=latency), name=f"ring of {gpus:,}")


def torus(
    shape: Sequence[int],
    *,
    bandwidth: Quantity,
    wrap: bool | Sequence[bool] = True,
    twist: bool = False,
    latency: Quantity = 0,
) -> Topology:
    """A grid of up to three axes, numbered in C order. An axis of one or two has no separate link to wrap with.

    `twist` needs axes of k and 2k, as in (4, 4, 8): wrapping round a short axis then moves k along each long one.
    """
    sizes, bandwidth = _sizes(shape), rate(bandwidth, "bandwidth")
    asked = np.asarray(wrap)
    if asked.dtype.kind not in "bi" or asked.shape not in ((), (len(sizes),)):
        raise InputError(f"wrap must be True, False, or one of them for each of the {len(sizes)} axes, not {wrap!r}.")
    wraps = asked.astype(bool) & (np.array(sizes) > 2)
    if twist and not (wraps.all() and set(sizes) == {min(sizes), 2 * min(sizes)}):
        raise InputError(
            f"a twist needs every axis to wrap, and lengths k and 2k (k at least 3), as in (4, 4, 8); not {sizes}."
        )
    wiring = Wiring(math.prod(sizes), "chip" if len(sizes) > 1 else "gpu")
    router = Grid(wiring, sizes, wraps, bool(twist), bandwidth, delay(latency))
    form = "twisted torus" if twist else "torus" if wraps.any() else "mesh"
    if wraps.any() and not wraps.all():
        form += f", wrapped in {' and '.join('xyz'[axis] for axis in np.flatnonzero(wraps))}"
    floor = 0 if twist else _links_in_any_bisection(sizes, wraps) * bandwidth
    name = f"{'×'.join(map(str, sizes))} {form}"
    return wiring.finish(name, router, domain_size=math.prod(sizes), shape=sizes, floor=floor)


def tpu_slice(
    chip: str, shape: Sequence[int] | None = None, *, wrap: bool | Sequence[bool] | None = None, twist: bool = False
) -> Topology:
    """A slice of a TPU pod (by default all of it), with the spec tables' link rate and latency.

    Unless `wrap` is given, a 2-D slice wraps on the axes that span the pod, and a 3-D one if it is made of 4×4×4 cubes.
    """
    table = specs.table("tpu")
    name, layout, bandwidth = f"TPU {table.label(chip)}", table[chip, "torus"].text, table[chip, "ici_bandwidth"].value
    if bandwidth is None:
        raise InputError(f"the tables have no link rate for {name}. Use torus(), with a bandwidth of your own.")
    pod = tuple(map(int, layout.split("×"))) if "×" in layout else ()
    axes, chips = round(float(table[chip, "ici_links"])) // 2, round(float(table[chip, "pod_size"]))
    if shape is None and not pod:
        raise InputError(f"the tables have no pod shape for {name}, so give one, as in (4, 4, 8).")
    sizes = _sizes(pod if shape is None else shape)
    if len(sizes) != axes or math.prod(sizes) > chips or (axes == 2 and max(sizes) > max(pod)):
        raise InputError(f"a slice of {name} has {axes} axes and fits a {layout} pod of {chips:,}; {sizes} does not.")
    if wrap is None:
        wrap = [size == max(pod) for size in sizes] if axes == 2 else all(size % 4 == 0 for size in sizes)
    latency = float(specs.table("latency")["ici", "latency"])
    built = torus(sizes, bandwidth=bandwidth, wrap=wrap, twist=twist, latency=latency)
    return replace(built, name=f"{name}, {built.name}")


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list | np.ndarray) or not 1 <= len(shape) <= 3:
        raise InputError(f"a shape is one to three lengths, as in (4, 4, 8), not {shape!r}.")
    sizes = tuple(whole(size, "the length of an axis") for size in shape)
    if max(sizes) > MAX_AXIS:
        raise InputError(f"an axis can be at most {MAX_AXIS:,} long, not {max(sizes):,}.")
    return sizes


def _links_in_any_bisection(sizes: tuple[int, ...], wraps: Mask) -> int:
    """An all-to-all sends n²/4 flows over any bisection, and can be routed with at most `busiest` on one link."""
    count = math.prod(sizes)
    busiest = max(count / size * (size**2 // 4) / (1 + wrap) for size, wrap in zip(sizes, wraps, strict=True))
    return math.ceil(count**2 // 4 / busiest - 1e-9) if busiest else 0


class Grid(Router):
    """Shortest paths, one axis at a time. The choices are the order of the axes, and the way round where two tie."""

    def __init__(
        self, wiring: Wiring, sizes: tuple[int, ...], wraps: Mask, twist: bool, bandwidth: float, latency: float
    ) -> None:
        axes, lengths, chips = len(sizes), np.array(sizes), wiring.endpoints
        self._sizes, self._twist, self.longest = sizes, twist, max(int(lengths.sum()) - axes, 1)
        self._places = np.stack(np.unravel_index(chips, sizes), axis=1)
        self._orders = np.array(list(permutations(range(axes))))
        long = (lengths > lengths.min()) & twist
        shifts = np.outer(~long, long) * lengths.min()  # row a: how far wrapping round axis a moves along the others
        # A destination can be reached at any of its images in the endlessly repeated grid.
        most_laps = wraps.astype(int) + long
        laps = np.array(list(product(*(range(-most, most + 1) for most in most_laps))))
        self._images = laps @ (np.diag(lengths) - shifts)
        self._link = np.full((len(chips), axes, 2), NO_LINK)
        self._next = np.zeros_like(self._link)
        for axis in range(axes):
            at_edge = self._places[:, axis] == sizes[axis] - 1
            ahead = self._places + np.eye(axes, dtype=int)[axis] + np.outer(at_edge, shifts[axis])
            near = chips[~at_edge | wraps[axis]]
            far = np.ravel_multi_index(tuple(ahead[near].T), sizes, mode="wrap")
            links = wiring.connect(near, far, "xyz"[axis], bandwidth, latency)
            self._link[near, axis, 0], self._next[near, axis, 0] = links, far
            self._link[far, axis, 1], self._next[far, axis, 1] = back(links), near

    def _shortest_moves(self, src: Ints, dst: Ints) -> tuple[Ints, Ints, Ints]:
        """A table of moves, and for each pair its first row there and how many rows tie for shortest."""
        gaps = self._places[dst] - self._places[src]
        span = 2 * max(self._sizes)
        _, sample, gap_of = np.unique(gaps @ span ** np.arange(gaps.shape[1]), return_index=True, return_inverse=True)
        moves = gaps[sample, None, :] + self._images
        distance = np.abs(moves).sum(axis=2)
        shortest = distance == distance.min(axis=1, keepdims=True)
        ties = shortest.sum(axis=1)
        return moves[shortest], (np.cumsum(ties) - ties)[gap_of], ties[gap_of]

    def choices(self, src: Ints, dst: Ints) -> Ints:
        return self._shortest_moves(src, dst)[2] * len(self._orders)

    def hops(self, src: Ints, dst: Ints) -> Ints:
        moves, first, _ = self._shortest_moves(src, dst)
        hops: Ints = np.abs(moves).sum(axis=1)[first]
        return hops

    def paths(self, src: Ints, dst: Ints, choice: Ints | None) -> Ints:
        moves, first, ties = self._shortest_moves(src, dst)
        if choice is None:
            # Neighbours break a tie in opposite ways, which loads both directions equally.
            turn = self._places[src].sum(axis=1)
            order, tie = np.zeros_like(src), turn % ties if self._twist else turn % 2 * (ties - 1)
        else:
            order, tie = np.divmod(choice, ties)
        moves, here, flows = moves[first + tie], src.copy(), np.arange(len(src))
        paths = np.full((len(src), max(int(np.abs(moves).sum(axis=1).max()), 1)), NO_LINK)
        taken = np.zeros_like(src)
        for axis in self._orders[order].T:
            move = moves[flows, axis]
            left, way = np.abs(move), (move < 0).astype(int)
            for step in range(int(left.max())):
                going = np.flatnonzero(left > step)
                port = here[going], axis[going], way[going]
                paths[going, taken[going] + step], here[going] = self._link[port], self._next[port]
            taken += left
        return paths
