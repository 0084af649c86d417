"""A table of collectives, as the cases that the model takes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from coursekit import specs
from coursekit.collectives.nccl import columns
from coursekit.collectives.nccl.layout import Layout, lay_out, spread
from coursekit.collectives.nccl.model import checked_size, modelled_name, predict_times
from coursekit.collectives.nccl.prediction import predict
from coursekit.errors import InputError
from coursekit.quantities import Floats
from coursekit.spreadsheets import Row, Table
from coursekit.units import parse_size

VOCABULARY = columns.Vocabulary(
    names={
        "collective": "",
        "size_bytes": "bytes",
        "size": "message_size",
        "concurrent": "",
        "algorithm": "algo nccl_algo",
        "protocol": "proto nccl_proto",
    },
    settings=r"nccl|n?channels|groups?|algorithms?|protocols?|tp|pp|dp|ep|cp",
)


@dataclass(frozen=True, kw_only=True)
class Case:
    collective: str
    size: float
    system: specs.System
    nodes: int
    gpus_per_node: int
    concurrent: bool = False
    algorithm: str | None = None
    protocol: str | None = None


def read_cases(table: Table) -> list[Case]:
    """A case for each row, or an error that names the first bad one."""
    jobs: dict[tuple[str, ...], tuple[specs.System, int, int]] = {}
    cases = []
    for row in VOCABULARY.rows(table):
        try:
            if (key := tuple(row.cells.get(column, "") for column in columns.HARDWARE)) not in jobs:
                jobs[key] = _job(row)
            system, nodes, gpus = jobs[key]
            case = Case(
                collective=modelled_name(row.text("collective")),
                size=_size(row),
                system=system,
                nodes=nodes,
                gpus_per_node=gpus,
                concurrent=columns.flag(row, "concurrent", False),
                algorithm=_forced(row, "algorithm"),
                protocol=_forced(row, "protocol"),
            )
            if case.algorithm or case.protocol:
                predict(**vars(case))  # one that cannot run the job is refused here, where its line is known
            cases.append(case)
        except InputError as error:
            raise row.located(error) from None
    return cases


def predict_cases(cases: Sequence[Case]) -> Floats:
    times = np.empty(len(cases))
    for rows, first, sizes, nodes, gpus in _alike(cases):
        times[rows] = predict_times(
            first.collective, sizes, first.system, nodes=nodes, gpus_per_node=gpus, concurrent=first.concurrent
        )
    for index, case in enumerate(cases):
        if case.algorithm or case.protocol:
            times[index] = predict(**vars(case)).time
    return times


def joint_layout(cases: Sequence[Case]) -> Layout:
    """One layout of arrays for cases on different systems."""
    arrays = {item.name: np.empty(len(cases), bool if item.name in Layout.FLAGS else float) for item in fields(Layout)}
    for rows, first, _, nodes, gpus in _alike(cases):
        for name, value in vars(lay_out(first.system, nodes, gpus, first.concurrent)).items():
            arrays[name][rows] = value
    return Layout(**arrays)


def size_in(row: Row, column: str) -> float:
    """Bytes, or a size with its unit."""
    return columns.with_unit(row, column, parse_size) if row.text(column)[-1].isalpha() else row.whole(column)


def _alike(cases: Sequence[Case]) -> Iterator[tuple[NDArray[np.intp], Case, Floats, Floats, Floats]]:
    groups = defaultdict(list)
    for index, case in enumerate(cases):
        groups[case.collective, id(case.system), case.concurrent].append(index)
    for rows in groups.values():
        sizes, nodes, gpus = np.array([(cases[i].size, cases[i].nodes, cases[i].gpus_per_node) for i in rows]).T
        yield np.array(rows), cases[rows[0]], sizes, nodes, gpus


def _job(row: Row) -> tuple[specs.System, int, int]:
    system = specs.system(row.text("system"))
    if (gpus := row.whole("gpus", None)) is None:
        row.text("nodes")  # one of the two is required
    nodes, used = spread(system, gpus, row.whole("nodes", None), row.whole("gpus_per_node", None))
    system = columns.with_hardware_of(row, system, nodes, used)
    lay_out(system, nodes, used)
    return system, nodes, used


def _size(row: Row) -> float:
    given = [column for column in ("size_bytes", "size") if row.text(column, "")]
    sizes = [size_in(row, column) for column in given or ["size" if "size" in row.cells else "size_bytes"]]
    if abs(sizes[0] - sizes[-1]) > 0.1 * abs(sizes[0]):  # one may be the other, rounded for reading
        raise InputError("size and size_bytes differ. Keep one.")
    return float(checked_size(sizes[0]))


def _forced(row: Row, column: str) -> str | None:
    return None if (name := row.text(column, "auto")).lower() in ("auto", "default") else name
