import os
import pickle
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from processes import all_gone

from coursekit import runtime
from coursekit.errors import InputError
from coursekit.runtime import failures
from coursekit.runtime.errors import Frame, describe, main_thread_frames, own_frames
from coursekit.runtime.messages import Died, Raised, Reply


def pids():
    def step(rank):
        dist.barrier()
        return os.getpid()

    return list(runtime.run(step, ranks=2))


def marked_lines(error):
    return [line.split(maxsplit=2)[2] for line in str(error).splitlines() if line.startswith("  -->")]


def test_an_exception_shows_the_learners_lines_and_the_next_call_works(capsys):
    def divide(by):
        return 1 / by

    def step(rank):
        print("starting")
        divide(rank - 1)
        dist.barrier()

    before = pids()
    with pytest.raises(runtime.RankError) as caught:
        runtime.run(step, ranks=2)
    error = caught.value
    assert (error.rank, error.error_type, error.error_message) == (1, "ZeroDivisionError", "division by zero")
    assert marked_lines(error) == ["divide(rank - 1)", "return 1 / by"]
    assert "coursekit/runtime" not in str(error)
    assert len(caught.traceback) == 2
    assert error.output[1] == "starting\n"
    assert "[rank 1] starting" in capsys.readouterr().out
    assert pickle.loads(pickle.dumps(error)).error_type == "ZeroDivisionError"
    assert all_gone(before)
    assert len(pids()) == 2


def test_an_unsolved_exercise_keeps_the_group():
    def step(rank):
        dist.barrier()
        raise NotImplementedError

    before = pids()
    with pytest.raises(runtime.RankError, match="rank 0 raised NotImplementedError") as caught:
        runtime.run(step, ranks=2)
    assert "Rank 1 failed on the same line" in str(caught.value)
    assert pids() == before


@pytest.mark.slow
def test_an_exercise_unsolved_on_one_rank_does_not_leave_its_peer_waiting():
    def step(rank):
        if rank:
            raise NotImplementedError
        dist.barrier()

    before = pids()
    with pytest.raises(runtime.RankError, match="rank 1 raised NotImplementedError"):
        runtime.run(step, ranks=2)
    assert all_gone(before)


def test_a_cause_is_shown():
    def step(rank):
        try:
            {}["size"]
        except KeyError as error:
            raise ValueError("no such setting") from error

    with pytest.raises(runtime.RankError, match="That followed from KeyError: 'size'"):
        runtime.run(step, ranks=1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda rank: sys.exit(3), "SystemExit: 3"),
        (lambda rank: dist.group.WORLD, "returned cannot be sent back"),
        (lambda rank: dist.init_process_group("gloo"), "remove init_process_group"),
    ],
)
def test_common_slips_are_explained(step, message):
    with pytest.raises(runtime.RankError, match=message):
        runtime.run(step, ranks=1)


@pytest.mark.slow
def test_a_deadlock_shows_each_ranks_line(on_gloo):
    def step(rank):
        if rank in (0, 2):
            dist.recv(torch.zeros(1), 1)
        while rank == 3: pass  # noqa: E701 # fmt: skip

    before = runtime.run(lambda rank: os.getpid(), ranks=4)
    with pytest.raises(runtime.RanksStuck) as caught:
        runtime.run(step, ranks=4, timeout=1.5)
    error = caught.value
    assert (error.stuck, error.returned) == ((0, 2, 3), (1,))
    assert [line[:18] for line in marked_lines(error)] == ["dist.recv(torch.ze", "while rank == 3: p"]
    for text in ("within 1.5 s", "Ranks 0 and 2 had got to", "inside recv()", "Rank 1 had already returned"):
        assert text in str(error)
    assert all_gone(before)


@pytest.mark.slow
def test_a_missed_collective_ends_at_the_default_deadline(monkeypatch):
    def step(rank):
        if rank == 0:
            dist.barrier()

    pids()
    monkeypatch.setenv("COURSEKIT_TIMEOUT", "1")
    with pytest.raises(runtime.RanksStuck) as caught:
        runtime.run(step, ranks=2)
    assert marked_lines(caught.value) == ["dist.barrier()"]
    monkeypatch.setenv("COURSEKIT_TIMEOUT", "soon")
    with pytest.raises(InputError, match="COURSEKIT_TIMEOUT"):
        pids()


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by SIGKILL"),
        (lambda: os._exit(7), "rank 1 exited with status 7"),
        (lambda: (os.write(2, b"last words\n"), os.abort()), r"(?s)rank 1 was killed by SIGABRT.*os.abort.*last words"),
    ],
)
def test_a_dead_rank_is_blamed_and_not_its_peer(end, message):
    before = pids()
    with pytest.raises(runtime.RunError, match=message) as caught:
        runtime.run(lambda rank: end() if rank else dist.barrier(), ranks=2)
    kind = runtime.MachineError if "SIGKILL" in message else runtime.RunError
    assert (type(caught.value), caught.value.rank) == (kind, 1)
    assert all_gone(before)


def test_a_ranks_children_neither_hide_its_death_nor_outlive_it(on_gloo, wait_until):
    def step(rank):
        if not (child := os.fork()):
            time.sleep(600)
        print(child)
        os._exit(1)

    with pytest.raises(runtime.RunError, match="exited with status 1") as caught:
        runtime.run(step, ranks=1)
    wait_until(lambda: all_gone([int(caught.value.output[0])]))


def test_mismatched_sizes_are_explained(on_gloo):
    with pytest.raises(runtime.RunError, match="different sizes"):
        runtime.run(lambda rank: dist.all_reduce(torch.ones(1000 * (rank + 1))), ranks=2)


def raised(name, message, when, line=1):
    return Reply(raised=Raised(name, message, [Frame("lab.py", line, "step")], when))


def test_the_first_failure_is_blamed():
    error = failures.first_failure({0: raised("KeyError", "late", 2.0, line=5), 1: raised("ValueError", "early", 1.0)})
    assert (error.rank, error.error_type) == (1, "ValueError")
    assert "Rank 0 raised KeyError: late" in str(error)


@pytest.mark.parametrize("text", ["Connection closed by peer", "ncclRemoteError: remote process exited"])
def test_a_lost_connection_is_never_the_cause(text):
    echo = raised("RuntimeError", text, 1.0)
    assert failures.first_failure({0: echo, 1: Died(-9, [], "")}).rank == 1
    assert failures.first_failure({0: echo, 1: raised("ValueError", "real", 2.0)}).rank == 1
    assert failures.first_failure({0: Died(-6, [], text), 1: Died(-11, [], "")}).rank == 1
    assert failures.first_failure({0: echo}).rank == 0


def test_a_gpu_that_never_finishes_is_told_from_a_stuck_line():
    from coursekit.runtime import worker

    frames = [Frame(worker.__file__, 1, worker._finish_gpu_work.__name__), Frame(torch.__file__, 1, "synchronize")]
    text = str(failures.stuck({0: frames, 1: []}, [], 5))
    assert "Rank 0 reached the end of the function, but" in text
    assert "Rank 1 gave no position" in text


def test_stack_dumps_keep_accented_names_and_deep_recursion_is_shortened():
    dump = (
        'Thread 0x01 (most recent call first):\n  File "other.py", line 1 in run\n\n'
        'Current thread 0x02 (most recent call first):\n  File "/Jos\\xe9/\\u5b9f.py", line 3 in step\n'
    )
    frames = main_thread_frames(dump)
    assert frames == [Frame("/José/実.py", 3, "step")]
    assert "995 more calls" in describe(frames * 1000)


def test_a_compiled_librarys_frames_are_not_the_learners():
    own = Frame("lab.py", 2, "answer")
    assert own_frames([own, Frame("zmq/backend/cython/_zmq.py", 179, "_check_rc")]) == [own]
