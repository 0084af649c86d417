"""A small program that outlives the caller, in order to cancel its job and remove the job's folders.

It also writes a pulse. If the caller's whole machine goes, the agents miss the pulse and end the job themselves.
It imports only the standard library, and is run as a file.
"""

import contextlib
import os
import select
import shutil
import subprocess
import sys
import time
from pathlib import Path

PULSE = "pulse"
_PULSE_SECONDS = 1.0


def watch(caller: int, folder: Path, mirror: Path) -> None:
    # A child that the caller forked may hold the pipe open, so the parent's id is watched too.
    while os.getppid() == caller and not select.select([sys.stdin], [], [], _PULSE_SECONDS)[0]:
        with contextlib.suppress(OSError):
            (folder / PULSE).write_text(str(time.time()))
    # By name, because the caller may have gone before sbatch gave it the job's id.
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        subprocess.run(["scancel", f"--user={os.getuid()}", f"--name={folder.name}"], timeout=60, check=False)
    shutil.rmtree(mirror, ignore_errors=True)
    for _ in range(20):  # NFS keeps the files that the job still has open
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            break
        time.sleep(0.25)


if __name__ == "__main__":
    watch(int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]))
