"""A notebook as a learner gets it, whether from their own copy, the site, Colab or an instructor.

The committed notebook has outputs, for the site and for nbval. In a lab they would give the answers away.
"""

import json
import re
from pathlib import Path
from typing import Any

from coursekit.errors import InputError
from coursekit.publishing.cells import KERNEL_METADATA, WAITING_FIGURE
from coursekit.publishing.grading import STUB
from coursekit.textfiles import display_name

_FOR_THE_WEB = re.compile(r"\s*If\s+you\s+are\s+reading\s+this\s+on\s+the\s+web,.*?\.(?=\s|\Z)", re.DOTALL)


def learner_notebook(path: Path) -> dict[str, Any]:
    """Each cell's source is one string. A chapter keeps its outputs, since it is read without being run."""
    try:
        notebook: dict[str, Any] = json.loads(path.read_bytes())
        notebook["metadata"].pop("coursekit", None)
        for cell in notebook["cells"]:
            cell["source"] = "".join(cell["source"])
            if path.parent.name == "labs":
                _clear(cell)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(
            f"{display_name(path)} is damaged. Restore it from git, or install the course again."
        ) from None
    return notebook


def as_file(notebook: dict[str, Any]) -> bytes:
    """As Jupyter would write it."""
    cells = [cell | {"source": "".join(cell["source"]).splitlines(keepends=True)} for cell in notebook["cells"]]
    return (json.dumps(notebook | {"cells": cells}, indent=1, sort_keys=True, ensure_ascii=False) + "\n").encode()


def before_opening(content: bytes) -> bytes:
    """A notebook's file without what JupyterLab writes of its kernel, which it does even if nothing is typed or run."""
    try:
        notebook = json.loads(content)
        notebook["metadata"] |= KERNEL_METADATA
        return as_file(notebook)
    except (ValueError, KeyError, TypeError, RecursionError):
        return content


def has_all_of(theirs: Path, newest: Path) -> bool:
    """Whether a notebook that a learner has worked in holds the same text and code as the course's, besides theirs."""
    try:
        held = {cell["id"]: cell["source"] for cell in learner_notebook(theirs)["cells"]}
        return all(cell["id"] in held and _holds(held[cell["id"]], cell) for cell in learner_notebook(newest)["cells"])
    except (InputError, KeyError, TypeError):
        return False


def _holds(source: str, cell: dict[str, Any]) -> bool:
    is_graded = "nbgrader" in cell["metadata"]
    if is_graded == (cell["cell_type"] == "markdown"):
        # A written answer is all theirs. Plain code has the digest of its first text for an id, whatever they typed.
        return True
    return all(line in source for line in map(str.strip, cell["source"].splitlines()) if line not in STUB)


def _clear(cell: dict[str, Any]) -> None:
    cell["metadata"].pop("mystnb", None)  # alt text, which says what a picture showed
    if cell["cell_type"] == "code":
        cell.update(outputs=[], execution_count=None)
    else:
        cell["source"] = _FOR_THE_WEB.sub("", cell["source"].removesuffix(WAITING_FIGURE)).strip("\n")
