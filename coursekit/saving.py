"""Writing a file all or nothing, so that a full disk or an interrupted command leaves the earlier one as it was."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from coursekit.errors import InputError
from coursekit.textfiles import FilePath, display_name

__all__: list[str] = []


@contextmanager
def draft_of(path: FilePath) -> Iterator[Path]:
    """A file to write, with the same name, that takes `path`'s place only if the block ends well."""
    try:
        named = Path(path).expanduser()
        if named.exists() and not (named.is_file() or named.is_dir()):
            yield named  # a pipe or a device holds nothing to lose, and must not be replaced
            return
        target = named.resolve()
        if target.is_dir():
            raise IsADirectoryError(errno.EISDIR, "this is a folder")
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".coursekit-") as folder:
            yield (draft := Path(folder, named.name))
            with draft.open("rb") as written:
                os.fsync(written.fileno())  # some file systems report a full disk only now
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"{display_name(path)}: cannot write it: {error.strerror or error}.") from None


def write_whole(path: FilePath, content: str | bytes, *, make_folder: bool = True) -> None:
    """A folder that a user typed is not made, since it is more likely misspelt than wanted."""
    if make_folder:
        Path(path).expanduser().parent.mkdir(parents=True, exist_ok=True)
    with draft_of(path) as draft:
        draft.write_bytes(content if isinstance(content, bytes) else content.encode("utf-8", "replace"))
