import json

import pytest
import typer
from typer.testing import CliRunner

from coursekit import specs
from coursekit.cli.specs import specs as command
from coursekit.errors import InputError

APP = typer.Typer(add_completion=False)
APP.command()(command)


def run(*arguments, **options):
    return CliRunner().invoke(APP, arguments, env={"COLUMNS": "80"}, catch_exceptions=False, **options).stdout


def test_everything_listed_can_be_shown_in_80_columns():
    listing, index = run(), json.loads(run("--json"))
    assert list(index["tables"]) == list(specs.tables())
    for name in (name for names in index.values() for name in names):
        assert name in listing
        assert max(map(len, (listing + run(name)).splitlines())) <= 80


def test_json_is_in_package_units_with_provenance():
    system = json.loads(run("H100-SXM", "--json"))
    assert (system["nic_bandwidth"], system["accelerator"]["memory"]) == (50e9, 81_559 * 2**20)
    assert system["figures"]["nic_bandwidth"]["text"] == "400 Gb/s"
    assert json.loads(run("nvlink", "--json"))["rows"]["nvlink6"]["figures"]["links"]["status"] == "preliminary"
    assert json.loads(run("llama3-8b", "--json"))["parameters"] == specs.llm("llama3-8b").parameters
    assert json.loads(run("t4", "--json"))["has_bf16"] is False


def test_a_cluster_file_from_standard_input():
    lines = run("-", input='base = "h100-sxm"\nnic_bandwidth = "25 GB/s"').splitlines()
    assert "200 Gb/s one way  user" in next(line for line in lines if line.startswith("nic_bandwidth"))


@pytest.mark.parametrize(("name", "message"), [("infinibnad", "Did you mean infiniband"), ("x.toml", "no such file")])
def test_bad_names(name, message):
    with pytest.raises(InputError, match=message):
        run(name)
