"""Running attempts in a worker, and replacing a worker that overruns, overeats or dies."""

import json
import os
import secrets
import select
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from typing import Any

import psutil
from pydantic import TypeAdapter

from coursekit.classroom.outcomes import MACHINE_FAILED, MOST_FEEDBACK, Attempt, Outcome
from coursekit.classroom.sandbox import PACKAGE, library_folders
from coursekit.errors import InputError
from coursekit.textfiles import printable
from coursekit.units import GiB, format_size

GRADING_RANKS = 2  # beside the emulated ones, and fixed so that every machine gives the same marks
MOST_PROCESSES = 128
_TICK = 0.1
_START_SECONDS = 300
_MOST_REPLY_BYTES = 20 * MOST_FEEDBACK
_OUTCOME = TypeAdapter(Outcome)


@dataclass(frozen=True)
class Limits:
    """For one attempt. `seconds` are those spent computing or idle, not those spent waiting for a busy processor."""

    seconds: float = 30
    memory: int = 2 * GiB


class Stopped(Exception):
    """The grading was interrupted."""


class _Ended(Exception):
    """The worker cannot go on. The arguments are a mistake's name and its feedback."""


class Supervisor:
    """Serves one student, so that nothing that their code leaves behind can reach another's."""

    def __init__(
        self, lab: int, limits: Limits, *, sandbox: list[str] | None, stop: threading.Event | None = None
    ) -> None:
        self._lab, self._limits, self._sandbox, self._stop = lab, limits, sandbox, stop or threading.Event()
        self._worker: subprocess.Popen[bytes] | None = None
        self._family: dict[psutil.Process, float] = {}  # with each one's processor time so far
        self._cleanup = ExitStack()

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *error: object) -> None:
        self._end()

    def run(self, attempt: Attempt) -> Outcome:
        """A new worker proves that ranks run here, or stops the grading. If they fail again, the answer did it."""
        outcome = self._try(attempt)
        if outcome.mistake == MACHINE_FAILED:
            outcome = self._try(attempt)
        if outcome.mistake == MACHINE_FAILED:
            return Outcome(mistake="rank-died", feedback=f"Your code stopped the ranks twice.\n{outcome.feedback}")
        return outcome

    def _try(self, attempt: Attempt) -> Outcome:
        worker, token = self._worker or self._start(), secrets.token_hex(8)
        request = json.dumps({"token": token, "attempt": asdict(attempt)}).encode() + b"\n"
        try:
            reply = self._exchange(worker, request, token, self._limits.seconds)
            outcome = _OUTCOME.validate_python(reply.get("outcome"))
        except _Ended as ending:
            self._end()
            return Outcome(mistake=ending.args[0], feedback=ending.args[1])
        except ValueError:
            outcome = Outcome(mistake="crash", feedback="Your code disturbed the process that was grading it.")
        if outcome.mistake in ("error", "crash", "changes-the-checks", MACHINE_FAILED):
            self._end()  # it may have left threads, memory or patches that would harm the next exercise
        return outcome

    def _start(self) -> "subprocess.Popen[bytes]":
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        complaints = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        home = "/tmp" if self._sandbox else scratch
        environment = {"HOME": home, "TMPDIR": home, "USER": "student", "PATH": os.defpath, "LANG": "C.UTF-8"}
        environment |= {"PYTHONPATH": os.pathsep.join(map(str, [PACKAGE.parent, *library_folders()]))}
        environment |= {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "MPLBACKEND": "Agg", "CUDA_VISIBLE_DEVICES": ""}
        environment |= {"COURSEKIT_BACKEND": "gloo", "COURSEKIT_RANKS": str(GRADING_RANKS)}
        command = [sys.executable, "-m", "coursekit.classroom.worker", str(self._lab), str(self._limits.memory)]
        self._worker = worker = subprocess.Popen(
            [*(self._sandbox or []), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            bufsize=0,
            cwd=scratch,
            env=environment,
            start_new_session=True,  # or Ctrl-C would kill it, and look like the student's crash
        )
        self._cleanup.enter_context(worker)
        try:
            self._exchange(worker, b"", "ready", _START_SECONDS)
        except _Ended as ending:
            complaints.seek(0)
            last_words = complaints.read(100_000).decode(errors="replace").strip().rpartition("\n")[2]
            self._end()
            cause = printable(last_words or ending.args[0])
            raise InputError(f"the grader cannot start its ranks ({cause}). Is --memory-limit too low?") from None
        return worker

    def _exchange(self, worker: "subprocess.Popen[bytes]", request: bytes, token: str, seconds: float) -> Any:
        assert worker.stdin and worker.stdout
        os.set_blocking(worker.stdin.fileno(), False)
        received, spent, looked = b"", 0.0, time.monotonic()
        self._look(worker)
        while not received.endswith(b"\n") and len(received) < _MOST_REPLY_BYTES:
            if self._stop.is_set():
                raise Stopped
            readable, writable, _ = select.select([worker.stdout], [worker.stdin] * bool(request), [], _TICK)
            with suppress(BrokenPipeError):
                request = request[(worker.stdin.write(request) or 0) if writable else 0 :]
            if readable and not (more := worker.stdout.read(_MOST_REPLY_BYTES)):
                raise _Ended("crash", "Your code ended the process that was running it.")
            received += more if readable else b""
            if (elapsed := time.monotonic() - looked) >= _TICK:
                looked += elapsed
                computed, is_busy = self._look(worker)
                # The cap is for a grader that was itself suspended.
                spent += max(computed, 0 if is_busy else min(elapsed, 5 * _TICK))
                self._enforce(spent, seconds)
        with suppress(ValueError, AttributeError, RecursionError):
            if (reply := json.loads(received)).get("token") == token:
                return reply
        raise _Ended("crash", "Your code disturbed the process that was grading it.")

    def _look(self, worker: "subprocess.Popen[bytes]") -> tuple[float, bool]:
        """The processor time used since the last look, and whether any process wants more."""
        before, self._family, is_busy = self._family, {}, False
        members = set(before)
        with suppress(psutil.Error):
            root = psutil.Process(worker.pid)
            members |= {root, *root.children(recursive=True)}
        for process in members:
            with suppress(psutil.Error), process.oneshot():
                self._family[process] = sum(process.cpu_times()[:2])
                is_busy |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return sum(max(0, used - before.get(process, 0)) for process, used in self._family.items()), is_busy

    def _enforce(self, spent: float, seconds: float) -> None:
        if spent > seconds:
            raise _Ended("out-of-time", f"It was stopped after {seconds:g} s. Look for an endless loop or a deadlock.")
        if len(self._family) > MOST_PROCESSES:
            raise _Ended("too-many-processes", f"It started more than {MOST_PROCESSES} processes.")
        # Ranks share most of their pages, and counting each page once is slow, so that is done only when it matters.
        if self._memory(exact=False) > self._limits.memory < self._memory(exact=True):
            raise _Ended("out-of-memory", f"It used more than {format_size(self._limits.memory, binary=True)}.")

    def _memory(self, *, exact: bool) -> int:
        total = 0
        for process in self._family:
            with suppress(psutil.Error):
                used = process.memory_full_info() if exact else process.memory_info()
                total += getattr(used, "pss", None) or getattr(used, "uss", None) or used.rss
        return total

    def _end(self) -> None:
        if self._worker:
            self._look(self._worker)
            self._worker.kill()
            for process in self._family:
                with suppress(psutil.Error):
                    process.kill()
        self._worker, self._family = None, {}
        self._cleanup.close()
