"""A short trial of NCCL before a lab relies on it, and the settings to try next if it fails."""

from typing import NamedTuple

from coursekit.provenance import Origin
from coursekit.runtime import hardware, nccl_advice
from coursekit.runtime.errors import NoAccess, RunError
from coursekit.runtime.gpu_advice import Advice
from coursekit.runtime.group import LATE_START
from coursekit.runtime.plans import Plan, make_plan
from coursekit.runtime.pool import Pool
from coursekit.runtime.rank import device
from coursekit.runtime.selection import Placement, Trial, read_timeout
from coursekit.runtime.slurm.setting import read_setting

# Loading CUDA from a cold disk is slow on a healthy node too. A broken path shows later, at the first transfer.
START_SECONDS = 90.0
TRANSFER_SECONDS = 20.0
SECONDS_PER_RANK = 0.5  # every pair must connect
_ELEMENTS = 1 << 18  # for each peer: enough to need NCCL's protocol for large messages
_FIX_FOR_ONE_GPU = (
    "NCCL does not promise to let ranks share a GPU, and gloo teaches nearly as much. "
    "COURSEKIT_RANKS=1 uses the GPU alone, and skips the experiments that need more ranks."
)
_FIX_FOR_SEVERAL = (
    "Look in dmesg for a GPU with errors, and leave it out of CUDA_VISIBLE_DEVICES. "
    "If the node is only slow, COURSEKIT_TIMEOUT=300 gives the trial longer."
)
_AFRESH = " Restart the kernel for a new trial."
_NOTHING_TO_TRY = (nccl_advice.SMALL_SHARED_MEMORY, nccl_advice.FULL_GPU)


class Retry(NamedTuple):
    name: str
    settings: dict[str, str]
    fix: str


_NO_NVLS = Retry("NVLS off", {"NCCL_NVLS_ENABLE": "0"}, nccl_advice.BROKEN_NVLS.fix)
_NO_PEER_TO_PEER = Retry(
    "peer-to-peer off",
    # NCCL would otherwise turn to a node's RDMA NICs, which reach the GPUs through the same PCIe path.
    {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_NET_DISABLE_INTRA": "1"},
    "The usual causes are PCIe's ACS, the IOMMU, and consumer cards. The node's owner can turn off the first two. "
    "If some GPUs have NVLink, NCCL_P2P_LEVEL=NVL keeps peer-to-peer for those alone. "
    "If the node was only slow, COURSEKIT_TIMEOUT=300 gives the trial longer.",
)


def try_nccl(pool: Pool, placement: Placement, inherited: dict[str, str], nodes: int = 1) -> Trial:
    """Try NCCL as the user has set it up, and then without what most often fails. A group that works is kept."""

    def plan(settings: dict[str, str]) -> Plan:
        origin, ranks, gpus = placement[:3]
        return make_plan(origin, ranks, gpus, inherited=inherited | settings, nodes=nodes)

    first = attempt(pool, plan({}), inherited)
    # These may pass by themselves, and a retry with other settings would then get the credit.
    if first and (first == nccl_advice.FULL_GPU or LATE_START in first.cause):
        first = attempt(pool, plan({}), inherited)
    if first is None:
        return Trial()
    retries = [_NO_NVLS] if first == nccl_advice.BROKEN_NVLS else []
    if dict(plan({}).settings).get("NCCL_P2P_DISABLE") != "1" and first not in _NOTHING_TO_TRY:
        retries.append(_NO_PEER_TO_PEER)
    last = first
    for retry in retries:
        failure = attempt(pool, plan(retry.settings), inherited)
        if failure is None:
            return Trial(Advice(first.cause, retry.fix + _AFRESH), retry.name, tuple(retry.settings.items()))
        again = "that happened again" if failure == first else failure.cause
        last = Advice(f"{first.cause}; with {retry.name}, {again}", failure.fix)
    return Trial(Advice(last.cause, last.fix + _AFRESH))


def attempt(pool: Pool, plan: Plan, inherited: dict[str, str]) -> Advice | None:
    """What went wrong, if anything."""
    asked = read_timeout(inherited) or 0
    start, transfer = max(asked, START_SECONDS), max(asked, TRANSFER_SECONDS + SECONDS_PER_RANK * plan.ranks)
    try:
        pool.call(plan, exchange_and_reduce, timeout=transfer, start_timeout=start, environment=inherited)
    except NoAccess:
        raise
    except RunError as error:
        warnings = nccl_advice.warnings_in(error.nccl_log)
        if known := nccl_advice.known_cause("\n".join([str(error), *warnings])):
            return known
        sharing = plan.origin is Origin.NCCL_SHARED_GPU
        if sharing and not read_setting(inherited) and _lacks_shared_memory(plan.ranks):
            return nccl_advice.SMALL_SHARED_MEMORY
        said = f" (NCCL said: {warnings[0]})" if warnings else ""
        return Advice(error.headline + said, _FIX_FOR_ONE_GPU if sharing else _FIX_FOR_SEVERAL)
    return None


def _lacks_shared_memory(ranks: int) -> bool:
    """Ranks that share a GPU are sure to need it, whether or not NCCL lives to say so."""
    free = hardware.shared_memory()
    return free is not None and free < ranks * nccl_advice.SHARED_MEMORY_PER_RANK


def exchange_and_reduce(rank: int) -> None:
    """Every pair trades data, since a ring would miss most paths. A broken one may deliver wrong values in silence."""
    import torch
    import torch.distributed as dist

    ranks = dist.get_world_size()
    mine = torch.full([ranks, _ELEMENTS], rank + 1.0, device=device())
    theirs = torch.zeros_like(mine)
    dist.all_to_all_single(theirs, mine)
    dist.all_reduce(mine)
    senders = torch.arange(1, ranks + 1, device=device())
    if not (bool((theirs == senders[:, None]).all()) and bool((mine == senders.sum()).all())):
        raise RuntimeError("wrong values arrived")
