"""The runtime's speed targets, each beside its baseline from the same run: `python tests/benchmarks/run.py`.

Variants take turns, so that a busy spell slows both. Name benchmarks to run only those. It exits 1 on a missed target.
"""

import contextlib
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

from coursekit import runtime
from coursekit.provenance import Origin
from coursekit.runtime.benchmark.cases import parse_request
from coursekit.runtime.benchmark.ranks import own_ranks
from coursekit.runtime.benchmark.session import BenchRun
from coursekit.runtime.rank import calm_scheduling, check_group
from coursekit.units import MiB, format_size, format_time

BARE_RANK = str(Path(__file__).with_name("bare_rank.py"))
BARE_ENV = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
}


def timed(action):
    def measure():
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    return measure


def in_turns(rounds, *variants):
    """Each variant's samples. The order changes from round to round."""
    samples = {variant: [] for variant in variants}
    for order in itertools.islice(itertools.cycle(itertools.permutations(variants)), rounds):
        for variant in order:
            samples[variant].append(variant())
    return list(samples.values())


def median_gap(ours, theirs):
    """The median relative difference of paired samples, between the ends of its 95% interval by the sign test."""
    gaps = sorted(one / other - 1 for one, other in zip(ours, theirs, strict=True))
    outside = int(len(gaps) / 2 - 0.98 * len(gaps) ** 0.5)
    return gaps[outside], median(gaps), gaps[-1 - outside]


def report(what, ours, baseline, theirs, verdict, met):
    print(f"{'met   ' if met else 'MISSED'} {what}: {format_time(ours)}; {baseline}: {format_time(theirs)}; {verdict}")
    return met


def warm_call():
    for ranks in (2, 4):
        with multiprocessing.get_context("spawn").Pool(ranks) as peer:
            ours = timed(lambda ranks=ranks: runtime.run(lambda rank: rank, ranks=ranks))
            theirs = timed(lambda peer=peer, ranks=ranks: peer.map(abs, range(ranks)))
            in_turns(20, ours, theirs)
            ours, theirs = map(median, in_turns(300, ours, theirs))
        yield report(f"warm call, {ranks} ranks", ours, "multiprocessing.Pool.map", theirs, "target 5 ms", ours <= 5e-3)


def new_group():
    def under_torchrun():
        options = ["--nproc-per-node=4", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [sys.executable, "-m", "torch.distributed.run", *options, BARE_RANK]
        began = time.perf_counter()
        with subprocess.Popen(command, env=BARE_ENV, stdout=subprocess.PIPE, text=True) as launcher:
            assert any("ready" in line for line in launcher.stdout), "torchrun failed"
            seconds = time.perf_counter() - began
            launcher.communicate()
        return seconds

    fresh = itertools.count()
    start = timed(lambda: runtime.run(check_group, ranks=4, env={"NEW_GROUP": next(fresh)}))
    runtime.shutdown()
    first = start()
    ours, theirs = map(median, in_turns(5, start, under_torchrun))
    verdict = f"{theirs / ours:.0f} times sooner, target 10 (the first group took {format_time(first)})"
    yield report("new four-rank group", ours, "torchrun", theirs, verdict, theirs >= 10 * ours)


@contextlib.contextmanager
def bare_group(ranks, backend, scheduling):
    """A function that times a bare loop in processes of its own."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "preexec_fn": scheduling}
        commands = [[sys.executable, BARE_RANK, f"{folder}/store", str(n), str(ranks), backend] for n in range(ranks)]
        members = [stack.enter_context(subprocess.Popen(command, env=BARE_ENV, **options)) for command in commands]

        def loop(*settings):
            for member in members:
                print(*settings, file=member.stdin, flush=True)
            answers = [next(line for line in member.stdout if line.startswith("seconds")) for member in members]
            return max(float(answer.split()[1]) for answer in answers)

        yield loop
        for member in members:
            member.stdin.close()


def loop_on_rank(rank, *settings):
    import bare_rank

    return bare_rank.loop(*settings, runtime.device())


def bench():
    machine = runtime.machine()
    on_gpus = machine.origin is Origin.NCCL
    backend, ranks = ("nccl", machine.ranks) if on_gpus else ("gloo", 2)
    group = own_ranks(ranks, timeout=300)
    with (
        bare_group(ranks, backend, None if on_gpus else calm_scheduling) as alike,
        bare_group(ranks, backend, None) as untuned,
    ):
        for size, rounds in ((MiB, 500), (4 * MiB, 200), (16 * MiB, 100)):
            request = parse_request("all_reduce", first=str(size), last=str(size))
            settings = size, request.warmup, request.repeats

            def row(request=request):
                session = BenchRun(request, group)
                session.run(lambda text: None, lambda *case: None, lambda: None)
                return session.rows[0].out_of_place.seconds

            ours, theirs = in_turns(rounds, row, lambda settings=settings: alike(*settings))
            low, gap, high = median_gap(ours, theirs)
            verdict = f"{gap:+.1%} (95%: {low:+.1%} to {high:+.1%}), target within 5%"
            what = f"bench all_reduce of {format_size(size, binary=True)}, {group.origin}, {ranks} ranks"
            yield report(what, median(ours), "bare loop", median(theirs), verdict, abs(gap) <= 0.05)
            if size == MiB:
                same_ranks = in_turns(rounds, row, lambda s=settings: max(runtime.run(loop_on_rank, *s, ranks=ranks)))
                low, gap, high = median_gap(*same_ranks)
                print(f"       against that loop on bench's own ranks: {gap:+.1%} (95%: {low:+.1%} to {high:+.1%})")
        if not on_gpus:
            tuned, plain = map(median, in_turns(30, lambda: alike(1024, 5, 20), lambda: untuned(1024, 5, 20)))
            print(f"       bare loop at 1 KiB: {format_time(tuned)} with SCHED_BATCH, {format_time(plain)} without")


def help_text():
    def command(*words):
        return timed(lambda: subprocess.run(words, check=True, capture_output=True))

    program = str(Path(sys.executable).with_name("coursekit"))
    ours, theirs = map(median, in_turns(21, command(program, "--help"), command(sys.executable, "-c", "pass")))
    imports = subprocess.run([sys.executable, "-X", "importtime", program, "--help"], capture_output=True, text=True)
    torch = "torch" in imports.stderr.split()
    verdict = f"target 400 ms; imports {'' if torch else 'no '}torch"
    yield report("coursekit --help", ours, "python -c pass", theirs, verdict, ours < 0.4 and not torch)


BENCHMARKS = {"warm": warm_call, "group": new_group, "bench": bench, "help": help_text}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(f"unknown benchmark {min(unknown)!r}: choose from {', '.join(BENCHMARKS)}")
    print(f"{runtime.machine().description}; load average {os.getloadavg()[0]:.1f}; medians")
    met = []
    for name in sys.argv[1:] or BENCHMARKS:
        # Only the timing loop has a GPU form. The others need four ranks on any machine.
        uses_gpus = name == "bench" and runtime.machine().origin is Origin.NCCL
        with mock.patch.dict(os.environ, COURSEKIT_BACKEND="nccl" if uses_gpus else "gloo"):
            met += BENCHMARKS[name]()
    sys.exit(0 if all(met) else 1)
