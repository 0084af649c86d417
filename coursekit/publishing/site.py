"""Build the site."""

import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import yaml
from sphinx_external_toc.parsing import MalformedError, parse_toc_yaml

from coursekit.errors import InputError
from coursekit.publishing.environment import child_environment
from coursekit.publishing.replacing import renew
from coursekit.publishing.repository import read_repository
from coursekit.publishing.slides import DECK, SOURCES

_RUN_JUPYTER_BOOK = "from jupyter_book.cli.main import main; main()"


def build_site(root: Path, destination: Path, *, slides: bool = True) -> bool:
    """Build from nothing, so that no old page or forgotten warning survives. A failure leaves the old site alone."""
    if not (root / "_config.yml").exists():
        raise InputError(f"{root} has no _config.yml. Run this in the course's folder.")
    files = {name: [root / f"{name}{suffix}" for suffix in (".md", ".ipynb")] for name in listed_pages(root)}
    if missing := [name for name, paths in files.items() if not any(map(Path.exists, paths))]:
        raise InputError(f"_toc.yml lists pages that do not exist: {', '.join(missing)}.")
    read_repository(root)  # a bad address is refused now, and not as a traceback from Sphinx
    print("Building the site", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--warningiserror", "--nitpick", "--keep-going", "--quiet", "--path-output", scratch]
        build = subprocess.run(
            [sys.executable, "-c", _RUN_JUPYTER_BOOK, "build", str(root), *options],
            env=child_environment(strict=False),
            capture_output=True,
            text=True,
        )
        if build.returncode != 0:
            # Jupyter Book follows Sphinx's warnings with a traceback that only says that there were some.
            warnings = [line for line in build.stderr.splitlines() if re.search(r"WARNING|ERROR|CRITICAL", line)]
            print("\n".join(warnings) or build.stdout + build.stderr, file=sys.stderr)
            return False
        built = Path(scratch, "_build", "html")
        if slides and (root / SOURCES).is_dir():
            from coursekit.publishing.slides.deck import build_deck

            build_deck(root, built / DECK.name)
        made = (path for path in sorted(built.rglob("*")) if path.is_file())
        renew(
            destination,
            ((path.relative_to(built).as_posix(), path.read_bytes()) for path in made),
            record=destination.with_name(f".{destination.name}.json"),
            aside=destination.with_name("replaced") / destination.name,
            tell=partial(print, file=sys.stderr),
        )
    return True


def listed_pages(root: Path) -> list[str]:
    """The pages of the table of contents, without their suffixes."""
    try:
        return [re.sub(r"\.(md|ipynb)$", "", name) for name in parse_toc_yaml(root / "_toc.yml")]
    except (MalformedError, yaml.YAMLError) as error:
        raise InputError(f"_toc.yml: {error}") from None
