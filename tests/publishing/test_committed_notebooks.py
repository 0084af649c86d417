import re
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest

from coursekit.publishing.files import targets
from coursekit.publishing.notebooks import orphans, staleness

EVERY = targets(Path(__file__).parents[2])


def test_every_notebook_matches_its_source(project):
    assert {target.kind for target in EVERY} >= {"chapter", "learner", "solution"}
    stale = [f"{target.notebook} {reason}" for target in EVERY if (reason := staleness(project, target))]
    assert not stale, "Run `python -m coursekit.publishing notebooks`."
    assert not orphans(project)


@pytest.mark.slow
def test_nbgrader_accepts_every_lab(project):
    from nbgrader.nbgraderformat import MetadataValidator

    labs = [nbformat.read(project / target.notebook, 4) for target in EVERY if target.is_lab]
    assert labs
    for lab in labs:
        assert any("nbgrader" in cell.metadata for cell in lab.cells)
        MetadataValidator().validate_nb(lab)


def test_a_learners_caption_says_so_when_its_figure_waits_for_an_exercise(project):
    notebooks = [nbformat.read(project / target.notebook, 4) for target in EVERY if target.is_lab]
    captions = [
        (any("image/png" in output.get("data", {}) for output in cell.outputs), "once the exercises" in caption.source)
        for notebook in notebooks
        for cell, caption in pairwise(notebook.cells)
        if caption.source.startswith("**Figure L")
    ]
    assert set(captions) == {(True, False), (False, True)}


def test_no_notebook_shows_scaffolding(project):
    shown = [
        f"{target.notebook}: {cell.source[:60]}"
        for target in EVERY
        for cell in nbformat.read(project / target.notebook, 4).cells
        if "record_numbers(" in cell.source or "remove-cell" in cell.metadata.get("tags", [])
    ]
    assert shown == [], "A remove-cell stays in its notebook if later code uses one of its names."


def test_code_that_the_site_shows_fits_its_column(project):
    folded = {"hide-input", "hide-cell", "remove-input", "remove-cell"}
    too_long = [
        f"{target.source}: {line}"
        for target in EVERY
        if target.kind != "solution"
        for cell in nbformat.read(project / target.notebook, 4).cells
        if cell.cell_type == "code" and folded.isdisjoint(cell.metadata.get("tags", []))
        for line in cell.source.splitlines()
        if len(line) > 92
    ]
    assert too_long == []


def test_chapters_and_labs_import_only_public_names(project):
    listed = re.findall(r'api\("(.+)"\)', (project / "book/source/reference.md").read_text(encoding="utf-8"))
    public = {f"coursekit.{layer}": import_module(f"coursekit.{layer}").__all__ for layer in listed}
    public |= {"coursekit": listed, "coursekit.errors": ["InputError"]}
    sources = {(project / target.source).read_text(encoding="utf-8") for target in EVERY if target.kind != "appendix"}
    imports = re.findall(r"^from (coursekit\S*) import ([\w, ]+)$", "\n".join(sources), re.MULTILINE)
    used = {(module, name.split()[0]) for module, names in imports for name in names.split(",")}
    assert used and not {(module, name) for module, name in used if name not in public.get(module, ())}
