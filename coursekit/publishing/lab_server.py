"""JupyterLab for one learner: on loopback, behind a token, on this interpreter, and calling no other host."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import psutil
from ipykernel.kernelspec import get_kernel_dict

from coursekit.errors import InputError
from coursekit.publishing.environment import child_environment
from coursekit.publishing.ports import LOOPBACK
from coursekit.saving import write_whole

_FIRST_PAGE = "book/index.md"
_START_DEADLINE = 180
_STOP_DEADLINE = 15
# SIGKILL allows us no clean-up, but it closes JupyterLab's input. JupyterLab then stops itself and its kernels.
_JUPYTERLAB_UNTIL_INPUT_CLOSES = f"""
import os, runpy, signal, threading, time
def watch():
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep({_STOP_DEADLINE})
    os._exit(1)
threading.Thread(target=watch, daemon=True).start()
runpy.run_module("jupyterlab", run_name="__main__", alter_sys=True)
"""
_SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    # So that a link to the manual opens a page and not an editor.
    "@jupyterlab/docmanager-extension:plugin": {"defaultViewers": {"markdown": "Markdown Preview"}},
}


class LabServer:
    def __init__(self, process: "subprocess.Popen[bytes]", private: Path, token: str) -> None:
        self._process, self._private, self._token = process, private, token

    def address(self) -> str:
        """Wait until it answers, and give the first page's address, with the token. Earlier tabs reopen beside it."""
        deadline = time.monotonic() + _START_DEADLINE
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(OSError, ValueError, StopIteration, HTTPException):
                port = json.loads(next(self._private.glob("runtime/jpserver-*.json")).read_bytes())["port"]
                if self._answers(port):
                    return f"http://{LOOPBACK}:{port}/lab/tree/{_FIRST_PAGE}?token={self._token}"
            time.sleep(0.1)
        raise InputError(f"JupyterLab did not start. Its log ends:\n{self._log_tail()}")

    def wait(self) -> None:
        """Return when the learner shuts it down from its File menu."""
        if self._process.wait() != 0:
            raise InputError(f"JupyterLab stopped. Its log ends:\n{self._log_tail()}")

    def _answers(self, port: int) -> bool:
        connection = HTTPConnection(LOOPBACK, port, timeout=5)
        try:
            connection.request("GET", "/api/status", headers={"Authorization": f"token {self._token}"})
            return connection.getresponse().status == 200
        finally:
            connection.close()

    def _log_tail(self) -> str:
        return "\n".join((self._private / "log").read_text(errors="replace").splitlines()[-10:])


@contextmanager
def lab_server(folder: Path, port: int) -> Iterator[LabServer]:
    """Run JupyterLab on `folder`. Port 0 takes a free one."""
    # The token goes in a private file, since other users can read a command line.
    token = secrets.token_hex(24)
    with tempfile.TemporaryDirectory(prefix="coursekit-lab-") as name:
        private = Path(name)
        _write_json(private / "config/jupyter_server_config.json", _config(folder, private, port, token))
        _write_json(private / "config/labconfig/page_config.json", {"disabledExtensions": {"@jupyter/nbgrader": True}})
        _write_json(private / "settings/overrides.json", _SETTINGS)
        # First on JUPYTER_PATH, this hides any other kernel that the user calls python3.
        _write_json(private / "data/kernels/python3/kernel.json", get_kernel_dict())
        folders = {
            "JUPYTER_CONFIG_DIR": private / "config",
            "JUPYTER_PATH": private / "data",
            "JUPYTER_RUNTIME_DIR": private / "runtime",
            "JUPYTERLAB_SETTINGS_DIR": folder / ".jupyter/settings",
            "JUPYTERLAB_WORKSPACES_DIR": folder / ".jupyter/workspaces",
        }
        environment = child_environment(strict=False) | {key: str(path) for key, path in folders.items()}
        environment["JUPYTER_PREFER_ENV_PATH"] = "0"  # our configuration, ahead of the environment's
        # So that `coursekit` and `jupyter` are this environment's, in a terminal and after a cell's `!`.
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        options = [f"--ip={LOOPBACK}", "--no-browser", "--allow-root"]
        with (private / "log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", _JUPYTERLAB_UNTIL_INPUT_CLOSES, *options],
                cwd=private,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C comes to us, and JupyterLab does not stop to ask
            )
        with process:  # closes its input
            try:
                yield LabServer(process, private, token)
            finally:
                _stop(process)


def _config(folder: Path, private: Path, port: int, token: str) -> dict[str, Any]:
    # nbgrader, where it is installed, would add an instructor's tools to every learner's JupyterLab.
    tools = ("assignment_list", "course_list", "formgrader", "validate_assignment")
    return {
        "IdentityProvider": {"token": token},
        "ServerApp": {
            "root_dir": str(folder),
            "contents_manager_class": "coursekit.publishing.contents.ContentsManager",
            # Not the usual login shell, which would reset PATH.
            "terminado_settings": {"shell_command": [os.environ.get("SHELL") or "sh"]},
            "port": port or _free_port(),
            "port_retries": 0 if port else 50,  # someone else may take the free port first
            "jpserver_extensions": {f"nbgrader.server_extensions.{tool}": False for tool in tools},
        },
        "LabApp": {
            "app_settings_dir": str(private / "settings"),
            "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
            "news_url": None,
            "extension_manager": "readonly",
        },
    }


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _write_json(path: Path, content: object) -> None:
    write_whole(path, json.dumps(content))


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """JupyterLab stops its kernels when asked. Whatever outlasts that, such as a stuck rank, is killed."""
    if process.poll() is not None:
        return
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    try:
        process.wait(_STOP_DEADLINE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
