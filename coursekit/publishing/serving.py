"""What `make course` and `coursekit start` end with: the site and JupyterLab, until Ctrl-C."""

import os
import signal
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from coursekit.errors import InputError
from coursekit.publishing.lab_server import lab_server
from coursekit.publishing.layout import LEARNER_COPY, SITE
from coursekit.publishing.learner_copy import update_learner_copy
from coursekit.publishing.ports import LOOPBACK, why_unusable

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(root: Path, *, open_browser: bool) -> int:
    if not (root / SITE / "index.html").exists():
        raise InputError(f"there is no site in {SITE} yet. Build it with `make book`.")
    site_port, lab_port = _chosen_port("COURSEKIT_SITE_PORT"), _chosen_port("COURSEKIT_LAB_PORT")
    if site_port and site_port == lab_port:
        raise InputError(f"COURSEKIT_SITE_PORT and COURSEKIT_LAB_PORT are both {site_port}. They must differ.")
    for notice in update_learner_copy(root):
        print(notice, file=sys.stderr)
    _stop_on_signals()
    with (
        suppress(KeyboardInterrupt),
        site_server(root / SITE, site_port) as site,
        lab_server(root / LEARNER_COPY, lab_port) as lab,
    ):
        print(f"The book:    {site}\nJupyterLab:  {lab.address()}", flush=True)
        print(f"Your work is saved in {LEARNER_COPY}/. Press Ctrl-C to stop.", file=sys.stderr)
        if open_browser:
            _open(site)
        lab.wait()
    return 0


def serve_copy(folder: Path, *, open_browser: bool) -> None:
    """JupyterLab alone, at the book's first page. The chapters are notebooks, so they need no site."""
    port = _chosen_port("COURSEKIT_LAB_PORT")
    _stop_on_signals()
    with (
        suppress(KeyboardInterrupt),
        lab_server(folder.resolve(), port) as lab,
        # Other users can read a browser's command line, so the token reaches it in a private page.
        NamedTemporaryFile("w", dir=folder.resolve(), prefix=".open-", suffix=".html") as redirect,
    ):
        address = lab.address()
        print(f"JupyterLab:  {address}", flush=True)
        print("Press Ctrl-C to stop.", file=sys.stderr)
        if open_browser:
            print(f'<meta http-equiv="refresh" content="0;url={address}">', file=redirect, flush=True)
            _open(Path(redirect.name).as_uri())
        lab.wait()


@contextmanager
def site_server(folder: Path, port: int = 0) -> Iterator[str]:
    """Serve `folder` on loopback, and give its address. Port 0 takes a free one."""
    with _SiteServer((LOOPBACK, port), partial(_QuietHandler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}/"
        finally:
            server.shutdown()


class _SiteServer(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A browser drops its connections whenever the reader leaves a page that is still loading.
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def _chosen_port(variable: str) -> int:
    text = os.environ.get(variable, "").strip() or "0"
    if not (text.isdecimal() and len(text) <= 5 and int(text) <= 65535):
        raise InputError(f"{variable} must be a port from 1 to 65535, not {text!r}.")
    if reason := why_unusable(int(text)):
        raise InputError(f"{variable}={text}: {reason}. Choose another port, or unset it.")
    return int(text)


def _stop_on_signals() -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, _stop_once)


def _stop_once(number: int, frame: object) -> None:
    """A second Ctrl-C must not cut the clean-up short."""
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


def _open(address: str) -> None:
    """Only on a desktop. Without one, Python would start a text browser in this terminal."""
    if sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
