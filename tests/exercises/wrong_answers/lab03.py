"""Edits of lab 3's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

BATCH = "for work in dist.batch_isend_irecv([send, receive]):"
RING = 'collectives.schedule("all_reduce", "ring", dist.get_world_size())'
WRONG_CHUNK_OF_THE_LIBRARYS = "total = tensor.clone(); dist.all_reduce(total); return total.chunk(n)[rank - 1]"

WRONG = [
    ("3.1", "shard-for-size", {"(ranks - 1)": "(ranks - 1) / ranks"}),
    ("3.1", "elements-for-bytes", {" * element_bytes": ""}),
    ("3.1", "two-laps", {"(ranks - 1)": "2 * (ranks - 1)"}),
    ("3.1", "one-round-too-many", {"(ranks - 1)": "ranks"}),
    ("3.2", "nccl-rule", {BATCH: "dist.send(tensor, (rank + 1) % n); dist.recv(received, (rank - 1) % n)\n    if 0:"}),
    (
        "3.2",
        "nccl-rule",
        {BATCH: "one, two = dist.batch_isend_irecv([send, receive])\n    for work in (one, two):"},
    ),
    ("3.2", "missing-wait", {"work.wait()": "pass"}),
    ("3.2", "wrong-way", {"tensor, (rank + 1)": "tensor, (rank - 1)", "received, (rank - 1)": "received, (rank + 1)"}),
    ("3.2", "own-tensor", {"return received": "return tensor"}),
    ("3.3", "wrong-chunk", {"chunks[rank - 1]": "chunks[rank]", "rank - 1 - step": "rank - step"}),
    ("3.3", "never-added", {" + chunks[(rank - 1 - step) % n]": ""}),
    ("3.3", "sum-not-forwarded", {"shift(running)": "shift(chunks[(rank - step) % n])"}),
    (
        "3.3",
        "input-changed",
        {"shift(running) + chunks[(rank - 1 - step) % n]": "chunks[rank - 1 - step].add_(shift(running))"},
    ),
    ("3.3", "wrong-shape", {"return running": "return tensor"}),
    ("3.3", "too-many-bytes", {"shift(running)": "shift(running.repeat(n)).chunk(n)[0]"}),
    ("3.4", "arrival-order", {"(rank - step) % n": "step"}),
    ("3.4", "not-forwarded", {"shift(shard)": "shift(shards[rank])"}),
    ("3.4", "too-many-bytes", {"range(1, n)": "range(1, n + 1)"}),
    ("3.4", "wrong-type", {"torch.cat(shards)": "shards"}),
    ("3.5", "wrong-shape", {"[: len(tensor)]": ""}),
    (
        "3.5",
        "library-collective",
        {"spare = ": "total = tensor.clone(); dist.all_reduce(total); return total; spare = "},
    ),
    ("3.5", "packaged-schedule", {"spare = ": f"return runtime.run_schedule({RING}, tensor); spare = "}),
    ("3.3", "library-collective", {"    for step": f"    {WRONG_CHUNK_OF_THE_LIBRARYS}\n    for step"}),
    ("3.5", "wrong-device", {"tensor.new_zeros(spare)": "torch.zeros(spare)"}),
    (
        "3.4",
        "machine-ranks",
        {"def ring": "machine = runtime.machine()\ndef ring", "dist.get_world_size()": "machine.ranks"},
    ),
    ("3.5", "wrong-shape", {"[: len(tensor)]": "[: len(padded) - 2 * bool(spare)]"}),
]

ALSO_RIGHT = [
    ("3.2", {"[send, receive]": "[receive, send]"}),
    ("3.3", {"tensor.chunk(n)": "tensor.clone().view(n, -1)"}),
    ("3.5", {"-len(tensor) % dist.get_world_size()": "dist.get_world_size() - len(tensor) % dist.get_world_size()"}),
]
