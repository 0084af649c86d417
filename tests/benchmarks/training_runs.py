"""Prints the table that the step-time model is fitted to, from a folder of published measurements.

python tests/benchmarks/training_runs.py MEASUREMENTS > runs.csv
coursekit refit runs.csv --install
"""

import csv
import math
import sys
import tempfile
from pathlib import Path

from coursekit import specs

# Our columns, and those of models.csv.
SHAPE = {name: name for name in ("layers", "hidden", "heads", "kv_heads", "head_dim", "vocab", "experts")}
SHAPE |= {"experts_per_token": "active_experts", "expert_hidden": "expert_ffn", "ffn_hidden": "expert_ffn"}
# `coursekit plan` has no options for these, so what they change counts among its errors.
UNMODELLED = ("etp", "ep_overlap", "mtp_layers", "dispatcher", "routing")
# Here "selective" is never Megatron-LM's default, and repeats little. "moe" repeats most of a layer.
RECOMPUTE = {"selective": "none", "moe": "full"}


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def runs(folder, scratch):
    for row in read(folder / "training.csv"):
        # llm-foundry's configurations of the time set attn_impl to triton, a kernel of the first generation.
        yield row | {"attention": "early-flash" if row["site"] == "foundry" else ""}
    slower_h100 = scratch / "h100-hbm2e.toml"
    slower_h100.write_text('base = "h100-sxm"\n[accelerator]\nmemory = "96 GiB"\nmemory_bandwidth = "2.4 TB/s"\n')
    models = {row["model"]: row for row in read(folder / "models.csv")}
    for row in read(folder / "training-modern.csv"):
        if row["model"] not in specs.table("llms").rows:
            row |= {ours: models[row["model"]][theirs] for ours, theirs in SHAPE.items()}
        yield {name: value for name, value in row.items() if name not in UNMODELLED} | {
            "system": row["system"].replace("h100-sxm-hbm2e", str(slower_h100)),
            "recompute": RECOMPUTE.get(row["recompute"], row["recompute"]),
            "ep": math.gcd(int(row["ep"]), int(row["dp"])),
            "held_out": 1,
        }


def write(folder, scratch, file):
    rows = list(runs(folder, scratch))
    writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)


if __name__ == "__main__":
    write(Path(sys.argv[1]), Path(tempfile.mkdtemp()), sys.stdout)
