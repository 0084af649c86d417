"""What the driver, the shell and the launchers print when a GPU or a process dies."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from coursekit.readers.lines import label_of, quoted
from coursekit.readers.record import Cited, Record
from coursekit.readers.scanner import Scanner
from coursekit.readers.unknown_lines import is_command

_MOST_KEPT = 50
_XID = re.compile(r"\b(S?Xid) ?\((?:PCI:)?[\w:.]{1,40}\): (\d{1,6})\b.{0,300}", re.IGNORECASE | re.ASCII)
_LOST_GPU = re.compile(r"(?<!no GPU has )fallen off the bus|Unable to determine the device handle|GPU is lost", re.I)
# A laptop says these too, so they count only from one of a cluster's hosts.
_NO_DRIVER = re.compile(r"NVIDIA-SMI has failed|Failed to initialize NVML|No devices were found")
_DEATH = re.compile(
    r"exited on signal \d|BAD TERMINATION OF ONE|MPI_ABORT was invoked|exited with non-zero status"
    r"|srun: error: .{0,200}tasks? \d|\*\*\* (?:JOB|STEP) .{1,200} CANCELLED|Segmentation fault|\(core dumped\)"
    r"|ChildFailedError|coursekit: (?:stopped|interrupted) after|exited with exit code (?!1\b)[1-9]"  # grep gives 1
    r"|ssh: connect to host|: command timeout|\d oom.kill event"
)


@dataclass(frozen=True, kw_only=True, repr=False)
class SystemErrors(Record):
    kind: ClassVar[str] = "system-errors"
    xids: dict[str, Cited]  # the first of each, such as "Xid 79"
    lost_gpus: tuple[Cited, ...]
    deaths: tuple[Cited, ...]

    @property
    def summary(self) -> dict[str, Any]:
        return {"xids": list(self.xids), "errors": self._describe()}

    def _describe(self) -> list[str]:
        return [text for _, text in sorted([*self.xids.values(), *self.lost_gpus, *self.deaths])]


class SystemErrorScanner(Scanner):
    cues = (
        *(r"xid ?\(", "fallen off the bus", "the device handle", "gpu is lost", "exited (?:on|with)", "bad termina"),
        *("mpi_abort", "srun: error", " cancelled", "segmentation f", "core dumped", "childfailed", "coursekit: "),
        *("ssh: connect", "command timeout", "smi has failed", "initialize nvml", "no devices were", "kill event"),
    )
    familiar = r"nvrm: (?:xid|gpu)|sxid|" + "|".join(cues[1:4])

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.xids: dict[str, Cited] = {}
        self.lost_gpus: list[Cited] = []
        self.deaths: list[Cited] = []

    def feed(self, number: int, line: str) -> None:
        if is_command(line):
            return
        if (lost := _NO_DRIVER.search(line)) and label_of(line[: lost.start()]) and len(self.lost_gpus) < _MOST_KEPT:
            self.lost_gpus.append(Cited(number, quoted(line)))
        if xid := _XID.search(line):
            self.xids.setdefault(f"{'SXid' if len(xid[1]) == 4 else 'Xid'} {xid[2]}", Cited(number, quoted(xid[0])))
        for pattern, lines in () if xid else ((_LOST_GPU, self.lost_gpus), (_DEATH, self.deaths)):
            if len(lines) < _MOST_KEPT and (found := pattern.search(line)):
                # A shell goes on to repeat the whole command, which may hold secrets.
                lines.append(Cited(number, quoted(line[: found.end() + 80 * ("dumped" not in line)][-300:])))

    def finish(self) -> list[Record]:
        if not (lines := [*self.xids.values(), *self.lost_gpus, *self.deaths]):
            return []
        found: dict[str, Any] = {"xids": self.xids, "lost_gpus": tuple(self.lost_gpus), "deaths": tuple(self.deaths)}
        return [SystemErrors(source=self.source, line=min(lines).line, **found)]
