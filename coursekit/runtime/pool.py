"""The groups that this process keeps warm between calls."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from coursekit.runtime.emulation.referee import Referee
from coursekit.runtime.errors import RunError
from coursekit.runtime.group import Group
from coursekit.runtime.launcher import Launcher, Starter, require_support, working_folder
from coursekit.runtime.messages import Call
from coursekit.runtime.plans import Plan, inheritable
from coursekit.runtime.rank import check_group
from coursekit.runtime.slow_imports import foreseen
from coursekit.runtime.turns.claims import claim_for
from coursekit.runtime.turns.taking import Turns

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
        self._launcher: Starter | None = None
        self._groups: dict[Plan, Group] = {}  # least recently used first
        self._slow_imports: set[str] = set()
        self._idle_timer: threading.Timer | None = None
        self._claimants: set[Plan] = set()  # the groups that run only in a turn
        self._turns = Turns(self._lock, lambda: self._stop_groups(self._claimants.__contains__))

    def call(
        self,
        plan: Plan,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        *,
        timeout: float,
        start_timeout: float = START_SECONDS,
        machine: Any = None,
        environment: dict[str, str] | None = None,
        keep: bool = True,
        referee: Referee | None = None,
        probing: bool = False,
    ) -> Finished:
        """`probing` means that the function starts CUDA on every visible GPU, though the plan names none."""
        if self._launcher is None:
            require_support()
        from coursekit.runtime import shipping

        payload, classes = shipping.pack_call(function, args)
        call = Call(payload, working_folder(), list(sys.path), environment or inheritable(os.environ), machine)
        with self._lock, self._access(plan, timeout, probing):
            try:
                group = self._group_for(plan, call, start_timeout, timeout)
                try:
                    values, output, nccl_log = group.call(call, timeout, referee)
                except RunError:
                    if group.in_step:
                        with contextlib.suppress(RunError):
                            check = replace(call, payload=shipping.pack_call(check_group, ())[0])
                            group.call(check, _CHECK_SECONDS, referee and Referee(plan.ranks))
                    raise
                finally:
                    self._slow_imports |= group.slow_imports
            finally:
                if plan in self._groups and not (keep and self._groups[plan].in_step):
                    self._groups.pop(plan).stop()
                self._watch_for_idleness()
        return Finished([shipping.unpack_result(value, classes) for value in values], output, nccl_log)

    def close(self) -> None:
        with self._lock:
            self._stop_groups()
            self._turns.leave()
            self._claimants.clear()
            launcher, self._launcher = self._launcher, None
            if launcher:
                launcher.close()
            if self._idle_timer:
                self._idle_timer.cancel()
                self._idle_timer = None

    @contextlib.contextmanager
    def _access(self, plan: Plan, timeout: float, probing: bool) -> Iterator[None]:
        """The right to use the hardware, for one call."""
        claim = claim_for(plan, os.environ, probing=probing)
        if claim:
            self._launcher_for(plan)  # nobody should wait while this learner imports torch
            self._claimants.add(plan)
        with self._turns.during(claim):
            yield

    def _stop_groups(self, chosen: Callable[[Plan], bool] = lambda _: True) -> None:
        for plan in list(filter(chosen, self._groups)):
            self._groups.pop(plan).stop()

    def _group_for(self, plan: Plan, call: Call, start_timeout: float, timeout: float) -> Group:
        if plan in self._groups:
            group = self._groups[plan] = self._groups.pop(plan)
            # A GPU rank that died with its server keeps its channel open until the driver lets go.
            if self._launcher and self._launcher.running and group.can_run(call):
                return group
            self._groups.pop(plan).stop()
        most = _MOST_GPU_GROUPS if plan.gpus else _MOST_CPU_GROUPS
        while self._groups and (
            len(self._groups) >= most or sum(kept.ranks for kept in self._groups) + plan.ranks > _MOST_KEPT_RANKS
        ):
            self._groups.pop(next(iter(self._groups))).stop()
        try:
            return self._start(plan, call, start_timeout, timeout)
        except RunError as error:
            # A GPU that is nearly full, or in exclusive mode, may have room once the kept groups have left it.
            if not (plan.gpus and error.rank is not None and any(kept.gpus for kept in self._groups if kept != plan)):
                raise
            self._stop_groups()
            return self._start(plan, call, start_timeout, timeout)

    def _start(self, plan: Plan, call: Call, start_timeout: float, timeout: float) -> Group:
        launcher = self._launcher_for(plan)
        # GPU groups that gave way to another learner will be back, and would need a new server.
        if not _may_use_cuda(plan) and not any(kept.gpus for kept in (*self._groups, *self._claimants)):
            launcher.preload(self._slow_imports | foreseen(call.payload))
        group = self._groups[plan] = Group(launcher, plan)
        group.start(call.environment, start_timeout, min(start_timeout, max(timeout, FIRST_CALL_SECONDS)))
        return group

    def _launcher_for(self, plan: Plan) -> Starter:
        launcher = self._launcher
        # Only torch itself is known to import without starting CUDA, so GPU ranks get a server that holds no more.
        if (
            not launcher
            or not launcher.running
            or launcher.settings != plan.import_settings
            or (_may_use_cuda(plan) and launcher.preloaded)
        ):
            return self._replace_launcher(plan.import_settings)
        return launcher

    def _replace_launcher(self, settings: dict[str, str]) -> Starter:
        self._stop_groups()
        self._turns.leave()
        old, self._launcher = self._launcher, None
        if old:
            old.close()
        self._launcher = Launcher(settings)
        return self._launcher

    def _watch_for_idleness(self) -> None:
        if self._groups and self._idle_timer is None:
            oldest = min(group.last_used for group in self._groups.values())
            self._idle_timer = threading.Timer(oldest + IDLE_SECONDS - time.monotonic(), self._stop_idle_groups)
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def _stop_idle_groups(self) -> None:
        with self._lock:
            self._idle_timer = None
            for plan, group in list(self._groups.items()):
                if time.monotonic() - group.last_used >= IDLE_SECONDS:
                    self._groups.pop(plan).stop()
            if not self._groups:
                self._turns.leave()
            self._watch_for_idleness()


def _may_use_cuda(plan: Plan) -> bool:
    return bool(plan.gpus) or plan.origin is None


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
