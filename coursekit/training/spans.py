"""A modelled step as a record of what each stream did, and when (chapter 11)."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from coursekit.provenance import Origin
from coursekit.timeline import Bar, Lanes, Overlap, busy
from coursekit.units import format_time

COMPUTE = "compute"


class StreamSpan(NamedTuple):
    """One stretch of work on one stream of one pipeline stage."""

    stage: int
    stream: str  # "compute", or the axis that communicates: "tp", "cp", "ep", "pp" or "dp"
    kind: str  # "forward", "backward" or "optimiser"; or what is sent
    start: float
    end: float
    micro_batch: int | None = None
    layer: int | None = None
    chunk: int | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class StepTimeline:
    """One optimiser step, on one GPU of each pipeline stage. `figures.draw` makes a Gantt chart of it.

    The totals are in seconds, and are those of the busiest stage.
    """

    spans: tuple[StreamSpan, ...]
    time: float
    compute: float  # as it would be with nothing running beside it
    title: str = ""
    origin: Origin = Origin.MODEL
    busiest_stage: int = 0

    @property
    def stages(self) -> int:
        """How many pipeline stages there are."""
        return 1 + max(span.stage for span in self.spans)

    @property
    def communication(self) -> float:
        """Time on the communication streams, hidden or not."""
        mine = (span for span in self.spans if span.stage == self.busiest_stage)
        return sum(span.end - span.start for span in mine if span.stream != COMPUTE)

    @property
    def exposed(self) -> float:
        """What the step takes beyond its compute: waits for communication, contention, and any pipeline bubble."""
        return max(self.time - self.compute, 0.0)

    @property
    def lanes(self) -> Lanes:
        """A lane for each stream, or in a pipeline for each stage."""
        if self.stages > 1:
            return Lanes(bars=self._by_stage(), time=self.time, origin=str(self.origin), title=self.title)
        bars = self._by_stream()
        sending = [bar for name, lane in bars.items() if name != "Compute" for bar in lane]
        exposed = Overlap(compute=busy(bars["Compute"]), communication=busy(sending)).exposed
        return Lanes(bars=bars, time=self.time, origin=str(self.origin), title=self.title, exposed=exposed)

    def _by_stream(self) -> dict[str, list[Bar]]:
        """Bars are marked with their layer, whose two halves join if nothing parts them."""
        lanes: defaultdict[str, list[Bar]] = defaultdict(list, Compute=[])
        for span in self.spans:
            lane = lanes["Compute" if span.stream == COMPUTE else span.stream.upper()]
            label = "" if span.layer is None or span.kind in ("all_reduce", "activations") else str(span.layer)
            bar = Bar(span.kind if span.stream in (COMPUTE, "dp") else span.stream, span.start, span.end, label)
            continues = lane and (lane[-1].kind, lane[-1].end, lane[-1].label) == (bar.kind, bar.start, label)
            if span.stream == COMPUTE and label and continues:
                bar = bar._replace(start=lane.pop().start)
            lane.append(bar)
        if list(lanes) == ["Compute", "DP"]:
            lanes["Collectives"] = lanes.pop("DP")
        return dict(lanes)

    def _by_stage(self) -> dict[str, list[Bar]]:
        """A bar for each pass, marked with its micro-batch, and the stage's traffic in a strip below."""
        passes: dict[tuple[int, str, int | None, int | None], Bar] = {}
        lanes: list[list[Bar]] = [[] for _ in range(self.stages)]
        for span in self.spans:
            if span.stream == COMPUTE:
                key = span.stage, span.kind, span.micro_batch, span.chunk
                label = "" if span.micro_batch is None else str(span.micro_batch + 1)
                passes[key] = Bar(span.kind, passes.get(key, span).start, span.end, label)
            elif span.stream in ("dp", "pp"):
                kind = span.kind if span.stream == "dp" else "pp"
                lanes[span.stage].append(Bar(kind, span.start, span.end, minor=True))
        for (stage, *_), bar in passes.items():
            lanes[stage].append(bar)
        return {f"Stage {stage}": lane for stage, lane in enumerate(lanes)}

    def __repr__(self) -> str:
        return (
            f"{format_time(self.time)} a step: {format_time(self.compute)} of compute and {format_time(self.exposed)} "
            f"exposed, with {format_time(self.communication)} of communication ({self.origin})"
        )
