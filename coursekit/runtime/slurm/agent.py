"""What the job runs on each node: it starts ranks when the caller asks, and relays all that they say and write.

Messages between the caller and a node are files in a shared folder, which no firewall can stop.
"""

import contextlib
import os
import pickle
import selectors
import signal
import socket
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from coursekit.runtime import hardware
from coursekit.runtime.config import GroupConfig, belongs_to_node
from coursekit.runtime.errors import RunError
from coursekit.runtime.forkserver import Launcher
from coursekit.runtime.output import RankFiles, Tail, file_stamp, wait_until
from coursekit.runtime.slurm.watchdog import PULSE

Message = tuple[Any, ...]
Key = tuple[str, int]  # a group's name, and a rank
_CHUNK = 1 << 20
_STATUS_SECONDS = 5.0


class Mailbox:
    """One direction, with one writer and one reader."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._count = 0

    def post(self, messages: list[Message]) -> None:
        if messages:
            draft = self.folder / "draft"
            draft.write_bytes(pickle.dumps(messages, pickle.HIGHEST_PROTOCOL))
            draft.rename(self.folder / str(self._count))
            self._count += 1

    def collect(self) -> list[Message]:
        # NFS remembers that a name was missing, but checks again when the folder is opened.
        present = set(os.listdir(self.folder))  # noqa: PTH208
        messages = []
        while str(self._count) in present:
            file = self.folder / str(self._count)
            messages += pickle.loads(file.read_bytes())
            file.unlink()
            self._count += 1
        return messages


def mailboxes(folder: Path, node: int) -> tuple[Mailbox, Mailbox]:
    """To a node, and from it."""
    return Mailbox(folder / f"to-{node}"), Mailbox(folder / f"from-{node}")


def pause_after(quiet_seconds: float) -> float:
    """Answers come quickly during a conversation, and an idle job spares the file server."""
    return min(0.1, 0.002 + quiet_seconds / 10)


class Relay:
    """Empty bytes stand for the end of a channel, in both directions."""

    def __init__(self) -> None:
        self._channels: dict[Key, socket.socket] = {}
        self._unsent: dict[Key, deque[memoryview]] = {}

    def add(self, key: Key, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._channels[key], self._unsent[key] = channel, deque()

    def deliver(self, key: Key, data: bytes) -> None:
        if key in self._channels:
            self._unsent[key].append(memoryview(data))

    def drop(self, group: str | None = None) -> None:
        for key in [key for key in self._channels if group in (None, key[0])]:
            self._close(key)

    def pump(self, timeout: float) -> list[tuple[Key, bytes]]:
        """Send what the channels will take, and return what they have said."""
        with selectors.PollSelector() as selector:
            for key, channel in self._channels.items():
                writing = selectors.EVENT_WRITE if self._unsent[key] else 0
                selector.register(channel, selectors.EVENT_READ | writing, key)
            ready = [entry.data for entry, _ in selector.select(timeout)]
        heard = []
        for key in ready:
            heard += [(key, data) for data in self._read(key)]
            if key in self._channels:
                self._write(key)
        return heard

    def _read(self, key: Key) -> list[bytes]:
        chunks: list[bytes] = []
        while len(chunks) < 64:
            try:
                chunks.append(self._channels[key].recv(_CHUNK))
            except BlockingIOError:
                break
            except OSError:
                chunks.append(b"")
            if not chunks[-1]:
                self._close(key)
                break
        return chunks

    def _write(self, key: Key) -> None:
        unsent = self._unsent[key]
        while unsent:
            if not unsent[0]:
                self._close(key)
                return
            try:
                unsent[0] = unsent[0][self._channels[key].send(unsent[0]) :]
            except BlockingIOError:
                return
            except OSError:  # the next read reports the end
                unsent.clear()
                return
            if not unsent[0]:
                unsent.popleft()

    def _close(self, key: Key) -> None:
        self._channels.pop(key).close()
        del self._unsent[key]


class NodeFacts(NamedTuple):
    address: str
    cores: int
    cpu: str


class Agent:
    def __init__(self, folder: Path, settings: dict[str, str]) -> None:
        self.folder = folder
        self.inbox, self.outbox = mailboxes(folder, int(os.environ["SLURM_NODEID"]))
        self.address = hardware.own_address(os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""))
        self.relay = Relay()
        self.groups: dict[str, Path] = {}
        self.files: dict[Key, RankFiles] = {}
        self.tails: dict[Key, dict[str, Tail]] = {}
        self.launcher = Launcher(settings)

    def serve(self, patience: float) -> None:
        self.outbox.post([("ready", NodeFacts(self.address, hardware.usable_cores(), hardware.cpu_description()))])
        pulse, active = "", time.monotonic()
        last_pulse = last_look = active
        while last_look - last_pulse < patience:
            requests = self.inbox.collect()
            for request, *arguments in requests:
                getattr(self, request)(*arguments)
            heard = self.relay.pump(0 if requests else pause_after(time.monotonic() - active))
            for key, data in heard:
                if not data:
                    self.await_exit_status(key)
            # The files go first: the caller reads them as soon as it hears from a rank.
            self.outbox.post([*self.written(), *(("said", key, data) for key, data in heard)])
            if requests or heard:
                active = time.monotonic()
            if time.monotonic() - last_look > 1:
                last_look = time.monotonic()
                if (latest := self.read_pulse()) != pulse:
                    pulse, last_pulse = latest, last_look
        raise RunError(f"it had no sign of the notebook for {patience:g} s.")

    def read_pulse(self) -> str:
        with contextlib.suppress(OSError):
            return (self.folder / PULSE).read_text()
        return ""

    def written(self) -> list[Message]:
        return [
            ("wrote", key[0], name, text)
            for key, tails in self.tails.items()
            for name, tail in tails.items()
            if (text := tail.read())
        ]

    def await_exit_status(self, key: Key) -> None:
        status = self.files[key].exit_status
        wait_until(lambda: file_stamp(status)[1] or not self.launcher.running, _STATUS_SECONDS)
        if not (file_stamp(status)[1] or self.launcher.running):
            raise RunError("the process that starts the ranks has gone.")

    def restart(self, settings: dict[str, str]) -> None:
        self.launcher.close()
        self.launcher = Launcher(settings)

    def preload(self, modules: set[str]) -> None:
        self.launcher.preload(modules)

    def fork(self, key: Key, config: GroupConfig, addresses: list[str]) -> None:
        group, rank = key
        if group not in self.groups:
            self.groups[group] = self.launcher.new_folder()
        settings = {name: value for name, value in os.environ.items() if belongs_to_node(name)}
        if config.nodes > 1:
            config = replace(config, store=str(self.folder / f"{group}.store"))
            if interface := hardware.interface_towards(addresses, self.address):
                settings["GLOO_SOCKET_IFNAME"] = interface
        config = replace(config, settings=tuple((settings | dict(config.settings)).items()))
        self.relay.add(key, self.launcher.fork(config, rank, self.groups[group]))
        files = self.files[key] = RankFiles(self.groups[group], rank)
        in_order = (files.output, files.log, files.nccl_log, files.stacks, files.exit_status)
        self.tails[key] = {file.name: Tail(file) for file in in_order}

    def tell(self, key: Key, data: bytes) -> None:
        self.relay.deliver(key, data)

    def ask_for_stacks(self, group: str) -> None:
        if group in self.groups:
            self.launcher.ask_for_stacks(self.groups[group])

    def stop(self, group: str) -> None:
        if group in self.groups:
            self.launcher.stop(self.groups.pop(group))
        self.relay.drop(group)
        for key in [key for key in self.files if key[0] == group]:
            del self.files[key], self.tails[key]


def serve(folder: Path, settings: Mapping[str, str], patience: float) -> None:
    """The function that submitit runs. It ends only in an exception, which the caller is told of."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # submitit ignores it, to save a checkpoint
    agent = None
    try:
        agent = Agent(folder, dict(settings))
        agent.serve(patience)
    except BaseException as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        outbox = agent.outbox if agent else mailboxes(folder, int(os.environ["SLURM_NODEID"]))[1]
        why = "it was told to stop." if isinstance(error, KeyboardInterrupt) else str(error)
        with contextlib.suppress(OSError):  # the folder goes when the job is cancelled
            outbox.post([("left", f"on {os.environ.get('SLURMD_NODENAME', 'a node')}, {why}")])
        if agent:
            agent.launcher.close()
        raise SystemExit(1) from error
