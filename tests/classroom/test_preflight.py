"""Each of preflight's checks passes on a sound room, and fails on one with that fault."""

import math
import os
import socket
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from sample_course import notebook, write_files

from coursekit import cli
from coursekit.classroom import preflight, seats
from coursekit.classroom.lab_notes import lab_numbers
from coursekit.classroom.preflight import GpuRanks, Resources
from coursekit.classroom.seats import MEASURED, Footprint, Rehearsal, Seat, Turn
from coursekit.publishing.files import DECK
from coursekit.runtime.doctor import DoctorFinding
from coursekit.units import GiB, MiB

NODE = Resources(512 * GiB, 64, 64 * GiB, {"/home": 100 * GiB}, math.inf, 10**6, 1024)
GPU_RANKS = GpuRanks(Footprint(4 * GiB, 40, 200), shared_memory=64 * MiB, holders=4)


@pytest.fixture
def course(tmp_path):
    notebooks = {f"{top}/{n:02}-a.ipynb": notebook("A") for top in ("book", "labs") for n in lab_numbers()}
    site = {"_build/html/index.html": "the site", str(DECK): "<article></article></html>"}
    return write_files(tmp_path / "course", notebooks | site)


@pytest.fixture
def command(course, tmp_path, monkeypatch, capsys):
    """The command, on a sound course and a large node. It gives the status, each topic's level, and the text."""
    settings = {"BACKEND": "gloo", "RANKS": "2", "TURNS": "always", "TURNS_FILE": str(tmp_path / "turns")}
    for name, value in settings.items():
        monkeypatch.setenv(f"COURSEKIT_{name}", value)
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setattr(preflight, "course_folder", lambda: course)
    monkeypatch.setattr(preflight, "shared_files", lambda _: [])
    monkeypatch.setattr(seats, "why_unusable", lambda _: None)
    monkeypatch.setattr(preflight, "resources", lambda: NODE)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["coursekit", "preflight", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        text = "".join(capsys.readouterr())
        return ended.value.code, {line[9:24].strip(): line[:9].strip() for line in text.splitlines()}, text

    return run


@pytest.fixture
def rehearsed(monkeypatch):
    """Stands in for whatever starts a process, with seats on GPUs that all run at once. Lists each rehearsal's size."""
    sizes = []

    def rehearse(room):
        sizes.append(len(room))
        return Rehearsal([Turn(seat, "", "NCCL", 0, 1, 70 * GiB) for seat in room], GPU_RANKS.footprint)

    monkeypatch.setattr(preflight, "rehearse", rehearse)
    monkeypatch.setattr(preflight, "_examine_ranks", list)
    monkeypatch.setattr(preflight, "about_jupyterlab", lambda: DoctorFinding("ok", "JupyterLab", "not tried"))
    return sizes


@pytest.mark.slow
def test_two_real_learners_take_turns_and_the_room_is_ready(command):
    status, levels, text = command("--learners", "2")
    assert status == 0 and "Ready for 2 learners, but see the warnings" in text
    assert {levels[topic] for topic in ("JupyterLab", "One learner", "Rehearsal", "Turns")} == {"ok"}
    assert levels["Ranks"] == "warning" and "Queue" in levels and "GPU memory" not in levels


def test_seats_that_overlap_on_gpus_stop_the_day(command, rehearsed, monkeypatch):
    status, levels, text = command()
    assert (status, levels["Turns"], rehearsed) == (1, "problem", [1, 30]) and "Not ready for 30 learners: 1 " in text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    status, levels, _ = command("--learners", "2", "--gpus", "2")
    assert (status, levels["Turns"], levels["GPU memory"]) == (0, "ok", "ok")


def test_a_room_that_would_not_fit_is_never_started(command, rehearsed, monkeypatch):
    assert command("--quick")[0] == 0
    monkeypatch.setattr(preflight, "resources", lambda: NODE._replace(memory=120 * GiB))
    assert command("--quick")[1]["Memory"] == "ok"
    monkeypatch.setenv("COURSEKIT_TURNS", "off")  # so that every learner keeps GPU ranks
    status, levels, _ = command()
    assert (status, levels["Memory"], levels["Rehearsal"], rehearsed) == (1, "problem", "note", [1, 1, 1])


@pytest.mark.parametrize(
    ("arguments", "settings", "complaint"),
    [
        (["--learners", "0"], {}, "from 1 to 200, not 0"),
        (["--learners", "201"], {}, "from 1 to 200, not 201"),
        (["--gpus", "4"], {"CUDA_VISIBLE_DEVICES": "0,1"}, "shows 2"),
        ([], {"COURSEKIT_SLURM": "1"}, "Unset COURSEKIT_SLURM"),
        ([], {"COURSEKIT_TURNS": "maybe"}, "COURSEKIT_TURNS must be"),
    ],
)
def test_bad_input_gets_one_message(command, monkeypatch, arguments, settings, complaint):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    status, _, text = command(*arguments)
    assert status == 2 and complaint in text and text.count("\n") == 1


@pytest.mark.parametrize(
    ("check", "file", "content", "complaint"),
    [
        (preflight.about_notebooks, "labs/03-a.ipynb", '{"cells": [', "lab 3"),
        (preflight.about_notebooks, "book/14-a.ipynb", "[]", "chapter 14"),
        (preflight.about_book, "_build/html/index.html", "", "no site"),
        (preflight.about_slides, DECK, "<article>", "cut short"),
    ],
)
def test_a_damaged_file_is_named(course, check, file, content, complaint):
    assert check(course).level == "ok"
    (course / file).write_text(content)
    assert check(course).level == "problem" and complaint in check(course).text


def test_slides_older_than_a_chapter_are_a_warning(course):
    os.utime(course / DECK, (0, 0))
    assert preflight.about_slides(course).level == "warning"


def test_missing_tools_are_problems(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "find_spec", lambda name: name != "nbgrader")
    assert preflight.about_packages(grading=False).level == "ok"
    assert preflight.about_packages(grading=True).text.startswith("nbgrader not installed")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert preflight.about_sandbox().level == "problem"
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    assert preflight.about_jupyterlab().level == "problem"


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "level"),
    [(0o711, 0o644, "ok"), (0o750, 0o644, "warning"), (0o700, 0o644, "problem"), (0o755, 0o600, "problem")],
)
def test_access_follows_a_link_into_a_closed_folder(folder_mode, file_mode, level):
    with TemporaryDirectory(dir="/tmp") as name:  # pytest's own folders are closed
        top = write_files(Path(name), {"home/python": ""})
        (top / "link").symlink_to(top / "home/python")
        for path, mode in ((top, 0o755), (top / "home", folder_mode), (top / "home/python", file_mode)):
            path.chmod(mode)
        assert preflight.about_access([top / "link"]).level == level


def test_a_port_in_use_names_its_seat():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        seat = Seat(port - Seat(0).ports[1])
        finding = preflight.about_ports([seat])
    assert finding.level == "problem" and f"{port} (seat {seat.number})" in finding.text


@pytest.mark.parametrize(
    ("lack", "topic", "level"),
    [
        ({"memory": 30 * MEASURED.memory}, "Memory", "problem"),
        ({"memory": 100 * GiB}, "Memory", "warning"),
        ({"cores": 4}, "Cores", "warning"),
        ({"cores": 1}, "Cores", "problem"),
        ({"shared_memory": 64 * MiB}, "/dev/shm", "problem"),
        ({"disks": {"/home": GiB}}, "Disk", "problem"),
        ({"disks": {"/home": None}}, "Disk", "problem"),
        ({"account_threads": 100}, "Processes", "problem"),
        ({"machine_threads": 2048}, "Processes", "problem"),
        ({"open_files": 256}, "Open files", "problem"),
    ],
)
def test_each_shortage_is_found_alone(lack, topic, level):
    findings = preflight.about_capacity(30, NODE._replace(**lack), GPU_RANKS)
    assert [(each.topic, each.level) for each in findings if each.level != "ok"] == [(topic, level)]


def test_the_supply_is_read_from_the_machine(tmp_path, monkeypatch):
    limits = {
        "proc/sys/kernel/pid_max": "32768",
        "sys/fs/cgroup/pids.max": "2048",
        "sys/fs/cgroup/pids/pids.max": "max",
    }
    assert preflight.machine_threads(write_files(tmp_path, limits)) == 2048
    monkeypatch.setenv("HOME", str(tmp_path / "missing"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    disks = preflight.resources().disks
    assert disks[tmp_path / "missing"] is None and disks[tmp_path] > 0


@pytest.mark.parametrize(
    ("program", "patience", "complaint"),
    [("raise SystemExit('no room')", 300, "status 1: no room"), ("input()", 0.2, "no answer in 0.2 s")],
)
def test_a_learner_that_dies_or_hangs_fails_the_rehearsal(monkeypatch, program, patience, complaint):
    monkeypatch.setattr(seats, "_LEARNER", (sys.executable, "-c", program))
    monkeypatch.setattr(seats, "_PATIENCE", patience)
    finding = preflight.about_results(seats.rehearse([Seat(1), Seat(2)]), "Rehearsal")
    assert finding.level == "problem" and "2 of 2 failed" in finding.text and complaint in finding.text


def test_a_fall_back_to_the_cpu_and_a_full_gpu_are_problems():
    turns = [Turn(Seat(1), free_gpu_memory=GiB), Turn(Seat(2))]
    assert "1 of 2 fell back" in preflight.about_results(Rehearsal(turns), "Rehearsal").text
    assert preflight.about_gpu_memory(turns[:1]).level == "problem"


@pytest.mark.parametrize(("gpus", "level", "seconds"), [(8, "problem", 180), (4, "warning", 90), (2, "ok", 48)])
def test_more_queues_are_shorter(gpus, level, seconds):
    room = seats.seats(30, gpus, {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"})
    ends = [100 + 6 * (index // (8 // gpus)) for index in range(30)]  # six seconds a turn, after a slow start
    turns = [Turn(seat, began=end - 1, ended=end) for seat, end in zip(room, ends, strict=True)]
    finding = preflight.about_queue(turns)
    assert finding.level == level and f"round in {seconds} s" in finding.text
    assert preflight.about_turns(turns).level == "ok"
