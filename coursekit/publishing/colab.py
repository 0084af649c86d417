"""A Sphinx extension that gives each lab a Colab button, and the site a copy of the lab that installs the course.

Colab opens a notebook from a repository but not from a site, so the workflow pushes the copies to a branch.
"""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from docutils import nodes
from nbformat.v4 import new_code_cell
from sphinx.application import Sphinx

from coursekit.publishing.learner_notebook import as_file, learner_notebook
from coursekit.publishing.repository import Repository, read_repository
from coursekit.saving import write_whole

BRANCH = FOLDER = "colab"
_LAB = re.compile(r"labs/[^/]+")
_LINK_TO_A_PAGE = re.compile(r"(?<=\]\()([\w./-]+)\.(?:ipynb|md)(?=[#)])")


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("doctree-resolved", _offer_colab)
    return {"parallel_read_safe": True, "parallel_write_safe": True}


def _offer_colab(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    if app.builder.format != "html" or not _LAB.fullmatch(docname):
        return
    repository, lab = read_repository(Path(app.srcdir)), Path(app.env.doc2path(docname))
    if repository is None or lab.suffix != ".ipynb":
        return
    write_whole(Path(app.outdir, FOLDER, lab.name), as_file(_colab_copy(lab, repository)))

    address = f"https://colab.research.google.com/github/{repository.owner}/{repository.name}/blob/{BRANCH}/{lab.name}"
    # Words, since Colab's badge is a picture on another host.
    button = nodes.paragraph("", "", nodes.reference("", "Open in Colab", refuri=address), classes=["colab-button"])
    title = doctree.next_node(nodes.title)
    title.parent.insert(title.parent.index(title) + 1, button)


def _colab_copy(lab: Path, repository: Repository) -> dict[str, Any]:
    notebook, folder = learner_notebook(lab), f"{repository.site}labs/"
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            cell["source"] = _LINK_TO_A_PAGE.sub(lambda link: urljoin(folder, f"{link[1]}.html"), cell["source"])
    # Not the `labs` extra: Colab brings its own kernel and widgets, and breaks when pip replaces them.
    install = f'%pip install --quiet "coursekit[ranks] @ git+{repository.address}"'
    source = f"# Run this first. It installs the course on Colab's machine.\n{install}"
    notebook["cells"].insert(0, new_code_cell(source, id="install"))
    return notebook
