"""One Slurm job: submitting it, asking how it is, and cancelling it."""

import contextlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

from coursekit.materials import how_to_install
from coursekit.runtime.errors import NoAccess
from coursekit.runtime.hardware import VISIBILITY
from coursekit.runtime.launcher import import_path
from coursekit.runtime.slurm import agent, keeper
from coursekit.runtime.slurm.mail import mailboxes
from coursekit.runtime.slurm.setting import VARIABLE, Setting

PATIENCE_SECONDS = 60.0  # how long the job runs on without the keeper's pulse
_SETTLE_SECONDS = 15.0
# submitit hides every variable of Slurm's from sbatch, but a site's login profile may rely on these.
_FINDING_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation")
_ENDINGS = {
    "CANCELLED": "was cancelled from outside this program, by scancel or an administrator.",
    "TIMEOUT": f"reached its time limit of {{minutes}} min. Raise --time in {VARIABLE}.",
    "OUT_OF_MEMORY": f"ran out of memory. Raise --mem in {VARIABLE}.",
    "PREEMPTED": "was pre-empted by a more urgent job. Run it again.",
    "NODE_FAIL": "lost a node. Run it again.",
    "BOOT_FAIL": "was given a node that did not boot. Run it again.",
    "DEADLINE": "could not start before its deadline.",
    "FAILED": "failed.",
    "COMPLETED": "ended early.",
    "FORGOTTEN": "has ended, and Slurm no longer lists it.",
}


class State(NamedTuple):
    """squeue's words. The name is empty if it gave no answer."""

    name: str = ""
    reason: str = ""
    nodes: str = ""
    start: str = ""

    @property
    def over(self) -> bool:
        return self.name == "COMPLETING" or self.name in _ENDINGS


def job_state(job: str) -> State:
    """From squeue, since submitit asks sacct, which needs an accounting database and gives no reason for a wait."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%r|%N|%S"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=30, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return State()
    if "Invalid job id" in done.stderr:
        return State("FORGOTTEN")
    return State(*done.stdout.strip().split("|")[:4])


class Job:
    """`folder` is shared with the nodes. `mirror` is on this machine, for copies of the ranks' files."""

    def __init__(self, setting: Setting) -> None:
        _require_slurm()
        self.setting = setting
        self.id = ""
        try:
            setting.folder.mkdir(parents=True, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix="coursekit-", dir=setting.folder))
            for node in range(setting.nodes):
                for mailbox in mailboxes(self.folder, node):
                    mailbox.folder.mkdir()
        except OSError as error:
            raise NoAccess(
                f"cannot write to {setting.folder}: {error.strerror}. Name a shared folder with --folder in {VARIABLE}."
            ) from None
        self.mirror = Path(tempfile.mkdtemp(prefix="coursekit-"))
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", keeper.__file__, str(os.getpid()), self.folder, self.mirror],
            # scancel would take these as further filters.
            env={name: value for name, value in os.environ.items() if not name.startswith("SCANCEL_")},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of Jupyter's signals to the kernel's group
        )

    def submit(self, import_settings: dict[str, str]) -> None:
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError

        setting = self.setting
        executor = submitit.SlurmExecutor(self.folder)
        executor.update_parameters(
            job_name=self.folder.name,
            nodes=setting.nodes,
            ntasks_per_node=1,
            cpus_per_task=setting.cpus,
            time=setting.minutes,
            wckey=None,
            stderr_to_stdout=True,
            setup=[f"export PYTHONPATH={shlex.quote(os.pathsep.join(import_path()))}"],
            srun_args=[f"--cpus-per-task={setting.cpus}", "--cpu-bind=none", "--kill-on-bad-exit", "--export=ALL"],
            additional_parameters={
                **{name: value for name in _SITE_DEFAULTS if (value := os.environ.get(f"SBATCH_{name.upper()}"))},
                **dict(setting.options),
                "chdir": str(self.folder),
                "no-requeue": True,
                "signal": "B:URG@1",  # a harmless one: submitit's warning of the time limit would kill the ranks
            },
        )
        cluster = {name: os.environ[name] for name in _FINDING_THE_CLUSTER if name in os.environ}
        try:
            # The notebook may itself be in a job, whose variables and GPUs are not the new job's.
            with (
                submitit.helpers.clean_env(extra_names=(*VISIBILITY, "TMPDIR")),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                os.environ.update(cluster)
                self.id = executor.submit(agent.serve, self.folder, import_settings, PATIENCE_SECONDS).job_id
        except (FailedJobError, FailedSubmissionError) as error:
            said = re.sub(r"(?m)^sbatch: (error: )?", "", str(error))
            raise NoAccess(
                f"Slurm did not accept the job. Check {VARIABLE}. sbatch said:\n{indent(said, '  ')}"
            ) from None

    def state(self) -> State:
        return job_state(self.id)

    def ending(self, complaint: str = "") -> str:
        """Why the job is over. `complaint` is what an agent said as it left."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (state := self.state()).name not in _ENDINGS and time.monotonic() < deadline:
            time.sleep(0.5)
        log = ""
        with contextlib.suppress(OSError):
            log = "".join(file.read_text(errors="replace") for file in sorted(self.folder.glob("*_log.out")))
        name = "TIMEOUT" if state.reason == "TimeLimit" or "DUE TO TIME LIMIT" in log else state.name
        if name == "COMPLETING" and "CANCELLED AT" in log:
            name = "CANCELLED"
        headline = f"Slurm job {self.id} {_ENDINGS.get(name, 'failed.').format(minutes=self.setting.minutes)}"
        if name in _ENDINGS and name not in ("FAILED", "COMPLETED"):
            return headline
        if complaint:
            return f"{headline.removesuffix('.')}: {complaint}"
        if not log:
            return (
                f"{headline} It left no log, so its nodes probably cannot see {self.setting.folder}. "
                f"Name a shared folder with --folder in {VARIABLE}."
            )
        return f"{headline} Its log ends:\n" + indent("\n".join(line[:400] for line in log.splitlines()[-12:]), "  ")

    def cancel(self) -> None:
        if self._keeper.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._keeper.communicate(b".", timeout=30)


def _require_slurm() -> None:
    for program in ("sbatch", "srun", "squeue", "scancel"):
        if not shutil.which(program):
            raise NoAccess(f"{VARIABLE} is set, but {program} is not on PATH. Use a login node, or unset it.")
    if not find_spec("submitit"):
        raise NoAccess(f"{VARIABLE} needs submitit. {how_to_install('slurm')}")
