"""A finding. A rule supplies what it saw; what that means and what to do about it stand in advice.toml."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal, NamedTuple

from coursekit import toml
from coursekit.readers import Record

Severity = Literal["fault", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("fault", "warning", "note")
CHAPTERS = {
    2: "Latency and bandwidth",
    3: "Collectives and the ring",
    4: "Scale-up",
    5: "Scale-out",
    9: "Trees, hierarchies and switches that add",
    11: "Overlap",
    13: "Testing and debugging a fabric",
}
MOST_EVIDENCE = 8


class Evidence(NamedTuple):
    source: str
    line: int | None
    text: str

    @property
    def place(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A `fault` is broken, or fails a check that was asked for. A `warning` may be by design. A `note` informs."""

    severity: Severity
    rule: str
    title: str
    evidence: tuple[Evidence, ...]
    meaning: str
    causes: tuple[str, ...]  # likeliest first
    command: str  # the next one to run; may be empty
    chapter: int
    ranks: tuple[int, ...] = ()  # those at fault, where the files show it

    @property
    def reading(self) -> str:
        return f"Chapter {self.chapter}, {CHAPTERS[self.chapter]}"

    @property
    def advice(self) -> str:
        """All but the evidence, as one paragraph."""
        causes = " ".join(f"({number}) {cause}" for number, cause in enumerate(self.causes, 1))
        parts = [self.meaning, causes and f"Likely causes: {causes}", self.command and f"Next: `{self.command}`."]
        return " ".join([*filter(None, parts), f"See {self.reading}."])

    def to_dict(self) -> dict[str, Any]:
        """The finding as `coursekit diagnose --json` prints it."""
        return vars(self) | {
            "evidence": [each._asdict() for each in self.evidence],
            "ranks": list(self.ranks),
            "causes": list(self.causes),
            "chapter_title": CHAPTERS[self.chapter],
            "advice": self.advice,
        }


def finding(severity: Severity, rule: str, title: str, evidence: Iterable[Evidence], **names: object) -> Finding:
    """`names` fill the blanks in the rule's command. They come from a log, so they are quoted for the shell."""
    advice = all_advice()[rule]
    return Finding(
        severity=severity,
        rule=rule,
        title=title,
        evidence=shortened(evidence),
        meaning=advice["meaning"],
        causes=tuple(advice.get("causes", ())),
        command=advice.get("command", "").format_map({key: _as_argument(value) for key, value in names.items()}),
        chapter=advice["chapter"],
    )


def cite(record: Record, *lines: tuple[int, str]) -> list[Evidence]:
    return [Evidence(record.source, line, text) for line, text in lines]


def shortened(evidence: Iterable[Evidence]) -> tuple[Evidence, ...]:
    kept = list(dict.fromkeys(evidence))
    if len(kept) > MOST_EVIDENCE:
        kept[MOST_EVIDENCE - 1 :] = [Evidence("and others", None, f"{len(kept) - MOST_EVIDENCE + 1:,} more like these")]
    return tuple(kept)


def listed(names: Iterable[str], most: int = 4) -> str:
    """Such as `a, b and 3 more`."""
    words = list(dict.fromkeys(names))
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


@cache
def all_advice() -> Mapping[str, Mapping[str, Any]]:
    return toml.loads((files("coursekit.diagnosis") / "advice.toml").read_text(encoding="utf-8"))


def _as_argument(value: object) -> str:
    # A leading dash would turn a name into an option.
    return shlex.quote(str(value).lstrip("-"))
