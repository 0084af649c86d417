"""The files that nccl-tests (-J) and rccl-tests (-Z json, -Z csv) write.

nccl-tests' JSON holds the process's whole environment and command line, and so may hold secrets. Only the fields
named here are kept, and no message quotes a value.
"""

import csv
import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from coursekit.readers.embedded_json import Document
from coursekit.readers.lines import quoted
from coursekit.readers.nccl_tests.rows import Columns, NcclRow, Timing
from coursekit.readers.nccl_tests.run import Device, NcclTestsRun, RunFacts, version_from_code
from coursekit.readers.record import Cited, DamagedError, Record
from coursekit.readers.scanner import Scanner
from coursekit.units import GB

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Time = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Word = Annotated[str, BeforeValidator(lambda text: quoted(text) if isinstance(text, str) else text)]
_Wrong = Annotated[float | None, BeforeValidator(lambda cell: None if cell == "N/A" else cell)]
_ROUNDING = 5e-7 * GB  # six decimals


class _JsonHalf(BaseModel):
    time: _Time = Field(validation_alias=AliasChoices("time", "cpu_time"))
    alg_bw: float
    bus_bw: float
    nwrong: _Wrong  # written last, so it shows that the numbers before it are whole

    def timing(self) -> Timing:
        return Timing(self.time * 1e-6, self.alg_bw * GB, self.bus_bw * GB, self.nwrong, _ROUNDING)


class _JsonRow(BaseModel):
    size: _Count
    count: _Count
    type: _Word
    redop: _Word | None = None
    root: int | None = None
    out_of_place: _JsonHalf | None = None
    in_place: _JsonHalf | None = None


class _Device(BaseModel):
    rank: _Count
    group: int = 0
    hostname: _Word = ""
    device_info: _Word = ""


class _JsonConfig(BaseModel):
    nthreads: _Count = 0
    ngpus: _Count = 0
    devices: list[_Device] = []


class _Verdict(BaseModel):
    bandwidth: float | None = Field(None, validation_alias=AliasChoices("bandwidth", "bandwidith"))
    okay: bool | str = True
    count: int = 0

    @property
    def failed(self) -> bool:
        return str(self.okay).lower() == "false" or self.count > 0


class _Report(BaseModel):
    args: list[Any] = []
    nccl_version: _Count | None = None
    config: _JsonConfig = _JsonConfig()
    results: list[Any] = []
    errors: list[Any] = []
    out_of_bounds: _Verdict | None = None
    # The misspelling is nccl-tests' own, until February 2026.
    average: _Verdict | None = Field(
        None, validation_alias=AliasChoices("average_bus_bandwidth", "average_bus_bandwidith")
    )


def is_nccl_tests(fields: dict[str, Any]) -> bool:
    return {"nccl_version", "config"} <= fields.keys() or {"start_time", "args", "env"} <= fields.keys()


def read_nccl_tests(documents: Sequence[Document], source: str) -> list[Record]:
    return [_run(document, source) for document in documents]


def _run(document: Document, source: str) -> NcclTestsRun:
    try:
        report = _Report.model_validate(document.fields)
    except ValidationError as error:
        raise DamagedError(f"line {document.line}: damaged nccl-tests JSON: {_first_problem(error)}") from None
    config, average = report.config, report.average
    program = re.search(r"[a-z_]{1,30}_perf", str(report.args[0])[-100:]) if report.args else None
    facts = RunFacts(
        devices=[Device(device.rank, device.group, device.hostname, device.device_info) for device in config.devices],
        program=program[0] if program else None,
        version=version_from_code(report.nccl_version) if report.nccl_version else None,
        finished=report.out_of_bounds is not None,
        is_whole_file=True,
    )
    # Each process's entry describes only its first GPU.
    per_process = config.nthreads * config.ngpus
    last_rank = max((device.rank for device in config.devices), default=0)
    facts.ranks = (last_rank // per_process + 1) * per_process if per_process and config.devices else None
    if facts.ranks and facts.ranks == len(config.devices) * per_process:
        facts.ranks_in_process = per_process
    if average and average.bandwidth is not None and 0 <= average.bandwidth < float("inf"):
        facts.average_busbw = average.bandwidth
    for name, verdict in [("Out of bounds values", report.out_of_bounds), ("Avg bus bandwidth", average)]:
        if verdict and verdict.failed:
            facts.failures += (Cited(document.line, f"{name}: FAILED"),)

    unread = []
    for index, fields in enumerate(report.results, 1):
        try:
            result = _JsonRow.model_validate(fields)
        except ValidationError as error:
            unread.append(Cited(document.line, f"result {index}: {_first_problem(error)}"))
            continue
        halves = [half.timing() if half else None for half in (result.out_of_place, result.in_place)]
        if not any(halves):
            unread.append(Cited(document.line, f"result {index}: it has no times."))
            continue
        op = result.redop or None
        facts.add_rows([NcclRow(document.line, result.size, result.count, result.type, op, result.root, *halves)])
        facts.columns = Columns(cpu_time="cpu_time" in (fields.get("out_of_place") or fields["in_place"]))
    if any(report.errors):
        unread.append(Cited(document.line, "its list of errors is not empty."))
    if not document.whole:
        unread.append(Cited(document.line, "the JSON is damaged or cut short; only its beginning was read."))
    return NcclTestsRun(source=source, line=document.line, unread=tuple(unread), _facts=facts)


class _RcclHalf(BaseModel):
    name: _Word
    size: _Count
    type: _Word
    redop: _Word = ""
    in_place: bool = Field(alias="inPlace")
    time: _Time
    algbw: float = Field(alias="algBw")
    busbw: float = Field(alias="busBw")
    wrong: _Wrong = Field(None, validation_alias=AliasChoices("#wrong", "wrong"))
    gpus: _Count | None = None  # without MPI
    ranks: _Count | None = None  # with MPI: processes
    gpus_per_rank: _Count = Field(1, alias="gpusPerRank")


def is_rccl_tests(fields: dict[str, Any]) -> bool:
    return {"algBw", "busBw"} <= fields.keys()


def read_rccl_tests(documents: Sequence[Document], source: str) -> list[Record]:
    """Each object is half of a row. A change of collective or rank count starts a new run."""
    runs: list[tuple[int, RunFacts, list[Cited]]] = [(documents[0].line, RunFacts(library="RCCL"), [])]
    rows: list[NcclRow] = []
    for document in documents:
        _, facts, unread = runs[-1]
        try:
            half = _RcclHalf.model_validate(document.fields)
        except ValidationError as error:
            unread.append(Cited(document.line, _first_problem(error)))
            continue
        ranks = half.ranks * half.gpus_per_rank if half.ranks else half.gpus
        if facts.rows and (half.name, ranks) != (facts.program, facts.ranks):
            facts, rows = RunFacts(library="RCCL"), []
            runs.append((document.line, facts, []))
        facts.program, facts.ranks = half.name, ranks
        timing = Timing(half.time * 1e-6, half.algbw * GB, half.busbw * GB, half.wrong, _ROUNDING)
        row = NcclRow(document.line, half.size, None, half.type, half.redop or None, None, None, None)
        last = rows[-1] if rows else None
        if half.in_place and last and not last.in_place and (last.size, last.dtype) == (row.size, row.dtype):
            row = rows.pop()
        rows.append(row._replace(in_place=timing) if half.in_place else row._replace(out_of_place=timing))
        facts.rows = rows
    for _, facts, unread in runs:
        # These forms have no footer, so only a broken last row shows that a run died.
        halves = [bool(row.out_of_place and row.in_place) for row in facts.rows]
        is_cut = not halves or halves[0] > halves[-1] or any(each.line > facts.rows[-1].line for each in unread)
        facts.finished, facts.is_whole_file = not is_cut, True
    return [NcclTestsRun(source=source, line=line, unread=tuple(unread), _facts=facts) for line, facts, unread in runs]


def _first_problem(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.".removeprefix(": ")


# rccl-tests' CSV has the fields of its JSON, so it is read through that.


_HEADER = re.compile(r"([,;\t])[ \"]{0,9}inplace[ \"]{0,9}(?:\1|$)", re.IGNORECASE)
_JSON_NAMES = {
    "collective": "name",
    "inplace": "inPlace",
    "algbw": "algBw",
    "busbw": "busBw",
    "gpusperrank": "gpusPerRank",
}


class RcclCsvScanner(Scanner):
    cues = ("inplace",)
    familiar = r"inplace|0\"?[,; ]+\"?0+[.,]0+"

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.names: list[str] = []
        self.delimiter = ","
        self.halves: list[Document] = []

    @property
    def reach(self) -> int:
        return 10**9 if self.names else 0

    def feed(self, number: int, line: str) -> None:
        if (header := _HEADER.search(line)) and "busbw" in line.lower():
            self.finish()
            self.delimiter = header[1]
            self.names = [_JSON_NAMES.get(name.lower(), name.lower()) for name in self._cells(line)]
        elif self.names and self.delimiter in line and (cells := self._cells(line)):
            # Some builds write a column of nodes that the header lacks, so cells are matched from the right.
            fields = dict(zip(reversed(self.names), reversed(cells), strict=False))
            if len(cells) > len(self.names):
                fields["name"] = cells[1]
            if self.delimiter == ";":
                fields = {name: cell.replace(",", ".") for name, cell in fields.items()}
            self.halves.append(Document(fields, number, 0, 0))
        elif line.strip(f" {self.delimiter}"):
            self.finish()

    def finish(self) -> list[Record]:
        if self.halves:
            self.records += read_rccl_tests(self.halves, self.source)
        self.names, self.halves = [], []
        return self.records

    def _cells(self, line: str) -> list[str]:
        cells = next(csv.reader([line[:2000].rstrip(f" {self.delimiter}")], delimiter=self.delimiter), [])
        return [cell.strip().strip('"') for cell in cells]
