"""The generator from end to end, with real kernels."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from sample_course import generated_course, write_files

from coursekit.publishing.__main__ import main
from coursekit.publishing.files import targets
from coursekit.publishing.notebooks import named, orphans, staleness

pytestmark = pytest.mark.slow
SETTINGS = Path(__file__).parents[2] / "pyproject.toml"
CHAPTER, LEARNER, SOLUTION = "book/02-sample.ipynb", "labs/02-sample.ipynb", "labs/solutions/02-sample.ipynb"


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    return generated_course(tmp_path_factory)


@pytest.fixture
def course(generated, tmp_path, monkeypatch):
    root = shutil.copytree(generated, tmp_path / "course")
    monkeypatch.chdir(root)
    return root


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def stale(root):
    return {str(target.notebook): reason for target in targets(root) if (reason := staleness(root, target))}


def nbval(*paths):
    command = [sys.executable, "-m", "pytest", "-p", "nbval.plugin", "--nbval", "--nbval-current-env", "-q"]
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return subprocess.run(
        [*command, "-c", SETTINGS, "--rootdir=.", *paths], env=environment, capture_output=True, text=True
    )


def test_numbers_come_from_their_own_point_in_the_notebook(course):
    text = "\n".join(cell.source for cell in nbformat.read(CHAPTER, 4).cells if cell.cell_type == "markdown")
    for expected in ("There are 1,024 GPUs", "Now there are 8 GPUs", "**Figure 2.1.** Notice: $t$ rises over 31"):
        assert expected in text
    assert "1024 bytes" in (course / "book/appendix/tables.ipynb").read_text()


def test_the_notebook_holds_only_the_readers_cells_numbered_as_they_would_run_them(course):
    code = [cell for cell in nbformat.read(CHAPTER, 4).cells if cell.cell_type == "code"]
    assert [cell.source.split()[1] for cell in code] == ["matplotlib.pyplot", "=", "curves(nics,"]
    assert [cell.execution_count for cell in code] == [1, 2, 3] and code[2].outputs[0].execution_count == 3
    assert "$2N = 16$" in (course / CHAPTER).read_text()


def test_nothing_of_the_machine_or_the_run_is_kept(course):
    for name in (CHAPTER, LEARNER, SOLUTION):
        text = (course / name).read_text()
        assert not [trace for trace in ("widget", "iopub", " " + tempfile.gettempdir(), sys.prefix) if trace in text]
    assert "strict: None" in (course / LEARNER).read_text()
    assert "strict: 1" in (course / SOLUTION).read_text()


def test_generating_again_gives_the_same_small_file(course, generated):
    assert main(["notebooks", "book/source/02-sample.md"]) == 0
    assert (course / CHAPTER).read_bytes() == (generated / CHAPTER).read_bytes()
    assert (course / CHAPTER).stat().st_size < 60_000


def test_nbval_passes_what_is_unchanged_and_sees_a_changed_number_and_a_changed_explorer(course):
    changed = shutil.copytree(course / "book", course / "changed")
    replace(changed / "02-sample.ipynb", "1024, 0.875", "1024, 0.75")
    replace(changed / "02-sample.ipynb", "np.full(12, 100)", "np.full(12, 100 - (nics == 8))")
    # A change in the package, under a page that has prose and no code.
    replace(changed / "appendix/tables.ipynb", "import units", "import units; units.KiB = 1000")
    said = nbval("book", "labs", "changed").stdout
    assert re.findall(r"^FAILED (\w+)", said, re.MULTILINE) == ["changed"] * 3
    assert '"75.0%"' in said and '["1000"]' in said and re.search(r"3 failed, \d+ passed(, \d+ warnings?)? in", said)


def test_nbgrader_accepts_the_metadata(course):
    from nbgrader.nbgraderformat import MetadataValidator

    for name in (LEARNER, SOLUTION):
        lab = nbformat.read(name, 4)
        MetadataValidator().validate_nb(lab)
        ids = [cell.metadata.nbgrader.grade_id for cell in lab.cells if "nbgrader" in cell.metadata]
        assert ids == ["exercise-2_10", "check-2_10", "written-2_11"]


def test_each_way_of_going_stale_is_seen(course):
    assert stale(course) == {}
    replace(course / "labs/source/02-sample.md", "x * 2", "x + x")
    replace(course / LEARNER, "not solved yet", "solved")
    chapter = nbformat.read(CHAPTER, 4)
    for cell in chapter.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    nbformat.write(chapter, CHAPTER)
    (course / "book/appendix/tables.ipynb").rename("book/appendix/old.ipynb")
    assert stale(course) == {
        SOLUTION: "is older than its source",
        LEARNER: "was edited by hand",
        CHAPTER: "has lost its outputs",
        "book/appendix/tables.ipynb": "is missing",
    }
    assert list(map(str, orphans(course))) == ["book/appendix/old.ipynb"]


def test_work_done_in_a_generated_notebook_is_kept(course, capsys):
    replace(course / LEARNER, "not solved yet", "my work")
    assert main(["notebooks"]) == 0
    (kept,) = (course / "_build/replaced").rglob("*.ipynb")
    assert "my work" in kept.read_text() and kept.name in capsys.readouterr().err
    assert stale(course) == {}


def test_names_pick_sources(course, capsys):
    assert [str(target.notebook) for target in named(course, ["02"])] == [CHAPTER, SOLUTION, LEARNER]
    assert main(["notebooks", "tabels"]) == 2
    assert "Did you mean tables" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{eval}`1`\n{eval}`missing`", ":3: NameError: name 'missing'"),
        ("```{code-cell}\nx = 0\n1 / x\n```", ":4: ZeroDivisionError"),
        ("```{code-cell}\nimport os\nprint(os.getcwd())\n```", ":3: this cell's output names a path"),
        ("```{code-cell}\nimport matplotlib.pyplot as plt\nplt.plot([1])\nplt.show()\n```", ":3: this cell draws"),
    ],
)
def test_a_failure_names_its_line_and_keeps_the_old_notebook(course, capsys, body, message):
    write_files(course, {"book/source/tables.md": "# Tables\n" + body})
    assert main(["notebooks"]) == 2
    assert "book/source/tables.md" + message in capsys.readouterr().err
    assert "1024 bytes" in (course / "book/appendix/tables.ipynb").read_text()
