"""The limits of size, and checks on what a caller passes in."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from coursekit.errors import InputError, whole_number
from coursekit.quantities import Ints
from coursekit.units import parse_rate, parse_time

Quantity: TypeAlias = float | str

MAX_ENDPOINTS = 262_144
MAX_LINKS = 4_000_000
MAX_FLOWS = 4_200_000
MAX_CROSSINGS = 25_000_000  # links crossed, added up over all the paths of one simulation


def whole(value: Any, name: str, *, least: int = 1) -> int:
    if whole_number(value, name, least=least) > MAX_ENDPOINTS:
        raise InputError(f"{name} can be at most {MAX_ENDPOINTS:,}, not {value:,}.")
    return int(value)


def number(value: Any, name: str, *, least: float = 0) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__") or not (0 < value < math.inf and value >= least):
        rule = f"of {least:g} or more" if least else "more than zero"
        raise InputError(f"{name} must be a finite number {rule}, not {value!r}.")
    return float(value)


def rate(value: Quantity, name: str) -> float:
    try:
        parsed = parse_rate(value)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return number(parsed, name)


def delay(value: Quantity) -> float:
    try:
        return parse_time(value)
    except InputError as error:
        raise InputError(f"latency: {error}") from None


def indices(values: ArrayLike, size: int, what: str) -> Ints:
    """`values` as an array of whole numbers below `size`."""
    try:
        array = np.asarray(list(values) if isinstance(values, set | frozenset) else values)
    except ValueError:
        raise InputError(f"{what}s must be one list of whole numbers.") from None
    if not array.size:
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise InputError(f"{what}s are whole numbers from 0 to {size - 1:,}, not {array.ravel()[:1].tolist()[0]!r}.")
    if array.min() < 0 or array.max() >= size:
        stray = array[(array < 0) | (array >= size)].flat[0]
        raise InputError(f"there is no {what} {stray}: this topology has {size:,}, numbered from 0.")
    return array.astype(np.int64, copy=False)
