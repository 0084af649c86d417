import base64
import json

import pytest
from matplotlib import pyplot

from coursekit import collectives, figures
from coursekit.errors import InputError
from coursekit.figures.explorer import METADATA_KEY

RING = collectives.schedule("all_reduce", "ring", 3)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", collectives.ALGORITHMS)
def test_every_algorithm_gets_a_panel_for_each_round(algorithm):
    options = {"hierarchical": {"domain_size": 2}, "torus": {"shape": (2, 2)}}.get(algorithm, {})
    schedule = collectives.schedule(collectives.ALGORITHMS[algorithm][0], algorithm, 4, pieces=2, **options)
    assert len(figures.draw(schedule).axes) == len(schedule) + 1
    assert figures.draw(schedule, step=len(schedule)).axes[0].patches


def test_one_round_shows_its_transfers_and_what_arrived():
    circle, grid = figures.draw(RING, step=3).axes
    assert sorted(text.get_text() for text in circle.texts)[3:] == ["copy 0", "copy 1", "copy 2"]
    assert len(grid.collections[1].get_paths()) == 3


@pytest.mark.parametrize(
    ("thing", "options", "cause"),
    [
        (RING, {"step": 5}, "from 0 to 4"),
        (collectives.schedule("reduce", "ring", 9), {}, "fewer ranks"),
        (3, {}, "not a"),
    ],
)
def test_what_cannot_be_drawn_is_explained(thing, options, cause):
    with pytest.raises(InputError, match=cause):
        figures.draw(thing, **options)


def test_an_explorer_of_pictures_has_a_different_one_for_each_setting():
    explorer = figures.Explorer(
        lambda step: figures.Picture(lambda: figures.draw(RING, step=step), note=f"Round {step}"),
        controls=[figures.Slider("step", "Round", [0, 1], default=1)],
    )
    data, metadata = explorer._repr_mimebundle_()
    first, second = json.loads(metadata[METADATA_KEY])["frames"]
    assert first["png"] != second["png"] == data["image/png"]
    assert base64.b64decode(first["png"]).startswith(b"\x89PNG")
    assert not pyplot.get_fignums()
