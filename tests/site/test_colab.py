"""Colab buttons, and the copies of the labs that they open. No test reaches GitHub or Colab."""

import os
import subprocess

import nbformat
import pytest
import yaml
from bs4 import BeautifulSoup

from coursekit.errors import InputError
from coursekit.publishing.files import SITE, targets
from coursekit.publishing.notebooks import staleness
from coursekit.publishing.site import Repository, read_repository
from coursekit.publishing.sphinx_extension import COLAB_BRANCH, COLAB_FOLDER


def buttons(site):
    pages = {
        path.relative_to(site).as_posix(): BeautifulSoup(path.read_text(), "html.parser")
        for path in site.glob("*/*.html")
    }
    return {name: link["href"] for name, page in pages.items() for link in page.select(".colab-button a")}


def configure(root, address):
    (root / "_config.yml").write_text(yaml.safe_dump({"repository": {"url": address}}))
    return root


@pytest.fixture(autouse=True)
def _no_address(monkeypatch):
    monkeypatch.delenv("COURSEKIT_REPOSITORY", raising=False)


@pytest.mark.slow
def test_an_address_gives_each_lab_a_button_and_a_copy_that_installs_the_course(sample, sample_site):
    assert not [target for target in targets(sample) if staleness(sample, target)], "the build changes no lab"
    assert buttons(sample_site) == {
        "labs/02-sample.html": "https://colab.research.google.com/github/OWNER/NAME/blob/colab/02-sample.ipynb"
    }

    (path,) = (sample_site / COLAB_FOLDER).iterdir()
    copy, lab = nbformat.read(path, as_version=4), nbformat.read(sample / "labs/02-sample.ipynb", 4)
    nbformat.validate(copy)
    install, title, *rest = copy.cells
    assert install.source.endswith('\n%pip install --quiet "coursekit[ranks] @ git+https://github.com/OWNER/NAME"')
    assert "[the chapter](https://owner.github.io/NAME/book/02-sample.html)" in title.source
    assert [cell.source for cell in rest] == [cell.source for cell in lab.cells[1:]]
    assert not any(cell.get("outputs") for cell in rest) and "secret" not in path.read_text()
    assert "coursekit" not in copy.metadata


@pytest.mark.parametrize("ending", ["", "/", ".git", " "])
def test_an_address_is_read_as_people_paste_it(tmp_path, ending):
    assert read_repository(configure(tmp_path, f"https://GitHub.com/OWNER/a.b{ending}")) == Repository("OWNER", "a.b")


def test_an_owners_own_site_has_no_folder():
    assert Repository("OWNER", "owner.github.io").site == "https://owner.github.io/"


@pytest.mark.parametrize("address", ["OWNER/NAME", "https://example.org/a/b", 'https://github.com/a/b"; ls'])
def test_any_other_address_is_refused(tmp_path, address):
    with pytest.raises(InputError, match=r"_config\.yml: repository: url is .*OWNER/NAME"):
        read_repository(configure(tmp_path, address))


def test_the_workflow_pushes_the_copies_to_the_branch_that_the_buttons_name(project):
    jobs = yaml.safe_load((project / ".github/workflows/pages.yml").read_text())["jobs"]
    assert "COURSEKIT_REPOSITORY" in jobs["build"]["env"]
    assert jobs["build"]["steps"][-1]["with"]["path"] == f"{SITE}/{COLAB_FOLDER}"
    assert jobs["colab"]["steps"][-1]["run"].split()[-1] == COLAB_BRANCH


@pytest.mark.parametrize("theirs", [None, "a branch of their own", "a commit on ours", "an amendment"])
def test_the_workflow_replaces_no_branch_but_its_own(project, tmp_path, theirs):
    step = yaml.safe_load((project / ".github/workflows/pages.yml").read_text())["jobs"]["colab"]["steps"][-1]["run"]
    settings = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GITHUB_SERVER_URL": f"file://{tmp_path}"}

    def shell(script, **more):
        options = {"cwd": tmp_path, "env": settings | more, "capture_output": True, "text": True}
        return subprocess.run(["bash", "-ec", script], **options)

    def publish(sha):
        before = f"gh() {{ :; }}; mkdir {sha}; cd {sha}; echo {sha} > lab.ipynb\n"
        return shell(before + step, GITHUB_REPOSITORY="remote", GITHUB_SHA=sha).returncode

    shell("git init --bare remote")
    if theirs != "a branch of their own":
        assert publish("first") == 0
    if theirs:
        start = "git init -b colab mine" if theirs == "a branch of their own" else "git clone -b colab remote mine"
        how = "--amend --no-edit" if theirs == "an amendment" else "-m 'Labs for Colab, from me'"
        commit = f"git -c user.name=me -c user.email=me@example.org commit {how}"
        work = f"{start}; cd mine; echo mine > lab.ipynb; git add .; {commit}; git push --force ../remote colab"
        assert shell(work).returncode == 0
    assert publish("second") == bool(theirs)
    assert shell("git -C remote show colab:lab.ipynb").stdout == ("mine\n" if theirs else "second\n")
