"""Which physical GPUs a run must wait for, under names that every learner agrees on."""

import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from coursekit.errors import InputError
from coursekit.provenance import Origin
from coursekit.runtime.hardware import find_nvidia_smi
from coursekit.runtime.plans import Plan

# Not under TMPDIR, which often differs between users.
DEFAULT_FILE = "/tmp/gpu-turns.coursekit.v1"
_UNLISTED = tuple(map(str, range(16)))  # stand for the GPUs where nvidia-smi lists none


class Claim(NamedTuple):
    file: Path
    gpus: frozenset[str]


class Card(NamedTuple):
    model: str
    uuid: str


def read_mode(environment: Mapping[str, str]) -> str:
    mode = environment.get("COURSEKIT_TURNS", "").strip().lower() or "auto"
    if mode not in ("auto", "always", "off"):
        raise InputError(f"COURSEKIT_TURNS must be auto, always or off, not {environment['COURSEKIT_TURNS']!r}.")
    return mode if sys.platform == "linux" else "off"


def claim_for(plan: Plan, environment: Mapping[str, str], *, probing: bool = False) -> Claim | None:
    """None if the run need not wait. `probing` means that it starts CUDA on every visible GPU."""
    mode = read_mode(environment)
    pretends = mode == "always" and plan.origin not in (None, Origin.EMULATED)
    if mode == "off" or not (plan.gpus or pretends or (probing and list_cards())):
        return None
    gpus = physical_gpus(plan.gpus, environment, list_cards())
    return Claim(queue_file(environment), gpus) if gpus else None


def queue_file(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("COURSEKIT_TURNS_FILE") or DEFAULT_FILE)


def physical_gpus(devices: Sequence[int], environment: Mapping[str, str], cards: Sequence[Card]) -> frozenset[str]:
    """The GPUs behind CUDA's device numbers, or all visible ones if none is given. `cards` are in PCI order."""
    names: Sequence[str] = [card.uuid for card in cards] or _UNLISTED
    # CUDA numbers the fastest first, so among mixed models a number could mean any of them.
    ordered = len({card.model for card in cards}) < 2 or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if not cards:  # AMD's: HIP's list, or else CUDA's, counts among the GPUs that ROCr's leaves
        names = re.findall(r"[^,\s]+", environment.get("ROCR_VISIBLE_DEVICES", "")) or names
        listed = environment.get("HIP_VISIBLE_DEVICES", listed)
    listed = ",".join(map(str, range(len(names)))) if listed is None else listed
    visible: list[Sequence[str]] = []
    for entry in map(str.strip, listed.split(",")):
        if re.fullmatch("[0-9]{1,4}", entry) and int(entry) < len(names):
            visible.append([names[int(entry)]] if ordered else names)
        elif entry.startswith(("GPU-", "MIG-")):  # CUDA accepts the start of a UUID
            visible.append([name for name in names if name.lower().startswith(entry.lower())] or [entry])
        else:  # CUDA reads no further than an invalid entry
            break
    if devices:
        visible = [visible[device] if device < len(visible) else names for device in devices]
    return frozenset(name for candidates in visible for name in candidates)


@cache
def list_cards() -> tuple[Card, ...]:
    if not (program := find_nvidia_smi()):
        return ()
    try:
        done = subprocess.run([program, "-L"], capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ()
    return tuple(Card(*row) for row in re.findall(r"^GPU \d+: (.*) \(UUID: (GPU-[^)]+)\)", done.stdout, re.MULTILINE))
