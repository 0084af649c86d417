"""The pool and the launcher whose ranks are in a Slurm job. One job serves many calls, and is given back when idle."""

import contextlib
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue

from coursekit.runtime.config import GroupConfig
from coursekit.runtime.errors import NoAccess, RunError
from coursekit.runtime.output import StatusLine
from coursekit.runtime.pool import Pool, pool_of
from coursekit.runtime.slurm.agent import Key, Message, NodeFacts, Relay, mailboxes, pause_after
from coursekit.runtime.slurm.job import VARIABLE, JobState, SlurmJob, SlurmOptions

_SQUEUE_SECONDS = 10.0  # a class must not flood the controller
_IMPORT_SECONDS = 600.0  # torch, from a cold network disk
# Slurm accepts these jobs, and then leaves them waiting for ever.
_HOPELESS = ("PartitionTimeLimit", "PartitionNodeLimit", "PartitionConfig", "BadConstraints", "InvalidAccount")
IDLE_SECONDS = 60.0


class RemoteLauncher:
    """Only its thread touches the mailboxes and the relay. Requests need no answer: each node keeps their order."""

    built_for_gpus = True  # for all that the caller knows

    def __init__(self, setting: SlurmOptions, settings: dict[str, str]) -> None:
        self.settings = settings
        self.preloaded: set[str] = set()
        self.nodes: dict[int, NodeFacts] = {}
        self.running = True
        self.started = time.monotonic()
        self.complaint = ""
        self._state = JobState()
        self._mailboxes = []
        self._requests: SimpleQueue[Message] = SimpleQueue()
        self._relay = Relay()
        self._homes: dict[Key, int] = {}
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self.job = SlurmJob(setting)
        status = StatusLine()
        try:
            self.job.submit(settings)
            self._mailboxes = [mailboxes(self.job.folder, node) for node in range(setting.nodes)]
            self._thread.start()
            self._await_nodes(status)
        except BaseException as error:
            self.close()
            interrupted = isinstance(error, KeyboardInterrupt)
            status.finish(f"Slurm job {self.job.id} {'is cancelled' if interrupted else 'did not start'}.")
            raise

    def restart(self, settings: dict[str, str]) -> None:
        """New fork servers, in the same job."""
        self._requests.put(("restart", settings))
        self.settings, self.preloaded = settings, set()

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="group-", dir=self.job.mirror))

    def preload(self, modules: set[str]) -> None:
        if modules - self.preloaded:
            self._requests.put(("preload", set(modules)))
            self.preloaded |= modules

    def fork(self, config: GroupConfig, rank: int, folder: Path) -> socket.socket:
        ours, theirs = socket.socketpair()
        self._requests.put(("fork", (folder.name, rank), config, theirs))
        if not self.running:
            theirs.close()
        return ours

    def ask_for_stacks(self, folder: Path) -> None:
        self._requests.put(("ask_for_stacks", folder.name))

    def stop(self, folder: Path) -> None:
        self._requests.put(("stop", folder.name))

    def close(self) -> None:
        self.running = False
        try:
            if self._thread.is_alive():
                self._thread.join(2)  # so that it writes nothing into a folder that is being removed
        finally:
            self.job.cancel()

    def _await_nodes(self, status: StatusLine) -> None:
        job, waiting_until = self.job, time.monotonic()
        while len(self.nodes) < job.setting.nodes:
            state = self._state
            if not self.running:
                raise NoAccess(job.ending(self.complaint))
            if state.name == "PENDING" and (state.reason in _HOPELESS or "PerJob" in state.reason):
                raise NoAccess(
                    f"Slurm will not start the job ({state.reason}). Check {VARIABLE} against your account and the "
                    f"partition's limits, above all --time ({job.setting.minutes} min), --nodes ({job.setting.nodes}) "
                    f"and --cpus-per-task ({job.setting.cpus})."
                )
            if state.name == "RUNNING":
                status.show(f"Slurm job {job.id} is starting on {state.nodes}.")
                if time.monotonic() - waiting_until > _IMPORT_SECONDS:
                    raise NoAccess(f"Slurm job {job.id} had not imported torch after {_IMPORT_SECONDS:g} s.")
            else:
                waiting_until = self.started = time.monotonic()
                status.show(f"Slurm job {job.id} {_waiting(state)}. Interrupt to cancel it.")
            time.sleep(0.05)
        nodes = self._state.nodes or job.state().nodes
        status.show(f"Slurm job {job.id} is running on {nodes}.")
        status.finish(status.shown)

    def _carry(self) -> None:
        began = active = next_look = time.monotonic()
        try:
            while self.running:
                if self._send(pause_after(time.monotonic() - active)) | self._receive():
                    active = time.monotonic()
                if time.monotonic() >= next_look:
                    # A slow controller must not hold up the ranks' messages.
                    threading.Thread(target=self._look, daemon=True).start()
                    settled = len(self.nodes) == len(self._mailboxes)
                    age = time.monotonic() - began
                    next_look = time.monotonic() + (_SQUEUE_SECONDS if settled else min(_SQUEUE_SECONDS, 1 + age / 5))
        except OSError as error:
            self.complaint = f"its folder could not be used: {error}"
        finally:
            self.running = False
            self._relay.drop()
            while not self._requests.empty():
                if (request := self._requests.get())[0] == "fork":
                    request[-1].close()

    def _look(self) -> None:
        if (state := self.job.state()).name:
            self._state = state
            if state.over:
                self.running = False

    def _send(self, pause: float) -> bool:
        letters: list[list[Message]] = [[] for _ in self._mailboxes]
        while not self._requests.empty():
            request = self._requests.get()
            if request[0] == "fork":
                _, key, config, channel = request
                self._relay.add(key, channel)
                self._homes[key] = config.node_of(key[1])
                letters[self._homes[key]].append(("fork", key, config, [node.address for node in self.nodes.values()]))
                continue
            if request[0] == "stop":
                self._relay.drop(request[1])
                shutil.rmtree(self.job.mirror / request[1], ignore_errors=True)
            for letter in letters:
                letter.append(request)
        for key, data in self._relay.pump(0 if any(letters) else pause):
            if data:
                letters[self._homes[key]].append(("tell", key, data))
        for (outbox, _), letter in zip(self._mailboxes, letters, strict=True):
            outbox.post(letter)
        return any(letters)

    def _receive(self) -> bool:
        messages = [(node, message) for node, (_, inbox) in enumerate(self._mailboxes) for message in inbox.collect()]
        for node, message in messages:
            match message:
                case "ready", facts:
                    self.nodes[node] = facts
                case "wrote", group, name, text:
                    # The group may have been stopped since.
                    with contextlib.suppress(FileNotFoundError), (self.job.mirror / group / name).open("ab") as file:
                        file.write(text.encode())
                case "said", key, data:
                    self._relay.deliver(key, data)
                case "left", why:
                    self.complaint = self.complaint or why
                    self.running = False
        return bool(messages)


def _waiting(state: JobState) -> str:
    if not state.name:
        return "is submitted"
    reason = f" ({state.reason})" if state.reason not in ("", "None") else ""
    estimate = f", and should start by {state.start.replace('T', ' ')}" if state.start[:1].isdigit() else ""
    return f"is {state.name.lower()}{reason}{estimate if state.name == 'PENDING' else ''}"


class SlurmPool(Pool):
    _launcher: RemoteLauncher | None

    def __init__(self) -> None:
        super().__init__()
        self.setting: SlurmOptions | None = None
        self.nodes: list[NodeFacts] = []  # of the latest job
        self._last_used = 0.0

    def use(self, setting: SlurmOptions) -> None:
        with self._lock:
            if setting != self.setting:
                self.close()
                self.setting = setting

    @contextlib.contextmanager
    def _access(self, config: GroupConfig, timeout: float, probing: bool) -> Iterator[None]:
        if (launcher := self._launcher) and not (launcher.running and _has_time(launcher, timeout)):
            self.close()
        try:
            self._launcher_for(config)
            yield
        except KeyboardInterrupt:
            if launcher := self._launcher:
                self.close()
                print(f"coursekit: Slurm job {launcher.job.id} is cancelled.", file=sys.stderr)
            raise
        except RunError as error:
            # The ranks of a job that Slurm ends seem to have died, or to have lost each other.
            launcher = self._launcher
            if launcher is None or (launcher.running and not launcher.job.state().over):
                raise
            try:
                ended = NoAccess(launcher.job.ending(launcher.complaint))
            finally:
                self.close()
            ended.output, ended.nccl_log = error.output, error.nccl_log
            raise ended from None
        finally:
            self._last_used = time.monotonic()
            self._watch_for_idleness()

    def _replace_launcher(self, settings: dict[str, str]) -> RemoteLauncher:
        assert self.setting is not None
        self._stop_groups()
        if self._launcher is None:
            self._launcher = RemoteLauncher(self.setting, settings)
            self.nodes = list(self._launcher.nodes.values())
        elif self._launcher.running:
            self._launcher.restart(settings)
        else:
            raise RunError("the job has ended.")  # `_access` finds out why
        return self._launcher

    def _next_expiry(self) -> float | None:
        return self._last_used + IDLE_SECONDS if self._launcher else None

    def _stop_what_is_idle(self) -> None:
        super()._stop_what_is_idle()
        if time.monotonic() - self._last_used >= IDLE_SECONDS:
            self.close()


def _has_time(launcher: RemoteLauncher, timeout: float) -> bool:
    """A call should not be cut short because earlier ones used up the job's time."""
    limit = launcher.job.setting.minutes * 60
    return limit - (time.monotonic() - launcher.started) > min(timeout + 30, limit / 2)


def slurm_pool(setting: SlurmOptions) -> SlurmPool:
    pool = pool_of(SlurmPool)
    pool.use(setting)
    return pool
