import json
import os
import subprocess
import sys

import pytest
from sample_course import write_files

from coursekit.publishing.__main__ import main

REPORT = """import os, coursekit
open("left-behind", "w").close()
print("saw", os.environ["COURSEKIT_STRICT_CHECKS"], os.environ["CALLER"], os.environ.get("MPLBACKEND"))"""


def notebook(*sources):
    blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [blank | {"id": f"cell-{number}", "source": source} for number, source in enumerate(sources)]
    return json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells})


@pytest.fixture
def course(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CALLER", "mine")
    files = {"labs/solutions/01-bad.ipynb": notebook("1 / 0"), "labs/solutions/02-good.ipynb": notebook("", REPORT)}
    return write_files(tmp_path, files)


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def without_packages(project, *arguments):
    environment = os.environ | {"PYTHONPATH": str(project)}
    command = [sys.executable, "-S", "-m", "coursekit.publishing", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_scripts_are_written_with_the_standard_library_alone(course, project):
    assert without_packages(project, "scripts", "out").returncode == 0
    assert REPORT in (course / "out/02-good.py").read_text()


def test_without_jupyter_the_solutions_run_as_scripts(course, project):
    before = contents(course)
    run = without_packages(project, "run-solutions")
    assert run.returncode == 1
    assert "FAILED  labs/solutions/01-bad" in run.stdout and "saw 1 mine Agg" in run.stdout
    assert contents(course) == before
    (course / "labs/solutions/01-bad.ipynb").unlink()
    assert main(["run-solutions", "--scripts"]) == 0


@pytest.mark.slow
def test_with_jupyter_they_run_as_notebooks(course, capsys):
    before = contents(course)
    assert main(["run-solutions"]) == 1
    printed = capsys.readouterr()
    assert "ZeroDivisionError" in printed.err
    assert "saw 1 mine module://matplotlib_inline" in printed.out and "passed  labs/solutions/02-good" in printed.out
    assert contents(course) == before


def test_no_solutions_is_not_a_pass(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"labs/source/01-a.md": ""}))
    assert main(["run-solutions"]) == 2
