"""An {eval} in the prose: the Python that computes it, how it is set in maths, and how nbval gets to check it.

That Python runs as cells while a notebook is generated, and is then moved into the notebook's metadata, where no reader
meets it. `nbval_plugin` puts the cells back for nbval, which compares their outputs like any others.
"""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from coursekit.publishing.files import SourceError

_CONVERSIONS = {"r": "repr", "s": "str", "a": "ascii"}
_QUANTITY = re.compile(r"([-+]?[\d,]*\.?\d+)(?:e([-+]?\d+))?(%?)(?: (.+))?")

_KEY = "prose_cells"
_OPEN, _CLOSE = "<!-- ", " -->"


@dataclass(frozen=True)
class Field:
    line: int
    code: str  # an expression that gives the text


def read_field(text: str, line: int) -> Field:
    """Split `expression!conversion:spec` as an f-string does: at the first colon that follows a whole expression."""
    text = text.replace("\n", " ")
    for end in [*(colon.start() for colon in re.finditer(":", text)), len(text)]:
        expression, spec = text[:end].strip(), text[end + 1 :]
        if conversion := re.fullmatch(r"(.+)!([rsa])", expression):
            expression = f"{_CONVERSIONS[conversion[2]]}({conversion[1]})"
        try:
            tree = ast.parse(expression, mode="eval")
        except (SyntaxError, ValueError):
            continue
        if isinstance(tree.body, ast.Tuple):
            expression = ast.unparse(tree)
        quoted = ("f" if "{" in spec else "") + json.dumps(spec, ensure_ascii=False)
        return Field(line, f"format({expression}, {quoted})" if spec else f"format({expression})")
    raise SourceError(line, f"{{eval}}`{text}` is not a Python expression with an optional :format.")


def as_tex(value: str) -> str:
    """In maths a comma gains a space, % starts a comment and a unit turns italic. Anything else is taken as TeX."""
    quantity = _QUANTITY.fullmatch(value)
    if quantity is None:
        return value
    digits, exponent, percent, unit = quantity.groups()
    power = rf" \times 10^{{{int(exponent)}}}" if exponent else ""
    return digits.replace(",", "{,}") + power + (percent and r"\%") + (rf"\ \text{{{unit}}}" if unit else "")


def record_numbers(*texts: str) -> None:
    """Keep `texts` in this cell's output. No front end shows an HTML comment, so labs that call this stay tidy."""
    from IPython.display import display

    listed = json.dumps(texts, ensure_ascii=False).replace(">", "\\u003e")
    display({"text/html": _OPEN + listed + _CLOSE}, raw=True)


def recorded_numbers(comment: str) -> list[str]:
    return list(json.loads(comment.removeprefix(_OPEN).removesuffix(_CLOSE)))


def move_to_metadata(notebook: Any, hidden: Sequence[bool]) -> None:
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
    """The notebook's cells, with those that were moved to its metadata back in their places."""
    cells = list(notebook["cells"])
    for each in reversed(notebook["metadata"].get("coursekit", {}).get(_KEY, [])):
        cells.insert(each["position"], each["cell"])
    return cells
