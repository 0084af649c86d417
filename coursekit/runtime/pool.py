"""The groups that this process keeps warm between calls.

A group is replaced when a module that it imported has been edited; when a variable that is read at its start has
changed; when a call made a sub-group, left an operation unmatched or failed (unless as an unsolved exercise does); and
when another learner has wanted its GPUs.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from coursekit.runtime.config import GroupConfig, inheritable
from coursekit.runtime.emulation.coordinator import Coordinator
from coursekit.runtime.errors import RunError
from coursekit.runtime.forkserver import AnyLauncher, Launcher, require_support, working_folder
from coursekit.runtime.group import RankGroup
from coursekit.runtime.messages import FunctionCall
from coursekit.runtime.rank import check_group
from coursekit.runtime.turns import Turns, claim_for

START_SECONDS = 180.0
FIRST_CALL_SECONDS = 20.0  # at least; a new group's first all-reduce otherwise gets the call's own timeout
IDLE_SECONDS = 300.0
# Each GPU rank holds a CUDA context of several hundred megabytes. A CPU rank costs about twelve.
_MOST_GPU_GROUPS = 2
_MOST_CPU_GROUPS = 4
_MOST_KEPT_RANKS = 16
_CHECK_SECONDS = 5.0


class Finished(NamedTuple):
    values: list[Any]
    output: tuple[str, ...]
    nccl_log: tuple[str, ...]


class Pool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._launcher: AnyLauncher | None = None
        self._groups: dict[GroupConfig, RankGroup] = {}  # least recently used first
        self._slow_imports: set[str] = set()
        self._idle_timer: threading.Timer | None = None
        self._claimants: set[GroupConfig] = set()  # the groups that run only in a turn
        self._turns = Turns(self._lock, lambda: self._stop_groups(self._claimants.__contains__))

    def call(
        self,
        config: GroupConfig,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        *,
        timeout: float,
        start_timeout: float = START_SECONDS,
        machine: Any = None,
        environment: dict[str, str] | None = None,
        keep: bool = True,
        coordinator: Coordinator | None = None,
        probing: bool = False,
    ) -> Finished:
        """`probing` means that the function starts CUDA on every visible GPU, though the config names none."""
        if self._launcher is None:
            require_support()
        from coursekit.runtime import pickling

        payload, classes = pickling.pack_call(function, args)
        call = FunctionCall(payload, working_folder(), list(sys.path), environment or inheritable(os.environ), machine)
        with self._lock, self._access(config, timeout, probing):
            try:
                group = self._group_for(config, call, start_timeout, timeout)
                try:
                    values, output, nccl_log = group.call(call, timeout, coordinator)
                except RunError:
                    if group.in_step:
                        with contextlib.suppress(RunError):
                            check = replace(call, payload=pickling.pack_call(check_group, ())[0])
                            group.call(check, _CHECK_SECONDS, coordinator and Coordinator(config.ranks))
                    raise
                finally:
                    self._slow_imports |= group.slow_imports
            finally:
                if config in self._groups and not (keep and self._groups[config].in_step):
                    self._groups.pop(config).stop()
                self._watch_for_idleness()
        return Finished([pickling.unpack_result(value, classes) for value in values], output, nccl_log)

    def close(self) -> None:
        with self._lock:
            self._stop_groups()
            self._turns.leave()
            self._claimants.clear()
            self._slow_imports.clear()
            launcher, self._launcher = self._launcher, None
            if launcher:
                launcher.close()
            if self._idle_timer:
                self._idle_timer.cancel()
                self._idle_timer = None

    @contextlib.contextmanager
    def _access(self, config: GroupConfig, timeout: float, probing: bool) -> Iterator[None]:
        """The right to use the hardware, for one call."""
        claim = claim_for(config, os.environ, probing=probing)
        if claim:
            self._launcher_for(config)  # nobody should wait while this learner imports torch
            self._claimants.add(config)
        with self._turns.during(claim):
            yield

    def _stop_groups(self, chosen: Callable[[GroupConfig], bool] = lambda _: True) -> None:
        for config in list(filter(chosen, self._groups)):
            self._groups.pop(config).stop()

    def _group_for(self, config: GroupConfig, call: FunctionCall, start_timeout: float, timeout: float) -> RankGroup:
        if config in self._groups:
            group = self._groups[config] = self._groups.pop(config)
            # A GPU rank that died with its server keeps its channel open until the driver lets go.
            if self._launcher and self._launcher.running and group.can_run(call):
                return group
            self._groups.pop(config).stop()
        most = _MOST_GPU_GROUPS if config.gpus else _MOST_CPU_GROUPS
        while self._groups and (
            len(self._groups) >= most or sum(kept.ranks for kept in self._groups) + config.ranks > _MOST_KEPT_RANKS
        ):
            self._groups.pop(next(iter(self._groups))).stop()
        try:
            return self._start(config, call, start_timeout, timeout)
        except RunError as error:
            # A GPU that is nearly full, or in exclusive mode, may have room once the kept groups have left it.
            if not (
                config.gpus and error.rank is not None and any(kept.gpus for kept in self._groups if kept != config)
            ):
                raise
            self._stop_groups()
            return self._start(config, call, start_timeout, timeout)

    def _start(self, config: GroupConfig, call: FunctionCall, start_timeout: float, timeout: float) -> RankGroup:
        launcher = self._launcher_for(config)
        # GPU groups that gave way to another learner will be back, and would need a new server.
        needed_for_gpus = launcher.built_for_gpus and any(kept.gpus for kept in (*self._groups, *self._claimants))
        if not (_may_use_cuda(config) or needed_for_gpus):
            launcher.preload(self._slow_imports | call.slow_imports)
        group = self._groups[config] = RankGroup(launcher, config)
        group.start(call.environment, start_timeout, min(start_timeout, max(timeout, FIRST_CALL_SECONDS)))
        return group

    def _launcher_for(self, config: GroupConfig) -> AnyLauncher:
        launcher = self._launcher
        # Only torch itself is known to import without starting CUDA, so GPU ranks get a server that holds no more.
        if (
            not launcher
            or not launcher.running
            or launcher.settings != config.import_settings
            or (_may_use_cuda(config) and launcher.preloaded and launcher.built_for_gpus)
        ):
            return self._replace_launcher(config.import_settings)
        return launcher

    def _replace_launcher(self, settings: dict[str, str]) -> AnyLauncher:
        self._stop_groups()
        self._turns.leave()
        self._slow_imports.clear()
        old, self._launcher = self._launcher, None
        if old:
            old.close()
        self._launcher = Launcher(settings)
        return self._launcher

    def _watch_for_idleness(self) -> None:
        if self._idle_timer is None and (expiry := self._next_expiry()) is not None:
            self._idle_timer = threading.Timer(expiry - time.monotonic(), self._on_idle_timer)
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def _on_idle_timer(self) -> None:
        with self._lock:
            self._idle_timer = None
            self._stop_what_is_idle()
            self._watch_for_idleness()

    def _next_expiry(self) -> float | None:
        return min((group.last_used + IDLE_SECONDS for group in self._groups.values()), default=None)

    def _stop_what_is_idle(self) -> None:
        self._stop_groups(lambda config: time.monotonic() - self._groups[config].last_used >= IDLE_SECONDS)
        if not self._groups:
            self._turns.leave()


def _may_use_cuda(config: GroupConfig) -> bool:
    return bool(config.gpus) or config.origin is None


P = TypeVar("P", bound=Pool)
_pools: dict[tuple[int, type[Pool]], Pool] = {}


def pool_of(kind: type[P]) -> P:
    """This process's pool of that kind. A forked child must not talk to its parent's ranks."""
    key = os.getpid(), kind
    return cast(P, _pools.get(key) or _pools.setdefault(key, kind()))


def pool() -> Pool:
    """The pool of ranks on this machine."""
    return pool_of(Pool)


def _own_pools() -> list[Pool]:
    return [kept for (pid, _), kept in list(_pools.items()) if pid == os.getpid()]


def shutdown() -> None:
    """End every process and Slurm job that the runtime keeps, which frees their GPUs. The next run starts afresh."""
    for kept in _own_pools():
        kept.close()


@atexit.register
def _close_unless_busy() -> None:
    """A thread may still be inside a run. The server then cleans up by itself, once this process has gone."""
    for kept in _own_pools():
        if kept._lock.acquire(blocking=False):
            try:
                kept.close()
            finally:
                kept._lock.release()
