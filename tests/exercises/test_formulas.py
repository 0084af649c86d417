"""A wrong formula that shows in only some kinds of case is caught whatever the seed."""

import pytest
from lab_answers import lab_number, solution

from coursekit import exercises


@pytest.mark.parametrize(
    ("exercise", "mistake", "edits"),
    [
        ("1.1", "faster-than-compute", {"max(0, ": "("}),
        ("4.1", "scale-up-ignored", {"max(inside, outside)": "outside"}),
        ("6.1", "spare-uplinks", {"min(down, up)": "up"}),
    ],
)
def test_no_seed_passes_it(exercise, mistake, edits):
    answer = solution(exercise, edits)
    verdicts = [exercises.lab(lab_number(exercise), seed=seed).judge(exercise, answer) for seed in range(60)]
    assert {verdict.mistake for verdict in verdicts} == {mistake}
