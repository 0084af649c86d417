"""Edits of lab 7's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

AROUND_THE_BACK = """\
        ops = [dist.P2POp(dist.isend, shard, n - 1)] if rank == 0 else []
        ops += [dist.P2POp(dist.irecv, shard.clone(), 0)] if rank == n - 1 else []"""

WRONG = [
    ("7.1", "both-directions", {"1e9 / 2": "1e9"}),
    ("7.1", "wraparound-forgotten", {"2 * side **": "side **"}),
    ("7.1", "all-axes-cut", {"2 * side **": "2 * axes * side **"}),
    ("7.2", "never-wraps", {"if wrap": "if False"}),
    ("7.2", "always-wraps", {"if wrap": "if True"}),
    ("7.2", "wrong-value", {"abs(x - y)": "(x - y) % length"}),
    ("7.3", "column-order", {"in (row, column)": "in (column, row)"}),
    ("7.3", "off-the-axes", {"in (row, column)": "in [None]"}),
    ("7.3", "wrong-shape", {"in (row, column)": "in [row]"}),
    ("7.3", "missing-wait", {"group=group": "group=group, async_op=True"}),
    ("7.4", "library-collective", {"    for step": "    dist.all_gather(shards, shard); n = 1\n    for step"}),
    ("7.4", "not-neighbours", {"        ops = []": AROUND_THE_BACK}),
    ("7.4", "wrong-value", {"range(1, n)": "range(1, n - 1)"}),
    ("7.4", "nccl-rule", {"0 <= coming < n": "0 < coming < n"}),
    ("7.4", "missing-wait", {"work.wait()": "pass"}),
    ("7.4", "too-many-bytes", {"range(1, n)": "[1, *range(1, n)]"}),
    ("7.5", "part-slices", {" // ": " / "}),
    ("7.5", "fixed-pooled", {"good.reshape(-1, cubes).all(axis=1).sum()": "good.sum() // cubes"}),
    ("7.5", "hosts-pooled", {"good.sum() //": "hosts_up.sum() // 16 //"}),
    ("7.1", "bits-for-bytes", {"1e9 / 2": "1e9 / 16"}),
    ("7.2", "wrong-value", {"if wrap else": "if wraps[0] else"}),
    (
        "7.4",
        "machine-ranks",
        {"def line": "machine = runtime.machine()\ndef line", "dist.get_world_size()": "machine.ranks"},
    ),
    ("7.5", "wrong-value", {"reshape(-1, cubes).all(axis=1)": "reshape(cubes, -1).all(axis=0)"}),
]

ALSO_RIGHT = [("7.1", {"crossing / (links * headline_gbytes * 1e9 / 2)": "size * side / (4e9 * headline_gbytes)"})]
