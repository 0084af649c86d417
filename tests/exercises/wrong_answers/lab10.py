"""Edits of lab 10's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

COUNTS = "dist.all_to_all_single(incoming, outgoing)"
REDUCE = "dist.all_reduce(share)"

WRONG = [
    ("10.1", "bits-for-bytes", {" / 8": ""}),
    ("10.1", "one-copy", {" * top_k": ""}),
    ("10.1", "everything-crosses", {" * (1 - domain_size / ranks)": ""}),
    ("10.1", "numbers-for-bytes", {"2 * tokens": "tokens"}),
    ("10.2", "one-per-layer", {"2 * layers": "layers"}),
    ("10.2", "weights-not-shared", {" / ranks": ""}),
    ("10.2", "latency-shared", {"1e-6": "1e-6 / ranks"}),
    ("10.3", "swapped", {"outgoing.tolist(), incoming.tolist()": "incoming.tolist(), outgoing.tolist()"}),
    ("10.3", "assumed-symmetric", {COUNTS: "incoming = outgoing"}),
    ("10.3", "totals", {COUNTS: "incoming = outgoing.clone(); dist.all_reduce(incoming)"}),
    ("10.3", "wrong-type", {".tolist()": ""}),
    ("10.3", "missing-wait", {"incoming, outgoing)": "incoming, outgoing, async_op=True)"}),
    ("10.3", "wrong-device", {"torch.empty_like(outgoing)": "torch.empty(len(outgoing), dtype=torch.int64)"}),
    ("10.4", "not-sorted", {"tokens[order]": "tokens"}),
    (
        "10.4",
        "unstable-order",
        {"    order = ": "    tokens, destinations = tokens.flip(0), destinations.flip(0); order = "},
    ),
    ("10.4", "wrong-shape", {"return received": "return tokens"}),
    ("10.4", "too-many-bytes", {"    return": "    dist.all_reduce(tokens[:20].clone()); return"}),
    ("10.5", "unweighted", {"weights[..., None] * ": ""}),
    ("10.5", "order-not-restored", {"[order.argsort()]": ""}),
    ("10.5", "order-not-restored", {"order.argsort()": "order"}),
    ("10.5", "mean-for-sum", {".sum(": ".mean("}),
    ("10.5", "wrong-value", {"repeat_interleave(choices.shape[1], dim=0)": "repeat(choices.shape[1], 1)"}),
    ("10.5", "error", {"choices.shape[1], dim": "2, dim"}),
    ("10.6", "no-communication", {REDUCE: "pass"}),
    ("10.6", "residual-summed", {"share = ": "share = x + ", "return x + ": "return "}),
    ("10.6", "residual-lost", {"return x + ": "return "}),
    ("10.6", "missing-wait", {REDUCE: "dist.all_reduce(share, async_op=True)"}),
]

ALSO_RIGHT = [
    (
        "10.5",
        {
            "    returned = ": "    mine = torch.tensor(outgoing, device=tokens.device)\n"
            "    table = [torch.empty_like(mine) for _ in outgoing]\n"
            "    dist.all_gather(table, mine)\n"
            "    incoming = [int(row[dist.get_rank()]) for row in table]\n"
            "    returned = "
        },
    ),
    ("10.3", {COUNTS: "dist.all_to_all_single(incoming, outgoing, async_op=True).wait()"}),
    ("10.6", {"share = ": "share = x * (dist.get_rank() == 0) + ", "return x + ": "return "}),
]
