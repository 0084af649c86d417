"""Reading what a learner's function returned, and comparing it with right and wrong results."""

from collections.abc import Callable, Iterable
from numbers import Real
from operator import index
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from coursekit.exercises.exercise import Mistake
from coursekit.quantities import Floats

Known = Iterable[tuple[str, ArrayLike, str]]  # mistakes: the name, the result that it gives, and the feedback


def close(first: ArrayLike, second: ArrayLike) -> bool:
    """Equal, but for the rounding of single precision."""
    return bool(np.allclose(np.asarray(first), np.asarray(second), rtol=1e-4, atol=0))


def name_the_mistake(got: ArrayLike, known: Known, same: Callable[[Any, Any], bool] = close) -> None:
    """Raise the first known mistake whose result is what the learner got."""
    for name, result, feedback in known:
        if same(got, result):
            raise Mistake(name, feedback)


def require(got: ArrayLike, right: ArrayLike, known: Known, otherwise: str) -> None:
    """Pass what is close to `right`. Anything else is a known mistake, or gets the feedback `otherwise`."""
    if not close(got, right):
        name_the_mistake(got, known)
        raise Mistake("wrong-value", otherwise)


def number(value: Any, what: str = "a number") -> float:
    """`value` as a float, or feedback on why it is not one."""
    if value is None:
        raise Mistake("no-return", f"Your function returned None. It should return {what}.")
    if isinstance(value, Real) or (hasattr(value, "item") and getattr(value, "shape", None) in [(), (1,)]):
        return float(value.item() if hasattr(value, "item") else value)
    raise Mistake("wrong-type", f"Your function returned a {type(value).__name__}. It should return {what}.")


def values_of(result: Any, shape: Iterable[int] | None = None) -> Floats:
    """A tensor that a learner's function returned, as an array, or feedback on why it is not what was asked for."""
    if not hasattr(result, "detach"):
        raise wrong_type(result, "Your function should return one tensor.")
    if shape is not None and tuple(result.shape) != tuple(shape):
        raise Mistake("wrong-shape", f"The result should have shape {tuple(shape)}, and has {tuple(result.shape)}.")
    return np.asarray(result.detach().cpu().numpy(), dtype=float)


def pair(value: Any, what: str) -> tuple[float, float]:
    """`value` as two floats, or feedback on why it is not."""
    try:
        first, second = value
    except (TypeError, ValueError):
        raise wrong_type(value, f"Your function should return two numbers: {what}.") from None
    return number(first, what), number(second, what)


def integers(value: Any, what: str) -> list[int]:
    """`value` as a list of whole numbers, or feedback on why it is not one."""
    try:
        return [index(each) for each in value]
    except TypeError:
        raise wrong_type(value, f"Your function should return {what}.") from None


def wrong_type(value: object, feedback: str) -> Mistake:
    """The mistake of returning another kind of thing than was asked for, or nothing."""
    return Mistake("no-return" if value is None else "wrong-type", feedback)
