"""Edits of lab 13's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

PATTERN = "1.0 + torch.arange(length, device=runtime.device()) % 1009"
COMPARE = "(tensor != pattern * n * (n + 1) / 2)"
NICS = "[(0, 2), (1, 3), (4, 6), (5, 7)]"

WRONG = [
    ("13.1", "bits-for-bytes", {" / 8": ""}),
    ("13.1", "one-nic", {"nics * ": ""}),
    ("13.1", "both-directions", {" / 2": ""}),
    ("13.1", "scale-up-ignored", {"headline_gbytes / 2": "1e9"}),
    ("13.1", "eight-nics", {"nics * ": "8 * "}),
    ("13.2", "culprit-missed", {"0.8 *": "0.55 *"}),
    ("13.2", "innocent-blamed", {"0.8 *": "0.97 *"}),
    ("13.2", "innocent-blamed", {"max(own": "min(own"}),
    ("13.2", "culprit-missed", {"max(rates.values())": "np.median(list(rates.values()))"}),
    ("13.2", "wrong-type", {"    return ": "    return [list(pair) for pair in rates] or "}),
    ("13.3", "ranks-disagree", {"dist.all_reduce(wrong)": "pass"}),
    ("13.3", "misplacement-missed", {PATTERN: "torch.ones(length, device=runtime.device())"}),
    ("13.3", "idle-missed", {PATTERN: "torch.zeros(length, device=runtime.device())"}),
    ("13.3", "sender-missed", {"(rank + 1)": "1", " * (n + 1) / 2": ""}),
    ("13.3", "dropout-missed", {"(rank + 1)": "rank", "(n + 1)": "(n - 1)"}),
    ("13.3", "false-alarm", {"(n + 1) / 2": "n"}),
    ("13.3", "corruption-missed", {COMPARE: f"{COMPARE}[::2]"}),
    ("13.3", "corruption-missed", {COMPARE: f"{COMPARE}[1::2]"}),
    ("13.3", "corruption-missed", {"dist.all_reduce(wrong)": "dist.broadcast(wrong, n - 1)"}),
    ("13.3", "suspect-unused", {"    all_reduce(tensor)": "    dist.all_reduce(tensor)"}),
    ("13.3", "bad-tensor", {"arange(length,": "arange(10,"}),
    ("13.3", "bad-tensor", {"    all_reduce(tensor)": "    all_reduce([tensor])"}),
    ("13.4", "wrong-value", {"(everyone, settings)": "(everyone, settings['nccl'])"}),
    ("13.4", "wrong-value", {"!= usual]": "!= usual][:1]"}),
    ("13.4", "rank-zero-trusted", {"max(everyone, key=everyone.count)": "everyone[0]"}),
    ("13.4", "wrong-value", {"max(everyone, key=everyone.count)": "settings"}),
    ("13.5", "over-budget", {"    nvlinks = ": "    [measure([(0, 1)]) for _ in range(3)]\n    nvlinks = "}),
    ("13.5", "fault-missed", {"[(0, 4)]": "[(0, 2)]"}),
    ("13.5", "fault-missed", {NICS: "[(0, 2), (4, 6)]"}),
    ("13.5", "fault-missed", {"0.8 *": "0.6 *"}),
    ("13.5", "wrong-type", {'return "nic"': 'return "NIC"'}),
    ("13.5", "bad-pairs", {NICS: "[]"}),
    ("13.5", "wrong-place", {"a if is_slow": "a if True or is_slow"}),
    ("13.5", "wrong-layer", {"(0, 2), (1, 3), (4, 6), (5, 7)": "(0, 4), (1, 5), (2, 6), (3, 7)"}),
    ("13.5", "bad-pairs", {"measure(pairs)": "measure(pairs[0])"}),
]

ALSO_RIGHT = [
    ("13.3", {PATTERN: "torch.arange(1.0, length + 1, device=runtime.device())"}),
    ("13.4", {"max(everyone, key=everyone.count)": "sorted(everyone, key=str)[len(everyone) // 2]"}),
]
