"""Outcomes that are kept as they arrive, so that an interrupted run resumes and a regrade runs only what changed."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from coursekit.classroom.folder import read_record, write_record
from coursekit.classroom.outcomes import Attempt, Outcome
from coursekit.classroom.sandbox import PACKAGE
from coursekit.classroom.supervisor import Limits
from coursekit.errors import InputError

_LIMITED = ("out-of-time", "out-of-memory", "error", "rank-died", "crash")  # what a higher limit might change


def remembering(path: Path, run: Callable[[Attempt], Outcome], limits: Limits) -> Callable[[Attempt], Outcome]:
    """`run`, with its outcomes kept in `path`. A failure under lower limits than these is tried again."""
    kept = {}
    with suppress(InputError, FileNotFoundError):  # it can always be worked out again
        kept = read_record(path)["outcomes"]

    def run_once(attempt: Attempt) -> Outcome:
        key = hashlib.sha256(json.dumps([asdict(attempt), _checks()]).encode()).hexdigest()
        if key not in kept or _deserves_another_try(kept[key], limits):
            kept[key] = {"outcome": asdict(run(attempt)), "limits": asdict(limits)}
            write_record(path, {"outcomes": kept})
        return Outcome(**kept[key]["outcome"])

    return run_once


def _deserves_another_try(kept: dict[str, Any], limits: Limits) -> bool:
    raised = any(limit > kept["limits"][name] for name, limit in asdict(limits).items())
    return raised and kept["outcome"]["mistake"] in _LIMITED


@cache
def _checks() -> str:
    """A new release's checks may judge differently."""
    files = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.toml"), *PACKAGE.rglob("*.json")]  # they use the models too
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(files)))).hexdigest()
