import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from coursekit import fabric
from coursekit.errors import InputError
from coursekit.figures.topologies import LOAD_COLOURS, arrange, draw_topology

FAMILIES = [
    fabric.switched_node(1, bandwidth=1e9),
    fabric.mesh_node(1, bandwidth=1e9),
    fabric.mesh_node(2, bandwidth=1e9),
    fabric.pcie_node(8, bandwidth=1e9),
    fabric.torus((1, 4), bandwidth=1e9),
    fabric.torus((4, 4), bandwidth=1e9),
    fabric.torus((4, 4, 8), bandwidth=1e9, twist=True),
    fabric.fat_tree(14, radix=4, planes=2, bandwidth=1e9),
    fabric.dragonfly(2, routers_per_group=4, hosts_per_router=2, bandwidth=1e9),
    fabric.dragonfly_plus(3, leaves_per_group=2, hosts_per_leaf=2, bandwidth=1e9),
    fabric.from_system("h100-sxm", gpus=9),
    fabric.from_system("mi300x", gpus=16),
    fabric.from_system("l40s-pcie", gpus=16),
]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize("topology", FAMILIES, ids=lambda topology: topology.name)
def test_every_vertex_has_a_place_of_its_own(topology):
    places = arrange(topology).places
    assert np.isfinite(places).all()
    assert len(np.unique(places.round(3), axis=0)) == topology.vertices


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("topology", FAMILIES, ids=lambda topology: topology.name)
def test_every_family_renders(topology):
    figure = draw_topology(topology)
    figure.savefig(io.BytesIO(), dpi=30)
    points = [part for part in figure.axes[0].collections if hasattr(part, "get_sizes")]
    assert sum(len(part.get_offsets()) for part in points) == topology.vertices


def test_load_colours_the_cables_and_names_the_bottleneck():
    node = fabric.switched_node(4, bandwidth=1e9)
    figure = draw_topology(node, load=fabric.simulate(node, [1, 2], 0, 1e9))
    colours = figure.axes[0].collections[0].get_colors()
    assert colours[1:] == pytest.approx(LOAD_COLOURS([0.5, 0.5, 1.0]))
    assert figure.axes[0].get_title("left").endswith("Model: 2 s, bottleneck nvswitch0 → gpu0")
    assert (legend(figure), figure.axes[1].get_ylabel()) == (["idle"], "utilisation")


def test_a_bound_is_labelled_and_given_axes_are_used():
    node, ax = fabric.mesh_node(3, bandwidth=1), Figure().add_subplot()
    assert draw_topology(node, load=fabric.simulate(node, 0, 1, 1, method="bound"), ax=ax) is ax.figure
    assert "at least 1 s" in ax.get_title("left")


def test_damage_is_in_the_legend():
    ring = fabric.ring(6, bandwidth=1e9).with_slow_links([0], 4).without_links([4, 5])
    assert legend(draw_topology(ring)) == ["link, 1 GB/s", "4× slower", "removed"]


def test_refusals():
    with pytest.raises(InputError, match="legible up to 256 endpoints"):
        draw_topology(fabric.from_system("h100-sxm", gpus=1024))
    with pytest.raises(InputError, match="each of the 8 links"):
        draw_topology(fabric.ring(4, bandwidth=1), load=[1, 2])
