import os
import shutil
import sys
from pathlib import Path

import matplotlib
import pytest
from hypothesis import settings

from coursekit.errors import InputError
from coursekit.publishing.files import find_chromium

# Seeded, and with no deadline, so that a busy machine gives the same result.
settings.register_profile("course", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("course")
matplotlib.use("Agg")
os.environ.pop("COURSEKIT_SLURM", None)  # the tests bring their own cluster


def has_chromium():
    try:
        return bool(find_chromium())
    except InputError:
        return False


def can_make_namespaces():
    return sys.platform == "linux" and os.geteuid() == 0 and bool(shutil.which("ip"))


def has_slurm():
    return all(map(shutil.which, ["munged", "sbatch", "slurmctld", "slurmd"]))


def lacking(item):
    """What this machine lacks for a marked test, or None."""
    if item.get_closest_marker("browser") and not has_chromium():
        return "needs Chromium on PATH, or its path in COURSEKIT_CHROMIUM"
    if item.get_closest_marker("root") and not can_make_namespaces():
        return "needs root and iproute2 on Linux, to make network namespaces"
    if item.get_closest_marker("slurm") and not (can_make_namespaces() and has_slurm()):
        return "needs root, iproute2, and Debian's slurmctld, slurmd, slurm-client and munge"
    if item.get_closest_marker("sandbox") and not shutil.which("bwrap"):
        return "needs bubblewrap: bwrap is not on PATH"
    if item.get_closest_marker("simgrid") and not list(Path("/usr/lib/python3/dist-packages").glob("simgrid*")):
        return "needs Debian's python3-simgrid"
    if item.get_closest_marker("corpus") and not os.environ.get("COURSEKIT_CORPUS"):
        return "needs real tool output and published measurements: COURSEKIT_CORPUS is not set"
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """No test's subprocess opens a window. Notebooks share the run, and their kernels must still draw inline."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.suffix == ".py":
            patch.setenv("MPLBACKEND", "Agg")
        return (yield)


def pytest_runtest_setup(item):
    if reason := lacking(item):
        pytest.skip(reason)


def pytest_collection_modifyitems(config, items):
    if os.environ.get("COURSEKIT_BACKEND") != "nccl":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
    # Workers take whole files in this order, so that none is left with a long one at the end.
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in slow, item.path.suffix == ".py"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("COURSEKIT_FORBID_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"COURSEKIT_FORBID_SKIPS is set, and this test skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_turns(tmp_path_factory):
    """Made-up GPUs must not queue with the machine's learners. Real ones must."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("COURSEKIT_BACKEND") != "nccl":
            patch.setenv("COURSEKIT_TURNS_FILE", str(tmp_path_factory.mktemp("turns") / "queue"))
        yield


@pytest.fixture(scope="session")
def corpus():
    return Path(os.environ["COURSEKIT_CORPUS"])


@pytest.fixture(scope="session")
def chromium():
    return find_chromium()


@pytest.fixture(scope="session")
def project():
    return Path(__file__).parents[1]
