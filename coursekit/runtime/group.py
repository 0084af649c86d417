"""A group of live ranks, seen from the caller."""

import contextlib
import socket
import sys
import time
from collections.abc import Container
from multiprocessing.connection import wait

from coursekit.runtime import failures
from coursekit.runtime.config import GroupConfig
from coursekit.runtime.emulation.coordinator import Coordinator
from coursekit.runtime.emulation.rules import Report
from coursekit.runtime.errors import Frame, RanksStuck, RunError, main_thread_frames, own_frames
from coursekit.runtime.forkserver import AnyLauncher
from coursekit.runtime.messages import Died, FunctionCall, RankState, Reply, encode, receive, send
from coursekit.runtime.output import RankFiles, Tail, Transcript, file_stamp, wait_until

LATE_START = "they had not connected"
_POLL_SECONDS = 0.1
# After one rank fails, the others get this long to fail too. They get longer if it only reported losing one of them,
# or met an unsolved exercise, after which the group can be kept if they all do.
_GRACE_SECONDS = 0.3
_LONG_GRACE_SECONDS = 1.5
_REPORT_SECONDS = 5.0  # for an exit status or a stack dump to appear
_TRANSFER_SECONDS = 60


class RankGroup:
    def __init__(self, launcher: AnyLauncher, config: GroupConfig) -> None:
        self.config = config
        self.last_used = time.monotonic()
        self.slow_imports: set[str] = set()
        self.in_step = False  # every rank is idle, and no message is under way between them
        self._launcher = launcher
        self._folder = launcher.new_folder()
        self._files = [RankFiles(self._folder, rank) for rank in range(config.ranks)]
        self._logs = [Tail(files.log) for files in self._files]
        self._transcript = Transcript(self._files)
        self._channels: list[socket.socket] = []
        self._module_stamps: dict[str, tuple[int, int] | None] = {}
        self._imported_from: tuple[str, list[str]] | None = None

    def start(self, environment: dict[str, str], timeout: float, first_call_timeout: float) -> None:
        """The ranks join the group, and then try one all-reduce, at which NCCL connects them."""
        for rank in range(self.config.ranks):
            self._channels.append(self._launcher.fork(self.config, rank, self._folder))
            self._channels[-1].settimeout(_TRANSFER_SECONDS)
        for message, seconds, late in (
            (environment, timeout, LATE_START),
            (None, first_call_timeout, "their first all-reduce had not finished"),
        ):
            try:
                self._exchange(message, seconds)
            except RunError as error:
                why = f"{late} after {seconds:g} s" if isinstance(error, RanksStuck) else str(error)
                raise failures.cannot_start(self.config.backend, why, self._transcript.nccl_log(), error.rank) from None

    def call(
        self, call: FunctionCall, timeout: float, coordinator: Coordinator | None = None
    ) -> tuple[list[bytes], tuple[str, ...], tuple[str, ...]]:
        """Each rank's pickled result, output and NCCL log."""
        self._imported_from = call.folder, call.import_path
        try:
            replies = self._exchange(call, timeout, coordinator)
        except BaseException as error:
            output = self._transcript.finish_call()
            if isinstance(error, RunError):
                error.output, error.nccl_log = output, self._transcript.nccl_log()
                raise failures.with_blame(error) from None
            raise
        return [reply.value for reply in replies], self._transcript.finish_call(), self._transcript.nccl_log()

    def can_run(self, call: FunctionCall) -> bool:
        """Whether the ranks are all alive, and hold no module that a new rank would read differently."""
        if not self.in_step or wait(self._channels, 0):
            return False
        if self._module_stamps and self._imported_from != (call.folder, call.import_path):
            return False
        return all(file_stamp(file) == stamp for file, stamp in self._module_stamps.items())

    def stop(self) -> None:
        self.in_step = False
        try:
            self._launcher.stop(self._folder)
        finally:
            for channel in self._channels:
                channel.close()

    def _exchange(self, message: object, timeout: float, coordinator: Coordinator | None = None) -> list[Reply]:
        self.in_step = False
        for log in self._logs:
            log.read()  # a crash report should not quote earlier calls
        encoded = encode(message)
        for channel in self._channels:
            with contextlib.suppress(OSError):  # a dead rank is noticed below
                channel.sendall(encoded)
        outcomes: dict[int, Reply | Died] = {}
        try:
            self._collect(outcomes, timeout, coordinator)
        except KeyboardInterrupt:
            # Most people interrupt a deadlock long before its deadline.
            with contextlib.suppress(RunError):
                stacks = self._stacks(outcomes)
                if any(map(own_frames, stacks.values())):
                    print(f"Interrupted. {failures.positions(stacks, sorted(outcomes))}", file=sys.stderr)
            raise
        self.last_used = time.monotonic()
        replies = [outcome for _, outcome in sorted(outcomes.items()) if isinstance(outcome, Reply)]
        self._note([reply.state for reply in replies])
        if failures.failed_ranks(outcomes):
            # An unsolved exercise is common, and stops every rank alike. Anything else may have broken the group.
            self.in_step &= all(map(_unsolved, replies))
            raise failures.first_failure(outcomes)
        if len(replies) < self.config.ranks:
            if not isinstance(message, FunctionCall):  # still starting, so there is no line of the learner's to show
                raise RanksStuck(LATE_START)
            raise failures.stuck(self._stacks(outcomes), sorted(outcomes), timeout)
        return replies

    def _note(self, states: list[RankState]) -> None:
        for state in states:
            self._module_stamps |= state.module_stamps
            self.slow_imports.update(state.slow_imports)
        self.in_step = (
            len(states) == self.config.ranks
            and not any(state.spent for state in states)
            and len({state.collectives for state in states}) == 1
        )

    def _collect(self, outcomes: dict[int, Reply | Died], timeout: float, coordinator: Coordinator | None) -> None:
        """Wait for every rank, or for the deadline, or until shortly after a failure."""
        waiting = dict(enumerate(self._channels))
        deadline = time.monotonic() + timeout
        failed_at, shown = None, time.monotonic()
        while waiting:
            ready = wait(list(waiting.values()), max(0, min(_POLL_SECONDS, deadline - time.monotonic())))
            for rank, channel in list(waiting.items()):
                if channel not in ready:
                    continue
                heard = self._receive(rank)
                if not isinstance(heard, Report):
                    outcomes[rank] = heard
                    del waiting[rank]
                if coordinator:
                    coordinator.hear(rank, heard)
            for rank, answer in coordinator.answers().items() if coordinator else ():
                with contextlib.suppress(OSError):  # a dead rank is noticed above
                    send(self._channels[rank], answer)
            if failed := failures.failed_ranks(outcomes).values():
                failed_at = failed_at or time.monotonic()
                patient = all(map(failures.lost_a_peer, failed)) or all(map(_unsolved, failed))
                deadline = failed_at + (_LONG_GRACE_SECONDS if patient else _GRACE_SECONDS)
            # Coordinated ranks may never fall silent.
            if not ready or (coordinator and time.monotonic() >= shown + _POLL_SECONDS):
                self._transcript.show_progress()
                if (shown := time.monotonic()) >= deadline:
                    return

    def _receive(self, rank: int) -> Reply | Died | Report:
        try:
            reply: Reply | Report = receive(self._channels[rank])
        except (EOFError, OSError):
            files = self._files[rank]
            wait_until(lambda: not self._launcher.running or file_stamp(files.exit_status)[1], _REPORT_SECONDS)
            status = Tail(files.exit_status).read()
            frames = main_thread_frames(Tail(files.stacks).read())
            return Died(int(status) if status else None, frames, self._logs[rank].read())
        return reply

    def _stacks(self, finished: Container[int]) -> dict[int, list[Frame]]:
        ranks = [rank for rank in range(self.config.ranks) if rank not in finished]
        self._launcher.ask_for_stacks(self._folder)

        def read() -> dict[int, list[Frame]]:
            return {rank: main_thread_frames(Tail(self._files[rank].stacks).read()) for rank in ranks}

        # A dump is complete once it reaches the bottom of the main thread's stack.
        wait_until(lambda: all(each and each[0].function == "<module>" for each in read().values()), _REPORT_SECONDS)
        return read()


def _unsolved(outcome: Reply | Died) -> bool:
    return isinstance(outcome, Reply) and bool(outcome.raised and outcome.raised.type_name == "NotImplementedError")
