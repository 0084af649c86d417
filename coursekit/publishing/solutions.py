"""Run the labs' solutions. As scripts they need no Jupyter, so this module imports only the standard library."""

import json
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from coursekit.errors import InputError
from coursekit.publishing.environment import child_environment
from coursekit.publishing.layout import SOLUTIONS
from coursekit.publishing.replacing import renew
from coursekit.saving import write_whole

_SCRIPT_DEADLINE = 1800
HEADLINE_TAG = "headline"
# Printed round the cells whose output goes into a report, since a script's output has no cells.
_MARK = "\x1e"


@dataclass(frozen=True)
class LabRun:
    """One solution's run. `failure` is what it raised, and is empty if it passed."""

    name: str
    seconds: float
    printed: str
    failure: str = ""

    @property
    def machine(self) -> str:
        """What `runtime.machine()` was in the lab's own process."""
        return self._marked("machine")

    @property
    def headline(self) -> str:
        return self._marked(HEADLINE_TAG)

    def _marked(self, label: str) -> str:
        return self.printed.partition(f"{_MARK}{label}\n")[2].partition(_MARK)[0].strip()


def write_scripts(root: Path, folder: Path) -> list[Path]:
    """Write each solution notebook's code into `folder` as a plain script."""
    scripts = {f"{path.stem}.py": _script(path, _read(path)) for path in _solutions(root)}
    record, aside = folder / ".written.json", folder / "replaced"
    renew(folder, scripts.items(), record=record, aside=aside, tell=partial(print, file=sys.stderr))
    return [folder / name for name in scripts]


def run_solutions(root: Path, *, as_scripts: bool = False) -> list[LabRun]:
    """Run every solution with strict checks, showing what each printed."""
    as_scripts = as_scripts or not (find_spec("nbclient") and find_spec("ipykernel"))
    runs = []
    for path in _solutions(root):
        name, started = f"{SOLUTIONS}/{path.name}", time.monotonic()
        print(f"Running {name} as a {'script' if as_scripts else 'notebook'}", file=sys.stderr, flush=True)
        notebook = _with_marks(_read(path))
        printed, failure = _run_script(path, notebook) if as_scripts else _run_notebook(notebook)
        runs.append(LabRun(path.stem, time.monotonic() - started, printed, failure))
        print(re.sub(f"{_MARK}.*\n", "", printed), end="")
        print(f"{'FAILED' if failure else 'passed'}  {name}  {runs[-1].seconds:.0f} s", flush=True)
    return runs


def _solutions(root: Path) -> list[Path]:
    notebooks = sorted((root / SOLUTIONS).glob("*.ipynb"))
    if not notebooks:
        raise InputError(f"there are no notebooks in {root / SOLUTIONS}. Run this in the course's folder.")
    return notebooks


def _read(path: Path) -> dict[str, Any]:
    """The notebook with only its code, each cell's as one string."""
    try:
        notebook: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        code = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
        return notebook | {"cells": [cell | {"source": "".join(cell["source"]), "outputs": []} for cell in code]}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not a notebook. Restore it from git, or generate it again.") from None


def _with_marks(notebook: dict[str, Any]) -> dict[str, Any]:
    def marked(label: str, code: str) -> str:
        return f"print({_MARK + label!r})\n{code}\nprint({_MARK!r})"

    for cell in notebook["cells"]:
        if HEADLINE_TAG in cell["metadata"].get("tags", []):
            cell["source"] = marked(HEADLINE_TAG, cell["source"])
        elif "machine = runtime.machine()" in cell["source"]:
            cell["source"] += "\n" + marked("machine", "print(machine)")
    return notebook


def _script(path: Path, notebook: dict[str, Any]) -> str:
    parts = [f'"""The code of {SOLUTIONS}/{path.name}."""', "display = print  # a notebook has this built in"]
    for cell in notebook["cells"]:
        code = cell["source"]
        if "raises-exception" in cell["metadata"].get("tags", []):
            code = f"try:\n    exec({code!r})\nexcept Exception as expected:\n    print(expected)"
        parts.append(f"# %%\n{code}")
    return "\n\n".join(parts) + "\n"


def _run_script(path: Path, notebook: dict[str, Any]) -> tuple[str, str]:
    environment = child_environment(strict=True) | {"MPLBACKEND": "Agg", "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryDirectory() as folder:
        quiet_show = "ignore:FigureCanvasAgg is non-interactive"
        write_whole(script := Path(folder, f"{path.stem}.py"), _script(path, notebook))
        command = [sys.executable, "-u", "-W", quiet_show, str(script)]
        try:
            done = subprocess.run(command, cwd=folder, env=environment, timeout=_SCRIPT_DEADLINE, capture_output=True)
        except subprocess.TimeoutExpired as late:
            return (late.stdout or b"").decode(errors="replace"), f"it ran for more than {_SCRIPT_DEADLINE} s"
    printed, complaints = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    print(complaints, end="", file=sys.stderr)
    # A traceback's frames are indented, and its exception is not.
    raised = re.search(r"^\w.*", complaints.rpartition("Traceback (most recent call last):")[2], re.M | re.S)
    return printed, (raised[0] if raised else f"it exited with status {done.returncode}") if done.returncode else ""


def _run_notebook(content: dict[str, Any]) -> tuple[str, str]:
    import nbformat

    from coursekit.publishing.execution import CellFailure, execute

    notebook, failure = nbformat.from_dict(content), ""
    try:
        execute(notebook, strict=True)
    except CellFailure as error:
        print(error.traceback or error, file=sys.stderr)
        failure = str(error)
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs), failure
