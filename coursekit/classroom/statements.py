"""A notebook's code as top-level statements, each with the names that it makes and needs. Nothing is run."""

import ast
import re
import symtable
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

MOST_CELL_CHARACTERS = 100_000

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
