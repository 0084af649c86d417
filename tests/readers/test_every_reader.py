"""What must hold for every tool: pastes read like clean files, and no damage gives anything but an InputError."""

import json
import textwrap
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coursekit import diagnosis, readers, textfiles
from coursekit.errors import InputError

TEXTS = {tool: diagnosis.sample(tool) for tool in diagnosis.SAMPLES if tool != "torch-trace"}
EVERY = [diagnosis.sample(tool, fault) for tool, faults in diagnosis.SAMPLES.items() for fault in (None, *faults)]
PREFIXES = ["    ", "> ", " 3: ", "[1,0]<stdout>:", "[0] ", "2026-01-05T06:07:08.123Z ", "05:06:07 n1: ", "\x1b[32m"]


def summaries(records):
    return [(record.kind, record.summary | {"host": None}, record.unread) for record in records]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("tool", TEXTS)
def test_prefixes_prompts_and_fences(tool, prefix):
    pasted = f"Here is mine:\n```\nme@n1:~$ run\n{textwrap.indent(TEXTS[tool], prefix)}```\nAny ideas? 8 GPUs.\n"
    assert summaries(readers.read_text(pasted.replace("\n", "\r\n"))) == summaries(readers.read_text(TEXTS[tool]))


@given(st.lists(st.sampled_from(list(TEXTS.values())), min_size=2, max_size=5))
def test_tools_in_one_file_do_not_disturb_each_other(texts):
    assert summaries(readers.read_text("".join(texts))) == summaries(
        record for text in texts for record in readers.read_text(text)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_read_in_blocks_gives_the_same_records_and_lines(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(textfiles, "_CHUNK", 333)
    monkeypatch.setattr(textfiles, "_SAMPLE", 100)
    text = "".join(TEXTS.values())
    (path := tmp_path / "all.log").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    whole, in_blocks = readers.read_text(text), readers.read(path)
    assert summaries(in_blocks) == summaries(whole)
    assert [record.line for record in in_blocks] == [record.line for record in whole]


@pytest.mark.parametrize("fault", [None, "wrong-values", "crash", "hang"])
def test_the_short_cut_for_clean_tables_changes_nothing(fault):
    text = diagnosis.sample("nccl-tests", fault) * 2
    quick, careful = (readers.read_text(textwrap.indent(text, lead)) for lead in ("", "0: "))
    assert summaries(quick) == summaries(careful)
    assert [(run.line, run.rows, run.devices) for run in quick] == [
        (run.line, run.rows, run.devices) for run in careful
    ]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_command_that_looks_for_an_error_is_no_error(prefix):
    error = "GPU has fallen off the bus"
    typed, printed = (f"{TEXTS['ibstat']}{prefix}{line}\n" for line in (f"me@n1:~$ dmesg | grep '{error}'", error))
    assert [record.kind for record in readers.read_text(typed)] == ["ibstat"]
    assert [record.kind for record in readers.read_text(printed)] == ["ibstat", "system-errors"]


ODD = [
    "",
    "\n",
    " ",
    "0",
    "-1",
    "9" * 30,
    "1e99",
    "nan",
    "inf",
    "0.00",
    "²",
    "٣",
    '"',
    "{",
    "]",
    "<",
    "X",
    ":",
    "\ud800",
]


@st.composite
def damaged(draw):
    text = draw(st.sampled_from(EVERY))
    for _ in range(draw(st.integers(1, 6))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.sampled_from([0, 1, 2, 8, 200, 10**6]))
        other = draw(st.sampled_from(EVERY))
        borrowed = st.integers(0, len(other)).map(lambda place, other=other: other[place : place + 150])
        text = text[:start] + draw(st.sampled_from(ODD) | st.text(max_size=5) | borrowed) + text[end:]
    return text + "\n"


@given(damaged(), st.sampled_from([None, "h100-sxm"]))
def test_damage_never_gives_a_traceback(text, system):
    with suppress(InputError):
        result = diagnosis.diagnose(text, system=system)
        json.dumps([each.to_dict() for each in [*result.records, *result]], allow_nan=False)
        assert all(map(str, [result, result._repr_html_(), *result.records]))
        assert all(1 <= record.line <= len(text.splitlines()) for record in result.records)


@given(st.sampled_from([b"", b"\x1f\x8b\x08", b"\xff\xfe", b'{"traceEvents":[', b"<system>"]), st.binary(max_size=200))
def test_random_bytes_are_refused_by_name(tmp_path_factory, start, content):
    (path := tmp_path_factory.getbasetemp() / "noise").write_bytes(start + content)
    try:
        assert readers.read(path)
    except InputError as error:
        assert str(error).startswith(f"{path}: ")
