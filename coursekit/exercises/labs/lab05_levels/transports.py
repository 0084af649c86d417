"""Exercise 5.5: the slowest transport in a synthetic NCCL log."""

from itertools import permutations
from random import Random

from coursekit.exercises.calling import call
from coursekit.exercises.exercise import Answer, Exercise
from coursekit.exercises.verdicts import Mistake

# Quickest first, with the ways in which NCCL prints each.
_PRINTED = {
    "P2P": ["P2P/CUMEM", "P2P/IPC/read", "P2P/direct pointer"],
    "SHM": ["SHM/direct/direct"],
    "GPUDirect": ["NET/IB/3/GDRDMA", "NET/Libfabric/1/GDRDMA", "NET/IB/5(5)/GDRDMA/Shared"],
    "host RDMA": ["NET/IB/2", "NET/IBext_v8/7"],
    "sockets": ["NET/Socket/0", "NET/Socket/0/Shared"],
}
_NAMES = list(_PRINTED)
_ALWAYS = [
    "Bootstrap: Using eth0:10.0.0.4<0>",
    "NET/Socket : Using [0]eth0:10.0.0.4<0>",
    "NCCL_SHM_DISABLE set by environment to 0.",
    "P2P Chunksize set to 131072",
]


def _log(vias: list[str], *, start_up: bool = True) -> str:
    lines = list(_ALWAYS) if start_up else []
    for channel, via in enumerate(vias):
        peer = "8[0] [send]" if via.startswith("NET") else "1[1]"
        lines.append(f"Channel {channel:02}/0 : 0[0] -> {peer} via {via}")
    return "".join(f"node1:41:57 [0] NCCL INFO {line}\n" for line in [*lines, "Connected all rings"])


def _check(answer: Answer, generator: Random) -> None:
    name_of = {via: name for name, vias in _PRINTED.items() for via in vias}
    alone = [[via] for via in name_of]
    # Each way round, so that the slowest is neither always at an end nor always the commonest.
    mixed = [[outer, inner, outer] for outer, inner in permutations(name_of, 2)]
    for vias in alone + mixed:
        right, got = max((name_of[via] for via in vias), key=_NAMES.index), call(answer, _log(vias))
        if isinstance(got, str) and got == right:
            continue
        if not isinstance(got, str) or got not in _NAMES:
            name, advice = "no-return" if got is None else "wrong-type", f"Return one of {_NAMES}."
        elif len(vias) > 1:
            name, advice = "not-the-slowest", "One slow connection paces the whole ring. Name each, and take the worst."
        elif call(answer, _log(vias, start_up=False)) == right:
            name, advice = "not-a-connection", "Only what follows `via` is a connection. Other lines name options."
        elif {got, right} == {"GPUDirect", "host RDMA"}:
            name, advice = "gpudirect-missed", "`GDRDMA`, anywhere on a connection's own line, shows GPUDirect."
        else:
            name, advice = "misnamed", "Hold what follows `via` against the table. Not every network is called `IB`."
        raise Mistake(name, f"You said {got!r} where {right!r} is right. {advice} The synthetic log was:\n{_log(vias)}")


TRANSPORT = Exercise(
    id="5.5",
    title="Read the log",
    hints=(
        "Keep the lines that hold ` via `, and take what follows it. Name each of those, and then pick the worst.",
        "Test for `NET/Socket` before `NET`. `max(names, key=order.index)` picks the last in a list called `order`.",
    ),
    check=_check,
)
