"""What is read from a learner's notebook: its seed, and its written answers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_class import Work

from coursekit.classroom import progress
from coursekit.classroom.assignment import assignment_of, stock_master
from coursekit.classroom.sandbox import Outcome
from coursekit.classroom.submission import parse_submission, written_answer
from coursekit.errors import InputError
from coursekit.publishing.ipynb import plain_id


@pytest.fixture
def work(tmp_path):
    (tmp_path / "lab.ipynb").write_text(json.dumps(stock_master(3)))
    return Work(tmp_path / "lab.ipynb")


def seed_of(*sources):
    cells = [{"cell_type": "code", "source": source} for source in sources]
    notebook = parse_submission(json.dumps({"cells": cells, "metadata": {"coursekit": {"seed": "old"}}}).encode())
    assert notebook.lab == 3
    return progress.seed_of(notebook)


@pytest.mark.parametrize(
    ("sources", "seed"),
    [
        (["lab = exercises.lab(3)"], 0),
        ([" lab = exercises.lab(3, seed=-4)"], -4),
        (["lab=exercises.lab(3, seed = 1_000)  # not seed='a'"], 1000),
        (["lab = exercises.lab(\n    3,\n    seed='2',\n)"], "2"),
        (["lab = exercises.lab(3, seed=2.5)"], "2.5"),
        (["%env A=b\n# lab = exercises.lab(3, seed=1)\nlab = exercises.lab(3, seed=2)", "f(seed='b')", "def ("], 2),
        (["NAME: str = 'Ada'", "me = NAME\nlab = exercises.lab(3, seed=me)\nme = 'B'"], "Ada"),
        (["lab = exercises.lab(3, seed=0)", "lab = exercises.lab(3, seed=7)"], 7),
    ],
)
def test_a_seed_is_read_however_it_is_written(sources, seed):
    assert seed_of(*sources) == seed


@given(st.integers() | st.text(st.characters(categories=["L", "N", "P"], include_characters=" ")))
def test_any_number_or_name_is_read_back(seed):
    assert seed_of(f"lab = exercises.lab(3, seed={seed!r})") == seed


def test_a_seed_that_only_running_would_give_is_not_guessed():
    with pytest.raises(InputError, match=r"getpass\.getuser\(\), is worked out by code"):
        seed_of("lab = exercises.lab(3, seed=getpass.getuser())")


@pytest.mark.parametrize("seed", [2, "Ada Lovelace"])
def test_progress_checks_under_the_learners_seed(work, tmp_path, monkeypatch, seed):
    attempts = []
    monkeypatch.setattr(progress, "cached", lambda *_: lambda attempt: attempts.append(attempt) or Outcome())
    work.solve("3.1").add(f"lab = exercises.lab(3, seed={seed!r})").save(tmp_path / "lab.ipynb")
    list(progress.progress(tmp_path))
    assert {(attempt.seed, attempt.hidden_seed) for attempt in attempts} == {(seed, seed)}


def answer_in(work):
    assignment = assignment_of(3, stock_master(3), {})
    return written_answer(parse_submission(work.content), assignment, assignment.questions[-1])


def place(work):
    return work.cells.index(work.cell("3.6", "written"))


def test_other_notes_are_kept_apart_from_an_answer_in_its_own_cell(work):
    assert answer_in(work) == ("", False, "")
    assert answer_in(work.add("A note.", "markdown").write("3.6", "Overheads.")) == ("Overheads.", True, "A note.")


@pytest.mark.parametrize("how", ["above", "below", "below some code", "in its place", "in the question"])
def test_an_answer_may_be_written_beside_its_cell(work, how):
    at = place(work)
    if how == "in the question":
        work.cells[at - 1]["source"] += "\n\nOverheads."
    else:
        work.add("Overheads.", "markdown", at + (how != "above"))
    if how == "below some code":
        work.add("1 + 1", at=at + 1)
    if how == "in its place":
        del work.cells[at]
    assert answer_in(work) == ("Overheads.", True, "")


def test_an_answer_may_go_on_below_its_cell_or_stand_in_code(work):
    work.write("3.6", "See below.").add("# Overheads.", at=place(work) + 1).add("# 3.6: and copies", at=2)
    assert answer_in(work).text == "# 3.6: and copies\n\nSee below.\n\n# Overheads."


@pytest.mark.parametrize("kind", ["markdown", "code"])
@pytest.mark.parametrize("note", ["# My ring sends the same bytes, but the library pipelines chunks.", "# 因为" * 60])
def test_a_note_that_may_be_the_answer_waits_for_a_marker(work, note, kind):
    assert answer_in(work.add(note, kind)) == (note, False, "")


@pytest.mark.parametrize("at", [1, None])
@pytest.mark.parametrize(
    ("note", "is_answered"),
    [
        *((label + "Overheads.", True) for label in ("3.6: ", "**3.6** ", "## Exercise 3.6\n", "My answer to 3.6 is ")),
        *((note, False) for note in ("Ask about this.", "To do: 3.6", "3.6 GB/s here", "Exercise 3.61", "3.5: hard")),
    ],
)
def test_a_note_elsewhere_is_an_answer_only_if_it_says_so_but_a_marker_sees_it(work, at, note, is_answered):
    found = answer_in(work.add(note, "markdown", at))
    assert found == ((note, True, "") if is_answered else ("", False, note))


def test_the_text_of_an_earlier_edition_is_not_the_learners(work):
    question = work.cells[place(work) - 1]
    question["source"] += " This sentence has since been cut."
    question["id"] = plain_id(question["source"])
    assert answer_in(work) == ("", False, "")


def test_a_label_may_have_a_cell_to_itself(work):
    assert answer_in(work.add("3.6:", "markdown").add("Overheads.", "markdown")).text == "3.6:\n\nOverheads."
