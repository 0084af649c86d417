import gzip
import io
import random
from unittest.mock import Mock

import pytest

from coursekit import textfiles
from coursekit.errors import InputError

TEXT = "# café, 5 µs\nsecond line\n"


def read(tmp_path, content, limit=10_000):
    path = tmp_path / "file.txt"
    path.write_bytes(content)
    return textfiles.read_text(path, limit=limit)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(tmp_path, encoding, ending):
    assert read(tmp_path, TEXT.replace("\n", ending).encode(encoding)) == TEXT


def test_gzip_joined_files_and_holes(tmp_path):
    joined = TEXT.encode("utf-8-sig") + bytes(500) + TEXT.encode("utf-8-sig")
    assert read(tmp_path, gzip.compress(joined)) == TEXT * 2


def test_content_and_not_the_name_says_whether_it_is_packed(tmp_path):
    (path := tmp_path / "unpacked-by-a-browser.gz").write_text(TEXT, encoding="utf-8")
    assert textfiles.read_text(path, limit=100) == TEXT


def test_one_bad_byte_does_not_garble_the_rest(tmp_path):
    assert read(tmp_path, TEXT.encode() + b"\xff") == TEXT + "\ufffd"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"\xef\xbb\xbf \r\n", "it is empty"),
        (random.Random(0).randbytes(2000), "binary file"),
        (b"x" * 10_001, "too large"),
        (gzip.compress(b"x" * 1_000_000), "too large"),
        (gzip.compress(TEXT.encode())[:-6], "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_file_and_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=rf"file\.txt: .*{cause}"):
        read(tmp_path, content)


def test_only_a_compressed_file_is_read_through_to_learn_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "limited", counting := Mock(wraps=textfiles.limited))
    (path := tmp_path / "file").write_bytes(b"x" * 200_000)
    textfiles.check_size(path, 200_000)
    assert not counting.called
    path.write_bytes(gzip.compress(b"x" * 200_000))
    with pytest.raises(InputError, match="too large"):
        textfiles.check_size(path, 199_999)


def test_paths_that_cannot_be_read(tmp_path):
    for path, cause in [(tmp_path / "absent", "no such file"), (tmp_path, "a folder"), ("a" * 5000, "cannot read it")]:
        with pytest.raises(InputError, match=cause):
            textfiles.read_text(path, limit=10)


@pytest.mark.parametrize("content", [TEXT.encode("utf-16"), gzip.compress(TEXT.encode())], ids=["utf-16", "gzip"])
def test_standard_input(monkeypatch, content):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert textfiles.read_text("-", limit=1000) == TEXT


def test_printable_disarms_the_terminal():
    assert textfiles.printable("é\x1b[2J\n\u202e") == r"é\x1b[2J\n\u202e"


def test_show_survives_a_legacy_locale(monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True))
    textfiles.show("5 µs")
    assert output.buffer.getvalue() == b"5 \\xb5s\n"
