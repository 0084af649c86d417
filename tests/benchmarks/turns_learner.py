"""One learner of turns_benchmark.py. It reads steps from standard input, and answers each with a line of JSON."""

import json
import os
import sys
import time
import zlib
from unittest import mock

import numpy as np

from coursekit import runtime
from coursekit.runtime import detection, turns

TURNS = []


class TimedQueues(turns.GpuQueues):
    """The real queue, with its times noted. Linux's monotonic clock is the same in every process."""

    turn = None

    def join(self):
        asked = time.monotonic()
        super().join()
        self.turn = {"asked": asked, "joined": time.monotonic()}
        TURNS.append(self.turn)

    def is_first(self):
        if first := super().is_first():
            self.turn.setdefault("served", time.monotonic())
        return first

    def close(self):
        if self.turn:
            self.turn["left"] = time.monotonic()
        super().close()


def own_numbers(learner, rank):
    return np.random.default_rng([learner, rank]).integers(0, 1 << 40, 1 << 17)


def expected_checksum(learner, ranks):
    return zlib.crc32(sum(own_numbers(learner, rank) for rank in range(ranks)).tobytes())


def add_up(rank, learner):
    import torch
    import torch.distributed as dist

    device = runtime.device()
    total = torch.from_numpy(own_numbers(learner, rank)).to(device)
    dist.all_reduce(total)
    checksum = zlib.crc32(total.cpu().numpy().tobytes())
    free, size = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)
    return checksum, time.monotonic(), size - free


def ready(learner):
    detection.torch_facts(False, None)  # imports torch, and touches no GPU
    return {}


def probe(learner):
    with mock.patch.dict(os.environ, COURSEKIT_TURNS="off"):
        detection.torch_facts(True, os.environ.get("CUDA_VISIBLE_DEVICES"))
    return {}


def run(learner):
    results = runtime.run(add_up, learner)
    checksums, ran, gpu_memory = zip(*results, strict=True)
    turns = [{"left": time.monotonic()} | turn for turn in TURNS]
    return {"label": results.label, "checksums": checksums, "ran": ran[0], "gpu_memory": gpu_memory[0], "turns": turns}


def answer(step):
    try:
        facts = step(int(sys.argv[1]))
    except Exception as error:
        facts = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps({"step": step.__name__} | facts), flush=True)


if __name__ == "__main__":
    turns.GpuQueues = TimedQueues
    answer(ready)
    for line in sys.stdin:
        answer({"probe": probe, "run": run}[line.strip()])
