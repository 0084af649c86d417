"""Edits of lab 9's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

BATCH = "for work in dist.batch_isend_irecv(ops):"
ADD = "tensor = tensor + swap(tensor, rank ^ distance)"
HALVE = "keep + swap(give, rank ^ distance)"

WRONG = [
    ("9.1", "bits-for-bytes", {" / 8": ""}),
    ("9.1", "microseconds", {" * 1e-6": ""}),
    ("9.1", "laps", {"2 * (ranks - 1)": "(ranks - 1)"}),
    ("9.1", "natural-log", {"np.log2": "np.log"}),
    ("9.1", "laps", {"np.log2": "2 * np.log2"}),
    ("9.2", "nccl-rule", {BATCH: "dist.send(tensor, partner); dist.recv(received, partner)\n    if 0:"}),
    ("9.2", "missing-wait", {"work.wait()": "pass"}),
    ("9.2", "input-changed", {"tensor = tensor + swap": "tensor += swap"}),
    ("9.2", "never-added", {"tensor + swap": "swap"}),
    ("9.2", "ranks-missing", {"distance < n": "distance < n // 2"}),
    ("9.2", "wrong-device", {"torch.empty_like(tensor)": "torch.empty(tensor.shape)"}),
    ("9.2", "library-collective", {ADD: "tensor = tensor.clone(); dist.all_reduce(tensor); break"}),
    ("9.2", "barrier", {"    while": "    dist.barrier()\n    while"}),
    ("9.2", "n-ignored", {"distance < n": "distance < dist.get_world_size()"}),
    ("9.2", "ranks-missing", {"distance < n": "distance < min(n, 4)"}),
    ("9.3", "n-ignored", {"n.bit_length()": "dist.get_world_size().bit_length()"}),
    ("9.3", "wrong-order", {"[other, tensor] if rank & distance else [tensor, other]": "[tensor, other]"}),
    (
        "9.3",
        "wrong-order",
        {"(high, low) if rank & distance else (low, high)": "(low, high) if rank & distance else (high, low)"},
    ),
    ("9.3", "wrong-value", {"swap(give,": "swap(keep,"}),
    ("9.3", "wrong-shape", {"reversed(distances)": "[]"}),
    ("9.3", "too-many-bytes", {HALVE: "keep + swap(give.repeat(2), rank ^ distance).chunk(2)[0]"}),
    ("9.4", "spares-left-out", {"tensor + extra": "tensor + 0"}),
    ("9.4", "not-sent-back", {"return extra": "return tensor"}),
    ("9.4", "barrier", {"    if rank >= n": "    dist.barrier()\n    if rank >= n"}),
    ("9.5", "barrier", {"    return total": "    dist.barrier()\n    return total"}),
    ("9.5", "too-many-steps", {"reversed(children)": "children"}),
    ("9.5", "not-sent-back", {"dist.recv(total, parent)": "dist.recv(received, parent)"}),
    ("9.5", "input-changed", {"tensor.clone()": "tensor"}),
]

ALSO_RIGHT = [
    ("9.3", {"range(n.bit_length() - 1)": "reversed(range(n.bit_length() - 1))"}),
    ("9.5", {"total += received": "total = received + total"}),
]
