"""Run the labs' solutions. As scripts they need no Jupyter, so this module imports only the standard library."""

import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from coursekit.errors import InputError
from coursekit.publishing.environment import child_environment
from coursekit.publishing.layout import SOLUTIONS

_SCRIPT_DEADLINE = 1800


def write_scripts(root: Path, folder: Path) -> list[Path]:
    """Write each solution notebook's code into `folder` as a plain script."""
    notebooks = _solutions(root)
    folder.mkdir(parents=True, exist_ok=True)
    return [_write_script(notebook, folder) for notebook in notebooks]


def run_solutions(root: Path, *, as_scripts: bool = False) -> bool:
    """Run every solution with strict checks, and say whether all passed."""
    as_scripts = as_scripts or not (find_spec("nbclient") and find_spec("ipykernel"))
    results = []
    for notebook in _solutions(root):
        name, started = f"{SOLUTIONS}/{notebook.name}", time.monotonic()
        print(f"Running {name} as a {'script' if as_scripts else 'notebook'}", file=sys.stderr, flush=True)
        results.append(_run_script(notebook) if as_scripts else _run_notebook(notebook))
        print(f"{'passed' if results[-1] else 'FAILED'}  {name}  {time.monotonic() - started:.0f} s", flush=True)
    return all(results)


def _solutions(root: Path) -> list[Path]:
    notebooks = sorted((root / SOLUTIONS).glob("*.ipynb"))
    if not notebooks:
        raise InputError(f"there are no notebooks in {root / SOLUTIONS}. Run this in the course's folder.")
    return notebooks


def _write_script(notebook: Path, folder: Path) -> Path:
    try:
        cells = json.loads(notebook.read_text(encoding="utf-8-sig"))["cells"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{notebook} is not a notebook. Restore it from git, or generate it again.") from None
    parts = [f'"""The code of {SOLUTIONS}/{notebook.name}."""', "display = print  # a notebook has this built in"]
    for cell in cells:
        tags, code = cell["metadata"].get("tags", []), "".join(cell["source"])
        if cell["cell_type"] != "code":
            continue
        if "raises-exception" in tags:
            code = f"try:\n    exec({code!r})\nexcept Exception as expected:\n    print(expected)"
        parts.append(f"# %%\n{code}")
    script = folder / f"{notebook.stem}.py"
    script.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return script


def _run_script(notebook: Path) -> bool:
    environment = child_environment(strict=True) | {"MPLBACKEND": "Agg"}
    with tempfile.TemporaryDirectory() as folder:
        quiet_show = "ignore:FigureCanvasAgg is non-interactive"
        command = [sys.executable, "-W", quiet_show, str(_write_script(notebook, Path(folder)))]
        try:
            return subprocess.run(command, cwd=folder, env=environment, timeout=_SCRIPT_DEADLINE).returncode == 0
        except subprocess.TimeoutExpired:
            print(f"It ran for more than {_SCRIPT_DEADLINE} s.", file=sys.stderr)
            return False


def _run_notebook(path: Path) -> bool:
    import nbformat

    from coursekit.publishing.execution import CellFailure, execute

    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell["outputs"] = []
    try:
        execute(notebook, strict=True)
    except CellFailure as failure:
        print(failure.traceback or failure, file=sys.stderr)
        return False
    finally:
        # What the lab printed is the record of which backend ran, and how fast.
        print("".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs), end="")
    return True
