import io
import subprocess
import sys
from itertools import combinations

import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from coursekit import figures
from coursekit.figures.style import LABELS, ticks

# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
VISION = {
    "typical": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def cielab(colour, vision):
    linear = np.clip(vision @ ((np.array(to_rgb(colour)) + 0.055) / 1.055) ** 2.4, 0, 1)
    to_xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
    x, y, z = np.cbrt(to_xyz @ linear / to_xyz.sum(axis=1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("vision", VISION)
def test_every_two_ranks_can_be_told_apart(vision):
    seen = [cielab(colour, VISION[vision]) for colour in figures.COLOURS]
    assert len(seen) == 8
    assert min(np.linalg.norm(one - other) for one, other in combinations(seen, 2)) > 15


@pytest.mark.slow
def test_importing_and_styling_need_no_notebook_and_keep_the_backend():
    program = """
import sys
sys.modules.update(dict.fromkeys(["altair", "ipywidgets", "IPython"]))
import matplotlib
matplotlib.use("svg")
from coursekit import figures
figures.use_style()
axis = figures.Axis("n")
explorer = figures.Explorer(
    lambda n: figures.Plot([figures.Curve("a", [1, 2], [n, 2])]),
    controls=[figures.Slider("n", "n", [1, 2])], x=axis, y=axis,
)
assert "coursekit.readers" not in sys.modules  # only `draw` needs every layer
print(matplotlib.get_backend(), *explorer._repr_mimebundle_()[0])
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed == "svg text/plain image/png\n"


def test_the_style_overrides_a_users_own_settings():
    def picture(settings):
        with matplotlib.rc_context(settings):
            figures.use_style()
            figure = Figure()
            (line,) = figure.subplots().plot([1, 2])
            assert line.get_color() == figures.COLOURS[0]
            figure.savefig(saved := io.BytesIO(), format="png")
        return saved.getvalue()

    assert picture({}) == picture({"xtick.direction": "in", "font.size": 30})


@pytest.mark.parametrize(
    ("label", "limits", "expected"),
    [
        (figures.size_axis, (8, 8e9), ["1 KB", "1 MB", "1 GB"]),
        (figures.size_axis, (1.5e6, 1.5e7), ["2 MB", "5 MB", "10 MB"]),
        (figures.time_axis, (1e-5, 1e-3), ["10 µs", "100 µs", "1 ms"]),
        (figures.rate_axis, (1e9, 5e11), ["1 GB/s", "10 GB/s", "100 GB/s"]),
        (figures.count_axis, (0.4, 8), ["1", "2", "4", "8"]),
        (figures.count_axis, (7, 9000), ["8", "32", "128", "512", "2,048", "8,192"]),
    ],
)
def test_axes_speak_in_units(label, limits, expected):
    axes = Figure().subplots()
    label(axes.xaxis)
    axes.set_xlim(limits)
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "linear")
    assert [text.get_text() for text in axes.get_xticklabels()] == expected


@given(st.sampled_from(list(LABELS)), st.floats(1e-9, 1e12), st.floats(1.1, 1e15))
def test_any_range_gets_a_few_ticks_inside_it(scale, low, ratio):
    found = ticks(scale, low, low * ratio)
    assert 1 <= len(found) <= 8
    assert found == sorted(set(found))
    assert low * 0.999 <= found[0] and found[-1] <= low * ratio * 1.001
