"""Running the course's code in a child process: a notebook in a kernel, and the labs' solutions with strict checks.

As scripts, the solutions need no Jupyter, so only `execute` imports more than the standard library.
"""

import os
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

import coursekit
from coursekit.errors import InputError
from coursekit.publishing.files import SOLUTIONS, renew
from coursekit.publishing.ipynb import Notebook, read_notebook
from coursekit.saving import write_whole

STRICT_CHECKS = "COURSEKIT_STRICT_CHECKS"

_CELL_DEADLINE = 900
_KERNEL_DEADLINE = 120
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")

_SCRIPT_DEADLINE = 1800
HEADLINE_TAG = "headline"
# Printed round the cells whose output goes into a report, since a script's output has no cells.
_MARK = "\x1e"


def child_environment(*, strict: bool) -> dict[str, str]:
    """The caller's environment, able to import this copy of coursekit from any folder."""
    environment = {name: value for name, value in os.environ.items() if name not in (STRICT_CHECKS, "MPLBACKEND")}
    paths = [Path(path).absolute() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    checkout = Path(coursekit.__file__).absolute().parents[1]
    if (checkout / "pyproject.toml").exists():
        paths.insert(0, checkout)
    if paths:
        environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    return environment | ({STRICT_CHECKS: "1"} if strict else {})


class CellFailure(Exception):
    """Cell `index` failed on its `line`, counted from 1."""

    def __init__(self, index: int, line: int, summary: str, traceback: str = "") -> None:
        super().__init__(summary)
        self.index, self.line, self.traceback = index, line, traceback


def execute(notebook: Any, *, strict: bool) -> None:
    """Fill in the notebook's outputs. It runs in an empty folder, so what it writes stays out of the course."""
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

    started: list[int] = []
    # With no folders to search, `python3` can only be the kernel of this interpreter.
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(
        notebook,
        km=manager,
        timeout=_CELL_DEADLINE,
        startup_timeout=_KERNEL_DEADLINE,
        record_timing=False,
        store_widget_state=False,
        on_cell_execute=lambda cell, cell_index: started.append(cell_index),
        extra_arguments=["--log-level=ERROR"],
    )
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as profile:
        try:
            client.execute(cwd=folder, env=child_environment(strict=strict) | {"IPYTHONDIR": profile}, cleanup_kc=True)
        except CellExecutionError as error:
            cell = notebook.cells[started[-1]]
            frames = [frame for output in cell.outputs for frame in output.get("traceback", [])]
            traceback = _COLOUR_CODE.sub("", "\n".join(frames))
            lines = re.findall(rf"Cell In\[{cell.execution_count}\], line (\d+)", traceback) or ["1"]
            raise CellFailure(started[-1], int(lines[-1]), f"{error.ename}: {error.evalue}", traceback) from None
        except CellTimeoutError:
            raise CellFailure(started[-1], 1, f"this cell ran for more than {_CELL_DEADLINE} s.") from None
        except DeadKernelError:
            raise CellFailure(started[-1] if started else 0, 1, "the kernel died in this cell.") from None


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


def _read(path: Path) -> Notebook:
    """The notebook with only its code."""
    notebook = read_notebook(path)
    return notebook | {"cells": [cell | {"outputs": []} for cell in notebook["cells"] if cell["cell_type"] == "code"]}


def _with_marks(notebook: Notebook) -> Notebook:
    def marked(label: str, code: str) -> str:
        return f"print({_MARK + label!r})\n{code}\nprint({_MARK!r})"

    for cell in notebook["cells"]:
        if HEADLINE_TAG in cell["metadata"].get("tags", []):
            cell["source"] = marked(HEADLINE_TAG, cell["source"])
        elif "machine = runtime.machine()" in cell["source"]:
            cell["source"] += "\n" + marked("machine", "print(machine)")
    return notebook


def _script(path: Path, notebook: Notebook) -> str:
    parts = [f'"""The code of {SOLUTIONS}/{path.name}."""', "display = print  # a notebook has this built in"]
    for cell in notebook["cells"]:
        code = cell["source"]
        if "raises-exception" in cell["metadata"].get("tags", []):
            code = f"try:\n    exec({code!r})\nexcept Exception as expected:\n    print(expected)"
        parts.append(f"# %%\n{code}")
    return "\n\n".join(parts) + "\n"


def _run_script(path: Path, notebook: Notebook) -> tuple[str, str]:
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


def _run_notebook(content: Notebook) -> tuple[str, str]:
    import nbformat

    notebook, failure = nbformat.from_dict(content), ""
    try:
        execute(notebook, strict=True)
    except CellFailure as error:
        print(error.traceback or error, file=sys.stderr)
        failure = str(error)
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs), failure
