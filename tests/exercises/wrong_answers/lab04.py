"""Edits of lab 4's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

SHIFT_BY_SHIFT = """(w for k in range(1, n) for w in dist.batch_isend_irecv(
    [dist.P2POp(dist.isend, buffers[rank], (rank + k) % n), dist.P2POp(dist.irecv, buffers[rank - k], (rank - k) % n)]
))"""

WRONG = [
    ("4.1", "bits-for-bytes", {" / 8": ""}),
    ("4.1", "both-directions", {" / 2": ""}),
    ("4.1", "sum-for-max", {"max(inside, outside)": "inside + outside"}),
    ("4.1", "pooled-nics", {"nic_gbits * 1e9": "domain_size * nic_gbits * 1e9"}),
    ("4.1", "scale-up-ignored", {"max(inside, outside)": "outside"}),
    ("4.1", "missing-giga", {" * 1e9": ""}),
    ("4.2", "transposed", {"matrix[sender, receiver]": "matrix[receiver, sender]"}),
    ("4.2", "one-direction", {"= rate(sender, receiver,": "= rate(*sorted([sender, receiver]),"}),
    ("4.2", "seconds", {"size / timer": "timer"}),
    ("4.2", "elements-for-bytes", {"torch.uint8": "torch.float32"}),
    ("4.2", "extra-work-timed", {"dist.send(buffer,": "dist.send(buffer.clone(),"}),
    ("4.2", "wrong-device", {"runtime.device()": "'cpu'"}),
    ("4.3", "one-peer", {"(n - 1) * size": "size"}),
    ("4.3", "both-directions", {"(n - 1) * size": "2 * (n - 1) * size"}),
    ("4.3", "shared-buffer", {"buffers[peer]": "buffers[rank - 1]"}),
    ("4.3", "took-turns", {"dist.batch_isend_irecv(ops)": SHIFT_BY_SHIFT}),
    ("4.4", "mesh-missed", {"1.8 *": "5 *"}),
    ("4.4", "tree-missed", {"0.7 *": "0.3 *"}),
    ("4.4", "switch-missed", {"0.7 *": "2 *"}),
    ("4.5", "fixed-threshold", {"matrix.max() / 2": "200e9"}),
    ("4.5", "assumes-order", {"sorted(map(list, domains))": "np.array_split(range(len(matrix)), len(domains))"}),
    ("4.5", "not-a-partition", {" | np.eye(len(matrix), dtype=bool)": ""}),
    ("4.2", "group-unused", {", group=group": ""}),
    (
        "4.3",
        "machine-ranks",
        {"def all_pairs": "machine = runtime.machine()\ndef all_pairs", "dist.get_world_size()": "machine.ranks"},
    ),
    ("4.4", "switch-missed", {"1.8 *": "1.2 *"}),
    ("4.4", "tree-missed", {"0.7 *": "0.6 *"}),
    ("4.5", "threshold-in-the-noise", {"matrix.max() / 2": "matrix.max() / 3.1"}),
    ("4.5", "fixed-threshold", {"matrix.max() / 2": "100e9"}),
]

ALSO_RIGHT = [
    ("4.2", {"dist.new_group([a, b])": "None", "dist.destroy_process_group(group)": "pass"}),
    ("4.4", {"1.8 *": "2 *", "0.7 *": "0.75 *"}),
    ("4.2", {"np.zeros((n, n))": "np.full((n, n), np.inf)"}),
    ("4.2", {"size, dtype=torch.uint8": "size // 4"}),
    ("4.3", {"timer(transfer)": "timer(lambda: dist.batch_isend_irecv(ops))"}),
    ("4.5", {"sorted(map(list, domains))": "list(map(set, domains))"}),
]
