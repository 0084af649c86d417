"""Every check accepts its solution, and tells the stub and typical wrong answers apart."""

from pathlib import Path
from random import Random
from runpy import run_path
from unittest.mock import Mock

import pytest
from lab_answers import LABS, cells, lab_number, solution, stub

from coursekit import exercises
from coursekit.classroom.lab_notes import lab_notes
from coursekit.exercises.harness import is_from_a_rank

IDS = list(cells(LABS))
ANSWERS = [run_path(str(path)) for path in sorted(Path(__file__).parent.glob("wrong_answers/lab*.py"))]
WRONG = [case for lab in ANSWERS for case in lab["WRONG"]]
ALSO_RIGHT = [case for lab in ANSWERS for case in lab["ALSO_RIGHT"]]


def judge(exercise, answer):
    return exercises.lab(lab_number(exercise)).judge(exercise, answer)


def test_the_notebooks_and_the_checks_have_the_same_ids():
    numbers = sorted({lab_number(exercise) for exercise in IDS})
    assert numbers
    assert [exercise for number in numbers for exercise in exercises.lab(number).ids] == IDS


@pytest.mark.slow
@pytest.mark.parametrize("exercise", IDS)
def test_the_solution_passes_under_many_seeds(exercise, monkeypatch):
    """On emulated ranks alone, which have the same inputs. test_solutions.py adds the machine's own."""
    monkeypatch.setenv("COURSEKIT_RANKS", "1")
    answer = solution(exercise)
    for seed in ["a name", *range(1, 8)]:
        generator = Random(f"{seed}/{exercise}/check")
        untouched = generator.getstate()
        monkeypatch.setattr(exercises.Lab, "_generator", Mock(return_value=generator))
        verdict = judge(exercise, answer)
        assert verdict.status == "passed", f"seed {seed}: {verdict}"
        if generator.getstate() == untouched:  # every seed gives this check the same cases
            break


@pytest.mark.parametrize("exercise", IDS)
def test_the_stub_is_unsolved(exercise):
    assert judge(exercise, stub(exercise)).status == "unsolved"


@pytest.mark.slow
@pytest.mark.parametrize(("exercise", "edits"), ALSO_RIGHT)
def test_other_right_answers_pass(exercise, edits):
    verdict = judge(exercise, solution(exercise, edits))
    assert verdict.status == "passed", str(verdict)


@pytest.mark.slow
@pytest.mark.parametrize(("exercise", "mistake", "edits"), WRONG, ids=[f"{e}-{m}" for e, m, _ in WRONG])
def test_a_wrong_answer_has_its_mistake_named(exercise, mistake, edits):
    verdict = judge(exercise, solution(exercise, edits))
    assert (verdict.status, verdict.mistake) == ("wrong", mistake), str(verdict)
    # The grader takes no rank's word for a near miss.
    assert not (is_from_a_rank(verdict) and mistake in lab_notes(lab_number(exercise)).credit.get(exercise, ()))


def test_every_exercise_has_wrong_answers_here():
    assert {exercise for exercise, _, _ in WRONG} == set(IDS)
