"""Running the ranks in a Slurm job.

The job has an agent on each node, which starts ranks with the usual fork server. It relays their channels and files
through a shared folder, so the caller's `RankGroup` treats them as local ranks, and gives the same results and errors.
"""
