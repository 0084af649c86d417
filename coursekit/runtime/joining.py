"""Making the process group, in the order that NCCL requires. Every way of starting ranks ends here."""

import contextlib
import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def join(store: Any, rank: int, ranks: int, *, gpu: int | None, timeout: timedelta) -> None:
    """Follow this with a collective: with that as the group's first call, a batch of sends need not involve all."""
    if gpu is None:
        calm_scheduling()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    else:
        device = torch.device("cuda", gpu)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks, timeout=timeout, device_id=device)


def calm_scheduling() -> None:
    """Stop gloo's network thread, which inherits this policy, from pre-empting the thread that it then waits for.

    It spins until the scheduler's next tick when that happens, which adds milliseconds to a small collective.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # some sandboxes refuse
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
