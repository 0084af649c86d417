"""The table on standard output, and progress on standard error."""

import os
import sys
import time
from typing import TextIO

from coursekit.runtime.benchmark.cases import Case
from coursekit.runtime.errors import RunError
from coursekit.units import format_size

_SECONDS_BETWEEN_LOG_LINES = 5


class Console:
    """On a terminal, one line is rewritten. In a log, progress is an occasional comment that readers pass over."""

    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._terminal = sys.stderr.isatty()
        self._next_log_line = 0.0

    def show(self, text: str) -> None:
        if not self._silent:
            self.clear()
            if failure := _write(sys.stdout, f"{text}\n"):
                raise RunError(f"the table could not be printed: {failure}.")

    def status(self, text: str) -> None:
        if not self._silent:
            line = f"\r\x1b[K{text}" if self._terminal else f"# {text}\n"
            _write(sys.stderr, line)

    def starting(self, case: Case, number: int, total: int) -> None:
        if self._terminal or time.monotonic() >= self._next_log_line:
            self._next_log_line = time.monotonic() + _SECONDS_BETWEEN_LOG_LINES
            self.status(f"Timing {case.collective} of {format_size(case.size, binary=True)} ({number} of {total})")

    def clear(self) -> None:
        if self._terminal:
            self.status("")


def say(message: str, *, start: str = "coursekit:") -> None:
    _write(sys.stderr, f"{start} {message}\n")


def _write(stream: TextIO, text: str) -> str:
    """Why it failed, if it did. A terminal that has hung up must not stop the results from being saved."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python fails again as it exits
        return str(error.strerror)
    return ""
