"""Generate the committed notebooks from their sources, and tell when one is out of date.

Outputs are made fit to commit: small, the same on every run, and silent about the machine.
"""

import base64
import io
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import nbformat
from PIL import Image

from coursekit.errors import InputError, unknown_name
from coursekit.figures.explorer import METADATA_KEY, WIDGET_MIME_TYPE
from coursekit.publishing.cells import MEASURED_TAG, DraftCell, cell_ids, lay_out
from coursekit.publishing.computed_numbers import move_to_metadata, recorded_numbers, with_prose_cells
from coursekit.publishing.execution import CellFailure, execute
from coursekit.publishing.files import NOTEBOOK_FOLDERS, SourceError, Target, digest, in_source, set_aside, targets
from coursekit.publishing.ipynb import KERNEL_METADATA, WAITING_FIGURE
from coursekit.publishing.source import Block, parse
from coursekit.saving import write_whole

_FORMAT_VERSION = 2
_REPLACED = "_build/replaced"
_MISSING, _OLDER = "is missing", "is older than its source"

_OVERWRITTEN = re.compile(r"^.*\r(?=[^\n])", re.MULTILINE)


def generate_stale(root: Path, names: Sequence[str], *, even_current: bool) -> bool:
    """Whether all went well. A mistake in one source does not stop the others."""
    failed = set()
    for target in named(root, names):
        try:
            if target.source not in failed and ((reason := staleness(root, target)) or even_current or names):
                print(f"Generating {target.notebook}" + (f", which {reason}" if reason else ""), file=sys.stderr)
                generate(root, target)
        except InputError as error:
            print(error, file=sys.stderr)
            failed.add(target.source)
    for orphan in orphans(root):
        print(f"{orphan} has no source. Delete it, or restore its source.", file=sys.stderr)
    return not failed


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
    if seal.get("cells_sha256") != digest(with_prose_cells(notebook)):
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
    with in_source(target.source):
        notebook = _finished(root, target, blocks, draft)
    # The draft's digest, unlike the file's, also changes when this generator would lay the cells out differently.
    notebook.metadata["coursekit"] = {
        "version": _FORMAT_VERSION,
        "generated_from": str(target.source),
        "draft_sha256": _draft_digest(draft),
    }
    move_to_metadata(notebook, [cell.hidden for cell in draft])
    notebook.metadata.coursekit["cells_sha256"] = digest(with_prose_cells(notebook))
    nbformat.validate(notebook)
    if staleness(root, target) not in (None, _MISSING, _OLDER):
        copy = set_aside(root / target.notebook, root / _REPLACED / target.notebook.parent)
        print(f"{target.notebook} had been changed. That version is now {copy.relative_to(root)}.", file=sys.stderr)
    write_whole(root / target.notebook, nbformat.writes(notebook) + "\n")


def _read(root: Path, target: Target) -> tuple[list[Block], list[DraftCell]]:
    """The source's blocks, and a draft of its cells in which every {eval} is still to be filled in."""
    try:
        with in_source(target.source):
            blocks = parse((root / target.source).read_bytes())
            return blocks, lay_out(blocks, target, lambda field: "0")
    except OSError as error:
        raise InputError(f"{target.source}: {error.strerror}.") from None


def _finished(root: Path, target: Target, blocks: list[Block], draft: list[DraftCell]) -> Any:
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
        written.outputs = _tidied(written.outputs, cell, root)
        if alt := _alt_text(written.outputs, cell):
            written.metadata["mystnb"] = {"image": {"alt": alt}}
        if cell.captioned and target.kind == "learner":
            waiting = not alt
        elif cell.captioned and not written.outputs:
            raise SourceError(cell.lines[0], "this cell has a :caption: but shows nothing.")
    return notebook


def _draft_digest(draft: list[DraftCell]) -> str:
    return digest([[cell.kind, cell.source, cell.metadata, cell.alt, cell.hidden] for cell in draft])


def _tidied(outputs: list[Any], cell: DraftCell, root: Path) -> list[Any]:
    kept: list[Any] = []
    for output in outputs:
        # A kernel cuts a stream wherever its timer happens to fire.
        if output.output_type == "stream" and kept and kept[-1].get("name") == output.name:
            kept[-1].text += output.text
        else:
            kept.append(output)
    for output in kept:
        data = output.get("data", {})
        data.pop(WIDGET_MIME_TYPE, None)
        if "image/png" in data:
            data["image/png"] = _shrunk(data["image/png"])
        if output.output_type == "error":
            output.traceback = [f"{output.ename}: {output.evalue}"]
        if output.output_type == "stream":
            output.text = _without_paths(_OVERWRITTEN.sub("", output.text), cell, root)
        for kind in [kind for kind in data if kind.startswith("text/")]:
            data[kind] = _without_paths(data[kind], cell, root)
    return kept


def _alt_text(outputs: list[Any], cell: DraftCell) -> str:
    """What the site says of this cell's pictures, or nothing if it has none."""
    pictures = [output for output in outputs if any(kind.startswith("image/") for kind in output.get("data", {}))]
    if not pictures:
        return ""
    alt: str = cell.alt or json.loads(pictures[0].metadata.get(METADATA_KEY, "{}")).get("alt", "")
    if not alt:
        raise SourceError(cell.lines[0], "this cell draws a picture, so it needs :alt: with a sentence describing it.")
    return alt


def _shrunk(encoded: str) -> str:
    """A palette takes a third of the room, and saving anew drops matplotlib's version number."""
    with Image.open(io.BytesIO(base64.b64decode(encoded))) as image:
        card = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    saved = io.BytesIO()
    card.quantize(256, Image.Quantize.MEDIANCUT, dither=Image.Dither.NONE).save(saved, "PNG", optimize=True)
    return base64.b64encode(saved.getvalue()).decode()


def _without_paths(text: str, cell: DraftCell, root: Path) -> str:
    folders = {Path(folder).absolute() for folder in (root, sys.prefix, sys.base_prefix, tempfile.gettempdir())}
    folders |= {Path.home(), Path(__file__).parents[2]}
    names = sorted((str(folder) for folder in folders if folder != folder.parent), key=len, reverse=True)
    path = re.compile(rf"(?<![\w/.])(?:{'|'.join(map(re.escape, names))})(?![\w-])")
    found = path.search(text)
    if found and MEASURED_TAG not in cell.metadata.get("tags", []):
        shown = text[found.start() :].partition("\n")[0][:200]
        raise SourceError(cell.lines[0], f"this cell's output names a path on this machine: {shown}")
    return path.sub("…", text)
