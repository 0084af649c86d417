"""The emulated cluster, and NCCL's rules on CPUs.

Each rank's process group reports its calls to a coordinator in the calling process. The coordinator matches them as
NCCL would, simulates their traffic on a topology, and tells the ranks when to move the data and when each call ends.

On the ranks: `process_group`, `tensors` and `client`. In the caller, with no torch: `coordinator`, `rules`, `traffic`.
"""
