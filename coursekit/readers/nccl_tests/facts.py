"""What a reader gathers about a run of nccl-tests."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from coursekit.readers.nccl_tests.rows import Columns, Row


class Device(NamedTuple):
    rank: int
    group: int
    host: str
    name: str
    process: str = ""


@dataclass
class RunFacts:
    """The same whether the run was printed as a table, or written as JSON or CSV."""

    rows: list[Row] = field(default_factory=list)
    columns: Columns = field(default_factory=Columns)
    devices: list[Device] = field(default_factory=list)
    ranks: int | None = None  # for forms that give a count and no full list
    ranks_in_process: int = 1  # for forms that list only each process's first
    program: str | None = None
    command_line_program: str | None = None
    library: str = "NCCL"
    version: str | None = None
    backend: str | None = None
    machine: str | None = None
    failures: list[str] = field(default_factory=list)
    failure_lines: dict[str, int] = field(default_factory=dict)
    average_busbw: float | None = None  # GB/s, as printed
    finished: bool = False
    last_size: int | None = None  # as asked for, or as far as memory allowed
    factor: int = 1  # between sizes
    is_whole_file: bool = False  # written by the program, so a missing end cannot be a careless paste
    marks: Counter[str] = field(default_factory=Counter)  # of the lines that each run prints once
    copies: int = 1  # of the test, that wrote to one place at once with nothing to tell their lines apart
