import pytest
from lab_answers import lab_number, solution, stub

from coursekit import exercises
from coursekit.errors import InputError
from coursekit.exercises import harness


def test_a_seed_fixes_the_numbers_and_another_changes_them():
    given = [exercises.lab(1, seed=seed).given("1.1") for seed in (0, 0, "someone else")]
    assert given[0] == given[1] != given[2]


def test_the_answer_to_one_case_does_not_pass():
    lab = exercises.lab(2)
    remembered = solution("2.1")(**lab.given("2.1"))
    assert lab.judge("2.1", lambda *_: remembered).status == "wrong"


def test_checks_print_and_gate_later_cells(capsys):
    lab = exercises.lab(1)
    lab.check("1.1", stub("1.1"))
    assert not lab.solved("1.1")
    lab.check("1.1", solution("1.1"))
    assert lab.solved("1.1")
    lab.summary()
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("is not solved yet", "once you have passed 1.1", "1 of 5"))


def test_strict_checks_raise(monkeypatch):
    monkeypatch.setenv("COURSEKIT_STRICT_CHECKS", "1")
    with pytest.raises(exercises.CheckFailed, match="not solved"):
        exercises.lab(1).check("1.1", stub("1.1"))


def test_a_crash_shows_the_learners_line():
    def step_seconds(parameters, ranks, link_gbits, compute_seconds):
        return parameters / (ranks - ranks)

    feedback = exercises.lab(1).judge("1.1", step_seconds).feedback
    assert "ZeroDivisionError" in feedback
    assert "parameters / (ranks - ranks)" in feedback


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exercise", "edits", "mistake", "line"),
    [
        ("3.4", {"    for step in": "    while rank: pass\n    for step in"}, "endless-loop", "ring_all_gather"),
        (
            "3.4",
            {"    for step in": "    while True: shift(shard)\n    for step in"},
            "endless-loop",
            "ring_all_gather",
        ),
    ],
)
def test_a_hang_becomes_feedback_and_the_next_check_works(exercise, edits, mistake, line, monkeypatch):
    lab = exercises.lab(lab_number(exercise))
    with monkeypatch.context() as patch:
        patch.setattr(harness, "DEADLINE", 3)
        verdict = lab.judge(exercise, solution(exercise, edits))
    assert verdict.mistake == mistake
    assert line in verdict.feedback and "same collectives" not in verdict.feedback
    assert lab.judge(exercise, solution(exercise)).status == "passed"


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: exercises.lab(99), "The labs are 1, 2, 3"),
        (lambda: exercises.lab(1).hint(1.1), "the strings 1.1, 1.2"),
        (lambda: exercises.lab(1).hint("1.1", 3), "hints 1 to 2"),
        (lambda: exercises.lab(1).given("1.3"), "no numbers"),
    ],
)
def test_misuse_is_explained(use, cause):
    with pytest.raises(InputError, match=cause):
        use()
