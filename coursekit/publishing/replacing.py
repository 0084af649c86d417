"""Generating files again without destroying anything that a person has done to them, or put beside them."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from coursekit.saving import write_whole
from coursekit.textfiles import display_name

_FORMAT_VERSION = 1


def renew(
    place: Path, files: Iterable[tuple[str, str | bytes]], *, record: Path, aside: Path, tell: Callable[[str], None]
) -> None:
    """Write `files` in `place`, and remove those written before that are not among them. All others stay.

    `record` holds a digest of each as it was written. A file that differs from it is first copied into `aside`.
    """
    before: dict[str, str] = {}
    with suppress(OSError, ValueError, KeyError, TypeError):  # every file then counts as someone's, the safe side
        before = dict(json.loads(record.read_bytes())["files"])

    def spare(name: str, successor: str | None) -> None:
        path = place / name
        if path.is_file() and _digest(path.read_bytes()) not in (before.get(name), successor):
            copy = set_aside(path, (aside / name).parent)
            if name in before:
                tell(f"{display_name(path)} had been edited. That version is now {display_name(copy)}.")

    written = {}
    for name, given in files:
        content = given if isinstance(given, bytes) else given.encode("utf-8", "replace")
        written[name] = _digest(content)
        spare(name, written[name])
        write_whole(place / name, content)
    for name in before.keys() - written.keys():
        spare(name, None)
        (place / name).unlink(missing_ok=True)
    write_whole(record, json.dumps({"version": _FORMAT_VERSION, "files": written}, indent=1))


def set_aside(path: Path, folder: Path) -> Path:
    """Copy a file that is about to be replaced, under a name that no other version of it has."""
    content = path.read_bytes()
    write_whole(copy := folder / f"{path.stem}-{_digest(content)[:8]}{path.suffix}", content)
    return copy


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
