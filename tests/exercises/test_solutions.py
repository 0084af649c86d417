"""Every lab's solution, checks included, obeys NCCL's rules at each rank count that the labs promise."""

import os
import re
import subprocess
import sys

import pytest
from lab_answers import LABS

from coursekit.publishing.execution import write_scripts
from coursekit.runtime.experiments import SKIPPED


@pytest.mark.slow
@pytest.mark.parametrize("ranks", os.environ.get("COURSEKIT_TEST_RANKS", "1 2 3 4 8").split())
@pytest.mark.parametrize("lab", [path.stem for path in sorted(LABS.glob("solutions/*.ipynb"))])
def test_the_solution_runs_under_nccls_rules_on_gloo(lab, ranks, tmp_path):
    write_scripts(LABS.parent, tmp_path)
    with (tmp_path / f"{lab}.py").open("a") as script:
        print("print(machine)", file=script)
    settings = {"BACKEND": "gloo", "RANKS": ranks, "STRICT_RULES": "1", "STRICT_CHECKS": "1"}
    environment = os.environ | {f"COURSEKIT_{name}": value for name, value in settings.items()}
    done = subprocess.run([sys.executable, f"{lab}.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    assert re.search(f"^gloo: {ranks} ranks?, buffers", done.stdout, re.MULTILINE)
    assert ranks == "1" or SKIPPED not in done.stdout
    assert re.search(r"^(\d+) of \1 checked exercises passed", done.stdout, re.MULTILINE)
