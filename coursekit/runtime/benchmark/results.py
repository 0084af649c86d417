"""A file of results, which is saved as the rows come in: a rank that NCCL aborts gets no chance to save at the end."""

import shutil
from pathlib import Path

from coursekit.errors import InputError
from coursekit.saving import draft_of, write_whole


class ResultFile:
    """While the file holds an incomplete run, what it held before stands beside it as NAME.earlier."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.earlier = self.path.with_name(f"{self.path.name}.earlier")
        self.is_stream = self.path.exists() and not self.path.is_file()
        self._must_keep = self.path.is_file() and self.path.stat().st_size > 0 and not self.earlier.exists()
        self._kept = False

    def save_part(self, content: bytes) -> None:
        if self._must_keep and not self._kept:
            with draft_of(self.earlier) as draft:
                shutil.copy(self.path, draft)
            self._kept = True
        write_whole(self.path, content, make_folder=False)

    def save_last(self, content: bytes, *, complete: bool) -> None:
        """If that fails, the earlier file is put back."""
        try:
            if complete:
                write_whole(self.path, content, make_folder=False)
            else:
                self.save_part(content)
        except InputError:
            if self._kept:
                shutil.move(self.earlier, self.path.resolve())
            raise
        if complete:
            self.earlier.unlink(missing_ok=True)
