"""The report that ends `make gpu-test`."""

import json
import re
import socket
from pathlib import Path

import pytest
from sample_course import write_files

from coursekit.publishing import execution, node_report
from coursekit.publishing.__main__ import main
from coursekit.publishing.node_report import CommandResult

START = """from types import SimpleNamespace
runtime = SimpleNamespace(machine=lambda: "NCCL, shared GPU: 2 ranks, buffers up to 64 MiB")
machine = runtime.machine()
machine"""
SKIP = """from coursekit.runtime.errors import say_skipped
say_skipped('it needs ' + 'many ' * 30 + 'ranks.')"""


def lab(headline, after=""):
    blank = {"cell_type": "code", "outputs": [], "execution_count": None}
    sources = [(START, []), (headline, ["measured", "headline"]), (after, [])]
    cells = [
        blank | {"id": f"c{n}", "source": code, "metadata": {"tags": tags}} for n, (code, tags) in enumerate(sources)
    ]
    return json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells})


@pytest.fixture
def course(tmp_path, monkeypatch):
    files = {
        "labs/solutions/01-good.ipynb": lab("print('a table')\nprint('all-reduce: 3 GB/s')", "print('the end')"),
        "labs/solutions/02-skips.ipynb": lab(SKIP),
        "labs/solutions/03-bad.ipynb": lab("print('1 ms')", "raise OSError('no space\\nat all')"),
        "tests/test_it.py": "def test_it():\n    assert 1 + 1 == 2\n",
    }
    monkeypatch.chdir(write_files(tmp_path, files))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(node_report, "TESTS", ["tests"])
    return tmp_path


def pasted(capsys):
    return re.fullmatch(r"(?s).*\n```text\n(.*)```\n", capsys.readouterr().out)[1]


@pytest.mark.slow
@pytest.mark.parametrize("jupyter", [False, True])
def test_each_lab_has_its_row_and_any_failure_fails_the_node(jupyter, course, monkeypatch, capsys):
    said = "ok       torch          2.13.0, built for CUDA 13.0, NCCL 2.29.7\nok       Ranks          NCCL"
    step = node_report._run_module
    monkeypatch.setattr(
        node_report,
        "_run_module",
        lambda *call: (CommandResult(True, "fine"), said) if "doctor" in call[1] else step(*call),
    )
    monkeypatch.setattr(execution, "find_spec", lambda name: jupyter)
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    monkeypatch.setenv("NCCL_COMM_ID", "private.example:1234")
    assert main(["gpu-test"]) == 1
    report = pasted(capsys)
    for line in (
        "coursekit gpu-test: FAILED",
        r"Versions +coursekit .*torch 2.13.0, built for CUDA 13.0, NCCL 2.29.7",
        r"Settings .*NCCL_ALGO=Ring.*",
        r"Tests +passed: 1 passed in .*",
        r"01 +NCCL, shared GPU +2 +passed +\d+ s +all-reduce: 3 GB/s",
        r"02 +NCCL, shared GPU +2 +passed +\d+ s +skipped",
        r"03 +NCCL, shared GPU +2 +FAILED +\d+ s +1 ms",
        r"Lab 02 skipped: it needs (many ){30}ranks\.",
        "Lab 03 failed: OSError: no space at all",
    ):
        assert re.search(f"^{line}$", report, re.MULTILINE), f"{line} is not in\n{report}"
    assert "private.example" not in report
    if not jupyter:
        (course / "labs/solutions/03-bad.ipynb").unlink()
        assert main(["gpu-test"]) == 0
        (course / "tests/test_it.py").write_text("def test_it():\n    assert 1 + 1 == 3\n")
        assert main(["gpu-test"]) == 1
        assert "FAILED tests/test_it.py::test_it" in pasted(capsys)


@pytest.mark.slow
def test_a_machine_without_nccl_gets_its_report_at_once(course, monkeypatch, capsys):
    monkeypatch.setenv("COURSEKIT_BACKEND", "nccl")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert main(["gpu-test"]) == 1
    report = pasted(capsys)
    assert all(text in report for text in ("not run", "The labs were not run", "COURSEKIT_BACKEND is nccl, but"))


def test_it_names_no_host_and_no_home_folder():
    remark = f"{socket.gethostname().partition('.')[0]}:17:17 [0] NCCL WARN no {Path.home()}/topo.xml"
    assert "HOST:17:17 [0] NCCL WARN no ~/topo.xml" in node_report.report(
        {}, CommandResult(False, "", [remark]), None, [], False
    )


def test_every_lab_names_its_machine_and_has_one_headline(project):
    for source in (project / "labs/source").glob("*.md"):
        text = source.read_text()
        assert "machine = runtime.machine()" in text, source.name
        assert len(re.findall(r"^:tags: .*\bheadline\b", text, re.MULTILINE)) == 1, source.name
