"""What one learner asks of a shared Linux node: python tests/benchmarks/learner_footprint.py [LAB ...]

Each lab's solution runs once in a real kernel, beside an idle kernel and an idle JupyterLab as baselines. Memory is
what a second learner would add: anonymous and shared-memory pages, without the libraries that everyone shares.
"""

import json
import os
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from coursekit.classroom.seats import Seat, footprint_below
from coursekit.publishing.servers import lab_server
from coursekit.units import MiB

SOLUTIONS = Path(__file__).parents[2] / "labs" / "solutions"
COUNT_RUNS = """
from coursekit.runtime.pool import Pool
real_runs, uncounted = [], Pool.call
def counted(self, plan, *args, **options):
    if options.get("coordinator") is None:
        real_runs.append(get_ipython().execution_count)
    return uncounted(self, plan, *args, **options)
Pool.call = counted
"""
REPORT = """
import os
from coursekit import runtime
runtime.shutdown()
print([len(real_runs), len(set(real_runs)), round(sum(os.times()[:4]))])
"""


def usage():
    memory, threads, files = footprint_below(os.getpid())
    return memory // MiB, threads, files


@contextmanager
def peaks():
    highest, done = [0, 0, 0], threading.Event()

    def sample():
        while not done.wait(0.2):
            highest[:] = map(max, highest, usage())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield highest
    finally:
        done.set()
        sampler.join()


def show(name, *figures):
    print(f"{name:12}" + "".join(f"{figure:>11}" for figure in figures), flush=True)


def run(name, cells, folder):
    notebook = nbformat.v4.new_notebook()
    notebook.cells = [nbformat.v4.new_code_cell(COUNT_RUNS), *cells, nbformat.v4.new_code_cell(REPORT)]
    with peaks() as highest:
        NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    show(name, *highest, *json.loads(notebook.cells[-1].outputs[0].text))


def main(numbers):
    os.environ.setdefault("COURSEKIT_RANKS", "4")
    os.environ.update(Seat(1).settings, COURSEKIT_STRICT_CHECKS="1")
    show("", "MiB", "threads", "open files", "real runs", "in cells", "CPU s")
    with tempfile.TemporaryDirectory() as folder:
        with lab_server(Path(folder), 0) as server:
            server.address()
            show("JupyterLab", *usage())
        run("idle kernel", [], folder)
        for path in sorted(SOLUTIONS.glob("*.ipynb")):
            if int(path.name[:2]) in numbers or not numbers:
                run(f"lab {int(path.name[:2])}", nbformat.read(path, as_version=4).cells, folder)


if __name__ == "__main__":
    main([int(number) for number in sys.argv[1:]])
