"""The learner's own copy of the course, in which nothing that they changed is ever overwritten."""

import hashlib
import json
from pathlib import Path

from coursekit.errors import InputError
from coursekit.publishing.layout import LEARNER_COPY
from coursekit.publishing.learner_notebook import as_file, before_opening, has_all_of, learner_notebook
from coursekit.saving import write_whole
from coursekit.textfiles import display_name

# Each file's digest as it was handed out: it tells a learner's change from the course's.
_RECORD = ".handed-out.json"
_FORMAT_VERSION = 1
_TOPS = ("book", "labs")
_PRIVATE_FOLDERS = {"source", "solutions", "__pycache__"}


def update_learner_copy(root: Path, copy: Path | None = None) -> list[str]:
    """Add missing files and renew untouched ones. Returns a notice for each newer file that had to be held back."""
    shown = LEARNER_COPY if copy is None else display_name(copy)
    copy = root / LEARNER_COPY if copy is None else copy
    place, course = copy.resolve(), root.resolve()
    if place == course or any(place.is_relative_to(course / top) for top in _TOPS):
        raise InputError(f"{shown} holds the course's own files. Name a folder for your copy, such as {LEARNER_COPY}.")
    try:
        return _update(root, copy, shown)
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError | NotADirectoryError) else error.strerror
        raise InputError(f"cannot lay out the course in {shown}: {cause}.") from None


def _update(root: Path, copy: Path, shown: str) -> list[str]:
    copy.mkdir(parents=True, exist_ok=True)
    handed_out = _read_record(copy / _RECORD)
    notices = []
    for name in _course_files(root):
        ours, theirs, is_notebook = root / name, copy / name, name.endswith(".ipynb")
        content = as_file(learner_notebook(ours)) if is_notebook else ours.read_bytes()
        newest = _digest(content)
        held = _digests(theirs) if theirs.is_file() else set()
        if newest in held:
            handed_out[name] = newest
        elif not theirs.is_symlink() and (not theirs.exists() or handed_out.get(name) in held):
            write_whole(theirs, content)  # half a file would pass for the learner's work
            handed_out[name] = newest
        elif handed_out.get(name) == newest or (held and is_notebook and has_all_of(theirs, ours)):
            handed_out[name] = newest  # at most the outputs have changed, which is no reason to start again
        else:
            notices.append(
                f"Kept your {shown}/{name}. The course has a newer version: "
                "to get it, rename yours and start the course again."
            )
    write_whole(copy / _RECORD, json.dumps({"version": _FORMAT_VERSION, "files": handed_out}, indent=1).encode())
    return notices


def _course_files(root: Path) -> list[str]:
    """Without the baselines that running a lab here has left, which are not the learner's own."""
    paths = (path.relative_to(root) for top in _TOPS for path in (root / top).rglob("*") if path.is_file())
    return sorted(
        path.as_posix()
        for path in paths
        if path.suffix != ".json" and not any(part in _PRIVATE_FOLDERS or part[0] == "." for part in path.parts)
    )


def _read_record(path: Path) -> dict[str, str]:
    try:
        return {name: str(digest) for name, digest in json.loads(path.read_bytes())["files"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}  # Every file that differs then counts as the learner's, which is the safe side.


def _digests(path: Path) -> set[str]:
    """Those that the file may have been handed out with, if the learner has done no more than open it."""
    content = path.read_bytes()
    return {_digest(content), _digest(before_opening(content) if path.suffix == ".ipynb" else content)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
