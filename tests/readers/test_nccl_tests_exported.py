import json

import pytest
from readers.synthetic_logs import Log

from coursekit import readers
from coursekit.collectives import Sweep, sweeps_to_json
from coursekit.errors import InputError
from coursekit.provenance import Origin

LOG = Log()
SECRET = "hunter2"


def report(**changes):
    def half(size, time):
        return {"time": time * 1e6, "alg_bw": size / time / 1e9, "bus_bw": 1.75 * size / time / 1e9, "nwrong": 0.0}

    results = [
        {"size": size, "count": size // 4, "type": "float", "redop": "sum", "root": "    -1"}
        | {"out_of_place": half(size, time), "in_place": half(size, time)}
        for size, time in zip(LOG.sizes, LOG.times, strict=True)
    ]
    device = {"rank": 0, "group": 0, "hostname": "lab-0", "device_info": "Example GPU"}
    return {
        "version": 1,
        "start_time": "2026-03-04 05:06:07",
        "args": ["./build/all_reduce_perf", "-g", "8"],
        "env": [f"TOKEN={SECRET}", f"LAST=lab: Test NCCL failure x.cu:1 '{SECRET}'"],
        "nccl_version": 22803,
        "config": {"nthreads": 1, "ngpus": 8, "devices": [device]},
        "results": results,
        "out_of_bounds": {"count": 0, "okay": "true"},
        "average_bus_bandwidith": {"bandwidith": 61.25, "okay": "unchecked"},
    } | changes


@pytest.mark.parametrize("indent", [None, 2])
def test_nccl_tests_json_reads_like_its_table(indent):
    (record,) = readers.read_text(f"$ cat out.json\n```\n{json.dumps(report(), indent=indent)}\n```")
    printed = readers.read_text(str(Log(named=True)))[0].summary
    assert record.summary == printed | {"peak_busbw": pytest.approx(printed["peak_busbw"], abs=0.005)}
    assert record.sweeps[0].times == pytest.approx(LOG.times)


def test_the_environment_never_comes_out_however_the_file_is_cut():
    text, rows = json.dumps(report()), set()
    for length in range(5, len(text) + 40, 37):
        try:
            (record,) = readers.read_text(text[:length])
        except InputError as error:
            assert SECRET not in str(error)
            continue
        assert SECRET not in f"{vars(record)}{record}{record.to_dict()}"
        assert bool(record.unread) == (length < len(text))
        for sweep in record.sweeps:
            assert sweep.times == pytest.approx(LOG.times[: len(sweep)])
        rows.add(record.summary["rows"])
    assert rows == set(range(11))


def test_verdicts_are_strings():
    (record,) = readers.read_text(json.dumps(report(out_of_bounds={"count": 3, "okay": "false"})))
    assert record.summary["failed"]


def test_a_bad_result_is_reported_and_the_rest_kept():
    document = report()
    document["results"][1]["out_of_place"]["time"] = "nan"
    (record,) = readers.read_text(json.dumps(document))
    assert record.summary["rows"] == 9
    assert record.unread[0].text.startswith("result 2: out_of_place.time")


def test_a_damaged_report_names_the_field():
    with pytest.raises(InputError, match=r"line 1: damaged nccl-tests JSON: config\.ngpus"):
        readers.read_text(json.dumps(report(config={"ngpus": "many"})))


@pytest.mark.parametrize("join", [lambda halves: "\n".join(map(json.dumps, halves)), json.dumps])
def test_rccl_tests_json(join):
    halves = [
        {"#wrong": "0", "algBw": size / time / 1e9, "busBw": factor * size / time / 1e9, "gpus": 8, "inPlace": in_place}
        | {"name": name, "redop": "sum", "size": size, "time": time * 1e6 * (1 + in_place), "type": "float"}
        for name, factor in [("AllReduce", 1.75), ("ReduceScatter", 0.875)]
        for size, time in zip(LOG.sizes, LOG.times, strict=True)
        for in_place in (0, 1)
    ]
    sweeps = [record.sweeps[0] for record in readers.read_text(join(halves))]
    assert [(sweep.collective, sweep.ranks) for sweep in sweeps] == [("all_reduce", 8), ("reduce_scatter", 8)]
    assert sweeps[1].times == pytest.approx(LOG.times)


def test_saved_sweeps(tmp_path):
    saved = Sweep(sizes=[1e6, 1e9], times=[1e-3, 0.5], origin=Origin.GLOO, collective="all_reduce", ranks=4)
    path = tmp_path / "sweeps.json"
    path.write_text(sweeps_to_json([saved, saved]), encoding="utf-16")
    assert [sweep.label for sweep in readers.read_sweeps(path)] == [saved.label] * 2
    assert readers.read(path)[0].summary["peak_busbw"] == 3.0
    with pytest.raises(InputError, match="cut short"):
        readers.read_text(sweeps_to_json([saved])[:-30])
    with pytest.raises(InputError, match="Upgrade coursekit"):
        readers.read_text(sweeps_to_json([saved]).replace('"version": 1', '"version": 99'))
