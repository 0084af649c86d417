"""Bringing a lab that a class has been set up to date with the course, without costing anyone who has an older copy."""

import copy
import hashlib
import json
from collections.abc import Callable

from coursekit.classroom.assignment import Cell, Notebook, assignment_of, counted_ids, exercise_id, role, summary_place
from coursekit.classroom.marking import Marker
from coursekit.classroom.written import lines_of


def stamped(stock: Notebook) -> Notebook:
    """The course's lab with a note of its edition, by which a correction is told from an instructor's own edit."""
    about = stock["metadata"]["coursekit"]
    about["edition"] = hashlib.sha256(json.dumps([_text(stock["cells"]), about["answers"]]).encode()).hexdigest()[:16]
    return stock


def next_edition(before: Notebook, stock: Notebook, with_own: Notebook | None, tell: Callable[[str], None]) -> Notebook:
    """The master that follows `before`. `with_own` is `stock` with exercises that replace the instructor's earlier."""
    was, now = before["metadata"]["coursekit"], stock["metadata"]["coursekit"]
    course, own = _parted(before, stock)
    master: Notebook = copy.deepcopy(before | {"cells": course})
    if was.get("edition") != now["edition"]:
        if _asked(master) == _asked(stock) and not _exercises(own) & _exercises(stock["cells"]):
            if _text(course) != _text(stock["cells"]):
                tell(
                    f"The course has corrected lab {now['lab']} since you set it, and these copies have the new text. "
                    "Copies that students already have are still graded, and your marking.toml is unchanged."
                )
            master = _corrected(master, stock)
        else:
            tell(
                f"The course has changed the exercises of lab {now['lab']} since you set it. These copies keep the old "
                "ones, so that everyone is marked on the same work. If no student has a copy yet, move this lab's "
                "folder out of source/, and assign it again to get the new ones."
            )
    if with_own:
        own = _parted(with_own, stock)[1]
        answers = with_own["metadata"]["coursekit"]["answers"]
        master["metadata"]["coursekit"]["answers"] |= {name: answers[name] for name in _exercises(own) & answers.keys()}
    end = summary_place(master["cells"])
    master["cells"][end:end] = own
    # An older copy's text must not pass for something that its student wrote.
    lines = [{line for cell in each["cells"] for line in lines_of(cell)} for each in (before, master)]
    master["metadata"]["coursekit"]["earlier_lines"] = sorted({*was.get("earlier_lines", ()), *lines[0]} - lines[1])
    return master


def _corrected(old: Notebook, stock: Notebook) -> Notebook:
    """The course's text, for the points that students were promised."""
    master, old_cells = copy.deepcopy(stock), {cell["id"]: cell for cell in old["cells"]}
    for cell in master["cells"]:
        if role(cell) in ("check", "written"):
            cell["metadata"]["nbgrader"]["points"] = old_cells[cell["id"]]["metadata"]["nbgrader"]["points"]
    was, now = old["metadata"]["coursekit"], master["metadata"]["coursekit"]
    now.update(stem=was["stem"], answers=was["answers"] | now["answers"])  # files are recognised by the stem
    return master


def _parted(master: Notebook, stock: Notebook) -> tuple[list[Cell], list[Cell]]:
    """The course's cells, and the instructor's, which stand together before the last cell of code."""
    cells, known = master["cells"], _exercises(stock["cells"])
    end = summary_place(cells)
    start = next((index for index, cell in enumerate(cells[:end]) if cell.get("id", "").startswith("own-")), end)
    first = start
    while role(cells[first - 1]) and exercise_id(cells[first - 1]) not in known:
        first -= 1
    # An instructor's file may begin with no words, but an exercise that the course has dropped follows its question.
    if first < start and f"Exercise {exercise_id(cells[first])}" not in cells[first - 1]["source"]:
        start = first
    return cells[:start] + cells[end:], cells[start:end]


def _asked(master: Notebook) -> tuple[set[str], dict[str, list[str]]]:
    """All that an answer depends on: the cells that count, and the functions that each check takes."""
    marker = Marker(assignment_of(master["metadata"]["coursekit"]["lab"], master, {}))
    return counted_ids(master), {question.id: marker.asks_for(question) for question in marker.questions}


def _exercises(cells: list[Cell]) -> set[str]:
    return {exercise_id(cell) for cell in cells if role(cell)}


def _text(cells: list[Cell]) -> list[str]:
    return [cell["source"] for cell in cells]
