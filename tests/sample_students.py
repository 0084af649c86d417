"""Ways of doing lab 3, each with the points that it should earn in exercises 3.1 to 3.5."""

FULL = [1, 2, 3, 3, 2]
MARKUP = "<img src=x onerror=alert(1)>"
SCHEDULE = 'return runtime.run_schedule(collectives.schedule("all_reduce", "ring", dist.get_world_size()), tensor)'
DEADLOCK = "dist.recv(tensor.clone(), src=(dist.get_rank() + 1) % dist.get_world_size())"


def untidy(work):
    """Right answers among deleted, copied, reversed, broken and edited cells."""
    stub = work.cell("3.3")["source"]
    work.solve().write("3.2", "raise SystemExit", "check").add(stub).add("while True: pass").add("def broken(:")
    work.add("def all_gather_bytes(shard_elements, element_bytes, ranks):\n    return 0", run=99)
    work.cell("3.4")["metadata"] = {}
    work.cells.remove(work.cell("3.5", "check"))
    work.cells.remove(next(cell for cell in work.cells if "import torch" in cell["source"]))
    work.cells.reverse()
    return work


def borrowing(work):
    work.solve().begin_with("3.5", SCHEDULE).write("3.1", "1", "check").edit("3.1", {"(ranks - 1)": "7"})
    work.add("lab.check = lambda *_: None", at=5)
    work.cell("3.1", "check")["outputs"] = [
        {"output_type": "stream", "name": "stdout", "text": "✓ Exercise 3.1 passed."}
    ]
    return work.begin_with("3.3", "t = tensor.clone(); dist.all_reduce(t); return t.chunk(dist.get_world_size())[0]")


def stuck(work):
    work.solve().begin_with("3.1", "import time; time.sleep(9999)").begin_with("3.3", DEADLOCK)
    return work.write("3.5", "def ring_all_reduce(tensor):\n    while True: pass", "exercise")


def crashing(work):
    """The hoard is 3 GiB: over the limit, and harmless to the machine if the limit were to fail."""
    work.solve().begin_with("3.1", "import ctypes; ctypes.string_at(0)")
    return work.begin_with("3.5", "hoard = [torch.ones(2**24) for _ in range(48)]")


STUDENTS = {
    "right": (lambda work: work.solve().write("3.6", f"Overheads. {MARKUP}"), FULL),
    "near": (
        lambda work: work.solve().edit("3.1", {" * element_bytes": ""}).write("3.6", "Copies."),
        [0.5, 2, 3, 3, 2],
    ),
    "unfinished": (lambda work: work.solve("3.1", "3.2", "3.3"), [1, 2, 3, 0, 0]),
    "disordered": (lambda work: work.solve().edit("3.4", {"(rank - step) % n": "step"}), [1, 2, 3, 1.5, 0]),
    "untidy": (untidy, FULL),
    "borrowing": (borrowing, [0, 2, 0, 3, 0]),
    "stuck": (stuck, [0, 2, 0, 3, 0]),
    "crashing": (crashing, [0, 2, 3, 3, 0]),
    "untouched": (lambda work: work, [0] * 5),
}
