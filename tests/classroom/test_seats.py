import os
import socket
from collections import Counter
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_course import notebook, write_files

from coursekit.classroom import seats
from coursekit.classroom.seats import MOST_SEATS, Seat, take_seat
from coursekit.errors import InputError
from coursekit.publishing.learner_copy import update_learner_copy


@given(st.integers(1, MOST_SEATS), st.integers(1, 8), st.integers(0, 8))
def test_seats_share_no_port_and_queues_share_no_gpu(count, each, spare):
    machine = {"CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{index}" for index in range(each + spare))}
    room = seats.seats(count, each, machine)
    assert len({port for seat in room for port in seat.ports}) == 2 * count
    queues = Counter(seat.gpus for seat in room)
    assert len({gpu for queue in queues for gpu in queue}) == each * len(queues)
    assert len(queues) == min(count, (each + spare) // each) and max(queues.values()) - min(queues.values()) <= 1
    assert seats.seats(MOST_SEATS, each, machine)[:count] == room  # a learner need not know the size of the room


@pytest.fixture
def course(tmp_path, monkeypatch):
    files = {"_build/html/index.html": "", "labs/solutions/a": ""}
    files |= dict.fromkeys(["book/01-a.ipynb", "labs/01-a.ipynb"], notebook("A"))
    root = write_files(tmp_path / "course", files)
    monkeypatch.setattr(seats, "course_folder", lambda: root)
    monkeypatch.setattr(seats, "serve", lambda folder, **_: update_learner_copy(folder))
    with patch.dict(os.environ, HOME=str(tmp_path)):
        yield root


def test_a_seat_keeps_its_work_and_writes_nothing_in_the_course(course, tmp_path, monkeypatch):
    monkeypatch.setattr(seats, "why_unusable", lambda _: None)
    before, copy = set(course.rglob("*")), tmp_path / "seat-7/my-course/labs"
    take_seat(Seat(7, ("4", "5")))
    (copy / "01-a.ipynb").write_text("my answers")
    take_seat(Seat(7, ("4", "5")))
    assert [path.read_text() for path in copy.iterdir()] == ["my answers"] and set(course.rglob("*")) == before
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["COURSEKIT_LAB_PORT"]) == ("4,5", "19007")


def test_a_taken_seat_names_the_process_and_an_unbuilt_book_its_cure(course):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(InputError, match=f"kill {os.getpid()}"):
        take_seat(Seat(server.getsockname()[1] - Seat(0).ports[0]))
    (course / "_build/html/index.html").unlink()
    with pytest.raises(InputError, match="make book"):
        take_seat(Seat(7))
