import csv
import io
import re

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coursekit.classroom.roster import MOST_STUDENTS, Student, merged, read_roster
from coursekit.errors import InputError

PLAIN = "Student ID,Name,Email\n007,Élève Un,one@example.org\n120,Student Two,two@example.org\n"
EXPECTED = [
    Student(key="007", id="007", name="Élève Un", email="one@example.org"),
    Student(key="120", id="120", name="Student Two", email="two@example.org"),
]
CANVAS = """\
Student,ID,SIS User ID,SIS Login ID,Section,Quiz (41)
,,,,,Manual Posting
    Points Possible,,,,,10.00
"Un, Élève",5501,007,one,Monday,9.00
"Two, Student",5502,,two,Tuesday,
"Student, Test",5599,,5f0c1d,Monday and Tuesday,
"""


@pytest.fixture
def read(tmp_path):
    def read(content, name="roster.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_roster(str(tmp_path / name))

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        "Autumn term,,\n\n" + PLAIN + ",,\n",
        PLAIN.replace("Student ID,Name,Email", " STUDENT ID ,name,E-mail"),
        PLAIN.replace("120", "120.0").replace("007", "'007"),
    ],
)
def test_a_roster_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize(("name", "encoding"), [("Wałęsa", "cp1250"), ("张三丰", "gbk"), ("Núñez", "cp1252")])
def test_a_name_is_never_read_as_other_letters(read, name, encoding):
    with pytest.raises(InputError, match=r'line 3: name: .*Save the file as "CSV UTF-8"'):
        read(f"ID,Name\n1,Ann\n2,{name}\n".encode(encoding))


def test_a_workbook_is_read_from_the_sheet_that_has_the_students(read):
    book = openpyxl.Workbook()
    book.active.append(["Room", "Day"])
    sheet = book.create_sheet("Class")
    for row in [["Autumn term"], *csv.reader(PLAIN.splitlines()[:2]), [120, "Student Two", "two@example.org"]]:
        sheet.append(row)
    book.save(content := io.BytesIO())
    assert read(content.getvalue(), "Roster.XLSX") == EXPECTED


def test_a_workbooks_padded_numbers_keep_their_zeros(read):
    book = openpyxl.Workbook()
    for row in [["ID", "Name"], [123, "One"]]:
        book.active.append(row)
    book.active["A2"].number_format = "00000"
    book.save(content := io.BytesIO())
    assert read(content.getvalue(), "roster.xlsx")[0].id == "00123"


CANVAS_IN_TWO_PARTS = """\
LastName,FirstName,ID,SIS User ID,SIS Login ID,Section,Quiz (41)
,,,,,,Manual Posting
    Points Possible,,,,,,10.00
Un,Élève,5501,007,one,Monday,9.00
Two,Student,5502,,two,Tuesday,
Student,Test,5599,,5f0c1d,Monday and Tuesday,
"""


@pytest.mark.parametrize(
    "content",
    [
        CANVAS,
        CANVAS_IN_TWO_PARTS,
        CANVAS.replace("Student, Test", "de prueba, Estudiante").replace("5f0c1d", "5f0c1d77" * 5),
        CANVAS.replace("Quiz (41)", ",".join(["Labs Current Score"] * 250)),
    ],
    ids=["plain", "two parts", "Spanish", "many columns"],
)
def test_canvas_keeps_its_own_id_and_loses_its_extra_rows(read, content):
    found = [(each.key, each.canvas_id, each.section) for each in read(content)]
    assert found == [("007", "5501", "Monday"), ("two", "5502", "Tuesday")]


def test_moodle_gives_a_name_in_two_parts(read):
    (student,) = read('"First name","Last name","ID number","Email address",Groups\nÉlève,Un,007,one@example.org,A\n')
    assert student == EXPECTED[0]


def test_an_id_is_never_taken_for_another_systems(read):
    assert read("Student,ID,Section\nOne,7,A\n") == [Student(key="7", id="7", name="One", section="A")]
    assert [each.id for each in read("id,username,idnumber\n7,one,8\n8,two,\n")] == ["8", ""]


def test_a_name_that_looks_like_a_gap_is_a_name(read):
    (student,) = read("Username,First name,Last name,Email\nnan,Na,Null,NaN\n")
    assert student == Student(key="nan", login="nan", name="Na Null")


@pytest.mark.parametrize("email", ["n/a", "N/A", "-", "none", "TBD", "not given", "office@example.org", "ask me"])
def test_a_late_joiner_with_someone_elses_email_overwrites_nobody(read, email):
    known = read(f"ID,Name,Email\n1,Student One,{email}\n")
    everyone, _ = merged(known, read(f"ID,Name,Email\n2,Student Two,{email}\n"))
    assert everyone[0] == known[0] and [each.key for each in everyone] == ["1", "2"]


@pytest.mark.parametrize(
    ("first", "second", "students"),
    [
        ("ID,Name\n00123,Élève Un", "ID,Name\n123,Élève Un", 1),
        ("ID\n00123", "ID\n123.0", 1),
        ("ID,Name\n1234567,Élève Un", 'ID,Name\n"1,234,567",Élève Un', 1),
        ("ID,Name\n00123,Élève Un", 'ID,Name\n"=""00123""",Élève Un\n123,Élève Un', 1),
        ("ID,Name\n00123,Élève Un", "ID,Name\n123,Student Two", 2),
        ("Name\nÉlève Un", 'ID,Name\n7,"Un, Eleve"', 1),
        ("Email\none@example.org", "Student,ID,SIS Login ID\nÉlève Un,5501,one@example.org", 1),
        ("ID,Name\n1,Élève Un", "ID,Name\n2,Élève Un", 2),
        ("ID,Name\n1,Jon Smithson", "ID,Name\n1,John Smithson", 1),
        ("ID,Name,Email\n1,Élève Un,a@example.org", "ID,Name,Email\n2,Élève Un Deux,a@example.org", 2),
        ("ID,Name\n1,Élève Un", "ID,Name\n1,Élève Un\nTBD,Élève Un", 2),
        ("ID,Name\nn/a,Élève Un", "ID,Name\nn/a,Student Two", 2),
        ("ID,Name\n77,Élève Un", "Username,Name\n77,Student Two", 2),
        ("ID,Name,Email\n1,Élève Un,a@example.org", "ID,Name,Email\n1,New Name,a@example.org", 1),
    ],
)
def test_nobody_is_enrolled_twice_or_taken_for_another(read, first, second, students):
    for one, other in [(first, second), (second, first)]:
        everyone, _ = merged(read(one), read(other))
        assert len({each.key for each in everyone}) == students and everyone[0].key == read(one)[0].key
        assert merged(everyone, read(other))[0] == everyone
        assert students == 2 or "00123" not in first or everyone[0].id == "00123"


@pytest.mark.parametrize("row", ["1,Student Two,", "n/a,Student Two,office@example.org"])
def test_what_would_rename_a_student_as_someone_else_is_refused(read, row):
    with pytest.raises(InputError, match=r"gives Student Two the .*, which is Élève Un's"):
        merged(read("ID,Name,Email\n1,Élève Un,office@example.org"), read(f"ID,Name,Email\n{row}"))


def test_one_column_is_enough(read):
    assert [each.key for each in read("Username\nOne\ntwo\n")] == ["one", "two"]


def test_a_student_in_two_sections_is_one_student(read):
    assert len(read("ID,Name,Section\n1,One,Lecture\n1,One,Lab\n")) == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Colour,Size\nred,2\n", "needs a column headed ID"),
        ("ID,Name\n", "no (students|rows)"),
        ("ID,Name\n1,One\n1,Another\n", "line 3.*also on line 2"),
        ("Name,Room\nOne,a\nOne,b\n", "an ID of their own"),
        ("ID,Name\n2.02601E+11,One\n", "rounded the ID"),
        ("ID,Name,Room\n,,a\n", "line 2.*no ID"),
        ("ID,Name\n" + "".join(f"{n},x\n" for n in range(MOST_STUDENTS + 1)), "limit of 5,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_roster_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_a_damaged_workbook_is_refused(read):
    with pytest.raises(InputError, match="not an Excel workbook"):
        read(PLAIN, "roster.xlsx")


def test_a_student_keeps_their_key_when_another_export_lists_them(read):
    everyone, listed = merged(read(PLAIN), read("Email,Name\nONE@example.org,Élève Un New\nthree@example.org,Three\n"))
    assert (listed[0].key, listed[0].name, len(everyone)) == ("007", "Élève Un New", 3)


IDENTIFIERS = st.text(st.characters(categories=["Ll", "Nd"]) | st.sampled_from("./\\:*<>-_@="), min_size=1, max_size=60)


@given(st.lists(IDENTIFIERS, min_size=1, max_size=6, unique_by=str.casefold))
def test_any_usernames_give_distinct_keys_that_are_safe_as_file_names(tmp_path_factory, usernames):
    path = tmp_path_factory.mktemp("roster") / "roster.csv"
    path.write_text("Username,Room\n" + "".join(f"{each}q,a\n" for each in usernames), encoding="utf-8")
    keys = {student.key for student in read_roster(str(path))}
    assert len(keys) == len(usernames)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,50}", key) and ".." not in key for key in keys)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("1,Wei Chen,wei@example.org", "1,Li Chen,li@example.org"),
        ("1,Wei Chen,wei@example.org", "1,Lei Chen,lei@example.org"),
        ("1,王伟,", "1,Ana Diaz,"),
        (",Wei Chen,office@example.org", ",Li Chen,office@example.org"),
    ],
)
def test_a_shared_surname_or_another_alphabet_does_not_make_two_students_one(read, one, other):
    with pytest.raises(InputError, match="an ID of their own"):
        merged(read(f"ID,Name,Email\n{one}"), read(f"ID,Name,Email\n{other}"))
