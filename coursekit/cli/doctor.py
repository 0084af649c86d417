"""`coursekit doctor`: what this machine can run, and what to fix."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from coursekit.runtime.doctor import DoctorFinding

_COLOURS = {"ok": "green", "note": "blue", "warning": "yellow", "problem": "red"}
_LEVEL_WIDTH, _TOPIC_WIDTH = 9, 15


def doctor(
    deep: Annotated[
        bool, typer.Option("--deep", help="Also try every collective, and recovery from every kind of failure.")
    ] = False,
) -> None:
    """Say what this machine can run, and what to fix.

    It exits 1 if something stops the labs from running.
    """
    from coursekit.runtime.doctor import examine

    levels = show_findings(examine(thorough=deep))
    if problems := levels["problem"]:
        typer.echo(f"\n{problems} problem{'s' if problems > 1 else ''} to fix before the labs will run.")
        raise typer.Exit(1)
    typer.echo("\nThe labs can run here" + (", but see the warnings above." if levels["warning"] else "."))


def show_findings(findings: "Iterable[DoctorFinding]") -> Counter[str]:
    """Print each as it arrives, and count them by level."""
    levels: Counter[str] = Counter()
    for finding in findings:
        levels[finding.level] += 1
        _show(finding)
    return levels


def _show(finding: "DoctorFinding") -> None:
    margin = _LEVEL_WIDTH + _TOPIC_WIDTH
    width = max(40, shutil.get_terminal_size((120, 24)).columns - margin)
    paragraphs = [*finding.text.splitlines(), *([f"Fix: {finding.fix}"] if finding.fix else [])]
    lines = [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
    ]
    level = typer.style(finding.level.ljust(_LEVEL_WIDTH), fg=_COLOURS[finding.level])
    typer.echo(level + finding.topic.ljust(_TOPIC_WIDTH) + ("\n" + " " * margin).join(lines))
