"""Every lab's solution, checks and experiments included, obeys NCCL's rules at each rank count that the labs promise.

nbval runs each solution as a learner would, at the machine's own count. Only the count differs here, so every cell
still runs, but in one process, on ranks that stay warm, with small buffers and few repeats.
"""

import os
import re
from dataclasses import replace
from functools import partial
from hashlib import sha256
from unittest.mock import patch

import cloudpickle
import matplotlib.pyplot as plt
import pytest
from lab_answers import LABS, code_cells

from coursekit import runtime
from coursekit.units import KiB

COUNTS = os.environ.get("COURSEKIT_TEST_RANKS", "1 2 3 4 8").split()
SOLUTIONS = sorted(LABS.glob("solutions/*.ipynb"))
LARGEST_BUFFER = 256 * KiB


def calling_twice_at_most(time_op, op, *, warmup=3, repeats=10):
    """A second call shows whatever the first left unfinished. Further ones only steady the time."""
    warmup = min(warmup, 1)
    return time_op(op, warmup=warmup, repeats=min(repeats, 2 - warmup))


def with_few_repeats(rank, function, *args):
    with patch.object(runtime, "time_op", partial(calling_twice_at_most, runtime.time_op)):
        return function(rank, *args)


@pytest.fixture(scope="module")
def emulated_results():
    """By all that was sent to the ranks, so a run is repeated only if the count has changed its code or arguments."""
    yield {}
    runtime.shutdown()


@pytest.fixture
def quick_runtime(ranks, emulated_results, monkeypatch, tmp_path):
    for name, value in {"BACKEND": "gloo", "RANKS": ranks, "STRICT_RULES": "1", "STRICT_CHECKS": "1"}.items():
        monkeypatch.setenv(f"COURSEKIT_{name}", value)
    monkeypatch.chdir(tmp_path)
    machine, run, sweep = replace(runtime.machine(), max_size=LARGEST_BUFFER), runtime.run, runtime.sweep

    def emulated(start, *args, emulate, **_):
        key = sha256(cloudpickle.dumps((start.__name__, args, emulate, _.get("ranks")))).digest()
        if key not in emulated_results:
            emulated_results[key] = start(*args, emulate=emulate, ranks=_.get("ranks"), timeout=300)
        return emulated_results[key]

    # Each `env` would start a group of its own, for variables that gloo ignores.
    def quick_run(function, *args, env=None, **options):
        if options.get("emulate"):
            return emulated(run, function, *args, **options)
        return run(with_few_repeats, function, *args, **options)

    def quick_sweep(collective, sizes=None, *, env=None, **options):
        if options.get("emulate"):
            return emulated(sweep, collective, sizes, **options)
        return sweep(collective, sizes or machine.sizes(), **options | {"rounds": 1, "repeats": 1})

    monkeypatch.setattr(runtime, "run", quick_run)
    monkeypatch.setattr(runtime, "sweep", quick_sweep)
    monkeypatch.setattr(runtime, "shutdown", lambda: None)
    monkeypatch.setattr(runtime, "machine", lambda: machine)
    with plt.rc_context():
        yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.parametrize("lab", SOLUTIONS, ids=lambda path: path.stem)
@pytest.mark.parametrize("ranks", COUNTS)
def test_the_solution_runs_under_nccls_rules_on_gloo(lab, ranks, quick_runtime, capsys):
    names = {"__name__": "__main__", "display": print}
    import time

    for index, cell in enumerate(code_cells(lab)):
        t = time.time()
        exec(compile(cell["source"], f"{lab.name}, code cell {index}", "exec"), names)
        open("/tmp/labs/cells.txt", "a").write(
            f"{time.time() - t:.2f} {ranks} {lab.stem[:2]} {index} {cell['source'][:40]!r}\n"
        )
    printed = capsys.readouterr().out
    assert re.match(f"gloo: {ranks} ranks?, buffers", repr(names["machine"]))
    assert ranks == "1" or "○" not in printed  # the mark of whatever was skipped or is unsolved
    assert re.search(r"^(\d+) of \1 checked exercises passed", printed, re.MULTILINE)
