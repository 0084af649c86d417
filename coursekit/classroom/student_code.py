"""The code in a student's notebook, and the few statements of it that one answer needs. Nothing is run.

Statements are found by the names that they make, and not by their cells' places or metadata. That is why it does not
matter which cells a student has moved, copied or deleted, nor what else they have left in the notebook.
"""

import ast
import builtins
import re
import symtable
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from typing import TypeAlias

from IPython.core.inputtransformer2 import TransformerManager

from coursekit.classroom.sandbox import Outcome
from coursekit.publishing.ipynb import Cell, role

MOST_CELL_CHARACTERS = 100_000
MOST_VERSIONS = 3  # of one function

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# These run their code as if they were not there, so the names that it makes must be seen.
_TRANSPARENT_MAGIC = re.compile(r"\A\s*%%(time|capture|prun)\b.*|(^ *|(?<==) *)%time +(?=\S)", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Statement:
    code: str
    binds: frozenset[str]
    changes: frozenset[str]  # as `table` is by `table[0] = 1` or `table.append(1)`
    needs: frozenset[str]
    is_import: bool
    is_definition: bool

    @property
    def is_action(self) -> bool:
        return not (self.is_import or self.is_definition)


def statements(source: str) -> list[Statement]:
    """Raises SyntaxError for a cell that a kernel could not run either."""
    if len(source) > MOST_CELL_CHARACTERS:
        raise SyntaxError(f"the cell is over the limit of {MOST_CELL_CHARACTERS:,} characters")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [_statement(part) for node in _parsed(source).body for part in _one_import_each(node)]
    except SyntaxError:
        raise
    except (ValueError, RecursionError, MemoryError, RuntimeError):
        raise SyntaxError("the cell is nested too deeply, or is not text") from None


def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        return ast.parse(TransformerManager().transform_cell(_TRANSPARENT_MAGIC.sub(r"\2", source)))


def _one_import_each(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.Import):
        return [ast.Import([alias]) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
    return [node]


def _statement(node: ast.stmt) -> Statement:
    code = ast.unparse(node)
    table = symtable.symtable(code, "cell", "exec")
    # From Python 3.12, a comprehension's variables are listed with the module's.
    loops = (each.target for each in _at_top_level(node) if isinstance(each, ast.comprehension))
    passing = {name.id for target in loops for name in ast.walk(target) if isinstance(name, ast.Name)}
    symbols = [symbol for symbol in table.get_symbols() if symbol.get_name() not in passing]
    binds = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    needs = {symbol.get_name() for symbol in symbols if symbol.is_referenced()} | set(_globals_within(table))
    if "get_ipython" in needs:  # a magic's code is only a string
        needs |= set(re.findall(r"\w+", code)) - binds
    if isinstance(node, ast.AugAssign):
        needs |= binds
    elif not isinstance(node, ast.Assign):
        needs -= binds
    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
        binds = {"*"}
    changes = frozenset(filter(None, map(_changed_name, _at_top_level(node))))
    is_import = isinstance(node, ast.Import | ast.ImportFrom)
    return Statement(code, frozenset(binds), changes, frozenset(needs), is_import, isinstance(node, _DEFINITIONS))


def _globals_within(table: symtable.SymbolTable) -> Iterator[str]:
    for child in table.get_children():
        yield from (symbol.get_name() for symbol in child.get_symbols() if symbol.is_global())
        yield from _globals_within(child)


def _at_top_level(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _at_top_level(child)


def _changed_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        node = node.value.func
    elif not (isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)):
        return None
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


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


class StudentCode:
    """`asked` names the functions of each exercise. `versions` of them are listed likeliest first."""

    def __init__(self, cells: Sequence[Cell], stubs: Mapping[str, Statement], asked: Mapping[str, list[str]]) -> None:
        self.cells: list[list[Statement]] = []
        self._unreadable: list[tuple[str, SyntaxError]] = []
        self._counts: list[int] = []  # of the kernel, when it last ran each cell
        self._check_cells: dict[str, int] = {}
        # One key, pressed by accident, turns a cell of code into one of text.
        for cell in (each for each in cells if each["cell_type"] == "code" or role(each) == "exercise"):
            try:
                parts = statements(cell["source"])
            except SyntaxError as error:
                self._unreadable.append((cell["source"], error))
                continue
            for exercise, checked in [check for part in parts for check in _checks_in(part)]:
                self._check_cells[exercise] = len(self.cells)
                parts += _under_another_name(asked.get(exercise, []), checked)
            self.cells.append(parts)
            self._counts.append(cell.get("execution_count") or 0)
        self.parts = [part for cell in self.cells for part in cell]
        self._as_run = sorted(range(len(self.cells)), key=self._counts.__getitem__)
        newest_first = self._parts_of(self._as_run)[::-1]
        self.versions = {}
        for name, stub in stubs.items():
            written = (part for part in newest_first if name in part.binds and part.code != stub.code)
            self.versions[name] = list({part.code: part for part in written}.values())[:MOST_VERSIONS]
        by_count = sorted(cells, key=lambda cell: cell.get("execution_count") or 0)
        self.verdicts = {name: passed for cell in by_count for name, passed in cell.get("verdicts", {}).items()}

    def sessions(self, exercise: str) -> Iterator[list[Statement]]:
        """What had been run by the time of the check, by the kernel's counts; then from the top; then everything."""
        check = self._check_cells.get(exercise, len(self.cells) - 1)
        if until := self._counts[check] if exercise in self._check_cells else max(self._counts):
            yield self._parts_of([index for index in self._as_run if 0 < self._counts[index] <= until])
        yield self._parts_of(range(check + 1))
        yield self.parts

    def is_written(self, name: str) -> bool:
        """Also in a file that a cell writes, or in a string for `exec`, where only a replay will find it."""
        return bool(self.versions[name]) or any(part.is_action and f"def {name}(" in part.code for part in self.parts)

    def why_unwritten(self, name: str) -> Outcome:
        for source, error in self._unreadable:
            if re.search(rf"\bdef {name}\b", source):
                where = f", at line {error.lineno}" if error.lineno else ""
                return Outcome(mistake="syntax-error", feedback=f"The cell with {name} cannot run{where}: {error.msg}.")
        return Outcome(mistake="unsolved", feedback=f"{name} has not been written, or has been given another name.")

    def _parts_of(self, indices: Sequence[int]) -> list[Statement]:
        return [part for index in indices for part in self.cells[index]]


def _checks_in(part: Statement) -> Iterator[tuple[str, str]]:
    for node in ast.walk(ast.parse(part.code)) if "lab.check(" in part.code else ():
        match node:
            case ast.Call(ast.Attribute(ast.Name("lab"), "check"), [ast.Constant(str(exercise)), checked]):
                yield exercise, ast.unparse(checked)


def _under_another_name(names: list[str], checked: str) -> list[Statement]:
    """`lab.check("3.2", my_shift)` passes in a notebook, so it counts as `shift = my_shift`."""
    if len(names) != 1 or names[0] in re.findall(r"\w+", checked):
        return []
    try:
        return statements(f"{names[0]} = {checked}")
    except SyntaxError:
        return []
