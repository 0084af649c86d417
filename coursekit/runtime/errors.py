"""The ways in which a run can fail, and a failure's stack frames shown as the learner's own lines.

Ranks send only file names and line numbers. The caller looks up the text, because only it has the notebook's cells.
"""

import linecache
import os
import re
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from textwrap import fill
from typing import NamedTuple

SKIPPED = "○ Skipped:"
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parents[1],
)
_LIBRARY_PREFIXES = (*(f"{folder}/" for folder in _LIBRARIES), "<frozen ")
_MOST_FRAMES = 6
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_DUMPED_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_ESCAPED = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class RunError(RuntimeError):
    """A run failed. Raised as it is when a rank is killed; `rank` is then that rank, if any.

    `output` and `nccl_log` hold what each rank had written by then.
    """

    def __init__(self, message: str, *, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.output: tuple[str, ...] = ()
        self.nccl_log: tuple[str, ...] = ()

    @property
    def headline(self) -> str:
        """The message's first line, as a clause."""
        return str(self).partition("\n")[0].rstrip(".")

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback through the runtime."""
        return f"\x1b[31m{type(self).__name__}\x1b[39m: {self}".splitlines()


class MachineError(RunError):
    """The ranks could not start, or NCCL, a GPU or the system failed under them. That says nothing about their code."""


class NoAccess(MachineError):
    """A turn or a Slurm job could not be had, or was taken away."""


class RankError(RunError):
    """The function raised on `rank`. `error_type` is the name of the exception's class."""

    rank: int

    def __init__(self, message: str, *, rank: int = 0, error_type: str = "", error_message: str = "") -> None:
        super().__init__(message, rank=rank)
        self.error_type = error_type
        self.error_message = error_message


class BackendError(MachineError, RankError):
    """A rank raised because the machine failed in the middle of its call."""


class RanksStuck(RunError):
    """The deadline passed while the ranks in `stuck` were still running. Those in `returned` had finished.

    `where` is the part of the message that shows each rank's line. `starved` means that a rank was still importing a
    module, or too short of processor time to say where it was.
    """

    def __init__(
        self, message: str, *, stuck: Sequence[int] = (), returned: Sequence[int] = (), where: str = ""
    ) -> None:
        super().__init__(message)
        self.where = where
        self.starved = False
        self.stuck = tuple(stuck)
        self.returned = tuple(returned)


@contextmanager
def brief_interrupt() -> Iterator[None]:
    """Have IPython show an interrupt as the learner's own lines, without the course's frames around them."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        frames = traceback_frames(interrupt)
        where = f": your code had got to\n{describe(frames)}" if own_frames(frames) else ""
        vars(interrupt)["_render_traceback_"] = f"\x1b[31mKeyboardInterrupt\x1b[39m{where}".splitlines
        raise


@contextmanager
def experiment(name: str, *, forced: bool = False) -> Iterator[None]:
    """Leave the block, with the reason, if its ranks hang, crash or cannot run. For code that is known to be right.

    A healthy machine may refuse only `forced` settings, so under COURSEKIT_STRICT_CHECKS any other failure is raised.
    """
    try:
        yield
    except RunError as error:
        is_a_slip = isinstance(error, RankError) and not isinstance(error, MachineError)
        if is_a_slip or (not forced and os.environ.get("COURSEKIT_STRICT_CHECKS") == "1"):
            raise
        reason = str(error).partition("\n\n")[0]  # the cause and its fix, without each rank's position
        say_skipped(f'this machine cannot run "{name}": {reason}')


def say_skipped(reason: str) -> None:
    print("\n  ".join(fill(line, 86, subsequent_indent="  ") for line in f"{SKIPPED} {reason}".splitlines() if line))


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    """Whether a file belongs to Python, an installed package or coursekit, and so not to the learner."""
    return file.startswith(_LIBRARY_PREFIXES) or bool(re.search("/(site|dist)-packages/", file))


def traceback_frames(error: BaseException) -> list[Frame]:
    walked = traceback.walk_tb(error.__traceback__)
    return [Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walked]


def main_thread_frames(dump: str) -> list[Frame]:
    """The main thread's frames, outermost first, from faulthandler's dump, which lists that thread last."""
    found = _DUMPED_FRAME.findall(_DUMPED_THREAD.split(dump)[-1])
    return [Frame(_unescape(file), int(line), _unescape(function)) for file, line, function in reversed(found)]


def _unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(min(int(match[1][1:], 16), sys.maxunicode)), text)


def own_frames(frames: Sequence[Frame]) -> list[Frame]:
    # The outermost frame of a rank is the fork server's `python -c` line.
    outside = [frame for frame in frames if not is_library(frame.file) and frame != ("<string>", 1, "<module>")]
    # Cython names a compiled library's files from its package's root.
    return [frame for frame in outside if not re.match(r"\w+/", frame.file) or Path(frame.file).exists()]


def describe(frames: Sequence[Frame], *, context: int = 2) -> str:
    """The learner's frames with their source, then the library function that the last of them called."""
    own = own_frames(frames) or [frame for frame in frames if not frame.file.startswith("<frozen ")][-1:]
    if not own:
        return ""
    blocks = [_excerpt(frame, 0) for frame in own[:-1]] + [_excerpt(own[-1], context)]
    if len(blocks) > _MOST_FRAMES:
        blocks[2:-3] = [f"  ... {len(blocks) - 5} more calls ..."]
    deeper = frames[max(index for index, frame in enumerate(frames) if frame == own[-1]) + 1 :]
    called = next((frame for frame in deeper if not re.match("[_<]|wrapper|counted|decorate", frame.function)), None)
    if called:
        blocks.append(f"  inside {called.function}() of {'/'.join(Path(called.file).parts[-2:])}")
    return "\n".join(blocks)


def _excerpt(frame: Frame, context: int) -> str:
    source = _source(frame.file)
    lines = [f"  {_place(frame.file)}, line {frame.line}, in {frame.function}"]
    if 0 < frame.line <= len(source):
        for number in range(max(1, frame.line - context), min(len(source), frame.line + context // 2) + 1):
            lines.append(f"  {'-->' if number == frame.line else '   '} {number:3} {source[number - 1]}".rstrip())
    return "\n".join(lines)


def _source(file: str) -> list[str]:
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)].splitlines()
    linecache.checkcache(file)
    return linecache.getlines(file)


def _place(file: str) -> str:
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    cell = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(file)
    return " ".join(cell) if cell else f'File "{file}"'
