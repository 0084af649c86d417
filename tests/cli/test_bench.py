import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coursekit import cli, collectives, readers
from coursekit.errors import InputError
from coursekit.provenance import Origin
from coursekit.runtime.benchmark import session
from coursekit.runtime.benchmark.cases import BenchRow, HalfRow, parse_request

QUICK = ["-n", "2", "-w", "1"]


@pytest.fixture(autouse=True)
def _on_gloo(monkeypatch, tmp_path):
    monkeypatch.setenv("COURSEKIT_BACKEND", "gloo")
    monkeypatch.delenv("COURSEKIT_RANKS", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bench(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["coursekit", "bench", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return run


def rows(table):
    return [line.split() for line in table.splitlines() if line and not line.startswith("#")]


def test_the_table_has_nccl_tests_columns_and_arithmetic(bench, monkeypatch):
    monkeypatch.setattr(
        session, "measure_row", lambda rank, case, *_: BenchRow(case, HalfRow(1e-4, 0), HalfRow(2e-4, 0))
    )
    status, table, progress = bench("all_reduce", "--ranks", "3", "-b", "1M", "-e", "4m", "-f", "4")
    assert status == 0
    assert [" ".join(row) for row in rows(table)] == [
        "1048576 262144 float sum -1 100.00 10.49 13.98 0 200.00 5.24 6.99 0",
        "4194304 1048576 float sum -1 100.00 41.94 55.92 0 200.00 20.97 27.96 0",
    ]
    lines = table.splitlines()
    assert {"# Collective test starting: all_reduce_perf", "# Backend: gloo", "# Out of bounds values : 0 OK"} < set(
        lines
    )
    assert "# Avg bus bandwidth    : 26.2144" in lines
    assert sum(line.startswith("#  Rank ") for line in lines) == 3
    assert "Timing all_reduce of 1 MiB (1 of 2)" in progress


def test_every_collective_is_checked_saved_and_read_back(bench):
    status, table, _ = bench("all", "--ranks", "3", "-b", "1K", "-e", "16K", "-f", "16", *QUICK, "--json", "out.json")
    assert status == 0
    assert [" ".join(row[:5] + row[8::4]) for row in rows(table)[::2]] == [
        "1024 256 float sum -1 0 0",
        "1008 84 float none -1 0 0",
        "1008 84 float sum -1 0 0",
        "1008 84 float none -1 0 N/A",
        "1024 256 float none 0 0 0",
        "1024 256 float sum 0 0 0",
        "1008 84 float none 0 0 0",
        "1008 84 float none 0 0 0",
        "1024 256 float sum -1 0 N/A",
    ]
    Path("out.txt").write_text(table)
    saved, printed = collectives.sweeps_from_json(Path("out.json").read_text()), readers.read_sweeps("out.txt")
    for name, one, other in zip(collectives.COLLECTIVES, saved, printed, strict=True):
        assert (one.collective, one.ranks, one.origin) == (name, 3, Origin.GLOO)
        assert (one.label, one.sizes.tolist()) == (other.label, other.sizes.tolist())
        assert one.times == pytest.approx(other.times, rel=0.01)
    details = json.loads(Path("out.json").read_text())["details"]
    assert (details["complete"], details["iterations"], len(details["rows"])) == (True, 2, 18)


def test_type_reduction_root_and_step_flags(bench):
    flags = ["-g", "2", "-b", "0", "-e", "1k", "-i", "512", "-d", "half", "-o", "max", "-r", "all", "-c", "0"]
    status, table, _ = bench("reduce_perf", *flags, *QUICK, "--json", "out.json")
    assert status == 0
    assert [row[:5] + row[8::4] for row in rows(table)] == [
        [str(size), str(size // 2), "half", "max", root, "N/A", "N/A"] for root in "01" for size in (0, 512, 1024)
    ]
    first, second = collectives.sweeps_from_json(Path("out.json").read_text())
    assert first.sizes.tolist() == [512, 1024]
    assert second.description.startswith("half, max, root 1, ")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "start"), [("plot.PNG", b"\x89PNG"), ("plot.svg", b"<?xml")])
def test_a_plot_is_saved(name, start, bench):
    assert bench("all_gather", "-e", "4K", "-f", "8", *QUICK, "--plot", name)[0] == 0
    assert Path(name).read_bytes().startswith(start)


def test_wrong_values_fail_the_run(bench, monkeypatch):
    def with_the_wrong_reduction(rank, *args):
        from unittest import mock

        import torch.distributed as dist

        from coursekit.runtime.benchmark import operations, timing

        with mock.patch.object(operations, "_reduce_op", lambda case: dist.ReduceOp.MIN):
            return timing.measure_row(rank, *args)

    monkeypatch.setattr(session, "measure_row", with_the_wrong_reduction)
    status, table, errors = bench("all_reduce", "--ranks", "2", "-b", "1K", "-e", "1K", *QUICK)
    assert (status, rows(table)[0][8]) == (1, "512")
    assert "# Out of bounds values : 1024 FAILED" in table
    assert "1,024 values were wrong" in errors


def test_a_dead_rank_keeps_the_finished_rows(bench, monkeypatch):
    def dies_at_the_second_size(rank, case, *_):
        return os._exit(9) if case.size > 8 else BenchRow(case, HalfRow(1, 0), HalfRow(1, 0))

    monkeypatch.setattr(session, "measure_row", dies_at_the_second_size)
    Path("out.json").write_text("earlier results")
    status, _, errors = bench("--ranks", "1", "-e", "32", "--json", "out.json")
    assert Path("out.json.earlier").read_text() == "earlier results"
    assert status == 1
    assert "stopped after 1 of 3 rows: rank 0 exited with status 9" in errors
    assert json.loads(Path("out.json").read_text())["sweeps"][0]["sizes_bytes"] == [8]
    (sweep,) = readers.read_sweeps("out.json")
    assert (sweep.complete, sweep.nodes) == (False, 1)


def test_only_a_copy_that_this_run_made_of_earlier_sweeps_is_removed(tmp_path):
    path, sweeps = tmp_path / "out.json", b'"coursekit-sweeps"'
    path.write_text("a baseline")
    for content, complete in [(sweeps + b"1", True), (sweeps + b"2", False), (sweeps + b"3", False), (sweeps, True)]:
        session.ResultFile(path, sweeps).save_last(content, complete=complete)
    held = {file.suffix: file.read_bytes()[-1:] for file in tmp_path.iterdir()}
    assert held == {".json": b'"', ".earlier": b"e", ".earlier2": b"1", ".earlier3": b"2"}


@pytest.mark.parametrize("room", [0, 1])
def test_a_full_disk_leaves_the_earlier_file(bench, monkeypatch, room):
    def write(path, content, **options):
        if content.count(b"size_bytes") > room:
            raise InputError("out.json: cannot write it: No space left on device.")
        path.write_bytes(content)

    monkeypatch.setattr(session, "measure_row", lambda rank, case, *_: BenchRow(case, HalfRow(1, 0), HalfRow(1, 0)))
    monkeypatch.setattr(session, "write_whole", write)
    Path("out.json").write_text("earlier results")
    status, _, errors = bench("--ranks", "1", "-e", "32", "--json", "out.json")
    assert (status, "No space left" in errors) == (1, True)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out.json": "earlier results"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("allredcue", "Did you mean all_reduce"),
        ("-b 1G -e 1M", "-b 1G is larger than -e 1M"),
        ("-b lots", "-b: 'lots' is not a size"),
        ("-e 1M -f 1", "-f 1 never reaches -e"),
        ("-f 0", "-f must be"),
        ("-i 0", "-i must be"),
        ("-e 1G -i 1", "more than 10,000 sizes"),
        ("-n 0", "-n must be"),
        ("-w -1", "-w must be"),
        ("-T 0", "-T must be"),
        ("-d f8e4m3", "Choose from int8"),
        ("-o mulsum", "unknown reduction"),
        ("-o avg -d int32", "needs a floating-point type"),
        ("-r first", "-r must be a rank"),
        ("broadcast --ranks 2 -r 2", "not one of the 2 ranks"),
        ("--ranks 0", "--ranks must be"),
        ("--ranks 5000", "--ranks must be"),
        ("-e 1P", "does not fit"),
        ("--json missing/out.json", "there is no folder missing"),
        ("--json .", "cannot write there"),
        ("--json --plot", "needs a file name"),
        ("--plot plot.docx", "must end in .png"),
        ("--json a.png --plot a.png", "both name"),
        ("--json kept.json -e 1P", "does not fit"),
        ("--json new.json -e 1P", "does not fit"),
    ],
)
def test_bad_input_gets_one_message_and_touches_no_file(arguments, message, bench):
    Path("kept.json").write_text("earlier results")
    status, table, errors = bench(*arguments.split())
    assert (status, table) == (2, "")
    (complaint,) = [line for line in errors.splitlines() if not line.startswith("#")]
    assert message in complaint
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"kept.json": "earlier results"}


@given(first=st.integers(0, 2**20), extra=st.integers(0, 2**40), factor=st.integers(2, 20))
def test_sizes_run_from_first_to_last(first, extra, factor):
    sizes = parse_request("all", first=str(first), last=str(first + extra), factor=factor, step="1").sizes(0)
    assert sizes == sorted(set(sizes))
    assert sizes[0] == first
    assert sizes[-1] <= first + extra < max(1, sizes[-1] * factor)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_rows_are_saved_as_they_come_and_outlast_an_interrupt(number, bench, monkeypatch):
    def saved():
        (sweep,) = readers.read_sweeps("out.json")
        return sweep.complete, sweep.sizes.tolist()

    def starting(console, case, row, total):
        if row == 3:
            assert saved() == (False, [8, 16])  # all that a sudden death would leave
            signal.raise_signal(number)

    monkeypatch.setattr(session.Console, "starting", starting)
    previous = signal.signal(number, lambda *_: pytest.fail("bench did not handle the signal"))
    try:
        status, _, errors = bench("--ranks", "1", "-e", "64", *QUICK, "--json", "out.json")
    finally:
        signal.signal(number, previous)
    assert (status, saved()) == (130, (False, [8, 16]))
    assert "interrupted after 2 of 4 rows" in errors


@pytest.mark.slow
def test_a_terminated_command_keeps_its_rows_and_leaves_no_process():
    number = signal.SIGTERM
    command = [sys.executable, "-m", "coursekit", "bench", "-b", "1K", "-e", "8M", "-i", "1K", "--json", "out.json"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if not line.startswith("#"))
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 130
    assert "interrupted after" in errors
    assert "Traceback" not in errors
    saved = json.loads(Path("out.json").read_text())
    assert (saved["details"]["complete"], saved["sweeps"][0]["sizes_bytes"][0]) == (False, 1024)
    assert not any(member.is_running() for member in family)


@pytest.mark.slow
def test_rows_outlast_a_closed_pipe():
    command = [sys.executable, "-m", "coursekit", "bench", "-g", "1", "-e", "8M", "-i", "1K", "--json", "out.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        next(line for line in process.stdout if "float" in line)
        process.stdout.close()
        assert process.wait(timeout=120) == 1
    (sweep,) = readers.read_sweeps("out.json")
    assert (sweep.complete, sweep.sizes[0]) == (False, 8)


def test_a_rank_count_that_contradicts_torchrun_is_refused(bench, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "16"}.items():
        monkeypatch.setenv(name, value)
    status, _, errors = bench("--ranks", "8")
    assert status == 2
    assert "--ranks is 8, but torchrun started 16" in errors
