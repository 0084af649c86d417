"""The ways in which a run can fail."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from coursekit.runtime.frames import describe, own_frames, traceback_frames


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
