"""Read large logs and traces, each in a fresh process, and report its CPU time and peak memory.

    python tests/benchmarks/reader_benchmark.py [logs] [trace] [huge] [--hta PYTHON] [--trace FILE]

PYTHON is an interpreter that has Holistic Trace Analysis. All input is synthetic, unless FILE names a real trace.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from coursekit.diagnosis import sample

MB = 10**6
LOG_SECONDS, LOG_BYTES, MOST_GROWTH, LEAST_SPEED_UP, HUGE_BYTES = 10, 300 * MB, 1.25, 3, 1000 * MB
TABLE_SECONDS, TABLE_BYTES = 5, 150 * MB

# Each prints the CPU time of its work alone, imports left out, and then its answer.
OURS = """
from coursekit import readers
start = time.process_time()
summaries = [record.summary for record in readers.read(path)]
print(time.process_time() - start, summaries[0].get("overlap_pct", len(summaries)))
"""
PLAIN_LOOP = """
start = time.process_time()
words = sum(len(line.split()) for line in open(path, encoding="utf-8"))
print(time.process_time() - start, words)
"""
HTA = """
from hta.configs.config import logger
from hta.trace_analysis import TraceAnalysis
logger.setLevel("ERROR")
def used():
    return sum(os.times()[:4])
start = used()
analysis = TraceAnalysis(trace_files={0: path}, trace_dir=os.path.dirname(path), include_last_profiler_step=True)
overlap = analysis.get_comm_comp_overlap(visualize=False)["comp_comm_overlap_pctg"][0]
print(used() - start, overlap)
"""


def measure(code, path, python=sys.executable):
    """Seconds of work, seconds in all, peak bytes, and the answer."""
    command = [python, "-W", "ignore", "-c", f"import os, sys, time\npath = sys.argv[1]\n{code}", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}) as run:
        seconds, answer = run.stdout.read().split()[-2:]
        usage = os.wait4(run.pid, 0)[2]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return float(seconds), usage.ru_utime + usage.ru_stime, peak, float(answer)


def write_log(path, kind, size):
    debug, table = sample("nccl-debug"), sample("nccl-tests")
    progress = "".join(f"step {step} | loss 2.{step:04} | 4096 tokens/s | ███▍ 34%\n" for step in range(2000))
    connections = "".join(line for line in debug.splitlines(keepends=True) if " via " in line)
    repeated = {
        "NCCL_DEBUG lines": connections,
        "whole jobs' NCCL_DEBUG logs": debug + connections * 30,
        "a job's own output": progress,
        "nccl-tests tables": table,
    }[kind].encode()
    with path.open("wb") as file:
        file.write((debug + table).encode())
        for _ in range(size // len(repeated)):
            file.write(repeated)


def write_trace(path, size):
    """For each kernel an operator, a launch and a flow between them, with arguments as long as the profiler's."""
    with path.open("w") as file:
        file.write('{"schemaVersion": 1, "distributedInfo": {"backend": "nccl", "rank": 0}, "traceEvents": [\n')
        index = 0
        while file.tell() < size:
            events = []
            for index in range(index + 1, index + 501):  # noqa: B020
                events += kernel_events(index)
            file.write("".join(json.dumps(event) + ",\n" for event in events))
        file.write('{"ph": "M", "name": "process_name", "pid": 0, "tid": 0, "ts": 0, "args": {"name": "python"}}]}')


def kernel_events(index):
    now, is_nccl = 4_000_000_000 + 100 * index, index % 50 == 0
    stream, ids = 20 if is_nccl else 7, {"External id": index, "correlation": index}
    name = (
        "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgs)" if is_nccl else f"gemm_bf16_128x128_{index % 40}"
    )
    launch = {"device": 0, "context": 1, "stream": stream, "queued": 0, "registers per thread": 96, "shared memory": 0}
    shape = {"blocks per SM": 0.5, "warps per SM": 4.0, "grid": [64, 1, 1], "block": [256, 1, 1]}
    operator = {"External id": index, "Record function id": 0, "Ev Idx": index, "Sequence number": index}
    cpu, gpu = {"pid": 900, "tid": 900}, {"pid": 0, "tid": stream}
    return [
        *(
            {"ph": "X", "cat": "cpu_op", "name": op, **cpu, "ts": now + depth, "dur": 20 - 2 * depth, "args": operator}
            for depth, op in enumerate(["aten::linear", "aten::matmul", "aten::mm"])
        ),
        {"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", **cpu, "ts": now + 5, "dur": 6, "args": ids},
        {"ph": "s", "id": index, **cpu, "ts": now + 5, "cat": "ac2g", "name": "ac2g"},
        {"ph": "X", "cat": "kernel", "name": name, **gpu, "ts": now + 30, "dur": 900 if is_nccl else 70}
        | {"args": ids | launch | shape},
        {"ph": "f", "id": index, **gpu, "ts": now + 30, "cat": "ac2g", "name": "ac2g", "bp": "e"},
    ]


def logs(folder, _):
    path = folder / "large.log"
    for kind in ["NCCL_DEBUG lines", "whole jobs' NCCL_DEBUG logs", "a job's own output", "nccl-tests tables"]:
        write_log(path, kind, 25 * MB)
        quarter = measure(OURS, path)[0]
        write_log(path, kind, 100 * MB)
        work, seconds, peak, _ = measure(OURS, path)
        growth = work / quarter / 4
        most, room = (TABLE_SECONDS, TABLE_BYTES) if "tables" in kind else (LOG_SECONDS, LOG_BYTES)
        print(f"100 MB of {kind}: {seconds:.1f} s and {peak / MB:.0f} MB (targets {most} s, {room // MB} MB);")
        plain = measure(PLAIN_LOOP, path)[0]
        print(f"  {growth:.2f} times the cost per byte of 25 MB; merely splitting its lines takes {plain:.1f} s")
        yield seconds <= most and peak <= room and growth <= MOST_GROWTH


def trace(folder, options):
    if not (path := options.trace):
        write_trace(path := folder / "trace.json", 50 * MB)
    ours = min(measure(OURS, path) for _ in range(3))
    print(
        f"overlap of {path.name}: {ours[3]}% in {ours[0]:.2f} s ({ours[1]:.2f} s with imports), {ours[2] / MB:.0f} MB"
    )
    if not options.hta:
        print("  not compared: name an interpreter that has Holistic Trace Analysis with --hta")
        return
    peer = min(measure(HTA, path.resolve(), options.hta) for _ in range(3))
    print(f"  Holistic Trace Analysis: {peer[3]}% in {peer[0]:.2f} s ({peer[1]:.2f} s), {peer[2] / MB:.0f} MB")
    print(f"  {peer[0] / ours[0]:.1f} times faster (target {LEAST_SPEED_UP}); {peer[1] / ours[1]:.1f} with imports")
    yield peer[0] / ours[0] >= LEAST_SPEED_UP and abs(peer[3] - ours[3]) < 0.5


def huge(folder, _):
    write_trace(path := folder / "huge.json", 1000 * MB)
    _, seconds, peak, _ = measure(OURS, path)
    print(f"a 1 GB trace: {seconds:.0f} s and {peak / MB:.0f} MB (target {HUGE_BYTES // MB} MB)")
    yield peak <= HUGE_BYTES


if __name__ == "__main__":
    parts = {part.__name__: part for part in (logs, trace, huge)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}")
    parser.add_argument("--hta", metavar="PYTHON")
    parser.add_argument("--trace", metavar="FILE", type=Path)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        met = [each for name in options.parts or parts for each in parts[name](Path(folder), options)]
    sys.exit(not all(met))
