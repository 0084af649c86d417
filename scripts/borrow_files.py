"""Give this environment the commands and the Jupyter files of the packages that it borrows. Its own Python runs this.

A .pth file lends only modules. Commands, and JupyterLab's extensions and their settings, are sought under sys.prefix.
"""

import json
import os
import re
import shlex
import shutil
import sys
from importlib.metadata import distributions
from pathlib import Path

VENV = Path(sys.prefix)
RECORD = VENV / "borrowed.json"
# Not kernels, which would start the other interpreter, and not its owner's settings, such as an address to listen on.
JUPYTER_FOLDERS = (
    "etc/jupyter/*.d",
    "etc/jupyter/nbconfig/*.d",
    "share/jupyter/lab/schemas",
    "share/jupyter/lab/static",
    "share/jupyter/lab/themes",
    "share/jupyter/labextensions",
    "share/jupyter/nbconvert",
    "share/jupyter/nbextensions",
)
# Both a shell script and Python, as pip writes them, since a #! line cannot hold a space.
COMMAND = """\
#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from importlib.metadata import EntryPoint

if __name__ == "__main__":
    sys.exit(EntryPoint("", {function!r}, "").load()())
"""


def borrowed_folders() -> list[Path]:
    folders = (Path(entry) for entry in sys.path if entry.endswith(("site-packages", "dist-packages")))
    return [folder for folder in folders if len(folder.parents) > 2 and not folder.is_relative_to(VENV)]


def copy_jupyter_files(prefixes: list[Path]) -> None:
    """Copies, since Jupyter serves no link that leads out of its folder. A file that is not our copy is left alone."""
    lent = {
        str(path.relative_to(prefix)): path
        for prefix in reversed(prefixes)  # so that the first wins, as it does for modules
        for pattern in JUPYTER_FOLDERS
        for path in prefix.glob(f"{pattern}/**/*")
        if path.is_file()
    }
    stamps = {name: stamp(path) for name, path in lent.items()}
    for name, copied in (json.loads(RECORD.read_bytes()) if RECORD.exists() else {}).items():
        if copied != stamps.get(name) and copied == stamp(VENV / name):  # the lender has upgraded or removed it
            (VENV / name).unlink()
    partial = VENV / "borrowed.partial"
    for name, path in lent.items():
        if not (VENV / name).exists():
            (VENV / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, partial).replace(VENV / name)
    partial.write_text(json.dumps(stamps))
    partial.replace(RECORD)


def stamp(path: Path) -> list[int] | None:
    return [int(path.stat().st_mtime), path.stat().st_size] if path.exists() else None


def add_commands(folder: Path) -> None:
    for package in distributions(path=[str(folder)]):
        for entry in package.entry_points.select(group="console_scripts"):
            if not os.path.lexists(command := VENV / "bin" / entry.name):
                command.write_text(COMMAND.format(python=shlex.quote(sys.executable), function=entry.value))
                command.chmod(0o755)
        # Programs that are not Python, such as ruff.
        for name in re.findall(r"^(?:\.\./)+bin/[^/,]+(?=,)", package.read_text("RECORD") or "", re.MULTILINE):
            if (folder / name).exists() and not os.path.lexists(command := VENV / "bin" / Path(name).name):
                command.symlink_to((folder / name).resolve())


def main() -> None:
    folders = borrowed_folders()
    copy_jupyter_files([folder.parents[2] for folder in folders])  # PREFIX/lib/python3.11/site-packages; ~/.local too
    for folder in folders:
        add_commands(folder)


if __name__ == "__main__":
    main()
