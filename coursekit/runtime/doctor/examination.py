"""The quick checks, in the order that they are shown."""

import os
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec

from coursekit import __version__
from coursekit.errors import InputError
from coursekit.materials import how_to_install
from coursekit.runtime import detection, hardware, launcher, nccl_advice
from coursekit.runtime.doctor import deep, findings
from coursekit.runtime.doctor.findings import Finding
from coursekit.runtime.errors import NoAccess, RunError
from coursekit.runtime.running import run
from coursekit.runtime.selection import read_wishes
from coursekit.runtime.slurm.setting import VARIABLE, read_setting
from coursekit.runtime.turns.claims import queue_file, read_mode

_INSTALL = how_to_install("labs")


def examine(*, thorough: bool) -> Iterator[Finding]:
    system = {"Darwin": "macOS"}.get(platform.system(), platform.system())
    if "microsoft" in platform.release().lower():
        system = "WSL"
    yield Finding("ok", "System", f"{system}, Python {platform.python_version()}, coursekit {__version__}")
    if not hasattr(os, "fork"):
        yield Finding("problem", "Ranks", "they need Linux or macOS", "Run the course inside WSL2: wsl --install")
        return
    missing = launcher.missing_packages()
    memory = None if "psutil" in missing else hardware.available_memory()
    yield findings.about_cpu(hardware.cpu_description(), hardware.usable_cores(), memory)
    if absent := [name for name in ("jupyterlab", "ipykernel", "ipywidgets") if not find_spec(name)]:
        yield Finding("note", "Jupyter", f"{', '.join(absent)} not installed; scripts and bench need none", _INSTALL)
    else:
        yield Finding("ok", "Jupyter", "installed")
    driver = hardware.probe_driver()
    if missing:
        text = f"{', '.join(missing)} not installed for {sys.executable}; the models work, but no ranks can run"
        yield Finding("problem", "Packages", text, _INSTALL)
        yield findings.about_driver_alone(driver)
        return
    works = True
    for finding in _examine_ranks(driver):
        works &= finding.level != "problem"
        yield finding
    if thorough and works:
        yield from deep.examine(detection.machine())


def _examine_ranks(driver: hardware.DriverFacts) -> Iterator[Finding]:
    variables = hardware.gpu_variables()
    try:
        wants_gpus = read_wishes(os.environ).backend != "gloo"
        slurm, turns = read_setting(os.environ), read_mode(os.environ)
        torch = detection.torch_facts(wants_gpus and not slurm, variables)
    except InputError as error:
        yield Finding("problem", "Settings", str(error), "Correct it, or unset it.")
        return
    except NoAccess as error:
        yield Finding("problem", "Sharing", str(error))
        return
    except RunError as error:
        yield Finding("problem", "torch", str(error), "Reinstall it: pip install --force-reinstall torch")
        return
    yield findings.about_torch(torch)
    if wants_gpus and not slurm:
        yield from findings.about_gpus(torch, driver, variables)
        yield from findings.about_nccl_needs(len(torch.usable_gpus), hardware.shared_memory(), os.environ)
    try:
        machine = detection.machine()
        run(deep.add_ranks)
    except NoAccess as error:
        yield Finding("problem", "Slurm" if slurm else "Sharing", str(error))
        return
    except (RunError, InputError) as error:
        fix = "COURSEKIT_BACKEND=gloo runs the labs on the CPU meanwhile." if wants_gpus else ""
        yield Finding("problem", "Ranks", str(error).replace(nccl_advice.UNKNOWN, "").rstrip(), fix)
        return
    if slurm:
        yield Finding("ok", "Slurm", f"a job ran the ranks, with {VARIABLE}={os.environ[VARIABLE]!r}")
    elif machine.on_gpu or turns == "always":
        yield findings.about_turns(None if turns == "off" else queue_file(os.environ))
    elif wants_gpus and shutil.which("sbatch"):
        yield Finding("note", "Slurm", f"sbatch is installed; {VARIABLE}=--gpus-per-node=2 would send the ranks to it")
    yield findings.about_ranks(machine, bool(torch.usable_gpus or slurm))
