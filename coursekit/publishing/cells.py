"""From a source's blocks to a notebook's cells."""

import ast
import hashlib
import re
import symtable
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from coursekit.errors import unknown_name
from coursekit.publishing.fields import Field
from coursekit.publishing.grading import check_exercises, code_lines, grading_metadata
from coursekit.publishing.layout import SourceError, Target
from coursekit.publishing.prose import Renderer
from coursekit.publishing.solutions import HEADLINE_TAG
from coursekit.publishing.source import Block, Box, Code, Text

KERNEL_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python", "file_extension": ".py", "pygments_lexer": "ipython3"},
}
MEASURED_TAG = "measured"
WAITING_FIGURE = " *The cell above draws this figure once the exercises that it uses are solved.*"
_COLLAPSING_TAGS = ("hide-input", "hide-cell", "remove-input", "remove-cell")
_OUTPUT_TAGS = ("hide-output", "remove-output", "scroll-output")
_TAGS = (*_COLLAPSING_TAGS, *_OUTPUT_TAGS, "raises-exception", MEASURED_TAG, HEADLINE_TAG)


@dataclass(frozen=True)
class Cell:
    kind: Literal["markdown", "code"]
    source: str
    metadata: dict[str, Any] = field(default_factory=dict)
    lines: Sequence[int] = ()  # for code: each line's number in the source file
    alt: str = ""
    captioned: bool = False
    records: bool = False  # the numbers of the prose above it
    hidden: bool = False  # it serves only the prose, so no reader gets it


def lay_out(blocks: Sequence[Block], target: Target, value: Callable[[Field], str]) -> list[Cell]:
    """The cells of one notebook. `value` gives the text of each {eval}, in the order that the cells record them."""
    check_exercises(blocks, is_lab=target.is_lab)
    writer = _Writer(target, value)
    for block in blocks:
        if isinstance(block, Code):
            writer.code(block)
        elif isinstance(block, Box) and block.kind == "written":
            writer.written(block)
        else:
            writer.prose(block)
    writer.end_stretch()
    if not writer.cells or writer.cells[0].kind != "markdown" or not writer.cells[0].source.startswith("# "):
        raise SourceError(blocks[0].line if blocks else 1, "a source starts with its title, as in `# Title`.")
    cells = writer.cells
    for index in reversed(range(len(cells))):
        if "remove-cell" in cells[index].metadata.get("tags", []):
            later = [cell.source for cell in cells[index + 1 :] if cell.kind == "code" and not cell.hidden]
            cells[index] = replace(cells[index], hidden=not _is_needed(cells[index].source, later))
    return cells


def cell_ids(cells: Sequence[Cell]) -> list[str]:
    """Ids that stay the same when other cells come and go."""
    seen: Counter[str] = Counter()
    ids = []
    for cell in cells:
        name = cell.metadata.get("nbgrader", {}).get("grade_id") or plain_id(cell.source)
        seen[name] += 1
        ids.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return ids


def plain_id(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:8]


class _Writer:
    def __init__(self, target: Target, value: Callable[[Field], str]) -> None:
        self.cells: list[Cell] = []
        self._target, self._value = target, value
        self._renderer = Renderer(self._record, "../" if target.kind == "solution" else "")
        self._prose: list[Block] = []
        self._fields: list[Field] = []
        self._figures = 0

    def prose(self, block: Text | Box) -> None:
        if isinstance(block, Text) and block.starts_cell:
            self._end_prose()
        self._prose.append(block)

    def written(self, box: Box) -> None:
        self._end_prose()
        if self._target.kind == "solution":
            text = f"**Model answer to {box.title.text}.**\n\n{self._renderer.blocks(box.body)}"
        else:
            text = f"**Your answer to {box.title.text}.** *In the notebook, double-click here and write it.*"
        self.cells.append(Cell("markdown", text, grading_metadata(box)))

    def code(self, block: Code) -> None:
        self.end_stretch()
        lines = code_lines(block, stubbed=self._target.kind == "learner")
        metadata = _tag_metadata(_tags(block)) | grading_metadata(block)
        caption = self._renderer.text(block.options["caption"]) if "caption" in block.options else ""
        alt = self._renderer.text(block.options["alt"]) if "alt" in block.options else ""
        source, numbers = "\n".join(line for _, line in lines), [number for number, _ in lines]
        self.cells.append(Cell("code", source, metadata, numbers, alt, captioned=bool(caption)))
        if caption:
            self._figures += 1
            self.cells.append(Cell("markdown", f"**Figure {self._target.figure_prefix}{self._figures}.** {caption}"))

    def end_stretch(self) -> None:
        """One hidden cell serves all the prose between two code cells, since no variable changes on the way."""
        self._end_prose()
        if not self._fields:
            return
        opening = ["from coursekit.publishing import record_numbers", "record_numbers("]
        source = "\n".join([*opening, *(f"    {each.code}," for each in self._fields), ")"])
        lines = [self._fields[0].line] * len(opening) + [each.line for each in self._fields]
        self.cells.append(Cell("code", source, lines=lines, records=True, hidden=True))
        self._fields = []

    def _end_prose(self) -> None:
        if text := self._renderer.blocks(self._prose):
            self.cells.append(Cell("markdown", text))
        self._prose = []

    def _record(self, found: Field) -> str:
        self._fields.append(found)
        return self._value(found)


def _is_needed(code: str, later: list[str]) -> bool:
    """Whether later cells may depend on `code`: they use a name that it makes, or it does more than make names."""
    only_names = ast.Assign | ast.FunctionDef | ast.Import | ast.ImportFrom | ast.Assert
    if later and not all(isinstance(statement, only_names) for statement in ast.parse(code).body):
        return True
    symbols = symtable.symtable(code, "cell", "exec").get_symbols()
    made = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return any(made & _globals_used(symtable.symtable(source, "cell", "exec")) for source in later)


def _globals_used(table: symtable.SymbolTable) -> set[str]:
    used = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return used.union(*map(_globals_used, table.get_children()))


def _tags(block: Code) -> list[str]:
    listed = block.options.get("tags", Text(block.line, ""))
    tags = list(dict.fromkeys(re.findall(r"[^\s,\[\]\"']+", listed.text)))
    for tag in tags:
        if tag not in _TAGS:
            raise SourceError(listed.line, str(unknown_name("tag", tag, _TAGS)))
    return [*tags, "nbval-ignore-output"] if MEASURED_TAG in tags else tags


def _tag_metadata(tags: list[str]) -> dict[str, Any]:
    metadata: dict[str, Any] = {"tags": tags} if tags else {}
    if any(tag in _COLLAPSING_TAGS for tag in tags):
        metadata |= {"jupyter": {"source_hidden": True}, "cellView": "form"}  # for JupyterLab, and for Colab
    return metadata
