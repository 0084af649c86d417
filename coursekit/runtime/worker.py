"""The life of one rank: join the group, then run calls until it is killed."""

import gc
import os
import socket
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from coursekit.provenance import Origin
from coursekit.runtime import detection, shipping
from coursekit.runtime import rank as inside
from coursekit.runtime.capture import capture
from coursekit.runtime.emulation.installing import join_refereed
from coursekit.runtime.frames import is_library, traceback_frames
from coursekit.runtime.joining import join
from coursekit.runtime.messages import Call, Raised, RankFiles, Reply, receive, send
from coursekit.runtime.plans import Plan
from coursekit.runtime.residue import Inspector

# The caller enforces deadlines. torch's own would crash the process and explain nothing.
_NO_TIMEOUT = timedelta(days=7)


def serve(channel: socket.socket, plan: Plan, rank: int, folder: Path) -> None:
    files = RankFiles(folder, rank)
    prints = capture(files)
    # NCCL expands %h and %p in this name.
    settings = plan.rank_settings(rank) | {"NCCL_DEBUG_FILE": str(files.nccl_log).replace("%", "%%")}
    _set_environment(receive(channel) | settings)
    # Forks would otherwise all draw the same numbers, as separately started ranks do not.
    torch.default_generator.seed()
    np.random.seed()
    # Python takes a helper edited twice in one second for unchanged, if it has cached the first version.
    sys.dont_write_bytecode = True
    try:
        if plan.origin is not None:
            store = dist.FileStore(plan.store or str(folder / "store"), plan.ranks)  # type: ignore[attr-defined]
            if plan.refereed:
                paced = plan.origin is Origin.EMULATED
                inside.client = join_refereed(store, channel, rank, plan.ranks, paced=paced, timeout=_NO_TIMEOUT)
            else:
                join(store, rank, plan.ranks, gpu=plan.gpus[rank] if plan.gpus else None, timeout=_NO_TIMEOUT)
        # Two stages, so that a slow start can be told from a link that carries nothing.
        send(channel, Reply())
        receive(channel)
        if plan.origin is not None and not plan.refereed:
            inside.check_group(rank)
    except Exception as error:
        send(channel, Reply(raised=_raised(error)))
        receive(channel)  # staying alive keeps the peers from reporting a closed connection instead
        return
    inspector = Inspector(backend=plan.backend if plan.origin else None, client=inside.client)
    threads = torch.get_num_threads()
    send(channel, Reply())
    while True:
        call: Call = receive(channel)
        started = time.time_ns()
        prints.begin_call()
        value, raised = b"", None
        try:
            _adopt_surroundings(call, settings, threads)
            value = execute(call.payload, rank)
        except BaseException as error:
            raised = _raised(error)
        send(channel, Reply(value, raised, inspector.inspect(started)))
        del call, value
        if plan.gpus and raised is None:
            _release_gpu_memory()


def execute(payload: bytes, rank: int) -> bytes:
    function, args, classes = shipping.unpack_call(payload)
    if inside.client:
        inside.client.begin_call()
    value = function(rank, *args)
    if inside.client:
        inside.client.end_call()
    _finish_gpu_work()
    try:
        return shipping.pack_result(value, classes)
    except Exception as error:
        raise TypeError(
            f"the value that this rank returned cannot be sent back: {error}. Return tensors, numbers or plain data."
        ) from None


def _finish_gpu_work() -> None:
    """NCCL calls return once queued, so a mismatch shows only here. Reports recognise this function by name."""
    inside.synchronize()


def _adopt_surroundings(call: Call, settings: Mapping[str, str], threads: int) -> None:
    """Make a warm rank behave like one started just now."""
    _set_environment(call.environment | dict(settings))
    os.chdir(call.folder)
    sys.path[:] = call.import_path
    # A helper may have been written since the last call. Libraries' folders are many, and Python notices those itself.
    for folder in (call.folder, *call.import_path):
        if not is_library(f"{folder}/"):
            sys.path_importer_cache.pop(folder, None)
    detection.known_inside_rank = call.machine
    torch.set_grad_enabled(True)
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def _set_environment(wanted: Mapping[str, str]) -> None:
    current = dict(os.environ)
    if current == wanted:
        return
    for name in current.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - current.items())


def _release_gpu_memory() -> None:
    """An idle rank must not hold gigabytes that another group, or another learner, needs."""
    if torch.cuda.memory_allocated():
        gc.collect()
    torch.cuda.empty_cache()


def _raised(error: BaseException, depth: int = 0) -> Raised:
    when = time.time()
    frames = traceback_frames(error)
    try:
        message = str(error)
    except Exception:
        message = "(its message could not be printed)"
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return Raised(
        type(error).__name__, message, frames, when, _raised(cause, depth + 1) if cause and depth < 2 else None
    )
