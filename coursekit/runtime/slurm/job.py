"""One Slurm job: its options, which are a few of sbatch's; submitting it, asking how it is, and cancelling it."""

import contextlib
import difflib
import io
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

from coursekit.errors import InputError
from coursekit.materials import how_to_install
from coursekit.runtime.errors import NoAccess
from coursekit.runtime.forkserver import import_path
from coursekit.runtime.hardware import VISIBILITY
from coursekit.runtime.slurm import agent, watchdog
from coursekit.runtime.slurm.agent import mailboxes

VARIABLE = "COURSEKIT_SLURM"
_OPTIONS = (
    *("nodes", "gpus-per-node", "gres", "cpus-per-task", "mem", "time", "partition", "account", "qos"),
    *("reservation", "constraint", "nodelist", "exclude", "exclusive", "folder"),
)
_SHORT = {"N": "nodes", "c": "cpus-per-task", "t": "time", "p": "partition", "A": "account", "q": "qos"}
_SHORT |= {"C": "constraint", "w": "nodelist", "x": "exclude"}
_INSTEAD = dict.fromkeys(("gpus", "G", "gpus-per-task"), "Use --gpus-per-node.")
_INSTEAD |= dict.fromkeys(("ntasks", "n", "ntasks-per-node"), "COURSEKIT_RANKS sets the number of ranks.")
_EXAMPLE = "--nodes=2 --gpus-per-node=8 --partition=gpu"
_MOST_CHARACTERS = 4000
_MOST_NODES = 64
_DEFAULT_MINUTES = 30
PATIENCE_SECONDS = 60.0  # how long the job runs on without the watchdog's pulse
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


@dataclass(frozen=True)
class SlurmOptions:
    nodes: int
    cpus: int  # on each node
    minutes: int
    folder: Path
    options: tuple[tuple[str, str | bool], ...]  # for sbatch, as they were given

    @property
    def asks_for_gpus(self) -> bool:
        return any(name in ("gpus-per-node", "gres") for name, _ in self.options)


def read_slurm_options(environment: Mapping[str, str]) -> SlurmOptions | None:
    """None if the ranks are to run on this machine."""
    text = environment.get(VARIABLE, "").strip()
    if text.lower() in ("", "0", "off", "no", "false"):
        return None
    try:
        return _parse("" if text.lower() in ("1", "on", "yes", "true") else text)
    except ValueError as error:
        raise InputError(f"{VARIABLE}: {error}") from None


@lru_cache(maxsize=8)
def _parse(text: str) -> SlurmOptions:
    given = _options(text)
    exclusive = given.pop("exclusive", None)
    gpus = re.fullmatch(r"(?:[\w.-]+:)?([0-9]{1,3})", given.get("gpus-per-node", "0"))
    if not gpus:
        raise ValueError(f"--gpus-per-node must be a count, or such as h100:8, not {given['gpus-per-node']!r}.")
    as_gres = re.search(r"\bgpu:(?:[\w.-]+:)?([0-9]{1,3})(?:,|$)", given.get("gres", ""))
    # Slurm's default is one core, which all of a node's ranks would share.
    usual_cpus = max(2, 2 * int((as_gres or gpus)[1]))
    return SlurmOptions(
        nodes=_count("nodes", given.pop("nodes", "1"), _MOST_NODES),
        cpus=_count("cpus-per-task", given.pop("cpus-per-task", str(usual_cpus)), 4096),
        minutes=_minutes(given.pop("time", str(_DEFAULT_MINUTES))),
        folder=_folder(given.pop("folder", "~/.cache/coursekit/slurm")),
        options=tuple(sorted({**given, **({} if exclusive is None else {"exclusive": exclusive or True})}.items())),
    )


def _options(text: str) -> dict[str, str]:
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(f"it may have at most {_MOST_CHARACTERS:,} characters.")
    try:
        words = shlex.split(text.replace("\\\n", " "))
    except ValueError:
        raise ValueError("a quotation mark is not closed, or a backslash ends it.") from None
    given = {}
    while words:
        word = words.pop(0)
        match = re.fullmatch(r"--([\w-]+)(?:=(.*))?|-([A-Za-z])=?(.+)?", word, re.DOTALL)
        if not match:
            raise ValueError(f"{word!r} is not an option. Give 1, or sbatch's options, such as {_EXAMPLE!r}.")
        name, value = match[1] or _SHORT.get(match[3], match[3]), match[2] if match[1] else match[4]
        if name not in _OPTIONS:
            raise ValueError(f"{word.partition('=')[0]} is not supported. {_advice(name)}")
        if name != "exclusive":
            if value is None and words and not words[0].startswith("-"):
                value = words.pop(0)
            if not value:
                raise ValueError(f"--{name} needs a value.")
        # A line break would end the #SBATCH line, and start a command.
        if value and not value.isprintable():
            raise ValueError(f"the value of --{name} has a line break or a control character.")
        given[name] = value or ""
    return given


def _advice(name: str) -> str:
    if name in _INSTEAD:
        return _INSTEAD[name]
    if close := difflib.get_close_matches(name.lower(), _OPTIONS, 1, 0.75):
        return f"Did you mean --{close[0]}?"
    return f"The options are --{', --'.join(_OPTIONS)}."


def _count(name: str, text: str, most: int) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= most):
        raise ValueError(f"--{name} must be a whole number from 1 to {most:,}, not {text!r}.")
    return int(text)


def _minutes(text: str) -> int:
    """sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    seconds = 0
    if match := re.fullmatch(r"(?:([0-9]{1,3})-)?([0-9]{1,6}(?::[0-9]{1,2}){0,2})", text):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    if not seconds:
        raise ValueError(f"--time must be above zero, in minutes or as hours:minutes:seconds, not {text!r}.")
    return math.ceil(seconds / 60)


def _folder(text: str) -> Path:
    try:
        folder = Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"there is no home folder for {text}. Name a shared folder with --folder.") from None
    # Slurm gives % and \ a meaning in the names of its logs.
    if not folder.is_absolute() or re.search(r"""[%\\'"]""", str(folder)):
        raise ValueError(f"--folder must be a full path with no %, backslash or quotation mark, not {str(folder)!r}.")
    return folder


class JobState(NamedTuple):
    """squeue's words. The name is empty if it gave no answer."""

    name: str = ""
    reason: str = ""
    nodes: str = ""
    start: str = ""

    @property
    def over(self) -> bool:
        return self.name == "COMPLETING" or self.name in _ENDINGS


def job_state(job: str) -> JobState:
    """From squeue, since submitit asks sacct, which needs an accounting database and gives no reason for a wait."""
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T|%r|%N|%S"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=30, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return JobState()
    if "Invalid job id" in done.stderr:
        return JobState("FORGOTTEN")
    return JobState(*done.stdout.strip().split("|")[:4])


class SlurmJob:
    """`folder` is shared with the nodes. `mirror` is on this machine, for copies of the ranks' files."""

    def __init__(self, setting: SlurmOptions) -> None:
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
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", watchdog.__file__, str(os.getpid()), self.folder, self.mirror],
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

    def state(self) -> JobState:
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
        if self._watchdog.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._watchdog.communicate(b".", timeout=30)


def _require_slurm() -> None:
    for program in ("sbatch", "srun", "squeue", "scancel"):
        if not shutil.which(program):
            raise NoAccess(f"{VARIABLE} is set, but {program} is not on PATH. Use a login node, or unset it.")
    if not find_spec("submitit"):
        raise NoAccess(f"{VARIABLE} needs submitit. {how_to_install('slurm')}")
