"""`coursekit specs`: the spec tables, and a user's own cluster file."""

import json
import shutil
import textwrap
from typing import Annotated

import typer

from coursekit.textfiles import show


def specs(
    name: Annotated[
        str | None,
        typer.Argument(help="A table, system, accelerator or LLM, or a cluster file. Leave it out for a list."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in bytes, seconds and bytes/s one way.")] = False,
) -> None:
    """Show hardware figures with their sources, or check a cluster file."""
    from coursekit.specs import lookup

    width = max(shutil.get_terminal_size().columns, 60)
    if name is None:
        index = lookup.index()
        text = json.dumps(index, indent=2) if as_json else _listing(index, width)
    else:
        table, stored = lookup.look_up(name)
        text = json.dumps(stored, indent=2) if as_json else table.to_text(width=width)
    show(text)


def _listing(index: dict[str, dict[str, str]], width: int) -> str:
    lines = ["Tables", *(f"  {name:<18}{title}" for name, title in index["tables"].items())]
    for kind, heading in [("systems", "Systems"), ("accelerators", "Accelerators"), ("llms", "Language models")]:
        ids = textwrap.wrap("  ".join(index[kind]), width - 2, break_on_hyphens=False)
        lines += ["", heading, *(f"  {line}" for line in ids)]
    return "\n".join([*lines, "", "Show one with `coursekit specs NAME`. NAME can also be your own cluster file."])
