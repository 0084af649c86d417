"""Sweeps as versioned JSON: what `coursekit bench --json` saves."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from coursekit.collectives.sweep import Sweep
from coursekit.errors import InputError
from coursekit.provenance import Origin

FORMAT = "coursekit-sweeps"
VERSION = 1
_LEFT_OUT = (("nodes", None), ("complete", True), ("wrong", 0))


class _StoredSweep(BaseModel):
    origin: Origin
    collective: str | None = None
    ranks: int | None = None
    nodes: int | None = None
    description: str = ""
    source: str = ""
    stated_bus_factor: float | None = None
    complete: bool = True
    wrong: NonNegativeInt = 0
    sizes_bytes: list[int]
    times_s: list[float]


class _Half(BaseModel):
    wrong: NonNegativeInt | None = None


class _Row(BaseModel):
    out_of_place: _Half = _Half()
    in_place: _Half = _Half()


class _Details(BaseModel):
    """What `coursekit bench` says of the whole run."""

    complete: bool = True
    wrong: NonNegativeInt = 0
    rows: list[_Row] = []


class _StoredFile(BaseModel):
    format: Literal["coursekit-sweeps"]
    version: Literal[1]
    details: _Details = _Details()
    sweeps: list[_StoredSweep]


def sweeps_to_json(sweeps: Iterable[Sweep], *, details: Mapping[str, Any] | None = None) -> str:
    """The text of a sweeps file. `details` records how they were made: `complete` and `wrong` hold for them all."""
    fields = _StoredSweep.model_fields
    stored = [
        {name: value for name, value in vars(sweep).items() if name in fields and (name, value) not in _LEFT_OUT}
        | {"sizes_bytes": [round(size) for size in sweep.sizes], "times_s": sweep.times.tolist()}
        for sweep in sweeps
    ]
    document = {"format": FORMAT, "version": VERSION, "details": dict(details or {}), "sweeps": stored}
    return json.dumps(document, indent=1) + "\n"


def sweeps_from_json(text: str) -> list[Sweep]:
    """The sweeps in the text of a sweeps file."""
    try:
        document = json.loads(text.lstrip("\ufeff"))
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise InputError("not a sweeps file: its JSON is nested too deeply or holds an enormous number.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f'not a sweeps file: it lacks "format": "{FORMAT}".')
    if isinstance(document.get("version"), int) and document["version"] != VERSION:
        raise InputError(
            f"this sweeps file has version {document.get('version')!r}, and this coursekit reads version {VERSION}. "
            "Upgrade coursekit."
        )
    try:
        stored = _StoredFile.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"damaged sweeps file: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    return [_sweep(sweep, stored.details) for sweep in stored.sweeps]


def _sweep(stored: _StoredSweep, run: _Details) -> Sweep:
    fields = stored.model_dump()
    in_rows = sum(half.wrong or 0 for row in run.rows for half in (row.out_of_place, row.in_place))
    fields |= {"complete": stored.complete and run.complete, "wrong": max(stored.wrong, run.wrong, in_rows)}
    # Files without the field have the count only here, and only from torchrun.
    if stored.nodes is None and (said := re.search(r"(?:^|, )([1-9]\d{0,6}) nodes, ", stored.description)):
        fields["nodes"] = int(said[1])
    return Sweep(sizes=fields.pop("sizes_bytes"), times=fields.pop("times_s"), **fields)
