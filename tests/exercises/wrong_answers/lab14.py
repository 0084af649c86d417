"""Edits of lab 14's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

CABLES = "nics + (tiers - 1) * nics / oversubscription"
SEARCH = "    options = ["
EXACT = "(tensor != expected).sum()"
SHORT = "rate < (1 - tolerance) * promised[name]"
TRIALS = '{"inside": inside, "across": across}'


def choosing(choices):
    return {SEARCH: f"    return {choices}\n{SEARCH}"}


WRONG = [
    ("14.1", "one-end", {"2 * cables": "cables"}),
    ("14.1", "taper-ignored", {" / oversubscription": ""}),
    ("14.1", "nics-tapered", {CABLES: "tiers * nics / oversubscription"}),
    ("14.1", "tapered-twice", {CABLES: "sum(nics / oversubscription**level for level in range(tiers))"}),
    ("14.1", "wrong-value", {"(tiers - 1)": "2"}),
    ("14.2", "cannot-build", choosing({"rails": "no"})),
    ("14.2", "over-budget", choosing({})),
    ("14.2", "too-thin", choosing({"oversubscription": 15})),
    ("14.2", "too-slow", choosing({"nics_per_node": 4, "rails": False})),
    ("14.2", "cannot-build", choosing({"tiers": 1})),
    ("14.2", "cannot-build", choosing({"switch": "4096x400Gb/s"})),
    ("14.2", "cannot-build", choosing({"cable_lengths": [1, 1]})),
    ("14.2", "wrong-type", choosing("brief.build()")),
    ("14.3", "all-flows", {"return size": "return len(flows) * size"}),
    ("14.3", "elements-for-bytes", {"torch.uint8": "torch.float32"}),
    ("14.3", "wrong-flows", {"for a, b in flows": "for b, a in flows"}),
    ("14.3", "not-timed", {"timer(transfer)": "(transfer() or timer(lambda: None))"}),
    ("14.3", "wrong-flows", {"b) for a, b in flows if": "b) for a, b in dict(flows).items() if"}),
    ("14.3", "shared-buffer", {"dist.irecv, buffer()": "dist.irecv, outgoing"}),
    ("14.3", "timer-misused", {"timer(transfer)": "(timer(transfer) if ops else 1)"}),
    ("14.3", "wrong-device", {", device=runtime.device()": ""}),
    ("14.4", "false-alarm", {"n * (n + 1)": "n * (n - 1)"}),
    ("14.4", "rank-dropped", {"(rank + 1)": "rank", "n * (n + 1)": "n * (n - 1)"}),
    ("14.4", "rank-repeated", {"(rank + 1)": "1", "n * (n + 1) // 2": "n"}),
    ("14.4", "chunks-swapped", {"% 1009": "% 1"}),
    ("14.4", "one-rank-wrong", {EXACT: "(tensor[:100] != expected[:100]).sum()"}),
    ("14.4", "one-rank-wrong", {EXACT: "(tensor != expected)[count // 2 :].sum()"}),
    ("14.4", "bad-tensor", {"arange(count,": "arange(100,"}),
    ("14.4", "ranks-disagree", {"    dist.all_reduce(wrong)\n": ""}),
    ("14.5", "uplink-untested", {TRIALS: '{"inside": inside}'}),
    ("14.5", "nic-hidden", {TRIALS: '{"across": across}'}),
    ("14.5", "nic-untested", {TRIALS: '{"one": across[:1]}'}),
    ("14.5", "too-many", {TRIALS: "{flow: [flow] for flow in inside + across}"}),
    ("14.5", "empty-trial", {TRIALS: '{"inside": inside, "across": across, "spare": []}'}),
    ("14.5", "wrong-type", {TRIALS: '{"inside": iter(inside), "across": across}'}),
    ("14.5", "bad-flow", {"leaves[i - 1]": "leaves[(i + 2) % len(leaves)]"}),
    ("14.6", "tolerance-as-floor", {"(1 - tolerance)": "tolerance"}),
    ("14.6", "inverted", {"rate <": "rate >="}),
    ("14.6", "first-only", {"promised[name]]": "promised[name]][:1]"}),
    ("14.6", "wrong-value", {"promised[name]": "max(promised.values())"}),
    ("14.6", "false-alarm", {"(1 - tolerance) * ": ""}),
    ("14.6", "faster-fails", {SHORT: "abs(rate / promised[name] - 1) > tolerance"}),
    ("14.6", "averaged", {SHORT: "np.mean([measured[n] / promised[n] for n in measured]) < 1 - tolerance"}),
    ("14.6", "fixed-tolerance", {"(1 - tolerance)": "0.9"}),
]

ALSO_RIGHT = [
    ("14.2", {"key=cost)": "key=cost, reverse=True)"}),
    ("14.3", {"timer(transfer)": "timer(lambda: dist.batch_isend_irecv(ops) if ops else None)"}),
    ("14.4", {"% 1009": "% 1009 * 1.0"}),
    ("14.5", {"leaves[i - 1]": "leaves[(i + 1) % len(leaves)]"}),
]
