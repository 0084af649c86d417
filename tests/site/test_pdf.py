"""The PDF of the sample course."""

import re
import shutil

import pytest
from pypdf import PdfReader

from coursekit.publishing.__main__ import main
from coursekit.publishing.files import PDF

pytestmark = [pytest.mark.browser, pytest.mark.slow]


def table(*cells):
    return "<div><table><tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr></table></div>"


@pytest.fixture
def course(sample, sample_site, tmp_path, monkeypatch):
    shutil.copytree(sample, tmp_path / "course")
    shutil.copytree(sample_site, tmp_path / "course/html")
    monkeypatch.chdir(tmp_path / "course")
    return tmp_path / "course"


def add_to_appendix(course, html):
    path = course / "html/book/appendix/tables.html"
    path.write_text(path.read_text().replace("</article>", f"{html}</article>"))


def test_the_book_has_true_page_numbers_and_loses_nothing_off_the_edge(course):
    columns = [f"column_{number}" for number in range(10, 40)]
    add_to_appendix(course, f"<pre>{'word ' * 80}line_end</pre>" + table("row_name", *columns))
    assert main(["pdf", "--site", "html"]) == 0
    book = PdfReader(course / PDF)
    pages = [" ".join(page.extract_text().split()) for page in book.pages]
    text = " ".join(pages)

    for heading in ("Sample chapter", "Pictures", "Sample lab", "Tables"):
        number = int(re.search(rf"{heading} ?(\d+)", pages[1])[1])
        assert heading in pages[number - 1] and re.search(rf"(?<!\d){number}(?!\d)", pages[number - 1])
        assert heading not in pages[number - 2] or heading == "Pictures"
    assert {"Sample chapter", "Sample lab"} <= {each.title for each in book.outline if not isinstance(each, list)}
    assert sum(len(page.images) for page in book.pages) == 2
    assert "exactly" in text, "a folded answer is printed"
    assert not re.search(r"\\frac|\\\(|secret|A page of the manual|geomspace", text)
    assert "line_end" in text and re.findall(r"column_\d\d", text) == columns
    assert text.count("row_name") > 1, "each part of a split table names its rows"


def test_a_table_too_wide_to_read_is_named_and_the_old_book_is_kept(course, capsys):
    add_to_appendix(course, table("column_0", "m" * 200))
    (course / PDF).parent.mkdir(exist_ok=True)
    (course / PDF).write_text("old")
    assert main(["pdf", "--site", "html"]) == 2
    assert "Tables: too wide for the page: column_0" in capsys.readouterr().err
    assert (course / PDF).read_text() == "old"


def test_a_missing_site_or_browser_is_named(course, capsys, monkeypatch):
    assert main(["pdf", "--site", "nowhere"]) == 2
    assert "not a page of the built site" in capsys.readouterr().err
    monkeypatch.setenv("COURSEKIT_CHROMIUM", "no-such-browser")
    assert main(["pdf"]) == 2
    assert "COURSEKIT_CHROMIUM is no-such-browser" in capsys.readouterr().err
