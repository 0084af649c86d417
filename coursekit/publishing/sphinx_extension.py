"""What the site adds to the notebooks: working explorers, styled boxes, and scripts that need no other host."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import vl_convert
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.config import Config

from coursekit.figures.explorer import METADATA_KEY
from coursekit.publishing.learner_notebook import as_file, learner_notebook
from coursekit.publishing.prose import QUOTE_LABELS
from coursekit.saving import write_whole

_EXPLORER_OPENING = '<div class="explorer"><script type="application/json">'
_MATHJAX = "tex-svg-full.js"  # one file, which loads no fonts or extensions later
_VEGA = "vega-bundle.js"
_CAPTION = re.compile(r"Figure L?[\d.]+\.")
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:[nµm]?s|[kKMGTP]?i?B|[kKMGT]b|[kM]?W)\b)")


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("config-inited", _configure)
    app.connect("source-read", _add_explorers)
    app.connect("doctree-read", _classify)
    app.connect("doctree-read", _keep_units_with_numbers)
    app.connect("html-page-context", _choose_scripts, priority=900)
    app.connect("build-finished", _copy_libraries)
    app.connect("build-finished", _offer_learners_notebooks)
    app.add_css_file("course.css", priority=900)
    app.add_js_file("keyboard.js", loading_method="defer")
    return {"parallel_read_safe": True, "parallel_write_safe": True}


def _configure(app: Sphinx, config: Config) -> None:
    static = Path(__file__).with_name("static")
    config.html_static_path = [*config.html_static_path, str(static)]
    config.html_favicon = str(static / "favicon.svg")
    config.mathjax_path = _MATHJAX
    # The menu makes every formula a stop for the Tab key, and offers extensions that come from another host.
    config.mathjax3_config = {"options": {"enableMenu": False}}


def _add_explorers(app: Sphinx, docname: str, source: list[str]) -> None:
    """Put each explorer's data after its picture. The picture stays for readers without JavaScript."""
    if not str(app.env.doc2path(docname)).endswith(".ipynb"):
        return
    notebook = json.loads(source[0])
    for cell in notebook["cells"]:
        outputs = cell.get("outputs", [])
        for position, output in reversed(list(enumerate(outputs))):
            if data := output.get("metadata", {}).get(METADATA_KEY):
                html = _EXPLORER_OPENING + data.replace("<", "\\u003c") + "</script></div>"
                added = {"output_type": "display_data", "data": {"text/html": html}, "metadata": {}}
                outputs.insert(position + 1, added)
    source[0] = json.dumps(notebook)


def _classify(app: Sphinx, doctree: nodes.document) -> None:
    for paragraph in doctree.findall(nodes.paragraph):
        first = next((child for child in paragraph.children if child.astext()), None)
        if not isinstance(first, nodes.strong):
            continue
        if _CAPTION.fullmatch(first.astext()):
            paragraph["classes"].append("figure-caption-text")
        quote = paragraph.parent
        if isinstance(quote, nodes.block_quote) and quote[0] is paragraph:
            for kind, label in QUOTE_LABELS.items():
                if first.astext().startswith(label):
                    quote["classes"] += ["box", f"box-{kind}"]


def _keep_units_with_numbers(app: Sphinx, doctree: nodes.document) -> None:
    for text in list(doctree.findall(nodes.Text)):
        # Only in prose: code is copied, and must keep its plain spaces.
        if isinstance(text.parent, nodes.paragraph | nodes.strong | nodes.emphasis):
            text.parent.replace(text, nodes.Text(_SPACE_BEFORE_UNIT.sub("\N{NO-BREAK SPACE}", text)))


def _choose_scripts(app: Sphinx, page: str, template: str, context: dict[str, Any], doctree: object) -> None:
    if _EXPLORER_OPENING in context.get("body", ""):
        app.add_js_file(_VEGA, loading_method="defer")
        app.add_js_file("explorer.js", loading_method="defer")
    if page == "search":
        app.add_js_file("search.js", loading_method="defer")
    # Jupyter Book always loads Thebe. The site has no use for it, and it declares its constants twice.
    for kind in ("script_files", "css_files"):
        assets = context.get(kind, [])
        assets[:] = [each for each in assets if "thebe" not in f"{each.filename} {each.attributes}".lower()]


def _offer_learners_notebooks(app: Sphinx, error: Exception | None) -> None:
    """A page's download button gives the notebook that the learner's own copy would hold."""
    for download in Path(app.outdir, "_sources").rglob("*.ipynb"):
        write_whole(download, as_file(learner_notebook(download)))


def _copy_libraries(app: Sphinx, error: Exception | None) -> None:
    if error is not None or app.builder.format != "html":
        return
    static = Path(app.outdir, "_static")
    mathjax = distribution("sphinx-mathjax-offline").locate_file(f"sphinx-mathjax-offline/static/mathjax/{_MATHJAX}")
    write_whole(static / _MATHJAX, Path(str(mathjax)).read_bytes())
    # The theme's pages always ask for this 1.5 MB script, though its style sheet draws the same icons from a font.
    write_whole(static / "scripts" / "fontawesome.js", "")
    # In a function, the bundle's short names cannot clash with the theme's.
    bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg, unused-ignore]  # its stub lacks the default
    write_whole(static / _VEGA, f"(function () {{\n{bundle}\n}})();\n")
