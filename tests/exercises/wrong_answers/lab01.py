"""Edits of lab 1's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

REDUCE_GRAD = "dist.all_reduce(parameter.grad)"
DIVIDE = "parameter.grad /= dist.get_world_size()"
BROADCAST = "dist.broadcast(parameter.data, src=0)"
FACTOR = "2 * (ranks - 1) / ranks"

WRONG = [
    ("1.1", "bits-for-bytes", {" / 8": ""}),
    ("1.1", "missing-giga", {" * 1e9": ""}),
    ("1.1", "half-the-bytes", {"2 * parameters": "parameters"}),
    ("1.1", "twice-the-bytes", {"2 * parameters": "4 * parameters"}),
    ("1.1", "buffer-sent-once", {FACTOR: "1"}),
    ("1.1", "large-n-limit", {FACTOR: "2"}),
    ("1.1", "no-overlap", {"2 / 3 *": "0 *"}),
    ("1.1", "hidden-behind-forward", {"2 / 3 *": ""}),
    ("1.1", "faster-than-compute", {"max(0, ": "("}),
    ("1.1", "bits-for-bytes+no-overlap", {" / 8": "", "2 / 3 *": "0 *"}),
    ("1.1", "wrong-value", {"2 / 3": "0.5"}),
    ("1.1", "no-return", {"return ": ""}),
    ("1.1", "error", {"link_gbits * 1e9": "link_gbps * 1e9"}),
    ("1.1", "compute-divided", {"size = ": "compute_seconds /= ranks; size = "}),
    ("1.2", "speed-up", {"speed_up / ranks": "speed_up"}),
    ("1.2", "percent", {"speed_up / ranks": "100 * speed_up / ranks"}),
    ("1.2", "upside-down", {"speed_up / ranks": "ranks / speed_up"}),
    ("1.2", "weak-scaling-only", {"speed_up / ranks": "seconds_one / seconds_many"}),
    ("1.2", "strong-scaling-only", {"speed_up / ranks": "seconds_one / seconds_many / ranks"}),
    ("1.2", "wrong-type", {"speed_up / ranks": "f'{speed_up / ranks:.0%}'"}),
    ("1.2", "rounded", {"speed_up / ranks": "round(speed_up / ranks, 2)"}),
    ("1.3", "unchanged", {"parameter.data": "parameter.data.clone()"}),
    ("1.3", "wrong-source", {"src=0": "src=1"}),
    ("1.3", "mixed-weights", {BROADCAST: "dist.all_reduce(parameter.data)"}),
    ("1.3", "some-parameters", {"model.parameters()": "[model[0].weight, model[2].weight]"}),
    ("1.3", "missing-wait", {"src=0": "src=0, async_op=True"}),
    ("1.4", "sum-for-mean", {DIVIDE: "pass"}),
    ("1.4", "no-communication", {REDUCE_GRAD: "pass"}),
    ("1.4", "unchanged", {REDUCE_GRAD: "dist.all_reduce(parameter.grad.clone())", DIVIDE: "pass"}),
    ("1.4", "divided-twice", {DIVIDE: f"{DIVIDE} ** 2"}),
    ("1.4", "root-only", {REDUCE_GRAD: "dist.reduce(parameter.grad, dst=0)"}),
    ("1.4", "weights-changed", {"parameter.grad": "parameter.data", "/=": "*="}),
    ("1.4", "some-parameters", {"model.parameters()": "list(model.parameters())[::2]"}),
    ("1.4", "missing-wait", {REDUCE_GRAD: "dist.all_reduce(parameter.grad, async_op=True)"}),
    ("1.4", "gradients-lost", {REDUCE_GRAD: f"parameter.grad = {REDUCE_GRAD}", DIVIDE: "pass"}),
    ("1.4", "error", {"get_world_size": "world_size"}),
    ("1.4", "fixed-rank-count", {"dist.get_world_size()": "2"}),
    ("1.4", "weights-changed", {"parameter.grad": "parameter.data"}),
    ("1.5", "mean-of-means", {"samples / total.item()": "1 / dist.get_world_size()"}),
    ("1.5", "not-normalised", {"samples / total.item()": "samples"}),
    ("1.5", "divided-by-ranks", {"total.item()": "dist.get_world_size()"}),
    ("1.5", "not-weighted", {"samples / total": "1 / total"}),
    ("1.5", "sum-for-mean", {"dist.all_reduce(total)": "pass"}),
    ("1.5", "wrong-device", {", device=runtime.device()": ""}),
    (
        "1.5",
        "scaled-too-late",
        {"parameter.grad *= share": "pass", REDUCE_GRAD: f"{REDUCE_GRAD}; parameter.grad *= share"},
    ),
    ("1.1", "wrong-value", {"max(0, ": "0 * max(0, "}),
    ("1.4", "fixed-rank-count", {"dist.get_world_size()": "12"}),
    (
        "1.4",
        "machine-ranks",
        {"def average": "machine = runtime.machine()\ndef average", "dist.get_world_size()": "machine.ranks"},
    ),
]

ALSO_RIGHT = [
    ("1.3", {BROADCAST: "dist.broadcast(parameter.detach(), 0, async_op=True).wait()"}),
    ("1.4", {REDUCE_GRAD: "dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)", DIVIDE: "pass"}),
    ("1.4", {REDUCE_GRAD: "dist.reduce(parameter.grad, 0); dist.broadcast(parameter.grad, 0)"}),
    ("1.5", {"[samples]": "[float(samples)]", "total.item()": "total"}),
]
