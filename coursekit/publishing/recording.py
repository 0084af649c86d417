"""The code behind the numbers in a notebook's prose.

It runs as cells while the notebook is generated, and is then moved into the notebook's metadata, where no reader meets
it. `nbval_plugin` puts the cells back for nbval, which compares their outputs like any others.
"""

import json
from collections.abc import Sequence
from typing import Any

_KEY = "prose_cells"
_OPEN, _CLOSE = "<!-- ", " -->"


def record_numbers(*texts: str) -> None:
    """Keep `texts` in this cell's output. No front end shows an HTML comment, so labs that call this stay tidy."""
    from IPython.display import display

    listed = json.dumps(texts, ensure_ascii=False).replace(">", "\\u003e")
    display({"text/html": _OPEN + listed + _CLOSE}, raw=True)


def recorded_numbers(comment: str) -> list[str]:
    return list(json.loads(comment.removeprefix(_OPEN).removesuffix(_CLOSE)))


def put_away(notebook: Any, hidden: Sequence[bool]) -> None:
    """Move the hidden cells of a notebook that has run into its metadata, and number the rest as if they ran alone."""
    shown: list[Any] = []
    away, count = [], 0
    for cell, is_hidden in zip(notebook.cells, hidden, strict=True):
        if is_hidden:
            away.append({"position": len(shown), "cell": cell})
            continue
        shown.append(cell)
        if cell.get("execution_count"):
            count += 1
            for part in (cell, *cell.outputs):
                if "execution_count" in part:
                    part.execution_count = count
    notebook.cells = shown
    notebook.metadata.coursekit[_KEY] = away


def with_prose_cells(notebook: Any) -> list[Any]:
    """The notebook's cells, with those that were put away back in their places."""
    cells = list(notebook["cells"])
    for each in reversed(notebook["metadata"].get("coursekit", {}).get(_KEY, [])):
        cells.insert(each["position"], each["cell"])
    return cells
