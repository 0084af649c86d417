import os
import signal

import psutil
import pytest
from processes import all_gone

pytestmark = pytest.mark.slow

WAIT = """\
def wait(rank):
    import torch.distributed as dist
    if rank == 0:
        print("waiting")
        dist.barrier()
runtime.run(wait, ranks=2, timeout=600)
"""


def test_a_notebook_from_first_cell_to_killed_kernel(kernel, execute, private_tmp, wait_until):
    manager, client = kernel
    execute("from coursekit import runtime\nSCALE = 10")
    execute("def share(parts):\n    return SCALE // parts")
    assert execute("runtime.run(lambda rank: share(rank + 1), ranks=2)").startswith("[10, 5]")
    assert execute("SCALE = 20\nruntime.run(lambda rank: share(rank + 1), ranks=2)").startswith("[20, 10]")

    shown = execute("def step(rank):\n    return share(rank)\nruntime.run(step, ranks=2)")
    for text in ("rank 0 raised ZeroDivisionError", "Cell In[5], line 2, in step", "Cell In[2], line 2, in share"):
        assert text in shown
    assert "-->   2     return SCALE // parts" in shown
    assert "coursekit" not in shown

    (server,) = psutil.Process(manager.provisioner.pid).children()
    stuck = []

    def interrupt():
        stuck.extend(child.pid for child in server.children())
        manager.interrupt_kernel()

    shown = execute(WAIT, on={"[rank 0] waiting": interrupt})
    assert "KeyboardInterrupt" in shown
    assert "Cell In[6], line 5, in wait" in shown
    assert "coursekit" not in shown and len(shown) < 600
    assert len(stuck) == 2
    assert all_gone(stuck)
    assert execute("runtime.run(lambda rank: rank, ranks=2)").startswith("[0, 1]")

    endless = "def answer(*args):\n    print('looping', flush=True)\n    while True: pass\n"
    execute("from coursekit import exercises")
    check = "exercises.lab(1).check('1.1', answer)\nprint('went', 'on')"
    shown = execute(endless + check, on={"looping": manager.interrupt_kernel})
    assert "KeyboardInterrupt" in shown and "in answer" in shown
    assert "session.py" not in shown and "went on" not in shown and len(shown) < 600

    client.execute(WAIT)
    while "waiting" not in client.get_iopub_msg(timeout=300)["content"].get("text", ""):
        pass
    family = [server.pid, *(child.pid for child in server.children())]
    os.killpg(manager.provisioner.pid, signal.SIGKILL)  # as Jupyter does
    wait_until(lambda: all_gone(family))
    assert not list(private_tmp.glob("coursekit*"))
