"""The grader and `progress` never take the machine's failure for the student's."""

import pytest

from coursekit.classroom.outcomes import Attempt
from coursekit.classroom.supervisor import Limits, Supervisor

ANSWER = """
def shift(tensor):
    import os, pathlib, torch, torch.distributed as dist
    rank, n, kills = dist.get_rank(), dist.get_world_size(), pathlib.Path({kills!r})
    if rank == 0 and (left := int(kills.read_text())):
        kills.write_text(str(left - 1))
        os.kill(os.getpid(), 9)
    received = torch.empty_like(tensor)
    ops = [dist.P2POp(dist.isend, tensor, (rank + 1) % n), dist.P2POp(dist.irecv, received, (rank - 1) % n)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return received
"""


@pytest.mark.slow
@pytest.mark.parametrize(("times", "mistake"), [(1, None), (2, "rank-died")])
def test_an_answer_whose_rank_is_killed_is_tried_again(times, mistake, tmp_path):
    (kills := tmp_path / "kills").write_text(str(times))
    answer, check = (ANSWER.format(kills=str(kills)),), "lab.check('3.2', shift)"
    attempt = Attempt(answer=answer, names=("shift",), setting=(), check=check, seed=0, hidden_seed=0)
    with Supervisor(3, Limits(), sandbox=None) as supervisor:
        assert supervisor.run(attempt).mistake == mistake
    assert kills.read_text() == "0"
