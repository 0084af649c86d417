"""The caller's handle on the fork server."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from coursekit.materials import how_to_install
from coursekit.runtime.errors import MachineError, RunError
from coursekit.runtime.messages import receive, send
from coursekit.runtime.plans import Plan

# Importing torch from a cold network disk can take minutes.
_ANSWER_SECONDS = 600
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[3:]; del sys.argv[3:];"
    "from coursekit.runtime.server import main; main(int(sys.argv[1]), int(sys.argv[2]))"
)


def missing_packages() -> list[str]:
    return [name for name in ("torch", "cloudpickle", "psutil") if not find_spec(name)]


def require_support() -> None:
    if not hasattr(os, "fork"):
        raise MachineError("ranks need Linux or macOS. On Windows, run the course inside WSL2.")
    for name in missing_packages():
        raise ModuleNotFoundError(f"ranks need {name}. {how_to_install('ranks')}", name=name)


class Starter(Protocol):
    """What a pool and its groups need of a launcher, wherever its ranks are."""

    settings: dict[str, str]
    preloaded: set[str]

    @property
    def running(self) -> bool: ...
    def new_folder(self) -> Path: ...
    def preload(self, modules: set[str]) -> None: ...
    def fork(self, plan: Plan, rank: int, folder: Path) -> socket.socket: ...
    def ask_for_stacks(self, folder: Path) -> None: ...
    def stop(self, folder: Path) -> None: ...
    def close(self) -> None: ...


class Launcher:
    """Starts and stops ranks on this machine. `settings` are the variables in force when torch is imported."""

    def __init__(self, settings: dict[str, str]) -> None:
        require_support()
        self.settings = settings
        self.preloaded: set[str] = set()
        self.root: Path | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (open for as long as the server runs)
        self._control, theirs = socket.socketpair()
        self._control.settimeout(_ANSWER_SECONDS)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), *import_path()],
                # macOS otherwise aborts a forked child that touches a system framework.
                env={"OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES", **os.environ, **settings},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                # Out of reach of Ctrl-C and of Jupyter's signals to the kernel's group, so that it can clean up.
                start_new_session=True,
            )
        with self._talking():
            self.root = receive(self._control)

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="group-", dir=self.root))

    def preload(self, modules: set[str]) -> None:
        """Import once, in the server, what every rank would otherwise import for itself."""
        if modules - self.preloaded:
            self._ask("preload", sorted(modules))
            self.preloaded |= modules

    def fork(self, plan: Plan, rank: int, folder: Path) -> socket.socket:
        """Start one rank, and return the channel to it."""
        ours, theirs = socket.socketpair()
        with theirs, self._talking():
            self._ask("fork", plan, rank, folder)
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            answer = receive(self._control)
        if isinstance(answer, OSError):
            ours.close()
            raise MachineError(f"could not start rank {rank}: {answer}. Try fewer ranks.", rank=rank)
        return ours

    def ask_for_stacks(self, folder: Path) -> None:
        self._ask("ask_for_stacks", folder)

    def stop(self, folder: Path) -> None:
        """Kill a group's ranks, wait until they have gone, and remove its folder."""
        if self.running:
            with contextlib.suppress(RunError):
                self._ask("stop", folder)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)  # a forked child may hold the socket too
        self._control.close()
        self._log.close()
        if self.root is None:  # still importing torch, with nothing to clean up
            self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        if self.root is not None and self.root.exists():  # the server was killed
            shutil.rmtree(self.root, ignore_errors=True)

    def _ask(self, *request: object) -> Any:
        with self._talking():
            send(self._control, request)
            return receive(self._control)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """An exchange that is cut short leaves the two sides out of step, so it ends the server."""
        try:
            yield
        except (EOFError, OSError):
            log = ""
            if not self._log.closed:
                self._log.seek(0)
                log = "\n".join(self._log.read().decode(errors="replace").splitlines()[-8:])
            self.close()
            what = "has gone" if self.root else "could not import torch"
            raise MachineError(f"the process that starts the ranks {what}.\n{log}".rstrip()) from None
        except BaseException:
            self.close()
            raise


def import_path() -> list[str]:
    """The caller's path without its working folder, where a learner's `random.py` would hide Python's."""
    package_parent = str(Path(__file__).parents[2])
    path = [str(entry) for entry in sys.path if entry and Path(entry).is_absolute() and entry != working_folder()]
    return path if package_parent in path else [package_parent, *path]


def working_folder() -> str:
    try:
        return str(Path.cwd())
    except OSError:  # it has been deleted
        return tempfile.gettempdir()
