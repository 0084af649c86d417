"""The lab's mystery. It is drawn here so that the notebook's code names none of the suspects."""

from random import Random

from coursekit import diagnosis


def mystery(seed: int | str) -> list[str]:
    """What nccl-tests, NCCL's log and ibstat print for one job with a fault that the seed chooses."""
    fault = Random(seed).choice(["sockets", "no-gpudirect", "one-nic"])
    return [diagnosis.sample("nccl-tests", fault), diagnosis.sample("nccl-debug", fault), diagnosis.sample("ibstat")]
