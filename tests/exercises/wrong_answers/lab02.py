"""Edits of lab 2's solutions: (exercise, mistake, edits) that are wrong, and (exercise, edits) that are right."""

MAXIMUM = "dist.all_reduce(value, op=dist.ReduceOp.MAX)"
POLYFIT = "np.polyfit(sizes, times, 1, w=1 / times)"
FACTOR = "2 * (ranks - 1) / ranks"

WRONG = [
    ("2.1", "both-directions", {"1e9 / 2": "1e9"}),
    ("2.1", "bits-for-bytes", {"1e9 / 2": "1e9 / 16"}),
    ("2.1", "mb-for-mib", {"2**20": "1e6"}),
    ("2.1", "gib-for-gb", {"1e9": "2**30"}),
    ("2.1", "no-latency", {"latency + ": ""}),
    ("2.1", "latency-once", {"latency + ": "", "return ": "return latency + "}),
    ("2.1", "microseconds-as-seconds", {" * 1e-6": ""}),
    ("2.1", "both-directions+mb-for-mib", {"1e9 / 2": "1e9", "2**20": "1e6"}),
    ("2.1", "whole-array-each-step", {"size / ranks": "size"}),
    ("2.2", "missing-wait", {"synchronize()\n    return": "return"}),
    ("2.2", "no-warm-up", {"range(3)": "range(0)"}),
    ("2.2", "warm-up-still-running", {"synchronize()\n    start": "start"}),
    ("2.2", "waits-every-call", {"    synchronize()\n    return": "        synchronize()\n    return"}),
    ("2.2", "total-for-mean", {" / repeats": ""}),
    ("2.2", "wrong-repeats", {"range(repeats)": "range(10)"}),
    ("2.2", "wrong-clock", {"clock()": "__import__('time').time()"}),
    ("2.2", "endless-loop", {"for _ in range(repeats)": "while True"}),
    ("2.3", "sum-for-max", {", op=dist.ReduceOp.MAX": ""}),
    ("2.3", "min-for-max", {"MAX": "MIN"}),
    ("2.3", "own-time", {"value.item()": "seconds"}),
    ("2.3", "rank-zero", {MAXIMUM: "dist.broadcast(value, 0)"}),
    ("2.3", "integer-tensor", {"float64": "int64"}),
    ("2.3", "no-return", {"return ": ""}),
    ("2.3", "wrong-type", {"value.item()": "value"}),
    ("2.4", "elements-for-bytes", {"size // 4": "size"}),
    ("2.4", "wrong-size", {"size // 4": "size // 8"}),
    ("2.4", "algbw-for-busbw", {FACTOR: "1"}),
    ("2.4", "one-lap", {FACTOR: "(ranks - 1) / ranks"}),
    ("2.4", "gigabytes", {"size / seconds": "size / seconds / 1e9"}),
    ("2.4", "allocation-timed", {"all_reduce(tensor)": "all_reduce(tensor.clone())"}),
    ("2.4", "called-too-soon", {"lambda: ": ""}),
    ("2.4", "missing-wait", {"all_reduce(tensor)": "all_reduce(tensor, async_op=True)"}),
    ("2.4", "timer-unused", {"timer(lambda": "runtime.time_op(lambda"}),
    ("2.4", "extra-work-timed", {"all_reduce(tensor)": "all_reduce(tensor.fill_(1))"}),
    ("2.4", "not-one-all-reduce", {"dist.all_reduce(tensor)": "(dist.all_reduce(tensor), dist.barrier())"}),
    ("2.5", "unweighted", {", w=1 / times": ""}),
    ("2.5", "slope-for-bandwidth", {"1 / seconds_per_byte": "seconds_per_byte"}),
    ("2.5", "swapped", {"seconds_per_byte, latency =": "latency, seconds_per_byte ="}),
    ("2.5", "single-row", {POLYFIT: "times[-1] / sizes[-1], times[0]"}),
    ("2.5", "wrong-units", {"1 / seconds_per_byte": "1e-9 / seconds_per_byte"}),
    ("2.5", "wrong-weights", {"w=1 / times": "w=times"}),
    ("2.1", "one-lap", {"2 * (ranks - 1)": "(ranks - 1)"}),
    ("2.2", "wrong-value", {" / repeats": " / (repeats + 1)"}),
    (
        "2.4",
        "machine-ranks",
        {"def all_reduce": "machine = runtime.machine()\ndef all_reduce", "dist.get_world_size()": "machine.ranks"},
    ),
    ("2.4", "fixed-rank-count", {"dist.get_world_size()": "8"}),
]

ALSO_RIGHT = [
    ("2.2", {"range(3)": "range(1)"}),
    ("2.3", {"float64": "float32", ", device=runtime.device())": ").to(runtime.device())"}),
    ("2.5", {POLYFIT: "np.linalg.lstsq(np.c_[sizes, 1 + 0 * sizes] / times[:, None], 1 + 0 * times, rcond=None)[0]"}),
]
