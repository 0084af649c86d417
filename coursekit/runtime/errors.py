"""The ways in which a run can fail."""

from collections.abc import Sequence


class RunError(RuntimeError):
    """A run failed. Raised as it is when a rank is killed; `rank` is then that rank, if any.

    `output` and `nccl_log` hold what each rank had written by then.
    """

    def __init__(self, message: str, *, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.output: tuple[str, ...] = ()
        self.nccl_log: tuple[str, ...] = ()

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


class RanksStuck(RunError):
    """The deadline passed while the ranks in `stuck` were still running. Those in `returned` had finished."""

    def __init__(self, message: str, *, stuck: Sequence[int] = (), returned: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.stuck = tuple(stuck)
        self.returned = tuple(returned)
