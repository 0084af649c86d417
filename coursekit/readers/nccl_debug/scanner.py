"""Sorting a log's lines by the process that wrote them. Processes share one output, so a line can hold several."""

import re

from coursekit.errors import InputError
from coursekit.readers.lines import quoted
from coursekit.readers.nccl_debug.job import DebugLog, jobs
from coursekit.readers.nccl_debug.process import Process
from coursekit.readers.record import Cited, Record, UnreadLine
from coursekit.readers.scanning import Scanner

MAX_PROCESSES = 200_000

_LEVEL = re.compile(r"NCCL (INFO|WARN) ?")
_WRITER = re.compile(r"(?<![\w.-])([\w.-]{1,100}):(\d{1,10}):\d{1,10} \[-?\d{1,3}\]")
_BOOTSTRAP = re.compile(r"Bootstrap ?: Using")
_VERSION = re.compile(r"[NR]CCL version(?: ?:)? (\d{1,3}\.\d{1,3}\.\d{1,3})")
_PYTORCH_ERROR = re.compile(
    r"Watchdog caught collective operation timeout.{0,300}"
    r"|\bnccl(?:UnhandledCudaError|SystemError|InternalError|InvalidUsage|InvalidArgument|RemoteError): .{0,300}"
)


class DebugScanner(Scanner):
    cues = (r"ccl (?:info|warn|version)", r"watchdog caught", r"nccl[a-z]{6,18}: ")
    familiar = "|".join([*cues, r"ccl trace|last error:|(?:hip|rocm) version +:|hostname +:|librccl path"])

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.processes: list[Process] = []
        self.by_pid: dict[str, list[Process]] = {}
        self.by_prefix: dict[str, Process] = {}
        self.latest: Process | None = None
        self.version: Cited | None = None  # printed with no host or process, so it waits for the next line that has one
        self.expects_error = False
        self.lines_wanted = 0
        self.unread: dict[int, list[UnreadLine]] = {}

    @property
    def reach(self) -> int:
        return self.lines_wanted

    def feed(self, number: int, line: str) -> None:
        prefix, level, message = line.partition("NCCL INFO ")
        if level and "CCL " not in message and "CCL " not in prefix:
            self._take(number, prefix, "INFO", message, whole=True)
            return
        prefix, *parts = _LEVEL.split(line)
        self._read_plain(number, prefix)
        for index in range(0, len(parts), 2):
            level, message, whole = parts[index], parts[index + 1], index + 2 == len(parts)
            self._take(number, prefix, level, message, whole=whole)
            if not whole and " via " in message and self.latest:
                self.unread.setdefault(id(self.latest), []).append(UnreadLine(number, quoted(line[:400])))
            prefix = message

    def _take(self, number: int, prefix: str, level: str, message: str, *, whole: bool) -> None:
        process = self.by_prefix.get(prefix) or self._writer(number, prefix)
        # A container gives every run the same process number, but a process starts NCCL only once.
        if message[:1] == "B" and process.ranks and process.bootstrapped and _BOOTSTRAP.match(message):
            process = self._writer(number, prefix, restarted=process)
        self.latest, process.last_line, self.lines_wanted = process, number, 0
        if self.version:
            process.version, self.version = process.version or self.version, None
        if level == "WARN":
            process.warn(number, message)
        else:
            process.inform(number, message, whole=whole)

    def _read_plain(self, number: int, text: str) -> None:
        """Lines without NCCL's prefix: its version, and PyTorch's report of an error."""
        if version := _VERSION.search(text):
            self.version = Cited(number, version[1])
        error = _PYTORCH_ERROR.search(text)
        if error or (self.expects_error and self.lines_wanted):
            process = self.latest = self.latest or self._writer(number, "")
            process.warn(number, error[0] if error else re.sub(r"^\s*\[rank\d+\]:", "", text))
            self.lines_wanted = 3 if error else 0
        self.expects_error = "Last error:" in text

    def _writer(self, number: int, prefix: str, *, restarted: Process | None = None) -> Process:
        found = _WRITER.findall(prefix[-200:])
        if not found and self.latest and not restarted:
            return self.latest
        host, pid = found[-1] if found else ("", "")
        namesakes = self.by_pid.setdefault(pid, [])
        # What was written just before can be glued to the front of a host's name.
        process = next((each for each in reversed(namesakes[-2000:]) if host.endswith(each.host)), None)
        if process is None or restarted:
            if len(self.processes) >= MAX_PROCESSES:
                raise InputError(f"line {number}: more processes than the limit of {MAX_PROCESSES:,}.")
            process = Process(quoted(host), number)
            namesakes.append(process)
            self.processes.append(process)
        if restarted or len(self.by_prefix) > MAX_PROCESSES:
            self.by_prefix.clear()
        if found and len(prefix) < 200:
            self.by_prefix[prefix] = process
        return process

    def finish(self) -> list[Record]:
        if self.latest and not self.latest.version:
            self.latest.version = self.version
        records: list[Record] = []
        for job in jobs(self.processes):
            unread = tuple(sorted(line for process in job for line in self.unread.get(id(process), ())))
            record = DebugLog(source=self.source, line=job[0].first_line, unread=unread, processes=tuple(job))
            # A stray line, or prose that mentions "NCCL INFO", tells nothing.
            facts = record.network, record.ranks, record.variables, record.remarks, record.warnings
            if any(facts) or (record.hosts and record.versions) or any(process.bootstrapped for process in job):
                records.append(record)
        return records
