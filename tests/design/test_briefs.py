from itertools import product
from random import Random

import pytest

from coursekit.exercises.labs.lab14_design import draw_brief


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_several_designs_meet_a_brief_and_neither_extreme_does(seed):
    brief = draw_brief(Random(seed), [4, 8][seed % 2])
    assert "over-budget" in brief.score().failures
    assert "too-slow" in brief.score(nics_per_node=1).failures
    names = ("nics_per_node", "oversubscription", "rails", "planes")
    options = [dict(zip(names, each, strict=True)) for each in product([4, 6, 8], [1, 2, 3], [True, False], [1, 2])]
    affordable = (choices for choices in options if brief.build(**choices).network_cost <= brief.budget)
    assert sum(brief.score(**choices).passed for choices in affordable) >= 3
