import os
import subprocess
import sys
from dataclasses import replace

import pytest
from stand_ins import ROCM_BUILD

from coursekit import cli
from coursekit.runtime import detection, hardware, selftest
from coursekit.runtime import doctor as findings
from coursekit.runtime.backend import Preferences
from coursekit.runtime.hardware import DriverFacts, GpuFacts, TorchFacts
from coursekit.units import GiB, MiB

CPU_BUILD = TorchFacts("2.13.0+cpu")
CUDA_BUILD = TorchFacts("2.13.0", "13.0", "2.29.7", architectures=("sm_75", "sm_90"))
T4 = GpuFacts(0, "Tesla T4", (7, 5), 14 * GiB)


@pytest.fixture(autouse=True)
def nvidia_smi(tmp_path, monkeypatch):
    """Puts a stand-in first on the path."""
    for name in ("COURSEKIT_BACKEND", "COURSEKIT_RANKS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.fixture
def doctor(monkeypatch, capsys):
    def run(*arguments, torch=None):
        with monkeypatch.context() as patch:
            if torch:
                patch.setattr(detection, "torch_facts", lambda *_: torch)
                patch.setattr(detection, "_detect", detection._detect.__wrapped__)
            patch.setattr(sys, "argv", ["coursekit", "doctor", *arguments])
            with pytest.raises(SystemExit) as ended:
                cli.main()
        return ended.value.code, capsys.readouterr().out

    return run


def test_a_working_machine_passes(doctor):
    status, report = doctor()
    assert status == 0
    assert repr(detection.machine()).splitlines()[0] in report
    assert "The labs can run here" in report


@pytest.mark.parametrize(
    ("smi", "torch", "cause", "fix"),
    [
        (
            "echo 'Tesla T4, 580.65.06'",
            CPU_BUILD,
            "CPU-only build, so it cannot use the Tesla T4",
            "install a CUDA build",
        ),
        (
            "echo 'Tesla T4, 550.54.15'",
            replace(CUDA_BUILD, cuda_error="The NVIDIA driver on your system is too old (found version 12040)."),
            "driver 550.54.15 is too old for torch 2.13.0, which was built for CUDA 13.0",
            "580 or later",
        ),
        (
            "echo 'Tesla V100, 580.65.06'",
            replace(
                CUDA_BUILD, gpus=(GpuFacts(0, "Tesla V100", (7, 0), error="CUDA error: no kernel image is available"),)
            ),
            "no code for the Tesla V100 (sm_70); it was built for sm_75, sm_90",
            "Install a build that covers it",
        ),
        (
            "echo 'Tesla T4, 580.65.06'",
            replace(CUDA_BUILD, gpus=(replace(T4, error="CUDA error: out of memory"),)),
            "is full or reserved",
            "Shut down notebooks",
        ),
        ("echo 'Tesla T4, 580.65.06'", replace(CUDA_BUILD, nccl=None, gpus=(T4,)), "built without NCCL", "Linux CUDA"),
        (
            "echo 'NVIDIA H100, 580.65.06'",
            replace(CUDA_BUILD, cuda_error="Error 802: system not yet initialized"),
            "CUDA did not start: Error 802",
            "fabric manager",
        ),
        (
            "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18",
            CUDA_BUILD,
            "Driver/library version mismatch",
            "reboot",
        ),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(smi, torch, cause, fix, nvidia_smi, doctor, monkeypatch):
    nvidia_smi(smi)
    status, report = doctor(torch=torch)
    lines = report.splitlines()
    warning = next(index for index, line in enumerate(lines) if line.startswith("warning  GPUs"))
    assert status == 0
    assert cause in lines[warning]
    assert fix in lines[warning + 1]
    monkeypatch.setenv("COURSEKIT_BACKEND", "nccl")
    status, report = doctor(torch=torch)
    assert status == 1
    assert "COURSEKIT_BACKEND is nccl, but" in report


@pytest.mark.parametrize("visible", ["", "-1", "2", "none"])
def test_hidden_gpus_are_explained(visible):
    (finding,) = findings.about_gpus(
        CUDA_BUILD, DriverFacts(("Tesla T4",) * 2, "580.1"), (("CUDA_VISIBLE_DEVICES", visible),)
    )
    assert f"CUDA_VISIBLE_DEVICES={visible!r} hides the Tesla T4" in finding.text


def test_usable_gpus_are_listed_with_what_holds_them_back():
    torch = replace(CUDA_BUILD, gpus=(T4, replace(T4, index=1, free_memory=GiB), replace(T4, index=2, error="Xid")))
    found = list(
        findings.about_gpus(torch, DriverFacts(("Tesla T4",) * 4, "580.1"), (("CUDA_VISIBLE_DEVICES", "0,1,2"),))
    )
    assert [finding.level for finding in found] == ["ok", "warning", "warning", "note"]
    assert found[0].text == "Tesla T4, 14 GiB free; no bfloat16"
    assert "shows 3 of the 4 GPUs" in found[3].text


def test_small_shared_memory_and_slowing_settings_matter_only_with_gpus():
    environment = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "0"}
    small, setting = findings.about_nccl_needs(8, 64 * MiB, environment)
    assert "64 MiB" in small.text
    assert "--shm-size" in small.fix
    assert setting.text.startswith("NCCL_P2P_DISABLE=1")
    assert not [*findings.about_nccl_needs(0, 64 * MiB, environment), *findings.about_nccl_needs(8, 8 * GiB, {})]


def test_an_old_torch_is_a_problem():
    levels = [findings.about_torch(TorchFacts(version)).level for version in ("2.9.1", "2.11.0a0+git", "3.0.0")]
    assert levels == ["problem", "ok", "ok"]


def test_nvidia_smi_may_hang_or_warn(nvidia_smi):
    nvidia_smi(
        "echo 'WARNING: infoROM is corrupted'; printf 'NVIDIA H100, 580.65.06\\r\\nNVIDIA H100, 580.65.06\\r\\n'"
    )
    assert hardware.probe_driver() == DriverFacts(("NVIDIA H100",) * 2, "580.65.06")
    nvidia_smi("exec sleep 60")
    assert "did not answer" in hardware.probe_driver(timeout=0.1).error


def test_a_bad_variable_is_a_finding(doctor, monkeypatch):
    monkeypatch.setenv("COURSEKIT_RANKS", "many")
    status, report = doctor("--deep")
    assert status == 1
    assert "COURSEKIT_RANKS must be a whole number" in report


def without(modules, *arguments):
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules!r})); from coursekit.cli import main; main()"
    return subprocess.run([sys.executable, "-c", hide, *arguments], capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_it_needs_no_torch(nvidia_smi):
    nvidia_smi("echo 'Tesla T4, 580.65.06'")
    done = without(["torch", "cloudpickle", "psutil"], "doctor", "--deep")
    assert (done.returncode, done.stderr) == (1, "")
    assert "torch, cloudpickle, psutil not installed" in done.stdout
    assert "1 × Tesla T4" in done.stdout


@pytest.mark.slow
def test_a_torch_that_fails_to_import_is_explained(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = without([], "doctor")
    assert (done.returncode, done.stderr) == (1, "")
    assert "could not import torch" in done.stdout
    assert "libcudnn.so.9" in done.stdout


def test_a_failed_deep_check_is_reported_and_the_rest_still_run(doctor, monkeypatch):
    def reports_no_failure(machine):
        return selftest._error_from(selftest.RankError, lambda rank: None)

    monkeypatch.setattr(selftest, "CHECKS", {"Exception": reports_no_failure, "Privacy": selftest.CHECKS["Privacy"]})
    status, report = doctor("--deep")
    assert status == 1
    assert "problem  Exception      the run ended normally" in report
    assert "ok       Privacy" in report


@pytest.mark.slow
def test_the_deep_checks_pass_without_jupyter():
    done = without(["IPython", "ipykernel", "ipywidgets", "jupyterlab", "jupyter_client"], "doctor", "--deep")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"ok       {topic}" in done.stdout for topic in selftest.CHECKS)


@pytest.fixture
def amd_gpus(tmp_path, monkeypatch, nvidia_smi):
    """Lays out the kernel's list: a CPU, and then these GPUs."""

    def install(*targets):
        for number, target in enumerate([0, *targets]):
            (tmp_path / "nodes" / str(number)).mkdir(parents=True)
            (tmp_path / "nodes" / str(number) / "properties").write_text(f"domain 0\ngfx_target_version {target}\n")

    monkeypatch.setattr(hardware, "AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(hardware, "find_nvidia_smi", lambda: None)
    return install


@pytest.mark.parametrize(
    ("torch", "hidden", "cause", "fix"),
    [
        (CPU_BUILD, {}, "is a CPU-only build, so it cannot use the AMD GPU (gfx942)", "Install ROCm's build"),
        (CUDA_BUILD, {}, "was built for CUDA 13.0, so it cannot use the AMD GPU (gfx942)", "make course USE="),
        (ROCM_BUILD, {}, "ROCm did not start", "/dev/kfd"),
        (ROCM_BUILD, {"ROCR_VISIBLE_DEVICES": "9"}, "ROCR_VISIBLE_DEVICES='9' hides the AMD GPU", "Unset it"),
    ],
)
def test_an_amd_node_never_runs_on_gloo_in_silence(torch, hidden, cause, fix, amd_gpus, doctor, monkeypatch, capsys):
    amd_gpus(*[90402] * 8)
    with monkeypatch.context() as briefly:  # ranks that saw the variable would need a new fork server
        for name, value in hidden.items():
            briefly.setenv(name, value)
        variables = hardware.gpu_variables()
    monkeypatch.setattr(hardware, "gpu_variables", lambda: variables)
    _, report = doctor(torch=torch)
    assert cause in report and fix in report and "but see the warnings" in report
    monkeypatch.setattr(detection, "torch_facts", lambda *_: torch)
    monkeypatch.setattr(detection, "_announce", detection._announce.__wrapped__)
    detection._detect.__wrapped__(Preferences(), hardware.gpu_variables())
    said = capsys.readouterr().err
    assert cause in said and fix in said


def test_a_ryzens_own_graphics_are_not_taken_for_a_gpu(amd_gpus):
    amd_gpus(90012, 110003, 90010, 110000)
    assert hardware.probe_driver().gpus == ("AMD GPU (gfx90a)", "AMD GPU (gfx1100)")
