"""Edits of lab 8's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

ANY_BAD = "1 - (1 - chance) ** links"

WRONG = [
    ("8.1", "one-link", {ANY_BAD: "chance"}),
    ("8.1", "chances-added", {ANY_BAD: "links * chance"}),
    ("8.1", "healthy-time-twice", {"(factor - 1)": "factor"}),
    ("8.2", "pieces-for-flows", {" / queue_pairs": ""}),
    ("8.2", "hashed-together", {" / queue_pairs": "", " * queue_pairs": ""}),
    ("8.2", "not-random", {".max()": ".sum() / paths"}),
    ("8.2", "wrong-value", {"(paths, size=flows *": "(flows, size=paths *"}),
    ("8.2", "wrong-value", {"integers(paths,": "integers(flows,"}),
    ("8.3", "barrier", {"        finish(ops)": "        finish(ops); dist.barrier()"}),
    ("8.3", "own-piece-lost", {"pieces.clone()": "torch.zeros_like(pieces)"}),
    ("8.3", "wrong-value", {"pieces[to]": "pieces[source]"}),
    (
        "8.3",
        "library-collective",
        {"    for step": "    dist.all_to_all_single(received, pieces); n = 1\n    for step"},
    ),
    (
        "8.3",
        "incast",
        {
            "    for step": "    ops = []\n    for step",
            "        ops = [": "        ops += [",
            "        finish(ops)": "    finish(ops)",
        },
    ),
    ("8.4", "incast", {"    for first": "    window = n\n    for first"}),
    ("8.4", "window-unused", {"    for first": "    window = 1\n    for first"}),
    ("8.4", "window-unused", {"    for first": "    window = min(window, 3)\n    for first"}),
    ("8.4", "wrong-value", {"piece.repeat(n, 1)": "piece.repeat(n, 1) * 0"}),
    ("8.5", "blamed-the-victim", {"argmin": "argmax"}),
    ("8.5", "wrong-value", {"int(times.argmin())": "(int(times.argmax()) + 1) % len(times)"}),
    ("8.5", "time-for-rank", {"int(times.argmin())": "times.min()"}),
    ("8.5", "wrong-device", {", device=runtime.device()": ""}),
    (
        "8.5",
        "wrong-device",
        {"dist.all_reduce(times)": "dist.all_gather(list(times.split(1)), torch.tensor([seconds]))"},
    ),
]

ALSO_RIGHT = [
    (
        "8.2",
        {
            "np.bincount(rng.integers(paths, size=flows * queue_pairs))": "rng.multinomial(flows * queue_pairs, "
            "[1 / paths] * paths)"
        },
    ),
    ("8.3", {"(rank + step) % n, (rank - step) % n": "(rank - step) % n, (rank + step) % n"}),
]
