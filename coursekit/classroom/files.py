"""The files in a folder or a zip of submissions. They are only ever read, and a zip is never unpacked on to disk."""

import io
import os
import re
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from coursekit.errors import InputError
from coursekit.textfiles import display_name
from coursekit.units import GB, MB, format_size

MOST_FILES = 20_000
MOST_FILE_BYTES = 30 * MB
MOST_BYTES = 2 * GB
MOST_FILES_IN_A_STUDENTS_ZIP = 200

_LITTER = {"__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini"}  # from the system
_LITTER |= {".ipynb_checkpoints", "__pycache__", ".git", "timestamp.txt"}  # from Jupyter, Python, git and nbgrader
_DATE = "{}-{:02}-{:02} {:02}:{:02}"
_TOO_LARGE = f"it is over the limit of {format_size(MOST_FILE_BYTES)}"


@dataclass(frozen=True)
class File:
    """`parts` is its path from the top of the submissions. With a `fault`, it has no content."""

    parts: tuple[str, ...]
    content: bytes = b""
    fault: str = ""
    date: str = ""  # only a hint: copying or downloading a file can renew it

    @property
    def name(self) -> str:
        return "/".join(self.parts)


def files_in(path: Path, *, skipping: Path) -> Iterator[File]:
    total = 0
    for number, file in enumerate(_files_in(path, skipping), 1):
        total += len(file.content)
        if number > MOST_FILES or total > MOST_BYTES:
            limits = f"{MOST_FILES:,} files and {format_size(MOST_BYTES)}"
            raise InputError(f"{display_name(path)}: the limit is {limits}. Grade it in parts.")
        yield file


def _files_in(path: Path, skipping: Path) -> Iterator[File]:
    if not path.exists():
        raise InputError(f"{display_name(path)}: there is no such folder or file.")
    if path.is_dir():
        yield from _walk(path, (), skipping)
    elif path.suffix.lower() != ".zip":
        yield from _opened(_read(path, (path.name,)))
    else:
        with path.open("rb") as stream:
            try:
                for file in _entries(stream, (), MOST_FILES):
                    yield from _opened(file)
            except zipfile.BadZipFile as error:
                raise InputError(f"{display_name(path)}: {error}. Download it again.") from None


def _walk(folder: Path, parts: tuple[str, ...], skipping: Path) -> Iterator[File]:
    for path in sorted(folder.iterdir()):
        inner = (*parts, path.name)
        if _is_litter(inner) or path.resolve() == skipping:
            continue
        if path.is_symlink():
            yield File(inner, fault="it is a link, and links are not followed")
        elif not path.is_dir():
            yield from _opened(_read(path, inner))
        elif len(inner) < 20 and os.access(path, os.R_OK | os.X_OK):
            yield from _walk(path, inner, skipping)
        else:
            yield File(inner, fault="this folder cannot be read, or is more than 20 deep")


def _read(path: Path, parts: tuple[str, ...]) -> File:
    try:
        if not path.is_file():
            return File(parts, fault="it is not an ordinary file")
        if (status := path.stat()).st_size > MOST_FILE_BYTES:
            return File(parts, fault=_TOO_LARGE)
        return File(parts, path.read_bytes(), date=_DATE.format(*time.localtime(status.st_mtime)))
    except OSError as error:
        return File(parts, fault=f"it cannot be read: {error.strerror}")


def _opened(file: File) -> list[File]:
    """A student's own zip is looked into, and no deeper."""
    if file.fault or not file.parts[-1].lower().endswith(".zip"):
        return [file]
    found, total = [], 0
    try:
        for inner in _entries(io.BytesIO(file.content), file.parts, MOST_FILES_IN_A_STUDENTS_ZIP):
            found.append(inner)
            if (total := total + len(inner.content)) > MOST_FILE_BYTES:
                return [File(file.parts, fault=f"unpacked, {_TOO_LARGE}")]
    except zipfile.BadZipFile as error:
        return [File(file.parts, fault=str(error))]
    return found or [File(file.parts, fault="the zip is empty")]


def _entries(stream: BinaryIO, within: tuple[str, ...], most: int) -> Iterator[File]:
    try:
        archive = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError, EOFError):
        raise zipfile.BadZipFile("it is not a zip, or it is cut short") from None
    if len(archive.infolist()) > most:
        raise zipfile.BadZipFile(f"it holds more than the limit of {most:,} files")
    for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
        parts = (*within, *filter(None, re.split(r"[/\\]", entry.filename)))
        if entry.filename.endswith("/") or parts == within or _is_litter(parts):
            continue
        if ".." in parts or re.match(r"[/\\]|[A-Za-z]:[/\\]", entry.filename):
            yield File(parts, fault="its path leads out of the zip")
        elif entry.file_size > MOST_FILE_BYTES:
            yield File(parts, fault=_TOO_LARGE)
        else:
            try:
                with archive.open(entry) as opened:
                    content = opened.read(MOST_FILE_BYTES)
            except Exception:  # each kind of compression has errors of its own
                yield File(parts, fault="it is damaged or encrypted in the zip")
            else:
                yield File(parts, content, date=_DATE.format(*entry.date_time))


def _is_litter(parts: tuple[str, ...]) -> bool:
    return bool(_LITTER.intersection(parts)) or parts[-1].startswith("._")
