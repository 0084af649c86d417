"""The sweeps file that `coursekit bench` saves."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from coursekit.collectives import Sweep, sweeps_from_json
from coursekit.errors import InputError
from coursekit.readers.embedded_json import Document
from coursekit.readers.lines import plural, quoted
from coursekit.readers.record import DamagedError, Record
from coursekit.units import GB, format_size

KIND = "coursekit-sweeps"


@dataclass(frozen=True, kw_only=True, repr=False)
class SavedSweep(Record):
    kind: ClassVar[str] = KIND
    sweep: Sweep

    @property
    def summary(self) -> dict[str, Any]:
        sweep = self.sweep
        with np.errstate(all="ignore"):
            peak = float(sweep.busbw.max()) if len(sweep) and sweep.bus_factor is not None else np.nan
        return {
            "rows": len(sweep),
            "ranks": sweep.ranks,
            "nodes": sweep.nodes,
            "finished": sweep.complete,
            "failed": bool(sweep.wrong),
            "largest_size_bytes": round(sweep.sizes.max()) if len(sweep) else None,
            "peak_busbw": round(peak / GB, 2) if np.isfinite(peak) else None,
            "collective": sweep.collective,
            "origin": str(sweep.origin),
            "description": sweep.description,
        }

    @property
    def sweeps(self) -> list[Sweep]:
        return [self.sweep] if len(self.sweep) else []

    def _describe(self) -> list[str]:
        return [quoted(self.sweep.label), describe_rows(self.summary)]

    def _why_no_sweep(self) -> str:
        return "the sweep has no sizes."


def describe_rows(summary: dict[str, Any]) -> str:
    if not summary["rows"]:
        return "No rows."
    peak = "" if summary["peak_busbw"] is None else f"; peak busbw {summary['peak_busbw']:.2f} GB/s"
    largest = format_size(summary["largest_size_bytes"], binary=True)
    return f"{plural(summary['rows'], 'row')}, up to {largest}{peak}."


def recognises(fields: dict[str, Any]) -> bool:
    return fields.get("format") == KIND


def read_documents(documents: Sequence[Document], source: str) -> list[Record]:
    records: list[Record] = []
    for document in documents:
        if not document.whole:
            raise DamagedError(f"line {document.line}: the sweeps file that starts here is damaged or cut short.")
        try:
            sweeps = sweeps_from_json(json.dumps(document.fields))
        except InputError as error:
            raise DamagedError(f"line {document.line}: {error}") from None
        if not sweeps:
            raise DamagedError(f"line {document.line}: this sweeps file holds no sweeps.")
        records += [
            SavedSweep(source=source, line=document.line, sweep=replace(sweep, source=sweep.source or source))
            for sweep in sweeps
        ]
    return records
