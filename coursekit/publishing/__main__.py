"""The author's commands. Each imports its tools when it runs, since a GPU node may have none but Python."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from coursekit.errors import InputError
from coursekit.publishing.layout import SITE
from coursekit.publishing.pdf import PDF
from coursekit.publishing.slides import DECK


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    root = Path.cwd()
    try:
        if not (root / "book").is_dir() and not (root / "labs").is_dir():
            raise InputError(f"{root} has no book/ or labs/. Run this in the course's folder.")
        return int(options.run(root, options))
    except (InputError, OSError) as error:
        print(error, file=sys.stderr)
    except ModuleNotFoundError as error:
        print(f"This needs {error.name}. In the course's folder, run: pip install '.[book]'", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m coursekit.publishing", description="Build and serve the course.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    notebooks = commands.add_parser("notebooks", help="generate the notebooks that are out of date")
    notebooks.add_argument("names", nargs="*", metavar="NAME", help="generate these, by number, name or path")
    notebooks.add_argument("--all", action="store_true", help="generate those that look current too")
    notebooks.set_defaults(run=_notebooks)

    scripts = commands.add_parser("scripts", help="write the labs' solutions as plain scripts")
    scripts.add_argument("folder", type=Path, metavar="FOLDER")
    scripts.set_defaults(run=_scripts)

    solutions = commands.add_parser("run-solutions", help="run the labs' solutions with strict checks")
    solutions.add_argument("--scripts", action="store_true", help="run them as scripts even if Jupyter is installed")
    solutions.set_defaults(run=_run_solutions)

    gpu_test = commands.add_parser("gpu-test", help="run the doctor, the runtime's tests and the labs, and report")
    gpu_test.set_defaults(run=_gpu_test)

    commands.add_parser("site", help=f"build the site in {SITE}; any warning fails").set_defaults(run=_site)

    pdf = commands.add_parser("pdf", help=f"print the chapters, labs and appendix as {PDF}")
    pdf.add_argument("--site", type=Path, metavar="FOLDER", help="print from this built site, and build none")
    pdf.set_defaults(run=_pdf)

    slides = commands.add_parser("slides", help=f"build only the workshop's slides, as {DECK}")
    slides.set_defaults(run=_slides)

    serve = commands.add_parser("serve", help="serve the site, and JupyterLab on your own copy of the course")
    serve.add_argument("--no-browser", action="store_true", help="only print the addresses")
    serve.set_defaults(run=_serve)
    return parser


def _notebooks(root: Path, options: argparse.Namespace) -> int:
    from coursekit.publishing.notebooks import generate, named, orphans, staleness

    failed = set()
    for target in named(root, options.names):
        if target.source in failed:
            continue
        try:
            reason = staleness(root, target)
            if reason or options.all or options.names:
                print(f"Generating {target.notebook}" + (f", which {reason}" if reason else ""), file=sys.stderr)
                generate(root, target)
        except InputError as error:
            print(error, file=sys.stderr)
            failed.add(target.source)
    for orphan in orphans(root):
        print(f"{orphan} has no source. Delete it, or restore its source.", file=sys.stderr)
    return 2 if failed else 0


def _scripts(root: Path, options: argparse.Namespace) -> int:
    from coursekit.publishing.solutions import write_scripts

    print(*write_scripts(root, options.folder), sep="\n")
    return 0


def _run_solutions(root: Path, options: argparse.Namespace) -> int:
    from coursekit.publishing.solutions import run_solutions

    return int(any(run.failure for run in run_solutions(root, as_scripts=options.scripts)))


def _gpu_test(root: Path, options: argparse.Namespace) -> int:
    from coursekit.publishing.node_report import check_node

    return 0 if check_node(root) else 1


def _site(root: Path, options: argparse.Namespace) -> int:
    from coursekit.publishing.site import build_site

    if not build_site(root, root / SITE):
        return 1
    print(f"The site is in {root / SITE}", file=sys.stderr)
    return 0


def _pdf(root: Path, options: argparse.Namespace) -> int:
    from coursekit.publishing.pdf.chromium import find_chromium
    from coursekit.publishing.pdf.printing import print_book
    from coursekit.publishing.site import build_site

    chromium = find_chromium()
    with tempfile.TemporaryDirectory() as scratch:
        site = options.site or Path(scratch, "html")
        if not options.site and not build_site(root, site, slides=False):
            return 1
        print(f"{print_book(root, site, root / PDF, chromium)} pages are in {PDF}", file=sys.stderr)
    return 0


def _slides(root: Path, options: argparse.Namespace) -> int:
    from coursekit.publishing.slides.deck import build_deck

    print(f"{build_deck(root, root / DECK)} slides are in {DECK}", file=sys.stderr)
    return 0


def _serve(root: Path, options: argparse.Namespace) -> int:
    from coursekit.publishing.serving import serve

    return serve(root, open_browser=not options.no_browser)


if __name__ == "__main__":
    sys.exit(main())
