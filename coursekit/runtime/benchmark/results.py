"""A file of results, which is saved as the rows come in: a rank that NCCL aborts gets no chance to save at the end."""

import shutil
from itertools import count
from pathlib import Path

from coursekit.errors import InputError
from coursekit.saving import draft_of, write_whole


class ResultFile:
    """What the file held stands beside it as NAME.earlier, until a complete run of the same kind has replaced it."""

    def __init__(self, path: Path, mark: bytes = b"") -> None:
        """`mark` is near the start of a file of this kind."""
        self.path = path.expanduser()
        self.is_stream = self.path.exists() and not self.path.is_file()
        self.earlier: Path | None = None  # once this run has made it
        self._mark = mark
        self._must_keep = self.path.is_file() and self.path.stat().st_size > 0

    def save_part(self, content: bytes) -> None:
        if self._must_keep and not self.earlier:
            names = (
                self.path.with_name(f"{self.path.name}.earlier{number if number > 1 else ''}") for number in count(1)
            )
            free = next(name for name in names if not name.exists())
            with draft_of(free) as draft:
                shutil.copy(self.path, draft)
            self.earlier = free
        write_whole(self.path, content, make_folder=False)

    def save_last(self, content: bytes, *, complete: bool) -> None:
        """If that fails, the earlier file is put back."""
        try:
            self.save_part(content)
        except InputError:
            if self.earlier:
                shutil.move(self.earlier, self.path.resolve())
            raise
        if complete and self.earlier and self._mark in self.earlier.read_bytes()[:1000]:
            self.earlier.unlink()
            self.earlier = None
