"""Create .venv and install the course into it. `make setup` runs this, with nothing but the standard library.

With --borrow, the environment also sees this interpreter's own packages, its torch above all, and changes none of them.
"""

import site
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
OLDEST_PYTHON = (3, 10)


def borrowed_packages() -> str:
    """A .pth file that adds this interpreter's packages after the environment's own."""
    folders = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    # Not while pip builds a package, or a borrowed setuptools, however old, would hide the one that pip fetched.
    line = "import os, site; 'pip-build-env' in os.environ.get('PYTHONPATH', '') or site.addsitedir({!r})\n"
    return "".join(map(line.format, folders))


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"The course needs Python 3.10 or later, not {sys.version.split()[0]}. Try: make PYTHON=python3.12")
    borrow = "--borrow" in sys.argv and Path(sys.prefix) != VENV
    is_new = not (VENV / "bin" / "pip").exists()
    if is_new:
        try:
            venv.create(VENV, with_pip=True, symlinks=True)
        except (subprocess.CalledProcessError, SystemExit):
            sys.exit("Python could not make an environment with pip. On Debian and Ubuntu, install python3-venv.")
    link = next(VENV.glob("lib/python*/site-packages")) / "borrowed.pth"
    if borrow and is_new:
        link.write_text(borrowed_packages())
    elif borrow and not (link.exists() and link.read_text() == borrowed_packages()):
        sys.exit(f".venv was made without {sys.executable}. Delete .venv, and run this again.")

    install(is_borrowing=link.exists())
    # Every time, since the lender's packages may have changed.
    if link.exists() and subprocess.run([PYTHON, ROOT / "scripts" / "borrow_files.py"]).returncode:
        sys.exit("The borrowed commands and Jupyter files could not be added to .venv; the cause is above.")


def install(*, is_borrowing: bool) -> None:
    ready = VENV / "ready"
    inputs = [ROOT / "pyproject.toml", ROOT / "constraints.txt"]
    if ready.exists() and all(path.stat().st_mtime <= ready.stat().st_mtime for path in inputs):
        return
    # The pins would replace a borrowed torch, and the numpy that it was built for.
    pins = [] if is_borrowing else ["--constraint", "constraints.txt"]
    if subprocess.run([PYTHON, "-m", "pip", "install", *pins, "--editable", ".[dev]"], cwd=ROOT).returncode:
        sys.exit("pip could not install the course; its message is above.")
    # pip leaves an editable package uncompiled, and learners on a shared node cannot write beside it.
    subprocess.run([PYTHON, "-m", "compileall", "-q", "coursekit"], cwd=ROOT)
    ready.touch()


if __name__ == "__main__":
    main()
