"""Edits of lab 11's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

QUEUE = "max(free, ready_at) + duration"
SEND = "dist.all_reduce(flat, async_op=True)"
TURN = "while len(sent) < len(buckets) and all(id(each) in arrived for each in buckets[len(sent)]):"
QUIET = "(loss_of(model, batch) / len(micro_batches)).backward()"

WRONG = [
    ("11.1", "no-queue", {QUEUE: "max(free, ready_at + duration)"}),
    ("11.1", "sent-before-ready", {QUEUE: "max(free, ready[0]) + duration"}),
    ("11.1", "last-bucket-only", {"free - ready[-1]": "durations[-1]"}),
    ("11.1", "no-overlap", {"free - ready[-1]": "sum(durations)"}),
    ("11.1", "end-for-tail", {"free - ready[-1]": "free"}),
    ("11.2", "forward-order", {"reversed(weights)": "weights"}),
    ("11.2", "values-for-bytes", {"weight.nbytes": "weight.numel()"}),
    ("11.2", "wrong-boundary", {">= limit": "> limit"}),
    ("11.2", "weights-lost", {"[bucket for bucket in buckets if bucket]": "buckets[:-1]"}),
    ("11.2", "empty-bucket", {" if bucket]": "]"}),
    ("11.3", "sum-for-mean", {" / dist.get_world_size()": ""}),
    ("11.3", "not-copied-back", {"weight.grad.copy_(": "("}),
    ("11.3", "missing-wait", {"handle.wait()": "pass"}),
    ("11.3", "blocking", {SEND: "dist.all_reduce(flat)", "handle.wait()": "pass"}),
    ("11.3", "no-overlap", {TURN: "while len(sent) < len(buckets) and len(arrived) == len(hooks):"}),
    ("11.3", "hooks-left", {"hook.remove()": "pass"}),
    ("11.3", "not-one-per-bucket", {SEND: f"(dist.all_reduce(flat.clone()), {SEND})[1]"}),
    ("11.3", "out-of-order", {"set(), []": "set(), []; buckets.sort(key=lambda bucket: -bucket[0].numel())"}),
    ("11.3", "wrong-gradient", {"in buckets[len(sent)]])": "in buckets[len(sent)][::-1]])"}),
    ("11.4", "too-late", {"> depth": "> 0"}),
    ("11.4", "too-early", {"> depth": "> len(shards)"}),
    ("11.4", "blocking", {", async_op=True": "", "handle.wait()": "pass"}),
    ("11.4", "missing-wait", {"handle.wait()": "pass"}),
    ("11.4", "layers-lost", {"in shards:": "in shards[:-1]:"}),
    ("11.4", "wrong-values", {"popleft()": "pop()"}),
    ("11.5", "exposed-for-hidden", {"return hidden": "return 1 - hidden"}),
    ("11.5", "share-of-compute", {"np.diff(communication)": "np.diff(compute)"}),
    ("11.5", "seconds-for-share", {" / np.diff(communication).sum()": ""}),
    ("11.5", "negative-overlap", {".clip(0)": ""}),
    ("11.5", "wrong-value", {".clip(0).sum()": ".clip(0).max()"}),
    ("11.6", "synced-every-time", {"with model.no_sync():": "if True:"}),
    ("11.6", "sum-for-mean", {" / len(micro_batches)": ""}),
    ("11.6", "never-synced", {"[:-1]": "", "(loss_of(model, micro_batches[-1]) / len(micro_batches)).backward()": ""}),
    ("11.6", "divided-twice", {"/ len(micro_batches)": "/ len(micro_batches) / dist.get_world_size()"}),
    ("11.6", "wrong-gradient", {"/ len(micro_batches)": "/ max(len(micro_batches), 4)"}),
    ("11.6", "wrong-gradient", {QUIET: f"model.zero_grad(); {QUIET}"}),
]

ALSO_RIGHT = [
    ("11.2", {"weight.nbytes": "weight.numel() * weight.element_size()"}),
    (
        "11.3",
        {" / dist.get_world_size()": "", SEND: "dist.all_reduce(flat.div_(dist.get_world_size()), async_op=True)"},
    ),
    ("11.3", {"    loss.backward()": "    loss.backward(); dist.barrier()"}),
    ("11.4", {"shard.new_empty(": "torch.empty(device=runtime.device(), size=[", "len(shard))": "len(shard)])"}),
]
