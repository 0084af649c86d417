"""Running attempts in a judge and a worker, and replacing them when an answer overruns, overeats or dies."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle

import psutil

from coursekit.classroom.outcomes import MACHINE_FAILED, Attempt, Outcome, first_hidden_line
from coursekit.classroom.sandbox import PACKAGE, library_folders
from coursekit.errors import InputError
from coursekit.textfiles import printable
from coursekit.units import GiB, format_size

GRADING_RANKS = 2  # beside the emulated ones, and fixed so that every machine gives the same marks
MOST_PROCESSES = 128
_TICK = 0.1
_START_SECONDS = 300
_JUDGE, _WORKER = "judge", "worker"
# The collector would scan torch's objects many times over while they are imported.
_BOOT = (
    "import gc; gc.disable(); from coursekit.classroom.{module} import main; gc.freeze(); gc.enable(); main{arguments}"
)


@dataclass(frozen=True)
class Limits:
    """For one attempt. `seconds` are those spent computing or idle, not those spent waiting for a busy processor."""

    seconds: float = 30
    memory: int = 2 * GiB


class Stopped(Exception):
    """The grading was interrupted."""


class _Ended(Exception):
    """The worker cannot go on. The arguments are a mistake's name and its feedback."""


class _Child:
    """The judge or the worker, in a sandbox of its own, with all of the processes that it starts."""

    def __init__(self, module: str, arguments: tuple[int, int], sandbox: list[str] | None) -> None:
        self._cleanup = ExitStack()
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._complaints = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        home = "/tmp" if sandbox else scratch
        environment = {"HOME": home, "TMPDIR": home, "USER": "student", "PATH": os.defpath, "LANG": "C.UTF-8"}
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, [PACKAGE.parent, *library_folders()]))}
        environment |= {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "MPLBACKEND": "Agg", "CUDA_VISIBLE_DEVICES": ""}
        environment |= {"COURSEKIT_BACKEND": "gloo", "COURSEKIT_RANKS": str(GRADING_RANKS)}
        self.connection, theirs = Pipe()
        self._cleanup.enter_context(self.connection)
        with theirs:
            self._process = subprocess.Popen(
                [*(sandbox or []), sys.executable, "-c", _BOOT.format(module=module, arguments=arguments)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self._complaints,
                cwd=scratch,
                env=environment,
                start_new_session=True,  # or Ctrl-C would kill it, and look like the student's crash
            )
        self._cleanup.enter_context(self._process)
        self.family: dict[psutil.Process, float] = {}  # with each one's processor time so far
        self.is_ready = False

    def look(self) -> tuple[float, bool]:
        """The processor time used since the last look, and whether any process wants more."""
        before, self.family, is_busy = self.family, {}, False
        members = set(before)
        with suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            members |= {root, *root.children(recursive=True)}
        for process in members:
            with suppress(psutil.Error), process.oneshot():
                self.family[process] = sum(process.cpu_times()[:2])
                is_busy |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return sum(max(0, used - before.get(process, 0)) for process, used in self.family.items()), is_busy

    def memory(self, *, exact: bool) -> int:
        total = 0
        for process in self.family:
            with suppress(psutil.Error):
                used = process.memory_full_info() if exact else process.memory_info()
                total += getattr(used, "pss", None) or getattr(used, "uss", None) or used.rss
        return total

    def last_words(self) -> str:
        self._complaints.seek(0)
        return self._complaints.read(100_000).decode(errors="replace").strip().rpartition("\n")[2]

    def end(self) -> None:
        self.look()
        self._process.kill()
        for process in self.family:
            with suppress(psutil.Error):
                process.kill()
        self._cleanup.close()


class Supervisor:
    """Serves one student at a time. The judge runs none of their code, so it can stay for the next."""

    def __init__(
        self, lab: int, limits: Limits, *, sandbox: list[str] | None, stop: threading.Event | None = None
    ) -> None:
        self._lab, self._limits, self._sandbox, self._stop = lab, limits, sandbox, stop or threading.Event()
        self._children: dict[str, _Child] = {}

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._end(_WORKER, _JUDGE)

    def end_student(self) -> None:
        """So that nothing that one student's code leaves behind can reach another's."""
        self._end(_WORKER)

    def run(self, attempt: Attempt) -> Outcome:
        """A new worker proves that ranks run here, or stops the grading. If they fail again, the answer did it."""
        outcome = self._try(attempt)
        if outcome.mistake == MACHINE_FAILED:
            outcome = self._try(attempt)
        if outcome.mistake == MACHINE_FAILED:
            return Outcome(mistake="rank-died", feedback=f"Your code stopped the ranks twice.\n{outcome.feedback}")
        return outcome

    def _try(self, attempt: Attempt) -> Outcome:
        judge, worker = self._start()
        try:
            judge.connection.send_bytes(json.dumps(asdict(attempt)).encode())
            send_handle(judge.connection, worker.connection.fileno(), 0)
            outcome = Outcome(**json.loads(self._reply(judge, self._limits.seconds)))
        except ConnectionError:  # the judge was killed while it had nothing to do
            self.close()
            return Outcome(mistake=MACHINE_FAILED)
        except _Ended as ending:
            self.close()
            return Outcome(mistake=ending.args[0], feedback=ending.args[1])
        if outcome.mistake in ("crash", "changes-the-checks", MACHINE_FAILED) or first_hidden_line(attempt.check):
            self._end(_WORKER)  # it is out of step, or patched, or could tell the next exercise of hidden inputs
        return outcome

    def _start(self) -> tuple[_Child, _Child]:
        for module in {_JUDGE, _WORKER} - self._children.keys():
            self._children[module] = _Child(module, (self._lab, self._limits.memory), self._sandbox)
        for child in self._children.values():
            try:
                child.is_ready = child.is_ready or bool(self._reply(child, _START_SECONDS))
            except _Ended as ending:
                cause = printable(child.last_words() or ending.args[0])
                self.close()
                raise InputError(f"the grader cannot start its ranks ({cause}). Is --memory-limit too low?") from None
        return self._children[_JUDGE], self._children[_WORKER]

    def _reply(self, child: _Child, seconds: float) -> bytes:
        spent, looked = 0.0, time.monotonic()
        self._look()
        while not child.connection.poll(_TICK):
            if self._stop.is_set():
                raise Stopped
            looked += (elapsed := time.monotonic() - looked)
            computed, is_busy = self._look()
            # The cap is for a grader that was itself suspended.
            spent += max(computed, 0 if is_busy else min(elapsed, 5 * _TICK))
            self._enforce(spent, seconds)
        try:
            return child.connection.recv_bytes()
        except (EOFError, OSError):
            raise _Ended("crash", "The test could not take in what your code returned.") from None

    def _look(self) -> tuple[float, bool]:
        computed, busy = zip(*(child.look() for child in self._children.values()), strict=True)
        return sum(computed), any(busy)

    def _enforce(self, spent: float, seconds: float) -> None:
        worker = self._children[_WORKER]
        if spent > seconds:
            raise _Ended("out-of-time", f"It was stopped after {seconds:g} s. Look for an endless loop or a deadlock.")
        if len(worker.family) > MOST_PROCESSES:
            raise _Ended("too-many-processes", f"It started more than {MOST_PROCESSES} processes.")
        # Ranks share most of their pages, and counting each page once is slow, so that is done only when it matters.
        if worker.memory(exact=False) > self._limits.memory < worker.memory(exact=True):
            raise _Ended("out-of-memory", f"It used more than {format_size(self._limits.memory, binary=True)}.")

    def _end(self, *modules: str) -> None:
        for module in self._children.keys() & modules:
            self._children.pop(module).end()
