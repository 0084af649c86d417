"""The rules. Each takes the whole case and yields findings. A new one is a function here and a table in advice.toml."""

from collections.abc import Callable, Iterator

from coursekit.diagnosis.case import Case
from coursekit.diagnosis.findings import Finding
from coursekit.diagnosis.rules import (
    affinity,
    bandwidth,
    links,
    messages,
    nvlinks,
    overlap,
    pairs,
    ports,
    runs,
    system,
    transports,
    unread,
)

# From the wires upwards: among findings of one severity, a cause then stands before its symptoms.
RULES: tuple[Callable[[Case], Iterator[Finding]], ...] = (
    system.check_gpus,
    nvlinks.check,
    ports.check,
    affinity.check,
    links.check,
    messages.check,
    transports.check,
    pairs.check,
    system.check_processes,
    runs.check,
    bandwidth.check,
    overlap.check,
    unread.check,
)
