from dataclasses import replace

import numpy as np
import pytest

from coursekit import figures, readers, specs, training
from coursekit.errors import InputError
from coursekit.training import Job, Layout

JOB = Job(replace(specs.llm("llama3-8b"), layers=4), "h100-sxm", global_batch=16, seq_len=2048)
DDP = training.layer_timeline(forward=1, backward=2, sizes=[5] * 4, bucket_size=5, collective_time=lambda *_: 1)


@pytest.fixture
def trace():
    events = [
        '{"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": 0, "dur": 3e6}',
        '{"ph": "X", "cat": "kernel", "name": "ncclDevKernel_AllReduce", "pid": 0, "tid": 8, "ts": 2e6, "dur": 3e6}',
    ]
    return readers.read_text(f'{{"traceEvents": [{", ".join(events)}]}}')[0]


def lanes(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_a_model_and_a_trace_share_one_axis(trace):
    top, bottom = figures.draw({"Predicted": DDP, "Measured": trace}).axes
    assert top.get_title("left") == "Predicted: 13 s, 1 s exposed (model)"
    assert bottom.get_title("left") == "Measured: 5 s, 2 s exposed (NCCL)"
    assert lanes(top) == lanes(bottom) == ["Compute", "Collectives"]
    assert top.get_xlim() == bottom.get_xlim()
    (exposed,) = bottom.collections[0].get_paths()
    assert exposed.get_extents().intervalx == pytest.approx([3, 5])


def test_no_two_entries_of_the_legend_share_a_colour(trace):
    (legend,) = figures.draw({"Predicted": DDP, "Measured": trace}).legends
    assert {"compute", "backward"} <= {text.get_text().lower() for text in legend.get_texts()}
    colours = [handle.get_facecolor() for handle in legend.legend_handles]
    assert len(set(colours)) == len(colours)


def test_a_window_cuts_the_chart(trace):
    assert "2 s, 1 s exposed" in figures.draw(trace, window=(2, 4)).axes[0].get_title("left")
    with pytest.raises(InputError, match="marks no steps"):
        figures.draw(trace, step=0)


def test_each_axis_or_stage_has_a_lane():
    assert set(lanes(figures.draw(training.timeline(JOB, Layout(tp=2, dp=2))).axes[0])) == {"Compute", "TP", "DP"}
    ax = figures.draw(training.timeline(JOB, Layout(pp=2, micro_batch=4))).axes[0]
    assert lanes(ax) == ["Stage 0", "Stage 1"]
    assert {text.get_text() for text in ax.texts} == set("1234")


def test_a_plans_bars_are_as_long_as_its_steps():
    plan = training.plan(JOB, 8)
    ax = figures.draw(plan, top=3).axes[0]
    lengths = np.sum([[bar.get_width() for bar in part] for part in ax.containers], axis=0)
    assert lengths == pytest.approx([1e3 * step.time for step in plan.steps[:3]], rel=0.01)


def test_a_step_of_a_long_trace_is_drawn_with_few_bars_and_its_true_exposed_time(trace):
    kernels = np.arange(100_000)[:, None] * 1e-5 + [0, 5e-6]
    steps = (readers.Span("first", 0, 0.5), readers.Span("second", 0.5, 1))
    long = replace(trace, compute=kernels, communication=np.array([[0, 0.7]]), operations=(), steps=steps)
    ax = figures.draw(long, step=1).axes[0]
    assert ax.get_title("left").startswith("Profiler trace: 500 ms, 100 ms exposed")
    assert sum(len(part.get_paths()) for part in ax.collections) < 6000
