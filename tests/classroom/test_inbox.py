import io
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_class import LABS, Work

from coursekit.classroom.assignment import load
from coursekit.classroom.class_folder import opened
from coursekit.classroom.handouts import assign
from coursekit.classroom.inbox import MOST_FILE_BYTES, Inbox
from coursekit.classroom.submission import parse_submission
from coursekit.errors import InputError

ROSTER = """\
Student,ID,SIS User ID,SIS Login ID,Section
"Un, Élève",5501,1,one,A
"Two, Student",5502,12,two,A
"Two, Student",5503,3,three,A
"""


@pytest.fixture
def home(tmp_path):
    (tmp_path / "roster.csv").write_text(ROSTER, encoding="utf-8")
    assign(3, str(tmp_path / "roster.csv"), tmp_path / "class")
    return tmp_path / "class"


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def receive(home, files):
    """Who has how many notebooks, and everything that is said."""
    source = home.parent / "submissions.zip"
    source.write_bytes(files if isinstance(files, bytes) else zipped(files))
    with opened(home) as folder:
        (inbox := Inbox(folder, 3)).add(load(folder, 3), source)
        received = {student.key: inbox.received(student) for student in folder.students(3)}
    counts = {key: len(versions) for key, (versions, _) in received.items() if versions}
    notes = [note for _, notes in received.values() for note in notes if not note.startswith("Missing")]
    return counts, "\n".join([*notes, *inbox.unmatched])


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("03-build-the-ring-1.ipynb", "1"),
        ("03-build-the-ring-12 (1).ipynb", "12"),
        ("Lab 3 - THREE.ipynb", "3"),
        ("term 3/one/lab3.ipynb", "1"),
        ("Eleve_Un.ipynb", "1"),
        ("twostudent_LATE_5503_881_03-build-the-ring-3.ipynb", "3"),
        ("Élève Un_9041_assignsubmission_file_/final.ipynb", "1"),
        ("Student Two_9042_assignsubmission_file/final.ipynb", "12"),
    ],
)
def test_a_file_finds_its_student(home, name, key):
    litter = {"__MACOSX/._x.ipynb": b"\0", "one/.ipynb_checkpoints/x.ipynb": b"{}"}
    assert receive(home, {name: Work.of(home, key).content, **litter}) == ({key: 1}, "")


def test_every_odd_submission_is_listed_with_its_cause(home):
    own, public = Work.of(home, "1").content, (LABS / "03-build-the-ring.ipynb").read_bytes()
    for files, counts, cause in [
        ({"one.ipynb": own[:900]}, {}, "damaged or cut short"),
        ({"one.ipynb": b""}, {}, "it is empty"),
        ({"one.pdf": b"%PDF-1.7\n\x00\x01"}, {}, "one.pdf was not graded"),
        ({"one.ipynb": b'{"cells":' + b"[" * 100_000}, {}, "nested too deeply"),
        ({"one.ipynb": json.dumps({"cells": [{"source": ""}] * 2001})}, {}, "limit of 2,000 cells"),
        ({"one.ipynb": b" " * (MOST_FILE_BYTES + 1)}, {}, "over the limit of 30"),
        ({"one.ipynb": (LABS / "02-measure-a-link.ipynb").read_bytes()}, {}, "it is lab 2"),
        ({"one.zip": b"PK"}, {}, "not a zip"),
        ({"Untitled.ipynb": public}, {}, "matches no student"),
        ({"Student Two.ipynb": public}, {}, "could be that of 12 or 3"),
        ({"Untitled.ipynb": own}, {"1": 1}, "misnamed"),
        ({"one.ipynb": own, "one (1).ipynb": own}, {"1": 1}, "is a duplicate of"),
        ({"one.ipynb": own[:900]}, {"1": 1}, "damaged or cut short"),
        ({"two.ipynb": own}, {"1": 1, "12": 1}, "the copy given to 1"),
    ]:
        found, said = receive(home, files)
        assert found == counts and cause in said, said


def test_a_students_own_zip_is_opened(home):
    assert receive(home, {"one.zip": zipped({"work/final.ipynb": Work.of(home, "1").content})}) == ({"1": 1}, "")


def test_a_git_folder_in_a_zip_is_passed_over(home):
    work = {"work/final.ipynb": Work.of(home, "1").content, "work/.git/HEAD": "ref: refs/heads/main"}
    assert receive(home, {"one.zip": zipped(work)}) == ({"1": 1}, "")


@pytest.mark.parametrize("name", ["../one.ipynb", "a/../../one.ipynb", "..\\one.ipynb", "{outside}/one.ipynb"])
def test_a_zips_entries_never_leave_it(home, name):
    counts, said = receive(home, {name.format(outside=home.parent): Work.of(home, "1").content})
    assert not counts and "leads out of the zip" in said
    assert not list(home.parent.rglob("one.ipynb"))


def test_a_link_is_not_followed(home):
    (source := home.parent / "in").mkdir()
    (source / "one.ipynb").symlink_to(LABS / "solutions/03-build-the-ring.ipynb")
    with opened(home) as folder:
        (inbox := Inbox(folder, 3)).add(load(folder, 3), source)
        versions, notes = inbox.received(folder.students(3)[0])
    assert not versions and "links are not followed" in notes[0]


def test_a_broken_download_is_refused(home):
    with pytest.raises(InputError, match="Download it again"):
        receive(home, zipped({"one.ipynb": "{}"})[:-30])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_reads_the_same_after_windows_has_saved_it(home, encoding):
    work = Work.of(home, "1")
    saved = json.dumps(work.notebook, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
    assert parse_submission(saved) == parse_submission(work.content)


KEYS = st.sampled_from(["cells", "source", "metadata", "nbgrader", "grade_id", "id", "cell_type", "execution_count"])
LEAVES = st.none() | st.integers() | st.text(max_size=5) | st.just("code")
JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4))


@given(st.lists(JSON | st.fixed_dictionaries({"source": st.text(), "metadata": JSON, "id": JSON}), max_size=3), JSON)
def test_any_json_is_read_or_refused_with_a_cause(cells, metadata):
    try:
        found = parse_submission(json.dumps({"cells": cells, "metadata": metadata}).encode())
    except InputError as error:
        assert "has no text" in str(error)
    else:
        assert [type(cell["source"]) for cell in found.cells] == [str] * len(cells)


@pytest.mark.parametrize("name", ["newzed_777_9002_lab3-one.ipynb", "Zed New_88_assignsubmission_file_/one.ipynb"])
def test_a_strangers_work_is_not_given_to_the_owner_of_the_copy(home, name):
    counts, said = receive(home, {name: Work.of(home, "1").content})
    assert counts == {} and "who is not on the roster" in said
