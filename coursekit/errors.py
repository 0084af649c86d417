"""The error for input that a person can correct, and the checks of names and counts that raise it."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from difflib import get_close_matches

__all__ = ["InputError"]

YES_OR_NO = dict.fromkeys(("1", "true", "yes", "y", "on"), True)
YES_OR_NO |= dict.fromkeys(("0", "false", "no", "n", "off"), False)


class InputError(ValueError):
    """Bad input. The message names the cause, and the file and line where there are any."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not in `known`, suggesting the nearest ones."""
    choices = list(known)
    near = get_close_matches(name.lower(), choices, n=3)
    advice = f"Did you mean {' or '.join(near)}?" if near else f"Choose from {', '.join(choices)}."
    return InputError(f"unknown {kind} {name!r}. {advice}")


def whole_number(value: object, name: str, *, least: int = 1, most: int | None = None) -> int:
    """`value` as an int, which numpy's integers may stand for, or an error that names the argument."""
    if not isinstance(value, bool) and hasattr(value, "__index__"):
        number: int = value.__index__()
        if number >= least and (most is None or number <= most):
            return number
    allowed = f"{least} or more" if most is None else f"from {least} to {most:,}"
    raise InputError(f"{name} must be a whole number, {allowed}, not {value!r}.")


def folded(name: str) -> str:
    """A name without its letter case and separators, so that `Llama-3 70B` meets `llama3-70b`."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def find(name: str, known: Collection[str]) -> str | None:
    wanted = folded(name)
    return next((choice for choice in known if folded(choice) == wanted), None)


def choose(kind: str, name: str, known: Collection[str]) -> str:
    """The one of `known` that `name` means, or an error that suggests the nearest."""
    if (name := str(name)) in known:
        return name
    if (found := find(name, known)) is not None:
        return found
    # "h100" is too short to look like "h100-sxm" to difflib, and is the likeliest slip.
    longer = [choice for choice in known if folded(choice).startswith(folded(name))]
    raise unknown_name(kind, name[:80], longer or known)
