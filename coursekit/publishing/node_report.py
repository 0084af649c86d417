"""`make gpu-test`: everything that a node can prove, ending in a short report to paste into a bug report."""

import os
import platform
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten

from coursekit import __version__
from coursekit.publishing.execution import LabRun, child_environment, run_solutions
from coursekit.runtime import hardware
from coursekit.runtime.errors import SKIPPED
from coursekit.units import format_size

TESTS = ("tests/runtime", "tests/exercises/test_checks.py")
_SETTINGS = re.compile(r"(NCCL|RCCL|HSA)_|COURSEKIT_(BACKEND|RANKS|TURNS|TIMEOUT)$|\w+_VISIBLE_DEVICES")
_PRIVATE_SETTINGS = re.compile(r"_(ID|HOSTID|FILE|ADDR|PATH|DIR)$")
_MOST_REMARKS = 12
_LONGEST_REMARK = 300


@dataclass(frozen=True)
class CommandResult:
    """A command's result, with its last line and those that a reader should know of."""

    passed: bool
    summary: str
    remarks: Sequence[str] = ()


def check_node(root: Path) -> bool:
    doctor, said = _run_module(root, ["coursekit", "doctor", "--deep"], r"(?:problem|warning) .*(?:\n +\S.*)*")
    # Where no ranks start, every test and lab would only wait to say so again.
    usable = re.search(r"^(ok|warning) +Ranks ", said, re.MULTILINE)
    tests = _run_module(root, ["pytest", "-q", "-m", "not root", *TESTS], "(?:FAILED|ERROR) .*")[0] if usable else None
    labs = run_solutions(root) if usable else []
    passed = bool(doctor.passed and tests and tests.passed and not any(lab.failure for lab in labs))
    print(f"\n{report(_about_node(root, said), doctor, tests, labs, passed)}")
    return passed


def report(
    node: dict[str, str], doctor: CommandResult, tests: CommandResult | None, labs: Sequence[LabRun], passed: bool
) -> str:
    """Fenced, so that it keeps its columns in Markdown. It names no host and no home folder."""
    steps = {"Doctor": doctor, "Tests": tests}
    facts = node | {
        name: f"{_result(step.passed)}: {step.summary}" if step else "not run" for name, step in steps.items()
    }
    lines = [f"coursekit gpu-test: {_result(passed)}", *(f"{name:10}{fact}" for name, fact in facts.items()), ""]
    rows = [("Lab", "Backend", "Ranks", "Result", "Time", "Measurement"), *map(_row, labs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if labs else ["The labs were not run."]
    groups = [doctor.remarks, tests.remarks if tests else [], [each for lab in labs for each in _remarks(lab)]]
    for remarks in filter(None, groups):
        lines += ["", *(shorten(remark, _LONGEST_REMARK, placeholder=" ...") for remark in remarks[:_MOST_REMARKS])]
        lines += [f"and {len(remarks) - _MOST_REMARKS} more, above"] * (len(remarks) > _MOST_REMARKS)
    text = "\n".join(["```text", *lines, "```"])
    host = socket.gethostname().partition(".")[0]
    # NCCL's lines start with host:pid. The name alone may be an everyday word, such as gpu.
    text = re.sub(rf"\b{re.escape(host)}(?=:\d|\.\w+\.)", "HOST", text)
    return text.replace(f"{Path.cwd()}/", "").replace(f"{Path.home()}/", "~/")


def _run_module(root: Path, module: Sequence[str], remark: str) -> tuple[CommandResult, str]:
    """Run a module, showing its output as it comes."""
    environment = child_environment(strict=False) | {"COLUMNS": "200", "PYTHONIOENCODING": "utf-8"}
    command, said = [sys.executable, "-u", "-m", *module], ""
    with subprocess.Popen(
        command, cwd=root, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            said += line
    last = said.strip().rpartition("\n")[2]
    return CommandResult(process.returncode == 0, last, re.findall(f"^{remark}", said, re.MULTILINE)), said


def _about_node(root: Path, doctor_said: str) -> dict[str, str]:
    driver, torch = hardware.probe_driver(), re.search(r"^\w+ +torch +(.*)", doctor_said, re.MULTILINE)
    gpus = hardware.count_models(driver.gpus)
    shared = format_size(hardware.shared_memory() or 0, binary=True)
    settings = [name for name in sorted(os.environ) if _SETTINGS.match(name) and not _PRIVATE_SETTINGS.search(name)]
    return {
        "GPUs": (gpus or "none") + (f", driver {driver.version}" if driver.version else ""),
        "Host": f"{hardware.cpu_description()}, {shared} free in /dev/shm, {platform.system()} {platform.release()}",
        "Versions": f"coursekit {__version__}{_commit(root)}, Python {platform.python_version()}, "
        f"torch {torch[1] if torch else 'missing'}",
        "Settings": " ".join(f"{name}={os.environ[name]}" for name in settings) or "none",
    }


def _commit(root: Path) -> str:
    try:
        described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True)
    except OSError:
        return ""
    return f" ({described.stdout.strip()})" if described.returncode == 0 else ""


def _row(lab: LabRun) -> tuple[str, ...]:
    where = re.match(r"(.+?): (\d+) rank", lab.machine)
    measurement = "skipped" if _ends_in_a_skip(lab.headline) else lab.headline.rpartition("\n")[2].strip()
    backend, ranks = where.groups() if where else ("-", "-")
    return lab.name[:2], backend, ranks, _result(not lab.failure), f"{lab.seconds:.0f} s", measurement or "-"


def _skips(printed: str) -> list[str]:
    return re.findall(rf"^{SKIPPED} (.*(?:\n  +\S.*)*)", printed, re.MULTILINE)


def _ends_in_a_skip(printed: str) -> bool:
    return any(map(printed.endswith, _skips(printed)))


def _remarks(lab: LabRun) -> list[str]:
    remarks = [f"failed: {lab.failure}"] * bool(lab.failure) + [f"skipped: {why}" for why in _skips(lab.printed)]
    return [f"Lab {lab.name[:2]} {remark}" for remark in dict.fromkeys(remarks)]


def _result(passed: bool) -> str:
    return "passed" if passed else "FAILED"
