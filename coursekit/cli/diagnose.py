"""`coursekit diagnose`: what is wrong with a cluster, going by what its tools print."""

import json
import shutil
import sys
from typing import Annotated

import typer

from coursekit.textfiles import display_name, show

_COLOURS = {"fault": "red", "warning": "yellow", "note": "blue"}


def diagnose(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Files or folders; - is standard input. With none, --this-node."),
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="ID", help="A system such as h100-sxm, or a cluster file. Default: inferred.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(metavar="N", help="Nodes in the runs that do not say.")] = None,
    this_node: Annotated[
        bool, typer.Option("--this-node", help="Also ask the nvidia-smi, ibstat and ibv_devinfo installed here.")
    ] = False,
    baseline: Annotated[str | None, typer.Option(metavar="FILE", help="Compare with this saved baseline.")] = None,
    save_baseline: Annotated[
        str | None, typer.Option(metavar="FILE", help="Add these measurements to a baseline, if there is no fault.")
    ] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Also write a report with plots.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of findings as JSON.")] = False,
) -> None:
    """Say what is wrong with a cluster, from its tools' output.

    It exits 1 if any finding is a fault.
    """
    from coursekit import diagnosis
    from coursekit.diagnosis.findings import as_text

    result = diagnosis.diagnose(*files or [], system=system, baseline=baseline, this_node=this_node, nodes=nodes)
    if save_baseline is not None and result.faults:
        print(f"Nothing was saved in {display_name(save_baseline)}, because there is a fault.", file=sys.stderr)
    elif save_baseline is not None:
        result.save_baseline(save_baseline)
        print(f"Saved the baseline in {display_name(save_baseline)}. It keeps any better figures.", file=sys.stderr)
    if html is not None:
        from coursekit.figures.report import save_report

        save_report(result, html)
        print(f"Wrote the report to {display_name(html)}.", file=sys.stderr)
    if as_json:
        print(json.dumps([finding.to_dict() for finding in result], indent=2))
    else:
        width = min(shutil.get_terminal_size((120, 24)).columns, 120)
        show(as_text(result._overview, result.findings, width=width, paint=_paint))
    if result.faults:
        raise typer.Exit(1)


def _paint(severity: str, label: str) -> str:
    return typer.style(label, fg=_COLOURS[severity], bold=True) if sys.stdout.isatty() else label
