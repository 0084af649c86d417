"""A class to grade: rosters, and notebooks as students might hand them in."""

import csv
import io
import json
import re
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

LABS = Path(__file__).parents[1] / "labs"


def coursekit(*arguments, cwd, **options):
    command = [sys.executable, "-m", "coursekit", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)


def coursekit_here(*arguments, cwd, env=None):
    """The same in this process, which has already spent the seconds that the imports take."""
    from coursekit.cli import main

    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.chdir(cwd)
        patch.setattr(sys, "argv", ["coursekit", *map(str, arguments)])
        patch.setattr(signal, "signal", lambda *_: None)
        for name, value in (env or {}).items():
            patch.setenv(name, value)
        with pytest.raises(SystemExit) as ended:
            main()
    return subprocess.CompletedProcess(
        arguments, ended.value.code, *(each.buffer.getvalue().decode() for each in (out, err))
    )


def write_roster(path, keys):
    rows = [f"{key},Student {key},{key}@example.org" for key in keys]
    path.write_text("\n".join(["ID,Name,Email", *rows]) + "\n")
    return str(path)


def marks(class_folder, lab=3):
    with (class_folder / f"results/lab{lab:02}/marks.csv").open(encoding="utf-8-sig") as file:
        return {row["Student"]: row for row in csv.DictReader(file)}


def code_points(row, exercises=("3.1", "3.2", "3.3", "3.4", "3.5")):
    return [float(row[f"Exercise {exercise}"]) for exercise in exercises]


class Work:
    """A student's notebook. Each method changes it, and returns it."""

    def __init__(self, path):
        self.notebook = json.loads(Path(path).read_text(encoding="utf-8"))
        self.cells = self.notebook["cells"]
        for cell in self.cells:
            cell["source"] = "".join(cell["source"])

    @classmethod
    def of(cls, class_folder, key, lab=3):
        return cls(next((class_folder / f"handouts/lab{lab:02}").glob(f"*-{key}.ipynb")))

    def cell(self, exercise, role="exercise"):
        return next(cell for cell in self.cells if cell.get("id") == f"{role}-{exercise.replace('.', '_')}")

    def solve(self, *exercises):
        """With the course's solutions: those named, or all."""
        lab = int(re.search(r"exercises\.lab\((\d+)", self.content.decode())[1])
        solved = Work(next(LABS.glob(f"solutions/{lab:02}-*.ipynb")))
        every = [cell["metadata"]["coursekit"]["exercise"] for cell in solved.cells if cell["id"].startswith("exerc")]
        for exercise in exercises or every:
            self.cell(exercise)["source"] = solved.cell(exercise)["source"]
        return self

    def edit(self, exercise, edits):
        cell = self.cell(exercise)
        for old, new in edits.items():
            assert old in cell["source"], f"exercise {exercise} no longer holds {old!r}"
            cell["source"] = cell["source"].replace(old, new)
        return self

    def begin_with(self, exercise, line):
        """Put a line at the top of the exercise's function."""
        head, colon, body = self.cell(exercise)["source"].partition("):\n")
        assert colon, f"exercise {exercise} holds no function"
        return self.write(exercise, f"{head}{colon}    {line}\n{body}", "exercise")

    def write(self, exercise, text, role="written"):
        self.cell(exercise, role)["source"] = text
        return self

    def add(self, source, kind="code", at=None, run=None):
        cell = {"cell_type": kind, "id": f"added-{len(self.cells)}", "metadata": {}, "source": source}
        cell |= {"outputs": [], "execution_count": run} if kind == "code" else {}
        self.cells.insert(len(self.cells) if at is None else at, cell)
        return self

    @property
    def content(self):
        return json.dumps(self.notebook).encode()

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.content)
        return path
