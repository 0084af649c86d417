"""Edits of lab 6's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

KEY = "(pod_of[node], leaf_of[node])"
IN_NODE = "exchange(tensor, at(0, 1), at(0, -1))"
ON_RAIL = "exchange(passed, at(1, 0), at(-1, 0))"
IN_TURN = "for op in [send, receive][:: 1 if partner in half else -1]: op.op(op.tensor, partner).wait()"

WRONG = [
    ("6.1", "bits-for-bytes", {" / 8": ""}),
    ("6.1", "both-directions", {" / 2": ""}),
    ("6.1", "taper-ignored", {"min(down, up)": "down"}),
    ("6.1", "spare-uplinks", {"min(down, up)": "up"}),
    ("6.2", "cut-twice", {" if n % 2 or 0 in half": ""}),
    ("6.2", "cuts-missing", {"n % 2 or ": ""}),
    ("6.2", "not-a-half", {"n // 2": "n - 1"}),
    ("6.2", "wrong-type", {"[list(half) for": "[(list(half), list({*range(n)} - {*half})) for"}),
    ("6.3", "called-too-soon", {"timer(transfer)": "timer(transfer())"}),
    ("6.3", "both-directions", {"len(half) * size": "2 * len(half) * size"}),
    ("6.3", "one-pair", {"len(half) * size": "size"}),
    ("6.3", "elements-for-bytes", {"torch.uint8": "torch.float32"}),
    ("6.3", "timer-misused", {"timer(transfer)": "(timer(transfer) if partner is not None else 1)"}),
    ("6.3", "not-timed", {"timer(transfer)": "timer([work.wait() for work in transfer() or []].clear)"}),
    ("6.3", "wrong-device", {", device=runtime.device()": ""}),
    ("6.4", "pod-revisited", {KEY: "leaf_of[node]"}),
    ("6.4", "leaf-revisited", {KEY: "pod_of[node]"}),
    ("6.4", "not-an-order", {"sorted(range(len(leaf_of)),": "sorted(range(1, len(leaf_of)),"}),
    (
        "6.4",
        "wrong-type",
        {"range(len(leaf_of))": "np.arange(float(len(leaf_of)))", "[node]": "[int(node)]"},
    ),
    ("6.5", "one-step-only", {ON_RAIL: "passed"}),
    ("6.5", "crossed-rails", {IN_NODE: "tensor", ON_RAIL: "exchange(passed, at(1, 1), at(-1, -1))"}),
    ("6.5", "wrong-way", {IN_NODE: "exchange(tensor, at(0, -1), at(0, 1))"}),
    ("6.3", "not-across", {"    others = ": "    half = list(range(len(half)))\n    others = "}),
    ("6.3", "took-turns", {"return dist.batch_isend_irecv([send, receive])": IN_TURN}),
    ("6.3", "wrong-size", {"zeros(size,": "zeros(size // 2,"}),
    ("6.5", "wrong-way", {ON_RAIL: "exchange(passed, at(-1, 0), at(1, 0))"}),
    (
        "6.5",
        "machine-ranks",
        {"def diagonal": "machine = runtime.machine()\ndef diagonal", "dist.get_world_size()": "machine.ranks"},
    ),
]

ALSO_RIGHT = [
    ("6.2", {"0 in half": "0 not in half"}),
    ("6.3", {"timer(transfer)": "timer(lambda: [work.wait() for work in transfer() or []])"}),
    ("6.5", {"at(0, 1), at(0, -1)": "at(1, 0), at(-1, 0)", ON_RAIL: "exchange(passed, at(0, 1), at(0, -1))"}),
]
