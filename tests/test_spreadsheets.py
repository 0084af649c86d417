import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coursekit import spreadsheets
from coursekit.errors import InputError
from coursekit.spreadsheets import Row, read_table

CLEAN = "system,size_bytes,time_us\nh100,1070000000,12.5\na100,1024,3\n"
SAVED = {
    "bom-crlf": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "utf-16-tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": b"sep=;\nsystem;size_bytes;time_us\nh100;1,07E+09;12,5\na100;1.024;3\n",
    "title": b"Runs, March, lab 2, final\n,,\n" + CLEAN.encode() + b",,\n\n# checked\n",
    "headings": "System, Size (bytes) ,Time [µs],\nh100,1.07E+09,12.5,\na100,1024.0,3,\n".encode(),
    "grouped": b'system,size_bytes,time_us\nh100,"1,070,000,000",12.5\nsystem,size_bytes,time_us\na100,"1,024",3\n',
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "cases.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path)

    return read


def values(table):
    return [(row.text("system"), row.whole("size_bytes"), row.number("time_us")) for row in table.rows]


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_table_reads_like_a_clean_one_and_is_written_as_one(read, form):
    table = read(SAVED[form])
    assert table.columns == ("system", "size_bytes", "time_us")
    assert values(table) == values(read(table.to_csv({}))) == [("h100", 1_070_000_000, 12.5), ("a100", 1024, 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("system,size_bytes,time_us\n\nh100,lots,1", "line 3: size_bytes must be a number, not 'lots'"),
        ("system,size_bytes,time_us\nh100,1.5,1", "line 2: size_bytes must be a whole number"),
        ("system,size_bytes,time_us\nh100,1,inf", "time_us must be a number"),
        ("system,size_bytes,time_us\nh100,,1", "size_bytes is empty"),
        ("system,size_bytes\nh100,1", "no time_us column"),
        ("system;size_bytes;time_us\nh100;1;1,024", "could be 1024 or 1.024"),
        ("system,size_bytes,time_us\nh100,1,2,5", "4 cells under 3 headings"),
        ("system,System\na,b", "two system columns"),
        ("system,size_bytes\n", "no rows"),
        ("just words", "not a table"),
        (",".join(f"c{i}" for i in range(201)) + "\n1", "limit of 200 columns"),
    ],
)
def test_bad_tables_name_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        values(read(content))


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(spreadsheets, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="limit of 3 rows"):
        read("system,x\n" + "system,x\n" + "a,1\n" * 4)


def test_empty_cells_and_absent_columns_take_defaults(read):
    row = read("system,nodes\nh100,n/a").rows[0]
    assert (row.whole("nodes", 1), row.number("absent", None), row.text("nodes", default="x")) == (1, None, "x")


def test_written_text_cannot_run_as_a_formula_and_added_columns_replace_old_ones(read):
    written = read("system,predicted,note,delta\nh100,9,=1+2,-3\n").to_csv({"predicted": [7]})
    assert written == "system,note,delta,predicted\nh100,'=1+2,-3,7\n"


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(".,"))
def test_any_number_survives_either_decimal_mark(number, mark):
    assert Row("f", 1, {"x": repr(number).replace(".", mark)}, mark).number("x") == number


@given(st.text(',;\t"\n a1.', max_size=40))
def test_any_body_is_refused_or_written_back_square(tmp_path_factory, body):
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_text(f"system,x\n{body}")
    try:
        table = read_table(path)
    except InputError as error:
        assert str(error).startswith(str(path))
    else:
        written = list(csv.reader(io.StringIO(table.to_csv({}))))
        assert [len(row) for row in written] == [len(table.columns)] * (len(table.rows) + 1)


def test_excels_plain_csv_reads_until_a_letter_depends_on_its_code_page(read):
    (row,) = read("system;Price (€);cost;who\nh100;25,5 €;£40;Zoë\n".encode("cp1252")).rows
    assert (row.text("system"), row.number("price"), row.whole("cost")) == ("h100", 25.5, 40)
    with pytest.raises(InputError, match=r'line 2: who: .*Save the file as "CSV UTF-8"'):
        row.text("who")
    with pytest.raises(InputError, match=r"line 2: price: .*UTF-8"):
        read("system,price\nh100,25万\n".encode("gbk")).rows[0].number("price")
    with pytest.raises(InputError, match=r"line 1: the heading .*UTF-8"):  # and is not taken for seconds
        read("system,Time [µs]\nh100,3\n".encode("cp1252"))
