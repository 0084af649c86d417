"""The process in which students' code runs: attempts come in on standard input, and outcomes go out, a line each."""

import ast
import json
import linecache
import math
import os
import resource
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from numbers import Real
from typing import Any

import numpy as np

from coursekit import exercises, fabric, runtime
from coursekit.classroom.outcomes import MACHINE_FAILED, MOST_FEEDBACK, Attempt, Outcome
from coursekit.exercises import calling
from coursekit.exercises.exercise import Answer

_NO_DEADLINE = 86_400  # The supervisor keeps the time, and does not count what a busy machine adds.
_TRUSTED = ("coursekit.exercises", "coursekit.collectives", "coursekit.fabric", "coursekit.classroom")
_cell_numbers = count(1)


class _NotPassed(Exception):
    pass


class _GradingLab:
    """The `lab` of a check cell: the student's own numbers, but checks on inputs that they have not seen."""

    def __init__(self, number: int, attempt: Attempt) -> None:
        self._own = exercises.lab(number, seed=attempt.seed)
        self._hidden = exercises.lab(number, seed=attempt.hidden_seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def check(self, exercise: str, answer: Answer) -> None:
        verdict = self._hidden.judge(exercise, answer)
        if verdict.status != "passed":
            feedback = verdict.feedback or "It raises NotImplementedError, or calls something that does."
            raise _NotPassed(Outcome(mistake=verdict.mistake or "unsolved", feedback=feedback))


def judge(number: int, attempt: Attempt) -> Outcome:
    calling.fix_random_numbers()
    student: dict[str, Any] = {"__name__": "__main__", "lab": exercises.lab(number, seed=attempt.seed)}
    errors = _run_each(attempt.answer, student)
    if not all(name in student for name in attempt.names):
        return Outcome(mistake="error", feedback="\n".join(["Your function could not be defined.", *errors]))
    instructor = {name: student[name] for name in attempt.names}
    instructor |= {"__name__": "__main__", "lab": _GradingLab(number, attempt)}
    errors += _run_each(attempt.setting, instructor)
    outcome = _check(attempt.check, instructor)
    if outcome.mistake == "error" and errors:
        return Outcome(mistake="error", feedback="\n".join([outcome.feedback, *errors]))
    return outcome


def _run_each(statements: Sequence[str], names: dict[str, Any]) -> list[str]:
    """Go on after an error, as a person would in a notebook."""
    errors = []
    for code in statements:
        file = f"<cell {next(_cell_numbers)}>"
        linecache.cache[file] = (len(code), None, code.splitlines(keepends=True), file)
        try:
            exec(compile(code, file, "exec"), names)
        except Exception as error:
            errors.append(f"Before that, `{code.splitlines()[0][:80]}` raised {type(error).__name__}: {error}")
    return errors


def _check(code: str, names: dict[str, Any]) -> Outcome:
    """As in nbgrader, a check passes unless it raises, and a number on its last line is the points earned."""
    body = ast.parse(code).body
    last, value = body[-1], None
    try:
        if isinstance(last, ast.Expr):
            exec(compile(ast.Module(body[:-1], []), "<check>", "exec"), names)
            value = eval(compile(ast.Expression(last.value), "<check>", "eval"), names)
        else:
            exec(compile(ast.Module(body, []), "<check>", "exec"), names)
    except _NotPassed as failure:
        outcome: Outcome = failure.args[0]
        return outcome
    except runtime.MachineError as error:
        return Outcome(mistake=MACHINE_FAILED, feedback=str(error))
    except AssertionError as error:
        return Outcome(mistake="failed-test", feedback=str(error) or "It did not pass one of the tests.")
    except Exception as error:
        return Outcome(mistake="error", feedback=f"The test ended with {type(error).__name__}: {error}")
    if isinstance(value, bool | np.bool_):
        return Outcome() if value else Outcome(mistake="failed-test", feedback="It did not pass the test.")
    if isinstance(value, Real):
        points = float(value) if 0 < float(value) < math.inf else 0
        return Outcome(points=points, feedback=f"The tests gave it {points:g}.")
    return Outcome()


def _functions() -> dict[tuple[int, str], object]:
    """What the checks rely on, to notice an answer that swaps a piece of it."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_TRUSTED)]
    owners: list[object] = [*modules, math, np, sys.modules["builtins"], sys.modules[__name__]]
    owners += [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {(id(owner), name): value for owner in owners for name, value in vars(owner).items() if callable(value)}


def _idle(rank: int) -> None:
    pass


def main(number: int, memory: int) -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    for limit, most in ((resource.RLIMIT_DATA, memory), (resource.RLIMIT_FSIZE, memory), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # macOS refuses some; the supervisor watches memory in any case
            resource.setrlimit(limit, (most, most))
    calling.DEADLINE = _NO_DEADLINE
    os.environ["COURSEKIT_TIMEOUT"] = str(_NO_DEADLINE)
    # If ranks cannot start here, that must stop the grading and not pass for a student's mistake.
    exercises.lab(number)
    calling.fix_random_numbers()  # imports torch now, and not in a student's time
    runtime.run(_idle, emulate=fabric.switched_node(3, bandwidth=1e12))
    runtime.run(_idle)
    os.dup2(nowhere, 2)
    print(json.dumps({"token": "ready"}), file=replies)
    for line in requests:
        request, before = json.loads(line), _functions()
        outcome = judge(number, Attempt(**request["attempt"]))
        after = _functions()
        if any(after.get(key) is not value for key, value in before.items()):
            outcome = Outcome(mistake="changes-the-checks", feedback="Your answer replaces a part of what checks it.")
        fields = asdict(outcome) | {"feedback": outcome.feedback[:MOST_FEEDBACK]}
        print(json.dumps({"token": request["token"], "outcome": fields}), file=replies)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
