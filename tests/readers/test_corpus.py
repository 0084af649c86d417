"""Real output, as its authors published it, through the command line and under a name that gives nothing away."""

import json
import shutil

import pytest

from coursekit import readers
from coursekit.cli import main

pytestmark = pytest.mark.corpus


@pytest.fixture
def folder(corpus):
    return corpus / "tool-output"


@pytest.fixture
def coursekit(folder, tmp_path, monkeypatch, capsys):
    def run(verb, name, *options):
        copy = shutil.copyfile(folder / name, tmp_path / "output")
        monkeypatch.setattr("sys.argv", ["coursekit", verb, str(copy), "--json", *options])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, json.loads(capsys.readouterr().out)

    return run


def cases(path):
    found = json.loads(path.read_text())
    assert found
    return found.items()


def test_every_file_reads_as_expected(folder, coursekit):
    for name, expected in cases(folder / "expected.json"):
        status, records = coursekit("read", name)
        summaries = [record["summary"] for record in records if record["kind"] == name.partition("/")[0]]
        assert (status, len(summaries)) == (0, len(expected)), name
        for summary, facts in zip(summaries, expected, strict=True):
            close = {key: pytest.approx(fact, abs=0.02) if type(fact) is float else fact for key, fact in facts.items()}
            assert {key: summary[key] for key in facts} == close, name


def test_busbw_worked_out_from_a_sweep_is_what_the_log_printed(folder):
    for name, expected in cases(folder / "expected.json"):
        if name.startswith("nccl-tests/"):
            runs = [record for record in readers.read(folder / name) if record.kind == "nccl-tests"]
            for run, facts in zip(runs, expected, strict=True):
                assert not run.unread, name
                if facts["rows"]:
                    (sweep,) = run.sweeps
                    assert sweep.busbw.max() / 1e9 == pytest.approx(facts["peak_busbw"], rel=0.005, abs=0.02), name


def test_no_sick_file_is_missed_and_no_healthy_one_accused(folder, coursekit, project):
    counts = {True: [0, 0, 0], False: [0, 0, 0]}
    for name, verdict in cases(folder / "verdicts.json"):
        status, findings = coursekit(
            "diagnose", name, *(["--system", verdict["system"]] if "system" in verdict else [])
        )
        gravest = min((["fault", "warning", "note"].index(each["severity"]) for each in findings), default=2)
        assert status == (gravest == 0) and gravest != (2 if verdict["sick"] else 0), name
        counts[verdict["sick"]][gravest] += 1
    page = (project / "book" / "manual" / "diagnosing.md").read_text(encoding="utf-8")
    for label, row in (("Sick", counts[True]), ("Healthy", counts[False])):
        assert f"| {label} | {sum(row)} | {' | '.join(map(str, row))} |" in page
