"""One run of `coursekit bench`. Each row is a call of its own, so an interruption loses only the row under way."""

from collections.abc import Callable
from typing import Any

from coursekit import __version__
from coursekit.collectives import Sweep, sweeps_to_json
from coursekit.provenance import Origin
from coursekit.runtime.benchmark import table
from coursekit.runtime.benchmark.cases import Case, Row, require_room
from coursekit.runtime.benchmark.measuring import measure_row
from coursekit.runtime.benchmark.request import Request
from coursekit.runtime.benchmark.venue import Venue


class Session:
    def __init__(self, request: Request, venue: Venue) -> None:
        self.request = request
        self.venue = venue
        self.rows: list[Row] = []
        sizes = request.sizes(venue.max_size)
        memory = min(member.memory for member in venue.members)
        require_room(sizes[-1], memory=memory, on_gpu=venue.origin in (Origin.NCCL, Origin.NCCL_SHARED_GPU))
        self._cases = {name: request.cases(name, len(venue.members), sizes) for name in request.collectives}
        self.total = sum(map(len, self._cases.values()))

    @property
    def wrong(self) -> int:
        return sum(row.wrong for row in self.rows)

    @property
    def complete(self) -> bool:
        return len(self.rows) == self.total

    def run(
        self, show: Callable[[str], None], starting: Callable[[Case, int, int], None], measured: Callable[[], None]
    ) -> None:
        """`show` gets the table's text. `starting` gets each case, its number and the total, and `measured` follows."""
        request = self.request
        places = 4 if self.venue.origin is Origin.EMULATED else 2  # slowed links would read 0.00 GB/s
        for collective, cases in self._cases.items():
            show(("\n" if self.rows else "") + table.header(collective, request, self.venue))
            for case in cases:
                starting(case, len(self.rows) + 1, self.total)
                self.rows.append(self.venue.call(measure_row, case, request.warmup, request.repeats, request.checks))
                measured()
                show(table.row_text(self.rows[-1], places))
            show(table.footer(collective, self.rows[-len(cases) :]))

    def sweeps(self) -> list[Sweep]:
        """The out-of-place times: one sweep for each collective, type, reduction and root."""
        series: dict[tuple[str, str], list[Row]] = {}
        for row in self.rows:
            if row.case.size:
                series.setdefault((row.case.collective, _variant(row.case)), []).append(row)
        return [
            Sweep(
                sizes=[row.case.size for row in rows],  # type: ignore[arg-type]
                times=[row.out_of_place.seconds for row in rows],  # type: ignore[arg-type]
                origin=self.venue.origin,
                collective=collective,
                ranks=len(self.venue.members),
                nodes=self.venue.nodes,
                description=variant + self.venue.description,
                complete=self.complete,
                wrong=self.wrong,
            )
            for (collective, variant), rows in series.items()
        ]

    def to_json(self) -> str:
        details = {
            "program": f"coursekit {__version__} bench",
            "complete": self.complete,
            "fallback": self.venue.fallback,
            "warmup_iterations": self.request.warmup,
            "iterations": self.request.repeats,
            "wrong": self.wrong,
            "rows": [_stored(row) for row in self.rows],
        }
        return sweeps_to_json(self.sweeps(), details=details)


def _variant(case: Case) -> str:
    """What sets a case apart from the usual one, for a legend."""
    parts = {case.data_type: "float", case.reduction: "sum", f"root {case.root}": "root 0"}
    return "".join(f"{part}, " for part, usual in parts.items() if part != usual)


def _stored(row: Row) -> dict[str, Any]:
    case = row.case
    return {
        "collective": case.collective,
        "size_bytes": case.size,
        "count": case.count,
        "type": case.data_type,
        "redop": table.printed_reduction(case),
        "root": table.printed_root(case),
        "out_of_place": {"time_s": row.out_of_place.seconds, "wrong": row.out_of_place.wrong},
        "in_place": {"time_s": row.in_place.seconds, "wrong": row.in_place.wrong},
    }
