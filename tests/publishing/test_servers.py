import json
import os
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from processes import is_alive
from sample_course import BROKEN_KERNEL, notebook, serving, write_files

from coursekit.publishing.__main__ import main

FILES = {"_build/html/index.html": "the site", "labs/01-a.ipynb": notebook("A"), "labs/solutions/01-a.ipynb": "{}"}


def ask(address, path, method="GET", token=True):
    parts = urlsplit(address)
    connection = HTTPConnection(parts.netloc, timeout=120)
    try:
        connection.request(method, f"{path}?{parts.query if token else ''}")
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def survivors(family):
    """Those that are still alive after a wait. They are then killed."""
    deadline = time.monotonic() + 30
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.1)
    left = list(filter(is_alive, family))
    for process in left:
        process.kill()
    return left


@pytest.mark.slow
def test_two_learners_are_served_apart_and_leave_nothing_running(tmp_path):
    jupyter = write_files(tmp_path / "jupyter", BROKEN_KERNEL)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    with (
        serving(write_files(tmp_path / "one", FILES), COURSEKIT_LAB_PORT=port) as one,
        serving(write_files(tmp_path / "two", FILES), JUPYTER_DATA_DIR=str(jupyter)) as two,
    ):
        assert f":{port}/" in one[2]
        assert urlsplit(one[2]).query != urlsplit(two[2]).query
        for (server, site, lab), stop in ((one, signal.SIGINT), (two, signal.SIGTERM)):
            assert ask(site, "/") == (200, "the site")
            assert ask(lab, "/api/contents", token=False)[0] == 403
            assert [entry["name"] for entry in json.loads(ask(lab, "/api/contents/labs")[1])["content"]] == [
                "01-a.ipynb"
            ]
            assert "ipykernel_launcher" in ask(lab, "/api/kernelspecs/python3")[1]
            assert ask(lab, "/api/kernels", "POST")[0] == 201

            family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
            assert len(family) >= 3
            sockets = [each for process in family for each in process.net_connections() if each.status == "LISTEN"]
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
            assert not any(lab.partition("token=")[2] in " ".join(process.cmdline()) for process in family)

            server.send_signal(stop)
            assert server.wait(120) == 0
            psutil.wait_procs(family, timeout=10)
            assert not any(map(is_alive, family))


@pytest.mark.slow
def test_jupyterlab_and_its_kernels_end_when_the_command_is_killed(tmp_path):
    with serving(write_files(tmp_path, FILES), TMPDIR=str(tmp_path)) as (server, _, lab):
        assert ask(lab, "/api/kernels", "POST")[0] == 201
        family = psutil.Process(server.pid).children(recursive=True)
        server.kill()
        assert not survivors(family) and len(family) >= 2


@pytest.mark.slow
def test_jupyterlab_ends_when_the_command_is_killed_before_it_has_started(tmp_path):
    command = [sys.executable, "-m", "coursekit.publishing", "serve", "--no-browser"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=write_files(tmp_path, FILES), env=environment) as server:
        family = []
        while not family and server.poll() is None:
            time.sleep(0.05)
            if any(tmp_path.glob("coursekit-lab-*/log")):
                family = psutil.Process(server.pid).children()
        server.kill()
    assert not survivors(family) and family


def test_a_bad_port_or_a_missing_site_gets_one_message(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_files(tmp_path, {"labs/01-a.ipynb": "{}"}))
    assert main(["serve"]) == 2
    assert "make book" in capsys.readouterr().err
    write_files(tmp_path, FILES)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for value, cause in (("http", "must be a port"), (str(taken.getsockname()[1]), "Choose another port")):
            monkeypatch.setenv("COURSEKIT_LAB_PORT", value)
            assert main(["serve"]) == 2
            assert cause in capsys.readouterr().err
