"""One student's notebook, reduced to what grading reads. Nothing else in the file is kept or trusted."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from coursekit.classroom.assignment import Cell
from coursekit.errors import InputError
from coursekit.exercises.verdicts import printed_verdicts
from coursekit.publishing.cells import plain_id
from coursekit.textfiles import decoded, tidy

MOST_CELLS = 2_000
MOST_CHARACTERS = 1_000_000  # in all of the cells' sources


@dataclass(frozen=True)
class Submission:
    cells: list[Cell]
    seeds: list[str]  # those that it carries, which say whose copy it was
    lab: int | None

    @property
    def digest(self) -> str:
        """The same for two files that differ only in their outputs."""
        return hashlib.sha256(json.dumps([cell["source"] for cell in self.cells]).encode()).hexdigest()[:16]


def parse_submission(content: bytes) -> Submission:
    """Raises InputError with the cause, for the caller to put a file's name to."""
    text = "".join(decoded([content], limit=len(content) * 4 + 1))
    if not text.lstrip().startswith("{"):
        raise InputError("it is not a notebook")
    try:
        notebook = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"the notebook is damaged or cut short at line {error.lineno}") from None
    except (ValueError, RecursionError):
        raise InputError("the notebook is nested too deeply, or holds an enormous number") from None
    if not isinstance(notebook.get("cells"), list):
        raise InputError("it is JSON, but has no cells")
    if len(notebook["cells"]) > MOST_CELLS:
        raise InputError(f"it has more than the limit of {MOST_CELLS:,} cells")
    cells = [_cell(cell, number) for number, cell in enumerate(notebook["cells"], 1)]
    if sum(len(cell["source"]) for cell in cells) > MOST_CHARACTERS:
        raise InputError(f"its cells hold more than the limit of {MOST_CHARACTERS:,} characters")
    code = "\n".join(cell["source"] for cell in cells if cell["cell_type"] == "code")
    seeds = [_within(notebook, "metadata", "coursekit", "seed"), *re.findall(r"seed *= *[\"'](\w+)[\"']", code)]
    lab = re.search(r"^ *lab *= *exercises\.lab\(\s*(?:number *= *)?(\d{1,3})\b", code, re.MULTILINE)
    return Submission(cells, [seed for seed in seeds if isinstance(seed, str)], int(lab[1]) if lab else None)


def _cell(cell: Any, number: int) -> Cell:
    source = _within(cell, "source")
    lines = [source] if isinstance(source, str) else source
    if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
        raise InputError(f"the notebook is damaged: cell {number} has no text")
    names = [_within(cell, "metadata", "nbgrader", "grade_id"), cell.get("id")]
    name = next((each for each in names if isinstance(each, str) and re.match("(exercise|check|written)-", each)), "")
    count, text = cell.get("execution_count"), "".join(lines).encode("utf-8", "replace").decode()
    return {
        "cell_type": "code" if cell.get("cell_type") == "code" else "markdown",
        "source": tidy(text),
        # True also of the course's text in an earlier edition, which today's lab no longer has.
        "is_as_published": cell.get("id") == plain_id(text),
        "metadata": {"nbgrader": {"grade_id": name}},
        "execution_count": count if isinstance(count, int) else None,
        "verdicts": _verdicts(cell, name, text),
    }


def _verdicts(cell: dict[str, Any], name: str, source: str) -> dict[str, bool]:
    """Whether each exercise passed, by the cell's saved output. Anyone can edit that, so it earns nothing."""
    outputs = cell["outputs"] if isinstance(cell.get("outputs"), list) else []
    texts = [text for each in outputs if isinstance(text := _within(each, "text"), str | list)]
    printed = printed_verdicts("\n".join("".join(map(str, text)) for text in texts))
    # An instructor's own check prints no verdict, and passes unless it raises.
    if name.startswith("check-") and cell.get("execution_count") and re.search(r"^ *assert\b", source, re.MULTILINE):
        has_raised = any(_within(each, "output_type") == "error" for each in outputs)
        return {name.removeprefix("check-").replace("_", "."): not has_raised} | printed
    return printed


def _within(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
