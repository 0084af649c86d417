"""The few statements of a notebook that one answer needs, in an order that runs.

Statements are found by the names that they make, and not by their cells' places or metadata. That is why it does not
matter which cells a student has moved, copied or deleted, nor what else they have left in the notebook.
"""

import builtins
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from typing import TypeAlias

from coursekit.classroom.statements import Statement

Cells: TypeAlias = Sequence[Sequence[Statement]]


class Reading(Enum):
    """Which to believe, where a name is made in several cells."""

    NEAREST = auto()  # as when the notebook is run from the top
    FILLED = auto()  # as when other cells have since changed it, such as by filling a dictionary
    LAST = auto()  # as when a cell further down has been run since
    COURSE = auto()  # as when a cell that the course provides has been spoilt


@dataclass(frozen=True)
class Program:
    statements: tuple[Statement, ...]
    outside: frozenset[str]  # the names that it needs, of those that were said to be supplied

    @property
    def code(self) -> tuple[str, ...]:
        return tuple(statement.code for statement in self.statements)


def program(
    names: Iterable[str],
    cells: Cells,
    *,
    course: Cells = (),
    chosen: Mapping[str, Statement] | None = None,
    supplied: Collection[str] = (),
    reading: Reading = Reading.NEAREST,
    asked_by: Statement | None = None,
    also: Sequence[Statement] = (),
) -> Program:
    """What makes `names` and runs `also`. `chosen` settles some names; `course` makes those that `cells` do not."""
    own, provided = _Index(cells), _Index(course)
    ordered: list[Statement] = []
    outside: set[str] = set()

    def makers(name: str, asker: Statement | None) -> list[Statement]:
        if name in supplied:
            outside.add(name)
            return []
        if chosen and name in chosen:
            return [chosen[name]]
        is_builtin = hasattr(builtins, name)
        if reading is Reading.COURSE and ((found := provided.makers(name, asker)) or is_builtin):
            return found
        found = own.makers(name, None if reading is Reading.LAST else asker) or provided.makers(name, asker)
        if reading is Reading.FILLED and found:
            found += own.changers(name, found[-1], asker)
        return found if found or is_builtin else own.star_imports

    def needed_by(statement: Statement | None, needs: Iterable[str]) -> list[Statement]:
        return [maker for name in sorted(needs) for maker in makers(name, statement)][::-1]

    # Depth first, on a stack of our own, since a student's chain of names may be of any length.
    seen: set[Statement] = set()
    stack = [(maker, False) for maker in (*needed_by(asked_by, names), *also[::-1])]
    while stack:
        statement, is_ready = stack.pop()
        if is_ready:
            ordered.append(statement)
        elif statement not in seen:
            seen.add(statement)
            stack += [(statement, True), *((maker, False) for maker in needed_by(statement, statement.needs))]
    return Program(tuple(ordered), frozenset(outside))


class _Index:
    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._places = {each: (i, j) for i, cell in enumerate(cells) for j, each in enumerate(cell)}
        self._binders: dict[str, list[tuple[int, int]]] = {}
        for statement, place in self._places.items():
            for name in statement.binds:
                self._binders.setdefault(name, []).append(place)
        self._in_order = list(self._places)
        self.star_imports = [cells[i][j] for i, j in self._binders.get("*", ())]

    def makers(self, name: str, asker: Statement | None) -> list[Statement]:
        """The statements that make or change `name`, in the nearest cell above that makes it, or else below."""
        here, end = self._places.get(asker, (len(self._cells), 0)) if asker else (len(self._cells), 0)
        if asker in self._places and asker.is_definition:
            end = len(self._cells[here])  # a function's body runs later, so it sees all of its own cell
        places = self._binders.get(name, [])
        above, below = [i for i, j in places if (i, j) < (here, end)], [i for i, _ in places if i > here]
        if not above and not below:
            return []
        index = above[-1] if above else below[0]
        cell = self._cells[index][:end] if index == here else self._cells[index]
        # Changing a module would change it for the check too.
        is_module = any(each.is_import for each in cell if name in each.binds)
        return [each for each in cell if name in each.binds or (name in each.changes and not is_module)]

    def changers(self, name: str, maker: Statement, asker: Statement | None) -> list[Statement]:
        """The statements after `maker` that change `name`, until it is made again or `asker` runs."""
        if maker not in self._places or maker.is_import:
            return []
        later = self._in_order[self._in_order.index(maker) + 1 :]
        runs_later = asker is None or asker.is_definition
        meanwhile = takewhile(lambda each: name not in each.binds and (runs_later or each is not asker), later)
        return [each for each in meanwhile if name in each.changes]
