"""Checks and types for model inputs, which may be single numbers or numpy arrays."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from coursekit.errors import InputError

__all__: list[str] = []

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
# A model returns a float for numbers and an array for arrays; spelling that out would need overloads everywhere.
Numbers: TypeAlias = Any


def non_negative(value: ArrayLike, name: str) -> Floats:
    array = _floats(value, name)
    return _require(array, array >= 0, f"{name} must be zero or more")


def positive(value: ArrayLike, name: str) -> Floats:
    array = _floats(value, name)
    return _require(array, array > 0, f"{name} must be more than zero")


def fraction(value: ArrayLike, name: str) -> Floats:
    array = _floats(value, name)
    return _require(array, (array >= 0) & (array <= 1), f"{name} must be between 0 and 1")


def count(value: ArrayLike, name: str) -> Floats:
    array = _floats(value, name)
    whole = np.isfinite(array) & (array == np.floor(array))
    return _require(array, whole & (array >= 1), f"{name} must be a whole number, 1 or more")


def result(array: Floats) -> Numbers:
    """A plain float in place of a zero-dimensional array, so that it prints as one."""
    return float(array) if np.ndim(array) == 0 else array


def _floats(value: ArrayLike, name: str) -> Floats:
    try:
        return np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} must be a number, not {value!r}. coursekit.units reads text with a unit.") from None


def _require(array: Floats, holds: NDArray[np.bool_], rule: str) -> Floats:
    if not holds.all():
        raise InputError(f"{rule}, not {array[~holds].flat[0]:g}.")
    return array
