import pytest
from readers.synthetic_logs import Log

from coursekit import readers
from coursekit.errors import InputError

LOG = Log()
START = "\n".join([*LOG.preamble(), *LOG.header(), ""])


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (START + "lab-1: Test NCCL failure x.cu:9 'internal error'", "line 1: no usable sweep: .*'internal error'"),
        (START, "no rows. It may have hung"),
        (START + "  4096  1024  float  sum  -1  XX", "line 16 looks like a row"),
        (str(Log("all_gather", requested=(8,))), "a size or a time of 0"),
        (f"# Backend: mpi\n{LOG}", "the backend 'mpi' is not one of"),
        ("We keep 4 8 float buffers.", "nothing in it was recognised"),
        ('{"a": ' * 5000, "nothing in it was recognised"),
        ("x" * 1_000_001, "line 1: longer than the limit"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_file_with_no_sweep_says_why(tmp_path, text, why):
    path = tmp_path / "run.log"
    path.write_text(text)
    with pytest.raises(InputError, match=rf"run\.log: .*{why}"):
        readers.read_sweeps(path)


def test_a_failed_run_does_not_hide_a_good_one(tmp_path):
    path = tmp_path / "run.log"
    path.write_text(f"{START}lab-1: Test timeout (5s)\n{LOG}")
    (sweep,) = readers.read_sweeps(path)
    assert sweep.source == f"{path}, line 17"
