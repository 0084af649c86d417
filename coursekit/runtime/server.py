"""The fork server: a process that imports torch once, and forks ranks in milliseconds.

It never starts CUDA, which a fork would spoil. It owns the ranks and their folder, and removes both when the
caller goes, however that happens. multiprocessing's fork server would do neither, and re-imports the caller's script.
"""

import contextlib
import gc
import importlib
import os
import re
import select
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from coursekit.provenance import Origin
from coursekit.runtime import worker
from coursekit.runtime.messages import RankFiles, receive, send
from coursekit.runtime.plans import Plan

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_REAP_SECONDS = 20  # a GPU driver can hold a killed process for a while


class Server:
    def __init__(self, control: socket.socket, caller: int) -> None:
        self.control = control
        self.caller = caller
        self.children: dict[int, RankFiles] = {}
        self.on_nccl: set[int] = set()
        self.lifeline, self.lifeline_end = os.pipe()
        self.woken, self.wake = os.pipe()
        os.set_blocking(self.wake, False)
        signal.set_wakeup_fd(self.wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_STOP_SIGNALS):
            signal.signal(number, lambda *_: None)
        self.root = Path(tempfile.mkdtemp(prefix="coursekit-"))

    def serve(self) -> None:
        try:
            send(self.control, self.root)
            # A child that the caller forked may hold the socket open, so the parent's id is watched too.
            while os.getppid() == self.caller:
                ready, _, _ = select.select([self.control.fileno(), self.woken], [], [], 1)
                if self.woken in ready and set(os.read(self.woken, 4096)) & set(_STOP_SIGNALS):
                    return
                self.reap()
                if self.control.fileno() in ready:
                    request, *arguments = receive(self.control)
                    send(self.control, getattr(self, request)(*arguments))
        except (EOFError, ConnectionError):
            pass
        finally:
            self.stop(self.root)

    def preload(self, modules: list[str]) -> None:
        for name in modules:
            # A rank that needs the module will meet the same error, and report it.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        gc.freeze()

    def fork(self, plan: Plan, rank: int, folder: Path) -> int | OSError:
        send(self.control, None)
        _, (descriptor,), _, _ = socket.recv_fds(self.control, 1, 1)
        try:
            pid = os.fork()
            if pid == 0:
                self.become_rank(descriptor, plan, rank, folder)
        except OSError as error:
            return error
        finally:
            os.close(descriptor)
        # Both sides do this, since either may run first. The group lets one signal reach a rank's own children.
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        self.children[pid] = RankFiles(folder, rank)
        if plan.origin in (Origin.NCCL, Origin.NCCL_SHARED_GPU):
            self.on_nccl.add(pid)
        return pid

    def become_rank(self, descriptor: int, plan: Plan, rank: int, folder: Path) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, *_STOP_SIGNALS):
                signal.signal(number, signal.SIG_DFL)
            self.control.close()
            for unused in (self.lifeline_end, self.woken, self.wake):
                os.close(unused)
            os.set_inheritable(descriptor, False)
            # Otherwise a data loader's worker would hold the channel open, and hide this rank's death.
            os.register_at_fork(after_in_child=lambda: os.dup2(0, descriptor))
            threading.Thread(target=self.die_with_server, daemon=True).start()
            worker.serve(socket.socket(fileno=descriptor), plan, rank, folder)
        except BaseException:
            traceback.print_exc(file=sys.__stderr__)
        finally:
            os._exit(1)

    def die_with_server(self) -> None:
        os.read(self.lifeline, 1)
        shutil.rmtree(self.root, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    def ask_for_stacks(self, folder: Path) -> None:
        for pid in self.ranks_in(folder):
            os.kill(pid, signal.SIGUSR1)

    def stop(self, folder: Path) -> None:
        segments = {file for pid in self.on_nccl.intersection(self.ranks_in(folder)) for file in _nccl_segments(pid)}
        for pid in self.ranks_in(folder):
            _kill_group(pid)
        for file in segments:
            with contextlib.suppress(OSError):
                file.unlink()
        deadline = time.monotonic() + _REAP_SECONDS
        while self.ranks_in(folder) and time.monotonic() < deadline:
            time.sleep(0.001)
            self.reap()
        shutil.rmtree(folder, ignore_errors=True)

    def ranks_in(self, folder: Path) -> list[int]:
        return [pid for pid, files in self.children.items() if folder in files.log.parents]

    def reap(self) -> None:
        for pid in list(self.children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                _kill_group(pid)
                self.on_nccl.discard(pid)
                with contextlib.suppress(OSError):
                    self.children.pop(pid).exit_status.write_text(str(os.waitstatus_to_exitcode(status)))


def _nccl_segments(pid: int) -> list[Path]:
    """NCCL removes some of its files in /dev/shm only when it is shut down in good order, and these ranks never are."""
    try:
        return list(map(Path, re.findall(r" (/dev/shm/nccl-\w+)$", Path(f"/proc/{pid}/maps").read_text(), re.M)))
    except OSError:
        return []


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def main(descriptor: int, caller: int) -> NoReturn:
    # Frozen objects are never scanned, so the ranks go on sharing their pages.
    gc.freeze()
    gc.enable()
    Server(socket.socket(fileno=descriptor), caller).serve()
    os._exit(0)
