from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coursekit.classroom.student_code import program, statements


def result_of(cells, course=()):
    names = {}
    found = program(["answer"], [statements(cell) for cell in cells], course=[statements(cell) for cell in course])
    exec("\n".join(found.code), names)
    return names["answer"]()


@pytest.mark.parametrize(
    "cells",
    [
        ["raise SystemExit", "def answer(): return 6\nwhile True: pass"],
        ["def answer(): return helper(3)", "def helper(x): return 2 * x"],
        ["table = {}\ntable['n'] = 5\ntable.update(m=1)", "def answer(): return sum(table.values())"],
        ["n = 1", "n = 5", "n += 1", "def answer(): return n", "n = 0"],
        ["from math import *", "def answer(): return factorial(3)"],
        ["import absent_package, math", "def answer(): return math.factorial(3)"],
        ["%matplotlib inline\n!pip install something\ndef answer(): return 6"],
        ["%%time\ndef answer(): return 6"],
        ["def twice(f): return lambda: 2 * f()", "@twice\ndef answer(): return 3"],
        ["n = 0\nfor i in range(4):\n    n += i", "answer = lambda: n"],
        ["n = 6", "squares = [1 / 0 for n in range(3)]", "def answer(): return n"],
        ["n = 1 / 0", "def answer():\n    n = 6\n    return n"],
        ["class Box:\n    size = 6", "def answer(): return Box.size"],
    ],
)
def test_an_answer_runs_with_what_it_needs_and_nothing_else(cells):
    assert result_of(cells) == 6


def test_the_course_supplies_what_the_student_deleted():
    assert result_of(["def answer(): return math.factorial(n)", "n = 3"], course=["import math\nn = 4"]) == 6


@given(st.permutations(range(8)))
def test_the_order_of_the_cells_does_not_matter(order):
    cells = ["n0 = 1", *(f"n{i} = 2 * n{i - 1}" for i in range(1, 7)), "def answer(): return n6"]
    assert result_of([cells[index] for index in order]) == 64


def test_a_long_chain_of_names_does_not_exhaust_the_stack():
    cells = ["n0 = 0", *(f"n{i} = n{i - 1} + 1" for i in range(1, 1500)), "def answer(): return n1499"]
    assert result_of(cells) == 1499


@pytest.mark.parametrize("source", ["def f(:", "(" * 5000, "x = " + "-" * 50_000 + "1", "x = 1\0", "x" * 100_001])
def test_what_cannot_run_is_a_syntax_error(source):
    with pytest.raises(SyntaxError):
        statements(source)


@given(st.lists(st.sampled_from([*"x=1:()[]%!?\n\t \\'\"", "def ", "global ", "import ", "return ", "%%"])))
def test_whatever_is_read_from_a_cell_compiles(pieces):
    found = []
    with suppress(SyntaxError):
        found = statements("".join(pieces))
    assert all(statements(each.code)[0].code == each.code for each in found)
