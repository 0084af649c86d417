"""`run`: one function, on every rank."""

import inspect
import os
from collections.abc import Callable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

from coursekit.errors import InputError
from coursekit.runtime import detection
from coursekit.runtime.emulation.referee import Referee
from coursekit.runtime.emulation.venues import emulated_machine, wants_strict
from coursekit.runtime.errors import RunError, brief_interrupt
from coursekit.runtime.plans import inheritable, make_plan
from coursekit.runtime.results import Results
from coursekit.runtime.selection import Machine, Placement, place, read_timeout
from coursekit.runtime.slurm.setting import read_setting

if TYPE_CHECKING:
    from coursekit.fabric import Topology

T = TypeVar("T")
DEFAULT_TIMEOUT = 60.0

elsewhere: Callable[..., Results[Any]] | None = None  # set in the grader's judge, whose ranks another process starts


def run(
    function: Callable[..., T],
    /,
    *args: Any,
    ranks: int | None = None,
    timeout: float | None = None,
    env: Mapping[str, str | int | float] | None = None,
    emulate: "Topology | None" = None,
    strict: bool | None = None,
) -> Results[T]:
    """Call `function(rank, *args)` on every rank of a ready process group, and return their results.

    `ranks` defaults to `machine().ranks`. `timeout` is in seconds, not counting a queue or the start of the ranks;
    it defaults to `COURSEKIT_TIMEOUT`, or else 60. `env` sets variables such as `NCCL_ALGO` for this run alone.

    `emulate` puts CPU ranks on a topology's endpoints, paces their traffic by its links, and enforces NCCL's rules.
    `strict` enforces those rules on gloo, and defaults to `COURSEKIT_STRICT_RULES`.

    With `COURSEKIT_SLURM` set, ranks that are not emulated run in a Slurm job. Otherwise a run on GPUs waits its turn.

    Raises `RankError` if a rank raises, `RanksStuck` at the deadline, and their base, `RunError`, if a rank dies.
    `MachineError`, also a `RunError`, means that the machine failed, or had no turn or job to run in (`NoAccess`).
    """
    if detection.known_inside_rank is not None:
        raise InputError("a rank cannot start ranks of its own: call run and sweep from the notebook or script.")
    if elsewhere:
        return elsewhere(function, *args, ranks=ranks, timeout=timeout, env=env, emulate=emulate, strict=strict)
    _check_signature(function, args)
    seconds = _seconds(timeout)
    try:
        machine, placement = choose_ranks(ranks, emulate)
        refereed = emulate is not None or (wants_strict(strict, os.environ) and not placement.gpus)
        referee = Referee(placement.ranks, emulate) if refereed else None
        slurm = read_setting(os.environ) if emulate is None else None
        inherited = inheritable(os.environ, remote=slurm is not None)
        plan = make_plan(
            placement.origin,
            placement.ranks,
            placement.gpus,
            inherited=inherited | dict(placement.settings),
            env=env,
            refereed=refereed,
            nodes=machine._nodes,
        )
        values, output, nccl_log = detection.pool_for(slurm).call(
            plan, function, args, timeout=seconds, machine=machine, environment=inherited, referee=referee
        )
    except (RunError, KeyboardInterrupt) as error:
        # The runtime's own frames would bury the learner's line.
        with brief_interrupt():
            raise error.with_traceback(None) from None
    return Results(
        _values=tuple(values),
        origin=placement.origin,
        description=placement.description,
        output=output,
        nccl_log=nccl_log,
        timeline=referee.timeline() if referee else None,
    )


def choose_ranks(ranks: int | None, emulate: "Topology | None") -> tuple[Machine, Placement]:
    if emulate is None:
        return detection.machine(), detection.place(ranks)
    machine = emulated_machine(emulate, ranks)
    return machine, place(machine, None)


def _check_signature(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    if not callable(function):
        raise InputError(f"run needs the function itself, as in run(step), not a {type(function).__name__}.")
    try:
        inspect.signature(function, follow_wrapped=False).bind(0, *args)
    except TypeError as error:
        name = getattr(function, "__name__", "function")
        raise InputError(f"each rank calls {name}(rank{', _' * len(args)}), which does not fit it: {error}.") from None
    except ValueError:  # a built-in with no signature
        pass


def _seconds(timeout: float | None) -> float:
    if timeout is None:
        return read_timeout(os.environ) or DEFAULT_TIMEOUT
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not timeout > 0:
        raise InputError(f"timeout must be a number of seconds above zero, not {timeout!r}.")
    return float(timeout)
