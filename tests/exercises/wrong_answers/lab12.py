"""Edits of lab 12's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

EVERY_LINE = "[*grid, *zip(*grid, strict=True)]"
SLICE = ".chunk(tp, dim)[index]"
BY_NODE = "sorted(range(len(node_of)), key=lambda rank: node_of[rank])"
SUM = "dist.all_reduce(total, group=group)"
ONE_LAYOUT = "Layout(tp=4, pp=4, dp=64, virtual_stages=2, zero_stage=1)"  # right for most jobs

WRONG = [
    ("12.1", "two-all-reduces", {"4 * 2": "2 * 2"}),
    ("12.1", "ddp-for-fsdp", {"3 * (dp": "2 * (dp"}),
    ("12.1", "whole-batch", {"tokens / dp": "tokens"}),
    ("12.1", "tokens-split-by-tp", {"tokens / dp": "tokens / dp / tp"}),
    ("12.1", "whole-weights", {"**2 / tp": "**2"}),
    ("12.1", "no-bus-factor", {"(tp - 1) / tp": "1", "(dp - 1) / dp": "1"}),
    ("12.1", "values-for-bytes", {" * value_bytes": ""}),
    ("12.2", "swapped", {"tuple(mine)": "mine[::-1]"}),
    ("12.2", "own-groups-only", {EVERY_LINE: f"[line for line in {EVERY_LINE} if dist.get_rank() in line]"}),
    ("12.2", "not-my-group", {"if dist.get_rank() in members": "if grid[0][0] in members"}),
    ("12.2", "wrong-members", {"mine = []": "mine, grid = [], np.sort(grid, None).reshape(len(grid), -1).tolist()"}),
    ("12.3", "wrong-axis", {"[opening, closing]": "[closing, opening]"}),
    ("12.3", "wrong-share", {SLICE: ".chunk(2, dim)[index % 2]"}),
    ("12.3", "not-split", {"attention.key, ": ""}),
    ("12.3", "same-slice", {"[index]": "[0]"}),
    ("12.3", "mismatched-slices", {SLICE: ".index_select(dim, torch.arange(index, linear.weight.shape[dim], tp))"}),
    ("12.4", "no-forward-sum", {"return summed(share)": "return share"}),
    ("12.4", "no-backward-sum", {"Enter.apply(x)": "x"}),
    ("12.4", "summed-twice", {"return whole": "return summed(whole)"}),
    ("12.4", "averaged", {"return total": "return total / dist.get_world_size(group)"}),
    ("12.4", "wrong-group", {", group=group": ""}),
    ("12.4", "wrong-value", {"return Leave": "return x + Leave"}),
    ("12.4", "missing-wait", {"group=group": "group=group, async_op=True"}),
    ("12.4", "detached", {"Enter.apply(x)": "x.detach()"}),
    ("12.5", "assumes-order", {BY_NODE: "list(range(len(node_of)))"}),
    ("12.5", "not-a-partition", {BY_NODE: "sorted(node_of)"}),
    ("12.5", "split-group", {"order[start : start + tp]": "order[start // tp :: len(order) // tp]"}),
    ("12.6", "does-not-fit", {" if each.memory.fits": " if not each.memory.fits"}),
    ("12.6", "does-not-fit", {"    found = []": f"    return {ONE_LAYOUT}\n    found = []"}),
    ("12.6", "wrong-size", {"gpus // (tp * pp)": "gpus // tp"}),
    ("12.6", "tp-leaves-domain", {"(2, 4, 8)": "(32,)"}),
    ("12.6", "too-slow", {"**settings": 'recompute="full", **settings'}),
    ("12.6", "wrong-type", {").layout": ")"}),
]

ALSO_RIGHT = [
    ("12.2", {"tuple(mine)": "mine"}),
    ("12.3", {"[index]": "[tp - 1 - index]"}),
    ("12.4", {SUM: "dist.all_reduce(total, group=group, async_op=True).wait()"}),
    (
        "12.5",
        {"[order[start : start + tp] for start in range(0, len(order), tp)]": "np.reshape(order, (-1, tp))"},
    ),
]
