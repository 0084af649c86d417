"""Edits of lab 5's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

ON_RAIL = "dist.all_reduce(shard, group=rail)"

WRONG = [
    ("5.1", "bits-for-bytes", {" / 8": ""}),
    ("5.1", "one-nic", {"nics * ": ""}),
    ("5.1", "pipelined", {"inside + outside": "max(inside, outside)"}),
    ("5.1", "one-lap-outside", {"2 * (nodes": "(nodes"}),
    ("5.1", "missing-giga", {"gbytes * 1e9": "gbytes", "gbits * 1e9": "gbits"}),
    ("5.1", "many-ranks", {"(gpus_per_node - 1) / gpus_per_node": "1", "(nodes - 1) / nodes": "1"}),
    ("5.2", "not-made-by-all", {"dist.new_group(row) for": "dist.get_rank() in row and dist.new_group(row) for"}),
    ("5.2", "swapped", {"nodes[node], rails[local]": "rails[local], nodes[node]"}),
    ("5.2", "not-a-member", {"nodes[node]": "nodes[0]"}),
    ("5.2", "wrong-members", {"rails[local]": "dist.group.WORLD"}),
    ("5.3", "leaders-only", {"dist.broadcast(tensor, src=leader, group=node)": "pass"}),
    ("5.3", "nodes-not-joined", {"dist.all_reduce(tensor, group=rail)": "pass"}),
    ("5.3", "too-much-crosses", {"dist.get_rank() == leader": "True"}),
    ("5.4", "nodes-not-joined", {ON_RAIL: "pass"}),
    ("5.4", "wrong-value", {ON_RAIL: "dist.all_reduce(shard)"}),
    ("5.4", "unchanged", {"into_tensor(tensor,": "into_tensor(tensor.clone(),"}),
    ("5.4", "too-much-crosses", {"shard = ": "dist.all_reduce(tensor); return; shard = "}),
    ("5.4", "missing-wait", {"group=rail": "group=rail, async_op=True"}),
    ("5.4", "wrong-device", {"tensor.new_empty": "torch.empty"}),
    ("5.5", "not-the-slowest", {"max(": "min("}),
    ("5.5", "gpudirect-missed", {'"GDRDMA" in via': "True"}),
    ("5.5", "not-a-connection", {'via.startswith("NET/Socket")': '"NET/Socket" in log'}),
    ("5.1", "one-lap", {"inside + outside": "(inside + outside) / 2"}),
    ("5.2", "wrong-members", {"    grid = ": "    gpus_per_node = dist.get_world_size() // 2\n    grid = "}),
    ("5.5", "gpudirect-missed", {'"GDRDMA" in via': 'via.endswith("GDRDMA")'}),
    ("5.5", "misnamed", {'startswith("NET")': 'startswith("NET/IB")', "via[:3]": '"SHM" if "SHM" in via else "P2P"'}),
    ("5.5", "not-the-slowest", {"max(names,": "max(names[-1:],"}),
]

ALSO_RIGHT = [
    ("5.3", {"dist.reduce(tensor, dst=leader,": "dist.all_reduce(tensor,"}),
    ("5.4", {"dist.all_gather_into_tensor(tensor,": "dist.all_gather(list(tensor.split(len(shard))),"}),
]
