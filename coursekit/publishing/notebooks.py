"""Generate the committed notebooks from their sources, and tell when one is out of date."""

import hashlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import nbformat

from coursekit.errors import InputError, unknown_name
from coursekit.publishing.cells import KERNEL_METADATA, WAITING_FIGURE, Cell, cell_ids, lay_out
from coursekit.publishing.execution import CellFailure, execute
from coursekit.publishing.layout import NOTEBOOK_FOLDERS, SourceError, Target, targets
from coursekit.publishing.outputs import alt_text, tidy
from coursekit.publishing.recording import put_away, recorded_numbers, with_prose_cells
from coursekit.publishing.replacing import set_aside
from coursekit.publishing.source import Block, parse
from coursekit.saving import write_whole

_FORMAT_VERSION = 2
_REPLACED = "_build/replaced"
_MISSING, _OLDER = "is missing", "is older than its source"


def named(root: Path, names: Sequence[str]) -> list[Target]:
    """The notebooks that `names` pick, each by its number, its name or a path. No names pick them all."""
    every = targets(root)
    chosen: set[Target] = set()
    for name in names:
        path = (root / name).resolve()
        matches = {
            target
            for target in every
            if name in (target.source.name, target.source.stem, target.source.stem.partition("-")[0])
            or path in ((root / target.source).resolve(), (root / target.notebook).resolve())
        }
        if not matches:
            raise unknown_name("source", name, sorted({target.source.stem for target in every}))
        chosen |= matches
    return [target for target in every if target in chosen or not names]


def staleness(root: Path, target: Target) -> str | None:
    """Why the notebook needs generating, or None if it does not. Nothing is run."""
    _, draft = _read(root, target)
    try:
        notebook = nbformat.reads((root / target.notebook).read_text(encoding="utf-8"), as_version=4)
    except FileNotFoundError:
        return _MISSING
    except (ValueError, AttributeError, nbformat.ValidationError):
        return "is not a notebook"
    seal = notebook.metadata.get("coursekit", {})
    if any(cell.cell_type == "code" and cell.source and cell.execution_count is None for cell in notebook.cells):
        return "has lost its outputs"
    if seal.get("cells_sha256") != _digest(with_prose_cells(notebook)):
        return "was edited by hand"
    if seal.get("draft_sha256") != _draft_digest(draft):
        return _OLDER
    return None


def orphans(root: Path) -> list[PurePosixPath]:
    """Notebooks that no source makes, as after a source is renamed."""
    found = {
        PurePosixPath(folder, path.name) for folder in NOTEBOOK_FOLDERS for path in (root / folder).glob("*.ipynb")
    }
    return sorted(found - {target.notebook for target in targets(root)})


def generate(root: Path, target: Target) -> None:
    """Run the source and write its notebook. After a mistake, the old notebook is still there."""
    blocks, draft = _read(root, target)
    try:
        notebook = _finished(root, target, blocks, draft)
    except SourceError as error:
        raise error.located(target.source) from None
    # The draft's digest, unlike the file's, also changes when this generator would lay the cells out differently.
    notebook.metadata["coursekit"] = {
        "version": _FORMAT_VERSION,
        "generated_from": str(target.source),
        "draft_sha256": _draft_digest(draft),
    }
    put_away(notebook, [cell.hidden for cell in draft])
    notebook.metadata.coursekit["cells_sha256"] = _digest(with_prose_cells(notebook))
    nbformat.validate(notebook)
    if staleness(root, target) not in (None, _MISSING, _OLDER):
        copy = set_aside(root / target.notebook, root / _REPLACED / target.notebook.parent)
        print(f"{target.notebook} had been changed. That version is now {copy.relative_to(root)}.", file=sys.stderr)
    write_whole(root / target.notebook, nbformat.writes(notebook) + "\n")


def _read(root: Path, target: Target) -> tuple[list[Block], list[Cell]]:
    """The source's blocks, and a draft of its cells in which every {eval} is still to be filled in."""
    try:
        blocks = parse((root / target.source).read_bytes())
        return blocks, lay_out(blocks, target, lambda field: "0")
    except SourceError as error:
        raise error.located(target.source) from None
    except OSError as error:
        raise InputError(f"{target.source}: {error.strerror}.") from None


def _finished(root: Path, target: Target, blocks: list[Block], draft: list[Cell]) -> Any:
    new_cell = {"markdown": nbformat.v4.new_markdown_cell, "code": nbformat.v4.new_code_cell}
    notebook = nbformat.v4.new_notebook()
    for cell, name in zip(draft, cell_ids(draft), strict=True):
        notebook.cells.append(new_cell[cell.kind](cell.source, id=name, metadata=nbformat.from_dict(cell.metadata)))
    try:
        execute(notebook, strict=target.kind == "solution")
    except CellFailure as failure:
        lines = draft[failure.index].lines or [1]
        where = " (in the learner copy, where the exercises are unsolved)" if target.kind == "learner" else ""
        raise SourceError(lines[min(failure.line, len(lines)) - 1], f"{failure}{where}") from None
    notebook.metadata = nbformat.from_dict(KERNEL_METADATA)

    recorders = [ran for cell, ran in zip(draft, notebook.cells, strict=True) if cell.records]
    values = (value for cell in recorders for value in recorded_numbers(cell.outputs[-1].data["text/html"]))
    waiting = False
    for cell, written in zip(lay_out(blocks, target, lambda field: next(values)), notebook.cells, strict=True):
        written.source = cell.source + WAITING_FIGURE * waiting
        waiting = False
        if cell.kind == "markdown":
            continue
        written.outputs = tidy(written.outputs, cell, root)
        if alt := alt_text(written.outputs, cell):
            written.metadata["mystnb"] = {"image": {"alt": alt}}
        if cell.captioned and target.kind == "learner":
            waiting = not alt
        elif cell.captioned and not written.outputs:
            raise SourceError(cell.lines[0], "this cell has a :caption: but shows nothing.")
    return notebook


def _draft_digest(draft: list[Cell]) -> str:
    return _digest([[cell.kind, cell.source, cell.metadata, cell.alt, cell.hidden] for cell in draft])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
