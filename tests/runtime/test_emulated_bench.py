"""`coursekit bench --emulate`, and the drawing of a timeline."""

import pytest
import torch
import torch.distributed as dist
import typer
from typer.testing import CliRunner

from coursekit import collectives, fabric, figures, runtime
from coursekit.cli.bench import bench
from coursekit.errors import InputError
from coursekit.provenance import Origin


def invoke(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


@pytest.mark.slow
def test_bench_states_the_slowdown_and_reaches_the_slowed_rate(tmp_path):
    saved = tmp_path / "sweep.json"
    done = invoke(
        "all_reduce",
        "--emulate",
        "h100-sxm",
        "--slowdown",
        "45000",
        "-g",
        "4",
        "-b",
        "1M",
        "-e",
        "1M",
        "-J",
        str(saved),
    )
    assert done.exit_code == 0
    assert "# Backend: emulated" in done.stdout
    assert "Slowdown 45,000" in done.stdout
    (sweep,) = collectives.sweeps_from_json(saved.read_text())
    slowed = fabric.from_system("h100-sxm", gpus=4).slowed(45_000)
    expected = collectives.schedule("all_reduce", "ring", 4).cost(slowed, 2**20).time
    assert (sweep.origin, sweep.times[0]) == (Origin.EMULATED, pytest.approx(expected, rel=0.05))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--slowdown 5", "needs --emulate"),
        ("--emulate h100-sxm --slowdown nan", "--slowdown must be"),
        ("--emulate h100-sxm -g 64", "from 1 to 32"),
        ("--emulate h100-sxn", "h100-sxm"),
    ],
)
def test_bench_refuses_bad_options(arguments, message):
    with pytest.raises(InputError, match=message):
        invoke(*arguments.split())


def test_a_drawing_has_a_bar_for_each_transfer_and_stacks_concurrent_ones():
    def step(rank):
        dist.all_to_all_single(torch.ones(4000), torch.ones(4000))

    node = fabric.switched_node(4, bandwidth=1e9)
    (ax,) = figures.draw(runtime.run(step, emulate=node).timeline).axes
    for rank, lane in enumerate(ax.collections):
        tops = {path.vertices[:, 1].min() for path in lane.get_paths()}
        assert len(tops) == 3
        assert all(abs(top - rank) < 0.5 for top in tops)
    assert len(ax.texts) == 12
    (empty,) = figures.draw(runtime.run(lambda rank: None, emulate=node).timeline).axes
    assert "No transfers (emulated)" in {empty.get_title(side) for side in ("left", "center")}


def test_stacked_drawings_share_their_axis_and_colours_and_label_only_what_has_room():
    def brief(rank):
        dist.broadcast(torch.ones(10), 0)

    def long(rank):
        dist.all_reduce(torch.ones(250_000))
        brief(rank)

    node = fabric.switched_node(2, bandwidth=1e9)
    timelines = {each.__name__: runtime.run(each, emulate=node).timeline.cost(node) for each in (long, brief)}
    above, below = figures.draw(timelines).axes
    assert above.get_xlim() == below.get_xlim() and below.get_title("left").startswith("brief: ")
    assert above.texts and not below.texts
    first, *_, last = above.collections[0].get_facecolors().tolist()
    assert [last] == below.collections[0].get_facecolors().tolist() != [first]
