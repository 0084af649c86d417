"""TOML, in which the package keeps its data and users describe their clusters."""

import sys
from functools import cache
from importlib.resources import files
from typing import Any

if sys.version_info >= (3, 11):
    from tomllib import TOMLDecodeError as TOMLDecodeError
    from tomllib import loads as loads
else:
    from tomli import TOMLDecodeError as TOMLDecodeError
    from tomli import loads as loads

__all__: list[str] = []


@cache
def packaged(path: str) -> dict[str, Any]:
    """One of the package's own files, as in `specs/data/nvlink.toml`. Callers share it, and must not change it."""
    return loads((files("coursekit") / path).read_text(encoding="utf-8"))
