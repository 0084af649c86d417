"""A table of collectives: the cases that the model takes, their measured times, and the model's error on them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from coursekit import specs
from coursekit.collectives import columns
from coursekit.collectives.nccl.constants import BANDS, Accuracy, Values, band_of, constants_for, definitions
from coursekit.collectives.nccl.model import checked_size, least_time, modelled_name, predict
from coursekit.errors import InputError, choose
from coursekit.fabric.placement import PLACEMENTS, Placement, on_nodes, spread
from coursekit.quantities import Floats
from coursekit.spreadsheets import Row, Sheet
from coursekit.textfiles import printable
from coursekit.units import MiB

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
BASELINES = {"textbook": "textbook_us", "pytorch": "pytorch_us"}
_MODELS = {
    "textbook": "Textbook",
    "pytorch": "PyTorch",
    "in_sample": "In sample",
    "left_out": "Site left out",
    "model": "Model",
}
_KINDS = {"band": "Job and size", "collective": "From 1 MiB up", "system": "From 1 MiB up"}


@dataclass(frozen=True, kw_only=True)
class Case:
    collective: str
    size: float
    system: specs.System
    nodes: int
    gpus_per_node: int
    concurrent: bool = False
    placement: str = "packed"
    algorithm: str | None = None
    protocol: str | None = None


def read_cases(table: Sheet) -> list[Case]:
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
                placement=choose("placement", row.text("placement", "packed"), PLACEMENTS),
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
    for rows, first, job in placed(cases):
        sizes = np.array([cases[row].size for row in rows])
        times[rows] = least_time(first.collective, sizes, job, constants_for(first.system))
    for index, case in enumerate(cases):
        if case.algorithm or case.protocol:
            times[index] = predict(**vars(case)).time
    return times


def placed(cases: Sequence[Case]) -> Iterator[tuple[list[int], Case, Placement]]:
    """The cases that differ only in their counts: their rows, the first of them, and where they sit."""
    groups = defaultdict(list)
    for index, case in enumerate(cases):
        groups[case.collective, id(case.system), case.concurrent, case.placement].append(index)
    for rows in groups.values():
        first, counts = cases[rows[0]], np.array([(cases[row].nodes, cases[row].gpus_per_node) for row in rows]).T
        yield rows, first, on_nodes(first.system, *counts, concurrent=first.concurrent, placement=first.placement)


def _job(row: Row) -> tuple[specs.System, int, int]:
    system = specs.system(row.text("system"))
    if (gpus := row.whole("gpus", None)) is None:
        row.text("nodes")  # one of the two is required
    nodes, used = spread(system, gpus, row.whole("nodes", None), row.whole("gpus_per_node", None))
    system = columns.with_hardware_of(row, system, nodes, used)
    on_nodes(system, nodes, used)
    return system, nodes, used


def _size(row: Row) -> float:
    given = [column for column in ("size_bytes", "size") if row.text(column, "")]
    sizes = [columns.size_in(row, column) for column in given or ["size" if "size" in row.cells else "size_bytes"]]
    if abs(sizes[0] - sizes[-1]) > 0.1 * abs(sizes[0]):  # one may be the other, rounded for reading
        raise InputError("size and size_bytes differ. Keep one.")
    return float(checked_size(sizes[0]))


def _forced(row: Row, column: str) -> str | None:
    return None if (name := row.text(column, "auto")).lower() in ("auto", "default") else name


@dataclass(frozen=True, kw_only=True, eq=False)
class Measurements:
    """Times are in seconds, and NaN where a row gives none."""

    cases: list[Case]
    times: Floats
    sites: NDArray[np.str_]
    baselines: dict[str, Floats]  # other models' predictions

    @property
    def bands(self) -> NDArray[np.str_]:
        return np.array([band_of(case.nodes, case.size) for case in self.cases])

    @property
    def usable(self) -> NDArray[np.bool_]:
        """The rows that have a time, and more than one rank."""
        return np.asarray(np.isfinite(self.times) & [case.nodes * case.gpus_per_node > 1 for case in self.cases])


def read_measurements(table: Sheet) -> Measurements:
    return Measurements(
        cases=read_cases(table),
        times=columns.measured_column(table, "time_us") / 1e6,
        sites=columns.site_column(table),
        baselines={
            name: np.array([row.number(column, np.nan) for row in table.rows]) / 1e6
            for name, column in BASELINES.items()
            if column in table.columns
        },
    )


def accuracy(data: Measurements, predictions: Mapping[str, Floats]) -> list[Accuracy]:
    """Each model's error in each band, and from 1 MiB up for each collective and system."""
    usable, bands, large = data.usable, data.bands, np.array([case.size >= MiB for case in data.cases])
    groups = {("band", band): bands == band for band in BANDS}
    for kind, names in {
        "collective": np.array([case.collective for case in data.cases]),
        "system": np.array([case.system.id for case in data.cases]),
    }.items():
        groups |= {(kind, str(name)): large & (names == name) for name in np.unique(names)}
    return [
        Accuracy(
            kind=kind,
            group=group,
            rows=int(rows.sum()),
            sites=len(np.unique(data.sites[rows])),
            errors={
                model: columns.error_summary(times[known], data.times[known], data.sites[known])
                for model, times in predictions.items()
                if (known := rows & np.isfinite(times)).any()
            },
        )
        for (kind, group), members in groups.items()
        if (rows := members & usable).any()
    ]


def accuracy_table(groups: Sequence[Accuracy]) -> str:
    """Each cell is the median and the 90th-percentile error, in per cent."""
    models = [model for model in _MODELS if any(model in group.errors for group in groups)]
    rows = [[_KINDS[groups[0].kind], "Rows", "Sites", *(_MODELS[model] for model in models)]]
    for group in groups:
        errors = [" / ".join(f"{100 * share:.0f}" for share in group.errors.get(model, ())) or "-" for model in models]
        rows.append([printable(group.group), f"{group.rows:,}", str(group.sites), *errors])
    return _aligned(rows)


def accuracy_report(groups: Sequence[Accuracy]) -> str:
    parts = [[group for group in groups if (group.kind == "band") == bands] for bands in (True, False)]
    heading = "Error in per cent, as median / 90th percentile. Every site weighs the same."
    return "\n\n".join([heading, *(accuracy_table(part) for part in parts if part)])


def constants_report(values: Values) -> str:
    tables = []
    for scope in dict.fromkeys(item.scope for item in definitions()):
        items = [item for item in definitions() if item.scope == scope]
        rows = [[f"Constant ({scope})", "Unit", *items[0].priors]]
        rows += [[item.name, item.unit, *(f"{value:.3g}" for value in values[item.name].values())] for item in items]
        tables.append(_aligned(rows))
    return "\n\n".join(tables)


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        "| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) + " |"
        for first, *rest in [rows[0], rule, *rows[1:]]
    )
